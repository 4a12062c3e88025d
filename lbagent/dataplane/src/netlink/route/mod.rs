//! Links, addresses, routes and neighbours.

pub mod policy;

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd};

use ipnet::IpNet;
use netlink_packet_core::{Emitable, Parseable};
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressMessage, AddressScope};
use netlink_packet_route::link::{
    InfoBridge, InfoData, InfoKind, InfoMacVlan, InfoVeth, InfoVlan, LinkAttribute, LinkFlags, LinkInfo,
    LinkMessage, MacVlanMode,
};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Request};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::errno::Errno;
use nix::libc;

use super::message::{APPEND, CREATE, REPLACE, bytes_at};
use super::{Attributes, Message, Socket, ignore_errno, is_errno};

const LOOPBACK: u32 = 1;
const VLAN_ID: u16 = 1;
const LOCAL_TABLE: u8 = 255;
/// Marks the routes that make VIPs local: `ip route show table local proto 80`.
const VIP_PROTOCOL: RouteProtocol = RouteProtocol::Other(80);

pub type Mac = [u8; 6];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Link {
    pub name: String,
    pub index: u32,
    pub mac: Mac,
    pub mtu: u32,
    pub up: bool,
    pub carrier: bool,
    /// The bridge that it is a port of.
    pub bridge: Option<u32>,
    /// For a macvlan, the link that it sits on.
    pub parent: Option<u32>,
    /// For a VLAN, the link that it sits on, and its ID.
    pub vlan: Option<(u32, u16)>,
}

/// An address of global scope.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    pub network: IpNet,
    /// Whether it brings a route to its network.
    pub routed: bool,
}

/// A route of the main table.
#[derive(Debug, Clone)]
pub struct Route {
    pub link: Option<u32>,
    pub gateway: Option<IpAddr>,
    message: RouteMessage,
}

impl Route {
    pub fn is_default(&self) -> bool {
        self.message.header.destination_prefix_length == 0
    }

    /// Whether the kernel would make it again by itself, from an address or a router advertisement.
    pub fn is_automatic(&self) -> bool {
        matches!(self.message.header.protocol, RouteProtocol::Kernel | RouteProtocol::Ra)
    }
}

pub struct Routing(Socket);

impl Routing {
    pub fn open() -> io::Result<Self> {
        let socket = Socket::open(NETLINK_ROUTE)?;
        // Lets a dump name its table, so that listing a few routes does not read thousands of VIPs.
        socket.socket.set_netlink_get_strict_chk(true)?;
        Ok(Self(socket))
    }

    fn call(&mut self, request: &Request, flags: u16) -> io::Result<()> {
        self.0.call(&encode(request, flags)).map(drop)
    }

    fn list<T: Parseable<[u8]>>(&mut self, request: &Request) -> io::Result<Vec<T>> {
        let mut items = Vec::new();
        // A table that has never had a route does not exist.
        ignore_errno(
            Errno::ENOENT,
            self.0.dump(&encode(request, 0), |payload| items.extend(T::parse(payload).ok())),
        )?;
        Ok(items)
    }

    /// Reads only what we use: link attributes grow with every kernel, and one unknown must not hide the link.
    pub fn link(&mut self, name: &str) -> io::Result<Option<Link>> {
        match self
            .0
            .call(&encode(&Request::GetLink(link_message(0, [LinkAttribute::IfName(name.into())])), 0))
        {
            Err(error) if is_errno(&error, Errno::ENODEV) => Ok(None),
            answer => Ok(read_link(&answer?)),
        }
    }

    pub(crate) fn link_at(&mut self, index: u32) -> io::Result<Option<Link>> {
        Ok(read_link(&self.0.call(&encode(&Request::GetLink(link_message(index, [])), 0))?))
    }

    fn set_link(&mut self, link: &Link, attribute: LinkAttribute) -> io::Result<()> {
        self.call(&Request::SetLink(link_message(link.index, [attribute])), 0)
    }

    pub(crate) fn set_up(&mut self, link: &Link) -> io::Result<()> {
        self.set_state(link, true)
    }

    pub(crate) fn set_down(&mut self, link: &Link) -> io::Result<()> {
        self.set_state(link, false)
    }

    fn set_state(&mut self, link: &Link, up: bool) -> io::Result<()> {
        let mut message = link_message(link.index, []);
        message.header.flags.set(LinkFlags::Up, up);
        message.header.change_mask = LinkFlags::Up;
        if link.up == up { Ok(()) } else { self.call(&Request::SetLink(message), 0) }
    }

    pub(crate) fn set_mtu(&mut self, link: &Link, mtu: u32) -> io::Result<()> {
        if link.mtu == mtu { Ok(()) } else { self.set_link(link, LinkAttribute::Mtu(mtu)) }
    }

    pub(crate) fn join_bridge(&mut self, link: &Link, bridge: &Link) -> io::Result<()> {
        self.set_link(link, LinkAttribute::Controller(bridge.index))
    }

    pub(crate) fn move_link(&mut self, link: &Link, namespace: BorrowedFd<'_>) -> io::Result<()> {
        self.set_link(link, LinkAttribute::NetNsFd(namespace.as_raw_fd()))
    }

    pub(crate) fn remove_link(&mut self, link: &Link) -> io::Result<()> {
        self.call(&Request::DelLink(link_message(link.index, [])), 0)
    }

    fn add_link(
        &mut self,
        name: &str,
        kind: InfoKind,
        data: InfoData,
        more: [LinkAttribute; 2],
    ) -> io::Result<()> {
        let info = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(kind), LinkInfo::Data(data)]);
        let attributes = [LinkAttribute::IfName(name.into()), info].into_iter().chain(more);
        self.call(&Request::NewLink(link_message(0, attributes)), CREATE)
    }

    /// A bridge that can stand in for `port`, having its MAC address.
    pub(crate) fn add_bridge(&mut self, name: &str, port: &Link) -> io::Result<()> {
        // With snooping, IPv6 neighbour discovery for VIPs would depend on a querier.
        let data = InfoData::Bridge(vec![InfoBridge::MulticastSnooping(false)]);
        let more = [LinkAttribute::Address(port.mac.to_vec()), LinkAttribute::Mtu(port.mtu)];
        self.add_link(name, InfoKind::Bridge, data, more)
    }

    /// A veth pair with the end `name` on a bridge and the end `peer` in another namespace.
    pub(crate) fn add_veth(
        &mut self,
        name: &str,
        bridge: &Link,
        peer: &str,
        namespace: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let mtu = LinkAttribute::Mtu(bridge.mtu);
        let peer =
            [LinkAttribute::IfName(peer.into()), LinkAttribute::NetNsFd(namespace.as_raw_fd()), mtu.clone()];
        let data = InfoData::Veth(InfoVeth::Peer(link_message(0, peer)));
        self.add_link(name, InfoKind::Veth, data, [LinkAttribute::Controller(bridge.index), mtu])
    }

    pub(crate) fn add_macvlan(&mut self, name: &str, parent: &Link, mac: Mac) -> io::Result<()> {
        let data = InfoData::MacVlan(vec![InfoMacVlan::Mode(MacVlanMode::Bridge)]);
        let more = [LinkAttribute::Link(parent.index), LinkAttribute::Address(mac.to_vec())];
        self.add_link(name, InfoKind::MacVlan, data, more)
    }

    pub(crate) fn add_vlan(&mut self, name: &str, parent: &Link, id: u16) -> io::Result<()> {
        let more = [LinkAttribute::Link(parent.index), LinkAttribute::Mtu(parent.mtu)];
        self.add_link(name, InfoKind::Vlan, InfoData::Vlan(vec![InfoVlan::Id(id)]), more)
    }

    /// Leaves out IPv6 addresses that came from router advertisements.
    pub(crate) fn addresses(&mut self) -> io::Result<Vec<Address>> {
        let messages: Vec<AddressMessage> = self.list(&Request::GetAddress(AddressMessage::default()))?;
        Ok(messages.iter().filter_map(read_address).collect())
    }

    pub(crate) fn add_address(&mut self, address: Address) -> io::Result<()> {
        let mut message = address_message(address);
        let mut flags = AddressFlags::empty();
        flags.set(AddressFlags::Noprefixroute, !address.routed);
        match address.network {
            IpNet::V4(network) if network.prefix_len() < 31 => {
                message.attributes.push(AddressAttribute::Broadcast(network.broadcast()));
            }
            IpNet::V4(_) => {}
            IpNet::V6(_) => flags.insert(AddressFlags::Nodad),
        }
        message.attributes.push(AddressAttribute::Flags(flags));
        self.call(&Request::NewAddress(message), CREATE | REPLACE)
    }

    pub(crate) fn remove_address(&mut self, address: Address) -> io::Result<()> {
        ignore_errno(Errno::EADDRNOTAVAIL, self.call(&Request::DelAddress(address_message(address)), 0))
    }

    fn table(&mut self, table: u8, protocol: RouteProtocol) -> io::Result<Vec<RouteMessage>> {
        let mut routes = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut filter = RouteMessage::default();
            (filter.header.address_family, filter.header.table, filter.header.protocol) =
                (family, table, protocol);
            // A kernel without IPv6 answers with the routes of other families.
            let found: Vec<RouteMessage> = self.list(&Request::GetRoute(filter))?;
            routes.extend(found.into_iter().filter(|route| {
                route.header.address_family == family && !route.header.flags.contains(RouteFlags::Cloned)
            }));
        }
        Ok(routes)
    }

    pub(crate) fn routes(&mut self) -> io::Result<Vec<Route>> {
        Ok(self
            .table(RouteHeader::RT_TABLE_MAIN, RouteProtocol::Unspec)?
            .into_iter()
            .map(read_route)
            .collect())
    }

    /// Adds the same route through another link, behind the original.
    pub(crate) fn copy_route(&mut self, route: &Route, link: &Link) -> io::Result<()> {
        ignore_errno(Errno::EEXIST, self.call(&Request::NewRoute(through(route, link)), CREATE | APPEND))
    }

    pub(crate) fn remove_route(&mut self, route: &Route, link: &Link) -> io::Result<()> {
        ignore_errno(Errno::ESRCH, self.call(&Request::DelRoute(through(route, link)), 0))
    }

    pub(crate) fn set_default_route(&mut self, router: IpAddr, link: &Link) -> io::Result<()> {
        let mut message = route_message(router, RouteHeader::RT_TABLE_MAIN, RouteProtocol::Static);
        message.header.flags.set(RouteFlags::Onlink, router.is_ipv4());
        message.attributes = vec![RouteAttribute::Gateway(router.into()), RouteAttribute::Oif(link.index)];
        self.call(&Request::NewRoute(message), CREATE | REPLACE)
    }

    /// Sends what is for `neighbour` over the link, even while another interface has that address. Of the local
    /// table's routes to one address the first counts. This one is put first, and the kernel appends its own.
    pub(crate) fn override_local(&mut self, neighbour: IpAddr, link: &Link) -> io::Result<()> {
        let mut route = route_message(neighbour, LOCAL_TABLE, RouteProtocol::Static);
        route.header.scope = RouteScope::Link;
        route.header.destination_prefix_length = IpNet::from(neighbour).prefix_len();
        route.attributes =
            vec![RouteAttribute::Destination(neighbour.into()), RouteAttribute::Oif(link.index)];
        ignore_errno(Errno::EEXIST, self.call(&Request::NewRoute(route), CREATE))
    }

    /// The VIPs that have a local route.
    pub(crate) fn local_vips(&mut self) -> io::Result<BTreeSet<IpAddr>> {
        let routes = self.table(LOCAL_TABLE, VIP_PROTOCOL)?;
        let destination = |attribute: &RouteAttribute| match attribute {
            RouteAttribute::Destination(address) => route_address(address),
            _ => None,
        };
        Ok(routes.iter().filter_map(|route| route.attributes.iter().find_map(destination)).collect())
    }

    /// The IPv6 addresses for which neighbour solicitations on a link are answered.
    pub(crate) fn proxied_vips(&mut self, link: u32) -> io::Result<BTreeSet<IpAddr>> {
        Ok(self.neighbour_table(link, NeighbourFlags::Proxy)?.iter().filter_map(neighbour_address).collect())
    }

    /// Hosts on a link that have answered at some time.
    pub fn neighbours(&mut self, link: u32) -> io::Result<Vec<IpAddr>> {
        use NeighbourState::{Delay, Probe, Reachable, Stale};
        let table = self.neighbour_table(link, NeighbourFlags::empty())?;
        let known =
            table.iter().filter(|entry| matches!(entry.header.state, Reachable | Stale | Delay | Probe));
        Ok(known.filter_map(neighbour_address).collect())
    }

    fn neighbour_table(&mut self, link: u32, flags: NeighbourFlags) -> io::Result<Vec<NeighbourMessage>> {
        let mut filter = NeighbourMessage::default();
        filter.header.flags = flags;
        let mut table: Vec<NeighbourMessage> = self.list(&Request::GetNeighbour(filter))?;
        table.retain(|entry| entry.header.ifindex == link);
        Ok(table)
    }

    /// Makes each VIP local or not, and answers for it on its link or not. Returns those that failed.
    pub(crate) fn set_vips(
        &mut self,
        vips: &[(IpAddr, bool)],
        link_of: impl Fn(IpAddr) -> Option<u32>,
    ) -> io::Result<Vec<(IpAddr, Errno)>> {
        let (mut requests, mut vip_of_request) = (Vec::new(), Vec::new());
        for &(vip, wanted) in vips {
            let mut route = route_message(vip, LOCAL_TABLE, VIP_PROTOCOL);
            (route.header.kind, route.header.scope) = (RouteType::Local, RouteScope::Host);
            route.header.destination_prefix_length = IpNet::from(vip).prefix_len();
            route.attributes = vec![RouteAttribute::Destination(vip.into()), RouteAttribute::Oif(LOOPBACK)];
            requests.push(match wanted {
                true => encode(&Request::NewRoute(route), CREATE),
                false => encode(&Request::DelRoute(route), 0),
            });
            // ARP answers for any local route, but neighbour discovery only for addresses and proxy entries.
            if let Some(link) = link_of(vip).filter(|_| vip.is_ipv6()) {
                let mut proxy = NeighbourMessage::default();
                (proxy.header.family, proxy.header.ifindex) = (AddressFamily::Inet6, link);
                (proxy.header.flags, proxy.header.state) = (NeighbourFlags::Proxy, NeighbourState::Permanent);
                proxy.attributes.push(NeighbourAttribute::Destination(vip.into()));
                requests.push(match wanted {
                    true => encode(&Request::NewNeighbour(proxy), CREATE | REPLACE),
                    false => encode(&Request::DelNeighbour(proxy), 0),
                });
            }
            vip_of_request.resize(requests.len(), vip);
        }
        let mut failures = self.0.batch(requests)?;
        failures.retain(|(_, errno)| !matches!(errno, Errno::EEXIST | Errno::ESRCH | Errno::ENOENT));
        Ok(failures.into_iter().map(|(index, errno)| (vip_of_request[index], errno)).collect())
    }
}

fn encode(request: &Request, flags: u16) -> Message {
    let mut body = vec![0; Emitable::buffer_len(request)];
    request.emit(&mut body);
    Message::new(request.message_type(), flags, &body)
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn link_message(index: u32, attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes.extend(attributes);
    message
}

fn read_link(payload: &[u8]) -> Option<Link> {
    let flags = LinkFlags::from_bits_retain(u32::from_ne_bytes(bytes_at(payload, 8)?));
    let attributes = Attributes(payload.get(16..)?);
    let info = attributes.nested(libc::IFLA_LINKINFO);
    let parent_if =
        |kind| attributes.u32(libc::IFLA_LINK).filter(|_| info.text(libc::IFLA_INFO_KIND) == Some(kind));
    let vlan_id = info.nested(libc::IFLA_INFO_DATA).bytes(VLAN_ID).map(u16::from_ne_bytes);
    Some(Link {
        name: attributes.text(libc::IFLA_IFNAME)?.to_owned(),
        index: u32::from_ne_bytes(bytes_at(payload, 4)?),
        mac: attributes.bytes(libc::IFLA_ADDRESS).unwrap_or_default(),
        mtu: attributes.u32(libc::IFLA_MTU)?,
        up: flags.contains(LinkFlags::Up),
        carrier: flags.contains(LinkFlags::LowerUp),
        bridge: attributes.u32(libc::IFLA_MASTER),
        parent: parent_if("macvlan"),
        vlan: parent_if("vlan").zip(vlan_id),
    })
}

fn address_message(address: Address) -> AddressMessage {
    let ip = address.network.addr();
    let mut message = AddressMessage::default();
    (message.header.family, message.header.index) = (family(ip), address.link);
    message.header.prefix_len = address.network.prefix_len();
    message.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
    message
}

fn read_address(message: &AddressMessage) -> Option<Address> {
    let (mut ip, mut flags) = (None, AddressFlags::empty());
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(local) => ip = Some(*local),
            AddressAttribute::Address(address) => ip = ip.or(Some(*address)),
            AddressAttribute::Flags(found) => flags = *found,
            _ => {}
        }
    }
    let network = IpNet::new(ip?, message.header.prefix_len).ok()?;
    let configured = network.addr().is_ipv4() || flags.contains(AddressFlags::Permanent);
    (message.header.scope == AddressScope::Universe && configured).then_some(Address {
        link: message.header.index,
        network,
        routed: !flags.contains(AddressFlags::Noprefixroute),
    })
}

fn route_message(of_family: IpAddr, table: u8, protocol: RouteProtocol) -> RouteMessage {
    let mut message = RouteMessage::default();
    (message.header.address_family, message.header.kind) = (family(of_family), RouteType::Unicast);
    (message.header.table, message.header.protocol) = (table, protocol);
    message
}

fn read_route(message: RouteMessage) -> Route {
    Route {
        link: message.attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::Oif(index) => Some(*index),
            _ => None,
        }),
        gateway: message.attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::Gateway(address) => route_address(address),
            _ => None,
        }),
        message,
    }
}

fn through(route: &Route, link: &Link) -> RouteMessage {
    use RouteAttribute::{Destination, Gateway, Metrics, Oif, PrefSource, Priority, Via};
    let mut message = route.message.clone();
    message.header.flags &= RouteFlags::Onlink;
    message.attributes.retain(|kept| {
        matches!(kept, Destination(_) | Gateway(_) | Via(_) | Priority(_) | PrefSource(_) | Metrics(_))
    });
    message.attributes.push(Oif(link.index));
    message
}

fn route_address(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}

fn neighbour_address(entry: &NeighbourMessage) -> Option<IpAddr> {
    entry.attributes.iter().find_map(|attribute| match attribute {
        NeighbourAttribute::Destination(NeighbourAddress::Inet(address)) => Some((*address).into()),
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(address)) => Some((*address).into()),
        _ => None,
    })
}

#[cfg(test)]
mod fuzz;
