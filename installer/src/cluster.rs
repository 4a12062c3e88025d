//! The Proxmox cluster's version and hosts.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use pontoon_proxmox::Version;

use crate::api::Api;
use crate::host::Host;
use crate::report::listed;

const OLDEST: Version = Version { major: 8, minor: 2 };

pub struct Cluster {
    pub version: Version,
    /// Sorted by name.
    pub hosts: Vec<Arc<Host>>,
    pub local: Arc<Host>,
    is_quorate: bool,
}

impl Cluster {
    pub fn read(api: &Api) -> Result<Self> {
        let version = api.call(async |client| client.version().await)?;
        ensure!(version >= OLDEST, "this is Proxmox VE {version}: upgrade it to {OLDEST} or later");
        let status = api.call(async |client| client.cluster_status().await)?;
        let mut hosts = Vec::from_iter(status.hosts.into_iter().map(|status| Arc::new(Host::from(status))));
        hosts.sort_by(|a, b| a.name.cmp(&b.name));
        let local = hosts
            .iter()
            .find(|host| host.local)
            .context("Proxmox does not list this host: see `pvecm status`")?;
        Ok(Self { version, local: local.clone(), hosts, is_quorate: status.authoritative })
    }

    pub fn check_quorum(&self) -> Result<()> {
        ensure!(
            self.is_quorate,
            "the cluster has no quorum, or this host runs without corosync, so nothing can be changed: see `pvecm status`"
        );
        Ok(())
    }

    pub fn online(&self) -> impl Iterator<Item = &Arc<Host>> {
        self.hosts.iter().filter(|host| host.online)
    }

    pub fn addresses(&self) -> Vec<&str> {
        self.hosts.iter().map(|host| host.address.as_str()).filter(|address| !address.is_empty()).collect()
    }

    pub fn find(&self, name: &str) -> Option<&Arc<Host>> {
        self.hosts.iter().find(|host| host.name == name)
    }

    pub fn host(&self, name: &str) -> Result<Arc<Host>> {
        let names = || listed(self.hosts.iter().map(|host| &host.name));
        self.find(name)
            .cloned()
            .with_context(|| format!("the cluster has no host {name}: give --hosts from {}", names()))
    }
}
