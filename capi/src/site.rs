//! Which Proxmox cluster or standalone host a VM or an address range is in.

use pontoon_proxmox::ClusterStatus;

/// Tells Proxmox clusters apart, whichever URL reaches them. Names alone do not: many are called `pve`.
pub fn site(status: &ClusterStatus) -> String {
    let first = status.hosts.iter().min_by_key(|host| host.id);
    let name = status.name.as_deref().or(first.map(|host| host.name.as_str())).unwrap_or_default();
    match first.and_then(|host| host.ip.as_ref()) {
        Some(ip) => format!("{name}@{ip}"),
        None => name.into(),
    }
}

/// Whether a site that was recorded earlier is this one. A cluster is known by its name, since its
/// first host may go; and a standalone host may since have joined one.
pub fn is_same_site(recorded: &str, status: &ClusterStatus) -> bool {
    let (name, ip) = recorded.split_once('@').map_or((recorded, None), |(name, ip)| (name, Some(ip)));
    status.name.as_deref() == Some(name)
        || status.hosts.iter().any(|host| host.name == name && host.ip.as_deref() == ip)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_site_outlasts_changes_of_membership_but_not_a_namesake() {
        let status = |name: Option<&str>, host: &str, ip: &str| {
            let host =
                pontoon_proxmox::HostStatus { name: host.into(), id: 1, ip: Some(ip.into()), online: true };
            ClusterStatus { name: name.map(String::from), authoritative: true, hosts: vec![host] }
        };
        let (alone, lab) = (status(None, "pve", "192.0.2.1"), status(Some("lab"), "pve", "192.0.2.1"));
        for (then, now, same) in [
            (&alone, &alone, true),
            (&alone, &lab, true),
            (&alone, &status(None, "pve", "192.0.2.2"), false),
            (&lab, &status(Some("lab"), "pve2", "192.0.2.2"), true),
            (&lab, &status(Some("other"), "pve", "192.0.2.1"), false),
        ] {
            assert_eq!(is_same_site(&site(then), now), same, "{then:?} {now:?}");
        }
    }
}
