//! Later runs that change an installation while it carries connections.

use anyhow::{Context, Result};
use pontoon_e2e::failover::ConnectionSet;
use pontoon_e2e::wait_for;
use pontoon_lab::{Options, plan};

use super::{management, on_vnet, two_hosts};
use crate::support::*;

/// Of each kind: inbound, hairpin and egress.
const CONNECTIONS: u16 = 12;
const LBCTL_CONFIG: &str = "/etc/lbmanager/lbctl.yaml";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes: `scripts/test --slow` runs it"]
async fn one_agent_becomes_a_pair_gains_features_and_is_one_again_with_no_connection_lost() -> Result<()> {
    let (lab, pve) = two_hosts(Options::bare()).await?;
    let (node, second) = (lab.node(1), plan::management(2).v4());
    pve.setup(&on_vnet(1));
    let vip = pve.expose("web", node.address(), "");
    let oldest = ConnectionSet::open(&lab, &[vip], CONNECTIONS).await?;

    let said = pve.setup(&format!("--no-probe {}", management(2)));
    assert!(said.matches("  ok  ").count() == 3 && !said.contains("through a failover"), "{said}");
    assert_eq!(pve.active_agent(), "k8s-lb1");
    assert_has(&pve.container(100).read(LBCTL_CONFIG), &[&second.to_string()]);
    oldest.intact().await?;

    let extra = plan::spare_vip(1).v4();
    assert!(lab.client().connect((second, 9100)).await.is_err());
    lab.client().ip(&format!("route add {} via {}", plan::VNET.v4, plan::EGRESS.v4())).await?;
    assert!(lab.client().get((node.address(), 80)).await.is_err());
    pve.setup(&format!(
        "--pool extra,addresses={extra},auto=0 --metrics --admin-sources {}/32 \
         --egress6 {} --router6 {} --subnet6 {} --range6 {}",
        plan::CLIENT.v4(),
        plan::EGRESS.cidrs()[1],
        plan::ROUTER.v6(),
        plan::VNET.v6,
        plan::POOL6,
    ));
    oldest.intact().await?;
    assert_eq!(pve.expose("extra", node.address(), "--pool extra"), extra);
    assert_has(&lab.client().fetch((second, 9100), "/metrics").await?, &["pontoon_"]);
    assert_eq!(lab.client().get((node.address(), 80)).await?.client, plan::CLIENT.v4());
    let vip6 = pve.expose("web6", node.host().address6(), "--address IPv6");

    // The second agent carries the traffic, and takes connections and a load balancer of its own.
    pve.lbctl("failover");
    assert_eq!(pve.active_agent(), "k8s-lb2");
    oldest.intact().await.context("after the first failover")?;
    let inherited = ConnectionSet::open(&lab, &[vip, vip6], CONNECTIONS).await?;
    let late = pve.expose("late", node.address(), "");
    let addresses =
        || Vec::from_iter(pve.lbctl("list").as_array().unwrap().iter().map(|it| it["addresses"].clone()));
    let before = addresses();

    assert_has(
        &pve.setup(&management(1)),
        &["move the traffic to k8s-lb1", "destroy container 101", "ok       through a VIP"],
    );
    assert_eq!(pve.lbctl("status")["agents"][0]["role"], "alone");
    assert!(!lab.agent(1).runs("keepalived").await? && !lab.agent(2).is_running());
    oldest.intact().await.context("the oldest, with one agent again")?;
    inherited.intact().await.context("the second agent's, with one agent again")?;

    // The first agent still has the peer link, and what the first pair has left in its kernel.
    pve.setup(&format!("--no-probe {}", management(2)));
    pve.lbctl("failover");
    assert_eq!(pve.active_agent(), "k8s-lb2");
    tokio::try_join!(oldest.intact(), inherited.intact())?;
    assert_eq!(addresses(), before);
    for address in [vip, vip6, extra, late] {
        wait_for("a new connection", async || lab.client().get((address, 80)).await).await;
    }
    Ok(())
}
