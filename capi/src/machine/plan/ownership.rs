//! The one place that decides whether a VM is ours.

use std::collections::BTreeSet;

use pontoon_proxmox::{GuestConfig, GuestRef, VmId, VolumeId};

use super::input::{PlanInput, VmLookup};
use super::query::{Planned, Query, wait};
use crate::records::machine::{MachineRecord, RecordedVolume, Stage, Vm};
use crate::report::Reason;

#[derive(Debug, PartialEq)]
pub enum Ownership {
    Ours,
    /// The empty VM with which we hold the VMID while we delete disks that are named after it.
    Placeholder,
    /// It has our UUID, but someone has removed the mark.
    Unmarked,
    /// The start of a clone, which does not yet show whose it is.
    Stub,
    Another,
}

impl Ownership {
    pub fn has_our_mark(&self) -> bool {
        matches!(self, Self::Ours | Self::Placeholder)
    }
}

pub fn ownership_of(record: &MachineRecord, vm: &Vm, config: &GuestConfig) -> Ownership {
    if record.is_placeholder(vm.vmid, config) {
        return Ownership::Placeholder;
    }
    let blank = config.description().is_empty() && matches!(config.lock(), Some("clone" | "create"));
    match (record.is_marked(vm.vmid, config), vm.uuid.map(|uuid| config.uuid() == Some(uuid))) {
        (true, None | Some(true)) => Ownership::Ours,
        (false, Some(true)) => Ownership::Unmarked,
        (false, None) if blank || config.description() == "qmclone temporary file" => Ownership::Stub,
        _ => Ownership::Another,
    }
}

pub enum VmState<'a> {
    Ours(GuestRef, &'a GuestConfig),
    /// Proven absent before we made this placeholder.
    Placeholder(GuestRef, &'a GuestConfig),
    /// Proven absent, and nothing has its VMID.
    Free,
    /// Proven absent: its VMID is someone else's.
    Taken,
}

/// Our VM, or proof that there is none. Anything less ends the plan.
pub fn find<'a>(input: PlanInput<'a>, vm: &Vm) -> Planned<VmState<'a>> {
    let vmid = vm.vmid;
    // A task that failed in an orderly way has removed its stub.
    let may_be_ours = vm.stage != Stage::Failed;
    match input.observed.vm_lookup.as_ref().ok_or(Query::Vm)? {
        VmLookup::VmIdFree => Ok(VmState::Free),
        VmLookup::VmIdReused(_) => Ok(VmState::Taken),
        VmLookup::Moved(GuestRef { vmid: other, host, .. }) => wait(
            Reason::VMUnverified,
            format!(
                "VM {vmid} is gone, but VM {other} on {host} has its SMBIOS UUID, as a restored backup does, and may \
                 use its addresses: restore it as VM {vmid} instead, destroy it, or give it a new UUID and addresses"
            ),
        ),
        VmLookup::Forbidden(unverified) if may_be_ours => wait(Reason::VMUnverified, unverified),
        VmLookup::Forbidden(_) => Ok(VmState::Taken),
        VmLookup::Found { host, config } => match ownership_of(input.record, vm, config) {
            Ownership::Ours => Ok(VmState::Ours(GuestRef::vm(host, vmid), config)),
            Ownership::Placeholder => Ok(VmState::Placeholder(GuestRef::vm(host, vmid), config)),
            Ownership::Unmarked => wait(
                Reason::VMUnverified,
                format!(
                    "VM {vmid} has lost its mark, so it is left alone: add this line to its notes: {}",
                    input.record.mark(vmid)
                ),
            ),
            Ownership::Stub if may_be_ours => locked_stub(host, vmid),
            Ownership::Stub | Ownership::Another => Ok(VmState::Taken),
        },
    }
}

pub fn is_being_created(config: &GuestConfig) -> bool {
    matches!(config.lock(), Some("clone" | "create"))
}

pub fn locked_stub<T>(host: &str, vmid: VmId) -> Planned<T> {
    wait(
        Reason::LockedStub,
        format!(
            "VM {vmid} is an unfinished clone, which an API token cannot remove. If no task is still making it, \
             run on {host}: qm unlock {vmid} && qm destroy {vmid}. `pvesm list STORAGE --vmid {vmid}` then shows any disk that is left"
        ),
    )
}

/// Proxmox refuses every change to a VM that is being backed up, snapshotted or migrated.
pub fn await_unlocked(guest: &GuestRef, config: &GuestConfig) -> Planned<()> {
    match config.lock() {
        Some(lock) => wait(
            Reason::VMLocked,
            format!(
                "VM {0} is locked ({lock}). If no task holds the lock, run on {1}: qm unlock {0}",
                guest.vmid, guest.host
            ),
        ),
        None => Ok(()),
    }
}

/// Whether Proxmox would remove this volume along with the VM. A linked clone's is `base-…/vm-…`.
pub fn is_owned_by(volume: &VolumeId, vmid: VmId) -> bool {
    let file = volume.name.rsplit('/').next().unwrap_or_default();
    !volume.name.starts_with("iso/") && file.starts_with(&format!("vm-{vmid}-"))
}

/// The record with the VM's present host, UUID and disks, if it does not have them yet.
pub fn refresh_record(
    record: &MachineRecord,
    vm: &Vm,
    guest: &GuestRef,
    config: &GuestConfig,
) -> Option<Box<MachineRecord>> {
    let attached = config.disks().into_iter().filter_map(|disk| disk.volume);
    let mut volumes: BTreeSet<_> = attached
        .filter(|id| is_owned_by(id, vm.vmid))
        .map(|id| RecordedVolume::new(&guest.host, &id))
        .collect();
    // These two can outlast their place in the configuration. A disk that has left it was moved by someone.
    volumes
        .extend(vm.volumes.iter().filter(|recorded| recorded.is_iso() || recorded.is_cloud_init()).cloned());
    let current = Vm { host: guest.host.clone(), uuid: vm.uuid.or(config.uuid()), volumes, ..vm.clone() };
    (current != *vm).then(|| record.with_vm(|vm| *vm = current))
}
