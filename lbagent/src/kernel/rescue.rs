//! Puts back conntrack entries that IPVS deletes by mistake.
//!
//! Whenever IPVS forgets a connection, it deletes the conntrack entry that has the same ports. In a group that can
//! be a live one: a client has reused a port, and IPVS's copy of the old connection expires or is replaced after
//! conntrackd has brought the new one. Or the connection has moved to a peer, and IPVS hears no more of it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use pontoon_proto::Protocol;

use super::Kernel;
use super::error::{Context, Error};
use super::netlink::conntrack::Casualties;

const WARNING_PAUSE: Duration = Duration::from_mins(1);

/// Listens until the last handle is gone. The worker does the rest, so that no backend leaves meanwhile.
pub fn start(kernel: &Kernel, mut casualties: Casualties) -> Result<(), Error> {
    let (jobs, rescued) = (Arc::downgrade(&kernel.jobs), Arc::clone(&kernel.rescued));
    kernel.namespace.spawn("rescue", move || {
        let mut warned: Option<Instant> = None;
        while let (next, Some(jobs)) = (casualties.next(), jobs.upgrade()) {
            let casualty = match next.cannot("follow conntrack's deletions") {
                Ok(Some(casualty)) => casualty,
                Ok(None) => continue,
                Err(error) => return tracing::error!("{}", error.report()),
            };
            // IPVS's copy of a UDP flow often expires first, which is no sign of anything stale.
            let is_tcp = casualty.server.protocol == Protocol::Tcp;
            // One at a time, so that a backlog stays in the socket's bounded buffer.
            let (done, outcome) = mpsc::sync_channel(1);
            let _ = jobs.send(Box::new(move |worker| drop(done.send(worker.rescue(&casualty)))));
            match outcome.recv() {
                Ok(Ok(true)) if is_tcp => rescued.store(true, Ordering::Relaxed),
                Ok(Err(error)) if warned.is_none_or(|last| last.elapsed() > WARNING_PAUSE) => {
                    warned = Some(Instant::now());
                    tracing::warn!("{}", error.report());
                }
                _ => {}
            }
        }
    })
}
