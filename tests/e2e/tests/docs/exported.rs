//! The metrics of all three programs, scraped in a lab where a little of everything has happened.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::panic::AssertUnwindSafe;

use anyhow::{Result, ensure};
use futures::FutureExt;
use pontoon_e2e::{Services, read, wait_for};
use pontoon_lab::tokens::INSTALLATION;
use pontoon_lab::{Lab, Options};
use pontoon_proxmox::access::Controller;
use pontoon_simulator::{Fault, Grant};
use regex::Regex;
use serde_json::json;
use tokio::sync::OnceCell;

use crate::manual::files;

const AGENT_PORT: u16 = 9100;

pub struct Sample {
    pub name: String,
    /// Their names alone.
    pub labels: BTreeSet<String>,
    pub value: f64,
    between_braces: String,
}

impl Sample {
    pub fn of(series: &str) -> Self {
        Self::parse(&format!("{series} 0"))
    }

    /// None of the lab's label values holds a quote.
    fn parse(line: &str) -> Self {
        let (series, value) = line.rsplit_once(' ').unwrap();
        let (name, labels) =
            series.strip_suffix('}').map_or((series, ""), |open| open.split_once('{').unwrap());
        let names = labels.split('"').step_by(2).map(|name| name.trim_matches([',', '=']).to_owned());
        Self {
            name: name.into(),
            labels: names.filter(|name| !name.is_empty()).collect(),
            value: value.parse().unwrap(),
            between_braces: labels.into(),
        }
    }

    pub fn with_labels(&self, more: &str) -> String {
        format!("{}{{{more},{}}}", self.name, self.between_braces)
    }
}

pub struct Family {
    name: String,
    pub kind: String,
    pub help: String,
    pub labels: BTreeSet<String>,
}

impl Family {
    /// What a query calls it. A histogram has several endings.
    pub fn shown_name(&self) -> String {
        match self.kind.as_str() {
            "counter" => format!("{}_total", self.name),
            "info" => format!("{}_info", self.name),
            _ => self.name.clone(),
        }
    }
}

pub struct Page {
    pub program: &'static str,
    pub families: Vec<Family>,
    pub samples: Vec<Sample>,
}

impl Page {
    fn parse(program: &'static str, text: &str) -> Self {
        let (mut families, mut samples) = (Vec::<Family>::new(), Vec::new());
        for line in text.lines() {
            match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
                ["#", "HELP", name, help] => {
                    families.push(Family {
                        name: name.into(),
                        kind: String::new(),
                        help: help.into(),
                        labels: [].into(),
                    });
                }
                ["#", "TYPE", _, kind] => families.last_mut().unwrap().kind = kind.into(),
                ["#", ..] => {}
                _ => {
                    let sample = Sample::parse(line);
                    let labels = sample.labels.iter().filter(|label| *label != "le");
                    families.last_mut().unwrap().labels.extend(labels.cloned());
                    samples.push(sample);
                }
            }
        }
        Self { program, families, samples }
    }

    pub fn job(&self) -> &str {
        if self.program == "lbagent" { "pontoon-agent" } else { self.program }
    }
}

/// The names that the code in these folders registers. A metric with labels is left off its page until it has a
/// value, so the page alone cannot say that it is whole.
fn registered(folders: &[&str]) -> Vec<String> {
    let registration = Regex::new(r#"\.(?:register|gauges?|counters)\([ \n]*"([a-z0-9_]+)""#).unwrap();
    let code: String = folders.iter().flat_map(|folder| files(folder, "rs")).map(read).collect();
    let names: Vec<_> =
        registration.captures_iter(&code).map(|found| format!("pontoon_{}", &found[1])).collect();
    assert!(!names.is_empty(), "no metric was found in {folders:?}");
    names
}

pub async fn pages() -> &'static [Page] {
    static PAGES: OnceCell<Result<Vec<Page>, String>> = OnceCell::const_new();
    // A panic is kept too, or each of the other tests would try again.
    let collect = async || match AssertUnwindSafe(collect()).catch_unwind().await {
        Ok(pages) => pages.map_err(|error| format!("{error:#}")),
        Err(panic) => Err(panic.downcast_ref::<String>().cloned().unwrap_or_else(|| "the lab failed".into())),
    };
    PAGES.get_or_init(collect).await.as_ref().unwrap_or_else(|error| panic!("{error}"))
}

async fn collect() -> Result<Vec<Page>> {
    let agent_config = json!({"metrics": {"listen": format!("0.0.0.0:{AGENT_PORT}")}});
    let ccm_args = vec!["--node-monitor-period=500ms".into()];
    let lab =
        Lab::start(Options { nodes: 1, bgp: true, agent_config, ccm_args, ..Options::default() }).await?;
    let provider = lab.add_provider().await?;
    exercise(&lab).await?;

    let (ccm, agent) = (lab.ccm(), lab.agent(1).endpoint().ip());
    let targets = [
        ("lbagent", lab.client(), format!("http://{agent}:{AGENT_PORT}"), &["lbagent/src/metrics"][..]),
        ("pontoon-ccm", ccm.host(), "https://127.0.0.1:10258".into(), &["manager/src", "ccm/src"]),
        ("pontoon-capi", provider.host(), "https://127.0.0.1:8443".into(), &["manager/src", "capi/src"]),
    ];
    let mut pages = Vec::new();
    for (program, host, url, sources) in targets {
        let curl = host.command("curl").args(["-sSfk", "--noproxy", "*", &format!("{url}/metrics")]);
        let registered = registered(sources);
        let scrape = async || {
            let page = Page::parse(program, &curl.clone().run().await?);
            let is_missing = |name: &&String| !page.families.iter().any(|family| family.name == **name);
            let missing: Vec<_> = registered.iter().filter(is_missing).collect();
            ensure!(
                missing.is_empty(),
                "{program} has not exported {missing:?}: give them a value in `exercise`"
            );
            Ok(page)
        };
        pages.push(wait_for("every metric", scrape).await);
    }
    Ok(pages)
}

/// Makes a Service, a cluster and a machine, and has a call of each controller to Proxmox fail.
async fn exercise(lab: &Lab) -> Result<()> {
    let proxmox = lab.proxmox();
    proxmox.grant(&INSTALLATION.user(Controller::Ccm), Grant::new("/storage", ["Datastore.Audit"]));
    for token in Controller::ALL.map(|controller| INSTALLATION.token(controller)) {
        proxmox.inject(Fault::refuse(500, "out of order").by(&token).times(1));
    }

    let [cert, key, ca] = lab.client_files().map(read_to_string);
    let agents = json!({"agents": lab.agent(1).endpoint(), "tls.crt": cert?, "tls.key": key?, "ca.crt": ca?});
    let create = async |object: serde_json::Value| {
        let kubectl = lab.kubernetes().kubectl(["create", "-f", "-", "-o", "jsonpath={.metadata.uid}"]);
        kubectl.stdin(object.to_string()).run().await
    };
    create(
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "agents"}, "stringData": agents}),
    )
    .await?;
    let (theirs, ours) = ("cluster.x-k8s.io/v1beta2", "infrastructure.cluster.x-k8s.io");
    let reference = json!({"apiGroup": ours, "kind": "PVECluster", "name": "prod"});
    let spec = json!({"infrastructureRef": reference});
    let uid =
        create(json!({"apiVersion": theirs, "kind": "Cluster", "metadata": {"name": "prod"}, "spec": spec}))
            .await?;
    let owners = json!([{"apiVersion": theirs, "kind": "Cluster", "name": "prod", "uid": uid}]);
    let ours = format!("{ours}/v1alpha1");
    create(json!({
        "apiVersion": ours, "kind": "PVECluster",
        "metadata": {"name": "prod", "ownerReferences": owners, "labels": {"cluster.x-k8s.io/cluster-name": "prod"}},
        "spec": {"credentialsRef": {"name": "proxmox"}, "loadBalancer": {"credentialsRef": {"name": "agents"}}},
    }))
    .await?;
    create(json!({"apiVersion": ours, "kind": "PVEMachine", "metadata": {"name": "w1"}, "spec": {"templateID": 9000}}))
        .await?;

    let services = Services::in_new_namespace(lab.kube(), "shop").await;
    services.create("web", json!({}), json!({})).await;
    let address = services.ready("web").await;
    wait_for("an answer", async || lab.client().get((address, 80)).await).await;
    Ok(())
}
