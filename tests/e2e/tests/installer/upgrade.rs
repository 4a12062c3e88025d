//! A later run brings an older installation to what a first run makes today.

use pontoon_simulator::Sdn;
use serde_json::Value;

use crate::hosts::{Pve, Reply};
use crate::install::assert_the_ccm_only_reads;
use crate::support::*;

/// Takes from a flat pair its peer link, its memory and its hosts' TCP setting.
fn make_older(pve: &Pve) {
    let mut record: Value = serde_json::from_str(&pve.host("pve1").read(RECORD)).unwrap();
    record["settings"]
        .as_object_mut()
        .unwrap()
        .retain(|key, _| !["zone", "peer-vnet", "tag"].contains(&&**key));
    let is_new = |thing: &str| ["zone ", "vnet ", "liberal ", "/31-"].iter().any(|it| thing.contains(it));
    record["made"].as_array_mut().unwrap().retain(|thing| !is_new(thing.as_str().unwrap()));
    pve.host("pve1").write(RECORD, record.to_string());
    pve.simulator.edit_sdn(Sdn::clear);
    pve.admin("pvesh set /cluster/sdn");
    for (vmid, host) in [(100, "pve1"), (101, "pve2")] {
        pve.strip_peer_link(vmid);
        pve.run(host, &format!("pct set {vmid} --delete net3 --memory 512")).succeeded();
        pve.host(host).shell("rm /etc/sysctl.d/31-pontoon-k8s.conf");
        pve.edit(|it| it.host(host).liberal = false);
    }
}

#[test]
fn a_flat_pair_gets_its_peer_link_memory_and_tcp_setting_without_a_stop() {
    let pve = cluster(9, 2);
    let bare = pve.snapshot().lasting();
    pve.setup(FLAT_PAIR);
    let (fresh, config) = (pve.state(), pve.agent_config(101));
    assert_eq!(option(&fresh.guests[&101], "net3"), "name=eth3,bridge=k8sp");
    assert_eq!(config["group"]["peerInterface"], "eth3");

    make_older(&pve);
    pve.container(101).shell(&format!("sed -i 's/^group:/& # mine/' {AGENT_CONFIG}"));
    pve.intercept(|pve, command, carry_out| {
        if command == "100: systemctl restart lbagent" {
            pve.kill_program();
        }
        carry_out()
    });
    assert_eq!(pve.try_setup("").status, Reply::KILLED);
    pve.intercept(|_, _, carry_out| carry_out());
    pve.setup("");
    let commands = pve.take_commands().join("\n");
    assert_has(&commands, &["101: systemctl restart lbagent"]);
    assert!(!commands.contains("pct stop") && !commands.contains("pct shutdown"));
    assert_eq!((without_chance(&pve.state()), pve.agent_config(101)), (without_chance(&fresh), config));
    assert_has(&pve.container(101).read(AGENT_CONFIG), &["# mine"]);
    assert_has(&pve.changes_nothing(""), &["Nothing needs to change"]);

    pve.setup("--remove");
    assert_same(&pve.snapshot().lasting(), &bare);
}

#[test]
fn privileges_memory_and_the_zone_follow_the_cluster_even_while_a_service_is_dark() {
    let pve = cluster(8, 3);
    pve.setup(&format!("{ONE} {PAIR} --dhcp"));
    pve.admin("pct exec 100 -- lbctl create web --port 80 --target 198.51.100.11");
    pve.admin("pveum role modify Pontoon-k8s-CCM --append 1 --privs VM.Monitor");
    // As if pve3 had joined since.
    pve.admin("pvesh set /cluster/sdn/zones/k8s --peers 192.0.2.21,192.0.2.22");
    pve.admin("pvesh set /cluster/sdn");
    pve.edit(|it| it.host("pve2").conntrack_max = 1 << 21);
    pve.copy_dist("pve1", &dist("99.0.0"));

    assert_has(
        &pve.setup(""),
        &["take VM.Monitor away from the role Pontoon-k8s-CCM", "reports: web has no backend"],
    );
    assert_the_ccm_only_reads(&pve);
    let state = pve.state();
    assert!(state.guests.values().all(|guest| guest.config["memory"] == "1536"));
    assert_eq!(
        state.running_sdn[&("zones".into(), "k8s".into())]["peers"],
        "192.0.2.21,192.0.2.22,192.0.2.23"
    );
    assert_has(&pve.changes_nothing(""), &["Nothing needs to change"]);
}
