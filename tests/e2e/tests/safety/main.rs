//! What the programs report and keep when a disk, a kernel, a neighbour, a backup or another cluster gets in the way.

#![expect(clippy::unwrap_used, reason = "a failure in a helper fails its test")]

mod addresses;
mod clusters;
mod conflicts;
mod readiness;
mod restores;
mod support;

/// Each test has a lab of its own, and more than these at once would starve each other.
static ROOM: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(3);
