//! Decides which address a Service, or any other entry, gets.
//!
//! For each family it gets the first of these that applies:
//!
//! 1. the address that another agent has granted it (a pin);
//! 2. the address that it requests;
//! 3. the address that it has published, for which it waits if it cannot have it now;
//! 4. the address that it already has here;
//! 5. the address of the entries with its sharing key;
//! 6. a free address from the pools that `declared.rs` finds, in the order of `free_addresses.rs`.

use std::net::IpAddr;

use pontoon_proto::{AddressRequest, Family, Grant, OwnerId, Reason, Refusal, Spec};

use crate::allocator::Allocator;
use crate::declared::Candidates;
use crate::policy::refusal;
use crate::request::{Claim, RequestContext};
use crate::sharing::Tie;
use crate::stored::{EntryKey, RecoveryState};

/// Every agent grants the addresses in its own `lbmanager.yaml`, and all must agree on the serial.
const FILE_SERIAL: u64 = 1;

impl Allocator {
    pub(crate) fn choose_address(
        &mut self,
        claim: &Claim,
        spec: &Spec,
        wanted: AddressRequest,
        context: RequestContext,
    ) -> Result<Grant, Refusal> {
        let family = wanted.family();
        let fits = |pin: &&Grant| {
            pin.family() == family
                && wanted.requested().is_none_or(|address| address == pin.address)
                && (!spec.internal || self.policy.is_internal(pin.address))
        };
        if let Some(pin) =
            claim.pins.iter().find(fits).filter(|pin| self.policy.is_authentic(&claim.key, &claim.uid, pin))
        {
            return self.make_room_for(claim.user(), pin, context.scoped).map(|()| pin.clone());
        }
        if let Some(address) = wanted.requested() {
            self.check_pool(claim, spec, address)?;
            return self.grant_address(claim, address, context);
        }
        let mut lost = None;
        let mut known = Vec::from_iter(claim.published(family));
        known.extend(self.held(claim, family).map(|grant| grant.address));
        known.dedup();
        for address in known {
            if self.check_pool(claim, spec, address).is_err()
                || self.is_no_longer_internal(claim, spec, address)
                || self.has_left(claim, spec, address)
            {
                continue;
            }
            match self.grant_address(claim, address, context) {
                Ok(grant) => return Ok(grant),
                Err(refusal) if self.is_leaving(claim, spec, address, refusal.reason) => {}
                // Clients use a published address, so the entry waits for it and takes no new one.
                Err(refusal) if claim.published.contains(&address) => lost = Some(refusal),
                // Another agent or an edit of the ports can settle these, with no need for a new address.
                Err(refusal) if matches!(refusal.reason, Reason::NotHome | Reason::PortClash) => {
                    return Err(refusal);
                }
                Err(_) => {}
            }
        }
        lost.map_or_else(|| self.choose_new_address(claim, spec, family, context), Err)
    }

    /// Whether the entry's user has removed the sharing key by which it was at this address.
    fn is_leaving(&self, claim: &Claim, spec: &Spec, address: IpAddr, reason: Reason) -> bool {
        reason == Reason::AddressTaken && spec.sharing_key.is_none() && self.is_in_use(claim, address)
    }

    /// Whether it has left this shared address already, and its owner has yet to publish the new one.
    fn has_left(&self, claim: &Claim, spec: &Spec, address: IpAddr) -> bool {
        let published = claim.published_grants.iter().find(|grant| grant.address == address);
        let has_moved = published.zip(self.held(claim, Family::of(address)));
        has_moved.is_some_and(|(old, new)| new.address != address && new.serial > old.serial)
            && spec.sharing_key.is_none()
            && !self.others_at(address, &claim.key).is_empty()
            && !self.is_shared_with(claim.user(), address)
    }

    fn is_no_longer_internal(&self, claim: &Claim, spec: &Spec, address: IpAddr) -> bool {
        let was_internal = self.stored_spec(claim).is_some_and(|old| old.internal);
        was_internal && !spec.internal && spec.pool.is_none() && self.policy.is_internal(address)
    }

    /// Only an address that is published and served has users who would miss it.
    fn is_in_use(&self, claim: &Claim, address: IpAddr) -> bool {
        claim.published.contains(&address) && self.holds(claim, address) && self.stored_spec(claim).is_some()
    }

    /// An address must be in the pool when the entry first names that pool. Editing the pool later takes nothing away.
    fn check_pool(&self, claim: &Claim, spec: &Spec, address: IpAddr) -> Result<(), Refusal> {
        let family = Family::of(address);
        if spec.internal && !self.policy.is_internal(address) {
            let message =
                format!("{address} is not on the nodes' network, and so not internal: choose another");
            return Err(refusal(family, Reason::NotPermitted, message));
        }
        let bound_before = match self.stored(claim, family) {
            Some(grant) => {
                grant.address == address && self.stored_spec(claim).is_none_or(|old| old.pool == spec.pool)
            }
            None => claim.published(family) == Some(address),
        };
        if bound_before { Ok(()) } else { self.policy.check_pool(&claim.key.owner, spec, address) }
    }

    /// An address for an entry that has none: its sharing key's, or a free one.
    fn choose_new_address(
        &mut self,
        claim: &Claim,
        spec: &Spec,
        family: Family,
        context: RequestContext,
    ) -> Result<Grant, Refusal> {
        let shared = self.shared_address(&claim.key, spec, family);
        let candidates = match shared {
            Some(_) => Candidates::default(),
            None => self.candidates(&claim.key.owner, context.scoped, spec, family)?,
        };
        if !claim.allocate {
            return Err(refusal(family, Reason::NotAsked, "no address has been chosen yet".into()));
        }
        let address = shared.map_or_else(|| self.free_address(&candidates, family), Ok)?;
        self.grant_address(claim, address, context)
    }

    /// Gives the entry this very address, or leaves it there.
    pub(crate) fn grant_address(
        &mut self,
        claim: &Claim,
        address: IpAddr,
        context: RequestContext,
    ) -> Result<Grant, Refusal> {
        let (family, user) = (Family::of(address), claim.user());
        let (may_grant, published) =
            (self.may_grant(claim, address), claim.published(family) == Some(address));
        if let Some(grant) = self.held(claim, family).filter(|grant| grant.address == address) {
            let same_key = |old: &Spec| user.spec.is_none_or(|new| old.sharing_key == new.sharing_key);
            let is_alone = claim.spec.as_ref().is_some_and(|spec| spec.sharing_key.is_none());
            let tie = match self.stored_spec(claim).map(same_key) {
                // It may have been deleted and made anew, and then has no part in what its namesake shared.
                _ if is_alone && !published => Tie::None,
                Some(true) => Tie::Served,
                Some(false) => Tie::KeyChanged,
                None => Tie::Published,
            };
            self.check_sharing(user, address, tie)?;
            let confirm = grant.is_provisional() && may_grant && self.disagreement.is_none();
            return Ok(match grant.serial {
                _ if confirm => self.new_grant(claim, address, context),
                0 => grant.clone(),
                // Signed afresh, since the CA may have been replaced.
                serial => self.policy.grant(&claim.key, &claim.uid, address, serial),
            });
        }
        if self.is_node_of(&claim.key.owner, address) {
            let message = format!("{address} is the address of a Node: choose another");
            return Err(refusal(family, Reason::Reserved, message));
        }
        self.check_predecessor(claim, address)?;
        if !self.is_shared_with(user, address) {
            self.policy.check_permitted(&claim.key.owner, context.scoped, address)?;
        }
        // The entries that have the address here may have been deleted, which only its home would know.
        self.check_sharing(user, address, if published { Tie::Published } else { Tie::None }).map_err(
            |refusal| if published && !may_grant { self.policy.not_home(address) } else { refusal },
        )?;
        // The egress address is ours whether or not it is a VIP.
        let is_first_use = self.entries_at(address).is_empty() && !self.policy.reserved.contains(&address);
        if is_first_use {
            self.check_unused(&claim.key.owner, address, published)?;
        }
        let grant = match self.not_granting() {
            _ if claim.key.owner == OwnerId::config() => Ok(self.new_grant(claim, address, context)),
            // Confirming a published address gives nothing out, so even a recovering agent does it.
            _ if published && may_grant && self.disagreement.is_none() => {
                Ok(self.new_grant(claim, address, context))
            }
            // Serial 0 is provisional: the address serves until its home agent confirms it.
            _ if published => Ok(Grant { address, serial: 0, proof: Vec::new() }),
            _ if !may_grant => Err(self.policy.not_home(address)),
            Some(cause) if !self.is_administrators(claim, address) => {
                Err(refusal(family, Reason::Recovering, cause))
            }
            _ => Ok(self.new_grant(claim, address, context)),
        }?;
        self.newly_used.extend(is_first_use.then_some(address));
        Ok(grant)
    }

    /// A cluster that comes back under another owner must not be renumbered, nor take what is not its own.
    fn check_predecessor(&self, claim: &Claim, address: IpAddr) -> Result<(), Refusal> {
        let same = |key: &&EntryKey| {
            key.name == claim.key.name && self.allocations.get(key).is_some_and(|held| held.uid == claim.uid)
        };
        let others = self.others_at(address, &claim.key);
        let Some(old) =
            others.iter().map(|(other, _)| other.key).find(same).filter(|_| !claim.uid.is_empty())
        else {
            return Ok(());
        };
        let (old, new) = (&old.owner, &claim.key.owner);
        let message = format!(
            "{address} still belongs to the owner {old}, so changes wait: run `lbctl owner transfer {old} {new}`"
        );
        Err(refusal(Family::of(address), Reason::AwaitsTransfer, message))
    }

    /// An address outside the pools that an administrator names, such as the API server's. It cannot wait for a
    /// recovery to end: without it no controller can say what it has published.
    fn is_administrators(&self, claim: &Claim, address: IpAddr) -> bool {
        claim.key.owner.is_builtin() && !self.policy.pools.iter().any(|pool| pool.contains(address))
    }

    fn new_grant(&self, claim: &Claim, address: IpAddr, context: RequestContext) -> Grant {
        let shared_serial = self.others_at(address, &claim.key).iter().map(|(_, serial)| *serial).max();
        let serial = match shared_serial.filter(|serial| *serial > 0) {
            Some(serial) => serial,
            None if claim.key.owner == OwnerId::config() => FILE_SERIAL,
            // The clock keeps serials rising across a lost store.
            None => context.now.max(self.meta.last_serial.saturating_add(1)),
        };
        self.policy.grant(&claim.key, &claim.uid, address, serial)
    }

    /// The address of those who have the entry's sharing key.
    fn shared_address(&self, key: &EntryKey, spec: &Spec, family: Family) -> Option<IpAddr> {
        let sharers = self.index.by_sharing_key.get(&(key.owner.clone(), spec.sharing_key.clone()?));
        let grants = (sharers.into_iter().flatten())
            .chain(self.sharers_in_other_namespaces(key, spec))
            .filter(|other| *other != key)
            .filter_map(|other| self.allocations.get(other)?.grant(family));
        let in_pool = |address| match spec.pool {
            Some(_) => self.policy.check_pool(&key.owner, spec, address).is_ok(),
            None => self.policy.is_internal(address) == spec.internal,
        };
        grants.map(|grant| grant.address).find(|address| in_pool(*address))
    }

    pub(crate) fn stored_spec(&self, claim: &Claim) -> Option<&Spec> {
        self.allocations.get(&claim.key)?.spec.as_deref()
    }

    pub(crate) fn stored(&self, claim: &Claim, family: Family) -> Option<&Grant> {
        self.allocations.get(&claim.key)?.grant(family)
    }

    pub(crate) fn holds(&self, claim: &Claim, address: IpAddr) -> bool {
        self.stored(claim, Family::of(address)).is_some_and(|grant| grant.address == address)
    }

    /// The stored grant, unless it may have ended: at its home while we were away, or here since our backup.
    fn held(&self, claim: &Claim, family: Family) -> Option<&Grant> {
        let is_current = self.recovery_state() != RecoveryState::Lost;
        let certain = |address| {
            (is_current && self.may_grant(claim, address)) || claim.published(family) == Some(address)
        };
        let stored = self.stored(claim, family);
        stored.filter(|grant| certain(grant.address) && !self.is_node_of(&claim.key.owner, grant.address))
    }

    fn may_grant(&self, claim: &Claim, address: IpAddr) -> bool {
        claim.dry_run || claim.key.owner == OwnerId::config() || self.policy.is_home(address)
    }
}
