//! Programs that die, and what they had.

use anyhow::ensure;
use pontoon_e2e::wait_for;
use pontoon_lab::plan;
use serde_json::json;

use crate::fixture::{
    assert_serves, connections, exclusive, spare_ccm, start_and_settle, table_is_exactly, under_traffic,
    vacate_lease,
};

#[tokio::test]
async fn killing_the_agent_or_the_ccm_breaks_no_connection() {
    let lab = exclusive("killed").await;
    lab.services.create("web", json!({}), json!({})).await;
    let vip = lab.services.ready("web").await;
    under_traffic(&lab, vip, async {
        lab.agent(1).restart().await.unwrap();
        start_and_settle(&lab.ccm(), &lab.services).await;
        lab.ccm().kill().await.unwrap();
        vacate_lease(&lab).await;
        start_and_settle(&lab.ccm(), &lab.services).await;
    })
    .await;
    assert_eq!(lab.services.addresses("web").await, [vip]);
}

#[tokio::test]
async fn after_a_reboot_the_agent_serves_again_without_the_ccm() {
    let lab = exclusive("rebooted").await;
    lab.services.create("web", json!({}), json!({})).await;
    let vip = lab.services.ready("web").await;

    lab.ccm().stop().await.unwrap();
    lab.agent(1).reboot().await.unwrap();
    table_is_exactly(&lab, &lab.services, &["web"]).await;
    wait_for("an answer", async || lab.client().get((vip, 80)).await).await;
    wait_for("egress", async || lab.node(1).host().get((plan::INTERNET.v4(), 80)).await).await;
}

#[tokio::test]
async fn a_wiped_store_renumbers_no_service_and_breaks_no_connection() {
    let lab = exclusive("wiped").await;
    let services = &lab.services;
    // A gap, and names against the order of the addresses, so that allocating afresh would give others.
    let mut held = Vec::new();
    for name in ["gap", "z", "y"] {
        services.create(name, json!({}), json!({})).await;
        held.push((name, services.ready(name).await));
    }
    services.delete(held.remove(0).0).await;
    services.gone("gap").await;
    let restart_with_grace = async |period: &str| {
        lab.agent(1).configure(json!({"loadbalancer": {"ipam": {"gracePeriod": period}}})).unwrap();
        lab.agent(1).restart().await.unwrap();
    };

    under_traffic(&lab, held[0].1, async {
        lab.ccm().stop().await.unwrap();
        lab.agent(1).wipe_store().await.unwrap();
        services.create("a", json!({}), json!({})).await;
        restart_with_grace("1h").await;
        lab.ccm().start().await.unwrap();
        services.refused("a", "AgentRecovering", "grace period").await;
        restart_with_grace("1s").await;
        table_is_exactly(&lab, services, &["a", "y", "z"]).await;
    })
    .await;
    for (name, vip) in held {
        assert_eq!(services.addresses(name).await, [vip]);
    }
}

#[tokio::test]
async fn an_unreachable_agent_is_named_in_a_warning_that_clears_when_it_returns() {
    let lab = exclusive("unreachable").await;
    let (services, agent) = (&lab.services, lab.agent(1));
    services.create("old", json!({}), json!({})).await;
    let vip = services.ready("old").await;
    let old = services.get("old").await;

    agent.kill().await.unwrap();
    services.create("new", json!({}), json!({})).await;
    services.refused("new", "AgentUnreachable", &agent.endpoint().to_string()).await;
    // A leader that has never heard from the agent must be as careful.
    lab.ccm().stop().await.unwrap();
    lab.ccm().start().await.unwrap();
    services.reported("old", "Warning", "no active agent can be reached").await;
    assert_serves(&lab, vip, 80).await;

    agent.start().await.unwrap();
    assert_serves(&lab, services.ready("new").await, 80).await;
    assert_eq!(services.get("old").await, old);
}

#[tokio::test]
async fn a_leader_that_was_frozen_and_replaced_sends_nothing_when_it_wakes() {
    let lab = exclusive("fenced").await;
    let (services, stale) = (&lab.services, spare_ccm(&lab).await);
    // A paused VM sees no time pass, so nothing but the fence may tell this one that it has been replaced.
    stale.set_args([
        "--leader-elect-lease-duration=60m",
        "--leader-elect-renew-deadline=50m",
        "--leader-elect-retry-period=20m",
    ]);
    lab.ccm().stop().await.unwrap();
    start_and_settle(&stale, services).await;
    let sessions = connections(&stale);

    stale.freeze().await.unwrap();
    vacate_lease(&lab).await;
    lab.ccm().start().await.unwrap();
    services.create("newer", json!({}), json!({})).await;
    let vip = services.ready("newer").await;
    let newer = services.get("newer").await;

    under_traffic(&lab, vip, async {
        stale.thaw().await.unwrap();
        wait_for("the stale leader to give up", async || {
            ensure!(!stale.is_running());
            Ok(())
        })
        .await;
        start_and_settle(&lab.ccm(), services).await;
    })
    .await;
    assert!(stale.log().contains("the Lease is now held by"), "{}", stale.log());
    assert_eq!(connections(&stale), sessions);
    assert_eq!(services.get("newer").await, newer);
}
