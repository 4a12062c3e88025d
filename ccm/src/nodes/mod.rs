//! The node and node-lifecycle controllers. They are one loop, because they need the same facts.
//!
//! ```text
//! Node watch ──► facts ──┐            ┌─► locate ──► verdict ──► plan ──► apply: patch
//!                        ├─► roster ──┤
//! Proxmox ─────► survey ─┘            └─► brake ───► locate again ──────► apply: delete
//! ```
//!
//! `roster`, `plan` and `addresses` are pure. Every Node's work is a task of its own, so none waits for another.

mod addresses;
mod apply;
mod controller;
mod facts;
mod locate;
mod metrics;
mod names;
mod plan;
mod roster;
mod survey;
#[cfg(test)]
mod tests;
mod verdict;

use std::time::Duration;

use kube::runtime::watcher;

pub use self::{controller::run, facts::NodeFacts, metrics::Metrics, names::is_label_value};
use crate::config::NodeSettings;

/// Objects in one page of a list. A parsed page is far larger than all that is kept of it, and the allocator holds
/// on to that peak, so this sets the process's memory.
const PAGE_SIZE: u32 = 100;

/// Bounds the wait on a connection that has silently died, as those through a rebooted agent do.
const WATCH_SECONDS: u32 = 30;

pub fn watch_config() -> watcher::Config {
    watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE_SIZE)
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// Whether `cloud-node-controller` is on: providerID, labels and addresses.
    pub initialize: bool,
    /// Whether `cloud-node-lifecycle-controller` is on: the shutdown taint and deletion.
    pub lifecycle: bool,
    pub monitor_period: Duration,
    pub refresh_period: Duration,
    pub nodes: NodeSettings,
}
