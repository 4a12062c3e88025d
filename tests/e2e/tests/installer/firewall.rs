//! Proxmox's firewall.

use serde_json::json;

use crate::support::*;

const RULES: &str = "/cluster/firewall/rules";

#[test]
fn filters_are_turned_off_and_what_else_is_in_the_way_is_named() {
    let pve = cluster(9, 2);
    let set = |path: &str, value| pve.simulator.edit_firewall(|all| _ = all.insert(path.into(), value));
    let datacenter = "# ours\n[OPTIONS]\n\npolicy_out: ACCEPT\nEnable: 1\n\n[ALIASES]\nenable 192.0.2.9\n";
    pve.host("pve1").write(DATACENTER_FIREWALL, datacenter);
    set("/nodes/pve1/firewall/options", json!({"nf_conntrack_max": 300_000}));
    let rule =
        json!([{"type": "in", "action": "ACCEPT", "proto": "udp", "dport": "53,4700:4800", "enable": 1}]);
    set("/nodes/pve1/firewall/rules", rule);
    let before = pve.snapshot().lasting();

    // Only pve1 admits VXLAN so far.
    pve.setup(ONE);
    let ours = pve.state().firewall[RULES].clone();
    assert_eq!((&ours[0]["dport"], &ours[0]["source"]), (&json!("4789"), &json!("192.0.2.21,192.0.2.22")));
    let options = "/lxc/100/firewall/options";
    assert_eq!(pve.state().firewall[options], json!({"macfilter": 0, "ipfilter": 0}));
    assert_eq!(pve.state().firewall["/nodes/pve1/firewall/options"], json!({"nf_conntrack_max": 1 << 20}));

    set(options, json!({"enable": 1, "macfilter": 0, "ipfilter": 1}));
    set("/lxc/100/firewall/ipset", json!([{"name": "ipfilter-net2"}]));
    pve.admin("pct set 100 --net2 name=eth2,bridge=vmbr0,firewall=1");
    let said = pve.setup("");
    assert_has(
        &said,
        &["the IP set ipfilter-net2 of k8s-lb1 drops VIPs", "no rule of k8s-lb1 admits on net2"],
    );
    assert!(!said.contains("4789"), "{said}");
    assert_eq!(pve.state().firewall[options], json!({"enable": 1, "macfilter": 0, "ipfilter": 0}));

    let theirs = json!({"type": "in", "action": "DROP", "dport": "23"});
    set(RULES, json!([theirs, ours[0]]));
    pve.setup("--remove");
    pve.simulator.edit_firewall(|all| assert_eq!(all.remove(RULES), Some(json!([theirs]))));
    assert_same(&pve.snapshot().lasting(), &before);
}

#[test]
fn a_rule_counts_only_for_its_own_addresses_and_interface() {
    let pve = cluster(9, 2);
    pve.host("pve1").write(DATACENTER_FIREWALL, "[OPTIONS]\nenable: 1\n");
    // The nodes reach the API from another network than the hosts'.
    let options = "--dry-run --no-probe --egress 198.18.0.10/24 --router 198.18.0.1 --management 198.18.0.11 \
                   --range 198.18.0.100-198.18.0.149 --subnet 198.51.100.0/24";
    for (key, value, admits) in [
        ("source", "203.0.113.0/24", false),
        ("source", "+office", false),
        ("dest", "203.0.113.7", false),
        ("iface", "wg0", false),
        ("sport", "53", false),
        ("source", "192.0.2.21-192.0.2.22,198.18.0.0/24", true),
        ("dest", "192.0.2.0/24", true),
        ("iface", "vmbr0", true),
    ] {
        let rules = json!([{"type": "in", "action": "ACCEPT", "enable": 1, key: value}]);
        pve.simulator.edit_firewall(|all| _ = all.insert(RULES.into(), rules));
        let said = pve.setup(options);
        let needed = ["admit UDP port 4789", "--dport 8006"].map(|words| said.contains(words));
        assert_eq!(needed, [!admits; 2], "{key} {value}: {said}");
    }
}
