//! Creating a VM, and reading and changing a guest's options.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    Refusal, Reply, Request, USE_STORAGE, lifecycle::check_can_plug, listing::merged, pools::check_pool,
};
use crate::{
    Guest, Version,
    guest::{family, is_cdrom, is_drive, main_value, property},
    volumes::{is_cloud_init, storage_of, volume_in, with_volume},
    world::World,
    world::access::ROOT,
    world::tasks::Job,
};

/// Parameters that steer the call and are not options.
const CALL_PARAMETERS: &[&str] =
    &["node", "vmid", "digest", "delete", "skiplock", "background_delay", "pool", "start"];
/// The others read back as strings, even `memory` and `agent`.
const NUMERIC: &[&str] = &[
    "cores",
    "sockets",
    "vcpus",
    "onboot",
    "template",
    "protection",
    "numa",
    "balloon",
    "swap",
    "unprivileged",
];

pub(super) fn read(world: &mut World, request: &Request) -> Reply {
    let guest = request.guest(world)?;
    let mut options = guest.config.clone();
    for (key, value) in guest.pending.iter().filter(|_| !request.flag("current")) {
        match value {
            Some(value) => options.insert(key.clone(), value.clone()),
            None => options.remove(key),
        };
    }
    options.insert("digest".into(), guest.digest());
    Ok(options.iter().map(|(key, value)| (key, typed(guest, key, value))).collect())
}

fn typed(guest: &Guest, key: &str, value: &str) -> Value {
    let is_numeric = NUMERIC.contains(&key) || (guest.container && key == "memory");
    value.parse::<u64>().ok().filter(|_| is_numeric).map_or(value.into(), Value::from)
}

pub(super) fn pending(world: &mut World, request: &Request) -> Reply {
    let guest = &*request.guest(world)?;
    let keys: BTreeSet<_> = guest.config.keys().chain(guest.pending.keys()).collect();
    let entries = keys.into_iter().map(|key| {
        let (value, next) = (guest.get(key).map(|value| typed(guest, key, value)), guest.pending.get(key));
        let pending = next.and_then(|next| Some(typed(guest, key, next.as_ref()?)));
        let delete = next.filter(|next| next.is_none()).map(|_| 1);
        merged(json!({ "key": key }), json!({"value": value, "pending": pending, "delete": delete}))
    });
    Ok(entries.collect())
}

/// Each option to set, and each to delete, which come first.
fn changes(request: &Request) -> Vec<(String, Option<String>)> {
    let deleted = request
        .get("delete")
        .into_iter()
        .flat_map(|keys| keys.split([',', ';']))
        .map(|key| (key.into(), None));
    let set = request.params.iter().filter(|(key, _)| !CALL_PARAMETERS.contains(&key.as_str()));
    deleted.chain(set.map(|(key, value)| (key.clone(), Some(value.clone())))).collect()
}

/// Any one of the privileges that touching an option needs. None means that only root may.
fn privileges_for(key: &str, value: &str) -> &'static [&'static str] {
    match family(key) {
        _ if is_drive(key) && is_cloud_init(value) => &["VM.Config.Cloudinit"],
        _ if is_drive(key) && is_cdrom(value) => &["VM.Config.CDROM"],
        _ if is_drive(key) => &["VM.Config.Disk"],
        "boot" | "bootdisk" => &["VM.Config.Disk"],
        "cores" | "sockets" | "cpu" | "vcpus" | "numa" | "cpulimit" | "cpuunits" => &["VM.Config.CPU"],
        "memory" | "balloon" | "shares" => &["VM.Config.Memory"],
        "net" => &["VM.Config.Network"],
        "rng" => &["VM.Config.HWType"],
        "serial" if value == "socket" => &["VM.Config.HWType"],
        "acpi" | "hotplug" | "kvm" | "machine" | "scsihw" | "smbios" | "tablet" | "vga" | "watchdog" => {
            &["VM.Config.HWType"]
        }
        "ipconfig" | "nameserver" | "searchdomain" | "sshkeys" | "cicustom" | "cipassword" | "citype"
        | "ciuser" | "ciupgrade" => &["VM.Config.Cloudinit", "VM.Config.Network"],
        "agent" | "bios" | "description" | "hostname" | "keyboard" | "localtime" | "name" | "onboot"
        | "ostype" | "protection" | "reboot" | "startup" | "tags" | "template" => &["VM.Config.Options"],
        _ => &[],
    }
}

/// A guest that is being created has the privileges of the pool that it will join.
fn authorise(world: &World, request: &Request, guest: &Guest) -> Result<(), Refusal> {
    let caller = &request.caller;
    let pool = request.get("pool").map(|pool| format!("/pool/{pool}"));
    for (key, new) in changes(request).into_iter().filter(|_| caller != ROOT) {
        for value in new.as_deref().into_iter().chain(guest.get(&key)) {
            let privileges = privileges_for(&key, value);
            if privileges.is_empty() {
                return Err(format!("only root can set '{key}' config").into());
            }
            if pool.as_ref().is_none_or(|pool| world.require(caller, pool, privileges).is_err()) {
                world.require(caller, &format!("/vms/{}", guest.vmid), privileges)?;
            }
        }
        let Some(new) = new else { continue };
        if key == "cpu" {
            world.require_cpu(caller, &new, guest.get("cpu"))?;
        }
        if let Some(volume) = volume_in(&new).filter(|_| is_drive(&key)) {
            let privileges =
                if volume.contains(":iso/") { USE_STORAGE } else { &["Datastore.AllocateSpace"] };
            world.require(caller, &format!("/storage/{}", storage_of(volume)), privileges)?;
        }
        if let Some(source) = property(&new, "import-from").filter(|_| is_drive(&key)) {
            if !source.contains(':') {
                return Err(Refusal::new(500, "Only root can pass arbitrary filesystem paths."));
            }
            world.require(caller, &format!("/storage/{}", storage_of(source)), USE_STORAGE)?;
        }
        if let Some(bridge) = property(&new, "bridge").filter(|_| family(&key) == "net") {
            world.require(caller, &world.bridge_path(bridge), &["SDN.Use"])?;
        }
    }
    Ok(())
}

/// The guest, if it is unlocked and as the caller last read it.
fn guest_to_change(world: &mut World, request: &Request) -> Result<Guest, String> {
    let mismatch = if world.options.version == Version::V8 { "missmatch" } else { "mismatch" };
    let digest = request.guest(world)?.digest();
    if request.get("digest").is_some_and(|read| read != digest) {
        return Err(format!("checksum {mismatch} (file change by other user?)"));
    }
    let guest = request.unlocked_guest(world)?.clone();
    // Nothing checks the quorum. Without it, /etc/pve is read-only.
    if !world.is_quorate() || world.without_corosync.contains_key(&guest.host) {
        let folder = if guest.container { "lxc" } else { "qemu-server" };
        let file = format!("/etc/pve/nodes/{}/{folder}/{}.conf.tmp.2176", guest.host, guest.vmid);
        return Err(format!("unable to open file '{file}' - Permission denied"));
    }
    Ok(guest)
}

/// IDE and SATA drives cannot come or go while the VM runs, though a CD can be changed.
fn applies_while_running(guest: &Guest, key: &str, value: Option<&str>) -> bool {
    match family(key) {
        "ide" | "sata" => guest.get(key).is_some_and(is_cdrom) && value.is_some_and(is_cdrom),
        "net" | "scsi" | "virtio" | "unused" | "ipconfig" => true,
        "memory" | "swap" | "cores" | "hookscript" if guest.container => true,
        _ => ["name", "hostname", "description", "tags", "onboot", "protection", "lock", "startup"]
            .contains(&key),
    }
}

/// One by one, so a failure leaves the earlier ones changed.
fn apply(world: &mut World, request: &Request) -> Result<(), String> {
    let guest = guest_to_change(world, request)?;
    for (key, value) in changes(request) {
        if guest.get("protection") == Some("1") && value.is_none() && is_drive(&key) {
            return Err(format!("can't remove drive '{key}' - protection mode enabled"));
        }
        if let Some(nic) =
            value.as_ref().filter(|_| guest.container && guest.running && family(&key) == "net")
        {
            check_can_plug(world, &guest, &key, nic)?;
        }
        let value = value.map(|value| world.stored_option(&guest, &key, &value)).transpose()?;
        write(world, &guest, key, value);
    }
    let changed = request.guest(world)?;
    let order = request.get("boot").and_then(|boot| property(boot, "order"));
    if let Some(absent) =
        order.into_iter().flat_map(|order| order.split(';')).find(|it| changed.get(it).is_none())
    {
        return Err(format!("invalid bootorder: device '{absent}' does not exist'"));
    }
    if let Some(order) = order_with_cds(&guest, request) {
        write(world, &guest, "boot".into(), Some(order));
    }
    Ok(())
}

fn write(world: &mut World, before: &Guest, key: String, value: Option<String>) {
    if !before.running || applies_while_running(before, &key, value.as_deref()) {
        world.commit_option(before.vmid, &key, value);
    } else if let Some(guest) = world.guests.get_mut(&before.vmid) {
        match guest.get(&key) == value.as_deref() {
            true => guest.pending.remove(&key),
            false => guest.pending.insert(key, value),
        };
    }
}

/// Every CD drive that is written joins the boot order. In Proxmox chance decides whether that overrides an
/// order which the same call gives. Here it always does.
fn order_with_cds(before: &Guest, request: &Request) -> Option<String> {
    let mut order: Vec<_> = property(before.get("boot")?, "order")?.split(';').map(String::from).collect();
    let mut added = false;
    for (key, value) in changes(request) {
        match value {
            None => order.retain(|device| *device != key),
            Some(drive)
                if is_drive(&key) && is_cdrom(&drive) && !is_cloud_init(&drive) && !order.contains(&key) =>
            {
                order.push(key);
                added = true;
            }
            Some(_) => {}
        }
    }
    added.then(|| format!("order={}", order.join(";")))
}

fn check_change(world: &mut World, request: &Request) -> Result<u32, Refusal> {
    let guest = request.guest(world)?.clone();
    let changes = changes(request);
    if changes.is_empty() {
        return Err(Refusal::new(500, "no options specified"));
    }
    if let Some((key, _)) = changes.iter().find(|(key, value)| value.is_none() && request.get(key).is_some())
    {
        return Err(Refusal::parameter(
            "delete",
            format!("you can't use '-{key}' and -delete {key}' at the same time"),
        ));
    }
    authorise(world, request, &guest)?;
    Ok(guest.vmid)
}

pub(super) fn change(world: &mut World, request: &Request) -> Reply {
    check_change(world, request)?;
    apply(world, request)?;
    Ok(Value::Null)
}

pub(super) fn change_in_task(world: &mut World, request: &Request) -> Reply {
    let vmid = check_change(world, request)?;
    guest_to_change(world, request)?;
    let deferred = request.clone();
    let job = Job::default().work(2.0, move |world| apply(world, &deferred));
    Ok(world.begin(&request.caller, request.host(), "qmconfig", vmid, job).into())
}

pub(super) fn check_may_allocate(world: &World, request: &Request, vmid: u32) -> Result<(), Refusal> {
    if !request
        .get("pool")
        .is_some_and(|pool| world.may(&request.caller, &format!("/pool/{pool}"), "VM.Allocate"))
    {
        world.require(&request.caller, &format!("/vms/{vmid}"), &["VM.Allocate"])?;
    }
    check_pool(world, request.get("pool"))
        .map_err(|missing| Refusal::new(403, format!("Permission check failed ({missing})")))?;
    Ok(world.check_quorum()?)
}

/// The VMID is taken at once, by a locked configuration that is otherwise empty until the task ends.
pub(super) fn reserve(world: &mut World, request: &Request) -> Result<Guest, Refusal> {
    let vmid = request.number("vmid")?;
    let mut guest = Guest::new(vmid, request.host());
    guest.container = request.kind() == "lxc";
    check_may_allocate(world, request, vmid)?;
    authorise(world, request, &guest)?;
    if let Some(other) = world.guests.get(&vmid) {
        let [new, old] = [&guest, other].map(|guest| if guest.container { "CT" } else { "VM" });
        let host = &other.host;
        return Err(
            format!("unable to create {new} {vmid} - {old} {vmid} already exists on node '{host}'").into()
        );
    }
    let mut stub = guest.clone();
    stub.set("lock", "create");
    world.guests.insert(vmid, stub);

    guest.config.extend(changes(request).into_iter().filter_map(|(key, value)| Some((key, value?))));
    (guest.pool, guest.running) = (request.get("pool").map(String::from), request.flag("start"));
    Ok(guest)
}

pub(super) fn create(world: &mut World, request: &Request) -> Reply {
    let mut guest = reserve(world, request)?;
    let vmid = guest.vmid;
    guest.config.entry("smbios1".into()).or_insert_with(|| format!("uuid={}", uuid::Uuid::new_v4()));
    let imports = guest.drives().any(|(_, drive)| property(drive, "import-from").is_some());
    let job = Job::default()
        .work(if imports { 15.0 } else { 3.0 }, move |world| {
            if imports {
                world.tasks.print("transferred 3.0 GiB of 3.0 GiB (100.00%)");
            }
            world.install(guest).map_err(|error| format!("unable to create VM {vmid} - {error}"))
        })
        .undo(move |world| {
            world.remove_guest(vmid, true);
            Ok(())
        });
    Ok(world.begin(&request.caller, request.host(), "qmcreate", vmid, job).into())
}

pub(super) fn resize(world: &mut World, request: &Request) -> Reply {
    let (vmid, key, size) =
        (request.guest(world)?.vmid, request.need("disk")?.to_owned(), request.need("size")?);
    let grows = size.starts_with('+');
    let shift =
        ["K", "M", "G", "T"].iter().position(|unit| size.ends_with(unit)).map_or(0, |unit| 10 * (unit + 1));
    let amount = size.trim_matches(['+', 'K', 'M', 'G', 'T']).parse::<f64>();
    let amount =
        (amount.map_err(|_| Refusal::parameter("size", "invalid size"))? * (1u64 << shift) as f64) as u64;
    let deferred = request.clone();
    let job = Job::default().work(1.0, move |world| {
        let guest = guest_to_change(world, &deferred)?;
        let drive = guest.get(&key).ok_or_else(|| format!("disk '{key}' does not exist"))?;
        if is_cdrom(drive) {
            return Err("you can't resize a cdrom".into());
        }
        let volume = world.volume(&guest.host, main_value(drive))?;
        let wanted = if grows { volume.size_bytes + amount } else { amount };
        if wanted < volume.size_bytes {
            return Err("shrinking disks is not supported".into());
        }
        volume.size_bytes = wanted;
        deferred.guest(world)?.set(&key, with_volume(drive, main_value(drive), wanted));
        Ok(())
    });
    Ok(world.begin(&request.caller, request.host(), "resize", vmid, job).into())
}
