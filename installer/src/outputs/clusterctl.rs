//! The variables of the cluster templates, as clusterctl's config file and for a shell.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ipnet::IpAdd;
use serde_json::Value;

use crate::installation::Installation;
use crate::package::Package;
use crate::report::joined;
use crate::vm_template;

const ROOTS_KEYS: &str = "/root/.ssh/authorized_keys";
const KUBERNETES_VERSION: &str = "v1.34.3";

fn network_variables(installation: &Installation) -> Vec<(&'static str, String)> {
    let settings = &installation.settings;
    let mut variables = vec![
        ("BRIDGE", settings.node_bridge().into()),
        ("IP_PREFIX", settings.node_network.prefix_len().to_string()),
        ("GATEWAY", settings.gateway().to_string()),
        ("DNS_SERVERS", format!("[{}]", joined(settings.node_dns(), ","))),
        ("ISO_STORAGE", settings.text("storage").into()),
    ];
    let [_, (first, last), _] = settings.node_ranges();
    let range = if settings.flat {
        settings.options.get("node-range").cloned()
    } else {
        Some(format!("{first}-{last}"))
    };
    variables.extend(range.map(|range| ("NODE_IP_RANGES", format!("[{range}]"))));
    if let Some(gateway) = settings.ipv6.as_ref().and_then(|ipv6| ipv6.gateway) {
        let [first, last] = [0x1000, 0x1fff].map(|offset| gateway.network().saturating_add(offset));
        variables.push(("NODE_IPV6_RANGES", format!(r#"["{first}-{last}"]"#)));
        variables.extend([
            ("IPV6_PREFIX", gateway.prefix_len().to_string()),
            ("IPV6_GATEWAY", gateway.addr().to_string()),
        ]);
    }
    variables
}

fn note(installation: &Installation) -> &'static str {
    let lacks_range = installation.settings.flat && !installation.settings.has("node-range");
    if lacks_range { "# Set NODE_IP_RANGES='[FIRST-LAST]' to free outside addresses.\n" } else { "" }
}

pub fn environment(installation: &Installation) -> String {
    note(installation).to_owned()
        + &joined(
            network_variables(installation).iter().map(|(key, value)| format!("export {key}='{value}'\n")),
            "",
        )
}

/// The type and the data of each key. One with options is left out, since they restrict what it may do.
pub fn ssh_keys(installation: &Installation) -> Result<Vec<String>> {
    let given = installation.settings.options.get("ssh-keys");
    let path = given.map_or(ROOTS_KEYS, String::as_str);
    let text = match given {
        Some(_) => pontoon_input::read_text(Path::new(path))
            .with_context(|| format!("cannot read --ssh-keys {path}"))?,
        None => pontoon_input::read_text(Path::new(path)).unwrap_or_default(),
    };
    let key = regex::Regex::new(r"(?m)^\s*((?:ssh|ecdsa|sk)-[a-z0-9@.-]+)\s+(AAAA[A-Za-z0-9+/=]+)")?;
    let keys = Vec::from_iter(key.captures_iter(&text).map(|found| format!("{} {}", &found[1], &found[2])));
    ensure!(
        given.is_none() || !keys.is_empty(),
        "{path} has no line that starts with a public key: give --ssh-keys a file such as id_ed25519.pub"
    );
    Ok(keys)
}

pub fn config(installation: &Installation, deb: &Package) -> Result<String> {
    let mut variables = BTreeMap::from_iter(network_variables(installation));
    // Three control-plane machines on fewer hosts would not outlast a host either.
    let control_plane = if installation.cluster.hosts.len() >= 3 { "3" } else { "1" };
    variables.extend([
        ("KUBERNETES_VERSION", KUBERNETES_VERSION.into()),
        ("CONTROL_PLANE_MACHINE_COUNT", control_plane.into()),
        ("WORKER_MACHINE_COUNT", "2".into()),
        ("VM_SSH_KEYS", joined(ssh_keys(installation)?.into_iter().map(Value::from), ",")),
    ]);
    variables.extend(vm_template::name(installation).map(|name| ("TEMPLATE_NAME", name)));
    let providers = deb
        .clusterctl
        .as_deref()
        .unwrap_or("# The release's clusterctl.yaml has the `providers` to add here.");
    // JSON's strings are YAML's too, and are never folded.
    let lines =
        joined(variables.into_iter().map(|(key, value)| format!("{key}: {}\n", Value::from(value))), "");
    Ok(format!("{}\n{}{lines}", providers.trim_end(), note(installation)))
}
