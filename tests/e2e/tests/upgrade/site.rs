//! The lab in which the state is recorded, and in which it is restored.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use kube::Api;
use kube::api::DynamicObject;
use pontoon_e2e::wait_for;
use pontoon_lab::{Command, Lab, Options, resource};
use pontoon_simulator::{Grant, privileges};
use serde_json::{Value, json};

/// Of the Services.
pub const NAMESPACE: &str = "shop";
pub const CLUSTER: &str = "prod";
pub const CONTROL_PLANE: &str = "prod-control-plane";
pub const WORKER: &str = "prod-worker";
/// A port of the cluster's endpoint on which a simulated node answers.
pub const EXTRA_PORT: u16 = 8080;

/// Nothing of Pontoon runs in it. The host `node3` has no Node or VM, and answers for the control-plane machine.
pub async fn start() -> Result<Lab> {
    let lab = Lab::start(Options {
        agents: 2,
        peer_link: true,
        start_agents: false,
        ccm: false,
        ..Options::default()
    })
    .await?;
    api_in(&lab, "Node", "").delete("node3", &Default::default()).await?;
    lab.proxmox().remove_guest(lab.node(3).vmid());
    let [cert, key] = ["ccm.pem", "ccm-key.pem"].map(|name| clients(&lab).join(name));
    lab.ccm().configure(json!({"lbmanager": {"cert_file": cert, "key_file": key}}))?;
    Ok(lab)
}

/// The Secrets for Proxmox are not part of the state, since each simulator has a CA of its own.
pub async fn start_provider(lab: &Lab) -> Result<()> {
    let proxmox = lab.proxmox();
    let token = proxmox.add_token("reader@pve!ccm", &[Grant::new("/", privileges::ccm(proxmox.version()))]);
    let data =
        json!({"url": proxmox.url(), "token": token.id, "secret": token.secret, "root_ca": proxmox.ca_pem()});
    create(lab, "Secret", "proxmox-reader", json!({"stringData": data})).await?;
    lab.add_provider().await.map(drop)
}

/// The folder of the scoped certificates.
pub fn clients(lab: &Lab) -> PathBuf {
    lab.dir().join("clients")
}

pub fn as_holder_of(lab: &Lab, certificate: &str) -> Command {
    let file = |ending| clients(lab).join(format!("{certificate}{ending}"));
    lab.lbctl(["--cert"]).arg(file(".pem")).arg("--key").arg(file("-key.pem"))
}

pub async fn lbctl(lab: &Lab, args: &[&str]) -> Result<Value> {
    Ok(serde_json::from_str(&lab.lbctl(args).args(["-o", "json"]).run().await?)?)
}

pub fn api(lab: &Lab, kind: &str) -> Api<DynamicObject> {
    api_in(lab, kind, "default")
}

/// With no namespace, for the whole cluster.
pub fn api_in(lab: &Lab, kind: &str, namespace: &str) -> Api<DynamicObject> {
    match namespace {
        "" => Api::all_with(lab.kube(), &resource(kind)),
        _ => Api::namespaced_with(lab.kube(), namespace, &resource(kind)),
    }
}

pub async fn get(lab: &Lab, kind: &str, namespace: &str, name: &str) -> Result<Value> {
    Ok(json!(api_in(lab, kind, namespace).get(name).await?))
}

pub async fn create(lab: &Lab, kind: &str, name: &str, mut object: Value) -> Result<Value> {
    let head = json!({"apiVersion": resource(kind).api_version, "kind": kind, "metadata": {"name": name}});
    pontoon_lab::merge(&mut object, &head);
    Ok(json!(api(lab, kind).create(&Default::default(), &serde_json::from_value(object)?).await?))
}

pub async fn is_ready(lab: &Lab, kind: &str, name: &str) {
    wait_for(&format!("{kind} {name} to be Ready"), async || {
        let status = get(lab, kind, "default", name).await?["status"].take();
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        ensure!(conditions.any(|it| it["type"] == "Ready" && it["status"] == "True"), "{status}");
        Ok(())
    })
    .await;
}
