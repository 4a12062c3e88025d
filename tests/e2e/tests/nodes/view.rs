//! One API server serves every test. Each test's CCM reaches it through a view that lists only that test's Nodes.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use pontoon_e2e::ApiProxy;

/// The label that says which test a Node belongs to.
pub const TEST_LABEL: &str = "test";

pub struct View {
    pub proxy: ApiProxy,
    node_writes: Arc<AtomicUsize>,
}

impl View {
    pub async fn open(client: kube::Client, test: &str) -> Self {
        let node_writes = Arc::new(AtomicUsize::new(0));
        let (counted, selector) = (node_writes.clone(), format!("labelSelector={TEST_LABEL}%3D{test}"));
        let proxy = ApiProxy::open(client, move |head| {
            if head.uri.path() == "/api/v1/nodes" {
                let query = head.uri.query().unwrap_or_default();
                head.uri = format!("/api/v1/nodes?{query}&{selector}").parse().unwrap();
            } else if head.uri.path().starts_with("/api/v1/nodes/") && head.method != "GET" {
                counted.fetch_add(1, Ordering::Relaxed);
            }
        });
        Self { proxy: proxy.await.unwrap(), node_writes }
    }

    pub fn node_writes(&self) -> usize {
        self.node_writes.load(Ordering::Relaxed)
    }
}
