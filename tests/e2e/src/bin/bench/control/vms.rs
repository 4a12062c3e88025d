//! Nodes that are only a VM in the simulator and an object. Their kubelets name no address, which is the costly
//! case: the CCM has to ask the guest agent, and to write the status too.

use std::net::Ipv4Addr;
use std::ops::Range;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use pontoon_simulator::GuestSpec;
use serde_json::json;
use uuid::Uuid;

use super::Stage;
use super::kubernetes::{IN_FLIGHT, MERGE, Version, Watch, for_all};

const PATH: &str = "/api/v1/nodes";
const FIRST_VMID: u32 = 10_000;
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);

pub struct Vms<'a>(pub &'a Stage);

pub fn name(number: u32) -> String {
    format!("vm{number}")
}

fn uuid(number: u32) -> Uuid {
    Uuid::from_fields(number, 0x1234, 0x4567, &[0x89; 8])
}

fn address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + number)
}

fn is_initialised(node: &Node) -> bool {
    let mut addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    node.spec.as_ref().is_some_and(|spec| spec.taints.as_ref().is_none_or(Vec::is_empty))
        && addresses.any(|address| address.type_ == "InternalIP")
}

impl Vms<'_> {
    pub fn add_vm(&self, number: u32) {
        let vm = GuestSpec::vm(FIRST_VMID + number, &name(number)).on(&format!("pve{}", 1 + number % 3));
        let vm = vm.uuid(uuid(number)).agent_addresses(&[&format!("{}/16", address(number))]);
        self.0.lab.proxmox().add_guest(vm.pool(pontoon_lab::tokens::POOL).running());
    }

    pub fn remove_vm(&self, number: u32) {
        self.0.lab.proxmox().remove_guest(FIRST_VMID + number);
    }

    pub async fn watch(&self) -> Result<Watch<Node>> {
        Watch::open(Api::all(self.0.kubernetes.client())).await
    }

    pub async fn get(&self, number: u32) -> Result<Node> {
        Ok(Api::all(self.0.kubernetes.client()).get(&name(number)).await?)
    }

    /// Registers these at once, and returns when `watch` has seen each initialised. Given a `model` of what the CCM
    /// writes, the bare client does that.
    pub async fn join(
        &self,
        numbers: Range<u32>,
        model: Option<&Node>,
        mut watch: Watch<Node>,
    ) -> Result<()> {
        let is_new = |node: &Node| {
            let number = node.name_any().strip_prefix("vm").and_then(|number| number.parse().ok());
            number.is_some_and(|number| numbers.contains(&number))
        };
        let register = async |number| anyhow::Ok((number, self.register(number).await?));
        let registered = futures::stream::iter(numbers.clone()).map(register).buffer_unordered(IN_FLIGHT);
        let writes = registered.try_for_each_concurrent(None, async |(number, version)| match model {
            None => Ok(()),
            Some(model) => self.pretend_to_initialise(number, version, model).await,
        });
        tokio::try_join!(writes, watch.until(numbers.len(), |node| is_new(node) && is_initialised(node)))
            .map(drop)
    }

    async fn register(&self, number: u32) -> Result<Version> {
        let (name, taint) = (name(number), "node.cloudprovider.kubernetes.io/uninitialized");
        let node = json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}},
            "spec": {"taints": [{"key": taint, "value": "true", "effect": "NoSchedule"}]},
            "status": {
                "nodeInfo": {"systemUUID": uuid(number)},
                "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
            },
        });
        self.0.kubernetes.create(PATH, node).await
    }

    async fn pretend_to_initialise(&self, number: u32, created: Version, model: &Node) -> Result<()> {
        let (kubernetes, name) = (&self.0.kubernetes, name(number));
        let mut labels = model.labels().clone();
        labels.retain(|key, _| !key.starts_with("kubernetes.io/"));
        let object = json!({
            "metadata": {"resourceVersion": created.resource_version, "labels": labels, "annotations": model.annotations()},
            "spec": {"providerID": format!("proxmox://{}", uuid(number)), "taints": []},
        });
        kubernetes.patch(&format!("{PATH}/{name}?fieldManager=bare"), MERGE, object).await?;
        let addresses = json!([{"type": "InternalIP", "address": address(number)}, {"type": "Hostname", "address": name}]);
        let status = json!({"metadata": {"uid": created.uid}, "status": {"addresses": addresses}});
        kubernetes.patch(&format!("{PATH}/{name}/status?fieldManager=bare"), MERGE, status).await.map(drop)
    }

    pub async fn fall_silent(&self, number: u32) -> Result<()> {
        let status = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
        self.0.kubernetes.patch(&format!("{PATH}/{}/status", name(number)), MERGE, status).await.map(drop)
    }

    pub async fn delete_nodes(&self, numbers: Range<u32>) -> Result<()> {
        for_all(numbers, async |number| self.0.kubernetes.delete(&format!("{PATH}/{}", name(number))).await)
            .await
    }
}
