//! One test's namespace, Proxmox and manager, and the little that it needs of Cluster API's core.

mod moving;
mod objects;
mod vms;
mod workload;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use kube::Client;
use pontoon_capi::Settings;
use pontoon_lab::tokens::{self, POOL};
use pontoon_lab::{ApiServer, merge, resource};
use pontoon_proxmox::access::Controller;
use pontoon_simulator::{Grant, Guest, GuestSpec, Options, Simulator, Token, privileges};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::server::{manager_client, server};

pub const TEMPLATE: u32 = 9000;
pub const CLUSTER: &str = "prod";
pub const RECORD: &str = "capi.pontoon/record";
pub const USER_DATA: &str = "## template: jinja\n#cloud-config\n\nwrite_files:\n- path: /run/kubeadm/kubeadm.yaml\n  \
    content: |\n    name: {{ ds.meta_data.local_hostname }}\n    provider-id: {{ ds.meta_data.provider_id }}\n    \
    labels: {{ ds.meta_data.zone }} {{ ds.meta_data.proxmox_node }} {{ ds.meta_data.vmid }} \
    {{ ds.meta_data.machine_name }} {{ ds.meta_data.cluster_name }} {{ ds.meta_data.instance_id }}\n";
/// Long enough for several reconciles, in which something that must not happen would.
pub const A_WHILE: Duration = Duration::from_millis(600);

pub struct World {
    pub namespace: String,
    pub proxmox: Simulator,
    pub token: Token,
    client: Client,
    pub manager_client: Client,
    pub settings: Settings,
    manager: JoinSet<anyhow::Result<()>>,
}

/// Three hosts, and a template on shared storage. A full clone takes a tenth of a second.
pub async fn proxmox() -> Simulator {
    let proxmox = bare_proxmox(Options::default()).await;
    proxmox.add_guest(template().set("scsi0", "shared:8"));
    proxmox
}

pub async fn bare_proxmox(options: Options) -> Simulator {
    Simulator::start(Options { time_scale: 0.005, ..options }).await.unwrap()
}

pub fn template() -> GuestSpec {
    GuestSpec::template(TEMPLATE, "debian").set("net0", "virtio,bridge=k8s").pool(POOL)
}

/// A JSON merge patch.
pub fn merged(mut base: Value, patch: Value) -> Value {
    merge(&mut base, &patch);
    base
}

pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

pub fn owned_by(owner: &Value) -> Value {
    let metadata = &owner["metadata"];
    json!([{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"]}])
}

#[track_caller]
pub fn assert_says(text: &Value, parts: &[&str]) {
    for part in parts {
        assert!(text.as_str().is_some_and(|text| text.contains(part)), "{text} does not say {part:?}");
    }
}

impl World {
    /// The usual Proxmox, a running manager and a provisioned cluster.
    pub async fn usual() -> Self {
        Self::on(proxmox().await, json!({})).await
    }

    pub async fn on(proxmox: Simulator, cluster: Value) -> Self {
        let mut world = Self::empty(proxmox).await;
        world.start();
        world.provision(cluster).await;
        world
    }

    /// Only the namespace and its Secrets. The token has the installer's privileges.
    pub async fn empty(proxmox: Simulator) -> Self {
        Self::empty_in(server().await, proxmox).await
    }

    pub async fn empty_in(server: &ApiServer, proxmox: Simulator) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let namespace = format!("test{}", COUNT.fetch_add(1, Ordering::Relaxed));
        if !proxmox.configuration().pools.contains_key(POOL) {
            proxmox.admin("POST", "/pools", &[("poolid", POOL)]).unwrap();
        }
        let grants = tokens::grants(Controller::Provider, proxmox.version());
        let token = proxmox.add_token(&format!("{namespace}@pve!capi"), &grants);
        let settings = Settings {
            namespace: namespace.clone(),
            poll_interval: Duration::from_millis(40),
            retry_interval: Duration::from_millis(100),
            settle_time: Duration::from_millis(50),
            ..Settings::default()
        };
        let (client, manager_client) = (server.client(), manager_client(server));
        let world =
            Self { namespace, proxmox, token, client, manager_client, settings, manager: JoinSet::new() };
        world.create("Namespace", &world.namespace, json!({})).await;
        world.create("Secret", "proxmox", json!({"stringData": world.credentials()})).await;
        world
            .create(
                "Secret",
                "bootstrap",
                json!({"stringData": {"value": USER_DATA, "format": "cloud-config"}}),
            )
            .await;
        world
    }

    /// Gives the token every privilege of the manual everywhere, as one that was made by hand may have.
    pub fn widen_token(&self) {
        let Self { proxmox, token, .. } = self;
        for grant in tokens::grants(Controller::Provider, proxmox.version()) {
            proxmox.revoke(&token.id, &grant.path);
        }
        proxmox.grant(&token.id, Grant::new("/", privileges::provider(proxmox.version())));
    }

    /// Gives the token on another path what it has on its own pool.
    pub fn grant_like_pool(&self, path: &str) {
        let held = self.proxmox.privileges(&self.token.id, &format!("/pool/{POOL}"));
        self.proxmox.grant(&self.token.id, Grant::new(path, held));
    }

    pub fn credentials(&self) -> Value {
        let Token { id, secret } = &self.token;
        json!({"url": self.proxmox.url(), "token": id, "secret": secret, "root_ca": self.proxmox.ca_pem()})
    }

    pub fn start(&mut self) {
        self.manager.spawn(pontoon_capi::run(self.manager_client.clone(), self.settings.clone()));
    }

    pub async fn stop(&mut self) {
        self.manager.shutdown().await;
    }

    pub async fn restart_with(&mut self, change: impl FnOnce(&mut Settings)) {
        self.stop().await;
        change(&mut self.settings);
        self.start();
    }

    /// A Cluster and its PVECluster, to which `patch` is applied.
    pub async fn add_cluster(&self, patch: Value) {
        self.add_cluster_as(CLUSTER, patch).await;
    }

    pub async fn add_cluster_as(&self, name: &str, patch: Value) {
        let reference = json!({"apiGroup": resource("PVECluster").group, "kind": "PVECluster", "name": name});
        let cluster = self.create("Cluster", name, json!({"spec": {"infrastructureRef": reference}})).await;
        let labels = json!({"cluster.x-k8s.io/cluster-name": name});
        let usual = json!({
            "metadata": {"ownerReferences": owned_by(&cluster), "labels": labels},
            "spec": {
                "controlPlaneEndpoint": {"host": "198.18.0.3"},
                "credentialsRef": {"name": "proxmox"},
                "bridge": "k8s",
                "ipv4Config": {"addresses": ["198.51.100.101-198.51.100.200"], "prefix": 24, "gateway": "198.51.100.1"},
            },
        });
        self.create("PVECluster", name, merged(usual, patch)).await;
    }

    pub async fn provision(&self, spec: Value) {
        self.add_cluster(json!({"spec": spec})).await;
        self.cluster_is("Ready").await;
        self.mark_provisioned().await;
    }

    pub async fn mark_provisioned(&self) {
        self.patch_status("Cluster", CLUSTER, json!({"initialization": {"infrastructureProvisioned": true}}))
            .await;
    }

    /// A worker of the usual template, with `spec` applied to its PVEMachine.
    pub async fn add_machine(&self, name: &str, spec: Value) {
        self.add_machine_as(name, json!({}), spec).await;
    }

    pub async fn add_machine_as(&self, name: &str, machine: Value, spec: Value) {
        let metadata = json!({"labels": {"cluster.x-k8s.io/cluster-name": CLUSTER}});
        let reference = json!({"apiGroup": resource("PVEMachine").group, "kind": "PVEMachine", "name": name});
        let usual = json!({"clusterName": CLUSTER, "bootstrap": {"dataSecretName": "bootstrap"}, "infrastructureRef": reference});
        let machine =
            self.create("Machine", name, merged(json!({"metadata": metadata, "spec": usual}), machine)).await;
        let metadata =
            json!({"labels": machine["metadata"]["labels"], "ownerReferences": owned_by(&machine)});
        let spec = merged(json!({"templateID": TEMPLATE}), spec);
        self.create("PVEMachine", name, json!({"metadata": metadata, "spec": spec})).await;
    }

    /// Adds a machine, and gives its VM once that runs.
    pub async fn boot(&self, name: &str, spec: Value) -> Guest {
        self.add_machine(name, spec).await;
        self.booted(name).await
    }

    pub async fn booted(&self, name: &str) -> Guest {
        self.machine_is(name, "WaitingForNode").await;
        self.vm(name)
    }

    pub async fn join(&self, name: &str) {
        self.patch_status("Machine", name, json!({"nodeRef": {"name": name}})).await;
    }

    /// Does what an IPAM provider does for one claim.
    pub async fn bind(&self, claim: &Value, address: Value) {
        let name = claim["metadata"]["name"].as_str().unwrap();
        let references = json!({"claimRef": {"name": name}, "poolRef": claim["spec"]["poolRef"]});
        self.create("IPAddress", name, json!({"spec": merged(address, references)})).await;
        self.patch_status("IPAddressClaim", name, json!({"addressRef": {"name": name}})).await;
    }

    pub async fn remove_machine(&self, name: &str) {
        self.delete("PVEMachine", name).await;
        self.gone("PVEMachine", name).await;
        self.delete("Machine", name).await;
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.proxmox.clear_hook();
        if !std::thread::panicking() {
            assert_eq!(self.proxmox.schema_violations(), [""; 0]);
            assert!(self.manager.try_join_next().is_none(), "the manager has ended");
        }
    }
}
