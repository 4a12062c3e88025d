//! Makes a VM template from a cloud image, for `pontoon-capi template create` and for the installer.
//!
//! `spec` is what the user asked for, `plan` decides the next step on a host, and `builder` carries it out.

mod builder;
mod plan;
mod progress;
mod spec;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use pontoon_proxmox::conventions::CSI_VMID;
use pontoon_proxmox::doctor::ProxmoxCluster;
use pontoon_proxmox::{Client, Inventory, Version, VmId};
use tokio::time::{Instant, sleep};

pub use self::builder::BuiltTemplate;
use self::builder::TemplateBuilder;
pub use self::spec::{TemplateSpec, marked_checksum, web_address};

/// The first version that can download a disk image.
pub const FIRST_WITH_IMPORT: Version = Version { major: 8, minor: 4 };
const LISTING_TIMEOUT: Duration = Duration::from_secs(30);

/// Is given a host's name and one line about its progress.
pub type Log<'a> = &'a (dyn Fn(&str, &str) + Sync);

/// Makes the template on each of `hosts`, and gives their outcomes in that order. A failure on one host is logged,
/// and does not stop the others.
pub async fn create(
    proxmox: &ProxmoxCluster,
    spec: &TemplateSpec,
    hosts: &[&str],
    log: Log<'_>,
) -> Result<Vec<Result<BuiltTemplate>>> {
    let file_name = &spec.check(proxmox.version)?;
    let mut spec = spec.clone();
    spec.pool = spec.pool.or_else(|| proxmox.permissions.own_pool());
    let spec = &spec;
    let mut outcomes = Vec::new();
    for host in hosts.iter().map(|name| TemplateBuilder { proxmox, spec, file_name, name, log }) {
        let outcome = match proxmox.inventory.is_offline(host.name) {
            true => Err(anyhow!("it is offline: run this command again when it is back")),
            false => host.build().await,
        };
        if let Err(error) = &outcome {
            format!("error: {error:#}").lines().for_each(|line| host.log(line));
        }
        outcomes.push((host, outcome));
    }
    let any_failed = outcomes.iter().any(|(_, outcome)| outcome.is_err());
    for (host, _) in outcomes.iter().filter(|(_, outcome)| outcome.is_ok()) {
        if let Err(error) = host.remove_download(any_failed).await {
            host.log(format!("warning: {error:#}"));
        }
    }
    let made = outcomes.iter().filter_map(|(_, outcome)| outcome.as_ref().ok());
    await_listing(&proxmox.client, &made.map(|made| made.vmid).collect::<Vec<_>>()).await;
    Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
}

impl TemplateSpec {
    /// Checks what needs no call, and returns the name of the download.
    pub fn check(&self, version: Version) -> Result<String> {
        let file_name = self.file_name()?;
        ensure!(
            self.vmid.is_none_or(|vmid| vmid.get() != CSI_VMID),
            "the CSI plugin's volumes bear the VMID {CSI_VMID}: choose another"
        );
        ensure!(
            version >= FIRST_WITH_IMPORT,
            "Proxmox VE {version} cannot download a disk image: upgrade to {FIRST_WITH_IMPORT}, or make the template with `qm`"
        );
        Ok(file_name)
    }
}

/// The provider and `doctor` read `/cluster/resources`, which shows a template only after its host's next
/// statistics.
async fn await_listing(client: &Client, vmids: &[VmId]) {
    let lacks_one =
        |listed: Inventory| vmids.iter().any(|vmid| listed.guest(*vmid).is_none_or(|vm| !vm.template));
    let started = Instant::now();
    while started.elapsed() < LISTING_TIMEOUT && client.inventory().await.is_ok_and(lacks_one) {
        sleep(Duration::from_millis(500)).await;
    }
}

/// The hosts that `--node` and `--each-node` ask for.
pub fn choose_hosts<'a>(spec: &TemplateSpec, inventory: &'a Inventory) -> Result<Vec<&'a str>> {
    let all = inventory.hosts.iter().map(|host| host.name.as_str());
    if let Some(wanted) = &spec.node {
        let unknown =
            || format!("there is no host {wanted}, only {}", all.clone().collect::<Vec<_>>().join(", "));
        return Ok(vec![all.clone().find(|name| name == wanted).with_context(unknown)?]);
    }
    let storage = &spec.storage;
    let has_storage =
        |host: &&str| inventory.storages.iter().any(|own| own.host == *host && own.name == *storage);
    let mut hosts: Vec<_> = all.filter(has_storage).collect();
    ensure!(
        !hosts.is_empty(),
        "no host has a storage {storage}, or the token lacks Datastore.Audit on /storage/{storage}"
    );
    if !spec.each_node {
        let has_it = |host: &str| {
            inventory
                .guests
                .iter()
                .any(|vm| vm.host == host && vm.template && vm.name.as_ref() == Some(&spec.name))
        };
        hosts.sort_by_key(|host| (!has_it(host), inventory.is_offline(host)));
        hosts.truncate(1);
    }
    Ok(hosts)
}
