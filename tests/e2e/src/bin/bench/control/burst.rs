//! Many Services at once, until all have addresses.

use anyhow::Result;

use super::cost::Cost;
use super::services::{Services, start_ccm};
use super::{Bench, Side};
use crate::report::{Figure, Target};
use crate::sample::interleave;

pub async fn measure(bench: &Bench<'_>) -> Result<Vec<Figure>> {
    let (stage, count) = (&*bench.usual_stage().await?, bench.services());
    let ccm = stage.lab.ccm();
    // Neither side is to pay for the code that the API server and the emulator have yet to load.
    let warm_up = Services::served(stage, count / 5).await?;
    ccm.stop().await?;
    warm_up.clear(count / 5).await?;

    // The CCM is stopped between its own samples, so that its watch takes no CPU from the baseline.
    let sample = async |side| {
        if side == Side::Pontoon {
            // IPVS keeps removed backends for two minutes and searches them for each new one. So the first start
            // clears the last sample from the store, and the reboot from the kernel.
            start_ccm(stage).await?;
            ccm.stop().await?;
            stage.lab.agent(1).reboot().await?;
            start_ccm(stage).await?;
        }
        let services = Services::new(stage).await?;
        let cost = Cost::of(stage, "services", services.burst(side, count, services.watch().await?)).await?;
        if side == Side::Pontoon {
            services.check(stage, count).await?;
        }
        ccm.stop().await?;
        services.clear(count).await?;
        Ok(cost)
    };
    let samples = interleave("burst", bench.rounds(11), [Side::Pontoon, Side::Bare], sample).await;
    let [ours, bare] = samples.map_err(|error| stage.lab.explain(error))?;
    let figures = Cost::figures("burst", &ours, &bare, count, Target::RatioAtMost(1.25));
    Ok(figures.into_iter().map(|figure| figure.emulated(stage.is_emulated())).collect())
}
