//! A cluster of real kubelets that runs the chart, and a web application to put on it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pontoon_e2e::{Services, in_checkout, wait_for};
use pontoon_lab::{Answer, BUSYBOX_IMAGE, Lab, Options};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

pub const RELEASE: &str = "proxmox-ccm";

/// Answers with the node's name and the client's address, like a simulated node.
const SERVE: &str = r#"
mkdir /tmp/cgi-bin
cat >/tmp/cgi-bin/index.cgi <<'CGI'
#!/bin/sh
client=${REMOTE_ADDR#[} client=${client%]}
printf 'Content-Type: text/plain\r\n\r\n%s %s\n' "$NODE" "${client#::ffff:}"
CGI
busybox chmod +x /tmp/cgi-bin/index.cgi
trap exit TERM
httpd -f -p 8080 -h /tmp &
wait
"#;

pub fn chart() -> PathBuf {
    in_checkout("chart")
}

/// Two nodes that the chart's own pods have initialised. All tests share it.
pub async fn cluster() -> &'static Lab {
    static LAB: OnceCell<Result<Lab, String>> = OnceCell::const_new();
    let start = async {
        let lab = Lab::start(Options { kubelet: true, ccm: false, nodes: 2, ..Options::default() }).await?;
        lab.install_chart().await?;
        anyhow::Ok(lab)
    };
    let lab = LAB.get_or_init(async || start.await.map_err(|error| format!("{error:#}"))).await;
    lab.as_ref().unwrap_or_else(|error| panic!("{error}"))
}

/// The Deployment `web` behind the LoadBalancer Service `web`, in a namespace of their own.
pub struct Web {
    lab: &'static Lab,
    namespace: &'static str,
    pub address: SocketAddr,
}

impl Web {
    /// Returns once the pods are ready and `client` has had an answer. `service` is the Service's `spec`.
    pub async fn deploy(namespace: &'static str, replicas: u32, mut service: Value) -> Self {
        let lab = cluster().await;
        let services = Services::in_new_namespace(lab.kube(), namespace).await;
        service["selector"] = json!({"app": "web"});
        service["ports"] = json!([{"port": 80, "targetPort": 8080}]);
        services.create("web", json!({}), service).await;
        let manifest = deployment(replicas).to_string();
        lab.kubernetes().kubectl(["-n", namespace, "create", "-f", "-"]).stdin(manifest).run().await.unwrap();

        let web = Self { lab, namespace, address: (services.ready("web").await, 80).into() };
        web.rolled_out().await;
        wait_for("a pod to answer", async || lab.client().get(web.address).await).await;
        web
    }

    pub async fn kubectl(&self, args: &[&str]) -> String {
        self.lab.kubernetes().kubectl(["-n", self.namespace]).args(args).run().await.unwrap()
    }

    pub async fn rolled_out(&self) {
        self.kubectl(&["rollout", "status", "deployment/web", "--timeout=240s"]).await;
    }

    /// Sends one request after another from `client` for as long as `work` takes.
    pub async fn requests_during(&self, work: impl Future<Output = ()>) -> Requests {
        let is_done = AtomicBool::new(false);
        let requests = async {
            let mut requests = Requests::default();
            while !is_done.load(Ordering::Relaxed) {
                match self.lab.client().get(self.address).await {
                    Ok(Answer { node, .. }) => *requests.answered.entry(node).or_default() += 1,
                    Err(error) => requests.lost.push(format!("{}: {error:#}", jiff::Timestamp::now())),
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            requests
        };
        let work = async {
            work.await;
            is_done.store(true, Ordering::Relaxed);
        };
        tokio::join!(requests, work).0
    }
}

#[derive(Debug, Default)]
pub struct Requests {
    /// By the node of the pod that answered.
    pub answered: BTreeMap<String, usize>,
    pub lost: Vec<String>,
}

fn deployment(replicas: u32) -> Value {
    let labels = json!({"app": "web"});
    let container = json!({
        "name": "web",
        "image": BUSYBOX_IMAGE,
        "command": ["sh", "-c", SERVE],
        "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 10},
    });
    let spread = json!({
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": labels},
    });
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web"},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {"containers": [container], "topologySpreadConstraints": [spread]},
            },
        },
    })
}
