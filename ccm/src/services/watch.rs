//! Watches that keep a small value in place of each object, and nothing of the objects that are not our concern.

use std::{collections::BTreeMap, fmt::Debug, future::ready, mem::take};

use anyhow::bail;
use futures::{Stream, StreamExt, stream::BoxStream};
use kube::{
    Api, Resource,
    api::ObjectMeta,
    runtime::{
        WatchStreamExt,
        watcher::{Event, watcher},
    },
};
use pontoon_manager::describe;
use pontoon_proto::Name;
use serde::de::DeserializeOwned;
use tracing::warn;

use crate::nodes::watch_config;

pub(super) enum Change<T> {
    /// Everything there is, from a consistent list that was read to its end.
    Listed(BTreeMap<Name, T>),
    /// `None` if the object is gone, or is not our concern.
    One(Name, Option<T>),
}

pub(super) type Changes<T> = BoxStream<'static, Change<T>>;

/// `namespace/name`, or the name alone. Every name that Kubernetes allows fits.
pub(super) fn name_of(metadata: &ObjectMeta) -> Option<Name> {
    let name = metadata.name.as_deref()?;
    match &metadata.namespace {
        Some(namespace) => format!("{namespace}/{name}").parse().ok(),
        None => name.parse().ok(),
    }
}

/// Begins with [`Change::Listed`], and never ends: failures are logged and retried.
pub(super) fn changes<K, T>(api: Api<K>, observe: impl Fn(&K) -> Option<T>) -> impl Stream<Item = Change<T>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut listed = BTreeMap::new();
    watcher(api, watch_config()).default_backoff().filter_map(move |event| {
        ready(match event {
            Ok(Event::Init) => {
                listed.clear();
                None
            }
            Ok(Event::InitApply(object)) => {
                listed.extend(name_of(object.meta()).zip(observe(&object)));
                None
            }
            Ok(Event::InitDone) => Some(Change::Listed(take(&mut listed))),
            Ok(Event::Apply(object)) => {
                name_of(object.meta()).map(|name| Change::One(name, observe(&object)))
            }
            Ok(Event::Delete(object)) => name_of(object.meta()).map(|name| Change::One(name, None)),
            Err(error) => {
                warn!("cannot watch {}: {}", K::plural(&()), describe(&error));
                None
            }
        })
    })
}

pub(super) async fn first_list<T>(changes: &mut Changes<T>) -> anyhow::Result<BTreeMap<Name, T>> {
    match changes.next().await {
        Some(Change::Listed(all)) => Ok(all),
        _ => bail!("a watch did not begin with a complete list"),
    }
}
