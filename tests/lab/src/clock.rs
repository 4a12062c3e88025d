//! The wall clock of the emulated guest, which all the agents share.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::sync::Mutex;

use crate::machine::Machine;

pub struct Clock {
    machine: Arc<Machine>,
    /// By how many seconds it is ahead.
    offset: Mutex<i64>,
}

impl Clock {
    pub fn of(machine: &Arc<Machine>) -> Self {
        Self { machine: machine.clone(), offset: Mutex::default() }
    }

    pub async fn step(&self, seconds: i64) -> Result<()> {
        self.move_by(&mut *self.offset.lock().await, seconds).await
    }

    /// Undoes every step.
    pub async fn correct(&self) -> Result<()> {
        let mut offset = self.offset.lock().await;
        match *offset {
            0 => Ok(()),
            ahead => self.move_by(&mut offset, -ahead).await,
        }
    }

    async fn move_by(&self, offset: &mut i64, seconds: i64) -> Result<()> {
        ensure!(self.machine.is_emulated(), "the agents have this machine's own clock: set Options::emulate");
        let date = self.machine.command(None, None, "date");
        date.args(["--utc", &format!("--set=now {seconds:+} seconds")]).run().await?;
        *offset += seconds;
        Ok(())
    }
}
