//! The running agent: its ledger, and the one path by which a change is decided, stored and served.

mod faults;
mod heap;
mod peers;
mod run;
mod start;
mod upkeep;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

pub use faults::{Fault, Faults};
use jiff::Timestamp;
pub use peers::Peers;
use pontoon_proto::OwnerId;
pub use run::{Args, run};
use tokio::sync::{Mutex, MutexGuard, watch};
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::ha::Ha;
use crate::ledger::{self, Changes, Holding, Key, Ledger, Request, Revocations, Standing};
use crate::metrics::Commits;
use crate::pki::Pki;
use crate::serving::{self, Serving};
use crate::store::{self, Store};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Ledger(#[from] ledger::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("the agent is stopping")]
    Stopping,
}

pub struct Agent {
    pub config: Config,
    pub name: String,
    pub started: Timestamp,
    pub pki: Pki,
    pub serving: Serving,
    pub ha: Option<Ha>,
    pub peers: Peers,
    pub commits: Commits,
    pub faults: Arc<Faults>,
    pub revocations: watch::Sender<Revocations>,
    state: Mutex<State>,
}

pub struct State {
    pub ledger: Ledger,
    /// Each connected owner's stream, which ends when its token is cancelled.
    pub streams: HashMap<OwnerId, CancellationToken>,
    /// Entries that an administrator wrote and that cannot be served so, with the cause.
    pub problems: HashMap<Key, String>,
    faults: Arc<Faults>,
    /// Whether the ledger has changed since the administrators' entries were last looked at.
    changed: bool,
    store: Store,
}

pub fn request(scoped: bool) -> Request {
    Request { scoped, now: Timestamp::now().as_microsecond().try_into().unwrap_or(0) }
}

impl State {
    /// Runs a change and stores it. On any error the ledger is as it was.
    fn store<T>(
        &mut self,
        change: impl FnOnce(&mut Self) -> Result<T, ledger::Error>,
    ) -> Result<(T, Changes), Error> {
        let value = change(self).inspect_err(|_| self.ledger.undo())?;
        let changes = self.ledger.changes();
        if changes != Changes::default() {
            let written = self.store.write(&changes).inspect_err(|_| self.ledger.undo());
            self.faults.set(Fault::Store, written.as_ref().err().map(ToString::to_string));
            written?;
            self.changed = true;
        }
        self.ledger.keep();
        Ok((value, changes))
    }
}

impl Agent {
    /// For reading. Changes go through [`Agent::commit`].
    pub async fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().await
    }

    /// Makes a change, and returns once it is on disk and in the kernel.
    pub async fn commit<T: Send + 'static>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut State) -> Result<T, ledger::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let agent = self.clone();
        // A task of its own, so that a caller who hangs up cannot leave a change stored but not served.
        let task = tokio::spawn(async move {
            let mut state = agent.state.lock().await;
            let started = Instant::now();
            let stored = block_in_place(|| state.store(change));
            agent.commits.failures.inc_by(matches!(stored, Err(Error::Store(_))).into());
            let (value, changes) = stored?;
            if changes != Changes::default() || agent.faults.has(Fault::Kernel) {
                log(&changes);
                let fault = agent.serve(&state.ledger, changes).await.err();
                agent.commits.failures.inc_by(fault.is_some().into());
                agent.commits.seconds.observe(started.elapsed().as_secs_f64());
                let explain = |error| {
                    format!("a change is stored but not served yet: {:#}", anyhow::Error::from(error))
                };
                agent.faults.set(Fault::Kernel, fault.map(explain));
            }
            Ok(value)
        });
        task.await.unwrap_or(Err(Error::Stopping))
    }

    async fn serve(&self, ledger: &Ledger, changes: Changes) -> Result<(), serving::Error> {
        let decided = !changes.records.is_empty();
        if decided {
            let now = ledger.revocations();
            self.revocations.send_if_modified(|before| std::mem::replace(before, now.clone()) != now);
        }
        let drains = decided.then(|| ledger.drained());
        self.serving.apply(to_serve(changes, drains, ledger.standing())).await
    }
}

fn to_serve(changes: Changes, drains: Option<BTreeSet<String>>, standing: Standing) -> serving::Changes {
    let balancer =
        |holding: Holding| Some(serving::Balancer { addresses: holding.addresses(), spec: holding.spec? });
    serving::Changes {
        balancers: changes.holdings.into_iter().map(|(key, held)| (key, held.and_then(balancer))).collect(),
        nodes: changes
            .nodes
            .into_iter()
            .map(|(owner, nodes)| (owner, nodes.as_deref().unwrap_or_default().into()))
            .collect(),
        drains,
        // What the kernel still carries from before the store was lost keeps running until owners have resent it.
        complete: standing != Standing::Lost,
    }
}

fn log(changes: &Changes) {
    const ONE_BY_ONE: usize = 20;
    if changes.holdings.len() > ONE_BY_ONE {
        let removed = changes.holdings.iter().filter(|(_, holding)| holding.is_none()).count();
        tracing::info!(stored = changes.holdings.len() - removed, removed, "changed load balancers");
        return;
    }
    for (Key { owner, name }, holding) in &changes.holdings {
        match holding {
            Some(holding) => {
                tracing::info!(%owner, %name, addresses = ?holding.addresses(), "stored a load balancer")
            }
            None => tracing::info!(%owner, %name, "removed a load balancer"),
        }
    }
}
