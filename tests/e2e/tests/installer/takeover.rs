//! Today's installer takes over what the installer of `a70a104` has made.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::hosts::{Pve, Snapshot, Systems, machine};
use crate::support::*;

/// fixture/README.md describes it.
#[derive(Deserialize)]
struct Recording {
    commands: Vec<[String; 2]>,
    tokens: BTreeMap<String, String>,
    systems: Systems,
    files: Vec<[String; 4]>,
}

/// A pair on Proxmox 8, with a newer release in dist/. Also gives the cluster as it was before the installation.
pub fn installed_by_a70a104() -> (Arc<Pve>, Snapshot) {
    let recording: Recording = serde_json::from_str(include_str!("fixture/a70a104.json")).unwrap();
    let pve = cluster(8, 2);
    let bare = pve.snapshot().lasting();
    recording.commands.iter().for_each(|[host, line]| drop(pve.run(host, line).succeeded()));
    recording.tokens.iter().for_each(|(id, secret)| pve.simulator.set_secret(id, secret));
    for [place, path, mode, text] in &recording.files {
        let machine = place.parse().map_or_else(|_| pve.host(place), |vmid| pve.container(vmid));
        machine.enter(|| machine::write(path, text.as_bytes(), u32::from_str_radix(mode, 8).unwrap()));
    }
    for vmid in recording.systems.containers.keys() {
        pve.link_programs(*vmid);
    }
    pve.edit(|systems| *systems = recording.systems);
    pve.copy_dist("pve1", &dist("99.0.0"));
    pve.take_commands();
    (pve, bare)
}

#[test]
fn it_is_brought_up_to_date_with_the_same_containers_addresses_and_credentials() {
    let (pve, bare) = installed_by_a70a104();
    let (old, config) = (pve.state(), [100, 101].map(|vmid| pve.agent_config(vmid)));
    let (ca, variables) = (pve.container(100).read("/etc/lbmanager/ca.pem"), pve.output("clusterctl.env"));

    pve.changes_nothing("--dry-run");
    let said = pve.setup("");
    assert_has(&said, &["install pontoon-agent 99.0.0", "take VM.Monitor away", "k8s is ready"]);
    assert!(!said.contains("is not as it was written"), "{said}");
    let commands = pve.take_commands().join("\n");
    for harmful in
        ["pct create", "pct stop", "pct shutdown", "pct destroy", "systemctl stop", "pvesh set /cluster/sdn"]
    {
        assert!(!commands.contains(harmful), "it ran {harmful}");
    }

    let new = pve.state();
    assert_eq!((&new.tokens, &new.running_sdn), (&old.tokens, &old.running_sdn));
    for (vmid, config) in [100, 101].into_iter().zip(config) {
        let mut expected = old.guests[&vmid].clone();
        expected.set("memory", 1024);
        assert_eq!((&new.guests[&vmid], pve.agent_config(vmid)), (&expected, config));
        assert_eq!(pve.container(vmid).read("/etc/lbmanager/ca.pem"), ca);
    }
    pve.assert_credentials_work(&[100, 101]);
    assert_eq!(pve.output("clusterctl.env"), variables);
    let clusterctl: Value = serde_saphyr::from_str(&pve.output("clusterctl.yaml")).unwrap();
    assert_eq!(clusterctl["GATEWAY"], "198.51.100.1");

    // The options that it was installed with are still understood.
    assert_has(&pve.changes_nothing(&format!("{ONE} {PAIR} --dhcp --metrics")), &["Nothing needs to change"]);
    pve.setup("--remove");
    assert_same(&pve.snapshot().lasting(), &bare);
}

#[test]
fn it_can_be_removed_as_it_is() {
    let (pve, bare) = installed_by_a70a104();
    pve.setup("--remove");
    assert_same(&pve.snapshot().lasting(), &bare);
}
