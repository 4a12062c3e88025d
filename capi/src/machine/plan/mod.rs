//! Decides a machine's next action. It is pure: it is given the time, and calls nothing.
//!
//! [`plan`] takes an [`input`] and returns an [`action`], or stops with a [`query`] or a reason to wait. A
//! machine goes through `create`, `prepare`, `running` and `teardown`. Along the way:
//!
//! - `placement` decides which host gets the VM, and `addressing` which addresses it gets.
//! - `ownership` decides whether a VM is ours. Nothing else is ever changed or destroyed.
//! - `tasks` records the intent before a Proxmox task, and `pending_task` waits for its end.
//! - `drain`, `cleanup` and `dead_host` are the steps around a deletion.

pub mod action;
pub mod addressing;
mod cleanup;
mod create;
mod dead_host;
mod drain;
pub mod hardware;
pub mod input;
mod ownership;
mod pending_task;
mod placement;
mod prepare;
pub mod query;
mod running;
mod tasks;
mod teardown;
pub mod template;
#[cfg(test)]
mod tests;

pub use dead_host::offline_host;
pub use ownership::{Ownership, ownership_of};
pub use placement::default_iso_storage;
pub use running::{has_joined, join_deadline, reported_addresses};
pub use tasks::{TaskOutcome, finish};

use pontoon_capi_api::upstream::is_deleting;

use self::action::Action;
use self::input::PlanInput;
use self::query::Planned;
use crate::records::machine::Stage;

pub fn plan(input: PlanInput) -> Planned<Action> {
    if let Some(action) = dead_host::finish_orphaning(input)? {
        return Ok(action);
    }
    if let Some(failure) = &input.observed.failure {
        return dead_host::plan(input, failure);
    }
    // Nothing else may happen while a task runs, or might: not even a deletion.
    if let Some(pending) = &input.record.pending {
        return pending_task::plan(input, pending);
    }
    if is_deleting(input.object) {
        return teardown::delete_machine(input);
    }
    let Some(vm) = &input.record.vm else { return create::plan(input) };
    match vm.stage {
        Stage::Creating => create::adopt(input, vm),
        Stage::Failed | Stage::Discarding => teardown::remove_vm(input, vm),
        Stage::Preparing | Stage::IsoUploaded => prepare::plan(input, vm),
        Stage::Started => running::plan(input, vm),
    }
}
