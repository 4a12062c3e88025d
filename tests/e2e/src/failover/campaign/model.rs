//! The load balancers that ought to exist, given every change that was acknowledged.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use pontoon_lab::plan;

use super::traffic::Probe;

/// Of each origin.
const MOST_BALANCERS: usize = 6;
/// How many of the ports that were closed last are tried again. They reach further back than any backup.
const MOST_CLOSED: usize = 32;
/// How each name starts.
pub const PREFIX: &str = "campaign-";
const CLIENTS: [IpAddr; 2] = [plan::CLIENT.v4(), plan::SECOND_CLIENT.v4()];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Service,
    Lbctl,
}

/// What a user asks of a load balancer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Spec {
    /// No other has ever had it, so a closed one stays closed even if the address is given again.
    pub port: u16,
    /// The one client that its source ranges admit, if it has any.
    pub only: Option<IpAddr>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Balancer {
    pub origin: Origin,
    pub address: IpAddr,
    pub spec: Spec,
}

/// Creates, edits or deletes a load balancer.
#[derive(Debug)]
pub struct Change {
    pub origin: Origin,
    pub name: String,
    pub before: Option<Balancer>,
    pub spec: Option<Spec>,
}

pub struct Model {
    /// Without those that have a change under way.
    pub balancers: BTreeMap<String, Balancer>,
    closed: VecDeque<SocketAddr>,
    random: fastrand::Rng,
    changes: u16,
}

impl Spec {
    pub fn source_ranges(&self) -> Vec<String> {
        self.only.iter().map(|client| format!("{client}/32")).collect()
    }
}

impl Balancer {
    fn listener(&self) -> SocketAddr {
        (self.address, self.spec.port).into()
    }

    fn probes(&self, name: &str) -> [Probe; 2] {
        CLIENTS.map(|from| Probe {
            what: name.into(),
            from,
            to: self.listener(),
            answers: self.spec.only.is_none_or(|only| only == from),
        })
    }
}

impl Change {
    fn closes(&self) -> Option<SocketAddr> {
        let stays = |before: &Balancer| self.spec.is_some_and(|spec| spec.port == before.spec.port);
        self.before.filter(|before| !stays(before)).map(|before| before.listener())
    }

    /// What must hold from the moment at which it is acknowledged, with this outcome.
    pub fn probes(&self, after: Option<Balancer>) -> Vec<Probe> {
        after
            .iter()
            .flat_map(|after| after.probes(&self.name))
            .chain(self.closes().into_iter().flat_map(closed))
            .collect()
    }
}

fn closed(to: SocketAddr) -> [Probe; 2] {
    CLIENTS.map(|from| Probe { what: "a port that was deleted".into(), from, to, answers: false })
}

impl Model {
    pub fn new(random: fastrand::Rng) -> Self {
        Self { balancers: BTreeMap::new(), closed: VecDeque::new(), random, changes: 0 }
    }

    /// Nothing is expected of its load balancer until [`Self::acknowledge`].
    pub fn propose(&mut self, origin: Origin) -> Change {
        self.changes += 1;
        let (port, random) = (1000 + self.changes, &mut self.random);
        let mut names = self.balancers.iter().filter(|(_, it)| it.origin == origin).map(|(name, _)| name);
        // The more there are, the less likely is another.
        let name = names.nth(random.usize(..MOST_BALANCERS)).cloned();
        let name = name.unwrap_or_else(|| format!("{PREFIX}{}", self.changes));
        let before = self.balancers.remove(&name);
        let mut ranges = vec![None, Some(CLIENTS[0]), Some(CLIENTS[1])];
        ranges.retain(|only| before.is_none_or(|before| before.spec.only != *only));
        let only = ranges[random.usize(..ranges.len())];
        let spec = match (before, random.u8(..6)) {
            (None, _) => Some(Spec { port, only }),
            (Some(before), 0) => Some(Spec { port, ..before.spec }),
            (Some(before), 1..=3) => Some(Spec { only, ..before.spec }),
            (Some(_), _) => None,
        };
        Change { origin, name, before, spec }
    }

    pub fn acknowledge(&mut self, change: Change, after: Option<Balancer>) -> Result<()> {
        self.closed.extend(change.closes());
        self.closed.drain(..self.closed.len().saturating_sub(MOST_CLOSED));
        let (Change { name, before, .. }, Some(after)) = (change, after) else { return Ok(()) };
        let address = after.address;
        ensure!(before.is_none_or(|it| it.address == address), "{name} went from {before:?} to {address}");
        let holder = self.balancers.iter().find(|(_, other)| other.address == address);
        ensure!(holder.is_none(), "{address} was given to both {name} and {holder:?}");
        self.balancers.insert(name, after);
        Ok(())
    }

    pub fn probes(&self) -> Vec<Probe> {
        let open = self.balancers.iter().flat_map(|(name, balancer)| balancer.probes(name));
        open.chain(self.closed.iter().copied().flat_map(closed)).collect()
    }
}
