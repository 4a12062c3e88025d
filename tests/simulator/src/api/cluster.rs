//! The cluster's version, quorum, VMIDs and HA.

use serde_json::{Value, json};

use super::{Refusal, Reply, Request};
use crate::{Guest, Version, world::World};

pub(super) fn version(world: &mut World, _: &Request) -> Reply {
    let (major, minor) = world.options.release();
    let release = format!("{major}.{minor}");
    Ok(json!({"release": release, "version": format!("{release}.3"), "repoid": "3e0176e6bb2ade3b"}))
}

pub(super) fn status(world: &mut World, request: &Request) -> Reply {
    let cluster = world.options.cluster.as_ref().map(|name| {
        let (nodes, quorate) = (world.hosts.len(), u8::from(world.is_quorate()));
        json!({"type": "cluster", "id": "cluster", "name": name, "nodes": nodes, "quorate": quorate, "version": 3})
    });
    let hosts = world.hosts.keys().zip(1..).map(|(name, number)| {
        json!({
            "type": "node",
            "id": format!("node/{name}"),
            "name": name,
            "nodeid": if world.options.cluster.is_some() { number } else { 0 },
            "ip": world.hosts[name].address,
            "online": u8::from(world.is_member(name)),
            "local": u8::from(*name == request.via),
        })
    });
    Ok(cluster.into_iter().chain(hosts).collect())
}

/// From `corosync.conf`, whether or not corosync runs.
pub(super) fn configured_hosts(world: &mut World, _: &Request) -> Reply {
    let hosts = world.hosts.keys().zip(1..).filter(|_| world.options.cluster.is_some());
    let entry = |(name, number): (_, u32)| json!({"name": name, "node": name, "nodeid": number.to_string(), "quorum_votes": "1"});
    Ok(hosts.map(entry).collect())
}

/// Unfiltered, and a string although the schema says integer.
pub(super) fn next_id(world: &mut World, request: &Request) -> Reply {
    if request.get("vmid").is_none() {
        return Ok(json!((100..).find(|vmid| !world.guests.contains_key(vmid)).map(|vmid| vmid.to_string())));
    }
    match request.number("vmid")? {
        vmid if world.guests.contains_key(&vmid) => {
            Err(Refusal::parameter("vmid", format!("VM {vmid} already exists")))
        }
        vmid => Ok(vmid.to_string().into()),
    }
}

pub(super) fn ha_groups(world: &mut World, _: &Request) -> Reply {
    match world.options.version {
        Version::V8 => Ok(json!([])),
        Version::V9 => Err(Refusal::new(500, "cannot index groups: ha groups have been migrated to rules")),
    }
}

pub(super) fn ha_resources(world: &mut World, _: &Request) -> Reply {
    let resource = |guest: &Guest| {
        let kind = if guest.container { "ct" } else { "vm" };
        Some(json!({"sid": format!("{kind}:{}", guest.vmid), "type": kind, "state": guest.ha.as_ref()?}))
    };
    Ok(world.guests.values().filter_map(resource).collect())
}

fn ha_state<'a>(world: &'a mut World, sid: &str) -> Result<&'a mut Option<String>, String> {
    world.check_quorum()?;
    let guest = sid.rsplit(':').next().and_then(|vmid| world.guests.get_mut(&vmid.parse().ok()?));
    guest.map(|guest| &mut guest.ha).ok_or_else(|| format!("no such resource '{sid}'"))
}

pub(super) fn add_to_ha(world: &mut World, request: &Request) -> Reply {
    let sid = request.need("sid")?;
    let state = ha_state(world, sid)?;
    if state.is_some() {
        return Err(format!("create resource failed: resource ID '{sid}' already defined").into());
    }
    *state = Some(request.get("state").unwrap_or("started").into());
    Ok(Value::Null)
}

pub(super) fn remove_from_ha(world: &mut World, request: &Request) -> Reply {
    let sid = request.need("sid")?;
    ha_state(world, sid)?.take().ok_or_else(|| format!("cannot delete service '{sid}', not HA managed!"))?;
    Ok(Value::Null)
}
