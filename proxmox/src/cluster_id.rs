//! Identifies a Proxmox cluster or a standalone host, so that a VM is never looked for in the wrong one.

use crate::ClusterStatus;

/// Tells Proxmox clusters apart, whichever URL reaches them. Names alone do not: many are called `pve`.
pub fn cluster_id(status: &ClusterStatus) -> String {
    let first = status.hosts.iter().min_by_key(|host| host.id);
    let name = status.name.as_deref().or(first.map(|host| host.name.as_str())).unwrap_or_default();
    match first.and_then(|host| host.ip.as_ref()) {
        Some(ip) => format!("{name}@{ip}"),
        None => name.into(),
    }
}

/// The same with every host's address, which also tells apart clusters that have one name.
pub fn cluster_id_with_hosts(status: &ClusterStatus) -> String {
    let addresses: Vec<_> = status.hosts.iter().filter_map(|host| host.ip.as_deref()).collect();
    match &status.name {
        Some(name) if addresses.len() > 1 => format!("{name}@{}", addresses.join(",")),
        _ => cluster_id(status),
    }
}

/// Whether an ID that was recorded earlier names this cluster. Any one host may have left the cluster since,
/// and a standalone host may have joined one.
pub fn is_same_cluster(recorded: &str, status: &ClusterStatus) -> bool {
    let (name, ip) = recorded.split_once('@').map_or((recorded, None), |(name, ip)| (name, Some(ip)));
    let is_member = |ip: &str| status.hosts.iter().any(|host| host.ip.as_deref() == Some(ip));
    let shares_a_host = ip.filter(|all| all.contains(',')).is_none_or(|all| all.split(',').any(is_member));
    (status.name.as_deref() == Some(name) && shares_a_host)
        || status.hosts.iter().any(|host| host.name == name && host.ip.as_deref() == ip)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_survives_changes_of_membership_but_does_not_match_another_cluster_of_that_name() {
        let status = |name: Option<&str>, host: &str, ip: &str| {
            let host = crate::HostStatus {
                name: host.into(),
                id: 1,
                ip: Some(ip.into()),
                online: true,
                local: false,
            };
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
            assert_eq!(is_same_cluster(&cluster_id(then), now), same, "{then:?} {now:?}");
        }

        let second = status(Some("lab"), "pve2", "192.0.2.2");
        let both = ClusterStatus { hosts: [lab.hosts.clone(), second.hosts.clone()].concat(), ..lab };
        assert!(is_same_cluster(&cluster_id_with_hosts(&both), &second));
        assert!(!is_same_cluster(&cluster_id_with_hosts(&both), &status(Some("lab"), "pve", "203.0.113.1")));
    }
}
