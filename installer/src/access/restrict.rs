//! Takes from the tokens what they do not need, such as an earlier version's grants on all guests.
//!
//! The guests that they use are moved or granted first. An earlier provider makes its VMs in no pool, so the wide
//! grants go by themselves only if no provider has used the token. Otherwise they wait for `--restrict-tokens`.

use anyhow::{Result, bail};
use pontoon_proxmox::access::{AclEntry, Controller, Role, Roles};
use pontoon_proxmox::{Params, Task, TaskFilter, TaskStatus};

use super::reach::{Reach, Survey};
use super::{grant, names};
use crate::guests::guests;
use crate::installation::Installation;
use crate::report::{joined, listed, warn};

/// The tasks in which the provider's token has made a VM, as far as the hosts that are online remember.
pub fn creations(installation: &Installation) -> Result<Vec<Task>> {
    let (token, mut tasks) = (names(installation).token(Controller::Provider), Vec::new());
    for host in installation.cluster.online() {
        for kind in ["qmclone", "qmcreate"] {
            let filter = TaskFilter { kind: Some(kind.into()), ..TaskFilter::default() };
            tasks.extend(installation.api.call(async |client| client.tasks(&host.name, &filter).await)?);
        }
    }
    tasks.retain(|task| task.upid.user() == token);
    Ok(tasks)
}

/// A VM shows whose it is only once it is made.
pub fn check(installation: &Installation) -> Result<()> {
    if installation.restricts_tokens
        && let Some(task) = creations(installation)?.iter().find(|task| task.status == TaskStatus::Running)
    {
        bail!(
            "the provider is making a VM on {}: give --restrict-tokens when that task has ended",
            task.upid.host()
        );
    }
    Ok(())
}

/// The grants that give one of our users more than it could need.
struct Excess<'a> {
    entries: Vec<(Controller, AclEntry)>,
    roles: &'a Roles,
}

impl<'a> Excess<'a> {
    fn find(installation: &Installation, roles: &'a Roles, acl: &[AclEntry]) -> Self {
        let mut excess = Self { entries: Vec::new(), roles };
        // The provider's go first, so that it makes no VM that the CCM cannot read.
        for controller in [Controller::Provider, Controller::Ccm] {
            let user = names(installation).user(controller);
            for entry in acl.iter().filter(|entry| entry.holder == user) {
                if excess.is_excess(controller, entry) {
                    excess.entries.push((controller, entry.clone()));
                }
            }
        }
        excess
    }

    fn privileges(&self, entry: &AclEntry) -> impl Iterator<Item = &'a String> + use<'a> {
        self.roles.get(&entry.role).into_iter().flatten()
    }

    fn is_excess(&self, controller: Controller, entry: &AclEntry) -> bool {
        self.privileges(entry).any(|privilege| controller.is_excess(&entry.path, privilege, entry.propagates))
    }

    /// Guests are moved and granted only for a token that reaches them already.
    fn reaches_all_guests(&self, controller: Controller, privilege: &str) -> bool {
        let is_wide = |entry: &AclEntry| entry.propagates && ["/", "/vms"].contains(&entry.path.as_str());
        let mut wide = self.entries.iter().filter(|(its, entry)| *its == controller && is_wide(entry));
        wide.any(|(_, entry)| self.privileges(entry).any(|its| its == privilege))
    }
}

pub fn install(installation: &Installation, roles: &Roles, mut acl: Vec<AclEntry>) -> Result<()> {
    let (names, excess) = (names(installation), Excess::find(installation, roles, &acl));
    if excess.entries.is_empty() {
        return Ok(());
    }
    let (guests, creations, found) = (guests()?, creations(installation)?, acl.clone());
    let inventory = installation.api.call(async |client| client.inventory().await)?;
    let clones = creations.iter().filter(|task| task.upid.kind() == "qmclone");
    let survey = Survey {
        names,
        node_bridge: installation.settings.node_bridge(),
        guests: &guests,
        pools: inventory
            .guests
            .into_iter()
            .filter_map(|guest| Some((guest.vmid.get(), guest.pool?)))
            .collect(),
        foreign_pools: installation
            .others
            .iter()
            .map(|other| pontoon_proxmox::access::Names(&other.name).pool())
            .collect(),
        acl: &found,
        cloned: clones.filter_map(|task| task.upid.subject().parse().ok()).collect(),
    };
    let is_unused = creations.is_empty()
        && survey.machines().is_empty()
        && installation.cluster.hosts.iter().all(|host| host.online);
    let is_our_role = |entry: &AclEntry| Role::ALL.iter().any(|role| names.role(*role) == entry.role);
    let is_safe = is_unused && excess.entries.iter().all(|(_, entry)| is_our_role(entry));
    if excess.reaches_all_guests(Controller::Provider, "VM.Allocate") {
        keep_machines(installation, &mut acl, survey.for_machines(), is_unused)?;
    }
    if !is_safe && !installation.restricts_tokens {
        warn(format!(
            "the tokens have more privileges than they need. Upgrade the Cluster API provider if you use it, since an \
             earlier one needs them. Then run: {}",
            names.restrict_command()
        ));
        return Ok(());
    }
    if excess.reaches_all_guests(Controller::Ccm, "VM.Audit") {
        for entry in survey.for_hand_built_nodes() {
            grant(installation, &mut acl, entry)?;
        }
    }
    for (controller, entry) in &excess.entries {
        // Such as the role that `doctor` gave for DHCP.
        let on_pool = AclEntry { path: format!("/pool/{}", names.pool()), ..entry.clone() };
        if !is_our_role(entry) && !excess.is_excess(*controller, &on_pool) {
            grant(installation, &mut acl, on_pool)?;
        }
        let what = format!("take {} on {} away from {}", entry.role, entry.path, entry.holder);
        installation
            .step(what, || installation.api.set("/access/acl", entry.params().flag("delete", true)))?;
    }
    warn(format!(
        "from now on the CCM finds a new node only in the resource pool {}, and the provider must be of this release",
        names.pool()
    ));
    Ok(())
}

fn keep_machines(
    installation: &Installation,
    acl: &mut Vec<AclEntry>,
    reach: Reach,
    is_unused: bool,
) -> Result<()> {
    let (names, pool) = (names(installation), super::pool(installation));
    if !reach.members.is_empty() {
        let params = Params::new().set("poolid", &pool).set("vms", joined(&reach.members, ","));
        let what = format!("put the guests {} into the resource pool {pool}", listed(&reach.members));
        installation.step(what, || installation.api.set("/pools", params))?;
    }
    for entry in reach.grants {
        grant(installation, acl, entry)?;
    }
    let command = |role, path: &str| {
        let AclEntry { holder, role, .. } = names.grant(role, path);
        format!("pveum acl modify {path} --users {holder} --roles {role}")
    };
    for shared in reach.shared_pools {
        let commands = [Role::Machines, Role::Ccm].map(|role| command(role, &format!("/pool/{shared}")));
        warn(format!(
            "the pool {shared} holds other guests too, so only its machines are granted. If a PVEMachineTemplate names \
             it, run: {}",
            commands.join(" && ")
        ));
    }
    if !is_unused && !reach.other_templates.is_empty() {
        warn(format!(
            "nothing shows that the provider uses the templates {}. For each that it should still clone, run: {}",
            listed(reach.other_templates),
            command(Role::Clone, "/vms/VMID")
        ));
    }
    Ok(())
}
