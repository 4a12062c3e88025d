//! `lbagent run`: start-up and shutdown.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use super::start::{spawn_tasks, start};
use super::{Agent, heap};
use crate::config::{self, Config};
use crate::{ha, metrics};

/// Well inside systemd's 90 s before it kills.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The agent's settings
    #[arg(long, value_name = "FILE", default_value = config::DEFAULT_PATH)]
    config: PathBuf,
    /// error, warn, info, debug, or a filter such as info,lbagent::health=debug
    #[arg(long, value_name = "LEVEL", env = "LBAGENT_LOG", default_value = "info")]
    log: String,
    /// How log lines are written
    #[arg(
        long,
        value_name = "FORMAT",
        env = "LBAGENT_LOG_FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: LogFormat,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub fn run(args: Args) -> Result<()> {
    let filter = EnvFilter::try_new(&args.log).context("--log is not a level such as info or debug")?;
    let colour = std::io::stderr().is_terminal();
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    match args.log_format {
        LogFormat::Text => logger.with_ansi(colour).init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
    let config = Config::load(&args.config)?;
    heap::use_one_arena();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_keep_alive(heap::THREAD_LINGER)
        .enable_all()
        .build()?;
    let result = runtime.block_on(serve(config));
    runtime.shutdown_timeout(Duration::from_secs(2));
    result
}

async fn serve(config: Config) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let agent = start(config).await?;
    let address = agent.config.grpc.listen;
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {address}: check grpc.listen and grpc.port"))?;
    let api = tokio::spawn(crate::api::serve(agent.clone(), listener));
    if let Some(address) = agent.config.metrics {
        let listener = TcpListener::bind(address).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {address}: check metrics.listen"))?;
        tokio::spawn(metrics::serve(agent.clone(), listener));
    }
    if let Some(limit) = sd_notify::watchdog_enabled() {
        tokio::spawn(feed_watchdog(agent.clone(), limit));
    }
    tokio::spawn(agent.pki.clone().maintain());
    spawn_tasks(&agent);
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "serving on {address}");
    drop(sd_notify::notify(&[NotifyState::Ready]));

    let hand_over = tokio::select! {
        _ = terminate.recv() => true,
        _ = interrupt.recv() => true,
        _ = hang_up.recv() => false,
        ended = api => bail!("the API has stopped: {ended:?}"),
    };
    drop(sd_notify::notify(&[NotifyState::Stopping]));
    if let Some(ha) = agent.ha.as_ref().filter(|_| hand_over) {
        match tokio::time::timeout(HANDOVER_TIMEOUT, ha.hand_over()).await {
            Ok(Ok(successor)) => tracing::info!("handed over to {successor}"),
            Ok(Err(ha::Error::NotActive)) => {}
            Ok(Err(error)) => tracing::warn!("stopping without a handover: {error}"),
            Err(_) => tracing::warn!("stopping without a handover: no peer was ready in time"),
        }
    }
    tracing::info!("stopping; the kernel goes on carrying traffic");
    Ok(())
}

/// Passes through the ledger's lock and the kernel's thread, so that systemd notices if either is stuck.
async fn feed_watchdog(agent: Arc<Agent>, limit: Duration) {
    loop {
        drop(agent.state().await);
        if agent.serving.observe(Vec::new(), false).await.is_ok() {
            drop(sd_notify::notify(&[NotifyState::Watchdog]));
        }
        tokio::time::sleep(limit / 4).await;
    }
}
