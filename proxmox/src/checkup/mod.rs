//! What both programs' `doctor` asks of Proxmox. Nothing here changes anything.

mod network;
mod privileges;

use std::{collections::BTreeSet, time::Duration};

use futures::future::join_all;

pub use self::{
    network::{Networks, Plug},
    privileges::Need,
};
use crate::{Client, ClusterStatus, Error, ErrorKind, Inventory, Settings, Tls, Version};

/// Somebody is waiting for the answer.
const PATIENCE: Duration = Duration::from_secs(10);
const OLDEST: Version = Version { major: 8, minor: 0 };

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub check: &'static str,
    pub message: String,
    /// Nothing if all is well.
    pub remedy: Option<String>,
    /// Whether Pontoon cannot work until it is mended.
    pub fatal: bool,
}

impl Finding {
    pub fn fine(check: &'static str, message: impl Into<String>) -> Self {
        Self { check, message: message.into(), remedy: None, fatal: false }
    }

    pub fn warning(check: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..Self::fine(check, message) }
    }

    pub fn failure(check: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { fatal: true, ..Self::warning(check, message, remedy) }
    }

    /// For a call that a check depends on.
    pub fn of_error(check: &'static str, error: &Error) -> Self {
        let remedy =
            error.remedy().unwrap_or("look at `pvecm status` and `journalctl -u pveproxy`, then try again");
        Self::failure(check, error.without_remedy().to_string(), remedy)
    }
}

/// A Proxmox cluster that answers.
pub struct Site {
    pub client: Client,
    pub version: Version,
    pub inventory: Inventory,
}

struct Answer {
    client: Client,
    version: Version,
    status: Result<ClusterStatus, Error>,
}

impl Site {
    pub async fn of(client: Client) -> Result<Self, Error> {
        let (version, inventory) = futures::try_join!(client.version(), client.inventory())?;
        Ok(Self { client, version, inventory })
    }

    /// Tries each URL by itself, since failing over would hide one that is wrong.
    pub async fn examine(settings: &Settings, findings: &mut Vec<Finding>) -> Option<Self> {
        if let Err(error) = Client::new(settings.clone()) {
            let remedy = error.remedy().unwrap_or("correct the URL, the token or the CA");
            findings.push(Finding::failure("credentials", error.message(), remedy));
            return None;
        }
        let outcomes = join_all(settings.urls.iter().map(|url| ask(settings, url))).await;
        let any_answers = outcomes.iter().any(Result::is_ok);
        for (url, outcome) in settings.urls.iter().zip(&outcomes) {
            findings.push(judge_url(url, &settings.tls, outcome, any_answers));
        }
        let answers: Vec<_> = outcomes.into_iter().flatten().collect();
        let statuses: Vec<_> = answers.iter().filter_map(|answer| answer.status.as_ref().ok()).collect();
        let is_quorate = |answer: &Answer| answer.status.as_ref().is_ok_and(|status| status.authoritative);
        let Answer { client, version, status } = answers.iter().min_by_key(|answer| !is_quorate(answer))?;

        findings.push(Finding::fine("token", format!("{} is accepted", client.principal().ok()?)));
        findings.push(match *version < OLDEST {
            true => {
                Finding::failure("version", format!("Proxmox VE {version} is too old"), "upgrade to 8 or 9")
            }
            false => Finding::fine("version", format!("Proxmox VE {version}")),
        });
        findings.extend(judge_membership(&statuses, settings.urls.len()));
        match status {
            Ok(status) => findings.extend(judge_quorum(status)),
            // The check of privileges has the line that grants it.
            Err(error) if error.kind() == ErrorKind::Forbidden => {}
            Err(error) => findings.push(Finding::of_error("quorum", error)),
        }
        let inventory = client.inventory().await;
        let inventory = inventory.map_err(|error| findings.push(Finding::of_error("hosts", &error))).ok()?;
        Some(Self { client: client.clone(), version: *version, inventory })
    }
}

async fn ask(settings: &Settings, url: &str) -> Result<Answer, Error> {
    let (urls, timeout) = (vec![url.into()], settings.timeout.min(PATIENCE));
    let client = Client::new(Settings { urls, timeout, retries: 0, ..settings.clone() })?;
    Ok(Answer { version: client.version().await?, status: client.cluster_status().await, client })
}

fn judge_url(url: &str, tls: &Tls, outcome: &Result<Answer, Error>, any_answers: bool) -> Finding {
    match (outcome, tls) {
        (Ok(Answer { status: Err(error), .. }), _) if error.kind() == ErrorKind::NoQuorum => {
            Finding { fatal: false, ..Finding::of_error("url", error) }
        }
        (Ok(_), Tls::Insecure) => Finding::warning(
            "tls",
            format!("{url} is not verified, so anyone on the way can take the token"),
            "give /etc/pve/pve-root-ca.pem as the CA, and remove the insecure setting",
        ),
        (Ok(_), _) => Finding::fine("tls", format!("{url} is verified")),
        (Err(error), _) => match error.kind() {
            ErrorKind::Tls => Finding::of_error("tls", error),
            ErrorKind::Unauthorized => {
                let message = format!("{url} does not accept the credentials");
                Finding { message, ..Finding::of_error("token", error) }
            }
            // A host that is down is what the other URLs are for.
            _ => Finding { fatal: !(any_answers && error.is_retryable()), ..Finding::of_error("url", error) },
        },
    }
}

fn judge_membership(statuses: &[&ClusterStatus], urls: usize) -> Option<Finding> {
    let hosts = |status: &ClusterStatus| status.hosts.iter().map(|host| host.name.clone()).collect();
    let clusters: BTreeSet<(_, BTreeSet<_>)> =
        statuses.iter().map(|status| (&status.name, hosts(status))).collect();
    match (clusters.len(), statuses.first()?.hosts.len()) {
        (2.., _) => Some(Finding::failure(
            "url",
            "the URLs lead to different Proxmox clusters",
            "list only hosts of one cluster together",
        )),
        (_, count @ 2..) if urls == 1 => Some(Finding::warning(
            "url",
            format!("there is one URL for {count} hosts, so nothing works while that host is down"),
            "list every host's URL",
        )),
        _ => None,
    }
}

fn judge_quorum(status: &ClusterStatus) -> Vec<Finding> {
    let quorum = match (&status.name, status.authoritative) {
        (Some(name), true) => Finding::fine("quorum", format!("the cluster {name} is quorate")),
        (None, true) => Finding::fine("quorum", "a standalone host needs none"),
        (_, false) => Finding::failure(
            "quorum",
            "the cluster has no quorum, so no VM is made and no Node is deleted",
            "bring more than half of its hosts back; `pvecm status` shows the votes",
        ),
    };
    let offline = status.hosts.iter().filter(|host| !host.online).map(|host| {
        let remedy = format!("start it, or if it is gone for good, run `pvecm delnode {}`", host.name);
        Finding::warning("hosts", format!("{} is offline", host.name), remedy)
    });
    [quorum].into_iter().chain(offline).collect()
}
