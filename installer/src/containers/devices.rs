//! The containers' network devices. `netN` is always named `ethN`.

use std::collections::BTreeMap;

use anyhow::Result;
use pontoon_proxmox::Properties;

use super::Container;
use crate::guests::Guest;
use crate::installation::Installation;
use crate::settings::Settings;

pub const VNET_NIC: &str = "eth1";
pub const OUTSIDE_NIC: &str = "eth2";
pub const PEER_NIC: &str = "eth3";
pub const DNSMASQ_NIC: &str = "eth4";
const PEER: u8 = 3;

fn device(number: u8, bridge: &str) -> (u8, Properties) {
    (number, Properties::default().set("name", format!("eth{number}")).set("bridge", bridge))
}

/// Those that a later run can add, with what each is for.
pub fn optional(settings: &Settings) -> Vec<(String, u8, Properties)> {
    let peer = settings.is_pair().then(|| ("the peer link".to_owned(), device(PEER, settings.peer_bridge())));
    let networks = settings.networks.iter().filter_map(|network| {
        Some((format!("the network {}", network.name), device(network.device?, network.bridge.as_ref()?)))
    });
    peer.into_iter().chain(networks).map(|(purpose, (number, device))| (purpose, number, device)).collect()
}

/// None has `firewall=1`, so Proxmox filters none of them.
pub fn wanted(settings: &Settings, index: usize) -> BTreeMap<u8, Properties> {
    let router = settings.management_router;
    let management = format!("{}/{}", settings.management[index], router.prefix_len());
    let (_, first) = device(0, settings.management_bridge());
    let mut all = BTreeMap::from([
        (0, first.set("ip", management).set("gw", router.addr())),
        device(2, settings.text("bridge")),
    ]);
    all.extend((!settings.flat).then(|| device(1, settings.node_bridge())));
    if let Some(address) = settings.dnsmasq().get(index) {
        let (number, device) = device(4, settings.node_bridge());
        all.insert(number, device.set("ip", settings.inside(*address)));
    }
    all.extend(optional(settings).into_iter().map(|(_, number, device)| (number, device)));
    all
}

pub fn connect_missing(installation: &Installation, container: &Container, guest: &Guest) -> Result<()> {
    for (purpose, number, device) in optional(&installation.settings) {
        if guest.config.get(&format!("net{number}")).is_none() {
            let connect = || container.pct("set", &[&format!("--net{number}"), &device.to_string()]);
            installation.step(format!("connect {} to {purpose}", container.name), connect)?;
        }
    }
    Ok(())
}

/// Takes away the devices of networks that the agent had under `old`, and has given back.
pub fn disconnect_unused(installation: &Installation, container: &Container, old: &Settings) -> Result<()> {
    for network in &old.networks {
        let is_kept =
            |number: &u8| installation.settings.networks.iter().any(|it| it.device == Some(*number));
        let Some(key) = network.device.filter(|number| !is_kept(number)).map(|number| format!("net{number}"))
        else {
            continue;
        };
        if container.guest()?.config.properties(&key).get("bridge") == network.bridge.as_deref() {
            let what = format!("disconnect {} from the network {}", container.name, network.name);
            installation.step(what, || container.pct("set", &["--delete", &key]))?;
        }
    }
    Ok(())
}
