//! The state that commits change, under one lock: the allocator, and the store that persists it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use lbagent_dataplane::StateFile;
use lbagent_ipam::{Allocation, Allocator, EntryKey, RecoveryState, StoreChanges};
use pontoon_proto::OwnerId;
use tokio_util::sync::CancellationToken;

use super::error::Error;
use crate::backends;
use crate::faults::{Fault, Faults};
use crate::store::Store;
use crate::store::revocations::{RevocationFile, is_revocation};

pub struct State {
    pub allocator: Allocator,
    /// Each connected owner's stream, which ends when its token is cancelled.
    pub streams: HashMap<OwnerId, CancellationToken>,
    /// Entries that an administrator wrote and that cannot be served as written, with the cause.
    pub problems: HashMap<EntryKey, String>,
    pub(super) faults: Arc<Faults>,
    /// Whether the allocator has changed since the administrators' entries were last applied.
    pub(super) changed: bool,
    /// Stored load balancers that the kernel is not given yet, since it may carry a newer version.
    pub(super) withheld: BTreeSet<EntryKey>,
    /// Those that are no longer withheld, and go to the kernel with this commit.
    pub(super) released: Vec<EntryKey>,
    pub(super) store: Store,
    pub(super) revocation_file: RevocationFile,
    /// The allocator's progress, by which the next start notices that the store was replaced by an older one.
    pub(super) progress: StateFile,
}

impl State {
    /// Runs a change and stores it. On any error the allocator is as it was.
    pub(super) fn store<T>(
        &mut self,
        change: impl FnOnce(&mut Self) -> Result<T, lbagent_ipam::Error>,
    ) -> Result<(T, StoreChanges), Error> {
        let value = change(self).inspect_err(|_| self.allocator.rollback())?;
        let changes = self.allocator.changes();
        if changes != StoreChanges::default() {
            let written = self.write(&changes).inspect_err(|_| self.allocator.rollback());
            self.faults.set(Fault::Store, written.as_ref().err().map(ToString::to_string));
            written?;
            self.changed = true;
        }
        for owner in self.allocator.evicted_owners() {
            tracing::warn!(%owner, "a newer grant has evicted a load balancer");
            self.streams.remove(&owner).inspect(CancellationToken::cancel);
        }
        self.allocator.commit();
        Ok((value, changes))
    }

    pub(super) fn write(&mut self, changes: &StoreChanges) -> Result<(), Error> {
        if changes.records.iter().any(|(key, _)| is_revocation(key)) {
            self.revocation_file.write(self.allocator.records().iter())?;
        }
        self.store.write(changes)?;
        if let Err(error) = self.progress.write(self.allocator.progress().to_string()) {
            tracing::warn!("{}", error.report());
        }
        Ok(())
    }

    /// Lets the kernel have the withheld load balancers of these owners.
    pub(super) fn stop_withholding(&mut self, owners: impl Fn(&OwnerId) -> bool) {
        self.released.extend(self.withheld.extract_if(.., |key| owners(&key.owner)));
    }

    /// What the kernel must be told after these changes.
    pub(super) fn balancer_changes(&mut self, changes: StoreChanges) -> backends::BalancerChanges {
        let allocator = &self.allocator;
        let balancer = |allocation: Allocation| {
            Some(backends::Balancer { addresses: allocation.addresses(), spec: allocation.spec? })
        };
        let released =
            self.released.drain(..).map(|key| (key.clone(), allocator.allocations().get(&key).cloned()));
        let nodes = changes.nodes.into_iter();
        backends::BalancerChanges {
            balancers: released
                .chain(changes.allocations)
                .map(|(key, allocation)| (key, allocation.and_then(balancer)))
                .collect(),
            nodes: nodes.map(|(owner, nodes)| (owner, nodes.as_deref().unwrap_or_default().into())).collect(),
            occupied: changes.occupied,
            drains: (!changes.records.is_empty()).then(|| allocator.drained()),
            // What the kernel still carries from before the store was lost keeps running until owners have resent it.
            complete: allocator.recovery_state() != RecoveryState::Lost && self.withheld.is_empty(),
        }
    }
}
