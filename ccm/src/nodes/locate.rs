//! Matches a Node to its guest across all regions: by what was recorded and its providerID, then by its system
//! UUID, then by its name. Within one region, [`Finder`] decides.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, PoisonError},
};

use futures::{StreamExt, stream::FuturesUnordered};
use pontoon_proxmox::{Finder, Found, GuestKind, Lookup, Match, Power, ProviderId, Query, VmId, same_uuid};
use tokio::sync::Semaphore;
use uuid::Uuid;

use super::{
    addresses::Provided,
    facts::NodeFacts,
    survey::Survey,
    verdict::{Cause, Doubt, Instance, Interfaces, Verdict},
};
use crate::config::AddressRules;

/// Well below the client's limit, so that a host that hangs cannot take every slot.
const LOOKUPS_PER_HOST: usize = 2;

/// Every region's Proxmox.
pub struct Cloud {
    finders: BTreeMap<String, Finder>,
    host_slots: Mutex<HashMap<(String, String), Arc<Semaphore>>>,
}

/// One lookup.
pub struct Inquiry<'a> {
    pub node: &'a NodeFacts,
    pub survey: &'a Survey,
    pub rules: &'a AddressRules,
    /// Every Node's system UUID, this one's too. Another Node's VM cannot be this Node's by name.
    pub claimed: &'a [Uuid],
}

/// What one region says.
enum Answer {
    Found(Box<Found>),
    Absent(String),
    NoMatch,
}

impl Cloud {
    pub fn new(finders: BTreeMap<String, Finder>) -> Self {
        Self { finders, host_slots: Mutex::default() }
    }

    pub fn finders(&self) -> &BTreeMap<String, Finder> {
        &self.finders
    }

    pub async fn judge(&self, inquiry: &Inquiry<'_>) -> Verdict {
        let slots = self.slots_of_host(inquiry);
        let _slot = match &slots {
            Some(slots) => slots.acquire().await.ok(),
            None => None,
        };
        self.locate(inquiry).await.unwrap_or_else(Verdict::Unknown)
    }

    fn slots_of_host(&self, Inquiry { node, survey, .. }: &Inquiry<'_>) -> Option<Arc<Semaphore>> {
        let (region, vmid) = survey.home(&node.identity)?;
        let host = survey.inventory(region).ok()?.guest(vmid)?.host.clone();
        let mut slots = self.host_slots.lock().unwrap_or_else(PoisonError::into_inner);
        Some(
            slots
                .entry((region.into(), host))
                .or_insert_with(|| Semaphore::new(LOOKUPS_PER_HOST).into())
                .clone(),
        )
    }

    async fn locate(&self, inquiry: &Inquiry<'_>) -> Result<Verdict, Doubt> {
        let Inquiry { node, survey, .. } = *inquiry;
        let homes = homes(node, survey);
        let mut proof = None;
        let mut matches = Vec::new();
        let mut doubt = None;
        for &(region, vmid) in &homes {
            match self.ask(inquiry, region, Some(vmid)).await {
                Ok(Answer::Found(found)) if found.by == Match::Uuid => {
                    return Ok(self.settle(inquiry, region, *found).await);
                }
                Ok(Answer::Found(found)) => matches.push((region, *found)),
                Ok(Answer::Absent(words)) => proof = Some(words),
                Ok(Answer::NoMatch) => {}
                Err(error) => doubt = Some(error),
            }
        }
        doubt.map_or(Ok(()), Err)?;
        if let Some((region, found)) = only(matches, "VMID")? {
            vouch_for_container(node, &found)?;
            return Ok(self.settle(inquiry, region, found).await);
        }

        // A VM keeps its UUID when it moves to another cluster, so it is gone only if it is seen in none.
        // Like a dead host, a cluster that is down must not hold up the proof that another has given.
        let elsewhere = survey.regions().filter(|region| homes.iter().all(|(home, _)| home != region));
        let elsewhere = elsewhere.filter(|region| proof.is_none() || !survey.is_down(region));
        if let Some((region, found)) = self.search(inquiry, elsewhere.collect()).await? {
            return Ok(self.describe(inquiry, region, found).await);
        }
        if let Some(proof) = proof {
            vouch_for_record(node)?;
            return Ok(Verdict::Absent(proof));
        }
        if let Some((region, found)) = self.find_by_name(inquiry).await? {
            return Ok(self.describe(inquiry, region, found).await);
        }
        Err(no_match(node))
    }

    /// The recorded guest yields to one that the kubelet evidently runs in: a rebuilt VM, or a restored twin.
    async fn settle(&self, inquiry: &Inquiry<'_>, region: &str, found: Found) -> Verdict {
        let Inquiry { node, survey, .. } = *inquiry;
        if node.disowns(&found.guest, &found.config) {
            let query = Query {
                uuid: node.identity.contradiction(&found.config).or(found.config.uuid()),
                kind: Some(found.guest.kind),
                mac: node.identity.mac().cloned(),
                name: Some(node.name.clone()),
                ..Query::default()
            };
            for (other_region, finder) in &self.finders {
                // After a failure the roster asks again, since the Node still disowns its guest.
                if let Ok(inventory) = survey.inventory(other_region)
                    && let Ok(Some(running)) = finder.find_running(inventory, &query).await
                {
                    return self.describe(inquiry, other_region, running).await;
                }
            }
        }
        self.describe(inquiry, region, found).await
    }

    /// The guest is found if any of the Node's UUIDs is, and absent only if all are.
    async fn ask(&self, inquiry: &Inquiry<'_>, region: &str, vmid: Option<VmId>) -> Result<Answer, Doubt> {
        let Inquiry { node, survey, .. } = *inquiry;
        let mut uuids: Vec<_> = node.identity.uuids().into_iter().map(Some).collect();
        let mac = node.identity.mac();
        if uuids.is_empty() && (vmid.is_some() || mac.is_some()) {
            uuids.push(None);
        }
        let kind = node.identity.record.as_ref().and_then(|record| record.kind);
        let mut answer = Ok(Answer::NoMatch);
        for uuid in uuids {
            let query =
                Query { vmid, uuid, kind, mac: mac.cloned(), name: Some(node.name.clone()), site: None };
            match self.finders[region].lookup(survey.inventory(region)?, &query).await.map_err(Doubt::from) {
                // A failure to look for a likelier UUID must not move the Node to another guest.
                Ok(Lookup::Found(found)) if answer.is_err() && vmid != Some(found.guest.vmid) => {}
                Ok(Lookup::Found(found)) => return Ok(Answer::Found(found)),
                Ok(Lookup::Absent(absence)) => {
                    answer = answer.and(Ok(Answer::Absent(format!("{absence} in region {region}"))));
                }
                Err(doubt) if doubt.cause == Cause::NoMatch && vmid.is_none() => {}
                Err(doubt) => answer = Err(doubt),
            }
        }
        answer
    }

    /// Regions are asked side by side, so one that is down does not delay a Node in another.
    async fn search<'a>(
        &self,
        inquiry: &Inquiry<'_>,
        regions: Vec<&'a str>,
    ) -> Result<Option<(&'a str, Found)>, Doubt> {
        let mut answers = FuturesUnordered::new();
        for region in regions {
            answers.push(async move { (region, self.ask(inquiry, region, None).await) });
        }
        let (mut stopped, mut doubt) = (Vec::new(), None);
        while let Some((region, answer)) = answers.next().await {
            match answer {
                // A migration between clusters leaves a stopped twin behind.
                Ok(Answer::Found(found)) if found.guest.power == Power::Stopped => {
                    stopped.push((region, *found))
                }
                Ok(Answer::Found(found)) => return Ok(Some((region, *found))),
                Ok(Answer::Absent(_) | Answer::NoMatch) => {}
                Err(error) => doubt = Some(error),
            }
        }
        match only(stopped, "UUID")? {
            None => doubt.map_or(Ok(None), Err),
            found => Ok(found),
        }
    }

    /// Only for a Node that waits for us and was never matched, since the providerID that follows is for ever.
    async fn find_by_name<'a>(&'a self, inquiry: &Inquiry<'_>) -> Result<Option<(&'a str, Found)>, Doubt> {
        let Inquiry { node, survey, claimed, .. } = *inquiry;
        if !may_match_by_name(node) {
            return Ok(None);
        }
        let mut matches = Vec::new();
        for (region, finder) in &self.finders {
            let found = finder.find_by_name(survey.inventory(region)?, &node.name).await?;
            matches.extend(found.map(|found| (region.as_str(), found)));
        }
        let is_anothers = |uuid: Uuid| {
            let claims = claimed.iter().filter(|claim| **claim == uuid).count();
            claims > usize::from(node.identity.system_uuid == Some(uuid))
        };
        Ok(only(matches, "name")?.filter(|(_, found)| {
            found.guest.power != Power::Stopped && !found.config.uuid().is_some_and(is_anothers)
        }))
    }

    async fn describe(
        &self,
        inquiry: &Inquiry<'_>,
        region: &str,
        Found { guest, config, .. }: Found,
    ) -> Verdict {
        let can_tell = guest.kind == GuestKind::Lxc || config.agent_enabled();
        let matters = Provided::of(inquiry.node).is_ok_and(|provided| provided.leaves_room(inquiry.rules));
        let interfaces = if !(can_tell && matters) {
            Interfaces::NotAsked
        } else if guest.power == Power::Stopped {
            Interfaces::Unavailable("it is stopped".into())
        } else {
            let reported = self.finders[region].client().interfaces(&guest.reference()).await;
            match reported {
                Ok(interfaces) => Interfaces::Reported(interfaces),
                // The usual remedy, to grant it, would let the cluster run commands in any guest.
                Err(error) if error.message().contains("VM.Monitor") => Interfaces::NeedsMonitor,
                Err(error) => Interfaces::Unavailable(error.to_string()),
            }
        };
        Verdict::Found(Box::new(Instance { region: region.into(), guest, config, interfaces }))
    }
}

fn may_match_by_name(node: &NodeFacts) -> bool {
    node.defers_to_cloud() && node.identity.provider_id == Ok(None) && node.identity.record.is_none()
}

/// Every place that the Node's VMID could mean. Older providerIDs name no region.
fn homes<'a>(node: &NodeFacts, survey: &'a Survey) -> Vec<(&'a str, VmId)> {
    let Some((named, vmid)) = node.identity.home() else { return Vec::new() };
    let mut regions: Vec<_> =
        survey.regions().filter(|region| named.is_none_or(|named| named == *region)).collect();
    if let (None, Some(ProviderId::Host { host, .. })) = (named, node.identity.provider_id()) {
        let lacks_host =
            |region: &&str| survey.inventory(region).is_ok_and(|inventory| inventory.host(host).is_none());
        if !regions.iter().all(lacks_host) {
            regions.retain(|region| !lacks_host(region));
        }
    }
    regions.into_iter().map(|region| (region, vmid)).collect()
}

/// A container has no UUID. One with neither the recorded MAC address nor the Node's name may have merely inherited
/// the VMID. That proves no absence either, since both can be edited.
fn vouch_for_container(node: &NodeFacts, found: &Found) -> Result<(), Doubt> {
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
    Err(Doubt::new(Cause::Fault, message))
}

/// A VM that was matched by name, against the kubelet's UUID, may never have been the Node's. Its end proves nothing.
fn vouch_for_record(node: &NodeFacts) -> Result<(), Doubt> {
    match (node.identity.record.as_ref().and_then(|record| record.uuid), node.identity.system_uuid) {
        (Some(recorded), Some(own)) if !same_uuid(recorded, own) => {
            let message = format!(
                "the VM with the UUID {recorded} is gone, but the kubelet reports {own}, so it may run in another; \
                 if the Node's guest is gone, run: kubectl delete node {}",
                node.name
            );
            Err(Doubt::new(Cause::Fault, message))
        }
        _ => Ok(()),
    }
}

fn only<'a>(mut matches: Vec<(&'a str, Found)>, shared: &str) -> Result<Option<(&'a str, Found)>, Doubt> {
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
    Err(Doubt::new(Cause::Fault, message))
}

fn no_match(node: &NodeFacts) -> Doubt {
    let identity = &node.identity;
    let mut clues: Vec<_> = identity.uuids().iter().map(|uuid| format!("has the UUID {uuid}")).collect();
    if may_match_by_name(node) {
        clues.push(format!("runs under the name {}", node.name));
    }
    let searched = if clues.is_empty() {
        "the Node reports no system UUID to search for".into()
    } else {
        format!("no guest that the token may read (VM.Audit) {}", clues.join(" or "))
    };
    let message = match (&identity.provider_id, identity.home()) {
        (_, Some((Some(region), _))) => {
            format!("its region {region} is not in the cloud config, and {searched}")
        }
        (Err(invalid), _) => format!("{invalid}, and {searched}"),
        _ => searched,
    };
    Doubt::new(Cause::NoMatch, message)
}
