//! A stand-in for Cluster API's core, kubeadm bootstrap and kubeadm control-plane controllers.
//!
//! It keeps the order of their steps, and what each waits for, as of v1.14. It has no MachineSets, failure domains,
//! ClusterClasses or IPAM, and remediates nothing. Each pass looks at everything, and a write that loses a race is
//! made again by the pass which that race sets off.

mod bootstrap;
mod cluster;
mod control_plane;
mod deployment;
mod machine;
mod replicas;
mod resource_set;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::background::Background;
use crate::mirror::Mirror;
use crate::objects::{Fields, Object, Objects, is_status, items, text};
use crate::vm::ApiServers;
use crate::{ApiServer, Host};

const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
const CONTROL_PLANE: &str = "cluster.x-k8s.io/control-plane";
const PAUSED: &str = "cluster.x-k8s.io/paused";
const KINDS: [&str; 14] = [
    "Cluster",
    "ClusterResourceSet",
    "ClusterResourceSetBinding",
    "ConfigMap",
    "KubeadmConfig",
    "KubeadmConfigTemplate",
    "KubeadmControlPlane",
    "Machine",
    "MachineDeployment",
    "MachineHealthCheck",
    "PVECluster",
    "PVEMachine",
    "PVEMachineTemplate",
    "Secret",
];
/// Workload clusters are not watched, so they are asked this often while anything waits for them.
const TICK: Duration = Duration::from_millis(500);

struct StandIn {
    objects: Objects,
    mirror: Mirror,
    /// From where workload clusters are reached.
    host: Host,
    api_servers: ApiServers,
    /// By their kubeconfig.
    workloads: RefCell<BTreeMap<String, Objects>>,
    log: String,
    /// The last error of each object, which is not logged twice.
    errors: RefCell<BTreeMap<String, String>>,
}

pub fn start(kubernetes: &ApiServer, api_servers: ApiServers) -> Result<Background> {
    let (host, config, log) =
        (kubernetes.host().clone(), kubernetes.config(), kubernetes.own_name("stand-in"));
    Background::start(async move || {
        let started = async {
            let objects = Objects(config.try_into()?);
            anyhow::Ok((Mirror::start(&objects, &KINDS, 290).await?, objects))
        };
        let (mirror, objects) = match started.await {
            Ok(started) => started,
            Err(error) => return host.sandbox().log(&log, format!("{error:#}")),
        };
        let (workloads, errors) = Default::default();
        let stand_in = StandIn { objects, mirror, host, api_servers, workloads, log, errors };
        loop {
            for cluster in stand_in.mirror.list("Cluster") {
                Scope { stand_in: &stand_in, objects: &stand_in.objects, cluster: &cluster }.pass().await;
            }
            stand_in.mirror.changed(TICK).await;
        }
    })
}

/// One Cluster, and what belongs to it.
struct Scope<'a> {
    stand_in: &'a StandIn,
    objects: &'a Objects,
    cluster: &'a Object,
}

impl Scope<'_> {
    async fn pass(&self) {
        if self.cluster.spec()["paused"] == true {
            return;
        }
        self.attempt(self.cluster, cluster::reconcile(self)).await;
        if let Ok(plane) = self.referenced(&self.cluster.spec()["controlPlaneRef"]) {
            self.attempt(&plane, control_plane::reconcile(self, &plane)).await;
        }
        for workers in self.members("MachineDeployment") {
            self.attempt(&workers, deployment::reconcile(self, &workers)).await;
        }
        for member in self.members("Machine") {
            self.attempt(&member, machine::reconcile(self, &member)).await;
        }
        for set in self.all("ClusterResourceSet") {
            self.attempt(&set, resource_set::reconcile(self, &set)).await;
        }
    }

    async fn attempt(&self, object: &Object, reconcile: impl Future<Output = Result<()>>) {
        if object.annotations().contains_key(PAUSED) {
            return;
        }
        let key = format!("{} {} of {}", object.kind_name(), object.name(), self.cluster.name());
        match Box::pin(reconcile).await {
            Ok(()) => drop(self.stand_in.errors.borrow_mut().remove(&key)),
            Err(error) if is_status(&error, 409) => {}
            Err(error) => {
                let last = self.stand_in.errors.borrow_mut().insert(key.clone(), error.to_string());
                if last != Some(error.to_string()) {
                    self.log(format!("{key}: {error:#}"));
                }
            }
        }
    }

    fn log(&self, line: String) {
        self.stand_in.host.sandbox().log(&self.stand_in.log, line);
    }

    fn namespace(&self) -> &str {
        self.cluster.scope()
    }

    /// In the Cluster's namespace, oldest first.
    fn all(&self, kind: &str) -> Vec<Arc<Object>> {
        let mut objects = self.stand_in.mirror.list(kind);
        objects.retain(|object| object.scope() == self.namespace());
        objects
    }

    fn members(&self, kind: &str) -> Vec<Arc<Object>> {
        let mut objects = self.all(kind);
        objects.retain(|object| object.spec()["clusterName"] == self.cluster.name());
        objects
    }

    fn find(&self, kind: &str, name: &str) -> Option<Arc<Object>> {
        self.stand_in.mirror.get(kind, self.namespace(), name)
    }

    fn referenced(&self, reference: &Value) -> Result<Arc<Object>> {
        let (kind, name) = (text(&reference["kind"]), text(&reference["name"]));
        anyhow::ensure!(KINDS.contains(&kind), "the stand-in knows nothing of {reference}");
        self.find(kind, name).with_context(|| format!("waiting for {kind} {name}"))
    }

    /// Deletes what a reference names, and says whether it is gone.
    async fn ensure_gone(&self, reference: &Value) -> Result<bool> {
        let (kind, name) = (text(&reference["kind"]), text(&reference["name"]));
        Ok(name.is_empty() || self.objects.ensure_gone(kind, self.namespace(), name).await?)
    }

    /// The Cluster's Secret of a purpose, such as `ca`.
    fn secret(&self, purpose: &str) -> Result<Arc<Object>> {
        self.referenced(&json!({"kind": "Secret", "name": format!("{}-{purpose}", self.cluster.name())}))
    }

    async fn create_secret(&self, name: &str, owner: &Object, data: Value) -> Result<()> {
        let metadata = json!({
            "name": name,
            "namespace": self.namespace(),
            "labels": {CLUSTER_NAME: self.cluster.name()},
            "ownerReferences": [owner.as_controller()],
        });
        let secret = json!({"metadata": metadata, "type": "cluster.x-k8s.io/secret", "stringData": data});
        self.objects.create("Secret", secret).await.map(drop)
    }

    fn has_reached(&self, milestone: &str) -> bool {
        self.cluster.status()["initialization"][milestone] == true
    }

    /// As `host:port`.
    fn endpoint(&self) -> Option<String> {
        let endpoint = &self.cluster.spec()["controlPlaneEndpoint"];
        let (host, port) = (endpoint["host"].as_str()?, endpoint["port"].as_u64()?);
        Some(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }

    /// The workload cluster, through its endpoint.
    async fn workload(&self) -> Result<Objects> {
        let kubeconfig = self.secret("kubeconfig")?.entry("value")?;
        if let Some(known) = self.stand_in.workloads.borrow().get(&kubeconfig) {
            return Ok(known.clone());
        }
        let objects = Objects(self.stand_in.host.kube_config(&kubeconfig).await?.try_into()?);
        self.stand_in.workloads.borrow_mut().insert(kubeconfig, objects.clone());
        Ok(objects)
    }
}

fn find_condition<'a>(object: &'a Object, kind: &str) -> &'a Value {
    items(&object.status()["conditions"]).find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

fn condition(object: &Object, kind: &str, holds: bool, reason: &str) -> Value {
    let (old, status) = (find_condition(object, kind), if holds { "True" } else { "False" });
    let since = if old["status"] == status { old["lastTransitionTime"].clone() } else { now().into() };
    json!({"type": kind, "status": status, "reason": reason, "message": "", "lastTransitionTime": since})
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

/// Lower-case letters and digits.
fn random(length: usize) -> String {
    uuid::Uuid::new_v4().simple().to_string().chars().rev().take(length).collect()
}
