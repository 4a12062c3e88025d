//! What stands in the way of making, changing or destroying a container.

use std::net::IpAddr;

use anyhow::{Result, bail, ensure};

use super::{Container, asked_vmid, devices, os_template, storages};
use crate::guests::guests;
use crate::installation::Installation;
use crate::report::{listed, refuse_all, warn};

pub fn check(installation: &Installation, containers: &[Container]) -> Result<()> {
    let mut problems = Vec::new();
    if let [first, second] = containers
        && first.host.name == second.host.name
    {
        if first.vmid.is_some() && second.vmid.is_some() {
            warn(format!("both containers are on {}, and would fail together: migrate one", first.host.name));
        } else {
            problems.push(format!("both containers would be on {}: give other --hosts", first.host.name));
        }
    }
    for container in containers {
        if !container.host.online {
            problems.push(format!("{} is offline: give other --hosts", container.host.name));
        } else if container.vmid.is_none() {
            problems.extend(missing_bridges(
                installation,
                container,
                &["bridge", "management-bridge", "peer-bridge"],
            )?);
            problems.extend(obstacles(installation, container)?);
        } else {
            problems.extend(missing_bridges(installation, container, &["peer-bridge"])?);
            problems.extend(taken_devices(installation, container)?);
        }
    }
    refuse_all(problems)
}

fn missing_bridges(installation: &Installation, container: &Container, keys: &[&str]) -> Result<Vec<String>> {
    let (settings, host) = (&installation.settings, &container.host);
    let given = keys.iter().filter_map(|key| Some((*key, settings.options.get(*key)?)));
    let of_networks =
        settings.networks.iter().filter_map(|network| Some(("network", network.bridge.as_ref()?)));
    let links = host.links()?;
    let missing = given.chain(of_networks).filter(|(_, bridge)| !links.contains_key(*bridge));
    Ok(missing
        .map(|(key, bridge)| format!("{} has no bridge {bridge}: give another --{key}", host.name))
        .collect())
}

fn taken_devices(installation: &Installation, container: &Container) -> Result<Vec<String>> {
    let config = container.guest()?.config;
    let problem = |(purpose, number, wanted): (String, u8, pontoon_proxmox::Properties)| {
        let present = config.properties(&format!("net{number}"));
        let is_another = present.get("name").is_some_and(|name| Some(name) != wanted.get("name"));
        is_another.then(|| {
            format!("{} needs net{number} for {purpose}: give that device another number", container.name)
        })
    };
    Ok(devices::optional(&installation.settings).into_iter().filter_map(problem).collect())
}

fn obstacles(installation: &Installation, container: &Container) -> Result<Vec<String>> {
    let (settings, host, mut found) = (&installation.settings, &container.host, Vec::new());
    let address = IpAddr::from(settings.management[container.index]);
    for guest in guests()? {
        if Some(guest.vmid) == asked_vmid(installation, container) {
            found.push(format!("VMID {} is taken: give another --vmid", guest.vmid));
        }
        let has_address =
            guest.addresses().any(|its| its == address) && guest.is_on(settings.management_bridge());
        if let Some(was) = installation.record().vmids.get(&container.name).filter(|_| has_address) {
            found.push(format!(
                "guest {} has the address of {}: if it is a backup, restore it as {was}",
                guest.vmid, container.name
            ));
        }
    }
    let (usable, asked) = (storages(installation, host, "rootdir")?, settings.options.get("disk-storage"));
    if usable.is_empty() || asked.is_some_and(|asked| !usable.contains(asked)) {
        found.push(format!(
            "--disk-storage must be one for containers on {}, which has: {}",
            host.name,
            listed(usable)
        ));
    }
    found.extend(os_template::obstacle(installation, host)?);
    Ok(found)
}

pub fn check_removal(containers: &[Container]) -> Result<()> {
    for container @ Container { name, host, .. } in containers {
        let config = container.guest()?.config;
        ensure!(
            !config.flag("protection"),
            "{name} is protected: run `pct set {} --protection 0` on {}",
            container.id(),
            host.name
        );
        if let Some(lock) = config.lock() {
            bail!("{name} is locked ({lock}): wait until that has ended");
        }
    }
    Ok(())
}
