//! Proves that an installation carries traffic, with real packets from throwaway namespaces on the hosts.
//!
//! ```text
//!  client ── outside bridge ── agent ── VNet ── node ── VNet on each other host
//! ```

mod connection;
mod findings;
mod load_balancers;
mod namespace;
mod paths;

use anyhow::Result;

pub use self::findings::Findings;
use self::load_balancers::LoadBalancers;
pub use self::load_balancers::is_temporary;
use self::paths::{Ends, between_hosts, node_namespace};
use crate::containers::Container;
use crate::installation::Installation;

/// Prints the result of each path, and fails if one is broken.
pub fn test(installation: &Installation, containers: &[Container], with_failover: bool) -> Result<()> {
    send(installation, containers, with_failover, Findings::begin()).into_result()
}

/// Prints the result of each path.
pub fn send(
    installation: &Installation,
    containers: &[Container],
    with_failover: bool,
    mut findings: Findings,
) -> Findings {
    let load_balancers = LoadBalancers::new(containers);
    let agents_answer = findings.prepare("the agents", || load_balancers.delete_all()).is_some();
    if agents_answer || !installation.settings.flat {
        try_paths(installation, agents_answer.then_some(&load_balancers), with_failover, &mut findings);
    }
    // The namespaces are gone by now, so the pool can have their addresses back.
    if agents_answer {
        findings.prepare("deleting the test's load balancers", || load_balancers.delete_all());
    }
    findings
}

fn try_paths(
    installation: &Installation,
    load_balancers: Option<&LoadBalancers>,
    with_failover: bool,
    findings: &mut Findings,
) {
    let Installation { settings, cluster, .. } = installation;
    let Some((node, spare)) = findings.prepare("every path", || node_namespace(installation, load_balancers))
    else {
        return;
    };
    if let Some(spare) = spare {
        for host in cluster.hosts.iter().filter(|host| !host.local) {
            let path = format!("between {} and {} over the VNet", cluster.local.name, host.name);
            findings.test(&path, || between_hosts(installation, &node, host, spare));
        }
    }
    let Some(load_balancers) = load_balancers else { return };
    let Some(ends) = findings.prepare("through the agent", || Ends::new(installation, load_balancers, &node))
    else {
        return;
    };
    let mut serves = findings.test("through a VIP and back", || ends.through_vip());
    if !settings.flat {
        serves &= findings.test("out through the gateway", || ends.through_gateway());
    }
    if with_failover && serves {
        findings.test("through a failover", || ends.through_failover(load_balancers));
    }
}
