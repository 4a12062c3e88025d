//! The HTTPS server of one simulated host.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use bytes::Bytes;
use http::{Response, request::Parts};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::{
    Call, HostState, Phase, Refusal, Verdict,
    api::{self, Request},
    shared::Shared,
    wire::{self, header_text},
    world::World,
};

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const REQUESTS_PER_CONNECTION: usize = 100;
const FORWARDING_TIMEOUT: Duration = Duration::from_secs(30);
/// Longer than any client waits, but not for ever.
const HANG: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Server {
    pub shared: Arc<Shared>,
    pub host: String,
    pub tls: TlsAcceptor,
}

impl Server {
    pub async fn run(self, listener: TcpListener) {
        let stopped = self.shared.stopped.clone();
        while let Some(accepted) = stopped.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, _)) => {
                    tokio::spawn(
                        stopped.clone().run_until_cancelled_owned(self.clone().handle_connection(stream)),
                    );
                }
                // Out of file descriptors, for now.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn handle_connection(self, stream: TcpStream) -> Result<()> {
        self.shared.connections.fetch_add(1, Ordering::Relaxed);
        match self.state_of(&self.host) {
            Some(HostState::Online) => {}
            Some(HostState::Hung) => tokio::time::sleep(HANG).await,
            _ => return Ok(()),
        }
        stream.set_nodelay(true)?;
        let stream = self.tls.accept(stream).await?;
        let served = AtomicUsize::new(0);
        let service = service_fn(|request: http::Request<Incoming>| {
            let last = served.fetch_add(1, Ordering::Relaxed) + 1 >= REQUESTS_PER_CONNECTION;
            let server = self.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
                // A call that has arrived runs to its end, even if its client goes away.
                let reply = tokio::spawn(server.reply(head, body, last)).await?;
                reply.ok_or(io::Error::from(io::ErrorKind::ConnectionAborted))
            }
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
        Ok(http.serve_connection(TokioIo::new(stream), service).await?)
    }

    fn state_of(&self, host: &str) -> Option<HostState> {
        self.shared.world().hosts.get(host).map(|host| host.state)
    }

    /// `None` closes the connection.
    async fn reply(self, head: Parts, body: Bytes, last: bool) -> Option<Response<Full<Bytes>>> {
        self.state_of(&self.host).filter(|state| *state == HostState::Online)?;
        let release = self.shared.world().options.release();
        let outcome = match wire::parse(&head, &body, release) {
            Ok(wire::Parsed { segments, params, upload }) => {
                // A volume's name is one segment or several, as the client likes.
                if let Some(reply) = self.shared.take_verbatim(&wire::segments(&segments.join("/"))) {
                    return Some(wire::respond(reply, last));
                }
                let caller = authenticate(&self.shared.world(), &head).unwrap_or_default();
                let (method, via) = (head.method.to_string(), self.host.clone());
                self.intercept(Request { method, segments, params, upload, caller, via }).await?
            }
            Err(refusal) => Err(refusal),
        };
        Some(wire::respond(wire::render(outcome, release), last))
    }

    async fn intercept(&self, request: Request) -> Option<Result<Value, Refusal>> {
        let mut call = Call {
            method: request.method.clone(),
            path: format!("/{}", request.segments.join("/")),
            params: request.params.clone(),
            caller: request.caller.clone(),
            via: request.via.clone(),
            status: None,
        };
        let entry = self.shared.log(call.clone());
        let record = |outcome: &Result<Value, Refusal>, call: &mut Call| {
            call.status = Some(outcome.as_ref().map_or_else(|refusal| refusal.status, |_| 200));
            self.shared.amend(entry, call.status);
        };
        if let verdict @ (Verdict::Disconnect | Verdict::Hang | Verdict::Refuse(..) | Verdict::Answer(_)) =
            self.shared.judge(&call, Phase::Before).await
        {
            return carry_out(verdict, Ok(Value::Null)).await.inspect(|outcome| record(outcome, &mut call));
        }
        let is_slow = |host| self.shared.world().hosts.get(host).is_some_and(|host| host.slow);
        let target = request.upload.as_ref().and(request.segments.get(1));
        if target.is_some_and(|host| *host != request.via && is_slow(host)) && !request.caller.is_empty() {
            self.pause(IDLE_TIMEOUT).await;
            api::lose_upload(&mut self.shared.world(), &request);
            return None;
        }
        let outcome = self.execute(request).await;
        record(&outcome, &mut call);
        carry_out(self.shared.judge(&call, Phase::After).await, outcome).await
    }

    async fn pause(&self, simulated: Duration) {
        let real = simulated.mul_f64(self.shared.world().options.time_scale.min(1.0));
        tokio::time::sleep(real).await;
    }

    async fn execute(&self, request: Request) -> Result<Value, Refusal> {
        if request.caller.is_empty() && request.segments != ["access", "ticket"] {
            self.pause(Duration::from_secs(3)).await;
            return Err(Refusal::new(401, "Authentication failed!"));
        }
        let outcome = self.shared.dispatch(request);
        if outcome.as_ref().is_err_and(|refusal| refusal.status == api::FORWARDING_FAILED) {
            tokio::time::sleep(FORWARDING_TIMEOUT).await;
        }
        outcome
    }
}

async fn carry_out(verdict: Verdict, outcome: Result<Value, Refusal>) -> Option<Result<Value, Refusal>> {
    match verdict {
        Verdict::Continue => Some(outcome),
        Verdict::Disconnect => None,
        Verdict::Hang => {
            tokio::time::sleep(HANG).await;
            None
        }
        Verdict::Refuse(status, message) => Some(Err(Refusal::new(status, message))),
        Verdict::Answer(data) => Some(Ok(data)),
    }
}

fn authenticate(world: &World, head: &Parts) -> Option<String> {
    if let Some(ticket) = header_text(head, "cookie").strip_prefix("PVEAuthCookie=") {
        let guarded =
            head.method == "GET" || header_text(head, "csrfpreventiontoken") == api::csrf_token(ticket);
        return world.tickets.get(ticket).filter(|_| guarded).cloned();
    }
    let (id, secret) = header_text(head, "authorization").strip_prefix("PVEAPIToken=")?.split_once('=')?;
    (id.contains('!') && world.accounts.get(id)?.accepts(secret)).then(|| id.into())
}
