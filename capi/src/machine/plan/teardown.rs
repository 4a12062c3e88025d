//! Plans a machine's deletion: drain, stop and destroy the VM, and check that it is gone. Then its ISO,
//! leftover volumes and IPAddressClaims are deleted.

use pontoon_capi_api::upstream::is_deleting;
use pontoon_proxmox::{GuestConfig, GuestRef, Params, Power, cluster_id_with_hosts, is_same_cluster};

use super::action::{Action, Effect, TaskCall};
use super::input::{PlanInput, VmLookup};
use super::ownership::{
    VmState, await_unlocked, find, is_being_created, is_owned_by, locked_stub, refresh_record,
};
use super::prepare::change;
use super::query::{Planned, Query, StorageRef, wait};
use super::{cleanup, drain, tasks};
use crate::records::machine::{Operation, RecordedVolume, Stage, Vm};
use crate::report::Reason;

/// After this many requests to stop, HA is taken to be stuck, as it is in its error state.
const STOPS_BEFORE_LEAVING_HA: u32 = 4;

pub fn delete_machine(input: PlanInput) -> Planned<Action> {
    match &input.record.vm {
        Some(vm) => {
            await_unprotected(input)?;
            remove_vm(input, vm)
        }
        None => Ok(cleanup::release_addresses(input)?.unwrap_or(Action::RemoveFinalizer)),
    }
}

/// Cluster API deletes a cluster's Machines before its PVECluster, so the protection has to act here.
pub fn await_unprotected(input: PlanInput) -> Planned<()> {
    let owners = input.owners;
    let Some(infrastructure) = owners.infrastructure.as_deref().filter(|it| it.spec.deletion_protection)
    else {
        return Ok(());
    };
    let cluster_going = is_deleting(infrastructure) || owners.cluster.as_deref().is_none_or(is_deleting);
    // A namespace's objects are deleted in no particular order.
    if cluster_going || input.observed.namespace_deleting.ok_or(Query::NamespaceDeleting)? {
        let message = "the cluster is being deleted, and its PVECluster has deletionProtection: unset that to destroy the VM";
        return wait(Reason::DeletionProtected, message);
    }
    Ok(())
}

pub fn remove_vm(input: PlanInput, vm: &Vm) -> Planned<Action> {
    let record = input.record;
    let vmid_free = match find(input, vm)? {
        VmState::Ours(guest, config) => return destroy(input, vm, guest, config),
        VmState::Placeholder(guest, config) => return delete_leftover_volumes(input, vm, guest, config),
        VmState::Free => true,
        VmState::Taken => false,
    };
    if let Some(action) = cleanup::next(input, vm, RecordedVolume::is_iso)? {
        return Ok(action);
    }
    if vmid_free && let Some(action) = cleanup::reserve_vmid(input, vm)? {
        return Ok(action);
    }
    if vmid_free && vm.uuid.is_none() {
        let unrecorded_volumes = unrecorded_volumes(input, vm)?;
        if !unrecorded_volumes.is_empty() {
            return Ok(Action::UpdateRecord(record.with_vm(|vm| vm.volumes.extend(unrecorded_volumes))));
        }
    }
    let forgotten = record.with(|record| (record.vm, record.retry) = (None, None));
    // A new guest with this VMID gives its disks the very same names.
    for recorded in &vm.volumes {
        let listing = cleanup::listing(input, StorageRef::new(&recorded.host, &recorded.storage, false))?;
        if listing.volumes.iter().any(|volume| volume.id == recorded.id())
            && !is_used_by_new_owner(input, recorded)
        {
            let message = format!(
                "VMID {} has a new holder, so {} on {} is left alone: if it is not that guest's, {}",
                vm.vmid,
                recorded.id(),
                recorded.host,
                cleanup::how_to_remove(recorded)
            );
            return Ok(Action::AbandonVolume(record.with_vm(|vm| _ = vm.volumes.remove(recorded)), message));
        }
    }
    Ok(Action::UpdateRecord(forgotten))
}

fn delete_leftover_volumes(
    input: PlanInput,
    vm: &Vm,
    placeholder: GuestRef,
    config: &GuestConfig,
) -> Planned<Action> {
    if let Some(action) = cleanup::next(input, vm, |_| true)? {
        return Ok(action);
    }
    await_unlocked(&placeholder, config)?;
    tasks::start(input, Box::new(input.record.clone()), vm.vmid, TaskCall::Destroy(placeholder))
}

fn is_used_by_new_owner(input: PlanInput, recorded: &RecordedVolume) -> bool {
    let Some(VmLookup::Found { config, .. } | VmLookup::VmIdReused(Some(config))) = &input.observed.vm_lookup
    else {
        return false;
    };
    is_being_created(config) || config.disks().iter().any(|disk| disk.volume == Some(recorded.id()))
}

/// What a creation that never finished has left on storages that had nothing with this VMID before.
fn unrecorded_volumes(input: PlanInput, vm: &Vm) -> Planned<Vec<RecordedVolume>> {
    let mut unrecorded_volumes = Vec::new();
    for storage in &vm.placement.origin_storages {
        let listing = cleanup::listing(input, StorageRef::new(&vm.placement.origin, storage, false))?;
        let left = listing
            .volumes
            .iter()
            .filter(|volume| is_owned_by(&volume.id, vm.vmid) && !is_csi(&volume.id.name));
        unrecorded_volumes.extend(left.map(|volume| RecordedVolume::new(&vm.placement.origin, &volume.id)));
    }
    Ok(unrecorded_volumes)
}

fn is_csi(volume_name: &str) -> bool {
    volume_name.contains("-pvc-")
}

fn destroy(input: PlanInput, vm: &Vm, guest: GuestRef, config: &GuestConfig) -> Planned<Action> {
    let vmid = vm.vmid;
    if is_being_created(config) && vm.uuid.is_none() {
        return locked_stub(&guest.host, vmid);
    }
    let volumes = config.disks().into_iter().filter(|disk| !disk.is_cdrom);
    let (own, borrowed): (Vec<_>, Vec<_>) =
        volumes.filter_map(|disk| Some((disk.key, disk.volume?))).partition(|(_, id)| is_owned_by(id, vmid));
    if let Some((_, claimed)) = own.iter().find(|(_, id)| is_csi(&id.name)) {
        let message = format!(
            "{claimed} looks like a PersistentVolume, and would be destroyed with VM {vmid}: move it"
        );
        return wait(Reason::DeletionProtected, message);
    }
    if let Some(current) = refresh_record(input.record, vm, &guest, config) {
        return Ok(Action::UpdateRecord(current));
    }
    // Our VM shows that this is its cluster, even if every host has a new address. Afterwards nothing would.
    let proxmox_cluster = input.observed.cluster_status.as_ref().ok_or(Query::ClusterStatus)?;
    if !is_same_cluster(&vm.proxmox_cluster, proxmox_cluster) {
        return Ok(Action::UpdateRecord(
            input.record.with_vm(|vm| vm.proxmox_cluster = cluster_id_with_hosts(proxmox_cluster)),
        ));
    }
    await_unlocked(&guest, config)?;
    let mut changes = Params::new();
    if config.flag("protection") {
        // The template's flag is removed before the first start, so somebody has set this one on purpose.
        if vm.stage == Stage::Started {
            let message =
                format!("VM {vmid} is protected in Proxmox: to delete it, run qm set {vmid} --protection 0");
            return wait(Reason::DeletionProtected, message);
        }
        changes = changes.delete("protection");
    }
    let start_task = |call| tasks::start(input, Box::new(input.record.clone()), vmid, call);
    let status = input.power(&guest)?;
    if status.power != Power::Stopped {
        if let Some(action) = drain::next(input)? {
            return Ok(action);
        }
        let stop = start_task(TaskCall::Stop(guest))?;
        let stops = input.record.retry.iter().filter(|retry| retry.operation == Operation::Stop);
        let ignored = stops.map(|retry| retry.count).sum::<u32>() >= STOPS_BEFORE_LEAVING_HA;
        return Ok(if ignored && status.ha_managed {
            Action::Apply(Effect::RemoveFromHa(vmid))
        } else {
            stop
        });
    }
    if let Some(action) = cleanup::before_destroying(input, vm, config)? {
        return Ok(action);
    }
    // Proxmox should spare the volumes of other VMIDs, such as CSI's. Detached, they are certain to be.
    let changes = borrowed.iter().fold(changes, |changes, (key, _)| changes.delete(key));
    change(&guest, config, changes).map_or_else(|| start_task(TaskCall::Destroy(guest.clone())), Ok)
}
