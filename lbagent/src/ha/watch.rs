//! The loop beside keepalived: it listens, decides, and tells keepalived and the peers. Twice an advert.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::configs::{self, BASE_PRIORITY, Files};
use super::copies::{Inbox, Progress, Receiver};
use super::daemon::Daemon;
use super::election::{Decision, Election, Peer, Standing};
use super::heartbeat::{Heartbeat, Seal};
use super::link::{HEARD_ROUNDS, Link};
use super::sender::Sender;
use super::{Role, Status, View, Wishes};
use crate::config::Group;
use crate::kernel::gate::{CONNTRACK_SYNC_PORT, PREEMPTING_SET, sync_lease};
use crate::kernel::layout::Side;
use crate::kernel::netlink::nftables::Nftables;
use crate::kernel::netlink::route::Routing;
use crate::kernel::{Context, Error, Kernel, notes};

/// Rounds that a new agent listens before it stands for election, so that it knows who is there.
const LISTEN_ROUNDS: u64 = 2 * HEARD_ROUNDS;
const NEIGHBOUR_PERIOD: u64 = 40;
const OFFERED_WITNESSES: usize = 3;
/// Reading the socket table is the dearest thing in a round.
const INBOX_PERIOD: u64 = 20;
/// A peer that is silent for less was only busy.
const ABSENT_ROUNDS: u64 = 4 * HEARD_ROUNDS;
/// Ample for two masters that have just met to part.
const CONTEST_ROUNDS: u64 = 2 * HEARD_ROUNDS;

/// What the heartbeats of one round have changed.
#[derive(Default)]
struct News {
    /// A peer is back after an absence.
    returned: bool,
    /// A peer names other witnesses than before.
    witnesses: bool,
}

pub struct Watch {
    kernel: Kernel,
    group: Group,
    files: Files,
    seal: Seal,
    wishes: Arc<Wishes>,
    routing: Routing,
    nftables: Nftables,
    /// The outside, the inside if there is one, and the private link if there is one.
    links: Vec<Link>,
    daemons: [Daemon; 2],
    election: Election,
    sender: Sender,
    receiver: Receiver,
    round: u64,
    /// Each peer's last heartbeat, and its round.
    peers: BTreeMap<usize, (Heartbeat, u64)>,
    /// What keepalived's files say.
    told: Decision,
    /// Whether an earlier run had entered the election. That stands until the store has been judged.
    was_eligible: bool,
    me: Standing,
    rivalled: bool,
    /// The last round in which it was active without any network.
    cut_off: Option<u64>,
    /// When this agent last held the lease, or may have.
    served: Option<Instant>,
    /// The peer whose connections the replicas may be audited against.
    authority: Option<String>,
}

impl Watch {
    /// Must be called inside the namespace.
    pub fn new(
        kernel: Kernel,
        group: Group,
        files: Files,
        secret: [u8; 32],
        wishes: Arc<Wishes>,
    ) -> Result<Self, Error> {
        let layout = Arc::clone(&kernel.layout);
        let names = layout.sides().map(|side| &side.link).chain(&group.peer_interface);
        let links = names.map(|name| Link::open(name, layout.has_ipv6()).cannot(format!("listen on {name}")));
        let number = |path| fs::read_to_string(path).ok()?.trim().parse::<i16>().ok();
        let priority = number(&files.priority)
            .and_then(|offset| u8::try_from(offset.saturating_add(BASE_PRIORITY)).ok());
        let told = Decision {
            hold: number(&files.hold) != Some(0),
            priority: priority.unwrap_or(1),
            preempt: false,
        };
        let mut watch = Self {
            links: links.collect::<Result<_, _>>()?,
            seal: Seal::new(secret, &layout.shared_mac(&layout.outside)),
            routing: Routing::open().cannot("open a netlink socket")?,
            nftables: Nftables::open().cannot("reach nftables")?,
            daemons: [Daemon::keepalived(&files), Daemon::conntrackd(&files)],
            election: Election::new(
                group.index(),
                group.members.len(),
                group.advert_interval / 2,
                priority.filter(|_| !told.hold),
            ),
            sender: Sender::start(&kernel, &files)?,
            receiver: Receiver::default(),
            round: 0,
            peers: BTreeMap::new(),
            was_eligible: !told.hold,
            me: Standing::default(),
            rivalled: false,
            cut_off: None,
            served: (!told.hold).then(Instant::now),
            authority: None,
            told,
            kernel,
            group,
            files,
            wishes,
        };
        watch.write(told)?;
        let texts = [configs::keepalived, configs::conntrackd]
            .map(|render| render(&layout, &watch.group, &watch.files));
        for (daemon, text) in watch.daemons.iter_mut().zip(texts) {
            let text =
                text.ok_or_else(|| Error::Setup("every member of the group needs a fixed address".into()))?;
            daemon.configure(&text).cannot(format!("configure {}", daemon.name))?;
            daemon
                .keep_running()
                .cannot(format!("start {0} (a group needs it: apt install {0})", daemon.name))?;
        }
        Ok(watch)
    }

    pub fn period(&self) -> Duration {
        self.group.advert_interval / 2
    }

    /// Runs until the last handle is gone.
    pub fn run(mut self, views: &watch::Sender<View>) {
        let mut last_error = String::new();
        while !views.is_closed() {
            let began = Instant::now();
            match self.step() {
                Ok(view) => drop(views.send_if_modified(|shown| show(shown, view))),
                Err(error) if error.report() == last_error => {}
                Err(error) => {
                    last_error = error.report();
                    tracing::error!("{last_error}");
                }
            }
            std::thread::sleep(self.period().saturating_sub(began.elapsed()).max(self.period() / 2));
        }
    }

    fn step(&mut self) -> Result<View, Error> {
        self.round += 1;
        let news = self.listen();
        let peers = self.heard();
        let mut faults = Vec::new();
        let before = self.me;
        self.me = self.examine(!peers.is_empty(), &news, &mut faults)?;
        self.copy(&peers);

        // Switches may have learnt the shared addresses from a rival, or from a peer that was cut off.
        let rivalled = self.me.active && peers.iter().any(|peer| peer.standing.active);
        let was_rivalled = std::mem::replace(&mut self.rivalled, rivalled);
        if self.me.active && (!before.active || news.returned || (was_rivalled && !rivalled)) {
            self.kernel.announce();
        }

        let mut decision = self.election.decide(self.me, &peers, self.wishes.leaving.load(Ordering::Relaxed));
        if self.round <= LISTEN_ROUNDS && !self.me.active {
            decision.hold = self.told.hold;
        }
        if decision.preempt && !self.told.preempt {
            tracing::warn!("taking over, since no agent runs beside the keepalived that advertises");
        }
        if decision != self.told {
            self.write(decision)?;
        }
        if decision.preempt {
            let time = self.group.advert_interval * 10;
            self.nftables.add_mark(PREEMPTING_SET, time).cannot("ignore the master's adverts")?;
        }
        self.speak();
        Ok(self.view(&peers, faults))
    }

    fn listen(&mut self) -> News {
        let Self { group, round, .. } = self;
        let member = |name: &str| {
            group
                .members
                .iter()
                .position(|member| member.name.as_str() == name)
                .filter(|index| *index != group.index())
        };
        let mut news = News::default();
        for link in &mut self.links {
            for (index, heartbeat) in link.listen(*round, &self.seal, member) {
                let before = self.peers.get(&index);
                news.returned |= before.is_none_or(|(_, last)| *round - last > ABSENT_ROUNDS);
                news.witnesses |= before.is_none_or(|(old, _)| {
                    old.witnesses != heartbeat.witnesses || old.inside_witnesses != heartbeat.inside_witnesses
                });
                self.peers.insert(index, (heartbeat, *round));
            }
        }
        news
    }

    fn link(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    fn heard(&self) -> Vec<Peer> {
        let election = self.link(&self.kernel.layout.node_side().link);
        let recent = self.peers.iter().filter(|(_, (_, last))| self.round - last < HEARD_ROUNDS);
        let peer = |(&index, (heartbeat, _)): (&usize, &(Heartbeat, u64))| Peer {
            index,
            standing: heartbeat.standing,
            split: !election.is_some_and(|link| link.hears(index, self.round, 2 * HEARD_ROUNDS)),
        };
        recent.map(peer).collect()
    }

    /// Looks at this agent's own health.
    fn examine(&mut self, has_peers: bool, news: &News, faults: &mut Vec<String>) -> Result<Standing, Error> {
        let sides = self.kernel.layout.sides().count();
        // A new agent has met nobody yet, and would blame its own network for the silence of a peer.
        let needed = self.links.iter().take(sides).any(Link::lacks_witnesses);
        if news.witnesses || needed || self.round % NEIGHBOUR_PERIOD == 1 {
            faults.extend(self.meet_witnesses().cannot("list neighbours").err().map(|error| error.report()));
        }
        let stuck = self.wishes.stuck.load(Ordering::Relaxed);
        let mut me = Standing { priority: self.told.priority, stuck, ..Standing::default() };
        for link in self.links.iter_mut().take(sides) {
            link.examine(self.round, has_peers);
            if link.is_lost() {
                let found = self.routing.link(&link.name).cannot(format!("read {}", link.name))?;
                let carrier = found.is_some_and(|found| found.carrier);
                me.lost += 1;
                me.unplugged += u8::from(!carrier);
                faults.push(format!(
                    "{} on {}",
                    if carrier { "nobody answers" } else { "no carrier" },
                    link.name
                ));
            }
        }
        let [elects, _] = self.daemons.each_mut().map(|daemon| match daemon.keep_running() {
            Ok(true) => true,
            outcome => {
                let cause = outcome.err().map(|error| format!(": {error}")).unwrap_or_default();
                faults.push(format!("{} is not running{cause}", daemon.name));
                false
            }
        });
        me.eligible = elects && self.wishes.eligible().unwrap_or(self.was_eligible);
        me.active = self.nftables.holds_lease().cannot("read the lease")?;
        Ok(me)
    }

    fn meet_witnesses(&mut self) -> std::io::Result<()> {
        let layout = &self.kernel.layout;
        for (side, link) in layout.sides().zip(&mut self.links) {
            let is_outside = *side == layout.outside;
            if is_outside && !layout.routers.is_empty() {
                // Other guests of this host would still answer when its uplink is down.
                link.meet(layout.routers.iter().copied());
                continue;
            }
            let mut hosts = Vec::new();
            for (heartbeat, _) in self.peers.values() {
                hosts.extend(if is_outside { &heartbeat.witnesses } else { &heartbeat.inside_witnesses });
            }
            for name in [&side.link, &side.floating] {
                if let Some(found) = self.routing.link(name)? {
                    hosts.extend(self.routing.neighbours(found.index)?);
                }
            }
            link.meet(hosts.into_iter().filter(|host| !self.kernel.container.contains(host)));
        }
        Ok(())
    }

    /// Sends or follows copies of the connection table.
    fn copy(&mut self, peers: &[Peer]) {
        self.authority = None;
        if self.me.active {
            self.served = Some(Instant::now());
            self.receiver = Receiver::default();
            self.me.caught_up = true;
            let needs = peers.iter().filter_map(|peer| Some(self.peers.get(&peer.index)?.0.copies.needs));
            if usize::from(self.me.lost) >= self.kernel.layout.sides().count() {
                self.cut_off = Some(self.round);
            }
            // An agent that was cut off has nothing but stale connections to offer, until it has won the election.
            if self.cut_off.is_none_or(|round| self.round - round > CONTEST_ROUNDS) {
                self.sender.serve(needs.max().unwrap_or(0), self.wishes.copy.load(Ordering::Relaxed));
            }
            return;
        }
        self.sender.stand_by();
        let Some(sync) = self.kernel.layout.sync_link() else { return };
        let recent = |index| {
            self.link(&sync.interface).is_some_and(|link| link.hears(index, self.round, ABSENT_ROUNDS))
        };
        let active =
            self.peers.iter().find(|(index, (heartbeat, _))| heartbeat.standing.active && recent(**index));
        // Any sooner, a removal here would be copied to the peer, or the peer may be about to step back.
        let settled = sync_lease(&self.group).max(self.group.advert_interval * 5);
        if self.served.is_none_or(|served| served.elapsed() > settled) {
            self.authority = active.map(|(_, (heartbeat, _))| heartbeat.name.clone());
        }
        let active = active.map(|(index, (heartbeat, _))| (*index, heartbeat.copies));
        if let Some((_, progress)) = active
            && let Some(audit) = self.wishes.take_audit()
        {
            self.receiver.audited(audit.round, audit.removed, progress.started);
        }
        let table = if sync.ipv6 { "/proc/thread-self/net/udp6" } else { "/proc/thread-self/net/udp" };
        let inbox = || Inbox::parse(&fs::read_to_string(table).ok()?, CONNTRACK_SYNC_PORT);
        if self.receiver.has_news(active) || self.round.is_multiple_of(INBOX_PERIOD) {
            self.receiver.follow(self.round, active, inbox());
        }
        let unreachable = active.is_none() && peers.iter().any(|peer| peer.standing.active);
        // With no active peer there is nothing to audit against, and what it has is the best there is.
        let ready = if active.is_some() { self.receiver.is_caught_up() } else { self.receiver.has.is_some() };
        self.me.caught_up = ready && !unreachable;
    }

    /// The priority goes first, so that keepalived never enters the election with an old one.
    fn write(&mut self, decision: Decision) -> Result<(), Error> {
        let offset = i16::from(decision.priority) - BASE_PRIORITY;
        for (path, value) in [(&self.files.priority, offset), (&self.files.hold, decision.hold.into())] {
            notes::replace(path, format!("{value}\n").as_bytes())
                .cannot(format!("write {}", path.display()))?;
        }
        self.told = decision;
        Ok(())
    }

    fn speak(&mut self) {
        let payload = self.seal.encode(&Heartbeat {
            name: self.group.name.to_string(),
            standing: self.me,
            copies: Progress {
                started: self.sender.started,
                finished: self.sender.finished(),
                needs: self.receiver.needs,
                has: self.receiver.has,
            },
            witnesses: self.witnesses_to_offer(Some(&self.kernel.layout.outside)),
            inside_witnesses: self.witnesses_to_offer(self.kernel.layout.inside.as_ref()),
        });
        for link in &mut self.links {
            link.speak(self.round, self.group.members.len() - 1, &payload);
        }
    }

    /// The group's own members are left out: a standby needs witnesses when those have fallen silent.
    fn witnesses_to_offer(&self, side: Option<&Side>) -> Vec<IpAddr> {
        let link = side.filter(|_| self.me.active).and_then(|side| self.link(&side.link));
        let members = self.group.members.iter().flat_map(|member| &member.fixed);
        let is_stranger = |host: &IpAddr| members.clone().all(|fixed| fixed.addr() != *host);
        link.into_iter()
            .flat_map(Link::witnesses)
            .copied()
            .filter(is_stranger)
            .take(OFFERED_WITNESSES)
            .collect()
    }

    fn view(&self, peers: &[Peer], mut faults: Vec<String>) -> View {
        let others = self.group.members.iter().enumerate().filter(|(index, _)| *index != self.group.index());
        for (index, member) in others.filter(|_| self.round > ABSENT_ROUNDS) {
            let deaf = self.links.iter().filter(|link| !link.hears(index, self.round, ABSENT_ROUNDS));
            faults.extend(deaf.map(|link| format!("{} is not heard on {}", member.name, link.name)));
        }
        let role = match (self.me.active, self.told.hold) {
            (true, _) => Role::Active,
            (false, false) => Role::Standby,
            (false, true) => Role::Held,
        };
        let peers = peers.iter().filter_map(|peer| Some(self.peers.get(&peer.index)?.0.clone())).collect();
        View {
            status: Status { role, faults, caught_up: self.me.caught_up },
            me: self.me,
            copies_started: self.sender.started,
            authority: self.authority.clone(),
            unaudited: self.receiver.unaudited,
            peers,
        }
    }
}

/// Replaces the view, logs what is news, and returns whether anything differs.
fn show(shown: &mut View, view: View) -> bool {
    let (old, new) = (&shown.status, &view.status);
    if old.role != new.role {
        tracing::info!(role = ?new.role, "the role has changed");
    }
    new.faults.iter().filter(|fault| !old.faults.contains(fault)).for_each(|fault| tracing::warn!("{fault}"));
    old.faults
        .iter()
        .filter(|fault| !new.faults.contains(fault))
        .for_each(|fault| tracing::info!("no longer: {fault}"));
    let changed = *shown != view;
    *shown = view;
    changed
}
