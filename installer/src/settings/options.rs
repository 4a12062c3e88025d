//! Every option that describes an installation.

use anyhow::Result;
use pontoon_proto::Family;

use super::named::{BgpPeer, Network, Pool};
use super::values::{self, address, number, path, plain, sdn_id};

type Check = fn(&str) -> Result<String>;

#[derive(Clone, Copy)]
pub enum Kind {
    Switch,
    One(Check),
    /// Items separated by commas.
    List(Check),
    /// It may be given several times. The check returns the name that tells them apart.
    Named(Check),
}

/// What a later run may do with an option.
#[derive(Clone, Copy, PartialEq)]
pub enum Later {
    /// It is built into what has been made.
    Keep,
    /// It may be given if it has no value yet.
    Add,
    Change,
    /// It may also be taken away, by `--without`.
    Remove,
}

pub struct Definition {
    pub key: &'static str,
    pub value: &'static str,
    pub kind: Kind,
    pub later: Later,
    pub help: &'static str,
}

const fn option(
    key: &'static str,
    value: &'static str,
    kind: Kind,
    later: Later,
    help: &'static str,
) -> Definition {
    Definition { key, value, kind, later, help }
}

use Kind::{List, Named, One, Switch};
use Later::{Add, Change, Keep, Remove};

#[rustfmt::skip]
pub const GROUPS: [(&str, &[Definition]); 7] = [
    ("Free addresses", &[
        option("egress", "ADDRESS[/PREFIX]", One(values::address_and_optional_prefix), Keep,
            "The outside address that the nodes' outgoing connections come from"),
        option("management", "ADDRESS[,ADDRESS]", List(address), Change,
            "The container's own address. Give two for a failover pair"),
        option("range", "FIRST-LAST", One(|text| values::range(text, Family::V4)), Change,
            "The outside addresses to give to Services and API servers"),
        option("subnet", "CIDR", One(|text| values::subnet(text, Family::V4, 8..=26)), Keep,
            "A new private network for the nodes, /26 or larger. Omit it with --flat"),
    ]),
    ("Features", &[
        option("hosts", "HOST[,HOST]", List(plain), Change,
            "The Proxmox hosts for new containers [default: this host, then the next]"),
        option("flat", "", Switch, Keep, "Put the nodes on the outside network instead of a private VNet"),
        option("dhcp", "", Switch, Keep, "Serve DHCP and DNS on the VNet, with dnsmasq"),
        option("metrics", "", Switch, Remove, "Serve Prometheus metrics on port 9100 of the management addresses"),
        option("admin-sources", "CIDR[,...]", List(values::block), Remove,
            "Outside address ranges that may connect to the nodes"),
        option("pool", "POOL", Named(|text| Ok(text.parse::<Pool>()?.name)), Remove,
            "Another address pool, as NAME,addresses=FIRST-LAST[+...][,network=NAME][,routed=1][,auto=0]"),
        option("network", "NETWORK", Named(|text| Ok(text.parse::<Network>()?.name)), Remove,
            "Another outside network, as NAME,cidr=ADDRESS/PREFIX,router=ADDRESS with vlan=TAG, bridge=NAME or both"),
        option("bgp-asn", "N", One(|text| number(text, 1..=u32::MAX)), Change, "The agents' AS number"),
        option("bgp-peer", "PEER", Named(|text| Ok(text.parse::<BgpPeer>()?.address.to_string())), Remove,
            "A router to announce routed pools to, as ADDRESS,asn=N[,network=NAME][,bfd=1]"),
    ]),
    ("Cluster API", &[
        option("template", "", Switch, Add, "Make a VM template on every host, from Debian's cloud image"),
        option("template-url", "URL", One(values::image_url), Change, "Make the VM template from this cloud image instead"),
        option("template-checksum", "ALGORITHM:HEX", One(values::checksum), Change, "The checksum of that image"),
        option("ssh-keys", "FILE", One(path), Change,
            "The public keys that may log in to the nodes [default: /root/.ssh/authorized_keys]"),
        option("node-range", "FIRST-LAST", One(|text| values::range(text, Family::V4)), Change,
            "Free outside addresses for the nodes, which Cluster API needs with --flat"),
    ]),
    ("Network", &[
        option("bridge", "NAME", One(plain), Keep, "The bridge of the outside network [default: vmbr0]"),
        option("router", "ADDRESS", One(address), Keep, "The outside network's router [default: this host's]"),
        option("management-bridge", "NAME", One(plain), Keep, "The bridge of the management addresses [default: --bridge]"),
        option("management-router", "ADDRESS[/PREFIX]", One(values::address_and_optional_prefix), Keep,
            "The router on that bridge [default: this host's]"),
        option("dns", "ADDRESS[,...]", List(address), Keep, "DNS servers [default: this host's]"),
        option("zone", "ID", One(sdn_id), Add, "The SDN zone to create or reuse [default: --name, cut to 8 characters]"),
        option("vnet", "ID", One(sdn_id), Keep, "The VNet to create or reuse [default: --name, cut to 8 characters]"),
        option("tag", "N[,N]", List(|text| number(text, 1..=16_777_215)), Add,
            "The VLAN or VXLAN ID of the VNet, and then that of a pair's peer link"),
    ]),
    ("A pair", &[
        option("peer-bridge", "NAME", One(plain), Add, "An existing bridge for the peer link [default: a new VNet]"),
        option("fixed", "ADDRESS,ADDRESS", List(address), Add, "Two more free outside addresses, which a pair needs with --flat"),
        option("router-id", "N", One(|text| number(text, 1..=254)), Add, "The VRRP router ID [default: the first free from 51]"),
    ]),
    ("IPv6", &[
        option("egress6", "ADDRESS/PREFIX", One(values::address6_and_prefix), Add, "As --egress"),
        option("router6", "ADDRESS", One(values::address6), Change, "As --router"),
        option("range6", "FIRST-LAST", One(|text| values::range(text, Family::V6)), Change, "As --range"),
        option("subnet6", "CIDR", One(|text| values::subnet(text, Family::V6, 48..=112)), Add, "As --subnet, from /48 to /112"),
        option("fixed6", "ADDRESS,ADDRESS", List(values::address6), Add, "As --fixed"),
    ]),
    ("Proxmox", &[
        option("storage", "ID", One(plain), Keep, "The storage to create or reuse for ISOs and cloud images [default: pontoon-NAME]"),
        option("disk-storage", "ID", One(plain), Change,
            "The storage for the disks of the containers and the VM template [default: the one with most free space]"),
        option("os-template", "VOLUME", One(values::os_template), Change,
            "The Debian template for new containers [default: download Proxmox's]"),
        option("vmid", "N[,N]", List(|text| number(text, 100..=999_999_999)), Change, "The containers' VMIDs [default: the next free]"),
        option("proxmox-url", "URL[,...]", List(values::api_url), Change, "The URLs of the Proxmox API [default: every host's address]"),
        option("proxmox-ca", "FILE", One(path), Change, "The CA that signed Proxmox's certificate, if you have replaced that certificate"),
        option("output", "DIR", One(path), Change, "The folder for the credential files [default: /root/pontoon/NAME]"),
    ]),
];

pub fn all() -> impl Iterator<Item = &'static Definition> {
    GROUPS.iter().flat_map(|(_, group)| *group)
}

/// `key` is one of [`super::Options`].
pub fn definition(key: &str) -> Option<&'static Definition> {
    all().find(|definition| key.split(':').next() == Some(definition.key))
}

impl Definition {
    /// The key and the value under which a text from the command line is recorded.
    pub fn read(&self, text: &str) -> Result<(String, String)> {
        anyhow::ensure!(super::items(text).next().is_some(), "it is empty");
        Ok(match self.kind {
            Switch => (self.key.into(), "yes".into()),
            One(check) => (self.key.into(), check(text.trim())?),
            List(check) => {
                (self.key.into(), super::items(text).map(check).collect::<Result<Vec<_>>>()?.join(","))
            }
            Named(check) => {
                (format!("{}:{}", self.key, check(text)?), Vec::from_iter(super::items(text)).join(","))
            }
        })
    }
}
