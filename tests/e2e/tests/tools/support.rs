//! A simulated Proxmox on loopback, and the programs as a user runs them against it.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use pontoon_e2e::CheckedSimulator;
use pontoon_lab::binary;
use pontoon_lab::tokens::{self, POOL};
use pontoon_proxmox::access::Controller;
use pontoon_simulator::{Grant, Options, Simulator, Token};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

pub const TOKEN: &str = "pontoon@pve!test";

pub struct Proxmox {
    simulator: CheckedSimulator,
    pub token: Token,
    dir: TempDir,
}

impl Deref for Proxmox {
    type Target = CheckedSimulator;

    fn deref(&self) -> &CheckedSimulator {
        &self.simulator
    }
}

impl Proxmox {
    /// The token has these privileges on `/`.
    pub async fn start(options: Options, privileges: &[&str]) -> Self {
        let simulator = CheckedSimulator::start(options).await;
        let grants = Some(Grant::new("/", privileges)).filter(|_| !privileges.is_empty());
        let token = simulator.add_token(TOKEN, grants.as_slice());
        Self { simulator, token, dir: TempDir::new().unwrap() }
    }

    /// The token has what the installer grants, and its pool exists.
    pub async fn like_installers(options: Options, controller: Controller) -> Self {
        let mut pve = Self::start(options, &[]).await;
        pve.admin("POST", "/pools", &[("poolid", POOL)]).unwrap();
        pve.token = pve.add_token(TOKEN, &tokens::grants(controller, pve.version()));
        pve
    }

    pub async fn for_provider(options: Options) -> Self {
        Self::like_installers(options, Controller::Provider).await
    }

    /// Gives the token on another path what it has on its own pool.
    pub fn grant_like_pool(&self, path: &str) {
        self.grant(TOKEN, Grant::new(path, self.privileges(TOKEN, &format!("/pool/{POOL}"))));
    }

    /// The Secret `pontoon-ccm`, with a token like the installer's.
    pub fn ccm_secret(&self) -> Value {
        let token = self.add_token("reader@pve!ccm", &tokens::grants(Controller::Ccm, self.version()));
        secret("pontoon-ccm", self, &token)
    }

    pub fn write(&self, name: &str, content: impl ToString) -> PathBuf {
        let path = self.dir.path().join(name);
        std::fs::write(&path, content.to_string()).unwrap();
        path
    }

    pub fn secret(&self, name: &str) -> Value {
        secret(name, self, &self.token)
    }

    /// A cloud config, with `changes` to its one cluster.
    pub fn cloud_config(&self, changes: Value) -> PathBuf {
        let mut cluster = json!({
            "region": "lab", "urls": [self.url()], "token_id": TOKEN, "token_secret": self.token.secret,
            "ca_file": self.write("ca.pem", self.ca_pem()),
        });
        let fields = cluster.as_object_mut().unwrap();
        fields.extend(changes.as_object().unwrap().clone());
        fields.retain(|_, value| !value.is_null());
        self.write("config.yaml", json!({"clusters": [cluster]}))
    }

    pub fn writes(&self) -> Vec<String> {
        let writes = self.take_calls().into_iter().filter(|call| call.is_write());
        writes.map(|call| format!("{} {}", call.method, call.path)).collect()
    }

    /// Runs a `doctor`, which must change nothing and show no secret.
    pub async fn doctor(&self, command: &mut Command) -> Diagnosis {
        self.take_calls();
        let output = Output::of(command.arg("--output=json")).await;
        assert_eq!(self.writes(), [""; 0]);
        assert!(!format!("{output:?}").contains(&self.token.secret));
        Diagnosis::read(output.code, &output.stdout)
    }

    /// Does what root's shell would with each `pveum` line in `text`, and says how many there were.
    pub async fn paste(&self, text: &str) -> usize {
        let lines: Vec<_> = text.lines().filter_map(|line| Some(&line[line.find(" pveum ")?..])).collect();
        let script = format!("pveum() {{ printf '%s|' \"$@\"; echo; }}\n{}", lines.join("\n"));
        for call in Output::of(Command::new("sh").args(["-c", &script])).await.stdout.lines() {
            match call.trim_end_matches('|').split('|').collect::<Vec<_>>()[..] {
                ["role", "add", role, "--privs", privs] => {
                    self.admin("POST", "/access/roles", &[("roleid", role), ("privs", privs)])
                }
                ["acl", "modify", path, "--roles", role, "--users", "pontoon@pve", "--tokens", token] => {
                    self.admin("PUT", "/access/acl", &[("path", path), ("roles", role), ("tokens", token)])
                }
                ["acl", "delete", path, "--roles", role, "--tokens", token] => self.admin(
                    "PUT",
                    "/access/acl",
                    &[("path", path), ("roles", role), ("tokens", token), ("delete", "1")],
                ),
                ["pool", "add", pool] => self.admin("POST", "/pools", &[("poolid", pool)]),
                ["pool", "modify", pool, "--vms", vmid, "--delete", "1"] => {
                    self.admin("PUT", "/pools", &[("poolid", pool), ("vms", vmid), ("delete", "1")])
                }
                _ => panic!("pveum would not take {call}"),
            }
            // The shell goes on after this error, which the manual calls harmless.
            .or_else(
                |error| {
                    if error.to_string().contains("already exists") { Ok(Value::Null) } else { Err(error) }
                },
            )
            .unwrap();
        }
        lines.len()
    }
}

pub fn secret(name: &str, proxmox: &Simulator, token: &Token) -> Value {
    let text =
        json!({"url": proxmox.url(), "token": token.id, "secret": token.secret, "root_ca": proxmox.ca_pem()});
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": text})
}

pub fn manifest(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}

/// With no variable and no kubeconfig of the machine's, so that it can reach only what the test gives it.
pub fn program(name: &str, line: &str) -> Command {
    let mut command = Command::new(binary(name));
    command
        .args(line.split_whitespace())
        .env_clear()
        .env("KUBECONFIG", "/nonexistent")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    command
}

pub fn with_file(mut command: Command, flag: &str, file: &Path) -> Command {
    command.arg(flag).arg(file);
    command
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub async fn of(command: &mut Command) -> Self {
        let output = command.output().await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn failed(self, code: i32, cause: &str) -> Self {
        assert!(self.code == Some(code) && self.stderr.contains(cause), "no {cause:?} in {self:#?}");
        self
    }
}

/// A report, as one line for each finding: `status check: message -> remedy`.
#[derive(Debug)]
pub struct Diagnosis(pub Vec<String>);

impl Diagnosis {
    #[track_caller]
    pub fn read(code: Option<i32>, json: &str) -> Self {
        let report: Value = serde_json::from_str(json).unwrap();
        assert_eq!(code, Some((report["status"] == "failed").into()), "{report:#}");
        let line = |finding: &Value| {
            let [status, check, message, remedy] =
                ["status", "check", "message", "remedy"].map(|key| finding[key].as_str().unwrap_or_default());
            assert_eq!(status == "ok", remedy.is_empty(), "{finding}");
            format!("{status} {check}: {message} -> {remedy}")
        };
        let lines: Vec<_> = report["findings"].as_array().unwrap().iter().map(line).collect();
        assert_eq!(report["status"] == "failed", lines.iter().any(|line| line.starts_with("failed")));
        Self(lines)
    }

    /// One finding starts with the first of these, and holds the others.
    #[track_caller]
    pub fn has(&self, parts: &[&str]) -> &Self {
        let fits = |line: &String| line.starts_with(parts[0]) && parts.iter().all(|part| line.contains(part));
        assert!(self.0.iter().any(fits), "no {parts:?} in {self:#?}");
        self
    }

    #[track_caller]
    pub fn has_no(&self, start: &str) -> &Self {
        assert!(!self.0.iter().any(|line| line.starts_with(start)), "{start:?} in {self:#?}");
        self
    }

    pub fn text(&self) -> String {
        self.0.join("\n")
    }
}
