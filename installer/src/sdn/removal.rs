//! Removes the SDN objects that we made and that nothing else uses.

use anyhow::Result;
use pontoon_proxmox::Params;

use super::checks::obstacles;
use super::{APPLY, ROOT, Sdn, Wanted, apply, wanted};
use crate::guests::guests;
use crate::installation::Installation;
use crate::report::{listed, refuse_all, say};

/// What can go, and why the rest of ours stays. `leaving` has the VMIDs of our containers.
fn plan(installation: &Installation, sdn: &Sdn, leaving: &[u32]) -> Result<(Vec<Wanted>, Vec<String>)> {
    let (mut going, mut kept, guests) = (Vec::<Wanted>::new(), Vec::new(), guests()?);
    for object in wanted(installation).into_iter().rev() {
        let name = object.name();
        let Some(found) = sdn.get(object.kind, &object.id).filter(|_| installation.owns(&name)) else {
            continue;
        };
        let (bridge, child) = match object.kind {
            "zone" => (None, Some("vnet")),
            "vnet" => (Some(object.id.as_str()), Some("subnet")),
            _ => (Some(installation.settings.text("vnet")), None),
        };
        let attached = guests.iter().filter(|guest| {
            !leaving.contains(&guest.vmid) && bridge.is_some_and(|it| guest.needs_bridge(it))
        });
        let mut users = Vec::from_iter(attached.map(|guest| format!("guest {}", guest.vmid)));
        if let Some(child) = child {
            users.extend(
                sdn.all(child)
                    .filter(|(_, it)| it[object.kind] == object.id)
                    .map(|(id, _)| format!("{child} {id}")),
            );
        }
        users.retain(|user| going.iter().all(|gone| gone.name() != *user));
        if object.kind == "vnet" && found["alias"] != installation.mark() {
            kept.push(format!("SDN {name}, which no longer has our mark as its alias"));
        } else if !users.is_empty() {
            kept.push(format!("SDN {name}, which is used by {}", listed(users)));
        } else {
            going.push(object);
        }
    }
    Ok((going, kept))
}

fn is_half_removed(installation: &Installation, sdn: &Sdn) -> bool {
    sdn.pending().any(|(name, state)| state == "deleted" && installation.owns(name))
}

pub fn check_removal(installation: &Installation, sdn: &Sdn, leaving: &[u32]) -> Result<()> {
    if plan(installation, sdn, leaving)?.0.is_empty() && !is_half_removed(installation, sdn) {
        return Ok(());
    }
    refuse_all(obstacles(installation, sdn)?)
}

pub fn remove(installation: &Installation, sdn: &Sdn, leaving: &[u32]) -> Result<()> {
    let (going, kept) = plan(installation, sdn, leaving)?;
    kept.iter().for_each(|reason| say(format!("  keep {reason}")));
    for object in &going {
        // The claim stays, by which a resumed run knows the pending deletion as its own.
        let delete =
            || installation.api.delete(&format!("{ROOT}/{}/{}", object.path, object.id), Params::new());
        installation.step(format!("remove SDN {}", object.name()), delete)?;
    }
    if !going.is_empty() || is_half_removed(installation, sdn) {
        installation.step(APPLY, || apply(installation))?;
    }
    Ok(())
}
