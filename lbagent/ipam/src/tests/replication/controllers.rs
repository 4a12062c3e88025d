//! Controllers' sets: no address is given twice or taken away, and the agents end up alike.

use std::collections::BTreeMap;
use std::time::Duration;

use pontoon_proto::{AddressRequest, Family, Grant, Spec};
use proptest::prelude::*;
use proptest::test_runner::Config;

use super::world::{OWNERS, World};
use crate::StoreChanges;
use crate::testing::{ip, key, spec};

/// An agent's number is taken modulo the size of the group.
#[derive(Debug, Clone)]
enum Step {
    Put { owner: usize, name: u8, port: u16, requested: Option<u8>, shared: bool, dual: bool },
    Remove { owner: usize, name: u8 },
    Toggle { owner: usize, agent: usize },
    RestartController { owner: usize },
    RestartAgent { agent: usize },
    Copy { from: usize, to: usize },
    Wipe { agent: usize },
    BackUp { agent: usize },
    Restore { agent: usize },
    Advance { owner: usize, agent: usize, messages: usize },
    Disconnect { owner: usize, agent: usize },
    Repeat { owner: usize, agent: usize },
    Wait { milliseconds: u64 },
    FailOver { to: usize },
    DeliverAll,
}

fn edit_or_outage() -> impl Strategy<Value = Step> {
    let (owner, agent, name) = (|| 0..OWNERS.len(), || 0..3usize, || 0..5u8);
    let put = (owner(), name(), 80..83u16, prop::option::weighted(0.25, 10..17u8), any::<(bool, bool)>());
    prop_oneof![
        8 => put.prop_map(|(owner, name, port, requested, (shared, dual))| Step::Put { owner, name, port, requested, shared, dual }),
        4 => (owner(), name()).prop_map(|(owner, name)| Step::Remove { owner, name }),
        4 => (owner(), agent()).prop_map(|(owner, agent)| Step::Toggle { owner, agent }),
        2 => owner().prop_map(|owner| Step::RestartController { owner }),
        1 => agent().prop_map(|agent| Step::RestartAgent { agent }),
        2 => (agent(), agent()).prop_map(|(from, to)| Step::Copy { from, to }),
        1 => agent().prop_map(|agent| Step::Wipe { agent }),
        1 => agent().prop_map(|agent| Step::BackUp { agent }),
        1 => agent().prop_map(|agent| Step::Restore { agent }),
    ]
}

fn any_step() -> impl Strategy<Value = Step> {
    let link = || (0..OWNERS.len(), 0..3usize);
    prop_oneof![
        10 => edit_or_outage(),
        12 => (link(), 1..5usize).prop_map(|((owner, agent), messages)| Step::Advance { owner, agent, messages }),
        1 => link().prop_map(|(owner, agent)| Step::Disconnect { owner, agent }),
        2 => link().prop_map(|(owner, agent)| Step::Repeat { owner, agent }),
        3 => (100..4000u64).prop_map(|milliseconds| Step::Wait { milliseconds }),
        1 => (0..3usize).prop_map(|to| Step::FailOver { to }),
        3 => Just(Step::DeliverAll),
    ]
}

fn take(world: &mut World, step: &Step) {
    let size = world.agents.len();
    match *step {
        Step::Put { owner, name, port, requested, shared, dual } => {
            let first =
                requested.map_or(AddressRequest::Any(Family::V4), |last| AddressRequest::Exactly(ip(last)));
            let addresses =
                [first].into_iter().chain(dual.then_some(AddressRequest::Any(Family::V6))).collect();
            let spec = Spec {
                addresses,
                sharing_key: shared.then(|| "key".into()),
                ..spec(&format!("s{name}"), port)
            };
            world.edit(owner, spec.name.clone(), Some(spec));
        }
        Step::Remove { owner, name } => world.edit(owner, format!("s{name}").parse().unwrap(), None),
        Step::Toggle { owner, agent } => world.toggle(owner, agent % size),
        Step::RestartController { owner } => world.restart_controller(owner),
        Step::RestartAgent { agent } => {
            world.stop_agent(agent % size);
            let agent = &mut world.agents[agent % size];
            agent.start_from(agent.store.clone());
        }
        Step::Copy { from, to } => world.copy(from % size, to % size),
        Step::Wipe { agent } => replace_store(world, agent % size, StoreChanges::default()),
        Step::BackUp { agent } => {
            world.agents[agent % size].backup = world.agents[agent % size].store.clone()
        }
        Step::Restore { agent } => {
            replace_store(world, agent % size, world.agents[agent % size].backup.clone())
        }
        Step::Advance { owner, agent, messages } => {
            (0..messages).for_each(|_| _ = world.advance(owner, agent % size));
        }
        Step::Disconnect { owner, agent } => world.disconnect(owner, agent % size),
        Step::Repeat { owner, agent } => world.repeat(owner, agent % size),
        Step::Wait { milliseconds } => world.wait(Duration::from_millis(milliseconds)),
        Step::FailOver { to } => world.fail_over(to % size),
        Step::DeliverAll => world.deliver_all(),
    }
}

/// The promises hold if every owner is heard within the grace period.
fn replace_store(world: &mut World, agent: usize, store: StoreChanges) {
    world.stop_agent(agent);
    world.agents[agent].start_from(store);
    world.agents[agent].commit(|allocator| allocator.mark_lost());
    world.heal();
    world.agents[agent].commit(|allocator| allocator.end_grace_period());
}

/// With `delays`, a status may still show an address that its Service's user has given up.
fn assert_no_address_is_published_twice(world: &World, delays: bool) {
    let mut users = BTreeMap::new();
    for (owner, cluster) in OWNERS.iter().zip(&world.clusters) {
        for (name, service) in &cluster.services {
            for address in
                service.entry.published.iter().filter(|it| !(delays && service.given_up.contains(it)))
            {
                if let Some(other) = users.insert(*address, (owner, name, service.has_shared)) {
                    let is_shared = other.0 == owner && other.2 && service.has_shared;
                    assert!(is_shared, "{address}: {other:?}, and {name} of {owner}");
                }
            }
        }
    }
}

fn assert_the_agents_converge(world: &mut World) {
    world.heal();
    for (owner, cluster) in OWNERS.iter().zip(&world.clusters) {
        for agent in &world.agents {
            let mut stored = agent.allocator.allocations().keys().filter(|key| key.owner.as_str() == *owner);
            assert_eq!(stored.find(|key| !cluster.services.contains_key(&key.name)), None, "it was deleted");
        }
        for (name, service) in &cluster.services {
            let report = service.report.as_ref().unwrap_or_else(|| panic!("{name} has no reply"));
            if !report.refusals.is_empty() || report.grants.iter().any(Grant::is_provisional) {
                continue;
            }
            for agent in &world.agents {
                let stored = agent.allocator.allocations().get(&key(owner, name.as_str()));
                assert_eq!(
                    stored.map(|stored| (stored.addresses(), stored.spec.as_deref())),
                    Some((service.entry.published.clone(), service.entry.spec.as_ref()))
                );
            }
        }
    }
    let stored =
        |world: &World| Vec::from_iter(world.agents.iter().map(|it| it.allocator.allocations().clone()));
    let settled = stored(world);
    world.reconnect_all();
    assert_eq!(stored(world), settled, "sending everything again has changed something");
}

fn assert_safe_with_delays(size: usize, steps: &[Step]) {
    let mut world = World::new(size, Some(0));
    world.deliver_all();
    for step in steps {
        take(&mut world, step);
        assert_no_address_is_published_twice(&world, true);
    }
    assert_the_agents_converge(&mut world);
}

fn assert_safe_in_a_split_brain(size: usize, steps: &[Step]) {
    let mut world = World::new(size, None);
    for step in steps {
        take(&mut world, step);
        world.settle();
        assert_no_address_is_published_twice(&world, false);
    }
    assert_the_agents_converge(&mut world);
}

fn put(owner: usize, name: u8, port: u16, requested: Option<u8>, shared: bool, dual: bool) -> Step {
    Step::Put { owner, name, port, requested, shared, dual }
}

#[test]
fn a_grant_that_is_confirmed_in_the_step_that_pins_reaches_every_agent() {
    let steps = [
        put(1, 1, 80, Some(10), false, true),
        put(0, 0, 80, None, false, false),
        Step::Wipe { agent: 1 },
        put(1, 2, 80, None, true, false),
        Step::Toggle { owner: 1, agent: 0 },
        put(0, 1, 80, None, false, false),
        Step::Wipe { agent: 2 },
        put(1, 1, 81, None, true, false),
        put(1, 1, 80, None, false, true),
    ];
    assert_safe_with_delays(3, &steps);
}

#[test]
fn a_standby_that_answers_late_during_a_retry_gets_the_new_grant() {
    let steps = [
        put(0, 0, 80, None, false, false),
        put(1, 3, 80, None, false, false),
        Step::DeliverAll,
        put(1, 1, 82, Some(12), true, false),
        Step::DeliverAll,
        put(0, 0, 80, None, false, false),
        put(1, 3, 80, None, true, true),
        Step::Advance { owner: 1, agent: 0, messages: 3 },
        Step::Wait { milliseconds: 2993 },
    ];
    assert_safe_with_delays(2, &steps);
}

#[test]
fn an_entry_that_stops_sharing_leaves_although_an_agent_was_away_when_the_other_came() {
    let steps = [
        put(0, 2, 80, None, true, true),
        Step::Toggle { owner: 0, agent: 1 },
        put(0, 0, 80, None, true, true),
        put(0, 2, 81, None, true, true),
        put(0, 2, 80, Some(11), false, true),
    ];
    assert_safe_in_a_split_brain(2, &steps);
}

#[test]
fn a_stale_status_does_not_bring_an_entry_back_to_the_address_that_it_stopped_sharing() {
    let steps = [
        put(1, 3, 81, None, true, false),
        put(1, 1, 80, None, true, false),
        Step::DeliverAll,
        put(1, 1, 80, None, false, false),
        Step::DeliverAll,
        Step::Toggle { owner: 1, agent: 0 },
        Step::Repeat { owner: 1, agent: 0 },
        put(0, 0, 80, Some(11), false, false),
        Step::DeliverAll,
    ];
    assert_safe_with_delays(1, &steps);
}

#[test]
fn an_entry_whose_ports_clash_keeps_its_address_when_the_store_is_lost() {
    let steps = [
        put(1, 1, 81, None, true, false),
        put(1, 3, 80, None, true, false),
        put(0, 3, 80, Some(10), false, false),
        put(1, 3, 81, None, true, false),
        Step::Wipe { agent: 0 },
        put(1, 1, 80, Some(12), false, false),
    ];
    assert_safe_in_a_split_brain(2, &steps);
}

#[test]
fn an_owner_learns_that_a_newer_grant_has_evicted_its_entry() {
    let steps = [
        put(0, 3, 80, None, false, false),
        put(0, 3, 80, Some(11), false, false),
        Step::Advance { owner: 0, agent: 0, messages: 4 },
        put(1, 0, 80, Some(10), false, false),
        Step::Advance { owner: 1, agent: 0, messages: 3 },
        put(0, 3, 80, None, false, false),
        Step::Restore { agent: 0 },
    ];
    assert_safe_with_delays(1, &steps);
}

#[test]
fn a_dual_stack_entry_that_stops_sharing_leaves_both_addresses() {
    let steps = [
        put(0, 0, 81, None, true, true),
        put(0, 1, 80, None, false, false),
        put(0, 4, 82, None, true, false),
        put(0, 0, 82, None, true, false),
        put(0, 0, 82, None, true, false),
        Step::Restore { agent: 1 },
        Step::Remove { owner: 0, name: 1 },
        put(0, 1, 80, None, false, false),
        Step::Toggle { owner: 0, agent: 2 },
        Step::Toggle { owner: 0, agent: 2 },
        put(0, 4, 82, None, true, true),
        put(0, 4, 81, None, false, true),
    ];
    assert_safe_in_a_split_brain(2, &steps);
}

#[test]
fn an_entry_that_is_evicted_within_its_own_update_is_claimed_again() {
    let steps = [
        put(0, 0, 80, None, false, false),
        put(1, 0, 80, None, true, false),
        put(1, 2, 80, None, true, true),
        put(0, 0, 80, None, false, false),
        put(0, 1, 80, None, false, false),
        Step::DeliverAll,
        put(1, 4, 81, None, true, false),
        Step::Toggle { owner: 1, agent: 2 },
        Step::Toggle { owner: 1, agent: 0 },
        Step::FailOver { to: 2 },
        put(1, 2, 82, None, true, false),
        Step::DeliverAll,
        Step::Toggle { owner: 1, agent: 1 },
        put(1, 2, 81, None, false, false),
        put(1, 4, 80, None, false, false),
        Step::Toggle { owner: 1, agent: 2 },
        Step::Advance { owner: 1, agent: 2, messages: 4 },
    ];
    assert_safe_with_delays(3, &steps);
}

#[test]
fn an_entry_that_is_made_anew_without_its_sharing_key_does_not_return_to_the_shared_address() {
    let steps = [
        put(1, 1, 80, None, true, false),
        put(1, 3, 81, None, true, false),
        put(1, 3, 80, None, true, false),
        Step::Wipe { agent: 0 },
        Step::Toggle { owner: 1, agent: 2 },
        Step::Toggle { owner: 1, agent: 1 },
        Step::Remove { owner: 1, name: 1 },
        put(1, 1, 80, None, false, false),
        Step::Restore { agent: 1 },
    ];
    assert_safe_in_a_split_brain(2, &steps);
}

proptest! {
    #![proptest_config(Config { failure_persistence: None, ..Config::default() })]

    /// Every agent is active, so each one that a cluster can reach is believed.
    #[test]
    fn no_address_is_given_twice_or_taken_away_in_a_split_brain(
        size in 1..=3usize,
        steps in prop::collection::vec(edit_or_outage(), 1..60),
    ) {
        assert_safe_in_a_split_brain(size, &steps);
    }

    #[test]
    fn no_address_is_given_twice_or_taken_away_when_messages_are_lost_late_or_repeated(
        size in 1..=3usize,
        steps in prop::collection::vec(any_step(), 1..150),
    ) {
        assert_safe_with_delays(size, &steps);
    }
}
