//! Turns one agent into a pair, and back. The first agent gets or loses `group` with its other changes, and a second
//! container joins as one that replaces a lost one does. These are the steps that must come before that.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use pontoon_proto::DEFAULT_PORT;
use serde_json::json;

use super::lbctl::{READY_TIME, Status};
use super::{LBCTL_CONFIG, edit, reconfigure};
use crate::containers::{self, Container};
use crate::installation::Installation;
use crate::report::wait_until;
use crate::settings::Settings;

/// The problems of `lbctl status` which mean that one agent may have a load balancer that the other lacks.
const STORES_DIFFER: [&str; 2] = ["RecordsDiffer", "OwnerDiffers"];

fn leaving(installation: &Installation) -> Result<Option<Container>> {
    if installation.settings.is_pair() { Ok(None) } else { containers::locate(installation, 1) }
}

pub fn check(installation: &Installation, staying: &[Container]) -> Result<()> {
    let Some(second) = leaving(installation)? else { return Ok(()) };
    let pair = installation.earlier.iter().rfind(|settings| settings.is_pair());
    ensure!(
        staying.iter().all(|container| container.running),
        "{} may have the only copy of the load balancers: repair the pair first, by a run with --management {}",
        second.name,
        pair.map_or("and both addresses", |pair| pair.text("management"))
    );
    containers::check_removal(&[second])
}

pub fn prepare(installation: &Installation, first: &Container) -> Result<()> {
    remove_second(installation, first)?;
    list_agents(installation, first)
}

/// The second container goes before `first` loses `group`, or it would take its peer for dead and serve too.
fn remove_second(installation: &Installation, first: &Container) -> Result<()> {
    if let Some(second) = leaving(installation)? {
        if second.running {
            installation.step(format!("move the traffic to {}", first.name), || take_over(first, &second))?;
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

/// Waits until `first` has all that `second` has, and makes it active. A second agent that is down holds nothing up.
fn take_over(first: &Container, second: &Container) -> Result<()> {
    let (mut is_active, mut problems) = (false, String::new());
    let can_serve_alone = wait_until(READY_TIME, || {
        let status = Status::of(first)?;
        is_active = status.is_active(&first.name);
        problems = status.messages().join("\n");
        let differs = status.problems.iter().any(|problem| STORES_DIFFER.contains(&problem.kind.as_str()));
        Ok(!differs && (is_active || status.is_ready()))
    })?;
    ensure!(
        can_serve_alone,
        "{} lacks connections or load balancers that {} has:\n{problems}\nSee `pct exec {} -- lbctl status` there. To \
         give them up, run `pct stop {}` on {}",
        first.name,
        second.name,
        first.id(),
        second.id(),
        second.host.name
    );
    if !is_active {
        first.shell("`lbctl failover`", "lbctl failover", &[], b"")?;
    }
    Ok(())
}

/// Otherwise `lbctl` would wait for an agent that is gone, or find none while the one that it knows is down.
fn list_agents(installation: &Installation, first: &Container) -> Result<()> {
    let listing = |settings: &Settings| {
        let agents = settings.management.iter().map(|address| SocketAddr::from((*address, DEFAULT_PORT)));
        json!({"addr": Vec::from_iter(agents)})
    };
    let new = listing(&installation.settings);
    let olds = Vec::from_iter(reconfigure::configured(installation, first)?.iter().map(listing));
    if olds.iter().all(|old| *old == new) {
        return Ok(());
    }
    installation.step(format!("list the agents in {LBCTL_CONFIG} in {}", first.name), || {
        let text = first.read(&[LBCTL_CONFIG])?;
        first.write(LBCTL_CONFIG, &olds.iter().try_fold(text, |text, old| edit::apply(&text, old, &new))?)
    })
}
