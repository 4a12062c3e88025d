//! DHCP and DNS on the VNet.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::Result;
use ipnet::IpAdd;

use super::{Contents, node_mtu, reconfigure};
use crate::containers::{self, Container, DNSMASQ_NIC};
use crate::installation::Installation;
use crate::report::joined;
use crate::settings::Settings;

const CONFIG: &str = "/etc/dnsmasq.d/pontoon.conf";
const SYSCTL_CONFIG: &str = "/etc/sysctl.d/pontoon.conf";
const RESERVATIONS: &str = "/etc/dnsmasq.d/pontoon-reservations.conf";
pub const FILES: [&str; 2] = [CONFIG, SYSCTL_CONFIG];

fn lines(settings: &Settings, index: usize, mtu: Option<u32>) -> Vec<String> {
    let [.., (mut first, mut last)] = settings.node_ranges();
    let mut lines = vec![
        "# DHCP and DNS for the nodes. After a change, run `systemctl restart dnsmasq`.".into(),
        format!("interface={DNSMASQ_NIC}"),
    ];
    lines.extend(["except-interface=lo", "bind-dynamic", "no-hosts", "no-resolv"].map(String::from));
    lines.extend(settings.dns.iter().map(|server| format!("server={server}")));
    if settings.is_pair() {
        // The two share no lease file, so each has half, and neither may refuse the other's clients.
        let middle = first.saturating_add((last.to_bits() - first.to_bits()) / 2);
        (first, last) = if index == 0 { (first, middle) } else { (middle.saturating_add(1), last) };
    }
    lines.push(format!("dhcp-range={first},{last},{},7d", settings.node_network.netmask()));
    lines.push(format!("dhcp-option=option:router,{}", settings.gateway()));
    lines.push(format!("dhcp-option=option:dns-server,{}", joined(settings.dnsmasq(), ",")));
    lines.extend(mtu.map(|mtu| format!("dhcp-option=option:mtu,{mtu}")));
    if !settings.is_pair() {
        let domain = format!("{}.internal", settings.name);
        lines.extend(["dhcp-authoritative".into(), format!("domain={domain}"), format!("local=/{domain}/")]);
    }
    lines
}

pub(super) fn configure(installation: &Installation, container: &Container, found: &Contents) -> Result<()> {
    let (settings, name) = (&installation.settings, &container.name);
    // A new container inherits the host's setting, and with a leg on each network it would be a way round the agent.
    if settings.dhcp && !found.files.contains(SYSCTL_CONFIG) {
        installation.step(format!("keep {name} from routing round its agent"), || {
            container.shell("turning off forwarding", "sysctl -w net.ipv4.ip_forward=0", &[], b"")?;
            container.write(SYSCTL_CONFIG, "net.ipv4.ip_forward = 0\n")
        })?;
    }
    if settings.dhcp && !found.files.contains(CONFIG) {
        let write = || {
            container.write(
                CONFIG,
                &(lines(settings, container.index, node_mtu(installation, container)?).join("\n") + "\n"),
            )
        };
        installation.step(format!("write {CONFIG} in {name}"), write)?;
    }
    Ok(())
}

pub fn restart(container: &Container) -> Result<String> {
    container.shell("starting dnsmasq", "systemctl restart dnsmasq", &[], b"")
}

/// Replaces the lines that differ from those for `old`, and keeps the user's own.
pub fn update(installation: &Installation, container: &Container, old: &Settings) -> Result<()> {
    let [old, new] = [old, &installation.settings].map(|settings| lines(settings, container.index, None));
    if !installation.settings.dhcp || old == new {
        return Ok(());
    }
    installation.step(format!("change {CONFIG} in {}, and restart dnsmasq", container.name), || {
        let mut kept = Vec::from_iter(container.read(&[CONFIG])?.lines().map(String::from));
        kept.retain(|line| old.contains(&line.trim().into()) == new.contains(&line.trim().into()));
        kept.extend(new.iter().filter(|line| !old.contains(line)).cloned());
        container.write(CONFIG, &(kept.join("\n") + "\n"))?;
        restart(container)
    })
}

/// When the number of containers changes, so does each one's share of the range, and dnsmasq would refuse to renew
/// a lease outside its share. A reservation is valid anywhere.
pub fn reserve_leases(installation: &Installation, containers: &[Container]) -> Result<()> {
    let (settings, Some(first)) = (&installation.settings, containers.first()) else { return Ok(()) };
    if !settings.dhcp || reconfigure::configured(installation, first)?.is_pair() == settings.is_pair() {
        return Ok(());
    }
    installation.step("reserve the addresses that dnsmasq has leased", || {
        let mut leases = BTreeMap::new();
        // The reservations stand in for the leases of a container that an interrupted run has destroyed.
        let script = "[ -e $1 ] || exit 0; sed 's/^dhcp-host=/0 /; s/,/ /' $1";
        let existing = Vec::from_iter(containers::existing(installation)?.into_iter().filter(|it| it.running));
        for (file, container) in [RESERVATIONS, "/var/lib/misc/dnsmasq.leases"].iter().flat_map(|file| existing.iter().map(move |it| (file, it))) {
            for line in container.shell("reading the leases", script, &[file], b"")?.lines() {
                if let [_, mac, address, ..] = Vec::from_iter(line.split_whitespace())[..]
                    && let Ok(address) = address.parse::<Ipv4Addr>()
                    && mac.chars().all(|it| it.is_ascii_hexdigit() || it == ':')
                {
                    leases.retain(|_, other| other != mac);
                    leases.insert(address, mac.to_owned());
                }
            }
        }
        let text = joined(leases.iter().map(|(address, mac)| format!("dhcp-host={mac},{address}\n")), "");
        let header = "# Nodes that had a lease when the number of containers changed. Delete the line of a node that is gone.\n";
        containers.iter().try_for_each(|container| container.write(RESERVATIONS, &format!("{header}{text}")))
    })
}
