//! Two clusters, a group of agents, and the streams between them. The test decides when each message arrives.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;
use std::net::IpAddr;
use std::time::{Duration, Instant, SystemTime};

use pontoon_proto::{AddressRequest, CompleteSet, Entry, Family, Name, ServingStatus, Spec, v1};
use pontoon_replication::{
    AgentEvent, AgentId, AgentUpdate, Command, EntryReport, Now, Output, OwnerEntries, Replicator,
};

use super::agent::Agent;
use crate::testing::{ADMIN, key, owner};
use crate::{Allocator, OwnerUpdate, RequestContext};

pub const OWNERS: [&str; 2] = ["a", "b"];

pub struct Service {
    /// Its spec, and in `published` and `grants` its status.
    pub entry: Entry,
    pub report: Option<EntryReport>,
    /// It has had a sharing key, and so may be at another's address or have to leave it.
    pub has_shared: bool,
    /// Published addresses that an edit has given up, which a delayed reply leaves in the status for a while.
    pub given_up: BTreeSet<IpAddr>,
    created: u64,
}

impl Service {
    /// Those of `addresses` that it may leave in order to meet `spec`.
    fn unwanted(&self, spec: &Spec, addresses: &[IpAddr]) -> Vec<IpAddr> {
        let may_leave = self.has_shared && spec.sharing_key.is_none();
        let is_unwanted = |address: &IpAddr| {
            let fitting = [AddressRequest::Any(Family::of(*address)), AddressRequest::Exactly(*address)];
            may_leave || !fitting.iter().any(|request| spec.addresses.contains(request))
        };
        addresses.iter().copied().filter(is_unwanted).collect()
    }
}

/// Who waits for a reply: the Service's name, and the number of the edit that was sent.
type Caller = (Name, u64);

/// The way from one cluster to one agent.
struct Link {
    id: AgentId,
    is_cut: bool,
    is_open: bool,
    to_agent: Option<AgentUpdate<v1::Update>>,
    to_cluster: VecDeque<AgentEvent>,
    /// Whether the cluster has heard on this stream that the agent is active.
    said_active: bool,
    /// The last update that the agent has not been fenced against, and its last answer on any stream.
    last_update: Option<v1::Update>,
    last_answer: Option<AgentEvent>,
}

pub struct Cluster {
    pub services: BTreeMap<Name, Service>,
    /// The number of the last edit of each Service, also of a deleted one.
    edits: BTreeMap<Name, u64>,
    /// For each Service, how many reconciles await their reply, and whether its status has changed meanwhile.
    unanswered: BTreeMap<Name, (usize, bool)>,
    replicator: Replicator<OwnerEntries<Caller>>,
    links: Vec<Link>,
}

pub struct World {
    pub agents: Vec<Agent>,
    pub clusters: [Cluster; 2],
    /// `None` is a split brain, in which every agent is active.
    active: Option<usize>,
    started: Instant,
    elapsed: Duration,
    edits: u64,
}

impl Cluster {
    fn new(agents: usize) -> Self {
        let mut replicator = Replicator::new(OwnerEntries::new(CompleteSet::default()));
        let link = |index| Link {
            id: replicator.add_agent(format!("lb{index}")),
            is_cut: false,
            is_open: false,
            to_agent: None,
            to_cluster: VecDeque::new(),
            said_active: false,
            last_update: None,
            last_answer: None,
        };
        let links = (0..agents).map(link).collect();
        Self {
            services: BTreeMap::new(),
            edits: BTreeMap::new(),
            unanswered: BTreeMap::new(),
            replicator,
            links,
        }
    }

    fn reconcile(&mut self, name: &Name) {
        let caller = (name.clone(), self.edits[name]);
        self.unanswered.entry(name.clone()).or_default().0 += 1;
        self.replicator.payload_mut().submit(match self.services.get(name) {
            Some(service) => Command::Ensure(service.entry.clone().into(), caller),
            None => Command::Release(name.clone(), caller),
        });
    }

    /// As in a work queue, a change of status is reconciled only after the reconciles that are under way.
    fn end_reconcile(&mut self, name: &Name) {
        let (count, has_changed) = self.unanswered.entry(name.clone()).or_default();
        *count -= 1;
        if *count == 0 && take(has_changed) {
            self.reconcile(name);
        }
    }

    fn reconcile_all(&mut self) {
        Vec::from_iter(self.services.keys().cloned()).iter().for_each(|name| self.reconcile(name));
    }
}

impl World {
    pub fn new(agents: usize, active: Option<usize>) -> Self {
        Self {
            agents: (0..agents).map(|index| Agent::new(index, agents)).collect(),
            clusters: [Cluster::new(agents), Cluster::new(agents)],
            active,
            started: Instant::now(),
            elapsed: Duration::ZERO,
            edits: 0,
        }
    }

    /// Each look at the clock moves it on, as a real one would have.
    fn context(&mut self) -> RequestContext {
        self.elapsed += Duration::from_micros(100);
        RequestContext { now: ADMIN.now + self.elapsed.as_micros() as u64, ..ADMIN }
    }

    fn serving(&self, agent: usize) -> AgentEvent {
        let status = ServingStatus { active: self.active.is_none_or(|it| it == agent), ..Default::default() };
        AgentEvent::Serving(status.message(&status))
    }

    /// Creates, changes or (without a spec) deletes a Service.
    pub fn edit(&mut self, index: usize, name: Name, spec: Option<Spec>) {
        self.edits += 1;
        let cluster = &mut self.clusters[index];
        cluster.edits.insert(name.clone(), self.edits);
        if let Some(spec) = spec {
            // The UID never changes, as when a Service's type goes to ClusterIP and back.
            let service = cluster.services.entry(name.clone()).or_insert_with(|| Service {
                entry: Entry::new(name.clone(), OWNERS[index].into(), None, Vec::new()),
                report: None,
                has_shared: false,
                given_up: BTreeSet::new(),
                created: self.edits,
            });
            let unwanted = service.unwanted(&spec, &service.entry.published);
            service.given_up.extend(unwanted);
            service.has_shared |= spec.sharing_key.is_some();
            service.entry.spec = Some(spec);
        } else {
            cluster.services.remove(&name);
        }
        cluster.reconcile(&name);
        self.poll(index);
    }

    fn poll(&mut self, index: usize) {
        loop {
            let wall = SystemTime::UNIX_EPOCH + Duration::from_micros(self.context().now);
            let cluster = &mut self.clusters[index];
            for update in cluster.replicator.poll(Now { monotonic: self.started + self.elapsed, wall }) {
                let link = cluster.links.iter_mut().find(|link| link.id == update.agent).unwrap();
                assert!(link.is_open && link.to_agent.replace(update).is_none(), "an update is out of turn");
            }
            let outputs = cluster.replicator.payload_mut().take_outputs();
            if outputs.is_empty() {
                return;
            }
            for output in outputs {
                match output {
                    Output::Reply { caller, result, .. } => {
                        result.into_iter().for_each(|report| self.publish(index, caller.clone(), report));
                        self.clusters[index].end_reconcile(&caller.0);
                    }
                    Output::Changed(name) => self.clusters[index].reconcile(&name),
                }
            }
        }
    }

    /// Writes a Service's status, and checks the promises that a reply makes.
    fn publish(&mut self, index: usize, (name, edit): Caller, report: EntryReport) {
        let cluster = &mut self.clusters[index];
        let is_current = cluster.edits[&name] == edit;
        let active = self.agents.iter().zip(&cluster.links).filter(|(_, link)| link.said_active);
        let mut stored =
            active.map(|(agent, _)| agent.allocator.allocations().get(&key(OWNERS[index], name.as_str())));
        let Some(service) = cluster.services.get_mut(&name).filter(|service| service.created <= edit) else {
            assert!(!is_current || stored.any(|it| it.is_none()), "the active agent still has {name}");
            return;
        };
        let spec = service.entry.spec.as_ref().unwrap();
        if is_current && report.refusals.is_empty() && service.given_up.is_empty() {
            let is_served = stored.flatten().any(|it| it.spec.as_deref() == Some(spec));
            assert!(is_served, "the active agent lacks {name}: {report:?}");
        }
        for address in service.entry.published.iter().filter(|address| !report.addresses.contains(address)) {
            let may_move = !spec.addresses.contains(&AddressRequest::Any(Family::of(*address)))
                || service.has_shared
                || (self.active.is_some() && (!is_current || service.given_up.contains(address)));
            assert!(may_move, "{name} of {} lost {address}", OWNERS[index]);
        }
        if !report.refusals.is_empty() {
            // It keeps its last good address only until a retry succeeds.
            let unwanted = service.unwanted(spec, &report.addresses);
            service.given_up.extend(unwanted);
        }
        service.given_up.extend(report.addresses.iter().filter(|_| !is_current));
        service.given_up.retain(|address| report.addresses.contains(address));
        let has_changed = service.entry.published != report.addresses;
        (service.entry.published, service.entry.grants) = (report.addresses.clone(), report.grants.clone());
        service.report = Some(report);
        cluster.unanswered.entry(name).or_default().1 |= has_changed;
    }

    /// Makes a change on an agent, which ends the streams of the owners that it evicts.
    fn commit<T>(&mut self, agent: usize, change: impl FnOnce(&mut Allocator) -> T) -> T {
        let (value, evicted) = self.agents[agent].commit(|it| (change(it), it.evicted_owners()));
        for index in (0..OWNERS.len()).filter(|index| evicted.contains(&owner(OWNERS[*index]))) {
            self.end_stream(index, agent);
        }
        value
    }

    fn apply(&mut self, index: usize, agent: usize, update: v1::Update) -> Vec<pontoon_proto::Outcome> {
        let (update, context) = (OwnerUpdate::parse(owner(OWNERS[index]), update).unwrap(), self.context());
        let outcomes = self.commit(agent, |allocator| allocator.update(&update, context));
        self.agents[agent].assert_no_port_is_served_twice();
        outcomes
    }

    /// Opens the link's stream, or delivers its next message. Returns false if there is nothing to do.
    pub fn advance(&mut self, index: usize, agent: usize) -> bool {
        let serving = self.serving(agent);
        let Cluster { replicator, links, .. } = &mut self.clusters[index];
        let link = &mut links[agent];
        if link.is_cut {
            return false;
        } else if !link.is_open {
            // A new stream fences off what is left of the old one.
            (link.is_open, link.last_update) = (true, None);
            let generation = self.agents[agent].allocator.generation(&owner(OWNERS[index]));
            replicator.handle(link.id, AgentEvent::Connected { generation });
        } else if let Some(event) = link.to_cluster.pop_front() {
            match &event {
                AgentEvent::Serving(status) => link.said_active = !status.standby,
                _ => link.last_answer = Some(event.clone()),
            }
            replicator.handle(link.id, event);
        } else if let Some(AgentUpdate { id, message, .. }) = link.to_agent.take() {
            link.last_update = Some(message.clone());
            let outcomes = self.apply(index, agent, message);
            let answer = AgentEvent::Answered { update: id, outcomes };
            let link = &mut self.clusters[index].links[agent];
            if link.is_open {
                link.to_cluster.extend([serving, answer]);
            }
        } else {
            return false;
        }
        self.poll(index);
        true
    }

    /// Ends a stream. Its answers are lost, and its last update may still arrive.
    pub fn disconnect(&mut self, index: usize, agent: usize) {
        let Cluster { replicator, links, .. } = &mut self.clusters[index];
        let link = &mut links[agent];
        if let Some(update) = link.to_agent.take() {
            link.last_update = Some(update.message);
        }
        link.last_answer =
            take(&mut link.to_cluster).into_iter().last().filter(is_answer).or(link.last_answer.take());
        (link.is_open, link.said_active) = (false, false);
        replicator.handle(link.id, AgentEvent::Lost("it is cut off".into()));
        self.poll(index);
    }

    /// Cuts a link, or mends it.
    pub fn toggle(&mut self, index: usize, agent: usize) {
        self.clusters[index].links[agent].is_cut ^= true;
        self.disconnect(index, agent);
    }

    /// Delivers an answer once more. A stream that has ended also delivers its last update, late or again.
    pub fn repeat(&mut self, index: usize, agent: usize) {
        let Cluster { replicator, links, .. } = &mut self.clusters[index];
        let link = &links[agent];
        link.last_answer.iter().for_each(|answer| replicator.handle(link.id, answer.clone()));
        if let Some(update) = link.last_update.clone().filter(|_| !link.is_open) {
            self.apply(index, agent, update);
        }
        self.poll(index);
    }

    pub fn wait(&mut self, time: Duration) {
        self.elapsed += time;
        (0..OWNERS.len()).for_each(|index| self.poll(index));
    }

    pub fn fail_over(&mut self, to: usize) {
        self.active = Some(to);
        for agent in 0..self.agents.len() {
            let serving = self.serving(agent);
            let links = self.clusters.iter_mut().map(|cluster| &mut cluster.links[agent]);
            links.filter(|link| link.is_open).for_each(|link| link.to_cluster.push_back(serving.clone()));
        }
    }

    /// The controller crashes, and its successor knows only what Kubernetes has.
    pub fn restart_controller(&mut self, index: usize) {
        let cluster = &mut self.clusters[index];
        let entries = cluster.services.values().map(|service| service.entry.clone()).collect();
        cluster.replicator =
            Replicator::new(OwnerEntries::new(CompleteSet { entries, ..Default::default() }));
        cluster.links.iter_mut().for_each(|link| link.id = cluster.replicator.add_agent(String::new()));
        cluster.unanswered.clear();
        cluster.reconcile_all();
        for agent in 0..self.agents.len() {
            self.disconnect(index, agent);
            self.clusters[index].links[agent].last_answer = None;
        }
    }

    /// Ends a stream at the agent's side. Nothing that was sent on it can arrive any more.
    fn end_stream(&mut self, index: usize, agent: usize) {
        self.disconnect(index, agent);
        self.clusters[index].links[agent].last_update = None;
    }

    /// Ends an agent's streams, as its crash does.
    pub fn stop_agent(&mut self, agent: usize) {
        (0..OWNERS.len()).for_each(|index| self.end_stream(index, agent));
    }

    /// One agent copies from another the sets of the owners that are not connected to it.
    pub fn copy(&mut self, from: usize, to: usize) {
        let peer = self.agents[from].allocator.clone();
        let mut away = Vec::new();
        for (id, cluster) in OWNERS.iter().zip(&mut self.clusters) {
            if !cluster.links[to].is_open {
                // An agent copies only once it has noticed that the stream has ended.
                cluster.links[to].last_update = None;
                away.push(owner(id));
            }
        }
        self.commit(to, |allocator| allocator.copy_from(&peer, |id| away.contains(id)));
    }

    /// Delivers messages until there are none.
    pub fn deliver_all(&mut self) {
        let agents = self.agents.len();
        let mut deliver = |index| {
            let is_quiet = |_: &usize| (0..agents).filter(|agent| self.advance(index, *agent)).count() == 0;
            (0..1000).find(is_quiet).expect("the messages never end")
        };
        // One cluster's messages can end the other's stream.
        let is_quiet = |_| (0..OWNERS.len()).map(&mut deliver).sum::<usize>() == 0;
        assert!((0..100).any(is_quiet), "the clusters evict each other for ever");
    }

    /// Delivers everything, also the next retry of what was refused.
    pub fn settle(&mut self) {
        self.deliver_all();
        self.wait(Duration::from_secs(3));
        self.deliver_all();
    }

    /// Mends every link, and lets the clusters catch up.
    pub fn heal(&mut self) {
        self.clusters.iter_mut().flat_map(|cluster| &mut cluster.links).for_each(|link| link.is_cut = false);
        (0..3).for_each(|_| self.settle());
    }

    /// Has each controller send its complete set again.
    pub fn reconnect_all(&mut self) {
        (0..self.agents.len()).for_each(|agent| self.stop_agent(agent));
        self.heal();
    }
}

fn is_answer(event: &AgentEvent) -> bool {
    matches!(event, AgentEvent::Answered { .. })
}
