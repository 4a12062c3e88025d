//! The options that may be given several times. Each is a property string, as Proxmox's own options are.

use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use pontoon_proto::AddressRange;
use pontoon_proxmox::Properties;

use super::values::plain;

#[derive(Clone, PartialEq)]
pub struct Pool {
    pub name: String,
    pub addresses: Vec<AddressRange>,
    pub network: Option<String>,
    pub routed: bool,
    pub auto: Option<bool>,
}

/// An additional outside network.
#[derive(Clone, PartialEq)]
pub struct Network {
    pub name: String,
    /// Without one, it is a VLAN of the outside bridge.
    pub bridge: Option<String>,
    /// The N of the containers' `netN` on that bridge, which the installer chooses.
    pub device: Option<u8>,
    pub vlan: Option<u16>,
    pub addresses: Vec<IpNet>,
    pub routers: Vec<IpAddr>,
}

#[derive(Clone, PartialEq)]
pub struct BgpPeer {
    pub address: IpAddr,
    pub asn: u32,
    pub network: Option<String>,
    pub bfd: bool,
}

struct Fields(Properties);

impl Fields {
    fn parse(text: &str, keys: &[&str]) -> Result<(String, Self)> {
        let (name, rest) = text.split_once(',').unwrap_or((text, ""));
        ensure!(!name.contains('='), "start with its name, and a comma");
        let properties = Properties::parse(rest);
        if let Some(bare) = super::items(rest).find(|part| !part.contains('=')) {
            bail!("`{bare}` lacks a key: write KEY=VALUE, and separate the items of a list by +");
        }
        for (key, _) in properties.pairs() {
            ensure!(keys.contains(&key), "`{key}` is unknown: see --help");
            ensure!(
                properties.pairs().filter(|(other, _)| *other == key).count() == 1,
                "`{key}` stands twice: separate the items of a list by +"
            );
        }
        Ok((name.trim().into(), Self(properties)))
    }

    fn list<T: FromStr<Err: std::fmt::Display>>(&self, key: &str) -> Result<Vec<T>> {
        let items = self.0.get(key).into_iter().flat_map(|list| list.split('+'));
        items.map(|item| item.trim().parse().map_err(|error| anyhow!("{key}: {error}"))).collect()
    }

    fn one<T: FromStr<Err: std::fmt::Display>>(&self, key: &str) -> Result<Option<T>> {
        self.0.get(key).map(|value| value.parse().map_err(|error| anyhow!("{key}: {error}"))).transpose()
    }

    fn name(&self, key: &str) -> Result<Option<String>> {
        self.0.get(key).map(|name| plain(name).with_context(|| key.to_owned())).transpose()
    }

    fn flag(&self, key: &str) -> Result<Option<bool>> {
        match self.0.get(key) {
            None => Ok(None),
            Some("1" | "true" | "yes") => Ok(Some(true)),
            Some("0" | "false" | "no") => Ok(Some(false)),
            Some(_) => bail!("{key} must be 1 or 0"),
        }
    }
}

impl FromStr for Pool {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, fields) = Fields::parse(text, &["addresses", "network", "routed", "auto"])?;
        let addresses = fields.list("addresses")?;
        ensure!(!addresses.is_empty(), "it needs addresses=FIRST-LAST");
        let routed = fields.flag("routed")?.unwrap_or(false);
        Ok(Self {
            name: plain(&name)?,
            addresses,
            network: fields.name("network")?,
            routed,
            auto: fields.flag("auto")?,
        })
    }
}

impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, fields) = Fields::parse(text, &["bridge", "device", "vlan", "cidr", "router"])?;
        let network = Self {
            name: plain(&name)?,
            bridge: fields.name("bridge")?,
            device: fields.one("device")?,
            vlan: fields.one("vlan")?,
            addresses: fields.list("cidr")?,
            routers: fields.list("router")?,
        };
        ensure!(network.bridge.is_some() || network.vlan.is_some(), "it needs vlan=TAG or bridge=NAME");
        ensure!(
            !network.addresses.is_empty() && !network.routers.is_empty(),
            "it needs cidr=ADDRESS/PREFIX and router=ADDRESS"
        );
        let v4 = network.addresses.iter().filter(|address| address.addr().is_ipv4()).count();
        ensure!(v4 <= 1 && network.addresses.len() - v4 <= 1, "cidr takes one address of each family");
        Ok(network)
    }
}

impl Network {
    /// The name that a host's interface on it would have.
    pub fn link(&self, outside_bridge: &str) -> String {
        let bridge = self.bridge.as_deref().unwrap_or(outside_bridge);
        self.vlan.map_or(bridge.into(), |vlan| format!("{bridge}.{vlan}"))
    }
}

impl FromStr for BgpPeer {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (address, fields) = Fields::parse(text, &["asn", "network", "bfd"])?;
        Ok(Self {
            address: address.parse().context("start with the router's address")?,
            asn: fields.one("asn")?.context("it needs asn=NUMBER")?,
            network: fields.name("network")?,
            bfd: fields.flag("bfd")?.unwrap_or(false),
        })
    }
}
