//! Which reports are worth a write.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

/// A standing Warning is written again this often, so that it outlives the API server's hour.
const REMINDER: Duration = Duration::from_secs(10 * 60);
/// How many texts one reason may have on one object within [`REMINDER`]. Errors that quote a port or
/// a time differ at every try.
const MOST_WORDINGS: usize = 25;
/// Anything but a standing Warning is remembered only so that a quick repetition is counted on the same Event.
/// Most is never repeated, and its object may be gone.
const ECHO: Duration = Duration::from_secs(2 * 60);
const SWEEP_PERIOD: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Severity {
    Normal,
    Warning,
}

/// The Event object that a report goes to, and how often that has been reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Occurrence {
    pub id: u64,
    pub count: i32,
}

struct Entry {
    reason: String,
    message: String,
    occurrence: Occurrence,
    written: Instant,
    /// A Warning whose cause has not been seen to end.
    standing: bool,
}

/// What was lately said about each object.
#[derive(Default)]
pub(super) struct History {
    objects: HashMap<String, Vec<Entry>>,
    swept: Option<Instant>,
}

impl History {
    /// Notes a report, and says where to write it unless it would be a repetition.
    pub fn admit(
        &mut self,
        object: &str,
        severity: Severity,
        reason: &str,
        message: &str,
        now: Instant,
    ) -> Option<Occurrence> {
        self.sweep(now);
        let entries = self.objects.entry(object.to_owned()).or_default();
        let is_recent = |entry: &Entry| now.duration_since(entry.written) < REMINDER;
        let standing = severity == Severity::Warning;

        if let Some(entry) =
            entries.iter_mut().find(|entry| entry.reason == reason && entry.message == message)
        {
            if entry.standing && is_recent(entry) {
                return None;
            }
            entry.occurrence.count = entry.occurrence.count.saturating_add(1);
            (entry.written, entry.standing) = (now, standing);
            return Some(entry.occurrence);
        }
        let wordings =
            entries.iter().filter(|entry| entry.reason == reason && entry.standing && is_recent(entry));
        if wordings.count() >= MOST_WORDINGS {
            return None;
        }
        let occurrence = Occurrence { id: fastrand::u64(..), count: 1 };
        let (reason, message) = (reason.to_owned(), message.to_owned());
        entries.push(Entry { reason, message, occurrence, written: now, standing });
        Some(occurrence)
    }

    /// Lets the object's Warnings, or only the one with `id`, be written again at once.
    pub fn reopen(&mut self, object: &str, id: Option<u64>) {
        for entry in self.objects.get_mut(object).into_iter().flatten() {
            entry.standing &= id.is_some_and(|id| id != entry.occurrence.id);
        }
    }

    fn sweep(&mut self, now: Instant) {
        if now.duration_since(*self.swept.get_or_insert(now)) < SWEEP_PERIOD {
            return;
        }
        self.swept = Some(now);
        self.objects.retain(|_, entries| {
            entries.retain(|entry| {
                now.duration_since(entry.written) < if entry.standing { 2 * REMINDER } else { ECHO }
            });
            !entries.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn warn(history: &mut History, message: &str, now: Instant) -> Option<Occurrence> {
        history.admit("node", Severity::Warning, "Failed", message, now)
    }

    #[test]
    fn a_standing_warning_is_written_once_and_then_counted_up_as_a_reminder() {
        let (mut history, start) = (History::default(), Instant::now());
        let first = warn(&mut history, "no route", start).unwrap();
        assert_eq!(warn(&mut history, "no route", start + REMINDER / 2), None);
        assert_eq!(warn(&mut history, "no route", start + REMINDER), Some(Occurrence { count: 2, ..first }));
    }

    #[test]
    fn a_warning_that_comes_back_is_written_at_once() {
        let (mut history, now) = (History::default(), Instant::now());
        warn(&mut history, "no route", now);
        history.reopen("node", None);
        assert_eq!(warn(&mut history, "no route", now).unwrap().count, 2);
    }

    #[test]
    fn a_failed_write_reopens_that_warning_alone() {
        let (mut history, now) = (History::default(), Instant::now());
        let lost = warn(&mut history, "no route", now).unwrap();
        warn(&mut history, "no token", now);
        history.reopen("node", Some(lost.id));
        assert!(warn(&mut history, "no route", now).is_some());
        assert!(warn(&mut history, "no token", now).is_none());
    }

    #[test]
    fn transitions_are_counted_on_one_event() {
        let (mut history, now) = (History::default(), Instant::now());
        let mut report = || history.admit("node", Severity::Normal, "Synced", "done", now).unwrap();
        let first = report();
        assert_eq!(report(), Occurrence { count: 2, ..first });
    }

    #[test]
    fn ever_changing_words_do_not_flood_or_silence_other_reasons() {
        let (mut history, now) = (History::default(), Instant::now());
        let written = (0..1000).filter_map(|port| warn(&mut history, &format!("port {port}"), now)).count();
        assert_eq!(written, MOST_WORDINGS);
        assert!(history.admit("node", Severity::Warning, "Other", "text", now).is_some());
    }

    #[test]
    fn objects_that_are_no_longer_spoken_of_are_forgotten() {
        let (mut history, start) = (History::default(), Instant::now());
        warn(&mut history, "no route", start);
        history.admit("service", Severity::Normal, "Deleted", "done", start);
        let mut remembered_after = |time| {
            history.admit("another", Severity::Normal, "Synced", "done", start + time);
            ["node", "service"].map(|object| history.objects.contains_key(object))
        };
        assert_eq!(remembered_after(ECHO / 2), [true, true]);
        assert_eq!(remembered_after(ECHO), [true, false]);
        assert_eq!(remembered_after(2 * REMINDER), [false, false]);
    }
}
