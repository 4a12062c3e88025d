//! What Pontoon's tokens may do.
//!
//! `policy` has the roles and grants that the installer makes, and says what goes beyond them. `permissions` has
//! what a token holds. This file reads Proxmox's own lists of roles and grants.

mod permissions;
mod policy;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

pub use self::permissions::{HAND_MADE_POOL, Permissions};
pub use self::policy::{Controller, Names, Policy, Role};
use crate::request::{Params, Request};
use crate::wire::{self, Fields};
use crate::{Client, Result};

/// One role of one user or token on one path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AclEntry {
    pub path: String,
    pub holder: String,
    pub role: String,
    pub propagates: bool,
}

impl AclEntry {
    /// The parameter that names the holder.
    pub fn holder_kind(&self) -> &'static str {
        if self.holder.contains('!') { "tokens" } else { "users" }
    }

    /// For `PUT /access/acl`.
    pub fn params(&self) -> Params {
        Params::new()
            .set("path", &self.path)
            .set(self.holder_kind(), &self.holder)
            .set("roles", &self.role)
            .flag("propagate", self.propagates)
    }
}

/// Each role's privileges.
pub type Roles = BTreeMap<String, BTreeSet<String>>;

impl Client {
    /// Without Sys.Audit on `/access`, Proxmox lists only the entries that the caller may change.
    pub async fn acl(&self) -> Result<Vec<AclEntry>> {
        let entry = |entry: &Value| {
            Some(AclEntry {
                path: entry.text("path")?,
                holder: entry.text("ugid")?,
                role: entry.text("roleid")?,
                propagates: entry.flag("propagate"),
            })
        };
        self.call(Request::get("/access/acl", &[]), |data| wire::list(data, entry)).await
    }

    pub async fn roles(&self) -> Result<Roles> {
        let role = |role: &Value| Some((role.text("roleid")?, role.words("privs").into_iter().collect()));
        let roles = self.call(Request::get("/access/roles", &[]), |data| wire::list(data, role)).await?;
        Ok(roles.into_iter().collect())
    }
}
