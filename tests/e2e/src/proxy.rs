//! A place between a program and its API server, from which a test sees and changes each request.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;

/// Takes plain HTTP on loopback, and passes it on with a client's credentials.
pub struct ApiProxy(SocketAddr);

impl ApiProxy {
    /// Serves until the test's runtime ends. Each request's head goes through `inspect` first.
    pub async fn open(
        client: kube::Client,
        inspect: impl Fn(&mut Parts) + Send + Sync + 'static,
    ) -> Result<Self> {
        let (listener, inspect) = (TcpListener::bind("127.0.0.1:0").await?, Arc::new(inspect));
        let proxy = Self(listener.local_addr()?);
        let pass_on = service_fn(move |request: http::Request<Incoming>| {
            let (client, (mut head, body)) = (client.clone(), request.into_parts());
            head.headers.remove("host");
            inspect(&mut head);
            async move {
                let body = body.collect().await?.to_bytes();
                anyhow::Ok(client.send(http::Request::from_parts(head, body.into())).await?)
            }
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), pass_on.clone()));
            }
        });
        Ok(proxy)
    }

    pub fn kubeconfig(&self) -> Value {
        json!({
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", self.0)}}],
            "users": [{"name": "test", "user": {}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        })
    }
}
