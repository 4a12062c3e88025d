//! New Services that ask for something that only one can have, filed so that a burst need not compare every pair.

use std::{collections::BTreeMap, net::IpAddr};

use pontoon_proto::{Name, Spec};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Address(IpAddr),
    SharingKey(String),
}

/// By claim, and then in the order of their arrival.
#[derive(Default)]
pub(super) struct Contenders(BTreeMap<(Claim, u64), Name>);

impl Contenders {
    pub fn enter(&mut self, name: &Name, arrival: u64, spec: &Spec) {
        self.0.extend(claims(spec).map(|claim| ((claim, arrival), name.clone())));
    }

    pub fn withdraw(&mut self, arrival: u64, spec: &Spec) {
        claims(spec).for_each(|claim| drop(self.0.remove(&(claim, arrival))));
    }

    /// Those that came earlier, and name one of the same addresses or the same sharing key.
    pub fn ahead_of(&self, arrival: u64, spec: &Spec) -> impl Iterator<Item = &Name> {
        let earlier = move |claim: Claim| self.0.range((claim.clone(), 0)..(claim, arrival));
        claims(spec).flat_map(earlier).map(|(_, name)| name)
    }
}

fn claims(spec: &Spec) -> impl Iterator<Item = Claim> {
    let addresses = spec.addresses.iter().filter_map(|wish| wish.requested());
    addresses.map(Claim::Address).chain(spec.sharing_key.clone().map(Claim::SharingKey))
}

/// Whether two Services ask for something that only one can have.
pub(super) fn are_rivals(one: &Spec, other: &Spec) -> bool {
    if one.sharing_key.is_some() && one.sharing_key == other.sharing_key {
        let ports =
            |spec: &Spec| Vec::from_iter(spec.listeners.iter().map(|each| (each.protocol, each.port)));
        let taken = ports(other);
        return ports(one).iter().any(|port| taken.contains(port));
    }
    one.addresses.iter().any(|wish| wish.requested().is_some() && other.addresses.contains(wish))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::services::fixtures::{scope, service};

    fn spec(address: &str, key: &str, port: u16) -> Spec {
        let annotations = json!({"lb.pontoon/ips": address, "lb.pontoon/sharing-key": key});
        let ports = json!([{"port": port, "nodePort": 30000}]);
        let service = service(json!({"metadata": {"annotations": annotations}, "spec": {"ports": ports}}));
        let observed = scope().observe(&service).unwrap();
        observed.wanted().unwrap().spec.clone()
    }

    #[test]
    fn rivals_want_one_address_without_sharing_it_or_one_port_of_a_shared_address() {
        assert!(are_rivals(&spec("192.0.2.1", "", 80), &spec("192.0.2.1", "", 81)));
        assert!(are_rivals(&spec("", "a", 80), &spec("", "a", 80)));
        assert!(!are_rivals(&spec("192.0.2.1", "a", 80), &spec("192.0.2.1", "a", 81)));
        assert!(!are_rivals(&spec("", "", 80), &spec("", "", 80)));
    }

    #[test]
    fn only_earlier_services_with_the_same_address_or_key_are_ahead_until_they_withdraw() {
        let arrivals = [
            ("address", spec("192.0.2.1", "", 80)),
            ("key", spec("", "a", 80)),
            ("other", spec("192.0.2.2", "b", 80)),
            ("plain", spec("", "", 80)),
            ("both", spec("192.0.2.1", "a", 80)),
            ("later", spec("192.0.2.1", "a", 80)),
        ];
        let mut contenders = Contenders::default();
        for ((name, spec), arrival) in arrivals.iter().zip(0..) {
            contenders.enter(&name.parse().unwrap(), arrival, spec);
        }
        let ahead = |contenders: &Contenders| {
            Vec::from_iter(contenders.ahead_of(4, &arrivals[4].1).map(ToString::to_string))
        };
        assert_eq!(ahead(&contenders), ["address", "key"]);
        contenders.withdraw(0, &arrivals[0].1);
        assert_eq!(ahead(&contenders), ["key"]);
    }
}
