//! `/cluster/sdn`, whose changes are pending until they are applied.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Params, State, refuse_if};

impl State {
    pub(super) fn call_sdn(
        &mut self,
        method: &str,
        route: &str,
        mut params: Params,
    ) -> Result<Value, String> {
        let kind = route.rsplit('/').find(|word| !word.starts_with('{')).unwrap();
        let singular = kind.trim_end_matches('s');
        let key = |kind: &str, id: &str| (kind.to_owned(), id.to_owned());
        if kind == "subnets" {
            refuse_if(!self.sdn.contains_key(&key("vnets", &params["vnet"])), "sdn vnet does not exist")?;
        }
        match (method, kind) {
            ("GET", "sdn") => {
                let kinds = ["vnets", "zones", "controllers", "ipams", "dns", "fabrics"];
                return Ok(kinds[..if self.major == 8 { 5 } else { 6 }]
                    .iter()
                    .map(|id| json!({"id": id}))
                    .collect());
            }
            ("PUT", "sdn") => self.running_sdn = self.sdn.clone(),
            ("GET", "all") => {
                assert!(self.major > 8, "Proxmox 8 has no fabrics");
                return Ok(json!({"fabrics": self.list_sdn("fabrics", &params), "nodes": []}));
            }
            ("GET", _) => return Ok(self.list_sdn(kind, &params).into()),
            ("POST", _) => {
                let mut id = params.remove(singular).unwrap();
                if kind == "subnets" {
                    id = format!(
                        "{}-{}",
                        self.sdn[&key("vnets", &params["vnet"])]["zone"],
                        id.replace('/', "-")
                    );
                } else {
                    refuse_if(
                        id.len() > 8 || !id.chars().all(char::is_alphanumeric),
                        format!("{id} is not an ID"),
                    )?;
                }
                refuse_if(
                    self.sdn.contains_key(&key(kind, &id)),
                    format!("sdn object ID '{id}' already defined"),
                )?;
                if kind == "vnets" {
                    refuse_if(!self.sdn.contains_key(&key("zones", &params["zone"])), "no such zone")?;
                    let same_tag = self.sdn.values().any(|it| it.get("tag") == params.get("tag"));
                    refuse_if(same_tag, "the tag is missing, or exists already")?;
                    params.insert("type".into(), "vnet".into());
                }
                self.sdn.insert(key(kind, &id), params);
            }
            ("PUT", _) => {
                let id = params.remove(singular).unwrap();
                self.sdn.get_mut(&key(kind, &id)).ok_or("sdn object does not exist")?.extend(params);
            }
            ("DELETE", _) => {
                let id = &params[singular];
                refuse_if(
                    self.sdn.values().any(|it| it.get(singular) == Some(id)),
                    format!("{id} is in use"),
                )?;
                self.sdn.remove(&key(kind, id)).ok_or("sdn object does not exist")?;
            }
            _ => panic!("no stand-in for {method} {route}"),
        }
        Ok(Value::Null)
    }

    /// With `pending`, the running values stand at the top, and a new object has only its type and VNet there.
    fn list_sdn(&self, kind: &str, params: &Params) -> Vec<Value> {
        let running = if params.contains_key("pending") { &self.running_sdn } else { &self.sdn };
        let keys: BTreeSet<_> = self.sdn.keys().chain(running.keys()).filter(|key| key.0 == kind).collect();
        let describe = |key: &(String, String)| {
            let (old, new) = (running.get(key), self.sdn.get(key));
            let mut found = json!(old.cloned().unwrap_or_default());
            found[kind.trim_end_matches('s')] = json!(key.1);
            if old != new {
                let state = if old.is_none() { "new" } else { new.map_or("deleted", |_| "changed") };
                (found["state"], found["pending"]) = (json!(state), json!({}));
            }
            for (name, value) in new.into_iter().flatten() {
                if name == "type" || name == "vnet" {
                    found[name] = json!(value);
                } else if old.and_then(|old| old.get(name)) != Some(value) {
                    found["pending"][name] = json!(value);
                }
            }
            if let [zone, network, mask] = key.1.split('-').collect::<Vec<_>>()[..] {
                (found["zone"], found["cidr"]) = (json!(zone), json!(format!("{network}/{mask}")));
            }
            found
        };
        keys.into_iter()
            .map(describe)
            .filter(|it| params.get("vnet").is_none_or(|vnet| it["vnet"] == *vnet))
            .collect()
    }
}
