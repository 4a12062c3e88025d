//! The allocator's state, and how a change to it is committed or rolled back.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use pontoon_proto::{AddressRange, Invalid, Name, NamedNetwork, Node, OccupiedAddresses, OwnerId};

use crate::policy::AddressPolicy;
use crate::stored::{
    Allocation, EntryKey, Metadata, OwnerState, Record, RecordValue, RecoveryState, Release, StoreChanges,
};
use crate::tracked::Tracked;

#[derive(Debug, Clone)]
pub struct Allocator {
    pub(crate) policy: AddressPolicy,
    /// How many of the policy's pools are from the file. The recorded ones follow them.
    pub(crate) file_pools: usize,
    pub(crate) unusable_pools: BTreeMap<Name, Invalid>,
    pub(crate) meta: Metadata,
    committed_meta: Metadata,
    pub(crate) allocations: Tracked<EntryKey, Allocation>,
    pub(crate) owners: Tracked<OwnerId, OwnerState>,
    pub(crate) nodes: Tracked<OwnerId, Arc<[Node]>>,
    pub(crate) records: Tracked<String, Record>,
    pub(crate) occupied: Tracked<OwnerId, Arc<OccupiedAddresses>>,
    /// Free addresses that have been in use.
    pub(crate) released: Tracked<IpAddr, Release>,
    pub(crate) index: Index,
    /// Addresses for which another host answers, with its MAC address.
    pub(crate) conflicts: BTreeMap<IpAddr, String>,
    /// Addresses that the tentative changes bring into use.
    pub(crate) newly_used: Vec<IpAddr>,
    /// Entries that the tentative changes take an address from, and whose owners get no answer that says so.
    pub(crate) evicted: BTreeSet<EntryKey>,
    /// Owners that may have been given addresses of which this store knows nothing.
    pub(crate) awaited: BTreeSet<OwnerId>,
    /// For each owner, a node that was left out as a backend.
    pub(crate) refused_nodes: BTreeMap<OwnerId, String>,
    /// Entries whose users expect them at an address that they were refused, with the cause.
    pub(crate) waiting: BTreeMap<EntryKey, String>,
    /// Entries of controllers that have no address at all, with the cause.
    pub(crate) pending: BTreeMap<EntryKey, (Allocation, String)>,
    /// Set while a peer has another list of members, by which it would find other homes.
    pub(crate) disagreement: Option<String>,
}

/// What follows from the allocations, kept so that a change need not look at them all.
#[derive(Debug, Clone, Default)]
pub(crate) struct Index {
    /// The entries at each address.
    pub(crate) by_address: HashMap<IpAddr, Keys>,
    pub(crate) by_sharing_key: HashMap<(OwnerId, String), Keys>,
    pub(crate) counts: HashMap<OwnerId, usize>,
    /// For a range, by its first address: before this offset we have no unused address to give.
    pub(crate) searched: HashMap<IpAddr, u128>,
    /// Of the pools' addresses, those that an owner with access to them uses otherwise.
    pub(crate) occupied: HashSet<IpAddr>,
    /// Likewise, the ranges that such an owner has declared as its own pools.
    pub(crate) declared: Vec<AddressRange>,
    pub(crate) last_release: u64,
}

/// Sorted. Most have one key, for which a tree would take ten times the room.
type Keys = Vec<EntryKey>;

impl Index {
    fn add(&mut self, key: &EntryKey, allocation: &Allocation) {
        let join = |keys: &mut Keys| {
            if let Err(index) = keys.binary_search(key) {
                keys.reserve_exact(1);
                keys.insert(index, key.clone());
            }
        };
        for grant in &allocation.grants {
            join(self.by_address.entry(grant.address).or_default());
        }
        if let Some(sharing_key) = allocation.sharing_key() {
            join(self.by_sharing_key.entry((key.owner.clone(), sharing_key.clone())).or_default());
        }
        *self.counts.entry(key.owner.clone()).or_default() += 1;
    }

    fn remove(&mut self, key: &EntryKey, allocation: &Allocation) {
        fn leave<K: Eq + std::hash::Hash>(sets: &mut HashMap<K, Keys>, set: &K, key: &EntryKey) {
            let Some(members) = sets.get_mut(set) else { return };
            members.retain(|member| member != key);
            if members.is_empty() {
                sets.remove(set);
            }
        }
        for grant in &allocation.grants {
            leave(&mut self.by_address, &grant.address, key);
        }
        if let Some(sharing_key) = allocation.sharing_key() {
            leave(&mut self.by_sharing_key, &(key.owner.clone(), sharing_key.clone()), key);
        }
        self.counts.entry(key.owner.clone()).and_modify(|count| *count -= 1);
    }
}

impl Allocator {
    pub fn new(policy: AddressPolicy, stored: StoreChanges) -> Self {
        fn present<K: Ord + Clone, V: Clone + PartialEq>(pairs: Vec<(K, Option<V>)>) -> Tracked<K, V> {
            Tracked::new(pairs.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
        }
        let committed_meta = stored.meta.unwrap_or_default();
        let mut meta = Metadata { members: Some(policy.members.clone()), ..committed_meta.clone() };
        if meta.recovery_state == RecoveryState::Complete
            && committed_meta.members.as_ref().is_some_and(|old| *old != policy.members)
        {
            meta.recovery_state = RecoveryState::MembersChanged;
        }
        let mut allocator = Self {
            file_pools: policy.pools.len(),
            unusable_pools: BTreeMap::new(),
            policy,
            meta,
            committed_meta,
            allocations: present(stored.allocations),
            owners: present(stored.owners),
            nodes: present(stored.nodes),
            records: present(stored.records),
            occupied: present(stored.occupied),
            released: present(stored.released),
            index: Index::default(),
            conflicts: BTreeMap::new(),
            newly_used: Vec::new(),
            evicted: BTreeSet::new(),
            awaited: BTreeSet::new(),
            refused_nodes: BTreeMap::new(),
            waiting: BTreeMap::new(),
            pending: BTreeMap::new(),
            disagreement: None,
        };
        for (key, allocation) in allocator.allocations.iter() {
            allocator.index.add(key, allocation);
        }
        allocator.index.last_release =
            allocator.released.values().map(|release| release.order).max().unwrap_or(0);
        allocator.index_pools();
        allocator
    }

    pub fn changes(&self) -> StoreChanges {
        StoreChanges {
            meta: (self.meta != self.committed_meta).then(|| self.meta.clone()),
            allocations: self.allocations.changes(),
            owners: self.owners.changes(),
            nodes: self.nodes.changes(),
            records: self.records.changes(),
            occupied: self.occupied.changes(),
            released: self.released.changes(),
        }
    }

    /// The owners whose entries the tentative changes evict. The caller must end their streams: an owner repeats
    /// nothing that it believes to be served, except in the complete set of a new stream.
    pub fn evicted_owners(&self) -> BTreeSet<OwnerId> {
        self.evicted.iter().map(|key| key.owner.clone()).collect()
    }

    pub(crate) fn is_changed(&self) -> bool {
        self.meta != self.committed_meta
            || self.allocations.is_changed()
            || self.owners.is_changed()
            || self.nodes.is_changed()
            || self.records.is_changed()
            || self.occupied.is_changed()
    }

    pub fn commit(&mut self) {
        self.committed_meta = self.meta.clone();
        self.allocations.commit();
        self.owners.commit();
        self.nodes.commit();
        self.records.commit();
        self.occupied.commit();
        self.released.commit();
        self.newly_used.clear();
        self.evicted.clear();
    }

    pub fn rollback(&mut self) {
        let (changed, occupied) = (self.allocations.changes(), self.occupied.is_changed());
        let pools = self.records.changes().iter().any(|(key, _)| RecordValue::concerns_pools(key));
        self.meta = self.committed_meta.clone();
        self.allocations.rollback();
        self.owners.rollback();
        self.nodes.rollback();
        self.records.rollback();
        self.occupied.rollback();
        self.released.rollback();
        self.newly_used.clear();
        self.evicted.clear();
        for (key, undone) in &changed {
            undone.iter().for_each(|allocation| self.index.remove(key, allocation));
            self.allocations.get(key).into_iter().for_each(|allocation| self.index.add(key, allocation));
            undone
                .iter()
                .flat_map(|allocation| &allocation.grants)
                .for_each(|grant| self.search_again_from(grant.address));
        }
        if occupied || pools {
            self.index_pools();
        }
    }

    /// The one place where allocations change. One without addresses is removed.
    pub(crate) fn set_allocation(&mut self, key: &EntryKey, allocation: Option<Allocation>) {
        let allocation = allocation.filter(|allocation| !allocation.grants.is_empty());
        if self.allocations.get(key) == allocation.as_ref() {
            return;
        }
        let old = self.allocations.set(key, allocation.clone());
        if let Some(old) = &old {
            self.index.remove(key, old);
        }
        if let Some(new) = &allocation {
            self.index.add(key, new);
            let serials = new.grants.iter().map(|grant| grant.serial);
            self.meta.last_serial = serials.fold(self.meta.last_serial, u64::max);
            for grant in &new.grants {
                self.released.set(&grant.address, None);
            }
        }
        for grant in old.iter().flat_map(|old| &old.grants) {
            if !self.index.by_address.contains_key(&grant.address) {
                self.release(grant);
            }
        }
    }

    /// Adds what only the running network shows: addresses that must not be granted, and the nodes' networks.
    pub fn discover(&mut self, reserved: Vec<IpAddr>, networks: Vec<NamedNetwork>, node_networks: &[IpNet]) {
        self.policy.reserved.extend(reserved);
        self.policy
            .reserved
            .extend(node_networks.iter().flat_map(|own| [own.addr(), own.network(), own.broadcast()]));
        self.policy.networks = networks;
        self.index_pools();
        self.policy.backend_networks.extend(node_networks.iter().map(IpNet::trunc));
    }

    /// Rises with every change that an owner or an administrator makes, so that an older store shows as one.
    pub fn progress(&self) -> u128 {
        let generations = self.owners.values().map(|contact| contact.generation);
        generations.chain(self.records.values().map(|record| record.revision)).map(u128::from).sum()
    }

    /// Treats the store as one that lacks changes.
    pub fn mark_lost(&mut self) {
        self.meta.recovery_state = RecoveryState::Lost;
    }

    /// Chooses no address until the owners have sent their sets, since the store may be from a backup.
    pub fn await_owners(&mut self) {
        let known = self.owners.iter().filter(|(_, contact)| contact.last_contact != 0);
        self.awaited = known.map(|(owner, _)| owner.clone()).collect();
    }

    pub fn awaits_owners(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn stop_awaiting_owners(&mut self) {
        self.awaited.clear();
    }

    pub fn refused_nodes(&self) -> impl Iterator<Item = (&OwnerId, &String)> {
        self.refused_nodes.iter()
    }

    pub fn waiting(&self) -> &BTreeMap<EntryKey, String> {
        &self.waiting
    }

    pub fn pending(&self) -> &BTreeMap<EntryKey, (Allocation, String)> {
        &self.pending
    }

    pub fn entries_at(&self, address: IpAddr) -> &[EntryKey] {
        self.index.by_address.get(&address).map_or(&[], Vec::as_slice)
    }

    pub fn policy(&self) -> &AddressPolicy {
        &self.policy
    }

    pub fn allocations(&self) -> &BTreeMap<EntryKey, Allocation> {
        &self.allocations
    }

    pub fn allocations_of<'a>(
        &'a self,
        owner: &'a OwnerId,
    ) -> impl Iterator<Item = (&'a EntryKey, &'a Allocation)> {
        let first = EntryKey { owner: owner.clone(), name: Name::least() };
        self.allocations.range(first..).take_while(move |(key, _)| key.owner == *owner)
    }

    pub fn owners(&self) -> &BTreeMap<OwnerId, OwnerState> {
        &self.owners
    }

    pub fn nodes(&self) -> &BTreeMap<OwnerId, Arc<[Node]>> {
        &self.nodes
    }

    pub fn occupied(&self) -> &BTreeMap<OwnerId, Arc<OccupiedAddresses>> {
        &self.occupied
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.index.by_address.keys().copied()
    }

    pub fn recovery_state(&self) -> RecoveryState {
        self.meta.recovery_state
    }

    /// Notes that a peer's store has been copied. `agrees` if that peer has our list of members.
    pub fn copied_from_peer(&mut self, agrees: bool) {
        self.awaited.clear();
        if agrees {
            self.meta.recovery_state = RecoveryState::Complete;
        } else if self.meta.recovery_state == RecoveryState::Lost {
            self.meta.recovery_state = RecoveryState::MembersChanged;
        }
    }

    pub fn end_grace_period(&mut self) {
        self.meta.recovery_state = RecoveryState::Complete;
    }

    pub fn set_disagreement(&mut self, disagreement: Option<String>) {
        self.disagreement = disagreement;
    }

    /// Why no new address may be granted now, if that is so.
    pub fn not_granting(&self) -> Option<String> {
        let cause = match self.meta.recovery_state {
            RecoveryState::Complete => return self.disagreement.clone(),
            RecoveryState::MembersChanged => "the agent's group has changed",
            RecoveryState::Lost => "the agent's store is new or restored",
        };
        self.disagreement.clone().or(Some(format!(
            "{cause}, so it grants new addresses only once it has copied a peer's store or its grace period is over"
        )))
    }
}
