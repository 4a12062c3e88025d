//! Every guest's configuration, from the files that all hosts share. The API would take a second for each guest.

use std::fs;
use std::io::ErrorKind;
use std::net::IpAddr;

use anyhow::{Context, Result};
use pontoon_proxmox::{GuestConfig, Properties, VolumeId};

use crate::host::NODES;

pub struct Guest {
    pub vmid: u32,
    pub host: String,
    pub is_container: bool,
    pub config: GuestConfig,
    /// Its description, with `:`, `%` and all but printable ASCII percent-encoded.
    pub notes: String,
    /// Its snapshots and pending changes.
    sections: Vec<GuestConfig>,
}

fn bridges(config: &GuestConfig) -> impl Iterator<Item = String> {
    config.nics().into_iter().filter_map(|nic| nic.bridge)
}

impl Guest {
    fn parse(vmid: u32, host: &str, is_container: bool, text: &str) -> Self {
        let config = |section: &str| {
            let options =
                section.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(':'));
            options.map(|(key, value)| (key.trim(), value.trim())).collect()
        };
        let mut sections = text.split("\n[");
        let current = sections.next().unwrap_or_default();
        let notes =
            current.lines().filter_map(|line| line.strip_prefix('#').or(line.strip_prefix("description:")));
        let notes = Vec::from_iter(notes).join("\n");
        Self {
            vmid,
            host: host.into(),
            is_container,
            config: config(current),
            notes,
            sections: sections.map(config).collect(),
        }
    }

    pub fn is_on(&self, bridge: &str) -> bool {
        bridges(&self.config).any(|its| its == bridge)
    }

    /// Also if it would need the bridge only after a restart or a rollback.
    pub fn needs_bridge(&self, bridge: &str) -> bool {
        self.is_on(bridge) || self.sections.iter().flat_map(bridges).any(|its| its == bridge)
    }

    pub fn uses_storage(&self, storage: &str) -> bool {
        self.sections.iter().chain([&self.config]).flat_map(GuestConfig::iter).any(|(_, value)| {
            let properties = Properties::parse(value);
            let volume = properties.main("file").or(properties.get("volume"));
            volume
                .and_then(|volume| volume.parse::<VolumeId>().ok())
                .is_some_and(|volume| volume.storage == storage)
        })
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.config.nics().into_iter().flat_map(|nic| nic.static_addresses).map(|address| address.addr())
    }
}

/// In the order of their VMIDs.
pub fn guests() -> Result<Vec<Guest>> {
    let mut found = Vec::new();
    for host in fs::read_dir(NODES).into_iter().flatten().flatten() {
        for (folder, is_container) in [("lxc", true), ("qemu-server", false)] {
            for file in fs::read_dir(host.path().join(folder)).into_iter().flatten().flatten() {
                let Some(vmid) =
                    file.file_name().to_str().and_then(|name| name.strip_suffix(".conf")?.parse().ok())
                else {
                    continue;
                };
                let bytes = match fs::read(file.path()) {
                    // It has just been destroyed or migrated.
                    Err(error) if error.kind() == ErrorKind::NotFound => continue,
                    read => read.with_context(|| format!("cannot read {}", file.path().display()))?,
                };
                let text = String::from_utf8_lossy(&bytes);
                found.push(Guest::parse(vmid, &host.file_name().to_string_lossy(), is_container, &text));
            }
        }
    }
    found.sort_by_key(|guest| guest.vmid);
    Ok(found)
}
