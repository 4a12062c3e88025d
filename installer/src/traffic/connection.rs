//! A TCP connection of which this program holds both ends.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::namespace::Namespace;
use crate::report::wait_until;

/// It leaves TCP room for several retransmissions.
const TIME_LIMIT: Duration = Duration::from_secs(15);
/// More than a jumbo frame, and less than a socket's buffer.
const PAYLOAD_BYTES: usize = 12_000;

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddrV4,
}

impl Listener {
    pub fn open(namespace: &Namespace) -> Result<Self> {
        let socket = namespace.enter(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?))?;
        socket.set_nonblocking(true)?;
        Ok(Self { address: SocketAddrV4::new(namespace.address, socket.local_addr()?.port()), socket })
    }
}

pub struct Connection {
    client: TcpStream,
    server: TcpStream,
    /// The client's address, as the server sees it.
    pub source: IpAddr,
}

impl Connection {
    /// Connects to an address that should lead to `listener`.
    pub fn open(from: &Namespace, to: SocketAddrV4, listener: &Listener) -> Result<Self> {
        let client = from.enter(|| Ok(TcpStream::connect_timeout(&to.into(), TIME_LIMIT)?))?;
        let mut accepted = None;
        wait_until(TIME_LIMIT, || {
            accepted = match listener.socket.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
                outcome => Some(outcome?),
            };
            Ok(accepted.is_some())
        })?;
        let (server, source) = accepted.context("another host has answered")?;
        for end in [&client, &server] {
            end.set_read_timeout(Some(TIME_LIMIT))?;
            end.set_write_timeout(Some(TIME_LIMIT))?;
        }
        Ok(Self { client, server, source: source.ip() })
    }

    /// Sends full packets in each direction. The server begins: after a failover, a client's packet could get the
    /// same translation anew, and hide that the connection was not copied.
    pub fn exchange(&self) -> Result<()> {
        let sent = Vec::from_iter((0..=u8::MAX).cycle().take(PAYLOAD_BYTES));
        for (mut from, mut to) in [(&self.server, &self.client), (&self.client, &self.server)] {
            let mut received = vec![0; sent.len()];
            let passed = from.write_all(&sent).and_then(|()| to.read_exact(&mut received));
            ensure!(
                !passed.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock),
                "it timed out"
            );
            passed?;
            ensure!(received == sent, "the data has changed on the way");
        }
        Ok(())
    }
}
