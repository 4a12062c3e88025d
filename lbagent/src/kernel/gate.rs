//! The nftables rules by which only one agent of a group passes traffic.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use super::layout::{Layout, sync_address, vrrp_address};
use super::netlink::nftables::{LEASE_SET, TABLE};
use super::ruleset::{ip, list};
use crate::config::Group;

pub const CONNTRACK_SYNC_PORT: u16 = 3780;
/// While this set has its element, the peers' adverts are dropped. The element expires by itself.
pub const PREEMPTING_SET: &str = "preempting";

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

/// The shared interfaces pass nothing unless keepalived has just advertised. No process needs to be alive for
/// an agent to fall silent. A peer's advert ends the lease too: of two masters, the one that wins answers that
/// advert at once with its own, so the two never pass traffic together.
pub(super) fn render(layout: &Layout, group: &Group) -> String {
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
            set {PREEMPTING_SET} {{ type mark; flags timeout; }}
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
            chain peer {{
                meta mark @{PREEMPTING_SET} drop
                {family} saddr {peers} {priority} != 0 meta mark @{LEASE_SET} goto rival
            }}
            chain adverts_out {{
                type filter hook egress device {election:?} priority 0
                {family} daddr {renewal} {advert} goto advert
            }}
            chain adverts_in {{
                type filter hook ingress device {election:?} priority 0
                {advert} goto peer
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
