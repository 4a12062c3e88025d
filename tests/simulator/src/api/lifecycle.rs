//! Starting, stopping, migrating and destroying a guest.

use super::{Refusal, Reply, Request};
use crate::{
    Guest, HostState,
    guest::{family, is_cdrom, main_value, property},
    volumes::{is_cloud_init, storage_of, volume_in, with_volume},
    world::World,
    world::tasks::Job,
};

fn begin(world: &mut World, request: &Request, verb: &str, job: Job) -> Reply {
    let kind = format!("{}{verb}", if request.kind() == "lxc" { "vz" } else { "qm" });
    Ok(world.begin(&request.caller, request.host(), &kind, request.need("vmid")?, job).into())
}

/// The task only files the request. HA carries it out later, in a task of its own.
fn ask_ha(world: &mut World, request: &Request, running: bool) -> Reply {
    world.check_quorum()?;
    let guest = request.guest(world)?;
    let (vmid, verb) = (guest.vmid, if running { "start" } else { "stop" });
    guest.ha = Some(if running { "started" } else { "stopped" }.into());
    let host = request.host().to_owned();
    let job = Job::default().work(0.5, move |world| {
        let later = Job::default().work(15.0, move |world| {
            if world.guests.get(&vmid).is_some_and(|guest| guest.ha.is_some()) {
                world.set_power(vmid, running);
            }
            Ok(())
        });
        world.begin("root@pam", &host, &format!("qm{verb}"), vmid, later);
        Ok(())
    });
    Ok(world.begin(&request.caller, request.host(), &format!("ha{verb}"), vmid, job).into())
}

pub(super) fn start(world: &mut World, request: &Request) -> Reply {
    if request.guest(world).is_ok_and(|guest| guest.ha.is_some()) {
        return ask_ha(world, request, true);
    }
    let deferred = request.clone();
    let job = Job::default().work(2.0, move |world| {
        world.check_quorum()?;
        let guest = deferred.unlocked_guest(world)?.clone();
        check_can_start(world, &guest)?;
        world.set_power(guest.vmid, true);
        Ok(())
    });
    begin(world, request, "start", job)
}

fn check_can_start(world: &mut World, guest: &Guest) -> Result<(), String> {
    if guest.is_template() {
        return Err("you can't start a vm if it's a template".into());
    }
    if guest.running {
        return Err(format!("VM {} already running", guest.vmid));
    }
    for volume in guest.drives().filter_map(|(_, drive)| volume_in(drive)) {
        world.volume(&guest.host, volume)?;
    }
    let mut nics = guest.config.iter().filter(|(key, _)| family(key) == "net");
    nics.try_for_each(|(key, nic)| check_can_plug(world, guest, key, nic))
}

pub(super) fn check_can_plug(world: &mut World, guest: &Guest, key: &str, nic: &str) -> Result<(), String> {
    let (host, Some(bridge)) = (&world.hosts[&guest.host], property(nic, "bridge")) else { return Ok(()) };
    let is_vnet = host.vnets.iter().any(|vnet| vnet == bridge);
    if !is_vnet && host.bridges.iter().all(|own| own != bridge) {
        return Err(format!("bridge '{bridge}' does not exist"));
    }
    let most = if is_vnet { 1450 } else { host.bridge_mtu.unwrap_or(1500) };
    if let Some(mtu) = property(nic, "mtu").filter(|mtu| mtu.parse().is_ok_and(|mtu: u32| mtu > most)) {
        return Err(format!(
            "netdev {key}: MTU '{mtu}' is bigger than the bridge MTU '{most}' - adjust the MTU for the network \
             device in the VM configuration, while ensuring that the bridge is configured as desired."
        ));
    }
    if is_vnet && !world.vlan_aware_vnets && property(nic, "tag").is_some() {
        world.tasks.print(format!("vm vlans are not allowed on vnet {bridge}"));
        world.tasks.print(format!(
            "kvm: -netdev type=tap,id={key}: network script pve-bridge failed with status 6400"
        ));
        return Err("start failed: QEMU exited with code 1".into());
    }
    Ok(())
}

pub(super) fn stop(world: &mut World, request: &Request) -> Reply {
    power_off(world, request, "stop", 2.0)
}

pub(super) fn shutdown(world: &mut World, request: &Request) -> Reply {
    power_off(world, request, "shutdown", 8.0)
}

fn power_off(world: &mut World, request: &Request, verb: &str, seconds: f64) -> Reply {
    if request.guest(world).is_ok_and(|guest| guest.ha.is_some()) {
        return ask_ha(world, request, false);
    }
    let deferred = request.clone();
    let job = Job::default().work(seconds, move |world| {
        if deferred.kind() == "qemu" {
            world.check_vm_exists(deferred.host(), deferred.number("vmid").unwrap_or_default())?;
        }
        let vmid = deferred.unlocked_guest(world)?.vmid;
        world.set_power(vmid, false);
        Ok(())
    });
    begin(world, request, verb, job)
}

/// The configuration says "template" before any disk has been converted.
pub(super) fn make_template(world: &mut World, request: &Request) -> Reply {
    check_can_convert(world, request)?;
    let (first, second) = (request.clone(), request.clone());
    let job = Job::default()
        .then(0.5, move |world| {
            check_can_convert(world, &first)?;
            first.guest(world).map(|guest| guest.set("template", 1))
        })
        .work(1.0, move |world| {
            let guest = second.guest(world)?.clone();
            let chosen = |key: &str| second.get("disk").is_none_or(|disk| disk == key);
            for (key, drive) in guest.drives().filter(|(key, drive)| chosen(key) && !is_cdrom(drive)) {
                let old = main_value(drive);
                let new = old.replace(":vm-", ":base-").replace("/vm-", "/base-");
                if world.storage_on(&guest.host, storage_of(old))?.kind != "lvm" {
                    second.guest(world)?.set(key, drive.replace(old, &new));
                    world.volume(&guest.host, old)?.id = new;
                }
            }
            Ok(())
        });
    begin(world, request, "template", job)
}

fn check_can_convert(world: &mut World, request: &Request) -> Result<(), String> {
    match request.unlocked_guest(world)? {
        guest if guest.is_template() && request.get("disk").is_none() => {
            Err("you can't convert a template to a template".into())
        }
        guest if guest.running => Err("you can't convert a VM to template if VM is running".into()),
        _ => Ok(()),
    }
}

fn check_can_destroy(guest: &Guest, request: &Request) -> Result<(), String> {
    let vmid = guest.vmid;
    if guest.get("protection") == Some("1") {
        return Err(format!("can't remove VM {vmid} - protection mode enabled"));
    }
    if guest.ha.is_some() && !request.flag("purge") {
        return Err(format!(
            "unable to remove VM {vmid} - used in HA resources and purge parameter not set."
        ));
    }
    // Only a container's call has this parameter.
    if guest.running && !request.flag("force") {
        return Err(format!("VM {vmid} is running - destroy failed"));
    }
    Ok(())
}

pub(super) fn destroy(world: &mut World, request: &Request) -> Reply {
    check_can_destroy(request.guest(world)?, request)?;
    let deferred = request.clone();
    let job = Job::default().work(3.0, move |world| {
        world.check_quorum()?;
        let guest = deferred.unlocked_guest(world)?.clone();
        check_can_destroy(&guest, &deferred)?;
        if world.volumes.iter().any(|volume| volume.base == Some(guest.vmid)) {
            return Err(format!("base volume of VM {} is still in use by linked cloned", guest.vmid));
        }
        world.remove_guest(guest.vmid, deferred.flag("destroy-unreferenced-disks"));
        Ok(())
    });
    begin(world, request, "destroy", job)
}

pub(super) fn migrate(world: &mut World, request: &Request) -> Reply {
    let (target, storage) =
        (request.need("target")?.to_owned(), request.get("targetstorage").map(String::from));
    if target == request.host() {
        return Err(Refusal::parameter("target", "target is local node."));
    }
    world.check_quorum()?;
    if !world.hosts.contains_key(&target) {
        return Err(format!("no such cluster node '{target}'").into());
    }
    let guest = request.unlocked_guest(world)?;
    let vmid = guest.vmid;
    if guest.running && !request.flag("online") {
        return Err(Refusal::new(500, "can't migrate running VM without --online"));
    }
    if let Some(storage) = &storage {
        world.require(&request.caller, &format!("/storage/{storage}"), &["Datastore.AllocateSpace"])?;
        world.storage_on(&target, storage)?;
    }
    let unlock = move |world: &mut World| {
        world.guests.get_mut(&vmid).and_then(|guest| guest.config.remove("lock"));
        Ok(())
    };
    let deferred = request.clone();
    let job = Job::default()
        .then(0.5, move |world| {
            let guest = deferred.unlocked_guest(world)?.clone();
            // Proxmox gives the reason only in the task's log.
            if !can_migrate(world, &guest, deferred.flag("with-local-disks")) {
                world
                    .tasks
                    .print("ERROR: migration aborted (duration 00:00:00): can't migrate VM - check log");
                return Err("migration aborted".into());
            }
            deferred.guest(world)?.set("lock", "migrate");
            Ok(())
        })
        .work(15.0, move |world| {
            let reachable = world.hosts[&target].state == HostState::Online;
            let moved = reachable && world.relocate(vmid, &target, storage.as_deref()).is_ok();
            moved.then_some(()).ok_or_else(|| "migration aborted".into())
        })
        .then(1.0, unlock)
        .undo(unlock);
    Ok(world.begin(&request.caller, request.host(), "qmigrate", vmid, job).into())
}

fn can_migrate(world: &mut World, guest: &Guest, with_local_disks: bool) -> bool {
    guest.drives().filter(|(_, drive)| volume_in(drive).is_some()).all(|(_, drive)| {
        world.volume(&guest.host, main_value(drive)).is_ok_and(|volume| {
            let is_iso = is_cdrom(drive) && !is_cloud_init(drive);
            volume.host.is_none()
                || (!is_iso && volume.base.is_none() && (with_local_disks || !guest.running))
        })
    })
}

impl World {
    /// Moves a guest to another host, and its local disks to `storage` or the storage of the same name.
    pub fn relocate(&mut self, vmid: u32, target: &str, storage: Option<&str>) -> Result<(), String> {
        let before = self.guests.get(&vmid).ok_or_else(|| format!("no such VMID '{vmid}'"))?.clone();
        let mut after = Guest { host: target.into(), ..before.clone() };
        let mut copied = vec![];
        for (key, drive) in before.drives().filter(|(_, drive)| volume_in(drive).is_some()) {
            let volume = self.volume(&before.host, main_value(drive))?.clone();
            if volume.host.is_some() && volume.owner.is_some() {
                let size_bytes = Some(volume.size_bytes).filter(|_| !is_cloud_init(drive));
                let copy = self.allocate(&after, storage.unwrap_or(storage_of(&volume.id)), size_bytes)?;
                after.set(key, with_volume(drive, &copy, volume.size_bytes));
                copied.push(volume.id);
            }
        }
        for id in copied {
            self.free_or_warn(&before.host, &id);
        }
        self.guests.insert(vmid, after);
        Ok(())
    }
}
