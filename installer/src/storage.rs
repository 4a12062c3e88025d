//! A storage of its own for bootstrap ISOs and cloud images, since the right to delete one reaches all beside it.

use anyhow::{Result, ensure};
use pontoon_proxmox::{Fields, Params, Version};
use serde_json::Value;

use crate::api::text;
use crate::guests::guests;
use crate::installation::Installation;
use crate::report::{listed, say, warn};

const GUEST_DATA: [&str; 5] = ["backup", "images", "rootdir", "snippets", "vztmpl"];
/// Folders only, and only empty ones.
const TIDY: &str = r#"[ ! -d "$1" ] || find "$1" -depth -type d -empty -delete
rmdir "${1%/*}" 2>/dev/null || true"#;

fn folder(installation: &Installation) -> String {
    format!("/var/lib/pontoon/{}", installation.settings.name)
}

fn find(installation: &Installation) -> Result<Option<Value>> {
    Ok(installation
        .api
        .list("/storage")?
        .into_iter()
        .find(|it| text(it, "storage") == installation.settings.text("storage")))
}

/// Older versions know no `import` on a folder.
fn takes_images(installation: &Installation) -> bool {
    installation.cluster.version >= Version { major: 8, minor: 3 }
}

pub fn check(installation: &Installation) -> Result<()> {
    let name = installation.settings.text("storage");
    let Some(content) = find(installation)?.map(|found| found.words("content")) else { return Ok(()) };
    let holds = |kind: &str| content.iter().any(|its| its == kind);
    ensure!(
        holds("iso"),
        "storage {name} does not take ISOs: allow the content `iso` there, or give another --storage"
    );
    let precious = Vec::from_iter(GUEST_DATA.into_iter().filter(|kind| holds(kind)));
    ensure!(
        precious.is_empty() || !installation.is_new(),
        "storage {name} also holds {}, which the provider's token could delete or replace: leave out --storage, or give one for ISOs alone",
        listed(precious)
    );
    if takes_images(installation) && !holds("import") {
        warn(format!(
            "storage {name} does not allow the content `import`, which `pontoon-capi template create` needs"
        ));
    }
    Ok(())
}

pub fn install(installation: &Installation) -> Result<()> {
    if find(installation)?.is_some() {
        return Ok(());
    }
    let (name, folder) = (installation.settings.text("storage"), folder(installation));
    let content = if takes_images(installation) { "import,iso" } else { "iso" };
    let params =
        Params::from_iter([("storage", name), ("type", "dir"), ("path", &folder), ("content", content)]);
    let what = format!("make the storage {name} in {folder}");
    installation.making(&format!("storage {name}"), what, || installation.api.create("/storage", params))
}

pub fn remove(installation: &Installation) -> Result<()> {
    let (name, folder, found) =
        (installation.settings.text("storage"), folder(installation), find(installation)?);
    let thing = format!("storage {name}");
    if !installation.owns(&thing) || found.as_ref().is_some_and(|found| text(found, "path") != folder) {
        return Ok(());
    }
    if let Some(user) = installation.others.iter().find(|other| other.text("storage") == name) {
        say(format!("  keep the storage {name}, which {} uses", user.name));
        return Ok(());
    }
    if found.is_some() {
        // A guest does not start while one of its drives is on a storage that is gone.
        let users =
            Vec::from_iter(guests()?.iter().filter(|guest| guest.uses_storage(name)).map(|guest| guest.vmid));
        if !users.is_empty() {
            say(format!("  keep the storage {name}, which is used by the guests {}", listed(users)));
            return Ok(());
        }
        installation.step(format!("remove the storage {name}"), || {
            installation.api.delete(&format!("/storage/{name}"), Params::new())
        })?;
    }
    installation.removing(&thing, format!("remove {folder} on every host where it is empty"), || {
        installation
            .cluster
            .online()
            .try_for_each(|host| host.shell(&format!("tidying {folder}"), TIDY, &[&folder], b"").map(drop))
    })
}
