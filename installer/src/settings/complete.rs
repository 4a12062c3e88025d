//! Turns the options that were given, and those that are recorded, into all that an installation needs.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ipnet::Ipv4Net;

use super::named::Network;
use super::options::{Later, definition};
use super::{Options, Settings, items, list};
use crate::cluster::Cluster;
use crate::guests::guests;
use crate::host::Host;
use crate::record::Record;
use crate::report::{joined, listed, refuse_all, warn};

/// The containers' own devices come before it.
const FIRST_FREE_DEVICE: u8 = 5;
const LAST_DEVICE: u8 = 31;
/// It answers only on the host itself.
const TAILSCALE_DNS: Ipv4Addr = Ipv4Addr::new(100, 100, 100, 100);

/// The options that a first run cannot do without.
pub fn missing(given: &Options) -> Vec<&'static str> {
    let required = ["egress", "management", "range"]
        .into_iter()
        .chain((!given.contains_key("flat")).then_some("subnet"));
    required.filter(|key| !given.contains_key(*key)).collect()
}

fn count(options: &Options, key: &str) -> usize {
    options.get(key).map_or(0, |value| items(value).count())
}

pub fn for_first_run(
    name: &str,
    mut options: Options,
    cluster: &Cluster,
    others: &[Settings],
) -> Result<Settings> {
    if let missing @ [_, ..] = &missing(&options)[..] {
        let missing = listed(missing.iter().map(|key| format!("--{key}")));
        let known = format!("; those that are set up: {}", listed(others.iter().map(|other| &other.name)));
        let known = if others.is_empty() { "" } else { &known };
        bail!(
            "{name} is not set up yet, so give {missing}, or run this in a terminal to have them proposed: see --help{known}"
        );
    }
    refuse_all(mistakes(&options, &options))?;
    for (key, default) in [
        ("bridge", "vmbr0".into()),
        ("storage", format!("pontoon-{name}")),
        ("output", format!("/root/pontoon/{name}")),
    ] {
        options.entry(key.into()).or_insert(default);
    }
    let host = &cluster.local;
    let egress =
        with_prefix(host, &options["egress"], &options["bridge"], "name the outside network with --bridge")?;
    options.insert("egress".into(), egress.to_string());
    if !options.contains_key("router") {
        let router = host.router_in(egress)?;
        let router = router.with_context(|| {
            format!("this host's default route does not lead into {}: give --router", egress.trunc())
        })?;
        options.insert("router".into(), router.to_string());
    }
    if let Some(bridge) = options.get("management-bridge") {
        let router = match options.get("management-router") {
            Some(given) => given.clone(),
            None => {
                let routers = host.networks_on(bridge)?.into_iter().map(|network| host.router_in(network));
                let router = routers.collect::<Result<Vec<_>>>()?.into_iter().flatten().next();
                router.with_context(|| format!("this host's default route does not lead through {bridge}: give --management-router"))?.to_string()
            }
        };
        let router = with_prefix(host, &router, bridge, "give another --management-bridge")?;
        options.insert("management-router".into(), router.to_string());
    }
    if !options.contains_key("dns") {
        options.insert("dns".into(), dns_servers()?);
    }
    finish(name, options, &Options::new(), cluster, others)
}

/// `without` has the keys of the options to take away.
pub fn for_later_run(
    record: &Record,
    given: &Options,
    without: &[String],
    cluster: &Cluster,
    others: &[Settings],
) -> Result<Settings> {
    let (name, recorded) = (&record.name, &with_second_container(record, given));
    let (mut options, mut problems) = (recorded.clone(), Vec::new());
    for (key, value) in given {
        let was = recorded.get(key).map_or("", String::as_str);
        if is_recorded(key, value, recorded) {
            continue;
        }
        if may_change(key, value, recorded) {
            options.insert(key.clone(), value.clone());
        } else if key == "management" {
            let first = items(was).next().unwrap_or_default();
            problems.push(format!("{name} was set up with --management {was}, and its clients rely on that: give {first} alone, or first in a new pair"));
        } else {
            let had = if was.is_empty() { format!("without --{key}") } else { format!("with --{key} {was}") };
            problems.push(format!(
                "{name} was set up {had}: leave that option out, give another --name, or --remove it first"
            ));
        }
    }
    for key in without {
        problems.extend(
            given
                .contains_key(key)
                .then(|| format!("{key} is both given and in --without: leave one of them out")),
        );
        // It is no error, so that an interrupted command can be repeated.
        if options.remove(key).is_none() {
            warn(format!("{name} has no {}, so there is none to take away", key.replacen(':', " ", 1)));
        }
    }
    refuse_all(problems)?;
    if count(&options, "management") == 1 {
        // They were the second container's, and may be taken by the time that there is a pair again.
        options.retain(|key, _| given.contains_key(key) || !["fixed", "fixed6"].contains(&key.as_str()));
        for (_, value) in options
            .iter_mut()
            .filter(|(key, _)| ["hosts", "vmid"].contains(&key.as_str()) && !given.contains_key(*key))
        {
            value.truncate(value.find(',').unwrap_or(value.len()));
        }
    }
    refuse_all(mistakes(&options, given))?;
    finish(name, options, recorded, cluster, others)
}

/// The recorded options. A run that asks for a pair cancels a removal of the second container that is not finished.
fn with_second_container(record: &Record, given: &Options) -> Options {
    let mut options = record.settings.clone();
    if count(given, "management") == 2
        && count(&options, "management") == 1
        && record.vmids.len() == 2
        && let Some(pair) = record.superseded.iter().rfind(|old| count(old, "management") == 2)
    {
        for key in ["management", "hosts", "vmid", "fixed", "fixed6"] {
            options.extend(pair.get(key).map(|value| (key.into(), value.clone())));
        }
    }
    options
}

/// Other addresses than the record's show that the user means another installation.
pub fn for_removal(name: &str, recorded: &Options, given: &Options) -> Result<Settings> {
    for key in ["egress", "management", "range", "subnet", "flat", "bridge", "zone", "vnet"] {
        if let Some(value) = given.get(key).filter(|value| !is_recorded(key, value, recorded)) {
            bail!(
                "{name} was not set up with --{key} {value}: give the --name that you mean, and no addresses"
            );
        }
    }
    Settings::recorded(name, recorded)
}

fn is_recorded(key: &str, value: &str, recorded: &Options) -> bool {
    // The installer adds a missing prefix, and the peer link's tag.
    let separator = match key {
        "egress" | "management-router" => Some('/'),
        "tag" => Some(','),
        _ => None,
    };
    recorded
        .get(key)
        .is_some_and(|was| was == value || separator.is_some_and(|it| was.split(it).next() == Some(value)))
}

fn may_change(key: &str, value: &str, recorded: &Options) -> bool {
    let was = recorded.get(key).map_or("", String::as_str);
    let extends =
        |longer: &str, shorter: &str| shorter.is_empty() || longer.starts_with(&format!("{shorter},"));
    let has_peer_link = recorded.contains_key("peer-bridge") || recorded.contains_key("peer-vnet");
    match (key, definition(key).map_or(Later::Keep, |definition| definition.later)) {
        ("management", _) => extends(value, was) || extends(was, value),
        ("peer-bridge" | "zone" | "tag", _) => !has_peer_link && extends(value, was),
        (_, Later::Keep) => false,
        (_, Later::Add) => was.is_empty(),
        (_, Later::Change | Later::Remove) => true,
    }
}

fn mistakes(options: &Options, given: &Options) -> Vec<String> {
    let has = |key: &str| options.contains_key(key);
    let (members, flat) = (count(options, "management"), has("flat"));
    let mut found = Vec::new();
    if members > 2 {
        found.push("--management takes one address, or two for a pair".into());
    }
    for key in ["hosts", "vmid"] {
        if given.get(key).is_some_and(|value| {
            count(given, key) != members || BTreeSet::from_iter(items(value)).len() != members
        }) {
            found.push(format!("--{key} must have one value for each --management address, and none twice"));
        }
    }
    // A flat pair's only VNet is its peer link.
    let of_sdn = ["zone", "tag"].into_iter().filter(|_| members == 1 || has("peer-bridge"));
    for key in ["subnet", "subnet6", "vnet", "dhcp", "admin-sources"].into_iter().chain(of_sdn) {
        if flat && given.contains_key(key) {
            found.push(format!("--{key} needs a VNet, and --flat has none: leave one of them out"));
        }
    }
    for key in ["peer-bridge", "router-id"].into_iter().filter(|key| given.contains_key(*key) && members == 1)
    {
        found.push(format!("--{key} is for a pair: give two --management addresses"));
    }
    for (key, is_needed) in [("fixed", true), ("fixed6", has("egress6"))] {
        if count(options, key) != if flat && members == 2 && is_needed { 2 } else { 0 } {
            found.push(format!(
                "a pair with --flat, and nothing else, takes two more free outside addresses as --{key}"
            ));
        }
    }
    let needs = [
        ("egress6", "router6"),
        ("router6", "egress6"),
        ("range6", "egress6"),
        ("subnet6", "egress6"),
        ("egress6", if flat { "flat" } else { "subnet6" }),
        ("management-router", "management-bridge"),
        ("node-range", "flat"),
        ("bgp-peer", "bgp-asn"),
        ("template-url", "template-checksum"),
        ("template-checksum", "template-url"),
    ];
    for (key, needed) in needs {
        if options.keys().any(|its| its.split(':').next() == Some(key)) && !has(needed) {
            found.push(format!("--{key} needs --{needed}: give both, or neither"));
        }
    }
    found
}

/// Fills in what a later run can come to need.
fn finish(
    name: &str,
    mut options: Options,
    recorded: &Options,
    cluster: &Cluster,
    others: &[Settings],
) -> Result<Settings> {
    let members = count(&options, "management");
    let mut hosts: Vec<String> = list(&options, "hosts")?;
    if hosts.len() < members {
        // The first container may have migrated since it was made.
        let first = format!("{name}-lb1");
        let moved =
            guests()?.into_iter().find(|guest| guest.is_container && guest.config.name() == Some(&first));
        hosts = moved.filter(|_| !recorded.is_empty()).map_or(hosts, |guest| vec![guest.host]);
        for host in [&cluster.local].into_iter().chain(cluster.online()) {
            if hosts.len() < members && !hosts.contains(&host.name) {
                hosts.push(host.name.clone());
            }
        }
        ensure!(
            hosts.len() == members,
            "a pair needs two hosts that are online: give one --management address"
        );
        options.insert("hosts".into(), hosts.join(","));
    }
    if members == 2 && !recorded.contains_key("router-id") {
        let is_free = |id: &str| others.iter().all(|other| other.text("router-id") != id);
        let free = (51..255).map(|id| id.to_string()).find(|id| is_free(id)).unwrap_or_default();
        let id = options.entry("router-id".into()).or_insert(free);
        ensure!(is_free(id), "another installation has --router-id {id}: give another");
    }
    if options.contains_key("template-url") {
        options.insert("template".into(), "yes".into());
    }
    choose_devices(name, &mut options, recorded)?;
    Settings::parse(name, options)
}

/// Gives each network on a bridge of its own a device number, which it then keeps.
fn choose_devices(name: &str, options: &mut Options, recorded: &Options) -> Result<()> {
    let networks = |options: &Options| -> Result<Vec<(String, Network)>> {
        let all = options.iter().filter(|(key, _)| key.starts_with("network:"));
        all.map(|(key, value)| Ok((key.clone(), value.parse()?))).collect()
    };
    let (old, new) = (networks(recorded)?, networks(options)?);
    let mut taken =
        BTreeSet::from_iter(old.iter().chain(&new).filter_map(|(_, network)| network.device.map(u32::from)));
    for (key, network) in
        new.iter().filter(|(_, network)| network.bridge.is_some() && network.device.is_none())
    {
        let is_container =
            |hostname: &str| [1, 2].iter().any(|number| hostname == format!("{name}-lb{number}"));
        let containers = guests()?.into_iter().filter(|guest| guest.config.name().is_some_and(is_container));
        taken.extend(containers.flat_map(|guest| guest.config.nics()).map(|nic| nic.index));
        let kept = old
            .iter()
            .find(|(its, was)| its == key && was.bridge == network.bridge)
            .and_then(|(_, was)| was.device);
        let free = || (FIRST_FREE_DEVICE..=LAST_DEVICE).find(|device| !taken.contains(&u32::from(*device)));
        let device = kept.or_else(free).context("the containers have no network device left: use VLANs")?;
        taken.insert(device.into());
        options.entry(key.clone()).and_modify(|value| *value += &format!(",device={device}"));
    }
    Ok(())
}

/// Takes a missing prefix from the host's own address on the bridge.
fn with_prefix(host: &Host, text: &str, bridge: &str, remedy: &str) -> Result<Ipv4Net> {
    if text.contains('/') {
        return Ok(text.parse()?);
    }
    ensure!(host.has_link(bridge)?, "{} has no bridge {bridge}: {remedy}", host.name);
    let address: Ipv4Addr = text.parse()?;
    let network = host.networks_on(bridge)?.into_iter().find(|network| network.contains(&address));
    let network = network.with_context(|| {
        format!("{text} is in no network that this host has on {bridge}: if it is right, add its /PREFIX")
    })?;
    Ok(Ipv4Net::new(address, network.prefix_len())?)
}

fn dns_servers() -> Result<String> {
    const PATH: &str = "/etc/resolv.conf";
    let text = pontoon_input::read_text(Path::new(PATH)).unwrap_or_default();
    let servers = text
        .lines()
        .filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok());
    let usable = Vec::from_iter(
        servers
            .filter(|server: &IpAddr| server.is_ipv4() && !server.is_loopback() && *server != TAILSCALE_DNS),
    );
    ensure!(!usable.is_empty(), "{PATH} names no IPv4 server that a guest could use: give --dns");
    Ok(joined(usable, ","))
}
