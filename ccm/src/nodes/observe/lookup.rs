//! Matches a Node to its guest across all regions: by what was recorded and its providerID, then by its system
//! UUID, then by its name. Within one region, [`Finder`] decides.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, PoisonError},
};

use futures::{StreamExt, stream::FuturesUnordered};
use pontoon_proxmox::{
    Finder, Found, GuestKind, GuestQuery, Lookup, Match, Power, ProviderId, VmId, same_uuid,
};
use tokio::sync::Semaphore;
use uuid::Uuid;

use super::{
    guest::{GuestState, Instance, Interfaces, LookupError, LookupErrorKind},
    inventories::Inventories,
    node::ObservedNode,
    provided_ips::ProvidedIps,
};
use crate::config::AddressRules;

/// Well below the client's limit, so that a host that hangs cannot take every slot.
const LOOKUPS_PER_HOST: usize = 2;

/// Finds guests in the Proxmox clusters of all regions.
pub struct GuestLocator {
    finders: BTreeMap<String, Finder>,
    host_slots: Mutex<HashMap<(String, String), Arc<Semaphore>>>,
}

/// The inputs of one lookup.
pub struct LookupRequest<'a> {
    pub node: &'a ObservedNode,
    pub inventories: &'a Inventories,
    pub rules: &'a AddressRules,
    /// The system UUIDs of all Nodes, so that a VM with this Node's name is not taken from another Node.
    pub system_uuids: &'a [Uuid],
}

/// What one region says.
enum RegionResult {
    Found(Box<Found>),
    Absent(String),
    NoMatch,
}

impl GuestLocator {
    pub fn new(finders: BTreeMap<String, Finder>) -> Self {
        Self { finders, host_slots: Mutex::default() }
    }

    pub fn finders(&self) -> &BTreeMap<String, Finder> {
        &self.finders
    }

    pub async fn look_up(&self, request: &LookupRequest<'_>) -> GuestState {
        let slots = self.slots_of_host(request);
        let _slot = match &slots {
            Some(slots) => slots.acquire().await.ok(),
            None => None,
        };
        self.locate(request).await.unwrap_or_else(GuestState::Unknown)
    }

    fn slots_of_host(
        &self,
        LookupRequest { node, inventories, .. }: &LookupRequest<'_>,
    ) -> Option<Arc<Semaphore>> {
        let (region, vmid) = inventories.location(&node.identity)?;
        let host = inventories.inventory(region).ok()?.guest(vmid)?.host.clone();
        let mut slots = self.host_slots.lock().unwrap_or_else(PoisonError::into_inner);
        Some(
            slots
                .entry((region.into(), host))
                .or_insert_with(|| Semaphore::new(LOOKUPS_PER_HOST).into())
                .clone(),
        )
    }

    async fn locate(&self, request: &LookupRequest<'_>) -> Result<GuestState, LookupError> {
        let LookupRequest { node, inventories, .. } = *request;
        let locations = locations(node, inventories);
        let mut proof = None;
        let mut matches = Vec::new();
        let mut failure = None;
        for &(region, vmid) in &locations {
            match self.look_up_in_region(request, region, Some(vmid)).await {
                Ok(RegionResult::Found(found)) if found.by == Match::Uuid => {
                    return Ok(self.prefer_running_guest(request, region, *found).await);
                }
                Ok(RegionResult::Found(found)) => matches.push((region, *found)),
                Ok(RegionResult::Absent(text)) => proof = Some(text),
                Ok(RegionResult::NoMatch) => {}
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(()), Err)?;
        if let Some((region, found)) = at_most_one(matches, "VMID")? {
            check_container_identity(node, &found)?;
            return Ok(self.prefer_running_guest(request, region, found).await);
        }

        // A VM keeps its UUID when it moves to another cluster, so it is gone only if it is seen in none.
        // Like a dead host, a cluster that is down must not hold up the proof that another has given.
        let elsewhere =
            inventories.regions().filter(|region| locations.iter().all(|(location, _)| location != region));
        let elsewhere = elsewhere.filter(|region| proof.is_none() || !inventories.is_down(region));
        if let Some((region, found)) = self.search(request, elsewhere.collect()).await? {
            return Ok(self.with_interfaces(request, region, found).await);
        }
        if let Some(proof) = proof {
            check_recorded_uuid(node)?;
            return Ok(GuestState::Absent(proof));
        }
        if let Some((region, found)) = self.find_by_name(request).await? {
            return Ok(self.with_interfaces(request, region, found).await);
        }
        Err(no_match(node))
    }

    /// If the kubelet evidently runs in another guest, such as a rebuilt VM or a restored copy, that one is taken.
    async fn prefer_running_guest(
        &self,
        request: &LookupRequest<'_>,
        region: &str,
        found: Found,
    ) -> GuestState {
        let LookupRequest { node, inventories, .. } = *request;
        if node.runs_in_another_guest(&found.guest, &found.config) {
            let query = GuestQuery {
                uuid: node.identity.mismatched_uuid(&found.config).or(found.config.uuid()),
                kind: Some(found.guest.kind),
                mac: node.identity.mac().cloned(),
                name: Some(node.name.clone()),
                ..GuestQuery::default()
            };
            for (other_region, finder) in &self.finders {
                // A failure can be ignored, because the tracker keeps rechecking a Node that runs in another guest.
                if let Ok(inventory) = inventories.inventory(other_region)
                    && let Ok(Some(running)) = finder.find_running(inventory, &query).await
                {
                    return self.with_interfaces(request, other_region, running).await;
                }
            }
        }
        self.with_interfaces(request, region, found).await
    }

    /// The guest is found if any of the Node's UUIDs is, and absent only if all are.
    async fn look_up_in_region(
        &self,
        request: &LookupRequest<'_>,
        region: &str,
        vmid: Option<VmId>,
    ) -> Result<RegionResult, LookupError> {
        let LookupRequest { node, inventories, .. } = *request;
        let mut uuids: Vec<_> = node.identity.uuids().into_iter().map(Some).collect();
        let mac = node.identity.mac();
        if uuids.is_empty() && (vmid.is_some() || mac.is_some()) {
            uuids.push(None);
        }
        let kind = node.identity.record.as_ref().and_then(|record| record.kind);
        let mut result = Ok(RegionResult::NoMatch);
        for uuid in uuids {
            let query = GuestQuery {
                vmid,
                uuid,
                kind,
                mac: mac.cloned(),
                name: Some(node.name.clone()),
                cluster_id: None,
            };
            match self.finders[region]
                .lookup(inventories.inventory(region)?, &query)
                .await
                .map_err(LookupError::from)
            {
                // A failure to look for a likelier UUID must not move the Node to another guest.
                Ok(Lookup::Found(found)) if result.is_err() && vmid != Some(found.guest.vmid) => {}
                Ok(Lookup::Found(found)) => return Ok(RegionResult::Found(found)),
                Ok(Lookup::Absent(absence)) => {
                    result = result.and(Ok(RegionResult::Absent(format!("{absence} in region {region}"))));
                }
                Err(error) if error.kind == LookupErrorKind::NoMatch && vmid.is_none() => {}
                Err(error) => result = Err(error),
            }
        }
        result
    }

    /// Regions are asked concurrently, so one that is down does not delay a Node in another.
    async fn search<'a>(
        &self,
        request: &LookupRequest<'_>,
        regions: Vec<&'a str>,
    ) -> Result<Option<(&'a str, Found)>, LookupError> {
        let mut results = FuturesUnordered::new();
        for region in regions {
            results.push(async move { (region, self.look_up_in_region(request, region, None).await) });
        }
        let (mut stopped, mut failure) = (Vec::new(), None);
        while let Some((region, result)) = results.next().await {
            match result {
                // A migration between clusters leaves a stopped copy behind.
                Ok(RegionResult::Found(found)) if found.guest.power == Power::Stopped => {
                    stopped.push((region, *found))
                }
                Ok(RegionResult::Found(found)) => return Ok(Some((region, *found))),
                Ok(RegionResult::Absent(_) | RegionResult::NoMatch) => {}
                Err(error) => failure = Some(error),
            }
        }
        match at_most_one(stopped, "UUID")? {
            None => failure.map_or(Ok(None), Err),
            found => Ok(found),
        }
    }

    /// A name is weak evidence and a providerID never changes, so this is only for a Node that was never matched.
    async fn find_by_name<'a>(
        &'a self,
        request: &LookupRequest<'_>,
    ) -> Result<Option<(&'a str, Found)>, LookupError> {
        let LookupRequest { node, inventories, system_uuids, .. } = *request;
        if !may_match_by_name(node) {
            return Ok(None);
        }
        let mut matches = Vec::new();
        for (region, finder) in &self.finders {
            let found = finder.find_by_name(inventories.inventory(region)?, &node.name).await?;
            matches.extend(found.map(|found| (region.as_str(), found)));
        }
        let belongs_to_another_node = |uuid: Uuid| {
            let nodes = system_uuids.iter().filter(|other| **other == uuid).count();
            nodes > usize::from(node.identity.system_uuid == Some(uuid))
        };
        Ok(at_most_one(matches, "name")?.filter(|(_, found)| {
            found.guest.power != Power::Stopped && !found.config.uuid().is_some_and(belongs_to_another_node)
        }))
    }

    async fn with_interfaces(
        &self,
        request: &LookupRequest<'_>,
        region: &str,
        Found { guest, config, .. }: Found,
    ) -> GuestState {
        let can_report = guest.kind == GuestKind::Lxc || config.agent_enabled();
        let is_needed =
            ProvidedIps::of(request.node).is_ok_and(|provided| provided.needs_guest_addresses(request.rules));
        let interfaces = if !(can_report && is_needed) {
            Interfaces::NotAsked
        } else if guest.power == Power::Stopped {
            Interfaces::Unavailable("it is stopped".into())
        } else {
            let reported = self.finders[region].client().interfaces(&guest.reference()).await;
            match reported {
                Ok(interfaces) => Interfaces::Reported(interfaces),
                // The error advises granting that privilege, which would let the cluster run commands in any guest.
                Err(error) if error.message().contains("VM.Monitor") => Interfaces::NeedsMonitor,
                Err(error) => Interfaces::Unavailable(error.to_string()),
            }
        };
        GuestState::Found(Box::new(Instance { region: region.into(), guest, config, interfaces }))
    }
}

fn may_match_by_name(node: &ObservedNode) -> bool {
    node.uses_external_provider() && node.identity.provider_id == Ok(None) && node.identity.record.is_none()
}

/// Every place that the Node's VMID could mean. Older providerIDs name no region.
fn locations<'a>(node: &ObservedNode, inventories: &'a Inventories) -> Vec<(&'a str, VmId)> {
    let Some((named, vmid)) = node.identity.location() else { return Vec::new() };
    let mut regions: Vec<_> =
        inventories.regions().filter(|region| named.is_none_or(|named| named == *region)).collect();
    if let (None, Some(ProviderId::Host { host, .. })) = (named, node.identity.provider_id()) {
        let lacks_host = |region: &&str| {
            inventories.inventory(region).is_ok_and(|inventory| inventory.host(host).is_none())
        };
        if !regions.iter().all(lacks_host) {
            regions.retain(|region| !lacks_host(region));
        }
    }
    regions.into_iter().map(|region| (region, vmid)).collect()
}

/// A container has no UUID. One with neither the recorded MAC address nor the Node's name may have merely inherited
/// the VMID. That proves no absence either, since both can be edited.
fn check_container_identity(node: &ObservedNode, found: &Found) -> Result<(), LookupError> {
    let recorded_mac = node.identity.mac();
    let has_mac =
        recorded_mac.is_some() && found.config.nics().iter().any(|nic| nic.mac.as_ref() == recorded_mac);
    let short = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
    if found.guest.kind == GuestKind::Qemu
        || has_mac
        || found.config.name().and_then(short) == short(&node.name)
    {
        return Ok(());
    }
    let message = format!(
        "container {} has neither the Node's name nor its MAC address, so it is probably another one; \
         if the Node's guest is gone, run: kubectl delete node {}",
        found.guest.vmid, node.name
    );
    Err(LookupError::new(LookupErrorKind::Permanent, message))
}

/// A VM that was matched by name, against the kubelet's UUID, may never have been the Node's, so its absence
/// proves nothing.
fn check_recorded_uuid(node: &ObservedNode) -> Result<(), LookupError> {
    match (node.identity.record.as_ref().and_then(|record| record.uuid), node.identity.system_uuid) {
        (Some(recorded), Some(own)) if !same_uuid(recorded, own) => {
            let message = format!(
                "the VM with the UUID {recorded} is gone, but the kubelet reports {own}, so it may run in another; \
                 if the Node's guest is gone, run: kubectl delete node {}",
                node.name
            );
            Err(LookupError::new(LookupErrorKind::Permanent, message))
        }
        _ => Ok(()),
    }
}

fn at_most_one<'a>(
    mut matches: Vec<(&'a str, Found)>,
    shared: &str,
) -> Result<Option<(&'a str, Found)>, LookupError> {
    if matches.len() <= 1 {
        return Ok(matches.pop());
    }
    let mut places: Vec<_> =
        matches.iter().map(|(region, found)| format!("{region}/{}", found.guest.vmid)).collect();
    places.sort();
    let message = format!(
        "guests {} all have the Node's {shared}; nothing else tells them apart",
        places.join(" and ")
    );
    Err(LookupError::new(LookupErrorKind::Permanent, message))
}

fn no_match(node: &ObservedNode) -> LookupError {
    let identity = &node.identity;
    let mut criteria: Vec<_> = identity.uuids().iter().map(|uuid| format!("has the UUID {uuid}")).collect();
    if may_match_by_name(node) {
        criteria.push(format!("runs under the name {}", node.name));
    }
    let searched = if criteria.is_empty() {
        "the Node reports no system UUID to search for".into()
    } else {
        format!(
            "no guest that the token may read (VM.Audit) {}; check that its guest is in the token's resource pool",
            criteria.join(" or ")
        )
    };
    let message = match (&identity.provider_id, identity.location()) {
        (_, Some((Some(region), _))) => {
            format!("its region {region} is not in the cloud config, and {searched}")
        }
        (Err(invalid), _) => format!("{invalid}, and {searched}"),
        _ => searched,
    };
    LookupError::new(LookupErrorKind::NoMatch, message)
}
