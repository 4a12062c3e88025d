//! Joins the simulated hosts to a lab: their bridges to its networks, and their containers to its agents.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::Arc;

use anyhow::{Context, Result};
use pontoon_lab::{Agent, Lab, Output, Signal, binary, plan};
use pontoon_simulator::Simulator;
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use crate::hosts::machine::{self, REAL};
use crate::hosts::{Pve, Reply, bare};
use crate::support::*;

const FOLDERS: &str = "/etc/lbmanager /var/lib/lbmanager /var/lib/lbmanagerca";

/// Bare hosts on the lab's outside network, the first with dist/. The container `NAME-lbN` is the lab's agent N.
pub async fn hosts_in(lab: &Arc<Lab>, hosts: usize) -> Result<Arc<Pve>> {
    let simulator = Simulator::serve(bare(9, hosts), TcpListener::bind("127.0.0.1:0")?)?;
    for (name, number) in simulator.hosts().keys().zip(21..) {
        simulator.edit_host(name, |host| host.address = plan::OUTSIDE.address_pair(number).v4().to_string());
    }
    let pve = Pve::on(simulator, plan::ROUTER.cidrs()[0]);
    pve.copy_dist("pve1", &dist(VERSION));
    let (agents, runtime) = (Agents { lab: lab.clone(), homes: Mutex::default() }, Handle::current());
    agents.join_bridges(&pve).await?;
    let _ = pve
        .real_agents
        .set(Box::new(move |pve, vmid, argv| runtime.block_on(agents.answer(pve, vmid, argv)).unwrap()));
    Ok(pve)
}

/// The port of the lab's switch that leads to a host's bridge.
pub fn uplink(host: &str, bridge: &str) -> String {
    format!("{host}-{bridge}")
}

struct Agents {
    lab: Arc<Lab>,
    /// The VMID whose files each of the lab's agents has been given.
    homes: Mutex<BTreeMap<u16, u32>>,
}

fn reply(Output { status, stdout, stderr }: Output) -> Option<Reply> {
    Some(Reply { status: status.code().unwrap_or(Reply::KILLED), stdout, stderr })
}

impl Agents {
    /// `None` leaves the command, or the rest of it, to the fake.
    async fn answer(&self, pve: &Pve, vmid: u32, argv: &[&str]) -> Result<Option<Reply>> {
        self.halt_stopped(pve).await?;
        Ok(match argv {
            ["lbagent", "check"] => {
                // Trying the kernel's features takes long under emulation, so it is done once.
                let is_tried = self.homes.lock().await.values().any(|home| *home == vmid);
                let check = self.agent(pve, vmid).await?.command(binary("lbagent")).arg("check");
                reply(check.args(is_tried.then_some("--config-only")).output().await?)
            }
            ["systemctl", "reload", "lbagent"] => {
                reply(self.agent(pve, vmid).await?.command(binary("lbagent")).arg("reload").output().await?)
            }
            ["systemctl", verb @ ("start" | "restart" | "stop"), "lbagent"] => {
                let agent = self.agent(pve, vmid).await?;
                // The signals are those of the unit.
                match *verb {
                    "stop" => agent.stop().await?,
                    "restart" => agent.end(Signal::SIGHUP).await.and(agent.start().await)?,
                    _ => agent.start().await?,
                }
                None
            }
            ["lbctl", rest @ ..] => {
                let (container, lbctl) = (pve.container(vmid), format!("{REAL}/lbctl"));
                let run = || machine::run(&[&[lbctl.as_str()], rest].concat(), b"", |_| ());
                Some(self.lab.client().enter(|| container.enter_files(run))?)
            }
            _ => None,
        })
    }

    /// Gives the agent its container's files and address at first, and later only the config.
    async fn agent(&self, pve: &Pve, vmid: u32) -> Result<Arc<Agent>> {
        let (guest, container) =
            (pve.simulator.guest(vmid).context("no such container")?, pve.container(vmid));
        let (_, number) =
            guest.name().and_then(|name| name.rsplit_once("-lb")).context("not the installer's")?;
        let agent = self.lab.agent(number.parse()?);
        if self.homes.lock().await.insert(agent.number(), vmid).is_some() {
            agent.command("tee").arg(AGENT_CONFIG).stdin(container.read(AGENT_CONFIG)).run().await?;
            return Ok(agent);
        }
        self.join_bridges(pve).await?;
        let address = guest.config["net0"]
            .split(',')
            .find_map(|part| part.strip_prefix("ip="))
            .context("no address")?;
        let archive = container.shell(&format!("mkdir -p {FOLDERS}; tar -cPz {FOLDERS} | base64"));
        let unpack = format!(
            "mkdir -p {FOLDERS}; find {FOLDERS} -mindepth 1 -delete; base64 -d | tar -xPzm; ip address replace {address} dev eth0"
        );
        agent.command("sh").args(["-ec", &unpack]).stdin(archive).run().await?;
        Ok(agent)
    }

    /// Pulls the plug of each agent whose container has been stopped or destroyed.
    async fn halt_stopped(&self, pve: &Pve) -> Result<()> {
        let mut homes = self.homes.lock().await;
        let is_stopped =
            |_: &u16, vmid: &mut u32| !pve.simulator.guest(*vmid).is_some_and(|guest| guest.running);
        for (number, _) in Vec::from_iter(homes.extract_if(.., is_stopped)) {
            self.lab.agent(number).reset().await?;
        }
        Ok(())
    }

    /// The agents have a peer link of the lab's, so that VNet is left out.
    async fn join_bridges(&self, pve: &Pve) -> Result<()> {
        for name in pve.simulator.hosts().keys() {
            for (bridge, network) in [(plan::PROXMOX_BRIDGE, plan::OUTSIDE), (plan::PROXMOX_VNET, plan::VNET)]
            {
                let (host, port) = (pve.host(name), uplink(name, bridge));
                let links: Vec<serde_json::Value> = serde_json::from_str(&host.shell("ip -json link"))?;
                let find = |name: &str| links.iter().find(|link| link["ifname"] == name);
                let (Some(found), None) = (find(bridge), find(&port)) else {
                    continue;
                };
                let peer = format!("name {port} mtu {} netns {}", found["mtu"], host.network());
                self.lab
                    .switch()
                    .ip(&format!("link add {port} master {} up type veth peer {peer}", network.bridge))
                    .await?;
                host.shell(&format!("ip link set {port} master {bridge} up"));
            }
        }
        Ok(())
    }
}
