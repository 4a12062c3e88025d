//! Fetches what the planner asks for.

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, ResourceExt};
use pontoon_proxmox::{
    Client, ClusterStatus, ErrorKind, GuestConfig, GuestKind, TaskFilter, TaskStatus, Upid,
};

use super::facts::{ClaimState, Holder, Listing, Look, Shelf};
use super::plan::{Identity, identify};
use super::record::{Operation, Pending, Record, Vm};
use super::{Pass, Reason};
use crate::api::upstream::{Claim, ClaimedAddress, is_deleting};
use crate::context::Error;
use crate::site::{is_same_site, site};

impl Pass<'_> {
    pub(super) async fn observe(&mut self, look: Look) -> Result<(), Error> {
        match look {
            Look::Claim(name) => {
                let state = self.claim(&name).await?;
                self.seen.claims.insert(name, state);
            }
            Look::NamespaceDeleting => {
                let namespaces: Api<Namespace> = Api::all(self.context.client.clone());
                let namespace = namespaces.get(&self.object.namespace().unwrap_or_default()).await?;
                self.seen.namespace_deleting = Some(is_deleting(&namespace));
            }
            look => {
                let proxmox = self.proxmox().await?;
                self.observe_proxmox(&proxmox, look).await?;
            }
        }
        Ok(())
    }

    async fn observe_proxmox(&mut self, proxmox: &Client, look: Look) -> Result<(), Error> {
        let (seen, record) = (&mut self.seen, &self.record);
        let text = |error: pontoon_proxmox::Error| error.to_string();
        match (look, &record.vm, &record.pending) {
            (Look::Site, ..) => seen.site = Some(proxmox.cluster_status().await?),
            (Look::Inventory, ..) => seen.inventory = Some(proxmox.inventory().await?),
            (Look::NextVmId, ..) => seen.next_vmid = Some(proxmox.next_vmid().await?),
            (Look::VmIdFree(vmid), ..) => _ = seen.free_vmids.insert(vmid, proxmox.is_vmid_free(vmid).await?),
            (Look::Template(guest), ..) => {
                _ = seen.templates.insert(guest.vmid, proxmox.config(&guest).await.map_err(text))
            }
            (Look::Power(guest), ..) => seen.power = Some(proxmox.status(&guest).await?),
            (Look::Interfaces(guest), ..) => {
                seen.interfaces = Some(proxmox.interfaces(&guest).await.map_err(text))
            }
            (Look::Task(upid), ..) => seen.task = Some(task(proxmox, &upid).await?),
            (Look::Bridges(host), ..) => {
                let bridges = proxmox.bridges(&host).await.map_err(text);
                seen.bridges
                    .insert(host, bridges.map(|all| all.into_iter().map(|bridge| bridge.name).collect()));
            }
            (Look::Volumes(shelf), vm, _) => {
                let listing = volumes(proxmox, &shelf).await.map_err(text);
                // A volume is a leftover only if its VMID was still free after it had been listed.
                let mut listed = listing.iter().flat_map(|listing| &listing.volumes);
                if vm.as_ref().is_some_and(|vm| listed.any(|volume| volume.owner == Some(vm.vmid))) {
                    seen.holder = None;
                }
                seen.shelves.insert(shelf, listing);
            }
            (Look::Vm, Some(vm), _) => seen.holder = Some(holder(proxmox, record, vm).await?),
            (Look::RunningTasks, _, Some(pending)) => {
                seen.running_tasks = Some(running(proxmox, pending).await?)
            }
            (look, ..) => {
                return Err(Error::Other(Reason::RecordUnusable, format!("nothing to answer {look:?} with")));
            }
        }
        Ok(())
    }

    async fn claim(&self, name: &str) -> Result<ClaimState, Error> {
        let claim = self.context.api::<Claim>(&self.object).get_opt(name).await?;
        // A claim that is being deleted is its IPAM provider's affair.
        let Some(claim) = claim.filter(|claim| !is_deleting(claim)) else { return Ok(ClaimState::Missing) };
        let status = claim.status.unwrap_or_default();
        if let Some(reference) = status.address_ref.filter(|reference| !reference.name.is_empty())
            && let Some(address) =
                self.context.api::<ClaimedAddress>(&self.object).get_opt(&reference.name).await?
        {
            return Ok(ClaimState::Bound(address.spec));
        }
        let refusal = status.conditions.into_iter().find(|it| it.kind == "Ready" && it.status == "False");
        Ok(ClaimState::Waiting(refusal.map(|it| format!("{} {}", it.reason, it.message).trim().into())))
    }
}

/// Looks where the VM last was, then where the cluster lists it. Any answer but our own VM needs
/// authority: a host that has been cut off may still show whoever had the VMID before us.
pub(super) async fn holder(proxmox: &Client, record: &Record, vm: &Vm) -> Result<Holder, Error> {
    let is_ours = |config: &GuestConfig| identify(record, vm, config) == Identity::Ours;
    match proxmox.config(&vm.guest()).await {
        Ok(config) if is_ours(&config) => return Ok(Holder::Vm { host: vm.host.clone(), config }),
        Err(error) if error.kind() == ErrorKind::Unauthorized => return Err(error.into()),
        // The host may be down or removed, with the VM recovered elsewhere.
        _ => {}
    }
    // Quorum and what follows must be the word of one and the same host.
    let witness = proxmox.pinned();
    let status = witness.cluster_status().await?;
    let authority = authority(&status, vm);
    let holder = match witness.inventory().await?.guest(vm.vmid) {
        Some(guest) if guest.kind == GuestKind::Lxc => Holder::Container,
        Some(guest) if status.hosts.iter().all(|member| member.name != guest.host) => {
            let (vmid, host) = (vm.vmid, &guest.host);
            let message = format!(
                "VM {vmid} is listed on {host}, which has left the cluster: remove \
                 /etc/pve/nodes/{host}/qemu-server/{vmid}.conf, or move it to another host's folder"
            );
            return Err(Error::Other(Reason::VMUnverified, message));
        }
        Some(guest) => {
            Holder::Vm { host: guest.host.clone(), config: witness.config(&guest.reference()).await? }
        }
        None if witness.is_vmid_free(vm.vmid).await? => Holder::Nobody,
        None => Holder::Hidden,
    };
    match &holder {
        Holder::Vm { config, .. } if is_ours(config) => Ok(holder),
        _ => authority.map(|()| holder),
    }
}

/// Whether the answering host can speak for the cluster that the VM was made in.
fn authority(status: &ClusterStatus, vm: &Vm) -> Result<(), Error> {
    let doubt = if !status.authoritative {
        "the Proxmox cluster has no quorum".to_owned()
    } else if !is_same_site(&vm.site, status) {
        format!("it was made in {}, and the credentials now lead to {}", vm.site, site(status))
    } else {
        return Ok(());
    };
    Err(Error::Other(Reason::VMUnverified, format!("cannot tell whether VM {} exists: {doubt}", vm.vmid)))
}

async fn is_member(proxmox: &Client, host: &str) -> pontoon_proxmox::Result<bool> {
    Ok(proxmox.cluster_status().await?.hosts.iter().any(|member| member.name == host))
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

async fn volumes(proxmox: &Client, shelf: &Shelf) -> pontoon_proxmox::Result<Listing> {
    let list = async |host: &str| {
        let volumes = proxmox.volumes(host, &shelf.storage, shelf.content).await?;
        Ok::<_, pontoon_proxmox::Error>(Listing { host: host.into(), volumes })
    };
    let nothing = Listing { host: shelf.host.clone(), volumes: Vec::new() };
    let error = match list(&shelf.host).await {
        Ok(listing) => return Ok(listing),
        Err(error) if error.message().contains(&format!("storage '{}' does not exist", shelf.storage)) => {
            return Ok(nothing);
        }
        Err(error) => error,
    };
    let inventory = proxmox.inventory().await?;
    let mut elsewhere =
        inventory.storages.iter().filter(|it| it.name == shelf.storage && it.host != shelf.host);
    match elsewhere
        .find(|storage| storage.shared && storage.available && !inventory.is_offline(&storage.host))
    {
        Some(storage) => list(&storage.host).await,
        // A host that has been removed has taken its local volumes with it.
        None if inventory.host(&shelf.host).is_none() && !inventory.hosts.is_empty() => Ok(nothing),
        None => Err(error),
    }
}
