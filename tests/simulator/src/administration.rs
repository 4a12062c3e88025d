//! The cluster as root sees and changes it from a host's shell.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde_json::Value;

use crate::{
    Guest, Host, Options, Params, Pool, Refusal, Sdn, Simulator, StorageSpec, Task, Volume, api::Request,
    control::ADMIN,
};

/// All that the API can make, change or remove.
#[derive(Clone, Debug, PartialEq)]
pub struct Configuration {
    pub guests: BTreeMap<u32, Guest>,
    pub storages: BTreeMap<String, StorageSpec>,
    pub volumes: Vec<Volume>,
    /// With their comments, and without root.
    pub users: BTreeMap<String, Option<String>>,
    /// The secrets by `user@realm!name`, without that of [`Simulator::admin_token`].
    pub tokens: BTreeMap<String, String>,
    /// Without those that are built in.
    pub roles: BTreeMap<String, BTreeSet<String>>,
    /// Path, user or token, and role.
    pub acl: BTreeSet<[String; 3]>,
    pub pools: BTreeMap<String, Pool>,
    /// With the changes that are pending.
    pub sdn: Sdn,
    pub running_sdn: Sdn,
    /// Options, rules and IP sets by their path, which for a guest's leaves out `/nodes/HOST`.
    pub firewall: BTreeMap<String, Value>,
}

impl Simulator {
    /// Calls the API as Proxmox's own commands do: as root on a host, and with any task run to its end. A call
    /// that does not fit the schema counts among [`Self::schema_violations`].
    pub fn call_on(
        &self,
        host: &str,
        method: &str,
        path: &str,
        params: Params,
    ) -> Result<(Value, Option<Task>), Refusal> {
        let data = self.shared.dispatch(Request::by_root(host, method, path, params))?;
        let mut world = self.shared.world();
        let Some(index) = world.tasks.all.iter().rposition(|task| data == *task.upid) else {
            return Ok((data, None));
        };
        while let Some(due) = world.tasks.next_due().filter(|_| world.tasks.all[index].exit.is_none()) {
            let wait = due.saturating_sub(world.now);
            world.advance(wait);
        }
        Ok((data, Some(world.tasks.all[index].clone())))
    }

    pub fn configuration(&self) -> Configuration {
        let world = self.shared.world();
        let accounts = world.accounts.iter().filter(|(id, _)| *id != ADMIN);
        let (tokens, users): (Vec<_>, Vec<_>) = accounts.partition(|(id, _)| id.contains('!'));
        let mut volumes = world.volumes.clone();
        volumes.sort_by_key(|volume| (volume.host.clone(), volume.id.clone()));
        Configuration {
            guests: world.guests.clone(),
            storages: world.options.storages.iter().map(|it| (it.name.clone(), it.clone())).collect(),
            volumes,
            users: users.into_iter().map(|(id, account)| (id.clone(), account.comment.clone())).collect(),
            tokens: tokens.into_iter().map(|(id, account)| (id.clone(), account.secret.clone())).collect(),
            roles: world.roles.clone(),
            acl: world.acl.keys().cloned().collect(),
            pools: world.pools.clone(),
            sdn: world.sdn.clone(),
            running_sdn: world.running_sdn.clone(),
            firewall: world.firewall.clone(),
        }
    }

    pub fn hosts(&self) -> BTreeMap<String, Host> {
        self.shared.world().hosts.clone()
    }

    /// For an upgrade of Proxmox, or a change to a storage. The hosts and VNets stay as they are.
    pub fn edit_options(&self, edit: impl FnOnce(&mut Options)) {
        edit(&mut self.shared.world().options);
    }

    /// The change is pending, as one through the API would be.
    pub fn edit_sdn(&self, edit: impl FnOnce(&mut Sdn)) {
        edit(&mut self.shared.world().sdn);
    }

    /// The paths are those of [`Configuration::firewall`].
    pub fn edit_firewall(&self, edit: impl FnOnce(&mut BTreeMap<String, Value>)) {
        edit(&mut self.shared.world().firewall);
    }

    /// Without it, every download fails.
    pub fn set_internet(&self, reachable: bool) {
        self.shared.world().no_internet = !reachable;
    }

    /// What a host gets from a URL: see [`Self::publish`].
    pub fn download(&self, url: &str) -> Option<Bytes> {
        self.shared.world().download(url)
    }

    pub fn has_internet(&self) -> bool {
        !self.shared.world().no_internet
    }
}
