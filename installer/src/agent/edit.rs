//! Carries a change of settings into a YAML file that the user may have edited. All else stays, comments too.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};
use serde_saphyr::NonFiniteFloatPolicy;
use yaml_edit::{Document, YamlFile, YamlNode};

pub fn is_empty(value: &Value) -> bool {
    value.is_null()
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}

fn keys(values: [&Value; 2]) -> Vec<&String> {
    let mut keys = Vec::from_iter(values.into_iter().filter_map(Value::as_object).flat_map(Map::keys));
    keys.sort();
    keys.dedup();
    keys
}

/// The agent takes a line with commas for a list.
fn items(value: &Value) -> Vec<Value> {
    match value {
        Value::Null => Vec::new(),
        Value::Array(items) => items.clone(),
        Value::String(line) => crate::settings::items(line).map(Value::from).collect(),
        other => vec![other.clone()],
    }
}

/// The agent ignores the case, hyphens and underscores of keys.
fn as_written<'a>(mapping: &'a Value, key: &'a str) -> &'a str {
    let plain = |key: &str| key.trim().replace(['-', '_'], "").to_lowercase();
    let mut written = mapping.as_object().into_iter().flat_map(Map::keys);
    written.find(|written| plain(written) == plain(key)).map_or(key, String::as_str)
}

/// Looks for an item of a list by its name or address.
fn find(list: &[Value], item: &Value) -> Option<usize> {
    let identity = |item: &Value| {
        let value =
            ["name", "address"].iter().find_map(|key| item.get(as_written(item, key))).unwrap_or(item);
        let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into());
        text.parse::<IpAddr>().map_or(text, |address| address.to_string())
    };
    list.iter().position(|other| identity(other) == identity(item))
}

/// Gives `current`, with what has changed from `old` to `new`.
fn merge(old: &Value, new: &Value, current: &Value) -> Value {
    if old == new {
        current.clone()
    } else if old.is_object() || new.is_object() {
        let mut merged = current.as_object().cloned().unwrap_or_default();
        for key in keys([old, new]) {
            let written = as_written(current, key).to_owned();
            // Without its members, a group's other keys mean nothing.
            let value = if key == "group" && new[key].is_null() {
                Value::Null
            } else {
                merge(&old[key], &new[key], &current[&written])
            };
            if !is_empty(&value) {
                merged.insert(written, value);
            } else if old[key] != new[key] {
                merged.remove(&written);
            }
        }
        merged.into()
    } else if old.is_array() || new.is_array() {
        let (old, new, mut merged) = (items(old), items(new), items(current));
        merged.retain(|item| find(&old, item).is_none() || find(&new, item).is_some());
        for item in new.iter().filter(|item| !old.contains(item)) {
            match find(&merged, item) {
                Some(index) => {
                    merged[index] =
                        merge(find(&old, item).map_or(&Value::Null, |was| &old[was]), item, &merged[index])
                }
                None => merged.push(item.clone()),
            }
        }
        merged.into()
    } else {
        new.clone()
    }
}

/// `value`, for a place in a collection of the given style.
fn node(value: &Value, is_flow_style: bool) -> Result<YamlNode> {
    let entry = serde_json::json!({"value": value});
    let text = if is_flow_style { entry.to_string() } else { serde_saphyr::to_string(&entry)? };
    text.parse::<Document>()?.get("value").context("the new value is missing")
}

/// Edits a collection where `wanted` differs from `current`. It is never written anew, which would lose its comments
/// and turn a password such as 04711 into 4711.
fn rewrite(written: Option<YamlNode>, current: &Value, wanted: &Value) -> Result<()> {
    let is_collection = |value: &Value| (value.is_object() || value.is_array()) && !is_empty(value);
    match (written, current, wanted) {
        _ if current == wanted => {}
        (Some(YamlNode::Mapping(mapping)), Value::Object(_), Value::Object(_)) => {
            let mut changed = keys([current, wanted]);
            changed.retain(|key| current.get(key) != wanted.get(key));
            // Removals come last, so that the mapping is never empty.
            changed.sort_by_key(|key| wanted.get(key).is_none());
            for key in changed {
                match wanted.get(key) {
                    None => drop(mapping.remove(key)),
                    Some(value) if is_collection(&current[key]) && is_collection(value) => {
                        rewrite(mapping.get(key), &current[key], value).with_context(|| key.clone())?
                    }
                    Some(value) => mapping.set(key, node(value, mapping.is_flow_style())?),
                }
            }
        }
        (Some(YamlNode::Sequence(list)), Value::Array(current), Value::Array(wanted)) => {
            for item in wanted.iter().filter(|item| find(current, item).is_none()) {
                list.push(node(item, list.is_flow_style())?);
            }
            for (index, item) in current.iter().enumerate().rev().filter(|(_, item)| !wanted.contains(item)) {
                match find(wanted, item).map(|place| &wanted[place]) {
                    None => drop(list.remove(index)),
                    Some(value) if is_collection(item) => rewrite(list.get(index), item, value)?,
                    Some(value) => drop(list.set(index, node(value, list.is_flow_style())?)),
                }
            }
        }
        _ if wanted.is_array() => bail!("write it as a list, without aliases or tags"),
        _ => bail!("write it without aliases or tags"),
    }
    Ok(())
}

/// Changes in `text` what differs between `old` and `new`.
pub fn apply(text: &str, old: &Value, new: &Value) -> Result<String> {
    // The parser's own message could quote a password.
    let read = |text: &str| {
        let options = serde_saphyr::options! { non_finite_float_policy: NonFiniteFloatPolicy::AsString };
        serde_saphyr::from_str_with_options::<Value>(text, options)
            .ok()
            .context("it is not valid YAML: see `lbagent check`")
    };
    // The agent takes a no-break space for a space.
    let plain =
        pontoon_input::read_text_from(text.as_bytes())?.replace('\u{a0}', " ").trim_end().to_owned() + "\n";
    let current = read(&plain)?;
    let wanted = merge(old, new, &current);
    if wanted == current {
        return Ok(text.into());
    }
    let file = plain.parse::<YamlFile>().ok();
    let root = file
        .as_ref()
        .and_then(|file| file.document()?.as_mapping())
        .context("its layout is not understood")?;
    rewrite(Some(YamlNode::Mapping(root)), &current, &wanted)?;
    let edited = file.map(|file| file.to_string()).unwrap_or_default();
    ensure!(
        read(&edited).is_ok_and(|read| read == wanted),
        "an edit would change more than it should: write the file without anchors and aliases"
    );
    Ok(edited)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const EDITED: &str = "# mine\nloadbalancer:\n  Router: 192.0.2.1 # the firewall\n  adminSources: 10.0.0.0/8, 10.1.0.0/16\n  ipam:\n    \
        dynamicRange: {startAt: 192.0.2.100, endAt: 192.0.2.149}\n    pools:\n      - name: own\n        addresses: [192.0.2.7]\n\
        # also mine\nentries: []\n";

    fn old() -> Value {
        json!({"loadbalancer": {"router": "192.0.2.1", "adminSources": ["10.0.0.0/8"], "ipam": {"dynamicRange": {"startAt": "192.0.2.100", "endAt": "192.0.2.149"}}}})
    }

    fn new() -> Value {
        json!({
            "group": {"name": "a", "members": [{"name": "a", "fixed": ["192.0.2.2/24", "2001:db8::2/64"]}, {"name": "b"}]},
            "loadbalancer": {
                "router": ["192.0.2.1", "2001:db8::1"],
                "ipam": {"cidr6": "2001:db8::10/64", "dynamicRange": {"startAt": "192.0.2.100", "endAt": "192.0.2.199"}, "pools": [{"name": "new", "addresses": ["192.0.2.8"]}]},
            },
        })
    }

    fn read(text: &str) -> Value {
        serde_saphyr::from_str(text).unwrap()
    }

    #[test]
    fn a_change_keeps_the_users_values_and_comments_and_can_be_repeated_and_undone() {
        for text in [
            EDITED.into(),
            format!("\u{feff}{}", EDITED.replace('\n', "\r\n")),
            EDITED.trim_end().into(),
            EDITED.replace(' ', "\u{a0}"),
        ] {
            let edited = apply(&text, &old(), &new()).unwrap();
            assert!(edited.contains("# mine\n") && edited.contains("# also mine\n"), "{edited}");
            let section = read(&edited)["loadbalancer"].clone();
            assert_eq!(section["Router"], json!(["192.0.2.1", "2001:db8::1"]));
            assert_eq!(section["adminSources"], json!(["10.1.0.0/16"]));
            assert_eq!(
                section["ipam"]["pools"],
                json!([{"name": "own", "addresses": ["192.0.2.7"]}, {"name": "new", "addresses": ["192.0.2.8"]}])
            );
            assert_eq!(
                (&read(&edited)["group"], &section["ipam"]["dynamicRange"]["endAt"]),
                (&new()["group"], &json!("192.0.2.199"))
            );
            assert_eq!(apply(&edited, &old(), &new()).unwrap(), edited);

            let undone =
                read(&apply(&edited.replace("group:\n", "group:\n  lease: 1s\n"), &new(), &old()).unwrap());
            assert_eq!(
                (undone.get("group"), &undone["loadbalancer"]["ipam"]),
                (None, &read(EDITED)["loadbalancer"]["ipam"])
            );
        }
    }

    fn peers(addresses: &[&str]) -> Value {
        json!({"bgp": {"peers": Vec::from_iter(addresses.iter().map(|it| json!({"address": it, "asn": 1})))}})
    }

    #[test]
    fn the_other_items_of_a_list_stay_as_they_were_written() {
        let [first, both, second] =
            [&["192.0.2.1"][..], &["192.0.2.1", "192.0.2.2"], &["192.0.2.2"]].map(peers);
        for password in ["04711", "12e45", "0x1f", "yes", "1e999", "1_000"] {
            let block = format!(
                "\n    # core\n    - Address: 192.0.2.1 # rack 1\n      asn: 1\n      password: {password}\n"
            );
            let unindented = block.replace("\n  ", "\n");
            for list in
                [block, unindented, format!(" [{{address: 192.0.2.1, asn: 1, password: {password}}}]\n")]
            {
                let text = format!("bgp:\n  peers:{list}  # last\n  asn: 2\n");
                let added = apply(&text, &first, &both).unwrap();
                assert!(
                    added.contains(list.trim_end_matches([']', '\n'])) && added.contains("192.0.2.2"),
                    "{added}"
                );
                assert_eq!(apply(&added, &both, &first).unwrap(), text);

                let mut changed = both.clone();
                changed["bgp"]["peers"][0]["asn"] = 7.into();
                assert_eq!(apply(&added, &both, &changed).unwrap(), added.replacen("asn: 1", "asn: 7", 1));
                let replaced = apply(&text, &first, &second).unwrap();
                assert_eq!(read(&replaced)["bgp"]["peers"], second["bgp"]["peers"]);
                assert!(replaced.contains("# last"), "{replaced}");
            }
        }
    }

    #[test]
    fn a_list_that_cannot_be_edited_in_place_is_refused() {
        let peer = "{address: 192.0.2.1, password: 04711}";
        for text in [format!("x: &x [{peer}]\nbgp:\n  peers: *x\n"), format!("bgp:\n  peers: {peer}\n")] {
            let error =
                apply(&text, &peers(&["192.0.2.1"]), &peers(&["192.0.2.1", "192.0.2.2"])).unwrap_err();
            assert_eq!(format!("{error:#}"), "bgp: peers: write it as a list, without aliases or tags");
        }
    }

    #[test]
    fn keys_are_found_in_every_spelling_that_the_agent_takes() {
        let edited = apply(&EDITED.replace("adminSources", "admin_sources"), &old(), &new()).unwrap();
        assert_eq!(read(&edited)["loadbalancer"]["admin_sources"], json!(["10.1.0.0/16"]));
    }

    #[test]
    fn a_file_in_one_line_is_changed_too() {
        assert_eq!(read(&apply(&old().to_string(), &old(), &new()).unwrap()), new());
    }
}
