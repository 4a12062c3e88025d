//! Many machines at once, until all their VMs run.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::fleet::{self, Fleet};
use super::{Bench, critical_path, each};
use crate::report::{Figure, Target};
use crate::sample::interleave;

/// Tasks take this share of their real time. The provider's own pauses are not shortened, so they weigh more.
const TIME_SCALE: f64 = 0.2;
/// More clones than this time out on their storage's lock. It is also the provider's default.
const CLONES_AT_ONCE: usize = 3;
pub const SHORT_POLLS: &str = "--poll-interval=100ms";

pub async fn measure(bench: &Bench<'_>) -> Result<Vec<Figure>> {
    let stage = &*bench.stage_without_agents().await?;
    let (count, time_scale) = bench.size((100, TIME_SCALE), (4, 0.005));
    let least = critical_path::of(count, CLONES_AT_ONCE).await?.as_secs_f64() * time_scale;

    let sample = async |_| {
        let proxmox = fleet::proxmox(time_scale).await?;
        proxmox.limit_parallel_clones(CLONES_AT_ONCE);
        let fleet = Fleet::start(stage, proxmox, bench.size(&[], &[SHORT_POLLS])).await?;
        fleet.proxmox.take_calls();
        let started = Instant::now();
        fleet.boot(0..count).await?;
        let seconds = started.elapsed().as_secs_f64();
        let running = fleet.proxmox.guests().iter().filter(|guest| guest.running).count();
        ensure!(running == count, "{running} VMs run");
        Ok((seconds, fleet.proxmox.take_calls().len() as f64 / count as f64))
    };
    let samples = interleave("machines", bench.rounds(3), ["seconds, and calls for each"], sample).await;
    let [ours] = samples.map_err(|error| stage.lab.explain(error))?;
    let least = vec![least; ours.len()];
    Ok(vec![
        Figure::compare("machines", &each(&ours, |sample| sample.0), &least, "s", Target::RatioAtMost(1.2)),
        Figure::of("machines/proxmox-calls", &each(&ours, |sample| sample.1), "each", Target::None),
    ])
}
