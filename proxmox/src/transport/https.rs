//! Sends calls over HTTPS: chooses the URL, bounds how many run at once, and repeats only what is safe to repeat.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::Value;
use tokio::sync::Semaphore;
use url::Url;

use super::connection::Connections;
use super::login::Login;
use crate::error::{Error, ErrorKind, Result};
use crate::per_host::PerHost;
use crate::request::Request;
use crate::settings::{Settings, api_root};

/// A host has three API workers. The limit also keeps a hung host from taking every slot.
const CALLS_PER_HOST: usize = 3;

pub struct Https {
    pub settings: Settings,
    pub roots: Vec<Url>,
    preferred: AtomicUsize,
    connections: Connections,
    login: Login,
    slots: Semaphore,
    host_slots: PerHost<Semaphore>,
}

impl Https {
    pub fn new(settings: Settings) -> Result<Self> {
        let roots = settings.urls.iter().map(|url| api_root(url)).collect::<Result<Vec<_>>>()?;
        if roots.is_empty() {
            return Err(Error::settings("no URL is given"));
        }
        if settings.timeout.is_zero() || !(1..=1024).contains(&settings.max_concurrent) {
            return Err(Error::settings("the timeout must be above 0, and concurrent calls from 1 to 1024"));
        }
        settings.credentials.read()?;
        Ok(Self {
            roots,
            preferred: AtomicUsize::new(0),
            connections: Connections::new(&settings)?,
            login: Login::default(),
            slots: Semaphore::new(settings.max_concurrent),
            host_slots: PerHost::new(|| Semaphore::new(CALLS_PER_HOST)),
            settings,
        })
    }

    /// How many URLs a call may try.
    pub fn url_count(&self, pin: Option<usize>) -> usize {
        if pin.is_some() { 1 } else { self.roots.len() }
    }

    pub fn current(&self, pin: Option<usize>) -> usize {
        pin.unwrap_or_else(|| self.preferred.load(Ordering::Relaxed))
    }

    /// Makes later calls try the next URL, unless another call has already moved on.
    pub fn fail_over_from(&self, index: usize) {
        let Self { preferred, roots, .. } = self;
        let next = (index + 1) % roots.len();
        if next != index
            && preferred.compare_exchange(index, next, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        {
            tracing::info!(from = %roots[index], to = %roots[next], "changing Proxmox URL");
        }
    }

    pub async fn send(&self, pin: Option<usize>, request: &Request) -> Result<Value> {
        let urls = self.url_count(pin);
        let first = request.first_url.unwrap_or_else(|| self.current(pin));
        let mut attempts = 0;
        loop {
            let index = (first + attempts % urls) % self.roots.len();
            let error = match self.attempt(index, request).await {
                Ok(data) => return Ok(data),
                Err(error) => error,
            };
            attempts += 1;
            let policy = RetryPolicy::after(error.kind(), request.is_read());
            if policy != RetryPolicy::None {
                self.fail_over_from(index);
            }
            let allowed = match policy {
                RetryPolicy::None | RetryPolicy::ChangeUrlForLater => 0,
                RetryPolicy::OtherUrls => urls,
                RetryPolicy::Retry => urls + self.settings.retries as usize,
            };
            if attempts >= allowed {
                return Err(error);
            }
            if let Some(retry) = attempts.checked_sub(urls) {
                tokio::time::sleep(Duration::from_millis(fastrand::u64(100..200) << retry.min(4))).await;
            }
        }
    }

    async fn attempt(&self, index: usize, request: &Request) -> Result<Value> {
        let Self { settings, roots, connections, login, slots, host_slots, .. } = self;
        let host_slots = request.host().map(|host| host_slots.of(host));
        let admission = async {
            let host_slot = match &host_slots {
                Some(slots) => slots.acquire().await.ok(),
                None => None,
            };
            (host_slot, slots.acquire().await.ok())
        };
        // Without a bound, calls queued behind a hung host would be sent long after their reason had passed.
        let _slots = tokio::time::timeout(settings.timeout, admission).await.map_err(|_| {
            Error::new(ErrorKind::Busy, request.to_string(), "earlier calls are still unanswered")
        })?;
        let headers = login.headers(settings, connections, &roots[index]).await?;
        let result = connections.exchange(settings, &roots[index], request, headers).await;
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unauthorized) {
            login.forget().await;
        }
        result
    }
}

/// What may be tried after a failed attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RetryPolicy {
    None,
    /// This call is over, but the URL is suspect.
    ChangeUrlForLater,
    /// Try each remaining URL once: the same one would only fail again, perhaps slowly.
    OtherUrls,
    Retry,
}

impl RetryPolicy {
    fn after(kind: ErrorKind, is_read: bool) -> Self {
        match kind {
            ErrorKind::Connect => Self::Retry,
            ErrorKind::Tls => Self::OtherUrls,
            ErrorKind::Interrupted if is_read => Self::Retry,
            ErrorKind::Timeout | ErrorKind::BadReply if is_read => Self::OtherUrls,
            ErrorKind::Interrupted | ErrorKind::Timeout | ErrorKind::NoQuorum => Self::ChangeUrlForLater,
            _ => Self::None,
        }
    }
}
