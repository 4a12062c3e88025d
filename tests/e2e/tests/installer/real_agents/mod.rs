//! The installer with real agents on a real IPVS kernel, and real packets.

mod changes;
mod faults;
mod joined;
mod pair;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use pontoon_lab::{Lab, Options, plan};
use serde_json::Value;

pub use self::joined::hosts_in;
use crate::hosts::Pve;
use crate::support::*;

const REPORT: &str = "/root/pontoon-k8s-report.txt";

/// Two hosts, and a container for an agent on each.
async fn two_hosts(options: Options) -> Result<(Arc<Lab>, Arc<Pve>)> {
    let lab = Arc::new(Lab::start(Options { agents: 2, nodes: 2, peer_link: true, ..options }).await?);
    let pve = hosts_in(&lab, 2).await?;
    Ok((lab, pve))
}

fn management(agents: u16) -> String {
    let addresses = Vec::from_iter((1..=agents).map(|number| plan::management(number).v4().to_string()));
    format!("--management {}", addresses.join(","))
}

/// The lab's own addresses. Its containers answer for theirs from the start, so nothing is probed.
fn addresses(agents: u16) -> String {
    let [first, last] = plan::POOL;
    format!("--no-probe --egress {} {} --range {first}-{last}", plan::EGRESS.v4(), management(agents))
}

fn on_vnet(agents: u16) -> String {
    format!("{} --subnet {}", addresses(agents), plan::VNET.v4)
}

impl Pve {
    fn lbctl(&self, args: &str) -> Value {
        let reply = self.run("pve1", &format!("pct exec 100 -- lbctl {args} -o json"));
        assert_eq!(reply.status, 0, "{}{}", reply.stdout, reply.stderr);
        serde_json::from_str(&reply.stdout).unwrap()
    }

    /// Makes a load balancer for port 80, and returns its address.
    fn expose(&self, name: &str, target: IpAddr, options: &str) -> IpAddr {
        let created = self.lbctl(&format!("create {name} --port 80 --target {target} {options}"));
        created[0]["addresses"][0].as_str().unwrap().parse().unwrap()
    }

    fn load_balancers(&self) -> Vec<String> {
        self.lbctl("list").as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().into()).collect()
    }

    fn active_agent(&self) -> String {
        // Just after a failover the standby has yet to catch up, which is a problem to `lbctl status`.
        let printed = self.run("pve1", "pct exec 100 -- lbctl status -o json").stdout;
        let status: Value = serde_json::from_str(&printed).unwrap();
        let active = status["agents"].as_array().unwrap().iter().find(|agent| agent["role"] == "active");
        active.unwrap()["name"].as_str().unwrap().into()
    }

    /// The traffic test's links on all hosts.
    fn test_links(&self) -> usize {
        self.simulator
            .hosts()
            .keys()
            .map(|host| self.host(host).shell("ip link").matches(": pontoon").count())
            .sum()
    }

    #[track_caller]
    fn assert_tidy(&self, load_balancers: &[&str]) {
        assert_eq!(self.load_balancers(), load_balancers);
        assert_eq!(self.test_links(), 0);
    }

    /// The run must fail, and print these words. Returns all that it printed.
    #[track_caller]
    fn fails(&self, args: &str, words: &[&str]) -> String {
        let reply = self.try_setup(args);
        let said = reply.stdout + &reply.stderr;
        assert_eq!(reply.status, 1, "{said}");
        assert_has(&said, words);
        said
    }
}
