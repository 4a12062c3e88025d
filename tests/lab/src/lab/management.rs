//! The lab's management clusters, and what a user of clusterctl would have to hand.

use std::sync::Arc;

use anyhow::{Context, Result};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use pontoon_simulator::Simulator;
use serde_json::json;

use super::Lab;
use crate::cluster_api::{Clusterctl, MOVE_LABEL, Management, Pod};
use crate::objects::Objects;
use crate::proxmox::TEMPLATE;
use crate::vm::Vms;
use crate::{ApiServer, Controller, WAIT_TIMEOUT, locked, plan, retry_within};

/// The simulator's tasks take a hundredth of their real time, so the provider looks more often than it would.
const PROVIDER_ARGS: [&str; 2] = ["--poll-interval=250ms", "--retry-interval=2s"];
/// No image is pulled from it: the provider and the CCM run as processes.
const REGISTRY: &str = "pontoon.test";

impl Lab {
    /// Makes the lab's Kubernetes a management cluster, with the installer's three Secrets in `default`.
    /// Each further call starts another one, which has no Secrets, on a host `control2`.
    ///
    /// It starts no provider, and no VM boots. The provider's Deployment takes its image from `registry`.
    pub async fn init_management(&self, registry: &str) -> Result<Arc<Management>> {
        let _turn = self.growing.lock().await;
        let (layout, count) = (self.options.layout, u16::try_from(self.managements().len())?);
        let kubernetes = if count == 0 {
            let kubernetes = self.kubernetes.clone().context("this lab has no Kubernetes")?;
            self.create_credentials(&kubernetes).await?;
            kubernetes
        } else {
            let (name, address_pair) = (format!("control{}", count + 1), layout.other_api_server(count));
            let host = self.switch.add_host(&name, &[address_pair], Some(layout.gateway())).await?;
            Arc::new(ApiServer::start_on(host, &self.options.api_server_args).await?)
        };
        let management = Arc::new(Management::start(kubernetes, registry).await?);
        locked(&self.managements).push(management.clone());
        Ok(management)
    }

    /// As [`Self::init_management`], with simulated VMs, and the provider on a host `capi` or `capi2`.
    pub async fn add_management(&self) -> Result<Arc<Management>> {
        let management = self.init_management(REGISTRY).await?;
        self.provide_vms(management.kubernetes(), self.proxmox()).await?;
        Ok(management)
    }

    /// Waits for the caller's own `clusterctl init` in the lab's Kubernetes, and then does the work of a kubelet for
    /// what that has installed. The VMs of `proxmox` boot.
    pub async fn follow_clusterctl_init(&self, clusterctl: Clusterctl, proxmox: &Simulator) -> Result<()> {
        let kubernetes = self.kubernetes.clone().context("this lab has no Kubernetes")?;
        // clusterctl notes each provider after its components, and ours comes last.
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
            "clusterctl.cluster.x-k8s.io",
            "v1alpha3",
            "Provider",
        ));
        let providers = Api::<DynamicObject>::namespaced_with(kubernetes.client(), "pontoon-system", &kind);
        let noted = || async { anyhow::Ok(providers.get("infrastructure-pontoon").await?) };
        retry_within("clusterctl to install the provider", 4 * WAIT_TIMEOUT, noted).await?;
        let management = Arc::new(Management::run(kubernetes.clone(), clusterctl).await?);
        locked(&self.managements).push(management.clone());
        self.provide_vms(&kubernetes, proxmox).await?;
        management.mark_available().await
    }

    async fn provide_vms(&self, kubernetes: &ApiServer, proxmox: &Simulator) -> Result<()> {
        let _turn = self.growing.lock().await;
        let vms = self.vms.get_or_try_init(async || {
            let etcd = self
                .switch
                .add_host("etcd", &[self.options.kubernetes_layout().workload_etcd()], None)
                .await?;
            Vms::start(proxmox.clone(), self.switch.clone(), etcd)
        });
        vms.await?;
        self.start_provider(&kubernetes.host().name().replace("control", "capi"), kubernetes).await
    }

    pub fn managements(&self) -> Vec<Arc<Management>> {
        locked(&self.managements).clone()
    }

    async fn create_credentials(&self, kubernetes: &ApiServer) -> Result<()> {
        let mut secrets = vec![
            ("pontoon-proxmox", self.proxmox.credentials(&self.proxmox.prepare_for_provider())),
            ("pontoon-ccm", self.proxmox.credentials(&self.proxmox.ccm_token)),
        ];
        if self.options.agents > 0 {
            let agents: Vec<_> = self.agents().iter().map(|agent| agent.endpoint().to_string()).collect();
            let [cert, key, ca] = self.client_files().map(std::fs::read_to_string);
            let data = json!({"agents": agents.join(","), "tls.crt": cert?, "tls.key": key?, "ca.crt": ca?});
            secrets.push(("pontoon-agents", data));
        }
        for (name, data) in secrets {
            let metadata = json!({"name": name, "namespace": "default", "labels": {MOVE_LABEL: ""}});
            Objects(kubernetes.client())
                .create("Secret", json!({"metadata": metadata, "stringData": data}))
                .await?;
        }
        Ok(())
    }

    /// It has the arguments and the ServiceAccount of its Deployment.
    async fn start_provider(&self, name: &str, kubernetes: &ApiServer) -> Result<()> {
        let Pod { mut args, kubeconfig } = Pod::of(kubernetes, "infrastructure-pontoon").await?;
        args.extend(PROVIDER_ARGS.map(String::from).into_iter().chain(self.options.provider_args.clone()));
        let (host, dir, command) = self.controller_host(name, "pontoon-capi", kubernetes).await?;
        std::fs::write(dir.join("kubeconfig"), kubeconfig)?;
        let provider = Arc::new(Controller::new(host, command, dir, args));
        provider.start().await?;
        locked(&self.controllers).insert(name.into(), provider);
        Ok(())
    }

    /// `clusterctl generate cluster`, with this lab's values beneath the given ones. The default flavor is `""`.
    pub async fn generate(&self, name: &str, flavor: &str, values: &[(&str, &str)]) -> Result<String> {
        let layout = self.options.layout;
        let range = match values.iter().any(|(key, _)| *key == "NODE_IP_RANGES") {
            true => String::new(),
            false => self.node_range(name)?,
        };
        // Whatever is asked for, the VMs run this machine's programs, and kubeadm refuses a version far from its own.
        let version = self.client.command("kubeadm").args(["version", "--output=short"]).run().await?;
        let (template, gateway) = (TEMPLATE.to_string(), layout.gateway().v4().to_string());
        let prefix = layout.gateway().network.v4.prefix_len().to_string();
        let own = [
            ("KUBERNETES_VERSION", version.trim()),
            ("TEMPLATE_VMID", &template),
            ("BRIDGE", layout.proxmox_bridge()),
            ("NODE_IP_RANGES", &range),
            ("IP_PREFIX", &prefix),
            ("GATEWAY", &gateway),
            ("DNS_SERVERS", &format!("[{}]", plan::INTERNET.v4())),
            ("VM_SSH_KEYS", "ssh-ed25519 AAAA lab"),
        ];
        let management = self.managements().into_iter().next().context("this lab has no Cluster API")?;
        let command = management.clusterctl(["generate", "cluster", "--flavor", flavor, "--", name]);
        own.iter().chain(values).fold(command, |command, (key, value)| command.env(key, value)).run().await
    }

    /// Each name keeps the range that it was first given.
    fn node_range(&self, name: &str) -> Result<String> {
        let mut names = locked(&self.cluster_names);
        let index = names.iter().position(|known| known == name).unwrap_or_else(|| {
            names.push(name.into());
            names.len() - 1
        });
        let range = self.options.layout.vm_ranges().nth(index);
        let [first, last] =
            range.context("the lab has no range left for another cluster: give NODE_IP_RANGES")?;
        Ok(format!("[{}-{}]", first.v4(), last.v4()))
    }
}
