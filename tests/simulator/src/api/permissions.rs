//! `/access`: tickets, roles and the ACL.

use std::{collections::BTreeSet, sync::LazyLock};

use regex::Regex;
use serde_json::{Value, json};

use super::{Refusal, Reply, Request};
use crate::world::{World, access::ROOT, accounts::BUILT_IN_ROLES};

const TOP_PATHS: [&str; 8] =
    ["/", "/access", "/access/groups", "/nodes", "/pool", "/sdn", "/storage", "/vms"];

pub(crate) fn csrf_token(ticket: &str) -> String {
    ticket.chars().rev().collect()
}

pub(super) fn login(world: &mut World, request: &Request) -> Reply {
    let (user, password) = (request.need("username")?, request.need("password")?);
    if user.contains('!') || world.accounts.get(user).is_none_or(|account| !account.accepts(password)) {
        return Err(Refusal::new(401, "authentication failure"));
    }
    let ticket = format!("PVE:{user}:{:08X}::{}", fastrand::u32(..), uuid::Uuid::new_v4().simple());
    world.tickets.insert(ticket.clone(), user.into());
    Ok(json!({"username": user, "CSRFPreventionToken": csrf_token(&ticket), "ticket": ticket}))
}

/// The top paths, those with an ACL entry of anybody's, and those of the pools' members.
fn notable_paths(world: &World) -> BTreeSet<String> {
    let granted = world.accounts.values().flat_map(|account| account.grants.keys());
    let named = world.acl.keys().map(|[path, ..]| path).chain(granted);
    let with_parents = named.flat_map(|path| {
        path.match_indices('/').map(|(end, _)| path[..end.max(1)].to_owned()).chain([path.clone()])
    });
    let guests = world.guests.values().filter(|it| it.pool.is_some()).map(|it| format!("/vms/{}", it.vmid));
    let storages = world.pools.values().flat_map(|pool| &pool.storages).map(|it| format!("/storage/{it}"));
    TOP_PATHS.into_iter().map(String::from).chain(with_parents).chain(guests).chain(storages).collect()
}

pub(super) fn own(world: &mut World, request: &Request) -> Reply {
    let subject = request.get("userid").unwrap_or(&request.caller);
    if subject != request.caller {
        world.require(&request.caller, "/access", &["Sys.Audit"])?;
    }
    let held = |path: &str| -> Value {
        world.privileges(subject, path).into_iter().map(|(name, below)| (name, u8::from(below))).collect()
    };
    if let Some(path) = request.get("path") {
        return Ok(json!({ path: held(path) }));
    }
    let all = notable_paths(world).into_iter().map(|path| (path.clone(), held(&path)));
    Ok(all.filter(|(_, held)| *held != json!({})).collect())
}

pub(super) fn roles(world: &mut World, _: &Request) -> Reply {
    let entries = BUILT_IN_ROLES.into_iter().chain(world.roles.keys().map(String::as_str)).map(|name| {
        let privileges = Vec::from_iter(world.role(name).unwrap_or_default()).join(",");
        json!({"roleid": name, "privs": privileges, "special": u8::from(BUILT_IN_ROLES.contains(&name))})
    });
    Ok(entries.collect())
}

pub(super) fn role(world: &mut World, request: &Request) -> Reply {
    let name = request.need("roleid")?;
    let privileges = world.role(name).ok_or_else(|| format!("role '{name}' does not exist"))?;
    Ok(privileges.into_iter().map(|privilege| (privilege, 1)).collect())
}

pub(super) fn write_role(world: &mut World, request: &Request) -> Reply {
    let (name, known) = (request.need("roleid")?, world.known_privileges());
    if let Some(unknown) = request.list("privs").find(|privilege| !known.contains(*privilege)) {
        return Err(Refusal::parameter("privs", format!("invalid format - invalid privilege '{unknown}'")));
    }
    if name.to_uppercase().starts_with("PVE") {
        return Err(Refusal::parameter("roleid", "cannot use role ID starting with the 'PVE' namespace"));
    }
    world.check_quorum()?;
    let mut privileges = match (request.method.as_str(), world.role(name)) {
        ("POST", Some(_)) => return Err(format!("create role failed: role '{name}' already exists").into()),
        ("PUT", None) => return Err(format!("update role failed: role '{name}' does not exist").into()),
        (_, held) => held.filter(|_| request.flag("append")).unwrap_or_default(),
    };
    privileges.extend(request.list("privs").map(String::from));
    world.roles.insert(name.into(), privileges);
    Ok(Value::Null)
}

/// Proxmox drops the ACL entries of a role that is gone when it next reads them.
pub(super) fn delete_role(world: &mut World, request: &Request) -> Reply {
    let name = request.need("roleid")?;
    world.check_quorum()?;
    world.roles.remove(name).ok_or_else(|| format!("delete role failed: role '{name}' does not exist"))?;
    world.acl.retain(|[.., role], _| role != name);
    Ok(Value::Null)
}

pub(super) fn acl(world: &mut World, request: &Request) -> Reply {
    let may_see = |path: &str| {
        world.may(&request.caller, "/access", "Sys.Audit")
            || world.may(&request.caller, path, "Permissions.Modify")
    };
    let entries =
        world.acl.iter().filter(|([path, ..], _)| may_see(path)).map(|([path, holder, role], below)| {
            let kind = if holder.contains('!') { "token" } else { "user" };
            json!({"path": path, "ugid": holder, "roleid": role, "type": kind, "propagate": u8::from(*below)})
        });
    Ok(entries.collect())
}

fn is_acl_path(path: &str) -> bool {
    static VALID: LazyLock<Regex> = LazyLock::new(|| {
        let forms =
            "access(/(groups|realm)(/N)?)?|(nodes|storage)(/N)?|pool(/N){0,3}|sdn(/N){0,4}|mapping(/N){0,2}";
        let forms = forms.replace('N', "[A-Za-z0-9._-]+");
        Regex::new(&format!("^/({forms}|vms(/[1-9][0-9]{{2,}})?)?$")).expect("the pattern is valid")
    });
    VALID.is_match(path)
}

pub(super) fn change_acl(world: &mut World, request: &Request) -> Reply {
    let path = request.need("path")?;
    if !is_acl_path(path) && !request.flag("delete") {
        return Err(Refusal::parameter("path", format!("invalid ACL path '{path}'")));
    }
    world.check_quorum()?;
    let mut acl = world.acl.clone();
    for role in request.list("roles") {
        world.role(role).ok_or_else(|| format!("ACL update failed: role '{role}' does not exist"))?;
        for holder in request.list("users").chain(request.list("tokens")) {
            if holder != ROOT && !world.accounts.contains_key(holder) {
                return Err(format!("ACL update failed: user '{holder}' does not exist").into());
            }
            let entry = [path, holder, role].map(String::from);
            match request.flag("delete") {
                true => acl.remove(&entry),
                false => acl.insert(entry, request.get("propagate") != Some("0")),
            };
        }
    }
    world.acl = acl;
    Ok(Value::Null)
}
