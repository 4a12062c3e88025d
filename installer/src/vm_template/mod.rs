//! The VM template from which Cluster API clones the nodes.
//!
//! It is made over HTTPS with the provider's token, as `pontoon-capi template create` does. Its tasks then outlive
//! an interrupted installer, and the next run carries on from them.

mod image;
mod removal;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pontoon_proxmox::access::Controller;
use pontoon_proxmox::doctor::ProxmoxCluster;
use pontoon_proxmox::{Checksum, Client, Credentials, Source, Storage, Tls, VmId};
use pontoon_template::{FIRST_WITH_IMPORT, TemplateSpec};

use self::image::Image;
pub use self::removal::{removable, remove};
use crate::cluster::Cluster;
use crate::guests::{Guest, guests};
use crate::installation::Installation;
use crate::report::{say, warn};
use crate::{access, outputs};

/// `None` if the installation makes no template.
pub fn name(installation: &Installation) -> Option<String> {
    let settings = &installation.settings;
    settings.has("template").then(|| Image::of(settings).ok()).flatten().map(|image| image.name)
}

/// A proposal leaves out the template where it could not be made, and says why.
pub fn can_be_proposed(cluster: &Cluster) -> bool {
    let usable = check_version(cluster).and_then(|()| image::debians_checksum(&cluster.local));
    usable.inspect_err(|error| warn(format!("no VM template is proposed: {error:#}"))).is_ok()
}

fn check_version(&Cluster { version, .. }: &Cluster) -> Result<()> {
    ensure!(
        version >= FIRST_WITH_IMPORT,
        "Proxmox VE {version} cannot download a disk image: upgrade it to {FIRST_WITH_IMPORT}, or go without --template"
    );
    Ok(())
}

/// The checksum of the image that Pontoon made this VM from, if it did.
pub fn checksum_of(guest: &Guest) -> Option<Checksum> {
    let vmid = VmId::new(guest.vmid).ok().filter(|_| !guest.is_container)?;
    pontoon_template::marked_checksum(vmid, &guest.notes.replace("%3A", ":"))
}

/// Every VM that this installation has made from an image, whether or not it is a template yet.
fn made(installation: &Installation) -> Result<Vec<Guest>> {
    let mark = installation.mark();
    Ok(guests()?
        .into_iter()
        .filter(|guest| guest.notes.contains(&mark) && checksum_of(guest).is_some())
        .collect())
}

fn copies(installation: &Installation, image: &Image) -> Result<Vec<Guest>> {
    Ok(made(installation)?.into_iter().filter(|guest| guest.config.name() == Some(&image.name)).collect())
}

/// The record has this from before a host's download until that file is gone again.
fn download(host: &str, image: &Image) -> String {
    format!("download {host} {}", image.name)
}

fn storage_of(copy: &Guest) -> Option<String> {
    Some(copy.config.boot_disk()?.volume?.storage)
}

/// The hosts that have work to do, each with the storage for its copy. One copy on a shared storage serves all.
fn pending(installation: &Installation, image: &Image) -> Result<Vec<(String, String)>> {
    let (copies, settings) = (copies(installation, image)?, &installation.settings);
    let is_unfinished = |host: &str| installation.owns(&download(host, image));
    // Debian replaces its image, so a host that joins later could not get the same one.
    if image.checksum.is_none()
        && !copies.is_empty()
        && !installation.cluster.hosts.iter().any(|host| is_unfinished(&host.name))
    {
        return Ok(Vec::new());
    }
    let (mut pending, mut in_use) = (Vec::new(), Vec::from_iter(copies.iter().filter_map(storage_of)));
    for host in installation.cluster.online().map(|host| &host.name) {
        if let Some(copy) = copies.iter().find(|copy| copy.host == *host) {
            pending.extend(
                storage_of(copy).filter(|_| is_unfinished(host)).map(|storage| (host.clone(), storage)),
            );
            continue;
        }
        let mut storages = installation.api.call(async |client| client.storages(host).await)?;
        let is_asked_for =
            |storage: &Storage| settings.options.get("disk-storage").is_none_or(|name| *name == storage.name);
        storages.retain(|storage| storage.available && storage.holds("images") && is_asked_for(storage));
        // A clone can move between hosts only if they have a storage of the same name.
        storages.sort_by_key(|it| {
            (!in_use.contains(&it.name), std::cmp::Reverse(it.free_bytes), it.name.clone())
        });
        if let Some(storage) =
            storages.first().filter(|storage| !(storage.shared && in_use.contains(&storage.name)))
        {
            in_use.push(storage.name.clone());
            pending.push((host.clone(), storage.name.clone()));
        }
    }
    ensure!(
        !pending.is_empty() || !copies.is_empty(),
        "no host has a storage for the VM template: give a --disk-storage that takes the content `images`"
    );
    Ok(pending)
}

fn spec(installation: &Installation, image: &Image, checksum: Checksum, storage: &str) -> TemplateSpec {
    let mut spec = TemplateSpec::new(image.name.clone(), image.url.clone(), checksum, storage.into());
    spec.image_storage = Some(installation.settings.text("storage").into());
    spec.pool = Some(access::pool(installation));
    spec.note = Some(installation.mark());
    spec
}

pub fn check(installation: &Installation) -> Result<()> {
    if !installation.settings.has("template") {
        return Ok(());
    }
    check_version(&installation.cluster)?;
    let image = Image::of(&installation.settings)?;
    let Some((host, storage)) = pending(installation, &image)?.into_iter().next() else { return Ok(()) };
    let storages = installation.api.call(async |client| client.storages(&host).await)?;
    if let Some(own) =
        storages.iter().find(|it| it.name == installation.settings.text("storage") && !it.holds("import"))
    {
        bail!("storage {} cannot hold the VM template's image: {}", own.name, own.how_to_add("import"));
    }
    spec(installation, &image, image.current_checksum(installation)?, &storage).file_name().map(drop)
}

pub fn install(installation: &Installation) -> Result<()> {
    if !installation.settings.has("template") {
        return Ok(());
    }
    let image = Image::of(&installation.settings)?;
    let pending = pending(installation, &image)?;
    for (index, (host, storage)) in pending.iter().enumerate() {
        let what = format!("make the VM template {} on {host}, in the storage {storage}", image.name);
        installation.step(what, || {
            // All at once, so that the next run knows of the hosts that this one does not get to.
            pending[index..].iter().try_for_each(|(host, _)| installation.claim(&download(host, &image)))?;
            make(installation, &image, host, storage)?;
            installation.release(&download(host, &image))
        })?;
    }
    Ok(())
}

fn make(installation: &Installation, image: &Image, host: &str, storage: &str) -> Result<()> {
    let copies = copies(installation, image)?;
    let checksum = match copies.iter().find(|copy| copy.host == host).and_then(checksum_of) {
        Some(own) => own,
        None => image.current_checksum(installation)?,
    };
    if copies.iter().filter_map(checksum_of).any(|other| other != checksum) {
        warn(format!(
            "the image has changed since {} was made, so {host} gets its VMs from another host's copy",
            image.name
        ));
        return Ok(());
    }
    let (spec, client) = (spec(installation, image, checksum, storage), connect(installation)?);
    let log = |_: &str, line: &str| {
        // The failure itself ends the run.
        if !line.starts_with("error: ") {
            say(format!("    {line}"));
        }
    };
    installation.api.runtime.block_on(async {
        let proxmox = ProxmoxCluster::read(client).await.map_err(|error| {
            anyhow!("{error}\nThe provider would fail in the same way: check --proxmox-url and --proxmox-ca")
        })?;
        pontoon_template::create(&proxmox, &spec, &[host], &log)
            .await?
            .into_iter()
            .try_for_each(|made| made.map(drop))
    })
}

fn connect(installation: &Installation) -> Result<Client> {
    let client = Controller::Provider.as_str();
    let secret =
        installation.record().tokens.get(client).cloned().context("the provider has no token yet")?;
    let credentials = Credentials::token(access::token(installation, client), secret);
    let mut settings = pontoon_proxmox::Settings::new(outputs::proxmox_urls(installation), credentials);
    let ca = outputs::proxmox_ca(installation)?;
    if !ca.is_empty() {
        settings.tls = Tls::Ca(Source::value(ca));
    }
    Ok(Client::new(settings)?)
}
