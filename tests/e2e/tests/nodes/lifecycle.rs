//! The shutdown taint, deletion, and the brake.

use std::time::Instant;

use pontoon_simulator::{Grant, Options};
use serde_json::json;
use uuid::Uuid;

use crate::{
    cluster::{Cluster, TOKEN, proxmox, vm},
    node::{Node, SHUTDOWN, has_taint, kubelet, kubelet_of, with},
};

async fn four_nodes(cluster: &Cluster) -> Vec<Node> {
    futures::future::join_all((100..104).map(|vmid| cluster.join(vm(vmid)))).await
}

#[tokio::test]
async fn a_stopped_vms_node_is_tainted_from_when_it_is_not_ready_until_it_is_again() {
    let cluster = Cluster::new().await;
    let _ccm = cluster.ccm();
    let node = cluster.join(vm(100)).await;
    cluster.pve.set_running(100, false);
    cluster.rounds(4).await;
    assert!(!has_taint(&node.get().await, SHUTDOWN));
    node.set_ready(false).await;
    node.until("to be tainted", |node| has_taint(node, SHUTDOWN)).await;

    cluster.pve.set_running(100, true);
    cluster.rounds(4).await;
    assert!(has_taint(&node.get().await, SHUTDOWN));
    node.set_ready(true).await;
    node.until("to lose the taint", |node| !has_taint(node, SHUTDOWN)).await;
}

#[tokio::test]
async fn with_a_pool_scoped_token_and_the_default_period_a_destroyed_vms_node_is_deleted() {
    let cluster = Cluster::new().await;
    cluster.pve.add_guest(vm(200).pool("others").running());
    let _ccm = cluster.ccm_with(&[]);
    let node = cluster.join(vm(100)).await;
    node.set_ready(false).await;

    // Just after a list is the worst moment.
    cluster.rounds(1).await;
    cluster.pve.set_running(100, false);
    cluster.pve.admin("DELETE", "/nodes/pve1/qemu/100", &[]).unwrap();
    cluster.pve.settle();
    let destroyed = Instant::now();
    node.deleted().await;
    eprintln!("the Node was deleted {:.1?} after its VM was destroyed", destroyed.elapsed());
    node.wait_for_event("Normal DeletingNode", "VMID 100 is free").await;
}

#[tokio::test]
async fn without_sys_audit_nothing_is_deleted_and_the_warning_says_so() {
    let cluster = Cluster::new().await;
    cluster.pve.revoke(TOKEN, "/");
    let _ccm = cluster.ccm();
    let node = cluster.join(vm(100)).await;
    node.set_ready(false).await;
    cluster.pve.remove_guest(100);
    node.wait_for_event("Warning InstanceLookupFailed", "grant Sys.Audit on /").await;
    cluster.pve.grant(TOKEN, Grant::new("/", ["Sys.Audit"]));
    node.deleted().await;
}

#[tokio::test]
async fn a_vmid_that_is_reused_at_once_loses_its_old_node_though_the_list_shows_no_change() {
    let cluster = Cluster::new().await;
    let _ccm = cluster.ccm();
    let old = cluster.join(vm(100)).await;
    cluster.pve.freeze_statistics(true);
    cluster.pve.remove_guest(100);
    let successor = cluster.run(vm(100));
    old.set_ready(false).await;
    let new = cluster.register(kubelet_of(&successor)).await;

    old.deleted().await;
    old.wait_for_event("Normal DeletingNode", "now belongs to another guest").await;
    assert_eq!(
        new.initialized().await["spec"]["providerID"],
        format!("proxmox://{}", successor.uuid().unwrap())
    );
}

#[tokio::test]
async fn a_ready_node_is_never_deleted_and_a_restarted_ccm_needs_only_what_the_node_records() {
    let cluster = Cluster::new().await;
    let ccm = cluster.ccm();
    let node = cluster.join(vm(100)).await;
    cluster.pve.remove_guest(100);
    node.wait_for_event("Warning InstanceNotFound", "The Node is Ready").await;
    cluster.wait_for_rounds(2).await;
    drop(ccm);
    node.set_ready(false).await;
    let _ccm = cluster.ccm();
    node.deleted().await;
}

#[tokio::test]
async fn a_node_whose_vmid_was_never_known_is_kept() {
    let cluster = Cluster::new().await;
    let uuid = Uuid::new_v4();
    let node =
        cluster.register(with(kubelet(uuid), &["spec", "providerID"], format!("proxmox://{uuid}"))).await;
    node.set_ready(false).await;
    let _ccm = cluster.ccm();
    node.wait_for_event("Warning InstanceNotFound", &uuid.to_string()).await;
    cluster.wait_for_rounds(2).await;
    node.get().await;
}

#[tokio::test]
async fn the_brake_holds_when_most_vms_vanish_and_is_released_as_its_warning_says() {
    let cluster = Cluster::new().await;
    let _ccm = cluster.ccm();
    let nodes = four_nodes(&cluster).await;
    (100..103).for_each(|vmid| cluster.pve.remove_guest(vmid));
    // They stop being Ready one by one, which must not let the first slip through.
    for node in &nodes[..3] {
        node.set_ready(false).await;
        node.wait_for_event("Warning NodeDeletionHeld", "nodes.max_absent_percent").await;
    }
    cluster.wait_for_rounds(2).await;
    for node in &nodes {
        node.get().await;
    }
    cluster.configure(json!({"clusters": [cluster.east()], "nodes": {"max_absent_percent": 75}}));
    for node in &nodes[..3] {
        node.deleted().await;
    }
    nodes[3].get().await;
}

#[tokio::test]
async fn a_config_that_names_the_wrong_cluster_deletes_nothing() {
    let cluster = Cluster::new().await;
    let ccm = cluster.ccm();
    let nodes = four_nodes(&cluster).await;
    drop(ccm);
    let (wrong, token) = proxmox(Options::default()).await;
    wrong.add_guest(vm(100).running());
    cluster.configure(json!({"clusters": [cluster.region("east", &wrong, &token)]}));
    nodes[0].set_ready(false).await;
    let _ccm = cluster.ccm();
    nodes[0].wait_for_event("Warning NodeDeletionHeld", "4 of 4 Nodes").await;
    nodes[0].get().await;
}

#[tokio::test]
async fn the_brake_never_holds_back_a_single_node() {
    let cluster = Cluster::new().await;
    cluster.configure(json!({"clusters": [cluster.east()], "nodes": {"max_absent_percent": 0}}));
    let _ccm = cluster.ccm();
    let node = cluster.join(vm(100)).await;
    node.set_ready(false).await;
    cluster.pve.remove_guest(100);
    node.deleted().await;
}
