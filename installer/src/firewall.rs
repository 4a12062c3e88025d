//! What Proxmox's firewall must let through. It changes our containers' filters, the conntrack limit and our rule.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use pontoon_proto::AddressRange;
use pontoon_proxmox::{Fields, Params};
use serde_json::Value;

use crate::api::text;
use crate::containers::Container;
use crate::host::Host;
use crate::installation::Installation;
use crate::kernel::CONNTRACK_MAX;
use crate::report::{listed, say, warn};
use crate::sdn::Vxlan;
use crate::settings::items;

const API_PORT: u64 = 8006;
const RULES: &str = "/cluster/firewall/rules";

/// From the file, since pvesh fails on /cluster/firewall/options in Proxmox VE 9.2.7 to 9.2.11.
fn datacenter_options() -> BTreeMap<String, String> {
    let text = String::from_utf8_lossy(&std::fs::read("/etc/pve/firewall/cluster.fw").unwrap_or_default())
        .to_lowercase();
    let lines = text.lines().map(str::trim).skip_while(|line| *line != "[options]").skip(1);
    let options = lines.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once(':'));
    options.map(|(key, value)| (key.into(), value.trim().into())).collect()
}

/// For a setting that is on by default.
fn is_on(options: &Value, key: &str) -> bool {
    options.get(key).is_none() || options.flag(key)
}

pub fn install(installation: &Installation, containers: &[Container], vxlan: Option<&Vxlan>) -> Result<()> {
    let (api, datacenter) = (&installation.api, datacenter_options());
    // A higher number is a time, and turns it on only for the minute after.
    let is_enabled = datacenter.get("enable").is_some_and(|enable| enable == "1");
    for container in containers {
        let path = format!("{}/firewall/options", container.path());
        let options = if container.vmid.is_some() { api.get(&path)? } else { Value::Null };
        // Even while the firewall is off, so that turning it on later does not cut the VIPs.
        if is_on(&options, "macfilter") || options.flag("ipfilter") {
            let what = format!("turn off Proxmox's MAC and IP filters for {}", container.name);
            installation.step(what, || {
                api.set(&path, Params::new().flag("macfilter", false).flag("ipfilter", false))
            })?;
        }
        if is_enabled && options.flag("enable") {
            warn_of_filters(installation, container, &options)?;
        }
    }
    if !is_enabled {
        return Ok(());
    }
    let (shared_rules, mut closed) = (api.list(RULES)?, BTreeMap::<_, Vec<_>>::new());
    for host in installation.cluster.online() {
        let (name, path) = (&host.name, format!("/nodes/{}/firewall", host.name));
        let options = api.get(&format!("{path}/options"))?;
        let limit = options.number("nf_conntrack_max");
        if containers.iter().any(|it| it.host.name == *name)
            && limit.is_none_or(|limit| limit < CONNTRACK_MAX)
        {
            let thing =
                format!("conntrack-limit {name} {}", limit.map_or("unset".into(), |limit| limit.to_string()));
            let what = format!("have the firewall of {name} keep the conntrack limit, which it would reset");
            installation.making(&thing, what, || {
                api.set(&format!("{path}/options"), Params::new().set("nf_conntrack_max", CONNTRACK_MAX))
            })?;
        }
        if is_on(&options, "enable") && datacenter.get("policy_in").is_none_or(|policy| policy != "accept") {
            let mut rules = [api.list(&format!("{path}/rules"))?, shared_rules.clone()].concat();
            // A rule of another installation goes with it, and ours is compared below.
            rules.retain(|rule| !text(rule, "comment").starts_with("pontoon-setup "));
            for (protocol, port) in closed_ports(installation, host, vxlan, &rules)? {
                closed.entry((protocol, port)).or_default().push(name);
            }
        }
    }
    for ((protocol, port), names) in closed {
        if let Some(vxlan) = vxlan.filter(|_| protocol == "udp") {
            admit_vxlan(installation, vxlan, &shared_rules)?;
        } else {
            // Who may reach the API is the administrator's decision.
            warn(format!(
                "no firewall rule of {} admits the nodes to the API. Unless one with a security group, an alias \
                 or an IP set does, run: pvesh create {RULES} --type in --action ACCEPT --proto tcp --dport {port} --source {} --enable 1",
                listed(names),
                installation.settings.egress.addr()
            ));
        }
    }
    Ok(())
}

fn admit_vxlan(installation: &Installation, vxlan: &Vxlan, rules: &[Value]) -> Result<()> {
    let (port, sources, mark) = (vxlan.port, vxlan.peers.join(","), installation.mark());
    if rules.iter().any(|rule| rule["comment"] == mark && rule["source"] == sources) {
        return Ok(());
    }
    let rule =
        [("type", "in"), ("action", "ACCEPT"), ("proto", "udp"), ("source", &sources), ("comment", &mark)];
    let create =
        || installation.api.create(RULES, Params::from_iter(rule).set("dport", port).flag("enable", true));
    installation.making(
        "rule vxlan",
        format!("have the firewall admit UDP port {port} between the hosts"),
        create,
    )
}

fn warn_of_filters(installation: &Installation, container: &Container, options: &Value) -> Result<()> {
    let nics = container
        .guest()?
        .config
        .nics()
        .into_iter()
        .filter(|nic| nic.properties.get("firewall") == Some("1"));
    let (filtered, name) = (Vec::from_iter(nics.map(|nic| format!("net{}", nic.index))), &container.name);
    let sets = installation.api.list(&format!("{}/firewall/ipset", container.path()))?;
    for set in filtered
        .iter()
        .map(|key| format!("ipfilter-{key}"))
        .filter(|set| sets.iter().any(|it| it["name"] == *set))
    {
        warn(format!("the IP set {set} of {name} drops VIPs and forwarded traffic: delete it"));
    }
    if !filtered.is_empty() && options["policy_in"] != "ACCEPT" {
        warn(format!(
            "Proxmox's firewall drops whatever no rule of {name} admits on {}. Only net0 can be filtered, with a rule \
             for TCP port 9999: turn the firewall off on the other devices",
            listed(filtered)
        ));
    }
    Ok(())
}

/// Those that the installation needs on a host, and that `rules` do not open.
fn closed_ports(
    installation: &Installation,
    host: &Host,
    vxlan: Option<&Vxlan>,
    rules: &[Value],
) -> Result<Vec<(&'static str, u64)>> {
    let (links, egress, mut closed) = (host.links()?, installation.settings.egress, Vec::new());
    let interface = |address: IpAddr| {
        let found = links.iter().find(|(_, link)| link.addresses.iter().any(|its| its.addr() == address));
        found.map(|(name, _)| name.as_str())
    };
    let address = host.address.parse::<IpAddr>().ok();
    let mut need = |protocol, port, sources: &[IpAddr], dest: Option<IpAddr>| {
        let packet = |source| Packet { protocol, port, source, dest, interface: dest.and_then(interface) };
        if !sources.iter().all(|source| rules.iter().any(|rule| admits(rule, &packet(*source)))) {
            closed.push((protocol, port));
        }
    };
    if let Some(Vxlan { port, peers }) = vxlan {
        let (own, others): (Vec<IpAddr>, Vec<_>) =
            peers.iter().flat_map(|peer| peer.parse::<IpAddr>()).partition(|peer| interface(*peer).is_some());
        need("udp", *port, &others, own.first().copied());
    }
    // Proxmox admits its own network to the API by itself.
    if !address.is_some_and(|address| IpNet::from(egress).contains(&address)) {
        need("tcp", API_PORT, &[egress.addr().into()], address);
    }
    Ok(closed)
}

struct Packet<'a> {
    protocol: &'a str,
    port: u64,
    source: IpAddr,
    dest: Option<IpAddr>,
    interface: Option<&'a str>,
}

/// A rule with a macro, an alias or an IP set does not count.
fn admits(rule: &Value, packet: &Packet) -> bool {
    let covers = |span: &str| {
        let (first, last) = span.split_once(':').unwrap_or((span, span));
        first.parse().is_ok_and(|first| packet.port >= first)
            && last.parse().is_ok_and(|last| packet.port <= last)
    };
    let includes = |key: &str, address: Option<IpAddr>| {
        let range =
            |item: &str| item.parse::<IpNet>().map(AddressRange::from).ok().or_else(|| item.parse().ok());
        rule.text(key).is_none_or(|list| {
            items(&list).filter_map(range).any(|range| address.is_some_and(|address| range.contains(address)))
        })
    };
    rule.flag("enable")
        && (text(rule, "type"), text(rule, "action")) == ("in", "ACCEPT")
        && rule.text("dport").is_none_or(|ports| ports.split(',').any(covers))
        && rule.text("proto").is_none_or(|its| its == packet.protocol)
        && rule.text("iface").is_none_or(|its| packet.interface.is_some_and(|interface| its == interface))
        && includes("source", Some(packet.source))
        && includes("dest", packet.dest)
        && ["macro", "sport"].iter().all(|key| rule.get(key).is_none())
}

pub fn remove(installation: &Installation) -> Result<()> {
    let api = &installation.api;
    if installation.owns("rule vxlan") {
        installation.removing("rule vxlan", "remove the firewall's rule for VXLAN", || {
            // Rules go by position, so the digest makes Proxmox refuse if the list has changed since it was read.
            while let Some(rule) = api.list(RULES)?.iter().find(|rule| rule["comment"] == installation.mark())
            {
                api.delete(
                    &format!("{RULES}/{}", rule.text("pos").unwrap_or_default()),
                    Params::new().set("digest", text(rule, "digest")),
                )?;
            }
            Ok(())
        })?;
    }
    for thing in installation.all_made("conntrack-limit") {
        let Some((name, was)) = thing.split_once(' ') else { continue };
        let path = format!("/nodes/{name}/firewall/options");
        if installation.cluster.find(name).is_none()
            || api.get(&path)?.number("nf_conntrack_max") != Some(CONNTRACK_MAX)
        {
            continue;
        }
        if !installation.others.is_empty() {
            say(format!("  keep the conntrack limit in the firewall of {name}, for the other installations"));
            continue;
        }
        let params = if was == "unset" {
            Params::new().delete("nf_conntrack_max")
        } else {
            Params::new().set("nf_conntrack_max", was)
        };
        let what = format!("put back the conntrack limit in the firewall of {name}");
        installation.removing(&format!("conntrack-limit {thing}"), what, || api.set(&path, params))?;
    }
    Ok(())
}
