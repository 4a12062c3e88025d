//! The order of a removal.

use anyhow::{Result, ensure};

use crate::cli::Action;
use crate::containers::Container;
use crate::guests::guests;
use crate::installation::Installation;
use crate::report::listed;
use crate::sdn::Sdn;
use crate::{access, agent, containers, firewall, kernel, outputs, sdn, storage, vm_template};

pub fn run(mut installation: Installation, action: &Action) -> Result<()> {
    let members = containers::existing(&installation)?;
    let leaving = Vec::from_iter(members.iter().filter_map(|container| container.vmid));
    containers::check_removal(&members)?;
    if !action.force && !installation.record().removing {
        refuse_if_in_use(&installation, &members, &leaving)?;
    }
    installation.record_mut().removing = true;
    let network =
        (!installation.settings.vnets().is_empty()).then(|| Sdn::read(&installation.api)).transpose()?;
    if let Some(network) = &network {
        sdn::check_removal(&installation, network, &leaving)?;
    }
    installation.carry_out(action.dry_run, |installation| {
        let path = installation.record().path();
        installation
            .step(format!("note the removal in {}", path.display()), || installation.record().save())?;
        vm_template::remove(installation)?;
        // The tokens go early, so that no controller makes anything meanwhile.
        access::remove(installation)?;
        containers::remove(installation, &members)?;
        if let Some(network) = &network {
            sdn::remove(installation, network, &leaving)?;
        }
        storage::remove(installation)?;
        firewall::remove(installation)?;
        kernel::remove(installation)?;
        outputs::remove(installation)?;
        installation.step(format!("remove {}", path.display()), || installation.record().delete())
    })
}

fn refuse_if_in_use(installation: &Installation, members: &[Container], leaving: &[u32]) -> Result<()> {
    let (settings, mut nodes) = (&installation.settings, guests()?);
    nodes.retain(|guest| {
        !settings.flat
            && guest.is_on(settings.node_bridge())
            && !leaving.contains(&guest.vmid)
            && !guest.config.is_template()
    });
    let vmids = listed(nodes.iter().map(|guest| guest.vmid));
    ensure!(
        nodes.is_empty(),
        "it is the gateway of the guests {vmids}: delete the cluster first, or give --force"
    );
    members.iter().try_for_each(|container| agent::refuse_if_serving(installation, container))
}
