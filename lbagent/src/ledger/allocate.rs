//! Choosing an address for an entry that names none.

use std::net::IpAddr;

use pontoon_proto::{AddressRange, Family, Reason, Refusal, Spec};

use super::policy::refusal;
use super::{Key, Ledger};

impl Ledger {
    /// The address of those who have the entry's sharing key.
    pub(super) fn shared_address(&self, key: &Key, spec: &Spec, family: Family) -> Option<IpAddr> {
        let sharers = self.index.sharers.get(&(key.owner.clone(), spec.sharing_key.clone()?))?;
        let grants = sharers
            .iter()
            .filter(|other| *other != key)
            .filter_map(|other| self.holdings.get(other)?.grant(family));
        let in_pool = |address| {
            spec.pool.as_ref().is_none_or(|pool| self.policy.check_pool(&key.owner, pool, address).is_ok())
        };
        grants.map(|grant| grant.address).find(|address| in_pool(*address))
    }

    /// Lets [`Self::free_address`] find one that has just been given up.
    pub(super) fn search_again_from(&mut self, freed: IpAddr) {
        let ranges = self.policy.pools.iter().flat_map(|pool| &pool.addresses);
        for range in ranges.filter(|range| range.contains(freed)) {
            let offset = AddressRange::number(freed) - AddressRange::number(range.first());
            self.index.searched.entry(range.first()).and_modify(|searched| *searched = offset.min(*searched));
        }
    }

    /// The lowest free address that this agent is home to, in the first of these pools that has one.
    pub(super) fn free_address(&mut self, pools: &[usize], family: Family) -> Result<IpAddr, Refusal> {
        let policy = &self.policy;
        let ranges = pools.iter().flat_map(|place| &policy.pools[*place].addresses);
        for range in ranges.filter(|range| range.family() == family) {
            let offset = self.index.searched.entry(range.first()).or_default();
            while let Some(address) = range.nth(*offset) {
                let taken = self.index.tenants.contains_key(&address) || policy.reserved.contains(&address);
                if !taken && policy.is_home(address) {
                    return Ok(address);
                }
                *offset += 1;
            }
        }
        let names: Vec<_> = pools.iter().map(|place| policy.pools[*place].name.as_str()).collect();
        let or_start = if policy.members.is_empty() {
            ""
        } else {
            ", or start any agent that is down, which has a share"
        };
        let message = format!(
            "pool {} is exhausted: free an {family} address, or add more in lbmanager.yaml{or_start}",
            names.join(" and pool ")
        );
        Err(refusal(family, Reason::PoolExhausted, message))
    }
}
