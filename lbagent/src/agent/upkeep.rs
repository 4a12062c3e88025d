//! What the agent does to its ledger unasked.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use pontoon_proto::{OwnerId, Spec};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::{Agent, Fault, State, heap, request};
use crate::ledger::{Key, Standing};

const PERIOD: Duration = Duration::from_secs(1);
/// How stale a connected owner's stored last contact may get.
const CONTACT_SECONDS: i64 = 600;

#[derive(Default, PartialEq)]
struct Chores {
    end_grace_period: bool,
    serve_administrators: bool,
    touch: Vec<OwnerId>,
    /// Any commit does this.
    retry_kernel: bool,
}

impl State {
    /// Serves what administrators wrote, as far as its addresses are free.
    pub(super) fn serve_administrators(&mut self, file: &[Spec]) {
        let in_file = self.ledger.configure(file, request(false)).into_iter();
        let in_file = in_file.map(|(name, refusal)| (Key { owner: OwnerId::config(), name }, refusal));
        let problems: HashMap<_, _> =
            in_file.chain(self.ledger.serve_written()).map(|(key, refusal)| (key, refusal.message)).collect();
        for (key, problem) in problems.iter().filter(|(key, problem)| self.problems.get(key) != Some(problem))
        {
            tracing::error!("{key} is not served as written: {problem}");
        }
        self.problems = problems;
    }

    /// The connected owners whose stored last contact is too old.
    fn long_untouched(&self) -> Vec<OwnerId> {
        let long_ago = jiff::Timestamp::now().as_second() - CONTACT_SECONDS;
        let is_stale =
            |owner: &&OwnerId| self.ledger.contacts().get(owner).is_some_and(|contact| contact.at < long_ago);
        self.streams.keys().filter(is_stale).cloned().collect()
    }

    fn chores(&self, grace_is_over: bool) -> Chores {
        Chores {
            end_grace_period: grace_is_over && self.ledger.standing() != Standing::Complete,
            serve_administrators: self.changed || !self.problems.is_empty() || self.faults.has(Fault::Store),
            touch: self.long_untouched(),
            retry_kernel: self.faults.has(Fault::Kernel),
        }
    }
}

impl Agent {
    pub(super) async fn keep_up(self: Arc<Self>) {
        let started = Instant::now();
        let file: Arc<[Spec]> = self.config.entries.clone().into();
        loop {
            sleep(PERIOD).await;
            if let Some(ha) = &self.ha {
                ha.set_stuck(self.faults.has(Fault::Store) || self.faults.has(Fault::Kernel));
            }
            let (file, grace_is_over) = (file.clone(), started.elapsed() >= self.config.ipam.grace_period);
            // A commit moves to another thread, which is too dear to do every second for nothing.
            if self.state().await.chores(grace_is_over) == Chores::default() {
                continue;
            }
            let kept = self.commit(move |state| {
                let chores = state.chores(grace_is_over);
                if chores.end_grace_period {
                    tracing::info!("the grace period is over: addresses that nobody has claimed are free");
                    state.ledger.end_grace_period();
                }
                let changed = std::mem::take(&mut state.changed);
                if chores.serve_administrators {
                    state.serve_administrators(&file);
                }
                for owner in chores.touch {
                    state.ledger.touch(&owner, request(false))?;
                }
                Ok(changed)
            });
            // A failure to store has been logged, and the next round tries again.
            if kept.await.unwrap_or(false) {
                spawn_blocking(heap::trim);
            }
        }
    }
}
