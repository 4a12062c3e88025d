//! The lab's management clusters, and what a user of clusterctl would have to hand.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Lab;
use crate::cluster_api::{Core, MOVE_LABEL, Management};
use crate::objects::Objects;
use crate::proxmox::TEMPLATE;
use crate::vm::Vms;
use crate::{ApiServer, Controller, Layout, clusterctl, locked, plan};

/// The simulator's tasks take a hundredth of their real time, so the provider looks more often than it would.
const PROVIDER_ARGS: [&str; 2] = ["--poll-interval=250ms", "--retry-interval=2s"];
const PROVIDER: &str = "pontoon-capi";

impl Lab {
    /// Makes the lab's Kubernetes a management cluster, with the installer's three Secrets in `default`.
    /// Each further call starts another one, which has no Secrets, on hosts `control2` and `capi2`.
    pub async fn add_management(&self, core: Core) -> Result<Arc<Management>> {
        let _turn = self.growing.lock().await;
        let (layout, count) = (self.options.layout, u16::try_from(self.managements().len())?);
        let suffix = if count == 0 { String::new() } else { (count + 1).to_string() };
        let kubernetes = if count == 0 {
            let kubernetes = self.kubernetes.clone().context("this lab has no Kubernetes")?;
            self.create_credentials(&kubernetes).await?;
            kubernetes
        } else {
            let seat = layout.other_api_server(count);
            let host =
                self.switch.add_host(&format!("control{suffix}"), &[seat], Some(layout.gateway())).await?;
            Arc::new(ApiServer::start_on(host, &self.options.api_server_args).await?)
        };
        let vms = self.vms.get_or_try_init(async || {
            let etcd = self.switch.add_host("etcd", &[layout.workload_etcd()], None).await?;
            Vms::start(self.proxmox().clone(), self.switch.clone(), etcd)
        });
        let running = core.start(&kubernetes, &vms.await?.api_servers).await?;
        self.start_provider(&format!("capi{suffix}"), &kubernetes).await?;
        let management = Arc::new(Management { core, kubernetes, _running: running });
        locked(&self.managements).push(management.clone());
        Ok(management)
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

    /// It has the rights of `capi/rbac.yaml`, and no others.
    async fn start_provider(&self, name: &str, kubernetes: &ApiServer) -> Result<()> {
        let mut manifests =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../capi/rbac.yaml"))?;
        for (kind, role) in [("ClusterRole", PROVIDER), ("Role", "pontoon-capi-leader-election")] {
            let binding = json!({
                "apiVersion": "rbac.authorization.k8s.io/v1",
                "kind": format!("{kind}Binding"),
                "metadata": {"name": role},
                "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": role},
                "subjects": [{"kind": "User", "name": PROVIDER}],
            });
            manifests += &format!("---\n{binding}\n");
        }
        kubernetes.kubectl(["create", "--validate=false", "--filename=-"]).stdin(manifests).run().await?;

        let (host, dir, command) = self.controller_host(name, PROVIDER, kubernetes).await?;
        let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(dir.join("kubeconfig"))?)?;
        kubeconfig["users"][0]["user"]["as"] = PROVIDER.into();
        std::fs::write(dir.join("kubeconfig"), kubeconfig.to_string())?;
        let provider = Arc::new(Controller::new(host, command, dir, PROVIDER_ARGS.map(String::from).into()));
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
            ("CLUSTER_NAME", name),
            ("KUBERNETES_VERSION", version.trim()),
            ("TEMPLATE_VMID", &template),
            ("BRIDGE", if layout == Layout::Flat { plan::PROXMOX_BRIDGE } else { plan::PROXMOX_VNET }),
            ("NODE_IP_RANGES", &range),
            ("IP_PREFIX", &prefix),
            ("GATEWAY", &gateway),
            ("DNS_SERVERS", &format!("[{}]", plan::INTERNET.v4())),
            ("VM_SSH_KEYS", "ssh-ed25519 AAAA lab"),
        ];
        clusterctl::generate(flavor, &[&own, values].concat())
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
