//! A Node's addresses, from its kubelet, its guest's configuration and its guest agent.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::NodeAddress;
use pontoon_proto::quoted;
use pontoon_proxmox::Nic;

use super::{
    facts::NodeFacts,
    verdict::{Instance, Interfaces},
};
use crate::config::AddressRules;

const INTERNAL: &str = "InternalIP";
const EXTERNAL: &str = "ExternalIP";
const HOSTNAME: &str = "Hostname";

/// The kubelet's `--node-ip`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Provided {
    addresses: Vec<IpAddr>,
    /// `--node-ip=::` names no address, only the family that comes first.
    ipv6_first: bool,
}

impl Provided {
    pub fn of(node: &NodeFacts) -> Result<Self, String> {
        let Some(text) = node.provided_ip() else { return Ok(Self::default()) };
        let parsed: Result<Vec<IpAddr>, _> = text.split(',').map(str::parse).collect();
        match parsed.as_deref() {
            Ok(&[one]) if one.is_unspecified() => Ok(Self { addresses: vec![], ipv6_first: one.is_ipv6() }),
            Ok(&[one]) => Ok(Self { addresses: vec![one], ipv6_first: false }),
            Ok(&[a, b]) if a.is_ipv4() != b.is_ipv4() && !a.is_unspecified() && !b.is_unspecified() => {
                Ok(Self { addresses: vec![a, b], ipv6_first: false })
            }
            _ => Err(format!(
                "The kubelet's --node-ip is {}. It must be one address, or an IPv4 and an IPv6 address with a comma between.",
                quoted(text)
            )),
        }
    }

    /// Whether what the guest says could change the outcome.
    pub fn leaves_room(&self, rules: &AddressRules) -> bool {
        self.addresses.is_empty() || !rules.external.is_empty()
    }
}

pub fn ips(addresses: &[NodeAddress]) -> impl Iterator<Item = IpAddr> {
    let is_ip = |address: &&NodeAddress| [INTERNAL, EXTERNAL].contains(&address.type_.as_str());
    addresses.iter().filter(is_ip).filter_map(|address| address.address.parse().ok())
}

/// The whole list that the Node should have. Knowing less than before takes nothing away.
pub fn desired(
    node: &NodeFacts,
    provided: &Provided,
    instance: &Instance,
    rules: &AddressRules,
) -> Vec<NodeAddress> {
    let published: Vec<_> = ips(&node.addresses).collect();
    let mut own = guests_own(instance, rules, &published);
    let preference =
        |ip: &IpAddr| rules.prefer.iter().position(|network| network.contains(ip)).unwrap_or(usize::MAX);
    own.sort_by_key(|ip| (preference(ip), ip.is_ipv6() != provided.ipv6_first));

    let (external, internal): (Vec<_>, Vec<_>) = own.into_iter().partition(|ip| within(&rules.external, ip));
    let internal = if provided.addresses.is_empty() { &internal } else { &provided.addresses };
    let adds_nothing = internal.iter().chain(&external).all(|ip| published.contains(ip));
    let is_partial = matches!(instance.interfaces, Interfaces::Unavailable(_) | Interfaces::NeedsMonitor);
    // The guest may have overruled its static addresses, so they alone replace nothing that it gave.
    let recorded_uuid = node.identity.record.as_ref().and_then(|record| record.uuid);
    let is_settled = !published.is_empty()
        && !node.is_uninitialized()
        && recorded_uuid.is_none_or(|uuid| instance.config.bears(uuid))
        && provided.addresses.iter().all(|ip| published.contains(ip));
    if (is_partial && (adds_nothing || is_settled)) || (internal.is_empty() && external.is_empty()) {
        return node.addresses.clone();
    }

    let entry = |type_: &str, address: String| NodeAddress { type_: type_.into(), address };
    let mut list: Vec<_> = internal.iter().map(|ip| entry(INTERNAL, ip.to_string())).collect();
    list.extend(external.iter().map(|ip| entry(EXTERNAL, ip.to_string())));
    list.extend(
        node.addresses.iter().filter(|other| ![INTERNAL, EXTERNAL].contains(&other.type_.as_str())).cloned(),
    );
    if !list.iter().any(|address| address.type_ == HOSTNAME) {
        list.push(entry(HOSTNAME, node.name.clone()));
    }
    list
}

/// At most one address of each family for each NIC. Further ones are VIPs, or are short-lived.
fn guests_own(instance: &Instance, rules: &AddressRules, published: &[IpAddr]) -> Vec<IpAddr> {
    let interfaces = match &instance.interfaces {
        Interfaces::Reported(interfaces) => interfaces.as_slice(),
        Interfaces::NotAsked | Interfaces::Unavailable(_) | Interfaces::NeedsMonitor => &[],
    };
    let is_allowed = |address: &&IpNet| {
        let ip = address.addr();
        is_routable(ip) && (rules.ipv6 || ip.is_ipv4()) && !within(&rules.ignore, &ip)
    };
    let (mut own, mut lone_ipv4) = (Vec::new(), None);
    for nic in instance.config.nics() {
        let on_nic =
            interfaces.iter().filter(|interface| interface.mac.is_some() && interface.mac == nic.mac);
        let reported: Vec<_> = on_nic.flat_map(|interface| &interface.addresses).filter(is_allowed).collect();
        for ipv6 in [false, true] {
            let in_family = |address: &&IpNet| address.addr().is_ipv6() == ipv6;
            let configured = nic.static_addresses.iter().filter(is_allowed).find(in_family).map(IpNet::addr);
            let best = reported.iter().copied().filter(in_family).min_by_key(|address| {
                let ip = address.addr();
                (
                    Some(ip) != configured,
                    is_alone(address),
                    !is_made_from_mac(ip, &nic),
                    !published.contains(&ip),
                )
            });
            match best {
                // A /32 is how kube-vip and keepalived add a VIP. DHCPv6 gives a /128, so that proves less.
                Some(address) if is_alone(address) && configured.is_some() => own.extend(configured),
                Some(address) if is_alone(address) && !ipv6 => lone_ipv4 = lone_ipv4.or(Some(address.addr())),
                best => own.extend(best.map(IpNet::addr).or(configured)),
            }
        }
    }
    // On a routed network a /32 is all that a guest has.
    if !own.iter().any(IpAddr::is_ipv4) {
        own.extend(lone_ipv4);
    }
    let mut seen = std::collections::HashSet::new();
    own.retain(|ip| seen.insert(*ip));
    own
}

fn within(networks: &[IpNet], ip: &IpAddr) -> bool {
    networks.iter().any(|network| network.contains(ip))
}

fn is_alone(address: &IpNet) -> bool {
    address.prefix_len() == address.max_prefix_len()
}

fn is_routable(ip: IpAddr) -> bool {
    let is_link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(is_link_local || ip.is_loopback() || ip.is_multicast() || ip.is_unspecified())
}

/// Whether this is the NIC's SLAAC address, which outlives its temporary ones.
fn is_made_from_mac(ip: IpAddr, nic: &Nic) -> bool {
    let IpAddr::V6(ip) = ip else { return false };
    let [.., a, b, c, 0xff, 0xfe, d, e, f] = ip.octets() else { return false };
    nic.mac == Some([a ^ 2, b, c, d, e, f].map(|byte| format!("{byte:02x}")).join(":"))
}
