//! Many Nodes that join at once, and what they cost Proxmox then and afterwards.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::cost::Cost;
use super::vms::Vms;
use super::{Bench, Side, Stage};
use crate::report::{Figure, Target};
use crate::sample::interleave;

/// Far shorter than the default, and with every Node always due for a refresh: no period can cost more.
const PERIOD: Duration = Duration::from_millis(200);

pub async fn measure(bench: &Bench<'_>) -> Result<Vec<Figure>> {
    let (stage, count) = (&*bench.stage_without_agents().await?, bench.size(500, 10));
    let vms = Vms(stage);
    (0..=count).for_each(|number| vms.add_vm(number));
    let both = async { Ok([joining(bench, stage, count).await?, settled(bench, stage, count).await?]) };
    Ok(both.await.map_err(|error| stage.lab.explain(error))?.into_iter().flatten().collect())
}

async fn joining(bench: &Bench<'_>, stage: &Stage, count: u32) -> Result<Vec<Figure>> {
    let (vms, ccm, proxmox) = (Vms(stage), stage.lab.ccm(), stage.lab.proxmox());
    // One more Node shows that a CCM has started, and what it writes.
    let start_ccm = async || {
        ccm.start().await?;
        vms.join(count..count + 1, None, vms.watch().await?).await?;
        let model = vms.get(count).await?;
        vms.delete_nodes(count..count + 1).await.map(|()| model)
    };
    let model = start_ccm().await?;
    ccm.stop().await?;

    let mut calls = Vec::new();
    let sample = async |side| {
        if side == Side::Pontoon {
            start_ccm().await?;
        }
        let join = vms.join(0..count, (side == Side::Bare).then_some(&model), vms.watch().await?);
        proxmox.take_calls();
        let cost = Cost::of(stage, "nodes", join).await?;
        if side == Side::Pontoon {
            calls.push(proxmox.take_calls().len() as f64 / f64::from(count));
        }
        ccm.stop().await?;
        vms.delete_nodes(0..count).await?;
        Ok(cost)
    };
    let [ours, bare] = interleave("nodes", bench.rounds(7), [Side::Pontoon, Side::Bare], sample).await?;
    let mut figures = Cost::figures("nodes", &ours, &bare, count.try_into()?, Target::RatioAtMost(1.5));
    figures.push(Figure::of("nodes/proxmox-calls", &calls, "each", Target::AtMost(3.0)));
    Ok(figures)
}

/// The baseline is a tenth of the Nodes.
async fn settled(bench: &Bench<'_>, stage: &Stage, count: u32) -> Result<Vec<Figure>> {
    let (vms, ccm, proxmox, periods) = (Vms(stage), stage.lab.ccm(), stage.lab.proxmox(), bench.size(40, 2));
    let flags = ["node-monitor-period", "node-status-update-frequency"];
    ccm.set_args(flags.map(|flag| format!("--{flag}={}ms", PERIOD.as_millis())));
    ccm.start().await?;
    let writes = async || anyhow::Ok(stage.kubernetes.writes().await?.values().sum::<f64>());
    let calls_after_adding = async |numbers| {
        vms.join(numbers, None, vms.watch().await?).await?;
        stage.kubernetes.quiet().await?;
        let before = writes().await?;
        proxmox.take_calls();
        tokio::time::sleep(PERIOD * periods).await;
        let calls = proxmox.take_calls().len() as f64 / f64::from(periods);
        anyhow::Ok((calls, writes().await? - before))
    };
    let ((few, _), (all, written)) =
        (calls_after_adding(0..count / 10).await?, calls_after_adding(count / 10..count).await?);
    ccm.stop().await?;
    ccm.set_args([""; 0]);
    vms.delete_nodes(0..count).await?;
    ensure!(bench.cli.quick || all >= 0.9 * few, "the CCM has fallen behind its periods");
    Ok(vec![
        // A period that straddles either end of the count makes them differ a little.
        Figure::new("nodes/proxmox-calls-afterwards", all, Some(few), "a period", Target::RatioAtMost(1.1)),
        Figure::new("nodes/writes-afterwards", written, None, "writes", Target::AtMost(0.0)),
    ])
}
