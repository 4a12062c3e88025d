//! The Services of one namespace, which either the CCM serves or the bare client pretends to.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Service;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use pontoon_lab::plan;
use serde_json::json;

use super::kubernetes::{IN_FLIGHT, Kubernetes, MERGE, STRATEGIC, Version, Watch, for_all};
use super::{Side, Stage};

pub struct Services {
    kubernetes: Kubernetes,
    api: Api<Service>,
    path: String,
}

pub fn name(number: usize) -> String {
    format!("s{number}")
}

pub fn address(service: &Service) -> Option<IpAddr> {
    pontoon_e2e::Services::addresses_of(service).first().copied()
}

impl Services {
    pub async fn new(Stage { kubernetes, .. }: &Stage) -> Result<Self> {
        let namespace = kubernetes.new_namespace().await?;
        let api = Api::namespaced(kubernetes.client(), &namespace);
        Ok(Self {
            kubernetes: kubernetes.clone(),
            api,
            path: format!("/api/v1/namespaces/{namespace}/services"),
        })
    }

    /// A new namespace, with so many Services that the CCM serves.
    pub async fn served(stage: &Stage, count: usize) -> Result<Self> {
        let services = Self::new(stage).await?;
        services.burst(Side::Pontoon, count, services.watch().await?).await?;
        Ok(services)
    }

    pub async fn watch(&self) -> Result<Watch<Service>> {
        Watch::open(self.api.clone()).await
    }

    pub async fn create(&self, side: Side, number: usize) -> Result<Version> {
        let class = if side == Side::Pontoon { "pontoon/ipvs" } else { "example.com/bare" };
        let spec = json!({"type": "LoadBalancer", "loadBalancerClass": class, "ports": [{"port": 80}]});
        self.kubernetes.create(&self.path, json!({"metadata": {"name": name(number)}, "spec": spec})).await
    }

    /// The two writes that the CCM makes to a new Service.
    pub async fn pretend_to_serve(&self, number: usize, created: Version) -> Result<()> {
        let path = format!("{}/{}/status?fieldManager=bare", self.path, name(number));
        let conditions = |status, reason, message| {
            let (kind, now) = ("lb.pontoon/Ready", jiff::Timestamp::now());
            json!([{"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": now}])
        };
        let mut claim = json!({"metadata": created});
        claim["metadata"]["finalizers"] = json!(["service.kubernetes.io/load-balancer-cleanup"]);
        claim["status"]["conditions"] = conditions("Unknown", "Pending", "waiting for the agents");
        let claimed = self.kubernetes.patch(&path, STRATEGIC, claim).await?;

        let status = json!({
            "loadBalancer": {"ingress": [{"ip": plan::spare_vip(number.try_into()?).v4(), "ipMode": "Proxy"}]},
            "conditions": conditions("True", "Serving", "the load balancer is serving"),
        });
        self.kubernetes
            .patch(&path, STRATEGIC, json!({"metadata": claimed, "status": status}))
            .await
            .map(drop)
    }

    /// Creates so many at once, and returns when `watch` has seen an address on each.
    pub async fn burst(&self, side: Side, count: usize, mut watch: Watch<Service>) -> Result<()> {
        let create = async |number| anyhow::Ok((number, self.create(side, number).await?));
        let created = futures::stream::iter(0..count).map(create).buffer_unordered(IN_FLIGHT);
        let writes = created.try_for_each_concurrent(None, async |(number, version)| match side {
            Side::Pontoon => Ok(()),
            Side::Bare => self.pretend_to_serve(number, version).await,
        });
        tokio::try_join!(writes, watch.until(count, |service| address(service).is_some())).map(drop)
    }

    /// Fails unless so many have an address of their own, and the last of those answers.
    pub async fn check(&self, stage: &Stage, count: usize) -> Result<()> {
        let addresses: BTreeSet<_> =
            self.api.list(&ListParams::default()).await?.iter().filter_map(address).collect();
        ensure!(addresses.len() == count, "{count} Services have {} addresses", addresses.len());
        stage.lab.client().get((*addresses.last().context("there are none")?, 80)).await.map(drop)
    }

    /// Creates one, does `meanwhile`, and gives the address that the CCM then finds for it.
    pub async fn add(&self, number: usize, meanwhile: impl Future<Output = Result<()>>) -> Result<IpAddr> {
        let mut watch = self.watch().await?;
        self.create(Side::Pontoon, number).await?;
        meanwhile.await?;
        watch.first(|service| address(service).filter(|_| service.name_any() == name(number))).await
    }

    pub async fn change_scheduler(&self, number: usize, scheduler: &str) -> Result<()> {
        let patch = json!({"metadata": {"annotations": {"lb.pontoon/scheduler": scheduler}}});
        self.kubernetes.patch(&format!("{}/{}", self.path, name(number)), MERGE, patch).await.map(drop)
    }

    /// Returns when the CCM has let it go.
    pub async fn remove(&self, number: usize) -> Result<()> {
        let mut watch = self.watch().await?;
        self.kubernetes.delete(&format!("{}/{}", self.path, name(number))).await?;
        watch.gone(&name(number)).await
    }

    /// Removes those of a burst, while no CCM runs.
    pub async fn clear(&self, count: usize) -> Result<()> {
        for_all(0..count, async |number| {
            let path = format!("{}/{}", self.path, name(number));
            self.kubernetes.patch(&path, MERGE, json!({"metadata": {"finalizers": null}})).await?;
            self.kubernetes.delete(&path).await
        })
        .await
    }
}

/// Starts the CCM, and returns when it has told the agents all that it found. A Service that it finds without an
/// address shows that, since it is the last in line. Gives the seconds until then.
pub async fn start_ccm(stage: &Stage) -> Result<f64> {
    let (probe, mut started) = (Services::new(stage).await?, std::time::Instant::now());
    let start = async {
        started = std::time::Instant::now();
        stage.lab.ccm().start().await
    };
    probe.add(0, start).await?;
    let seconds = started.elapsed().as_secs_f64();
    probe.remove(0).await?;
    Ok(seconds)
}
