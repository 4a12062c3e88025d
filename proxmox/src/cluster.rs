//! Calls about the cluster and its hosts: quorum, VMIDs, privileges, pools, HA and networks.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Instant;

use reqwest::Method;
use serde_json::Value;

use crate::error::{Error, ErrorKind, Result};
use crate::ids::VmId;
use crate::inventory::Inventory;
use crate::request::{Params, Request};
use crate::transport::Client;
use crate::usage::Usage;
use crate::wire;
use crate::wire::Fields;

pub(crate) const ETHERNET_MTU: u32 = 1500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl Version {
    /// The privilege that reading a guest agent's addresses needs.
    pub fn agent_privilege(self) -> &'static str {
        if self.major >= 9 { "VM.GuestAgent.Audit" } else { "VM.Monitor" }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// The cluster as the answering host sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterStatus {
    /// A standalone host has none.
    pub name: Option<String>,
    /// The host is quorate or standalone, so what it says about guests is current.
    pub authoritative: bool,
    pub hosts: Vec<HostStatus>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostStatus {
    pub name: String,
    /// Its number in the cluster, and 0 for a standalone host.
    pub id: u64,
    pub ip: Option<String>,
    pub online: bool,
    /// Whether it is the one that answered.
    pub local: bool,
}

impl ClusterStatus {
    pub fn has_host(&self, name: &str) -> bool {
        self.hosts.iter().any(|host| host.name == name)
    }

    fn read(data: &Value) -> Option<Self> {
        let entries = data.as_array()?;
        let cluster = entries.iter().find(|entry| entry["type"] == "cluster");
        let hosts: Vec<_> = entries.iter().filter(|entry| entry["type"] == "node").collect();
        let standalone = matches!(hosts[..], [only] if only.number("nodeid") == Some(0));
        let host = |entry: &Value| {
            Some(HostStatus {
                name: entry.text("name")?,
                id: entry.number("nodeid").unwrap_or(0),
                ip: entry.text("ip"),
                online: entry.flag("online"),
                local: entry.flag("local"),
            })
        };
        Some(Self {
            name: cluster.and_then(|cluster| cluster.text("name")),
            authoritative: cluster.map_or(standalone, |cluster| cluster.flag("quorate")),
            hosts: hosts.into_iter().map(host).collect::<Option<_>>()?,
        })
    }
}

/// A bridge or an SDN VNet that a NIC can join.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bridge {
    pub name: String,
    pub is_vnet: bool,
    pub vlan_aware: bool,
    /// `None` for a VNet, which has its zone's.
    pub mtu: Option<u32>,
}

impl Client {
    pub async fn inventory(&self) -> Result<Inventory> {
        let sent = Instant::now();
        let observer = self.usage_observer();
        let read = |data: &Value| Some((Inventory::read(data, sent)?, observer.map(|_| Usage::read(data))));
        let taken = self.call(Request::get("/cluster/resources", &[]), read).await;
        if let Some(observer) = observer {
            observer(taken.as_ref().ok().and_then(|(inventory, usage)| Some((inventory, usage.as_ref()?))));
        }
        let (inventory, _) = taken?;
        // To a host that is cut off, all the others look dead.
        let offline = inventory.hosts.iter().filter(|host| host.offline).count();
        if offline * 2 > inventory.hosts.len() {
            self.prefer_another_url();
        } else if inventory.hosts.len() == 1 && self.url_count() > 1 {
            // A member without corosync lists only itself. Asking for the status leaves its URL; a failure is for
            // whoever needs the status to report.
            let _ = self.cluster_status().await;
        }
        Ok(inventory)
    }

    pub async fn version(&self) -> Result<Version> {
        self.call(Request::get("/version", &[]), |data| {
            let version = data.text("version")?;
            let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(str::parse);
            Some(Version { major: numbers.next()?.ok()?, minor: numbers.next()?.ok()? })
        })
        .await
    }

    /// Needs Sys.Audit on `/`. A cluster's member that runs without corosync knows neither the cluster's name nor
    /// its other hosts, so the next URL is asked instead.
    pub async fn cluster_status(&self) -> Result<ClusterStatus> {
        let mut untried = self.url_count();
        loop {
            let status = self.call(Request::get("/cluster/status", &[]), ClusterStatus::read).await?;
            // Such a member answers exactly as a standalone host does.
            let lacks_corosync = status.name.is_none() && self.has_cluster_config().await?;
            if lacks_corosync || !status.authoritative {
                self.prefer_another_url();
            }
            if !lacks_corosync {
                return Ok(status);
            }
            untried -= 1;
            if untried == 0 {
                let host = status.hosts.first().map_or("the answering host", |host| &host.name);
                let message =
                    format!("{host} is a cluster's member but runs without corosync, so it has no quorum");
                return Err(Error::new(ErrorKind::NoQuorum, "GET /cluster/status", message).with_remedy(
                    "see `systemctl status corosync` there, and give the other hosts' URLs too",
                ));
            }
        }
    }

    /// Needs Sys.Audit on `/`.
    async fn has_cluster_config(&self) -> Result<bool> {
        self.call(Request::get("/cluster/config/nodes", &[]), |data| Some(!data.as_array()?.is_empty())).await
    }

    /// The lowest free VMID. It is not reserved: another caller may be offered the same one.
    pub async fn next_vmid(&self) -> Result<VmId> {
        self.call(Request::get("/cluster/nextid", &[]), read_vmid).await
    }

    /// Unlike any list, this also sees guests that the token may not audit.
    pub async fn is_vmid_free(&self, vmid: VmId) -> Result<bool> {
        let request = Request::get("/cluster/nextid", &[]).with(Params::new().set("vmid", vmid));
        match self.call(request, |data| read_vmid(data).filter(|free| *free == vmid)).await {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Our own privileges on a path such as `/vms/100`, each with whether it propagates.
    pub async fn privileges(&self, path: &str) -> Result<BTreeMap<String, bool>> {
        let request = Request::get("/access/permissions", &[]).with(Params::new().set("path", path));
        self.call(request, |data| {
            let granted = data.as_object()?.values().filter_map(Value::as_object).flatten();
            let is_set = |flag| wire::text(flag).is_some_and(|flag| wire::is_true(&flag));
            Some(granted.map(|(name, propagates)| (name.clone(), is_set(propagates))).collect())
        })
        .await
    }

    /// Those of a host's bridges and VNets that the token may use.
    pub async fn bridges(&self, host: &str) -> Result<Vec<Bridge>> {
        let request =
            Request::get("/nodes/{node}/network", &[host]).with(Params::new().set("type", "any_bridge"));
        let bridge = |entry: &Value| {
            let vlan_aware = entry.flag("bridge_vlan_aware") || entry.flag("vlanaware");
            let (is_vnet, mtu) =
                (entry["type"] == "vnet", entry.text("mtu").and_then(|mtu| mtu.parse().ok()));
            let mtu = mtu.or((!is_vnet).then_some(ETHERNET_MTU));
            Some(Bridge { name: entry.text("iface")?, is_vnet, vlan_aware, mtu })
        };
        self.call(request, |data| wire::list(data, bridge)).await
    }

    /// The resource pools that the token may audit.
    pub async fn pools(&self) -> Result<Vec<String>> {
        self.call(Request::get("/pools", &[]), |data| wire::list(data, |pool| pool.text("poolid"))).await
    }

    /// Succeeds if the pool exists already. Needs Pool.Allocate.
    pub async fn create_pool(&self, pool: &str, comment: &str) -> Result<()> {
        let params = Params::new().set("poolid", pool).set("comment", comment);
        self.create(Request::new(Method::POST, "/pools", &[]).with(params)).await
    }

    async fn create(&self, request: Request) -> Result<()> {
        match self.call_without_result(request).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    /// Puts a VM under Proxmox HA, which then keeps it started. Succeeds if it is there. Needs Sys.Console on `/`.
    pub async fn add_to_ha(&self, vmid: VmId) -> Result<()> {
        let params = Params::new().set("sid", format!("vm:{vmid}")).set("state", "started");
        self.create(Request::new(Method::POST, "/cluster/ha/resources", &[]).with(params)).await
    }

    /// Needs Sys.Console on `/`. Stopping and destroying the VM do not: see [`Client::destroy`].
    pub async fn remove_from_ha(&self, vmid: VmId) -> Result<()> {
        let request = Request::new(Method::DELETE, "/cluster/ha/resources/{sid}", &[&format!("vm:{vmid}")]);
        match self.call_without_result(request).await {
            Err(error) if error.message().contains("not HA managed") => Ok(()),
            result => result,
        }
    }
}

fn read_vmid(data: &Value) -> Option<VmId> {
    wire::text(data)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_quorate_or_a_truly_standalone_host_is_authoritative() {
        let host = |id: u32| json!({"type": "node", "name": "a", "nodeid": id});
        for (reply, expected) in [
            (json!([{"type": "cluster", "quorate": 1}, host(1)]), true),
            (json!([host(0)]), true),
            (json!([{"type": "cluster", "quorate": 0}, host(1)]), false),
            (json!([{"type": "cluster"}, host(1)]), false),
            (json!([host(1)]), false),
            (json!([]), false),
        ] {
            assert_eq!(ClusterStatus::read(&reply).unwrap().authoritative, expected, "{reply}");
        }
    }
}
