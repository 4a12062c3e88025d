//! Which privileges a token lacks, and the commands that grant them.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use super::{Finding, ProxmoxCluster};
use crate::access::{Controller, HAND_MADE_POOL, Names};

pub(super) const CHECK: &str = "privileges";
/// On these, a privilege is of use only if it propagates.
const PARENT_PATHS: [&str; 3] = ["/vms", "/nodes", "/pool"];

/// Privileges that serve one purpose.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequiredPrivileges {
    /// The privileges may be held on any one of these paths. The remedy names the first.
    paths: Vec<String>,
    privileges: Vec<&'static str>,
    purpose: &'static str,
    optional: bool,
}

impl RequiredPrivileges {
    /// `privileges` are separated by spaces, and `purpose` follows the words "it cannot".
    pub fn new(path: impl Into<String>, privileges: &'static str, purpose: &'static str) -> Self {
        let privileges = privileges.split_whitespace().collect();
        Self { paths: vec![path.into()], privileges, purpose, optional: false }
    }

    #[must_use]
    pub fn or_on(mut self, paths: impl IntoIterator<Item = String>) -> Self {
        self.paths.extend(paths);
        self
    }

    /// Makes a missing privilege a warning, and not a failure.
    #[must_use]
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    fn check(&self, principal: &str, held: &BTreeMap<&str, BTreeMap<String, bool>>) -> Finding {
        let has = |path: &String, privilege: &str| {
            let propagates = held.get(path.as_str()).and_then(|held| held.get(privilege));
            propagates.is_some_and(|propagates| *propagates || !PARENT_PATHS.contains(&path.as_str()))
        };
        let lacks = |privilege: &&str| !self.paths.iter().any(|path| has(path, privilege));
        let missing: Vec<_> = self.privileges.iter().copied().filter(lacks).collect();
        let (path, purpose) = (&self.paths[0], self.purpose);
        if missing.is_empty() {
            let path = self.paths.iter().find(|path| has(path, self.privileges[0])).unwrap_or(path);
            return Finding::ok(CHECK, format!("it can {purpose} ({path})"));
        }
        // A role on a path replaces all that is inherited there, so the new one must hold that too.
        let inherited = held.get(path.as_str()).filter(|_| path != "/").into_iter().flatten();
        let inherited = inherited.filter(|(_, propagates)| **propagates).map(|(name, _)| name.as_str());
        let remedy = pveum(principal, path, &inherited.chain(missing.iter().copied()).collect());
        let message = format!("without {} on {path}, it cannot {purpose}", missing.join(", "));
        Finding { fatal: !self.optional, ..Finding::failure(CHECK, message, remedy) }
    }
}

/// Proxmox 8's VM.Monitor is not read-only: it also runs commands in guests.
fn only_reads(privilege: &str) -> bool {
    privilege.ends_with(".Audit")
}

/// The role is named after its content, so if it exists already it is the right one.
fn pveum(principal: &str, path: &str, privileges: &BTreeSet<&str>) -> String {
    let privileges = privileges.iter().copied().collect::<Vec<_>>().join(" ");
    let digest = ring::digest::digest(&ring::digest::SHA256, privileges.as_bytes());
    let role = format!("Pontoon-{}", hex::encode(&digest.as_ref()[..4]));
    let new_pool = match path.strip_prefix("/pool/") {
        Some(HAND_MADE_POOL) => format!("pveum pool add {HAND_MADE_POOL}; "),
        _ => String::new(),
    };
    format!(
        "{new_pool}pveum role add {role} --privs {}; {}",
        quoted(&privileges),
        grant_command(principal, path, &role)
    )
}

pub(super) fn grant_command(principal: &str, path: &str, role: &str) -> String {
    // A token with separated privileges has only what its user has too.
    let grantees = match principal.rsplit_once('!') {
        Some(("root@pam", _)) => format!("--tokens {}", quoted(principal)),
        Some((user, _)) => format!("--users {} --tokens {}", quoted(user), quoted(principal)),
        None => format!("--users {}", quoted(principal)),
    };
    format!("pveum acl modify {} --roles {role} {grantees}", quoted(path))
}

/// These lines are pasted into root's shell.
pub(super) fn quoted(word: &str) -> String {
    match word.chars().all(|c| c.is_ascii_alphanumeric() || "/@._-".contains(c)) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

impl ProxmoxCluster {
    /// Returns one finding for each requirement.
    pub async fn check_privileges(&self, requirements: &[RequiredPrivileges]) -> Vec<Finding> {
        let checked = async {
            let mut held = BTreeMap::new();
            for path in requirements.iter().flat_map(|required| &required.paths) {
                if let Entry::Vacant(unknown) = held.entry(path.as_str()) {
                    unknown.insert(self.client.privileges(path).await?);
                }
            }
            let principal = self.client.principal()?;
            Ok(requirements.iter().map(|required| required.check(&principal, &held)).collect())
        };
        checked.await.unwrap_or_else(|error| vec![Finding::of_error(CHECK, &error)])
    }

    /// The CCM's token must read its nodes' guests, and should do no more. `pools` are those that the provider puts
    /// them in, if that is known.
    pub async fn check_ccm_token(&self, pools: &BTreeSet<String>) -> Vec<Finding> {
        let mut requirements = vec![RequiredPrivileges::new(
            "/",
            "Sys.Audit",
            "see the quorum, which a proof that a VM is gone needs",
        )];
        let mut require = |path: String, others: Vec<String>| {
            if only_reads(self.version.agent_privilege()) {
                requirements.push(self.guest_agent_privileges(&path).or_on(others.clone()));
            }
            requirements.push(RequiredPrivileges::new(path, "VM.Audit", "read the guests").or_on(others));
        };
        for pool in pools {
            require(format!("/pool/{pool}"), vec!["/vms".into()]);
        }
        if pools.is_empty() {
            require(format!("/pool/{}", self.permissions.named_pool()), self.other_readable_paths());
        }
        let mut findings = self.check_privileges(&requirements).await;
        findings.extend(self.check_excess(Controller::Ccm).await);
        findings
    }

    /// A token that was made by hand may be for any pool, or for single guests.
    fn other_readable_paths(&self) -> Vec<String> {
        let mut paths = vec!["/vms".into()];
        if Names::of_token(self.permissions.principal()).is_none() {
            let readable = self.permissions.iter().filter(|(_, privilege, _)| *privilege == "VM.Audit");
            paths.extend(
                readable.map(|(path, ..)| path.into()).find(|path: &String| path.starts_with("/pool/")),
            );
            paths.extend(self.inventory.guests.first().map(|guest| format!("/vms/{}", guest.vmid)));
        }
        paths
    }

    pub fn guest_agent_privileges(&self, path: &str) -> RequiredPrivileges {
        RequiredPrivileges::new(
            path,
            self.version.agent_privilege(),
            "learn the addresses of guests that use DHCP",
        )
        .optional()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn remedy(principal: &str, path: &str, held: &[(&str, bool)]) -> Option<String> {
        let held = held.iter().map(|(name, propagates)| (name.to_string(), *propagates)).collect();
        RequiredPrivileges::new(path, "VM.Audit", "read").check(principal, &[(path, held)].into()).remedy
    }

    #[test]
    fn a_privilege_on_a_folder_must_propagate() {
        assert!(remedy("a@pve!t", "/vms", &[("VM.Audit", false)]).is_some());
        assert_eq!(remedy("a@pve!t", "/vms", &[("VM.Audit", true)]), None);
        assert_eq!(remedy("a@pve!t", "/vms/100", &[("VM.Audit", false)]), None);
    }

    #[test]
    fn the_new_role_keeps_what_it_would_hide_and_widens_nothing_else() {
        let held = [("Sys.Audit", true), ("VM.Console", false)];
        assert!(remedy("a@pve!t", "/vms", &held).unwrap().contains("--privs 'Sys.Audit VM.Audit';"));
        assert!(remedy("a@pve!t", "/", &held).unwrap().contains("--privs VM.Audit;"));
    }

    #[test]
    fn the_line_names_the_right_grantees_and_is_safe_to_paste() {
        for (principal, ending) in [
            ("a@pve!t", "--users a@pve --tokens 'a@pve!t'"),
            ("root@pam!t", " --tokens 'root@pam!t'"),
            ("o'neil;x@pve", r"--users 'o'\''neil;x@pve'"),
        ] {
            let line = remedy(principal, "/vms", &[]).unwrap();
            assert!(line.ends_with(ending) && !line.contains("--users root"), "{line}");
        }
    }
}
