//! The `lbmanager.yaml` that the settings call for.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Result, anyhow};
use ipnet::IpNet;
use lbagent_config::{Config, DEFAULT_PATH};
use pontoon_proto::DEFAULT_PORT;
use serde_json::{Value, json};

use super::edit;
use crate::containers::{Container, OUTSIDE_NIC, PEER_NIC, VNET_NIC};
use crate::installation::Installation;
use crate::settings::{Settings, list};

const METRICS_PORT: u16 = 9100;
const IPV6_POOL: &str = "default-ipv6";
const HEADER: &str = "# After a change, run `systemctl reload lbagent`, on every agent.\n";

/// `None` until the VNet is made.
pub fn node_mtu(installation: &Installation, container: &Container) -> Result<Option<u32>> {
    Ok(container.host.links()?.get(installation.settings.node_bridge()).map(|link| link.mtu))
}

fn one_or_list(items: impl IntoIterator<Item = impl ToString>) -> Value {
    match &Vec::from_iter(items.into_iter().map(|item| item.to_string()))[..] {
        [only] => json!(only),
        all => json!(all),
    }
}

fn load_balancer(settings: &Settings, mtu: Option<u32>) -> Value {
    let ipv6 = settings.ipv6.as_ref();
    let gateways =
        [Some(settings.inside(settings.gateway())), ipv6.and_then(|it| Some(it.gateway?.to_string()))];
    let networks = settings.networks.iter().map(|network| {
        json!({
            "name": network.name,
            "interface": network.device.map(|number| format!("eth{number}")),
            "vlan": network.vlan,
            "cidr": network.addresses.iter().find(|it| it.addr().is_ipv4()),
            "cidr6": network.addresses.iter().find(|it| it.addr().is_ipv6()),
            "router": one_or_list(&network.routers),
        })
    });
    let pools = settings.pools.iter().map(|pool| {
        json!({"name": pool.name, "addresses": pool.addresses, "network": pool.network, "routed": pool.routed.then_some(true), "auto": pool.auto})
    });
    let ipv6_pool =
        ipv6.and_then(|it| it.range).map(|range| json!({"name": IPV6_POOL, "addresses": [range]}));
    json!({
        "mode": settings.flat.then_some("flat"),
        "externalInterface": OUTSIDE_NIC,
        "internalInterface": (!settings.flat).then_some(VNET_NIC),
        "router": one_or_list([IpAddr::from(settings.router)].into_iter().chain(ipv6.map(|it| it.router.into()))),
        "gateway": (!settings.flat).then(|| one_or_list(gateways.into_iter().flatten())),
        "mtu": mtu.filter(|_| !settings.flat),
        "adminSources": settings.items("admin-sources"),
        "networks": Vec::from_iter(networks),
        "ipam": {
            "cidr": settings.egress,
            "cidr6": ipv6.map(|it| it.egress),
            "dynamicRange": {"startAt": settings.range.first(), "endAt": settings.range.last()},
            "pools": Vec::from_iter(ipv6_pool.into_iter().chain(pools)),
        },
    })
}

fn bgp(settings: &Settings) -> Option<Value> {
    let peers = settings.bgp_peers.iter().map(|peer| {
        // BIRD runs beside the management address.
        let is_on_link = IpNet::from(settings.management_router).contains(&peer.address);
        json!({"address": peer.address, "asn": peer.asn, "network": peer.network, "multihop": (!is_on_link).then_some(true), "bfd": peer.bfd.then_some(true)})
    });
    let asn = list::<u32>(&settings.options, "bgp-asn").ok()?.pop();
    (!settings.bgp_peers.is_empty()).then(|| json!({"asn": asn, "peers": Vec::from_iter(peers)}))
}

fn group(settings: &Settings, index: usize) -> Option<Value> {
    let router_id = list::<u8>(&settings.options, "router-id").ok()?.pop().filter(|_| settings.is_pair())?;
    let has_link = !settings.lacks_peer_link();
    let members =
        settings.management.iter().zip(&settings.fixed).enumerate().map(|(index, (address, fixed))| {
            json!({
                "name": settings.member(index),
                "address": SocketAddr::from((*address, DEFAULT_PORT)),
                "fixed": one_or_list(fixed),
                // keepalived puts .1 and .2 of this block on the active agent.
                "peerAddress": has_link.then(|| format!("169.254.{router_id}.{}/30", index + 5)),
            })
        });
    Some(
        json!({"name": settings.member(index), "routerId": router_id, "peerInterface": has_link.then_some(PEER_NIC), "members": Vec::from_iter(members)}),
    )
}

fn drop_empty(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_empty),
        Value::Object(fields) => {
            fields.values_mut().for_each(drop_empty);
            fields.retain(|_, value| !edit::is_empty(value));
        }
        _ => {}
    }
}

/// The keys for one of the containers.
pub fn tree(settings: &Settings, index: usize, mtu: Option<u32>) -> Value {
    let listen = settings
        .management
        .get(index)
        .filter(|_| settings.metrics)
        .map(|address| SocketAddr::from((*address, METRICS_PORT)));
    let mut tree = json!({"metrics": {"listen": listen}, "loadbalancer": load_balancer(settings, mtu), "bgp": bgp(settings), "group": group(settings, index)});
    drop_empty(&mut tree);
    tree
}

pub fn text(settings: &Settings, index: usize, mtu: Option<u32>) -> Result<String> {
    Ok(format!("{HEADER}{}", serde_saphyr::to_string(&tree(settings, index, mtu))?))
}

/// A group's files must agree, and the peer's may have been edited since it was written.
pub fn from_peer(settings: &Settings, text: &str, peer: usize, index: usize) -> Result<String> {
    let config = validate(text)?;
    let (mut theirs, mut ours) = (
        json!({"group": {"name": settings.member(peer)}}),
        json!({"group": {"name": settings.member(index)}}),
    );
    let (their_address, our_address) = (settings.management[peer], settings.management[index]);
    if let Some(listen) = config.metrics.filter(|listen| listen.ip() == their_address) {
        ours["metrics"] = json!({"listen": SocketAddr::from((our_address, listen.port()))});
    }
    if config.grpc.listen.ip() == their_address {
        ours["grpc"] = json!({"listen": our_address});
    }
    if let Some(router_id) = config.bgp.and_then(|bgp| bgp.router_id) {
        (theirs["bgp"], ours["bgp"]) = (json!({"routerId": router_id}), json!({"routerId": our_address}));
    }
    edit::apply(text, &theirs, &ours)
}

/// By the agent's own rules.
pub fn validate(text: &str) -> Result<Config> {
    Config::parse(text, Path::new(DEFAULT_PATH))
        .map_err(|errors| anyhow!("the agent would refuse these settings:\n{errors}"))
}
