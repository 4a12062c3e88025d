//! The lab's addresses. All come from ranges that are set aside for documentation and benchmarks.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

/// A dual-stack network behind one bridge.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Network {
    pub bridge: &'static str,
    pub v4: Ipv4Net,
    pub v6: Ipv6Net,
}

impl Network {
    const fn new(bridge: &'static str, v4: Ipv4Addr, prefix: u8, subnet: u16) -> Self {
        let v6 = Ipv6Net::new_assert(Ipv6Addr::new(0x2001, 0xdb8, subnet, 0, 0, 0, 0, 0), 64);
        Self { bridge, v4: Ipv4Net::new_assert(v4, prefix), v6 }
    }

    /// The addresses whose host part is `number`.
    pub const fn address_pair(self, number: u16) -> AddressPair {
        AddressPair { network: self, number }
    }
}

/// A host's addresses on a network: one of each family.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AddressPair {
    pub network: Network,
    number: u16,
}

impl AddressPair {
    pub const fn v4(self) -> IpAddr {
        IpAddr::V4(Ipv4Addr::from_bits(self.network.v4.addr().to_bits() + self.number as u32))
    }

    pub const fn v6(self) -> IpAddr {
        IpAddr::V6(Ipv6Addr::from_bits(self.network.v6.addr().to_bits() + self.number as u128))
    }

    pub const fn addresses(self) -> [IpAddr; 2] {
        [self.v4(), self.v6()]
    }

    /// Always the same, so that a host that is made again needs no new ARP entry.
    pub fn mac(self) -> String {
        let [high, low] = self.number.to_be_bytes();
        format!("02:00:00:{:02x}:{high:02x}:{low:02x}", self.network.v6.addr().segments()[2])
    }

    /// Both addresses, each with its network's prefix.
    pub const fn cidrs(self) -> [IpNet; 2] {
        [
            IpNet::new_assert(self.v4(), self.network.v4.prefix_len()),
            IpNet::new_assert(self.v6(), self.network.v6.prefix_len()),
        ]
    }
}

/// Where clients and VIPs are, like `vmbr0`.
pub const OUTSIDE: Network = Network::new("outside", Ipv4Addr::new(198, 18, 0, 0), 16, 0);
/// The nodes' isolated network.
pub const VNET: Network = Network::new("vnet", Ipv4Addr::new(198, 51, 100, 0), 24, 1);
/// The agents' private link. As in the pairs that `a70a104` installed, keepalived uses the same addresses.
pub const PEERS: Network = Network::new("peers", Ipv4Addr::new(169, 254, 51, 0), 24, 2);
/// What lies beyond the router.
pub const BEYOND: Network = Network::new("beyond", Ipv4Addr::new(203, 0, 113, 0), 24, 3);

/// An additional outside network. The agents reach it by its tag on [`OUTSIDE`], and its router has an access port.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Vlan {
    pub id: u16,
    /// The name of its bridge is also the network's and its router's.
    pub network: Network,
}

impl Vlan {
    pub const fn router(self) -> AddressPair {
        self.network.address_pair(1)
    }

    /// The agents' shared address.
    pub const fn agents(self) -> AddressPair {
        self.network.address_pair(2)
    }
}

pub const DMZ: Vlan = Vlan { id: 20, network: Network::new("dmz", Ipv4Addr::new(198, 19, 20, 0), 24, 0x20) };
pub const OFFICE: Vlan =
    Vlan { id: 30, network: Network::new("office", Ipv4Addr::new(198, 19, 30, 0), 24, 0x30) };
pub const VLANS: [Vlan; 2] = [DMZ, OFFICE];

/// Kept for routed pools. Nothing routes them until a test or BGP does.
pub const ROUTED: [&str; 2] = ["203.0.113.128/25", "2001:db8:4::/64"];
pub const INTERNAL_POOL: [&str; 2] = ["198.51.100.11-198.51.100.18", "2001:db8:1::1:0/112"];
pub const ROUTER_ASN: u32 = 64512;
pub const AGENT_ASN: u32 = 64513;

/// What the simulator's hosts call [`OUTSIDE`] and [`VNET`].
pub const PROXMOX_BRIDGE: &str = "vmbr0";
pub const PROXMOX_VNET: &str = "k8s";

pub const ROUTER: AddressPair = OUTSIDE.address_pair(1);
pub const EGRESS: AddressPair = OUTSIDE.address_pair(2);
/// Kept free for an entry that fronts the API server, whose certificate names it.
pub const API_VIP: AddressPair = OUTSIDE.address_pair(3);
pub const PROXMOX: AddressPair = OUTSIDE.address_pair(5);
pub const CLIENT: AddressPair = OUTSIDE.address_pair(100);
/// More addresses of the client, which it uses only when a socket is bound to one.
pub const SECOND_CLIENT: AddressPair = OUTSIDE.address_pair(101);
pub const GATEWAY: AddressPair = VNET.address_pair(1);
/// A server that is reached through the router, and answers as a node does.
pub const INTERNET: AddressPair = BEYOND.address_pair(1);

/// The first and last address that the agents hand out.
pub const POOL: [IpAddr; 2] = [OUTSIDE.address_pair(0x101).v4(), OUTSIDE.address_pair(0x8fe).v4()];
pub const POOL6: &str = "2001:db8::1:0/112";

pub const AGENT_PORT: u16 = 9999;
pub const API_PORT: u16 = 6443;
pub const PROXMOX_PORT: u16 = 8006;

pub const POD_CIDRS: [&str; 2] = ["10.244.0.0/16", "fd00:244::/48"];

/// A real node's share of [`POD_CIDRS`].
pub fn pod_cidrs(node: u16) -> [String; 2] {
    [format!("10.244.{node}.0/24"), format!("fd00:244:0:{node}::/64")]
}

pub const SERVICE_CIDRS: &str = "10.96.0.0/16,fd00:96::/112";
/// The cluster address of the `kubernetes` Service.
pub const KUBERNETES_SERVICE: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 96, 0, 1));

/// The management addresses of agent `number`, counted from 1.
pub const fn management(number: u16) -> AddressPair {
    OUTSIDE.address_pair(10 + number)
}

/// Outside addresses that are in no pool, for load balancers that ask for one.
pub const fn spare_vip(number: u16) -> AddressPair {
    OUTSIDE.address_pair(0x900 + number)
}

/// How the agents' containers are connected.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Layout {
    /// `eth0` for management, `eth1` on the VNet, `eth2` for the VIPs.
    #[default]
    ThreeNics,
    /// The predecessor's: VIPs share `eth0` with the management address.
    TwoNics,
    /// No VNet: the nodes are on the outside network, at 198.18.100.x.
    Flat,
}

impl Layout {
    /// The nodes' bridge, as Proxmox names it.
    pub fn proxmox_bridge(self) -> &'static str {
        if self == Self::Flat { PROXMOX_BRIDGE } else { PROXMOX_VNET }
    }

    /// A place on the nodes' network.
    pub const fn inside(self, number: u16) -> AddressPair {
        match self {
            Self::Flat => OUTSIDE.address_pair(0x6400 + number),
            _ => VNET.address_pair(number),
        }
    }

    /// Where the nodes' default route leads.
    pub const fn gateway(self) -> AddressPair {
        match self {
            Self::Flat => ROUTER,
            _ => GATEWAY,
        }
    }

    /// The fixed addresses of an agent in a group.
    pub const fn fixed(self, agent: u16) -> AddressPair {
        self.inside(1 + agent)
    }

    pub const fn api_server(self) -> AddressPair {
        self.inside(20)
    }

    /// That of another management cluster, counted from 1.
    pub const fn other_api_server(self, number: u16) -> AddressPair {
        self.inside(20 + number)
    }

    /// Where the etcd of each workload cluster runs.
    pub const fn workload_etcd(self) -> AddressPair {
        self.inside(19)
    }

    /// The first and last address for the VMs of each workload cluster.
    pub fn vm_ranges(self) -> impl Iterator<Item = [AddressPair; 2]> {
        (40..100).step_by(15).map(move |first| [self.inside(first), self.inside(first + 14)])
    }

    pub const fn node(self, number: u16) -> AddressPair {
        self.inside(100 + number)
    }
}
