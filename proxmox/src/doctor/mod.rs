//! The checks of Proxmox that `pontoon-ccm doctor` and `pontoon-capi doctor` share. Nothing here changes
//! anything.
//!
//! This file checks the URLs, the version and the quorum. `privileges` checks what the token lacks, `excess`
//! what it should not have, and `network` the bridges.

mod excess;
mod network;
mod privileges;

use std::{collections::BTreeSet, time::Duration};

use futures::future::join_all;

pub use self::{
    network::{HostNetworks, NicAttachment},
    privileges::RequiredPrivileges,
};
use crate::{
    Client, ClusterStatus, Error, ErrorKind, Inventory, Settings, Tls, Version, access::Permissions,
};

/// This is shorter than usual, because a person is waiting for the answer.
const TIMEOUT: Duration = Duration::from_secs(10);
const OLDEST_SUPPORTED: Version = Version { major: 8, minor: 0 };

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub check: &'static str,
    pub message: String,
    /// `None` if the check passed.
    pub remedy: Option<String>,
    /// Whether Pontoon cannot work until it is fixed.
    pub fatal: bool,
}

impl Finding {
    pub fn ok(check: &'static str, message: impl Into<String>) -> Self {
        Self { check, message: message.into(), remedy: None, fatal: false }
    }

    pub fn warning(check: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..Self::ok(check, message) }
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

/// A Proxmox cluster that answers, with its version, its inventory and the token's privileges.
pub struct ProxmoxCluster {
    pub client: Client,
    pub version: Version,
    pub inventory: Inventory,
    pub permissions: Permissions,
}

struct UrlProbe {
    client: Client,
    version: Version,
    status: Result<ClusterStatus, Error>,
}

impl ProxmoxCluster {
    pub async fn read(client: Client) -> Result<Self, Error> {
        let (version, inventory, permissions) =
            futures::try_join!(client.version(), client.inventory(), client.permissions())?;
        Ok(Self { client, version, inventory, permissions })
    }

    /// Tries each URL by itself, since failing over would hide one that is wrong.
    pub async fn check_connection(settings: &Settings, findings: &mut Vec<Finding>) -> Option<Self> {
        if let Err(error) = Client::new(settings.clone()) {
            let remedy = error.remedy().unwrap_or("correct the URL, the token or the CA");
            findings.push(Finding::failure("credentials", error.message(), remedy));
            return None;
        }
        let outcomes = join_all(settings.urls.iter().map(|url| probe(settings, url))).await;
        let any_answers = outcomes.iter().any(Result::is_ok);
        for (url, outcome) in settings.urls.iter().zip(&outcomes) {
            findings.push(check_url(url, &settings.tls, outcome, any_answers));
        }
        let probes: Vec<_> = outcomes.into_iter().flatten().collect();
        let statuses: Vec<_> = probes.iter().filter_map(|probe| probe.status.as_ref().ok()).collect();
        let is_quorate = |probe: &UrlProbe| probe.status.as_ref().is_ok_and(|status| status.authoritative);
        let UrlProbe { client, version, status } = probes.iter().min_by_key(|probe| !is_quorate(probe))?;

        findings.push(Finding::ok("token", format!("{} is accepted", client.principal().ok()?)));
        findings.push(match *version < OLDEST_SUPPORTED {
            true => {
                Finding::failure("version", format!("Proxmox VE {version} is too old"), "upgrade to 8 or 9")
            }
            false => Finding::ok("version", format!("Proxmox VE {version}")),
        });
        findings.extend(check_membership(&statuses, settings.urls.len()));
        match status {
            Ok(status) => findings.extend(check_quorum(status)),
            // The check of privileges has the line that grants it.
            Err(error) if error.kind() == ErrorKind::Forbidden => {}
            Err(error) => findings.push(Finding::of_error("quorum", error)),
        }
        let inventory = client.inventory().await;
        let inventory = inventory.map_err(|error| findings.push(Finding::of_error("hosts", &error))).ok()?;
        let permissions = client.permissions().await;
        let permissions =
            permissions.map_err(|error| findings.push(Finding::of_error(privileges::CHECK, &error))).ok()?;
        Some(Self { client: client.clone(), version: *version, inventory, permissions })
    }
}

async fn probe(settings: &Settings, url: &str) -> Result<UrlProbe, Error> {
    let (urls, timeout) = (vec![url.into()], settings.timeout.min(TIMEOUT));
    let client = Client::new(Settings { urls, timeout, retries: 0, ..settings.clone() })?;
    Ok(UrlProbe { version: client.version().await?, status: client.cluster_status().await, client })
}

fn check_url(url: &str, tls: &Tls, outcome: &Result<UrlProbe, Error>, any_answers: bool) -> Finding {
    match (outcome, tls) {
        (Ok(UrlProbe { status: Err(error), .. }), _) if error.kind() == ErrorKind::NoQuorum => {
            Finding { fatal: false, ..Finding::of_error("url", error) }
        }
        (Ok(_), Tls::Insecure) => Finding::warning(
            "tls",
            format!("{url} is not verified, so anyone on the way can take the token"),
            "give /etc/pve/pve-root-ca.pem as the CA, and remove the insecure setting",
        ),
        (Ok(_), _) => Finding::ok("tls", format!("{url} is verified")),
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

fn check_membership(statuses: &[&ClusterStatus], urls: usize) -> Option<Finding> {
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

fn check_quorum(status: &ClusterStatus) -> Vec<Finding> {
    let quorum = match (&status.name, status.authoritative) {
        (Some(name), true) => Finding::ok("quorum", format!("the cluster {name} is quorate")),
        (None, true) => Finding::ok("quorum", "a standalone host needs none"),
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
