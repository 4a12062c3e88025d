//! What to change on one Node, and what to warn of. Deletions are decided by the roster, which sees all Nodes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeAddress, Taint};
use pontoon_proxmox::{GuestKind, Power, ProviderId};

use super::{
    Settings,
    addresses::{self, Provided},
    facts::NodeFacts,
    names::{self, StandardLabel},
    survey::Survey,
    verdict::{Cause, Doubt, Instance, Interfaces, Verdict},
};
use crate::config::ProviderIdForm;

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub changes: Changes,
    pub warnings: Vec<Notice>,
}

/// Only what differs from the Node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Changes {
    pub labels: BTreeMap<&'static str, String>,
    /// `None` removes one.
    pub annotations: BTreeMap<&'static str, Option<String>>,
    pub provider_id: Option<ProviderId>,
    pub taints: Option<Vec<Taint>>,
    pub addresses: Option<Vec<NodeAddress>>,
    /// Normal Events, for when the changes have been made.
    pub news: Vec<Notice>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub reason: &'static str,
    pub message: String,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        !self.touches_object() && self.addresses.is_none()
    }

    /// Whether anything but the status changes.
    pub fn touches_object(&self) -> bool {
        !self.labels.is_empty()
            || !self.annotations.is_empty()
            || self.provider_id.is_some()
            || self.taints.is_some()
    }
}

pub fn plan(node: &NodeFacts, verdict: Option<&Verdict>, survey: &Survey, settings: &Settings) -> Plan {
    let mut planner = Planner { node, survey, settings, taints: node.taints.clone(), plan: Plan::default() };
    if settings.lifecycle && node.is_ready {
        planner.taints.retain(|taint| taint.key != names::SHUTDOWN_TAINT);
    }
    if settings.initialize && !node.defers_to_cloud() {
        planner.warn_of_kubelet();
    }
    match verdict {
        Some(Verdict::Found(instance)) => planner.follow(instance),
        Some(Verdict::Absent(proof)) if node.is_ready => planner.warn(
            "InstanceNotFound",
            format!("The Node is Ready, but its guest is gone: {proof}. It will be deleted if it stops being Ready."),
        ),
        Some(Verdict::Unknown(doubt)) => planner.warn_of_doubt(doubt),
        Some(Verdict::Absent(_)) | None => {}
    }
    planner.plan.changes.taints = (planner.taints != node.taints).then_some(planner.taints);
    planner.plan
}

struct Planner<'a> {
    node: &'a NodeFacts,
    survey: &'a Survey,
    settings: &'a Settings,
    taints: Vec<Taint>,
    plan: Plan,
}

impl Planner<'_> {
    fn follow(&mut self, instance: &Instance) {
        let node = self.node;
        let provided = match Provided::of(node) {
            Ok(provided) => Some(provided),
            Err(message) => {
                self.warn("InvalidNodeIP", message);
                None
            }
        };
        self.record(instance);
        self.warn_of_mismatch(instance);
        if self.settings.lifecycle && !node.is_ready && instance.guest.power == Power::Stopped {
            self.mark_stopped(instance);
        }
        if !self.settings.initialize || (provided.is_none() && node.is_uninitialized()) {
            return;
        }
        self.place(instance);
        if node.defers_to_cloud() {
            self.initialize(instance);
        }
        if let Some(provided) = provided {
            self.address(instance, &provided);
        }
    }

    fn record(&mut self, instance: &Instance) {
        let guest = &instance.guest;
        self.annotate(names::RECORDED_REGION, Some(instance.region.clone()));
        self.annotate(names::RECORDED_GUEST, Some(format!("{}/{}", guest.kind.as_str(), guest.vmid)));
        self.annotate(names::RECORDED_UUID, instance.config.uuid().map(|uuid| uuid.to_string()));
        self.annotate(names::RECORDED_MAC, instance.container_mac());
    }

    fn mark_stopped(&mut self, instance: &Instance) {
        if !self.node.has_taint(names::SHUTDOWN_TAINT) {
            self.taints.push(Taint {
                key: names::SHUTDOWN_TAINT.into(),
                effect: "NoSchedule".into(),
                ..Taint::default()
            });
            self.announce(
                "InstanceStopped",
                format!("Tainted the Node, since {} is stopped.", instance.describe()),
            );
        }
    }

    /// A region or zone that names no cluster or host is somebody's choice. Volumes may be bound to it, so it stays.
    fn place(&mut self, instance: &Instance) {
        let (node, survey, host) = (self.node, self.survey, &instance.guest.host);
        let chosen = |label| node.standard_label(label).filter(|_| !node.is_uninitialized());
        let last_host = node.labels.get(names::CSI_HOST).map(String::as_str);
        let last_region = node.annotations.get(names::RECORDED_REGION).map(String::as_str);
        let was_ours = |region: &str| survey.has_region(region) || last_region == Some(region);

        let region = chosen(names::REGION).filter(|region| !was_ours(region)).unwrap_or(&instance.region);
        let zone = chosen(names::ZONE)
            .filter(|zone| last_host != Some(zone) && !survey.has_host(zone))
            .unwrap_or(host);
        self.standard_label(names::REGION, region);
        self.standard_label(names::ZONE, zone);
        self.label(names::CSI_REGION, region);
        self.label(names::CSI_ZONE, host);
        self.label(names::CSI_HOST, host);
        self.annotate(names::CSI_VMID, Some(instance.guest.vmid.to_string()));
        if let Some(last_host) = last_host.filter(|last_host| last_host != host) {
            self.announce(
                "InstanceMigrated",
                format!("The Node's guest has moved from {last_host} to {host}."),
            );
        }
    }

    fn initialize(&mut self, instance: &Instance) {
        let node = self.node;
        let kept_type = node.standard_label(names::INSTANCE_TYPE).filter(|_| !node.is_uninitialized());
        self.standard_label(
            names::INSTANCE_TYPE,
            &kept_type.map_or_else(|| instance.instance_type(), String::from),
        );
        if node.identity.provider_id == Ok(None) {
            self.plan.changes.provider_id =
                Some(match (self.settings.nodes.provider_id, instance.config.uuid()) {
                    (ProviderIdForm::Uuid, Some(uuid)) => ProviderId::Uuid(uuid),
                    _ => ProviderId::Region { region: instance.region.clone(), vmid: instance.guest.vmid },
                });
        }
        if node.is_uninitialized() {
            self.taints.retain(|taint| taint.key != names::UNINITIALIZED_TAINT);
            self.announce("Synced", format!("Node synced successfully: it is {}.", instance.describe()));
        }
    }

    fn address(&mut self, instance: &Instance, provided: &Provided) {
        let node = self.node;
        // Such a kubelet writes its own addresses, and would undo ours.
        if !node.defers_to_cloud() && addresses::ips(&node.addresses).next().is_some() {
            return;
        }
        let desired = addresses::desired(node, provided, instance, &self.settings.nodes.addresses);
        if addresses::ips(&desired).next().is_none() && instance.guest.power != Power::Stopped {
            let why = match (&instance.interfaces, instance.guest.kind) {
                (Interfaces::Unavailable(error), _) => error.as_str(),
                (Interfaces::NeedsMonitor, _) => {
                    "on Proxmox 8 a token that only reads cannot ask the guest agent"
                }
                (Interfaces::NotAsked, GuestKind::Qemu) => {
                    "it has no static ipconfig, and its guest agent is not enabled"
                }
                _ => "its NICs have none that may be published",
            };
            let remedy = match instance.interfaces {
                Interfaces::NeedsMonitor => "Give the guest a static address, or give the kubelet --node-ip.",
                _ => "Run the guest agent, give the guest a static address, or give the kubelet --node-ip.",
            };
            self.warn(
                "NoAddress",
                format!("No address is known for {}: {why}. {remedy}", instance.describe()),
            );
        }
        self.plan.changes.addresses = (desired != node.addresses).then_some(desired);
    }

    fn warn_of_mismatch(&mut self, instance: &Instance) {
        let (node, guest) = (self.node, instance.describe());
        let is_other_region = |region: &str| region != instance.region && self.survey.has_region(region);
        let names_another = |id: &&ProviderId| {
            id.uuid().is_some_and(|uuid| instance.config.uuid().is_some() && !instance.config.bears(uuid))
                || id.vmid().is_some_and(|vmid| vmid != instance.guest.vmid)
                || id.region().is_some_and(is_other_region)
        };
        let fault = if let Some(uuid) = node.identity.contradiction(&instance.config) {
            format!(
                "The Node is matched to {guest}, which lacks the kubelet's UUID {uuid}, so it will not be deleted \
                 with that VM. If it runs in another VM, give the token VM.Audit there"
            )
        } else if let Some(id) = node.identity.provider_id().filter(names_another) {
            format!("The Node runs in {guest}, but its providerID {id} names another guest and cannot change")
        } else {
            return;
        };
        let remedy =
            format!("To register it anew, run: kubectl delete node {}, and restart its kubelet.", node.name);
        self.warn("InstanceMismatch", format!("{fault}. {remedy}"));
    }

    fn warn_of_kubelet(&mut self) {
        let message = format!(
            "The kubelet seems to run without --cloud-provider=external, so the Node is not initialized. \
             Add that flag, then run: kubectl taint node {0} {1}=true:NoSchedule. \
             If this is no Proxmox guest, run: kubectl label node {0} {2}=false",
            self.node.name,
            names::UNINITIALIZED_TAINT,
            names::MANAGED,
        );
        self.warn("KubeletNotExternal", message);
    }

    fn warn_of_doubt(&mut self, Doubt { cause, message }: &Doubt) {
        let node = self.node;
        let consequence = match cause {
            Cause::Awaited => return,
            _ if node.is_uninitialized() => "The Node cannot be initialized",
            _ if !node.is_ready => "The Node is kept, since its guest is not proven gone",
            Cause::Fault | Cause::NoMatch => "The Node's guest cannot be looked up",
            // One line in the log says that for all healthy Nodes.
            Cause::Outage => return,
        };
        if *cause == Cause::NoMatch {
            let remedy = format!(
                "If this is no Proxmox guest, run: kubectl label node {} {}=false",
                node.name,
                names::MANAGED
            );
            self.warn("InstanceNotFound", format!("{consequence}: {message}. {remedy}"));
        } else {
            self.warn("InstanceLookupFailed", format!("{consequence}: {message}"));
        }
    }

    fn standard_label(&mut self, label: StandardLabel, value: &str) {
        self.label(label.stable, value);
        if self.node.is_uninitialized() || self.node.labels.contains_key(label.beta) {
            self.label(label.beta, value);
        }
    }

    fn label(&mut self, key: &'static str, value: &str) {
        if self.node.labels.get(key).map(String::as_str) != Some(value) {
            self.plan.changes.labels.insert(key, value.into());
        }
    }

    fn annotate(&mut self, key: &'static str, value: Option<String>) {
        if self.node.annotations.get(key) != value.as_ref() {
            self.plan.changes.annotations.insert(key, value);
        }
    }

    fn announce(&mut self, reason: &'static str, message: String) {
        self.plan.changes.news.push(Notice { reason, message });
    }

    fn warn(&mut self, reason: &'static str, message: String) {
        self.plan.warnings.push(Notice { reason, message });
    }
}
