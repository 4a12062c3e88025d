//! One agent becomes a pair and one again, by the steps of the guide.

use std::time::Duration;

use anyhow::Result;
use pontoon_e2e::failover::{self, ConnectionSet, Group, WEB};
use pontoon_e2e::holds_for;
use pontoon_lab::{Lab, Layout, Options, binary};
use serde_json::json;

const TIMEOUT: Duration = Duration::from_secs(30);
const EACH: u16 = 12;

#[tokio::test]
async fn connections_from_before_and_during_a_pair_outlive_it_and_their_idle_timeout() -> Result<()> {
    let base = Options { peer_link: true, ..Options::without_kubernetes() };
    let mut options = Options { agents: 1, ..failover::pair(Layout::ThreeNics, base) };
    options.agent_config["loadbalancer"] = json!({"timeouts": {"tcp": format!("{}s", TIMEOUT.as_secs())}});
    let lab = Lab::start(options).await?;
    let first = lab.agent(1);
    let reload = || first.command(binary("lbagent")).arg("reload").run();
    let second = lab.add_agent().await?;
    let oldest = ConnectionSet::open(&lab, &WEB.addresses(), EACH).await?;

    lab.regroup(&[1, 2])?;
    reload().await?;
    oldest.intact().await?;
    second.init(Some(&first)).await?;
    second.start().await?;
    let group = Group::of(&lab)?;
    oldest.intact().await?;
    assert_eq!(group.settle().await?.name(), "lb1");
    oldest.intact().await?;

    lab.lbctl(["failover"]).run().await?;
    assert_eq!(group.settle().await?.name(), "lb2");
    oldest.intact().await?;
    let inherited = ConnectionSet::open(&lab, &WEB.addresses(), EACH).await?;
    lab.lbctl(["failover"]).run().await?;
    second.reset().await?;
    lab.regroup(&[1])?;
    reload().await?;

    // When IPVS lets its copy of an inherited connection expire, it deletes conntrack's too.
    holds_for("every connection works", TIMEOUT * 3 / 2, async || {
        tokio::try_join!(oldest.intact(), inherited.intact()).map(drop)
    })
    .await;
    Ok(())
}
