//! Each path that is tested, with the likely cause if it is broken.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::Ipv4Net;

use super::connection::{Connection, Listener};
use super::findings::Skipped;
use super::load_balancers::{self, LoadBalancers};
use super::namespace::{Bridge, Namespace};
use crate::guests::guests;
use crate::host::Host;
use crate::installation::Installation;
use crate::probe;
use crate::settings::Settings;

/// The places in `--subnet` that neither the agents nor the nodes get.
const SPARE: std::ops::RangeInclusive<u32> = 6..=9;
/// The kernel copies new connections to the standby in batches, up to two seconds apart.
const SYNC_TIME: Duration = Duration::from_secs(3);
const MTU_REMEDY: &str = "Make `mtu` in lbmanager.yaml that of the VNet, and check that the hosts' network carries the \
                          VNet's packets, which VXLAN makes 50 bytes larger";

/// A namespace that stands for a node. On a VNet, there is also an address for one on another host.
pub fn node_namespace(
    installation: &Installation,
    load_balancers: Option<&LoadBalancers>,
) -> Result<(Namespace, Option<Ipv4Net>)> {
    let settings = &installation.settings;
    let bridge = local_bridge(installation, settings.node_bridge())?;
    let with_prefix = |address| Ipv4Net::new(address, settings.node_network.prefix_len());
    if settings.flat {
        let address = load_balancers.context("no agent answers")?.reserve(load_balancers::NODE)?;
        return Ok((Namespace::attach(&bridge, with_prefix(address)?)?, None));
    }
    let [own, other, ..] = free_spare_addresses(installation)?[..] else {
        let (first, last) = (settings.nth(*SPARE.start()), settings.nth(*SPARE.end()));
        bail!(Skipped(format!("the test needs two free addresses from {first} to {last}")));
    };
    let node = Namespace::attach(&bridge, with_prefix(own)?)?;
    node.set_gateway(settings.gateway())?;
    Ok((node, Some(with_prefix(other)?)))
}

fn local_bridge(installation: &Installation, name: &str) -> Result<Bridge> {
    Bridge::on(&installation.cluster.local, name).map_err(|error| match error.downcast() {
        Ok(Skipped(cause)) => {
            Skipped(format!("{cause}: run `setup-proxmox --check` on a host that has")).into()
        }
        Err(error) => error,
    })
}

/// Without those that a pool, a guest or this host has, and those for which anything answers.
fn free_spare_addresses(installation: &Installation) -> Result<Vec<Ipv4Addr>> {
    let settings = &installation.settings;
    let (vnet, taken) = (settings.node_bridge(), settings.taken());
    let mut used = Vec::from_iter(
        guests()?.iter().filter(|guest| guest.is_on(vnet)).flat_map(|guest| guest.addresses()),
    );
    used.extend(installation.cluster.local.networks_on(vnet)?.iter().map(|own| IpAddr::from(own.addr())));
    let is_free =
        |address: IpAddr| !used.contains(&address) && !taken.iter().any(|it| it.range.contains(address));
    let mut free =
        Vec::from_iter(SPARE.map(|offset| settings.nth(offset)).filter(|address| is_free((*address).into())));
    let answering = probe::ask(vnet, &Vec::from_iter(free.iter().map(|address| IpAddr::from(*address))))?;
    free.retain(|address| !answering.contains_key(&(*address).into()));
    Ok(free)
}

pub fn between_hosts(
    installation: &Installation,
    node: &Namespace,
    host: &Host,
    address: Ipv4Net,
) -> Result<String> {
    ensure!(host.online, Skipped(format!("{} is offline", host.name)));
    let (bridge, local) =
        (Bridge::on(host, installation.settings.node_bridge())?, &installation.cluster.local.name);
    let Bridge { name: vnet, mtu } = &bridge;
    ensure!(
        *mtu == node.mtu,
        "{vnet} has the MTU {} on {local}, and {mtu} on {}. Set the zone's MTU, and apply the SDN configuration",
        node.mtu,
        host.name
    );
    match bridge.largest_packet_from(host, address, node.address)? {
        0 => bail!(
            "no packet passes. For a VXLAN zone, check that both hosts are among its peers, and that no firewall between \
             them drops its UDP port, usually 4789. For a VLAN zone, check that the switches carry its tag"
        ),
        largest if largest < *mtu => bail!(
            "packets of more than {largest} bytes are lost, although {vnet} has the MTU {mtu}. Raise the MTU of the \
             network between the hosts by {}. Or lower the zone's MTU, and `mtu` in lbmanager.yaml, to {largest}",
            mtu - largest
        ),
        _ => Ok(format!("packets of {mtu} bytes pass")),
    }
}

/// A client on the outside network, a node, and a VIP that leads to the node.
pub struct Ends<'a> {
    settings: &'a Settings,
    node: &'a Namespace,
    client: Namespace,
    on_node: Listener,
    on_client: Listener,
    vip: SocketAddrV4,
}

impl<'a> Ends<'a> {
    pub fn new(
        installation: &'a Installation,
        load_balancers: &LoadBalancers,
        node: &'a Namespace,
    ) -> Result<Self> {
        let settings = &installation.settings;
        let bridge = local_bridge(installation, settings.text("bridge"))?;
        let address = load_balancers.reserve(load_balancers::CLIENT)?;
        let client = Namespace::attach(&bridge, Ipv4Net::new(address, settings.egress.prefix_len())?)?;
        let (on_node, on_client) = (Listener::open(node)?, Listener::open(&client)?);
        let vip = load_balancers.expose(on_node.address, client.address)?;
        Ok(Self { settings, node, client, on_node, on_client, vip })
    }

    fn inbound(&self) -> Result<Connection> {
        let (vip, outside, nodes) =
            (self.vip.ip(), self.settings.text("bridge"), self.settings.node_bridge());
        let connection = Connection::open(&self.client, self.vip, &self.on_node).map_err(|error| {
            let bridges = if outside == nodes { outside.to_owned() } else { format!("{outside} and {nodes}") };
            anyhow!(
                "cannot connect to {vip}: {error:#}. Check that this host and the active agent's reach each other on \
                 {bridges}, and that the container's network devices have no firewall"
            )
        })?;
        let (source, client) = (connection.source, self.client.address);
        ensure!(
            self.settings.flat || source == client,
            "the node sees the client {client} as {source}. Remove the NAT rule of this host that covers {nodes}"
        );
        let remedy = if self.settings.flat {
            "Give the outside network one MTU on all hosts and switches"
        } else {
            MTU_REMEDY
        };
        connection
            .exchange()
            .map_err(|error| anyhow!("a connection to {vip} carries no full packets: {error:#}. {remedy}"))?;
        Ok(connection)
    }

    pub fn through_vip(&self) -> Result<String> {
        self.inbound()
            .map(|_| format!("{} reached {} by {}", self.client.address, self.node.address, self.vip.ip()))
    }

    fn egress_mtu(&self) -> u32 {
        self.node.mtu.min(self.client.mtu)
    }

    fn outbound(&self) -> Result<Connection> {
        let (gateway, egress, client) =
            (self.settings.gateway(), self.settings.egress.addr(), self.client.address);
        let (vnet, mtu) = (self.settings.node_bridge(), self.egress_mtu());
        let connection = Connection::open(self.node, self.on_client.address, &self.on_client).map_err(|error| {
            anyhow!(
                "cannot connect to {client} through {gateway}: {error:#}. Check that this host and the active agent's \
                 reach each other on {vnet}, and that no other host has {gateway} or {egress}"
            )
        })?;
        ensure!(
            connection.source == egress,
            "the connection comes from {}, and not from {egress}. Only the agent may have {gateway}: remove the \
             gateway and SNAT from the VNet's subnet",
            connection.source
        );
        let largest = self.node.largest_packet(client, mtu)?;
        ensure!(largest > 0, "TCP passes, but a ping does not. Remove the firewall rule that drops ICMP");
        ensure!(
            largest == mtu,
            "packets of more than {largest} bytes are lost, although the MTU is {mtu}. {MTU_REMEDY}"
        );
        connection
            .exchange()
            .map_err(|error| anyhow!("a connection carries no full packets: {error:#}. {MTU_REMEDY}"))?;
        Ok(connection)
    }

    pub fn through_gateway(&self) -> Result<String> {
        self.outbound().map(|connection| {
            format!("packets of {} bytes leave from {}", self.egress_mtu(), connection.source)
        })
    }

    /// One connection of each kind that the agent carries.
    fn connections(&self) -> Result<Vec<Connection>> {
        std::iter::once(self.inbound()).chain((!self.settings.flat).then(|| self.outbound())).collect()
    }

    pub fn through_failover(&self, load_balancers: &LoadBalancers) -> Result<String> {
        ensure!(
            !load_balancers.has_others()?,
            Skipped("the agents are in use, so try `lbctl failover` when it suits you".into())
        );
        let held = self.connections()?;
        std::thread::sleep(SYNC_TIME);
        let successor = load_balancers.fail_over()?;
        let outcome = self.connections().with_context(|| format!("{successor} has taken over, but does not serve")).and_then(|_| {
            held.iter().try_for_each(Connection::exchange).map_err(|error| {
                anyhow!(
                    "{successor} has taken over, but an open connection was lost: {error:#}. Check that the hosts reach \
                     each other on {}, and have net.netfilter.nf_conntrack_tcp_be_liberal=1",
                    self.settings.peer_bridge()
                )
            })
        });
        if let Err(error) = outcome {
            // The first agent is known to work.
            let back = load_balancers.fail_over().map(|first| format!("{first} is active again"));
            bail!("{error:#}. {}", back.unwrap_or_else(|error| format!("{error:#}")));
        }
        Ok(format!("{successor} has taken over, and no connection was lost"))
    }
}
