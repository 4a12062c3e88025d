//! IPVS and conntrack on the hosts of the containers, which cannot load or size them themselves.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::host::Host;
use crate::installation::Installation;
use crate::report::warn;
use crate::settings::Settings;

const MODULES: &str = "ip_vs ip_vs_rr ip_vs_wrr ip_vs_lc ip_vs_wlc ip_vs_sh ip_vs_mh nf_conntrack nf_conntrack_netlink \
                       nf_tables nft_ct nft_nat nft_chain_nat nft_fib_inet macvlan";
const VLAN_MODULE: &str = "8021q";
const TABLE_BITS: u64 = 20;
pub const CONNTRACK_MAX: u64 = 1 << 20;
const CONNTRACK_KEY: &str = "net.netfilter.nf_conntrack_max";
/// After a failover and back, a host sees a connection again with a stale TCP window. Unless it is liberal it calls
/// those packets INVALID, and Proxmox's firewall drops them.
const LIBERAL_KEY: &str = "net.netfilter.nf_conntrack_tcp_be_liberal";

/// Which of the paths exist, and the kernel's `bits`, `max` and `liberal`.
fn look(host: &Host, paths: &[&str]) -> Result<BTreeMap<String, u64>> {
    let script = format!(
        r#"for path; do [ ! -e "$path" ] || echo "$path=1"; done
echo "bits=$(cat /sys/module/ip_vs/parameters/conn_tab_bits 2>/dev/null)"
echo "max=$(sysctl -n {CONNTRACK_KEY} 2>/dev/null)"
echo "liberal=$(sysctl -n {LIBERAL_KEY} 2>/dev/null)""#
    );
    let printed = host.shell("reading the kernel's settings", &script, paths, b"")?;
    let values = printed.lines().filter_map(|line| line.split_once('='));
    Ok(values.filter_map(|(key, value)| Some((key.into(), value.parse().ok()?))).collect())
}

fn has_vlans(settings: &Settings) -> bool {
    settings.networks.iter().any(|network| network.vlan.is_some())
}

/// Named for the installation, so that removing one takes nothing from another.
fn files(settings: &Settings) -> Vec<(String, String)> {
    let name = format!("pontoon-{}.conf", settings.name);
    let mut files = vec![
        (format!("/etc/modprobe.d/{name}"), format!("options ip_vs conn_tab_bits={TABLE_BITS}")),
        (format!("/etc/modules-load.d/{name}"), MODULES.replace(' ', "\n")),
        // Early in the order, so that the administrator's own files win.
        (format!("/etc/sysctl.d/30-{name}"), format!("{CONNTRACK_KEY} = {CONNTRACK_MAX}")),
    ];
    files.extend(
        settings.is_pair().then(|| (format!("/etc/sysctl.d/31-{name}"), format!("{LIBERAL_KEY} = 1"))),
    );
    files.extend(
        has_vlans(settings).then(|| (format!("/etc/modules-load.d/vlan-{name}"), VLAN_MODULE.into())),
    );
    files
}

/// As it is once the host has been tuned.
pub fn conntrack_limit(host: &Host) -> Result<u64> {
    Ok(look(host, &[])?.get("max").map_or(CONNTRACK_MAX, |limit| CONNTRACK_MAX.max(*limit)))
}

pub fn install(installation: &Installation, host: &Host) -> Result<()> {
    let (settings, name) = (&installation.settings, &host.name);
    let modules = Vec::from_iter(MODULES.split(' ').chain(has_vlans(settings).then_some(VLAN_MODULE)));
    let (files, loaded) =
        (files(settings), Vec::from_iter(modules.iter().map(|module| format!("/sys/module/{module}"))));
    let found =
        look(host, &Vec::from_iter(files.iter().map(|(path, _)| path).chain(&loaded).map(String::as_str)))?;
    let limit = found.get("max").copied().unwrap_or(0);
    for (path, text) in files {
        // A limit that is higher already is never lowered.
        if !(found.contains_key(&path) || text.contains(CONNTRACK_KEY) && limit > CONNTRACK_MAX) {
            let write =
                || host.write(&path, &format!("# For Pontoon's load balancer {}.\n{text}\n", settings.name));
            installation.making(&format!("file {name} {path}"), format!("write {path} on {name}"), write)?;
        }
    }
    if loaded.iter().any(|path| !found.contains_key(path)) {
        installation.step(format!("load IPVS and conntrack on {name}"), || {
            host.run(&[&["modprobe", "-a"], &modules[..]].concat())
        })?;
    }
    if limit < CONNTRACK_MAX {
        let raise = || host.run(&["sysctl", "-w", &format!("{CONNTRACK_KEY}={CONNTRACK_MAX}")]);
        installation.step(format!("let {name} track {CONNTRACK_MAX} connections"), raise)?;
    }
    if settings.is_pair() && found.get("liberal") != Some(&1) {
        let what = format!("have {name} accept a connection that comes back after a failover");
        installation.making(&format!("liberal {name}"), what, || {
            host.run(&["sysctl", "-w", &format!("{LIBERAL_KEY}=1")])
        })?;
    }
    if found.get("bits").is_some_and(|bits| *bits < TABLE_BITS) {
        warn(format!(
            "IPVS was loaded on {name} with a small table, which gets its full size at the next boot"
        ));
    }
    Ok(())
}

/// What is loaded stays until the next boot, since others may have come to use it.
pub fn remove(installation: &Installation) -> Result<()> {
    for thing in installation.all_made("file") {
        if let Some((name, path)) = thing.split_once(' ')
            && let Some(host) = installation.cluster.find(name)
        {
            installation.removing(&format!("file {thing}"), format!("remove {path} on {name}"), || {
                host.run(&["rm", "-f", path])
            })?;
        }
    }
    // Another pair may need it, and has a file of its own for the next boot.
    if installation.others.iter().any(Settings::is_pair) {
        return Ok(());
    }
    for name in installation.all_made("liberal") {
        if let Some(host) = installation.cluster.find(&name) {
            // The key is missing while conntrack is not loaded.
            let strict = || host.run(&["sysctl", "-e", "-w", &format!("{LIBERAL_KEY}=0")]);
            installation.removing(
                &format!("liberal {name}"),
                format!("put back {LIBERAL_KEY} on {name}"),
                strict,
            )?;
        }
    }
    Ok(())
}
