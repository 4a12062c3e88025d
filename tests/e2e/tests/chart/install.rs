//! The chart and the image under real kubelets.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use pontoon_e2e::{Services, wait_for};
use pontoon_lab::Lab;
use serde_json::json;

use crate::fixtures::{RELEASE, Web, chart, cluster};

async fn replicas(lab: &Lab) -> Result<Vec<Pod>> {
    let ours = ListParams::default().labels(&format!("app.kubernetes.io/instance={RELEASE}"));
    Ok(Api::namespaced(lab.kube(), "kube-system").list(&ours).await?.items)
}

async fn wait_for_event(lab: &Lab, node: &str, reason: &str) {
    let selector = format!("--field-selector=involvedObject.name={node},reason={reason}");
    wait_for(&format!("the Event {reason} on {node}"), async || {
        ensure!(!lab.kubernetes().kubectl(["get", "events", "-o=name", &selector]).run().await?.is_empty());
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn the_chart_initialises_the_nodes_that_it_runs_on() {
    let lab = cluster().await;
    for node in lab.nodes() {
        let object = json!(Api::<Node>::all(lab.kube()).get(node.name()).await.unwrap());
        assert_eq!(object["spec"]["providerID"], format!("proxmox://{}", node.uuid()));
        assert_eq!(object["metadata"]["labels"]["topology.kubernetes.io/region"], "proxmox");
        let expected = json!([
            {"type": "InternalIP", "address": node.address()},
            {"type": "InternalIP", "address": node.address6()},
            {"type": "Hostname", "address": node.name()},
        ]);
        wait_for("the Node's addresses", async || {
            let status = json!(Api::<Node>::all(lab.kube()).get(node.name()).await?.status);
            ensure!(status["addresses"] == expected, "they are {}", status["addresses"]);
            Ok(())
        })
        .await;
    }
}

#[tokio::test]
async fn two_replicas_serve_metrics_and_one_of_them_leads() {
    let lab = cluster().await;
    wait_for("one leader and one standby", async || {
        let mut roles = Vec::new();
        for pod in replicas(lab).await? {
            let path =
                format!("/api/v1/namespaces/kube-system/pods/https:{}:10258/proxy/metrics", pod.name_any());
            let metrics = lab.kubernetes().kubectl(["get", "--raw", &path]).run().await?;
            roles.push((
                metrics.contains("pontoon_leader 1"),
                metrics.contains("pontoon_proxmox_request_duration_seconds_count"),
            ));
        }
        roles.sort_unstable();
        ensure!(roles == [(false, false), (true, true)], "leading and calling Proxmox are {roles:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn its_rights_suffice_to_delete_a_node_and_reach_no_further() {
    let lab = cluster().await;
    let destroyed = json!({
        "metadata": {"name": "destroyed", "labels": {"node.kubernetes.io/exclude-from-external-load-balancers": ""}},
        "spec": {"providerID": "proxmox://proxmox/9000", "unschedulable": true},
    });
    let nodes = Api::<Node>::all(lab.kube());
    nodes.create(&Default::default(), &serde_json::from_value(destroyed).unwrap()).await.unwrap();
    wait_for("the Node to go", async || {
        ensure!(nodes.get_opt("destroyed").await?.is_none());
        Ok(())
    })
    .await;

    let account = format!("--as=system:serviceaccount:kube-system:{RELEASE}");
    for (request, answer) in [
        ("update leases/cloud-controller-manager", "yes"),
        ("update leases/pontoon-ccm-certificate", "yes"),
        ("update leases/kube-scheduler", "no"),
        ("get secrets", "no"),
        ("patch services", "no"),
        ("create nodes", "no"),
    ] {
        let ask =
            lab.kubernetes().kubectl(["auth", "can-i", "-n=kube-system", &account]).args(request.split(' '));
        assert_eq!(ask.output().await.unwrap().stdout.trim(), answer, "{request}");
    }
}

#[tokio::test]
async fn a_deployment_answers_through_its_load_balancer_and_an_upgrade_loses_no_request() {
    let lab = cluster().await;
    let web = Web::deploy("upgrade", 2, json!({})).await;
    let services = Services::in_new_namespace(lab.kube(), "after-upgrade").await;
    for node in lab.nodes() {
        wait_for_event(lab, node.name(), "Synced").await;
        // Each kube-proxy must know of the pods, or the requests below would measure their start.
        let port = web.kubectl(&["get", "service/web", "-o=jsonpath={.spec.ports[0].nodePort}"]).await;
        let node_port = (node.address(), port.parse::<u16>().unwrap());
        wait_for("the node port to answer", async || node.host().get(node_port).await).await;
    }
    let before: Vec<_> = replicas(lab).await.unwrap().iter().map(Pod::name_any).collect();

    let upgrade = async {
        let helm = lab.kubernetes().command("helm").args(["upgrade", RELEASE]).arg(chart());
        let options =
            ["-n=kube-system", "--reuse-values", "--set=logVerbosityLevel=4", "--wait", "--timeout=240s"];
        helm.args(options).run().await.unwrap();
        // Only a new leader that has sent its complete set can give this Service an address.
        services.create("new", json!({}), json!({})).await;
        services.ready("new").await;
    };
    let requests = web.requests_during(upgrade).await;

    assert_eq!(requests.lost, [] as [String; 0]);
    assert_eq!(requests.answered.keys().collect::<Vec<_>>(), ["node1", "node2"]);
    println!("requests answered during the upgrade: {:?}", requests.answered);
    let after = replicas(lab).await.unwrap();
    assert!(after.len() == 2 && after.iter().all(|pod| !before.contains(&pod.name_any())));
}

/// A static program cannot load the C library's name services, so this could break with any change of linker flags.
#[tokio::test]
async fn names_resolve_inside_the_image() {
    let lab = cluster().await;
    let (host, root) = (lab.kubernetes().host(), lab.dir().join("image-root"));
    let image = pontoon_lab::binary("pontoon-ccm.tar");
    let manifest = host.command("tar").arg("-xOf").arg(&image).arg("manifest.json").run().await.unwrap();
    let manifest: serde_json::Value = serde_json::from_str(&manifest).unwrap();
    let unpack = r#"mkdir "$2" && tar -xOf "$0" "$1" | tar -xC "$2""#;
    let layer = manifest[0]["Layers"][0].as_str().unwrap();
    host.command("sh").args(["-c", unpack]).arg(&image).arg(layer).arg(&root).run().await.unwrap();

    let kubeconfig = lab.kubernetes().kubeconfig_for(lab.kubernetes().address()).unwrap();
    std::fs::copy(kubeconfig, root.join("kubeconfig")).unwrap();
    std::fs::write(root.join("config.yaml"), crate::election::IDLE_CONFIG).unwrap();
    std::fs::write(root.join("etc/resolv.conf"), "nameserver 127.0.0.1\n").unwrap();
    let name_server = host.udp_socket(([127, 0, 0, 1], 53)).unwrap();
    let std::net::IpAddr::V4(address) = host.address() else { panic!("the API server has no IPv4 address") };
    tokio::spawn(async move {
        let mut buffer = [0; 512];
        while let Ok((length, asker)) = name_server.recv_from(&mut buffer).await {
            name_server.send_to(&dns_answer(&buffer[..length], address.octets()), asker).await.unwrap();
        }
    });

    let master = format!("--master=https://kubernetes.default.svc:{}", lab.kubernetes().address().port());
    let flags = [
        "--cloud-config=/config.yaml",
        "--kubeconfig=/kubeconfig",
        "--controllers=service",
        "--secure-port=0",
    ];
    // A container runtime would provide the devices.
    let enter = r#"mkdir "$0/dev" && mount --bind /dev "$0/dev" && exec chroot "$0" "$@""#;
    let command = host.command("unshare").args(["--mount", "sh", "-c", enter]).arg(&root);
    let command = command.args(["/entrypoint", &master, "--leader-elect-resource-name=names"]);
    let ccm = command.args(flags).spawn("ccm-in-image").unwrap();
    wait_for("it to reach the API server by name", async || {
        ensure!(ccm.log().contains("leading"), "{}", ccm.log());
        Ok(())
    })
    .await;
}

/// Answers a question for an A record with `address`, and any other with nothing.
fn dns_answer(question: &[u8], address: [u8; 4]) -> Vec<u8> {
    let mut answer = question.to_vec();
    answer[2..4].copy_from_slice(&[0x81, 0x80]);
    if question.ends_with(&[0, 1, 0, 1]) {
        answer[7] = 1;
        answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]);
        answer.extend(address);
    }
    answer
}
