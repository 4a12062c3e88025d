//! The part of Proxmox's API that its commands reach here, as Proxmox's source describes it.

mod access;
mod sdn;
mod validation;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use self::validation::validate;

pub type Params = BTreeMap<String, String>;
/// By kind, such as `zones`, and ID.
pub type Sdn = BTreeMap<(String, String), Params>;

pub const RULES: &str = "/cluster/firewall/rules";
pub const APPLIANCES: [&str; 5] = [
    "debian-12-standard_12.7-1_amd64.tar.zst",
    "debian-12-standard_12.12-1_amd64.tar.zst",
    "debian-13-standard_13.6-1_amd64.tar.zst",
    "debian-13-standard_13.7-1_arm64.tar.zst",
    "ubuntu-24.04-standard_24.04-2_amd64.tar.zst",
];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Host {
    pub offline: bool,
    pub templates: BTreeSet<String>,
    pub knows_appliances: bool,
    pub conntrack_max: u32,
    /// `nf_conntrack_tcp_be_liberal`.
    pub liberal: bool,
    /// The version of pve-container.
    pub container_tools: [u8; 3],
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Guest {
    pub host: String,
    pub is_vm: bool,
    pub running: bool,
    pub config: Params,
    pub packages: Params,
    pub enabled_units: BTreeSet<String>,
    pub active_units: BTreeSet<String>,
    pub load_balancers: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct State {
    pub major: u8,
    pub no_quorum: bool,
    pub no_internet: bool,
    pub hosts: BTreeMap<String, Host>,
    pub guests: BTreeMap<u32, Guest>,
    pub sdn: Sdn,
    pub running_sdn: Sdn,
    pub storages: BTreeMap<String, Params>,
    pub roles: BTreeMap<String, BTreeSet<String>>,
    /// With their comments.
    pub users: Params,
    /// The secrets, by user and name.
    pub tokens: BTreeMap<(String, String), String>,
    /// Path, user and role.
    pub acl: BTreeSet<[String; 3]>,
    /// Options, rules and IP sets, by their path.
    pub firewall: BTreeMap<String, Value>,
}

pub fn params<const N: usize>(pairs: [(&str, &str); N]) -> Params {
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
}

pub fn address(host: &str) -> String {
    format!("192.0.2.2{}", &host["pve".len()..])
}

fn refuse_if(condition: bool, why: impl Into<String>) -> Result<(), String> {
    if condition { Err(why.into()) } else { Ok(()) }
}

impl State {
    pub fn new(major: u8, hosts: usize) -> Self {
        let container_tools = if major == 8 { [5, 3, 5] } else { [6, 1, 10] };
        let host = Host { conntrack_max: 262_144, container_tools, ..Host::default() };
        let storages = [
            ("local".into(), params([("path", "/var/lib/vz"), ("content", "iso,vztmpl,backup,snippets")])),
            ("local-lvm".into(), params([("content", "rootdir,images")])),
        ];
        Self {
            major,
            hosts: (1..=hosts).map(|number| (format!("pve{number}"), host.clone())).collect(),
            storages: storages.into(),
            users: params([("root@pam", "")]),
            ..Self::default()
        }
    }

    pub fn call(
        &mut self,
        caller: &str,
        method: &str,
        path: &str,
        mut params: Params,
    ) -> Result<Value, String> {
        let route = validate(method, path, &mut params);
        refuse_if(method != "GET" && self.no_quorum, "cluster not ready - no quorum?")?;
        if let Some(node) = params.get("node") {
            refuse_if(self.hosts.get(node).is_none_or(|host| host.offline), "proxy handler failed")?;
        }
        if route.contains("{vmid}") {
            let here =
                self.guests.get(&params["vmid"].parse().unwrap()).filter(|it| it.host == params["node"]);
            refuse_if(
                here.is_none_or(|it| it.is_vm),
                format!("Configuration file for {path} does not exist"),
            )?;
        }
        match route.as_str() {
            _ if route.starts_with(RULES) => self.call_rules(method, &params),
            _ if route.contains("/firewall/") => Ok(self.call_firewall(path, params)),
            _ if route.starts_with("/cluster/sdn") => self.call_sdn(method, &route, params),
            _ if route.starts_with("/access") => self.call_access(method, &route, &params),
            _ if route.contains("/lxc") => self.call_lxc(method, &route, params),
            _ => self.call_other(caller, method, &route, params),
        }
    }

    fn call_rules(&mut self, method: &str, params: &Params) -> Result<Value, String> {
        let mut rules = self.firewall.get(RULES).and_then(Value::as_array).cloned().unwrap_or_default();
        let digest = format!("{:040x}", json!(rules).to_string().len());
        match method {
            "GET" => {
                for (position, rule) in rules.iter_mut().enumerate() {
                    (rule["pos"], rule["digest"]) = (json!(position), json!(digest));
                }
                return Ok(rules.into());
            }
            "POST" => rules.insert(0, json!(params)),
            _ => {
                refuse_if(params["digest"] != digest, "detected modified configuration")?;
                rules.remove(params["pos"].parse().unwrap());
            }
        }
        self.firewall.insert(RULES.into(), rules.into());
        self.firewall.retain(|_, rules| *rules != json!([]));
        Ok(Value::Null)
    }

    fn call_firewall(&mut self, path: &str, mut params: Params) -> Value {
        params.retain(|key, _| key != "node" && key != "vmid");
        let empty = if path.ends_with("options") { json!({}) } else { json!([]) };
        let mut found = self.firewall.get(path).cloned().unwrap_or(empty);
        if params.is_empty() {
            return found;
        }
        for (key, value) in params {
            let options = found.as_object_mut().unwrap();
            match key.as_str() {
                "delete" => options.remove(&value),
                _ => options.insert(key, value.parse::<u32>().unwrap().into()),
            };
        }
        self.firewall.insert(path.into(), found);
        self.firewall.retain(|_, options| *options != json!({}));
        Value::Null
    }

    fn call_other(
        &mut self,
        caller: &str,
        method: &str,
        route: &str,
        mut params: Params,
    ) -> Result<Value, String> {
        let storages = self.storages.iter().map(|(id, options)| {
            let mut storage = json!(options);
            (storage["storage"], storage["active"], storage["avail"]) = (json!(id), json!(1), json!(1 << 30));
            storage
        });
        Ok(match (method, route) {
            ("GET", "/version") => json!({"version": if self.major == 8 { "8.4.1" } else { "9.1.4" }}),
            ("GET", "/cluster/status") => {
                let cluster = json!({"type": "cluster", "name": "lab", "quorate": u8::from(!self.no_quorum)});
                let hosts = self.hosts.iter().map(|(name, host)| {
                    let [online, local] = [!host.offline, name == caller].map(u8::from);
                    json!({"type": "node", "name": name, "ip": address(name), "online": online, "local": local})
                });
                hosts.rev().chain((self.hosts.len() > 1).then_some(cluster)).collect()
            }
            ("GET", "/cluster/nextid") => {
                json!((100..1000).find(|id| !self.guests.contains_key(id)).unwrap().to_string())
            }
            ("GET", "/storage") => storages.collect(),
            ("GET", "/nodes/{node}/storage") => {
                storages.filter(|it| it["content"].as_str().unwrap().contains(&params["content"])).collect()
            }
            ("POST", "/storage") => {
                let id = params.remove("storage").unwrap();
                refuse_if(self.storages.contains_key(&id), format!("storage ID '{id}' already defined"))?;
                self.storages.insert(id, params);
                Value::Null
            }
            ("DELETE", "/storage/{storage}") => {
                self.storages.remove(&params["storage"]).ok_or("storage does not exist")?;
                self.acl.retain(|[path, ..]| *path != format!("/storage/{}", params["storage"]));
                Value::Null
            }
            ("GET", "/nodes/{node}/storage/{storage}/content") => {
                let all = self.hosts[&params["node"]].templates.iter();
                let prefix = format!("{}:", params["storage"]);
                all.filter(|it| it.starts_with(&prefix)).map(|it| json!({"volid": it})).collect()
            }
            ("GET", "/nodes/{node}/aplinfo") => {
                let known = APPLIANCES.iter().filter(|_| self.hosts[&params["node"]].knows_appliances);
                known.map(|name| json!({"template": name})).collect()
            }
            ("POST", "/nodes/{node}/aplinfo") => {
                refuse_if(!APPLIANCES.contains(&params["template"].as_str()), "no such template")?;
                // It is a task, whose failure pveam does not pass on.
                if !self.no_internet {
                    let volume = format!("{}:vztmpl/{}", params["storage"], params["template"]);
                    self.hosts.get_mut(&params["node"]).unwrap().templates.insert(volume);
                }
                Value::Null
            }
            _ => panic!("no stand-in for {method} {route}"),
        })
    }

    fn call_lxc(&mut self, method: &str, route: &str, mut params: Params) -> Result<Value, String> {
        let (host, vmid) = (params.remove("node").unwrap(), params.remove("vmid").unwrap().parse().unwrap());
        if (method, route) == ("POST", "/nodes/{node}/lxc") {
            refuse_if(self.guests.contains_key(&vmid), format!("CT {vmid} already exists"))?;
            let template = params.remove("ostemplate").unwrap();
            refuse_if(
                !self.hosts[&host].templates.contains(&template),
                format!("volume '{template}' does not exist"),
            )?;
            refuse_if(
                template.contains("debian-13") && self.hosts[&host].container_tools < [6, 0, 10],
                "unsupported debian version '13.6'",
            )?;
            let storage = self.storages.get(params["rootfs"].split(':').next().unwrap());
            refuse_if(
                storage.is_none_or(|it| !it["content"].contains("rootdir")),
                "no storage for containers",
            )?;
            params.entry("unprivileged".into()).or_insert(u8::from(self.major > 8).to_string());
            params.insert("made-from".into(), template);
            self.guests.insert(vmid, Guest { host, config: params, ..Guest::default() });
            return Ok(Value::Null);
        }
        let guest = self.guests.get_mut(&vmid).unwrap();
        match (method, route.trim_start_matches("/nodes/{node}/lxc/{vmid}")) {
            ("GET", "/status/current") => {
                return Ok(json!({"status": if guest.running { "running" } else { "stopped" }}));
            }
            ("GET", "/config") => return Ok(json!(guest.config)),
            ("PUT", "/config") => guest.config.extend(params),
            ("POST", "/status/start") => {
                refuse_if(guest.running, format!("CT {vmid} already running"))?;
                (guest.running, guest.active_units) = (true, guest.enabled_units.clone());
            }
            ("POST", "/status/stop" | "/status/shutdown") => {
                (guest.running, guest.active_units) = (false, [].into())
            }
            ("DELETE", "") => {
                refuse_if(guest.config.contains_key("protection"), "protection mode enabled")?;
                refuse_if(guest.running && !params.contains_key("force"), "container is running")?;
                self.guests.remove(&vmid);
                self.acl.retain(|[path, ..]| *path != format!("/vms/{vmid}"));
                self.firewall.retain(|path, _| !path.contains(&format!("/lxc/{vmid}/")));
            }
            _ => panic!("no stand-in for {method} {route}"),
        }
        Ok(Value::Null)
    }
}
