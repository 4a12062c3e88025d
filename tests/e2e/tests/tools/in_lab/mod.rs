//! Doctors and metrics with a real API server and a real agent. One lab serves them in turn.

mod doctors;
mod metrics;

use anyhow::{Context, Result, ensure};
use pontoon_lab::{Lab, Options};
use serde_json::Value;

use self::doctors::{agents_and_certificates_are_judged, nodes_and_clusters_are_only_read};
use self::metrics::{ccm_metrics_follow_proxmox, provider_metrics_count_its_calls};
use crate::support::manifest;

#[tokio::test(flavor = "multi_thread")]
async fn doctors_and_metrics() -> Result<()> {
    let ccm_args = ["--logging-format=json", "--node-monitor-period=200ms"].map(String::from).into();
    let lab = Lab::start(Options { nodes: 1, ccm_args, ..Options::default() }).await?;
    let provider = lab.add_provider().await?;
    ccm_metrics_follow_proxmox(&lab).await?;
    provider_metrics_count_its_calls(&lab, &provider).await?;
    provider.stop().await?;
    lab.ccm().stop().await?;
    for line in lab.ccm().log().lines() {
        let entry: Value = serde_json::from_str(line).with_context(|| line.to_owned())?;
        ensure!(["timestamp", "level", "message"].iter().all(|key| entry[key].is_string()), "{line}");
    }
    agents_and_certificates_are_judged(&lab).await?;
    nodes_and_clusters_are_only_read(&lab).await
}

async fn apply(lab: &Lab, namespace: &str, objects: &[Value]) -> Result<()> {
    lab.kubernetes().kubectl(["apply", "-n", namespace, "-f-"]).stdin(manifest(objects)).run().await.map(drop)
}
