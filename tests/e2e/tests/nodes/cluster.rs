//! One test's Proxmox, cloud config and CCM.

use std::{
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use anyhow::ensure;
use pontoon_e2e::{CheckedSimulator, wait_for};
use pontoon_lab::tokens::{self, POOL};
use pontoon_lab::{ApiServer, Process, binary};
use pontoon_proxmox::access::Controller;
use pontoon_simulator::{Guest, GuestSpec, Options, Simulator, Token};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::{
    node::{Node, kubelet_of},
    view::{TEST_LABEL, View},
};

pub const TOKEN: &str = "ccm@pve!k8s";
pub const FAST: [&str; 2] = ["--node-monitor-period=250ms", "--leader-elect=false"];
/// Longer than the CCM lets an absence settle before it deletes.
const SETTLING: Duration = Duration::from_millis(1500);

pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    format!("{prefix}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

pub struct Cluster {
    pub name: String,
    pub kubernetes: &'static ApiServer,
    pub view: View,
    /// The region `east`.
    pub pve: CheckedSimulator,
    pub token: Token,
    client: kube::Client,
}

impl Cluster {
    pub async fn new() -> Self {
        Self::with(Options::default()).await
    }

    pub async fn with(options: Options) -> Self {
        static KUBERNETES: OnceCell<ApiServer> = OnceCell::const_new();
        let kubernetes = KUBERNETES.get_or_init(async || ApiServer::start().await.unwrap()).await;
        let (name, client) = (unique("test"), kubernetes.client());
        let (pve, token) = proxmox(options).await;
        let cluster =
            Self { view: View::open(client.clone(), &name).await, name, kubernetes, pve, token, client };
        cluster.write("kubeconfig", cluster.view.proxy.kubeconfig());
        cluster.configure(json!({"clusters": [cluster.east()]}));
        cluster
    }

    /// Replaces a file all at once, as the kubelet does those of a Secret.
    pub fn write(&self, file: &str, content: impl ToString) -> PathBuf {
        let (draft, path) = (self.path(&unique("draft")), self.path(file));
        std::fs::write(&draft, content.to_string()).unwrap();
        std::fs::rename(draft, &path).unwrap();
        path
    }

    fn path(&self, file: &str) -> PathBuf {
        self.kubernetes.dir().join(format!("{}-{file}", self.name))
    }

    pub fn configure(&self, cloud_config: impl ToString) {
        self.write("cloud-config", cloud_config);
    }

    /// An entry for the cloud config's `clusters`.
    pub fn region(&self, region: &str, pve: &Simulator, token: &Token) -> Value {
        let ca_file = self.write(&format!("{region}-ca"), pve.ca_pem());
        json!({"region": region, "url": pve.url(), "token_id": token.id, "token_secret": token.secret, "ca_file": ca_file})
    }

    pub fn east(&self) -> Value {
        self.region("east", &self.pve, &self.token)
    }

    /// It runs until it is dropped.
    pub fn ccm(&self) -> Process {
        self.ccm_with(&FAST)
    }

    pub fn ccm_with(&self, flags: &[&str]) -> Process {
        self.ccm_reading("cloud-config", flags)
    }

    pub fn ccm_reading(&self, cloud_config: &str, flags: &[&str]) -> Process {
        let serves = flags.iter().any(|flag| flag.starts_with("--secure-port"));
        let command = self
            .kubernetes
            .command(binary("pontoon-ccm"))
            .args(flags)
            .args((!serves).then_some("--secure-port=0"));
        let command = command.arg("--kubeconfig").arg(self.path("kubeconfig"));
        command
            .arg("--cloud-config")
            .arg(self.path(cloud_config))
            .spawn(&unique(&format!("{}-ccm", self.name)))
            .unwrap()
    }

    /// Adds a running guest to `east`, in the token's pool.
    pub fn run(&self, spec: GuestSpec) -> Guest {
        self.pve.add_guest(spec.pool(POOL).running())
    }

    /// Registers a Node. Unless it has a name, it gets one that no guest has.
    pub async fn register(&self, mut node: Value) -> Node {
        node["metadata"]["labels"][TEST_LABEL] = self.name.clone().into();
        if node["metadata"]["name"].is_null() {
            node["metadata"]["name"] = unique("node").into();
        }
        Node::create(self.client.clone(), node).await
    }

    /// Runs the guest, and waits until its Node has been initialized.
    pub async fn join(&self, spec: GuestSpec) -> Node {
        let node = self.register(kubelet_of(&self.run(spec))).await;
        node.initialized().await;
        node
    }

    /// Waits until the CCM has asked for the list of guests this many more times.
    pub async fn rounds(&self, count: usize) {
        let lists = || self.pve.calls().iter().filter(|call| call.path == "/cluster/resources").count();
        let wanted = lists() + count;
        wait_for("the CCM to list guests", async || {
            ensure!(lists() >= wanted, "{} of {wanted} lists", lists());
            Ok(())
        })
        .await;
    }

    /// Gives the CCM every chance to act on what Proxmox says now: time to see it, to let it settle, and to act.
    pub async fn wait_for_rounds(&self, rounds: usize) {
        self.rounds(rounds).await;
        tokio::time::sleep(SETTLING).await;
        self.rounds(rounds).await;
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        for call in self.pve.calls() {
            // `/cluster/ha/groups` answers 500 on Proxmox 9.
            assert!(!call.path.starts_with("/cluster/ha"), "the CCM depends on {}", call.path);
            assert!(!call.is_write() || call.path == "/access/ticket", "the CCM changed something: {call:?}");
        }
    }
}

/// A Proxmox cluster, and a token with the installer's privileges.
pub async fn proxmox(options: Options) -> (CheckedSimulator, Token) {
    let pve = CheckedSimulator::start(options).await;
    let token = pve.add_token(TOKEN, &tokens::grants(Controller::Ccm, pve.version()));
    (pve, token)
}

/// A VM with a static address.
pub fn vm(vmid: u32) -> GuestSpec {
    GuestSpec::vm(vmid, &format!("vm{vmid}"))
        .set("ipconfig0", format!("ip=192.0.2.{}/24", vmid % 250))
        .pool(POOL)
}
