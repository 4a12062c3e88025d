//! What the faked commands remember, and the whole of the cluster's state for comparing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Deref;

use pontoon_lab::locked;
use pontoon_simulator::{Configuration, Guest, Params};
use serde::{Deserialize, Serialize};

use super::Pve;
use super::commands::CLIENT;
use super::machine::{Files, files_under};
use super::proxmox::percent_encoded;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Kernel {
    pub conntrack_max: u32,
    /// `nf_conntrack_tcp_be_liberal`.
    pub liberal: bool,
}

/// What apt, systemd and a faked agent know in a container.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Software {
    /// With their versions.
    pub packages: Params,
    pub enabled_units: BTreeSet<String>,
    pub active_units: BTreeSet<String>,
    pub load_balancers: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Systems {
    pub hosts: BTreeMap<String, Kernel>,
    pub containers: BTreeMap<u32, Software>,
}

impl Systems {
    pub(super) fn new(hosts: impl Iterator<Item = String>) -> Self {
        let kernel = Kernel { conntrack_max: 262_144, liberal: false };
        Self { hosts: hosts.map(|name| (name, kernel.clone())).collect(), containers: BTreeMap::new() }
    }

    pub fn host(&mut self, name: &str) -> &mut Kernel {
        self.hosts.get_mut(name).unwrap()
    }

    pub fn container(&mut self, vmid: u32) -> &mut Software {
        self.containers.get_mut(&vmid).unwrap()
    }
}

/// A copy. Change the cluster through [`Pve::simulator`], and the rest through [`Pve::edit`].
#[derive(Debug, Clone, PartialEq)]
pub struct State {
    pub cluster: Configuration,
    pub hosts: BTreeMap<String, Kernel>,
    pub containers: BTreeMap<u32, Software>,
}

impl Deref for State {
    type Target = Configuration;

    fn deref(&self) -> &Configuration {
        &self.cluster
    }
}

/// Everything that a command could have changed.
#[derive(Debug, Clone, PartialEq)]
pub struct Snapshot {
    pub state: State,
    /// By host name or VMID. `/etc/pve` is under `shared`.
    pub files: BTreeMap<String, Files>,
}

fn config_file(guest: &Guest) -> String {
    let notes = guest.get("description").into_iter().flat_map(str::lines);
    let options = guest.config.iter().filter(|(key, _)| *key != "description");
    let notes = notes.map(|line| format!("#{}\n", percent_encoded(line)));
    notes.chain(options.map(|(key, value)| format!("{key}: {value}\n"))).collect()
}

impl Pve {
    pub fn state(&self) -> State {
        let Systems { hosts, containers } = self.edit(|systems| systems.clone());
        State { cluster: self.simulator.configuration(), hosts, containers }
    }

    pub fn edit<T>(&self, change: impl FnOnce(&mut Systems) -> T) -> T {
        self.publish_guests();
        change(&mut locked(&self.systems))
    }

    pub fn snapshot(&self) -> Snapshot {
        let state = self.state();
        let machines = locked(&self.machines).clone();
        let mut files: BTreeMap<_, _> =
            machines.iter().map(|(name, it)| (name.clone(), it.files())).collect();
        files.insert("shared".into(), files_under(self.shared.path()));
        // The lock is empty and goes with the next boot, the rest is the test's own, and a bare container has none.
        let ignored = ["/run/lock", "/dev", CLIENT, "/root/dist"];
        files
            .values_mut()
            .for_each(|all| all.retain(|path, _| !ignored.iter().any(|it| path.starts_with(it))));
        files.retain(|_, all| !all.is_empty());
        Snapshot { state, files }
    }

    /// Follows the simulator's guests: with their configs in `/etc/pve`, their units, and their files when they go.
    pub(super) fn publish_guests(&self) {
        let mut published = locked(&self.published);
        let guests: BTreeMap<_, _> = self.simulator.guests().into_iter().map(|it| (it.vmid, it)).collect();
        let path = |guest: &Guest| {
            let folder = if guest.container { "lxc" } else { "qemu-server" };
            self.shared.path().join(format!("nodes/{}/{folder}/{}.conf", guest.host, guest.vmid))
        };
        for old in published.values().filter(|old| guests.get(&old.vmid).map(path) != Some(path(old))) {
            fs::remove_file(path(old)).unwrap();
        }
        let containers = &mut locked(&self.systems).containers;
        for guest in guests.values().filter(|guest| published.get(&guest.vmid) != Some(guest)) {
            fs::create_dir_all(path(guest).parent().unwrap()).unwrap();
            fs::write(path(guest), config_file(guest)).unwrap();
            if guest.container && published.get(&guest.vmid).is_none_or(|old| old.running != guest.running) {
                let software = containers.entry(guest.vmid).or_default();
                software.active_units =
                    if guest.running { software.enabled_units.clone() } else { [].into() };
            }
        }
        containers.retain(|vmid, _| guests.get(vmid).is_some_and(|guest| guest.container));
        locked(&self.machines)
            .retain(|name, _| name.parse().map_or(true, |vmid| containers.contains_key(&vmid)));
        *published = guests;
    }
}
