//! Removes what a VM leaves behind: volumes and IPAddressClaims.

use pontoon_capi_api::upstream::is_deleting;
use pontoon_proxmox::{Disk, GuestConfig, GuestRef, Params, Upid, VolumeId};

use super::action::{Action, Effect, TaskCall};
use super::input::{ClaimState, PlanInput, VolumeList};
use super::query::{Planned, Query, StorageRef, wait};
use super::tasks;
use crate::nocloud::hostname;
use crate::records::machine::{MachineRecord, Operation, RecordedVolume, RetryState, Vm};
use crate::report::Reason;

/// After this many failures a volume is left to the administrator, so that a deletion ends.
const ATTEMPTS: u32 = 5;

pub fn listing<'a>(input: PlanInput<'a>, storage_ref: StorageRef) -> Planned<&'a VolumeList> {
    input.volumes(storage_ref)?.as_ref().or_else(|error| wait(Reason::ProxmoxError, error))
}

/// The volume as its storage lists it, with the host that answered.
pub fn listed<'a>(
    input: PlanInput<'a>,
    recorded: &RecordedVolume,
) -> Planned<Option<(&'a str, &'a VolumeId)>> {
    let listing = listing(input, StorageRef::new(&recorded.host, &recorded.storage, recorded.is_iso()))?;
    let volume = listing.volumes.iter().find(|volume| file(&volume.id.name) == file(&recorded.name));
    Ok(volume.map(|volume| (listing.host.as_str(), &volume.id)))
}

/// A linked clone's disk is named with or without its base.
fn file(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// The next step in deleting the recorded volumes that are `due`. One is forgotten only when its storage no
/// longer lists it, or with a Warning. A disk may be due only while we hold its VMID.
pub fn next(input: PlanInput, vm: &Vm, due: impl Fn(&RecordedVolume) -> bool) -> Planned<Option<Action>> {
    let Some(recorded) = vm.volumes.iter().find(|recorded| due(recorded)) else { return Ok(None) };
    match listed(input, recorded)? {
        Some((host, volume)) => {
            // The ISO holds secrets, so the machine reports it for as long as there is a machine.
            if (!recorded.is_iso() || is_deleting(input.object))
                && let Some(action) = give_up(input, recorded)?
            {
                return Ok(Some(action));
            }
            let call = TaskCall::DeleteVolume { host: host.into(), volume: volume.clone() };
            tasks::start(input, Box::new(input.record.clone()), vm.vmid, call).map(Some)
        }
        None => Ok(Some(forget(input, recorded))),
    }
}

/// The next step while the VMID is free. The next guest with that VMID gives its disks the same names as
/// ours, and could appear while a deletion runs. So a placeholder VM takes the VMID first.
pub fn reserve_vmid(input: PlanInput, vm: &Vm) -> Planned<Option<Action>> {
    let Some(recorded) = vm.volumes.first() else { return Ok(None) };
    let Some((host, _)) = listed(input, recorded)? else { return unlisted(input, vm, recorded).map(Some) };
    if let Some(action) = give_up(input, recorded)? {
        return Ok(Some(action));
    }
    let record = input.record;
    let description = format!(
        "Pontoon holds this VMID while it deletes a disk that is left of its VM.\n\n{}",
        record.placeholder_mark(vm.vmid)
    );
    let options = Params::new()
        .set("name", hostname(&record.machine))
        .set("description", description)
        .maybe("pool", input.pool()?);
    let call = TaskCall::Reserve(GuestRef::vm(host, vm.vmid), options);
    tasks::start(input, Box::new(record.clone()), vm.vmid, call).map(Some)
}

/// A cloud-init volume stays recorded after its drive is removed, in case Proxmox has left it. A token that is
/// scoped to a pool can see that it is gone only while the VM exists.
pub fn before_destroying(input: PlanInput, vm: &Vm, config: &GuestConfig) -> Planned<Option<Action>> {
    if config.disks().iter().any(Disk::is_cloud_init) {
        return Ok(None);
    }
    for recorded in vm.volumes.iter().filter(|recorded| recorded.is_cloud_init()) {
        if listed(input, recorded)?.is_none() {
            return Ok(Some(forget(input, recorded)));
        }
    }
    Ok(None)
}

/// The next step after our task has destroyed the VM, for the disks that no list will show. Only the task knows.
pub fn after_destroying(input: PlanInput, vm: &Vm, task: &Upid, warned: bool) -> Planned<Option<Action>> {
    for recorded in vm.volumes.iter().filter(|recorded| !recorded.is_iso()) {
        if may_see(input, vm, recorded)? {
            continue;
        }
        let log = match warned {
            true => &input.observed.task_log.as_ref().ok_or_else(|| Query::TaskLog(task.clone()))?[..],
            false => &[],
        };
        let quoted = format!("{}'", file(&recorded.name));
        let names_it =
            |line: &&String| line.contains(&format!("'{}:", recorded.storage)) && line.contains(&quoted);
        match log.iter().find(names_it) {
            Some(warning) => return Ok(Some(abandon(input, recorded, warning))),
            // It may have been left earlier, when its drive was removed.
            None if recorded.is_cloud_init() => {}
            None => return Ok(Some(forget(input, recorded))),
        }
    }
    Ok(None)
}

/// A token that is scoped to a pool sees no disk whose VM has left the pool.
fn may_see(input: PlanInput, vm: &Vm, recorded: &RecordedVolume) -> Planned<bool> {
    Ok(input.may(format!("/vms/{}", vm.vmid), "VM.Config.Disk")? || may_delete(input, recorded)?)
}

fn may_delete(input: PlanInput, recorded: &RecordedVolume) -> Planned<bool> {
    input.may(format!("/storage/{}", recorded.storage), "Datastore.Allocate")
}

/// For a disk of a VM that is gone.
fn unlisted(input: PlanInput, vm: &Vm, recorded: &RecordedVolume) -> Planned<Action> {
    if may_see(input, vm, recorded)? {
        return Ok(forget(input, recorded));
    }
    let message = format!(
        "the token cannot see whether {} went with VM {}: if `pvesm list {}` shows it and no guest uses it, {}",
        recorded.id(),
        vm.vmid,
        recorded.storage,
        how_to_remove(recorded)
    );
    Ok(Action::AbandonVolume(without(input, recorded), message))
}

fn give_up(input: PlanInput, recorded: &RecordedVolume) -> Planned<Option<Action>> {
    if !may_delete(input, recorded)? {
        return Ok(Some(abandon(input, recorded, "the token may not delete volumes of that storage")));
    }
    let exhausted = input.record.retry.as_ref().filter(|it| is_about_a_volume(it) && it.count >= ATTEMPTS);
    Ok(exhausted.map(|retry| abandon(input, recorded, retry.error.as_deref().unwrap_or_default())))
}

fn is_about_a_volume(retry: &RetryState) -> bool {
    matches!(retry.operation, Operation::DeleteVolume | Operation::Reserve)
}

pub fn how_to_remove(recorded: &RecordedVolume) -> String {
    format!("run on {}: pvesm free {}", recorded.host, recorded.id())
}

fn abandon(input: PlanInput, recorded: &RecordedVolume, cause: &str) -> Action {
    let message =
        format!("{} is left behind ({cause}). To remove it, {}", recorded.id(), how_to_remove(recorded));
    let mut record = without(input, recorded);
    // The search for what an unfinished creation has left would only find it again.
    if let Some(vm) = record.vm.as_mut().filter(|vm| vm.uuid.is_none()) {
        vm.placement.origin_storages.remove(&recorded.storage);
    }
    Action::AbandonVolume(record, message)
}

fn forget(input: PlanInput, recorded: &RecordedVolume) -> Action {
    Action::UpdateRecord(without(input, recorded))
}

/// The next volume starts with no failures.
fn without(input: PlanInput, recorded: &RecordedVolume) -> Box<MachineRecord> {
    let mut record = input.record.with_vm(|vm| _ = vm.volumes.remove(recorded));
    record.retry.take_if(|retry| is_about_a_volume(retry));
    record
}

/// Only for when no VM can be using the addresses.
pub fn release_addresses(input: PlanInput) -> Planned<Option<Action>> {
    let Some(name) = input.record.claims.last() else {
        let released = input.record.with(|record| record.addresses = None);
        return Ok(input.record.addresses.is_some().then_some(Action::UpdateRecord(released)));
    };
    Ok(Some(match input.observed.claims.get(name).ok_or_else(|| Query::Claim(name.clone()))? {
        ClaimState::Missing => Action::UpdateRecord(input.record.with(|record| _ = record.claims.pop())),
        _ => Action::Apply(Effect::DeleteClaim(name.clone())),
    }))
}
