//! The next step towards a template on one host. Proxmox holds all the state, so any run can carry on another's.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use pontoon_proxmox::{GuestConfig, Storage, Upid, VmId};

use super::spec::{DISK, TemplateMark, TemplateSpec};

/// The fields are read in this order. Another run that starts its VM after we chose the VMID takes the same one,
/// and Proxmox lets only one have it; one that started earlier shows in the lists.
pub struct HostState {
    /// `None` if the VMID that the user asked for is taken.
    pub free_vmid: Option<VmId>,
    /// The host's VMs that have the template's name.
    pub same_name: Vec<(VmId, GuestConfig)>,
    /// VMs that are being created. They have neither a name nor a mark yet.
    pub stubs: BTreeSet<VmId>,
    pub running: Vec<Upid>,
}

/// What this run has done so far.
#[derive(Default)]
pub struct BuildHistory {
    pub downloaded: bool,
    pub converted: bool,
    pub idle_stubs: BTreeSet<VmId>,
}

#[derive(Debug, PartialEq)]
pub enum BuildStep {
    Await(Upid),
    /// These half-created VMs have no task, unless it began or ended between our calls.
    Recheck(BTreeSet<VmId>),
    Download(VmId),
    Create(VmId),
    /// With a disk, it finishes a conversion that broke off.
    Convert(VmId, Option<&'static str>),
    Done {
        vmid: VmId,
        differences: String,
    },
}

pub fn plan(
    spec: &TemplateSpec,
    file_name: &str,
    storages: &[Storage],
    state: &HostState,
    history: &BuildHistory,
) -> Result<BuildStep> {
    let name = &spec.name;
    let mut own = None;
    for (vmid, config) in &state.same_name {
        match spec.mark_on(*vmid, config) {
            TemplateMark::Ours => own = own.or(Some((*vmid, config))),
            TemplateMark::OtherImage(sum) => bail!(
                "VM {vmid} is {name} already, from another image ({sum}). A template is never replaced, since \
                 machines may depend on it: choose another name"
            ),
            TemplateMark::Newer => {
                bail!("VM {vmid} is {name} already, made by a newer Pontoon: use that version")
            }
            TemplateMark::Absent if config.is_template() => {
                bail!(
                    "template {vmid} is called {name}, and this command did not make it: choose another name"
                )
            }
            TemplateMark::Absent => {}
        }
    }
    if let Some((vmid, config)) = own {
        return Ok(
            match state.running.iter().find(|task| is_making(task) && task.subject() == vmid.to_string()) {
                Some(task) => BuildStep::Await(task.clone()),
                None if !config.is_template() => BuildStep::Convert(vmid, None),
                None if !history.converted && lacks_base(config, storages) => {
                    BuildStep::Convert(vmid, Some(DISK))
                }
                None => BuildStep::Done { vmid, differences: spec.differences(vmid, config) },
            },
        );
    }
    if let Some(task) = state.running.iter().find(|task| is_making(task) || task.subject() == file_name) {
        return Ok(BuildStep::Await(task.clone()));
    }
    match state.free_vmid {
        _ if !state.stubs.is_subset(&history.idle_stubs) => Ok(BuildStep::Recheck(state.stubs.clone())),
        Some(vmid) if history.downloaded => Ok(BuildStep::Create(vmid)),
        Some(vmid) => Ok(BuildStep::Download(vmid)),
        None => bail!("that VMID belongs to another guest: choose another, or leave --vmid out"),
    }
}

fn is_making(task: &Upid) -> bool {
    ["qmcreate", "qmtemplate"].contains(&task.kind())
}

/// Proxmox calls a VM a template before it has made its disk a base, which linked clones need.
fn lacks_base(config: &GuestConfig, storages: &[Storage]) -> bool {
    let Some(volume) = config.disk(DISK).and_then(|disk| disk.volume) else { return false };
    let has_bases = storages.iter().any(|storage| storage.name == volume.storage && storage.kind != "lvm");
    has_bases && !volume.name.contains("base-")
}
