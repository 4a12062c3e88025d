//! The whole lab.
//!
//! ```text
//!  client  router  pve     ccm     lb1 lb2 …
//!    └───────┴──────┴──────┬─┴──────┴┬──┴┬── outside
//!  control  node1  node2 … │         │   │
//!    └────────┴──────┴─────┴─────────┴───┴── vnet
//! ```

mod agents;
mod chart;
mod clusters;
mod controllers;
mod management;
mod nodes;
mod routers;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use pontoon_simulator::Simulator;
use serde_json::{Value, json};

pub use self::clusters::Cluster;
use crate::clock::Clock;
use crate::machine::Machine;
use crate::network::Switch;
use crate::plan::{self, Layout};
use crate::proxmox::Proxmox;
use crate::responder::Responder;
use crate::sandbox::Sandbox;
use crate::vm::Vms;
use crate::{Agent, ApiServer, Controller, Host, Management, Node, Process, kubelet, locked};

/// The owner that the CCM's certificate names.
pub const OWNER: &str = "lab";

#[derive(Debug, Clone)]
pub struct Options {
    /// Two or more form a group. With none, there is no guest either.
    pub agents: u16,
    pub nodes: u16,
    pub layout: Layout,
    /// Gives the agents a private link for connection sync.
    pub peer_link: bool,
    /// Gives the agents the pool `internal`, unless the layout is flat.
    pub internal_pool: bool,
    /// Installs the CRD of `AddressPool`.
    pub address_pools: bool,
    /// Gives the agents the networks of [`plan::VLANS`], with no pools. Their unused `eth4` is on the office's.
    pub vlans: bool,
    /// Runs FRR on `router`, and makes it the agents' BGP peer.
    pub bgp: bool,
    /// For a group, in place of the default.
    pub advert_interval: Option<Duration>,
    /// A JSON merge patch for every agent's `lbmanager.yaml`.
    pub agent_config: Value,
    /// Without this the containers are made and configured, but `lbagent` is never run.
    pub start_agents: bool,
    /// Runs the containers in the guest even if this kernel has IPVS.
    pub emulate: bool,
    pub kubernetes: bool,
    /// Puts the API server, and the etcd of workload clusters, on the outside network. The VNet can then have any subnet.
    pub kubernetes_outside: bool,
    /// More flags for kube-apiserver.
    pub api_server_args: Vec<String>,
    /// Starts the CCM, and waits until it has initialised the Nodes. Without this, `Lab::ccm` is stopped.
    pub ccm: bool,
    pub ccm_args: Vec<String>,
    /// Gives the CCM an administrator's certificate, and not one for [`OWNER`]. So it is without `start_agents`.
    pub ccm_is_admin: bool,
    /// More flags for the provider of each management cluster.
    pub provider_args: Vec<String>,
    /// Real kubelets instead of simulated nodes.
    pub kubelet: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            agents: 1,
            nodes: 3,
            layout: Layout::default(),
            peer_link: false,
            internal_pool: false,
            address_pools: false,
            vlans: false,
            bgp: false,
            advert_interval: None,
            agent_config: json!({}),
            start_agents: true,
            emulate: false,
            kubernetes: true,
            kubernetes_outside: false,
            api_server_args: Vec::new(),
            ccm: true,
            ccm_args: Vec::new(),
            ccm_is_admin: false,
            provider_args: Vec::new(),
            kubelet: false,
        }
    }
}

impl Options {
    fn kubernetes_layout(&self) -> Layout {
        if self.kubernetes_outside { Layout::Flat } else { self.layout }
    }

    /// Running agents and nodes, to be driven with `lbctl`.
    pub fn without_kubernetes() -> Self {
        Self { kubernetes: false, ccm: false, ..Self::default() }
    }

    /// Hosts and containers, with none of Pontoon's programs running.
    pub fn bare() -> Self {
        Self { start_agents: false, ..Self::without_kubernetes() }
    }
}

pub struct Lab {
    options: Options,
    switch: Arc<Switch>,
    client: Host,
    router: Host,
    /// One behind each router.
    internet: Mutex<Vec<Responder>>,
    proxmox: Proxmox,
    machine: Option<Arc<Machine>>,
    clock: Option<Arc<Clock>>,
    kubernetes: Option<Arc<ApiServer>>,
    _kubernetes_controllers: Vec<Process>,
    frr: Mutex<Vec<Process>>,
    agents: Mutex<BTreeMap<u16, Arc<Agent>>>,
    nodes: Mutex<BTreeMap<u16, Arc<Node>>>,
    controllers: Mutex<BTreeMap<String, Arc<Controller>>>,
    ccm_files: tokio::sync::OnceCell<[PathBuf; 3]>,
    clusters: Mutex<Vec<Arc<Cluster>>>,
    managements: Mutex<Vec<Arc<Management>>>,
    vms: tokio::sync::OnceCell<Vms>,
    /// The workload clusters, in the order in which they were given addresses.
    cluster_names: Mutex<Vec<String>>,
    /// Held while a host is added, so that two do not take one number.
    growing: tokio::sync::Mutex<()>,
}

impl Lab {
    pub async fn start(options: Options) -> Result<Self> {
        ensure!(options.agents <= 9 && options.nodes <= 150, "a lab has room for 9 agents and 150 nodes");
        ensure!(options.kubernetes || !options.kubelet, "kubelets need Kubernetes");
        ensure!(!options.kubelet || options.nodes <= kubelet::MOST_NODES, "a lab has room for 16 kubelets");
        let sandbox = Arc::new(Sandbox::create()?);
        Box::pin(Self::build(&sandbox, options)).await.map_err(|error| sandbox.explain(error))
    }

    async fn build(sandbox: &Arc<Sandbox>, options: Options) -> Result<Self> {
        let switch = Arc::new(Switch::create(sandbox, if options.vlans { &plan::VLANS } else { &[] }).await?);
        let router = switch.add_host("router", &[plan::ROUTER], None).await?;
        let [internet, internet6] = plan::INTERNET.addresses();
        router.ip(&format!("address add {internet} dev lo\naddress add {internet6} dev lo nodad")).await?;
        let client = switch.add_host("client", &[plan::CLIENT], Some(plan::ROUTER)).await?;
        // IPv6 would prefer the newer address unless it were deprecated.
        let [second, second6] = plan::SECOND_CLIENT.cidrs();
        client
            .ip(&format!(
                "address add {second} dev eth0\naddress add {second6} dev eth0 nodad preferred_lft 0"
            ))
            .await?;

        let start_machine = async {
            Ok(if options.agents > 0 {
                Some(Arc::new(Machine::start(switch.host(), &switch.bridges, options.emulate).await?))
            } else {
                None
            })
        };
        let start_kubernetes = async {
            if !options.kubernetes {
                return anyhow::Ok(None);
            }
            let layout = options.kubernetes_layout();
            let host = switch.add_host("control", &[layout.api_server()], Some(layout.gateway())).await?;
            ApiServer::start_on(host, &options.api_server_args).await.map(Arc::new).map(Some)
        };
        let (machine, kubernetes) = tokio::try_join!(start_machine, start_kubernetes)?;
        let lab = Self {
            proxmox: Proxmox::start(&switch, options.layout).await?,
            internet: Mutex::new(vec![Responder::start(&router, &plan::INTERNET.addresses()).await?]),
            _kubernetes_controllers: match &kubernetes {
                Some(kubernetes) if options.kubelet => kubernetes.start_controllers()?,
                _ => Vec::new(),
            },
            options,
            switch,
            client,
            router,
            clock: machine.as_ref().map(|machine| Arc::new(Clock::of(machine))),
            machine,
            kubernetes,
            frr: Mutex::default(),
            agents: Mutex::default(),
            nodes: Mutex::default(),
            controllers: Mutex::default(),
            ccm_files: Default::default(),
            clusters: Mutex::default(),
            managements: Mutex::default(),
            vms: Default::default(),
            cluster_names: Mutex::default(),
            growing: Default::default(),
        };
        let nodes = try_join_all((1..=lab.options.nodes).map(|number| lab.create_node(number)));
        lab.start_routers().await?;
        tokio::try_join!(lab.start_agents(), nodes)?;
        if lab.options.kubernetes {
            if lab.options.address_pools {
                let crds = concat!(env!("CARGO_MANIFEST_DIR"), "/../../chart/crds");
                lab.kubernetes().kubectl(["apply", "-f", crds]).run().await?;
                lab.kubernetes().kubectl(["wait", "--for=condition=Established", "-f", crds]).run().await?;
            }
            let ccm = lab.create_ccm().await?;
            if lab.options.ccm {
                ccm.start().await?;
            }
            lab.wait_for_nodes(lab.options.ccm).await?;
        }
        Ok(lab)
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    /// A folder that the hosts and the containers all see at the same path. It is removed with the lab.
    pub fn dir(&self) -> &Path {
        self.client.sandbox().dir()
    }

    pub fn client(&self) -> &Host {
        &self.client
    }

    /// It holds the bridges of [`plan`]'s networks.
    pub fn switch(&self) -> &Host {
        self.switch.host()
    }

    pub fn router(&self) -> &Host {
        &self.router
    }

    /// Every host but the agents, which have no sockets for us to open.
    pub fn hosts(&self) -> Vec<Host> {
        self.switch.hosts()
    }

    pub fn host(&self, name: &str) -> Host {
        self.switch.find(name).unwrap_or_else(|| panic!("the lab has no host {name}"))
    }

    pub fn proxmox(&self) -> &Simulator {
        &self.proxmox.simulator
    }

    /// Adds the end of each log to an error.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        self.client.sandbox().explain(error)
    }

    pub fn machine(&self) -> &Machine {
        self.machine.as_ref().expect("this lab has no agents")
    }

    pub fn kubernetes(&self) -> &ApiServer {
        self.kubernetes.as_ref().expect("this lab has no Kubernetes")
    }

    /// An administrator's client. It belongs to the calling runtime, so make one in each test.
    pub fn kube(&self) -> kube::Client {
        self.kubernetes().client()
    }

    /// Takes a host, or an agent's container, off every network.
    pub async fn cut(&self, name: &str) -> Result<()> {
        self.set_connected(name, false).await
    }

    pub async fn heal(&self, name: &str) -> Result<()> {
        self.set_connected(name, true).await
    }

    async fn set_connected(&self, name: &str, connected: bool) -> Result<()> {
        if let Some(agent) = self.find_agent(name) {
            return agent.set_connected(None, connected).await;
        }
        ensure!(self.switch.find(name).is_some(), "the lab has no host {name}");
        self.switch.set_connected(name, connected).await
    }
}

fn next_number<T>(taken: &Mutex<BTreeMap<u16, T>>) -> u16 {
    locked(taken).keys().next_back().map_or(1, |last| last + 1)
}
