//! Half an hour in which Services, Nodes and machines come and go, each under a name never used before.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pontoon_lab::{Options, retry};

use super::fleet::{self, Fleet};
use super::machines::SHORT_POLLS;
use super::services::Services;
use super::vms::{self, Vms};
use super::{AGENT, Bench, CCM, PROVIDER, Stage, each};
use crate::report::{Figure, Target};
use crate::sample::median;
use crate::usage::Usage;

const LENGTH: Duration = Duration::from_mins(30);
/// The least that a cycle takes.
const CYCLE: Duration = Duration::from_secs(5);
const SERVICES_A_CYCLE: usize = 5;
/// Above those of the other benchmarks, with which a quick run shares its lab.
const FIRST_VM: u32 = 1000;

pub async fn measure(bench: &Bench<'_>) -> Result<Vec<Figure>> {
    let stage = &*bench.stage(Options { agents: 2, ..Options::default() }).await?;
    let history = churn(bench, stage).await.map_err(|error| stage.lab.explain(error))?;

    // The first sixth is left out: caches fill in it, and allocators find their size.
    let sixth = (history.len() / 6).max(1);
    let (early, late) =
        (&history[sixth.min(history.len() - sixth)..][..sixth], &history[history.len() - sixth..]);
    let mut figures = vec![Figure::new("soak/cycles", history.len() as f64, None, "cycles", Target::None)];
    for (index, (program, _)) in history[0].iter().enumerate() {
        let flat = |what: &str, field: fn(&Usage) -> f64, unit, limit| {
            let [late, early] = [late, early].map(|part| median(&each(part, |usage| field(&usage[index].1))));
            let figure = Figure::new(
                &format!("soak/{program}/{what}"),
                late,
                Some(early),
                unit,
                Target::RatioAtMost(limit),
            );
            figure.emulated(program.starts_with("lb") && stage.is_emulated())
        };
        figures.push(flat("memory", |usage| usage.anonymous_mib, "MiB", 1.05));
        // There are so few that one pooled connection is several percent.
        figures.push(flat("files", |usage| usage.open_files, "open", 1.1));
    }
    Ok(figures)
}

/// Gives what each program used after each cycle.
async fn churn(bench: &Bench<'_>, stage: &Stage) -> Result<Vec<Vec<(String, Usage)>>> {
    let (lab, standing) = (&stage.lab, bench.size(100, SERVICES_A_CYCLE + 1));
    let services = Services::served(stage, standing).await?;
    let fleet = Fleet::start(stage, fleet::proxmox(0.005).await?, &[SHORT_POLLS]).await?;
    let (started, mut history) = (Instant::now(), Vec::new());
    loop {
        let cycle = history.len();
        let pace = tokio::time::sleep(bench.size(CYCLE, Duration::ZERO));
        let first = cycle * SERVICES_A_CYCLE;
        tokio::try_join!(
            replace_services(stage, &services, first, standing),
            node_comes_and_goes(stage, FIRST_VM + u32::try_from(cycle)?),
            machine_comes_and_goes(&fleet, cycle),
        )
        .with_context(|| format!("in cycle {cycle}"))?;
        pace.await;

        let mut used = vec![
            ("ccm".into(), Usage::on_machine(lab, CCM)?),
            ("provider".into(), Usage::on_machine(lab, PROVIDER)?),
        ];
        for agent in lab.agents().into_iter().filter(|agent| agent.number() <= lab.options().agents) {
            used.push((agent.name().into(), Usage::in_container(&agent, AGENT).await?));
        }
        let words = used
            .iter()
            .map(|(name, it)| format!("; {name} {:.2} MiB, {} files", it.anonymous_mib, it.open_files));
        eprintln!("soak, {} s{}", started.elapsed().as_secs(), words.collect::<String>());
        history.push(used);
        if started.elapsed() >= bench.size(LENGTH, Duration::ZERO) {
            return Ok(history);
        }
    }
}

/// The oldest go, one is edited, and each new one is asked for an answer.
async fn replace_services(stage: &Stage, services: &Services, oldest: usize, standing: usize) -> Result<()> {
    for number in oldest..oldest + SERVICES_A_CYCLE {
        services.remove(number).await?;
        let vip = services.add(number + standing, async { Ok(()) }).await?;
        // The Node that comes and goes answers nothing, and has a share until its health check fails.
        retry("an answer", || stage.lab.client().get((vip, 80))).await?;
    }
    services.change_scheduler(oldest + standing, "lc").await
}

async fn node_comes_and_goes(stage: &Stage, number: u32) -> Result<()> {
    let vms = Vms(stage);
    vms.add_vm(number);
    vms.join(number..number + 1, None, vms.watch().await?).await?;
    let mut watch = vms.watch().await?;
    vms.remove_vm(number);
    vms.fall_silent(number).await?;
    watch.gone(&vms::name(number)).await
}

async fn machine_comes_and_goes(fleet: &Fleet, number: usize) -> Result<()> {
    fleet.boot(number..number + 1).await?;
    fleet.join(number..number + 1).await?;
    fleet.remove(number).await
}
