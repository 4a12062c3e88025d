//! The users, roles and grants of an installation. The installer makes them, the lab's tokens have them, and
//! `doctor` fails what goes beyond them.

use std::collections::BTreeSet;

use super::AclEntry;
use crate::Version;

const CHANGE_VMS: [&str; 12] = [
    "VM.Allocate",
    "VM.Clone",
    "VM.Config.CDROM",
    "VM.Config.CPU",
    "VM.Config.Cloudinit",
    "VM.Config.Disk",
    "VM.Config.HWType",
    "VM.Config.Memory",
    "VM.Config.Network",
    "VM.Config.Options",
    "VM.Migrate",
    "VM.PowerMgmt",
];
/// The installer leaves these out, and `doctor` asks for them when a machine's spec needs one.
const ON_REQUEST: [&str; 3] = ["Mapping.Use", "Pool.Allocate", "Sys.Console"];
/// A privilege that propagates from one of these reaches every guest or every pool.
const ALL_GUESTS: [&str; 3] = ["/", "/vms", "/pool"];

/// A program that holds a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Ccm,
    Provider,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The CCM reads guests.
    Ccm,
    /// The CCM reads the quorum and the hosts.
    Hosts,
    /// The provider reads everything, since it places VMs by the memory of all guests.
    Audit,
    /// Each of its privileges counts only on its own kind of path.
    Machines,
    /// For a template that the provider may clone, and not change.
    Clone,
    Images,
}

/// What an installation calls its things in Proxmox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Names<'a>(pub &'a str);

#[derive(Clone, Copy, Debug)]
pub struct Policy<'a> {
    pub names: Names<'a>,
    pub version: Version,
    /// Whether machines get their addresses by DHCP.
    pub dhcp: bool,
    pub iso_storage: &'a str,
    pub zone: &'a str,
    pub bridge: &'a str,
}

impl Controller {
    pub const ALL: [Self; 2] = [Self::Ccm, Self::Provider];

    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Ccm => "ccm",
            Self::Provider => "capi",
        }
    }

    /// Whether this program could never need the privilege on this path.
    pub fn is_excess(self, path: &str, privilege: &str, propagates: bool) -> bool {
        let on_all_guests = propagates && ALL_GUESTS.contains(&path);
        let is_about_guests = privilege.starts_with("VM.") || privilege == "Pool.Allocate";
        let only_reads = privilege.ends_with(".Audit");
        if !has_effect(path, privilege, propagates) {
            return false;
        }
        match self {
            Self::Ccm => !only_reads || (is_about_guests && on_all_guests),
            Self::Provider if only_reads => false,
            Self::Provider if is_about_guests && on_all_guests => true,
            Self::Provider => {
                let version = Version { major: 8, minor: 0 };
                let needed = [Role::Machines, Role::Images].map(|role| role.privileges(version, true));
                !ON_REQUEST.contains(&privilege) && !needed.iter().any(|role| role.contains(privilege))
            }
        }
    }
}

/// Proxmox checks a privilege only on paths of its own kind.
fn has_effect(path: &str, privilege: &str, propagates: bool) -> bool {
    let kinds: &[&str] = match privilege.split('.').next() {
        Some("VM") => &["vms", "pool"],
        Some("Datastore") => &["storage", "pool"],
        Some("Pool") => &["pool"],
        _ => return true,
    };
    let mut parts = path.split('/').filter(|part| !part.is_empty());
    match parts.next() {
        None => propagates,
        Some(kind) => kinds.contains(&kind) && (propagates || parts.next().is_some()),
    }
}

impl Role {
    pub const ALL: [Self; 6] =
        [Self::Ccm, Self::Hosts, Self::Audit, Self::Machines, Self::Clone, Self::Images];

    pub fn holder(self) -> Controller {
        if matches!(self, Self::Ccm | Self::Hosts) { Controller::Ccm } else { Controller::Provider }
    }

    pub fn privileges(self, version: Version, dhcp: bool) -> BTreeSet<&'static str> {
        const AUDIT: &[&str] = &["Sys.Audit", "VM.Audit"];
        const DISKS: &[&str] = &["Datastore.Audit", "Datastore.AllocateSpace"];
        const NETWORK: &[&str] = &["SDN.Audit", "SDN.Use", "Sys.AccessNetwork"];
        // On Proxmox 8 the right to ask a guest for its addresses also runs commands in it. Only the provider
        // gets it, whose token stays in the management cluster, and only for DHCP.
        let asks_agent = [version.agent_privilege()];
        let agent_if = |needed: bool| if version.major >= 9 || needed { &asks_agent[..] } else { &[] };
        let parts: &[&[&str]] = match self {
            Self::Ccm => &[AUDIT, agent_if(false)],
            Self::Hosts => &[&["Sys.Audit"]],
            Self::Audit => &[AUDIT, &["SDN.Audit"]],
            Self::Machines => &[AUDIT, agent_if(dhcp), &CHANGE_VMS, DISKS, NETWORK, &["Pool.Audit"]],
            Self::Clone => &[&["VM.Audit", "VM.Clone"]],
            Self::Images => &[DISKS, &["Datastore.AllocateTemplate", "Datastore.Allocate"]],
        };
        parts.concat().into_iter().collect()
    }
}

impl<'a> Names<'a> {
    /// The installation that made a token, if it has the ID that the installer gives.
    pub fn of_token(id: &'a str) -> Option<Self> {
        Controller::ALL.into_iter().find_map(|controller| {
            let ending = format!("-{0}@pve!{0}", controller.as_str());
            id.strip_prefix("pontoon-")?.strip_suffix(&ending).map(Self)
        })
    }

    pub fn user(self, controller: Controller) -> String {
        format!("pontoon-{}-{}@pve", self.0, controller.as_str())
    }

    pub fn token(self, controller: Controller) -> String {
        format!("{}!{}", self.user(controller), controller.as_str())
    }

    pub fn pool(self) -> String {
        format!("pontoon-{}", self.0)
    }

    pub fn role(self, role: Role) -> String {
        let kind = match role {
            Role::Ccm => "CCM",
            Role::Hosts => "Hosts",
            Role::Audit => "Audit",
            Role::Machines => "Machines",
            Role::Clone => "Clone",
            Role::Images => "Images",
        };
        format!("Pontoon-{}-{kind}", self.0)
    }

    /// A role on a path, for the user that the role is meant for.
    pub fn grant(self, role: Role, path: impl Into<String>) -> AclEntry {
        AclEntry {
            path: path.into(),
            holder: self.user(role.holder()),
            role: self.role(role),
            propagates: true,
        }
    }

    /// The command that takes from both tokens whatever [`Controller::is_excess`].
    pub fn restrict_command(self) -> String {
        format!("setup-proxmox --name {} --restrict-tokens", self.0)
    }
}

impl Policy<'_> {
    pub fn privileges(&self, role: Role) -> BTreeSet<&'static str> {
        role.privileges(self.version, self.dhcp)
    }

    /// A grant on a deeper path replaces what is inherited there.
    pub fn grants(&self) -> Vec<AclEntry> {
        let Self { names, iso_storage, zone, bridge, .. } = *self;
        let pool = format!("/pool/{}", names.pool());
        vec![
            AclEntry { propagates: false, ..names.grant(Role::Hosts, "/") },
            names.grant(Role::Hosts, "/nodes"),
            names.grant(Role::Ccm, &pool),
            names.grant(Role::Audit, "/"),
            names.grant(Role::Images, format!("/storage/{iso_storage}")),
            names.grant(Role::Machines, &pool),
            names.grant(Role::Machines, "/storage"),
            names.grant(Role::Machines, "/nodes"),
            names.grant(Role::Machines, format!("/sdn/zones/{zone}/{bridge}")),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_the_installer_grants_is_excess() {
        for (major, dhcp) in [(8, false), (8, true), (9, true)] {
            let (names, version) = (Names("k8s"), Version { major, minor: 4 });
            let policy = Policy { names, version, dhcp, iso_storage: "isos", zone: "z", bridge: "k8s" };
            for grant in policy.grants() {
                let role = Role::ALL.into_iter().find(|role| names.role(*role) == grant.role).unwrap();
                let holder = Controller::ALL.into_iter().find(|it| names.user(*it) == grant.holder).unwrap();
                for privilege in policy.privileges(role) {
                    assert!(
                        !holder.is_excess(&grant.path, privilege, grant.propagates),
                        "{privilege} {grant:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn excess_depends_on_the_program_and_on_where_a_privilege_counts() {
        use Controller::{Ccm, Provider};
        for (controller, path, privilege, propagates, expected) in [
            (Ccm, "/", "VM.Audit", true, true),
            (Ccm, "/", "VM.Audit", false, false),
            (Ccm, "/pool", "VM.GuestAgent.Audit", true, true),
            (Ccm, "/vms/100", "VM.Audit", true, false),
            (Ccm, "/pool/a", "VM.Monitor", true, true),
            (Ccm, "/storage", "Datastore.Audit", true, false),
            (Provider, "/", "VM.Audit", true, false),
            (Provider, "/vms", "VM.Clone", true, true),
            (Provider, "/pool", "Pool.Allocate", true, true),
            (Provider, "/pool/a", "Pool.Allocate", true, false),
            (Provider, "/vms/100", "VM.Console", false, true),
            (Provider, "/nodes", "VM.Console", true, false),
            (Provider, "/", "Sys.Console", true, false),
            (Provider, "/access", "Permissions.Modify", false, true),
        ] {
            assert_eq!(controller.is_excess(path, privilege, propagates), expected, "{privilege} on {path}");
        }
    }

    #[test]
    fn a_token_names_its_installation() {
        for controller in Controller::ALL {
            assert_eq!(Names::of_token(&Names("a-capi").token(controller)), Some(Names("a-capi")));
        }
        assert_eq!(Names::of_token("pontoon-k8s-capi@pve!mine"), None);
    }
}
