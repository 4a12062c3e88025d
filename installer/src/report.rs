//! What the user is told.

use std::fmt::Display;
use std::io::Write;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

const MOST_LISTED: usize = 8;

/// It draws only in a terminal.
static PROGRESS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Keeps what a command or a guest has written from controlling the terminal.
pub fn printable(text: impl Display) -> String {
    text.to_string().replace(|character: char| character.is_control() && character != '\n', " ")
}

/// A closed pipe must not stop an installation halfway.
pub fn say(text: impl Display) {
    let _ = PROGRESS.suspend(|| writeln!(std::io::stdout(), "{}", printable(text)));
}

/// Each warning is printed once, although a run that asks first passes every step twice.
pub fn warn(text: impl Display) {
    static GIVEN: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let text = printable(text);
    if let Ok(mut given) = GIVEN.lock()
        && !given.contains(&text)
    {
        let _ = PROGRESS.suspend(|| writeln!(std::io::stderr(), "warning: {text}"));
        given.push(text);
    }
}

/// Shows for how long `work` has been running.
pub fn with_progress<T>(what: &'static str, work: impl FnOnce() -> T) -> T {
    let style = ProgressStyle::with_template("  {spinner} {msg} {elapsed}")
        .unwrap_or_else(|_| ProgressStyle::default_spinner());
    let spinner = PROGRESS.add(ProgressBar::new_spinner().with_style(style).with_message(what));
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(Duration::from_millis(120));
    }
    let result = work();
    spinner.finish_and_clear();
    PROGRESS.remove(&spinner);
    result
}

/// Fails with all the problems at once, if there are any. Each names its cause and its remedy.
pub fn refuse_all(problems: impl IntoIterator<Item = String>) -> Result<()> {
    let mut distinct = Vec::new();
    for problem in problems {
        if !distinct.contains(&problem) {
            distinct.push(problem);
        }
    }
    if !distinct.is_empty() {
        bail!(distinct.join("\nerror: "));
    }
    Ok(())
}

pub fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut names = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    let more = names.split_off(names.len().min(MOST_LISTED)).len();
    match (names.is_empty(), more) {
        (true, _) => "none".into(),
        (_, 0) => names.join(", "),
        _ => format!("{} and {more} more", names.join(", ")),
    }
}

pub fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}

/// Returns whether the condition was met in time.
pub fn wait_until(limit: Duration, mut condition: impl FnMut() -> Result<bool>) -> Result<bool> {
    let (deadline, mut pause) = (Instant::now() + limit, Duration::from_millis(100));
    while !condition()? {
        if Instant::now() > deadline {
            return Ok(false);
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_secs(2));
    }
    Ok(true)
}
