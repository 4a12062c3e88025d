//! A stateful Proxmox VE simulator, served over HTTPS.
//!
//! It behaves as Proxmox's source and its recorded answers say it does, awkward parts included: lists are filtered by privilege,
//! statistics lag, a clone appears in stages, and most failures show only in a task. It shares no code with the
//! client. With `PONTOON_TEST_DATA` set, every request is also checked against Proxmox's published API schema.
//!
//! Tests arrange and inspect the cluster through [`Simulator`]. Its methods panic when they name a guest, host or
//! token that is not there, since that is a mistake in the test.

mod administration;
mod api;
mod authority;
mod control;
mod cpus;
mod faults;
mod guest;
mod options;
mod schema;
mod server;
mod shared;
mod volumes;
mod wire;
mod world;

pub use administration::Configuration;
pub use api::Refusal;
pub use control::Simulator;
pub use faults::{Call, Fault, Phase, Verbatim, Verdict};
pub use guest::{AgentInterface, Guest, GuestSpec};
pub use options::{Host, HostState, Options, StorageSpec, Version};
pub use volumes::Volume;
pub use world::access::{Grant, Token, privileges};
pub use world::accounts::Pool;
pub use world::sdn::{Params, Sdn};
pub use world::tasks::{Task, TaskFault};
