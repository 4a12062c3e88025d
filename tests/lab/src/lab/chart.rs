//! The CCM as a user installs it: from its chart, onto real nodes.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;

use super::Lab;
use crate::{binary, plan};

impl Lab {
    /// Loads the CCM's image into the real nodes, and installs the chart as the release `proxmox-ccm`.
    pub async fn install_chart(&self) -> Result<()> {
        let image = binary("pontoon-ccm.tar");
        ensure!(
            image.exists(),
            "the CCM's image is missing: run scripts/image --profile dev {}",
            image.display()
        );
        self.import_image(&image).await?;
        let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/../../chart");
        let helm = self.kubernetes().command("helm").args([
            "install",
            "proxmox-ccm",
            chart,
            "--namespace=kube-system",
        ]);
        let replicas = format!("--set=replicaCount={}", self.nodes().len().min(2));
        helm.args(["--wait", &replicas, "--values"]).arg(self.chart_values().await?).run().await?;
        self.wait_for_nodes(true).await
    }

    /// Writes Helm values for this lab, using only the predecessor's keys.
    pub async fn chart_values(&self) -> Result<PathBuf> {
        let (proxmox, token) = (self.proxmox(), &self.proxmox.ccm_token);
        let url = format!("{}/api2/json", proxmox.url());
        let mut values = json!({"proxmox": {"user": token.id, "apiToken": token.secret, "apiURL": url, "caCert": proxmox.ca_pem()}});
        let addresses: Vec<_> = self.agents().iter().map(|agent| agent.endpoint().ip()).collect();
        if let [first, others @ ..] = &addresses[..] {
            let [cert, key, ca] = self.ccm_files().await?.map(std::fs::read_to_string);
            values["lbmanager"] = json!({
                "hostname": if others.is_empty() { json!(first) } else { json!(addresses) },
                "port": plan::AGENT_PORT.to_string(),
                "tls": {"cert": cert?, "key": key?, "caCert": ca?},
            });
        }
        self.client.sandbox().write("values.json", values.to_string())
    }
}
