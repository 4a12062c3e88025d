//! Everything in the namespace that does not depend on Services: interfaces, addresses, routes and sysctls.
//! Only what differs is written, so a restart or a repair disturbs no traffic.

pub mod additional;
pub mod interfaces;
mod sysctl;

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use self::interfaces::find;
use crate::error::{Context, Error};
use crate::firewall::{Firewall, fencing, ruleset};
use crate::layout::{Layout, SHARED_INSIDE, SHARED_OUTSIDE};
use crate::netlink::route::{Address, Link, Routing};
use crate::sockets::Sockets;
use crate::types::RoutedRanges;

/// Each subnet, with the index of the interface that answers for the VIPs in it.
pub struct VipLinks(Vec<(IpNet, u32)>);

impl VipLinks {
    pub fn of(&self, vip: IpAddr) -> Option<u32> {
        self.0.iter().find(|(subnet, _)| subnet.contains(&vip)).map(|(_, link)| *link)
    }

    pub fn with_ipv6(&self) -> impl Iterator<Item = u32> {
        self.0.iter().filter(|(subnet, _)| subnet.addr().is_ipv6()).map(|(_, link)| *link)
    }
}

/// Builds or repairs the network.
pub fn ensure(
    layout: &Layout,
    routed: &RoutedRanges,
    firewall: &mut Firewall,
    sockets: &mut Sockets,
) -> Result<VipLinks, Error> {
    let routing = &mut sockets.routing;
    // IPVS takes no backend while `lo` is down.
    let loopback = require(routing, "lo")?;
    routing.set_up(&loopback).cannot("bring lo up")?;
    additional::ensure_vlans(layout, routing)?;
    let was_alone = ensure_macvlans(layout, routing)?;
    // The rules come before any address or forwarding, so that nothing is ever exposed.
    let lease = if was_alone { fencing::initial_lease() } else { String::new() };
    firewall.ensure(&mut sockets.nftables, ruleset::render(layout, routed), &lease)?;
    sysctl::ensure(layout)?;

    let mut links = BTreeMap::new();
    for name in layout.links() {
        let link = require(routing, name)?;
        let node_side = layout.node_side();
        if name == node_side.link || name == node_side.floating {
            let parent = links.get(node_side.link.as_str()).map(|parent: &Link| parent.mtu);
            if let Some(mtu) = layout.network.mtu.or(parent) {
                routing.set_mtu(&link, mtu).cannot(format!("set the MTU of {name} to {mtu}"))?;
            }
        }
        routing.set_up(&link).cannot(format!("bring {name} up"))?;
        links.insert(name, link);
    }
    ensure_addresses(layout, &links, routing)?;
    ensure_peer_routes(layout, routing)?;
    if layout.group.is_none() {
        for name in [SHARED_OUTSIDE, SHARED_INSIDE].into_iter().filter(|name| !links.contains_key(name)) {
            if let Some(shared) = find(routing, name)?.filter(|link| link.parent.is_some()) {
                routing.remove_link(&shared).cannot(format!("remove {name}"))?;
            }
        }
    }
    let routes = routing.routes().cannot("list routes")?;
    for &router in &layout.outside.routers {
        let link = require(routing, layout.link_towards(router))?;
        let next_hop = (Some(router), Some(link.index));
        if !routes.iter().any(|route| route.is_default() && (route.gateway, route.link) == next_hop) {
            routing.set_default_route(router, &link).cannot(format!("route through {router}"))?;
        }
    }
    additional::ensure_tables(layout, &links, routing)?;
    sockets.ipvs.set_timeouts(&layout.network.timeouts).cannot("set the IPVS timeouts")?;
    sockets.ipvs.set_sync_daemons(layout.sync_link().as_ref()).cannot("set up the IPVS sync daemons")?;
    let sides = layout.sides().filter_map(|side| Some((side, links.get(side.floating.as_str())?.index)));
    Ok(VipLinks(sides.flat_map(|(side, link)| side.addresses.iter().map(move |own| (*own, link))).collect()))
}

fn require(routing: &mut Routing, name: &str) -> Result<Link, Error> {
    find(routing, name)?.ok_or_else(|| Error::InterfaceLeft { name: name.into() })
}

/// keepalived puts link-local addresses on the active agent, and a peer may have one of those. They cannot be
/// changed, since keepalived ignores the adverts of an agent that has others.
fn ensure_peer_routes(layout: &Layout, routing: &mut Routing) -> Result<(), Error> {
    for link in layout.advert_links() {
        for &peer in link.peers.iter().filter(|peer| matches!(peer, IpAddr::V4(it) if it.is_link_local())) {
            let interface = require(routing, link.interface)?;
            routing.override_local(peer, &interface).cannot(format!("add a route to {peer}"))?;
        }
    }
    Ok(())
}

/// Makes a group's macvlans, leaving new ones down. Returns whether the agent has been serving without them.
fn ensure_macvlans(layout: &Layout, routing: &mut Routing) -> Result<bool, Error> {
    if layout.group.is_none() {
        return Ok(false);
    }
    let addresses = routing.addresses().cannot("list addresses")?;
    let mut was_alone = false;
    for side in layout.sides() {
        let (parent, mac) = (require(routing, &side.link)?, layout.shared_mac(side));
        was_alone |= addresses
            .iter()
            .any(|existing| existing.link == parent.index && side.addresses.contains(&existing.network));
        match find(routing, &side.floating)? {
            Some(link) if link.parent == Some(parent.index) && link.mac == mac => continue,
            Some(link) if link.parent.is_some() => {
                routing.remove_link(&link).cannot(format!("remove {}", link.name))?
            }
            _ => {}
        }
        routing
            .add_macvlan(&side.floating, &parent, mac)
            .cannot(format!("make the macvlan {}", side.floating))?;
    }
    Ok(was_alone)
}

/// Adds before it removes, so that an address which changes interface is never absent.
fn ensure_addresses(
    layout: &Layout,
    links: &BTreeMap<&str, Link>,
    routing: &mut Routing,
) -> Result<(), Error> {
    let wanted: Vec<_> = layout
        .assignments()
        .into_iter()
        .filter_map(|assigned| {
            Some(Address {
                link: links.get(assigned.link)?.index,
                network: assigned.address,
                routed: assigned.routed,
            })
        })
        .collect();
    let mut present = routing.addresses().cannot("list addresses")?;
    present.retain(|address| links.values().any(|link| link.index == address.link));
    // The kernel cannot change an address in place, so one with the wrong prefix or route has to go first.
    let (altered, surplus): (Vec<Address>, _) =
        present.iter().filter(|existing| !wanted.contains(existing)).partition(|existing| {
            wanted.iter().any(|address| {
                (address.link, address.network.addr()) == (existing.link, existing.network.addr())
            })
        });
    let remove = |routing: &mut Routing, address: Address| {
        tracing::info!(address = %address.network, "removing an address that does not belong on its interface");
        routing.remove_address(address).cannot(format!("remove the address {}", address.network))
    };
    altered.into_iter().try_for_each(|address| remove(routing, address))?;
    for address in wanted.iter().filter(|address| !present.contains(address)) {
        routing.add_address(*address).cannot(format!("add the address {}", address.network))?;
    }
    surplus.into_iter().try_for_each(|address| remove(routing, address))
}
