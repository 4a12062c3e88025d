//! Proposes the options that a first run was not given.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use ipnet::{IpNet, Ipv4Net};
use pontoon_proto::AddressRange;

use crate::addresses::{KUBERNETES_DEFAULTS, known_networks, overlap};
use crate::api::Api;
use crate::cluster::Cluster;
use crate::guests::guests;
use crate::probe;
use crate::report::{joined, with_progress};
use crate::sdn::Sdn;
use crate::settings::complete::missing;
use crate::settings::{Options, Settings, items, single};

const RANGE_SIZE: usize = 20;
const SMALLEST_RANGE: usize = 4;
/// Of a larger network, only the part with this prefix around the host is searched.
const SEARCHED_PREFIX: u8 = 22;
/// Blocks that home routers, Docker and Kubernetes rarely use come first.
const SUBNET_BLOCKS: [&str; 4] = ["10.77.0.0/16", "172.28.0.0/14", "10.0.0.0/8", "192.168.128.0/17"];

/// Adds to `given` all that is missing.
pub fn complete(
    mut given: Options,
    api: &Api,
    cluster: &Cluster,
    others: &[Settings],
    with_probes: bool,
) -> Result<Options> {
    let host = &cluster.local;
    let lacking = missing(&given);
    let lacks_all = ["egress", "management", "range"].iter().all(|key| lacking.contains(key));
    if lacks_all && !given.contains_key("template-url") && crate::vm_template::can_be_proposed(cluster) {
        given.insert("template".into(), "yes".into());
    }
    if !given.contains_key("bridge") {
        let default = host
            .routes()?
            .into_iter()
            .find(|route| route.destination.prefix_len() == 0)
            .map(|route| route.device);
        let bridges = api.call(async |client| client.bridges(&host.name).await)?;
        let bridge = default.filter(|device| bridges.iter().any(|bridge| bridge.name == *device));
        given.insert(
            "bridge".into(),
            bridge.context(
                "this host's default route is not on a bridge: name the outside network with --bridge",
            )?,
        );
    }
    if lacking.contains(&"subnet") {
        given.insert("subnet".into(), subnet(api, cluster, others)?.to_string());
    }
    let bridge = given["bridge"].clone();
    let members = match given.get("management").or(given.get("hosts")) {
        Some(list) => items(list).count(),
        None => {
            let mut hosts = vec![host.name.clone()];
            for other in cluster.online().filter(|other| !other.local) {
                hosts.extend((hosts.len() < 2 && other.has_link(&bridge)?).then(|| other.name.clone()));
            }
            given.insert("hosts".into(), hosts.join(","));
            hosts.len()
        }
    };
    ensure!(
        !(given.contains_key("management-bridge") && lacking.contains(&"management")),
        "with --management-bridge, give --management too"
    );
    let flat = given.contains_key("flat");
    let mut singles =
        vec![("egress", 1), ("management", members), ("fixed", if flat && members == 2 { 2 } else { 0 })];
    singles.retain(|(key, count)| !given.contains_key(*key) && *count > 0);
    let ranges = Vec::from_iter(
        ["range", "node-range"]
            .into_iter()
            .filter(|key| !given.contains_key(*key) && (flat || *key == "range")),
    );
    if singles.is_empty() && ranges.is_empty() {
        return Ok(given);
    }
    let mut free = free_addresses(&given, cluster, others, &bridge, with_probes)?;
    let too_few = || {
        format!(
            "too few addresses are free on {bridge}: give --egress, --management and --range, and --no-probe if a router has proxy ARP"
        )
    };
    // A range is made smaller before a single address goes without.
    let spare = free.len().saturating_sub(singles.iter().map(|(_, count)| count).sum()) / ranges.len().max(1);
    for key in ranges {
        let sizes = SMALLEST_RANGE..=RANGE_SIZE.min(spare);
        let run = sizes.rev().find_map(|size| take_run(&mut free, size)).with_context(too_few)?;
        given.insert(key.into(), AddressRange::new(run[0].into(), run[run.len() - 1].into())?.to_string());
    }
    for (key, count) in singles.into_iter().rev() {
        let start = free.len().checked_sub(count).with_context(too_few)?;
        given.insert(key.into(), joined(free.split_off(start), ","));
    }
    Ok(given)
}

/// Takes the highest run of consecutive addresses, since DHCP servers usually start from the low end.
fn take_run(free: &mut Vec<Ipv4Addr>, size: usize) -> Option<Vec<Ipv4Addr>> {
    let start = free
        .windows(size)
        .rposition(|run| (run[size - 1].to_bits() - run[0].to_bits()) as usize == size - 1)?;
    Some(free.drain(start..start + size).collect())
}

/// In ascending order.
fn free_addresses(
    given: &Options,
    cluster: &Cluster,
    others: &[Settings],
    bridge: &str,
    with_probes: bool,
) -> Result<Vec<Ipv4Addr>> {
    let host = &cluster.local;
    let own = host.networks_on(bridge)?.into_iter().next();
    let own = own.with_context(|| format!("this host has no IPv4 address on {bridge}: give --egress with its prefix, --management and --range"))?;
    let mut taken = Vec::from_iter(others.iter().flat_map(Settings::taken).map(|taken| taken.range));
    let written = given.values().flat_map(|value| items(value));
    taken.extend(
        written.filter_map(|item| item.parse().ok().or(item.parse().ok().map(|it: IpNet| single(it.addr())))),
    );
    let mut used = BTreeSet::from_iter(guests()?.iter().flat_map(|guest| guest.addresses()));
    used.extend(cluster.addresses().into_iter().flat_map(str::parse::<IpAddr>));
    for host in cluster.online() {
        used.extend(host.links()?.values().flat_map(|link| &link.addresses).map(IpNet::addr));
        used.extend(host.routes()?.into_iter().filter_map(|route| route.gateway).map(IpAddr::from));
    }
    let searched = Ipv4Net::new(own.addr(), own.prefix_len().max(SEARCHED_PREFIX))?;
    // Routers and switches gather at the ends, and may be switched off.
    let margin = if searched.prefix_len() <= 24 { 5 } else { 0 };
    let mut free =
        Vec::from_iter(searched.hosts().rev().skip(margin).take(searched.hosts().count() - 2 * margin));
    free.reverse();
    free.retain(|address| {
        !used.contains(&(*address).into()) && !taken.iter().any(|range| range.contains((*address).into()))
    });
    if with_probes {
        let asked = Vec::from_iter(free.iter().copied().map(IpAddr::from));
        let answers = with_progress("looking for free addresses", || probe::ask(bridge, &asked));
        let answers = answers.with_context(|| format!("cannot ask on {bridge} which addresses are free"))?;
        free.retain(|address| !answers.contains_key(&(*address).into()));
    }
    Ok(free)
}

fn subnet(api: &Api, cluster: &Cluster, others: &[Settings]) -> Result<Ipv4Net> {
    let mut known = Vec::from_iter(
        known_networks(cluster, others, None)?.into_keys().chain(KUBERNETES_DEFAULTS.map(|(_, it)| it)),
    );
    let of_guests =
        guests()?.into_iter().flat_map(|guest| guest.config.nics()).flat_map(|nic| nic.static_addresses);
    for network in Sdn::read(api)?.subnets().map(|(network, _)| network).chain(of_guests) {
        if let IpNet::V4(network) = network {
            known.push(network);
        }
    }
    let mut candidates = SUBNET_BLOCKS
        .iter()
        .flat_map(|block| block.parse::<Ipv4Net>())
        .flat_map(|block| block.subnets(24))
        .flatten();
    candidates
        .find(|candidate| known.iter().all(|it| !overlap(*it, *candidate)))
        .context("every private network is in use: give --subnet")
}

/// Only a clear yes counts.
pub fn confirm(question: &str) -> Result<bool> {
    let mut output = std::io::stdout();
    write!(output, "{question} [y/N] ")?;
    output.flush()?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}
