//! What went wrong, whether trying again can help, and whether the call may have taken effect.

use std::fmt;

use serde_json::Value;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Proxmox reports nearly everything as status 500, so most kinds are told apart by their text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ErrorKind {
    /// A URL, credential, certificate or argument is unusable. Nothing was sent.
    Settings,
    /// No connection could be made. Nothing was sent.
    Connect,
    /// The server's certificate was not accepted. Nothing was sent.
    Tls,
    /// Earlier calls took every slot for too long. Nothing was sent.
    Busy,
    Timeout,
    /// The connection broke before the reply was complete, or a reverse proxy lost it.
    Interrupted,
    Unauthorized,
    /// Also what a pool-scoped token gets for a deleted guest, and for a clone in progress.
    Forbidden,
    InvalidParameter,
    /// This version of Proxmox has no such call.
    Unsupported,
    /// The guest is not on the host that was asked. It may be on another: this proves nothing.
    GuestMissing,
    AlreadyExists,
    /// The guest's configuration holds a lock, such as `clone` or `backup`.
    Locked,
    /// Something else held the guest's or the storage's lock for too long.
    LockTimeout,
    NoQuorum,
    /// The answering host could not connect to the host that the call is for (595).
    HostUnreachable,
    /// The answering host lost a call that it had passed on (596 to 599).
    ForwardingFailed,
    StaleDigest,
    AgentUnavailable,
    NotRunning,
    AlreadyRunning,
    /// A running guest cannot be destroyed.
    StillRunning,
    Protected,
    CannotShrink,
    UnknownTask,
    /// Any other failure that Proxmox reported.
    Refused,
    /// The reply is not what Proxmox sends.
    BadReply,
    /// No readable guest matches, and there is no VMID with which to prove that it is gone.
    NoMatch,
    /// Several guests match.
    Ambiguous,
    /// What holds the VMID cannot be identified, or the answering cluster is not the guest's.
    Unproven,
}

impl ErrorKind {
    /// A stable name, fit for a metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Settings => "settings",
            Self::Connect => "connect",
            Self::Tls => "tls",
            Self::Busy => "busy",
            Self::Timeout => "timeout",
            Self::Interrupted => "interrupted",
            Self::Unauthorized => "unauthorized",
            Self::Forbidden => "forbidden",
            Self::InvalidParameter => "invalid_parameter",
            Self::Unsupported => "unsupported",
            Self::GuestMissing => "guest_missing",
            Self::AlreadyExists => "already_exists",
            Self::Locked => "locked",
            Self::LockTimeout => "lock_timeout",
            Self::NoQuorum => "no_quorum",
            Self::HostUnreachable => "host_unreachable",
            Self::ForwardingFailed => "forwarding_failed",
            Self::StaleDigest => "stale_digest",
            Self::AgentUnavailable => "agent_unavailable",
            Self::NotRunning => "not_running",
            Self::AlreadyRunning => "already_running",
            Self::StillRunning => "still_running",
            Self::Protected => "protected",
            Self::CannotShrink => "cannot_shrink",
            Self::UnknownTask => "unknown_task",
            Self::Refused => "refused",
            Self::BadReply => "bad_reply",
            Self::NoMatch => "no_match",
            Self::Ambiguous => "ambiguous",
            Self::Unproven => "unproven",
        }
    }

    /// Classifies the text of a 500 reply or of a failed task.
    pub(crate) fn of_message(message: &str) -> Self {
        let has = |part| message.contains(part);
        match () {
            () if has("no quorum") => Self::NoQuorum,
            // Without quorum /etc/pve is read-only, which not every call checks first.
            () if has("'/etc/pve/") && has("Permission denied") => Self::NoQuorum,
            () if has("can't lock file") || (has("cfs-lock") && has("timeout")) => Self::LockTimeout,
            () if has("is locked (") => Self::Locked,
            () if has("Configuration file '") && has("does not exist") => Self::GuestMissing,
            () if has("unable to find configuration file for VM") => Self::GuestMissing,
            () if has("already exists") || has("already defined") => Self::AlreadyExists,
            () if message.ends_with("File exists") => Self::AlreadyExists,
            () if has("checksum mismatch (file") || has("checksum missmatch (file") => Self::StaleDigest,
            () if has("QEMU guest agent") => Self::AgentUnavailable,
            () if has("is running - destroy failed") => Self::StillRunning,
            () if has("already running") => Self::AlreadyRunning,
            () if has("not running") => Self::NotRunning,
            () if has("protection mode enabled") => Self::Protected,
            () if has("shrinking disks is not supported") => Self::CannotShrink,
            () if has("Permission check failed") => Self::Forbidden,
            () => Self::Refused,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    /// What was attempted, such as `GET /cluster/status`.
    operation: String,
    message: String,
    remedy: Option<String>,
    may_have_run: bool,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, operation: impl Into<String>, message: impl Into<String>) -> Self {
        Self { kind, operation: operation.into(), message: message.into(), remedy: None, may_have_run: false }
    }

    pub(crate) fn settings(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Settings, "settings", message)
    }

    pub(crate) fn with_remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = Some(remedy.into());
        self
    }

    /// Records that the failed call was one that changes something.
    pub(crate) fn of_write(mut self) -> Self {
        use ErrorKind::{BadReply, ForwardingFailed, Interrupted, Timeout};
        self.may_have_run = matches!(self.kind, Timeout | Interrupted | ForwardingFailed | BadReply);
        self
    }

    /// Reads a reply whose status is not a success. Old versions put the text only in the reason phrase.
    pub(crate) fn of_reply(operation: &str, status: u16, phrase: &str, body: &[u8]) -> Self {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let text = std::str::from_utf8(body).ok().filter(|text| json.is_null() && !text.contains('<'));
        let mut message = [json["message"].as_str(), text, Some(phrase)]
            .into_iter()
            .flatten()
            .map(one_line)
            .find(|message| !message.is_empty())
            .unwrap_or_else(|| format!("status {status}"));
        for (name, fault) in json["errors"].as_object().into_iter().flatten() {
            message += &format!(" {name}: {}", one_line(fault.as_str().unwrap_or_default()));
        }
        let kind = match status {
            400 if message.contains("no such task") => ErrorKind::UnknownTask,
            400 if message.contains("already exists") => ErrorKind::AlreadyExists,
            400 | 413 => ErrorKind::InvalidParameter,
            401 => ErrorKind::Unauthorized,
            403 if missing_pool(&message).is_some() => ErrorKind::InvalidParameter,
            403 => ErrorKind::Forbidden,
            500 => ErrorKind::of_message(&message),
            501 => ErrorKind::Unsupported,
            502..=504 => ErrorKind::Interrupted,
            595 => ErrorKind::HostUnreachable,
            596..=599 => ErrorKind::ForwardingFailed,
            _ => ErrorKind::BadReply,
        };
        let remedy = remedy(kind, &message);
        Self { remedy, ..Self::new(kind, format!("{operation} ({status})"), message) }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cause alone: Proxmox's own words, where it gave any.
    pub fn message(&self) -> &str {
        &self.message
    }

    pub(crate) fn remedy(&self) -> Option<&str> {
        self.remedy.as_deref()
    }

    pub(crate) fn without_remedy(&self) -> Self {
        Self { remedy: None, ..self.clone() }
    }

    /// Whether the cause passes without anybody's help. Check [`Self::may_have_run`] before repeating a call.
    pub fn is_retryable(&self) -> bool {
        use ErrorKind::*;
        matches!(
            self.kind,
            Connect
                | Busy
                | Timeout
                | Interrupted
                | Locked
                | LockTimeout
                | NoQuorum
                | HostUnreachable
                | ForwardingFailed
                | StaleDigest
                | AgentUnavailable
                | StillRunning
                | Unproven
        )
    }

    /// Whether a call that changes something may have taken effect, or still may, despite this error.
    pub fn may_have_run(&self) -> bool {
        self.may_have_run
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Proxmox {}: {}", self.operation, self.message)?;
        if self.may_have_run {
            f.write_str(" (the call may have run)")?;
        }
        self.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

impl std::error::Error for Error {}

/// Makes outside text fit for a log line or an Event.
pub(crate) fn one_line(text: &str) -> String {
    let words: Vec<_> = text.split(|c: char| c.is_whitespace() || c.is_control()).collect();
    words.join(" ").trim().chars().take(500).collect()
}

/// The pool that a clone is to join, or that is to hold a new pool.
fn missing_pool(message: &str) -> Option<&str> {
    let (_, rest) = message.split_once("(pool '").or_else(|| message.split_once("failed: parent '"))?;
    rest.split('\'').next().filter(|_| rest.contains("does not exist"))
}

fn remedy(kind: ErrorKind, message: &str) -> Option<String> {
    if let Some(pool) = missing_pool(message) {
        let grant = grant("Pool.Allocate", &format!("/pool/{pool}"));
        return Some(format!("run `pveum pool add {pool}`, or {grant}"));
    }
    match kind {
        ErrorKind::Unauthorized => Some(
            "check the token's ID (user@realm!name) and secret, and that neither it nor its user has expired \
             or is disabled"
                .into(),
        ),
        ErrorKind::Forbidden => {
            let (path, privileges) = message.split_once('(')?.1.split_once(')')?.0.split_once(", ")?;
            Some(grant(&privileges.replace('|', " or "), path))
        }
        ErrorKind::NoQuorum if message.contains("Permission denied") => {
            Some("/etc/pve is read-only without quorum: see `pvecm status`".into())
        }
        ErrorKind::BadReply => Some("check that the URL is Proxmox's own, such as https://pve1:8006".into()),
        _ => None,
    }
}

pub(crate) fn grant(privilege: &str, path: &str) -> String {
    let grant =
        format!("grant {privilege} on {path} to the token, and to its user if privileges are separated");
    match path.strip_prefix("/vms/") {
        Some(vmid) => format!(
            "put the guest in the token's pool with `pveum pool modify POOL --vms {vmid}`, or {grant}"
        ),
        None => grant,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_is_taken_from_the_phrase_the_json_body_or_a_plain_body() {
        let locked = "VM is locked (clone)";
        for (phrase, body) in [
            (locked, r#"{"data":null}"#),
            (locked, ""),
            (locked, "<html>a proxy's page</html>"),
            ("Internal Server Error", r#"{"data":null,"message":"VM is locked (clone)\n"}"#),
            ("Internal Server Error", locked),
        ] {
            let error = Error::of_reply("PUT /x", 500, phrase, body.as_bytes());
            assert_eq!((error.kind(), error.message()), (ErrorKind::Locked, locked), "{body}");
        }
    }

    #[test]
    fn each_documented_message_has_its_kind() {
        use ErrorKind::*;
        for (message, kind) in [
            ("Configuration file 'nodes/a/qemu-server/100.conf' does not exist", GuestMissing),
            ("storage 'x' does not exist", Refused),
            ("can't lock file '/var/lock/qemu-server/lock-100.conf' - got timeout", LockTimeout),
            ("clone failed: cfs-lock 'storage-ceph' error: got lock request timeout", LockTimeout),
            ("cfs-lock 'file-user_cfg' error: no quorum!", NoQuorum),
            ("cluster not ready - no quorum?", NoQuorum),
            ("unable to create VM 100: config file already exists", AlreadyExists),
            ("close (rename) atomic file '/etc/pve/x' failed: File exists", AlreadyExists),
            ("checksum mismatch (file change by other user?)", StaleDigest),
            ("checksum missmatch (file change by other user?)", StaleDigest),
            ("checksum mismatch: got 'a' != expect 'b'", Refused),
            ("No QEMU guest agent configured", AgentUnavailable),
            ("QEMU guest agent is not running", AgentUnavailable),
            ("VM 100 is not running", NotRunning),
            ("VM 100 already running", AlreadyRunning),
            ("VM 100 is running - destroy failed", StillRunning),
            ("can't remove VM 100 - protection mode enabled", Protected),
            ("shrinking disks is not supported", CannotShrink),
            ("unexpected status", Refused),
        ] {
            assert_eq!(ErrorKind::of_message(message), kind, "{message}");
        }
    }

    #[test]
    fn only_a_write_that_may_have_arrived_may_have_run() {
        let write = |status| Error::of_reply("POST /x", status, "no", b"").of_write().may_have_run();
        assert!([502, 504, 596, 597].into_iter().all(write));
        assert!(![400, 401, 403, 500, 595].into_iter().any(write));
        assert!(!Error::of_reply("GET /x", 596, "no", b"").may_have_run());
    }
}
