//! A call to make, as data.

use std::{collections::BTreeMap, fmt, time::Duration};

use bytes::Bytes;
use reqwest::Method;

use crate::GuestRef;

/// The parameters of a call, such as the options of a guest. Proxmox names and spells them.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Params(BTreeMap<String, String>);

impl Params {
    pub fn new() -> Self {
        Self::default()
    }

    #[must_use]
    pub fn set(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.0.insert(key.into(), value.to_string());
        self
    }

    #[must_use]
    pub fn maybe(self, key: impl Into<String>, value: Option<impl ToString>) -> Self {
        match value {
            Some(value) => self.set(key, value),
            None => self,
        }
    }

    /// Forms take only 0 and 1 for a boolean.
    #[must_use]
    pub fn flag(self, key: impl Into<String>, value: bool) -> Self {
        self.set(key, u8::from(value))
    }

    /// Removes an option from a guest's configuration.
    #[must_use]
    pub fn delete(mut self, key: &str) -> Self {
        let keys = self.0.remove("delete").map_or_else(|| key.into(), |keys| format!("{keys},{key}"));
        self.set("delete", keys)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub(crate) fn encode(&self) -> String {
        url::form_urlencoded::Serializer::new(String::new()).extend_pairs(self.iter()).finish()
    }
}

impl<K: Into<String>, V: ToString> FromIterator<(K, V)> for Params {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        pairs.into_iter().fold(Self::new(), |params, (key, value)| params.set(key, value))
    }
}

impl fmt::Debug for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown =
            self.iter().map(|(key, value)| (key, if key.contains("password") { ".." } else { value }));
        f.debug_map().entries(shown).finish()
    }
}

pub(crate) struct Request {
    pub method: Method,
    pub route: &'static str,
    pub segments: Vec<String>,
    pub params: Params,
    /// A content type and a body, sent in place of `params`.
    pub upload: Option<(String, Bytes)>,
    /// Shortens the configured timeout.
    pub timeout: Option<Duration>,
    /// The index of the URL to try first, in place of the one that last answered.
    pub first_url: Option<usize>,
}

impl Request {
    /// Each `{placeholder}` of the route takes the next argument, whole, as one path segment.
    pub fn new(method: Method, route: &'static str, arguments: &[&str]) -> Self {
        let mut arguments = arguments.iter().copied();
        let fill =
            |part: &str| if part.starts_with('{') { arguments.next().unwrap_or("") } else { part }.into();
        let segments = route.split('/').skip(1).map(fill).collect();
        Self { method, route, segments, params: Params::new(), upload: None, timeout: None, first_url: None }
    }

    pub fn get(route: &'static str, arguments: &[&str]) -> Self {
        Self::new(Method::GET, route, arguments)
    }

    /// For a route that starts `/nodes/{node}/{kind}/{vmid}`.
    pub fn about(guest: &GuestRef, method: Method, route: &'static str) -> Self {
        Self::new(method, route, &[&guest.host, guest.kind.as_str(), &guest.vmid.to_string()])
    }

    pub fn with(self, params: Params) -> Self {
        Self { params, ..self }
    }

    pub fn is_read(&self) -> bool {
        self.method == Method::GET
    }

    /// The host that the call is forwarded to.
    pub fn host(&self) -> Option<&str> {
        match &self.segments[..] {
            [nodes, host, ..] if nodes == "nodes" => Some(host),
            _ => None,
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} /{}", self.method, self.segments.join("/"))
    }
}
