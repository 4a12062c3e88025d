//! Resource pools and their members.

use serde_json::{Value, json};

use super::{
    Refusal, Reply, Request,
    listing::{describe, merged},
};
use crate::{Pool, world::World};

pub(super) fn check_pool(world: &World, pool: Option<&str>) -> Result<(), String> {
    pool.filter(|pool| !world.pools.contains_key(*pool))
        .map_or(Ok(()), |pool| Err(format!("pool '{pool}' does not exist")))
}

fn entry(name: &str, pool: &Pool) -> Value {
    merged(json!({ "poolid": name }), json!({"comment": pool.comment}))
}

/// Only a pool that is asked for by name comes with its members.
pub(super) fn list(world: &mut World, request: &Request) -> Reply {
    if request.get("poolid").is_some() {
        return Ok(json!([read(world, request)?]));
    }
    let is_visible = |name| world.may(&request.caller, &format!("/pool/{name}"), "Pool.Audit");
    Ok(world
        .pools
        .iter()
        .filter(|(name, _)| is_visible(*name))
        .map(|(name, pool)| entry(name, pool))
        .collect())
}

pub(super) fn read(world: &mut World, request: &Request) -> Reply {
    let name = request.need("poolid")?;
    check_pool(world, Some(name))?;
    let guests = world.guests.values().filter(|guest| guest.pool.as_deref() == Some(name)).map(|guest| {
        let place = json!({"type": guest.kind(), "id": format!("{}/{}", guest.kind(), guest.vmid), "node": guest.host});
        merged(describe(guest, world.statistics(guest.vmid)), place)
    });
    let (pool, host) = (&world.pools[name], &request.via);
    let storages = pool.storages.iter().map(|storage| {
        json!({"type": "storage", "id": format!("storage/{host}/{storage}"), "storage": storage, "node": host})
    });
    let members =
        guests.chain(storages).filter(|it| request.get("type").is_none_or(|kind| it["type"] == kind));
    Ok(merged(entry(name, pool), json!({"members": members.collect::<Value>()})))
}

pub(super) fn create(world: &mut World, request: &Request) -> Reply {
    let pool = request.need("poolid")?;
    if !world.is_quorate() {
        return Err(Refusal::new(500, "create pool failed: cfs-lock 'file-user_cfg' error: no quorum!"));
    }
    if world.pools.contains_key(pool) {
        return Err(format!("create pool failed: pool '{pool}' already exists").into());
    }
    if let Some((parent, _)) = pool.rsplit_once('/').filter(|(parent, _)| !world.pools.contains_key(*parent))
    {
        return Err(format!("create pool failed: parent '{parent}' of pool '{pool}' does not exist").into());
    }
    world
        .pools
        .insert(pool.into(), Pool { comment: request.get("comment").map(String::from), ..Pool::default() });
    Ok(Value::Null)
}

/// All of it, or nothing.
pub(super) fn change(world: &mut World, request: &Request) -> Reply {
    let (name, leaving) = (request.need("poolid")?, request.flag("delete"));
    let failed = |why: String| Refusal::from(format!("update pools failed: {why}"));
    world.check_quorum()?;
    check_pool(world, Some(name)).map_err(failed)?;
    let mut vmids = vec![];
    for vmid in request.list("vms") {
        world.require(&request.caller, &format!("/vms/{vmid}"), &["Permissions.Modify", "VM.Allocate"])?;
        let guest = vmid.parse().ok().and_then(|vmid| world.guests.get(&vmid));
        let guest = guest.ok_or_else(|| failed(format!("no such VMID '{vmid}'")))?;
        match guest.pool.as_deref() {
            held if leaving && held != Some(name) => {
                return Err(failed(format!("VM {vmid} is not a pool member")));
            }
            Some(held) if !leaving && held == name => {
                return Err(failed(format!("VM {vmid} is already a pool member")));
            }
            Some(held) if !leaving && !request.flag("allow-move") => {
                return Err(failed(format!(
                    "VM {vmid} belongs already to pool '{held}' and 'allow-move' is not set"
                )));
            }
            Some(held) => world.require(&request.caller, &format!("/pool/{held}"), &["Pool.Allocate"])?,
            None => {}
        }
        vmids.push(guest.vmid);
    }
    let mut pool = world.pools[name].clone();
    for storage in request.list("storage") {
        let path = format!("/storage/{storage}");
        world.require(&request.caller, &path, &["Permissions.Modify", "Datastore.Allocate"])?;
        if !(if leaving { pool.storages.remove(storage) } else { pool.storages.insert(storage.into()) }) {
            let state = if leaving { "not" } else { "already" };
            return Err(failed(format!("Storage '{storage}' is {state} a pool member")));
        }
    }
    pool.comment = request.get("comment").map(String::from).or(pool.comment);
    world.pools.insert(name.into(), pool);
    for vmid in vmids {
        world.guests.entry(vmid).and_modify(|guest| guest.pool = (!leaving).then(|| name.into()));
    }
    Ok(Value::Null)
}

pub(super) fn delete(world: &mut World, request: &Request) -> Reply {
    let name = request.need("poolid")?;
    world.check_quorum()?;
    check_pool(world, Some(name)).map_err(|why| format!("delete pool failed: {why}"))?;
    let pools =
        world.pools.keys().filter(|it| it.starts_with(&format!("{name}/"))).map(|it| format!("pool '{it}'"));
    let guests = world
        .guests
        .values()
        .filter(|it| it.pool.as_deref() == Some(name))
        .map(|it| format!("VM {}", it.vmid));
    let storages = world.pools[name].storages.iter().map(|it| format!("storage '{it}'"));
    if let Some(member) = pools.chain(guests).chain(storages).next() {
        return Err(format!("delete pool failed: pool '{name}' is not empty (contains {member})").into());
    }
    world.pools.remove(name);
    world.revoke_all_on(&format!("/pool/{name}"));
    Ok(Value::Null)
}
