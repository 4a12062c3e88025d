//! All our Nodes, what is known of each, and which to look up or delete next.
//!
//! A Node is looked up when its entry in the list of guests changes. Beyond that, each round gives a fixed
//! number of turns, so the calls to Proxmox do not grow with the number of Nodes.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use pontoon_proxmox::VmId;

use super::{
    Settings, addresses,
    facts::NodeFacts,
    survey::{Sight, Survey},
    verdict::{Cause, Doubt, Verdict},
};

/// Turns in one round for Nodes that are not Ready, not matched, or without an address.
const TROUBLED_TURNS: usize = 2;
/// Turns in one round for the rest.
const ROUTINE_TURNS: usize = 1;
/// A search that found nothing reads every VM, so it is repeated ever less often, down to this.
const LONGEST_BACKOFF: Duration = Duration::from_secs(120);
/// An absence must be this old before it is acted on, so that the brake sees guests that vanish together.
pub const SETTLING: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Roster {
    /// By UID, so that a Node that is made again under its name inherits nothing.
    entries: BTreeMap<String, Entry>,
}

pub struct Entry {
    pub node: NodeFacts,
    pub verdict: Option<Verdict>,
    /// What the lists showed at the last round, if the verdict accounts for it.
    sight: Option<Sight>,
    judged_at: Option<Instant>,
    absent_since: Option<Instant>,
    /// Only finding the guest clears this, so that an error cannot release the brake.
    was_absent: bool,
    fruitless_searches: u32,
    work: Option<Work>,
    /// The Node has changed, while it was being looked up, in a way that matters to a lookup.
    outdated: bool,
    /// Versions that our last write has left behind. A plan for one of them would repeat that write.
    superseded: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// The lists show something new.
    Lookup,
    /// The lists show nothing new, but it is the Node's turn. Unlike a lookup, it holds up no deletion.
    Recheck,
    Write,
    Delete,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Round {
    /// By UID.
    pub jobs: Vec<(String, Work)>,
    /// Set while the brake holds.
    pub held: Option<Held>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Held {
    /// The UIDs of the Nodes that would otherwise be deleted.
    pub nodes: Vec<String>,
    pub absent: usize,
    pub total: usize,
}

impl Roster {
    pub fn get(&self, uid: &str) -> Option<&Entry> {
        self.entries.get(uid)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// Returns whether the Node needs a lookup that should not wait for the next period.
    pub fn observe(&mut self, node: NodeFacts) -> bool {
        let Some(entry) = self.entries.get_mut(&node.uid) else {
            self.entries.insert(node.uid.clone(), Entry::new(node));
            return true;
        };
        let clues = |node: &NodeFacts| (node.identity.system_uuid, node.provided_ip().map(String::from));
        let is_matched = matches!(entry.verdict, Some(Verdict::Found(_)));
        // On a matched Node, a new providerID or record is our own write.
        let has_news = clues(&node) != clues(&entry.node)
            || (node.is_uninitialized() && !entry.node.is_uninitialized())
            || (!is_matched && node.identity != entry.node.identity);
        entry.node = node;
        if has_news {
            (entry.verdict, entry.sight, entry.absent_since, entry.outdated) =
                (None, None, None, entry.work.is_some());
        }
        has_news
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.entries.retain(|uid, _| keep(uid));
    }

    pub fn remove(&mut self, uid: &str) {
        self.entries.remove(uid);
    }

    pub fn begin(&mut self, uid: &str, work: Work) {
        if let Some(entry) = self.entries.get_mut(uid) {
            entry.work = Some(work);
        }
    }

    pub fn supersede(&mut self, uid: &str, versions: Vec<String>) {
        if let Some(entry) = self.entries.get_mut(uid) {
            entry.superseded = versions;
        }
    }

    pub fn finish(&mut self, uid: &str, verdict: Option<Verdict>, now: Instant) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        entry.work = None;
        if !std::mem::take(&mut entry.outdated)
            && let Some(verdict) = verdict
        {
            entry.judge(verdict, now);
        }
    }

    /// Decides what the new list of `region`, which was asked for at `asked`, calls for. The jobs count as begun.
    pub fn round(
        &mut self,
        region: &str,
        survey: &Survey,
        settings: &Settings,
        asked: Instant,
        now: Instant,
    ) -> Round {
        let (mut jobs, mut troubled, mut routine) = (Vec::new(), Vec::new(), Vec::new());
        for (uid, entry) in &mut self.entries {
            let home = entry.home(survey);
            // A list from before the verdict could undo a migration that the lookup saw.
            let is_stale = entry.judged_at.is_some_and(|judged| judged > asked);
            if entry.work.is_some() || is_stale || home.is_some_and(|(home, _)| home != region) {
                continue;
            }
            let sight = match survey.sight(home) {
                Ok(sight) => sight,
                Err(doubt) => {
                    entry.sight = None;
                    entry.judge(Verdict::Unknown(doubt), now);
                    continue;
                }
            };
            let is_familiar = entry.sight.as_ref().is_some_and(|earlier| sight.continues(earlier));
            entry.sight = Some(sight);
            let age = entry.judged_at.map_or(Duration::MAX, |judged| now.duration_since(judged));
            if !is_familiar {
                jobs.push((uid.clone(), Work::Lookup));
            } else if entry.is_troubled() && age >= entry.backoff(settings.monitor_period) {
                troubled.push((entry.judged_at, uid.clone()));
            } else if age >= settings.refresh_period {
                routine.push((entry.judged_at, uid.clone()));
            }
        }
        for (mut waiting, turns) in [(troubled, TROUBLED_TURNS), (routine, ROUTINE_TURNS)] {
            waiting.sort();
            jobs.extend(waiting.into_iter().take(turns).map(|(_, uid)| (uid, Work::Recheck)));
        }

        let mut round = Round { jobs, held: None };
        self.begin_all(&round.jobs);
        if settings.lifecycle {
            self.plan_deletions(&mut round, settings.nodes.max_absent_percent, now);
            self.begin_all(&round.jobs);
        }
        round
    }

    fn begin_all(&mut self, jobs: &[(String, Work)]) {
        for (uid, work) in jobs {
            self.begin(uid, *work);
        }
    }

    fn plan_deletions(&self, round: &mut Round, max_absent_percent: u8, now: Instant) {
        let total = self.entries.len();
        let is_too_many = |count: usize| count > 1 && count * 100 > total * usize::from(max_absent_percent);
        // Ready Nodes count too: they turn NotReady one by one, and would slip past the brake that way.
        let absent = self.entries().filter(|entry| entry.was_absent).count();
        let undecided = self.entries().filter(|entry| entry.may_turn_out_absent()).count();
        let doomed = self.entries().filter(|entry| entry.is_doomed(now));

        if is_too_many(absent) {
            let nodes: Vec<_> = doomed.map(|entry| entry.node.uid.clone()).collect();
            round.held = (!nodes.is_empty()).then_some(Held { nodes, absent, total });
        } else if !is_too_many(absent + undecided) {
            for entry in doomed {
                // A deletion begins with a lookup of its own, so it can take the place of a turn.
                let turn = round
                    .jobs
                    .iter_mut()
                    .find(|(uid, work)| *uid == entry.node.uid && *work == Work::Recheck);
                match turn {
                    Some((_, work)) => *work = Work::Delete,
                    None if entry.work.is_none() => round.jobs.push((entry.node.uid.clone(), Work::Delete)),
                    None => {}
                }
            }
        }
    }
}

impl Entry {
    fn new(node: NodeFacts) -> Self {
        let (verdict, sight, judged_at, absent_since, work) = (None, None, None, None, None);
        Self {
            node,
            verdict,
            sight,
            judged_at,
            absent_since,
            was_absent: false,
            fruitless_searches: 0,
            work,
            outdated: false,
            superseded: Vec::new(),
        }
    }

    pub fn may_be_planned(&self) -> bool {
        self.work.is_none() && !self.superseded.contains(&self.node.resource_version)
    }

    fn home<'a>(&'a self, survey: &'a Survey) -> Option<(&'a str, VmId)> {
        match &self.verdict {
            Some(Verdict::Found(instance)) => Some((&instance.region, instance.guest.vmid)),
            _ => survey.home(&self.node.identity),
        }
    }

    fn judge(&mut self, verdict: Verdict, now: Instant) {
        let is_absent = matches!(verdict, Verdict::Absent(_));
        let is_unlisted = matches!(self.sight, Some(Sight::Entry { guest: None, .. } | Sight::Everything(_)));
        let is_fruitless = match &verdict {
            Verdict::Found(instance) => self.node.disowns(&instance.guest, &instance.config),
            Verdict::Absent(_) | Verdict::Unknown(Doubt { cause: Cause::NoMatch, .. }) => true,
            // A guest that is not where it should be has been searched for.
            Verdict::Unknown(doubt) => is_unlisted && doubt.cause != Cause::Awaited,
        };
        self.was_absent = is_absent || (self.was_absent && matches!(verdict, Verdict::Unknown(_)));
        self.fruitless_searches = if is_fruitless { self.fruitless_searches.saturating_add(1) } else { 0 };
        self.absent_since = is_absent.then(|| self.absent_since.unwrap_or(now));
        if let Verdict::Found(instance) = &verdict {
            self.sight = Some(Sight::Entry { guest: Some(instance.guest.clone()), host_is_offline: false });
        }
        (self.verdict, self.judged_at) = (Some(verdict), Some(now));
    }

    fn is_troubled(&self) -> bool {
        let Some(Verdict::Found(instance)) = &self.verdict else { return true };
        self.node.disowns(&instance.guest, &instance.config)
            || !self.node.is_ready
            || addresses::ips(&self.node.addresses).next().is_none()
    }

    fn backoff(&self, period: Duration) -> Duration {
        period.saturating_mul((1 << self.fruitless_searches.min(16)) - 1).min(LONGEST_BACKOFF)
    }

    fn may_turn_out_absent(&self) -> bool {
        let was_cut_short = matches!(self.sight, Some(Sight::Entry { guest: None, .. }))
            && matches!(self.verdict, Some(Verdict::Unknown(Doubt { cause: Cause::Outage, .. })));
        let is_open = self.verdict.is_none() || self.work == Some(Work::Lookup) || was_cut_short;
        is_open && !self.was_absent && self.node.identity.home().is_some()
    }

    fn is_doomed(&self, now: Instant) -> bool {
        let has_settled = self.absent_since.is_some_and(|since| now.duration_since(since) >= SETTLING);
        has_settled && !self.node.is_ready && !self.node.is_terminating
    }
}
