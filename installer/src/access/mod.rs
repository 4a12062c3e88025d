//! A resource pool, and a user, roles and a token for the CCM and for the Cluster API provider.
//!
//! [`Policy`] says what they are. `restrict` takes away what an earlier version or an administrator has granted
//! beyond that, once `reach` has worked out what the tokens must keep.

mod pool;
mod reach;
mod restrict;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use pontoon_proxmox::Params;
use pontoon_proxmox::access::{AclEntry, Controller, Names, Policy, Role, Roles};
use serde_json::Value;

use crate::api::text;
use crate::containers::Container;
use crate::guests::guests;
use crate::installation::Installation;
use crate::report::{joined, listed, say};

fn names(installation: &Installation) -> Names<'_> {
    Names(&installation.settings.name)
}

/// `client` is `ccm` or `capi`.
pub fn token(installation: &Installation, client: &str) -> String {
    let is_ccm = client == Controller::Ccm.as_str();
    names(installation).token(if is_ccm { Controller::Ccm } else { Controller::Provider })
}

pub fn pool(installation: &Installation) -> String {
    names(installation).pool()
}

fn users(installation: &Installation) -> Result<Vec<Value>> {
    installation.api.list_with("/access/users", Params::new().flag("full", true))
}

fn roles(installation: &Installation) -> Result<Roles> {
    installation.api.call(async |client| client.roles().await)
}

fn acl(installation: &Installation) -> Result<Vec<AclEntry>> {
    installation.api.call(async |client| client.acl().await)
}

/// The users that have our users' names, each with whether it has our mark.
fn namesakes(installation: &Installation) -> Result<Vec<(String, bool)>> {
    let ours = Controller::ALL.map(|controller| names(installation).user(controller));
    let found = users(installation)?.into_iter().map(|user| {
        (text(&user, "userid").to_owned(), text(&user, "comment").contains(&installation.mark()))
    });
    Ok(found.filter(|(user, _)| ours.contains(user)).collect())
}

pub fn check(installation: &Installation) -> Result<()> {
    let mut taken =
        Vec::from_iter(namesakes(installation)?.into_iter().filter(|(_, ours)| !ours).map(|(user, _)| user));
    let present = roles(installation)?;
    let wanted = Role::ALL.map(|role| names(installation).role(role)).into_iter();
    taken.extend(
        wanted.filter(|name| present.contains_key(name) && !installation.owns(&format!("role {name}"))),
    );
    taken.extend(pool::is_taken(installation)?.then(|| format!("the pool {}", pool(installation))));
    ensure!(
        taken.is_empty(),
        "Proxmox has {}, which this installation did not make: give another --name",
        listed(taken)
    );
    restrict::check(installation)
}

pub fn install(installation: &Installation, containers: &[Container], zone: &str) -> Result<()> {
    let (names, settings) = (names(installation), &installation.settings);
    let policy = Policy {
        names,
        version: installation.cluster.version,
        dhcp: settings.dhcp,
        iso_storage: settings.text("storage"),
        zone,
        bridge: settings.node_bridge(),
    };
    pool::install(installation)?;
    let mut roles = roles(installation)?;
    for role in Role::ALL {
        let name = names.role(role);
        let privileges = install_role(installation, &policy, role, roles.get(&name))?;
        roles.insert(name, privileges);
    }
    let users = users(installation)?;
    let user = |name: &str| users.iter().find(|user| text(user, "userid") == name);
    for name in Controller::ALL.map(|controller| names.user(controller)) {
        if user(&name).is_none() {
            let params = Params::new().set("userid", &name).set("comment", installation.mark());
            installation
                .step(format!("make the user {name}"), || installation.api.create("/access/users", params))?;
        }
    }
    let mut acl = acl(installation)?;
    let exists = |grant: &AclEntry| user(&grant.holder).is_some() && roles.contains_key(&grant.role);
    for entry in fences(installation, containers, exists)?.into_iter().chain(policy.grants()) {
        grant(installation, &mut acl, entry)?;
    }
    for controller in Controller::ALL {
        let mut tokens =
            user(&names.user(controller)).and_then(|user| user["tokens"].as_array()).into_iter().flatten();
        install_token(
            installation,
            controller,
            tokens.any(|token| text(token, "tokenid") == controller.as_str()),
        )?;
    }
    restrict::install(installation, &roles, acl)
}

/// Returns the privileges that the role then has.
fn install_role(
    installation: &Installation,
    policy: &Policy,
    role: Role,
    held: Option<&BTreeSet<String>>,
) -> Result<BTreeSet<String>> {
    let name = policy.names.role(role);
    let wanted = BTreeSet::from_iter(policy.privileges(role).into_iter().map(String::from));
    let (api, path) = (&installation.api, format!("/access/roles/{name}"));
    let privileges = |set: &BTreeSet<String>| Params::new().set("privs", joined(set, ","));
    let Some(held) = held else {
        let make = || api.create("/access/roles", privileges(&wanted).set("roleid", &name));
        installation.making(&format!("role {name}"), format!("make the role {name}"), make)?;
        return Ok(wanted);
    };
    let lacking = &wanted - held;
    if !lacking.is_empty() {
        let what = format!("add {} to the role {name}", joined(&lacking, ","));
        installation.step(what, || api.set(&path, privileges(&lacking).flag("append", true)))?;
    }
    // Workload clusters hold the CCM's token, so its roles never keep more than the right to read.
    let is_trimmed = role.holder() == Controller::Ccm || installation.restricts_tokens;
    let place = if role == Role::Audit { "/".into() } else { format!("/pool/{}", policy.names.pool()) };
    let (excess, kept): (BTreeSet<_>, _) = (held | &wanted)
        .into_iter()
        .partition(|privilege| is_trimmed && role.holder().is_excess(&place, privilege, true));
    if !excess.is_empty() {
        let what = format!("take {} away from the role {name}", listed(excess));
        installation.step(what, || api.set(&path, privileges(&kept)))?;
    }
    Ok(kept)
}

/// Whoever may change or clone a privileged container is root on its host. These grants replace any that a
/// provider inherits from `/vms`: ours on every installation's containers, and theirs on ours.
fn fences(
    installation: &Installation,
    containers: &[Container],
    exists: impl Fn(&AclEntry) -> bool,
) -> Result<Vec<AclEntry>> {
    let fence = |names: Names, vmid: String| names.grant(Role::Audit, format!("/vms/{vmid}"));
    let (ours, guests, mut fences) = (names(installation), guests()?, Vec::new());
    for other in &installation.others {
        let is_member = |name: &str| other.members().iter().any(|member| member == name);
        let members =
            guests.iter().filter(|guest| guest.is_container && guest.config.name().is_some_and(is_member));
        fences.extend(members.map(|guest| fence(ours, guest.vmid.to_string())));
        fences.extend(
            containers.iter().map(|container| fence(Names(&other.name), container.id())).filter(&exists),
        );
    }
    fences.extend(containers.iter().map(|container| fence(ours, container.id())));
    Ok(fences)
}

fn grant(installation: &Installation, acl: &mut Vec<AclEntry>, entry: AclEntry) -> Result<()> {
    if !acl.contains(&entry) {
        let what = format!("grant {} on {}", entry.role, entry.path);
        installation.step(what, || installation.api.set("/access/acl", entry.params()))?;
        acl.push(entry);
    }
    Ok(())
}

fn install_token(installation: &Installation, controller: Controller, exists: bool) -> Result<()> {
    let (client, id) = (controller.as_str(), names(installation).token(controller));
    let path = format!("/access/users/{}/token/{client}", names(installation).user(controller));
    let is_stored = installation.record().tokens.contains_key(client);
    if exists && is_stored {
        return Ok(());
    }
    if exists {
        let what = format!("remove the token {id}, whose secret was never stored");
        installation.step(what, || installation.api.delete(&path, Params::new()))?;
    }
    installation.step(format!("make the token {id}"), || {
        // Or an interruption would leave the secret of an earlier token standing for this one.
        if is_stored {
            installation.update_record(|record| _ = record.tokens.remove(client))?;
        }
        let made = installation.api.create(&path, Params::new().flag("privsep", false))?;
        let secret = made["value"].as_str().context("Proxmox gave no secret for the new token")?;
        installation.update_record(|record| _ = record.tokens.insert(client.into(), secret.into()))
    })
}

/// The VM template must have gone, since the pool holds it.
pub fn remove(installation: &Installation) -> Result<()> {
    let api = &installation.api;
    let going =
        Vec::from_iter(namesakes(installation)?.into_iter().filter(|(_, ours)| *ours).map(|(user, _)| user));
    for name in &going {
        let what = format!("remove the user {name}, with its token and grants");
        installation.step(what, || {
            // Proxmox would keep the secrets of a deleted user's tokens.
            let user = users(installation)?
                .into_iter()
                .find(|user| text(user, "userid") == name)
                .unwrap_or_default();
            for token in user["tokens"].as_array().into_iter().flatten() {
                api.delete(&format!("/access/users/{name}/token/{}", text(token, "tokenid")), Params::new())?;
            }
            api.delete(&format!("/access/users/{name}"), Params::new())
        })?;
    }
    let (present, acl) = (roles(installation)?, acl(installation)?);
    let stays = |holder: &str| !going.iter().any(|user| holder.split('!').next() == Some(user));
    for name in installation.all_made("role") {
        let holders = acl.iter().filter(|entry| entry.role == name && stays(&entry.holder));
        let holders = BTreeSet::from_iter(holders.map(|entry| &entry.holder));
        if !holders.is_empty() {
            say(format!("  keep the role {name}, which is granted to {}", listed(holders)));
        } else if present.contains_key(&name) {
            let delete = || api.delete(&format!("/access/roles/{name}"), Params::new());
            installation.removing(&format!("role {name}"), format!("remove the role {name}"), delete)?;
        }
    }
    pool::remove(installation)
}
