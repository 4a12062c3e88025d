//! A disk that Proxmox leaves behind, and that the provider cannot remove, is named and holds nothing up.

use pontoon_simulator::{Grant, TaskFault};
use serde_json::json;

use crate::world::{World, assert_says};

const DISK: &str = "shared:100/vm-100-disk-0.qcow2";

/// A token that sees every disk, and may delete only on the storage for ISOs.
async fn without_the_right_to_delete_disks() -> World {
    let world = World::usual().await;
    world.widen_token();
    let grant = Grant::new("/storage/shared", ["Datastore.Audit", "Datastore.AllocateSpace"]);
    world.proxmox.grant(&world.token.id, grant);
    world
}

async fn assert_named_and_left(world: &World, cause: &str) {
    let event = world.event("VolumeLeftBehind").await;
    assert_eq!(event["type"], "Warning");
    assert_says(&event["message"], &[cause, &format!("on pve1: pvesm free {DISK}")]);
    assert_eq!((world.vms(), world.unattached_volumes()), (vec![], vec![DISK.into()]));
}

#[tokio::test]
async fn a_deletion_ends_if_the_token_may_not_delete_the_disk() {
    let world = without_the_right_to_delete_disks().await;
    world.boot("m", json!({})).await;
    world.proxmox.make_volume_busy_once(DISK);
    world.remove_machine("m").await;
    assert_named_and_left(&world, "may not delete").await;
    assert_eq!(world.tasks("qmcreate"), [], "a placeholder is of no use");
}

#[tokio::test]
async fn a_deletion_ends_and_the_placeholder_goes_if_the_disk_stays_busy() {
    let world = World::usual().await;
    world.widen_token();
    world.boot("m", json!({})).await;
    (0..100).for_each(|_| world.proxmox.make_volume_busy_once(DISK));
    world.remove_machine("m").await;
    assert_named_and_left(&world, "resource busy").await;
}

#[tokio::test]
async fn a_token_for_one_pool_learns_from_the_task_of_a_disk_that_it_cannot_see() {
    let world = World::usual().await;
    let spec = json!({"disks": {"dataVolumes": [{"name": "data", "sizeGb": 1}]}});
    world.boot("m", spec).await;
    world.proxmox.make_volume_busy_once(DISK);
    world.remove_machine("m").await;
    assert_named_and_left(&world, "resource busy").await;
    world.event("Deleted").await;
    assert!(!json!(world.list("Event").await).to_string().contains("disk-1"), "that one is gone");
}

#[tokio::test]
async fn a_machine_is_made_again_after_a_failed_clone_has_left_a_disk() {
    let world = without_the_right_to_delete_disks().await;
    world.proxmox.hold_tasks("qmclone");
    world.proxmox.fail_next_task("qmclone", TaskFault::Fail("clone failed: I/O error".into()));
    world.add_machine("m", json!({})).await;
    world.machine_is("m", "Cloning").await;
    world.proxmox.add_volume("pve1", DISK, 8 << 30);
    world.proxmox.make_volume_busy_once(DISK);
    world.proxmox.release_tasks("qmclone");
    assert_eq!(world.booted("m").await.vmid, 101);
    world.remove_machine("m").await;
    assert_named_and_left(&world, "may not delete").await;
}
