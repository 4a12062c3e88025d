//! Whom each load balancer answers. Every probe is one connection, and is never tried again.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use pontoon_lab::{Answer, Lab};

use crate::failover::WEB;

/// How much longer than a connection that is admitted one that is not is waited for.
const MARGIN: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Probe {
    pub what: String,
    pub from: IpAddr,
    pub to: SocketAddr,
    pub answers: bool,
}

pub async fn check(lab: &Lab, probes: &[Probe]) -> Result<()> {
    let (open, closed): (Vec<_>, Vec<_>) = probes.iter().partition(|probe| probe.answers);
    try_join_all(open.into_iter().map(|probe| probe.is_answered(lab))).await?;
    if closed.is_empty() {
        return Ok(());
    }
    // Silence proves nothing unless something else is answered meanwhile, and it need not be waited for much longer.
    let (from, to) = (lab.client().address(), (WEB.v4(), 80).into());
    let control = Probe { what: "the entry of lbmanager.yaml".into(), from, to, answers: true };
    let silent = try_join_all(closed.into_iter().map(|probe| probe.is_not_answered(lab)));
    tokio::select! {
        biased;
        Err(error) = silent => Err(error),
        answered = async {
            control.is_answered(lab).await?;
            tokio::time::sleep(MARGIN).await;
            Ok(())
        } => answered,
    }
}

impl Probe {
    async fn is_answered(&self, lab: &Lab) -> Result<()> {
        let Self { what, from, to, .. } = self;
        let answer = async { Answer::by_http(lab.client().connect_from((*from, 0), *to).await?).await };
        let answer = answer.await.with_context(|| format!("{what} at {to} does not answer {from}"))?;
        ensure!(answer.client == *from, "{what} at {to} took {from} for {}", answer.client);
        Ok(())
    }

    async fn is_not_answered(&self, lab: &Lab) -> Result<()> {
        let Self { what, from, to, .. } = self;
        match lab.client().connect_from((*from, 0), *to).await {
            Ok(_) => bail!("{what} at {to} admits {from}"),
            Err(_) => Ok(()),
        }
    }
}
