//! SDN's zones, VNets and subnets, as they will be once the pending changes are applied.

use std::collections::BTreeMap;

use anyhow::Result;
use ipnet::IpNet;
use pontoon_proxmox::Params;
use serde_json::Value;

use crate::api::{Api, text};

pub const ROOT: &str = "/cluster/sdn";

/// Every object by a name such as `vnet k8s`. One with pending changes has a `state`.
#[derive(Default)]
pub struct Sdn(BTreeMap<String, Value>);

impl Sdn {
    pub fn read(api: &Api) -> Result<Self> {
        let mut sdn = Self::default();
        sdn.read_kind(api, "zone", "zones")?;
        sdn.read_kind(api, "vnet", "vnets")?;
        for path in Vec::from_iter(sdn.all("vnet").map(|(vnet, _)| format!("vnets/{vnet}/subnets"))) {
            sdn.read_kind(api, "subnet", &path)?;
        }
        Ok(sdn)
    }

    fn read_kind(&mut self, api: &Api, kind: &str, path: &str) -> Result<()> {
        for object in api.list_with(&format!("{ROOT}/{path}"), Params::new().flag("pending", true))? {
            let mut fields = object.as_object().cloned().unwrap_or_default();
            for (key, value) in object["pending"].as_object().into_iter().flatten() {
                // That word stands for a setting that is being taken away.
                match value == "deleted" {
                    true => fields.remove(key),
                    false => fields.insert(key.clone(), value.clone()),
                };
            }
            self.0.insert(format!("{kind} {}", text(&object, kind)), fields.into());
        }
        Ok(())
    }

    /// Also if it is being deleted.
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// With their IDs.
    pub fn all<'a>(&'a self, kind: &'static str) -> impl Iterator<Item = (&'a str, &'a Value)> {
        let present = self.0.iter().filter(|(_, object)| object["state"] != "deleted");
        present.filter_map(move |(name, object)| Some((name.strip_prefix(kind)?.trim_start(), object)))
    }

    pub fn get(&self, kind: &'static str, id: &str) -> Option<&Value> {
        self.all(kind).find(|(its, _)| *its == id).map(|(_, object)| object)
    }

    pub fn subnets(&self) -> impl Iterator<Item = (IpNet, &Value)> {
        self.all("subnet")
            .filter_map(|(_, subnet)| Some((text(subnet, "cidr").parse::<IpNet>().ok()?.trunc(), subnet)))
    }

    /// The name and state of each object that has changes.
    pub fn pending(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|(name, object)| Some((name.as_str(), object["state"].as_str()?)))
    }
}
