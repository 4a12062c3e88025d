//! `/access/users`: users and their tokens.

use serde_json::{Value, json};

use super::{Refusal, Reply, Request, listing::merged};
use crate::world::{World, access::ROOT, accounts::Account};

fn token_entries(world: &World, user: &str) -> Vec<Value> {
    let entry = |(id, account): (&String, &Account)| {
        let name = id.strip_prefix(user)?.strip_prefix('!')?;
        let entry =
            json!({"tokenid": name, "privsep": u8::from(account.privsep != Some(false)), "expire": 0});
        Some(merged(entry, json!({"comment": account.comment})))
    };
    world.accounts.iter().filter_map(entry).collect()
}

pub(super) fn list(world: &mut World, request: &Request) -> Reply {
    let sees_all = world.require(&request.caller, "/access/groups", &["User.Modify", "Sys.Audit"]).is_ok();
    let users = world.accounts.keys().map(String::as_str).filter(|id| !id.contains('!') && *id != ROOT);
    let entries = users.chain([ROOT]).filter(|user| sees_all || *user == request.caller).map(|user| {
        let comment = world.accounts.get(user).and_then(|account| account.comment.as_ref());
        let mut entry =
            merged(json!({"userid": user, "enable": 1, "expire": 0}), json!({"comment": comment}));
        if request.flag("full") {
            entry["tokens"] = json!(Some(token_entries(world, user)).filter(|tokens| !tokens.is_empty()));
        }
        entry
    });
    Ok(entries.collect())
}

pub(super) fn create(world: &mut World, request: &Request) -> Reply {
    let user = request.need("userid")?;
    world.check_quorum()?;
    if user == ROOT || world.accounts.contains_key(user) {
        return Err(format!("create user failed: user '{user}' already exists").into());
    }
    let (secret, comment) = (request.get("password").unwrap_or_default().into(), request.get("comment"));
    world
        .accounts
        .insert(user.into(), Account { secret, comment: comment.map(String::from), ..Account::default() });
    Ok(Value::Null)
}

/// With its tokens and all their grants. A user that does not exist is no error.
pub(super) fn delete(world: &mut World, request: &Request) -> Reply {
    let user = request.need("userid")?;
    world.check_quorum()?;
    let own = world.accounts.keys().filter(|id| id.split('!').next() == Some(user));
    for id in own.cloned().collect::<Vec<_>>() {
        world.remove_account(&id);
    }
    Ok(Value::Null)
}

fn existing_user<'a>(world: &World, request: &'a Request) -> Result<&'a str, Refusal> {
    match request.need("userid")? {
        user if user == ROOT || world.accounts.contains_key(user) => Ok(user),
        user => Err(format!("no such user ('{user}')").into()),
    }
}

pub(super) fn tokens(world: &mut World, request: &Request) -> Reply {
    Ok(token_entries(world, existing_user(world, request)?).into())
}

pub(super) fn create_token(world: &mut World, request: &Request) -> Reply {
    let id = format!("{}!{}", existing_user(world, request)?, request.need("tokenid")?);
    world.check_quorum()?;
    if world.accounts.contains_key(&id) {
        return Err(Refusal::parameter("tokenid", "Token already exists."));
    }
    let (secret, privsep) = (uuid::Uuid::new_v4().to_string(), request.get("privsep").unwrap_or("1"));
    let reply = json!({"full-tokenid": id, "info": {"privsep": privsep}, "value": secret});
    let comment = request.get("comment").map(String::from);
    world
        .accounts
        .insert(id, Account { secret, comment, privsep: Some(privsep == "1"), ..Account::default() });
    Ok(reply)
}

pub(super) fn delete_token(world: &mut World, request: &Request) -> Reply {
    let (user, name) = (existing_user(world, request)?, request.need("tokenid")?);
    world.check_quorum()?;
    let removed = world.remove_account(&format!("{user}!{name}"));
    removed.ok_or_else(|| format!("no such token '{name}' for user '{user}'"))?;
    Ok(Value::Null)
}
