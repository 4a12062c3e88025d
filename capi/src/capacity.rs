//! The PVEMachineTemplate controller: tells the cluster autoscaler what a node would have before there is one.

use std::sync::Arc;

use kube::runtime::reflector::Store;
use pontoon_capi_api::upstream::{Cluster, cluster_name, is_paused};
use pontoon_capi_api::{
    Capacity, NodeInfo, PveCluster, PveMachineSpec, PveMachineTemplate, PveMachineTemplateStatus,
};
use pontoon_manager::{Recorder, Requeue};
use pontoon_proxmox::GuestConfig;

use crate::credential_store::CredentialStore;
use crate::error::Error;
use crate::kubernetes::{Kubernetes, cached, set_status};
use crate::machine::plan::query::Blocked;
use crate::machine::plan::{hardware, template};
use crate::metrics::Metrics;
use crate::settings::Settings;

/// What this controller reads and writes.
pub struct Context {
    pub kubernetes: Kubernetes,
    pub settings: Arc<Settings>,
    pub events: Recorder,
    pub metrics: Metrics,
    pub credentials: Arc<CredentialStore>,
    pub clusters: Store<Cluster>,
    pub pve_clusters: Store<PveCluster>,
}

pub async fn reconcile(object: Arc<PveMachineTemplate>, context: Arc<Context>) -> Result<Requeue, Error> {
    // Cluster API makes the Cluster an owner of each template that it uses.
    let cluster = cluster_name(&*object).and_then(|name| cached(&context.clusters, &*object, name));
    if !context.settings.handles(&*object) || is_paused(&*object, cluster.as_deref()) {
        return Ok(Requeue::OnChange);
    }
    let spec = &object.spec.template.spec;
    let inherited = match is_complete(spec) {
        true => Ok(None),
        false => inherited(&context, &object, cluster.as_deref()).await,
    };
    // While Proxmox cannot be reached, the last known capacity stays in the status.
    if inherited.is_ok() || object.status.is_none() {
        let status = status(spec, inherited.as_ref().ok().and_then(Option::as_ref));
        set_status(&context.kubernetes.api(&*object), &*object, object.status.as_ref(), &status).await?;
    }
    match inherited {
        Ok(_) => context.events.resolved(&*object),
        Err(error) if error.is_outdated() => return Err(error),
        Err(error) => {
            let report = error.report();
            context.metrics.count_error::<PveMachineTemplate>(report.reason);
            context.events.warning(
                &*object,
                &report.reason.to_string(),
                format!("capacity: {}", report.message),
            );
        }
    }
    Ok(Requeue::After(context.settings.sync_period))
}

fn is_complete(spec: &PveMachineSpec) -> bool {
    let numbers = [spec.num_sockets, spec.num_cores, spec.memory_mib];
    spec.boot_iso.is_some() || (numbers.iter().all(Option::is_some) && spec.boot_volume().is_some())
}

/// The configuration of the Proxmox template, if a cluster tells which Proxmox to ask.
async fn inherited(
    context: &Context,
    object: &PveMachineTemplate,
    cluster: Option<&Cluster>,
) -> Result<Option<GuestConfig>, Error> {
    let name = cluster.and_then(|cluster| cluster.spec.infrastructure_ref.ours("PVECluster"));
    let Some(infrastructure) = name.and_then(|name| cached(&context.pve_clusters, object, name)) else {
        return Ok(None);
    };
    let proxmox = context.credentials.proxmox(object, infrastructure.spec.credentials_name()).await?;
    let (inventory, permissions) = futures::try_join!(proxmox.inventory(), proxmox.permissions())?;
    let copies =
        template::copies(&object.spec.template.spec, &inventory, &permissions).map_err(|blocked| {
            match blocked {
                Blocked::Wait(report) => Error::Blocked(report),
                Blocked::Query(_) => Error::Outdated,
            }
        })?;
    let copy = copies.into_iter().find(|copy| !inventory.is_offline(&copy.host));

    Ok(Some(proxmox.config(&copy.ok_or(Error::TemplateOffline)?.reference()).await?))
}

/// Without the template, the capacity comes from the spec alone, and assumes one socket.
fn status(spec: &PveMachineSpec, template: Option<&GuestConfig>) -> PveMachineTemplateStatus {
    let option = |key| template.and_then(|config| config.get(key));
    let count = |key| option(key).and_then(|text| text.parse::<u32>().ok());
    let is_known = template.is_some() || spec.boot_iso.is_some();
    let cores = spec.num_cores.or(count("cores")).or(is_known.then_some(1));
    let cpus = match template {
        Some(config) if spec.num_sockets.or(spec.num_cores).is_none() => Some(config.vcpus()),
        _ => cores.map(|cores| cores.saturating_mul(spec.num_sockets.or(count("sockets")).unwrap_or(1))),
    };
    let memory = spec.memory_mib.map(u64::from).or(template.map(GuestConfig::memory_mib));
    let disk = spec.boot_volume().map(|volume| u64::from(volume.size_gb) << 30);
    let disk = disk.or_else(|| hardware::boot_disk(spec, template?).ok()?.size_bytes);
    let capacity = Capacity {
        cpu: cpus.map(|cpus| cpus.to_string()),
        memory: memory.map(|mib| format!("{mib}Mi")),
        ephemeral_storage: disk.map(|bytes| format!("{}Mi", bytes >> 20)),
    };
    let node_info = NodeInfo {
        architecture: if option("arch") == Some("aarch64") { "arm64" } else { "amd64" }.into(),
        operating_system: if option("ostype").is_some_and(|os| os.starts_with('w')) {
            "windows"
        } else {
            "linux"
        }
        .into(),
    };
    // Given only CPU or only memory, the autoscaler would assume that the node has none of the other.
    let is_usable = capacity.cpu.is_some() && capacity.memory.is_some();
    PveMachineTemplateStatus { capacity: is_usable.then_some(capacity), node_info: Some(node_info) }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn status_of(spec: Value, template: Option<&[(&str, &str)]>) -> Value {
        let template = template.map(|options| GuestConfig::from_iter(options.iter().copied()));
        json!(status(&serde_json::from_value(spec).unwrap(), template.as_ref()))
    }

    #[test]
    fn the_spec_counts_and_the_template_fills_in() {
        let template = [
            ("sockets", "2"),
            ("cores", "3"),
            ("vcpus", "5"),
            ("memory", "2048"),
            ("boot", "order=scsi0"),
            ("scsi0", "local:base-9000-disk-0,size=3G"),
        ];
        let own = json!({"numCores": 4, "memoryMiB": 8192, "disks": {"bootVolume": {"sizeGb": 50}}});
        let iso = json!({"bootISO": "local:iso/talos.iso", "memoryMiB": 4096, "disks": {"bootVolume": {"sizeGb": 1}}});
        for (spec, template, expected) in [
            (json!({}), Some(&template[..]), ["5", "2048Mi", "3072Mi"]),
            (json!({"numSockets": 1}), Some(&template), ["3", "2048Mi", "3072Mi"]),
            (own.clone(), Some(&template), ["8", "8192Mi", "51200Mi"]),
            (own, None, ["4", "8192Mi", "51200Mi"]),
            (iso, None, ["1", "4096Mi", "1024Mi"]),
        ] {
            let [cpu, memory, disk] = expected;
            assert_eq!(
                status_of(spec, template)["capacity"],
                json!({"cpu": cpu, "memory": memory, "ephemeral-storage": disk})
            );
        }
        assert_eq!(status_of(json!({"numCores": 4}), None)["capacity"], Value::Null);
    }

    #[test]
    fn the_platform_is_the_templates() {
        let platform = |options| status_of(json!({}), Some(options))["nodeInfo"].take();
        assert_eq!(
            platform(&[("ostype", "l26")]),
            json!({"architecture": "amd64", "operatingSystem": "linux"})
        );
        assert_eq!(
            platform(&[("arch", "aarch64"), ("ostype", "win11")]),
            json!({"architecture": "arm64", "operatingSystem": "windows"})
        );
    }
}
