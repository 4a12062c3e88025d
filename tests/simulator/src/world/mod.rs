//! The cluster's state. Time passes only in [`World::catch_up`], so nothing runs in the background.

pub mod access;
pub mod accounts;
pub mod sdn;
pub mod tasks;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use bytes::Bytes;
use serde_json::Value;

use self::{
    accounts::{Account, Pool},
    sdn::Sdn,
    tasks::Tasks,
};
use crate::{
    Guest, Host, HostState, Options, Version, Volume,
    guest::{family, is_drive, stored_nic},
};

const REPORT_PERIOD: Duration = Duration::from_secs(10);
const STATISTICS_EXPIRE: Duration = Duration::from_secs(300);

pub(crate) struct World {
    pub options: Options,
    pub hosts: BTreeMap<String, Host>,
    pub guests: BTreeMap<u32, Guest>,
    pub volumes: Vec<Volume>,
    /// Parts of volume names, each of which makes one removal fail.
    pub busy_volumes: Vec<String>,
    /// What can be downloaded, by URL.
    pub published: BTreeMap<String, Bytes>,
    pub no_internet: bool,
    pub pools: BTreeMap<String, Pool>,
    pub accounts: BTreeMap<String, Account>,
    pub roles: BTreeMap<String, BTreeSet<String>>,
    /// Path, user or token, and role, with whether the entry propagates.
    pub acl: BTreeMap<[String; 3], bool>,
    /// With the changes that are pending.
    pub sdn: Sdn,
    pub running_sdn: Sdn,
    /// Options, rules and IP sets by their path, which for a guest's leaves out the host.
    pub firewall: BTreeMap<String, Value>,
    /// The user of each ticket.
    pub tickets: BTreeMap<String, String>,
    pub tasks: Tasks,
    pub clones: CloneLoad,
    /// Overrides the count of votes.
    pub quorum: Option<bool>,
    /// Hosts that run without corosync, each with the guests that it last knew of.
    pub without_corosync: BTreeMap<String, BTreeMap<u32, Guest>>,
    pub statistics_frozen: bool,
    pub vlan_aware_vnets: bool,
    /// Simulated time since the start.
    pub now: Duration,
    statistics: BTreeMap<u32, Statistics>,
    /// When each host last reported its own.
    heard: BTreeMap<String, Duration>,
    reported: Duration,
    caught_up: Instant,
}

/// Clones that are copying to each storage.
#[derive(Default)]
pub(crate) struct CloneLoad {
    /// The storage lock of each, by its task. An entry outlives a task that fails.
    pub copying: BTreeMap<usize, String>,
    pub peak: usize,
    /// One more than this times out on the storage's lock.
    pub limit: Option<usize>,
}

/// What pvestatd last said of a VMID. It outlives the guest.
#[derive(Clone)]
pub(crate) struct Statistics {
    pub name: String,
    pub running: bool,
    pub template: bool,
    pub cpus: u64,
    pub memory_bytes: u64,
    pub uptime: u64,
    pub traffic: [u64; 2],
    at: Duration,
}

impl Statistics {
    pub fn of(guest: &Guest, now: Duration) -> Self {
        Self {
            name: guest.name().map_or_else(|| format!("VM {}", guest.vmid), String::from),
            running: guest.running,
            template: guest.is_template(),
            cpus: guest.cpus(),
            memory_bytes: guest.memory_bytes(),
            uptime: if guest.running { now.saturating_sub(guest.started_at).as_secs() } else { 0 },
            traffic: if guest.running { guest.traffic } else { [0; 2] },
            at: now,
        }
    }
}

impl World {
    pub fn new(options: Options) -> Self {
        let mut hosts: BTreeMap<_, _> =
            options.hosts.iter().map(|name| (name.clone(), Host::default())).collect();
        for (host, number) in hosts.values_mut().zip(11..) {
            (host.address, host.vnets) = (format!("203.0.113.{number}"), options.vnets.clone());
            host.container_tools = if options.version == Version::V8 { [5, 3, 5] } else { [6, 1, 10] };
        }
        let sdn = sdn::with_vnets(&options.vnets);
        Self {
            hosts,
            options,
            guests: BTreeMap::new(),
            volumes: vec![],
            busy_volumes: vec![],
            published: BTreeMap::new(),
            no_internet: false,
            pools: BTreeMap::new(),
            accounts: BTreeMap::new(),
            roles: BTreeMap::new(),
            acl: BTreeMap::new(),
            running_sdn: sdn.clone(),
            sdn,
            firewall: BTreeMap::new(),
            tickets: BTreeMap::new(),
            tasks: Tasks::default(),
            clones: CloneLoad::default(),
            quorum: None,
            without_corosync: BTreeMap::new(),
            statistics_frozen: false,
            vlan_aware_vnets: false,
            now: Duration::ZERO,
            statistics: BTreeMap::new(),
            heard: BTreeMap::new(),
            reported: Duration::ZERO,
            caught_up: Instant::now(),
        }
    }

    pub fn catch_up(&mut self) {
        let real = std::mem::replace(&mut self.caught_up, Instant::now());
        self.advance((self.caught_up - real).div_f64(self.options.time_scale));
    }

    pub fn advance(&mut self, by: Duration) {
        let end = self.now + by;
        while let Some(due) = self.tasks.next_due().filter(|due| *due <= end) {
            self.move_clock(due.max(self.now));
            self.run_next_step();
        }
        self.move_clock(end);
    }

    fn move_clock(&mut self, to: Duration) {
        self.now = to;
        if to >= self.reported + REPORT_PERIOD && !self.statistics_frozen {
            self.report_all();
        }
    }

    fn report_all(&mut self) {
        self.reported = self.now;
        let members: Vec<_> = self.hosts.keys().filter(|host| self.is_member(host)).cloned().collect();
        self.heard.extend(members.into_iter().map(|host| (host, self.now)));
        for vmid in self.guests.keys().copied().collect::<Vec<_>>() {
            self.report(vmid);
        }
    }

    pub fn report(&mut self, vmid: u32) {
        if let Some(guest) = self.guests.get(&vmid).filter(|guest| self.is_member(&guest.host)) {
            self.statistics.insert(vmid, Statistics::of(guest, self.now));
        }
    }

    pub fn statistics(&self, vmid: u32) -> Option<&Statistics> {
        self.statistics
            .get(&vmid)
            .filter(|report| self.statistics_frozen || self.now < report.at + STATISTICS_EXPIRE)
    }

    /// They outlast the host, as its guests' do.
    pub fn has_statistics(&self, host: &str) -> bool {
        self.is_member(host)
            || self.statistics_frozen
            || self.now < self.heard.get(host).copied().unwrap_or_default() + STATISTICS_EXPIRE
    }

    pub fn is_member(&self, host: &str) -> bool {
        self.hosts.get(host).is_some_and(|host| host.state != HostState::Offline)
            && !self.without_corosync.contains_key(host)
    }

    pub fn is_quorate(&self) -> bool {
        let members = self.hosts.keys().filter(|host| self.is_member(host)).count();
        self.options.cluster.is_none() || self.quorum.unwrap_or(members * 2 > self.hosts.len())
    }

    pub fn check_quorum(&self) -> Result<(), String> {
        if self.is_quorate() { Ok(()) } else { Err("cluster not ready - no quorum?".into()) }
    }

    /// How a call fails that looks whether the VM runs before it reads the configuration.
    pub fn check_vm_exists(&mut self, host: &str, vmid: u32) -> Result<(), String> {
        self.vm_on(host, vmid)
            .map(drop)
            .map_err(|_| format!("unable to find configuration file for VM {vmid} on node '{host}'"))
    }

    pub fn vm_on(&mut self, host: &str, vmid: u32) -> Result<&mut Guest, String> {
        self.guest_on(host, "qemu", vmid)
    }

    /// A guest on another host is as missing as one that does not exist.
    pub fn guest_on(&mut self, host: &str, kind: &str, vmid: u32) -> Result<&mut Guest, String> {
        let folder = if kind == "lxc" { "lxc" } else { "qemu-server" };
        let guest = self.guests.get_mut(&vmid).filter(|guest| guest.host == host && guest.kind() == kind);
        guest.ok_or_else(|| format!("Configuration file 'nodes/{host}/{folder}/{vmid}.conf' does not exist"))
    }

    /// Stores a new guest, making the disks and MAC addresses that its options ask for.
    pub fn install(&mut self, mut guest: Guest) -> Result<(), String> {
        for (key, value) in guest.config.clone() {
            let stored = self.stored_option(&guest, &key, &value)?;
            guest.set(&key, stored);
        }
        guest.started_at = self.now;
        if let Some(pool) = &guest.pool {
            self.pools.entry(pool.clone()).or_default();
        }
        self.guests.insert(guest.vmid, guest);
        Ok(())
    }

    /// An option as it reads back.
    pub fn stored_option(&mut self, guest: &Guest, key: &str, value: &str) -> Result<String, String> {
        Ok(match key {
            _ if is_drive(key) => self.stored_drive(guest, key, value)?,
            _ if family(key) == "net" => stored_nic(value, guest.container),
            "description" if guest.container => format!("{}\n", value.trim_end()),
            "description" => value.trim_end().into(),
            "tags" => {
                let tags = value.split([';', ',', ' ']).filter(|tag| !tag.is_empty()).map(str::to_lowercase);
                tags.collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(";")
            }
            _ => value.into(),
        })
    }

    pub fn set_power(&mut self, vmid: u32, running: bool) {
        let now = self.now;
        let Some(guest) = self.guests.get_mut(&vmid) else { return };
        (guest.running, guest.started_at) = (running, now);
        for (key, value) in std::mem::take(&mut guest.pending) {
            self.commit_option(vmid, &key, value);
        }
    }

    /// Removes a guest with its own disks, its firewall, and the privileges that were granted on it.
    pub fn remove_guest(&mut self, vmid: u32, with_unreferenced_disks: bool) {
        let Some(guest) = self.guests.remove(&vmid) else { return };
        self.free_disks_of(&guest, with_unreferenced_disks);
        self.revoke_all_on(&format!("/vms/{vmid}"));
        self.firewall.retain(|path, _| !path.starts_with(&format!("/{}/{vmid}/", guest.kind())));
    }
}
