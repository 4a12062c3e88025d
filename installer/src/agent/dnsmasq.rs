//! DHCP and DNS on the VNet.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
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

/// Debian's service reads this folder too.
const RESTART: &str = "dnsmasq --test --conf-dir=/etc/dnsmasq.d,.dpkg-dist,.dpkg-old,.dpkg-new >&2
systemctl restart dnsmasq";
/// Prints the files that dnsmasq reads, except $1 and $2.
const OTHER_FILES: &str = r#"for file in /etc/dnsmasq.conf /etc/dnsmasq.d/*; do
case $file in "$1" | "$2" | *~ | */\#*\# | *.dpkg-dist | *.dpkg-old | *.dpkg-new) continue; esac
[ ! -f "$file" ] || { cat "$file"; echo; }
done"#;

type Bounds = (Ipv4Addr, Ipv4Addr);

/// A pair shares no lease file, so each container has half of the range.
fn share(settings: &Settings, index: usize) -> Bounds {
    let [.., (first, last)] = settings.node_ranges();
    let middle = first.saturating_add((last.to_bits() - first.to_bits()) / 2);
    match (settings.is_pair(), index) {
        (false, _) => (first, last),
        (true, 0) => (first, middle),
        (true, _) => (middle.saturating_add(1), last),
    }
}

fn lines(settings: &Settings, index: usize, mtu: Option<u32>) -> Vec<String> {
    let (first, last) = share(settings, index);
    let mut lines = vec![
        "# DHCP and DNS for the nodes. After a change, run `systemctl restart dnsmasq`.".into(),
        format!("interface={DNSMASQ_NIC}"),
    ];
    lines.extend(["except-interface=lo", "bind-dynamic", "no-hosts", "no-resolv"].map(String::from));
    lines.extend(settings.dns.iter().map(|server| format!("server={server}")));
    lines.push(format!("dhcp-range={first},{last},{},7d", settings.node_network.netmask()));
    lines.push(format!("dhcp-option=option:router,{}", settings.gateway()));
    lines.push(format!("dhcp-option=option:dns-server,{}", joined(settings.dnsmasq(), ",")));
    lines.extend(mtu.map(|mtu| format!("dhcp-option=option:mtu,{mtu}")));
    // In a pair, neither may refuse the other's clients.
    if !settings.is_pair() {
        let domain = format!("{}.internal", settings.name);
        lines.extend(["dhcp-authoritative".into(), format!("domain={domain}"), format!("local=/{domain}/")]);
    }
    lines
}

/// A line without its comment and spaces.
fn bare(line: &str) -> String {
    line.split('#').next().unwrap_or_default().split_whitespace().collect()
}

/// The first and last address of a `dhcp-range`.
fn bounds(line: &str) -> Option<Bounds> {
    let line = bare(line);
    let fields = Vec::from_iter(line.strip_prefix("dhcp-range=")?.split(','));
    fields.windows(2).find_map(|pair| pair[0].parse().ok().zip(pair[1].parse().ok()))
}

fn with_bounds(line: &str, old: Bounds, new: Bounds) -> String {
    let [old, new] = [old, new].map(|(first, last)| format!("{first},{last}"));
    let comment = line.split_once('#').map(|(_, comment)| format!(" #{comment}"));
    bare(line).replacen(&old, &new, 1) + &comment.unwrap_or_default()
}

/// Replaces the lines that differ from those for `old`. The user's own stay, and so do those that the user has edited.
fn changed(text: &str, old: &Settings, new: &Settings, index: usize) -> String {
    let [from, to] = [old, new].map(|settings| share(settings, index));
    let [old, new] = [old, new].map(|settings| lines(settings, index, None));
    let moved =
        |line: &str| if bounds(line) == Some(from) { with_bounds(line, from, to) } else { line.into() };
    let mut kept = Vec::from_iter(text.lines().map(moved));
    kept.retain(|line| bounds(line).is_some() || !old.contains(&bare(line)) || new.contains(&bare(line)));
    let subject = |line: &str| {
        let end = if line.starts_with("dhcp-range") || line.starts_with("domain") { '=' } else { ',' };
        line.split(end).next().map(String::from)
    };
    for line in new.iter().filter(|line| !old.contains(line)) {
        if kept.iter().all(|other| subject(&bare(other)) != subject(line)) {
            kept.push(line.clone());
        }
    }
    kept.join("\n") + "\n"
}

/// The user's `dhcp-host` lines, in all files but `except`.
fn host_lines(container: &Container, except: &str) -> Result<Vec<String>> {
    let text = container.shell("reading dnsmasq's config", OTHER_FILES, &[RESERVATIONS, except], b"")?;
    Ok(text.lines().filter(|line| bare(line).starts_with("dhcp-host=")).map(String::from).collect())
}

/// Either of a pair may answer a node, so a new container gets the other's edits and reservations.
fn copy(peer: &Container, container: &Container, own: Bounds) -> Result<()> {
    let reserved = peer.shell("reading the reservations", "[ ! -e $1 ] || cat $1", &[RESERVATIONS], b"")?;
    if !reserved.is_empty() {
        container.write(RESERVATIONS, &reserved)?;
    }
    let (text, mut own) = (peer.read(&[CONFIG])?, Some(own));
    let lines = text.lines().filter_map(|line| match bounds(line) {
        Some(theirs) => Some(with_bounds(line, theirs, own.take()?)),
        None => Some(line.into()),
    });
    container.write(CONFIG, &(joined(lines.chain(host_lines(peer, CONFIG)?), "\n") + "\n"))
}

/// For a container that is about to get a peer.
pub(super) fn check(installation: &Installation, container: &Container, found: &Contents) -> Result<()> {
    let Container { name, index, .. } = container;
    if !found.files.contains(CONFIG) {
        return Ok(());
    }
    let (settings, olds) = (&installation.settings, reconfigure::configured(installation, container)?);
    let text =
        olds.iter().fold(container.read(&[CONFIG])?, |text, old| changed(&text, old, settings, *index));
    let (own, theirs) = (share(settings, *index), share(settings, 1 - index));
    ensure!(
        text.lines().filter_map(bounds).all(|(first, last)| last < theirs.0 || first > theirs.1),
        "a dhcp-range in {CONFIG} in {name} overlaps {}-{}, which the other container will lease: change it to {},{}",
        theirs.0,
        theirs.1,
        own.0,
        own.1
    );
    Ok(())
}

pub(super) fn configure(
    installation: &Installation,
    container: &Container,
    found: &Contents,
    peer: Option<&Container>,
) -> Result<()> {
    let (settings, name) = (&installation.settings, &container.name);
    // A new container inherits the host's setting, and with a leg on each network it would be a way round the agent.
    if settings.dhcp && !found.files.contains(SYSCTL_CONFIG) {
        installation.step(format!("keep {name} from routing round its agent"), || {
            container.shell("turning off forwarding", "sysctl -w net.ipv4.ip_forward=0", &[], b"")?;
            container.write(SYSCTL_CONFIG, "net.ipv4.ip_forward = 0\n")
        })?;
    }
    if settings.dhcp && !found.files.contains(CONFIG) {
        let write = || match peer {
            Some(peer) => copy(peer, container, share(settings, container.index)),
            None => container.write(
                CONFIG,
                &(lines(settings, container.index, node_mtu(installation, container)?).join("\n") + "\n"),
            ),
        };
        installation.step(format!("write {CONFIG} in {name}"), write)?;
    }
    Ok(())
}

pub fn restart(container: &Container) -> Result<String> {
    container.shell("starting dnsmasq", RESTART, &[], b"")
}

pub fn update(installation: &Installation, container: &Container, olds: &[Settings]) -> Result<()> {
    let (new, index) = (&installation.settings, container.index);
    if !new.dhcp || olds.iter().all(|old| lines(old, index, None) == lines(new, index, None)) {
        return Ok(());
    }
    installation.step(format!("change {CONFIG} in {}, and restart dnsmasq", container.name), || {
        let text = olds.iter().fold(container.read(&[CONFIG])?, |text, old| changed(&text, old, new, index));
        container.write(CONFIG, &text)?;
        restart(container)
    })
}

/// When the number of containers changes, so does each one's share of the range, and dnsmasq would refuse to renew
/// a lease outside its share. A reservation is valid anywhere.
pub fn reserve_leases(installation: &Installation, containers: &[Container]) -> Result<()> {
    let (settings, Some(first)) = (&installation.settings, containers.first()) else { return Ok(()) };
    let olds = reconfigure::configured(installation, first)?;
    if !settings.dhcp || olds.iter().all(|old| old.is_pair() == settings.is_pair()) {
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
        // dnsmasq does not start if two lines name one address.
        for container in containers {
            for line in host_lines(container, "")? {
                bare(&line).split(['=', ',']).flat_map(str::parse).for_each(|address: Ipv4Addr| drop(leases.remove(&address)));
            }
        }
        let text = joined(leases.iter().map(|(address, mac)| format!("dhcp-host={mac},{address}\n")), "");
        let header = "# Nodes that had a lease when the number of containers changed. Delete the line of a node that is gone.\n";
        containers.iter().try_for_each(|container| container.write(RESERVATIONS, &format!("{header}{text}")))
    })
}
