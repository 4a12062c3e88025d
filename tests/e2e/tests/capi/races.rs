//! VMIDs are first come, first served, and come back at once. Only our own VMs may ever be touched.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use pontoon_simulator::{Call, Guest, GuestSpec, Phase, Simulator, TaskFault, Verdict};
use serde_json::json;

use crate::world::{World, proxmox};

/// Takes a VMID as a person would, which fails if it has just been taken.
fn take_vmid(proxmox: &Simulator, vmid: &str) {
    let host = fastrand::choice(["pve1", "pve2", "pve3"]).unwrap();
    let options = [("vmid", vmid), ("name", "stranger"), ("scsi0", "shared:1")];
    let _ = proxmox.admin("POST", &format!("/nodes/{host}/qemu"), &options);
}

/// A write to a guest, a disk or an ISO that is not the caller's. Each VM is named after its manager.
fn foreign_write(proxmox: &Simulator, call: &Call) -> Option<String> {
    let parts: Vec<_> = call.path.split('/').collect();
    let vmid = match parts[..] {
        _ if !call.is_write() || call.path.ends_with("/clone") => return None,
        ["", "nodes", _, "qemu", vmid, ..] => vmid.parse().ok()?,
        _ => proxmox.volumes().iter().find(|volume| call.path.ends_with(&volume.id))?.owner?,
    };
    let (guest, manager) = (proxmox.guest(vmid)?, call.caller.split('@').next()?);
    (!guest.name()?.starts_with(&format!("{manager}-"))).then(|| format!("{call:?} touched {guest:?}"))
}

#[tokio::test]
async fn two_managers_and_a_stranger_race_for_vmids_while_fifty_machines_come_and_go() {
    let proxmox = proxmox().await;
    let other_range = json!({"ipv4Config": {"addresses": ["198.51.100.201-198.51.100.250"]}});
    let worlds = [World::on(proxmox.clone(), json!({})).await, World::on(proxmox.clone(), other_range).await];
    let trespasses = Arc::new(Mutex::new(Vec::new()));
    let (hooked, noted) = (proxmox.clone(), trespasses.clone());
    proxmox.set_hook(move |call, phase| {
        if phase == Phase::Before {
            noted.lock().unwrap().extend(foreign_write(&hooked, &call));
            call.params
                .get("newid")
                .filter(|_| fastrand::u8(..4) == 0)
                .inspect(|vmid| take_vmid(&hooked, vmid));
        }
        async { Verdict::Continue }
    });

    let machines = futures::stream::iter(0..50).for_each_concurrent(12, async |number| {
        let world = &worlds[number % 2];
        let name = format!("{}-{number}", world.namespace);
        world.add_machine(&name, json!({})).await;
        if number % 5 == 0 {
            // Deleted at whatever step it has reached.
            world
                .until("PVEMachine", &name, "have a VMID", |it| it["status"]["virtualMachineID"].is_number())
                .await;
        } else {
            assert!(world.booted(&name).await.running);
        }
        world.remove_machine(&name).await;
    });
    let mut strangers = BTreeMap::<u32, Guest>::new();
    let mut made = 0;
    let mut check_strangers = |leave: bool| {
        for guest in proxmox
            .guests()
            .into_iter()
            .filter(|it| it.name() == Some("stranger") && it.get("lock").is_none())
        {
            strangers.entry(guest.vmid).or_insert_with(|| (guest, made += 1).0);
        }
        for (vmid, guest) in &strangers {
            assert_eq!(proxmox.guest(*vmid).as_ref(), Some(guest));
            assert!(
                proxmox.volumes().iter().any(|volume| volume.owner == Some(*vmid)),
                "{vmid} lost its disk"
            );
        }
        if leave && strangers.len() > 5 {
            let vmid = *fastrand::choice(strangers.keys()).unwrap();
            strangers.remove(&vmid);
            proxmox.remove_guest(vmid);
        }
    };
    let stranger = async {
        loop {
            tokio::time::sleep(Duration::from_millis(150)).await;
            check_strangers(true);
            if fastrand::u8(..4) == 0 {
                take_vmid(&proxmox, proxmox.admin("GET", "/cluster/nextid", &[]).unwrap().as_str().unwrap());
            }
        }
    };
    tokio::select! {
        () = machines => {}
        _ = stranger => {}
    }
    proxmox.settle();
    check_strangers(false);

    assert_eq!(*trespasses.lock().unwrap(), [""; 0]);
    assert_eq!(worlds[0].vms(), Vec::from_iter(strangers.into_values()));
    assert_eq!(worlds[0].unattached_volumes(), [""; 0]);
    let clones = proxmox.calls().iter().filter(|call| call.path.ends_with("/clone")).count();
    assert!(clones > 50 && made > 0, "nobody lost a race: {clones} clones, {made} strangers");
}

#[tokio::test]
async fn of_two_clusters_that_are_offered_the_same_vmid_the_loser_picks_another() {
    let proxmox = proxmox().await;
    proxmox.make_vnets_vlan_aware();
    let worlds =
        [World::on(proxmox.clone(), json!({})).await, World::on(proxmox.clone(), json!({"vlan": 7})).await];
    let both_asking = Arc::new(tokio::sync::Barrier::new(2));
    proxmox.set_hook(move |call, phase| {
        let both_asking = both_asking.clone();
        async move {
            if phase == Phase::Before && call.params.get("newid").is_some_and(|vmid| vmid == "100") {
                // A third attempt at this VMID would find nobody to wait for.
                let _ = tokio::time::timeout(Duration::from_secs(20), both_asking.wait()).await;
            }
            Verdict::Continue
        }
    });
    let (a, b) = tokio::join!(worlds[0].boot("a", json!({})), worlds[1].boot("b", json!({})));
    assert_eq!((a.vmid.min(b.vmid), a.vmid.max(b.vmid), worlds[0].vms().len()), (100, 101, 2));
    let asked_for_100 =
        proxmox.calls().iter().filter(|call| call.params.get("newid").is_some_and(|id| id == "100")).count();
    assert!(asked_for_100 >= 2);
}

#[tokio::test]
async fn when_a_clone_fails_and_another_vm_takes_its_vmid_the_deletion_spares_that_vm() {
    let mut world = World::usual().await;
    world.proxmox.hold_tasks("qmclone");
    world.proxmox.fail_next_task("qmclone", TaskFault::Fail("clone failed: out of space".into()));
    world.add_machine("a", json!({})).await;
    assert_eq!(world.machine_is("a", "Cloning").await["virtualMachineID"], 100);
    world.stop().await;
    world.proxmox.release_tasks("qmclone");
    world.proxmox.settle();
    // It has our VM's very name and disk.
    let theirs = world.proxmox.add_guest(GuestSpec::vm(100, "a").set("scsi0", "shared:8").running());

    world.delete("PVEMachine", "a").await;
    world.start();
    world.gone("PVEMachine", "a").await;
    assert_eq!(world.vms(), [theirs]);
    assert!(world.proxmox.volumes().iter().any(|volume| volume.owner == Some(100)));
}

#[tokio::test]
async fn a_leftover_disk_is_spared_if_its_vmid_is_taken_while_its_removal_is_announced() {
    let world = World::usual().await;
    let vmid = world.boot("a", json!({})).await.vmid;
    world.proxmox.make_volume_busy_once("disk-0");
    let (hooked, listed) = (world.proxmox.clone(), AtomicBool::new(false));
    world.proxmox.set_hook(move |call, phase| {
        if phase == Phase::After && hooked.guest(vmid).is_none() {
            let lists_disks = call.params.get("content").is_some_and(|content| content == "images");
            // The last of the planner's looks: the VMID is still free after the disk has been listed.
            if listed.fetch_or(lists_disks, Ordering::Relaxed) && call.path.ends_with("/nextid") {
                hooked.add_guest(GuestSpec::vm(vmid, "stranger"));
            }
        }
        async { Verdict::Continue }
    });
    world.remove_machine("a").await;
    world.event("VolumeLeftBehind").await;
    assert!(world.proxmox.volumes().iter().any(|volume| volume.owner == Some(vmid)));
}

/// Every look that the provider can take shows a disk with its VM's name, and then a free VMID.
#[tokio::test]
async fn a_disk_is_spared_whose_vm_takes_the_vmid_after_the_last_look() {
    let world = World::usual().await;
    world.widen_token();
    let vmid = world.boot("a", json!({})).await.vmid;
    let (hooked, stays) = (world.proxmox.clone(), Arc::new(AtomicBool::new(false)));
    let arrived = stays.clone();
    world.proxmox.set_hook(move |call, phase| {
        let lists_disks = call.params.get("content").is_some_and(|content| content == "images");
        let acts = call.is_write() && (call.path.contains("-disk-") || call.path.ends_with("/qemu"));
        match (phase, hooked.guest(vmid)) {
            (Phase::Before, None) if lists_disks || acts => {
                hooked.add_guest(GuestSpec::vm(vmid, "stranger").set("scsi0", "shared:1"));
                stays.store(acts, Ordering::Relaxed);
            }
            (Phase::After, Some(guest))
                if lists_disks && guest.name() == Some("stranger") && !stays.load(Ordering::Relaxed) =>
            {
                hooked.remove_guest(vmid);
            }
            _ => {}
        }
        async { Verdict::Continue }
    });
    world.remove_machine("a").await;
    world.proxmox.settle();
    assert!(arrived.load(Ordering::Relaxed));
    assert!(
        world.proxmox.volumes().iter().any(|volume| volume.owner == Some(vmid)),
        "the stranger lost its disk"
    );
}

#[tokio::test]
async fn a_vm_that_replaces_ours_under_the_same_vmid_and_notes_is_spared() {
    let world = World::usual().await;
    let ours = world.boot("a", json!({})).await;
    world.proxmox.remove_guest(ours.vmid);
    let lookalike = GuestSpec::vm(ours.vmid, "a").set("description", ours.get("description").unwrap());
    let theirs = world.proxmox.add_guest(lookalike.on(&ours.host).set("scsi0", "shared:8").running());
    world.remove_machine("a").await;
    assert_eq!((world.vms(), world.unattached_volumes()), (vec![theirs], vec![]));
    assert!(world.proxmox.volumes().iter().any(|volume| volume.owner == Some(ours.vmid)));
}

#[tokio::test]
async fn a_vmid_range_is_kept_to_without_hidden_guests_old_disks_or_the_csi_vmid() {
    let world = World::usual().await;
    world.widen_token();
    world.proxmox.add_guest(GuestSpec::container(9997, "hidden"));
    world.proxmox.grant(&world.token.id, pontoon_simulator::Grant::no_access("/vms/9997"));
    world.proxmox.add_volume("pve1", "shared:9998/vm-9998-disk-0.raw", 1 << 30);
    let range = json!({"vmIDRange": {"start": 9997, "end": 10000}});
    assert_eq!(world.boot("a", range.clone()).await.vmid, 10000);
    world.add_machine("b", range).await;
    world.machine_is("b", "NoFreeVMID").await;
    world.remove_machine("a").await;
    assert_eq!(world.booted("b").await.vmid, 10000);
}
