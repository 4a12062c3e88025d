//! Asks the agents, with the `lbctl` in a container.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{CA, IN_SCRATCH};
use crate::containers::Container;
use crate::installation::Installation;
use crate::record::Certificate;
use crate::report::{wait_until, warn};

pub const READY_TIME: Duration = Duration::from_secs(120);
/// A little more than the grace period after a change of the group.
const GRANTING_TIME: Duration = Duration::from_secs(150);
const RENEW_SECONDS: i64 = 90 * 24 * 3600;
const SEPARATOR: &str = "next-file\n";
const ISSUE: &str = r#"lbctl cert issue "$@" --dir "$dir" -o json
for file in "$1.pem" "$1-key.pem"; do echo next-file; cat "$dir/$file"; done"#;
/// It has answered if it prints anything.
const STATUS: &str = r#"status=$(lbctl status -o json) || [ -n "$status" ]; printf %s "$status""#;

#[derive(Deserialize)]
pub struct Status {
    pub agents: Vec<Agent>,
    pub problems: Vec<Problem>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Agent {
    pub name: Option<String>,
    pub role: String,
    pub caught_up: Option<bool>,
}

#[derive(Deserialize)]
pub struct Problem {
    #[serde(default)]
    pub kind: String,
    pub message: String,
}

#[derive(Deserialize)]
pub struct LoadBalancer {
    pub owner: String,
    pub name: String,
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
}

impl Status {
    pub fn of(container: &Container) -> Result<Self> {
        serde_json::from_str(&container.shell("`lbctl status`", STATUS, &[], b"")?)
            .context("cannot read what `lbctl status` printed")
    }

    pub fn is_active(&self, name: &str) -> bool {
        self.agents.iter().any(|agent| agent.role == "active" && agent.name.as_deref() == Some(name))
    }

    pub fn messages(&self) -> Vec<String> {
        self.problems.iter().map(|problem| problem.message.clone()).collect()
    }

    fn grants_addresses(&self) -> bool {
        self.problems.iter().all(|problem| problem.kind != "NotGranting")
    }

    /// Whether one agent carries the traffic, and all the others could take over.
    pub fn is_ready(&self) -> bool {
        let count = |roles: &[&str]| {
            self.agents
                .iter()
                .filter(|it| roles.contains(&it.role.as_str()) && it.caught_up != Some(false))
                .count()
        };
        count(&["alone", "active"]) == 1 && count(&["standby"]) + 1 == self.agents.len()
    }
}

/// A new installation must have no problem. One in use can have some that are not its own, such as a Service
/// without a pod, and they must not hold up an upgrade.
pub fn wait_until_ready(installation: &Installation, container: &Container) -> Result<()> {
    let (is_in_use, mut problems) = (!installation.record().certificates.is_empty(), Vec::new());
    let mut is_waiting = false;
    let is_ready = wait_until(READY_TIME, || {
        let status = Status::of(container);
        is_waiting = !status.as_ref().is_ok_and(Status::grants_addresses);
        problems = match &status {
            Ok(status) => status.messages(),
            Err(error) => vec![format!("{error:#}")],
        };
        Ok(status.is_ok_and(|status| status.is_ready() && (is_in_use || problems.is_empty())))
    })?;
    ensure!(
        is_ready,
        "the agents are not ready:\n{}\nSee `pct exec {} -- journalctl -u lbagent` there",
        problems.join("\n"),
        container.id()
    );
    // An agent whose group has changed serves at once, but gives no new address yet.
    if is_waiting {
        wait_until(GRANTING_TIME, || {
            let status = Status::of(container)?;
            problems = status.messages();
            Ok(status.grants_addresses())
        })?;
    }
    problems.iter().for_each(|problem| warn(format!("`lbctl status` reports: {problem}")));
    Ok(())
}

/// For a check before something is removed.
pub fn load_balancers(container: &Container) -> Result<Vec<LoadBalancer>> {
    let printed =
        container.running.then(|| container.shell("`lbctl list`", "lbctl list -o json", &[], b"").ok());
    let state = if container.running { "does not answer" } else { "is stopped" };
    let listed = printed.flatten().and_then(|printed| serde_json::from_str(&printed).ok());
    listed.with_context(|| {
        format!(
            "{} {state}, so it may still have load balancers: start its agent, or give --force",
            container.name
        )
    })
}

/// The clients whose certificate is missing, is not from `ca`, or ends soon.
pub fn certificates_due(installation: &Installation, ca: &str) -> Vec<&'static str> {
    let is_good = |held: &Certificate| {
        held.ca == ca && held.expires.saturating_sub(jiff::Timestamp::now().as_second()) > RENEW_SECONDS
    };
    ["ccm", "capi"]
        .into_iter()
        .filter(|client| !installation.record().certificates.get(*client).is_some_and(is_good))
        .collect()
}

pub fn issue(installation: &Installation, container: &Container, client: &str) -> Result<()> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Issued {
        not_after: jiff::Timestamp,
    }
    let owner = installation.settings.name.as_str();
    let name = format!("{owner}-{client}");
    let args = if client == "ccm" { vec![&name, "--owner", owner] } else { vec![&name, "--admin"] };
    installation.step(format!("issue the certificate {name}"), || {
        let printed = container.shell("`lbctl cert issue`", &format!("{IN_SCRATCH}{ISSUE}"), &args, b"")?;
        let [facts, cert, key] = Vec::from_iter(printed.split(SEPARATOR))[..] else {
            anyhow::bail!("`lbctl cert issue` wrote no certificate")
        };
        let expires = serde_json::from_str::<Issued>(facts)?.not_after.as_second();
        let certificate =
            Certificate { ca: container.read(&[CA])?, cert: cert.into(), key: key.into(), expires };
        installation.update_record(|record| record.certificates.extend([(client.into(), certificate)]))
    })
}
