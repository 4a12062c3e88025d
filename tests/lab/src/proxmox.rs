//! The Proxmox VE simulator, on the outside network.

use anyhow::Result;
use pontoon_simulator::{GuestSpec, Options, Simulator, Token};
use serde_json::{Value, json};

use crate::network::Switch;
use crate::tokens::{self, POOL, Tokens};
use crate::{Layout, Node, plan};

pub const REGION: &str = "lab";
pub const TEMPLATE: u32 = 9000;

pub struct Proxmox {
    pub simulator: Simulator,
    pub ccm_token: Token,
    provider_token: Token,
    hosts: Vec<String>,
}

impl Proxmox {
    pub async fn start(switch: &Switch, layout: Layout) -> Result<Self> {
        let host = switch.add_host("pve", &[plan::PROXMOX], Some(plan::ROUTER)).await?;
        let options = Options::default();
        let hosts = options.hosts.clone();
        let _inside = host.sandbox().runtime().enter();
        let simulator = Simulator::serve(options, host.listen((host.address(), plan::PROXMOX_PORT))?)?;
        let Tokens { ccm, provider } = tokens::install(&simulator, layout.proxmox_bridge())?;
        Ok(Self { simulator, ccm_token: ccm, provider_token: provider, hosts })
    }

    /// Adds a template on shared storage, and gives a token that may make machines from it.
    pub fn prepare_for_provider(&self) -> Token {
        self.simulator.add_guest(
            GuestSpec::template(TEMPLATE, "debian").set("scsi0", "shared:8").unset("net0").pool(POOL),
        );
        self.provider_token.clone()
    }

    /// The keys of a Secret with which the provider, or the CCM that it delivers, would use a token.
    pub fn credentials(&self, Token { id, secret }: &Token) -> Value {
        json!({"url": self.simulator.url(), "token": id, "secret": secret, "root_ca": self.simulator.ca_pem()})
    }

    /// Gives a node its running VM. They take the hosts in turn.
    pub fn add_vm(&self, node: &Node) {
        let [ip, ip6] = node.address_pair().cidrs();
        let host = &self.hosts[usize::from(node.number() - 1) % self.hosts.len()];
        let vm = GuestSpec::vm(node.vmid(), node.name()).on(host).uuid(node.uuid()).pool(POOL).running();
        self.simulator.add_guest(vm.set("ipconfig0", format!("ip={ip},ip6={ip6}")));
    }
}
