//! The test's temporary load balancers. One without a port only reserves an address, which a namespace then uses.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Result, bail};
use lbagent_config::DEFAULT_POOL;
use pontoon_proto::OwnerId;
use serde_json::Value;

use super::findings::Skipped;
use crate::agent::lbctl;
use crate::command::CommandFailed;
use crate::containers::Container;

pub const CLIENT: &str = "setup-proxmox/check-client";
pub const NODE: &str = "setup-proxmox/check-node";
const VIP: &str = "setup-proxmox/check";
const ALL: [&str; 3] = [VIP, CLIENT, NODE];
const VIP_PORT: u16 = 80;
/// An exit code of `lbctl`.
const REFUSED: i32 = 4;

/// Whether a load balancer is the test's. One that a killed test has left behind serves nobody.
pub fn is_temporary(load_balancer: &lbctl::LoadBalancer) -> bool {
    load_balancer.owner == OwnerId::lbctl().as_str() && ALL.contains(&load_balancer.name.as_str())
}

pub struct LoadBalancers<'a> {
    /// `lbctl` in any container reaches every agent.
    container: Option<&'a Container>,
}

impl<'a> LoadBalancers<'a> {
    pub fn new(containers: &'a [Container]) -> Self {
        Self { container: containers.iter().find(|container| container.running) }
    }

    fn container(&self) -> Result<&Container> {
        self.container.context("no container is running: run setup-proxmox to start them")
    }

    fn lbctl(&self, verb: &str, args: &[&str]) -> Result<Value> {
        let container = self.container()?;
        let printed = container.shell(
            &format!("`lbctl {verb}`"),
            r#"lbctl "$@" -o json"#,
            &[&[verb], args].concat(),
            b"",
        )?;
        serde_json::from_str(&printed)
            .with_context(|| format!("`lbctl {verb}` in {} printed no JSON", container.name))
    }

    /// The agents give an address that no Service has, and for which no host answers.
    fn create(&self, name: &str, options: &[&str]) -> Result<Ipv4Addr> {
        match self.lbctl("create", &[&[name, "--pool", DEFAULT_POOL], options].concat()) {
            Err(error)
                if error.downcast_ref::<CommandFailed>().is_some_and(|it| it.status == Some(REFUSED)) =>
            {
                let cause = error.to_string();
                let cause = cause.lines().last().unwrap_or_default().trim().trim_start_matches("error: ");
                bail!(Skipped(format!("the test gets no address from --range: {cause}")))
            }
            created => created?[0]["addresses"][0]
                .as_str()
                .and_then(|it| it.parse().ok())
                .context("`lbctl create` printed no address"),
        }
    }

    pub fn reserve(&self, name: &str) -> Result<Ipv4Addr> {
        self.create(name, &[])
    }

    /// Returns the VIP, which only `client` may use.
    pub fn expose(&self, backend: SocketAddrV4, client: Ipv4Addr) -> Result<SocketAddrV4> {
        let (port, backend, client) = (VIP_PORT.to_string(), backend.to_string(), format!("{client}/32"));
        let options = ["--port", &port, "--target", &backend, "--source-range", &client, "--check", "none"];
        Ok(SocketAddrV4::new(self.create(VIP, &options)?, VIP_PORT))
    }

    pub fn delete_all(&self) -> Result<()> {
        self.lbctl("delete", &[&["--ignore-missing"], &ALL[..]].concat()).map(drop)
    }

    /// Whether the agents have a load balancer that is not the test's.
    pub fn has_others(&self) -> Result<bool> {
        Ok(lbctl::load_balancers(self.container()?)?.iter().any(|it| !is_temporary(it)))
    }

    /// Returns the name of the agent that has taken over.
    pub fn fail_over(&self) -> Result<String> {
        Ok(self.lbctl("failover", &[])?["to"].as_str().unwrap_or("the standby").into())
    }
}
