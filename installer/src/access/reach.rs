//! What the tokens must still reach once they have lost their grants on all guests. It calls nothing.

use std::collections::{BTreeMap, BTreeSet};

use pontoon_proxmox::VmId;
use pontoon_proxmox::access::{AclEntry, Controller, Names, Role};
use pontoon_proxmox::conventions::has_machine_mark;

use crate::guests::Guest;
use crate::vm_template;

pub struct Survey<'a> {
    pub names: Names<'a>,
    pub node_bridge: &'a str,
    pub guests: &'a [Guest],
    /// The pool of each guest that has one.
    pub pools: BTreeMap<u32, String>,
    /// The pools of the other installations.
    pub foreign_pools: Vec<String>,
    pub acl: &'a [AclEntry],
    /// The templates that the task logs show the provider's token to have cloned.
    pub cloned: BTreeSet<u32>,
}

#[derive(Default)]
pub struct Reach {
    /// The guests that join the installation's pool.
    pub members: Vec<u32>,
    pub grants: BTreeSet<AclEntry>,
    /// Pools that hold machines among other guests, where no new machine can be made.
    pub shared_pools: BTreeSet<String>,
    /// Templates that nothing shows to be in use.
    pub other_templates: Vec<u32>,
}

fn is_machine(guest: &Guest) -> bool {
    !guest.is_container && VmId::new(guest.vmid).is_ok_and(|vmid| has_machine_mark(&guest.notes, vmid))
}

fn path_of(guest: &Guest) -> String {
    format!("/vms/{}", guest.vmid)
}

impl<'a> Survey<'a> {
    /// The paths under `folder` on which the provider has a grant, without the folder.
    fn granted_under(&self, folder: &'a str) -> impl Iterator<Item = &'a str> {
        let user = self.names.user(Controller::Provider);
        self.acl
            .iter()
            .filter(move |entry| entry.holder == user)
            .filter_map(move |entry| entry.path.strip_prefix(folder))
    }

    fn pool_of(&self, guest: &Guest) -> Option<&String> {
        self.pools.get(&guest.vmid)
    }

    fn is_in_our_pool(&self, guest: &Guest) -> bool {
        self.pool_of(guest).is_some_and(|pool| pool.split('/').next() == Some(&self.names.pool()))
    }

    /// A mark does not say whose token made the VM, but its networks do. A new clone has no NIC yet.
    pub fn machines(&self) -> Vec<&'a Guest> {
        let may_be_ours = |guest: &Guest| {
            // A grant on a whole zone names no bridge.
            let mut granted = self.granted_under("/sdn").map(|path| path.split('/').nth(3));
            guest.config.nics().is_empty()
                || guest.is_on(self.node_bridge)
                || granted.any(|it| it.is_none_or(|it| guest.is_on(it)))
        };
        self.guests.iter().filter(|guest| is_machine(guest) && may_be_ours(guest)).collect()
    }

    /// The provider must change its machines and clone their templates, and the CCM must read those machines.
    pub fn for_machines(&self) -> Reach {
        let (mut reach, machines) = (Reach::default(), self.machines());
        // `doctor` has a grant made on each pool that a spec names.
        let mut named = BTreeSet::from_iter(self.granted_under("/pool/").map(String::from));
        named.extend(
            machines
                .iter()
                .filter_map(|it| self.pool_of(it))
                .filter(|pool| self.holds_only(pool, &machines))
                .cloned(),
        );
        let mut paths = Vec::from_iter(named.iter().map(|pool| format!("/pool/{pool}")));
        for machine in machines.iter().filter(|machine| !self.is_in_our_pool(machine)) {
            match self.pool_of(machine) {
                Some(pool) if named.contains(pool) => {}
                None if !machine.config.nics().is_empty() => reach.members.push(machine.vmid),
                pool => {
                    paths.push(path_of(machine));
                    reach
                        .shared_pools
                        .extend(pool.filter(|pool| !self.foreign_pools.contains(pool)).cloned());
                }
            }
        }
        for path in paths {
            reach.grants.extend([Role::Machines, Role::Ccm].map(|role| self.names.grant(role, &path)));
        }
        self.add_templates(&machines, &mut reach);
        reach
    }

    /// Whether a grant on the pool reaches nothing but these machines and templates.
    fn holds_only(&self, pool: &str, machines: &[&Guest]) -> bool {
        let is_inside = |its: &String| its == pool || its.starts_with(&format!("{pool}/"));
        let mut members = self.guests.iter().filter(|guest| self.pool_of(guest).is_some_and(is_inside));
        !self.foreign_pools.iter().any(is_inside)
            && members
                .all(|guest| guest.config.is_template() || machines.iter().any(|it| it.vmid == guest.vmid))
    }

    fn add_templates(&self, machines: &[&Guest], reach: &mut Reach) {
        let templates =
            Vec::from_iter(self.guests.iter().filter(|it| !it.is_container && it.config.is_template()));
        // A clone keeps its template's `meta`, which holds the second in which that was made.
        let is_used = |template: &Guest| {
            self.cloned.contains(&template.vmid)
                || machines.iter().any(|machine| machine.config.get("meta") == template.config.get("meta"))
        };
        let used = Vec::from_iter(templates.iter().filter(|template| is_used(template)));
        for template in templates.iter().filter(|template| !self.is_in_our_pool(template)) {
            // Each host may have a copy, which has the same name or tags.
            let is_alike = |other: &&&Guest| {
                ["name", "tags"]
                    .iter()
                    .any(|key| other.config.get(key).is_some_and(|it| template.config.get(key) == Some(it)))
            };
            let is_pontoons = vm_template::checksum_of(template).is_some();
            if is_pontoons && self.pool_of(template).is_none() {
                reach.members.push(template.vmid);
            } else if is_used(template)
                || used.iter().any(is_alike)
                || (is_pontoons
                    && self.pool_of(template).is_some_and(|pool| !self.foreign_pools.contains(pool)))
            {
                // In the pool, the provider could also destroy a template that others may use.
                reach.grants.insert(self.names.grant(Role::Clone, path_of(template)));
            } else {
                reach.other_templates.push(template.vmid);
            }
        }
    }

    /// The guests on the nodes' bridge that the provider did not make. They stay out of its reach.
    pub fn for_hand_built_nodes(&self) -> Vec<AclEntry> {
        let is_agent = |guest: &Guest| guest.is_container && guest.notes.contains("pontoon-setup ");
        let on_bridge =
            self.guests.iter().filter(|guest| guest.is_on(self.node_bridge) && !guest.config.is_template());
        let nodes =
            on_bridge.filter(|guest| !is_machine(guest) && !is_agent(guest) && !self.is_in_our_pool(guest));
        nodes.map(|node| self.names.grant(Role::Ccm, path_of(node))).collect()
    }
}
