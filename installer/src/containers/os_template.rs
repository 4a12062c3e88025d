//! The Debian template that containers are made from.

use anyhow::{Context, Result, bail};

use super::storages;
use crate::api::text;
use crate::command::is_newer;
use crate::host::Host;
use crate::installation::Installation;
use crate::report::say;

/// Older versions of pve-container refuse to make or start Debian 13.1 and later.
const TAKES_DEBIAN_13: &str = "6.0.10";

fn takes_debian_13(host: &Host) -> Result<bool> {
    let version = host.run(&["dpkg-query", "--show", "--showformat", "${Version}", "pve-container"])?;
    Ok(!is_newer(TAKES_DEBIAN_13, version.trim())?)
}

/// A release that every host takes, since a container may migrate.
fn debian(installation: &Installation) -> Result<&'static str> {
    for host in installation.cluster.online() {
        if !takes_debian_13(host)? {
            return Ok("debian-12-standard");
        }
    }
    Ok("debian-13-standard")
}

fn newest(release: &str, names: impl IntoIterator<Item = String>) -> Option<String> {
    let version = |name: &String| {
        let (version, _) =
            name.rsplit('/').next()?.strip_prefix(release)?.strip_prefix('_')?.split_once("_amd64.tar")?;
        Some(Vec::from_iter(version.split(|it: char| !it.is_ascii_digit()).flat_map(str::parse::<u64>)))
    };
    names.into_iter().filter(|name| version(name).is_some()).max_by_key(version)
}

/// A provider's token can upload to its installation's storage, and a template becomes root on the host.
fn is_open_to_a_token(installation: &Installation, storage: &str) -> bool {
    installation.others.iter().chain([&installation.settings]).any(|it| it.text("storage") == storage)
}

fn trusted_storages(installation: &Installation, host: &Host) -> Result<Vec<String>> {
    let mut found = storages(installation, host, "vztmpl")?;
    found.retain(|storage| !is_open_to_a_token(installation, storage));
    Ok(found)
}

fn present(installation: &Installation, host: &Host, storages: Vec<String>) -> Result<Vec<String>> {
    let mut all = Vec::new();
    for storage in storages {
        let volumes =
            installation.api.call(async |client| client.volumes(&host.name, &storage, "vztmpl").await)?;
        all.extend(volumes.iter().map(|volume| volume.id.to_string()));
    }
    Ok(all)
}

pub fn find(installation: &Installation, host: &Host) -> Result<Option<String>> {
    let present = present(installation, host, trusted_storages(installation, host)?)?;
    Ok(match installation.settings.options.get("os-template") {
        Some(asked) => present.into_iter().find(|volume| volume == asked),
        None => newest(debian(installation)?, present),
    })
}

pub fn obstacle(installation: &Installation, host: &Host) -> Result<Option<String>> {
    let (name, asked) = (&host.name, installation.settings.text("os-template"));
    let needs_newer_tools =
        asked.contains("debian-13-standard_13.") && !asked.contains("debian-13-standard_13.0");
    Ok(if trusted_storages(installation, host)?.is_empty() {
        Some(format!(
            "{name} has no storage for container templates: allow the content `vztmpl` on one that is no installation's --storage"
        ))
    } else if asked.split_once(':').is_some_and(|(storage, _)| is_open_to_a_token(installation, storage)) {
        Some(format!(
            "a provider's token could replace {asked}: give an --os-template on a storage that is no installation's --storage"
        ))
    } else if !asked.is_empty() && find(installation, host)?.is_none() {
        Some(format!("{name} has no template {asked}: see `pveam list STORAGE` there"))
    } else if needs_newer_tools && !takes_debian_13(host)? {
        Some(format!(
            "{name} refuses that --os-template: upgrade its pve-container to {TAKES_DEBIAN_13}, or give Debian 12"
        ))
    } else {
        None
    })
}

pub fn install(installation: &Installation, host: &Host) -> Result<()> {
    if find(installation, host)?.is_some() {
        return Ok(());
    }
    let release = debian(installation)?;
    installation.step(format!("download {release} on {}", host.name), || {
        host.run(&["pveam", "update"])?;
        let offered = installation.api.list(&format!("/nodes/{}/aplinfo", host.name))?;
        if let Some(name) = newest(release, offered.iter().map(|it| text(it, "template").into())) {
            let storage = trusted_storages(installation, host)?
                .into_iter()
                .next()
                .context("no storage takes templates")?;
            let thing = format!("template {} {storage}:vztmpl/{name}", host.name);
            installation.claim(&thing)?;
            host.run(&["pveam", "download", &storage, &name])?;
            // pveam succeeds even when a download has failed.
            if find(installation, host)?.is_some() {
                return Ok(());
            }
            installation.release(&thing)?;
        }
        bail!("{} could not download {release}: see its task log, or give --os-template", host.name)
    })
}

pub fn remove(installation: &Installation) -> Result<()> {
    for thing in installation.all_made("template") {
        let Some((name, volume)) = thing.split_once(' ') else { continue };
        if installation.others.iter().any(|other| other.text("os-template") == volume) {
            say(format!("  keep {volume}, which another installation names"));
        } else if let Some(host) = installation.cluster.find(name)
            && present(installation, host, storages(installation, host, "vztmpl")?)?
                .iter()
                .any(|it| it == volume)
        {
            let delete = || host.run(&["pveam", "remove", volume]);
            installation.removing(
                &format!("template {thing}"),
                format!("remove {volume} on {name}"),
                delete,
            )?;
        }
    }
    Ok(())
}
