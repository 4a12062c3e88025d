//! A typed client for the Proxmox VE API, versions 8 and 9.
//!
//! [`Client`] makes the calls, which `cluster`, `guests`, `storage` and `tasks` define and `transport` sends.
//! A call that changes something is never repeated once it may have reached Proxmox: see
//! [`Error::may_have_run`].
//!
//! [`Finder`] looks up guests, and `lookup/absence.rs` is the one place that proves a guest gone. [`doctor`]
//! has the checks that both `doctor` commands share.
//!
//! Proxmox calls its machines "nodes". Here they are *hosts*, so that "Node" is left to Kubernetes.

pub mod access;
mod addresses;
mod cluster;
mod cluster_id;
mod config;
pub mod conventions;
mod credentials;
pub mod doctor;
mod error;
mod guest_agent;
mod guests;
mod ids;
mod inventory;
mod lookup;
mod per_host;
mod property;
mod request;
mod settings;
mod storage;
mod tasks;
mod transport;
mod usage;
mod wire;

pub use addresses::guest_addresses;
pub use cluster::{Bridge, ClusterStatus, HostStatus, Version};
pub use cluster_id::{cluster_id, cluster_id_with_hosts, is_same_cluster};
pub use config::{Disk, GuestConfig, Nic, same_uuid};
pub use credentials::{Credentials, Source};
pub use error::{Error, ErrorKind, Result};
pub use guest_agent::Interface;
pub use guests::{CloneSpec, GuestStatus, Migration};
pub use ids::{GuestKind, GuestRef, InvalidId, ProviderId, VmId};
pub use inventory::{Guest, Host, Inventory, Power, Storage};
pub use lookup::{Absence, Finder, Found, GuestQuery, Lookup, Match};
pub use property::Properties;
pub use request::Params;
pub use reqwest::Method;
pub use settings::{CallObserver, CallReport, Settings, Tls};
pub use storage::{Checksum, Volume, VolumeId};
pub use tasks::{Task, TaskFilter, TaskStatus, Upid};
pub use transport::Client;
pub use usage::{Usage, UsageObserver};
pub use wire::Fields;
