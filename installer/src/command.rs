//! Runs a program on this host.

use std::fmt;
use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

const LINES_SHOWN: usize = 25;

#[derive(Debug)]
pub struct CommandFailed {
    message: String,
    /// `None` if it was killed.
    pub status: Option<i32>,
}

impl fmt::Display for CommandFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for CommandFailed {}

/// A command line for a POSIX shell.
pub fn quoted<'a>(argv: impl IntoIterator<Item = &'a str>) -> Result<String> {
    shlex::try_join(argv).context("an argument holds a NUL character")
}

/// Returns what it printed. Secrets travel on standard input and output only, so an error repeats neither.
pub fn run(shown: &str, argv: &[&str], stdin: &[u8]) -> Result<String> {
    let (program, arguments) = argv.split_first().context("no command is given")?;
    // Root's PATH lacks the sbin folders after a plain `su`.
    let path =
        std::env::var("PATH").map(|path| path + ":").unwrap_or_default() + "/usr/sbin:/usr/bin:/sbin:/bin";
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env("PATH", path)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    let input = child.stdin.take();
    let output = std::thread::scope(|scope| {
        // A command that fails early reads nothing, and its status tells more than the broken pipe.
        scope.spawn(|| input.map(|mut input| input.write_all(stdin)));
        child.wait_with_output()
    })?;
    if output.status.success() {
        return Ok(pontoon_input::decode(&output.stdout).into_owned());
    }
    let (said, status) = (String::from_utf8_lossy(&output.stderr), output.status.code());
    let lines = Vec::from_iter(said.trim().lines());
    let said = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n  ");
    let outcome = status.map_or("was killed".into(), |status| format!("failed with status {status}"));
    Err(CommandFailed { message: format!("{shown} {outcome}:\n  {said}"), status }.into())
}

/// Compares the versions of two Debian packages.
pub fn is_newer(version: &str, other: &str) -> Result<bool> {
    if version == other {
        return Ok(false);
    }
    match run("dpkg", &["dpkg", "--compare-versions", version, "gt", other], b"") {
        Err(error) if error.downcast_ref::<CommandFailed>().is_some_and(|it| it.status == Some(1)) => {
            Ok(false)
        }
        compared => compared.map(|_| true),
    }
}
