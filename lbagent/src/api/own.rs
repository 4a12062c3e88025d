//! An owner's stream: accepts it, applies its updates, and tells it when the serving status changes.

use std::sync::Arc;
use std::time::Duration;

use pontoon_proto::v1::{self, own_reply, own_request};
use pontoon_proto::{OwnerId, ServingStatus};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use super::access::{Caller, controller};
use super::invalid;
use crate::agent::Agent;
use lbagent_ipam::{self as ipam, OwnerUpdate};

const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a stream looks at its certificate, the agent's role and its faults.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const SUPERSEDED: &str =
    "a newer stream has taken over for this owner, or the agent needs its complete set again";

type Replies = mpsc::Sender<Result<v1::OwnReply, Status>>;

pub fn start(
    agent: Arc<Agent>,
    caller: Caller,
    requests: Streaming<v1::OwnRequest>,
) -> ReceiverStream<Result<v1::OwnReply, Status>> {
    let (replies, outgoing) = mpsc::channel(1);
    tokio::spawn(async move {
        if let Err(status) = serve(agent, caller, requests, &replies).await {
            drop(replies.send(Err(status)).await);
        }
    });
    ReceiverStream::new(outgoing)
}

async fn serve(
    agent: Arc<Agent>,
    caller: Caller,
    mut requests: Streaming<v1::OwnRequest>,
    replies: &Replies,
) -> Result<(), Status> {
    let first = timeout(OPEN_TIMEOUT, requests.message()).await.unwrap_or(Ok(None))?;
    let Some(v1::OwnRequest { kind: Some(own_request::Kind::Open(owner)), notifications, cluster }) = first
    else {
        return Err(Status::invalid_argument("a stream must start with `open`"));
    };
    let owner = caller.act_for(controller(&owner)?)?;
    let mut stream = Stream { agent, caller, owner, notifications, superseded: CancellationToken::new() };
    if let Some(cluster) = cluster.filter(|_| stream.caller.scope().is_some()) {
        let (peers, scope, at) =
            (stream.agent.catch_up().await, stream.owner.clone(), stream.caller.request());
        stream.check_access()?;
        stream.owner =
            stream.agent.commit(move |state| state.allocator.identify(&scope, cluster, &peers, at)).await?;
    }
    stream.check_access()?;
    // While the owner is connected we copy nothing for it, so learn now what "as stored" should mean.
    stream.agent.state().await.streams.remove(&stream.owner).inspect(CancellationToken::cancel);
    stream.agent.catch_up().await;
    stream.check_access()?;
    let accepted = stream.open().await?;
    tracing::info!(owner = %stream.owner, certificate = stream.caller.0.serial, "an owner has connected");
    let result = stream.follow(accepted, requests, replies).await;
    let cause = result.as_ref().err().map_or("it closed the stream", Status::message);
    tracing::info!(owner = %stream.owner, "an owner has gone: {cause}");
    stream.close().await;
    result
}

struct Stream {
    agent: Arc<Agent>,
    caller: Caller,
    owner: OwnerId,
    /// Whether the client takes replies that it has not asked for.
    notifications: bool,
    superseded: CancellationToken,
}

impl Stream {
    fn check_access(&self) -> Result<(), Status> {
        let revocations = self.agent.revocations.borrow();
        if revocations.owners.contains(&self.owner) {
            return Err(Status::permission_denied(format!(
                "an administrator has revoked the owner {}",
                self.owner
            )));
        }
        self.caller.check(&revocations)
    }

    async fn open(&self) -> Result<v1::Accepted, Status> {
        let (owner, token, at) = (self.owner.clone(), self.superseded.clone(), self.caller.request());
        let touched = owner.clone();
        self.agent.commit(move |state| state.allocator.touch(&touched, at)).await?;
        // Under the lock that every update takes, so that the older stream writes nothing after this.
        let mut state = self.agent.state().await;
        if let Some(older) = state.streams.insert(owner, token) {
            older.cancel();
        }
        Ok(v1::Accepted {
            agent: self.agent.name.clone(),
            members: state.allocator.policy().members.clone(),
            member_addresses: self.agent.peers.member_addresses.clone(),
            generation: state.allocator.generation(&self.owner),
        })
    }

    async fn close(&self) {
        let (owner, token, at) = (self.owner.clone(), self.superseded.clone(), self.caller.request());
        let closed = self.agent.commit(move |state| {
            if token.is_cancelled() {
                return Ok(());
            }
            state.streams.remove(&owner);
            state.allocator.touch(&owner, at)
        });
        drop(closed.await);
    }

    async fn follow(
        &self,
        accepted: v1::Accepted,
        mut requests: Streaming<v1::OwnRequest>,
        replies: &Replies,
    ) -> Result<(), Status> {
        let (mut revocations, mut clock) = (self.agent.revocations.subscribe(), interval(CHECK_INTERVAL));
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut problems, mut last_sent) = (self.agent.backends.problems.clone(), ServingStatus::default());
        let (mut reply, mut has_set) = (Some(own_reply::Kind::Accepted(accepted)), false);
        loop {
            self.check_access()?;
            if self.notifications && has_set && reply.is_none() {
                reply = self.serving_changes(&mut last_sent).await.map(own_reply::Kind::Serving);
            }
            let request = tokio::select! {
                () = self.superseded.cancelled() => return Err(Status::aborted(SUPERSEDED)),
                _ = revocations.changed() => continue,
                _ = clock.tick() => continue,
                Ok(()) = problems.changed() => continue,
                room = replies.reserve(), if reply.is_some() => {
                    let Ok(room) = room else { return Ok(()) };
                    room.send(Ok(v1::OwnReply { kind: reply.take() }));
                    continue;
                }
                request = requests.message(), if reply.is_none() => request?,
            };
            let update = match request.map(|request| request.kind) {
                None => return Ok(()),
                Some(Some(own_request::Kind::Update(update))) if has_set || update.complete => update,
                Some(_) => {
                    return Err(Status::invalid_argument(
                        "`open` is followed by a complete set, then by updates",
                    ));
                }
            };
            has_set = true;
            self.check_access()?;
            let outcomes = self.apply(update).await?;
            // The update may have evicted another of the owner's entries, which an answer would confirm.
            if self.superseded.is_cancelled() {
                return Err(Status::aborted(SUPERSEDED));
            }
            let serving =
                self.serving_changes(&mut last_sent).await.unwrap_or_else(|| last_sent.message(&last_sent));
            reply = Some(own_reply::Kind::Applied(v1::Applied { outcomes, serving: Some(serving) }));
        }
    }

    /// What has changed since `last_sent`, if anything has.
    async fn serving_changes(&self, last_sent: &mut ServingStatus) -> Option<v1::ServingStatus> {
        let before = std::mem::replace(last_sent, self.agent.serving_status_of(&self.owner).await);
        (before != *last_sent).then(|| last_sent.message(&before))
    }

    async fn apply(&self, update: v1::Update) -> Result<Vec<v1::Outcome>, Status> {
        let update = OwnerUpdate::parse(self.owner.clone(), update).map_err(invalid)?;
        let (token, at) = (self.superseded.clone(), self.caller.request());
        let applied = self.agent.commit_addresses(false, move |state| {
            if token.is_cancelled() {
                return Err(ipam::Error::Conflict(SUPERSEDED.into()));
            }
            Ok(state.allocator.update(&update, at))
        });
        let outcomes = applied.await?;
        self.agent.confirm(self.owner.clone()).await?;
        Ok(outcomes.into_iter().map(Into::into).collect())
    }
}
