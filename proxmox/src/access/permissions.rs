//! All that a token holds, from one call.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Names;
use crate::request::Request;
use crate::wire::Fields;
use crate::{Client, Result, VmId};

/// The resource pool that `doctor` proposes for a token that the installer did not make.
pub const HAND_MADE_POOL: &str = "pontoon";

/// Proxmox lists the top paths, each path that has a grant, and each member of a pool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Permissions {
    principal: String,
    /// By path, each privilege with whether it propagates.
    held: BTreeMap<String, BTreeMap<String, bool>>,
}

impl Permissions {
    /// Takes what [`Self::iter`] gives.
    pub fn new<'a>(principal: &str, held: impl IntoIterator<Item = (&'a str, &'a str, bool)>) -> Self {
        let mut permissions = Self { principal: principal.into(), held: BTreeMap::new() };
        for (path, privilege, propagates) in held {
            permissions.held.entry(path.into()).or_default().insert(privilege.into(), propagates);
        }
        permissions
    }

    pub fn principal(&self) -> &str {
        &self.principal
    }

    /// Each path, privilege and whether it propagates.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str, bool)> {
        self.held.iter().flat_map(|(path, held)| {
            held.iter().map(move |(privilege, propagates)| (path.as_str(), privilege.as_str(), *propagates))
        })
    }

    pub fn may(&self, path: &str, privilege: &str) -> bool {
        match self.held.get(path) {
            Some(held) => held.contains_key(privilege),
            None => self.may_below(path.rsplit_once('/').map_or("", |(parent, _)| parent), privilege),
        }
    }

    pub fn may_on_guest(&self, vmid: VmId, privilege: &str) -> bool {
        self.may(&format!("/vms/{vmid}"), privilege)
    }

    /// Whether everything below `path` has the privilege, unless it has a grant of its own.
    pub fn may_below(&self, path: &str, privilege: &str) -> bool {
        let above = path.rmatch_indices('/').map(|(end, _)| &path[..end]);
        let mut listed = [path].into_iter().chain(above).chain(["/"]).filter_map(|path| self.held.get(path));
        let nearest = listed.find(|held| held.values().any(|propagates| *propagates));
        nearest.is_some_and(|held| held.get(privilege) == Some(&true))
    }

    /// Whether the token may make a VM that is in no resource pool.
    pub fn may_make_vms_anywhere(&self) -> bool {
        self.may_below("/vms", "VM.Allocate")
    }

    /// The resource pool that is named after the token, which need not exist.
    pub fn named_pool(&self) -> String {
        Names::of_token(&self.principal).map_or_else(|| HAND_MADE_POOL.into(), Names::pool)
    }

    /// Where the token's VMs and templates go when no pool is named.
    ///
    /// The installer grants its pool before it takes the wider grant away, so that pool counts from the start.
    /// Any other pool counts only for a token that could make a VM nowhere else.
    pub fn own_pool(&self) -> Option<String> {
        let granted = self.held.iter().filter(|(_, held)| held.contains_key("VM.Allocate"));
        let pools: Vec<_> = granted.filter_map(|(path, _)| path.strip_prefix("/pool/")).collect();
        let named = self.named_pool();
        if pools.contains(&named.as_str()) && !self.may_below("/pool", "VM.Allocate") {
            return Some(named);
        }
        let is_nested = |pool: &str| pools.iter().any(|other| pool.starts_with(&format!("{other}/")));
        match pools.iter().filter(|pool| !is_nested(pool)).collect::<Vec<_>>()[..] {
            [only] if !self.may_make_vms_anywhere() => Some((*only).into()),
            _ => None,
        }
    }

    /// The path on which the token should have its privileges for new VMs in `pool`.
    pub fn path_for_vms(&self, pool: Option<&str>) -> String {
        match pool.map(String::from).or_else(|| self.own_pool()) {
            Some(pool) => format!("/pool/{pool}"),
            None if self.may_make_vms_anywhere() => "/vms".into(),
            None => format!("/pool/{}", self.named_pool()),
        }
    }
}

impl Client {
    pub async fn permissions(&self) -> Result<Permissions> {
        let principal = self.principal()?;
        let read = |data: &Value| {
            let held = data.as_object()?.iter().flat_map(|(path, held)| {
                let privileges = held.as_object().into_iter().flat_map(|held| held.keys());
                privileges.map(move |privilege| (path.as_str(), privilege.as_str(), held.flag(privilege)))
            });
            Some(Permissions::new(&principal, held))
        };
        self.call(Request::get("/access/permissions", &[]), read).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_has_its_own_pool_only_if_that_is_beyond_doubt() {
        let installers = "pontoon-k8s-capi@pve!capi";
        for (token, paths, expected) in [
            (installers, "/pool/pontoon-k8s /pool/team", Some("pontoon-k8s")),
            (installers, "/vms /pool/pontoon-k8s", Some("pontoon-k8s")),
            (installers, "/vms", None),
            ("a@pve!t", "/pool/team /pool/team/prod", Some("team")),
            ("a@pve!t", "/pool/team /pool/teams", None),
            ("a@pve!t", "/pool/team /pool/pontoon", Some("pontoon")),
            ("a@pve!t", "/vms /pool/team", None),
            ("a@pve!t", "/ /vms /pool /pool/pontoon", None),
        ] {
            let held = paths.split(' ').map(|path| (path, "VM.Allocate", true));
            assert_eq!(Permissions::new(token, held).own_pool().as_deref(), expected, "{token} on {paths}");
        }
    }

    #[test]
    fn a_path_that_is_not_listed_inherits() {
        let held = [("/", "VM.Clone", true), ("/vms", "VM.Backup", false), ("/vms/100", "VM.Audit", false)];
        let permissions = Permissions::new("a@pve!t", held);
        assert!(permissions.may("/vms/101", "VM.Clone") && !permissions.may("/vms/101", "VM.Backup"));
        assert!(permissions.may("/vms/100", "VM.Audit") && !permissions.may("/vms/100", "VM.Clone"));
    }
}
