//! Proxmox's API, for a program that does one thing at a time.

use anyhow::Result;
use pontoon_proxmox::{Client, Method, Params};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

pub struct Api {
    /// It calls as root.
    pub client: Client,
    pub runtime: Runtime,
}

impl Api {
    pub fn new() -> Result<Self> {
        Ok(Self {
            client: Client::local(),
            runtime: Builder::new_multi_thread().worker_threads(1).enable_all().build()?,
        })
    }

    /// Makes one of the client's typed calls.
    pub fn call<T>(&self, call: impl AsyncFnOnce(&Client) -> pontoon_proxmox::Result<T>) -> Result<T> {
        Ok(self.runtime.block_on(call(&self.client))?)
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.get_with(path, Params::new())
    }

    pub fn get_with(&self, path: &str, params: Params) -> Result<Value> {
        self.call(async |client| client.request(Method::GET, path, params).await)
    }

    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        self.list_with(path, Params::new())
    }

    pub fn list_with(&self, path: &str, params: Params) -> Result<Vec<Value>> {
        match self.get_with(path, params)? {
            Value::Array(items) => Ok(items),
            _ => anyhow::bail!("`pvesh get {path}` printed no list: see whether it works by hand"),
        }
    }

    pub fn create(&self, path: &str, params: Params) -> Result<Value> {
        self.call(async |client| client.request(Method::POST, path, params).await)
    }

    pub fn set(&self, path: &str, params: Params) -> Result<Value> {
        self.call(async |client| client.request(Method::PUT, path, params).await)
    }

    pub fn delete(&self, path: &str, params: Params) -> Result<Value> {
        self.call(async |client| client.request(Method::DELETE, path, params).await)
    }
}

/// A text field of a reply, which is empty if it is absent.
pub fn text<'a>(entry: &'a Value, key: &str) -> &'a str {
    entry[key].as_str().unwrap_or_default()
}
