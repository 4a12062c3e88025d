//! `installLB.sh`, for a container that was made the predecessor's way.

use std::sync::Arc;

use pontoon_e2e::in_checkout;
use serde_json::json;

use crate::hosts::Pve;
use crate::support::*;

const DESCRIPTION: &str = r#"{"ip":"192.0.2.10","mask":24,"start":"192.0.2.100","end":"192.0.2.199"}"#;
const SNIPPETS: &str = "/var/lib/vz/snippets";

/// Container 1100, as the predecessor's manual makes it.
pub fn make_container(pve: &Pve) {
    let template = "debian-12-standard_12.7-1_amd64.tar.zst";
    pve.admin(&format!("pveam download local {template}"));
    pve.admin("ip link add nodes type bridge");
    pve.admin(&format!(
        "pct create 1100 local:vztmpl/{template} -unprivileged 0 -hostname k8slb1 -features nesting=1 \
         -net0 name=eth0,bridge=vmbr0,firewall=1,ip=192.0.2.2/24,gw=192.0.2.1,type=veth \
         -net1 name=eth1,bridge=nodes,firewall=1,ip=203.0.113.1/24,type=veth \
         -rootfs local-lvm:4 -description '{DESCRIPTION}'"
    ));
}

fn hooked() -> Arc<Pve> {
    let pve = cluster(8, 1);
    make_container(&pve);
    pve.host("pve1")
        .shell(&format!("mkdir -p {SNIPPETS}; cp dist/installLB.sh dist/*.deb dist/SHA256SUMS {SNIPPETS}"));
    pve.admin("pct set 1100 -hookscript local:snippets/installLB.sh");
    pve
}

fn boot(pve: &Pve) -> String {
    pve.admin("pct stop 1100");
    pve.admin("pct start 1100")
}

fn serves(pve: &Pve) -> bool {
    pve.state().containers[&1100].active_units.contains("lbagent")
}

#[test]
fn it_installs_once_and_later_boots_need_nothing() {
    let pve = hooked();
    assert_has(&boot(&pve), &["the agent is serving"]);
    let ipam =
        json!({"cidr": "192.0.2.10/24", "dynamicRange": {"startAt": "192.0.2.100", "endAt": "192.0.2.199"}});
    assert_eq!(pve.agent_config(1100)["loadbalancer"]["ipam"], ipam);

    pve.simulator.set_internet(false);
    pve.host("pve1").shell(&format!("rm -r {SNIPPETS}/*.deb {SNIPPETS}/SHA256SUMS /sys/module/*"));
    let files = pve.container(1100).files();
    pve.take_commands();
    assert_eq!(boot(&pve), "");
    assert!(serves(&pve) && pve.container(1100).files() == files);
    assert_eq!(pve.take_commands().iter().find(|command| command.starts_with("1100:")), None);
    assert_eq!(pve.host("pve1").read("/sys/module/ip_vs/parameters/conn_tab_bits"), "20\n");
}

#[test]
fn what_is_wrong_is_named_and_the_next_boot_goes_on() {
    let pve = hooked();
    for (description, words) in [
        ("", "the description is not valid"),
        (r#"{"ip":"192.0.2.10","mask":24}"#, "lacks 'start'"),
        (&DESCRIPTION.replace("192.0.2.10\"", "$(reboot)\""), "the description is not valid"),
    ] {
        pve.admin(&format!("pct set 1100 -description '{description}'"));
        assert_has(&boot(&pve), &[words, "write it like"]);
    }
    pve.admin(&format!(
        "pct set 1100 -description 'Büro: 100%\n\n{}'",
        DESCRIPTION.replace("24", "\n\"24\"")
    ));
    pve.host("pve1").shell(&format!("echo >>\"$(ls {SNIPPETS}/*.deb)\""));
    assert_has(&boot(&pve), &["does not match its checksum"]);
    assert!(pve.state().containers[&1100].packages.is_empty());

    pve.host("pve1").shell(&format!("cp dist/*.deb {SNIPPETS}"));
    pve.simulator.set_internet(false);
    assert_has(&boot(&pve), &["could not be installed"]);
    pve.simulator.set_internet(true);
    pve.simulator.edit_guest(1100, |guest| guest.set("unprivileged", 1));
    assert_has(&boot(&pve), &["permission to use IPVS", "could not be started"]);
    assert!(!serves(&pve));

    pve.simulator.edit_guest(1100, |guest| guest.set("unprivileged", 0));
    for file in ["cluster", "1100"] {
        pve.host("pve1").write(&format!("/etc/pve/firewall/{file}.fw"), "[OPTIONS]\nenable: 1\n");
    }
    assert_has(&boot(&pve), &["MAC or IP filter drops", "the agent is serving"]);
}

#[test]
fn it_takes_over_from_the_predecessor_without_the_internet() {
    let pve = hooked();
    let container = pve.container(1100);
    let old = crate::hosts::machine::files_under(&in_checkout("lbagent/fixtures/predecessor"));
    let place = |name: &std::path::Path| match name.to_str().unwrap() {
        "/ca-key.pem" => "/var/lib/lbmanagerca/ca-key.pem".to_owned(),
        name => format!("/etc/lbmanager{name}"),
    };
    old.iter().for_each(|(name, (_, content))| container.write(&place(name), content));
    container.shell("cp /bin/false /usr/local/bin/lbctl; cp /bin/false /usr/local/bin/lbmanager");
    pve.simulator.set_internet(false);
    pve.edit(|it| it.container(1100).packages.insert("nftables".into(), "1".into()));
    assert_has(&boot(&pve), &["the agent is serving"]);
    old.iter().for_each(|(name, (_, content))| assert_eq!(container.read(&place(name)).as_bytes(), content));
    assert_eq!(container.shell("command -v lbctl"), "/usr/bin/lbctl\n");
}
