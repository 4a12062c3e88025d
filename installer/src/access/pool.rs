//! The resource pool, which holds the nodes' VMs and their templates.

use anyhow::Result;
use pontoon_proxmox::Params;
use serde_json::Value;

use crate::api::text;
use crate::installation::Installation;
use crate::report::{listed, say};
use crate::vm_template;

fn find(installation: &Installation, pools: &[Value]) -> Option<Value> {
    pools.iter().find(|pool| text(pool, "poolid") == super::pool(installation)).cloned()
}

/// A removal keeps a pool that has guests, so an earlier installation of this name may have made it.
fn is_ours(installation: &Installation, pool: &Value) -> bool {
    text(pool, "comment").contains(&format!("pontoon-setup {} ", installation.settings.name))
}

/// An installation that exists cannot take another name, so it uses the pool that it finds.
pub fn is_taken(installation: &Installation) -> Result<bool> {
    let found = find(installation, &installation.api.list("/pools")?);
    Ok(installation.is_new() && found.is_some_and(|pool| !is_ours(installation, &pool)))
}

pub fn install(installation: &Installation) -> Result<()> {
    if find(installation, &installation.api.list("/pools")?).is_some() {
        return Ok(());
    }
    let (name, comment) = (super::pool(installation), installation.mark());
    let make = || installation.api.call(async |client| client.create_pool(&name, &comment).await);
    installation.step(format!("make the resource pool {name}"), make)
}

pub fn remove(installation: &Installation) -> Result<()> {
    let (api, name) = (&installation.api, super::pool(installation));
    let pools = api.list("/pools")?;
    if !find(installation, &pools).is_some_and(|pool| is_ours(installation, &pool)) {
        return Ok(());
    }
    let params = Params::new().set("poolid", &name);
    // In a dry run they are still there.
    let going =
        Vec::from_iter(vm_template::removable(installation)?.iter().map(|it| format!("qemu/{}", it.vmid)));
    let described = api.get_with("/pools", params.clone())?;
    let members = described[0]["members"].as_array().into_iter().flatten().map(|member| text(member, "id"));
    let nested =
        pools.iter().map(|pool| text(pool, "poolid")).filter(|id| id.starts_with(&format!("{name}/")));
    let held = Vec::from_iter(members.filter(|id| !going.iter().any(|its| its == id)).chain(nested));
    if !held.is_empty() {
        say(format!("  keep the resource pool {name}, which holds {}", listed(held)));
        return Ok(());
    }
    installation.step(format!("remove the resource pool {name}"), || api.delete("/pools", params))
}
