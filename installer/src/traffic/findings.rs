//! The result of each path.

use std::fmt;

use anyhow::Result;

use crate::report::{refuse_all, say, with_progress};

/// The error of a path that cannot be tested, although nothing is known to be wrong with it.
#[derive(Debug)]
pub struct Skipped(pub String);

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skipped {}

#[derive(Default)]
pub struct Findings {
    /// What was printed.
    lines: Vec<String>,
    failures: Vec<String>,
}

impl Findings {
    pub fn begin() -> Self {
        say("Test traffic:");
        Self::default()
    }

    /// `attempt` says what it has seen to work. Returns whether it has succeeded.
    pub(super) fn test(&mut self, path: &str, attempt: impl FnOnce() -> Result<String>) -> bool {
        self.prepare(path, attempt).map(|seen| self.print(format!("ok       {path}: {seen}"))).is_some()
    }

    /// For a step whose success is not worth a line.
    pub fn prepare<T>(&mut self, path: &str, attempt: impl FnOnce() -> Result<T>) -> Option<T> {
        match with_progress("", attempt) {
            Ok(prepared) => return Some(prepared),
            Err(error) if error.is::<Skipped>() => self.print(format!("skipped  {path}: {error:#}")),
            Err(error) => {
                self.print(format!("FAILED   {path}"));
                self.failures.push(format!("{path}: {error:#}"));
            }
        }
        None
    }

    fn print(&mut self, line: String) {
        say(format!("  {line}"));
        self.lines.push(line);
    }

    pub fn into_result(self) -> Result<()> {
        refuse_all(self.failures)
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        self.failures.iter().try_for_each(|failure| writeln!(f, "error: {failure}"))
    }
}
