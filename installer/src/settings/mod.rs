//! The options that describe an installation, and the names and addresses that follow from them.

pub mod complete;
pub mod named;
pub mod options;
pub mod values;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};
use ipnet::{IpAdd, IpNet, Ipv4Net, Ipv6Net};
use pontoon_proto::AddressRange;

use self::named::{BgpPeer, Network, Pool};

/// Each option's value, in the one spelling that the command line gives it. One that may be given several times
/// has a key such as `pool:NAME`.
pub type Options = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Settings {
    pub name: String,
    pub options: Options,
    pub flat: bool,
    pub dhcp: bool,
    pub metrics: bool,
    /// One for each container.
    pub management: Vec<Ipv4Addr>,
    /// The containers' default router, with the prefix of their network.
    pub management_router: Ipv4Net,
    /// The egress address, with the prefix of the outside network.
    pub egress: Ipv4Net,
    pub router: Ipv4Addr,
    pub range: AddressRange,
    /// The outside network, if the installation is flat.
    pub node_network: Ipv4Net,
    pub dns: Vec<Ipv4Addr>,
    /// Each agent's own addresses on the nodes' network. One alone needs none.
    pub fixed: Vec<Vec<IpNet>>,
    pub ipv6: Option<Ipv6>,
    pub pools: Vec<Pool>,
    pub networks: Vec<Network>,
    pub bgp_peers: Vec<BgpPeer>,
}

#[derive(Clone)]
pub struct Ipv6 {
    pub egress: Ipv6Net,
    pub router: Ipv6Addr,
    pub range: Option<AddressRange>,
    /// The nodes' gateway, with the prefix of their network. A flat installation has none.
    pub gateway: Option<Ipv6Net>,
}

/// Addresses that an installation takes on a bridge.
#[derive(Clone, PartialEq)]
pub struct Taken {
    pub bridge: String,
    pub option: String,
    pub range: AddressRange,
}

pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

pub fn list<T: FromStr<Err: Display>>(options: &Options, key: &str) -> Result<Vec<T>> {
    let parse = |item: &str| item.parse().map_err(|error| anyhow!("--{key} is not valid: {error}"));
    items(options.get(key).map_or("", String::as_str)).map(parse).collect()
}

fn optional<T: FromStr<Err: Display>>(options: &Options, key: &str) -> Result<Option<T>> {
    Ok(list(options, key)?.into_iter().next())
}

fn required<T: FromStr<Err: Display>>(options: &Options, key: &str) -> Result<T> {
    optional(options, key)?.with_context(|| format!("--{key} is missing"))
}

fn all_named<T: FromStr<Err = anyhow::Error>>(options: &Options, kind: &str) -> Result<Vec<T>> {
    let is_of_kind = |key: &str| key.split_once(':').is_some_and(|(its, _)| its == kind);
    options.iter().filter(|(key, _)| is_of_kind(key)).map(|(_, value)| value.parse()).collect()
}

pub fn single(address: impl Into<IpAddr>) -> AddressRange {
    IpNet::from(address.into()).into()
}

impl Settings {
    pub fn recorded(name: &str, options: &Options) -> Result<Self> {
        Self::parse(name, options.clone()).with_context(|| format!("the record of {name} is damaged"))
    }

    /// The defaults must have been filled in.
    pub fn parse(name: &str, options: Options) -> Result<Self> {
        let [flat, dhcp, metrics] = ["flat", "dhcp", "metrics"].map(|key| options.contains_key(key));
        let (egress, router): (Ipv4Net, _) = (required(&options, "egress")?, required(&options, "router")?);
        let ipv6 = match optional(&options, "egress6")? {
            Some(egress) => {
                let first =
                    |subnet: Ipv6Net| Ipv6Net::new(subnet.network().saturating_add(1), subnet.prefix_len());
                let gateway = optional(&options, "subnet6")?.map(first).transpose()?;
                Some(Ipv6 {
                    egress,
                    router: required(&options, "router6")?,
                    range: optional(&options, "range6")?,
                    gateway,
                })
            }
            None => None,
        };
        let mut settings = Self {
            name: name.into(),
            flat,
            dhcp,
            metrics,
            management: list(&options, "management")?,
            management_router: optional(&options, "management-router")?
                .unwrap_or(Ipv4Net::new(router, egress.prefix_len())?),
            egress,
            router,
            range: required(&options, "range")?,
            node_network: if flat { egress.trunc() } else { required(&options, "subnet")? },
            dns: list(&options, "dns")?,
            fixed: Vec::new(),
            ipv6,
            pools: all_named(&options, "pool")?,
            networks: all_named(&options, "network")?,
            bgp_peers: all_named(&options, "bgp-peer")?,
            options,
        };
        anyhow::ensure!(
            (1..=2).contains(&settings.management.len()),
            "--management takes one address, or two for a pair"
        );
        if settings.is_pair() {
            settings.fixed = vec![settings.fixed_of(0)?, settings.fixed_of(1)?];
        }
        Ok(settings)
    }

    fn fixed_of(&self, index: u8) -> Result<Vec<IpNet>> {
        let given = |key| {
            let address = list::<IpAddr>(&self.options, key)?.get(usize::from(index)).copied();
            address.with_context(|| format!("--{key} is missing"))
        };
        let v4 = if self.flat { given("fixed")? } else { self.nth(2 + u32::from(index)).into() };
        let mut fixed = vec![IpNet::new(v4, self.node_network.prefix_len())?];
        match &self.ipv6 {
            Some(ipv6) if self.flat => fixed.push(IpNet::new(given("fixed6")?, ipv6.egress.prefix_len())?),
            Some(Ipv6 { gateway: Some(gateway), .. }) => {
                fixed.push(IpNet::new(
                    gateway.addr().saturating_add(1 + u128::from(index)).into(),
                    gateway.prefix_len(),
                )?);
            }
            _ => {}
        }
        Ok(fixed)
    }

    /// Empty if the option is not set.
    pub fn text(&self, key: &str) -> &str {
        self.options.get(key).map_or("", String::as_str)
    }

    pub fn has(&self, key: &str) -> bool {
        self.options.contains_key(key)
    }

    pub fn items(&self, key: &str) -> Vec<&str> {
        items(self.text(key)).collect()
    }

    pub fn is_pair(&self) -> bool {
        self.management.len() == 2
    }

    pub fn member(&self, index: usize) -> String {
        format!("{}-lb{}", self.name, index + 1)
    }

    /// The containers' names.
    pub fn members(&self) -> Vec<String> {
        (0..self.management.len()).map(|index| self.member(index)).collect()
    }

    fn first_of(&self, keys: [&str; 2]) -> &str {
        keys.into_iter().find_map(|key| self.options.get(key)).map_or("", String::as_str)
    }

    pub fn management_bridge(&self) -> &str {
        self.first_of(["management-bridge", "bridge"])
    }

    /// Empty if there is no peer link.
    pub fn peer_bridge(&self) -> &str {
        self.first_of(["peer-bridge", "peer-vnet"])
    }

    pub fn lacks_peer_link(&self) -> bool {
        self.is_pair() && self.peer_bridge().is_empty()
    }

    /// The nodes' and the peer link's, as far as it has them.
    pub fn vnets(&self) -> Vec<&str> {
        ["vnet", "peer-vnet"]
            .into_iter()
            .filter_map(|key| self.options.get(key))
            .map(String::as_str)
            .collect()
    }

    pub fn node_bridge(&self) -> &str {
        self.text(if self.flat { "bridge" } else { "vnet" })
    }

    /// The address of the nodes' network that lies `offset` after its start.
    pub fn nth(&self, offset: u32) -> Ipv4Addr {
        self.node_network.network().saturating_add(offset)
    }

    pub fn gateway(&self) -> Ipv4Addr {
        if self.flat { self.router } else { self.nth(1) }
    }

    /// An address with the prefix of the nodes' network.
    pub fn inside(&self, address: Ipv4Addr) -> String {
        format!("{address}/{}", self.node_network.prefix_len())
    }

    pub fn dnsmasq(&self) -> Vec<Ipv4Addr> {
        (4..).zip(&self.management).filter(|_| self.dhcp).map(|(offset, _)| self.nth(offset)).collect()
    }

    pub fn node_dns(&self) -> Vec<Ipv4Addr> {
        if self.dhcp { self.dnsmasq() } else { self.dns.clone() }
    }

    /// The first and last address for nodes that are built by hand, for Cluster API and for DHCP.
    pub fn node_ranges(&self) -> [(Ipv4Addr, Ipv4Addr); 3] {
        let quarter = (self.node_network.hostmask().to_bits() / 4 + 1).max(16);
        let bounds =
            [(10, quarter - 1), (quarter, 3 * quarter - 1), (3 * quarter, 3 * quarter + (quarter - 2))];
        bounds.map(|(first, last)| (self.nth(first), self.nth(last)))
    }

    /// All that it takes on the networks that it shares with others, and its own addresses on the nodes'.
    pub fn taken(&self) -> Vec<Taken> {
        let mut all = Vec::new();
        let mut take = |bridge: &str, option: &str, range| {
            all.push(Taken { bridge: bridge.into(), option: format!("--{option}"), range })
        };
        let outside = self.text("bridge");
        take(outside, "egress", single(self.egress.addr()));
        self.management
            .iter()
            .for_each(|address| take(self.management_bridge(), "management", single(*address)));
        for address in self.fixed.iter().flatten() {
            take(self.node_bridge(), if self.flat { "fixed" } else { "subnet" }, single(address.addr()));
        }
        take(outside, "range", self.range);
        for range in list(&self.options, "node-range").unwrap_or_default() {
            take(outside, "node-range", range);
        }
        if let Some(ipv6) = &self.ipv6 {
            take(outside, "egress6", single(ipv6.egress.addr()));
            ipv6.range.into_iter().for_each(|range| take(outside, "range6", range));
        }
        for address in self.dnsmasq().into_iter().chain((!self.flat).then(|| self.gateway())) {
            take(self.node_bridge(), "subnet", single(address));
        }
        for network in &self.networks {
            network
                .addresses
                .iter()
                .for_each(|address| take(&network.link(outside), "network", single(address.addr())));
        }
        for pool in &self.pools {
            let bridge =
                match self.networks.iter().find(|network| Some(&network.name) == pool.network.as_ref()) {
                    _ if pool.routed => String::new(),
                    Some(network) => network.link(outside),
                    None if pool.network.as_deref() == Some(pontoon_proto::INTERNAL) => {
                        self.node_bridge().into()
                    }
                    None if pool.network.as_deref().is_none_or(|name| name == pontoon_proto::OUTSIDE) => {
                        outside.into()
                    }
                    None => String::new(),
                };
            pool.addresses.iter().for_each(|range| take(&bridge, "pool", *range));
        }
        all
    }
}
