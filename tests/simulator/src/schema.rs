//! Checks parameters against Proxmox's published API schema.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::{LazyLock, Mutex, PoisonError},
};

use regex::Regex;
use serde_json::Value;

use crate::guest::family;

static SCHEMA: LazyLock<Option<Value>> = LazyLock::new(|| {
    let folder = std::env::var_os("PONTOON_TEST_DATA")?;
    let path = Path::new(&folder).join("pve-api-schema.json");
    let text = std::fs::read(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()));
    Some(serde_json::from_slice(&text).expect("pve-api-schema.json is JSON"))
});

/// Our copy of the schema lacks these calls, so their parameters are listed from Proxmox's source.
const NOT_IN_SCHEMA: [(&str, &str, &[&str]); 8] = [
    ("GET", "/cluster/firewall/options", &[]),
    ("GET", "/cluster/config/nodes", &[]),
    ("GET", "/cluster/firewall/rules", &[]),
    (
        "POST",
        "/cluster/firewall/rules",
        &["type", "action", "proto", "dport", "source", "dest", "enable", "comment"],
    ),
    ("DELETE", "/cluster/firewall/rules/{pos}", &["pos", "digest"]),
    ("GET", "/nodes/{node}/firewall/options", &["node"]),
    ("PUT", "/nodes/{node}/firewall/options", &["node", "enable", "nf_conntrack_max", "delete"]),
    ("GET", "/nodes/{node}/firewall/rules", &["node"]),
];

pub(crate) fn load() {
    LazyLock::force(&SCHEMA);
}

/// The faults of a request, by parameter. `params` includes those of the path.
pub(crate) fn check(
    method: &str,
    route: &str,
    params: &BTreeMap<String, String>,
) -> BTreeMap<String, String> {
    let Some(schema) = &*SCHEMA else { return BTreeMap::new() };
    let endpoint = &schema["endpoints"][route][method];
    if endpoint.is_null() {
        let Some((.., known)) = NOT_IN_SCHEMA.iter().find(|it| (it.0, it.1) == (method, route)) else {
            return [("route".into(), format!("{method} {route} is not in the schema"))].into();
        };
        let unknown = params.keys().filter(|key| !known.contains(&key.as_str()));
        return unknown.map(|key| (key.clone(), UNKNOWN.into())).collect();
    }
    let known = &endpoint["parameters"]["properties"];
    let given = params.iter().filter_map(|(key, value)| {
        let numbered = || known.get(format!("{}[n]", family(key))).filter(|_| family(key) != key);
        let fault =
            known.get(key).or_else(numbered).map_or(Err(UNKNOWN.into()), |rule| check_value(rule, value));
        Some((key.clone(), fault.err()?))
    });
    let required = known.as_object().into_iter().flatten().filter(|(_, rule)| !is_set(&rule["optional"]));
    let missing =
        required.filter(|(key, _)| !params.contains_key(*key)).map(|(key, _)| (key.clone(), MISSING.into()));
    given.chain(missing).collect()
}

const UNKNOWN: &str = "property is not defined in schema and the schema does not allow additional properties";
pub(crate) const MISSING: &str = "property is missing and it is not optional";

fn is_set(flag: &Value) -> bool {
    *flag == 1 || *flag == "1"
}

fn check_value(rule: &Value, value: &str) -> Result<(), String> {
    let kind = rule["type"].as_str().unwrap_or("string");
    let number = value.parse::<f64>().ok();
    let limit = |key: &str| rule[key].as_f64().or_else(|| rule[key].as_str()?.parse().ok());
    let well_typed = match kind {
        "boolean" => ["0", "1"].contains(&value),
        "integer" => value.parse::<i64>().is_ok(),
        "number" => number.is_some(),
        _ => true,
    };
    if !well_typed {
        return Err(format!("type check ('{kind}') failed - got '{value}'"));
    }
    if let Some(format) = rule["format"].as_str().filter(|format| !has_format(format, value)) {
        return Err(match format {
            "dns-name" => "invalid format - value does not look like a valid DNS name\n".into(),
            "pve-vmid" => "invalid format - value does not look like a valid VM ID\n".into(),
            "pve-tokenid-list" => {
                format!("invalid format - value '{value}' does not look like a valid token ID\n")
            }
            _ => format!("invalid format - not a valid {format}"),
        });
    }
    if let Some(minimum) = limit("minimum").filter(|minimum| number.is_some_and(|number| number < *minimum)) {
        return Err(format!("value must have a minimum value of {minimum}"));
    }
    if let Some(maximum) = limit("maximum").filter(|maximum| number.is_some_and(|number| number > *maximum)) {
        return Err(format!("value must have a maximum value of {maximum}"));
    }
    if let Some(longest) = limit("maxLength").filter(|longest| value.len() as f64 > *longest) {
        return Err(format!("value may only be {longest} characters long"));
    }
    if rule["enum"].as_array().is_some_and(|allowed| !allowed.iter().any(|one| one == value)) {
        return Err(format!("value '{value}' does not have a value in the enumeration"));
    }
    if rule["pattern"].as_str().is_some_and(|pattern| !matches(pattern, value)) {
        return Err("value does not match the regex pattern".into());
    }
    if rule["format"].is_object() { check_parts(&rule["format"], value) } else { Ok(()) }
}

/// Checks a property string, such as a disk or a NIC.
fn check_parts(rules: &Value, option: &str) -> Result<(), String> {
    let default = rules.as_object().into_iter().flatten().find(|(_, rule)| is_set(&rule["default_key"]));
    option.split(',').try_for_each(|part| {
        let (key, value) =
            part.split_once('=').or(default.map(|(key, _)| (key.as_str(), part))).unwrap_or((part, ""));
        let rule = rules.get(rules[key]["alias"].as_str().unwrap_or(key));
        // Within a property string, Proxmox also takes these for booleans.
        let is_word = ["on", "off", "yes", "no", "true", "false"].contains(&value);
        match rule {
            Some(rule) if rule["type"] == "boolean" && is_word => Ok(()),
            Some(rule) => check_value(rule, value),
            None => Err(UNKNOWN.into()),
        }
        .map_err(|fault| format!("invalid format - format error\n{key}: {fault}"))
    })
}

/// The schema only names its formats. These are the ones that requests here can get wrong.
fn has_format(format: &str, value: &str) -> bool {
    const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?";
    const SMBIOS: &str = "(uuid=[a-fA-F0-9]{8}(-[a-fA-F0-9]{4}){3}-[a-fA-F0-9]{12}|base64=[01]|\
                          (family|manufacturer|product|serial|sku|version)=[A-Za-z0-9+/]+={0,2})";
    let pattern = match format {
        "dns-name" => format!(r"({LABEL}\.)*{LABEL}"),
        "pve-node" => LABEL.into(),
        "pve-vmid" => "[1-9][0-9]{2,8}".into(),
        "pve-storage-id" => "[a-zA-Z][a-zA-Z0-9_.-]*[a-zA-Z0-9]".into(),
        "pve-poolid" => "[A-Za-z0-9._-]+(/[A-Za-z0-9._-]+){0,2}".into(),
        "pve-tokenid-list" => r"([^\s:/,;]+@[A-Za-z][\w.-]+![A-Za-z][\w.-]+[,; ]*)*".into(),
        "pve-sdn-zone-id" | "pve-sdn-vnet-id" => "[a-zA-Z][a-zA-Z0-9]{1,7}".into(),
        "pve-roleid" => "[A-Za-z0-9._-]+".into(),
        "pve-bridge-id" => "[a-zA-Z0-9_.-]+".into(),
        "pve-tag-list" => "([a-zA-Z0-9_][a-zA-Z0-9_+.-]*([;, ]+[a-zA-Z0-9_][a-zA-Z0-9_+.-]*)*)?".into(),
        "pve-qm-smbios1" => format!("{SMBIOS}(,{SMBIOS})*"),
        "pve-qm-boot" => "[acdn]{1,4}|order=[a-z]+[0-9]+(;[a-z]+[0-9]+)*".into(),
        "mac-addr" => "[0-9a-fA-F][02468aceACE](:[0-9a-fA-F]{2}){5}".into(),
        "urlencoded" => "[-%a-zA-Z0-9_.!~*'()]*".into(),
        _ => return true,
    };
    matches(&pattern, value)
}

/// Matches all of `value` against a pattern in Perl's dialect.
fn matches(pattern: &str, value: &str) -> bool {
    static COMPILED: LazyLock<Mutex<HashMap<String, Regex>>> = LazyLock::new(Mutex::default);
    let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    let compile = || {
        let ours = pattern
            .replace("(?^:", "(?:")
            .replace("(?^i:", "(?i:")
            .replace("{,", "{0,")
            // With all of Unicode, a pattern that repeats these is too large to compile.
            .replace(r"\w", "[[:word:]]")
            .replace(r"\d", "[[:digit:]]")
            .replace(r"\0", r"\x00");
        Regex::new(&format!("^(?:{ours})$"))
            .unwrap_or_else(|error| panic!("the schema's pattern {pattern}: {error}"))
    };
    compiled.entry(pattern.into()).or_insert_with(compile).is_match(value)
}
