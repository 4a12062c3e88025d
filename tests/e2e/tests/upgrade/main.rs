//! A pair of agents, a CCM and a provider start from what an earlier release stored. See `fixture/README.md`.

mod certificates;
mod record;
mod site;
mod state;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pontoon_e2e::failover::Group;
use pontoon_e2e::{Services, holds_for, wait_for};
use pontoon_lab::{Answer, Lab, OWNER, plan};
use serde_json::{Value, json};

use crate::site::{CLUSTER, CONTROL_PLANE, EXTRA_PORT, NAMESPACE, WORKER, api, get, is_ready, lbctl};
use crate::state::State;

#[tokio::test]
async fn what_an_earlier_release_stored_is_found_whole() -> Result<()> {
    let lab = site::start().await?;
    Box::pin(upgrade(&lab)).await.map_err(|error| lab.explain(error))
}

async fn upgrade(lab: &Lab) -> Result<()> {
    let stored = State::restore(lab).await?;
    let group = Group::of(lab)?;
    futures::future::try_join_all(group.agents().map(|agent| agent.start())).await?;
    group.settle().await?;
    // No controller runs yet, so all of this comes from the stores.
    agents_hold_what_was_stored(lab, &stored).await?;

    lab.ccm().start().await?;
    site::start_provider(lab).await?;
    let services = controllers_take_over(lab, &stored).await?;
    objects_and_vms_stay(lab, &stored).await;
    for name in ["web", "pinned", "private"] {
        services.ready_at(name, stored.address(&format!("{NAMESPACE}/{name}"))?).await;
    }
    for (kind, name) in [("PVECluster", CLUSTER), ("PVEMachine", CONTROL_PLANE), ("PVEMachine", WORKER)] {
        is_ready(lab, kind, name).await;
    }
    services.delete("later").await;
    services.gone("later").await;
    lab.lbctl(["failover"]).run().await?;
    agents_hold_what_was_stored(lab, &stored).await?;

    // What was stored is still its owners' to remove.
    services.delete("web").await;
    services.gone("web").await;
    lab.lbctl(["delete", "manual"]).run().await?;
    api(lab, "PVEMachine").delete(WORKER, &Default::default()).await?;
    wait_for("the worker's VM, and no other, to be destroyed", async || {
        let expected: Vec<_> = stored.vms.iter().filter(|vm| vm.config["name"] != WORKER).cloned().collect();
        let found = state::vms(lab);
        ensure!(found == expected, "there are {found:#?}");
        Ok(())
    })
    .await;
    Ok(())
}

async fn agents_hold_what_was_stored(lab: &Lab, stored: &State) -> Result<()> {
    for agent in lab.agents() {
        let address = agent.endpoint().to_string();
        let ask = async |args: &[&str]| lbctl(lab, &[args, &["--addr", &address]].concat()).await;
        assert_eq!(state::balancers(&ask(&["list"]).await?), stored.balancers, "on {}", agent.name());
        assert_eq!(find(&ask(&["owner", "list"]).await?, "id", "retired")?["state"], "revoked");
        let certificates = ask(&["cert", "list"]).await?;
        assert_eq!(find(&certificates, "name", "leaked")?["state"], "revoked");
        assert_eq!(find(&certificates, "owner", OWNER)?["state"], "valid");

        let list_with = |name| site::as_holder_of(lab, name).args(["list", "--addr", &address]).run();
        assert!(list_with("ccm").await?.contains(&format!("{NAMESPACE}/web")));
        let refusal = list_with("leaked").await.err().context("a revoked certificate works")?.to_string();
        assert!(refusal.contains("revoked"), "{refusal}");
    }

    let (client, private) = (lab.client(), stored.address(&format!("{NAMESPACE}/private"))?);
    let undrained = ["web", "pinned"].map(|name| format!("{NAMESPACE}/{name}"));
    for name in undrained.iter().map(String::as_str).chain(["manual"]) {
        for address in stored.addresses(name)? {
            for _ in 0..4 {
                assert_eq!(
                    client.get((address, 80)).await?.node,
                    "node1",
                    "node2 is drained, also for {name}"
                );
            }
        }
    }
    let admitted = client.connect_from((plan::SECOND_CLIENT.v4(), 0), (private, 80)).await?;
    assert_eq!(Answer::by_http(admitted).await?.node, "node1");
    let excluded = tokio::time::timeout(Duration::from_secs(1), client.connect((private, 80))).await;
    assert!(!matches!(excluded, Ok(Ok(_))), "the source ranges are not enforced");
    assert_eq!(client.get((stored.endpoint()?, EXTRA_PORT)).await?.node, "node3");
    Ok(())
}

/// Their objects said Ready already, so this waits for signs that both controllers have looked at them.
async fn controllers_take_over(lab: &Lab, stored: &State) -> Result<Services> {
    let services = Services::in_namespace(lab.kube(), NAMESPACE);
    services.create("later", json!({}), json!({})).await;
    let later = services.ready("later").await;
    let taken: BTreeSet<IpAddr> = stored.balancers.iter().flat_map(|it| it.addresses.clone()).collect();
    assert!(!taken.contains(&later), "{later} was given twice");
    lab.client().get((later, 80)).await?;

    let id = stored.object("PVECluster", CLUSTER)?["status"]["id"].as_str().context("it has no ID")?;
    wait_for("the provider to keep the endpoint, and to have read each VM", async || {
        let owners = lbctl(lab, &["owner", "list"]).await?;
        ensure!(find(&owners, "id", &format!("{id}/api"))?["state"] == "connected", "{owners}");
        let calls = lab.proxmox().calls();
        for vm in stored.vms.iter().filter(|vm| [CONTROL_PLANE, WORKER].contains(&&*vm.config["name"])) {
            let path = format!("/qemu/{}/", vm.vmid);
            let read = calls.iter().any(|call| call.caller.ends_with("capi") && call.path.contains(&path));
            ensure!(read, "it has not read VM {}", vm.vmid);
        }
        let certificates = lbctl(lab, &["cert", "list"]).await?;
        let mut all = certificates.as_array().into_iter().flatten();
        ensure!(all.any(|it| it["owner"] == format!("{id}/ccm") && it["state"] == "valid"), "{certificates}");
        Ok(())
    })
    .await;
    Ok(services)
}

async fn objects_and_vms_stay(lab: &Lab, stored: &State) {
    let lasting = |kind: &str| match kind {
        "Node" => &["/spec", "/status/addresses"][..],
        "Service" => &["/spec", "/status/loadBalancer"],
        "PVECluster" => &["/spec/controlPlaneEndpoint", "/status/id", "/status/loadBalancerAddress"],
        "PVEMachine" => &["/spec/providerID", "/status/addresses"],
        _ => &[],
    };
    holds_for("no object and no VM is changed", Duration::from_secs(3), async || {
        for before in stored.objects.values() {
            let [kind, name, namespace] = ["/kind", "/metadata/name", "/metadata/namespace"]
                .map(|path| before.pointer(path).and_then(Value::as_str).unwrap_or_default());
            let now = get(lab, kind, namespace, name).await?;
            for path in lasting(kind).iter().chain(&["/metadata/uid", "/metadata/deletionTimestamp"]) {
                let (now, before) = (now.pointer(path), before.pointer(path));
                ensure!(now == before, "{path} of {kind} {name} was {before:?}, and is {now:?}");
            }
        }
        let writes: Vec<_> = lab.proxmox().calls().into_iter().filter(|call| call.is_write()).collect();
        ensure!(writes.is_empty(), "Proxmox was asked for {writes:#?}");
        Ok(())
    })
    .await;
}

fn find<'a>(list: &'a Value, key: &str, value: &str) -> Result<&'a Value> {
    let found = list.as_array().into_iter().flatten().find(|item| item[key] == value);
    found.with_context(|| format!("no {key} is {value} in {list}"))
}
