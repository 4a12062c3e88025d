//! Lists and statuses. What the caller may not audit is left out without a word.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Reply, Request, USE_STORAGE};
use crate::{
    Guest, Version,
    world::{Statistics, World},
};

fn audited<'a>(world: &'a World, request: &'a Request) -> impl Iterator<Item = &'a Guest> {
    world
        .guests
        .values()
        .filter(|guest| world.may(&request.caller, &format!("/vms/{}", guest.vmid), "VM.Audit"))
}

/// Adds the fields of `more` that are not null.
pub(super) fn merged(mut entry: Value, more: Value) -> Value {
    if let (Some(entry), Value::Object(more)) = (entry.as_object_mut(), more) {
        entry.extend(more.into_iter().filter(|(_, value)| !value.is_null()));
    }
    entry
}

pub(super) fn describe(guest: &Guest, statistics: Option<&Statistics>) -> Value {
    let entry = merged(
        json!({"status": "unknown"}),
        json!({"vmid": guest.vmid, "tags": guest.get("tags"), "lock": guest.get("lock")}),
    );
    let Some(report) = statistics else { return entry };
    let reported = json!({
        "name": report.name,
        "status": if report.running { "running" } else { "stopped" },
        "template": u8::from(report.template),
        "maxcpu": report.cpus,
        "maxmem": report.memory_bytes,
        "uptime": report.uptime,
        "netin": report.traffic[0],
        "netout": report.traffic[1],
    });
    merged(entry, reported)
}

/// As the guest's own host has it, which spells some of it differently.
fn describe_now(guest: &Guest, now: Duration) -> Value {
    let mut entry = describe(guest, Some(&Statistics::of(guest, now)));
    entry["cpus"] = entry["maxcpu"].clone();
    if let Some(fields) = entry.as_object_mut() {
        fields.retain(|key, _| key != "maxcpu" && (key != "template" || guest.is_template()));
    }
    entry
}

fn host_entries(world: &World, request: &Request) -> Vec<Value> {
    let entries = world.hosts.iter().map(|(name, host)| {
        let status = if world.is_member(name) { "online" } else { "offline" };
        let entry = json!({"type": "node", "id": format!("node/{name}"), "node": name, "status": status});
        if !world.has_statistics(name) || !world.may(&request.caller, &format!("/nodes/{name}"), "Sys.Audit")
        {
            return entry;
        }
        let entry = merged(entry, json!({"maxcpu": host.cpus, "maxmem": host.memory_bytes}));
        if !world.is_member(name) {
            return entry;
        }
        let running = world.guests.values().filter(|guest| guest.running && guest.host == *name);
        let used: u64 = running.map(Guest::memory_bytes).sum();
        merged(entry, json!({"cpu": host.cpu_usage, "mem": used}))
    });
    entries.collect()
}

fn guest_entries(world: &World, request: &Request) -> Vec<Value> {
    let entries = audited(world, request).map(|guest| {
        let pool = guest
            .pool
            .as_ref()
            .filter(|pool| world.may(&request.caller, &format!("/pool/{pool}"), "Pool.Audit"));
        let (kind, id) = (guest.kind(), format!("{}/{}", guest.kind(), guest.vmid));
        let place = json!({"type": kind, "id": id, "node": guest.host, "pool": pool, "hastate": guest.ha});
        merged(describe(guest, world.statistics(guest.vmid)), place)
    });
    entries.collect()
}

fn storage_entries(world: &World, request: &Request) -> Vec<Value> {
    let mut entries = vec![];
    for storage in &world.options.storages {
        let visible = world.may(&request.caller, &format!("/storage/{}", storage.name), USE_STORAGE[0]);
        entries.extend(world.hosts.keys().filter(|host| visible && storage.is_on(host)).map(|host| {
            json!({
                "type": "storage",
                "id": format!("storage/{host}/{}", storage.name),
                "storage": storage.name,
                "node": host,
                "plugintype": storage.kind,
                "content": storage.content.join(","),
                "shared": u8::from(storage.shared),
                "status": if world.has_statistics(host) { "available" } else { "unknown" },
                "maxdisk": storage.total_bytes,
                "disk": world.used_bytes(host, &storage.name),
            })
        }));
    }
    entries
}

pub(super) fn resources(world: &mut World, request: &Request) -> Reply {
    let wanted = |kind| request.get("type").is_none_or(|wanted| wanted == kind);
    let mut entries = vec![];
    if wanted("vm") {
        entries.extend(guest_entries(world, request));
    }
    if wanted("node") {
        entries.extend(host_entries(world, request));
    }
    if wanted("storage") {
        entries.extend(storage_entries(world, request));
    }
    if wanted("sdn") {
        let kind = if world.options.version == Version::V8 { "sdn" } else { "network" };
        entries
            .extend(world.hosts.keys().map(|host| json!({"type": kind, kind: "localnetwork", "node": host})));
    }
    Ok(entries.into())
}

pub(super) fn hosts(world: &mut World, request: &Request) -> Reply {
    Ok(host_entries(world, request).into())
}

pub(super) fn guests(world: &mut World, request: &Request) -> Reply {
    let here = audited(world, request)
        .filter(|guest| guest.host == request.host() && guest.kind() == request.kind());
    Ok(here.map(|guest| describe_now(guest, world.now)).collect())
}

pub(super) fn guest_status(world: &mut World, request: &Request) -> Reply {
    let now = world.now;
    let guest = request.guest(world)?;
    let entry = describe_now(guest, now);
    let qemu_status = (!guest.container).then(|| entry["status"].clone());
    Ok(merged(entry, json!({"ha": {"managed": u8::from(guest.ha.is_some())}, "qmpstatus": qemu_status})))
}

/// VNets are listed only when asked for.
pub(super) fn bridges(world: &mut World, request: &Request) -> Reply {
    let host = &world.hosts[request.host()];
    let with_vnets = matches!(request.get("type"), Some("any_bridge" | "include_sdn" | "vnet"));
    let vnets = host.vnets.iter().filter(|_| with_vnets).map(|name| (name, "vnet"));
    let all = host.bridges.iter().map(|name| (name, "bridge")).chain(vnets);
    let may_see = |name| world.require(&request.caller, &world.bridge_path(name), &["SDN.Audit", "SDN.Use"]);
    let entries = all.filter(|(name, _)| may_see(name).is_ok()).map(|(name, kind)| {
        let mtu = host.bridge_mtu.map(|mtu| mtu.to_string());
        let more = match kind {
            "vnet" => json!({"active": "1", "vlanaware": u8::from(world.vlan_aware_vnets)}),
            _ => json!({"active": 1, "mtu": mtu}),
        };
        merged(json!({"iface": name, "type": kind}), more)
    });
    Ok(entries.collect())
}
