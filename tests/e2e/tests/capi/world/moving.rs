//! `clusterctl move`. Another namespace with its own manager is the other management cluster.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{CLUSTER, World, merged};

/// Owners come first.
const KINDS: [&str; 8] = [
    "Cluster",
    "PVECluster",
    "Secret",
    "ClusterResourceSet",
    "Machine",
    "PVEMachine",
    "IPAddressClaim",
    "IPAddress",
];

impl World {
    pub async fn move_to(&self, target: &Self) {
        self.patch("Cluster", CLUSTER, json!({"spec": {"paused": true}})).await;
        for (kind, name) in self.copy_to(target).await.iter().rev() {
            let annotations = json!({"clusterctl.cluster.x-k8s.io/delete-for-move": ""});
            self.patch(kind, name, json!({"metadata": {"annotations": annotations}})).await;
            self.delete(kind, name).await;
            let _already_gone = self.try_patch(kind, name, json!({"metadata": {"finalizers": null}})).await;
            self.gone(kind, name).await;
        }
        target.patch("Cluster", CLUSTER, json!({"spec": {"paused": false}})).await;
    }

    /// Copies what a move takes, without UIDs or status, as a restored backup does too. Gives each kind and name.
    pub async fn copy_to(&self, target: &Self) -> Vec<(&'static str, String)> {
        target.delete("Secret", "proxmox").await;
        let (mut uids, mut copied) = (BTreeMap::new(), Vec::new());
        for kind in KINDS {
            for object in self.list(kind).await {
                let metadata = &object["metadata"];
                let labelled = metadata["labels"]["clusterctl.cluster.x-k8s.io/move"].is_string();
                // Cluster API's own kinds would have owners that these tests do not give them.
                if !["Cluster", "Machine", "IPAddress"].contains(&kind)
                    && !labelled
                    && metadata["ownerReferences"].is_null()
                {
                    continue;
                }
                let (name, old_uid) =
                    (metadata["name"].as_str().unwrap().to_owned(), metadata["uid"].to_string());
                let blank =
                    json!({"uid": null, "resourceVersion": null, "namespace": null, "managedFields": null});
                let mut copy = merged(object, json!({"metadata": blank, "status": null}));
                for owner in copy["metadata"]["ownerReferences"].as_array_mut().into_iter().flatten() {
                    owner["uid"] = Value::clone(&uids[&owner["uid"].to_string()]);
                }
                uids.insert(old_uid, target.create(kind, &name, copy).await["metadata"]["uid"].take());
                copied.push((kind, name));
            }
        }
        copied
    }
}
