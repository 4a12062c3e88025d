//! What the tokens may do, and how those of an earlier installation are restricted.

use std::collections::BTreeSet;

use pontoon_e2e::CheckedSimulator;
use pontoon_lab::tokens;
use pontoon_simulator::{Configuration, GuestSpec, Options, Simulator, Version};

use crate::hosts::{Pve, Reply};
use crate::support::*;
use crate::takeover::installed_by_a70a104;

const CCM: &str = "pontoon-k8s-ccm@pve!ccm";
const PROVIDER: &str = "pontoon-k8s-capi@pve!capi";
const POOL: &str = "pontoon-k8s";
const RESTRICT: &str = "--restrict-tokens";

/// The guests on which a token has a privilege.
fn reached(pve: &Pve, token: &str, privilege: &str) -> Vec<u32> {
    let vmids = pve.simulator.guests().into_iter().map(|guest| guest.vmid);
    vmids
        .filter(|vmid| pve.simulator.privileges(token, &format!("/vms/{vmid}")).contains(privilege))
        .collect()
}

fn members(pve: &Pve) -> Vec<u32> {
    let guests = pve.simulator.guests().into_iter();
    guests.filter(|guest| guest.pool.as_deref() == Some(POOL)).map(|guest| guest.vmid).collect()
}

fn is_wide(pve: &Pve) -> [bool; 2] {
    [(PROVIDER, "VM.Allocate"), (CCM, "VM.Audit")]
        .map(|(token, it)| pve.simulator.privileges(token, "/vms/555").contains(it))
}

fn template(vmid: u32, name: &str) -> GuestSpec {
    GuestSpec::template(vmid, name).set("meta", format!("ctime={vmid}"))
}

/// As the provider leaves a clone of a template.
fn machine(vmid: u32, template: u32) -> GuestSpec {
    let notes = format!("A node of the Kubernetes cluster prod.\n\npontoon/v1/5e1f/{vmid}");
    node_on(vmid, "k8s").set("description", notes).set("meta", format!("ctime={template}"))
}

fn grants_and_roles(simulator: &Simulator, rename: impl Fn(&str) -> String) -> BTreeSet<String> {
    let Configuration { roles, .. } = simulator.configuration();
    let acl = simulator.admin("GET", "/access/acl", &[]).unwrap();
    // The lab has no containers to fence off.
    let grants = acl.as_array().unwrap().iter().map(ToString::to_string).filter(|it| !it.contains("/vms/"));
    grants.chain(roles.iter().map(|role| format!("{role:?}"))).map(|line| rename(&line)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn new_tokens_reach_only_the_pool_and_are_the_labs() {
    for (major, version) in [(8, Version::V8), (9, Version::V9)] {
        let pve = cluster(major, 1);
        pve.simulator.add_guest(node_on(200, "vmbr0"));
        pve.simulator.add_guest(template(9000, "windows"));
        pve.setup(&format!("{ONE} --dhcp"));
        pve.simulator.add_guest(node_on(201, "k8s").pool(POOL));
        for (token, privilege) in [(PROVIDER, "VM.Allocate"), (PROVIDER, "VM.Clone"), (CCM, "VM.Audit")] {
            assert_eq!(reached(&pve, token, privilege), [201], "{privilege}");
        }
        assert_eq!(reached(&pve, PROVIDER, "VM.Audit"), [100, 200, 201, 9000], "placement counts all memory");

        let lab = CheckedSimulator::start(Options { version, ..Options::default() }).await;
        tokens::install(&lab, "k8s").unwrap();
        let as_in_lab = |line: &str| {
            let line =
                line.replace("/storage/pontoon-k8s", "/storage/local").replace("/zones/k8s/", "/zones/sdn/");
            line.replace("ontoon-k8s", "ontoon-lab")
        };
        assert_eq!(grants_and_roles(&pve.simulator, as_in_lab), grants_and_roles(&lab, str::to_owned));
    }
}

#[test]
fn a_foreign_pool_is_refused_and_one_that_a_removal_kept_is_used_again() {
    let pve = cluster(9, 1);
    pve.admin("pveum pool add pontoon-k8s");
    pve.refuses(ONE, &["the pool pontoon-k8s", "give another --name"]);
    pve.admin("pveum pool delete pontoon-k8s");
    pve.setup(ONE);
    pve.simulator.add_guest(node_on(200, "vmbr0").pool(POOL));
    assert_has(&pve.setup("--remove"), &["keep the resource pool pontoon-k8s, which holds qemu/200"]);
    pve.setup(ONE);
    assert_eq!(reached(&pve, CCM, "VM.Audit"), [200]);
}

#[test]
fn tokens_that_no_provider_has_used_are_restricted_at_once_and_hand_built_nodes_stay_readable() {
    let (pve, _) = installed_by_a70a104();
    pve.simulator.add_guest(node_on(200, "k8s"));
    pve.simulator
        .add_guest(GuestSpec::container(201, "node").set("net0", "name=eth0,bridge=k8s").pool("team"));
    pve.simulator.add_guest(node_on(300, "vmbr0"));
    pve.setup("");
    assert_eq!(
        (reached(&pve, CCM, "VM.Audit"), reached(&pve, PROVIDER, "VM.Allocate")),
        (vec![200, 201], vec![])
    );
    assert_eq!((is_wide(&pve), members(&pve)), ([false; 2], vec![]));
}

#[test]
fn tokens_in_use_are_restricted_in_a_second_step_and_never_lose_a_machine() {
    let (pve, _) = installed_by_a70a104();
    let made_by_pontoon = format!("pontoon-template/v1 9003 sha256:{}", "0".repeat(64));
    for guest in [
        template(9000, "debian"),
        template(9001, "debian").on("pve2"),
        template(9002, "windows"),
        template(9003, "noble").set("description", made_by_pontoon),
        machine(200, 9000),
        machine(201, 9000).pool("prod"),
        machine(202, 9000).pool("mixed"),
        node_on(203, "k8s"),
        node_on(300, "vmbr0").pool("mixed"),
        // Another token's machine, and a copy of one of ours.
        machine(301, 9002).set("net0", "virtio,bridge=vmbr0"),
        node_on(302, "vmbr0").set("description", "pontoon/v1/5e1f/200"),
    ] {
        pve.simulator.add_guest(guest);
    }
    // What `doctor` had an administrator grant, for a spec with no machine at present.
    pve.admin("pveum pool add spare");
    pve.admin("pveum role add Advised --privs Pool.Audit,Pool.Allocate");
    pve.admin("pveum acl modify /pool/spare --users pontoon-k8s-capi@pve --roles Advised");

    let Reply { status: 0, stderr, .. } = pve.try_setup("") else { panic!("the first step failed") };
    assert_has(
        &stderr,
        &["setup-proxmox --name k8s --restrict-tokens", "the pool mixed", "the templates 9002"],
    );
    assert_eq!((is_wide(&pve), members(&pve)), ([true; 2], vec![200, 9003]));
    assert_has(&pve.changes_nothing(""), &["Nothing needs to change"]);

    // The earlier provider goes on until it is upgraded.
    pve.simulator.add_guest(machine(204, 9000));
    pve.changes_nothing(&format!("{RESTRICT} --dry-run"));
    let needs = [
        (PROVIDER, "VM.PowerMgmt", vec![200, 201, 202, 204, 9003]),
        (PROVIDER, "VM.Clone", vec![200, 201, 202, 204, 9000, 9001, 9003]),
        (CCM, "VM.Audit", vec![200, 201, 202, 203, 204, 9003]),
    ];
    let throughout = needs.clone();
    pve.intercept(move |pve, command, carry_out| {
        let reply = carry_out();
        for (token, privilege, vmids) in &throughout {
            let reached = reached(pve, token, privilege);
            assert!(vmids.iter().all(|vmid| reached.contains(vmid)), "no {privilege} after {command}");
        }
        if command.contains("pvesh set /access/acl") || command.contains("pvesh set /pools") {
            pve.kill_program();
        }
        reply
    });
    let kills = (0..20).take_while(|_| pve.try_setup(RESTRICT).status == Reply::KILLED).count();
    assert_eq!(kills, 4, "a move, a grant for the hand-built node, and one wide grant for each token");
    for (token, privilege, vmids) in needs {
        assert_eq!(reached(&pve, token, privilege), vmids, "{privilege}");
    }
    assert_eq!(is_wide(&pve), [false; 2]);
    for pool in ["/pool/prod", "/pool/spare"] {
        assert!(pve.simulator.privileges(PROVIDER, pool).contains("VM.Allocate"), "{pool}");
        assert!(pve.simulator.privileges(CCM, pool).contains("VM.Audit"), "{pool}");
    }
    assert_eq!(pve.try_setup("").succeeded().matches("Nothing needs to change").count(), 1);
}

#[test]
fn what_an_administrator_has_added_goes_only_on_request_and_what_machines_may_need_stays() {
    let pve = cluster(8, 1);
    pve.setup(ONE);
    for (role, privileges, path) in
        [("Dhcp", "VM.Monitor", "/vms"), ("HA", "Sys.Console", "/"), ("Much", "Sys.Modify", "/")]
    {
        pve.admin(&format!("pveum role add {role} --privs {privileges}"));
        pve.admin(&format!("pveum acl modify {path} --users pontoon-k8s-capi@pve --roles {role}"));
    }
    pve.admin("pveum role modify Pontoon-k8s-Machines --append 1 --privs VM.Console");
    pve.changes_nothing("");
    pve.setup(RESTRICT);
    let may = |path: &str, privilege: &str| pve.simulator.privileges(PROVIDER, path).contains(privilege);
    let pool = "/pool/pontoon-k8s";
    assert!(may(pool, "VM.Monitor") && may(pool, "VM.Allocate") && may("/", "Sys.Console"));
    assert!(!may("/vms/555", "VM.Monitor") && !may("/", "Sys.Modify") && !may(pool, "VM.Console"));
}
