//! Owners' sets: their updates, their copies between peers, and their purge or transfer.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use pontoon_proto::v1::{self, Origin};
use pontoon_proto::{
    Family, Invalid, Name, Node, OccupiedAddresses, Outcome, OwnerId, Reason, Refusal, Spec, limits,
    parse_all,
};

use crate::claim::invalid;
use crate::request::Claim;
use crate::{Allocation, Allocator, EntryKey, Error, OwnerState, RequestContext};

/// One message of an owner's stream.
#[derive(Debug, Clone)]
pub struct OwnerUpdate {
    owner: OwnerId,
    generation: u64,
    complete: bool,
    /// With what was wrong with its spec, if anything. Such an entry is kept as stored.
    claims: Vec<(Claim, Option<Refusal>)>,
    removed: Vec<Name>,
    nodes: Option<Vec<Node>>,
    occupied: Option<OccupiedAddresses>,
}

impl OwnerUpdate {
    pub fn parse(owner: OwnerId, update: v1::Update) -> Result<Self, Invalid> {
        if update.entries.len().max(update.removed.len()) > limits::ENTRIES_PER_OWNER {
            return Err(Invalid(format!("an owner may have at most {} entries", limits::ENTRIES_PER_OWNER)));
        }
        let mut names = HashSet::default();
        let claim = |entry: v1::Entry| {
            let key = EntryKey { owner: owner.clone(), name: entry.name.parse()? };
            if !names.insert(key.name.clone()) {
                return Err(Invalid(format!("the entry {} is listed twice", key.name)));
            }
            if entry.uid.len() > limits::NAME_BYTES || entry.uid.contains(char::is_control) {
                return Err(Invalid(format!("the UID of {} is too long, or not plain text", key.name)));
            }
            let (spec, spec_error) = match entry.spec.map(Spec::try_from).transpose() {
                Ok(spec) => (spec.map(|spec| Arc::new(Spec { name: key.name.clone(), ..spec })), None),
                Err(spec_error) => (None, Some(invalid(spec_error.to_string()))),
            };
            let claim = Claim {
                keep: entry.keep.iter().filter_map(|setting| (*setting).try_into().ok()).collect(),
                published_grants: parse_all(entry.published_grants)?,
                uid: entry.uid,
                published: entry.published.iter().filter_map(|address| address.parse().ok()).collect(),
                pins: parse_all(entry.pins)?,
                allocate: update.allocate,
                ..Claim::new(key, spec, Origin::Set)
            };
            Ok((claim, spec_error))
        };
        Ok(Self {
            claims: update.entries.into_iter().map(claim).collect::<Result<_, _>>()?,
            removed: update.removed.iter().map(|name| name.parse()).collect::<Result<_, _>>()?,
            nodes: update.nodes.map(Vec::<Node>::try_from).transpose()?,
            occupied: update.occupied.map(OccupiedAddresses::try_from).transpose()?,
            generation: update.generation,
            complete: update.complete,
            owner,
        })
    }
}

impl Allocator {
    pub fn generation(&self, owner: &OwnerId) -> u64 {
        self.owners.get(owner).map_or(0, |contact| contact.generation)
    }

    /// Notes that an owner has connected or gone.
    pub fn touch(&mut self, owner: &OwnerId, context: RequestContext) -> Result<(), Error> {
        let known = || self.owners.values().filter(|contact| contact.last_contact != 0).count();
        if !self.owners.contains_key(owner) && known() >= limits::OWNERS {
            let limit = limits::OWNERS;
            return Err(Error::Limit(format!(
                "the agent has its limit of {limit} owners: remove old ones with `lbctl owner purge`"
            )));
        }
        self.owners
            .set(owner, Some(OwnerState { last_contact: context.seconds(), ..self.owner_state(owner) }));
        Ok(())
    }

    pub fn owner_state(&self, owner: &OwnerId) -> OwnerState {
        self.owners.get(owner).cloned().unwrap_or_default()
    }

    fn set_nodes(&mut self, owner: &OwnerId, mut nodes: Vec<Node>, context: RequestContext) {
        self.refused_nodes.remove(owner);
        for node in nodes.iter_mut().filter(|_| context.scoped) {
            node.addresses.retain(|address| {
                let Err(cause) = self.policy.check_scoped_backend(*address) else { return true };
                // An address of a family that has no VIPs would get no traffic anyway.
                if self.policy.has_vips_of(Family::of(*address)) {
                    let message =
                        format!("node {} of owner {owner} gets no traffic, since {cause}", node.name);
                    self.refused_nodes.insert(owner.clone(), message);
                }
                false
            });
        }
        self.end_drains_of_departed(owner, &nodes, context);
        self.nodes.set(owner, Some(nodes.into()));
    }

    /// Addresses that are in no pool are kept too, since a pool may be made over them at any time.
    fn set_occupied(&mut self, owner: &OwnerId, occupied: OccupiedAddresses) {
        let occupied = (occupied != OccupiedAddresses::default()).then(|| Arc::new(occupied));
        if self.occupied.set(owner, occupied.clone()) != occupied {
            self.index_occupied();
        }
    }

    fn keys_of(&self, owner: &OwnerId, wanted: impl Fn(&EntryKey, &Allocation) -> bool) -> Vec<EntryKey> {
        self.allocations_of(owner)
            .filter(|(key, allocation)| wanted(key, allocation))
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// One outcome for each entry, in order.
    pub fn update(&mut self, update: &OwnerUpdate, context: RequestContext) -> Vec<Outcome> {
        let owner = &update.owner;
        let mut gone: Vec<_> =
            update.removed.iter().map(|name| EntryKey { owner: owner.clone(), name: name.clone() }).collect();
        if update.complete {
            let listed: HashSet<_> = update.claims.iter().map(|(claim, _)| &claim.key).collect();
            gone.extend(self.keys_of(owner, |key, _| !listed.contains(key)));
        }
        self.waiting.retain(|key, _| !(update.complete && key.owner == *owner));
        self.pending.retain(|key, _| !(update.complete && key.owner == *owner));
        for key in gone {
            self.waiting.remove(&key);
            self.pending.remove(&key);
            if self.allocations.get(&key).is_some_and(|allocation| allocation.origin == Origin::Set) {
                self.set_allocation(&key, None);
            }
        }
        if let Some(nodes) = &update.nodes {
            self.set_nodes(owner, nodes.clone(), context);
        }
        if let Some(occupied) = &update.occupied {
            self.set_occupied(owner, occupied.clone());
        }
        self.awaited.remove(owner);
        let mut outcomes = self.claim_all(update.claims.iter().map(|(claim, _)| claim).collect(), context);
        for (outcome, (claim, spec_error)) in outcomes.iter_mut().zip(&update.claims) {
            let is_only_reserved = !outcome.grants.is_empty() && self.stored_spec(claim).is_none();
            let is_unserved = is_only_reserved || outcome.grants.len() < claim.published.len();
            let is_cause = |it: &&Refusal| {
                it.reason == Reason::AddressConflict || (is_unserved && !it.reason.another_agent_may_grant())
            };
            match outcome.refusals.iter().find(is_cause) {
                Some(cause) => self.waiting.insert(claim.key.clone(), cause.message.clone()),
                None => self.waiting.remove(&claim.key),
            };
            outcome.refusals.extend(spec_error.clone());
            self.note_pending(claim, outcome);
        }
        // Offering a refused entry again writes nothing.
        if update.complete || !update.removed.is_empty() || self.is_changed() {
            let generation = update.generation.max(self.generation(owner));
            self.owners.set(
                owner,
                Some(OwnerState { generation, last_contact: context.seconds(), ..self.owner_state(owner) }),
            );
        }
        outcomes
    }

    fn note_pending(&mut self, claim: &Claim, outcome: &Outcome) {
        self.pending.remove(&claim.key);
        if outcome.grants.is_empty() && self.pending.len() < limits::ENTRIES_PER_OWNER {
            let unsent = "its Service has an invalid setting, which `kubectl describe` names";
            let cause = outcome.refusals.first().map_or(unsent, |refusal| &refusal.message);
            let entry = Allocation {
                uid: claim.uid.clone(),
                spec: claim.spec.clone(),
                grants: Vec::new(),
                origin: claim.origin,
            };
            self.pending.insert(claim.key.clone(), (entry, cause.into()));
        }
    }

    /// The outcomes of an update if this agent could grant every address, and no other host answered for any.
    pub fn preview(mut self, mut update: OwnerUpdate, context: RequestContext) -> Vec<Outcome> {
        self.set_conflicts(Default::default());
        self.stop_awaiting_owners();
        (self.policy.members, self.policy.member_index) = (Vec::new(), 0);
        update.claims.iter_mut().for_each(|(claim, _)| claim.allocate = true);
        let mut outcomes = self.update(&update, context);
        // With its proof a grant would be good for the real thing.
        outcomes.iter_mut().flat_map(|outcome| &mut outcome.grants).for_each(|grant| grant.proof.clear());
        outcomes
    }

    /// Where all of an owner's entries at an address come with the same new sharing key, stores it for them
    /// all. One by one, each would be refused for differing from the rest.
    fn rename_sharing_keys(&mut self, claims: &[&Claim]) {
        let wanted: HashMap<_, _> = claims
            .iter()
            .filter_map(|claim| Some((&claim.key, claim.spec.as_ref()?.sharing_key.as_ref()?)))
            .collect();
        for (key, new) in &wanted {
            let Some(allocation) =
                self.allocations.get(key).filter(|held| held.sharing_key().is_some_and(|old| old != *new))
            else {
                continue;
            };
            let sharers = allocation.grants.iter().flat_map(|grant| self.others_at(grant.address, key));
            let mut sharers = sharers.map(|(other, _)| other.key).filter(|other| other.owner == key.owner);
            if sharers.all(|other| wanted.get(other) == Some(new)) {
                let rekey = |spec: &Arc<Spec>| {
                    Arc::new(Spec { sharing_key: Some(new.to_string()), ..Spec::clone(spec) })
                };
                let renamed = Allocation { spec: allocation.spec.as_ref().map(rekey), ..allocation.clone() };
                drop(sharers);
                self.set_allocation(key, Some(renamed));
            }
        }
    }

    fn claim_all(&mut self, claims: Vec<&Claim>, context: RequestContext) -> Vec<Outcome> {
        self.rename_sharing_keys(&claims);
        let asks = |claim: &Claim| {
            claim.spec.iter().flat_map(|spec| &spec.addresses).any(|it| it.requested().is_some())
        };
        // Addresses in use are secured before any is requested, and requested ones before any is chosen.
        let mut order: Vec<_> = (0..claims.len()).collect();
        order.sort_by_key(|index| {
            let claim = claims[*index];
            (
                claim.pins.is_empty(),
                claim.published_grants.is_empty(),
                claim.published.is_empty(),
                !asks(claim),
            )
        });
        let mut outcomes = vec![Outcome::default(); claims.len()];
        // An entry may need what a later one gives up, and a later one may evict it.
        for pass in 0..3 {
            for index in order.iter().copied() {
                let is_evicted = self.evicted.remove(&claims[index].key);
                if is_evicted || pass == 0 || (pass == 1 && !outcomes[index].refusals.is_empty()) {
                    outcomes[index] = self.claim(claims[index], context);
                }
            }
        }
        outcomes
    }

    /// Serves the entries of `lbmanager.yaml`, and returns those that it cannot serve as written.
    pub fn configure(&mut self, specs: &[Spec], context: RequestContext) -> Vec<(Name, Refusal)> {
        let owner = OwnerId::config();
        let listed: HashSet<_> = specs.iter().map(|spec| &spec.name).collect();
        for key in self.keys_of(&owner, |key, _| !listed.contains(&key.name)) {
            self.set_allocation(&key, None);
        }
        let claim = |spec: &Spec| {
            let key = EntryKey { owner: owner.clone(), name: spec.name.clone() };
            let published = self.allocations.get(&key).map(Allocation::addresses).unwrap_or_default();
            Claim { published, ..Claim::new(key, Some(spec.clone().into()), Origin::Set) }
        };
        let claims: Vec<_> = specs.iter().map(claim).collect();
        let outcomes = self.claim_all(claims.iter().collect(), context);
        let refused = |(spec, outcome): (&Spec, Outcome)| {
            Some((spec.name.clone(), outcome.refusals.into_iter().next()?))
        };
        specs.iter().zip(outcomes).filter_map(refused).collect()
    }

    pub fn export_set(&self, owner: &OwnerId) -> v1::OwnerSet {
        let contact = self.owner_state(owner);
        let nodes =
            self.nodes.get(owner).into_iter().flat_map(|nodes| nodes.iter()).map(Into::into).collect();
        let allocations =
            self.allocations_of(owner).filter(|(_, allocation)| allocation.origin != Origin::Written);
        v1::OwnerSet {
            owner: Some(v1::OwnerState { nodes, ..contact.message(owner) }),
            allocations: allocations.map(|(key, allocation)| allocation.message(key)).collect(),
            occupied: self.occupied.get(owner).map(|occupied| occupied.as_ref().into()),
        }
    }

    /// Replaces owners' sets with a peer's copies, where those are newer.
    pub fn copy_sets(&mut self, sets: Vec<v1::OwnerSet>) -> Result<(), Invalid> {
        let mut copies = Vec::new();
        for set in sets {
            let state = set.owner.unwrap_or_default();
            let (owner, contact) = OwnerState::parse(&state)?;
            let ours = self.owner_state(&owner).cluster;
            let is_anothers = !ours.is_empty() && !contact.cluster.is_empty() && ours != contact.cluster;
            if is_anothers || owner.is_builtin() || contact.generation <= self.generation(&owner) {
                continue;
            }
            for allocation in set.allocations.into_iter().filter(|allocation| allocation.owner == state.id) {
                let (key, mut theirs) = Allocation::parse(allocation)?;
                // A peer that was told "keep as stored" may never have had the spec.
                let ours = self.allocations.get(&key).filter(|ours| ours.uid == theirs.uid);
                theirs.spec = theirs.spec.or_else(|| ours?.spec.clone());
                copies.push((key, theirs));
            }
            for key in self.keys_of(&owner, |_, allocation| allocation.origin != Origin::Written) {
                self.set_allocation(&key, None);
            }
            self.nodes.set(&owner, Some(Vec::<Node>::try_from(v1::NodeSet { nodes: state.nodes })?.into()));
            self.set_occupied(&owner, set.occupied.unwrap_or_default().try_into()?);
            self.owners.set(&owner, Some(contact));
        }
        // Last, since an address may have passed from one of these owners to another.
        for (key, allocation) in copies {
            self.adopt(&key, allocation);
        }
        Ok(())
    }

    /// Marks an owner's set as changed by an administrator, so that peers that were away copy it.
    fn bump_generation(&mut self, owner: &OwnerId, context: RequestContext) {
        let generation = context.now.max(self.generation(owner).saturating_add(1));
        self.owners.set(owner, Some(OwnerState { generation, ..self.owner_state(owner) }));
    }

    /// Forgets all about an owner but its generation.
    pub(crate) fn forget_owner(&mut self, owner: &OwnerId, context: RequestContext) {
        self.set_nodes(owner, Vec::new(), context);
        self.nodes.set(owner, None);
        self.set_occupied(owner, OccupiedAddresses::default());
        self.awaited.remove(owner);
        self.waiting.retain(|key, _| key.owner != *owner);
        self.pending.retain(|key, _| key.owner != *owner);
        self.owners
            .set(owner, Some(OwnerState { generation: self.generation(owner), ..OwnerState::default() }));
        self.bump_generation(owner, context);
    }

    fn check_known(&self, owner: &OwnerId) -> Result<(), Error> {
        if owner.is_builtin() {
            let remedy = "use `lbctl delete`, or edit lbmanager.yaml";
            return Err(Error::Refused(format!(
                "the owner {owner} cannot be purged or transferred: {remedy}"
            )));
        }
        if !self.owners.contains_key(owner) && self.allocations_of(owner).next().is_none() {
            return Err(Error::NotFound(format!("there is no owner {owner}: see `lbctl owner list`")));
        }
        Ok(())
    }

    pub fn purge(
        &mut self,
        owner: &OwnerId,
        only_inherited: bool,
        context: RequestContext,
    ) -> Result<Vec<Name>, Error> {
        self.check_known(owner)?;
        let keys =
            self.keys_of(owner, |_, allocation| !only_inherited || allocation.origin == Origin::Inherited);
        for key in &keys {
            self.set_allocation(key, None);
        }
        if only_inherited {
            self.bump_generation(owner, context);
        } else {
            self.erase_entries_of(owner, context);
            self.forget_owner(owner, context);
            self.forget_cluster_name(owner, context);
        }
        Ok(keys.into_iter().map(|key| key.name).collect())
    }

    /// Reserves one owner's addresses for another's entries of the same names. They carry traffic meanwhile only if
    /// the two have nodes in common: in another cluster the old node ports would lead to other Services.
    pub fn transfer(
        &mut self,
        from: &OwnerId,
        to: &OwnerId,
        context: RequestContext,
    ) -> Result<Vec<Name>, Error> {
        self.check_known(from)?;
        if to.is_builtin() || to == from {
            return Err(Error::Refused(format!(
                "nothing can be transferred from {from} to {to}: name another cluster's owner"
            )));
        }
        let nodes = |owner| self.nodes.get(owner).map_or(&[][..], |nodes| nodes);
        let same_cluster = nodes(from).iter().any(|node| nodes(to).iter().any(|other| node.is_same(other)));
        let keys = self.keys_of(from, |_, allocation| allocation.origin != Origin::Written);
        for key in &keys {
            let new_key = EntryKey { owner: to.clone(), name: key.name.clone() };
            if self.allocations.contains_key(&new_key) {
                return Err(Error::Refused(format!(
                    "{new_key} has an address already: delete it, transfer, and create it again"
                )));
            }
            let inherited = self.allocations.get(key).cloned().map(|old| Allocation {
                uid: String::new(),
                spec: old.spec.filter(|_| same_cluster),
                grants: old.grants,
                origin: Origin::Inherited,
            });
            self.set_allocation(key, None);
            self.set_allocation(&new_key, inherited);
        }
        self.forget_owner(from, context);
        self.bump_generation(to, context);
        Ok(keys.into_iter().map(|key| key.name).collect())
    }
}
