//! Whether the addresses fit together, and whether those that are new to the installation are free.

use std::collections::BTreeMap;

use anyhow::Result;
use ipnet::{IpNet, Ipv4Net};
use pontoon_proto::AddressRange;

use crate::cluster::Cluster;
use crate::guests::guests;
use crate::installation::Installation;
use crate::probe::{self, MOST_PROBED};
use crate::report::{listed, refuse_all, warn};
use crate::settings::{Settings, Taken, single};

pub const KUBERNETES_DEFAULTS: [(&str, Ipv4Net); 2] = [
    ("pods", Ipv4Net::new_assert(std::net::Ipv4Addr::new(10, 244, 0, 0), 16)),
    ("Services", Ipv4Net::new_assert(std::net::Ipv4Addr::new(10, 96, 0, 0), 12)),
];

pub fn overlap(one: Ipv4Net, other: Ipv4Net) -> bool {
    one.contains(&other) || other.contains(&one)
}

pub fn check(installation: &Installation, with_probes: bool) -> Result<()> {
    let settings = &installation.settings;
    let had = Vec::from_iter(installation.earlier.iter().flat_map(Settings::taken).map(|taken| taken.range));
    let parts = |taken: Taken| {
        taken.range.without(&had).into_iter().map(move |range| Taken { range, ..taken.clone() })
    };
    let new = Vec::from_iter(settings.taken().into_iter().flat_map(parts));
    if installation.previous.as_ref().is_some_and(|previous| previous.taken() == settings.taken()) {
        return Ok(());
    }
    refuse_all([misplaced(settings), overlapping(installation), subnet_overlaps(installation)?].concat())?;
    refuse_all(
        [
            configured(installation, &new)?,
            if with_probes { answering(installation, &new)? } else { Vec::new() },
        ]
        .concat(),
    )?;
    for (what, default) in KUBERNETES_DEFAULTS {
        for network in
            [settings.egress.trunc(), settings.node_network].into_iter().filter(|it| overlap(*it, default))
        {
            warn(format!(
                "{network} overlaps {default}, the usual range for {what}: give the cluster another"
            ));
        }
    }
    Ok(())
}

fn with_routers(settings: &Settings) -> Vec<Taken> {
    let router = |option: &str, address| Taken {
        bridge: String::new(),
        option: option.into(),
        range: single(address),
    };
    let mut all = settings.taken();
    all.push(router("--router", settings.router));
    all.extend(
        (settings.management_router.addr() != settings.router)
            .then(|| router("--management-router", settings.management_router.addr())),
    );
    all
}

/// The agent's own rules cover pools, networks and IPv6.
fn misplaced(settings: &Settings) -> Vec<String> {
    let misplaced = |Taken { option, range, .. }: Taken| {
        let (what, network) = match option.as_str() {
            "--management" | "--management-router" if settings.has("management-bridge") => {
                ("management", settings.management_router)
            }
            "--egress" | "--management" | "--fixed" | "--range" | "--node-range" | "--router" => {
                ("outside", settings.egress)
            }
            _ => return None,
        };
        let is_inside = range.first() > network.network() && range.last() < network.broadcast();
        (range.first().is_ipv4() && !is_inside).then(|| {
            format!(
                "{option} {range} is not among the host addresses of the {what} network, {}",
                network.trunc()
            )
        })
    };
    with_routers(settings).into_iter().filter_map(misplaced).collect()
}

fn overlapping(installation: &Installation) -> Vec<String> {
    let (ours, mut found) = (with_routers(&installation.settings), Vec::new());
    for (index, Taken { option, range, .. }) in ours.iter().enumerate() {
        for other in ours[index + 1..].iter().filter(|other| other.range.overlaps(range)) {
            found.push(format!(
                "{option} {range} overlaps {} {}: each needs addresses of its own",
                other.option, other.range
            ));
        }
        for neighbour in &installation.others {
            for other in neighbour
                .taken()
                .iter()
                .filter(|other| other.range.overlaps(range) && other.option != "--subnet")
            {
                found.push(format!(
                    "{option} {range} overlaps {} {} of {}: choose others",
                    other.option, other.range, neighbour.name
                ));
            }
        }
    }
    // Cluster API and DHCP hand out these addresses without asking the agents.
    let settings = &installation.settings;
    let [_, (first, _), (_, last)] = settings.node_ranges();
    for Taken { option, range, .. } in ours.iter().filter(|it| !settings.flat && it.option == "--pool") {
        if AddressRange::new(first.into(), last.into()).is_ok_and(|nodes| nodes.overlaps(range)) {
            found.push(format!(
                "{option} {range} overlaps {first}-{last}, which is for nodes: choose addresses below those"
            ));
        }
    }
    found
}

/// The networks that the hosts route to, and the other installations' subnets, each with what it is.
pub fn known_networks(
    cluster: &Cluster,
    others: &[Settings],
    own: Option<&Settings>,
) -> Result<BTreeMap<Ipv4Net, String>> {
    let subnets = others.iter().filter(|other| !other.flat);
    let mut networks = BTreeMap::from_iter(
        subnets.map(|other| (other.node_network, format!("the subnet of {}", other.name))),
    );
    for host in cluster.online() {
        for route in host.routes()? {
            // A host may have a leg on the VNet. Routes of half the internet are a VPN's default route.
            let is_own = own.is_some_and(|own| {
                route.device == own.node_bridge() || route.gateway == Some(own.egress.addr())
            });
            if route.destination.prefix_len() > 1 && !is_own {
                networks.entry(route.destination).or_insert(format!("a route of {}", host.name));
            }
        }
    }
    Ok(networks)
}

fn subnet_overlaps(installation: &Installation) -> Result<Vec<String>> {
    let settings = &installation.settings;
    if settings.flat || !installation.is_new() {
        return Ok(Vec::new());
    }
    let mut networks = known_networks(&installation.cluster, &installation.others, Some(settings))?;
    networks.insert(settings.management_router.trunc(), "the management network".into());
    networks.insert(settings.egress.trunc(), "the outside network".into());
    let overlapping = networks.iter().filter(|(network, _)| overlap(**network, settings.node_network));
    Ok(overlapping
        .map(|(network, what)| {
            format!("--subnet {} overlaps {what}, {network}: choose another", settings.node_network)
        })
        .collect())
}

/// This finds guests that are stopped, too.
fn configured(installation: &Installation, new: &[Taken]) -> Result<Vec<String>> {
    let (guests, mut found) = (guests()?, Vec::new());
    for Taken { bridge, option, range } in new {
        for host in installation.cluster.online() {
            for address in host.addresses()?.iter().map(IpNet::addr).filter(|it| range.contains(*it)) {
                found.push(format!("{option}: {address} belongs to the host {}: choose another", host.name));
            }
        }
        // A VLAN's guests are on its bridge.
        for guest in guests.iter().filter(|guest| {
            guest.is_on(bridge) || bridge.rsplit_once('.').is_some_and(|(parent, _)| guest.is_on(parent))
        }) {
            // Existing nodes may have addresses in the range for nodes.
            for address in guest.addresses().filter(|it| range.contains(*it) && option != "--node-range") {
                found.push(format!("{option}: {address} is set in guest {}: choose another", guest.vmid));
            }
        }
    }
    Ok(found)
}

fn answering(installation: &Installation, new: &[Taken]) -> Result<Vec<String>> {
    let (mut by_bridge, mut found) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for taken in new.iter().filter(|taken| installation.is_new() || taken.option != "--node-range") {
        by_bridge.entry(&taken.bridge).or_default().extend(taken.range.addresses().take(MOST_PROBED));
    }
    let links = installation.cluster.local.links()?;
    for (bridge, addresses) in by_bridge.into_iter().filter(|(bridge, _)| links.contains_key(*bridge)) {
        match probe::ask(bridge, &addresses) {
            Err(error) => warn(format!("cannot ask on {bridge} whether the addresses are free: {error}")),
            Ok(answers) if answers.is_empty() => {}
            Ok(answers) => found.push(format!(
                "in use on {bridge}: {}: choose others, or --no-probe if that is a router's proxy ARP",
                listed(answers.iter().map(|(address, mac)| format!("{address} ({mac})")))
            )),
        }
    }
    Ok(found)
}
