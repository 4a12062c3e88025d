//! Removes the VM templates that the installation made, and any download that an interrupted run has left.

use std::time::Duration;

use anyhow::{Result, ensure};
use pontoon_proxmox::access::Controller;
use pontoon_proxmox::{Params, TaskFilter};

use super::made;
use crate::access;
use crate::guests::{Guest, guests};
use crate::installation::Installation;
use crate::report::{listed, say, wait_until};

const TASK_TIMEOUT: Duration = Duration::from_secs(900);

fn reason_to_keep(installation: &Installation, template: &Guest, guests: &[Guest]) -> Option<String> {
    let base = format!("base-{}-", template.vmid);
    let is_linked = |guest: &&Guest| {
        let mut volumes = guest.config.disks().into_iter().filter_map(|disk| disk.volume);
        guest.vmid != template.vmid && volumes.any(|volume| volume.name.contains(&base))
    };
    let clones = Vec::from_iter(guests.iter().filter(is_linked).map(|guest| guest.vmid));
    if !clones.is_empty() {
        Some(format!("whose disk is used by the guests {}", listed(clones)))
    } else if template.config.flag("protection") {
        Some("which is protected".into())
    } else {
        installation
            .cluster
            .find(&template.host)
            .is_none_or(|host| !host.online)
            .then(|| "whose host is offline".into())
    }
}

pub fn removable(installation: &Installation) -> Result<Vec<Guest>> {
    let guests = guests()?;
    Ok(made(installation)?
        .into_iter()
        .filter(|it| reason_to_keep(installation, it, &guests).is_none())
        .collect())
}

pub fn remove(installation: &Installation) -> Result<()> {
    for thing in installation.all_made("download") {
        let (host, name) = thing.split_once(' ').unwrap_or_default();
        if installation.cluster.online().any(|online| online.name == host) {
            let what = format!("remove any download for {name} on {host}");
            installation
                .removing(&format!("download {thing}"), what, || remove_download(installation, host, name))?;
        }
    }
    let guests = guests()?;
    for template in made(installation)? {
        let Guest { vmid, host, .. } = &template;
        match reason_to_keep(installation, &template, &guests) {
            Some(reason) => say(format!("  keep the VM template {vmid}, {reason}")),
            None => installation.step(format!("destroy the VM template {vmid} on {host}"), || {
                installation
                    .api
                    .delete(&format!("/nodes/{host}/qemu/{vmid}"), Params::new().flag("purge", true))?;
                // pvesh does not report a task's failure.
                let is_gone = made(installation)?.iter().all(|guest| guest.vmid != *vmid);
                ensure!(is_gone, "VM {vmid} is still there: `qm destroy {vmid}` on {host} shows why");
                Ok(())
            })?,
        }
    }
    Ok(())
}

/// An interrupted run's task may still be writing the file, or a VM that has no mark yet.
fn remove_download(installation: &Installation, host: &str, name: &str) -> Result<()> {
    let (api, token) = (&installation.api, access::token(installation, Controller::Provider.as_str()));
    let filter = TaskFilter { only_running: true, ..TaskFilter::default() };
    let is_idle = || {
        Ok(api
            .call(async |client| client.tasks(host, &filter).await)?
            .iter()
            .all(|task| task.upid.user() != token))
    };
    ensure!(
        wait_until(TASK_TIMEOUT, is_idle)?,
        "a task of {token} is still running on {host}: wait for its end, or stop it"
    );
    let storage = installation.settings.text("storage");
    if api.call(async |client| client.storages(host).await)?.iter().all(|it| it.name != storage) {
        return Ok(());
    }
    let start = format!("import/pontoon-{name}-");
    for volume in api.call(async |client| client.volumes(host, storage, "import").await)? {
        if volume.id.name.starts_with(&start) {
            api.delete(&format!("/nodes/{host}/storage/{storage}/content/{}", volume.id), Params::new())?;
        }
    }
    Ok(())
}
