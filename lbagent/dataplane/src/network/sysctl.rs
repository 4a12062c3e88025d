//! The namespace's sysctls.

use std::fs;
use std::path::Path;

use crate::error::{Context, Error};
use crate::layout::Layout;

/// Sets those that differ. `/proc/sys/net` shows the namespace of the thread that opens it.
pub fn ensure(layout: &Layout) -> Result<(), Error> {
    for (name, value) in wanted(layout) {
        let path = Path::new("/proc/sys/net").join(&name);
        let current = fs::read_to_string(&path).unwrap_or_default();
        if !current.split_whitespace().eq(value.split_whitespace()) {
            fs::write(&path, &value).cannot(format!("set {} to {value}", path.display()))?;
        }
    }
    Ok(())
}

fn wanted(layout: &Layout) -> Vec<(String, String)> {
    let mut values = Vec::new();
    let mut set = |name: &str, value: &dyn ToString| values.push((name.to_owned(), value.to_string()));
    let timeouts = layout.network.timeouts;

    // SNAT needs conntrack to see balanced connections.
    set("ipv4/vs/conntrack", &1);
    // Flows and affinity leave a backend that is gone or draining.
    set("ipv4/vs/expire_nodest_conn", &1);
    set("ipv4/vs/expire_quiescent_template", &1);
    set("ipv4/vs/conn_reuse_mode", &1);
    set("ipv4/vs/snat_reroute", &0);
    // Conntrack must remember a connection for as long as IPVS does.
    set("netfilter/nf_conntrack_tcp_timeout_established", &timeouts.tcp.as_secs());
    set("netfilter/nf_conntrack_udp_timeout", &timeouts.udp.as_secs());
    set("netfilter/nf_conntrack_udp_timeout_stream", &timeouts.udp.as_secs());
    set("netfilter/nf_conntrack_tcp_loose", &1);
    // Copies of connections carry no TCP windows, and a packet judged invalid would miss its NAT.
    set("netfilter/nf_conntrack_tcp_be_liberal", &1);
    if layout.group.is_some() {
        // Copy every connection when its state changes, and not only after some packets.
        set("ipv4/vs/sync_threshold", &"0 0");
        set("ipv4/vs/sync_refresh_period", &(timeouts.tcp.as_secs() / 3).clamp(1, 30));
        set("ipv4/vs/sync_retries", &0);
        // The default reports only connections that began while conntrackd was listening.
        set("netfilter/nf_conntrack_events", &1);
    }

    set("ipv4/conf/all/send_redirects", &0);
    set("ipv4/conf/all/rp_filter", &0);
    set("ipv4/conf/all/arp_ignore", &0);
    set("ipv4/conf/all/arp_announce", &2);
    set("ipv4/conf/all/promote_secondaries", &1);
    // Next to no packet is for a socket of this namespace.
    set("ipv4/ip_early_demux", &0);
    set("ipv4/ip_forward", &1);
    // The mark selects an additional network's routing table.
    let has_marks = u8::from(!layout.additional.is_empty());
    set("ipv4/fwmark_reflect", &has_marks);
    if layout.has_ipv6() {
        set("ipv6/conf/all/forwarding", &1);
        set("ipv6/conf/all/accept_dad", &0);
        set("ipv6/fwmark_reflect", &has_marks);
    }
    if let Some(link) = layout.advert_link(true) {
        // keepalived may have given this agent a peer's link-local address.
        set(&format!("ipv4/conf/{}/accept_local", link.interface), &1);
    }
    for link in layout.links() {
        let answers_for_vips = layout.sides().any(|side| side.floating == link);
        set(&format!("ipv4/conf/{link}/send_redirects"), &0);
        set(&format!("ipv4/conf/{link}/rp_filter"), &0);
        set(&format!("ipv4/conf/{link}/arp_ignore"), &u8::from(!answers_for_vips));
        // A lost request would otherwise add a second to a failover.
        let retry_ms = if layout.group.is_some() { 100 } else { 1000 };
        set(&format!("ipv4/neigh/{link}/retrans_time_ms"), &retry_ms);
        set(&format!("ipv4/neigh/{link}/mcast_solicit"), &(3000 / retry_ms));
        if layout.has_ipv6() {
            set(&format!("ipv6/conf/{link}/accept_dad"), &0);
            set(&format!("ipv6/conf/{link}/disable_ipv6"), &0);
            set(&format!("ipv6/conf/{link}/proxy_ndp"), &u8::from(answers_for_vips));
            set(&format!("ipv6/neigh/{link}/proxy_delay"), &0);
            set(&format!("ipv6/neigh/{link}/retrans_time_ms"), &retry_ms);
            set(&format!("ipv6/neigh/{link}/mcast_solicit"), &(3000 / retry_ms));
        }
    }
    values
}
