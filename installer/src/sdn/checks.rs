//! Whether existing SDN objects fit, and whether applying ours would apply somebody else's changes too.

use anyhow::Result;
use pontoon_proto::AddressRange;
use pontoon_proxmox::{Fields, Params};
use serde_json::Value;

use super::{ROOT, Sdn, is_in_zone, must_apply};
use crate::api::text;
use crate::host::Host;
use crate::installation::Installation;
use crate::report::{listed, refuse_all, warn};

/// In the other kinds the hosts route, and would hold the gateway address themselves.
const BRIDGED_ZONES: [&str; 3] = ["vxlan", "vlan", "qinq"];
/// What else an apply takes with it, and where that is listed. Older versions lack some.
const OTHER_KINDS: [(&str, &str); 4] = [
    ("controllers", "controllers"),
    ("fabrics", "fabrics/all"),
    ("prefix-lists", "prefix-lists"),
    ("route-maps", "route-maps/entries"),
];
const HOST_FILES: &str = r"[ ! -e /etc/network/interfaces.new ] || echo pending
grep -Eq '^source +/etc/network/interfaces.d/(\*|sdn)' /etc/network/interfaces || echo unsourced";

pub fn check(installation: &Installation, sdn: &Sdn, hosts: &[&Host]) -> Result<()> {
    refuse_all([zone_misfits(installation, sdn, hosts), vnet_misfits(installation, sdn)?].concat())?;
    if must_apply(installation, sdn, hosts)? {
        refuse_all(obstacles(installation, sdn)?)?;
    }
    let offline =
        Vec::from_iter(installation.cluster.hosts.iter().filter(|host| !host.online).map(|host| &host.name));
    if installation.is_new() && !offline.is_empty() {
        warn(format!(
            "{} is offline: apply SDN again when it is back, with `pvesh set {ROOT}`",
            listed(offline)
        ));
    }
    Ok(())
}

fn zone_misfits(installation: &Installation, sdn: &Sdn, hosts: &[&Host]) -> Vec<String> {
    let (settings, mut found) = (&installation.settings, Vec::new());
    let zone = settings.text("zone");
    if let Some(kind) =
        sdn.get("zone", zone).map(|it| text(it, "type")).filter(|kind| !BRIDGED_ZONES.contains(kind))
    {
        found.push(format!(
            "zone {zone} is of type {kind}, where the hosts route: give a --zone of {}",
            listed(BRIDGED_ZONES)
        ));
    }
    for host in hosts.iter().filter(|host| !is_in_zone(installation, sdn, host)) {
        found.push(format!(
            "zone {zone} leaves out {}: add it to the zone's nodes, or give other --hosts",
            host.name
        ));
    }
    for other in &installation.others {
        for shared in other.vnets().into_iter().filter(|vnet| settings.vnets().contains(vnet)) {
            found.push(format!("VNet {shared} serves {}: give another --vnet, or --peer-bridge", other.name));
        }
    }
    found
}

fn vnet_misfits(installation: &Installation, sdn: &Sdn) -> Result<Vec<String>> {
    let (settings, mut found) = (&installation.settings, Vec::new());
    if settings.flat {
        return Ok(found);
    }
    let name = settings.text("vnet");
    if let Some(vnet) = sdn.get("vnet", name) {
        if text(vnet, "zone") != settings.text("zone") {
            found.push(format!(
                "VNet {name} is in zone {}: leave out --zone, or give another --vnet",
                text(vnet, "zone")
            ));
        }
        for flag in ["vlanaware", "isolate-ports"].into_iter().filter(|flag| vnet.flag(flag)) {
            found.push(format!(
                "VNet {name} has {flag} set, which the nodes' network cannot have: give another --vnet"
            ));
        }
    } else if installation.is_new() {
        for host in installation.cluster.online() {
            found.extend(
                host.has_link(name)?.then(|| {
                    format!("the hosts have an interface named {name} already: give another --vnet")
                }),
            );
        }
    }
    let (ours, gateway) = (ipnet::IpNet::from(settings.node_network), settings.gateway().to_string());
    for (network, subnet) in sdn.subnets().filter(|_| installation.is_new()) {
        if subnet["vnet"] == name && network == ours {
            if let Some(other) = subnet.text("gateway").filter(|its| *its != gateway) {
                found.push(format!("subnet {network} has the gateway {other}: change it to {gateway}"));
            }
        } else if AddressRange::from(network).overlaps(&ours.into()) {
            found.push(format!(
                "--subnet {ours} overlaps {network} of VNet {}: choose another",
                text(subnet, "vnet")
            ));
        }
    }
    Ok(found)
}

fn has_pending(listing: &Value) -> bool {
    match listing {
        Value::Array(items) => items.iter().any(|item| item["state"].is_string()),
        Value::Object(groups) => groups.values().any(has_pending),
        _ => false,
    }
}

/// Proxmox applies everybody's pending changes at once, and with them each host's pending interfaces.
pub fn obstacles(installation: &Installation, sdn: &Sdn) -> Result<Vec<String>> {
    let (api, removing, mut found) = (&installation.api, installation.record().removing, Vec::new());
    let is_ours = |(name, state): &(&str, &str)| {
        (installation.owns(name) && (*state == "new" || (removing && *state == "deleted")))
            || installation.owns(&format!("change {name}"))
    };
    let mut foreign = Vec::from_iter(sdn.pending().filter(|change| !is_ours(change)).map(|(name, _)| name));
    let known = api.list(ROOT)?;
    for (kind, path) in OTHER_KINDS.into_iter().filter(|(kind, _)| known.iter().any(|it| it["id"] == *kind)) {
        if has_pending(&api.get_with(&format!("{ROOT}/{path}"), Params::new().flag("pending", true))?) {
            foreign.push(kind);
        }
    }
    if !foreign.is_empty() {
        found.push(format!(
            "SDN has pending changes that are not this installation's ({}), and applying ours would apply them too: \
             have them applied or undone under Datacenter > SDN, then run this again",
            listed(foreign)
        ));
    }
    for host in installation.cluster.online() {
        let (name, printed) = (&host.name, host.shell("reading /etc/network", HOST_FILES, &[], b"")?);
        if printed.contains("pending") {
            found.push(format!(
                "{name} has pending network changes, and applying SDN would apply them too: have them applied or \
                 reverted under {name} > Network, then run this again"
            ));
        }
        if printed.contains("unsourced") && !removing {
            found.push(format!(
                "on {name}, add the line `source /etc/network/interfaces.d/*` to /etc/network/interfaces"
            ));
        }
    }
    Ok(found)
}
