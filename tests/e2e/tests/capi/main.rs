//! The Cluster API provider, against a real API server and the simulated Proxmox.
//!
//! Each test has a namespace, a simulator and a manager of its own, and plays Cluster API's core itself.

#![expect(clippy::unwrap_used, reason = "a failure in a helper fails its test")]

mod addresses;
mod bootstrap;
mod cloning;
mod clusters;
mod crashes;
mod creation;
mod dead_host;
mod deletion;
mod fault_injector;
mod joining;
mod least_privilege;
mod leftovers;
mod moving;
mod placement;
mod program;
mod races;
mod schemas;
mod server;
mod world;
