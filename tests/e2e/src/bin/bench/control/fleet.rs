//! The provider with a Proxmox of its own and one cluster, and the little that it needs of Cluster API's core.

use std::ops::Range;

use anyhow::Result;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Api;
use kube::api::DynamicObject;
use pontoon_lab::{Process, binary, resource};
use pontoon_simulator::{Grant, GuestSpec, Options, Simulator, privileges};
use serde_json::{Value, json};

use super::kubernetes::{Kubernetes, MERGE, Watch, for_all};
use super::{PROVIDER, Stage};

pub const TEMPLATE: u32 = 9000;
pub const DISK_GIB: u64 = 40;
const CLUSTER: &str = "bench";
const OUR_GROUP: &str = "infrastructure.cluster.x-k8s.io";

pub struct Fleet {
    pub proxmox: Simulator,
    kubernetes: Kubernetes,
    namespace: String,
    _provider: Process,
}

/// Three hosts, and a template on shared storage.
pub async fn proxmox(time_scale: f64) -> Result<Simulator> {
    let proxmox = Simulator::start(Options { time_scale, ..Options::default() }).await?;
    proxmox.add_guest(GuestSpec::template(TEMPLATE, "debian").set("scsi0", "shared:8"));
    Ok(proxmox)
}

fn name(number: usize) -> String {
    format!("m{number}")
}

impl Fleet {
    pub async fn start(
        Stage { lab, kubernetes }: &Stage,
        proxmox: Simulator,
        flags: &[&str],
    ) -> Result<Self> {
        let definitions = Api::<CustomResourceDefinition>::all(kubernetes.client());
        if definitions.get_metadata_opt(&format!("pvemachines.{OUR_GROUP}")).await?.is_none() {
            lab.kubernetes().install_cluster_api().await?;
        }
        let namespace = kubernetes.new_namespace().await?;
        let command = lab.kubernetes().command(binary(PROVIDER)).arg("--secure-port=0").args(flags);
        let command =
            command.args(["--namespace", &namespace, "--leader-elect-resource-namespace", &namespace]);
        let fleet =
            Self { proxmox, kubernetes: kubernetes.clone(), namespace, _provider: command.spawn(PROVIDER)? };
        fleet.add_cluster().await?;
        Ok(fleet)
    }

    async fn add_cluster(&self) -> Result<()> {
        let proxmox = &self.proxmox;
        let token =
            proxmox.add_token("bench@pve!capi", &[Grant::new("/", privileges::provider(proxmox.version()))]);
        let access = json!({"url": proxmox.url(), "token": token.id, "secret": token.secret, "root_ca": proxmox.ca_pem()});
        self.create("Secret", "proxmox", json!({"stringData": access})).await?;
        self.create("Secret", "bootstrap", json!({"stringData": {"value": "#cloud-config\n"}})).await?;

        let mut watch = self.watch("PVECluster").await?;
        let spec = json!({
            "controlPlaneEndpoint": {"host": "203.0.113.2"},
            "credentialsRef": {"name": "proxmox"},
            "bridge": "k8s",
            "ipv4Config": {"addresses": ["203.0.113.10-203.0.113.250"], "prefix": 24, "gateway": "203.0.113.1"},
        });
        self.create_pair("Cluster", CLUSTER, json!({}), spec).await?;
        watch.until(1, |cluster| cluster.data["status"]["initialization"]["provisioned"] == true).await?;
        self.set_status("Cluster", CLUSTER, json!({"initialization": {"infrastructureProvisioned": true}}))
            .await
    }

    /// Makes these machines at once, and returns when all their VMs run.
    pub async fn boot(&self, numbers: Range<usize>) -> Result<()> {
        let machine = json!({"clusterName": CLUSTER, "bootstrap": {"dataSecretName": "bootstrap"}});
        let spec =
            json!({"templateID": TEMPLATE, "full": true, "disks": {"bootVolume": {"sizeGb": DISK_GIB}}});
        let add =
            async |number| self.create_pair("Machine", &name(number), machine.clone(), spec.clone()).await;
        self.bring_to("WaitingForNode", numbers, add).await
    }

    /// Tells the provider that these have joined, and returns when it has nothing left to do for them.
    pub async fn join(&self, numbers: Range<usize>) -> Result<()> {
        let join = async |number| {
            self.set_status("Machine", &name(number), json!({"nodeRef": {"name": name(number)}})).await
        };
        self.bring_to("Running", numbers, join).await
    }

    pub async fn remove(&self, number: usize) -> Result<()> {
        let (name, mut watch) = (name(number), self.watch("PVEMachine").await?);
        self.kubernetes.delete(&format!("{}/{name}", self.path("PVEMachine"))).await?;
        watch.gone(&name).await?;
        self.kubernetes.delete(&format!("{}/{name}", self.path("Machine"))).await
    }

    async fn bring_to(
        &self,
        step: &str,
        numbers: Range<usize>,
        act: impl AsyncFn(usize) -> Result<()>,
    ) -> Result<()> {
        let mut watch = self.watch("PVEMachine").await?;
        let arrived = watch.until(numbers.len(), |machine| machine.data["status"]["step"] == step);
        tokio::try_join!(for_all(numbers, act), arrived).map(drop)
    }

    /// One of Cluster API's objects, and ours that it owns.
    async fn create_pair(&self, kind: &str, name: &str, mut theirs: Value, ours: Value) -> Result<()> {
        let (our_kind, labels) = (format!("PVE{kind}"), json!({"cluster.x-k8s.io/cluster-name": CLUSTER}));
        theirs["infrastructureRef"] = json!({"apiGroup": OUR_GROUP, "kind": our_kind, "name": name});
        let uid = self.create(kind, name, json!({"metadata": {"labels": labels}, "spec": theirs})).await?;
        let owner = json!({"apiVersion": resource(kind).api_version, "kind": kind, "name": name, "uid": uid});
        let metadata = json!({"labels": labels, "ownerReferences": [owner]});
        self.create(&our_kind, name, json!({"metadata": metadata, "spec": ours})).await.map(drop)
    }

    /// Gives its UID.
    async fn create(&self, kind: &str, name: &str, mut object: Value) -> Result<String> {
        (object["apiVersion"], object["kind"]) = (resource(kind).api_version.into(), kind.into());
        object["metadata"]["name"] = name.into();
        Ok(self.kubernetes.create(&self.path(kind), object).await?.uid)
    }

    async fn set_status(&self, kind: &str, name: &str, status: Value) -> Result<()> {
        let path = format!("{}/{name}/status", self.path(kind));
        self.kubernetes.patch(&path, MERGE, json!({"status": status})).await.map(drop)
    }

    async fn watch(&self, kind: &str) -> Result<Watch<DynamicObject>> {
        Watch::open(self.api(kind)).await
    }

    fn path(&self, kind: &str) -> String {
        self.api(kind).resource_url().into()
    }

    fn api(&self, kind: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.kubernetes.client(), &self.namespace, &resource(kind))
    }
}
