//! Under real kube-proxy, a Deployment that is set up as docs/health.md says loses no request.

use anyhow::ensure;
use pontoon_e2e::wait_for;
use pontoon_lab::{Answer, plan};
use serde_json::{Value, json};

use crate::fixtures::{Requests, Web, cluster};

const NAMESPACE: &str = "rolling";

/// Returns when the old pods have gone, and not just been replaced.
async fn settled(web: &Web) {
    web.rolled_out().await;
    wait_for("the old pods to end", async || {
        let pods = web.kubectl(&["get", "pods", "-o", "name"]).await;
        ensure!(pods.lines().count() == 2, "{pods}");
        Ok(())
    })
    .await;
}

async fn update(web: &Web, pod: Value) {
    let strategy = json!({"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}});
    let template = json!({"metadata": {"labels": {"drained": NAMESPACE}}, "spec": pod});
    let patch = json!({"spec": {"strategy": strategy, "template": template}});
    web.kubectl(&["patch", "deployment/web", "-p", &patch.to_string()]).await;
    settled(web).await;
}

fn assert_lossless_on_both_nodes(requests: &Requests) {
    assert!(requests.lost.is_empty() && requests.answered.len() == 2, "{requests:#?}");
}

#[tokio::test]
async fn a_local_deployment_sees_its_clients_and_loses_no_request_to_a_rollout_or_a_drain() {
    let lab = cluster().await;
    let web = Web::deploy(NAMESPACE, 2, json!({"externalTrafficPolicy": "Local"})).await;
    let container = json!({"name": "web", "lifecycle": {"preStop": {"sleep": {"seconds": 15}}}});
    let host = "kubernetes.io/hostname";
    update(&web, json!({"containers": [container], "topologySpreadConstraints": null, "nodeSelector": {host: "node1"}})).await;
    // One of these may go to a pod that has just ended. The node's conntrack then sends whatever comes from the same
    // address and port after it, for two minutes, so the requests that count come from another address.
    let scout = plan::SECOND_CLIENT.v4();
    wait_for("only the first node to be used", async || {
        for _ in 0..4 {
            let answer = Answer::by_http(lab.client().connect_from((scout, 0), web.address).await?).await?;
            assert_eq!(answer.client, scout);
            ensure!(answer.node == "node1");
        }
        Ok(())
    })
    .await;

    // Each step takes the last endpoint from a node, which is when requests are at risk.
    let second = json!({"matchExpressions": [{"key": host, "operator": "In", "values": ["node2"]}]});
    let preferred =
        json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": second}]});
    let rollout = update(&web, json!({"nodeSelector": null, "affinity": {"nodeAffinity": preferred}}));
    assert_lossless_on_both_nodes(&web.requests_during(rollout).await);

    web.kubectl(&["create", "poddisruptionbudget", "web", "--selector=app=web", "--min-available=1"]).await;
    let drain = async {
        // Other tests have pods on this node.
        web.kubectl(&["drain", "node2", &format!("--pod-selector=drained={NAMESPACE}"), "--timeout=240s"])
            .await;
        web.kubectl(&["uncordon", "node2"]).await;
        settled(&web).await;
    };
    assert_lossless_on_both_nodes(&web.requests_during(drain).await);
}
