//! The loop that joins the Node watch, Proxmox's lists and the work on each Node.

use std::{
    collections::{BTreeMap, HashSet},
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use pontoon_manager::{Leadership, Recorder, describe};
use pontoon_proxmox::{Finder, Inventory};
use tokio::{sync::Semaphore, task::JoinSet, time::sleep_until};
use tracing::{debug, info, warn};
use uuid::Uuid;

use super::{
    Metrics, Settings,
    apply::{CONCURRENT_WRITES, Writer},
    facts::NodeFacts,
    locate::{Cloud, Inquiry},
    plan::plan,
    roster::{Held, Roster, SETTLING, Work},
    survey::Survey,
    verdict::{Cause, Doubt, Verdict},
    watch_config,
};
use crate::config::Cluster;

/// How long a new Node waits, so that Nodes that join together share one list.
const GATHERING: Duration = Duration::from_millis(100);
const MOST_NAMES_IN_A_MESSAGE: usize = 8;

pub async fn run(
    client: kube::Client,
    leadership: Leadership,
    clusters: &[Cluster],
    settings: Settings,
    metrics: Metrics,
) -> anyhow::Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let mut watch = pin!(watcher(nodes.clone(), watch_config()).default_backoff());
    let writer = Writer {
        nodes,
        leadership,
        node_events: Recorder::new(client.clone(), "cloud-node-controller"),
        lifecycle_events: Recorder::new(client, "cloud-node-lifecycle-controller"),
        deletions: metrics.deletions.clone(),
        turns: Semaphore::new(CONCURRENT_WRITES),
    };
    let shared = Shared { cloud: connect(clusters)?, writer, settings };
    let mut controller = Controller::new(shared, metrics);
    loop {
        tokio::select! {
            Some(event) = watch.next() => match event {
                Ok(event) => controller.on_watch(event),
                Err(error) => warn!("cannot watch Nodes, still trying: {}", describe(&error)),
            },
            // With only some of the Nodes, the brake would count wrongly.
            () = sleep_until(controller.next_survey.into()), if controller.relisted.is_none() => controller.survey(),
            Some(done) = controller.tasks.join_next() => controller.on_done(done.context("a Node's task failed")?),
        }
    }
}

fn connect(clusters: &[Cluster]) -> anyhow::Result<Cloud> {
    let mut finders = BTreeMap::new();
    for Cluster { region, connection } in clusters {
        let client =
            pontoon_proxmox::Client::new(connection.clone()).with_context(|| format!("region {region}"))?;
        finders.insert(region.clone(), Finder::new(client));
    }
    Ok(Cloud::new(finders))
}

struct Shared {
    cloud: Cloud,
    writer: Writer,
    settings: Settings,
}

struct Controller {
    shared: Arc<Shared>,
    metrics: Metrics,
    roster: Roster,
    survey: Arc<Survey>,
    /// The survey of the latest absence. A second proof that starts from it need not read all other VMs again.
    survey_of_absence: Arc<Survey>,
    /// While the watch is listing all Nodes, those that it has given so far.
    relisted: Option<HashSet<String>>,
    /// The regions whose lists are on their way.
    listing: HashSet<String>,
    next_survey: Instant,
    tasks: JoinSet<Done>,
}

enum Done {
    Listed { region: String, asked: Instant, inventory: Result<Inventory, Doubt> },
    Judged { uid: String, verdict: Verdict, survey: Arc<Survey> },
    Wrote { uid: String, planned_for: String, superseded: Vec<String> },
}

impl Controller {
    fn new(shared: Shared, metrics: Metrics) -> Self {
        let survey = Arc::new(Survey::new(shared.cloud.finders().keys().cloned()));
        Self {
            survey_of_absence: survey.clone(),
            survey,
            shared: shared.into(),
            metrics,
            roster: Roster::default(),
            relisted: Some(HashSet::new()),
            listing: HashSet::new(),
            next_survey: Instant::now(),
            tasks: JoinSet::new(),
        }
    }

    fn on_watch(&mut self, event: watcher::Event<Node>) {
        match event {
            watcher::Event::Init => self.relisted = Some(HashSet::new()),
            watcher::Event::InitDone => {
                let relisted = self.relisted.take().unwrap_or_default();
                self.roster.retain(|uid| relisted.contains(uid));
            }
            watcher::Event::Delete(node) => self.roster.remove(&node.uid().unwrap_or_default()),
            watcher::Event::Apply(node) | watcher::Event::InitApply(node) => {
                let uid = node.uid().unwrap_or_default();
                let Some(node) = NodeFacts::read(node) else { return self.roster.remove(&uid) };
                if let Some(relisted) = &mut self.relisted {
                    relisted.insert(uid.clone());
                }
                if self.roster.observe(node) {
                    self.survey_within(GATHERING);
                }
                self.reconcile(&uid);
            }
        }
    }

    fn survey_within(&mut self, delay: Duration) {
        self.next_survey = self.next_survey.min(Instant::now() + delay);
    }

    fn survey(&mut self) {
        let asked = Instant::now();
        self.next_survey = asked + self.shared.settings.monitor_period;
        for (region, finder) in self.shared.cloud.finders() {
            if self.listing.insert(region.clone()) {
                let (region, client) = (region.clone(), finder.client().clone());
                self.tasks.spawn(async move {
                    Done::Listed { region, asked, inventory: client.inventory().await.map_err(Doubt::from) }
                });
            }
        }
    }

    fn on_done(&mut self, done: Done) {
        match done {
            Done::Listed { region, asked, inventory } => {
                self.listing.remove(&region);
                match (&inventory, self.survey.failure(&region)) {
                    (Err(error), last) if last != Some(error) => {
                        warn!(region, "cannot list guests, still trying: {}", error.message)
                    }
                    (Ok(_), Some(_)) => info!(region, "Proxmox answers again"),
                    _ => {}
                }
                Arc::make_mut(&mut self.survey).update(&region, inventory);
                if self.relisted.is_none() {
                    self.round(&region, asked);
                }
            }
            Done::Judged { uid, verdict, survey } => {
                let is_absent = |verdict: &Verdict| matches!(verdict, Verdict::Absent(_));
                let was_absent =
                    self.roster.get(&uid).is_none_or(|entry| entry.verdict.as_ref().is_some_and(is_absent));
                let is_newly_absent = is_absent(&verdict) && !was_absent;
                self.roster.finish(&uid, Some(verdict), Instant::now());
                if is_newly_absent {
                    self.survey_of_absence = survey;
                    self.survey_within(SETTLING);
                }
                self.reconcile(&uid);
            }
            Done::Wrote { uid, planned_for, superseded } => {
                self.roster.supersede(&uid, superseded);
                self.roster.finish(&uid, None, Instant::now());
                // Otherwise the watch has yet to show the write, or it failed and waits for the next round.
                if self.roster.get(&uid).is_some_and(|entry| entry.node.resource_version != planned_for) {
                    self.reconcile(&uid);
                }
            }
        }
    }

    fn round(&mut self, region: &str, asked: Instant) {
        let round = self.roster.round(region, &self.survey, &self.shared.settings, asked, Instant::now());
        let claimed = self.roster.entries().filter_map(|entry| entry.node.identity.system_uuid).collect();
        for (uid, work) in round.jobs {
            self.look_up(uid, work, Arc::clone(&claimed));
        }
        self.metrics.held.set(round.held.as_ref().map_or(0, |held| held.nodes.len() as i64));
        self.metrics.count(&self.roster);
        if let Some(held) = &round.held {
            self.warn_of_brake(held);
        }
        for uid in self.roster.entries().map(|entry| entry.node.uid.clone()).collect::<Vec<_>>() {
            self.reconcile(&uid);
        }
    }

    fn look_up(&mut self, uid: String, work: Work, claimed: Arc<[Uuid]>) {
        let Some(entry) = self.roster.get(&uid) else { return };
        // A region that had failed by then may answer by now.
        let earlier = &self.survey_of_absence;
        let is_whole = || earlier.regions().all(|region| earlier.inventory(region).is_ok());
        let survey = if work == Work::Delete && is_whole() { earlier } else { &self.survey };
        let (node, survey, shared) = (entry.node.clone(), survey.clone(), self.shared.clone());
        debug!(node = node.name, ?work, "asking Proxmox");
        let (metrics, started) = (self.metrics.clone(), Instant::now());
        self.tasks.spawn(async move {
            let rules = &shared.settings.nodes.addresses;
            let verdict =
                shared.cloud.judge(&Inquiry { node: &node, survey: &survey, rules, claimed: &claimed }).await;
            let failed = matches!(&verdict, Verdict::Unknown(doubt) if doubt.cause != Cause::Awaited);
            metrics.count_reconcile(failed, started.elapsed());
            if let (Work::Delete, Verdict::Absent(proof)) = (work, &verdict) {
                shared.writer.delete(&node, proof).await;
            }
            Done::Judged { uid, verdict, survey }
        });
    }

    fn reconcile(&mut self, uid: &str) {
        let Some(entry) = self.roster.get(uid).filter(|entry| entry.may_be_planned()) else { return };
        let plan = plan(&entry.node, entry.verdict.as_ref(), &self.survey, &self.shared.settings);
        let (events, subject) = (&self.shared.writer.node_events, entry.node.subject());
        for warning in &plan.warnings {
            events.warning(&subject, warning.reason, &warning.message);
        }
        if !plan.changes.is_empty() {
            let (node, shared) = (entry.node.clone(), self.shared.clone());
            let (metrics, started) = (self.metrics.clone(), Instant::now());
            self.roster.begin(uid, Work::Write);
            self.tasks.spawn(async move {
                let written = shared.writer.write(&node, &plan.changes).await;
                metrics.count_reconcile(written.failed, started.elapsed());
                Done::Wrote {
                    uid: node.uid,
                    planned_for: node.resource_version,
                    superseded: written.superseded,
                }
            });
        } else if plan.warnings.is_empty() && entry.verdict.is_some() {
            events.resolved(&subject);
        }
    }

    fn warn_of_brake(&self, Held { nodes, absent, total }: &Held) {
        let nodes: Vec<_> =
            nodes.iter().filter_map(|uid| self.roster.get(uid)).map(|entry| &entry.node).collect();
        let mut names: Vec<_> = nodes.iter().map(|node| node.name.as_str()).collect();
        names.sort_unstable();
        names.truncate(MOST_NAMES_IN_A_MESSAGE);
        let message = format!(
            "{absent} of {total} Nodes look absent at once, which is more than {}%, so none is deleted. Check that the \
             cloud config names the right Proxmox cluster. If the guests are really gone, raise \
             nodes.max_absent_percent in the cloud config, or run: kubectl delete node {}",
            self.shared.settings.nodes.max_absent_percent,
            names.join(" "),
        );
        for node in nodes {
            self.shared.writer.lifecycle_events.warning(&node.subject(), "NodeDeletionHeld", &message);
        }
    }
}
