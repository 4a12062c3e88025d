//! Decides which host and which storages get a new VM.
//!
//! The first host that passes every check gets the VM. Hosts are tried in this order:
//!
//! 1. those with the fewest machines of the same control plane or MachineDeployment;
//! 2. among them, those that got their last such machine longest ago, since a rollout removes it next;
//! 3. among them, those with the most spare memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::ResourceExt;
use pontoon_capi_api::upstream::Machine;
use pontoon_capi_api::{PveClusterSpec, PveMachineSpec, is_listed};
use pontoon_proxmox::{
    Guest, GuestConfig, GuestRef, Host, Inventory, Storage, VolumeId, cluster_id, is_same_cluster,
};

use super::input::PlanInput;
use super::query::{Blocked, Planned, Query, StorageRef, wait};
use super::{addressing, hardware, template};
use crate::records::machine::{Placement, Stage, Vm};
use crate::report::Reason;
use crate::reservations::Reservation;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

#[derive(Debug)]
pub struct PlacementDecision {
    pub placement: Placement,
    /// `None` for a VM that boots an ISO.
    pub template: Option<GuestRef>,
    pub clone_storage: Option<String>,
    /// Where the VM is when its creation ends. If that is not the target, it is then migrated.
    pub first_host: String,
}

/// Why a host cannot take the VM, or that we cannot tell yet.
enum Rejected {
    Reason(String),
    Blocked(Blocked),
}

impl<T: Into<Blocked>> From<T> for Rejected {
    fn from(blocked: T) -> Self {
        Self::Blocked(blocked.into())
    }
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), Rejected> {
    if holds { Ok(()) } else { Err(Rejected::Reason(otherwise())) }
}

/// How a clone gets from its template's host to the chosen one.
struct ClonePath {
    /// Where the clone puts the disks, if not beside the template's.
    clone_storage: Option<String>,
    /// Where the migration then moves them.
    target_storage: Option<String>,
    migrates: bool,
}

struct PlacementContext<'a> {
    input: PlanInput<'a>,
    spec: &'a PveMachineSpec,
    machine: &'a Machine,
    cluster: &'a PveClusterSpec,
    inventory: &'a Inventory,
    proxmox_cluster: String,
    /// The VMs of our other machines on this Proxmox cluster, whether they exist or are only reserved.
    neighbors: Vec<(&'a Reservation, &'a Vm)>,
}

pub fn choose(input: PlanInput) -> Planned<PlacementDecision> {
    let (machine, _, infrastructure) = input.owners.all()?;
    let (spec, cluster) = (&input.object.spec, &infrastructure.spec);
    let status = input.observed.cluster_status.as_ref().ok_or(Query::ClusterStatus)?;
    if !status.authoritative {
        return wait(Reason::ProxmoxError, "the Proxmox cluster has no quorum");
    }
    let proxmox_cluster = cluster_id(status);
    let inventory = input.observed.inventory.as_ref().ok_or(Query::Inventory)?;
    let vms =
        input.other_machines.iter().filter_map(|other| Some((*other, other.record.as_ref()?.vm.as_ref()?)));
    let neighbors = vms.filter(|(_, vm)| is_same_cluster(&vm.proxmox_cluster, status)).collect();
    let context = PlacementContext { input, spec, machine, cluster, inventory, proxmox_cluster, neighbors };
    let copies = if spec.boot_iso.is_some() {
        Vec::new()
    } else {
        template::clonable_copies(spec, inventory, input.permissions()?)?
    };

    let mut hosts: Vec<_> = inventory.hosts.iter().collect();
    hosts.sort_by_cached_key(|host| {
        (context.group_load(&host.name), Reverse(context.spare_memory(host, 100)))
    });
    let mut refusals = BTreeMap::new();
    for host in hosts {
        match context.try_host(host, &copies) {
            Ok(choice) => return Ok(choice),
            Err(Rejected::Blocked(blocked)) => return Err(blocked),
            Err(Rejected::Reason(why)) => refusals.insert(&host.name, why),
        };
    }
    let refusals: Vec<_> = refusals.iter().map(|(host, why)| format!("{host}: {why}")).collect();
    wait(Reason::NoHostFits, refusals.join("; "))
}

/// The first storage that `suits`. Local ones come first, because the ISO holds secrets.
pub fn default_iso_storage<'a, E>(
    inventory: &'a Inventory,
    host: &str,
    suits: impl Fn(&Storage) -> Result<bool, E>,
) -> Result<Option<&'a str>, E> {
    let mut storages: Vec<_> =
        inventory.storages.iter().filter(|it| it.host == host && it.available && it.holds("iso")).collect();
    storages.sort_by_key(|storage| (storage.shared, &storage.name));
    for storage in storages {
        if suits(storage)? {
            return Ok(Some(&storage.name));
        }
    }
    Ok(None)
}

impl<'a> PlacementContext<'a> {
    fn host_of(&self, vm: &'a Vm) -> &'a str {
        match (vm.stage, self.inventory.guest(vm.vmid)) {
            (Stage::Started, Some(guest)) => &guest.host,
            (Stage::Started, None) => &vm.host,
            _ => &vm.placement.target,
        }
    }

    /// How many of this machine's group a host has, and when it got the last of them.
    ///
    /// In a rollout every host has one, and the oldest is about to go. Preferring the host whose
    /// member is oldest never puts a second new member beside a first.
    fn group_load(&self, host: &str) -> (usize, Option<Timestamp>) {
        let (group, namespace) = (self.machine.spread_group(), self.machine.namespace().unwrap_or_default());
        let members = self.neighbors.iter().filter(|(other, vm)| {
            let same_group = group.is_some() && vm.placement.group == group && other.namespace == namespace;
            same_group && !other.deleting && self.host_of(vm) == host
        });
        (members.clone().count(), members.map(|(_, vm)| vm.placement.at).max())
    }

    /// In MiB. Stopped guests count, since they may start; templates cannot.
    fn spare_memory(&self, host: &Host, percent: u32) -> Option<i64> {
        let ours: BTreeSet<_> = self.neighbors.iter().map(|(_, vm)| vm.vmid).collect();
        let others =
            self.inventory.guests.iter().filter(|guest| !guest.template && !ours.contains(&guest.vmid));
        let others = others.filter(|guest| guest.host == host.name).map(|guest| guest.memory_bytes / MIB);
        let reserved =
            self.neighbors.iter().filter(|(_, vm)| self.host_of(vm) == host.name).map(|(_, vm)| {
                let listed = self.inventory.guest(vm.vmid).filter(|_| vm.stage == Stage::Started);
                vm.placement.memory_mib.max(listed.map_or(0, |guest| guest.memory_bytes / MIB))
            });
        let allowed = host.memory_bytes? / MIB * u64::from(percent) / 100;
        allowed.checked_signed_diff(others.chain(reserved).fold(0, u64::saturating_add))
    }

    fn try_host(&self, host: &Host, copies: &[&Guest]) -> Result<PlacementDecision, Rejected> {
        self.check_eligible(host)?;
        if let Some(image) = &self.spec.boot_iso {
            self.check_image(&host.name, image)?;
            return self.fit(host, None, &GuestConfig::default());
        }
        // The host's own copy of the template is preferred, and then one that needs no migration.
        let mut copies = copies.to_vec();
        copies.sort_by_key(|copy| copy.host != host.name);
        let (mut by_migration, mut refusal) = (None, None);
        for copy in copies {
            match self.template(copy).and_then(|config| self.fit(host, Some(copy), config)) {
                Ok(choice) if choice.first_host == host.name => return Ok(choice),
                Ok(choice) => by_migration = by_migration.or(Some(choice)),
                Err(Rejected::Reason(why)) => refusal = refusal.or(Some(why)),
                Err(blocked) => return Err(blocked),
            }
        }
        by_migration.ok_or(Rejected::Reason(refusal.unwrap_or_default()))
    }

    fn check_eligible(&self, host: &Host) -> Result<(), Rejected> {
        let (cluster, spec, name) = (self.cluster, self.spec, host.name.as_str());
        for allowed in [&cluster.allowed_nodes, &spec.allowed_nodes] {
            require(allowed.is_empty() || is_listed(allowed, name), || "not in allowedNodes".into())?;
        }
        for denied in [&cluster.denied_nodes, &spec.denied_nodes] {
            require(!is_listed(denied, name), || "in deniedNodes".into())?;
        }
        require(!is_listed(&cluster.maintenance_nodes, name), || "in maintenanceNodes".into())?;
        if let Some(wanted) = &self.machine.spec.failure_domain {
            let Some(domain) = cluster.failure_domains.iter().find(|domain| domain.name.0 == *wanted) else {
                return Ok(wait(
                    Reason::InvalidSpec,
                    format!("the PVECluster has no failure domain {wanted}"),
                )?);
            };
            require(is_listed(&domain.nodes, name), || format!("not in failure domain {wanted}"))?;
        }
        require(host.online, || "offline".into())
    }

    fn check_image(&self, host: &str, image: &str) -> Result<(), Rejected> {
        let image: VolumeId = image.parse().map_err(|error| Rejected::Reason(format!("{error}")))?;
        self.storage(host, &image.storage, "iso")?;
        let listing = self.input.volumes(StorageRef::new(host, &image.storage, true))?;
        let listing = listing.as_ref().map_err(|error| Rejected::Reason(error.to_string()))?;
        require(listing.volumes.iter().any(|volume| volume.id == image), || format!("has no image {image}"))
    }

    fn template(&self, copy: &Guest) -> Result<&'a GuestConfig, Rejected> {
        let (vmid, host) = (copy.vmid, &copy.host);
        let online = self.inventory.host(host).is_some_and(|host| host.online);
        require(online, || format!("template {vmid} is on {host}, which is offline"))?;
        let config =
            self.input.observed.templates.get(&vmid).ok_or_else(|| Query::Template(copy.reference()))?;
        let config = config.as_ref().map_err(|error| Rejected::Reason(error.to_string()))?;
        if !config.is_template() {
            wait(
                Reason::TemplateNotFound,
                format!("VM {vmid} is not a template: run qm template {vmid} on {host}"),
            )?;
        }
        hardware::boot_disk(self.spec, config)?;
        Ok(config)
    }

    fn storage(&self, host: &str, name: &str, content: &str) -> Result<&'a Storage, Rejected> {
        let storage =
            self.inventory.storages.iter().find(|storage| storage.host == host && storage.name == name);
        let storage = storage.filter(|storage| storage.available).ok_or_else(|| {
            Rejected::Reason(format!(
                "storage {name} is not available on {host}, or the token lacks Datastore.Audit"
            ))
        })?;
        require(storage.holds(content), || {
            format!("storage {name} does not take the content type {content}")
        })?;
        Ok(storage)
    }

    fn spare_gib(&self, storage: &Storage) -> u64 {
        let unwritten = self.neighbors.iter().map(|(_, vm)| vm).filter(|vm| {
            matches!(vm.stage, Stage::Creating | Stage::Preparing)
                && (storage.shared || vm.placement.target == storage.host)
        });
        let reserved = unwritten.filter_map(|vm| vm.placement.space_gib.get(&storage.name)).sum();
        (storage.free_bytes / GIB).saturating_sub(reserved)
    }

    fn fit(
        &self,
        host: &Host,
        copy: Option<&Guest>,
        template: &GuestConfig,
    ) -> Result<PlacementDecision, Rejected> {
        let (spec, target) = (self.spec, host.name.as_str());
        let memory_mib = spec.memory_mib.map_or_else(|| template.memory_mib(), u64::from);
        self.check_memory(host, memory_mib)?;
        let space_gib = hardware::space_gib(spec, template);
        for (name, needed) in &space_gib {
            let spare = self.spare_gib(self.storage(target, name, "images")?);
            require(spare >= *needed, || {
                format!("storage {name} has {spare} GiB to spare, and {needed} are needed")
            })?;
        }
        let iso_storage = self.iso_storage(target)?;
        self.check_bridges(target, template)?;

        let origin = copy.map_or(target, |copy| &copy.host);
        let clone_path = self.clone_path(origin, target, template)?;
        let origin_storages = match &clone_path.clone_storage {
            Some(storage) => BTreeSet::from([storage.clone()]),
            None => hardware::disks(template).into_iter().map(|(volume, _)| volume.storage).collect(),
        };
        let Some(busiest) = origin_storages.first() else {
            return Ok(wait(Reason::InvalidSpec, "the VM would have no disk")?);
        };
        let place =
            if self.storage(origin, busiest, "images")?.shared { &self.proxmox_cluster } else { origin };
        let placement = Placement {
            at: self.input.now,
            target: target.into(),
            group: self.machine.spread_group(),
            memory_mib,
            space_gib,
            iso_storage,
            storage_lock: format!("storage {busiest} of {place}"),
            origin: origin.into(),
            origin_storages,
            target_storage: clone_path.target_storage,
        };
        Ok(PlacementDecision {
            placement,
            template: copy.map(Guest::reference),
            clone_storage: clone_path.clone_storage,
            first_host: if clone_path.migrates { origin } else { target }.into(),
        })
    }

    /// Proxmox clones to another host only from shared storage to shared storage.
    fn clone_path(&self, origin: &str, target: &str, template: &GuestConfig) -> Result<ClonePath, Rejected> {
        let wanted = self.spec.storage.as_ref().map(|name| name.0.clone());
        let direct = ClonePath { clone_storage: wanted.clone(), target_storage: None, migrates: false };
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
        let Some(wanted) = wanted else { return Ok(ClonePath { migrates: true, ..direct }) };
        if shared(&wanted) {
            self.storage(origin, &wanted, "images")?;
            return Ok(ClonePath { migrates: true, ..direct });
        }
        // A migration leaves shared disks where they are, so the clone must first land on local storage.
        let kind = &self.storage(target, &wanted, "images")?.kind;
        let size: u64 = hardware::disks(template).iter().map(|(_, gib)| gib).sum();
        let local = self.inventory.storages.iter().filter(|storage| {
            let usable = storage.host == origin && storage.available && storage.holds("images");
            usable && !storage.shared && self.spare_gib(storage) >= size
        });
        let intermediate =
            local.min_by_key(|storage| (storage.name != wanted, storage.kind != *kind, &storage.name));
        let intermediate = intermediate.ok_or_else(|| {
            Rejected::Reason(format!(
                "{origin} has the template, but no local storage with {size} GiB to migrate it from"
            ))
        })?;
        Ok(ClonePath {
            clone_storage: Some(intermediate.name.clone()),
            target_storage: Some(wanted),
            migrates: true,
        })
    }

    fn check_memory(&self, host: &Host, needed: u64) -> Result<(), Rejected> {
        match self.cluster.scheduler_hints.memory_adjustment {
            0 => Ok(()),
            percent => {
                let hidden =
                    || Rejected::Reason("the token cannot see its memory: grant Sys.Audit on /".into());
                let spare = self.spare_memory(host, percent).ok_or_else(hidden)?.max(0).unsigned_abs();
                require(spare >= needed, || {
                    format!(
                        "{spare} MiB of memory to spare at a memoryAdjustment of {percent}, and {needed} are needed"
                    )
                })
            }
        }
    }

    fn iso_storage(&self, host: &str) -> Result<String, Rejected> {
        if let Some(name) = &self.cluster.iso_storage {
            return Ok(self.storage(host, name, "iso")?.name.clone());
        }
        let default = default_iso_storage(self.inventory, host, |storage| {
            let may = |privilege| self.input.may(format!("/storage/{}", storage.name), privilege);
            Ok::<_, Blocked>(may("Datastore.AllocateTemplate")? && may("Datastore.Allocate")?)
        })?;
        let why = "no storage takes ISO images that the token may upload and delete: `pontoon-capi doctor` gives the remedy";
        default.map(String::from).ok_or(Rejected::Reason(why.into()))
    }

    fn check_bridges(&self, host: &str, template: &GuestConfig) -> Result<(), Rejected> {
        let bridges = self.input.observed.bridges.get(host).ok_or_else(|| Query::Bridges(host.into()))?;
        let bridges = bridges.as_ref().map_err(|error| Rejected::Reason(error.to_string()))?;
        for device in addressing::devices(self.spec, self.cluster) {
            let bridge = hardware::bridge(&device, template)?;
            require(bridges.contains(&bridge), || {
                format!("has no bridge or VNet {bridge}, or the token lacks SDN.Use on it")
            })?;
        }
        Ok(())
    }
}
