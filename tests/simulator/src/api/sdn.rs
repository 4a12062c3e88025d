//! `/cluster/sdn`, whose changes are pending until they are applied.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Refusal, Reply, Request};
use crate::{
    Params, Version,
    world::{World, sdn::key, tasks::Job},
};

const NUMERIC: [&str; 5] = ["tag", "mtu", "vlanaware", "isolate-ports", "vxlan-port"];

/// Such as `zones`, and the parameter that names one of them.
fn kind(request: &Request) -> (&str, &str) {
    let kind = request.segments.get(4).unwrap_or(&request.segments[2]);
    (kind, kind.trim_end_matches('s'))
}

pub(super) fn index(world: &mut World, _: &Request) -> Reply {
    let fabrics = (world.options.version == Version::V9).then_some("fabrics");
    let kinds = ["vnets", "zones", "controllers", "ipams", "dns"].into_iter().chain(fabrics);
    Ok(kinds.map(|id| json!({ "id": id })).collect())
}

/// The task ends well even if a host cannot reload.
pub(super) fn apply(world: &mut World, request: &Request) -> Reply {
    world.check_quorum()?;
    world.running_sdn = world.sdn.clone();
    let job = Job::default().work(2.0, |world| {
        for host in world.options.hosts.clone() {
            world.tasks.print(format!("{host}: reloading network config"));
            world.reload_network(&host);
        }
        Ok(())
    });
    Ok(world.begin(&request.caller, &request.via, "reloadnetworkall", "", job).into())
}

/// The zone of the VNet that a call about subnets names.
fn zone_of_subnets(world: &World, request: &Request) -> Result<String, Refusal> {
    let vnet = request.need("vnet")?;
    let zone = world.sdn.get(&key("vnets", vnet)).and_then(|vnet| vnet.get("zone"));
    Ok(zone.cloned().ok_or_else(|| format!("sdn '{vnet}' does not exist"))?)
}

pub(super) fn list(world: &mut World, request: &Request) -> Reply {
    let (kind, _) = kind(request);
    if kind == "subnets" {
        zone_of_subnets(world, request)?;
    }
    let mut entries = entries(world, request, kind);
    entries.retain(|entry| {
        let text = |name: &str| entry[name].as_str().or(entry["pending"][name].as_str()).unwrap_or_default();
        let path = match kind {
            "zones" => format!("/sdn/zones/{}", text("zone")),
            "controllers" => format!("/sdn/controllers/{}", text("controller")),
            _ => format!("/sdn/zones/{}/{}", text("zone"), text("vnet")),
        };
        request.get("vnet").is_none_or(|vnet| text("vnet") == vnet)
            && world.require(&request.caller, &path, &["SDN.Audit", "SDN.Allocate"]).is_ok()
    });
    Ok(entries.into())
}

pub(super) fn fabrics(world: &mut World, request: &Request) -> Reply {
    match world.options.version {
        Version::V8 => Err(Refusal::new(501, "Method 'GET /cluster/sdn/fabrics/all' not implemented")),
        Version::V9 => Ok(json!({"fabrics": entries(world, request, "fabrics"), "nodes": []})),
    }
}

fn typed(name: &str, value: &str) -> Value {
    value.parse::<u64>().ok().filter(|_| NUMERIC.contains(&name)).map_or(value.into(), Value::from)
}

/// With `pending`, the running values stand at the top, and a new object has only its type and VNet there.
fn entries(world: &World, request: &Request, kind: &str) -> Vec<Value> {
    let running = if request.flag("pending") { &world.running_sdn } else { &world.sdn };
    let keys: BTreeSet<_> = world.sdn.keys().chain(running.keys()).filter(|key| key.0 == kind).collect();
    let describe = |key: &(String, String)| {
        let (old, new) = (running.get(key), world.sdn.get(key));
        let mut found = json!({ kind.trim_end_matches('s'): key.1 });
        if old != new {
            let state = if old.is_none() { "new" } else { new.map_or("deleted", |_| "changed") };
            (found["state"], found["pending"]) = (json!(state), json!({}));
        }
        for (name, value) in old.into_iter().flatten() {
            found[name] = typed(name, value);
            if new.is_some_and(|new| !new.contains_key(name)) {
                found["pending"][name] = json!("deleted");
            }
        }
        for (name, value) in new.into_iter().flatten() {
            if name == "type" || name == "vnet" {
                found[name] = json!(value);
            } else if old.and_then(|old| old.get(name)) != Some(value) {
                found["pending"][name] = typed(name, value);
            }
        }
        if let [zone, network, mask] = key.1.split('-').collect::<Vec<_>>()[..] {
            (found["id"], found["network"], found["mask"]) = (json!(key.1), json!(network), json!(mask));
            (found["zone"], found["cidr"]) = (json!(zone), json!(format!("{network}/{mask}")));
        }
        found
    };
    keys.into_iter().map(describe).collect()
}

/// The object's settings, without its ID and what only steers the call.
fn settings(request: &Request) -> Params {
    let mut settings = request.params.clone();
    settings.retain(|name, _| ![kind(request).1, "delete", "digest"].contains(&name.as_str()));
    settings
}

pub(super) fn create(world: &mut World, request: &Request) -> Reply {
    world.check_quorum()?;
    let ((kind, singular), mut settings) = (kind(request), settings(request));
    let failed = |why: String| Err(format!("create sdn {singular} object failed: {why}").into());
    let id = match (kind, request.need(singular)?) {
        ("subnets", cidr) => format!("{}-{}", zone_of_subnets(world, request)?, cidr.replace('/', "-")),
        (_, id) => id.into(),
    };
    if world.sdn.contains_key(&key(kind, &id)) {
        return failed(format!("sdn {singular} object ID '{id}' already defined"));
    }
    if kind == "vnets" {
        let zone = request.need("zone")?;
        let Some(found) = world.sdn.get(&key("zones", zone)) else {
            return failed(format!("sdn '{zone}' does not exist"));
        };
        let tag = settings.get("tag");
        if tag.is_none() && found["type"] != "simple" {
            return Err(Refusal::parameter("tag", "missing vxlan tag"));
        }
        if let Some(((_, other), _)) = world.sdn.iter().find(|(_, it)| tag.is_some() && it.get("tag") == tag)
        {
            return Err(Refusal::parameter("tag", format!("tag already exist in vnet {other}")));
        }
        settings.insert("type".into(), "vnet".into());
    }
    world.sdn.insert(key(kind, &id), settings);
    Ok(Value::Null)
}

pub(super) fn change(world: &mut World, request: &Request) -> Reply {
    world.check_quorum()?;
    let (kind, singular) = kind(request);
    let id = request.need(singular)?;
    let object = world.sdn.get_mut(&key(kind, id)).ok_or_else(|| format!("sdn '{id}' does not exist"))?;
    object.extend(settings(request));
    request.list("delete").for_each(|name| _ = object.remove(name));
    Ok(Value::Null)
}

pub(super) fn delete(world: &mut World, request: &Request) -> Reply {
    world.check_quorum()?;
    let (kind, singular) = kind(request);
    let id = request.need(singular)?;
    if let Some(((_, user), _)) = world.sdn.iter().find(|(_, it)| it.get(singular).is_some_and(|it| it == id))
    {
        return Err(format!("delete sdn {singular} object failed: {singular} {id} is used by {user}").into());
    }
    world.sdn.remove(&key(kind, id)).ok_or_else(|| format!("sdn '{id}' does not exist"))?;
    Ok(Value::Null)
}
