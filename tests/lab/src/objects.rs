//! Kubernetes objects of any kind, as JSON, for the parts of the lab that play controllers.

use anyhow::{Context, Result};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, TypeMeta};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::settings::merge;

pub type Object = DynamicObject;

/// A kind that is not named here is taken to be in the core group.
pub fn resource(kind: &str) -> ApiResource {
    let (group, version) = match kind {
        "Cluster" | "Machine" | "MachineDeployment" | "MachineHealthCheck" => ("cluster.x-k8s.io", "v1beta2"),
        "ClusterResourceSet" | "ClusterResourceSetBinding" => ("addons.cluster.x-k8s.io", "v1beta2"),
        "KubeadmConfig" | "KubeadmConfigTemplate" => ("bootstrap.cluster.x-k8s.io", "v1beta2"),
        "KubeadmControlPlane" => ("controlplane.cluster.x-k8s.io", "v1beta2"),
        "IPAddress" | "IPAddressClaim" => ("ipam.cluster.x-k8s.io", "v1beta2"),
        "PVECluster" | "PVEClusterTemplate" | "PVEMachine" | "PVEMachineTemplate" => {
            ("infrastructure.cluster.x-k8s.io", "v1alpha1")
        }
        "Deployment" => ("apps", "v1"),
        _ => ("", "v1"),
    };
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

/// A string, or the empty one for anything else.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub fn fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Whether the API server refused with this status.
pub fn is_status(error: &anyhow::Error, code: u16) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == code)
}

pub trait Fields {
    fn kind_name(&self) -> &str;
    fn name(&self) -> &str;
    /// The namespace, which is empty for an object of the whole cluster.
    fn scope(&self) -> &str;
    fn spec(&self) -> &Value;
    fn status(&self) -> &Value;
    fn is_deleting(&self) -> bool;
    fn is_owned_by(&self, owner: &Object) -> bool;
    /// An entry of `ownerReferences` that names this object.
    fn as_owner(&self) -> Value;
    fn as_controller(&self) -> Value;
    /// A key of a Secret or a ConfigMap.
    fn entry(&self, key: &str) -> Result<String>;
}

impl Fields for Object {
    fn kind_name(&self) -> &str {
        self.types.as_ref().map_or("", |types| &types.kind)
    }

    fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    fn scope(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    fn spec(&self) -> &Value {
        &self.data["spec"]
    }

    fn status(&self) -> &Value {
        &self.data["status"]
    }

    fn is_deleting(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    fn is_owned_by(&self, owner: &Object) -> bool {
        self.owner_references().iter().any(|reference| Some(&reference.uid) == owner.metadata.uid.as_ref())
    }

    fn as_owner(&self) -> Value {
        let version = self.types.as_ref().map(|types| &types.api_version);
        json!({"apiVersion": version, "kind": self.kind_name(), "name": self.name(), "uid": self.metadata.uid})
    }

    fn as_controller(&self) -> Value {
        let mut reference = self.as_owner();
        merge(&mut reference, &json!({"controller": true, "blockOwnerDeletion": true}));
        reference
    }

    fn entry(&self, key: &str) -> Result<String> {
        use base64::prelude::*;
        let value = self.data["data"][key].as_str();
        let value =
            value.with_context(|| format!("{} {} has no key {key}", self.kind_name(), self.name()))?;
        match self.kind_name() {
            "Secret" => Ok(String::from_utf8(BASE64_STANDARD.decode(value)?)?),
            _ => Ok(value.into()),
        }
    }
}

/// Lists of built-in kinds leave it out of their items.
pub fn set_type(object: &mut Object, resource: &ApiResource) {
    object.types = Some(TypeMeta { api_version: resource.api_version.clone(), kind: resource.kind.clone() });
}

/// One API server's objects, as they are now.
#[derive(Clone)]
pub struct Objects(pub Client);

impl Objects {
    pub fn api(&self, resource: &ApiResource, namespace: &str) -> Api<Object> {
        match namespace {
            "" => Api::all_with(self.0.clone(), resource),
            _ => Api::namespaced_with(self.0.clone(), namespace, resource),
        }
    }

    pub fn api_of(&self, object: &Object) -> Result<Api<Object>> {
        let kind = GroupVersionKind::try_from(object.types.as_ref().context("an object has no kind")?)?;
        Ok(self.api(&ApiResource::from_gvk(&kind), object.scope()))
    }

    pub async fn get(&self, kind: &str, namespace: &str, name: &str) -> Result<Option<Object>> {
        Ok(self.api(&resource(kind), namespace).get_opt(name).await?)
    }

    pub async fn list(&self, resource: &ApiResource, namespace: &str) -> Result<Vec<Object>> {
        let mut objects = self.api(resource, namespace).list(&Default::default()).await?.items;
        objects.iter_mut().for_each(|object| set_type(object, resource));
        Ok(objects)
    }

    pub async fn create(&self, kind: &str, body: Value) -> Result<Object> {
        let mut object = serde_json::from_value(body)?;
        set_type(&mut object, &resource(kind));
        Ok(self.api_of(&object)?.create(&Default::default(), &object).await?)
    }

    /// Applies a merge patch, unless it would change nothing. It fails if the object has changed since it was read.
    pub async fn update(&self, object: &Object, mut patch: Value) -> Result<()> {
        let changes = |(key, change): (&String, &Value)| {
            let old = if key == "metadata" { &json!(object.metadata) } else { &object.data[key] };
            let mut new = old.clone();
            merge(&mut new, change);
            new != *old
        };
        if !fields(&patch).any(changes) {
            return Ok(());
        }
        let (api, is_status) = (self.api_of(object)?, patch.get("status").is_some());
        patch["metadata"]["resourceVersion"] = json!(object.metadata.resource_version);
        let (name, parameters, patch) = (object.name(), Default::default(), Patch::Merge(patch));
        match is_status {
            true => api.patch_status(name, &parameters, &patch).await?,
            false => api.patch(name, &parameters, &patch).await?,
        };
        Ok(())
    }

    pub async fn set_finalizer(&self, object: &Object, finalizer: &str, wanted: bool) -> Result<()> {
        let mut finalizers: Vec<_> = object.finalizers().iter().map(String::as_str).collect();
        if finalizers.contains(&finalizer) == wanted {
            return Ok(());
        }
        finalizers.retain(|other| *other != finalizer);
        finalizers.extend(wanted.then_some(finalizer));
        self.update(object, json!({"metadata": {"finalizers": finalizers}})).await
    }

    pub async fn add_owner(&self, object: &Object, owner: &Object) -> Result<()> {
        if object.is_owned_by(owner) {
            return Ok(());
        }
        let owners = object.owner_references().iter().map(|other| json!(other)).chain([owner.as_owner()]);
        self.update(object, json!({"metadata": {"ownerReferences": owners.collect::<Value>()}})).await
    }

    /// Begins to delete an object, unless that is under way.
    pub async fn delete(&self, object: &Object) -> Result<()> {
        if !object.is_deleting() {
            self.api_of(object)?.delete(object.name(), &Default::default()).await?;
        }
        Ok(())
    }

    /// Deletes an object, and says whether it was gone already.
    pub async fn ensure_gone(&self, kind: &str, namespace: &str, name: &str) -> Result<bool> {
        match self.get(kind, namespace, name).await? {
            Some(object) => self.delete(&object).await.map(|()| false),
            None => Ok(true),
        }
    }
}

/// Sorts objects oldest first.
pub fn age(object: &Object) -> (Option<jiff::Timestamp>, String) {
    (object.creation_timestamp().map(|time| time.0), object.name().into())
}
