//! Disks and ISO files, and how a guest's drives come to refer to them.

use bytes::Bytes;

use crate::{
    Guest, StorageSpec,
    guest::{family, is_cdrom, is_drive, main_value, property, with_property},
    world::World,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    /// `storage:name`.
    pub id: String,
    /// Nothing on a shared storage.
    pub host: Option<String>,
    /// The VMID in a disk's name. An ISO has none.
    pub owner: Option<u32>,
    pub size_bytes: u64,
    /// What was uploaded.
    pub bytes: Bytes,
    /// The template that a linked clone's disk depends on.
    pub base: Option<u32>,
}

impl Volume {
    pub fn storage(&self) -> &str {
        storage_of(&self.id)
    }

    /// `images` for a disk, or else the folder: `iso`, `import`.
    pub fn content(&self) -> &str {
        if self.owner.is_some() { "images" } else { self.id.split([':', '/']).nth(1).unwrap_or_default() }
    }

    pub(crate) fn is_on(&self, host: &str) -> bool {
        self.host.as_ref().is_none_or(|own| own == host)
    }
}

pub(crate) fn storage_of(volume: &str) -> &str {
    volume.split(':').next().unwrap_or_default()
}

/// The volume of a drive, unless it is empty.
pub(crate) fn volume_in(drive: &str) -> Option<&str> {
    Some(main_value(drive)).filter(|volume| volume.contains(':'))
}

pub(crate) fn is_cloud_init(drive: &str) -> bool {
    let volume = main_value(drive);
    !volume.contains(":iso/") && volume.trim_end_matches(".qcow2").ends_with("cloudinit")
}

/// The drive with another volume, and that volume's size.
pub(crate) fn with_volume(drive: &str, volume: &str, size_bytes: u64) -> String {
    let units = [("T", 40), ("G", 30), ("M", 20), ("K", 10), ("", 0)];
    let (unit, shift) =
        units.into_iter().find(|(_, shift)| size_bytes.trailing_zeros() >= *shift).unwrap_or(("", 0));
    let rest = drive.split(',').filter(|part| part.contains('=')).collect::<Vec<_>>().join(",");
    let rest =
        ["file", "volume", "import-from"].iter().fold(rest, |rest, key| with_property(&rest, key, None));
    format!("{volume},{}", with_property(&rest, "size", Some(&format!("{}{unit}", size_bytes >> shift))))
}

impl World {
    pub fn storage_on(&self, host: &str, name: &str) -> Result<&StorageSpec, String> {
        let storage = self.options.storages.iter().find(|storage| storage.name == name);
        let storage = storage.ok_or_else(|| format!("storage '{name}' does not exist"))?;
        storage
            .is_on(host)
            .then_some(storage)
            .ok_or_else(|| format!("storage '{name}' is not available on node '{host}'"))
    }

    pub fn used_bytes(&self, host: &str, storage: &str) -> u64 {
        let there = self.volumes.iter().filter(|volume| volume.storage() == storage && volume.is_on(host));
        there.map(|volume| volume.size_bytes).sum()
    }

    pub fn volume(&mut self, host: &str, id: &str) -> Result<&mut Volume, String> {
        let volume = self.volumes.iter_mut().find(|volume| volume.id == id && volume.is_on(host));
        volume.ok_or_else(|| format!("volume '{id}' does not exist"))
    }

    /// Replaces any volume of that name.
    pub fn put_volume(&mut self, host: &str, id: &str, size_bytes: u64, bytes: Bytes) -> Result<(), String> {
        let place = (!self.storage_on(host, storage_of(id))?.shared).then(|| host.into());
        let name = id.rsplit([':', '/']).next().filter(|_| !id.contains(":iso/")).unwrap_or_default();
        let owner = name.strip_prefix("vm-").or(name.strip_prefix("base-"));
        let owner = owner.and_then(|rest| rest.split('-').next()?.parse().ok());
        self.volumes.retain(|volume| volume.id != id || !volume.is_on(host));
        self.volumes.push(Volume { id: id.into(), host: place, owner, size_bytes, bytes, base: None });
        Ok(())
    }

    /// Makes a guest's next disk, or with no size its cloud-init drive, whose name is fixed.
    pub fn allocate(
        &mut self,
        guest: &Guest,
        storage: &str,
        size_bytes: Option<u64>,
    ) -> Result<String, String> {
        let (host, vmid) = (&guest.host, guest.vmid);
        let spec = self.storage_on(host, storage)?.clone();
        if guest.container && !spec.holds("rootdir") {
            return Err(format!("storage '{storage}' does not support container directories"));
        }
        if !guest.container && !spec.holds("images") {
            return Err(format!("storage '{storage}' does not support vm images"));
        }
        if self.used_bytes(host, storage).saturating_add(size_bytes.unwrap_or(0)) > spec.total_bytes {
            return Err(format!("unable to create image on '{storage}': No space left on device"));
        }
        let id = |name: String| match spec.is_file_based() {
            true => format!("{storage}:{vmid}/{name}.qcow2"),
            false => format!("{storage}:{name}"),
        };
        let prefix = if guest.is_template() { "base" } else { "vm" };
        let names: Vec<_> = match size_bytes {
            Some(_) => (0..64).map(|index| id(format!("{prefix}-{vmid}-disk-{index}"))).collect(),
            None => vec![id(format!("vm-{vmid}-cloudinit"))],
        };
        let free = names.iter().find(|id| self.volume(host, id).is_err());
        let free = free.ok_or_else(|| format!("disk image '{}' already exists", names[0]))?;
        self.put_volume(host, free, size_bytes.unwrap_or(4 << 20), Bytes::new())?;
        Ok(free.clone())
    }

    pub fn free_volume(&mut self, host: &str, id: &str) -> Result<(), String> {
        if let Some(busy) = self.busy_volumes.iter().position(|part| id.contains(part)) {
            self.busy_volumes.remove(busy);
            return Err(format!("cannot remove '{id}': Device or resource busy"));
        }
        self.volumes.retain(|volume| volume.id != id || !volume.is_on(host));
        Ok(())
    }

    /// A disk that cannot be removed is left behind, with only a warning.
    pub fn free_or_warn(&mut self, host: &str, id: &str) {
        if let Err(cause) = self.free_volume(host, id) {
            self.tasks.warnings.push(format!("Could not remove disk '{id}', check manually: {cause}"));
        }
    }

    pub fn free_disks_of(&mut self, guest: &Guest, unreferenced_too: bool) {
        let referenced = |id: &str| guest.drives().any(|(_, drive)| main_value(drive) == id);
        let own = self
            .volumes
            .iter()
            .filter(|volume| volume.owner == Some(guest.vmid) && volume.is_on(&guest.host));
        let own: Vec<_> =
            own.map(|volume| volume.id.clone()).filter(|id| unreferenced_too || referenced(id)).collect();
        for id in own {
            self.free_or_warn(&guest.host, &id);
        }
    }

    /// Carries out `storage:SIZE`, `storage:cloudinit` and `import-from`.
    pub fn stored_drive(&mut self, guest: &Guest, key: &str, drive: &str) -> Result<String, String> {
        let Some((storage, name)) = main_value(drive).split_once(':') else { return Ok(drive.into()) };
        if name == "cloudinit" {
            return Ok(format!("{},media=cdrom", self.allocate(guest, storage, None)?));
        }
        let Ok(gib) = name.parse::<f64>() else {
            let size_bytes = self.volume(&guest.host, main_value(drive))?.size_bytes;
            return Ok(with_volume(drive, main_value(drive), size_bytes));
        };
        if let Some(format) = property(drive, "format").filter(|format| *format != "raw")
            && !self.storage_on(&guest.host, storage)?.is_file_based()
        {
            return Err(format!("unsupported format '{format}'"));
        }
        let size_bytes = match property(drive, "import-from") {
            Some(source) if source.contains(":iso/") => return Err(format!("{source} has wrong type 'iso'")),
            Some(source) => self.volume(&guest.host, source)?.size_bytes,
            None if ["efidisk", "tpmstate"].contains(&family(key)) => 4 << 20,
            None => (gib * f64::from(1 << 30)) as u64,
        };
        Ok(with_volume(drive, &self.allocate(guest, storage, Some(size_bytes))?, size_bytes))
    }

    /// Writes or deletes an option. A guest's own disk that loses its drive becomes `unusedN`.
    pub fn commit_option(&mut self, vmid: u32, key: &str, value: Option<String>) {
        let Some(guest) = self.guests.get_mut(&vmid) else { return };
        let old = match &value {
            Some(value) => guest.config.insert(key.into(), value.clone()),
            None => guest.config.remove(key),
        };
        if !is_drive(key) {
            return;
        }
        if let Some(order) =
            guest.get("boot").and_then(|boot| property(boot, "order")).filter(|_| value.is_none())
        {
            let order: Vec<_> = order.split(';').filter(|device| *device != key).collect();
            guest.set("boot", format!("order={}", order.join(";")));
        }
        let Some(old) = old.filter(|old| volume_in(old) != value.as_deref().and_then(volume_in)) else {
            return;
        };
        let (host, volume) = (guest.host.clone(), main_value(&old));
        if is_cloud_init(&old) || family(key) == "unused" {
            self.free_or_warn(&host, volume);
        } else if volume.contains(&format!("vm-{vmid}-")) && !is_cdrom(&old) {
            let slot = (0..).map(|index| format!("unused{index}")).find(|slot| guest.get(slot).is_none());
            guest.config.extend(slot.map(|slot| (slot, volume.into())));
        }
    }
}
