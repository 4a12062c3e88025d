//! The real `pontoon-capi`, started as Cluster API Operator starts it, with the rights of `capi/rbac.yaml` alone.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Result, ensure};
use pontoon_e2e::wait_for;
use pontoon_lab::binary;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::agents::agent;
use crate::delivery::with_ccm;
use crate::server::{MANAGER, server};
use crate::world::{CLUSTER, TEMPLATE, World, assert_says, owned_by};

/// Not on 127.0.0.1, where any other test's next connection could take the port.
fn free_ports() -> [SocketAddr; 2] {
    let listeners = [(); 2].map(|()| TcpListener::bind((Ipv4Addr::new(127, 0, 0, 2), 0)).unwrap());
    listeners.map(|listener| listener.local_addr().unwrap())
}

async fn get(address: SocketAddr, path: &str) -> Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect(address).await?, String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    stream.read_to_string(&mut answer).await?;
    ensure!(answer.contains(" 200 OK"), "{answer}");
    Ok(answer)
}

#[tokio::test]
async fn it_takes_the_operators_flags_and_tells_prometheus() {
    let mut world = World::balanced(with_ccm()).await;
    world.stop().await;
    let (server, namespace) = (server().await, &world.namespace);
    let mut kubeconfig: Value =
        serde_saphyr::from_str(&std::fs::read_to_string(server.kubeconfig()).unwrap()).unwrap();
    kubeconfig["users"][0]["user"]["as"] = MANAGER.into();
    let file = server.dir().join("restricted-kubeconfig");
    std::fs::write(&file, kubeconfig.to_string()).unwrap();
    let [health, diagnostics] = free_ports();
    let flags = format!(
        "--namespace={namespace} --secure-port=0 --leader-elect=true --leader-election-id=default/{namespace} \
         --leader-elect-lease-duration=60s --leader-elect-renew-deadline=40s --leader-elect-retry-period=1s \
         --health-addr={health} --diagnostics-address={diagnostics} --insecure-diagnostics=true --metrics-bind-addr=0 \
         --max-concurrent-reconciles=5 --pvemachine-concurrency=2 --sync-period=600s --v=2 \
         --feature-gates=ClusterTopology=true --webhook-port=9443 --poll-interval=100ms"
    );
    let command = server.command(binary("pontoon-capi")).args(flags.split(' ')).env("KUBECONFIG", &file);
    let provider = command.spawn("pontoon-capi").unwrap();
    wait_for("it to be ready", async || {
        get(health, "/readyz").await.map_err(|it| it.context(provider.log()))
    })
    .await;

    let served = world.served().await;
    world.add_control_plane("a").await;
    agent().await.balances(served.vip, &["node1"]).await;
    world.add_machine("b", json!({"templateID": 777})).await;
    let expiry = format!(r#"expiry_timestamp_seconds{{pvecluster="{namespace}/prod",certificate="ccm"}} "#);
    wait_for("the metrics", async || {
        let page = get(diagnostics, "/metrics").await?;
        for line in [
            "pontoon_leader 1",
            r#"pontoon_machines{step="Running"} 1"#,
            r#"pontoon_machines{step="TemplateNotFound"} 1"#,
            r#"pontoon_clusters{reason="Ready"} 1"#,
            r#"pontoon_reconcile_duration_seconds_count{kind="PVEMachine"}"#,
            r#"pontoon_proxmox_request_duration_seconds_count{method="POST""#,
            &expiry,
        ] {
            ensure!(page.contains(line), "{line} is not in {page}");
        }
        Ok(())
    })
    .await;
    let _closed = world.lose_agents().await;
    let errors = r#"pontoon_reconcile_errors_total{kind="PVECluster",reason="AgentsUnreachable"}"#;
    wait_for("the error to be counted", async || {
        ensure!(get(diagnostics, "/metrics").await?.contains(errors));
        Ok(())
    })
    .await;

    server.kubectl(["get", "lease", "--namespace=default", namespace]).run().await.unwrap();
    let log = provider.log();
    assert!(log.contains("no effect here: --feature-gates, --webhook-port"), "{log}");
    assert!(!log.contains("forbidden") && !log.contains("PRIVATE KEY"), "{log}");
}

#[tokio::test]
async fn a_machine_template_tells_the_autoscaler_what_its_spec_or_proxmox_does() {
    let world = World::for_clusters().await;
    world.provision(json!({})).await;
    let owners = json!({"ownerReferences": owned_by(&world.get("Cluster", CLUSTER).await)});
    let spec = |fields| json!({"spec": {"template": {"spec": fields}}});
    let mut template = spec(json!({"templateID": TEMPLATE, "numCores": 3}));
    template["metadata"] = owners;
    world.create("PVEMachineTemplate", "workers", template).await;
    let has = async |capacity: Value| {
        world
            .until("PVEMachineTemplate", "workers", "have its capacity", |it| {
                it["status"]["capacity"] == capacity
            })
            .await
    };
    let object = has(json!({"cpu": "3", "memory": "2048Mi", "ephemeral-storage": "8192Mi"})).await;
    assert_eq!(object["status"]["nodeInfo"], json!({"architecture": "amd64", "operatingSystem": "linux"}));

    world.patch("PVEMachineTemplate", "workers", spec(json!({"numSockets": 2, "memoryMiB": 512}))).await;
    let edited = json!({"cpu": "6", "memory": "512Mi", "ephemeral-storage": "8192Mi"});
    has(edited.clone()).await;
    world.patch("PVEMachineTemplate", "workers", spec(json!({"templateID": 777}))).await;
    assert_says(&world.event("TemplateNotFound").await["message"], &["VMID 777"]);
    has(edited).await;
}
