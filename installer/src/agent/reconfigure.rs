//! Brings the config files of running agents to changed settings. A restart of an agent drops no packet.

use anyhow::{Context, Result};
use pontoon_proto::AddressRange;

use super::lbctl::{self, Status};
use super::{CONFIG, config, dnsmasq, edit};
use crate::containers::{self, Container};
use crate::installation::Installation;
use crate::report::{listed, refuse_all};
use crate::settings::Settings;

/// The settings that a container's files may have. An interrupted change can have reached any of its files.
pub fn configured(installation: &Installation, container: &Container) -> Result<Vec<Settings>> {
    let record = installation.record();
    let noted = record.configured.get(&container.name).map(|it| Settings::recorded(&record.name, it));
    let mut all = Vec::from_iter(noted.transpose()?.into_iter().chain(installation.earlier.clone()));
    all.dedup_by(|one, other| one.options == other.options);
    Ok(all)
}

pub fn note(installation: &Installation, container: &Container) -> Result<()> {
    installation.update_record(|record| {
        record.configured.extend([(container.name.clone(), installation.settings.options.clone())])
    })
}

/// A container's config and the one that it should have, if they differ.
pub fn new_text(installation: &Installation, container: &Container) -> Result<Option<(String, String)>> {
    let (mut olds, text) = (configured(installation, container)?, container.read(&[CONFIG])?);
    // The peer link is never optional, whatever the file was written for.
    if config::validate(&text)
        .is_ok_and(|config| config.group.is_some_and(|group| group.peer_interface.is_none()))
    {
        for old in &mut olds {
            old.options.retain(|key, _| !["peer-bridge", "peer-vnet"].contains(&key.as_str()));
        }
    }
    let tree = |settings| config::tree(settings, container.index, None);
    let new = tree(&installation.settings);
    let olds = Vec::from_iter(olds.iter().map(tree).filter(|old| *old != new));
    if olds.is_empty() {
        return Ok(None);
    }
    let edited = olds.iter().try_fold(text.clone(), |text, old| edit::apply(&text, old, &new));
    let edited = edited.and_then(|edited| config::validate(&edited).map(|_| edited));
    let edited = edited.with_context(|| format!("cannot change {CONFIG} in {}", container.name))?;
    Ok((edited != text).then_some((text, edited)))
}

/// The agent keeps serving an address that has left its pool, but not one whose network or route is gone.
pub fn refuse_to_cut_off(installation: &Installation, containers: &[Container]) -> Result<()> {
    let (new, Some(old)) = (&installation.settings, &installation.previous) else { return Ok(()) };
    let is_announced = old.bgp_peers.is_empty() || !new.bgp_peers.is_empty();
    let reachable = |settings: &Settings, with_routed: bool| {
        let networks = settings
            .networks
            .iter()
            .flat_map(|network| &network.addresses)
            .map(|address| AddressRange::from(*address));
        let routed = settings
            .pools
            .iter()
            .filter(|pool| pool.routed && with_routed)
            .flat_map(|pool| pool.addresses.clone());
        Vec::from_iter(networks.chain(routed))
    };
    let lost = Vec::from_iter(
        reachable(old, true).iter().flat_map(|range| range.without(&reachable(new, is_announced))),
    );
    let Some(container) =
        containers.iter().max_by_key(|container| container.running).filter(|_| !lost.is_empty())
    else {
        return Ok(());
    };
    let mut served = lbctl::load_balancers(container)?;
    served.retain(|it| it.addresses.iter().any(|address| lost.iter().any(|range| range.contains(*address))));
    let names = listed(served.iter().map(|it| format!("{}/{}", it.owner, it.name)));
    refuse_all(
        (!served.is_empty())
            .then(|| format!("this would cut off {names}: move them to another pool first, or give --force")),
    )
}

pub fn apply(installation: &Installation, containers: Vec<&Container>) -> Result<()> {
    // All texts first, so that one that cannot be changed leaves the agents in agreement.
    let mut edits = Vec::new();
    for container in containers {
        edits.push((container, new_text(installation, container)?));
    }
    // The standby goes first, so that a failover finds it ready for whatever is new.
    if let [(first, Some(_)), _] = &edits[..]
        && Status::of(first).is_ok_and(|status| status.is_active(&first.name))
    {
        edits.reverse();
    }
    let changing =
        Vec::from_iter(edits.iter().filter_map(|(container, edit)| Some((*container, edit.as_ref()?))));
    for (index, (container, (_, new))) in changing.iter().enumerate() {
        installation.step(format!("change {CONFIG} in {}", container.name), || {
            installation.claim(&restart(container))?;
            container.write_private(CONFIG, new)?;
            container.shell("`lbagent check`", "lbagent check >&2", &[], b"").or_else(|error| {
                // What one agent refuses, none gets.
                changing[..=index]
                    .iter()
                    .try_for_each(|(container, (old, _))| container.write_private(CONFIG, old))?;
                Err(error)
            })
        })?;
    }
    for (container, edit) in edits {
        if edit.is_some() || installation.owns(&restart(container)) {
            let take = || {
                container.shell(
                    "restarting the agent",
                    "lbagent check >&2\nsystemctl restart lbagent",
                    &[],
                    b"",
                )
            };
            installation.removing(
                &restart(container),
                format!("restart the agent in {}", container.name),
                take,
            )?;
        }
        let olds = configured(installation, container)?;
        olds.iter().try_for_each(|old| containers::disconnect_unused(installation, container, old))?;
        dnsmasq::update(installation, container, &olds)?;
        if olds.iter().any(|old| old.options != installation.settings.options) && !installation.dry_run {
            note(installation, container)?;
        }
    }
    if !installation.dry_run && !installation.record().superseded.is_empty() {
        installation.update_record(|record| record.superseded.clear())?;
    }
    Ok(())
}

/// Claimed while an agent has yet to read its new config.
fn restart(container: &Container) -> String {
    format!("restart {}", container.name)
}
