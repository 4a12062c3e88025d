//! Finds a machine's template, of which each host may have a copy.

use std::collections::BTreeSet;

use pontoon_capi_api::{MatchPolicy, PveMachineSpec};
use pontoon_proxmox::access::Permissions;
use pontoon_proxmox::conventions::tag_set;
use pontoon_proxmox::{Guest, GuestKind, Inventory};

use super::query::{Planned, wait};
use crate::report::Reason;

/// Like [`copies`], but it waits while the token may clone none of them.
pub fn clonable_copies<'a>(
    spec: &PveMachineSpec,
    inventory: &'a Inventory,
    permissions: &Permissions,
) -> Planned<Vec<&'a Guest>> {
    let copies = copies(spec, inventory, permissions)?;
    match copies.iter().find(|copy| !permissions.may_on_guest(copy.vmid, "VM.Clone")) {
        Some(Guest { vmid, .. }) => {
            let pool = permissions.own_pool().unwrap_or_else(|| "POOL".into());
            let message = format!(
                "the token may not clone template {vmid}: run `pveum pool modify {pool} --vms {vmid}`, or grant VM.Clone on /vms/{vmid}"
            );
            wait(Reason::TemplateNotFound, message)
        }
        None => Ok(copies),
    }
}

/// At least one copy, and at most one on each host.
pub fn copies<'a>(
    spec: &PveMachineSpec,
    inventory: &'a Inventory,
    permissions: &Permissions,
) -> Planned<Vec<&'a Guest>> {
    // The token also reads other people's templates, which may have the same name or tags.
    let (mut copies, wanted) = matching(spec, inventory, |vm| permissions.may_on_guest(vm.vmid, "VM.Clone"))?;
    if copies.is_empty() {
        (copies, _) = matching(spec, inventory, |_| true)?;
    }
    if copies.is_empty() {
        let place = spec.source_node.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        let message = format!("no template{place} has {wanted}, or the token lacks VM.Audit on it");
        return wait(Reason::TemplateNotFound, message);
    }
    copies.sort_by_key(|copy| (&copy.host, copy.vmid));
    // Templates with different tags are different images, not copies of one.
    let differ =
        |a: &Guest, b: &Guest| spec.template_selector.is_some() && tag_set(&a.tags) != tag_set(&b.tags);
    if let Some([a, b]) = copies.array_windows().find(|[a, b]| a.host == b.host || differ(a, b)) {
        let message =
            format!("both template {} and template {} have {wanted}: make it unique", a.vmid, b.vmid);
        return wait(Reason::TemplateNotFound, message);
    }
    Ok(copies)
}

/// The VMs that the spec names, and how it names them.
fn matching<'a>(
    spec: &PveMachineSpec,
    inventory: &'a Inventory,
    counts: impl Fn(&Guest) -> bool,
) -> Planned<(Vec<&'a Guest>, String)> {
    let on_source = |guest: &&Guest| spec.source_node.as_deref().is_none_or(|host| host == guest.host);
    let vms = inventory
        .guests
        .iter()
        .filter(|guest| guest.kind == GuestKind::Qemu)
        .filter(on_source)
        .filter(|guest| counts(guest));
    Ok(match (spec.template_id, &spec.template_name, &spec.template_selector) {
        // The inventory learns late that a VM has become a template, so its configuration decides.
        (Some(id), ..) => (vms.filter(|vm| vm.vmid.get() == id).collect(), format!("VMID {id}")),
        (_, Some(name), _) => {
            let named = vms.filter(|vm| vm.template && vm.name.as_deref() == Some(name));
            (named.collect(), format!("the name {name}"))
        }
        (.., Some(selector)) => {
            let wanted = tag_set(&selector.match_tags);
            let exact = selector.match_policy == MatchPolicy::Exact;
            let matches = |tags: BTreeSet<_>| if exact { tags == wanted } else { tags.is_superset(&wanted) };
            let mut tagged: Vec<_> = vms.filter(|vm| vm.template && matches(tag_set(&vm.tags))).collect();
            if selector.match_policy == MatchPolicy::BestSubset {
                let fewest = tagged.iter().map(|vm| vm.tags.len()).min();
                tagged.retain(|vm| Some(vm.tags.len()) == fewest);
            }
            let exactly = if exact { "exactly " } else { "" };
            (tagged, format!("{exactly}the tags {}", selector.match_tags.join(", ")))
        }
        _ => {
            return wait(Reason::InvalidSpec, "give templateID, templateName, templateSelector or bootISO");
        }
    })
}
