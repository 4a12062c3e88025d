//! The order of a run that installs, repairs or changes: every check, and then every step.

use anyhow::{Result, ensure};

use crate::cli::Action;
use crate::containers::Container;
use crate::host::Host;
use crate::installation::Installation;
use crate::package::Package;
use crate::report::say;
use crate::sdn::Sdn;
use crate::{
    access, addresses, agent, containers, firewall, kernel, outputs, proposal, sdn, storage, traffic,
    vm_template,
};

/// Claimed until a new pair has passed the test of a failover.
const UNTESTED_PAIR: &str = "failover-test";

/// `proposed` is the command line that stands for a proposal.
pub fn run(mut installation: Installation, action: &Action, proposed: Option<String>) -> Result<()> {
    ensure!(
        !installation.record().removing,
        "{} is half removed: finish that with --remove first",
        action.name
    );
    let deb = Package::load(action.package.as_deref())?;
    let mut members = containers::planned(&installation)?;
    storage::check(&installation)?;
    containers::check(&installation, &members)?;
    let settings = &installation.settings;
    let uses_sdn = !settings.flat || !settings.vnets().is_empty() || settings.lacks_peer_link();
    let network = uses_sdn.then(|| Sdn::read(&installation.api)).transpose()?;
    if let Some(network) = &network {
        if installation.is_new() || installation.settings.lacks_peer_link() {
            sdn::choose(&mut installation, network)?;
        }
        sdn::check(&installation, network, &hosts(&members))?;
    }
    access::check(&installation)?;
    outputs::check(&installation)?;
    vm_template::check(&installation)?;
    addresses::check(&installation, !action.no_probe)?;
    agent::check(&installation, &members, &deb, action.force)?;

    let steps = |installation: &Installation, members: &mut [Container]| {
        take_steps(installation, members, network.as_ref(), &deb, action)
    };
    if action.dry_run || proposed.is_some() {
        installation.carry_out(true, |installation| steps(installation, &mut members.clone()))?;
    }
    if let Some(line) = proposed {
        say(format!(
            "\nThe same, with the proposed options:\n  {line}\n\nNo DHCP server may lease these addresses on {}.",
            installation.settings.text("bridge")
        ));
        ensure!(
            action.dry_run || action.yes || proposal::confirm("Go ahead?")?,
            "nothing was changed, since the answer was not yes"
        );
    }
    if action.dry_run {
        return Ok(());
    }
    installation.carry_out(false, |installation| steps(installation, &mut members))?;
    if !action.no_traffic_test {
        // A failover is tried only while nothing depends on the pair.
        traffic::test(&installation, &members, installation.owns(UNTESTED_PAIR))?;
    }
    installation.release(UNTESTED_PAIR)?;
    outputs::summary(&installation, &members, &deb.version)
}

fn hosts(members: &[Container]) -> Vec<&Host> {
    let mut hosts = Vec::from_iter(members.iter().map(|container| &*container.host));
    hosts.dedup_by_key(|host| host.name.clone());
    hosts
}

fn take_steps(
    installation: &Installation,
    members: &mut [Container],
    network: Option<&Sdn>,
    deb: &Package,
    action: &Action,
) -> Result<()> {
    let settings = &installation.settings;
    if installation.record().settings != settings.options {
        let what = format!("note the settings in {}", installation.record().path().display());
        let is_new_pair = installation.is_new() && settings.is_pair() && !action.no_traffic_test;
        installation.step(what, || {
            installation.update_record(|record| {
                let old = std::mem::replace(&mut record.settings, settings.options.clone());
                record.superseded.extend((!old.is_empty()).then_some(old));
                record.made.extend(is_new_pair.then(|| UNTESTED_PAIR.into()));
            })
        })?;
    }
    if let Some(network) = network {
        sdn::install(installation, network, &hosts(members))?;
    }
    hosts(members).into_iter().try_for_each(|host| kernel::install(installation, host))?;
    containers::install(installation, members)?;
    let vxlan = network.map(|network| sdn::vxlan(installation, network)).transpose()?.flatten();
    firewall::install(installation, members, vxlan.as_ref())?;
    agent::install(installation, members, deb)?;
    storage::install(installation)?;
    access::install(installation, members, &sdn::zone_of_nodes(installation)?)?;
    vm_template::install(installation)?;
    outputs::install(installation, members, deb)
}
