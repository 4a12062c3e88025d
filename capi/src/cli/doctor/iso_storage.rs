//! The storage for bootstrap ISOs. The right to delete one reaches every volume beside it, so that right is never
//! advised where there are disks or backups.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use pontoon_proxmox::doctor::{Finding, ProxmoxCluster, RequiredPrivileges};
use pontoon_proxmox::{Inventory, Storage};

use crate::machine::plan::default_iso_storage;

pub const ADD_ISO_STORAGE: &str = "give the ISOs a storage of their own, as setup-proxmox does: run \
    `pvesm add dir pontoon-iso --path /var/lib/pontoon-iso --content iso`, set isoStorage to it, and run the doctor again";

pub struct IsoStorages<'a> {
    inventory: &'a Inventory,
    /// The token's privileges on each storage that takes ISOs.
    held: BTreeMap<&'a str, BTreeMap<String, bool>>,
}

impl<'a> IsoStorages<'a> {
    pub async fn of(
        ProxmoxCluster { client, inventory, .. }: &'a ProxmoxCluster,
    ) -> pontoon_proxmox::Result<Self> {
        let storages = inventory.storages.iter().filter(|storage| storage.holds("iso"));
        let mut held = BTreeMap::new();
        for name in storages.map(|storage| storage.name.as_str()).collect::<BTreeSet<_>>() {
            held.insert(name, client.privileges(&format!("/storage/{name}")).await?);
        }
        Ok(Self { inventory, held })
    }

    fn may(&self, storage: &Storage, privilege: &str) -> bool {
        self.held.get(storage.name.as_str()).is_some_and(|held| held.contains_key(privilege))
    }

    fn is_safe_to_advise(&self, storage: &Storage) -> bool {
        self.may(storage, "Datastore.Allocate") || !storage.holds_guest_data()
    }

    /// The storage that the provider would choose, or else the one that the token should be granted.
    pub fn default_on(&self, host: &str) -> Option<&'a str> {
        let first = |suits: &dyn Fn(&Storage) -> bool| {
            let Ok(found) = default_iso_storage(self.inventory, host, |it| Ok::<_, Infallible>(suits(it)));
            found
        };
        first(&|it| self.may(it, "Datastore.AllocateTemplate") && self.may(it, "Datastore.Allocate"))
            .or_else(|| first(&|it| self.is_safe_to_advise(it)))
    }

    pub fn required(&self, name: &str) -> Result<RequiredPrivileges, Finding> {
        let storage =
            self.inventory.storages.iter().find(|storage| storage.name == name && storage.holds("iso"));
        if storage.is_some_and(|storage| !self.is_safe_to_advise(storage)) {
            let message = format!(
                "the token may not delete ISOs on {name}, and that right would reach its disks or backups"
            );
            return Err(Finding::failure("storage", message, ADD_ISO_STORAGE));
        }
        let privileges = "Datastore.Audit Datastore.AllocateTemplate Datastore.Allocate";
        Ok(RequiredPrivileges::new(
            format!("/storage/{name}"),
            privileges,
            "upload and delete bootstrap ISOs",
        ))
    }
}
