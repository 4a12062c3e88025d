//! What a test can do to the simulated cluster, and learn from it.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, TcpListener},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use serde_json::Value;
use tokio_util::sync::DropGuard;

use crate::{
    Call, Fault, Grant, Guest, GuestSpec, Host, HostState, Options, Phase, Refusal, Task, TaskFault, Token,
    Verbatim, Verdict, Version, Volume,
    api::{self, Request},
    privileges, schema,
    server::Server,
    shared::{Shared, lock},
    wire,
    world::accounts::Account,
};

pub(crate) const ADMIN: &str = "root@pam!admin";

/// A running simulator. It stops when its last clone is dropped.
#[derive(Clone)]
pub struct Simulator {
    pub(crate) shared: Arc<Shared>,
    url: String,
    _stop: Arc<DropGuard>,
}

/// Starting, and reaching it.
impl Simulator {
    /// Serves on a free port of 127.0.0.1, for as long as the current tokio runtime lasts.
    pub async fn start(options: Options) -> Result<Self> {
        Self::serve(options, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?)
    }

    /// Must be called within a tokio runtime.
    pub fn serve(options: Options, listener: TcpListener) -> Result<Self> {
        ensure!(options.time_scale >= 1e-6, "time_scale must be at least 0.000001");
        ensure!(options.hosts.len() == 1 || options.cluster.is_some(), "a standalone Proxmox has one host");
        ensure!(!options.hosts.is_empty(), "there must be a host");
        // Loaded now, so that no call is slowed by it.
        schema::load();
        let (host, version) = (options.hosts[0].clone(), options.version);
        let shared = Arc::new(Shared::new(options)?);
        let mut simulator =
            Self { _stop: Arc::new(shared.stopped.clone().drop_guard()), shared, url: String::new() };
        simulator.url = simulator.listen(&host, listener)?;
        simulator.add_token(ADMIN, &[Grant::new("/", privileges::all(version))]);
        Ok(simulator)
    }

    /// Serves one more host's API, and returns its URL.
    pub fn listen(&self, host: &str, listener: TcpListener) -> Result<String> {
        let address = listener.local_addr()?;
        let names = ["localhost", "127.0.0.1", "::1", host, &address.ip().to_string()].map(String::from);
        let server = Server {
            shared: self.shared.clone(),
            host: host.into(),
            tls: self.shared.authority.acceptor(names.into())?,
        };
        listener.set_nonblocking(true)?;
        tokio::spawn(server.run(tokio::net::TcpListener::from_std(listener)?));
        Ok(format!("https://{address}"))
    }

    /// The first host's, without `/api2/json`.
    pub fn url(&self) -> String {
        self.url.clone()
    }

    pub fn ca_pem(&self) -> String {
        self.shared.authority.pem()
    }

    pub fn version(&self) -> Version {
        self.shared.world().options.version
    }

    /// Calls the API as root@pam, past every hook and fault and unlogged. A task is only begun: see [`Self::settle`].
    pub fn admin(&self, method: &str, path: &str, params: &[(&str, &str)]) -> Result<Value, Refusal> {
        let mut world = self.shared.world();
        let params = params.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
        let request = Request::by_root(&world.options.hosts[0], method, path, params);
        api::dispatch(&mut world, request, &mut vec![])
    }
}

/// Tokens.
impl Simulator {
    /// It has every privilege, yet like any token it cannot do what only root may.
    pub fn admin_token(&self) -> Token {
        Token { id: ADMIN.into(), secret: self.shared.world().accounts[ADMIN].secret.clone() }
    }

    /// Replaces a token of the same ID, which rotates its secret. An ID with no `!` makes a user with a password.
    pub fn add_token(&self, id: &str, grants: &[Grant]) -> Token {
        let secret = uuid::Uuid::new_v4().to_string();
        let mut world = self.shared.world();
        world.acl.retain(|[_, holder, _], _| holder != id);
        world.accounts.insert(id.into(), Account { secret: secret.clone(), ..Account::default() });
        drop(world);
        grants.iter().for_each(|grant| self.grant(id, grant.clone()));
        Token { id: id.into(), secret }
    }

    pub fn remove_token(&self, id: &str) {
        self.shared.world().remove_account(id).expect("the token exists");
    }

    /// Gives a token the secret that it had in a recording.
    pub fn set_secret(&self, id: &str, secret: &str) {
        self.shared.world().accounts.get_mut(id).expect("the token exists").secret = secret.into();
    }

    /// What a user or a token may do on a path, by every grant, role and pool.
    pub fn privileges(&self, id: &str, path: &str) -> BTreeSet<String> {
        self.shared.world().privileges(id, path).into_keys().collect()
    }

    /// Adds to what the token has on exactly that path. [`Grant::no_access`] replaces it.
    pub fn grant(&self, id: &str, grant: Grant) {
        self.shared.world().accounts.get_mut(id).expect("the token exists").add(grant);
    }

    /// Removes what was granted on exactly that path.
    pub fn revoke(&self, id: &str, path: &str) {
        let mut world = self.shared.world();
        world.accounts.get_mut(id).expect("the token exists").grants.remove(path);
        world.acl.retain(|[on, holder, _], _| on != path || holder != id);
    }
}

/// Guests and volumes. Changes are immediate, but statistics follow them only with the next report.
impl Simulator {
    /// The guest is listed with its statistics at once, as if it had always been there.
    pub fn add_guest(&self, GuestSpec(mut guest): GuestSpec) -> Guest {
        let mut world = self.shared.world();
        let vmid = guest.vmid;
        if guest.host.is_empty() {
            guest.host = world.options.hosts[0].clone();
        }
        assert!(world.hosts.contains_key(&guest.host), "there is no host {}", guest.host);
        assert!(!world.guests.contains_key(&vmid), "VMID {vmid} is taken");
        world.install(guest).unwrap_or_else(|error| panic!("cannot add guest {vmid}: {error}"));
        if !world.statistics_frozen {
            world.report(vmid);
        }
        world.guests[&vmid].clone()
    }

    pub fn guest(&self, vmid: u32) -> Option<Guest> {
        self.shared.world().guests.get(&vmid).cloned()
    }

    pub fn guests(&self) -> Vec<Guest> {
        self.shared.world().guests.values().cloned().collect()
    }

    pub fn edit_guest(&self, vmid: u32, edit: impl FnOnce(&mut Guest)) {
        edit(self.shared.world().guests.get_mut(&vmid).expect("the guest exists"));
    }

    pub fn set_running(&self, vmid: u32, running: bool) {
        self.shared.world().set_power(vmid, running);
    }

    /// Moves a guest and its local disks, as a finished migration does.
    pub fn move_guest(&self, vmid: u32, host: &str) {
        self.shared
            .world()
            .relocate(vmid, host, None)
            .unwrap_or_else(|error| panic!("cannot move {vmid}: {error}"));
    }

    /// Destroys a guest and its disks, whatever its state.
    pub fn remove_guest(&self, vmid: u32) {
        self.shared.world().remove_guest(vmid, false);
    }

    /// `id` is like `local:iso/talos.iso` or `local-lvm:vm-9999-pvc-1`.
    pub fn add_volume(&self, host: &str, id: &str, size_bytes: u64) {
        let added = self.shared.world().put_volume(host, id, size_bytes, Bytes::new());
        added.unwrap_or_else(|error| panic!("cannot add {id}: {error}"));
    }

    /// Lets hosts download a file from this URL. The simulator itself connects to nothing.
    pub fn publish(&self, url: &str, file: impl Into<Bytes>) {
        self.shared.world().published.insert(url.into(), file.into());
    }

    pub fn volumes(&self) -> Vec<Volume> {
        self.shared.world().volumes.clone()
    }

    /// The next removal of a volume whose ID contains `part` fails, and leaves it behind.
    pub fn make_volume_busy_once(&self, part: &str) {
        self.shared.world().busy_volumes.push(part.into());
    }
}

/// Hosts, tasks and time.
impl Simulator {
    pub fn edit_host(&self, name: &str, edit: impl FnOnce(&mut Host)) {
        edit(self.shared.world().hosts.get_mut(name).expect("the host exists"));
    }

    /// Until then, a VM with a VLAN tag on a VNet cannot start.
    pub fn make_vnets_vlan_aware(&self) {
        self.shared.world().vlan_aware_vnets = true;
    }

    /// Going offline kills the host's tasks, and the cluster loses quorum with half of its hosts.
    pub fn set_host_state(&self, name: &str, state: HostState) {
        self.edit_host(name, |host| host.state = state);
        if state == HostState::Offline {
            self.shared.world().tasks.kill_on(name);
        }
    }

    /// From now on quorum is as set, however many hosts are online.
    pub fn set_quorum(&self, quorate: bool) {
        self.shared.world().quorum = Some(quorate);
    }

    /// Without corosync a host looks like a standalone one, and learns of no later change to the guests.
    pub fn set_corosync(&self, host: &str, running: bool) {
        let mut world = self.shared.world();
        let known = world.guests.clone();
        match running {
            true => world.without_corosync.remove(host),
            false => world.without_corosync.insert(host.into(), known),
        };
    }

    /// While frozen, statistics are neither reported nor expire.
    pub fn freeze_statistics(&self, frozen: bool) {
        self.shared.world().statistics_frozen = frozen;
    }

    /// Skips simulated time.
    pub fn advance(&self, by: Duration) {
        self.shared.world().advance(by);
    }

    /// Skips to when every task that is not held has ended, and statistics have been reported.
    pub fn settle(&self) {
        let mut world = self.shared.world();
        while let Some(due) = world.tasks.next_due() {
            let wait = due.saturating_sub(world.now);
            world.advance(wait);
        }
        world.advance(Duration::from_secs(10));
    }

    /// Oldest first.
    pub fn tasks(&self) -> Vec<Task> {
        self.shared.world().tasks.all.clone()
    }

    /// Applies a fault to the next task of a kind: `qmclone`, `qmcreate`, `qmconfig`, `resize`, `qmstart`, `qmstop`,
    /// `qmshutdown`, `qmdestroy`, `qmigrate`, `qmtemplate`, `download`, `imgcopy` or `imgdel`. Call it again for
    /// the one after.
    pub fn fail_next_task(&self, kind: &str, fault: TaskFault) {
        self.shared.world().tasks.faults.push((kind.into(), fault));
    }

    /// Tasks of this kind stay in the middle of their work until released. A clone is then a locked stub.
    pub fn hold_tasks(&self, kind: &str) {
        self.shared.world().tasks.holds.insert(kind.into(), None);
    }

    /// Tasks of this kind stop after so many steps. A clone's are: stub, first disk, unlock, move, join the pool.
    pub fn hold_tasks_after(&self, kind: &str, steps: usize) {
        self.shared.world().tasks.holds.insert(kind.into(), Some(steps));
    }

    pub fn release_tasks(&self, kind: &str) {
        self.shared.world().tasks.holds.remove(kind);
    }

    /// Clones beyond this many at once to one storage time out on its lock.
    pub fn limit_parallel_clones(&self, limit: usize) {
        self.shared.world().clones.limit = Some(limit);
    }

    /// The most clones that have copied to one storage at once.
    pub fn peak_parallel_clones(&self) -> usize {
        self.shared.world().clones.peak
    }
}

/// Calls over HTTPS.
impl Simulator {
    /// In order of arrival.
    pub fn calls(&self) -> Vec<Call> {
        lock(&self.shared.calls).values().cloned().collect()
    }

    /// The calls since the last time that they were taken.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut *lock(&self.shared.calls)).into_values().collect()
    }

    /// How many connections have been accepted.
    pub fn connections(&self) -> usize {
        self.shared.connections.load(Ordering::Relaxed)
    }

    /// Requests that were refused for a route or parameter that Proxmox does not have.
    pub fn schema_violations(&self) -> Vec<String> {
        lock(&self.shared.violations).clone()
    }

    pub fn inject(&self, fault: Fault) {
        lock(&self.shared.faults).push(fault);
    }

    /// The next call to this path gets this reply, and has no effect.
    pub fn answer_once(&self, path: &str, reply: Verbatim) {
        lock(&self.shared.verbatim).insert(wire::segments(path), reply);
    }

    /// Clears those of calls and of tasks.
    pub fn clear_faults(&self) {
        lock(&self.shared.faults).clear();
        self.shared.world().tasks.faults.clear();
    }

    /// The hook is awaited before and after each call, and may use the simulator. Other calls go on meanwhile.
    pub fn set_hook<F>(&self, hook: impl Fn(Call, Phase) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Verdict> + Send + 'static,
    {
        *lock(&self.shared.hook) = Some(Arc::new(move |call, phase| Box::pin(hook(call, phase))));
    }

    pub fn clear_hook(&self) {
        lock(&self.shared.hook).take();
    }
}
