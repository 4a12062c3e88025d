//! Everything that the token may see, from one call.

use std::time::Instant;

use serde_json::Value;

use crate::ids::{GuestKind, GuestRef, VmId};
use crate::wire::Fields;

/// Proxmox silently leaves out what the token may not audit, so a missing entry proves nothing.
#[derive(Clone, Debug)]
pub struct Inventory {
    pub hosts: Vec<Host>,
    /// VMs, containers and templates, sorted by VMID.
    pub guests: Vec<Guest>,
    /// One entry for each host of each storage.
    pub storages: Vec<Storage>,
    /// When the call was sent.
    pub taken_at: Instant,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    /// It is a member of the cluster and reports its statistics.
    pub online: bool,
    /// It has left the cluster. A host whose statistics have merely stopped is neither online nor offline.
    pub offline: bool,
    /// These three need Sys.Audit on the host, and an offline one has none.
    pub cpus: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub memory_used_bytes: Option<u64>,
}

/// `vmid`, `host`, `tags`, `lock` and `pool` are current. The rest are statistics: some seconds old, absent for
/// a new guest, kept for five minutes after a host dies, and briefly a predecessor's when a VMID is reused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Guest {
    pub vmid: VmId,
    pub kind: GuestKind,
    pub host: String,
    pub tags: Vec<String>,
    pub lock: Option<String>,
    /// Needs Pool.Audit.
    pub pool: Option<String>,
    /// Set when Proxmox HA manages the guest.
    pub ha_state: Option<String>,
    pub name: Option<String>,
    pub power: Power,
    pub template: bool,
    pub cpus: u64,
    pub memory_bytes: u64,
    pub uptime_seconds: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    Running,
    Stopped,
    /// QEMU is up, but the guest is not executing: `paused`, `prelaunch`, `io-error` and the like.
    Paused,
    Unknown,
}

impl Power {
    pub(crate) fn read(status: Option<String>) -> Self {
        match status.as_deref() {
            Some("running") => Self::Running,
            Some("stopped") => Self::Stopped,
            Some("unknown") | None => Self::Unknown,
            Some(_) => Self::Paused,
        }
    }
}

impl Guest {
    pub fn reference(&self) -> GuestRef {
        GuestRef { host: self.host.clone(), vmid: self.vmid, kind: self.kind }
    }

    pub(crate) fn read(entry: &Value, kind: GuestKind, host: String) -> Option<Self> {
        Some(Self {
            vmid: entry.text("vmid")?.parse().ok()?,
            kind,
            host,
            tags: entry.words("tags"),
            lock: entry.text("lock"),
            pool: entry.text("pool"),
            ha_state: entry.text("hastate"),
            name: entry.text("name"),
            power: Power::read(entry.text("status")),
            template: entry.flag("template"),
            cpus: entry.number("maxcpu").or_else(|| entry.number("cpus")).unwrap_or(0),
            memory_bytes: entry.number("maxmem").unwrap_or(0),
            uptime_seconds: entry.number("uptime").unwrap_or(0),
        })
    }
}

impl Host {
    fn read(entry: &Value) -> Option<Self> {
        let offline = entry["status"] == "offline";
        let figure = |key| entry.number(key).filter(|_| !offline);
        Some(Self {
            name: entry.text("node")?,
            online: entry["status"] == "online",
            offline,
            cpus: figure("maxcpu"),
            memory_bytes: figure("maxmem"),
            memory_used_bytes: figure("mem"),
        })
    }
}

impl Inventory {
    pub fn guest(&self, vmid: VmId) -> Option<&Guest> {
        self.guests.get(self.guests.binary_search_by_key(&vmid, |guest| guest.vmid).ok()?)
    }

    pub fn host(&self, name: &str) -> Option<&Host> {
        self.hosts.iter().find(|host| host.name == name)
    }

    pub fn is_offline(&self, host: &str) -> bool {
        self.host(host).is_some_and(|host| host.offline)
    }

    pub(crate) fn read(data: &Value, taken_at: Instant) -> Option<Self> {
        let mut inventory = Self { hosts: vec![], guests: vec![], storages: vec![], taken_at };
        for entry in data.as_array()? {
            match entry["type"].as_str()? {
                "node" => inventory.hosts.push(Host::read(entry)?),
                "qemu" => inventory.guests.push(Guest::read(entry, GuestKind::Qemu, entry.text("node")?)?),
                "lxc" => inventory.guests.push(Guest::read(entry, GuestKind::Lxc, entry.text("node")?)?),
                "storage" => inventory.storages.push(Storage::of_resource(entry)?),
                _ => {}
            }
        }
        // Proxmox calls a dead host's storages available for five more minutes.
        for storage in &mut inventory.storages {
            storage.available &=
                !inventory.hosts.iter().any(|host| host.offline && host.name == storage.host);
        }
        inventory.hosts.sort_by(|a, b| a.name.cmp(&b.name));
        inventory.guests.sort_by_key(|guest| guest.vmid);
        Some(inventory)
    }
}

/// A storage as one host sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Storage {
    pub name: String,
    pub host: String,
    /// Such as `dir`, `lvmthin` or `rbd`.
    pub kind: String,
    /// Such as `images` or `iso`.
    pub content: Vec<String>,
    pub shared: bool,
    pub available: bool,
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl Storage {
    pub fn holds(&self, content: &str) -> bool {
        self.content.iter().any(|held| held == content)
    }

    /// Whether the right to delete a volume there reaches guests' disks or backups.
    pub fn holds_guest_data(&self) -> bool {
        ["backup", "images", "rootdir"].iter().any(|content| self.holds(content))
    }

    /// The command that lets it take one more content type.
    pub fn how_to_add(&self, content: &str) -> String {
        format!("run `pvesm set {} --content {},{content}`", self.name, self.content.join(","))
    }

    /// Whether a disk can be asked for in this format. LVM takes qcow2 only where that is its default.
    pub fn takes_format(&self, format: &str) -> bool {
        format == "raw" || ["dir", "nfs", "cifs", "glusterfs"].contains(&self.kind.as_str())
    }

    fn of_resource(entry: &Value) -> Option<Self> {
        let total_bytes = entry.number("maxdisk").unwrap_or(0);
        Some(Self {
            name: entry.text("storage")?,
            host: entry.text("node")?,
            kind: entry.text("plugintype").unwrap_or_default(),
            content: entry.words("content"),
            shared: entry.flag("shared"),
            available: entry["status"] == "available",
            total_bytes,
            free_bytes: total_bytes.saturating_sub(entry.number("disk").unwrap_or(0)),
        })
    }

    pub(crate) fn of_host(host: &str, entry: &Value) -> Option<Self> {
        Some(Self {
            name: entry.text("storage")?,
            host: host.into(),
            kind: entry.text("type")?,
            content: entry.words("content"),
            shared: entry.flag("shared"),
            available: entry.flag("active"),
            total_bytes: entry.number("total").unwrap_or(0),
            free_bytes: entry.number("avail").unwrap_or(0),
        })
    }
}
