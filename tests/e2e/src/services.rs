//! LoadBalancer Services, as a user makes and reads them.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Event, Namespace, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::{ListParams, Patch};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::wait_for;

/// The Services of one namespace. A call that the API server refuses panics.
pub struct Services {
    pub api: Api<Service>,
    events: Api<Event>,
}

impl Services {
    pub async fn in_new_namespace(client: Client, namespace: &str) -> Self {
        let object: Namespace =
            serde_json::from_value(json!({"metadata": {"name": namespace}})).expect("a Namespace");
        Api::all(client.clone()).create(&Default::default(), &object).await.expect("a new namespace");
        Self::in_namespace(client, namespace)
    }

    pub fn in_namespace(client: Client, namespace: &str) -> Self {
        Self { api: Api::namespaced(client.clone(), namespace), events: Api::namespaced(client, namespace) }
    }

    /// A LoadBalancer with TCP port 80, unless `spec` has another type or other ports.
    pub async fn create(&self, name: &str, annotations: Value, spec: Value) -> Service {
        let mut service = json!({"metadata": {"name": name, "annotations": annotations}, "spec": spec});
        for (key, default) in [("type", json!("LoadBalancer")), ("ports", json!([{"port": 80}]))] {
            if service["spec"][key].is_null() {
                service["spec"][key] = default;
            }
        }
        let service = serde_json::from_value(service).expect("a Service");
        self.api.create(&Default::default(), &service).await.expect("a new Service")
    }

    pub async fn get(&self, name: &str) -> Service {
        self.api.get(name).await.expect("the Service")
    }

    /// Applies a JSON merge patch.
    pub async fn patch(&self, name: &str, patch: Value) -> Service {
        self.api.patch(name, &Default::default(), &Patch::Merge(patch)).await.expect("a patched Service")
    }

    pub async fn annotate(&self, name: &str, annotations: Value) -> Service {
        self.patch(name, json!({"metadata": {"annotations": annotations}})).await
    }

    /// Returns at once. See [`Self::gone`].
    pub async fn delete(&self, name: &str) {
        self.api.delete(name, &Default::default()).await.expect("a deletion");
    }

    pub async fn gone(&self, name: &str) {
        wait_for(&format!("{name} to go"), async || {
            let service = self.api.get_opt(name).await?;
            ensure!(service.is_none(), "it is {}", json!(service));
            Ok(())
        })
        .await;
    }

    /// What its status holds now.
    pub async fn addresses(&self, name: &str) -> Vec<IpAddr> {
        Self::addresses_of(&self.get(name).await)
    }

    pub fn addresses_of(service: &Service) -> Vec<IpAddr> {
        let ingress =
            service.status.iter().filter_map(|status| status.load_balancer.as_ref()?.ingress.as_ref());
        ingress.flatten().filter_map(|ingress| ingress.ip.as_ref()?.parse().ok()).collect()
    }

    pub fn condition_of(service: &Service) -> Option<&Condition> {
        service.status.as_ref()?.conditions.as_ref()?.iter().find(|found| found.type_ == "lb.pontoon/Ready")
    }

    /// Waits until it is served as written, and gives its first address.
    pub async fn ready(&self, name: &str) -> IpAddr {
        self.ready_where(name, |_| true).await
    }

    pub async fn ready_at(&self, name: &str, address: IpAddr) {
        self.ready_where(name, |found| found == address).await;
    }

    pub async fn ready_where(&self, name: &str, fits: impl Fn(IpAddr) -> bool) -> IpAddr {
        wait_for(&format!("{name} to be ready"), async || {
            let service = self.api.get(name).await?;
            let ready = Self::condition_of(&service).is_some_and(|condition| condition.status == "True");
            let address = Self::addresses_of(&service).first().copied().filter(|found| ready && fits(*found));
            address.with_context(|| format!("its status is {}", json!(service.status)))
        })
        .await
    }

    /// Waits until its condition has this reason, and both that and a Warning Event have these words.
    pub async fn refused(&self, name: &str, reason: &str, words: &str) {
        wait_for(&format!("{name} to be refused as {reason}, with {words:?}"), async || {
            let service = self.api.get(name).await?;
            let condition = Self::condition_of(&service).context("it has no condition")?;
            let fits =
                condition.status != "True" && condition.reason == reason && condition.message.contains(words);
            ensure!(fits, "its condition is {}", json!(condition));
            Ok(())
        })
        .await;
        self.reported(name, "Warning", words).await;
    }

    /// Waits for an Event of this type whose reason or message has these words.
    pub async fn reported(&self, name: &str, kind: &str, words: &str) {
        wait_for(&format!("a {kind} Event on {name} with {words:?}"), async || {
            let events = self.events(name).await?;
            let found = events.iter().any(|event| event.starts_with(kind) && event.contains(words));
            ensure!(found, "it has {events:#?}");
            Ok(())
        })
        .await;
    }

    /// One line for each: type, reason, count and message.
    pub async fn events(&self, name: &str) -> Result<Vec<String>> {
        let events =
            self.events.list(&ListParams::default().fields(&format!("involvedObject.name={name}"))).await?;
        let line = |Event { type_, reason, count, message, .. }| {
            [type_, reason, count.map(|count| format!("x{count}")), message]
                .map(Option::unwrap_or_default)
                .join(" ")
        };
        Ok(events.into_iter().map(line).collect())
    }
}
