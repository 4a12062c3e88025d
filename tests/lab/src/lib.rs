//! A lab with real Kubernetes, real IPVS and a simulated Proxmox VE, all inside namespaces of its own.
//!
//! [`Lab`] is the whole of it, and [`ApiServer`] can stand alone. Both work from any Tokio runtime, so the
//! tests of one binary can share them. `scripts/lab` is a command line for the same code.

mod agent;
mod background;
mod cache;
mod clock;
mod cluster_api;
pub mod clusterctl;
mod command;
mod controller;
pub mod disk;
mod host;
mod kubelet;
mod kubernetes;
mod lab;
pub mod machine;
mod netns;
mod network;
mod node;
mod objects;
mod pki;
pub mod plan;
mod proxmox;
mod responder;
mod sandbox;
mod settings;
pub mod tokens;
mod traffic;
mod vm;
mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use agent::{Agent, Backup, vlan_settings};
pub use cluster_api::{Clusterctl, Management, release};
pub use command::{Command, Output, Process, binary};
pub use controller::Controller;
pub use host::Host;
pub use kubelet::BUSYBOX_IMAGE;
pub use kubernetes::ApiServer;
pub use lab::{Cluster, Lab, OWNER, Options};
pub use netns::on_own_thread;
pub use nix::sys::signal::Signal;
pub use node::Node;
pub use objects::resource;
pub use plan::Layout;
pub use responder::{KUBE_PROXY_PORT, KubeProxy};
pub use settings::merge;
pub use traffic::{Answer, Connection};
pub use wait::{Backoff, WAIT_TIMEOUT, retry, retry_within};

/// One test's panic must not fail the others that share its lab.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
