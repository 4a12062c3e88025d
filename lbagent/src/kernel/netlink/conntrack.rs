//! Balanced connections as conntrack sees them. It knows two things that IPVS does not: which connections are
//! half closed but still in use, and those inherited from another agent, which never pass through IPVS.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_sys::protocols::NETLINK_NETFILTER;
use pontoon_proto::Protocol;
use ring::digest;

use super::message::{address, protocol};
use super::{Attributes, Message, Socket};
use crate::kernel::ServerKey;

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const PROTOINFO: u16 = 4;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTO: u16 = 2;
const PROTO_NUMBER: u16 = 1;
const PROTOINFO_TCP: u16 = 1;
const PROTOINFO_SCTP: u16 = 3;
const STATE: u16 = 1;

/// The attributes of one end of a tuple: IPv4 address, IPv6 address and port.
type End = [u16; 3];
const SOURCE: End = [1, 3, 2];
const DESTINATION: End = [2, 4, 3];

/// What deletes one connection.
pub struct Removal(Message);

/// A connection whose destination was rewritten.
pub struct Flow {
    pub server: ServerKey,
    pub backend: SocketAddr,
    /// Whether it may still carry data: past its first packet, and not yet closed by both ends.
    pub open: bool,
    pub removal: Removal,
}

/// A connection with either end rewritten.
pub struct Translation {
    /// The same on every agent whose kernel translates the connection in the same way.
    pub fingerprint: u64,
    pub removal: Removal,
}

pub struct Conntrack(Socket);

impl Conntrack {
    pub fn open() -> io::Result<Self> {
        Socket::open(NETLINK_NETFILTER).map(Self)
    }

    /// Walks the whole table, and keeps the flows that `wanted` picks by server and backend.
    pub fn flows(&mut self, wanted: impl Fn(ServerKey, SocketAddr) -> bool) -> io::Result<Vec<Flow>> {
        self.walk(|connection| connection.flow(&wanted))
    }

    pub fn translations(&mut self) -> io::Result<Vec<Translation>> {
        self.walk(|connection| connection.translation())
    }

    fn walk<T>(&mut self, pick: impl Fn(Connection<'_>) -> Option<T>) -> io::Result<Vec<T>> {
        let mut picked = Vec::new();
        let each = |payload: &[u8]| picked.extend(Connection::read(payload).and_then(&pick));
        self.0.dump(&Message::new(GET, 0, &[0; 4]), each)?;
        Ok(picked)
    }

    /// Returns how many there still were. One that has ended meanwhile is no error.
    pub fn remove(&mut self, removals: impl IntoIterator<Item = Removal>) -> io::Result<usize> {
        let requests: Vec<_> = removals.into_iter().map(|removal| removal.0).collect();
        Ok(requests.len().saturating_sub(self.0.batch(requests)?.len()))
    }
}

/// One entry of the table.
pub(super) struct Connection<'a> {
    family: u8,
    attributes: Attributes<'a>,
    protocol: Protocol,
    number: u8,
    /// Source and destination, as the client sends them and as the server does.
    original: [SocketAddr; 2],
    reply: [SocketAddr; 2],
}

impl<'a> Connection<'a> {
    pub(super) fn read(payload: &'a [u8]) -> Option<Self> {
        let family = *payload.first()?;
        let attributes = Attributes::after_header(payload);
        let end = |tuple: Attributes<'_>, [ipv4, ipv6, port]: End| {
            let addresses = tuple.nested(TUPLE_IP);
            let ip = address(family, addresses.get(ipv4).or_else(|| addresses.get(ipv6))?)?;
            Some(SocketAddr::new(ip, u16::from_be_bytes(tuple.nested(TUPLE_PROTO).bytes(port)?)))
        };
        let ends = |tuple| Some([end(tuple, SOURCE)?, end(tuple, DESTINATION)?]);
        let [original, reply] = [ORIGINAL, REPLY].map(|kind| attributes.nested(kind));
        let [number] = original.nested(TUPLE_PROTO).bytes(PROTO_NUMBER)?;
        let (protocol, original, reply) = (protocol(number)?, ends(original)?, ends(reply)?);
        Some(Self { family, attributes, protocol, number, original, reply })
    }

    pub(super) fn flow(&self, wanted: impl Fn(ServerKey, SocketAddr) -> bool) -> Option<Flow> {
        let ([_, front], [backend, _]) = (self.original, self.reply);
        let server = ServerKey { vip: front.ip(), protocol: self.protocol, port: front.port() };
        if front == backend || !wanted(server, backend) {
            return None;
        }
        let state = |kind| self.attributes.nested(PROTOINFO).nested(kind).bytes(STATE);
        let open = match self.protocol {
            // SYN_RECV to LAST_ACK.
            Protocol::Tcp => matches!(state(PROTOINFO_TCP), Some([2..=6])),
            // Anything after CLOSED.
            Protocol::Sctp => matches!(state(PROTOINFO_SCTP), Some([2..=u8::MAX])),
            Protocol::Udp => false,
        };
        Some(Flow { server, backend, open, removal: self.removal() })
    }

    pub(super) fn translation(&self) -> Option<Translation> {
        let [server, client] = self.reply;
        if self.original == [client, server] {
            return None;
        }
        let mut digest = digest::Context::new(&digest::SHA256);
        digest.update(&[self.number]);
        for end in self.original.iter().chain(&self.reply) {
            match end.ip() {
                IpAddr::V4(ip) => digest.update(&ip.octets()),
                IpAddr::V6(ip) => digest.update(&ip.octets()),
            }
            digest.update(&end.port().to_be_bytes());
        }
        let fingerprint = u64::from_be_bytes(*digest.finish().as_ref().first_chunk()?);
        Some(Translation { fingerprint, removal: self.removal() })
    }

    fn removal(&self) -> Removal {
        const NESTED: u16 = 0x8000;
        let tuple = self.attributes.nested(ORIGINAL);
        Removal(Message::new(DELETE, 0, &[self.family, 0, 0, 0]).with(ORIGINAL | NESTED, tuple.0))
    }
}
