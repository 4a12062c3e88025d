//! One load balancer: what its owner wants, and what follows from the agents' answers.
//!
//! A grant that one agent has made is *pinned*: it is sent with the entry, so that every agent serves that address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use pontoon_proto::{Entry, Family, Grant, Outcome, Reason, Refusal, v1};

use crate::replicas::AgentId;

/// What has become of an entry.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct EntryReport {
    /// The addresses to publish. If there are refusals, these are from the last good state.
    pub addresses: Vec<IpAddr>,
    /// The grants of the addresses that the entry holds. An address without one is published but not served.
    pub grants: Vec<Grant>,
    pub refusals: Vec<Refusal>,
    /// Why the active agent passes no traffic for what it holds.
    pub problem: Option<Refusal>,
}

impl EntryReport {
    pub fn holds(&self, address: IpAddr) -> bool {
        self.grants.iter().any(|grant| grant.address == address)
    }
}

/// The latest answer about one entry from each agent.
#[derive(Default)]
pub struct Answers(BTreeMap<AgentId, Outcome>);

impl Answers {
    /// An agent that was not asked to allocate this time keeps the refusal that it gave when it was.
    pub fn record(&mut self, agent: AgentId, mut outcome: Outcome) {
        for refusal in outcome.refusals.iter_mut().filter(|refusal| refusal.reason == Reason::NotAsked) {
            if let Some(earlier) = self.0.get(&agent).and_then(|earlier| earlier.refusal(refusal.family?)) {
                refusal.clone_from(earlier);
            }
        }
        self.0.insert(agent, outcome);
    }

    pub fn has(&self, agent: AgentId) -> bool {
        self.0.contains_key(&agent)
    }

    pub fn forget(&mut self, agent: AgentId) {
        self.0.remove(&agent);
    }

    pub fn keep_only(&mut self, agents: &[AgentId]) {
        self.0.retain(|agent, _| agents.contains(agent));
    }
}

/// One entry of the owner's set.
#[derive(Debug)]
pub struct EntryState {
    entry: Entry,
    /// Grants that fit what the entry asks for, and that every agent is told of.
    pins: Vec<Grant>,
    /// For each family, the last pin that an agent has refused because another entry has the same port there.
    clashing_pins: BTreeMap<Family, Grant>,
    report: Option<EntryReport>,
}

impl EntryState {
    pub fn new(entry: Entry) -> Self {
        Self { entry, pins: Vec::new(), clashing_pins: BTreeMap::new(), report: None }
    }

    pub fn report(&self) -> Option<&EntryReport> {
        self.report.as_ref()
    }

    /// Takes a new version of the entry, and says whether the agents need to hear of it.
    pub fn replace(&mut self, mut entry: Entry) -> bool {
        if entry.uid != self.entry.uid {
            *self = Self::new(entry);
            return true;
        }
        // An agent that was away has an older spec stored, so ours is the one to keep.
        if entry.spec.is_none() && self.is_settled() {
            return false;
        }
        if let (Some(new), Some(old)) = (&mut entry.spec, &self.entry.spec) {
            new.keep(&entry.keep, old);
            entry.keep.retain(|setting| self.entry.keep.contains(setting));
        }
        let same_request = match (&entry.spec, &self.entry.spec) {
            (Some(new), Some(old)) => {
                (&new.addresses, &new.pool, new.internal, &new.sharing_key)
                    == (&old.addresses, &old.pool, old.internal, &old.sharing_key)
            }
            _ => false,
        };
        if !same_request {
            self.pins.clear();
            self.clashing_pins.clear();
        }
        let is_edited = self.entry.spec != entry.spec || self.entry.keep != entry.keep;
        let published = self.published();
        self.entry = entry;
        is_edited || published != self.published() || self.report.is_none()
    }

    /// Gives up those of its addresses that are among these, and says whether there were any.
    pub fn give_up(&mut self, addresses: &BTreeSet<IpAddr>) -> bool {
        let concerned = self.published().iter().any(|address| addresses.contains(address));
        self.entry.published.retain(|address| !addresses.contains(address));
        self.pins.retain(|pin| !addresses.contains(&pin.address));
        if let Some(report) = &mut self.report {
            report.grants.retain(|grant| !addresses.contains(&grant.address));
        }
        concerned
    }

    /// The addresses that users know. Our last report is newer than the status that the caller has read.
    fn published(&self) -> Vec<IpAddr> {
        let held =
            Vec::from_iter(self.report.iter().flat_map(|report| &report.grants).map(|grant| grant.address));
        let is_open = |address: &&IpAddr| held.iter().all(|held| Family::of(*held) != Family::of(**address));
        let waiting = self.entry.published.iter().filter(is_open);
        let wanted =
            |address: &&IpAddr| self.entry.spec.is_none() || self.families().contains(&Family::of(**address));
        held.iter().chain(waiting.filter(wanted)).copied().collect()
    }

    /// Whether it has no address yet, so that no agent can know of one that it should keep.
    pub fn is_new(&self) -> bool {
        self.published().is_empty() && self.pins.is_empty()
    }

    pub fn message(&self) -> v1::Entry {
        v1::Entry {
            published: self.published().iter().map(IpAddr::to_string).collect(),
            pins: self.pins.iter().map(Into::into).collect(),
            published_grants: (self.report.iter().flat_map(|report| &report.grants))
                .chain(&self.entry.grants)
                .filter(|grant| !grant.is_provisional())
                .collect::<BTreeSet<_>>()
                .into_iter()
                .map(Into::into)
                .collect(),
            ..(&self.entry).into()
        }
    }

    fn families(&self) -> Vec<Family> {
        self.entry.spec.iter().flat_map(|spec| &spec.addresses).map(|request| request.family()).collect()
    }

    fn pin(&self, family: Family) -> Option<&Grant> {
        self.pins.iter().find(|pin| pin.family() == family)
    }

    /// Pins the newest confirmed grant of each family that has no pin, and says whether there was any.
    pub fn choose_pins(&mut self, answers: &Answers) -> bool {
        let before = self.pins.len();
        for family in self.families() {
            let granted = answers.0.values().filter(|outcome| outcome.refusal(family).is_none());
            let confirmed =
                granted.filter_map(|outcome| outcome.grant(family)).filter(|grant| !grant.is_provisional());
            // An agent that was away does not know that an entry which gave up its sharing key has to leave. If the
            // agent that knows offers another address, it is asked first.
            let is_offering =
                |outcome: &Outcome| outcome.refusal(family).is_some_and(|it| it.reason == Reason::NotAsked);
            let passed_over = self.clashing_pins.get(&family).filter(|_| answers.0.values().any(is_offering));
            let confirmed = confirmed.filter(|grant| Some(*grant) != passed_over);
            if self.pin(family).is_none() {
                self.pins.extend(confirmed.max_by_key(|grant| grant.serial).cloned());
            }
        }
        self.pins.len() > before
    }

    /// Whether `agent` should be allowed to choose an address.
    pub fn needs_allocation(&self, agent: AgentId, answers: &Answers) -> bool {
        let willing = |family| {
            let refusal = answers.0.get(&agent).and_then(|outcome| outcome.refusal(family));
            refusal.is_some_and(|refusal| refusal.reason == Reason::NotAsked)
        };
        self.families().into_iter().any(|family| self.pin(family).is_none() && willing(family))
    }

    /// Whether `agent` has yet to hear of a pin.
    pub fn needs_pin(&self, agent: AgentId, answers: &Answers) -> bool {
        let lacks = |outcome: &Outcome, pin: &Grant| {
            outcome.grant(pin.family()) != Some(pin) || outcome.refusal(pin.family()).is_some()
        };
        answers.0.get(&agent).is_some_and(|outcome| self.pins.iter().any(|pin| lacks(outcome, pin)))
    }

    /// Whether asking again could change nothing.
    pub fn is_settled(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.refusals.is_empty())
            && self.pins.len() == self.families().len()
    }

    /// Makes the report. Returns false if the agents were lost before they had said enough.
    pub fn conclude(&mut self, answers: &Answers) -> bool {
        if answers.0.is_empty() {
            return false;
        }
        let (mut report, published) = (EntryReport::default(), self.published());
        let held = |family| {
            answers.0.values().filter_map(|outcome| outcome.grant(family)).max_by_key(|grant| grant.serial)
        };
        if self.entry.spec.is_none() {
            let grants = published.iter().filter_map(|address| held(Family::of(*address)));
            report.grants = grants.filter(|grant| published.contains(&grant.address)).cloned().collect();
            report.addresses.clone_from(&published);
            let refusals = answers.0.values().flat_map(|outcome| &outcome.refusals);
            report.refusals.extend(refusals.max_by_key(|refusal| refusal.reason).cloned());
        }
        for family in self.families() {
            let pin = self.pin(family);
            let refusals = answers.0.values().filter_map(|outcome| outcome.refusal(family));
            // With a pin, what counts is an agent's refusal to serve it, and not that it could not grant.
            let refusals =
                refusals.filter(|refusal| pin.is_none() || !refusal.reason.another_agent_may_grant());
            let refusal = refusals.max_by_key(|refusal| refusal.reason);
            let reason = refusal.map(|refusal| refusal.reason);
            if reason == Some(Reason::NotAsked) {
                return false;
            }
            let grant = pin.or(held(family));
            // An address that users have been told stays, even while it cannot be served.
            let waiting = published.iter().copied().find(|address| Family::of(*address) == family);
            report.addresses.extend(grant.map(|grant| grant.address).or(waiting));
            report.grants.extend(grant.cloned());
            if let Some(refusal) = refusal {
                let dropped = self.pins.extract_if(.., |pin| pin.family() == family).last();
                let is_unshared = self.entry.spec.as_ref().is_some_and(|spec| spec.sharing_key.is_none());
                if is_unshared && refusal.reason == Reason::PortClash {
                    self.clashing_pins.extend(dropped.map(|pin| (family, pin)));
                }
                if !report.refusals.contains(refusal) {
                    report.refusals.push(refusal.clone());
                }
            }
        }
        self.report = Some(report);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pontoon_proto::Spec;

    const LB1: AgentId = AgentId(0);
    const LB2: AgentId = AgentId(1);
    const OLD: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));
    const NEW: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 2));

    fn entry(published: &[IpAddr]) -> Entry {
        let spec = Spec::new("web".parse().unwrap());
        Entry::new(spec.name.clone(), "1".into(), Some(spec), published.into())
    }

    fn granted(address: IpAddr, serial: u64) -> Outcome {
        Outcome { grants: vec![Grant { address, serial, proof: Vec::new() }], refusals: Vec::new() }
    }

    fn refused(reason: Reason) -> Outcome {
        Outcome {
            grants: Vec::new(),
            refusals: vec![Refusal { family: None, reason, message: String::new() }],
        }
    }

    #[test]
    fn one_agent_is_asked_and_its_grant_is_pinned_on_the_other() {
        let mut state = EntryState::new(entry(&[]));
        let mut answers =
            Answers([(LB1, refused(Reason::NotAsked)), (LB2, refused(Reason::NotAsked))].into());
        assert!(state.needs_allocation(LB1, &answers) && !state.conclude(&answers));
        answers.record(LB1, granted(NEW, 7));
        state.choose_pins(&answers);
        assert!(!state.needs_allocation(LB2, &answers));
        assert!(state.needs_pin(LB2, &answers) && !state.needs_pin(LB1, &answers));
        assert!(state.conclude(&answers) && state.is_settled());
    }

    #[test]
    fn a_published_address_that_cannot_be_served_stays_until_the_caller_drops_it() {
        for answer in
            [refused(Reason::NotHome), refused(Reason::AddressTaken), refused(Reason::OutsideNetwork)]
        {
            let (mut state, answers) = (EntryState::new(entry(&[OLD])), Answers([(LB1, answer)].into()));
            state.choose_pins(&answers);
            assert!(state.conclude(&answers) && !state.is_settled());
            assert_eq!(state.report().unwrap().addresses, [OLD]);
            assert!(state.replace(entry(&[])) && state.is_new());
        }
    }

    #[test]
    fn a_provisional_grant_serves_but_does_not_settle() {
        let (mut state, answers) = (EntryState::new(entry(&[OLD])), Answers([(LB1, granted(OLD, 0))].into()));
        state.choose_pins(&answers);
        assert!(state.conclude(&answers) && !state.is_settled());
        assert!(state.report().unwrap().holds(OLD));
    }

    #[test]
    fn a_kept_setting_has_its_last_good_value_whatever_an_agent_has_stored() {
        let (mut good, mut bad) = (entry(&[]), entry(&[]));
        good.spec.as_mut().unwrap().source_ranges = vec!["192.0.2.0/24".parse().unwrap()];
        bad.keep = vec![pontoon_proto::Setting::SourceRanges];
        let mut state = EntryState::new(good);
        state.replace(bad);
        let sent = state.message();
        assert_eq!((sent.spec.unwrap().source_ranges, sent.keep), (vec!["192.0.2.0/24".into()], vec![]));
    }

    #[test]
    fn keeping_as_stored_goes_on_sending_the_last_good_spec() {
        let (mut state, answers) = (EntryState::new(entry(&[])), Answers([(LB1, granted(NEW, 7))].into()));
        state.choose_pins(&answers);
        state.conclude(&answers);
        assert!(!state.replace(Entry { spec: None, ..entry(&[NEW]) }));
        assert!(state.message().spec.is_some());
    }

    #[test]
    fn a_stale_status_does_not_undo_a_move() {
        let (mut state, answers) = (EntryState::new(entry(&[OLD])), Answers([(LB1, granted(NEW, 7))].into()));
        state.choose_pins(&answers);
        state.conclude(&answers);
        assert!(!state.replace(entry(&[OLD])));
        assert_eq!(state.message().published, [NEW.to_string()]);
        assert!(state.replace(Entry { uid: "2".into(), ..entry(&[]) }));
        assert!(state.message().pins.is_empty() && state.message().published.is_empty());
    }
}
