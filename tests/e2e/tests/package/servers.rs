//! The servers that a release is published on, on the loopback interface of a lab host.

use std::path::{Path, PathBuf};

use anyhow::Result;
use pontoon_e2e::wait_for;
use pontoon_lab::{Command, Host, Process};
use serde_json::json;

use crate::shell;

pub const HOST: &str = "127.0.0.1:5000";
pub const PASSWORD: &str = "correct horse";
const HTPASSWD: &str = "builder:$2b$04$bGwMh7H5Yc6uvGBXDnnAAuzgtfoAYzzCfD0UQRNEvJMVsWR19woCq";

/// Gives the certificate's file and the key's.
fn certify(dir: &Path, file: &str, names: &[&str]) -> Result<[PathBuf; 2]> {
    let tls = rcgen::generate_simple_self_signed(Vec::from_iter(names.iter().map(ToString::to_string)))?;
    let [certificate, key] = ["pem", "key"].map(|extension| dir.join(file).with_extension(extension));
    std::fs::write(&certificate, tls.cert.pem())?;
    std::fs::write(&key, tls.signing_key.serialize_pem())?;
    Ok([certificate, key])
}

/// A real registry, with TLS and a password.
pub async fn start_registry(host: &Host, dir: &Path) -> Result<Process> {
    let [certificate, key] = certify(dir, "registry", &["127.0.0.1"])?;
    let (users, file) = (dir.join("htpasswd"), dir.join("registry.yaml"));
    let config = json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": dir.join("blobs")}},
        "http": {"addr": HOST, "tls": {"certificate": certificate, "key": key}},
        "auth": {"htpasswd": {"realm": "lab", "path": users}},
    });
    std::fs::write(users, HTPASSWD)?;
    std::fs::write(&file, config.to_string())?;
    let registry = host.command("docker-registry").arg("serve").arg(file).spawn("registry")?;
    wait_for("the registry", async || host.connect(([127, 0, 0, 1], 5000)).await).await;
    Ok(registry)
}

/// Makes a command trust the registry, and use the login in `dir`.
pub fn trusting(command: Command, dir: &Path) -> Command {
    let login = dir.join("auth.json");
    let command = command.env("SSL_CERT_FILE", dir.join("registry.pem"));
    command.env("REGISTRY_AUTH_FILE", &login).env("HELM_REGISTRY_CONFIG", &login)
}

pub async fn log_in(host: &Host, dir: &Path) -> Result<()> {
    let login = shell(host, dir, &format!("skopeo login --username=builder --password-stdin {HOST}"));
    trusting(login, dir).stdin(PASSWORD).run().await.map(drop)
}

/// Serves a folder by HTTPS, in the place of the sites that a release is downloaded from.
pub struct Site {
    host: Host,
    dir: PathBuf,
    _server: Process,
}

impl Site {
    pub async fn start(host: &Host, dir: &Path, root: &Path) -> Result<Self> {
        let names = ["github.com", "files.example.com"];
        let [certificate, key] = certify(dir, "site", &names)?;
        std::fs::write(dir.join("site.hosts"), format!("127.0.0.1 {}\n", names.join(" ")))?;
        let serve = r#"exec openssl s_server -quiet -WWW -accept 127.0.0.1:443 -cert "$1" -key "$2""#;
        let server = shell(host, root, serve).args([certificate, key]).spawn("site")?;
        wait_for("the site", async || host.connect(([127, 0, 0, 1], 443)).await).await;
        Ok(Self { host: host.clone(), dir: dir.into(), _server: server })
    }

    /// Launches a program to which those names mean this server.
    pub fn visitor(&self) -> Command {
        let trusted = self.dir.join("site.pem");
        let command =
            self.host.command("unshare").env("SSL_CERT_FILE", &trusted).env("CURL_CA_BUNDLE", &trusted);
        let script = r#"mount --bind "$0" /etc/hosts; exec "$@""#;
        command.env("no_proxy", "*").args(["--mount", "sh", "-ec", script]).arg(self.dir.join("site.hosts"))
    }
}
