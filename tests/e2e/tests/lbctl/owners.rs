//! `lbctl owner`, with a controller's client in the place of a cluster.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use pontoon_client::Owner;
use pontoon_e2e::wait_for;
use pontoon_proto::v1::{self, own_request};
use pontoon_proto::{AddressRequest, Backends, Check, Entry, Listener, Node, Protocol, Spec};

use crate::harness::*;

/// A cluster with one node and no Service yet.
fn cluster(lbctl: &Lbctl, id: &str, node: &str) -> Result<Owner> {
    let nodes = vec![Node { name: "worker".parse()?, uid: String::new(), addresses: vec![node.parse()?] }];
    Ok(Owner::start(lbctl.group()?, id.parse()?, || async { Ok(()) }, Vec::new(), nodes).0)
}

async fn serve(cluster: &Owner, name: &str) -> Result<IpAddr> {
    let listener =
        Listener { protocol: Protocol::Tcp, port: 80, backends: Backends::Nodes(30080), check: Check::None };
    let spec = Spec { listeners: vec![listener], ..Spec::new(name.parse()?) };
    let entry = Entry::new(name.parse()?, uuid::Uuid::new_v4().to_string(), Some(spec), Vec::new());
    let ensure = async || cluster.ensure(entry.clone()).await?.addresses.pop().context("no address");
    Ok(wait_for("an address", ensure).await)
}

async fn wait_for_state(lbctl: &Lbctl<'_>, id: &str, state: &str) {
    wait_for(&format!("{id} to be {state}"), async || {
        let owners = lbctl.json("owner list").await?;
        ensure!(find(&owners, "id", id)["state"] == state, "{owners}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_live_owner_is_purged_only_after_it_is_revoked() -> Result<()> {
    // Alone, since another test could be given the addresses that this one frees.
    let (lbctl, _turn) = exclusive().await;
    let doomed = cluster(&lbctl, "doomed/ccm", NODE1)?;
    let vip = serve(&doomed, "default/doomed").await?;
    lbctl.expect_nodes((vip, 80), &["node1"]).await;
    assert_eq!(row(&lbctl.run("owner").await?, "doomed/ccm"), "doomed/ccm connected 1 0 1 now -");
    lbctl.fails("delete default/doomed", REFUSED, "change it in Kubernetes").await?;
    lbctl.fails("owner purge doomed/ccm --yes", REFUSED, "is connected").await?;
    lbctl.fails("owner purge nobody --yes", NOT_FOUND, "there is no owner nobody").await?;

    lbctl.run("owner revoke doomed/ccm").await?;
    wait_for_state(&lbctl, "doomed/ccm", "revoked").await;
    assert!(lbctl.stream(2, "doomed/ccm").await.is_err());
    lbctl
        .fails("owner purge doomed/ccm", USAGE, "takes 1 load balancer of doomed/ccm out of service")
        .await?;
    assert_eq!(lbctl.json("owner purge doomed/ccm --dry-run").await?["loadBalancers"][0], "default/doomed");
    lbctl.expect_nodes((vip, 80), &["node1"]).await;

    lbctl.run("owner purge doomed/ccm --yes").await?;
    lbctl.fails("get default/doomed", NOT_FOUND, "").await?;
    assert!(lbctl.lab.client().get((vip, 80)).await.is_err());

    drop(doomed);
    lbctl.run("owner revoke doomed/ccm --undo").await?;
    lbctl.stream(2, "doomed/ccm").await?;
    Ok(())
}

#[tokio::test]
async fn a_rebuilt_cluster_gets_the_old_ones_addresses() -> Result<()> {
    let (lbctl, _turn) = shared().await;
    let old = cluster(&lbctl, "before", NODE1)?;
    let vip = serve(&old, "default/kept").await?;
    serve(&old, "default/forgotten").await?;
    drop(old);
    wait_for_state(&lbctl, "before", "away").await;
    let listed = lbctl.json("owner list").await?;
    assert_eq!(keys(&listed[0]), "id lastContact loadBalancers nodes state unclaimed");
    assert!(find(&listed, "id", "before")["lastContact"].is_string());

    assert!(
        lbctl
            .run("owner transfer before after --yes")
            .await?
            .starts_with("2 load balancers of before transferred")
    );
    let new = cluster(&lbctl, "after", NODE2)?;
    assert_eq!(serve(&new, "default/kept").await?, vip);
    lbctl.expect_nodes((vip, 80), &["node2"]).await;

    let status = lbctl.status().await?;
    let remedy = find(&status["problems"], "kind", "Unclaimed")["remedy"].as_str().context(status.clone())?;
    let command =
        remedy.split('`').nth(1).and_then(|it| it.strip_prefix("lbctl ")).context(remedy.to_owned())?;
    lbctl.run(&format!("{command} --yes")).await?;
    assert_eq!(column(&lbctl.json("list --owner after").await?, "name"), "default/kept");
    Ok(())
}

#[tokio::test]
async fn an_owner_whose_entry_is_evicted_loses_its_stream() -> Result<()> {
    let (lbctl, _turn) = exclusive().await;
    // An odd address has its home at the second agent, so the first serves it only until that one grants it.
    let vip: IpAddr = "198.18.9.77".parse()?;
    let entry = |published| {
        let spec =
            Spec { addresses: vec![AddressRequest::Exactly(vip)], ..Spec::new("default/web".parse()?) };
        anyhow::Ok(Entry::new(spec.name.clone(), uuid::Uuid::new_v4().to_string(), Some(spec), published))
    };
    let set = |generation, entries| {
        own_request::Kind::Update(v1::Update { generation, complete: true, entries, ..Default::default() })
    };
    // While the owner is connected to the second agent, that one does not copy the entry.
    let mut at_home = lbctl.stream(2, "evicted").await?;
    at_home.ask(set(1, Vec::new())).await?;
    let mut evicted = lbctl.stream(1, "evicted").await?;
    let served = evicted.ask(set(1, vec![(&entry(vec![vip])?).into()])).await?;
    assert!(format!("{served:?}").contains(r#"address: "198.18.9.77", serial: 0"#), "{served:?}");

    let (newer, wanted) = (cluster(&lbctl, "evicting", NODE1)?, entry(Vec::new())?);
    wait_for("the grant", async || {
        ensure!(newer.ensure(wanted.clone()).await?.holds(vip));
        Ok(())
    })
    .await;
    assert!(evicted.end().await?.contains("needs its complete set again"));

    at_home.ask(set(2, Vec::new())).await?;
    lbctl.stream(1, "evicted").await?.ask(set(2, Vec::new())).await?;
    Ok(newer.release(wanted.name).await?)
}
