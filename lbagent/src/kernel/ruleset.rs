//! Our nftables rules, as text for `nft`. They depend on the layout alone: Services only change set elements.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnet::IpNet;

use super::layout::{Layout, Side, sync_address, vrrp_address};
use super::netlink::ipvs::SYNC_PORT;
use super::netlink::nftables::{LEASE_SET, TABLE};
use crate::config::Group;

/// The bit of the connection mark that says: the client is on the nodes' network.
const HAIRPIN: &str = "0x00100000";
/// Lets nearly every packet out of a chain at its first rule. The word holds TCP's SYN flag, and is read raw since
/// nftables does that without a call. Another protocol's packet at worst goes on to the rules that follow.
const UNDER_WAY: &str = "@th,96,32 & 0x00020000 == 0 ct state established accept";
pub const CONNTRACK_SYNC_PORT: u16 = 3780;

/// keepalived sends each advert to this address as well as to its peers, and that copy renews the lease and goes
/// no further. An advert to a dead peer would not do: it waits for ARP and never reaches the interface.
pub fn lease_address(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::new(224, 0, 0, 18).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x12).into(),
    }
}

/// For how long after its last advert an agent's changes reach its peers: the last connections are still
/// copied after a handover.
pub fn sync_lease(group: &Group) -> Duration {
    group.lease + Duration::from_secs(1)
}

pub fn render(layout: &Layout) -> String {
    let mut text = filter(layout) + &arp(layout);
    match &layout.group {
        Some(group) => text += &gate(layout, group),
        None => text += &format!("table netdev {TABLE}\ndelete table netdev {TABLE}\n"),
    }
    text
}

fn ip(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "ip" } else { "ip6" }
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    format!("{{ {} }}", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}

/// The interfaces on which a side's packets arrive and leave.
fn interfaces(side: &Side) -> String {
    let mut names = vec![format!("{:?}", side.link), format!("{:?}", side.floating)];
    names.dedup();
    list(names)
}

/// A rule for each family that has a source among `networks`.
fn from(networks: &[IpNet], rule: impl Fn(String) -> String) -> String {
    let networks = IpNet::aggregate(&networks.to_vec());
    let families = networks.chunk_by(|a, b| a.addr().is_ipv4() == b.addr().is_ipv4());
    families.map(|family| rule(format!("{} saddr {}", ip(family[0].addr()), list(family))) + "\n").collect()
}

/// A rule for each family, which gives packets that match `condition` the side's address as their source.
fn snat(condition: &str, side: &Side) -> String {
    let first = |ipv4| side.addresses.iter().map(IpNet::addr).find(|address| address.is_ipv4() == ipv4);
    let addresses = [true, false].into_iter().filter_map(first);
    addresses.map(|address| format!("{condition} snat {} to {address}\n", ip(address))).collect()
}

/// nft 1.0.6 miscompiles `meta l4proto` in a key with ranges, so those keys read the IP header.
fn filter(layout: &Layout) -> String {
    let admins = &layout.network.admin_sources;
    let outside = interfaces(&layout.outside);
    let ping =
        |who: String| format!("{who} icmp type echo-request accept\n{who} icmpv6 type echo-request accept");
    let mut to_agent = from(admins, |admin| {
        let icmp = if admin.starts_with("ip6") { "icmpv6" } else { "icmp" };
        format!("{admin} {icmp} type echo-request accept")
    });
    to_agent += &layout.group.as_ref().map(|group| from_peers(layout, group)).unwrap_or_default();
    // Replies from VIPs have a local source by now, and must keep it.
    let foreign = format!("oifname {outside} fib saddr type != local");
    let mut nat = snat(&foreign, &layout.outside);
    let (mut spoofed, mut mark_hairpin, mut forward) = (String::new(), String::new(), String::new());
    if let Some(side) = &layout.inside {
        let inside = interfaces(side);
        to_agent += &ping(format!("iifname {inside}"));
        spoofed = from(&side.addresses, |nodes| format!("iifname {outside} {nodes} drop"));
        mark_hairpin = format!("ct state new iifname {inside} ct mark set ct mark | {HAIRPIN}");
        forward =
            format!("iifname {inside} oifname {inside} accept\niifname {inside} oifname {outside} accept\n");
        forward += &from(admins, |admin| format!("oifname {inside} {admin} accept"));
        nat += &snat(&format!("oifname {inside} ct mark & {HAIRPIN} != 0"), side);
    }
    // Only connections from another agent bypass IPVS, and with it the input hook.
    let inherited = match layout.group {
        Some(_) => {
            "chain inherited {
                type filter hook prerouting priority mangle
                ct status dnat ct direction original meta l4proto { tcp, udp, sctp } jump admit
            }"
        }
        None => "",
    };
    // The kernel's own check would cost every packet a route lookup: see `accept_local`.
    let impostor = "meta nfproto ipv4 fib saddr type local drop";
    let clamp = "tcp flags & (syn | rst) == syn tcp option maxseg size set rt mtu";
    format!(
        "table inet {TABLE} {{
            set open4 {{ type ipv4_addr . inet_proto . inet_service; }}
            set open6 {{ type ipv6_addr . inet_proto . inet_service; }}
            set allowed4 {{ type ipv4_addr . inet_proto . inet_service . ipv4_addr; flags interval; }}
            set allowed6 {{ type ipv6_addr . inet_proto . inet_service . ipv6_addr; flags interval; }}
            chain admit {{
                ip daddr . meta l4proto . th dport @open4 return
                ip6 daddr . meta l4proto . th dport @open6 return
                ip daddr . ip protocol . th dport . ip saddr @allowed4 return
                ip6 daddr . ip6 nexthdr . th dport . ip6 saddr @allowed6 return
                drop
            }}
            {inherited}
            chain agent {{
                icmp type {{ destination-unreachable, time-exceeded, parameter-problem }} accept
                icmpv6 type {{ destination-unreachable, packet-too-big, time-exceeded, parameter-problem }} accept
                icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert, mld-listener-query }} accept
                {to_agent}
            }}
            chain input {{
                type filter hook input priority filter
                ct state established ip daddr . ip protocol . th dport @open4 accept
                ct state established ip6 daddr . ip6 nexthdr . th dport @open6 accept
                {spoofed}
                ct direction reply accept
                iif lo accept
                {impostor}
                meta l4proto != tcp jump agent
                jump admit
                {mark_hairpin}
            }}
            chain forward {{
                type filter hook forward priority filter
                {UNDER_WAY}
                {clamp}
                ct state established,related accept
                {impostor}
                ct status dnat accept
                {forward}
                drop
            }}
            chain translate {{
                type nat hook postrouting priority srcnat - 10
                {nat}
            }}
            chain leave {{
                type filter hook postrouting priority srcnat + 10
                {UNDER_WAY}
                {clamp}
                ct state invalid {foreign} drop
                icmpv6 type nd-redirect drop
            }}
        }}\n"
    )
}

fn from_peers(layout: &Layout, group: &Group) -> String {
    let hosts = |address: fn(&_) -> Option<IpAddr>| {
        group.peers().filter_map(address).map(IpNet::from).collect::<Vec<_>>()
    };
    let election = &layout.node_side().link;
    let sync = layout.sync_link().map(|link| link.interface).unwrap_or_default();
    let ports = list([CONNTRACK_SYNC_PORT, SYNC_PORT]);
    from(&hosts(vrrp_address), |peers| format!("iifname {election:?} {peers} meta l4proto 112 accept"))
        + &from(&hosts(sync_address), |peers| format!("iifname {sync:?} {peers} udp dport {ports} accept"))
}

/// The interface that answers ARP for VIPs would answer for every other local address too.
fn arp(layout: &Layout) -> String {
    let outside = &layout.outside.floating;
    let others = layout.placements().into_iter().filter(|placed| placed.link != outside);
    let rules: String = others
        .filter(|placed| placed.address.addr().is_ipv4())
        .map(|placed| format!("iifname {outside:?} arp daddr ip {} drop\n", placed.address.addr()))
        .collect();
    format!("table arp {TABLE} {{\nchain input {{\ntype filter hook input priority filter\n{rules}}}\n}}\n")
}

/// The shared interfaces pass nothing unless keepalived has just advertised. No process needs to be alive for
/// an agent to fall silent. A peer's advert ends the lease too: of two masters, the one that wins answers that
/// advert at once with its own, so the two never pass traffic together.
fn gate(layout: &Layout, group: &Group) -> String {
    let Some(me) = vrrp_address(group.me()) else { return String::new() };
    let (family, renewal) = (ip(me), lease_address(me));
    let (protocol, header_bits) =
        if me.is_ipv4() { ("ip protocol 112", 160) } else { ("ip6 nexthdr 112", 320) };
    let advert = format!("{protocol} @nh,{},8 {}", header_bits + 8, group.router_id);
    let priority = format!("@nh,{},8", header_bits + 16);
    let peers = list(group.peers().filter_map(vrrp_address));
    let election = &layout.node_side().link;
    let sync = layout.sync_link().map(|link| link.interface).unwrap_or_default();
    let lease = group.lease.as_millis();
    let sync_lease = sync_lease(group).as_millis();
    // An IPv6 sender is told of a drop, and keepalived would log each. No bridge passes this address on.
    let discard = if me.is_ipv4() { "drop" } else { "ether daddr set 01:80:c2:00:00:0e accept" };
    let closed = format!("meta mark != @{LEASE_SET} drop");
    let shared: String = layout
        .sides()
        .map(|side| {
            let name = &side.floating;
            format!(
                "chain {name}_in {{ type filter hook ingress device {name:?} priority 0; {closed}; }}
                 chain {name}_out {{ type filter hook egress device {name:?} priority 0; {closed}; }}\n"
            )
        })
        .collect();
    format!(
        "table netdev {TABLE} {{
            set {LEASE_SET} {{ type mark; flags dynamic,timeout; }}
            set syncing {{ type mark; flags dynamic,timeout; }}
            chain advert {{
                {priority} == 0 delete @{LEASE_SET} {{ meta mark }} {discard}
                update @{LEASE_SET} {{ meta mark timeout {lease}ms }}
                update @syncing {{ meta mark timeout {sync_lease}ms }}
                {discard}
            }}
            chain rival {{
                delete @{LEASE_SET} {{ meta mark }}
                delete @syncing {{ meta mark }}
            }}
            chain adverts_out {{
                type filter hook egress device {election:?} priority 0
                {family} daddr {renewal} {advert} goto advert
            }}
            chain adverts_in {{
                type filter hook ingress device {election:?} priority 0
                {advert} {family} saddr {peers} {priority} != 0 meta mark @{LEASE_SET} goto rival
            }}
            chain sync_out {{
                type filter hook egress device {sync:?} priority 1
                udp dport {CONNTRACK_SYNC_PORT} meta mark != @syncing {own} drop
            }}
            {shared}
        }}\n",
        own = sync_address(group.me()).map(|me| format!("{} saddr {me}", ip(me))).unwrap_or_default(),
    )
}

/// Opens the gate until keepalived takes over, for an agent that was serving alone and now joins a group.
/// It counts as active meanwhile, so its copies must get out: a standby would take a dropped one for whole.
pub fn first_lease() -> String {
    [LEASE_SET, "syncing"]
        .map(|set| format!("add element netdev {TABLE} {set} {{ 0 timeout 60s }}\n"))
        .concat()
}
