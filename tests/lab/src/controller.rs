//! One of Pontoon's controller managers, on a host of its own.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::sandbox::read_log;
use crate::settings::Settings;
use crate::{Command, Host, Process, locked};

pub const CONFIG_FILE: &str = "cloud-config.yaml";

pub struct Controller {
    host: Host,
    command: Command,
    /// Holds its `kubeconfig`.
    dir: PathBuf,
    args: Mutex<Vec<String>>,
    process: Mutex<Option<Arc<Process>>>,
}

impl Controller {
    pub(crate) fn new(host: Host, command: Command, dir: PathBuf, args: Vec<String>) -> Self {
        Self { host, command, dir, args: args.into(), process: Mutex::default() }
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn config_path(&self) -> PathBuf {
        self.dir.join(CONFIG_FILE)
    }

    /// Applies a JSON merge patch to a CCM's config file.
    pub fn configure(&self, patch: Value) -> Result<()> {
        Settings(self.config_path()).patch(&patch)
    }

    /// Replaces its kubeconfig, from its next start.
    pub fn use_kubeconfig(&self, kubeconfig: &Path) -> Result<()> {
        std::fs::copy(kubeconfig, self.dir.join("kubeconfig"))?;
        Ok(())
    }

    /// Replaces the flags that follow the lab's own, from its next start.
    pub fn set_args(&self, args: impl IntoIterator<Item = impl Into<String>>) {
        *locked(&self.args) = args.into_iter().map(Into::into).collect();
    }

    /// Starts it unless it is running. It may have to wait for its Lease before it does anything.
    pub async fn start(&self) -> Result<()> {
        let mut process = locked(&self.process);
        if !process.as_ref().is_some_and(|process| process.is_running()) {
            let command = self.command.clone().args(locked(&self.args).iter());
            *process = Some(Arc::new(command.spawn(self.host.name())?));
        }
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        locked(&self.process).as_ref().is_some_and(|process| process.is_running())
    }

    /// SIGTERM. It is an error if it does not end cleanly.
    pub async fn stop(&self) -> Result<()> {
        let Some(process) = locked(&self.process).take() else { return Ok(()) };
        process.signal(Signal::SIGTERM)?;
        let status = process.wait().await?;
        ensure!(status.success(), "{} ended with {status}", self.host.name());
        Ok(())
    }

    /// `kill -9`.
    pub async fn kill(&self) -> Result<()> {
        if let Some(process) = locked(&self.process).take() {
            process.kill();
        }
        Ok(())
    }

    /// `kill -9`, then a start.
    pub async fn restart(&self) -> Result<()> {
        self.kill().await?;
        self.start().await
    }

    pub async fn freeze(&self) -> Result<()> {
        self.signal(Signal::SIGSTOP)
    }

    pub async fn thaw(&self) -> Result<()> {
        self.signal(Signal::SIGCONT)
    }

    /// All that it has printed so far, in earlier runs too.
    pub fn log(&self) -> String {
        read_log(&self.host.sandbox().log_path(self.host.name()))
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        locked(&self.process)
            .as_ref()
            .with_context(|| format!("{} is stopped", self.host.name()))?
            .signal(signal)
    }
}
