//! A management cluster: Cluster API and the provider, as `clusterctl init` installs them.

mod definitions;
mod installation;
mod managers;
pub mod release;

use std::ffi::OsStr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::Patch;
use kube::{Api, ResourceExt};
use serde_json::json;

pub use self::installation::Clusterctl;
pub(crate) use self::managers::Pod;
use crate::{ApiServer, Command, Process, retry};

pub(crate) const MOVE_LABEL: &str = "clusterctl.cluster.x-k8s.io/move";

pub struct Management {
    kubernetes: Arc<ApiServer>,
    clusterctl: Clusterctl,
    _processes: Vec<Process>,
}

impl Management {
    /// Runs `clusterctl init`, with the provider's images in `registry`, and starts Cluster API's own managers.
    /// The provider's Deployment is left to the caller, or to a kubelet.
    pub async fn start(kubernetes: Arc<ApiServer>, registry: &str) -> Result<Self> {
        let clusterctl = Clusterctl::prepare(&kubernetes, registry).await?;
        clusterctl.command(["init", "--infrastructure=pontoon"]).run().await?;
        Self::run(kubernetes, clusterctl).await
    }

    /// Starts Cluster API's own managers, once `clusterctl init` has installed them.
    pub(crate) async fn run(kubernetes: Arc<ApiServer>, clusterctl: Clusterctl) -> Result<Self> {
        // Only now, since the garbage collector looks for new kinds but twice a minute.
        let kubernetes_controllers = kubernetes.start_management_controllers()?;
        wait_for_aggregated_roles(&kubernetes).await?;
        let mut processes = managers::start(&kubernetes).await?;
        processes.push(kubernetes_controllers);
        Ok(Self { kubernetes, clusterctl, _processes: processes })
    }

    /// `clusterctl init --wait-providers` waits for this.
    pub(crate) async fn mark_available(&self) -> Result<()> {
        let client = self.kubernetes.client();
        let available =
            Patch::Merge(json!({"status": {"conditions": [{"type": "Available", "status": "True"}]}}));
        for deployment in Api::<Deployment>::all(client.clone()).list(&Default::default()).await? {
            let api =
                Api::<Deployment>::namespaced(client.clone(), &deployment.namespace().unwrap_or_default());
            api.patch_status(&deployment.name_any(), &Default::default(), &available).await?;
        }
        Ok(())
    }

    pub fn kubernetes(&self) -> &ApiServer {
        &self.kubernetes
    }

    pub fn clusterctl(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        self.clusterctl.command(args)
    }

    pub async fn move_to(&self, target: &Self, namespace: &str) -> Result<()> {
        let kubeconfig = target.kubernetes.kubeconfig_for(target.kubernetes.address())?;
        let command = self.clusterctl(["move", "--namespace", namespace, "--to-kubeconfig"]);
        command.arg(kubeconfig).run().await.map(drop)
    }
}

/// A manager that starts without its rights ends, and nothing here would start it again.
async fn wait_for_aggregated_roles(kubernetes: &ApiServer) -> Result<()> {
    let roles = Api::<ClusterRole>::all(kubernetes.client());
    let filled = || async {
        for role in roles.list(&Default::default()).await? {
            let is_empty = role.rules.as_ref().is_none_or(Vec::is_empty);
            ensure!(role.aggregation_rule.is_none() || !is_empty, "{} has no rules", role.name_any());
        }
        Ok(())
    };
    retry("the aggregated ClusterRoles", filled).await
}
