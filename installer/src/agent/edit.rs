//! Carries a change of settings into a YAML file that the user may have edited. All else stays, comments too.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use yaml_edit::{Document, Mapping, YamlFile};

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

/// What tells the items of a list apart.
fn identity(item: &Value) -> &Value {
    item.get("name").or(item.get("address")).unwrap_or(item)
}

/// Gives `current`, with what has changed from `old` to `new`.
fn merge(old: &Value, new: &Value, current: &Value) -> Value {
    if old == new {
        current.clone()
    } else if old.is_object() || new.is_object() {
        let mut merged = current.as_object().cloned().unwrap_or_default();
        for key in keys([old, new]) {
            // The agent ignores the case of keys.
            let written =
                merged.keys().find(|written| written.eq_ignore_ascii_case(key)).unwrap_or(key).clone();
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
        let find =
            |list: &[Value], item: &Value| list.iter().position(|other| identity(other) == identity(item));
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

/// Rewrites those entries of `mapping` in which `wanted` differs from `current`.
fn rewrite(mapping: &Mapping, current: &Value, wanted: &Value) -> Result<()> {
    for key in keys([current, wanted]).into_iter().filter(|key| current.get(key) != wanted.get(key)) {
        match (wanted.get(key), mapping.get_mapping(key)) {
            (None, _) => drop(mapping.remove(key)),
            (Some(value), Some(inner)) if value.is_object() => rewrite(&inner, &current[key], value)?,
            (Some(value), _) => {
                let entry = serde_json::json!({"value": value});
                let text = if mapping.is_flow_style() {
                    entry.to_string()
                } else {
                    serde_saphyr::to_string(&entry)?
                };
                mapping.set(key, text.parse::<Document>()?.get("value").context("the new value is missing")?);
            }
        }
    }
    Ok(())
}

/// Changes in `text` what differs between `old` and `new`.
pub fn apply(text: &str, old: &Value, new: &Value) -> Result<String> {
    // The parser's own message could quote a password.
    let read = |text: &str| {
        serde_saphyr::from_str::<Value>(text).ok().context("it is not valid YAML: see `lbagent check`")
    };
    let plain = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").trim_end().to_owned() + "\n";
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
    rewrite(&root, &current, &wanted)?;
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
        for text in
            [EDITED.into(), format!("\u{feff}{}", EDITED.replace('\n', "\r\n")), EDITED.trim_end().into()]
        {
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

    #[test]
    fn a_file_in_one_line_is_changed_too() {
        assert_eq!(read(&apply(&old().to_string(), &old(), &new()).unwrap()), new());
    }
}
