//! What the controllers' metrics say of Proxmox, and of their own calls.

use anyhow::{Result, ensure};
use pontoon_e2e::wait_for;
use pontoon_lab::{Controller, Lab};
use pontoon_simulator::{Fault, Grant, GuestSpec, HostState};
use serde_json::json;

use super::apply;
use crate::doctor_provider::cluster;

async fn scrape(controller: &Controller, port: u16) -> Result<String> {
    controller.host().command("curl").args(["-fsk", &format!("https://127.0.0.1:{port}/metrics")]).run().await
}

fn sample(page: &str, series: &str) -> Option<f64> {
    let line =
        page.lines().find(|line| line.strip_prefix("pontoon_").is_some_and(|line| line.starts_with(series)));
    line?.rsplit(' ').next()?.parse().ok()
}

async fn await_sample(
    controller: &Controller,
    port: u16,
    series: &str,
    fits: impl Fn(Option<f64>) -> bool,
) -> String {
    wait_for(series, async || {
        let page = scrape(controller, port).await?;
        ensure!(fits(sample(&page, series)), "it is {:?}", sample(&page, series));
        Ok(page)
    })
    .await
}

pub async fn ccm_metrics_follow_proxmox(lab: &Lab) -> Result<()> {
    let (pve, ccm) = (lab.proxmox(), lab.ccm());
    let on = |host: &str, name: &str| format!("proxmox_host_{name}{{region=\"lab\",host=\"{host}\"}}");
    let reaches = async |series: &str, value| await_sample(&ccm, 10258, series, |now| now == value).await;
    pve.grant("pontoon-lab-ccm@pve", Grant::new("/storage", ["Datastore.Audit"]));
    pve.edit_host("pve2", |host| host.cpu_usage = 0.25);
    pve.add_guest(GuestSpec::vm(200, "busy").on("pve2").pool(pontoon_lab::tokens::POOL).running());
    let page = reaches(&on("pve2", "guests"), Some(1.0)).await;
    for (name, value) in [("up", 1.0), ("cpus", 32.0), ("cpu_usage_ratio", 0.25), ("guest_cpus", 2.0)] {
        assert_eq!(sample(&page, &on("pve2", name)), Some(value), "{name}");
    }
    for (name, gib) in [("memory_bytes", 256u64), ("memory_used_bytes", 2), ("guest_memory_bytes", 2)] {
        assert_eq!(sample(&page, &on("pve2", name)), Some((gib << 30) as f64), "{name}");
    }
    let space = |name| {
        sample(
            &page,
            &format!("proxmox_storage_{name}{{region=\"lab\",host=\"pve2\",storage=\"local-lvm\"}}"),
        )
    };
    assert_eq!(space("bytes").unwrap() - space("free_bytes").unwrap(), (8u64 << 30) as f64);
    assert!(
        sample(&page, r#"kubernetes_request_duration_seconds_count{method="PATCH",resource="nodes"}"#)
            >= Some(1.0)
    );
    assert_eq!(
        sample(&page, r#"kubernetes_request_errors_total{method="GET",resource="leases",kind="404"}"#),
        Some(1.0)
    );
    let expiry = sample(&page, "client_certificate_expiry_timestamp_seconds").unwrap() as i64;
    assert!(expiry - jiff::Timestamp::now().as_second() > 300 * 86_400, "a new certificate lasts for years");

    // A guest that restarts counts from 0 again, and its host must not.
    pve.edit_guest(200, |guest| guest.traffic = [5000, 700]);
    reaches(&on("pve2", "guest_receive_bytes_total"), Some(5000.0)).await;
    pve.edit_guest(200, |guest| guest.traffic = [0, 800]);
    reaches(&on("pve2", "guest_transmit_bytes_total"), Some(800.0)).await;
    pve.edit_guest(200, |guest| guest.traffic = [40, 800]);
    reaches(&on("pve2", "guest_receive_bytes_total"), Some(5040.0)).await;

    pve.take_calls();
    pve.set_host_state("pve3", HostState::Offline);
    assert_eq!(sample(&reaches(&on("pve3", "up"), Some(0.0)).await, &on("pve3", "cpus")), None);
    ensure!(
        pve.take_calls().iter().all(|call| call.path == "/cluster/resources"),
        "metrics cost no call of their own"
    );
    pve.set_host_state("pve3", HostState::Online);
    pve.inject(Fault::refuse(500, "broken").on("GET", "resources"));
    let page = reaches(&on("pve1", "up"), None).await;
    assert!(
        sample(
            &page,
            r#"proxmox_request_errors_total{region="lab",route="/cluster/resources",kind="refused"}"#
        ) >= Some(1.0)
    );
    pve.clear_faults();
    Ok(())
}

pub async fn provider_metrics_count_its_calls(lab: &Lab, provider: &Controller) -> Result<()> {
    let reference =
        json!({"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "PVECluster", "name": "prod"});
    let owner = json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": "prod"}, "spec": {"infrastructureRef": reference}});
    let [mut infrastructure, _] = cluster(
        json!({"credentialsRef": {"name": "proxmox"}, "controlPlaneEndpoint": {"host": "192.0.2.10"}}),
        json!({}),
    );
    infrastructure["metadata"]["ownerReferences"] =
        json!([{"apiVersion": owner["apiVersion"], "kind": "Cluster", "name": "prod", "uid": "1"}]);
    apply(lab, "default", &[owner, infrastructure]).await?;
    let series = r#"proxmox_request_duration_seconds_count{method="GET",route="/cluster/status"}"#;
    let page = await_sample(provider, 8443, series, |count| count.is_some()).await;
    assert!(
        sample(&page, r#"kubernetes_request_duration_seconds_count{method="GET",resource="pveclusters"}"#)
            .is_some()
    );
    Ok(())
}
