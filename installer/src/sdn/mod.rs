//! The SDN zone, the nodes' VNet with its subnet, and a pair's peer link.

mod checks;
mod objects;
mod removal;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use pontoon_proxmox::{Fields, Params};

pub use self::checks::check;
use self::objects::ROOT;
pub use self::objects::Sdn;
pub use self::removal::{check_removal, remove};
use crate::api::text;
use crate::host::Host;
use crate::installation::Installation;
use crate::report::{joined, listed, refuse_all, wait_until, warn};
use crate::settings::list;

const RELOAD_TIME: Duration = Duration::from_secs(90);
const VXLAN_PORT: u64 = 4789;
const FIRST_TAG: u64 = 100_001;
const APPLY: &str = "apply SDN, which reloads the network of every host";

/// An object that the installation needs.
struct Wanted {
    kind: &'static str,
    id: String,
    /// Where it is made, below [`ROOT`].
    path: String,
    params: Params,
}

impl Wanted {
    fn name(&self) -> String {
        format!("{} {}", self.kind, self.id)
    }
}

/// Fills in the names and tags of a first run, or of a pair that gets its peer link.
pub fn choose(installation: &mut Installation, sdn: &Sdn) -> Result<()> {
    let Installation { settings, cluster, others, .. } = installation;
    let name = String::from_iter(settings.name.chars().take(8));
    let vnet = if settings.flat {
        String::new()
    } else {
        settings.options.entry("vnet".into()).or_insert(name.clone()).clone()
    };
    let existing = sdn.get("vnet", &vnet);
    let zone = settings
        .options
        .entry("zone".into())
        .or_insert(existing.map_or(name.as_str(), |it| text(it, "zone")).into())
        .clone();
    if settings.lacks_peer_link() {
        let base = if settings.flat { &name } else { &vnet };
        let peer = String::from_iter(base.chars().take(7).chain([if base.get(7..) == Some("p") {
            'q'
        } else {
            'p'
        }]));
        for host in cluster.online() {
            let other = if settings.flat { "" } else { "another --vnet, or " };
            ensure!(
                sdn.get("vnet", &peer).is_none() && !host.has_link(&peer)?,
                "the peer link's name, {peer}, is taken: give {other}--peer-bridge"
            );
        }
        settings.options.insert("peer-vnet".into(), peer);
    }
    let mut tags: Vec<u64> = list(&settings.options, "tag")?;
    match (existing.map(|it| it.number("tag").unwrap_or(0)), tags.first()) {
        (Some(own @ 1..), Some(given)) if own != *given => {
            bail!("VNet {vnet} has the tag {own}: give that first in --tag, or leave it out")
        }
        (Some(own), None) => tags.push(own),
        _ => {}
    }
    let needed = settings.vnets().len();
    if tags.len() < needed
        && sdn.get("zone", &zone).is_some_and(|it| ["vlan", "qinq"].contains(&text(it, "type")))
    {
        let both = if needed == 2 { " for the VNet and another for the peer link" } else { "" };
        bail!("zone {zone} uses VLANs: give --tag, with one that your switches carry{both}");
    }
    let mut taken =
        Vec::from_iter(sdn.all("vnet").filter_map(|(_, it)| it.number("tag")).chain(tags.iter().copied()));
    taken.extend(others.iter().flat_map(|other| list::<u64>(&other.options, "tag")).flatten());
    let lacking = needed.saturating_sub(tags.len());
    tags.extend((FIRST_TAG..).filter(|tag| !taken.contains(tag)).take(lacking));
    settings.options.insert("tag".into(), joined(tags, ","));
    Ok(())
}

fn wanted(installation: &Installation) -> Vec<Wanted> {
    let settings = &installation.settings;
    let (zone, peers, mark) =
        (settings.text("zone"), installation.cluster.addresses().join(","), installation.mark());
    let params = Params::from_iter([("zone", zone), ("type", "vxlan"), ("peers", &peers)]);
    let mut all = vec![Wanted { kind: "zone", id: zone.into(), path: "zones".into(), params }];
    for (name, tag) in settings.vnets().into_iter().zip(settings.items("tag")) {
        let params = Params::from_iter([("vnet", name), ("zone", zone), ("tag", tag), ("alias", &mark)]);
        all.push(Wanted { kind: "vnet", id: name.into(), path: "vnets".into(), params });
    }
    if !settings.flat {
        let subnet = settings.node_network;
        all.push(Wanted {
            kind: "subnet",
            id: format!("{zone}-{}-{}", subnet.network(), subnet.prefix_len()),
            path: format!("vnets/{}/subnets", settings.text("vnet")),
            params: Params::new()
                .set("subnet", subnet)
                .set("type", "subnet")
                .set("gateway", settings.gateway()),
        });
    }
    all
}

/// Whether the zone reaches a host.
pub fn is_in_zone(installation: &Installation, sdn: &Sdn, host: &Host) -> bool {
    let only = sdn
        .get("zone", installation.settings.text("zone"))
        .map(|zone| zone.words("nodes"))
        .unwrap_or_default();
    only.is_empty() || only.contains(&host.name)
}

pub struct Vxlan {
    pub port: u64,
    /// As they will be after this run.
    pub peers: Vec<String>,
}

pub fn vxlan(installation: &Installation, sdn: &Sdn) -> Result<Option<Vxlan>> {
    let zone = sdn.get("zone", installation.settings.text("zone"));
    let mut peers = [peers(installation, sdn), new_peers(installation, sdn)?].concat();
    if peers.is_empty() {
        peers.extend(installation.cluster.addresses().into_iter().map(String::from));
    }
    let port = zone.and_then(|zone| zone.number("vxlan-port")).unwrap_or(VXLAN_PORT);
    Ok(zone.is_none_or(|zone| zone["type"] == "vxlan").then_some(Vxlan { port, peers }))
}

/// For its ACL path. The outside network may be somebody's VNet.
pub fn zone_of_nodes(installation: &Installation) -> Result<String> {
    let settings = &installation.settings;
    if !settings.flat {
        return Ok(settings.text("zone").into());
    }
    let vnets = installation.api.list(&format!("{ROOT}/vnets"))?;
    Ok(vnets
        .iter()
        .find(|it| it["vnet"] == settings.node_bridge())
        .map_or("localnetwork", |it| text(it, "zone"))
        .into())
}

fn peers(installation: &Installation, sdn: &Sdn) -> Vec<String> {
    sdn.get("zone", installation.settings.text("zone")).map(|zone| zone.words("peers")).unwrap_or_default()
}

/// Hosts that have joined the cluster since our zone was made. The administrator may have moved the peers to another
/// network, and then has to choose a new host's address too.
fn new_peers(installation: &Installation, sdn: &Sdn) -> Result<Vec<String>> {
    let (cluster, zone) = (&installation.cluster, installation.settings.text("zone"));
    let (known, mut new) = (peers(installation, sdn), Vec::new());
    if known.is_empty() || !installation.owns(&format!("zone {zone}")) {
        return Ok(new);
    }
    let has_cluster_addresses = cluster.hosts.iter().any(|host| known.contains(&host.address));
    let addresses = Vec::from_iter(known.iter().flat_map(|peer| peer.parse::<IpAddr>()));
    for host in cluster.hosts.iter().filter(|host| !host.address.is_empty() && !known.contains(&host.address))
    {
        let own = if host.online { host.addresses()? } else { Vec::new() };
        if own.iter().any(|its| addresses.contains(&its.addr())) {
            continue;
        }
        let network = own.iter().find(|its| its.addr().to_string() == host.address);
        if has_cluster_addresses || network.is_some_and(|it| addresses.iter().any(|peer| it.contains(peer))) {
            new.push(host.address.clone());
        } else if host.online {
            warn(format!(
                "{} is not among the peers of SDN zone {zone}, which are on another network than the cluster's: \
                 add its address on that network, and apply SDN",
                host.name
            ));
        }
    }
    Ok(new)
}

/// Claimed while our own change of the zone's peers is pending.
fn extension(installation: &Installation) -> String {
    format!("change zone {}", installation.settings.text("zone"))
}

fn must_apply(installation: &Installation, sdn: &Sdn, hosts: &[&Host]) -> Result<bool> {
    for host in hosts.iter().filter(|host| host.online) {
        let links = host.links()?;
        if installation.settings.vnets().iter().any(|vnet| !links.contains_key(*vnet)) {
            return Ok(true);
        }
    }
    let is_unapplied = |it: &Wanted| sdn.get(it.kind, &it.id).is_none_or(|found| found["state"] == "new");
    Ok(wanted(installation).iter().any(is_unapplied)
        || !new_peers(installation, sdn)?.is_empty()
        || installation.owns(&extension(installation)))
}

fn apply(installation: &Installation) -> Result<Sdn> {
    // Again, since others have had time to change something.
    let sdn = Sdn::read(&installation.api)?;
    refuse_all(checks::obstacles(installation, &sdn)?)?;
    installation.api.set(ROOT, Params::new())?;
    Ok(sdn)
}

/// `hosts` are those of the containers.
pub fn install(installation: &Installation, sdn: &Sdn, hosts: &[&Host]) -> Result<()> {
    let (api, zone, vnets) =
        (&installation.api, installation.settings.text("zone"), installation.settings.vnets());
    let must_apply = must_apply(installation, sdn, hosts)?;
    for object in wanted(installation).into_iter().filter(|it| !sdn.has(&it.name())) {
        let (name, path) = (object.name(), format!("{ROOT}/{}", object.path));
        installation.making(&name, format!("make SDN {name}"), || api.create(&path, object.params))?;
    }
    if let new @ [_, ..] = &new_peers(installation, sdn)?[..] {
        let params = Params::new().set("peers", [&peers(installation, sdn), new].concat().join(","));
        let what = format!("extend SDN zone {zone} to {}", listed(new));
        installation
            .making(&extension(installation), what, || api.set(&format!("{ROOT}/zones/{zone}"), params))?;
    }
    if !must_apply {
        return Ok(());
    }
    installation.step(APPLY, || {
        let sdn = apply(installation)?;
        // Proxmox reports success before the hosts have reloaded, and also if they cannot.
        for host in installation.cluster.online().filter(|host| is_in_zone(installation, &sdn, host)) {
            let is_up = || host.read_links().map(|links| vnets.iter().all(|vnet| links.contains_key(*vnet)));
            if !wait_until(RELOAD_TIME, is_up)? {
                let problem =
                    format!("{} did not bring up {}: see `ifreload -a` there", host.name, listed(&vnets));
                ensure!(hosts.iter().all(|needed| needed.name != host.name), problem);
                warn(problem);
            }
        }
        installation.release(&extension(installation))
    })
}
