//! One installation on one cluster, as every part of the installer sees it.

use std::cell::{Cell, Ref, RefCell};
use std::fmt::Display;

use anyhow::Result;

use crate::api::Api;
use crate::cluster::Cluster;
use crate::command::CommandFailed;
use crate::record::Record;
use crate::report::{say, with_progress};
use crate::settings::Settings;

pub struct Installation {
    pub api: Api,
    pub cluster: Cluster,
    pub settings: Settings,
    /// The recorded settings, which a first run lacks.
    pub previous: Option<Settings>,
    /// The settings that may be in force, oldest first: those that unfinished changes have left, and `previous`.
    pub earlier: Vec<Settings>,
    /// The cluster's other installations.
    pub others: Vec<Settings>,
    /// Steps are printed and not taken, so a later step must not count on an earlier one's result.
    pub dry_run: bool,
    /// Set by `--restrict-tokens`.
    pub restricts_tokens: bool,
    record: RefCell<Record>,
    steps: Cell<usize>,
}

/// A refusal may mean that another has just taken the name. A command that was killed may have run.
fn was_refused(error: &anyhow::Error) -> bool {
    error.downcast_ref::<CommandFailed>().is_some_and(|failure| failure.status.is_some())
        || error.downcast_ref::<pontoon_proxmox::Error>().is_some_and(|failure| !failure.may_have_run())
}

impl Installation {
    pub fn new(
        api: Api,
        cluster: Cluster,
        record: Record,
        settings: Settings,
        others: Vec<Settings>,
    ) -> Result<Self> {
        let recorded = record.superseded.iter().chain([&record.settings]).filter(|it| !it.is_empty());
        let earlier = recorded.map(|it| Settings::recorded(&record.name, it)).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            api,
            cluster,
            settings,
            previous: earlier.last().cloned(),
            earlier,
            others,
            dry_run: true,
            restricts_tokens: false,
            record: record.into(),
            steps: 0.into(),
        })
    }

    pub fn is_new(&self) -> bool {
        self.previous.is_none()
    }

    /// It must be dropped before the next step.
    pub fn record(&self) -> Ref<'_, Record> {
        self.record.borrow()
    }

    pub fn mark(&self) -> String {
        self.record().mark()
    }

    pub fn update_record(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        change(&mut self.record.borrow_mut());
        self.record().save()
    }

    /// Changes the record in memory alone, for checks that come before the first step.
    pub fn record_mut(&mut self) -> &mut Record {
        self.record.get_mut()
    }

    pub fn owns(&self, thing: &str) -> bool {
        self.record().made.iter().any(|made| made == thing)
    }

    /// The things of one kind, without the word for the kind.
    pub fn all_made(&self, kind: &str) -> Vec<String> {
        self.record()
            .made
            .iter()
            .filter_map(|made| Some(made.strip_prefix(kind)?.strip_prefix(' ')?.into()))
            .collect()
    }

    pub fn claim(&self, thing: &str) -> Result<()> {
        if self.owns(thing) { Ok(()) } else { self.update_record(|record| record.made.push(thing.into())) }
    }

    pub fn release(&self, thing: &str) -> Result<()> {
        if self.owns(thing) {
            self.update_record(|record| record.made.retain(|made| made != thing))
        } else {
            Ok(())
        }
    }

    /// Prints a step, and takes it unless this is a dry run.
    pub fn step<T>(&self, what: impl Display, take: impl FnOnce() -> Result<T>) -> Result<()> {
        if self.steps.replace(self.steps.get() + 1) == 0 {
            say(if self.dry_run { "This would:" } else { "Going to:" });
        }
        say(format!("  {what}"));
        if self.dry_run { Ok(()) } else { with_progress("", take).map(drop) }
    }

    /// A step that makes something, which is recorded first.
    pub fn making<T>(&self, thing: &str, what: impl Display, make: impl FnOnce() -> Result<T>) -> Result<()> {
        self.step(what, || {
            self.claim(thing)?;
            let made = make();
            if made.as_ref().is_err_and(was_refused) {
                self.release(thing)?;
            }
            made
        })
    }

    pub fn removing<T>(
        &self,
        thing: &str,
        what: impl Display,
        remove: impl FnOnce() -> Result<T>,
    ) -> Result<()> {
        self.step(what, || remove().and_then(|_| self.release(thing)))
    }

    pub fn steps_taken(&self) -> usize {
        self.steps.get()
    }

    /// Runs `steps`, or only prints them.
    pub fn carry_out(&mut self, dry_run: bool, steps: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        (self.dry_run, self.steps) = (dry_run, 0.into());
        steps(self).map_err(|error| {
            anyhow::anyhow!("{error:#}\nWhen that is put right, run the same command again to go on.")
        })?;
        if self.steps_taken() == 0 {
            say("Nothing needs to change.");
        }
        Ok(())
    }
}
