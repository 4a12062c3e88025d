//! The record of a PVEMachine, and the mark by which we recognise its VM.
//!
//! The record is an annotation, because status and UIDs do not survive `clusterctl move`. Each intent is
//! stored in it before the call that acts on it. Some fields are stored under an older name, which must not
//! change.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use kube::ResourceExt;
use pontoon_capi_api::{PveMachine, keys};
use pontoon_proxmox::conventions::machine_mark;
use pontoon_proxmox::{GuestConfig, GuestRef, Upid, VmId, VolumeId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{RecordParseError, Recorded};

const VERSION: u64 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct MachineRecord {
    pub(crate) version: u64,
    /// The PVEMachine's name, so that a copy of the object cannot claim the same VM.
    pub machine: String,
    /// Random. It is in the VM's mark and in the names of the ISO and the claims.
    pub id: String,
    /// The Secret to use if the PVECluster is gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials: Option<String>,
    /// The IPAddressClaims that may exist.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<String>,
    /// `None` until the addresses have been assigned, and empty for DHCP.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub addresses: Option<Vec<Address>>,
    /// The network that the cluster's ranges were on at that time, as `proxmox-cluster/bridge/vlan`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<String>,
    /// The [`Vm::storage_lock`] that had no free clone slot when we last tried to place the VM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queued_for: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vm: Option<Vm>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending: Option<Pending>,
    /// The last failed attempt to make the VM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_creation: Option<FailedCreation>,
    /// The last operation on the VM that has to be repeated.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "setback")]
    pub retry: Option<RetryState>,
    /// The bootstrap ISO goes although no Node has joined. Otherwise its absence shows that one has.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub join_timed_out: bool,
    /// The spec's resource pool, once the record is on the PVECluster and no spec is left.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Address {
    /// Such as `net0`.
    pub device: String,
    pub address: IpNet,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Vm {
    pub vmid: VmId,
    pub stage: Stage,
    /// Which Proxmox cluster: see [`pontoon_proxmox::cluster_id_with_hosts`].
    #[serde(rename = "site")]
    pub proxmox_cluster: String,
    /// Where the VM was last seen, or is first expected.
    pub host: String,
    /// Known once the VM has been seen with our mark.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uuid: Option<Uuid>,
    pub placement: Placement,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    /// Every volume of ours that may exist. Nothing else is ever deleted from a storage.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub volumes: BTreeSet<RecordedVolume>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// The VM has been asked for, and not yet seen.
    Creating,
    /// The task that was to make it failed, and removed its configuration.
    Failed,
    /// Whatever there is of it is incomplete, and must go.
    Discarding,
    Preparing,
    /// The bootstrap ISO is complete on its storage.
    #[serde(rename = "Seeded")]
    IsoUploaded,
    /// From here on the VM is neither reconfigured nor started again.
    Started,
}

/// What is reserved for the VM. It counts against its host before Proxmox's statistics show it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Placement {
    pub at: Timestamp,
    /// The host that the VM is to start on.
    pub target: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
    /// By storage, on the target.
    #[serde(rename = "spaceGiB")]
    pub space_gib: BTreeMap<String, u64>,
    pub iso_storage: String,
    /// The host that makes the VM, and the storages that it writes to. They held no volume with this VMID.
    pub origin: String,
    pub origin_storages: BTreeSet<String>,
    /// Names the storage whose lock the creation competes for.
    #[serde(rename = "lane")]
    pub storage_lock: String,
    /// Where a migration to the target puts the disks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_storage: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordedVolume {
    pub host: String,
    pub storage: String,
    pub name: String,
}

impl RecordedVolume {
    pub fn new(host: &str, volume: &VolumeId) -> Self {
        Self { host: host.into(), storage: volume.storage.clone(), name: volume.name.clone() }
    }

    pub fn id(&self) -> VolumeId {
        VolumeId { storage: self.storage.clone(), name: self.name.clone() }
    }

    pub fn is_iso(&self) -> bool {
        self.name.starts_with("iso/")
    }

    pub fn is_cloud_init(&self) -> bool {
        !self.is_iso() && self.name.contains("-cloudinit")
    }
}

/// Something that Proxmox does in a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    Clone,
    Create,
    Migrate,
    Resize,
    Upload,
    Start,
    Stop,
    Destroy,
    /// Making a placeholder VM.
    Reserve,
    DeleteVolume,
}

/// An operation that has been, or is about to be, asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pending {
    pub operation: Operation,
    pub host: String,
    /// The VMID that the task is named after: for a clone, the template's.
    pub subject: VmId,
    pub since: Timestamp,
    /// `None` while we do not know whether the call arrived.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Upid>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct FailedCreation {
    pub at: Timestamp,
    /// The number of failures so far. Losing a VMID to someone else, or not reaching Proxmox, does not count.
    pub count: u32,
    pub message: String,
    /// The [`Vm::storage_lock`] that timed out.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "crowdedLane")]
    pub timed_out_lock: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RetryState {
    pub operation: Operation,
    pub at: Timestamp,
    pub count: u32,
    /// `None` when the task succeeded but its effect is still to come, as with a stop under HA.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// Why a record must be left untouched, along with everything that it describes.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum MachineRecordError {
    #[error(transparent)]
    RecordParseError(#[from] RecordParseError),
    #[error(
        "the annotation {key} is missing, so the VM {0} is left alone: restore it from a backup, or destroy \
         that VM yourself and remove the finalizer {finalizer}",
        key = keys::RECORD,
        finalizer = keys::MACHINE_FINALIZER
    )]
    Lost(String),
    #[error("this is a copy of the PVEMachine {0}: delete it, which leaves that one's VM alone")]
    Copied(String),
}

impl MachineRecord {
    pub fn new(machine: &str, id: Uuid) -> Self {
        Self { version: VERSION, machine: machine.into(), id: id.simple().to_string(), ..Self::default() }
    }

    pub fn of(object: &PveMachine) -> Result<Option<Self>, MachineRecordError> {
        if let Some(original) = object.annotations().get(keys::COPY_OF) {
            return Err(MachineRecordError::Copied(original.clone()));
        }
        let Some(record) = super::read::<Self>(object, VERSION)? else {
            // The providerID is set only once there is a VM.
            return object.spec.provider_id.clone().map_or(Ok(None), |id| Err(MachineRecordError::Lost(id)));
        };
        if record.machine != object.name_any() {
            return Err(MachineRecordError::Copied(record.machine));
        }
        Ok(Some(record))
    }

    /// A record in another annotation than a PVEMachine's own.
    pub fn parse(key: &str, text: &str) -> Result<Self, RecordParseError> {
        super::parse(key, text, VERSION)
    }

    /// The storage on which this machine holds a clone slot.
    pub fn writes_to(&self) -> Option<&str> {
        self.vm
            .as_ref()
            .filter(|vm| self.pending.is_some() && vm.stage == Stage::Creating)
            .map(|vm| vm.storage_lock())
    }

    /// A changed copy.
    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Box<Self> {
        let mut record = Box::new(self.clone());
        change(&mut record);
        record
    }

    pub fn with_vm(&self, change: impl FnOnce(&mut Vm)) -> Box<Self> {
        self.with(|record| record.vm.as_mut().map_or((), change))
    }

    pub fn mark(&self, vmid: VmId) -> String {
        machine_mark(&self.id, vmid)
    }

    pub fn placeholder_mark(&self, vmid: VmId) -> String {
        format!("{}/placeholder", self.mark(vmid))
    }

    pub fn is_marked(&self, vmid: VmId, config: &GuestConfig) -> bool {
        has_word(config, &self.mark(vmid))
    }

    pub fn is_placeholder(&self, vmid: VmId, config: &GuestConfig) -> bool {
        has_word(config, &self.placeholder_mark(vmid))
    }

    pub fn iso_name(&self) -> String {
        format!("pontoon-{}.iso", self.id)
    }

    pub fn addresses(&self) -> &[Address] {
        self.addresses.as_deref().unwrap_or_default()
    }
}

fn has_word(config: &GuestConfig, mark: &str) -> bool {
    config.description().split_whitespace().any(|word| word == mark)
}

impl Recorded for PveMachine {
    fn record_id(&self) -> Option<String> {
        Some(MachineRecord::of(self).ok()??.id)
    }
}

impl Vm {
    pub fn guest(&self) -> GuestRef {
        GuestRef::vm(&self.host, self.vmid)
    }

    pub fn storage_lock(&self) -> &str {
        &self.placement.storage_lock
    }
}
