//! A first run in a terminal proposes what it was not given.

use pontoon_simulator::GuestSpec;

use crate::hosts::machine::Machine;
use crate::support::*;

const INSTALLER: &str = "dist/setup-proxmox --no-traffic-test";

/// The equivalent command line that was printed.
fn equivalent(said: &str) -> &str {
    said.lines().find_map(|line| line.trim().strip_prefix("dist/setup-proxmox ")).expect(said)
}

#[test]
fn it_avoids_what_is_in_use_and_its_command_line_makes_the_same() {
    let pve = cluster(9, 2);
    pve.publish_debian_image();
    // One address answers ARP, one belongs to a stopped guest, and the first subnet is routed.
    let (printer, host) = (Machine::new("printer", &[]), pve.host("pve1"));
    host.shell(&format!(
        "ip link add cable up master vmbr0 type veth peer name eth0 netns {}",
        printer.network()
    ));
    printer.shell("ip address add 192.0.2.240/24 dev eth0; ip link set eth0 up");
    pve.simulator.add_guest(node_on(900, "vmbr0").set("ipconfig0", "ip=192.0.2.225/24"));
    pve.host("pve2").shell("ip route add 10.77.0.0/24 via 192.0.2.1");
    pve.simulator.add_guest(
        GuestSpec::vm(901, "other").set("net0", "virtio,bridge=vmbr9").set("ipconfig0", "ip=10.77.1.5/24"),
    );

    let before = pve.snapshot();
    let declined = pve.run_in_terminal("pve1", INSTALLER, "\n");
    assert_eq!(declined.status, 1, "{declined:?}");
    assert_has(&declined.stderr, &["nothing was changed"]);
    assert_same(&pve.snapshot(), &before);
    let line = equivalent(&declined.stdout);
    let expected = "--egress 192.0.2.247 --management 192.0.2.248,192.0.2.249 --range 192.0.2.205-192.0.2.224 \
                    --subnet 10.77.2.0/24 --hosts pve1,pve2 --template --bridge vmbr0";
    assert_eq!(line.replace('\'', ""), expected);
    assert!(declined.stdout.starts_with(&pve.changes_nothing(&format!("--dry-run {line}"))));

    let said = pve.run_in_terminal("pve1", INSTALLER, "y\n").succeeded();
    assert_eq!(said.matches("[y/N]").count(), 1);
    assert_has(&said, &["k8s is ready", "k8s-lb2"]);
    assert_has(&pve.changes_nothing(line), &["Nothing needs to change"]);

    let second =
        pve.changes_nothing("--name staging --yes --dry-run --hosts pve2 --range 192.0.2.230-192.0.2.239");
    assert_has(
        equivalent(&second),
        &["--egress 192.0.2.245 --management 192.0.2.246", "--subnet 10.77.3.0/24"],
    );
}

#[test]
fn without_a_terminal_or_room_it_says_what_to_give() {
    let pve = cluster(9, 1);
    pve.refuses("", &["give --egress, --management, --range, --subnet, or run this in a terminal"]);
    let flat = pve.changes_nothing("--yes --dry-run --flat --egress 192.0.2.249");
    assert_has(
        equivalent(&flat),
        &["--range 192.0.2.229-192.0.2.248", "--node-range 192.0.2.209-192.0.2.228"],
    );
    pve.host("pve1").shell("ip address flush dev vmbr0; ip address add 192.0.2.21/29 dev vmbr0; ip route add default via 192.0.2.17");
    pve.refuses("--yes", &["too few addresses are free on vmbr0"]);
}
