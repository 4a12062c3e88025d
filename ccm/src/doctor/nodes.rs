//! The Nodes: whether their kubelets leave them to a CCM, and whether their guests can be seen.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use pontoon_manager::{
    connect, describe,
    doctor::{Report, with_timeout},
};
use pontoon_proxmox::{
    Guest, GuestKind, VmId,
    doctor::{Finding, HostNetworks, NicAttachment, ProxmoxCluster, RequiredPrivileges},
};

use super::add_findings;
use crate::nodes::ObservedNode;

const MAX_NAMES: usize = 8;

pub async fn check(report: &mut Report, kubeconfig: Option<&str>, clusters: &BTreeMap<&str, ProxmoxCluster>) {
    report.section("Kubernetes");
    let list =
        async { with_timeout(Api::<Node>::all(connect(kubeconfig).await?).list(&Default::default())).await };
    let nodes: Vec<_> = match list.await {
        Ok(nodes) => nodes.items,
        Err(error) => {
            let remedy = "give a --kubeconfig that may list Nodes, or pass --skip-kubernetes";
            return report.failure("kubernetes", describe(error.as_ref()), remedy);
        }
    };
    let count = nodes.len();
    let has_foreign_id = |node: &&Node| {
        let id = node.spec.as_ref().and_then(|spec| spec.provider_id.as_deref());
        id.is_some_and(|id| ["k3s://", "rke2://"].iter().any(|scheme| id.starts_with(scheme)))
    };
    if let Some(names) =
        names(nodes.iter().filter(has_foreign_id).filter_map(|node| node.metadata.name.as_ref()))
    {
        let remedy = "start the servers with disable-cloud-controller and every kubelet with \
                      --cloud-provider=external; then delete each Node and restart it, since a providerID never changes";
        report.warning(
            "kubelet",
            format!("the built-in controller of k3s or RKE2 has taken {names}"),
            remedy,
        );
    }
    let nodes: Vec<_> = nodes.into_iter().filter_map(ObservedNode::read).collect();
    report.ok("kubernetes", format!("{} of {count} Nodes are the CCM's to look after", nodes.len()));
    check_kubelets(report, &nodes);

    for (region, proxmox) in clusters {
        let is_in_region =
            |location: Option<&str>| location.map_or(clusters.len() == 1, |location| location == *region);
        let locations = nodes.iter().filter_map(|node| Some((node, node.identity.location()?)));
        let nodes_with_vmids: Vec<_> = locations
            .filter(|(_, (location, _))| is_in_region(*location))
            .map(|(node, (_, vmid))| (node, vmid))
            .collect();
        add_findings(report, check_guests(proxmox, &nodes_with_vmids).await);
    }
}

fn names<'a>(names: impl Iterator<Item = &'a String>) -> Option<String> {
    let names: Vec<_> = names.map(String::as_str).collect();
    match names.split_at_checked(MAX_NAMES) {
        Some((first, more @ [_, ..])) => Some(format!("{} and {} more", first.join(", "), more.len())),
        _ => Some(names.join(", ")).filter(|names| !names.is_empty()),
    }
}

fn check_kubelets(report: &mut Report, nodes: &[ObservedNode]) {
    let those = |chosen: fn(&ObservedNode) -> bool| {
        names(nodes.iter().filter(|node| chosen(node)).map(|node| &node.name))
    };
    match those(|node| !node.uses_external_provider()) {
        Some(names) => report.failure(
            "kubelet",
            format!("the kubelets of {names} run without --cloud-provider=external"),
            "add that flag (with kubeadm, in /var/lib/kubelet/kubeadm-flags.env), delete the Node and restart its \
             kubelet; or label a Node that is not on Proxmox node.pontoon/managed=false",
        ),
        None if nodes.is_empty() => {}
        None => report.ok("kubelet", "every kubelet uses the external cloud provider"),
    }
    if let Some(names) = those(ObservedNode::is_uninitialized) {
        let remedy =
            "check that the CCM runs; `kubectl describe node NAME` shows why it cannot match the Node";
        report.warning("nodes", format!("still waiting to be initialised: {names}"), remedy);
    }
}

async fn check_guests(proxmox: &ProxmoxCluster, nodes_with_vmids: &[(&ObservedNode, VmId)]) -> Vec<Finding> {
    let (mut findings, mut guests) = (Vec::new(), Vec::new());
    for (node, vmid) in nodes_with_vmids {
        match proxmox.inventory.guest(*vmid) {
            Some(guest) => guests.push(guest),
            None => findings.extend(explain_unlisted(proxmox, node, *vmid).await),
        }
    }
    if !guests.is_empty() {
        findings.push(Finding::ok("nodes", format!("the guests of {} Nodes are listed", guests.len())));
        let networks = proxmox.networks().await;
        findings.extend(networks.unreachable_hosts());
        if !networks.is_empty() {
            findings.extend(check_mtus(proxmox, &networks, &guests).await);
        }
    }
    findings
}

async fn explain_unlisted(proxmox: &ProxmoxCluster, node: &ObservedNode, vmid: VmId) -> Vec<Finding> {
    match proxmox.client.is_vmid_free(vmid).await {
        Ok(true) => vec![Finding::warning(
            "nodes",
            format!("the guest {vmid} of {} is gone", node.name),
            "the CCM deletes the Node once it is NotReady; if it stays, `kubectl describe node` says why",
        )],
        Ok(false) => {
            let required = RequiredPrivileges::new(format!("/vms/{vmid}"), "VM.Audit", "read a Node's guest");
            proxmox.check_privileges(&[required]).await
        }
        Err(error) => vec![Finding::of_error("nodes", &error)],
    }
}

/// Only the first NIC of each VM, which is the cluster's.
async fn check_mtus(proxmox: &ProxmoxCluster, networks: &HostNetworks, guests: &[&Guest]) -> Vec<Finding> {
    let vms = guests
        .iter()
        .filter(|guest| guest.kind == GuestKind::Qemu && !proxmox.inventory.is_offline(&guest.host));
    let hosts = Vec::from_iter(guests.iter().map(|guest| guest.host.as_str()).collect::<BTreeSet<_>>());
    let mut vmids = BTreeMap::<NicAttachment, Vec<String>>::new();
    // In batches, since a call that queues for too long fails.
    for batch in vms.collect::<Vec<_>>().chunks(16) {
        let read = batch.iter().map(async |vm| (vm.vmid, proxmox.client.config(&vm.reference()).await));
        for (vmid, config) in join_all(read).await {
            if let Some(attachment) = config.ok().and_then(|config| NicAttachment::of(config.nics().first()?))
            {
                vmids.entry(attachment).or_default().push(vmid.to_string());
            }
        }
    }
    let check_mtu = |(attachment, vmids): (&NicAttachment, &Vec<String>)| {
        let remedy = "make it a VirtIO NIC with mtu=1, which takes the bridge's, and restart the VM";
        networks.check_mtu(
            &format!("the first NIC of VM {}", names(vmids.iter())?),
            attachment,
            &hosts,
            remedy,
        )
    };
    vmids.iter().filter_map(check_mtu).collect()
}
