//! Plans the creation of a VM, up to the point where it exists and has our mark.

use std::collections::BTreeSet;
use std::time::Duration;

use kube::ResourceExt;
use pontoon_capi_api::PveMachineSpec;
use pontoon_proxmox::conventions::CSI_VMID;
use pontoon_proxmox::{CloneSpec, GuestRef, Storage, VmId, cluster_id_with_hosts, is_same_cluster};

use super::action::{Action, TaskCall};
use super::input::PlanInput;
use super::ownership::{VmState, find, is_being_created};
use super::placement::PlacementDecision;
use super::query::{Planned, Query, StorageRef, wait, wait_until};
use super::tasks::record_failed_creation;
use super::{addressing, cleanup, hardware, placement, tasks};
use crate::nocloud::hostname;
use crate::records::machine::{MachineRecord, Placement, Stage, Vm};
use crate::report::Reason;
use crate::settings::after;

/// For how long after a lock timeout a storage takes one clone at a time.
const CONTENDED_FOR: Duration = Duration::from_secs(600);

pub fn plan(input: PlanInput) -> Planned<Action> {
    let PlanInput { record, object, .. } = input;
    if let Some(provider_id) = &object.spec.provider_id {
        return wait(
            Reason::VMGone,
            format!("the VM {provider_id} has been destroyed: delete the Machine to get a new one"),
        );
    }
    if let Some(stop) = back_off(input)? {
        return Ok(stop);
    }
    let (machine, cluster, _) = input.owners.all()?;
    if !cluster.is_provisioned() {
        return wait(Reason::WaitingForCluster, "the Cluster's infrastructure is not provisioned yet");
    }
    if machine.spec.bootstrap.data_secret_name.is_none() {
        return wait(Reason::WaitingForBootstrapData, "the Machine has no bootstrap data yet");
    }
    if record.addresses.is_none() {
        return addressing::assign(input);
    }
    // This asks nothing of Proxmox, however many machines are waiting.
    if let Some(storage_lock) = record.queued_for.as_ref().filter(|storage_lock| is_full(input, storage_lock))
    {
        return wait(Reason::WaitingForCloneSlot, format!("other VMs are being written to {storage_lock}"));
    }
    let PlacementDecision { placement, template, clone_storage, first_host } = placement::choose(input)?;
    if is_full(input, &placement.storage_lock) {
        return Ok(Action::UpdateRecord(
            record.with(|record| record.queued_for = Some(placement.storage_lock)),
        ));
    }
    let vmid = choose_vmid(input, &placement)?;
    let name = hostname(&machine.name_any());
    let description = format!(
        "A node of the Kubernetes cluster {}. Pontoon manages this VM only while these notes hold the next line.\n\n{}",
        cluster.name_any(),
        record.mark(vmid)
    );
    let (spec, storages) =
        (&object.spec, &input.observed.inventory.as_ref().ok_or(Query::Inventory)?.storages);
    let pool = usable_pool(input, vmid)?;
    let call = match template {
        Some(template) => {
            let clone = CloneSpec {
                full: spec.full,
                storage: clone_storage,
                format: clone_format(spec, storages, &placement).map(String::from),
                target: Some(first_host.clone()),
                pool,
                ..CloneSpec::new(vmid, name, description)
            };
            TaskCall::Clone(template, clone)
        }
        None => {
            let options = hardware::for_new_vm(spec, storages)
                .set("name", name)
                .set("description", description)
                .maybe("pool", pool);
            TaskCall::Create(GuestRef::vm(&first_host, vmid), options)
        }
    };
    let proxmox_cluster =
        cluster_id_with_hosts(input.observed.cluster_status.as_ref().ok_or(Query::ClusterStatus)?);
    let (stage, volumes) = (Stage::Creating, BTreeSet::new());
    let vm = Vm {
        vmid,
        stage,
        proxmox_cluster,
        host: first_host,
        uuid: None,
        placement,
        started_at: None,
        volumes,
    };
    tasks::start(input, record.with(|record| (record.vm, record.queued_for) = (Some(vm), None)), vmid, call)
}

/// Proxmox's refusal would name neither the pool nor the remedy, and would use up the machine's attempts.
fn usable_pool(input: PlanInput, vmid: VmId) -> Planned<Option<String>> {
    let (pool, held) = (input.pool()?, input.permissions()?);
    let may_in = |pool: &String| held.may(&format!("/pool/{pool}"), "VM.Allocate");
    if pool.as_ref().is_some_and(may_in) || held.may_on_guest(vmid, "VM.Allocate") {
        return Ok(pool);
    }
    let place = pool.map_or_else(
        || "outside a pool, and has no pool of its own".into(),
        |pool| format!("in the pool {pool}"),
    );
    wait(
        Reason::ProxmoxError,
        format!("the token lacks VM.Allocate {place}: `pontoon-capi doctor` gives the remedy"),
    )
}

/// A clone takes one format for all its disks, and ignores it on the storages that do not have it.
fn clone_format<'a>(
    spec: &'a PveMachineSpec,
    storages: &[Storage],
    placement: &Placement,
) -> Option<&'a str> {
    let is_raw_only = |name: &String| storages.iter().any(|it| it.name == *name && !it.takes_format("qcow2"));
    // A migration converts nothing.
    if placement.target_storage.as_ref().is_some_and(is_raw_only) {
        return Some("raw");
    }
    placement.origin_storages.iter().find_map(|name| hardware::format_on(spec, storages, name))
}

/// Backs off, or gives up and returns the addresses.
fn back_off(input: PlanInput) -> Planned<Option<Action>> {
    let Some(failure) = &input.record.failed_creation else { return Ok(None) };
    let (count, limit, cause) = (failure.count, input.settings.clone_attempts, &failure.message);
    if count >= limit {
        return match cleanup::release_addresses(input)? {
            Some(action) => Ok(Some(action)),
            None => wait(
                Reason::ProvisioningStopped,
                format!("gave up after {count} attempts; fix the cause, then delete the Machine. {cause}"),
            ),
        };
    }
    match (count, after(failure.at, input.settings.backoff(count))) {
        (_, until) if input.now >= until => Ok(None),
        (0, until) => wait_until(until, Reason::Retrying, cause),
        (_, until) => {
            wait_until(until, Reason::CreationFailed, format!("attempt {count} of {limit} failed. {cause}"))
        }
    }
}

fn is_full(input: PlanInput, storage_lock: &str) -> bool {
    let failures =
        input.other_records().chain([input.record]).filter_map(|record| record.failed_creation.as_ref());
    let mut recent = failures.filter(|failure| input.now < after(failure.at, CONTENDED_FOR));
    let contended = recent.any(|failure| failure.timed_out_lock.as_deref() == Some(storage_lock));
    let writing = input.other_records().filter(|other| other.writes_to() == Some(storage_lock));
    writing.count() >= if contended { 1 } else { input.settings.clones_per_storage.into() }
}

/// The lowest VMID that is free, reserved by no other machine, and in no volume's name. After a failed clone
/// we would mistake such a volume for the clone's own.
fn choose_vmid(input: PlanInput, placement: &Placement) -> Planned<VmId> {
    let (start, end) = match input.object.spec.vmid_range {
        Some(range) => (range.start, range.end),
        None => (input.observed.next_vmid.ok_or(Query::NextVmId)?.get(), VmId::MAX.get()),
    };
    let inventory = input.observed.inventory.as_ref().ok_or(Query::Inventory)?;
    let status = input.observed.cluster_status.as_ref().ok_or(Query::ClusterStatus)?;
    let reserved = input
        .other_records()
        .filter_map(|other| other.vm.as_ref())
        .filter(|vm| is_same_cluster(&vm.proxmox_cluster, status));
    let mut taken: BTreeSet<_> = inventory.guests.iter().map(|guest| guest.vmid).collect();
    taken.extend(reserved.map(|vm| vm.vmid));
    for storage in &placement.origin_storages {
        match input.volumes(StorageRef::new(&placement.origin, storage, false))? {
            Ok(listing) => taken.extend(listing.volumes.iter().filter_map(|volume| volume.owner)),
            Err(error) => return wait(Reason::ProxmoxError, error),
        }
    }
    let start = start.max(vmid_of_hidden_volume(input.record).map_or(0, |vmid| vmid.saturating_add(1)));
    let candidates = (start..=end).filter(|id| *id != CSI_VMID).filter_map(|id| VmId::new(id).ok());
    for vmid in candidates.filter(|vmid| !taken.contains(vmid)) {
        if input.observed.next_vmid == Some(vmid)
            || *input.observed.free_vmids.get(&vmid).ok_or(Query::VmIdFree(vmid))?
        {
            return Ok(vmid);
        }
    }
    wait(
        Reason::NoFreeVMID,
        format!("every VMID from {start} to {end} has a guest or a volume: widen vmIDRange"),
    )
}

/// A token that is scoped to a pool sees no volume that an earlier guest has left. Proxmox numbers disks around
/// such a volume, but a cloud-init drive has only one possible name, so the clone fails and names it.
fn vmid_of_hidden_volume(record: &MachineRecord) -> Option<u32> {
    let message = record.failed_creation.as_ref().map(|it| &it.message).filter(|it| it.contains("exists"))?;
    message.split_once("-cloudinit")?.0.rsplit_once("vm-")?.1.parse().ok()
}

/// Checks what the creation has made, once its task has ended without a known failure.
pub fn adopt(input: PlanInput, vm: &Vm) -> Planned<Action> {
    let vmid = vm.vmid;
    let (counts, message) = match find(input, vm)? {
        VmState::Ours(_, config) if !is_being_created(config) => {
            return Ok(Action::UpdateRecord(input.record.with_vm(|vm| vm.stage = Stage::Preparing)));
        }
        VmState::Ours(..) => (true, format!("the task that made VM {vmid} ended halfway")),
        VmState::Free | VmState::Placeholder(..) => (true, format!("the request for VM {vmid} made nothing")),
        VmState::Taken => (false, format!("someone else took VMID {vmid}")),
    };
    let mut record = input.record.with_vm(|vm| vm.stage = Stage::Discarding);
    record_failed_creation(&mut record, input.now, counts, message);
    Ok(Action::UpdateRecord(record))
}
