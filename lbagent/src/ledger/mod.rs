//! Who holds which address. The ledger decides and remembers; it does no I/O and is told the time.
//!
//! Changes are tentative until [`Ledger::keep`]: the caller stores [`Ledger::changes`] first, and calls
//! [`Ledger::undo`] if it cannot.

mod allocate;
mod claim;
mod holding;
mod policy;
mod records;
mod sets;
mod tenants;
#[cfg(test)]
pub mod tests;
mod tracked;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
pub use holding::{Contact, Decision, Holding, Key, Record};
pub use policy::Policy;
use pontoon_proto::{Name, Node, OwnerId};
pub use records::Revocations;
pub use sets::Update;
use tracked::Tracked;

/// How far the store can be trusted to know every address that this agent is home to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Standing {
    Complete,
    /// The group has changed, and with it the addresses' homes.
    Regrouped,
    #[default]
    Lost,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Meta {
    pub standing: Standing,
    /// The group that the store was last used in. `None` before its first use.
    pub members: Option<Vec<String>>,
    pub last_serial: u64,
}

/// Changes to a ledger, or with every key, all of it. `None` is a removal.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Changes {
    pub meta: Option<Meta>,
    pub holdings: Vec<(Key, Option<Holding>)>,
    pub contacts: Vec<(OwnerId, Option<Contact>)>,
    pub nodes: Vec<(OwnerId, Option<Arc<[Node]>>)>,
    pub records: Vec<(String, Option<Record>)>,
}

/// Who asks, and when.
#[derive(Debug, Clone, Copy)]
pub struct Request {
    /// With a certificate that is good for one owner only.
    pub scoped: bool,
    /// Microseconds since 1970.
    pub now: u64,
}

/// Why a request changed nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Somebody else was first.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Limit(String),
}

#[derive(Debug, Clone)]
pub struct Ledger {
    policy: Policy,
    meta: Meta,
    kept_meta: Meta,
    holdings: Tracked<Key, Holding>,
    contacts: Tracked<OwnerId, Contact>,
    nodes: Tracked<OwnerId, Arc<[Node]>>,
    records: Tracked<String, Record>,
    index: Index,
    /// Set while a peer has another list of members, by which it would find other homes.
    disagreement: Option<String>,
}

/// What follows from the holdings, kept so that a change need not look at them all.
#[derive(Debug, Clone, Default)]
struct Index {
    tenants: HashMap<IpAddr, Keys>,
    sharers: HashMap<(OwnerId, String), Keys>,
    counts: HashMap<OwnerId, usize>,
    /// For a range, by its first address: before this offset we have nothing to give.
    searched: HashMap<IpAddr, u128>,
}

/// Sorted. Most have one key, for which a tree would take ten times the room.
type Keys = Vec<Key>;

impl Index {
    fn add(&mut self, key: &Key, holding: &Holding) {
        let join = |keys: &mut Keys| {
            if let Err(place) = keys.binary_search(key) {
                keys.reserve_exact(1);
                keys.insert(place, key.clone());
            }
        };
        for grant in &holding.grants {
            join(self.tenants.entry(grant.address).or_default());
        }
        if let Some(sharing_key) = holding.sharing_key() {
            join(self.sharers.entry((key.owner.clone(), sharing_key.clone())).or_default());
        }
        *self.counts.entry(key.owner.clone()).or_default() += 1;
    }

    fn remove(&mut self, key: &Key, holding: &Holding) {
        fn leave<K: Eq + std::hash::Hash>(sets: &mut HashMap<K, Keys>, set: &K, key: &Key) {
            let Some(members) = sets.get_mut(set) else { return };
            members.retain(|member| member != key);
            if members.is_empty() {
                sets.remove(set);
            }
        }
        for grant in &holding.grants {
            leave(&mut self.tenants, &grant.address, key);
        }
        if let Some(sharing_key) = holding.sharing_key() {
            leave(&mut self.sharers, &(key.owner.clone(), sharing_key.clone()), key);
        }
        self.counts.entry(key.owner.clone()).and_modify(|count| *count -= 1);
    }
}

impl Ledger {
    pub fn new(policy: Policy, stored: Changes) -> Self {
        fn present<K: Ord + Clone, V: Clone + PartialEq>(pairs: Vec<(K, Option<V>)>) -> Tracked<K, V> {
            Tracked::new(pairs.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
        }
        let kept_meta = stored.meta.unwrap_or_default();
        let mut meta = Meta { members: Some(policy.members.clone()), ..kept_meta.clone() };
        if meta.standing == Standing::Complete
            && kept_meta.members.as_ref().is_some_and(|old| *old != policy.members)
        {
            meta.standing = Standing::Regrouped;
        }
        let mut ledger = Self {
            policy,
            meta,
            kept_meta,
            holdings: present(stored.holdings),
            contacts: present(stored.contacts),
            nodes: present(stored.nodes),
            records: present(stored.records),
            index: Index::default(),
            disagreement: None,
        };
        ledger.reindex();
        ledger
    }

    fn reindex(&mut self) {
        self.index = Index::default();
        for (key, holding) in self.holdings.iter() {
            self.index.add(key, holding);
        }
    }

    pub fn changes(&self) -> Changes {
        Changes {
            meta: (self.meta != self.kept_meta).then(|| self.meta.clone()),
            holdings: self.holdings.changes(),
            contacts: self.contacts.changes(),
            nodes: self.nodes.changes(),
            records: self.records.changes(),
        }
    }

    fn is_changed(&self) -> bool {
        self.meta != self.kept_meta
            || self.holdings.is_changed()
            || self.contacts.is_changed()
            || self.nodes.is_changed()
            || self.records.is_changed()
    }

    pub fn keep(&mut self) {
        self.kept_meta = self.meta.clone();
        self.holdings.keep();
        self.contacts.keep();
        self.nodes.keep();
        self.records.keep();
    }

    pub fn undo(&mut self) {
        let reindex = self.holdings.is_changed();
        self.meta = self.kept_meta.clone();
        self.holdings.undo();
        self.contacts.undo();
        self.nodes.undo();
        self.records.undo();
        if reindex {
            self.reindex();
        }
    }

    /// The one place where holdings change. One without addresses is removed.
    fn hold(&mut self, key: &Key, holding: Option<Holding>) {
        let holding = holding.filter(|holding| !holding.grants.is_empty());
        if self.holdings.get(key) == holding.as_ref() {
            return;
        }
        let old = self.holdings.set(key, holding.clone());
        if let Some(old) = &old {
            self.index.remove(key, old);
        }
        if let Some(new) = &holding {
            self.index.add(key, new);
            let serials = new.grants.iter().map(|grant| grant.serial);
            self.meta.last_serial = serials.fold(self.meta.last_serial, u64::max);
        }
        for grant in old.iter().flat_map(|old| &old.grants) {
            if !self.index.tenants.contains_key(&grant.address) {
                self.search_again_from(grant.address);
            }
        }
    }

    /// Keeps more addresses from being granted.
    pub fn reserve(&mut self, addresses: Vec<IpAddr>) {
        self.policy.reserved.extend(addresses);
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn holdings(&self) -> &BTreeMap<Key, Holding> {
        &self.holdings
    }

    pub fn holdings_of<'a>(&'a self, owner: &'a OwnerId) -> impl Iterator<Item = (&'a Key, &'a Holding)> {
        let first = Key { owner: owner.clone(), name: Name::least() };
        self.holdings.range(first..).take_while(move |(key, _)| key.owner == *owner)
    }

    pub fn contacts(&self) -> &BTreeMap<OwnerId, Contact> {
        &self.contacts
    }

    pub fn nodes(&self) -> &BTreeMap<OwnerId, Arc<[Node]>> {
        &self.nodes
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.index.tenants.keys().copied()
    }

    pub fn standing(&self) -> Standing {
        self.meta.standing
    }

    /// Notes that a peer's store has been copied. `agrees` if that peer has our list of members.
    pub fn copied_from_peer(&mut self, agrees: bool) {
        if agrees {
            self.meta.standing = Standing::Complete;
        } else if self.meta.standing == Standing::Lost {
            self.meta.standing = Standing::Regrouped;
        }
    }

    pub fn end_grace_period(&mut self) {
        self.meta.standing = Standing::Complete;
    }

    pub fn set_disagreement(&mut self, disagreement: Option<String>) {
        self.disagreement = disagreement;
    }

    /// Why no new address may be granted now, if that is so.
    pub fn not_granting(&self) -> Option<String> {
        let cause = match self.meta.standing {
            Standing::Complete => return self.disagreement.clone(),
            Standing::Regrouped => "the agent's group has changed",
            Standing::Lost => "the agent's store is new",
        };
        self.disagreement.clone().or(Some(format!(
            "{cause}, so it grants new addresses only once it has copied a peer's store or its grace period is over"
        )))
    }
}
