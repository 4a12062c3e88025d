//! Building the agent from its config and its store.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use tokio::sync::{Mutex, watch};

use super::{Agent, Faults, Peers, State, to_serve};
use crate::config::Config;
use crate::ha::{self, Ha};
use crate::kernel::Kernel;
use crate::ledger::{Changes, Ledger, Policy};
use crate::metrics::Commits;
use crate::pki::Pki;
use crate::serving::Serving;
use crate::store::Store;

/// Serves what was stored. It needs nothing but this container.
pub async fn start(config: Config) -> Result<Arc<Agent>> {
    let pki = Pki::load(&config.grpc.auth)?;
    let secret = pki.group_secret();
    if config.group.is_some() && secret.is_none() {
        let key = config.grpc.auth.ca_key.display();
        bail!("an agent in a group needs the CA's key: copy it from a peer to {key}");
    }
    // First, since the store's lock is what keeps a second agent away from the kernel.
    let (store, stored) = Store::open(&config.db_dir)?;
    // Alone, an agent needs its proofs only while it runs, but nobody may be able to guess them.
    let random =
        || ring::rand::generate(&ring::rand::SystemRandom::new()).ok().map(ring::rand::Random::expose);
    let secret = secret.or_else(random).context("the system gives no random numbers")?;
    let ledger = Ledger::new(Policy::new(&config, &secret), stored);
    let faults = Arc::new(Faults::default());
    let mut state = State {
        ledger,
        store,
        streams: HashMap::new(),
        problems: HashMap::new(),
        faults: faults.clone(),
        changed: true,
    };
    // On a full disk, serving what is stored matters more than these changes.
    drop(state.store(|state| {
        state.serve_administrators(&config.entries);
        Ok(())
    }));
    if let Some(cause) = state.ledger.not_granting() {
        tracing::warn!("{cause}");
    }

    if config.group.is_none() {
        ha::retire(&config).await;
    }
    let kernel = Kernel::start(&config).await?;
    state.ledger.reserve(kernel.discovered_addresses());
    let ledger = &state.ledger;
    let serving = Serving::start(kernel.clone());
    let everything = Changes {
        holdings: ledger
            .holdings()
            .iter()
            .map(|(key, holding)| (key.clone(), Some(holding.clone())))
            .collect(),
        nodes: ledger.nodes().iter().map(|(owner, nodes)| (owner.clone(), Some(nodes.clone()))).collect(),
        ..Changes::default()
    };
    serving.apply(to_serve(everything, Some(ledger.drained()), ledger.standing())).await?;
    let (name, ha) = match &config.group {
        Some(group) => (group.name.to_string(), Some(Ha::start(&config, kernel, secret).await?)),
        None => (nix::unistd::gethostname()?.to_string_lossy().into_owned(), None),
    };
    Ok(Arc::new(Agent {
        name,
        started: Timestamp::now(),
        peers: Peers::new(&config),
        commits: Commits::default(),
        revocations: watch::Sender::new(ledger.revocations()),
        state: Mutex::new(state),
        faults,
        config,
        pki,
        serving,
        ha,
    }))
}

/// With no peer to copy from, an agent stands as it is: the nodes need a gateway to reach it at all.
async fn stand_for_election(agent: Arc<Agent>) {
    agent.peers.introduced().await;
    if let Some(ha) = &agent.ha {
        ha.set_eligible(true);
    }
}

/// Starts the loops that run for as long as the agent does.
pub fn spawn_tasks(agent: &Arc<Agent>) {
    tokio::spawn(agent.clone().follow_peers());
    tokio::spawn(agent.clone().audit_replicas());
    tokio::spawn(agent.clone().keep_up());
    tokio::spawn(stand_for_election(agent.clone()));
}
