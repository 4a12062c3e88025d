//! SDN's objects.

use std::collections::BTreeMap;

use super::World;

pub type Params = BTreeMap<String, String>;
/// By kind, such as `zones`, and ID.
pub type Sdn = BTreeMap<(String, String), Params>;

pub(crate) fn key(kind: &str, id: &str) -> (String, String) {
    (kind.into(), id.into())
}

pub(super) fn with_vnets(names: &[String]) -> Sdn {
    let mut sdn = Sdn::new();
    for (name, tag) in names.iter().zip(1000..) {
        sdn.insert(key("zones", "sdn"), [("type".into(), "vxlan".into())].into());
        let vnet = [("type", "vnet".into()), ("zone", "sdn".into()), ("tag", format!("{tag}"))];
        sdn.insert(key("vnets", name), vnet.map(|(key, value)| (key.into(), value)).into());
    }
    sdn
}

impl World {
    /// The zone of a VNet that has been applied.
    pub fn zone_of(&self, vnet: &str) -> Option<(&String, &Params)> {
        let zone = self.running_sdn.get(&key("vnets", vnet))?.get("zone")?;
        Some((zone, self.running_sdn.get(&key("zones", zone))?))
    }

    pub fn bridge_path(&self, bridge: &str) -> String {
        format!("/sdn/zones/{}/{bridge}", self.zone_of(bridge).map_or("localnetwork", |(zone, _)| zone))
    }

    /// A host that is offline keeps the VNets that it had.
    pub fn reload_network(&mut self, host: &str) {
        let is_here = |vnet: &&String| {
            let only = self.zone_of(vnet).and_then(|(_, zone)| zone.get("nodes"));
            only.is_none_or(|only| only.split(',').any(|name| name == host))
        };
        let vnets = self.running_sdn.keys().filter(|(kind, _)| kind == "vnets").map(|(_, name)| name);
        let vnets = vnets.filter(is_here).cloned().collect();
        if self.is_member(host) {
            self.hosts.entry(host.into()).and_modify(|host| host.vnets = vnets);
        }
    }
}
