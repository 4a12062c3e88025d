//! The client, and its two ways to Proxmox: HTTPS with a token, and `pvesh` as root on a host.

mod connection;
mod https;
mod login;
mod pvesh;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use reqwest::Method;
use serde_json::Value;
use url::Url;

use self::https::Https;
use crate::error::{Error, ErrorKind, Result};
use crate::request::{Params, Request};
use crate::settings::{CallReport, Settings};
use crate::usage::UsageObserver;
use crate::wire::Fields;

/// For how long the URLs are asked whose they are. One of them may be a dead host's.
const URL_SEARCH_TIMEOUT: Duration = Duration::from_secs(5);

/// A handle on one Proxmox cluster. Clones share connections and limits.
#[derive(Clone)]
pub struct Client {
    /// Without it, calls go through `pvesh`.
    https: Option<Arc<Https>>,
    /// Set when every call must go to one URL.
    pin: Option<usize>,
}

impl Client {
    /// Checks the settings, and reads the files that they name. Nothing is sent.
    pub fn new(settings: Settings) -> Result<Self> {
        Ok(Self { https: Some(Arc::new(Https::new(settings)?)), pin: None })
    }

    /// For root on a Proxmox host. A call that starts a task returns when the task has ended.
    pub fn local() -> Self {
        Self { https: None, pin: None }
    }

    /// The token ID or user name that our tasks run as.
    pub fn principal(&self) -> Result<String> {
        self.https.as_ref().map_or(Ok("root@pam".into()), |https| Ok(https.settings.credentials.read()?.0))
    }

    /// A client whose every answer comes from the same URL, for answers that are only meaningful together.
    #[must_use]
    pub fn pinned(&self) -> Self {
        Self { https: self.https.clone(), pin: self.https.as_ref().map(|https| https.current(self.pin)) }
    }

    /// Makes a call that has no typed method. The parts of `path` must not come from outside unchecked.
    pub async fn request(&self, method: Method, path: &str, params: Params) -> Result<Value> {
        let segments = path.split('/').skip(1).map(String::from).collect();
        let request = Request { segments, params, ..Request::new(method, "/{path}", &[]) };
        self.call(request, |data| Some(data.clone())).await
    }

    pub(crate) fn usage_observer(&self) -> Option<&UsageObserver> {
        self.https.as_ref()?.settings.on_usage.as_ref()
    }

    /// How many URLs a call may try.
    pub(crate) fn url_count(&self) -> usize {
        self.https.as_ref().map_or(1, |https| https.url_count(self.pin))
    }

    /// For a host that answers, but is cut off from the rest of its cluster.
    pub(crate) fn prefer_another_url(&self) {
        if let Some(https) = &self.https {
            https.fail_over_from(https.current(self.pin));
        }
    }

    /// The index of the host's own URL, if it is among several and answers.
    pub(crate) async fn url_of(&self, host: &str) -> Option<usize> {
        if self.url_count() == 1 {
            return None;
        }
        let ask = async |index| {
            let answering = Self { https: self.https.clone(), pin: Some(index) }.answering_host().await;
            answering.is_ok_and(|answering| answering == host).then_some(index)
        };
        let answers: FuturesUnordered<_> = (0..self.url_count()).map(ask).collect();
        tokio::time::timeout(URL_SEARCH_TIMEOUT, answers.filter_map(std::future::ready).next()).await.ok()?
    }

    /// The host whose URL is called. Needs Sys.Audit on `/`.
    async fn answering_host(&self) -> Result<String> {
        self.call(Request::get("/cluster/status", &[]), |data| {
            data.as_array()?.iter().find(|entry| entry.flag("local"))?.text("name")
        })
        .await
    }

    /// Makes a call, and reads the `data` of its reply.
    pub(crate) async fn call<T>(
        &self,
        request: Request,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<T> {
        let started = Instant::now();
        let unreadable =
            || Error::new(ErrorKind::BadReply, request.to_string(), "the reply has an unknown form");
        let reply = match &self.https {
            Some(https) => https.send(self.pin, &request).await,
            None => pvesh::send(&request).await,
        };
        let result = reply.and_then(|data| read(&data).ok_or_else(unreadable));
        let result = result.map_err(|error| if request.is_read() { error } else { error.of_write() });
        let (elapsed, error) = (started.elapsed(), result.as_ref().err().map(Error::kind));
        tracing::debug!(%request, ?elapsed, ?error, "called Proxmox");
        if let Some(observer) = self.https.as_ref().and_then(|https| https.settings.on_call.as_ref()) {
            observer(CallReport { method: request.method.as_str(), route: request.route, elapsed, error });
        }
        result
    }

    pub(crate) async fn call_without_result(&self, request: Request) -> Result<()> {
        self.call(request, |_| Some(())).await
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.https.iter().flat_map(|https| &https.roots).map(Url::as_str)).finish()
    }
}
