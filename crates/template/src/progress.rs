//! Follows a task through its log.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use pontoon_proxmox::{TaskStatus, Upid};
use tokio::time::Instant;

use super::builder::{POLL_INTERVAL, TemplateBuilder};

/// How long a task's host may fail to answer.
const NO_REPLY_TIMEOUT: Duration = Duration::from_secs(120);

impl TemplateBuilder<'_> {
    /// Shows a task's progress. The inner error is the task's own.
    pub async fn follow(&self, task: &Upid) -> Result<Result<()>> {
        let client = &self.proxmox.client;
        let (mut lines_read, mut shown, mut wget_error, mut last_reply) = (0, 0, None, Instant::now());
        loop {
            let status = match client.wait_for_task(task, POLL_INTERVAL).await {
                Ok(status) => status,
                Err(error) if error.is_retryable() && last_reply.elapsed() < NO_REPLY_TIMEOUT => continue,
                Err(error) => {
                    bail!("{error}. The task may go on: run this command again to carry on from it")
                }
            };
            last_reply = Instant::now();
            let lines = client.task_log(task, lines_read).await.unwrap_or_default();
            lines_read += lines.len();
            if let Some(done) =
                lines.iter().rev().find_map(|line| percentage(line)).filter(|done| done / 10 > shown / 10)
            {
                self.log(format!("{done}%"));
                shown = done;
            }
            wget_error =
                lines.iter().rev().find_map(|line| find_wget_error(line)).map(String::from).or(wget_error);
            match (status, wget_error.clone()) {
                (TaskStatus::Running, _) => {}
                (TaskStatus::Succeeded { .. }, _) => return Ok(Ok(())),
                (TaskStatus::Failed(error), Some(cause)) => return Ok(Err(anyhow!("{error} ({cause})"))),
                (TaskStatus::Failed(error), None) => return Ok(Err(error.into())),
            }
        }
    }
}

/// Reads the progress from a line that wget or qemu-img printed.
fn percentage(line: &str) -> Option<u32> {
    let is_progress =
        line.starts_with("transferred ") || line.trim_start().split_once("K ")?.0.parse::<u64>().is_ok();
    let number = line.split_once('%').filter(|_| is_progress)?.0.rsplit([' ', '(']).next()?;
    number.split('.').next()?.parse().ok()
}

/// The task's status gives only wget's exit code. Its other lines may hold the URL's secrets.
fn find_wget_error(line: &str) -> Option<&str> {
    let start = ["ERROR", "failed: ", "wget: "].iter().find_map(|word| line.find(word))?;
    Some(&line[start..]).filter(|_| !line.starts_with("TASK") && !line.contains("://"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn progress_is_read_from_both_tools_and_from_no_url() {
        for (line, expected) in [
            (" 98304K ........ ........ ........ ........ 38% 41.2M 5s", Some(38)),
            ("327680K ........ ..      100% 44.0M=7.9s", Some(100)),
            ("transferred 30.7 MiB of 3.0 GiB (1.00%)", Some(1)),
            ("     0K ........ ........ 41.2M", None),
            ("downloading https://example.com/a 50%20b.img", None),
        ] {
            assert_eq!(super::percentage(line), expected, "{line}");
        }
    }
}
