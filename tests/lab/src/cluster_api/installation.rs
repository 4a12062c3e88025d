//! What `clusterctl init` needs where there is no internet: repositories on disk, and cert-manager's kinds.

use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::release::{self, PROVIDERS};
use crate::objects::Objects;
use crate::{ApiServer, Command, clusterctl};

const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));

/// The real clusterctl, set up for one API server. It runs on that server's host, which has no way out of the lab.
#[derive(Clone)]
pub struct Clusterctl {
    /// `env`, with the variables for that server.
    environment: Command,
    program: PathBuf,
    config: PathBuf,
    repositories: Value,
}

impl Clusterctl {
    /// Packages the provider, with its images in `registry`, and makes it and Cluster API known to clusterctl.
    pub async fn prepare(kubernetes: &ApiServer, registry: &str) -> Result<Self> {
        let (host, folder) = (kubernetes.host(), kubernetes.own_name("clusterctl"));
        let dir = kubernetes.dir().join(&folder);
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/lib/package-provider");
        let package = host.command(script).args(["--version", VERSION, "--registry", registry, "--out"]);
        package.arg(&dir).run().await?;
        let ours = dir.join(format!("infrastructure-pontoon/{VERSION}/infrastructure-components.yaml"));
        let mut providers = vec![json!({"name": "pontoon", "type": "InfrastructureProvider", "url": ours})];

        let (pinned, managers) = (release::pinned()?, release::managers()?);
        let version = std::fs::read_to_string(pinned.join("version"))?;
        for provider in &PROVIDERS {
            let repository = dir.join(provider.label).join(&version);
            let url = repository.join(provider.components);
            std::fs::create_dir_all(&repository)?;
            symlink(managers.join(provider.components), &url)?;
            symlink(pinned.join("metadata.yaml"), repository.join("metadata.yaml"))?;
            providers.push(json!({"name": provider.name, "type": provider.kind, "url": url}));
        }
        let repositories = json!({"providers": providers, "cert-manager": {"externallyProvisioned": "true"}});
        // The environment overrides these variables.
        let mut config = repositories.clone();
        for gate in ["CLUSTER_TOPOLOGY", "EXP_KUBEADM_BOOTSTRAP_FORMAT_IGNITION"] {
            config[gate] = "true".into();
        }
        let config = host.sandbox().write(&format!("{folder}/clusterctl.yaml"), config.to_string())?;
        define_cert_manager(kubernetes).await?;

        let mut environment =
            host.command("env").env("KUBECONFIG", kubernetes.kubeconfig_for(kubernetes.address())?);
        for (name, value) in clusterctl::environment(&dir) {
            environment = environment.env(name, value);
        }
        Ok(Self { environment, program: clusterctl::program()?, config, repositories })
    }

    pub fn command(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        self.beside(&self.program).arg("--config").arg(&self.config).args(args)
    }

    /// Another program on that host, with the same kubeconfig and home.
    pub fn beside(&self, program: impl AsRef<OsStr>) -> Command {
        self.environment.clone().arg(program)
    }

    /// The part of its config that says where the providers are.
    pub fn repositories(&self) -> &Value {
        &self.repositories
    }
}

/// clusterctl takes cert-manager to be installed if its namespace is there and its objects are accepted.
async fn define_cert_manager(kubernetes: &ApiServer) -> Result<()> {
    let namespace = json!({"metadata": {"name": "cert-manager"}});
    Objects(kubernetes.client()).create("Namespace", namespace).await?;
    let define = |(kind, plural)| {
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let spec = json!({
            "group": "cert-manager.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        });
        json!({"metadata": {"name": format!("{plural}.cert-manager.io")}, "spec": spec})
    };
    let all = [("Issuer", "issuers"), ("Certificate", "certificates")].map(define);
    kubernetes.install_definitions(serde_json::from_value(json!(all))?).await
}
