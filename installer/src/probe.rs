//! Asks a bridge who has an address. No firewall hides from these probes, and they change nobody's cache.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::thread::sleep;
use std::time::Duration;

use lbagent_dataplane::ethernet::{self, PacketSocket};

use crate::report::joined;

/// Of each range.
pub const MOST_PROBED: usize = 4096;
const TRIES: usize = 2;
const BURST: usize = 64;
const PAUSE: Duration = Duration::from_millis(20);
/// For half a second, since a device on Wi-Fi may be asleep.
const PAUSES_AFTER: usize = 25;

/// The addresses that something answers for, each with a MAC address.
pub fn ask(bridge: &str, addresses: &[IpAddr]) -> io::Result<BTreeMap<IpAddr, String>> {
    let mut sockets = vec![PacketSocket::open(bridge, ethernet::ARP)?];
    if addresses.iter().any(IpAddr::is_ipv6) {
        sockets.push(PacketSocket::open(bridge, ethernet::IPV6)?);
    }
    let (asked, mut answers) = (BTreeSet::from_iter(addresses), BTreeMap::new());
    for burst in (0..TRIES).flat_map(|_| addresses.chunks(BURST).chain([&[][..]; PAUSES_AFTER])) {
        burst.iter().for_each(|address| sockets[0].send(&ethernet::probe(sockets[0].mac, *address)));
        sleep(PAUSE);
        for socket in &sockets {
            socket.receive(|frame| {
                if let Some(address) =
                    ethernet::answer(socket.mac, frame).filter(|address| asked.contains(address))
                {
                    answers.insert(
                        address,
                        joined(frame.iter().skip(6).take(6).map(|byte| format!("{byte:02x}")), ":"),
                    );
                }
            });
        }
    }
    Ok(answers)
}
