//! A ledger with a small network, driven through the same messages as a real one.

mod addresses;
mod administration;
mod group;
mod memory;
mod properties;

use std::net::IpAddr;

use pontoon_proto::{Backends, Check, Listener, Outcome, OwnerId, Protocol, Reason, Spec, Wish, v1};
use ring::hmac;

use super::*;
use crate::config::Pool;

pub const ADMIN: Request = Request { scoped: false, now: 1_700_000_000_000_000 };
const SCOPED: Request = Request { scoped: true, ..ADMIN };

pub fn ip(last: u8) -> IpAddr {
    [192, 0, 2, last].into()
}

pub fn owner(id: &str) -> OwnerId {
    id.parse().unwrap()
}

pub fn key(id: &str, name: &str) -> Key {
    Key { owner: owner(id), name: name.parse().unwrap() }
}

fn pool(name: &str, ranges: &[&str], auto: bool, owners: &[&str]) -> Pool {
    Pool {
        name: name.parse().unwrap(),
        addresses: ranges.iter().map(|range| range.parse().unwrap()).collect(),
        auto,
        owners: owners.iter().map(|owner| owner.parse().unwrap()).collect(),
    }
}

/// The router is .1 and the egress address .2.
pub fn policy(place: usize, agents: usize) -> Policy {
    Policy {
        outside: vec!["192.0.2.2/24".parse().unwrap(), "2001:db8::2/64".parse().unwrap()],
        reserved: vec![ip(1), ip(2)],
        pools: vec![
            pool("default", &["192.0.2.10-192.0.2.15", "2001:db8::10/124"], true, &[]),
            pool("spare", &["192.0.2.20"], false, &[]),
            pool("staging", &["192.0.2.30"], true, &["staging/*"]),
        ],
        backend_networks: vec!["198.51.100.0/24".parse().unwrap()],
        members: (1..=agents).filter(|_| agents > 1).map(|number| format!("lb{number}")).collect(),
        place,
        secret: hmac::Key::new(hmac::HMAC_SHA256, b"shared by the group"),
    }
}

pub fn member(place: usize, agents: usize) -> Ledger {
    let meta = Meta { standing: Standing::Complete, ..Meta::default() };
    Ledger::new(policy(place, agents), Changes { meta: Some(meta), ..Changes::default() })
}

pub fn spec(name: &str, port: u16) -> Spec {
    let listener = Listener {
        protocol: Protocol::Tcp,
        port,
        backends: Backends::Nodes(30_000),
        check: Check::KubeProxy,
    };
    Spec { listeners: vec![listener], ..Spec::new(name.parse().unwrap()) }
}

pub fn asking(address: IpAddr, spec: Spec) -> Spec {
    Spec { addresses: vec![Wish::Exactly(address)], ..spec }
}

fn sharing(key: &str, spec: Spec) -> Spec {
    Spec { sharing_key: Some(key.into()), ..spec }
}

fn pooled(pool: &str, spec: Spec) -> Spec {
    Spec { pool: Some(pool.parse().unwrap()), ..spec }
}

pub fn entry(spec: &Spec, published: &[IpAddr]) -> v1::Entry {
    v1::Entry {
        name: spec.name.to_string(),
        uid: "uid".into(),
        spec: Some(spec.into()),
        published: published.iter().map(IpAddr::to_string).collect(),
        ..v1::Entry::default()
    }
}

/// An outcome's addresses, and why it was refused.
type Brief = (Vec<IpAddr>, Option<Reason>);

fn brief(outcome: &Outcome) -> Brief {
    (
        outcome.grants.iter().map(|grant| grant.address).collect(),
        outcome.refusals.first().map(|refusal| refusal.reason),
    )
}

fn given(last: u8) -> Brief {
    (vec![ip(last)], None)
}

fn refused(reason: Reason) -> Brief {
    (Vec::new(), Some(reason))
}

impl Ledger {
    pub fn send(&mut self, id: &str, update: v1::Update, request: Request) -> Vec<Outcome> {
        self.keep();
        let generation = update.generation.max(self.generation(&owner(id)) + 1);
        self.update(&Update::parse(owner(id), v1::Update { generation, ..update }).unwrap(), request)
    }

    fn offer(&mut self, id: &str, entry: v1::Entry, request: Request) -> Outcome {
        self.send(id, v1::Update { entries: vec![entry], allocate: true, ..v1::Update::default() }, request)
            .remove(0)
    }

    fn put(&mut self, id: &str, spec: Spec) -> Brief {
        let published = self.holdings().get(&key(id, spec.name.as_str())).map(Holding::addresses);
        brief(&self.offer(id, entry(&spec, &published.unwrap_or_default()), ADMIN))
    }

    fn remove(&mut self, id: &str, name: &str) {
        self.send(id, v1::Update { removed: vec![name.into()], ..v1::Update::default() }, ADMIN);
    }

    fn complete(&mut self, id: &str, entries: Vec<v1::Entry>) -> Vec<Brief> {
        let update = v1::Update { entries, complete: true, allocate: true, ..v1::Update::default() };
        self.send(id, update, ADMIN).iter().map(brief).collect()
    }

    fn port_of(&self, id: &str, name: &str) -> Option<u16> {
        Some(self.holdings().get(&key(id, name))?.spec.as_ref()?.listeners[0].port)
    }

    fn copy_from(&mut self, peer: &Ledger, wanted: impl Fn(&OwnerId) -> bool) {
        self.copy_sets(
            peer.contacts().keys().filter(|id| wanted(id)).map(|id| peer.export_set(id)).collect(),
        )
        .unwrap();
        self.merge(peer.records().clone().into_iter().collect());
    }
}
