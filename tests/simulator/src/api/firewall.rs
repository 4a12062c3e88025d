//! The firewall's options and rules. They are only stored: nothing is filtered.

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde_json::{Map, Value, json};

use super::{Refusal, Reply, Request, listing::merged};
use crate::world::World;

/// Where a call's subject is stored. A guest's settings go with it to another host.
fn place(world: &mut World, request: &Request) -> Result<String, Refusal> {
    let mut segments = &request.segments[..];
    if request.get("vmid").is_some() {
        request.guest(world)?;
        segments = &segments[2..];
    }
    if request.get("pos").is_some() {
        segments = &segments[..segments.len() - 1];
    }
    Ok(format!("/{}", segments.join("/")))
}

fn stored(world: &mut World, request: &Request) -> Reply {
    let place = place(world, request)?;
    Ok(world.firewall.get(&place).cloned().unwrap_or_default())
}

fn stored_list(world: &mut World, request: &Request) -> Result<Vec<Value>, Refusal> {
    Ok(stored(world, request)?.as_array().cloned().unwrap_or_default())
}

fn store(world: &mut World, request: &Request, value: Value) -> Reply {
    world.check_quorum()?;
    let place = place(world, request)?;
    world.firewall.insert(place, value);
    world.firewall.retain(|_, value| *value != json!([]) && *value != json!({}));
    Ok(Value::Null)
}

fn digest_of(value: &Value) -> String {
    hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, value.to_string().as_bytes()))
}

/// Ports stay text.
fn settings(request: &Request) -> Map<String, Value> {
    let given = request
        .params
        .iter()
        .filter(|(key, _)| !["node", "vmid", "delete", "digest"].contains(&key.as_str()));
    let typed = |key: &str, value: &str| {
        value.parse::<u64>().ok().filter(|_| key != "dport").map_or(value.into(), Value::from)
    };
    given.map(|(key, value)| (key.clone(), typed(key, value))).collect()
}

pub(super) fn options(world: &mut World, request: &Request) -> Reply {
    let options = stored(world, request)?;
    Ok(merged(json!({"digest": digest_of(&options)}), options))
}

pub(super) fn change_options(world: &mut World, request: &Request) -> Reply {
    let mut options = stored(world, request)?.as_object().cloned().unwrap_or_default();
    request.list("delete").for_each(|key| _ = options.remove(key));
    options.extend(settings(request));
    store(world, request, options.into())
}

pub(super) fn ip_sets(world: &mut World, request: &Request) -> Reply {
    Ok(stored_list(world, request)?.into())
}

pub(super) fn rules(world: &mut World, request: &Request) -> Reply {
    let rules = stored_list(world, request)?;
    let digest = digest_of(&json!(rules));
    Ok(rules
        .into_iter()
        .zip(0..)
        .map(|(rule, pos)| merged(rule, json!({"pos": pos, "digest": digest})))
        .collect())
}

/// A new rule comes first.
pub(super) fn add_rule(world: &mut World, request: &Request) -> Reply {
    let mut rules = stored_list(world, request)?;
    rules.insert(0, settings(request).into());
    store(world, request, rules.into())
}

pub(super) fn delete_rule(world: &mut World, request: &Request) -> Reply {
    let (mut rules, position) = (stored_list(world, request)?, request.number("pos")? as usize);
    if request.get("digest").is_some_and(|read| read != digest_of(&json!(rules))) {
        return Err(Refusal::new(
            500,
            "detected modified configuration - file changed by other user? Try again.",
        ));
    }
    if position >= rules.len() {
        return Err(format!("no rule at position {position}").into());
    }
    rules.remove(position);
    store(world, request, rules.into())
}
