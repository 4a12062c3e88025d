//! How the planner stops without an action: it needs something to be read, or it has to wait.

use jiff::Timestamp;
use pontoon_proxmox::{GuestRef, Upid, VmId};

use crate::report::{Reason, StatusReport};

/// The `Err` side lets any helper end the plan with `?`.
pub type Planned<T> = Result<T, Blocked>;

#[derive(Debug, PartialEq)]
pub enum Blocked {
    Query(Query),
    Wait(StatusReport),
}

impl From<Query> for Blocked {
    fn from(query: Query) -> Self {
        Self::Query(query)
    }
}

pub fn wait<T>(reason: Reason, message: impl ToString) -> Planned<T> {
    Err(Blocked::Wait(StatusReport::new(reason, message)))
}

pub fn wait_until<T>(until: Timestamp, reason: Reason, message: impl ToString) -> Planned<T> {
    Err(Blocked::Wait(StatusReport { until: Some(until), ..StatusReport::new(reason, message) }))
}

#[derive(Clone, Debug, PartialEq)]
pub enum Query {
    ClusterStatus,
    Inventory,
    Template(GuestRef),
    Bridges(String),
    /// The token's privileges on a path.
    Privileges(String),
    /// All that the token holds.
    Permissions,
    TaskLog(Upid),
    Volumes(StorageRef),
    NextVmId,
    VmIdFree(VmId),
    /// What holds the recorded VMID.
    Vm,
    Power(GuestRef),
    Interfaces(GuestRef),
    Task(Upid),
    /// Our token's running tasks, wherever the pending operation's could be.
    RunningTasks,
    Claim(String),
    NamespaceDeleting,
    Outage,
    Node,
    AttachedVolumes,
    Traffic,
    DrainUnconfirmedFor,
}

/// One content type of one storage, as a host sees it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StorageRef {
    pub host: String,
    pub storage: String,
    pub content: &'static str,
}

impl StorageRef {
    pub fn new(host: &str, storage: &str, iso: bool) -> Self {
        Self { host: host.into(), storage: storage.into(), content: if iso { "iso" } else { "images" } }
    }
}
