//! The first steps of the fault campaign, which `scripts/bench faults` runs in full.

use pontoon_e2e::failover::FORGIVING;
use pontoon_e2e::failover::campaign::Campaign;

#[tokio::test]
async fn a_short_fault_campaign_loses_no_address_change_or_connection() -> anyhow::Result<()> {
    let _room = crate::ROOM.acquire().await?;
    let campaign = Campaign {
        seed: 1,
        steps: 4,
        connections: crate::pair::CONNECTIONS,
        advert_interval: Some(FORGIVING),
    };
    campaign.run(|step| println!("{step:?}")).await
}
