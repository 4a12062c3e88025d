//! A later run changes an installation. `real_agents` has the same under traffic.

use serde_json::json;

use crate::hosts::{Pve, Reply};
use crate::support::*;

const DMZ: &str = "--no-probe --network dmz,bridge=vmbr1,cidr=203.0.113.10/25,router=203.0.113.1 \
                   --pool dmz,network=dmz,addresses=203.0.113.100-203.0.113.109+203.0.113.120";
const MORE: &str = "--metrics --admin-sources 192.0.2.0/28 --range 192.0.2.100-192.0.2.199 --bgp-asn 64513 \
                    --bgp-peer 203.0.113.1,asn=64512,network=dmz --network office,vlan=30,cidr=198.18.0.2/24,router=198.18.0.1 \
                    --egress6 2001:db8::10/64 --router6 2001:db8::1 --range6 2001:db8::1000/116 --subnet6 2001:db8:1::/64";

fn with_second_bridge() -> std::sync::Arc<Pve> {
    let pve = cluster(9, 2);
    for host in ["pve1", "pve2"] {
        pve.host(host).shell("ip link add vmbr1 up type bridge");
    }
    pve
}

#[test]
fn changes_end_as_a_first_run_with_them_does_and_keep_the_users_edits() {
    let (fresh, pve) = (with_second_bridge(), with_second_bridge());
    fresh.setup(&format!("{ONE} {PAIR} {DMZ} {MORE}"));
    let bare = pve.snapshot().lasting();
    pve.setup(ONE);
    pve.container(100)
        .shell(&format!("sed -i 's/^loadbalancer:/&\\n  # mine\\n  timeouts: {{udp: 5m}}/' {AGENT_CONFIG}"));
    let ca = pve.container(100).read("/etc/lbmanager/ca.pem");
    for change in [DMZ, PAIR, MORE] {
        pve.changes_nothing(&format!("--no-probe --dry-run {change}"));
        pve.setup(&format!("--no-probe {change}"));
    }
    for vmid in [100, 101] {
        let mut expected = fresh.agent_config(vmid);
        expected["loadbalancer"]["timeouts"] = json!({"udp": "5m"});
        // A pool that comes later is tried later.
        expected["loadbalancer"]["ipam"]["pools"].as_array_mut().unwrap().reverse();
        assert_eq!(pve.agent_config(vmid), expected);
        assert_has(&pve.container(vmid).read(AGENT_CONFIG), &["# mine"]);
        assert_eq!(option(&pve.state().guests[&vmid], "net5"), "name=eth5,bridge=vmbr1");
        assert_eq!(pve.state().containers[&vmid], fresh.state().containers[&vmid]);
        assert_eq!(pve.container(vmid).read("/etc/lbmanager/ca.pem"), ca);
    }
    assert_eq!(
        pve.agent_config(101)["bgp"]["peers"],
        json!([{"address": "203.0.113.1", "asn": 64512, "network": "dmz", "multihop": true}])
    );
    assert!(pve.host("pve2").has("/sys/module/8021q"));
    assert_eq!(pve.helm_values()["lbmanager"]["hostname"], json!(["192.0.2.11", "192.0.2.12"]));
    assert_has(&pve.output("clusterctl.yaml"), &[r#"IPV6_GATEWAY: "2001:db8:1::1""#]);
    assert_has(&pve.changes_nothing(&format!("{ONE} {PAIR} {DMZ} {MORE}")), &["Nothing needs to change"]);

    pve.setup("--without bgp-peer=203.0.113.1 --without pool=dmz --without network=dmz --without metrics --management 192.0.2.11");
    let config = pve.agent_config(100);
    assert_eq!(Vec::from_iter(config.as_object().unwrap().keys()), ["loadbalancer"]);
    assert_eq!(config["loadbalancer"]["networks"].as_array().unwrap().len(), 1);
    assert!(!pve.state().guests.contains_key(&101) && !pve.state().guests[&100].config.contains_key("net5"));
    assert_has(&pve.changes_nothing(""), &["Nothing needs to change"]);
    pve.setup("--remove");
    assert_same(&pve.snapshot().lasting(), &bare);
}

#[test]
fn a_change_that_would_do_harm_is_refused_before_any_step() {
    let pve = with_second_bridge();
    pve.setup(&format!("{ONE} {DMZ}"));
    pve.simulator.add_guest(node_on(900, "vmbr0").set("ipconfig0", "ip=192.0.2.150/24"));
    pve.intercept(|_, command, carry_out| match command.contains("100: lbctl list") {
        true => Reply::text(json!([{"owner": "k8s", "name": "shop", "addresses": ["203.0.113.100"]}])),
        false => carry_out(),
    });
    for (change, words) in [
        ("--range 192.0.2.100-192.0.2.150", "192.0.2.150 is set in guest 900"),
        ("--management 192.0.2.11,192.0.2.100", "overlaps --range"),
        ("--management 192.0.2.12", "its clients rely on that"),
        ("--egress 192.0.2.9", "was set up with --egress 192.0.2.10/24"),
        ("--pool far,addresses=198.18.0.0/24", "the agent would refuse"),
        ("--pool near,network=internal,addresses=198.51.100.60-198.51.100.70", "which is for nodes"),
        ("--pool a,addresses=192.0.2.200,192.0.2.201", "separate the items of a list by +"),
        ("--network b,bridge=vmbr7,cidr=198.18.0.2/24,router=198.18.0.1", "has no bridge vmbr7"),
        ("--bgp-peer 192.0.2.1,asn=64512", "needs --bgp-asn"),
        ("--egress6 2001:db8::10/64", "needs --router6"),
        ("--without network=dmz", "the agent would refuse"),
        ("--without network=dmz --without pool=dmz", "would cut off k8s/shop"),
        ("--remove --egress 192.0.2.30", "k8s was not set up with --egress 192.0.2.30"),
        ("--without dhcp", "cannot be taken away"),
    ] {
        pve.refuses(&format!("--no-probe {change}"), &[words]);
    }
    assert_has(&pve.changes_nothing("--without pool=dmx"), &["warning: k8s has no pool dmx"]);
    pve.setup("--without network=dmz --without pool=dmz --force");
}

#[test]
fn a_change_that_one_agent_refuses_reaches_neither() {
    let pve = cluster(9, 2);
    pve.setup(&format!("{ONE} {PAIR}"));
    let configs = || [100, 101].map(|vmid| pve.container(vmid).read(AGENT_CONFIG));
    let before = configs();
    pve.intercept(|_, command, carry_out| match command {
        "100: lbagent check" => Reply::failure("port 9100 is taken"),
        _ => carry_out(),
    });
    assert_has(&pve.try_setup("--metrics").stderr, &["port 9100 is taken"]);
    assert_eq!(configs(), before);
    pve.intercept(|_, _, carry_out| carry_out());
    pve.setup("--without metrics");
    assert_eq!(configs(), before);
}

#[test]
fn nodes_keep_their_leases_when_a_pair_is_made_and_dissolved() {
    const LEASES: &str = "/var/lib/misc/dnsmasq.leases";
    const RESERVATIONS: &str = "/etc/dnsmasq.d/pontoon-reservations.conf";
    let pve = cluster(9, 2);
    pve.setup(&format!("{ONE} --dhcp"));
    let dnsmasq = |vmid| {
        let mut lines =
            Vec::from_iter(pve.container(vmid).read("/etc/dnsmasq.d/pontoon.conf").lines().map(String::from));
        lines.sort();
        lines
    };
    let alone = dnsmasq(100);
    pve.container(100).write(LEASES, "1900000000 bc:24:11:00:00:01 198.51.100.250 node1 *\n");
    pve.setup(&format!("--no-probe {PAIR}"));
    for (vmid, range) in [(100, "198.51.100.192,198.51.100.223"), (101, "198.51.100.224,198.51.100.254")] {
        assert_has(&dnsmasq(vmid).join("\n"), &[range, "dns-server,198.51.100.4,198.51.100.5"]);
        assert!(!dnsmasq(vmid).contains(&"dhcp-authoritative".into()));
        assert_has(
            &pve.container(vmid).read(RESERVATIONS),
            &["\ndhcp-host=bc:24:11:00:00:01,198.51.100.250\n"],
        );
        pve.container(vmid).shell(&format!("dnsmasq --test --conf-file={RESERVATIONS}"));
    }
    pve.container(101).write(LEASES, "1900000000 bc:24:11:00:00:02 198.51.100.230 node2 *\n");
    pve.setup("--management 192.0.2.11");
    assert_eq!(dnsmasq(100), alone);
    assert_has(&pve.container(100).read(RESERVATIONS), &[":01,198.51.100.250", ":02,198.51.100.230"]);
}

#[test]
fn the_management_address_can_be_on_another_bridge() {
    let pve = with_second_bridge();
    let options = format!("{ONE} --management-bridge vmbr1 --management 203.0.113.11");
    pve.refuses(&options, &["give --management-router"]);
    pve.refuses(
        &format!("{options} --management-router 198.18.0.1/24"),
        &["not among the host addresses of the management network"],
    );
    pve.setup(&format!("{options} --management-router 203.0.113.1/25"));
    let guest = &pve.state().guests[&100];
    assert_has(&guest.config["net0"], &["bridge=vmbr1", "ip=203.0.113.11/25", "gw=203.0.113.1"]);
    assert_eq!(option(guest, "net2"), "name=eth2,bridge=vmbr0");
    assert_eq!(pve.agent_config(100)["loadbalancer"]["router"], "192.0.2.1");
    assert_eq!(pve.secret("pontoon-agents")["stringData"]["agents"], "203.0.113.11:9999");
}
