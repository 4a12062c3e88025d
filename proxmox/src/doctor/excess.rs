//! What a token has and does not need, and the commands that take it away.

use std::collections::{BTreeMap, BTreeSet};

use super::privileges::{CHECK, quoted};
use super::{Finding, ProxmoxCluster};
use crate::GuestKind;
use crate::access::{AclEntry, Controller, Names, Permissions};

const MAX_NAMED: usize = 6;

impl ProxmoxCluster {
    /// One failure for all that the token could never need, and one for each place where it reaches other people's
    /// data.
    pub async fn check_excess(&self, controller: Controller) -> Vec<Finding> {
        let (permissions, mut findings) = (&self.permissions, Vec::new());
        if let Some(excess) = describe_excess(controller, permissions) {
            let whose = match controller {
                Controller::Ccm => {
                    "this token goes to the workload cluster, and should only read its nodes' pool"
                }
                Controller::Provider => "this token should change only the VMs of its own pool",
            };
            let message = format!("{whose}, but it has {excess}");
            findings.push(Finding::failure(CHECK, message, self.how_to_restrict(controller).await));
        }
        if controller == Controller::Provider && findings.is_empty() {
            findings.extend(self.containers_in_reach());
            findings.extend(self.guest_data_in_reach());
        }
        if findings.is_empty() {
            findings.push(Finding::ok(CHECK, "it has no more than it needs"));
        }
        findings
    }

    async fn how_to_restrict(&self, controller: Controller) -> String {
        let principal = self.permissions.principal();
        if let Some(names) = Names::of_token(principal).filter(|names| names.token(controller) == principal) {
            return format!(
                "upgrade the provider to this release if you use one, then run on a Proxmox host: {}",
                names.restrict_command()
            );
        }
        if Names::of_token(principal).is_some() {
            return "this is the other controller's token: use the installer's Secrets as it wrote them"
                .into();
        }
        let user = principal.split('!').next().unwrap_or(principal);
        // A token that may not read these lists gets the command that shows them.
        let (acl, roles) = futures::try_join!(self.client.acl(), self.client.roles()).unwrap_or_default();
        let is_excess = |entry: &&AclEntry| {
            let mut privileges = roles.get(&entry.role).into_iter().flatten();
            privileges.any(|privilege| controller.is_excess(&entry.path, privilege, entry.propagates))
        };
        let held_by = |holder: &str| acl.iter().filter(|entry| entry.holder == holder).collect::<Vec<_>>();
        // A token with grants of its own has separated privileges, and its user may be a person.
        let own = Some(held_by(principal)).filter(|own| !own.is_empty()).unwrap_or_else(|| held_by(user));
        let deletions: Vec<_> = own.into_iter().filter(is_excess).map(deletion).collect();
        if deletions.is_empty() {
            return format!(
                "give it a user that is not root and is in no group, or see `pveum acl list` for the grants to delete. \
                 `pveum user permissions {}` shows what is left",
                quoted(principal)
            );
        }
        format!(
            "put its VMs and templates in a resource pool such as {}, and delete the wide grants. The doctor then \
             names the narrow ones: {}",
            self.permissions.named_pool(),
            deletions.join("; ")
        )
    }

    /// Whoever may change a privileged container is root on its host.
    fn containers_in_reach(&self) -> impl Iterator<Item = Finding> {
        let containers = self.inventory.guests.iter().filter(|guest| guest.kind == GuestKind::Lxc);
        containers.filter(|it| self.permissions.may_on_guest(it.vmid, "VM.Config.Options")).map(|container| {
            let vmid = container.vmid;
            let remedy = match &container.pool {
                Some(pool) => format!("pveum pool modify {} --vms {vmid} --delete 1", quoted(pool)),
                None => self.keep_to_reading(&format!("/vms/{vmid}")),
            };
            Finding::failure(CHECK, format!("it may change the container {vmid}, and needs only VMs"), remedy)
        })
    }

    fn guest_data_in_reach(&self) -> impl Iterator<Item = Finding> {
        let storages = self.inventory.storages.iter().filter(|storage| storage.holds_guest_data());
        let paths: BTreeSet<_> = storages.map(|storage| format!("/storage/{}", storage.name)).collect();
        paths.into_iter().filter(|path| self.permissions.may(path, "Datastore.Allocate")).map(|path| {
            let message = format!("with Datastore.Allocate on {path}, it may delete every guest's disks or backups");
            let remedy = format!(
                "keep the bootstrap ISOs on a storage of their own, delete any grant that `pveum acl list` shows on \
                 this path, and run: {}",
                self.grant_command(&path, "PVEDatastoreUser")
            );
            Finding::failure(CHECK, message, remedy)
        })
    }

    fn keep_to_reading(&self, path: &str) -> String {
        format!(
            "take it out of the token's pools, delete any grant that `pveum acl list` shows on {path}, and run: {}",
            self.grant_command(path, "PVEAuditor")
        )
    }

    fn grant_command(&self, path: &str, role: &str) -> String {
        super::privileges::grant_command(self.permissions.principal(), path, role)
    }
}

fn deletion(entry: &AclEntry) -> String {
    let [path, role, holder] = [&entry.path, &entry.role, &entry.holder].map(|word| quoted(word));
    format!("pveum acl delete {path} --roles {role} --{} {holder}", entry.holder_kind())
}

/// Each privilege is named once, on the shortest path that has it.
fn describe_excess(controller: Controller, permissions: &Permissions) -> Option<String> {
    let mut excess: Vec<_> = permissions
        .iter()
        .filter(|(path, privilege, propagates)| controller.is_excess(path, privilege, *propagates))
        .collect();
    excess.sort_by_key(|(path, ..)| path.len());
    let (mut seen, mut by_path) = (BTreeSet::new(), BTreeMap::<_, Vec<_>>::new());
    for (path, privilege, _) in excess.into_iter().filter(|(_, privilege, _)| seen.insert(*privilege)) {
        by_path.entry(path).or_default().push(privilege);
    }
    let places = by_path.into_iter().map(|(path, mut privileges)| {
        // The ones about guests say most.
        privileges.sort_by_key(|privilege| !privilege.starts_with("VM."));
        match privileges.split_at_checked(MAX_NAMED) {
            Some((named, more @ [_, ..])) => {
                format!("{} and {} more on {path}", named.join(", "), more.len())
            }
            _ => format!("{} on {path}", privileges.join(", ")),
        }
    });
    Some(places.collect::<Vec<_>>().join("; ")).filter(|text| !text.is_empty())
}
