//! Turns a pair back into one agent. The other way needs no steps of its own: the first agent gets `group` with its
//! other changes, and the second container then joins as one that replaces a lost one does.

use anyhow::{Result, ensure};

use super::lbctl::{self, Status};
use crate::containers::{self, Container};
use crate::installation::Installation;

fn leaving(installation: &Installation) -> Result<Option<Container>> {
    if installation.settings.is_pair() { Ok(None) } else { containers::locate(installation, 1) }
}

pub fn check(installation: &Installation, staying: &[Container]) -> Result<()> {
    let Some(second) = leaving(installation)? else { return Ok(()) };
    ensure!(
        staying.iter().all(|container| container.running),
        "{} may have the only copy of the load balancers: repair the pair first, by a run without --management",
        second.name
    );
    containers::check_removal(&[second])
}

/// It comes before `first` loses `group`, or the second agent would take its peer for dead and serve too.
pub fn remove_second(installation: &Installation, first: &Container) -> Result<()> {
    if let Some(second) = leaving(installation)? {
        if second.running && !Status::of(first)?.is_active(&first.name) {
            installation.step(format!("move the traffic to {}", first.name), || {
                lbctl::wait_until_ready(installation, first)?;
                first.shell("`lbctl failover`", "lbctl failover", &[], b"")
            })?;
        }
        containers::destroy(installation, &second)?;
    }
    let name = installation.settings.member(1);
    if !installation.settings.is_pair()
        && !installation.dry_run
        && installation.record().vmids.contains_key(&name)
    {
        installation.update_record(|record| {
            record.vmids.remove(&name);
            record.configured.remove(&name);
        })?;
    }
    Ok(())
}
