//! The difference between a VM's configuration and its spec. Once applied, it is empty.

use std::collections::{BTreeMap, BTreeSet};

use pontoon_capi_api::{Firmware, NetworkDevice, PveMachineSpec};
use pontoon_proxmox::conventions::{DEFAULT_HARDWARE, tag_set};
use pontoon_proxmox::{Disk, GuestConfig, Params, Properties, Storage, VolumeId};

use super::query::{Planned, wait};
use crate::report::Reason;

const GIB: u64 = 1 << 30;
const EMPTY_DRIVE: &str = "none,media=cdrom";
const BOOT_ISO_DRIVE: &str = "ide2";
const NIC_MODELS: [&str; 5] = ["virtio", "e1000", "e1000e", "rtl8139", "vmxnet3"];

/// Just enough to make a VM that boots an ISO. The rest is configured as for a clone.
pub fn for_new_vm(spec: &PveMachineSpec, storages: &[Storage]) -> Params {
    let volume = spec.boot_volume();
    let disk = volume.and_then(|volume| volume.disk.as_deref()).unwrap_or("scsi0");
    let size = volume.map_or(1, |volume| volume.size_gb);
    Params::from_iter(DEFAULT_HARDWARE)
        .maybe(disk, spec.storage.as_ref().map(|storage| allocation(spec, storages, storage, size)))
        .maybe(BOOT_ISO_DRIVE, spec.boot_iso.as_ref().map(|image| format!("{image},media=cdrom")))
        .set("boot", boot_order(spec, disk))
}

/// The spec's format, if the storage takes it.
pub fn format_on<'a>(spec: &'a PveMachineSpec, storages: &[Storage], name: &str) -> Option<&'a str> {
    spec.format
        .as_deref()
        .filter(|format| storages.iter().any(|it| it.name == name && it.takes_format(format)))
}

fn allocation(spec: &PveMachineSpec, storages: &[Storage], storage: &str, size_gib: u32) -> String {
    let format = format_on(spec, storages, storage);
    format!("{storage}:{size_gib}{}", format.map(|format| format!(",format={format}")).unwrap_or_default())
}

/// With an empty disk the VM boots the installer ISO, and once installed it boots the disk.
fn boot_order(spec: &PveMachineSpec, disk: &str) -> String {
    match spec.boot_iso {
        Some(_) => format!("order={disk};{BOOT_ISO_DRIVE}"),
        None => format!("order={disk}"),
    }
}

/// The disks that a clone copies, with their sizes in GiB.
pub fn disks(config: &GuestConfig) -> Vec<(VolumeId, u64)> {
    let copied = config.disks().into_iter().filter(|disk| !disk.is_cdrom && !disk.key.starts_with("unused"));
    copied.filter_map(|disk| Some((disk.volume?, disk.size_bytes.unwrap_or(0).div_ceil(GIB)))).collect()
}

pub fn boot_disk(spec: &PveMachineSpec, config: &GuestConfig) -> Planned<Disk> {
    let named = spec.boot_volume().and_then(|volume| volume.disk.as_deref());
    let disk = named.map_or_else(|| config.boot_disk(), |key| config.disk(key));
    let Some(disk) = disk.filter(|disk| !disk.is_cdrom && disk.volume.is_some()) else {
        let which = named.unwrap_or("to boot from");
        return wait(
            Reason::InvalidSpec,
            format!("the template has no disk {which}: check disks.bootVolume.disk"),
        );
    };
    match (spec.boot_volume(), disk.size_bytes) {
        (Some(volume), Some(size)) if size > u64::from(volume.size_gb) * GIB => wait(
            Reason::InvalidSpec,
            format!(
                "disks cannot shrink: the template's {} has {} GiB, and disks.bootVolume.sizeGb is {}",
                disk.key,
                size.div_ceil(GIB),
                volume.size_gb
            ),
        ),
        _ => Ok(disk),
    }
}

/// The size that the boot disk has yet to grow to.
pub fn growth(spec: &PveMachineSpec, boot: &Disk) -> Option<u64> {
    let wanted = u64::from(spec.boot_volume()?.size_gb);
    (boot.size_bytes.unwrap_or(0) < wanted * GIB).then_some(wanted)
}

/// The room that the finished VM needs, by storage.
pub fn space_gib(spec: &PveMachineSpec, template: &GuestConfig) -> BTreeMap<String, u64> {
    let boot = boot_disk(spec, template).ok();
    let home = |volume: &VolumeId| spec.storage.as_deref().unwrap_or(&volume.storage).to_owned();
    let boot_home =
        spec.storage.as_deref().or(boot.as_ref().and_then(|disk| Some(&*disk.volume.as_ref()?.storage)));
    let mut space = BTreeMap::<String, u64>::new();
    for (volume, size) in disks(template) {
        *space.entry(home(&volume)).or_default() += if spec.full { size } else { 0 };
    }
    let present = boot.as_ref().and_then(|disk| disk.size_bytes).unwrap_or(0).div_ceil(GIB);
    let grown =
        spec.boot_volume().map(|volume| (boot_home, u64::from(volume.size_gb).saturating_sub(present)));
    let data =
        spec.data_volumes().iter().map(|data| (data.storage.as_deref().or(boot_home), data.size_gb.into()));
    for (storage, size) in grown.into_iter().chain(data).filter_map(|(storage, size)| Some((storage?, size)))
    {
        *space.entry(storage.into()).or_default() += size;
    }
    space
}

pub fn bridge(device: &NetworkDevice, config: &GuestConfig) -> Planned<String> {
    let inherited = config.properties(&device.name);
    match device.bridge.as_deref().or(inherited.get("bridge")) {
        Some(bridge) => Ok(bridge.into()),
        None => wait(
            Reason::InvalidSpec,
            format!("{} has no bridge: set it there or on the PVECluster", device.name),
        ),
    }
}

/// Removes what a clone must not inherit. A cloud-init drive or an old NoCloud ISO may be read in place of
/// ours, and local media block a migration.
pub fn strip(spec: &PveMachineSpec, config: &GuestConfig) -> Params {
    let mut changes = Params::new();
    // Proxmox refuses to remove a drive from a protected VM, so this goes first, alone.
    if config.flag("protection") {
        return changes.delete("protection");
    }
    // A reboot of the host must not start the VM before it has its ISO.
    if config.flag("onboot") {
        changes = changes.flag("onboot", false);
    }
    for drive in config.disks().iter().filter(|disk| disk.is_cdrom) {
        if drive.is_cloud_init() {
            changes = changes.delete(&drive.key);
        } else if drive.volume.is_some() && spec.boot_iso.is_none() {
            changes = changes.set(&drive.key, EMPTY_DRIVE);
        }
    }
    changes
}

pub fn configure(
    spec: &PveMachineSpec,
    devices: &[NetworkDevice],
    config: &GuestConfig,
    storages: &[Storage],
) -> Planned<Params> {
    let boot = boot_disk(spec, config)?;
    let boot_storage = boot.volume.as_ref().map(|volume| volume.storage.as_str()).unwrap_or_default();
    let mut changes =
        Params::from_iter(DEFAULT_HARDWARE.into_iter().filter(|(key, _)| config.get(key).is_none()));

    let count = |key| config.get(key).unwrap_or("1").parse().ok();
    for (key, wanted) in [("sockets", spec.num_sockets), ("cores", spec.num_cores)] {
        changes = changes.maybe(key, wanted.filter(|wanted| Some(*wanted) != count(key)));
    }
    if spec.num_sockets.or(spec.num_cores).is_some() && config.get("vcpus").is_some() {
        changes = changes.delete("vcpus");
    }
    if let Some(memory) = spec.memory_mib.map(u64::from).filter(|memory| *memory != config.memory_mib()) {
        let balloon = config.get("balloon").and_then(|balloon| balloon.parse::<u64>().ok());
        changes =
            changes.set("memory", memory).maybe("balloon", balloon.filter(|b| *b > memory).map(|_| memory));
    }
    changes = changes.maybe("cpu", spec.cpu_type.as_ref().filter(|cpu| !same_cpu(cpu, config)));
    let order = boot_order(spec, &boot.key);
    if config.get("boot") != Some(&order) {
        changes = changes.set("boot", order);
    }
    if let Some(firmware) = spec.firmware {
        let bios = if firmware == Firmware::Uefi { "ovmf" } else { "seabios" };
        changes =
            changes.maybe("bios", Some(bios).filter(|bios| *bios != config.get("bios").unwrap_or("seabios")));
        if firmware == Firmware::Uefi && config.get("efidisk0").is_none() {
            changes = changes.set("efidisk0", format!("{boot_storage}:1,efitype=4m,pre-enrolled-keys=0"));
        }
    }
    let tags = Vec::from_iter(tag_set(&spec.tags));
    if !tags.iter().eq(&tag_set(&config.tags())) {
        changes = if tags.is_empty() { changes.delete("tags") } else { changes.set("tags", tags.join(";")) };
    }
    if devices.iter().any(|device| device.dhcp4 || device.dhcp6) && !config.agent_enabled() {
        changes = changes.set("agent", 1);
    }
    let changes = add_data_volumes(changes, spec, config, storages, boot_storage)?;
    configure_nics(changes, spec, devices, config)
}

fn same_cpu(wanted: &str, config: &GuestConfig) -> bool {
    let parts = |cpu: &Properties| {
        let options =
            cpu.pairs().filter(|(key, _)| *key != "cputype").map(|(key, value)| format!("{key}={value}"));
        options.chain(cpu.main("cputype").map(String::from)).collect::<BTreeSet<_>>()
    };
    parts(&Properties::parse(wanted)) == parts(&config.properties("cpu"))
}

/// A data disk is known by its serial number, so it is added once, whichever slot it got.
fn add_data_volumes(
    mut changes: Params,
    spec: &PveMachineSpec,
    config: &GuestConfig,
    storages: &[Storage],
    boot_storage: &str,
) -> Planned<Params> {
    let disks = config.disks();
    let mut slots = (0..30).map(|index| format!("scsi{index}")).filter(|slot| config.get(slot).is_none());
    for volume in spec.data_volumes() {
        if disks.iter().all(|disk| disk.properties.get("serial") != Some(&volume.name)) {
            let Some(slot) = slots.next() else {
                return wait(Reason::InvalidSpec, "the VM has no free SCSI slot");
            };
            let disk =
                allocation(spec, storages, volume.storage.as_deref().unwrap_or(boot_storage), volume.size_gb);
            changes = changes.set(slot, format!("{disk},serial={}", volume.name));
        }
    }
    Ok(changes)
}

fn configure_nics(
    mut changes: Params,
    spec: &PveMachineSpec,
    devices: &[NetworkDevice],
    config: &GuestConfig,
) -> Planned<Params> {
    let nics = config.nics();
    for device in devices {
        let present = config.properties(&device.name);
        let old_model = present.pairs().find(|(key, _)| NIC_MODELS.contains(key));
        let model = device.model.as_deref().or(old_model.map(|(model, _)| model)).unwrap_or("virtio");
        let mut nic = match old_model {
            Some((old, mac)) => present.clone().without(old).set(model, mac),
            None => Properties::parse(model),
        };
        nic = nic.set("bridge", bridge(device, config)?);
        nic = match device.vlan {
            Some(vlan) => nic.set("tag", vlan),
            None if device.bridge.is_some() => nic.without("tag"),
            None => nic,
        };
        nic = match device.mtu {
            _ if model != "virtio" => nic.without("mtu"),
            Some(mtu) => nic.set("mtu", mtu),
            // An MTU of 1 takes the bridge's. Proxmox 8 would offer 1500 on a VXLAN VNet, which carries 1450.
            None if present.get("mtu").is_none() => nic.set("mtu", 1),
            None => nic,
        };
        if old_model.is_none() || BTreeMap::from_iter(nic.pairs()) != BTreeMap::from_iter(present.pairs()) {
            changes = changes.set(&device.name, nic);
        }
    }
    if spec.network.as_ref().is_some_and(|network| !network.network_devices.is_empty()) {
        let names = nics.iter().map(|nic| format!("net{}", nic.index));
        for unlisted in names.filter(|name| devices.iter().all(|device| device.name != *name)) {
            changes = changes.delete(&unlisted);
        }
    }
    Ok(changes)
}

pub fn is_attached(config: &GuestConfig, iso: &VolumeId) -> bool {
    config.disks().iter().any(|disk| disk.volume.as_ref() == Some(iso))
}

/// The last changes before the first start.
pub fn attach(spec: &PveMachineSpec, config: &GuestConfig, iso: &VolumeId) -> Planned<Params> {
    let changes = Params::new().maybe("onboot", (spec.on_boot && !config.flag("onboot")).then_some(1));
    if is_attached(config, iso) {
        return Ok(if changes.is_empty() { restore_boot_order(spec, config, iso) } else { changes });
    }
    // Cloud kernels may lack the IDE and AHCI drivers. The CSI plugin takes SCSI slots from the bottom up.
    let virtio = config.get("scsihw").is_some_and(|controller| controller.starts_with("virtio-scsi"));
    let slots = ["scsi30", "ide2", "ide0", "ide3", "ide1"].into_iter().skip((!virtio).into());
    let mut free =
        slots.filter(|slot| config.disk(slot).is_none_or(|disk| disk.is_cdrom && disk.volume.is_none()));
    match free.next() {
        Some(slot) => Ok(changes.set(slot, format!("{iso},media=cdrom"))),
        None => wait(Reason::InvalidSpec, "the template leaves no drive free for the bootstrap ISO"),
    }
}

/// Proxmox adds a CD drive to the boot order whenever it is written, emptied too, and by chance even if the
/// same call gives the order. On a running VM, giving the old order again drops the pending change.
pub fn restore_boot_order(spec: &PveMachineSpec, config: &GuestConfig, iso: &VolumeId) -> Params {
    let is_added = |key: &String| {
        let is_ours = |disk: Disk| disk.is_cdrom && disk.volume.is_none_or(|volume| volume == *iso);
        config.disk(key).is_some_and(is_ours) && !(spec.boot_iso.is_some() && key == BOOT_ISO_DRIVE)
    };
    let (added, order): (Vec<_>, Vec<_>) = config.boot_order().into_iter().flatten().partition(is_added);
    Params::new().maybe("boot", (!added.is_empty()).then(|| format!("order={}", order.join(";"))))
}

/// A CD drive cannot be unplugged from a running VM, but it can be emptied.
pub fn eject(spec: &PveMachineSpec, config: &GuestConfig, iso: &VolumeId) -> Params {
    let ours = |volume: &VolumeId| volume == iso || Some(volume.to_string()) == spec.boot_iso;
    let drives = config.disks().into_iter().filter(|disk| disk.volume.as_ref().is_some_and(ours));
    drives.map(|drive| (drive.key, EMPTY_DRIVE)).collect()
}
