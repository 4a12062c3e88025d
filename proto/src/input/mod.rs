//! Reads files as people really save them, and names every mistake with its file, line and key.
//!
//! Byte-order marks, UTF-16, CRLF, quoted numbers, spaces around values and commas, and the letter case of keys
//! make no difference. Readers return `None` for what is absent or wrong, and go on, so that
//! [`Document::finish`] can report all mistakes together.

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
mod tree;
mod value;

use std::cell::RefCell;
use std::fmt;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use value::{Map, Value};

use crate::{Invalid, limits, quoted};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mistake {
    pub file: PathBuf,
    pub line: Option<usize>,
    /// Such as `grpc.auth.cert` or `entries[0].name`. Empty when it concerns the whole file.
    pub key: String,
    pub message: String,
}

impl fmt::Display for Mistake {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let colon = if self.key.is_empty() { "" } else { ": " };
        write!(formatter, "{}{line}: {}{colon}{}", self.file.display(), self.key, self.message)
    }
}

/// One or more, shown one to a line.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.iter().map(Mistake::to_string).collect::<Vec<_>>().join("\n"))]
pub struct Mistakes(pub Vec<Mistake>);

impl Mistakes {
    fn whole_file(file: &Path, line: Option<usize>, message: String) -> Self {
        Self(vec![Mistake { file: file.into(), line, key: String::new(), message: one_line(&message) }])
    }
}

/// A message may quote a value, which may be of any length and hold anything.
fn one_line(message: &str) -> String {
    const LONGEST: usize = 1000;
    let mut line = String::new();
    for character in message.chars() {
        if line.len() >= LONGEST {
            return line + "...";
        }
        if character.is_control() { line.extend(character.escape_debug()) } else { line.push(character) }
    }
    line
}

/// A YAML or JSON file that is being read.
pub struct Document {
    file: PathBuf,
    roots: Vec<Arc<tree::Node>>,
    mistakes: RefCell<Vec<Mistake>>,
}

impl Document {
    pub fn read(file: &Path) -> Result<Self, Mistakes> {
        let text = read_text(file)
            .map_err(|error| Mistakes::whole_file(file, None, format!("cannot be read: {error}")))?;
        Self::parse(&text, file)
    }

    /// As [`Document::read`], for text that stands for `file`.
    pub fn parse(text: &str, file: &Path) -> Result<Self, Mistakes> {
        // Text that is pasted from a web page has no-break spaces where spaces were meant.
        let text = text.trim_start_matches('\u{feff}').replace('\u{a0}', " ");
        let roots =
            tree::parse(&text).map_err(|(line, message)| Mistakes::whole_file(file, Some(line), message))?;
        Ok(Self { file: file.into(), roots, mistakes: RefCell::default() })
    }

    /// The top of a file that holds one document.
    pub fn root(&self) -> Value<'_> {
        let mut roots = self.roots().into_iter();
        let root = roots.next().unwrap_or_else(|| Value::root(self, None));
        if let Some(second) = roots.next() {
            second.mistake("a second YAML document starts here: put everything in one");
        }
        root
    }

    /// The top of each document that is not empty.
    pub fn roots(&self) -> Vec<Value<'_>> {
        self.roots.iter().map(|root| Value::root(self, Some(root.clone()))).collect()
    }

    /// What was read, unless there were mistakes. Every [`Map`] must have been dropped, since that is when it
    /// reports unknown keys.
    pub fn finish<T>(&self, result: Option<T>) -> Result<T, Mistakes> {
        let mut mistakes = self.mistakes.take();
        mistakes.sort_by_key(|mistake| mistake.line);
        mistakes.dedup();
        if !mistakes.is_empty() {
            return Err(Mistakes(mistakes));
        }
        result.ok_or_else(|| Mistakes::whole_file(&self.file, None, "is empty or incomplete".into()))
    }
}

/// A file's text, whichever way an editor or a shell encoded it.
pub fn read_text(file: &Path) -> io::Result<String> {
    read_text_from(std::fs::File::open(file)?)
}

/// As [`read_text`], for a stream such as standard input.
pub fn read_text_from(reader: impl Read) -> io::Result<String> {
    let invalid = |message: String| io::Error::new(io::ErrorKind::InvalidData, message);
    let mut bytes = Vec::new();
    reader.take(limits::FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limits::FILE_BYTES {
        return Err(invalid(format!("it is larger than the limit of {} MiB", limits::FILE_BYTES >> 20)));
    }
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let text = text.ok_or_else(|| invalid("it is not Unicode text: save it as UTF-8".into()))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// PEM text with the indentation and stray marks removed that pasting and concatenating leave.
pub fn read_pem(file: &Path) -> io::Result<String> {
    Ok(tidy_pem(read_text(file)?.as_bytes()))
}

/// PEM text without indentation, empty lines, CRLF or a byte-order mark.
pub fn tidy_pem(bytes: &[u8]) -> String {
    // PEM is ASCII, so dropping the rest removes byte-order marks and turns UTF-16 into text.
    let text: String = bytes.iter().filter(|byte| matches!(byte, 1..=127)).map(|&b| char::from(b)).collect();
    // `cat a.pem b.pem` joins two markers when the first file lacks its last newline.
    let text = text.replace("----------BEGIN", "-----\n-----BEGIN");
    let lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty());
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// A duration such as `90s` or `1h30m`. A bare number counts seconds.
pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    let text = text.trim();
    // In lower case, since humantime would read "5M" as five months.
    let parsed = text.parse().ok().map(Duration::from_secs).or_else(|| sum_of_terms(&text.to_lowercase()));
    parsed.ok_or_else(|| {
        Invalid(format!("{} is not a duration: write it like 500ms, 30s, 5m or 2h", quoted(text)))
    })
}

/// humantime is given one term at a time, because it panics when a sum comes to exactly 2^64 seconds.
fn sum_of_terms(mut text: &str) -> Option<Duration> {
    let mut sum = Duration::ZERO;
    loop {
        let unit = text.find(char::is_alphabetic)?;
        let next = text[unit..].trim_start_matches(char::is_alphabetic);
        sum = sum.checked_add(humantime::parse_duration(text.strip_suffix(next)?).ok()?)?;
        if next.is_empty() {
            return Some(sum);
        }
        text = next;
    }
}
