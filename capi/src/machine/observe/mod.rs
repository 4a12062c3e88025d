//! Answers the planner's queries, from Proxmox, Kubernetes and the agents. Nothing here changes a VM.

mod node;

use pontoon_capi_api::upstream::{Claim, ClaimedAddress, is_deleting};
use pontoon_proxmox::{
    Absence, Client, ErrorKind, Finder, GuestConfig, GuestKind, GuestQuery, Lookup, TaskFilter, TaskStatus,
    Upid,
};

use super::plan::input::{ClaimState, Outage, VmLookup, VolumeList};
use super::plan::query::{Query, StorageRef};
use super::plan::{Ownership, offline_host, ownership_of};
use super::reconciler::MachineReconciler;
use crate::agents::Traffic;
use crate::error::{Error, UnverifiedVm};
use crate::records::machine::{MachineRecord, Operation, Pending, Vm};

impl MachineReconciler<'_> {
    pub async fn observe(&mut self, query: Query) -> Result<(), Error> {
        match query {
            Query::Claim(name) => {
                let state = self.claim(&name).await?;
                self.observed.claims.insert(name, state);
            }
            Query::NamespaceDeleting => {
                self.observed.namespace_deleting =
                    Some(self.context.kubernetes.is_namespace_deleting(&self.object).await?);
            }
            Query::Outage => {
                let host = self.offline_host().await;
                let outage =
                    |host: String| Outage { lasted: self.context.outages.age(&self.object, &host), host };
                self.observed.outage = Some(host.map(outage));
            }
            Query::Node => self.observed.node = Some(self.node().await),
            Query::AttachedVolumes => self.observed.attached_volumes = Some(self.attached_volumes().await),
            Query::Traffic => {
                let traffic = self.traffic().await;
                if matches!(traffic, Ok(Traffic::Draining(_))) {
                    self.context.drains.forget(&self.object);
                }
                self.observed.traffic = Some(traffic);
            }
            Query::DrainUnconfirmedFor => {
                self.observed.drain_unconfirmed_for = Some(self.context.drains.age(&self.object, ""));
            }
            query => {
                let finder = self.finder().await?;
                self.observe_proxmox(&finder, query).await?;
            }
        }
        Ok(())
    }

    async fn observe_proxmox(&mut self, finder: &Finder, query: Query) -> Result<(), Error> {
        let (proxmox, observed, record) = (finder.client(), &mut self.observed, &self.record);

        match (query, &record.vm, &record.pending) {
            (Query::ClusterStatus, ..) => observed.cluster_status = Some(proxmox.cluster_status().await?),
            (Query::Inventory, ..) => observed.inventory = Some(proxmox.inventory().await?),
            (Query::NextVmId, ..) => observed.next_vmid = Some(proxmox.next_vmid().await?),
            (Query::VmIdFree(vmid), ..) => {
                _ = observed.free_vmids.insert(vmid, proxmox.is_vmid_free(vmid).await?)
            }
            (Query::Template(guest), ..) => {
                _ = observed.templates.insert(guest.vmid, proxmox.config(&guest).await)
            }
            (Query::Power(guest), ..) => observed.power = Some(proxmox.status(&guest).await?),
            (Query::Interfaces(guest), ..) => observed.interfaces = Some(proxmox.interfaces(&guest).await),
            (Query::Task(upid), ..) => observed.task = Some(task(proxmox, &upid).await?),
            (Query::TaskLog(upid), ..) => observed.task_log = Some(proxmox.task_log(&upid, 0).await?),
            (Query::Privileges(path), ..) => {
                _ = observed.privileges.insert(path.clone(), proxmox.privileges(&path).await?)
            }
            (Query::Permissions, ..) => observed.permissions = Some(proxmox.permissions().await?),
            (Query::Bridges(host), ..) => {
                let bridges = proxmox.bridges(&host).await;
                observed
                    .bridges
                    .insert(host, bridges.map(|all| all.into_iter().map(|bridge| bridge.name).collect()));
            }
            (Query::Volumes(storage_ref), vm, _) => {
                let listing = volumes(proxmox, &storage_ref).await;
                // A volume with our VMID may belong to a new guest, so the VMID is looked up again.
                let mut listed = listing.iter().flat_map(|listing| &listing.volumes);
                if vm.as_ref().is_some_and(|vm| listed.any(|volume| volume.owner == Some(vm.vmid))) {
                    observed.vm_lookup = None;
                }
                observed.volumes.insert(storage_ref, listing);
            }
            (Query::Vm, Some(vm), _) => observed.vm_lookup = Some(look_up_vm(finder, record, vm).await?),
            (Query::RunningTasks, _, Some(pending)) => {
                observed.running_tasks = Some(running(proxmox, pending).await?)
            }
            (query, ..) => {
                return Err(Error::UnanswerableQuery { query: format!("{query:?}") });
            }
        }
        Ok(())
    }

    /// If Proxmox cannot be asked, no host counts as offline.
    async fn offline_host(&mut self) -> Option<String> {
        let proxmox = self.proxmox().await.ok()?;
        let status = proxmox.cluster_status().await.ok()?;
        if status.hosts.iter().all(|host| host.online) {
            return None;
        }
        offline_host(&self.record, &status, &proxmox.inventory().await.ok()?)
    }

    async fn claim(&self, name: &str) -> Result<ClaimState, Error> {
        let claim = self.context.kubernetes.api::<Claim>(&self.object).get_opt(name).await?;
        // A claim that is being deleted is left to its IPAM provider.
        let Some(claim) = claim.filter(|claim| !is_deleting(claim)) else { return Ok(ClaimState::Missing) };
        let status = claim.status.unwrap_or_default();
        if let Some(reference) = status.address_ref.filter(|reference| !reference.name.is_empty())
            && let Some(address) =
                self.context.kubernetes.api::<ClaimedAddress>(&self.object).get_opt(&reference.name).await?
        {
            return Ok(ClaimState::Bound(address.spec));
        }
        let refusal = status.conditions.into_iter().find(|it| it.kind == "Ready" && it.status == "False");
        Ok(ClaimState::Waiting(refusal.map(|it| format!("{} {}", it.reason, it.message).trim().into())))
    }
}

/// Looks where the VM last was. If it is not there, [`Finder`] finds it or proves it absent.
pub async fn look_up_vm(finder: &Finder, record: &MachineRecord, vm: &Vm) -> Result<VmLookup, Error> {
    let ownership = |config: &GuestConfig| ownership_of(record, vm, config);
    match finder.client().config(&vm.guest()).await {
        Ok(config) if ownership(&config).has_our_mark() => {
            return Ok(VmLookup::Found { host: vm.host.clone(), config });
        }
        Err(error) if error.kind() == ErrorKind::Unauthorized => return Err(error.into()),
        // The host may be down or removed, with the VM recovered elsewhere.
        _ => {}
    }
    let query = GuestQuery {
        uuid: vm.uuid,
        kind: Some(GuestKind::Qemu),
        cluster_id: Some(vm.proxmox_cluster.clone()),
        ..GuestQuery::default()
    };
    match finder.lookup_vm(vm.vmid, &query, |config| ownership(config) != Ownership::Another).await {
        Ok(Lookup::Absent(Absence::VmIdFree(_))) => Ok(VmLookup::VmIdFree),
        Ok(Lookup::Absent(Absence::VmIdReused(vmid))) => Ok(VmLookup::VmIdReused(finder.last_read(vmid))),
        Ok(Lookup::Found(found)) if found.guest.vmid != vm.vmid => {
            Ok(VmLookup::Moved(found.guest.reference()))
        }
        Ok(Lookup::Found(found)) => {
            // The planner needs the pending changes too.
            let config = finder.client().config(&found.guest.reference()).await?;
            if ownership(&config) == Ownership::Another {
                return Err(Error::VmIdReused(vm.vmid));
            }
            Ok(VmLookup::Found { host: found.guest.host, config })
        }
        Err(error) => {
            let unverified = UnverifiedVm { vmid: vm.vmid, cause: error.clone() };
            match error.kind() {
                ErrorKind::Forbidden => Ok(VmLookup::Forbidden(unverified)),
                ErrorKind::NoQuorum | ErrorKind::Unproven | ErrorKind::Ambiguous => Err(unverified.into()),
                _ => Err(error.into()),
            }
        }
    }
}

async fn is_member(proxmox: &Client, host: &str) -> pontoon_proxmox::Result<bool> {
    Ok(proxmox.cluster_status().await?.has_host(host))
}

async fn task(proxmox: &Client, upid: &Upid) -> Result<Option<TaskStatus>, Error> {
    match proxmox.task_status(upid).await {
        Ok(status) => Ok(Some(status)),
        // Its log has been rotated away, or it belongs to the token before this one.
        Err(error) if matches!(error.kind(), ErrorKind::UnknownTask | ErrorKind::Forbidden) => Ok(None),
        Err(error) if is_member(proxmox, upid.host()).await? => Err(error.into()),
        Err(_) => Ok(None),
    }
}

async fn running(proxmox: &Client, pending: &Pending) -> Result<Vec<Upid>, Error> {
    let (ours, mut tasks) = (proxmox.principal()?, Vec::new());
    let filter = TaskFilter { only_running: true, ..TaskFilter::default() };
    for host in proxmox.cluster_status().await?.hosts {
        // An upload's task runs on whichever host received it.
        if host.name == pending.host || (pending.operation == Operation::Upload && host.online) {
            let listed = proxmox.tasks(&host.name, &filter).await?;
            tasks.extend(listed.into_iter().map(|task| task.upid).filter(|upid| upid.user() == ours));
        }
    }
    Ok(tasks)
}

async fn volumes(proxmox: &Client, storage_ref: &StorageRef) -> pontoon_proxmox::Result<VolumeList> {
    let list = async |host: &str| {
        let volumes = proxmox.volumes(host, &storage_ref.storage, storage_ref.content).await?;
        Ok::<_, pontoon_proxmox::Error>(VolumeList { host: host.into(), volumes })
    };
    let nothing = VolumeList { host: storage_ref.host.clone(), volumes: Vec::new() };
    let error = match list(&storage_ref.host).await {
        Ok(listing) => return Ok(listing),
        Err(error)
            if error.message().contains(&format!("storage '{}' does not exist", storage_ref.storage)) =>
        {
            return Ok(nothing);
        }
        Err(error) => error,
    };
    let inventory = proxmox.inventory().await?;
    let mut elsewhere =
        inventory.storages.iter().filter(|it| it.name == storage_ref.storage && it.host != storage_ref.host);
    match elsewhere
        .find(|storage| storage.shared && storage.available && !inventory.is_offline(&storage.host))
    {
        Some(storage) => list(&storage.host).await,
        // A host that has been removed has taken its local volumes with it.
        None if !is_member(proxmox, &storage_ref.host).await? => Ok(nothing),
        None => Err(error),
    }
}
