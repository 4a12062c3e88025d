//! The planner's input. It asks for each costly observation with a [`Query`], only when it needs it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use pontoon_capi_api::upstream::{ClaimedAddressSpec, Cluster, Machine, is_deleting};
use pontoon_capi_api::{PveCluster, PveMachine};
use pontoon_proxmox::access::Permissions;
use pontoon_proxmox::{
    ClusterStatus, GuestConfig, GuestRef, GuestStatus, Interface, Inventory, TaskStatus, Upid, VmId, Volume,
};

use super::query::{Planned, Query, StorageRef, wait};
use crate::agents::Traffic;
use crate::error::{TrafficError, UnverifiedVm};
use crate::records::machine::MachineRecord;
use crate::report::{Reason, StatusReport};
use crate::reservations::Reservation;
use crate::settings::Settings;
use crate::workload::WorkloadError;

#[derive(Clone, Copy)]
pub struct PlanInput<'a> {
    pub now: Timestamp,
    pub settings: &'a Settings,
    pub object: &'a PveMachine,
    pub record: &'a MachineRecord,
    pub owners: &'a Owners,
    /// Every other machine that this manager knows.
    pub other_machines: &'a [&'a Reservation],
    pub observed: &'a Observations,
}

/// The objects that own a PVEMachine, directly or not. Any of them may be missing.
#[derive(Clone, Debug, Default)]
pub struct Owners {
    pub machine: Option<Arc<Machine>>,
    pub cluster: Option<Arc<Cluster>>,
    pub infrastructure: Option<Arc<PveCluster>>,
}

impl Owners {
    pub fn all(&self) -> Planned<(&Machine, &Cluster, &PveCluster)> {
        match (&self.machine, &self.cluster, &self.infrastructure) {
            (Some(machine), Some(cluster), Some(infrastructure)) => Ok((machine, cluster, infrastructure)),
            (None, ..) => wait(Reason::WaitingForMachine, "no Machine owns this PVEMachine"),
            (_, None, _) => wait(Reason::WaitingForCluster, "the Machine's Cluster does not exist"),
            (.., None) => {
                wait(Reason::WaitingForCluster, "the Cluster's infrastructureRef names no PVECluster")
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct VolumeList {
    /// The host that answered: another one, when the storage is shared and its host is down.
    pub host: String,
    pub volumes: Vec<Volume>,
}

/// What holds the recorded VMID.
#[derive(Clone, Debug)]
pub enum VmLookup {
    /// Our VM is proven absent, and its VMID is free.
    VmIdFree,
    /// Our VM is proven absent, and another guest has its VMID.
    VmIdReused(Option<GuestConfig>),
    /// A VM that is ours, or may be.
    Found { host: String, config: GuestConfig },
    /// The VMID does not hold our VM, but this other VM has its UUID.
    Moved(GuestRef),
    /// The token may not see it.
    Forbidden(UnverifiedVm),
}

#[derive(Clone, Debug)]
pub enum ClaimState {
    Missing,
    /// With the IPAM provider's reason, if it gave one.
    Waiting(Option<String>),
    Bound(ClaimedAddressSpec),
}

/// A host that the machine depends on, and how long we have seen it offline without a break.
#[derive(Clone, Debug)]
pub struct Outage {
    pub host: String,
    pub lasted: Duration,
}

#[derive(Debug)]
pub enum NodeState {
    NoKubeconfig,
    /// Why the workload cluster cannot tell.
    Unknown(WorkloadError),
    /// There is none, or it is another VM's.
    Missing,
    Found(Box<Node>),
}

/// The answers to the planner's queries so far. They are dropped whenever we change something.
#[derive(Debug, Default)]
pub struct Observations {
    pub cluster_status: Option<ClusterStatus>,
    pub inventory: Option<Inventory>,
    pub templates: BTreeMap<VmId, pontoon_proxmox::Result<GuestConfig>>,
    pub bridges: BTreeMap<String, pontoon_proxmox::Result<Vec<String>>>,
    pub privileges: BTreeMap<String, BTreeMap<String, bool>>,
    pub permissions: Option<Permissions>,
    pub task_log: Option<Vec<String>>,
    pub volumes: BTreeMap<StorageRef, pontoon_proxmox::Result<VolumeList>>,
    pub next_vmid: Option<VmId>,
    pub free_vmids: BTreeMap<VmId, bool>,
    pub vm_lookup: Option<VmLookup>,
    pub power: Option<GuestStatus>,
    pub interfaces: Option<pontoon_proxmox::Result<Vec<Interface>>>,
    /// The inner `None` is a task that Proxmox no longer tells us about.
    pub task: Option<Option<TaskStatus>>,
    pub running_tasks: Option<Vec<Upid>>,
    pub claims: BTreeMap<String, ClaimState>,
    pub namespace_deleting: Option<bool>,
    /// The Proxmox error that ended the first attempt of this reconcile.
    pub failure: Option<StatusReport>,
    pub outage: Option<Option<Outage>>,
    pub node: Option<NodeState>,
    pub attached_volumes: Option<Result<Vec<String>, WorkloadError>>,
    pub traffic: Option<Result<Traffic, TrafficError>>,
    pub drain_unconfirmed_for: Option<Duration>,
    pub drain_given_up: bool,
}

impl<'a> PlanInput<'a> {
    pub fn volumes(&self, storage_ref: StorageRef) -> Planned<&'a pontoon_proxmox::Result<VolumeList>> {
        Ok(self.observed.volumes.get(&storage_ref).ok_or(Query::Volumes(storage_ref))?)
    }

    pub fn may(&self, path: String, privilege: &str) -> Planned<bool> {
        Ok(self.observed.privileges.get(&path).ok_or(Query::Privileges(path))?.contains_key(privilege))
    }

    pub fn permissions(&self) -> Planned<&'a Permissions> {
        Ok(self.observed.permissions.as_ref().ok_or(Query::Permissions)?)
    }

    /// The resource pool for a new VM: the spec's, or else the token's own.
    pub fn pool(&self) -> Planned<Option<String>> {
        match &self.object.spec.pool {
            Some(pool) => Ok(Some(pool.clone())),
            None => Ok(self.permissions()?.own_pool()),
        }
    }

    pub fn power(&self, guest: &GuestRef) -> Planned<&'a GuestStatus> {
        Ok(self.observed.power.as_ref().ok_or_else(|| Query::Power(guest.clone()))?)
    }

    /// The Node that Cluster API deletes after this machine. It deletes no Node of a Cluster that is being deleted.
    pub fn node_to_be_deleted(&self) -> Option<&'a str> {
        let stays = self.owners.cluster.as_deref().is_some_and(|cluster| !is_deleting(cluster));
        self.owners.machine.as_deref().filter(|_| stays)?.node_name()
    }

    pub fn other_records(&self) -> impl Iterator<Item = &'a MachineRecord> + use<'a> {
        self.other_machines.iter().filter_map(|other| other.record.as_ref())
    }
}
