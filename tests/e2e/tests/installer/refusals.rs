//! What stops a run before it has changed anything.

use pontoon_simulator::{GuestSpec, HostState};

use crate::hosts::machine::Machine;
use crate::support::*;

#[test]
fn options_that_do_not_fit_together() {
    let pve = cluster(9, 2);
    pve.host("pve2").shell("ip route add 203.0.113.0/25 via 192.0.2.1");
    pve.refuses("", &["give --egress, --management, --range, --subnet"]);
    for (options, words) in [
        ("--range 192.0.2.150-192.0.2.100", &["ends before it starts"][..]),
        ("--range 192.0.2.5/24", &["ambiguous: write 192.0.2.0/24"]),
        ("--subnet 198.51.100.1/24", &["ambiguous: write 198.51.100.0/24"]),
        ("--admin-sources 192.0.2.5/24", &["ambiguous"]),
        ("--storage local", &["also holds backup"]),
        ("--name 'a;b'", &["lower-case letters and digits"]),
        ("--egress 198.18.0.10", &["add its /PREFIX"]),
        ("--flat --dhcp --router-id 7", &["--subnet needs a VNet", "--dhcp needs a VNet", "is for a pair"]),
        (&format!("{PAIR} --hosts pve1,pve1"), &["none twice"]),
        (
            "--disk-storage local --os-template local:vztmpl/x.tar.zst",
            &["which has: local-lvm", "has no template"],
        ),
        (
            "--range 192.0.2.1-192.0.2.255",
            &["is not among the host addresses", "--egress 192.0.2.10 overlaps --range", "overlaps --router"],
        ),
        ("--subnet 192.0.2.128/25", &["overlaps the outside network"]),
        ("--subnet 203.0.113.0/24", &["overlaps a route of pve2"]),
    ] {
        pve.refuses(&format!("{ONE} {options}"), words);
    }
}

#[test]
fn addresses_that_are_in_use() {
    let pve = cluster(9, 2);
    pve.simulator.add_guest(GuestSpec::vm(300, "mail").on("pve2").set("ipconfig0", "ip=192.0.2.130/24"));
    let printer = Machine::new("printer", &[]);
    let bridge_port = format!(
        "port master vmbr0 up type veth peer eth0 address 02:00:00:00:00:07 netns {}",
        printer.network()
    );
    pve.host("pve1").shell(&format!("ip link add {bridge_port}"));
    printer.shell("ip address add 192.0.2.120/24 dev eth0; ip link set eth0 up");
    // The bridge passes nothing until it has noticed the carrier.
    pve.host("pve1").shell(
        "for _ in $(seq 600); do ip link show vmbr0 | grep -q 'state UP' && exit; sleep 0.1; done; false",
    );

    let probing = ONE.replace("--no-probe", "");
    let words = [
        "192.0.2.22 belongs to the host pve2",
        "192.0.2.130 is set in guest 300",
        "192.0.2.120 (02:00:00:00:00:07)",
    ];
    pve.refuses(&format!("{probing} --management 192.0.2.22"), &words);
    pve.changes_nothing(&format!("{probing} --range 192.0.2.100-192.0.2.119 --dry-run"));
}

#[test]
fn pending_changes_of_others_are_never_applied() {
    let pve = cluster(9, 2);
    pve.admin("pvesh create /cluster/sdn/zones --zone theirs --type vxlan --peers 192.0.2.21");
    pve.admin("pvesh create /cluster/sdn/vnets --vnet office --zone theirs --tag 100001");
    pve.refuses(ONE, &["pending changes that are not this installation's (vnet office, zone theirs)"]);

    pve.admin("pvesh set /cluster/sdn");
    let applied = pve.state().sdn.clone();
    pve.admin("pvesh create /cluster/sdn/vnets/office/subnets --type subnet --subnet 198.18.0.0/24");
    pve.admin("pvesh create /cluster/sdn/controllers --controller bgp1 --type bgp");
    pve.simulator
        .edit_sdn(|sdn| _ = sdn.insert(("fabrics".into(), "mesh".into()), params([("protocol", "ospf")])));
    pve.host("pve2").write("/etc/network/interfaces.new", "auto vmbr1\n");
    pve.host("pve1").write("/etc/network/interfaces", "auto lo\n");
    let words = [
        "(subnet theirs-198.18.0.0-24, controllers, fabrics)",
        "pve2 has pending network changes",
        "on pve1, add the line `source",
    ];
    pve.refuses(ONE, &words);
    pve.refuses(&format!("{ONE} --subnet 198.18.0.0/16"), &["overlaps 198.18.0.0/24 of VNet office"]);

    // One that appears while the installer is at work.
    pve.simulator.edit_sdn(|sdn| sdn.clone_from(&applied));
    pve.host("pve2").shell("rm /etc/network/interfaces.new");
    pve.host("pve1").write("/etc/network/interfaces", "source /etc/network/interfaces.d/*\n");
    let office = || ("vnets".to_owned(), "office".to_owned());
    pve.intercept(move |pve, command, carry_out| {
        if command.contains("create /cluster/sdn/vnets/k8s/subnets") {
            pve.simulator.edit_sdn(|sdn| _ = sdn.remove(&office()));
        }
        carry_out()
    });
    assert_has(&pve.try_setup(ONE).stderr, &["(vnet office)", "run the same command again"]);
    assert_eq!(pve.state().running_sdn, applied);

    pve.simulator.edit_sdn(|sdn| _ = sdn.insert(office(), applied[&office()].clone()));
    pve.setup("");
    assert_eq!(pve.state().running_sdn[&("vnets".into(), "k8s".into())]["tag"], "100002");

    // With nothing to apply they are no obstacle, but a removal applies too.
    pve.simulator.edit_sdn(|sdn| _ = sdn.remove(&office()));
    pve.changes_nothing("");
    pve.refuses("--remove", &["(vnet office)"]);
}

#[test]
fn a_cluster_or_files_that_are_not_fit() {
    let pve = cluster(9, 2);
    let host = pve.host("pve1");
    pve.simulator.set_quorum(false);
    pve.refuses(ONE, &["no quorum"]);
    pve.simulator.set_quorum(true);
    pve.simulator.set_corosync("pve1", false);
    pve.refuses(ONE, &["runs without corosync"]);
    pve.simulator.set_corosync("pve1", true);
    pve.simulator.set_host_state("pve2", HostState::Offline);
    pve.refuses(&format!("{ONE} {PAIR}"), &["two hosts that are online"]);

    pve.admin("pvesh create /cluster/sdn/zones --zone routed --type simple");
    pve.admin("pvesh set /cluster/sdn");
    pve.refuses(&format!("{ONE} --zone routed"), &["of type simple"]);
    pve.admin("pveum user add pontoon-k8s-ccm@pve");
    pve.refuses(ONE, &["pontoon-k8s-ccm@pve, which this installation did not make"]);

    host.shell("echo >>\"$(ls dist/*.deb)\"");
    pve.refuses(ONE, &["does not match its checksum"]);

    host.write(RECORD, r#"{"version": 99, "name": "k8s", "more": []}"#);
    pve.refuses("--remove", &["has version 99"]);
    host.write(RECORD, r#"{"version": 1, "na"#);
    pve.refuses(ONE, &["is damaged"]);
}

#[test]
fn without_the_internet_it_says_so_and_goes_on_later() {
    let pve = cluster(9, 1);
    pve.simulator.set_internet(false);
    assert_has(&pve.try_setup(ONE).stderr, &["could not download debian-13-standard", "--os-template"]);
    pve.simulator.add_volume("pve1", "local:vztmpl/mine.tar.zst", 1 << 20);
    let failed = pve.try_setup("--os-template local:vztmpl/mine.tar.zst");
    assert_has(&failed.stderr, &["Unable to fetch", "must reach Debian's mirrors"]);
    pve.simulator.set_internet(true);
    pve.setup("");
    pve.assert_credentials_work(&[100]);
}
