//! Removing what a VM leaves outside itself: volumes and address claims.

use pontoon_proxmox::{GuestRef, Params, VolumeId};

use super::tasks;
use crate::machine::facts::{ClaimState, Facts, Listing, Look, Shelf};
use crate::machine::record::{Stored, Vm};
use crate::machine::step::{Action, Call, Effect, Planned, Reason, wait};
use crate::seed::hostname;

pub fn listing<'a>(facts: Facts<'a>, shelf: Shelf) -> Planned<&'a Listing> {
    facts.shelf(shelf)?.as_ref().or_else(|error| wait(Reason::ProxmoxError, error))
}

/// The volume as its storage lists it, with the host that answered.
pub fn listed<'a>(facts: Facts<'a>, stored: &Stored) -> Planned<Option<(&'a str, &'a VolumeId)>> {
    let listing = listing(facts, Shelf::new(&stored.host, &stored.storage, stored.is_iso()))?;
    // A linked clone's disk is listed with or without its base.
    let file = |name: &str| name.rsplit('/').next().map(String::from);
    let volume = listing.volumes.iter().find(|volume| file(&volume.id.name) == file(&stored.name));
    Ok(volume.map(|volume| (listing.host.as_str(), &volume.id)))
}

/// The next step towards being rid of the recorded volumes that are `due`. One is forgotten only
/// when its storage no longer lists it. A disk may be due only while we hold its VMID.
pub fn next(facts: Facts, vm: &Vm, due: impl Fn(&Stored) -> bool) -> Planned<Option<Action>> {
    let Some(stored) = vm.volumes.iter().find(|stored| due(stored)) else { return Ok(None) };
    match listed(facts, stored)? {
        Some((host, volume)) => {
            let call = Call::DeleteVolume { host: host.into(), volume: volume.clone() };
            tasks::begin(facts, Box::new(facts.record.clone()), vm.vmid, call).map(Some)
        }
        None => Ok(Some(forget(facts, stored))),
    }
}

/// The next step while the VMID is free. Whoever takes it next gives their disks the same names as ours had, and
/// no look can rule that out for the time that a deletion takes. So a placeholder VM takes the VMID first.
pub fn reserve_vmid(facts: Facts, vm: &Vm) -> Planned<Option<Action>> {
    let Some(stored) = vm.volumes.first() else { return Ok(None) };
    let Some((host, _)) = listed(facts, stored)? else { return Ok(Some(forget(facts, stored))) };
    let record = facts.record;
    let description = format!(
        "Pontoon holds this VMID while it deletes a disk that is left of its VM.\n\n{}",
        record.placeholder_mark(vm.vmid)
    );
    let options = Params::new()
        .set("name", hostname(&record.machine))
        .set("description", description)
        .maybe("pool", facts.object.spec.pool.as_ref());
    let call = Call::Reserve(GuestRef::vm(host, vm.vmid), options);
    tasks::begin(facts, Box::new(record.clone()), vm.vmid, call).map(Some)
}

fn forget(facts: Facts, stored: &Stored) -> Action {
    Action::Note(facts.record.with_vm(|vm| _ = vm.volumes.remove(stored)))
}

/// Only for when no VM can be using the addresses.
pub fn release_addresses(facts: Facts) -> Planned<Option<Action>> {
    let Some(name) = facts.record.claims.last() else {
        let released = facts.record.with(|record| record.addresses = None);
        return Ok(facts.record.addresses.is_some().then_some(Action::Note(released)));
    };
    Ok(Some(match facts.seen.claims.get(name).ok_or_else(|| Look::Claim(name.clone()))? {
        ClaimState::Missing => Action::Note(facts.record.with(|record| _ = record.claims.pop())),
        _ => Action::Do(Effect::DeleteClaim(name.clone())),
    }))
}
