//! An address that another host answers for never becomes a VIP.

use std::net::IpAddr;

use anyhow::Result;
use pontoon_lab::{Host, Options, plan};
use serde_json::json;

use crate::support::{Site, pooled};

async fn set_address(host: &Host, verb: &str, address: IpAddr) -> Result<()> {
    let prefix = if address.is_ipv4() { "32" } else { "128 nodad preferred_lft 0" };
    host.ip(&format!("address {verb} {address}/{prefix} dev eth0")).await
}

#[tokio::test]
async fn an_address_in_use_is_skipped_or_refused_and_a_later_conflict_is_reported() -> Result<()> {
    let pool6: ipnet::Ipv6Net = plan::POOL6.parse()?;
    let first6: Vec<IpAddr> = pool6.hosts().take(4).map(IpAddr::from).collect();
    let site = Site::start(Options { agents: 2, nodes: 1, ..Options::default() }).await?;
    let (services, stranger) = (&site.services, site.host("pve"));
    for address in (0..4).map(pooled).chain(first6.clone()).chain([pooled(200)]) {
        set_address(&stranger, "add", address).await?;
    }
    // So that they have not found these addresses free a moment ago.
    for agent in site.agents() {
        agent.restart().await?;
    }

    services.create("any", json!({}), json!({"ipFamilyPolicy": "RequireDualStack"})).await;
    let vip = services.ready("any").await;
    let vip6 = services.addresses("any").await[1];
    assert!(vip > pooled(3) && !first6.contains(&vip6), "{vip} {vip6}");
    site.answers(vip6, 80).await;

    services.create("pinned", json!({"lb.pontoon/ips": pooled(200)}), json!({})).await;
    services.refused("pinned", "AddressConflict", &plan::PROXMOX.mac()).await;
    site.status_says(&pooled(200).to_string()).await;
    assert!(
        site.exits(4, &format!("create manual --address {}", pooled(200))).await.contains("another host")
    );
    assert!(site.is_silent(pooled(200), 80).await);
    set_address(&stranger, "delete", pooled(200)).await?;
    assert_eq!(services.ready("pinned").await, pooled(200));

    set_address(&stranger, "add", vip).await?;
    services.refused("any", "AddressConflict", &format!("answers for {vip} too")).await;
    site.status_says("shop/any").await;
    set_address(&stranger, "delete", vip).await?;
    assert_eq!(services.ready("any").await, vip);
    Ok(())
}

#[tokio::test]
async fn a_router_that_answers_for_the_whole_pool_does_not_empty_it() -> Result<()> {
    let site = Site::start(Options { nodes: 1, ..Options::default() }).await?;
    // Linux's own proxy ARP ignores probes. With a local route it answers them, as other routers do.
    for network in ["198.18.1.0/24", "198.18.2.0/23", "198.18.4.0/22", "198.18.8.0/24"] {
        site.router().ip(&format!("route add local {network} dev lo table local")).await?;
    }
    site.agent(1).restart().await?;
    site.services.create("web", json!({}), json!({})).await;
    assert_eq!(site.services.ready("web").await, pooled(0));
    Ok(())
}
