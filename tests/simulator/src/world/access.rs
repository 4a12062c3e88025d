//! Tokens and their privileges.

use std::collections::BTreeSet;

/// The user, whom no check stops. Even this user's tokens are not it.
pub(crate) const ROOT: &str = "root@pam";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    /// `user@realm!name`.
    pub id: String,
    pub secret: String,
}

/// Privileges on a path and all below it. As in Proxmox, a grant on a deeper path replaces those above it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub path: String,
    pub privileges: BTreeSet<String>,
}

impl Grant {
    pub fn new(path: &str, privileges: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self {
            path: path.into(),
            privileges: privileges.into_iter().map(|name| name.as_ref().into()).collect(),
        }
    }

    /// The role NoAccess, which also overrides what a pool gives.
    pub fn no_access(path: &str) -> Self {
        Self { path: path.into(), privileges: BTreeSet::new() }
    }
}

/// The sets that the manual tells users to grant.
pub mod privileges {
    use crate::Version;

    /// Proxmox 8 has no privilege that asks the guest agent and only reads.
    pub fn ccm(version: Version) -> Vec<&'static str> {
        let agent = (version == Version::V9).then_some("VM.GuestAgent.Audit");
        ["VM.Audit", "Sys.Audit"].into_iter().chain(agent).collect()
    }

    /// Without Sys.Console, which only Proxmox HA needs.
    pub fn provider(version: Version) -> Vec<&'static str> {
        let more = "VM.Clone VM.Allocate VM.PowerMgmt VM.Migrate VM.Config.CPU VM.Config.Memory VM.Config.Disk \
                    VM.Config.Network VM.Config.CDROM VM.Config.Options VM.Config.HWType VM.Config.Cloudinit \
                    Datastore.Audit Datastore.AllocateSpace Datastore.AllocateTemplate Datastore.Allocate \
                    SDN.Use Pool.Audit Pool.Allocate";
        let agent = (version == Version::V8).then_some("VM.Monitor");
        ccm(version).into_iter().chain(agent).chain(more.split_whitespace()).collect()
    }

    pub fn all(version: Version) -> Vec<&'static str> {
        [
            provider(version),
            vec![
                "Sys.Console",
                "Sys.Modify",
                "Sys.AccessNetwork",
                "SDN.Audit",
                "Permissions.Modify",
                "Mapping.Use",
            ],
        ]
        .concat()
    }
}
