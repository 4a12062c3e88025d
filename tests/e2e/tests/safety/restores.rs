//! Stores that are lost, or put back from a backup.

use anyhow::Result;
use pontoon_lab::{Options, plan};
use serde_json::json;

use crate::support::{Site, admitting, pooled, port};

#[tokio::test]
async fn a_service_keeps_its_address_and_a_certificate_stays_revoked_whatever_becomes_of_the_store()
-> Result<()> {
    let pool = |last| json!({"loadbalancer": {"ipam": {"dynamicRange": {"endAt": pooled(last)}, "gracePeriod": "1s"}}});
    let site = Site::start(Options { nodes: 1, agent_config: pool(3), ..Options::default() }).await?;
    let (services, agent) = (&site.services, site.agent(1));
    let dir = site.dir().join("leaked");
    site.exits(0, &format!("cert issue leaked --admin --dir {}", dir.display())).await;
    site.exits(0, &format!("create old --port 81 --target {}:80", site.node(1).address())).await;
    let backup = agent.backup_store().await?;

    site.exits(0, "delete old").await;
    site.exits(0, "cert revoke leaked").await;
    let mut held = Vec::new();
    for (name, annotations) in [
        ("b", json!({})),
        ("c", json!({})),
        ("pinned", json!({"lb.pontoon/ips": pooled(3)})),
        ("last", json!({})),
    ] {
        services.create(name, annotations, port(80)).await;
        held.push((name, services.ready(name).await));
    }
    assert_eq!(held[3].1, pooled(0), "a freed address is the last to be given again");
    services.patch("b", admitting(plan::SECOND_CLIENT.v4())).await;

    let all_is_as_before = async |marker: u16| {
        site.ccm().start().await?;
        for (name, address) in &held {
            // Only a CCM that has sent its set can make the new port answer.
            services.patch(name, json!({"spec": port(marker)})).await;
            if *name != "b" {
                pontoon_e2e::wait_for("the new port", async || site.client().get((*address, marker)).await)
                    .await;
            }
            assert_eq!(services.ready(name).await, *address, "{name}");
        }
        assert!(site.is_silent(pooled(0), 81).await && site.is_silent(held[0].1, marker).await);
        let leaked = format!("--config {} list", dir.join("leaked.yaml").display());
        assert!(site.exits(6, &leaked).await.contains("revoked"));
        site.ccm().stop().await
    };
    site.ccm().stop().await?;
    agent.restore_store(&backup).await?;
    agent.reboot().await?;
    all_is_as_before(82).await?;

    agent.configure(pool(0))?;
    agent.wipe_store().await?;
    agent.reboot().await?;
    all_is_as_before(83).await
}

#[tokio::test]
async fn a_store_that_is_put_back_under_a_running_kernel_reopens_nothing_and_drops_nothing() -> Result<()> {
    let site = Site::start(Options { nodes: 1, ..Options::default() }).await?;
    let (services, agent) = (&site.services, site.agent(1));
    services.create("narrowed", json!({}), json!({})).await;
    let narrowed = services.ready("narrowed").await;
    let backup = agent.backup_store().await?;
    // A bad value holds back only itself.
    let mut edit = admitting(plan::SECOND_CLIENT.v4());
    edit["metadata"] = json!({"annotations": {"lb.pontoon/scheduler": "fastest"}});
    services.patch("narrowed", edit).await;
    services.refused("narrowed", "InvalidAnnotation", "fastest").await;
    assert!(site.is_silent(narrowed, 80).await);
    services.create("newer", json!({}), json!({})).await;
    let mut connection = site.client().hold((services.ready("newer").await, 80)).await?;

    site.ccm().stop().await?;
    agent.restore_store(&backup).await?;
    agent.start().await?;
    agent.restart().await?;
    assert!(site.is_silent(narrowed, 80).await);
    connection.ping().await?;

    site.ccm().start().await?;
    let blank =
        json!({"service.beta.kubernetes.io/load-balancer-source-ranges": "", "lb.pontoon/scheduler": null});
    services
        .patch(
            "narrowed",
            json!({"metadata": {"annotations": blank}, "spec": {"loadBalancerSourceRanges": null}}),
        )
        .await;
    services.refused("narrowed", "InvalidAnnotation", "it is blank").await;
    assert!(site.is_silent(narrowed, 80).await);
    connection.ping().await
}
