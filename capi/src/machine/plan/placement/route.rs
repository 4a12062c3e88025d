//! How a clone gets from its template's host to the chosen one.

use pontoon_proxmox::{GuestConfig, Storage};

use super::{Scene, Unfit, require};
use crate::machine::plan::hardware;

pub struct Route {
    /// Where the clone puts the disks, if not beside the template's.
    pub clone_storage: Option<String>,
    /// Where the migration then moves them.
    pub target_storage: Option<String>,
    pub migrates: bool,
}

impl Scene<'_> {
    /// Proxmox clones to another host only from shared storage to shared storage.
    pub(super) fn route(&self, origin: &str, target: &str, template: &GuestConfig) -> Result<Route, Unfit> {
        let wanted = self.spec.storage.as_ref().map(|name| name.0.clone());
        let direct = Route { clone_storage: wanted.clone(), target_storage: None, migrates: false };
        let shared = |name: &str| {
            let on_target =
                |storage: &Storage| storage.host == target && storage.name == name && storage.available;
            self.inventory.storages.iter().any(|storage| on_target(storage) && storage.shared)
        };
        // Mounted ISOs and the cloud-init drive count too.
        let copied = template.disks().into_iter().filter(|disk| !disk.key.starts_with("unused"));
        let all_shared = copied.filter_map(|disk| disk.volume).all(|volume| shared(&volume.storage));
        if origin == target || (all_shared && wanted.as_deref().is_none_or(shared)) {
            return Ok(direct);
        }
        require(self.spec.full, || {
            format!("a linked clone cannot leave {origin}, whose storage holds the template")
        })?;
        let Some(wanted) = wanted else { return Ok(Route { migrates: true, ..direct }) };
        if shared(&wanted) {
            self.storage(origin, &wanted, "images")?;
            return Ok(Route { migrates: true, ..direct });
        }
        // A migration leaves shared disks where they are, so the clone must first land on local storage.
        let kind = &self.storage(target, &wanted, "images")?.kind;
        let size: u64 = hardware::disks(template).iter().map(|(_, gib)| gib).sum();
        let local = self.inventory.storages.iter().filter(|storage| {
            let usable = storage.host == origin && storage.available && storage.holds("images");
            usable && !storage.shared && self.spare_gib(storage) >= size
        });
        let stopover =
            local.min_by_key(|storage| (storage.name != wanted, storage.kind != *kind, &storage.name));
        let stopover = stopover.ok_or_else(|| {
            Unfit::Because(format!(
                "{origin} has the template, but no local storage with {size} GiB to migrate it from"
            ))
        })?;
        Ok(Route { clone_storage: Some(stopover.name.clone()), target_storage: Some(wanted), migrates: true })
    }
}
