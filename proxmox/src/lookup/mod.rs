//! Finds a guest, or proves that it is gone. Nothing may be deleted on any other evidence.
//!
//! A guest is absent only when all three hold:
//! 1. the answering host is quorate, or standalone with no cluster configured;
//! 2. its UUID, or a container's MAC address, is seen on no guest;
//! 3. its VMID is free, or readable and another guest's.
//!
//! Everything else is an error, including a guest that the token can no longer see.

mod search;

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use uuid::Uuid;

use self::search::Reach;
use crate::{
    Client, ClusterStatus, Error, ErrorKind, Guest, GuestConfig, GuestKind, Inventory, Result, VmId,
    error::grant, is_same_site, per_host::PerHost, site_with_hosts,
};

/// What is known of the guest. Give everything that was recorded when it was last found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Query {
    /// Without it, absence cannot be proven.
    pub vmid: Option<VmId>,
    /// Ignored for a container, which shows its host's.
    pub uuid: Option<Uuid>,
    pub kind: Option<GuestKind>,
    /// In lower case. It finds a container that has left its VMID, and is ignored for any other `kind`.
    pub mac: Option<String>,
    /// Only says where to look first, and chooses among VMs that share a UUID. See [`Finder::find_by_name`].
    pub name: Option<String>,
    /// The [`site_with_hosts`] that the guest was made in. No other can prove it absent.
    pub site: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lookup {
    Found(Box<Found>),
    Absent(Absence),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    pub guest: Guest,
    /// Without pending changes.
    pub config: GuestConfig,
    pub by: Match,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match {
    Uuid,
    Mac,
    /// The query or the guest has no UUID, so this is whatever holds the VMID now.
    VmId,
    Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    VmIdFree(VmId),
    VmIdReused(VmId),
}

impl fmt::Display for Absence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::VmIdFree(vmid) => write!(f, "VMID {vmid} is free"),
            Self::VmIdReused(vmid) => write!(f, "VMID {vmid} now belongs to another guest"),
        }
    }
}

/// Looks up guests in one cluster. No list shows UUIDs, so it remembers the configurations that it has read.
/// Clones share that memory.
#[derive(Clone)]
pub struct Finder {
    client: Client,
    readings: Arc<Mutex<HashMap<VmId, Reading>>>,
    turns: Arc<PerHost<search::Turn>>,
}

struct Reading {
    listed: Guest,
    config: GuestConfig,
    at: Instant,
}

impl Reading {
    /// Whether the inventory gives no sign that the guest has been changed, restarted or replaced.
    fn describes(&self, guest: &Guest) -> bool {
        guest.uptime_seconds >= self.listed.uptime_seconds
            && *guest == Guest { uptime_seconds: guest.uptime_seconds, ..self.listed.clone() }
    }
}

/// What holds the recorded VMID.
enum Holder {
    Ours(Match),
    Other,
    /// A clone or a restore has not written its UUID yet.
    Unfinished,
}

impl Query {
    fn wanted_uuid(&self) -> Option<Uuid> {
        self.uuid.filter(|uuid| !uuid.is_nil() && self.kind != Some(GuestKind::Lxc))
    }

    fn names(&self, guest: &Guest) -> bool {
        guest.name.is_some() && guest.name == self.name
    }

    fn judge(&self, kind: GuestKind, config: &GuestConfig) -> Holder {
        match (self.wanted_uuid(), config.uuid()) {
            _ if self.kind.is_some_and(|recorded| recorded != kind) => Holder::Other,
            (Some(wanted), Some(_)) if config.bears(wanted) => Holder::Ours(Match::Uuid),
            (Some(_), Some(_)) => Holder::Other,
            (Some(_), None) if kind == GuestKind::Qemu && config.lock().is_some() => Holder::Unfinished,
            _ => Holder::Ours(Match::VmId),
        }
    }
}

fn found(guest: &Guest, config: GuestConfig, by: Match) -> Lookup {
    Lookup::Found(Box::new(Found { guest: guest.clone(), config, by }))
}

fn failure(kind: ErrorKind, message: String) -> Error {
    Error::new(kind, "lookup", message)
}

/// What a guest that has just moved or been destroyed answers. A pool-scoped token gets the second.
fn may_have_left(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::GuestMissing | ErrorKind::Forbidden)
}

impl Finder {
    pub fn new(client: Client) -> Self {
        Self { client, readings: Arc::default(), turns: Arc::new(PerHost::new(search::Turn::default)) }
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// A guest that `inventory` shows under its VMID, or running under its name, costs at most one call. For any
    /// other, everything is asked anew, so a stale inventory is slower but never wrong.
    pub async fn lookup(&self, inventory: &Inventory, query: &Query) -> Result<Lookup> {
        if let Some(guest) = query.vmid.and_then(|vmid| inventory.guest(vmid)) {
            match self.read(&self.client, inventory, guest).await {
                Ok(config) => {
                    if let Holder::Ours(by) = query.judge(guest.kind, &config) {
                        return Ok(found(guest, config, by));
                    }
                }
                Err(error) if may_have_left(&error) => {}
                Err(error) => return Err(error),
            }
        }
        match query.vmid {
            Some(vmid) => {
                let judge = |kind, config: &GuestConfig| query.judge(kind, config);
                self.find_or_prove_absent(vmid, query, inventory.taken_at, judge).await
            }
            None => match self.find_namesake(inventory, query).await {
                Some(found) => Ok(found),
                None => self.find_by_uuid(query, inventory.taken_at).await,
            },
        }
    }

    /// For a caller that knows its VM by more than a UUID: `is_ours` judges the VM that holds `vmid`.
    pub async fn lookup_vm(
        &self,
        vmid: VmId,
        query: &Query,
        is_ours: impl Fn(&GuestConfig) -> bool,
    ) -> Result<Lookup> {
        let judge = |kind, config: &GuestConfig| match kind == GuestKind::Qemu && is_ours(config) {
            true => Holder::Ours(Match::VmId),
            false => Holder::Other,
        };
        self.find_or_prove_absent(vmid, query, Instant::now(), judge).await
    }

    /// The configuration that a lookup last read under this VMID.
    pub fn last_read(&self, vmid: VmId) -> Option<GuestConfig> {
        self.readings().get(&vmid).map(|reading| reading.config.clone())
    }

    /// The one guest with this name, templates aside. It is the last resort: names need not be unique or lasting.
    pub async fn find_by_name(&self, inventory: &Inventory, name: &str) -> Result<Option<Found>> {
        let is_name = |own: Option<&str>| own.is_some_and(|own| own.eq_ignore_ascii_case(name));
        let named: Vec<_> = inventory
            .guests
            .iter()
            .filter(|guest| !guest.template && is_name(guest.name.as_deref()))
            .collect();
        match named[..] {
            [] => Ok(None),
            [guest] => {
                // The listed name is a statistic, and may be that of the VMID's previous holder.
                let config = self.read(&self.client, inventory, guest).await?;
                let confirmed = is_name(config.name()) && !config.is_template();
                Ok(confirmed.then(|| Found { guest: guest.clone(), config, by: Match::Name }))
            }
            _ => Err(ambiguity(named, &format!("the name {name}"))),
        }
    }

    /// The guest with this UUID or MAC address that is not stopped. Guests that were read before and show no change
    /// are passed over, so asking again is cheap, and `None` proves nothing.
    pub async fn find_running(&self, inventory: &Inventory, query: &Query) -> Result<Option<Found>> {
        Ok(match self.search(&self.client, inventory, query, inventory.taken_at, Reach::Running).await? {
            Some(Lookup::Found(found)) => Some(*found),
            Some(Lookup::Absent(_)) | None => None,
        })
    }

    async fn find_by_uuid(&self, query: &Query, since: Instant) -> Result<Lookup> {
        let inventory = self.client.inventory().await?;
        self.search(&self.client, &inventory, query, since, Reach::All).await?.ok_or_else(|| {
            let uuid = query.uuid.map_or_else(|| "(none is known)".into(), |uuid| uuid.to_string());
            failure(ErrorKind::NoMatch, format!("no readable VM has the UUID {uuid}"))
                .with_remedy("check that the token has VM.Audit on the VM, and that its host is online")
        })
    }

    async fn find_or_prove_absent(
        &self,
        vmid: VmId,
        query: &Query,
        since: Instant,
        judge: impl Fn(GuestKind, &GuestConfig) -> Holder,
    ) -> Result<Lookup> {
        // One host must give every answer, and be quorate both before and after them.
        let witness = self.client.pinned();
        let quorate_before = require_authority(&witness, query).await;
        let inventory = witness.inventory().await?;

        // Why the VMID's holder, if it has one, could not be shown to be another guest.
        let mut doubt = Some(hidden(vmid));
        if let Some(guest) = inventory.guest(vmid) {
            if quorate_before.as_ref().is_ok_and(|status| !status.has_host(&guest.host)) {
                return Err(on_removed_host(guest));
            }
            match self.read(&witness, &inventory, guest).await {
                Ok(config) => match judge(guest.kind, &config) {
                    Holder::Ours(by) => return Ok(found(guest, config, by)),
                    Holder::Other => doubt = None,
                    Holder::Unfinished => {
                        return Err(failure(
                            ErrorKind::Unproven,
                            format!("VM {vmid} is locked and has no UUID yet"),
                        ));
                    }
                },
                Err(error) if may_have_left(&error) => doubt = Some(error),
                Err(error) => return Err(error),
            }
        }
        let absence = match doubt {
            None => Absence::VmIdReused(vmid),
            Some(_) if witness.is_vmid_free(vmid).await? => Absence::VmIdFree(vmid),
            Some(doubt) => return Err(doubt),
        };
        // A backup restored under another VMID keeps its UUID. Only a proof is worth reading every guest again.
        let reach = if quorate_before.is_ok() { Reach::All } else { Reach::Changed };
        if let Some(elsewhere) = self.search(&witness, &inventory, query, since, reach).await? {
            return Ok(elsewhere);
        }
        quorate_before?;
        require_authority(&witness, query).await?;
        Ok(Lookup::Absent(absence))
    }

    async fn read(&self, client: &Client, inventory: &Inventory, guest: &Guest) -> Result<GuestConfig> {
        if inventory.is_offline(&guest.host) {
            return Err(offline(guest));
        }
        self.read_anew(client, guest, None).await
    }

    async fn read_anew(
        &self,
        client: &Client,
        guest: &Guest,
        patience: Option<Duration>,
    ) -> Result<GuestConfig> {
        let at = Instant::now();
        let config = client.current_config(&guest.reference(), patience).await?;
        self.readings().insert(guest.vmid, Reading { listed: guest.clone(), config: config.clone(), at });
        Ok(config)
    }

    fn recall(&self, guest: &Guest, usable: impl FnOnce(&Reading) -> bool) -> Option<GuestConfig> {
        self.readings().get(&guest.vmid).and_then(|reading| usable(reading).then(|| reading.config.clone()))
    }

    fn knows(&self, guest: &Guest, fact: impl FnOnce(&Reading) -> bool) -> bool {
        self.readings().get(&guest.vmid).is_some_and(fact)
    }

    fn readings(&self) -> MutexGuard<'_, HashMap<VmId, Reading>> {
        self.readings.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The cluster's status, if the answering host can speak for the cluster that the guest was in.
async fn require_authority(witness: &Client, query: &Query) -> Result<ClusterStatus> {
    let status = witness.cluster_status().await?;
    if !status.authoritative {
        let message = "the answering host has no quorum, so what it knows may be stale";
        return Err(failure(ErrorKind::NoQuorum, message.into()));
    }
    if let Some(recorded) = query.site.as_ref().filter(|recorded| !is_same_site(recorded, &status)) {
        let message = format!(
            "it was made in {recorded}, and the credentials now lead to {}",
            site_with_hosts(&status)
        );
        return Err(failure(ErrorKind::Unproven, message));
    }
    Ok(status)
}

fn on_removed_host(Guest { vmid, host, kind, .. }: &Guest) -> Error {
    let folder = if *kind == GuestKind::Lxc { "lxc" } else { "qemu-server" };
    failure(ErrorKind::Unproven, format!("guest {vmid} is listed on {host}, which has left the cluster"))
        .with_remedy(format!(
            "remove /etc/pve/nodes/{host}/{folder}/{vmid}.conf, or move it to another host's folder"
        ))
}

fn hidden(vmid: VmId) -> Error {
    failure(ErrorKind::Forbidden, format!("VMID {vmid} exists, but is not listed for this token"))
        .with_remedy(grant("VM.Audit", &format!("/vms/{vmid}")))
}

fn offline(guest: &Guest) -> Error {
    failure(
        ErrorKind::HostUnreachable,
        format!("guest {} is on host {}, which is offline", guest.vmid, guest.host),
    )
}

fn ambiguity<'a>(guests: impl IntoIterator<Item = &'a Guest>, shared: &str) -> Error {
    let vmids: Vec<_> = guests.into_iter().map(|guest| guest.vmid.to_string()).collect();
    failure(ErrorKind::Ambiguous, format!("guests {} all have {shared}", vmids.join(", ")))
        .with_remedy("give each its own")
}
