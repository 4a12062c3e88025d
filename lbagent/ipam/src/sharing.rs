//! Whether an entry may use an address together with the entries that are there already.

use std::collections::HashSet;
use std::net::IpAddr;

use pontoon_proto::{Family, Grant, Listener, OwnerId, Reason, Refusal, Spec};

use crate::policy::refusal;
use crate::{Allocation, Allocator, EntryKey};

/// An entry at an address, or one that would be.
#[derive(Clone, Copy)]
pub struct AddressUser<'a> {
    pub key: &'a EntryKey,
    pub spec: Option<&'a Spec>,
}

/// An entry's existing tie to an address, which decides whose consent it needs.
#[derive(Clone, Copy)]
pub enum Tie {
    None,
    /// Users have been told that it is there.
    Published,
    /// It is served there, and its sharing key has changed.
    KeyChanged,
    /// It is served there already, with the same sharing key.
    Served,
}

impl<'a> AddressUser<'a> {
    fn sharing_key(self) -> Option<&'a String> {
        self.spec?.sharing_key.as_ref()
    }

    /// Whether this entry has agreed to share its address with the other.
    fn shares_with(self, other: AddressUser) -> bool {
        let same_key = self.sharing_key().is_some() && self.sharing_key() == other.sharing_key();
        let is_shared =
            self.spec.is_some_and(|spec| spec.share_with.iter().any(|owner| owner.matches(&other.key.owner)));
        is_shared || (same_key && self.key.owner == other.key.owner)
    }

    /// That of its Service.
    fn namespace(self) -> Option<&'a str> {
        Some(self.key.name.as_str().split_once('/')?.0)
    }

    /// Whether it admits the other's namespace. `None` if the question does not arise, or if it lists none.
    fn admits_namespace_of(self, other: AddressUser) -> Option<bool> {
        let (listed, namespace) = (&self.spec?.share_with_namespaces, other.namespace()?);
        let applies =
            self.key.owner == other.key.owner && self.namespace() != Some(namespace) && !listed.is_empty();
        applies.then(|| listed.iter().any(|listed| listed == "*" || listed == namespace))
    }

    fn clash(self, other: AddressUser) -> Option<&'a Listener> {
        let taken: HashSet<_> = other.spec?.listeners.iter().map(|port| (port.protocol, port.port)).collect();
        self.spec?.listeners.iter().find(|port| taken.contains(&(port.protocol, port.port)))
    }

    /// How the other is named to this one. One cluster does not learn another's names.
    fn describe(self, other: AddressUser) -> String {
        if self.key.owner == other.key.owner {
            other.key.name.to_string()
        } else if self.key.owner.is_builtin()
            || other.key.owner.is_builtin()
            || self.key.owner.scope() == other.key.owner.scope()
        {
            other.key.to_string()
        } else {
            "a load balancer of another owner".into()
        }
    }

    fn taken(self, other: AddressUser, address: IpAddr) -> Refusal {
        let remedy = match self.namespace().filter(|own| other.namespace().is_some_and(|its| its != *own)) {
            _ if self.key.owner != other.key.owner => "have an administrator share it with shareWith".into(),
            Some(own) => format!("annotate that Service with lb.pontoon/share-with-namespaces: {own}"),
            None => "give both the same sharing key".into(),
        };
        let message =
            format!("{address} is taken by {}: choose another address, or {remedy}", self.describe(other));
        refusal(Family::of(address), Reason::AddressTaken, message)
    }

    fn check_ports(self, other: AddressUser, address: IpAddr) -> Result<(), Refusal> {
        let Some(Listener { port, protocol, .. }) = self.clash(other) else { return Ok(()) };
        let message = format!(
            "port {port}/{protocol} of {address} is taken by {}: choose another port or address",
            self.describe(other)
        );
        Err(refusal(Family::of(address), Reason::PortClash, message))
    }
}

impl Allocator {
    /// Those at an address apart from `key`, with the serials of their grants.
    pub(crate) fn others_at(&self, address: IpAddr, key: &EntryKey) -> Vec<(AddressUser<'_>, u64)> {
        let keys = self.index.by_address.get(&address).into_iter().flatten().filter(|other| *other != key);
        keys.filter_map(|key| {
            let allocation = self.allocations.get(key)?;
            Some((
                AddressUser { key, spec: allocation.spec.as_deref() },
                allocation.grant(Family::of(address))?.serial,
            ))
        })
        .collect()
    }

    pub(crate) fn is_shared_with(&self, user: AddressUser, address: IpAddr) -> bool {
        let others = self.others_at(address, user.key);
        // Every list must have the namespace, so that a Service which was let in cannot let others in.
        let lists = others.iter().filter_map(|(other, _)| other.admits_namespace_of(user));
        others.iter().any(|(other, _)| other.shares_with(user)) || lists.min().unwrap_or(false)
    }

    /// The Services of other namespaces that have the entry's sharing key. Each side must admit the other, or any
    /// Service could draw others to its address by guessing their key.
    pub(crate) fn sharers_in_other_namespaces<'a>(
        &'a self,
        key: &'a EntryKey,
        spec: &'a Spec,
    ) -> impl Iterator<Item = &'a EntryKey> {
        let user = AddressUser { key, spec: Some(spec) };
        let plain_key = |user: AddressUser<'a>| Some(user.sharing_key()?.split_once('/')?.1);
        let candidates = (!spec.share_with_namespaces.is_empty()).then(|| self.allocations_of(&key.owner));
        candidates.into_iter().flatten().filter_map(move |(key, allocation)| {
            let other = AddressUser { key, spec: allocation.spec.as_deref() };
            let agree = user.admits_namespace_of(other)? && other.admits_namespace_of(user)?;
            (agree && plain_key(user)? == plain_key(other)?).then_some(key)
        })
    }

    pub(crate) fn check_sharing(&self, user: AddressUser, address: IpAddr, tie: Tie) -> Result<(), Refusal> {
        let others = self.others_at(address, user.key);
        let needs_consent = |other: AddressUser| match tie {
            Tie::Served => false,
            // Only a controller writes a status, so entries that arrive with one address have shared it before.
            Tie::Published if user.key.owner == other.key.owner => false,
            Tie::KeyChanged if user.key.owner == other.key.owner && other.spec.is_none() => false,
            // An administrator's entry may return to the address that it has shared with others.
            Tie::Published | Tie::KeyChanged | Tie::None => {
                !(user.key.owner.is_builtin() && user.shares_with(other))
            }
        };
        if let Some((other, _)) = others.iter().find(|(other, _)| needs_consent(*other))
            && !self.is_shared_with(user, address)
        {
            return Err(user.taken(*other, address));
        }
        others.iter().try_for_each(|(other, _)| user.check_ports(*other, address))
    }

    /// Makes room for a grant of another agent's. An entry that is in its way with an older grant was released
    /// while this agent was away, and is evicted.
    pub(crate) fn make_room_for(
        &mut self,
        user: AddressUser,
        grant: &Grant,
        scoped: bool,
    ) -> Result<(), Refusal> {
        let address = grant.address;
        let is_served_there = self.index.by_address.get(&address).is_some_and(|keys| keys.contains(user.key));
        let is_shared = self.is_shared_with(user, address);
        if !is_served_there {
            self.policy.check_network(address)?;
            if scoped && !is_shared {
                self.policy.check_permitted(&user.key.owner, scoped, address)?;
            }
        }
        let mut stale = Vec::new();
        for (other, serial) in self.others_at(address, user.key) {
            let is_same_grant = serial == grant.serial
                && !grant.is_provisional()
                && (!scoped || other.key.owner == user.key.owner);
            let agreed = is_served_there || is_same_grant || is_shared || user.shares_with(other);
            let result =
                if agreed { user.check_ports(other, address) } else { Err(user.taken(other, address)) };
            match result {
                Ok(()) => {}
                Err(_)
                    if serial < grant.serial && !is_served_there && other.key.owner != OwnerId::config() =>
                {
                    stale.push(other.key.clone());
                }
                Err(refusal) => return Err(refusal),
            }
        }
        for key in stale {
            let rest = self.allocations.get(&key).map(|allocation| Allocation {
                grants: allocation.grants.iter().filter(|grant| grant.address != address).cloned().collect(),
                ..allocation.clone()
            });
            self.set_allocation(&key, rest);
            self.evicted.insert(key);
        }
        Ok(())
    }

    /// Takes over a peer's allocation, as far as no newer grant stands in its way.
    pub(crate) fn adopt(&mut self, key: &EntryKey, mut allocation: Allocation) -> Option<Refusal> {
        let (spec, mut refused) = (allocation.spec.clone(), None);
        allocation.grants.retain(|grant| {
            let result = self.make_room_for(AddressUser { key, spec: spec.as_deref() }, grant, false);
            result.map_err(|refusal| refused = Some(refusal)).is_ok()
        });
        self.set_allocation(key, Some(allocation));
        refused
    }
}
