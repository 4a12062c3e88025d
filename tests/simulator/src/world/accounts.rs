//! Users, tokens, roles and pools, and how Proxmox works out privileges from them.

use std::collections::{BTreeMap, BTreeSet};

use super::{World, access::ROOT};
use crate::{Grant, Refusal, Version, privileges};

/// Each privilege, with whether it also holds below the path.
pub(crate) type Held = BTreeMap<String, bool>;

/// Those that Pontoon never asks for.
const OTHER_PRIVILEGES: &str = "VM.Backup VM.Console VM.Snapshot VM.Snapshot.Rollback Sys.PowerMgmt Sys.Syslog \
                                Sys.Incoming SDN.Allocate User.Modify Group.Allocate Realm.Allocate \
                                Realm.AllocateUser Mapping.Modify";
const ONLY_IN_9: &str = "VM.Replicate VM.GuestAgent.FileRead VM.GuestAgent.FileWrite \
                         VM.GuestAgent.FileSystemMgmt VM.GuestAgent.Unrestricted";

/// A token, or a user.
#[derive(Default)]
pub(crate) struct Account {
    /// Empty for a user without a password.
    pub secret: String,
    pub comment: Option<String>,
    /// Nothing for a token that a test has added, which depends on no user.
    pub privsep: Option<bool>,
    /// By path, what a test has granted without naming a role.
    pub grants: BTreeMap<String, BTreeSet<String>>,
}

impl Account {
    pub fn accepts(&self, secret: &str) -> bool {
        !secret.is_empty() && self.secret == secret
    }

    pub fn add(&mut self, grant: Grant) {
        let held = self.grants.entry(grant.path).or_default();
        if grant.privileges.is_empty() {
            held.clear();
        }
        held.extend(grant.privileges);
    }
}

/// A resource pool. Each of its guests names it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pool {
    pub comment: Option<String>,
    pub storages: BTreeSet<String>,
}

/// What the ACL gives on a path.
enum Access {
    Denied,
    Granted(Held),
}

pub(crate) const BUILT_IN_ROLES: [&str; 7] = [
    "Administrator",
    "NoAccess",
    "PVEAuditor",
    "PVEDatastoreUser",
    "PVEPoolUser",
    "PVESDNUser",
    "PVETemplateUser",
];

impl World {
    pub fn known_privileges(&self) -> BTreeSet<String> {
        let version = self.options.version;
        let newer = ONLY_IN_9.split_whitespace().filter(|_| version == Version::V9);
        let others = OTHER_PRIVILEGES.split_whitespace().chain(newer);
        privileges::all(version).into_iter().chain(others).map(String::from).collect()
    }

    pub fn role(&self, name: &str) -> Option<BTreeSet<String>> {
        let only = |names: &[&str]| Some(names.iter().map(|name| (*name).into()).collect());
        match name {
            "Administrator" => Some(self.known_privileges()),
            "NoAccess" => only(&[]),
            "PVEAuditor" => {
                Some(self.known_privileges().into_iter().filter(|it| it.ends_with(".Audit")).collect())
            }
            "PVEDatastoreUser" => only(&["Datastore.AllocateSpace", "Datastore.Audit"]),
            "PVEPoolUser" => only(&["Pool.Audit"]),
            "PVESDNUser" => only(&["SDN.Audit", "SDN.Use"]),
            "PVETemplateUser" => only(&["VM.Audit", "VM.Clone"]),
            _ => self.roles.get(name).cloned(),
        }
    }

    /// The deepest path with an entry that applies replaces all above it.
    fn inherited(&self, holder: &str, path: &str) -> Access {
        let above = path.rmatch_indices('/').map(|(end, _)| &path[..end.max(1)]);
        for level in [path].into_iter().chain(above) {
            let granted = self.accounts.get(holder).and_then(|account| account.grants.get(level));
            let entries: Vec<_> = (self.acl.iter())
                .filter(|([on, who, _], propagates)| {
                    on == level && who == holder && (**propagates || on == path)
                })
                .collect();
            if granted.is_some_and(BTreeSet::is_empty)
                || entries.iter().any(|([.., role], _)| role == "NoAccess")
            {
                return Access::Denied;
            }
            if granted.is_none() && entries.is_empty() {
                continue;
            }
            let mut held: Held = granted.into_iter().flatten().map(|name| (name.clone(), true)).collect();
            for ([.., role], propagates) in entries {
                for privilege in self.role(role).unwrap_or_default() {
                    *held.entry(privilege).or_default() |= propagates;
                }
            }
            return Access::Granted(held);
        }
        Access::Granted(Held::new())
    }

    fn pools_with(&self, path: &str) -> impl Iterator<Item = &String> {
        let guest = path.strip_prefix("/vms/").and_then(|vmid| self.guests.get(&vmid.parse().ok()?));
        let storage = path.strip_prefix("/storage/");
        let holding =
            self.pools.iter().filter(move |(_, pool)| storage.is_some_and(|it| pool.storages.contains(it)));
        guest.and_then(|guest| guest.pool.as_ref()).into_iter().chain(holding.map(|(name, _)| name))
    }

    /// A pool adds to what its members have, and NoAccess on either takes all away.
    fn own_privileges(&self, holder: &str, path: &str) -> Held {
        let Access::Granted(mut held) = self.inherited(holder, path) else { return Held::new() };
        for pool in self.pools_with(path) {
            let Access::Granted(more) = self.inherited(holder, &format!("/pool/{pool}")) else {
                return Held::new();
            };
            more.into_keys().for_each(|privilege| _ = held.entry(privilege).or_default());
        }
        held
    }

    pub fn privileges(&self, caller: &str, path: &str) -> Held {
        if caller == ROOT {
            return self.known_privileges().into_iter().map(|privilege| (privilege, true)).collect();
        }
        let Some(account) = self.accounts.get(caller) else { return Held::new() };
        let users = || self.privileges(caller.split('!').next().unwrap_or_default(), path);
        match account.privsep {
            None => self.own_privileges(caller, path),
            Some(false) => users(),
            Some(true) => {
                let (own, users) = (self.own_privileges(caller, path), users());
                own.into_iter()
                    .filter_map(|(name, below)| Some((name.clone(), below & users.get(&name)?)))
                    .collect()
            }
        }
    }

    pub fn may(&self, caller: &str, path: &str, privilege: &str) -> bool {
        caller == ROOT || self.privileges(caller, path).contains_key(privilege)
    }

    /// Any one of `privileges` will do.
    pub fn require(&self, caller: &str, path: &str, privileges: &[&str]) -> Result<(), Refusal> {
        if privileges.iter().any(|privilege| self.may(caller, path, privilege)) {
            return Ok(());
        }
        Err(Refusal::new(403, format!("Permission check failed ({path}, {})", privileges.join("|"))))
    }

    pub fn revoke_all_on(&mut self, path: &str) {
        self.acl.retain(|[on, ..], _| on != path);
        self.accounts.values_mut().for_each(|account| _ = account.grants.remove(path));
    }

    pub fn remove_account(&mut self, id: &str) -> Option<Account> {
        self.acl.retain(|[_, holder, _], _| holder != id);
        self.tickets.retain(|_, user| user != id);
        self.accounts.remove(id)
    }
}
