//! A world's Kubernetes objects, as JSON.

use anyhow::{Context, ensure};
use kube::Api;
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams};
use pontoon_e2e::wait_for;
use pontoon_lab::resource;
use serde_json::{Value, json};

use super::{CLUSTER, RECORD, World, condition, merged};

impl World {
    pub fn api(&self, kind: &str) -> Api<DynamicObject> {
        match kind {
            "Namespace" | "Node" => Api::all_with(self.client.clone(), &resource(kind)),
            _ => Api::namespaced_with(self.client.clone(), &self.namespace, &resource(kind)),
        }
    }

    pub async fn try_create(&self, kind: &str, name: &str, body: Value) -> kube::Result<Value> {
        let head =
            json!({"apiVersion": resource(kind).api_version, "kind": kind, "metadata": {"name": name}});
        let object = serde_json::from_value(merged(body, head)).unwrap();
        Ok(json!(self.api(kind).create(&PostParams::default(), &object).await?))
    }

    pub async fn create(&self, kind: &str, name: &str, body: Value) -> Value {
        self.try_create(kind, name, body).await.unwrap()
    }

    /// Null if there is none.
    pub async fn get(&self, kind: &str, name: &str) -> Value {
        json!(self.api(kind).get_opt(name).await.unwrap())
    }

    pub async fn list(&self, kind: &str) -> Vec<Value> {
        self.api(kind)
            .list(&ListParams::default())
            .await
            .unwrap()
            .iter()
            .map(|object| json!(object))
            .collect()
    }

    pub async fn try_patch(&self, kind: &str, name: &str, patch: Value) -> kube::Result<()> {
        self.api(kind).patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) {
        self.try_patch(kind, name, patch).await.unwrap();
    }

    pub async fn patch_status(&self, kind: &str, name: &str, status: Value) {
        let patch = Patch::Merge(json!({"status": status}));
        self.api(kind).patch_status(name, &PatchParams::default(), &patch).await.unwrap();
    }

    /// Returns once the manager has seen the change.
    pub async fn change_cluster(&self, spec: Value) {
        self.patch("PVECluster", CLUSTER, json!({"spec": spec})).await;
        let seen = |it: &Value| condition(it, "Ready")["observedGeneration"] == it["metadata"]["generation"];
        self.until("PVECluster", CLUSTER, "be seen", seen).await;
    }

    pub async fn delete(&self, kind: &str, name: &str) {
        self.api(kind).delete(name, &DeleteParams::default()).await.unwrap();
    }

    pub async fn until(&self, kind: &str, name: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("{kind} {name} to {what}"), async || {
            let object = self.get(kind, name).await;
            ensure!(holds(&object), "{}\n{}", object["status"], object["metadata"]["annotations"][RECORD]);
            Ok(object)
        })
        .await
    }

    pub async fn gone(&self, kind: &str, name: &str) {
        self.until(kind, name, "be gone", Value::is_null).await;
    }

    /// Waits for a step, and gives the status.
    pub async fn machine_is(&self, name: &str, step: &str) -> Value {
        self.until("PVEMachine", name, &format!("be at {step}"), |it| it["status"]["step"] == step).await["status"].take()
    }

    /// Waits for a reason of the Ready condition, and gives its message.
    pub async fn cluster_is(&self, reason: &str) -> Value {
        let reached = |it: &Value| condition(it, "Ready")["reason"] == reason;
        condition(&self.until("PVECluster", CLUSTER, &format!("be {reason}"), reached).await, "Ready")["message"].clone()
    }

    pub async fn event(&self, reason: &str) -> Value {
        wait_for(&format!("the Event {reason}"), async || {
            self.list("Event")
                .await
                .into_iter()
                .find(|event| event["reason"] == reason)
                .context("there is none")
        })
        .await
    }
}
