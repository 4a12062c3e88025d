//! `clusterctl move`, step for step.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ListParams, Patch};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::MOVE_LABEL;
use super::definitions::{CLUSTERCTL_LABEL, stored_resource};
use crate::objects::{Fields, Object, Objects, is_status, resource};
use crate::retry;

const HIERARCHY_LABEL: &str = "clusterctl.cluster.x-k8s.io/move-hierarchy";
const BLOCK_MOVE: &str = "clusterctl.cluster.x-k8s.io/block-move";
const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";
/// A Secret `<cluster>-<purpose>` moves with that Cluster even if nothing owns it.
const PURPOSES: [&str; 6] = ["kubeconfig", "ca", "etcd", "sa", "proxy", "apiserver-etcd-client"];

struct Found {
    object: Object,
    uid: String,
    owners: Vec<String>,
    moves: bool,
    takes_dependants: bool,
}

pub async fn run(from: &Objects, to: &Objects, namespace: &str) -> Result<()> {
    let found = discover(from, namespace).await?;
    found.iter().try_for_each(|found| check_provisioned(&found.object))?;
    let objects = sequence(&found);
    let clusters = || objects.iter().filter(|object| object.kind_name() == "Cluster");

    for cluster in clusters() {
        patch(from, cluster, json!({"spec": {"paused": true}})).await?;
    }
    if to.get("Namespace", "", namespace).await?.is_none() {
        to.create("Namespace", json!({"metadata": {"name": namespace}})).await?;
    }
    let mut new_uids = BTreeMap::new();
    for object in &objects {
        let uid = copy(from, to, object, &new_uids).await;
        new_uids.insert(object.uid(), uid.with_context(|| format!("cannot move {}", describe(object)))?);
    }
    for object in objects.iter().rev() {
        match delete(from, object).await {
            Err(error) if !is_status(&error, 404) => return Err(error),
            _ => {}
        }
    }
    for cluster in clusters() {
        patch(to, cluster, json!({"spec": {"paused": null}})).await?;
    }
    Ok(())
}

async fn discover(from: &Objects, namespace: &str) -> Result<Vec<Found>> {
    let labelled = ListParams::default().labels(CLUSTERCTL_LABEL);
    let mut kinds = vec![(resource("Secret"), BTreeMap::new()), (resource("ConfigMap"), BTreeMap::new())];
    for crd in Api::<CustomResourceDefinition>::all(from.0.clone()).list(&labelled).await? {
        if crd.spec.scope == "Namespaced" {
            kinds.push((stored_resource(&crd)?, crd.labels().clone()));
        }
    }
    let mut found = Vec::new();
    for (kind, labels) in kinds {
        for object in from.list(&kind, namespace).await? {
            let has = |label| labels.contains_key(label) || object.labels().contains_key(label);
            let is_root = ["Cluster", "ClusterClass", "ClusterResourceSet"].contains(&object.kind_name());
            found.push(Found {
                uid: object.uid().unwrap_or_default(),
                owners: object.owner_references().iter().map(|owner| owner.uid.clone()).collect(),
                moves: has(MOVE_LABEL),
                takes_dependants: is_root || has(HIERARCHY_LABEL),
                object,
            });
        }
    }
    let clusters = found.iter().filter(|found| found.object.kind_name() == "Cluster");
    let clusters: Vec<_> = clusters.map(|found| (found.object.name_any(), found.uid.clone())).collect();
    for Found { object, owners, .. } in &mut found {
        let belongs_to = |cluster: &str| match object.kind_name() {
            "Secret" if object.owner_references().is_empty() => {
                PURPOSES.iter().any(|purpose| object.name() == format!("{cluster}-{purpose}"))
            }
            "ClusterResourceSetBinding" => object.spec()["clusterName"] == cluster,
            _ => false,
        };
        owners.extend(clusters.iter().filter(|(name, _)| belongs_to(name)).map(|(_, uid)| uid.clone()));
    }
    Ok(found)
}

fn check_provisioned(object: &Object) -> Result<()> {
    let (name, reached) = (describe(object), &object.status()["initialization"]);
    let provisioned = match object.kind_name() {
        "Cluster" => {
            ensure!(object.spec()["paused"] != true, "cannot start the move while {name} is paused");
            reached["infrastructureProvisioned"] == true && reached["controlPlaneInitialized"] == true
        }
        "Machine" => object.status()["nodeRef"].is_object(),
        _ => true,
    };
    ensure!(provisioned, "cannot start the move while {name} is still provisioning");
    Ok(())
}

/// What moves, owners first. As with clusterctl, an object stays behind in silence if any of its owners does.
fn sequence(found: &[Found]) -> Vec<&Object> {
    let taken = closure(found, |found, taken| {
        found.takes_dependants || found.owners.iter().any(|owner| taken.contains(owner))
    });
    let taken: BTreeSet<_> = taken.into_iter().map(|found| &found.uid).collect();
    let ordered = closure(found, |found, placed| {
        (found.moves || taken.contains(&found.uid)) && found.owners.iter().all(|owner| placed.contains(owner))
    });
    ordered.into_iter().map(|found| &found.object).collect()
}

/// Round after round, the objects that `joins` admits, given the UIDs of those before them.
fn closure(found: &[Found], joins: impl Fn(&Found, &BTreeSet<&String>) -> bool) -> Vec<&Found> {
    let (mut uids, mut members) = (BTreeSet::new(), Vec::new());
    loop {
        let round: Vec<_> =
            found.iter().filter(|found| !uids.contains(&found.uid) && joins(found, &uids)).collect();
        if round.is_empty() {
            return members;
        }
        uids.extend(round.iter().map(|found| &found.uid));
        members.extend(round);
    }
}

/// Gives the copy's UID. The API server drops its status.
async fn copy(
    from: &Objects,
    to: &Objects,
    found: &Object,
    new_uids: &BTreeMap<Option<String>, String>,
) -> Result<String> {
    let mut object = retry(&format!("{BLOCK_MOVE} to be removed"), || async {
        let object = from.api_of(found)?.get(found.name()).await?;
        ensure!(!object.annotations().contains_key(BLOCK_MOVE), "it is still there");
        Ok(object)
    })
    .await?;
    let mut owners = found.owner_references().to_vec();
    for owner in &mut owners {
        owner.uid = new_uids.get(&Some(owner.uid.clone())).context("its owner has not moved")?.clone();
    }
    object.metadata.owner_references = Some(owners);
    let api = to.api_of(found)?;
    let existing = api.get_opt(found.name()).await?.map(|existing| existing.metadata).unwrap_or_default();
    (object.metadata.uid, object.metadata.resource_version) = (existing.uid, existing.resource_version);
    let copy = match object.metadata.uid {
        Some(_) => api.replace(found.name(), &Default::default(), &object).await?,
        None => api.create(&Default::default(), &object).await?,
    };
    copy.uid().context("the copy has no UID")
}

async fn delete(from: &Objects, object: &Object) -> Result<()> {
    let marked = patch(from, object, json!({"metadata": {"annotations": {DELETE_FOR_MOVE: ""}}})).await?;
    from.delete(&marked).await?;
    if !marked.finalizers().is_empty() {
        patch(from, object, json!({"metadata": {"finalizers": []}})).await?;
    }
    Ok(())
}

async fn patch(objects: &Objects, object: &Object, patch: Value) -> Result<Object> {
    Ok(objects.api_of(object)?.patch(object.name(), &Default::default(), &Patch::Merge(patch)).await?)
}

fn describe(object: &Object) -> String {
    format!("{}/{}", object.kind_name(), object.name())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owners_move_first_and_an_owner_that_stays_keeps_its_dependants() {
        let found = |name: &str, owners: &[&str], moves, takes_dependants| Found {
            object: Object::new(name, &resource("Secret")),
            uid: name.into(),
            owners: owners.iter().map(|owner| (*owner).into()).collect(),
            moves,
            takes_dependants,
        };
        let all = [
            found("vm", &["machine"], false, false),
            found("machine", &["cluster"], false, false),
            found("cluster", &[], false, true),
            found("labelled", &[], true, false),
            found("under-labelled", &["labelled"], false, false),
            found("stranger", &[], false, false),
            found("shared", &["cluster", "stranger"], false, false),
        ];
        let names: Vec<_> = sequence(&all).into_iter().map(Fields::name).collect();
        assert_eq!(names, ["cluster", "labelled", "machine", "vm"]);
    }
}
