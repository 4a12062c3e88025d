//! Makes a change as a user does, and believes only what a user is told.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::Api;
use kube::api::{Patch, PatchParams};
use pontoon_lab::{Lab, Output, retry};
use serde_json::{Value, json};

use super::fault::restart_ccms;
use super::model::{Balancer, Change, Origin, Spec};
use super::traffic;
use crate::Services;

/// A Service has no generation, so after an edit this replaces the message of its condition. The CCM writes only to
/// the version that it has judged, so another message is its verdict on the edit.
const UNJUDGED: &str = "edited by the campaign";
/// lbctl's exit code.
const NOT_FOUND: i32 = 3;

/// Waits until the change is acknowledged, and then at once requires traffic to flow as it says.
pub async fn make(lab: &Lab, change: &Change) -> Result<Option<Balancer>> {
    let made = async {
        let address = match change.origin {
            Origin::Service => write_service(lab, change).await?,
            Origin::Lbctl => write_entry(lab, change).await?,
        };
        let origin = change.origin;
        let after = address.zip(change.spec).map(|(address, spec)| Balancer { origin, address, spec });
        traffic::check(lab, &change.probes(after)).await.context("it was acknowledged")?;
        anyhow::Ok(after)
    };
    made.await.with_context(|| format!("{change:?}"))
}

async fn write_service(lab: &Lab, Change { name, before, spec, .. }: &Change) -> Result<Option<IpAddr>> {
    let api = Api::<Service>::default_namespaced(lab.kube());
    if let Some(spec) = spec {
        let ports = json!([{"port": spec.port}]);
        let spec =
            json!({"type": "LoadBalancer", "ports": ports, "loadBalancerSourceRanges": spec.source_ranges()});
        let service =
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec});
        api.patch(name, &PatchParams::apply("campaign"), &Patch::Apply(service)).await?;
        if before.is_some() {
            let mark = json!({"status": {"conditions": [{"type": "lb.pontoon/Ready", "message": UNJUDGED}]}});
            api.patch_status(name, &PatchParams::default(), &Patch::Strategic(mark)).await?;
        }
    } else {
        api.delete(name, &Default::default()).await?;
    }
    retry("the Service to be Ready, or gone", || async {
        restart_ccms(lab).await?;
        match (api.get_opt(name).await?, spec) {
            (None, None) => Ok(None),
            (service, _) => {
                let service = service.context("it is gone")?;
                ensure!(spec.is_some(), "it still exists: {}", json!(service.status));
                ready_at(&service).map(Some)
            }
        }
    })
    .await
}

/// Its address, if it is Ready.
pub fn ready_at(service: &Service) -> Result<IpAddr> {
    let condition = Services::condition_of(service).context("it has no condition")?;
    ensure!(condition.status == "True" && condition.message != UNJUDGED, "it is {}", json!(condition));
    Services::addresses_of(service).first().copied().context("it is Ready without an address")
}

/// A command that fails is typed again, since it has promised nothing.
async fn write_entry(lab: &Lab, Change { name, spec, .. }: &Change) -> Result<Option<IpAddr>> {
    let Some(spec @ Spec { port, .. }) = spec else {
        let delete = || lab.lbctl(["delete", name]).output();
        let Output { status, stderr, .. } = delete().await?;
        ensure!(status.code() != Some(NOT_FOUND), "it was lost: {stderr}");
        if !status.success() {
            retry("lbctl to delete it", || async {
                let Output { status, stderr, .. } = delete().await?;
                ensure!(status.success() || status.code() == Some(NOT_FOUND), "{stderr}");
                Ok(())
            })
            .await?;
        }
        return Ok(None);
    };
    let ports = json!([{"port": port, "targets": [format!("{}:80", lab.node(1).address())]}]);
    let entry = json!({"name": name, "sourceRanges": spec.source_ranges(), "ports": ports}).to_string();
    let apply = || lab.lbctl(["apply", "-f", "-", "-o", "json"]).stdin(entry.clone()).run();
    let outcome: Value = serde_json::from_str(&retry("lbctl to apply it", apply).await?)?;
    let address = outcome[0]["addresses"][0].as_str();
    Ok(Some(address.with_context(|| format!("lbctl gave no address: {outcome}"))?.parse()?))
}
