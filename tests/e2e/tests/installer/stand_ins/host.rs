//! A host's commands. Each of Proxmox's is turned into the API call that its source defines it as.

use std::sync::Arc;

use serde_json::Value;

use super::api::{Params, address};
use super::{Pve, Reply};

pub const COMMANDS: [&str; 9] =
    ["dpkg-query", "pvesh", "pct", "pveum", "pveam", "pvesm", "ssh", "modprobe", "sysctl"];

/// The words, the names of the arguments that follow them, and the call.
const DEFINITIONS: [(&str, &[&str], &str, &str); 18] = [
    ("pct create", &["vmid", "ostemplate"], "POST", "/nodes/{node}/lxc"),
    ("pct config", &["vmid"], "GET", "/nodes/{node}/lxc/{vmid}/config"),
    ("pct set", &["vmid"], "PUT", "/nodes/{node}/lxc/{vmid}/config"),
    ("pct start", &["vmid"], "POST", "/nodes/{node}/lxc/{vmid}/status/start"),
    ("pct stop", &["vmid"], "POST", "/nodes/{node}/lxc/{vmid}/status/stop"),
    ("pct shutdown", &["vmid"], "POST", "/nodes/{node}/lxc/{vmid}/status/shutdown"),
    ("pct destroy", &["vmid"], "DELETE", "/nodes/{node}/lxc/{vmid}"),
    ("pveam download", &["storage", "template"], "POST", "/nodes/{node}/aplinfo"),
    ("pvesm add", &["type", "storage"], "POST", "/storage"),
    ("pvesm remove", &["storage"], "DELETE", "/storage/{storage}"),
    ("pveum role add", &["roleid"], "POST", "/access/roles"),
    ("pveum role modify", &["roleid"], "PUT", "/access/roles/{roleid}"),
    ("pveum role delete", &["roleid"], "DELETE", "/access/roles/{roleid}"),
    ("pveum user add", &["userid"], "POST", "/access/users"),
    ("pveum user delete", &["userid"], "DELETE", "/access/users/{userid}"),
    ("pveum user token add", &["userid", "tokenid"], "POST", "/access/users/{userid}/token/{tokenid}"),
    ("pveum user token remove", &["userid", "tokenid"], "DELETE", "/access/users/{userid}/token/{tokenid}"),
    ("pveum acl modify", &["path"], "PUT", "/access/acl"),
];

fn options(words: &[&str]) -> Params {
    let option = |pair: &[&str]| match pair {
        [key, value] if key.starts_with('-') => (key.trim_start_matches('-').to_owned(), (*value).to_owned()),
        _ => panic!("{pair:?} is not an option with its value"),
    };
    words.chunks(2).map(option).collect()
}

/// As Proxmox writes a description.
pub fn percent_encoded(text: &str) -> String {
    let plain = |byte: u8| (b' '..=b'~').contains(&byte) && !b":%".contains(&byte);
    text.bytes()
        .map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}

impl Pve {
    pub(super) fn host_command(self: &Arc<Self>, host: &str, argv: &[&str], stdin: &[u8]) -> Reply {
        match argv {
            ["sh", rest @ ..] => self.host(host).run(&[&["/bin/sh"], rest].concat(), stdin),
            ["ssh", options @ .., target, "--", command] => {
                let state = self.state().clone();
                let found = state.hosts.iter().find(|(name, _)| *target == format!("root@{}", address(name)));
                let (name, found) = found.expect("ssh goes only to the cluster's hosts");
                assert!(
                    options.contains(&"BatchMode=yes")
                        && options.contains(&format!("HostKeyAlias={name}").as_str())
                );
                if found.offline {
                    return Reply::failure("ssh: connect: No route to host");
                }
                self.host(name).run(&["/bin/sh", "-c", command], stdin)
            }
            ["pct", "exec", vmid, "--", command @ ..] => {
                let vmid = vmid.parse().unwrap();
                if !self.state().guests.get(&vmid).is_some_and(|guest| guest.host == host && guest.running) {
                    return Reply::failure(format!("container '{vmid}' not running!"));
                }
                self.container(vmid).run(&[&["/usr/bin/env"], command].concat(), stdin)
            }
            ["dpkg-query", "--show", "--showformat", "${Version}", "pve-container"] => {
                Reply::text(self.state().hosts[host].container_tools.map(|it| it.to_string()).join("."))
            }
            // As on 9.2.7 to 9.2.11.
            ["pvesh", "get", "/cluster/firewall/options", ..] if self.state().major == 9 => {
                Reply::failure("unknown schema type (not an object?)")
            }
            ["pvesh", verb, path, rest @ ..] => {
                let verbs = [("get", "GET"), ("create", "POST"), ("set", "PUT"), ("delete", "DELETE")];
                let (_, method) = verbs.iter().find(|it| it.0 == *verb).unwrap();
                let reply = self.call(host, method, path, options(rest));
                if (*verb, *path) == ("set", "/cluster/sdn") {
                    self.reload_networks();
                }
                reply
            }
            ["pveam", "update"] => {
                let mut state = self.state();
                state.hosts.get_mut(host).unwrap().knows_appliances |= !state.no_internet;
                Reply::default()
            }
            ["pveam", "remove", volume] => {
                assert!(self.state().hosts.get_mut(host).unwrap().templates.remove(*volume));
                Reply::default()
            }
            ["modprobe", modules @ ..] => self.modprobe(host, modules),
            ["sysctl", "-n", "net.netfilter.nf_conntrack_max"] => {
                Reply::text(self.state().hosts[host].conntrack_max)
            }
            ["sysctl", "-n", "net.netfilter.nf_conntrack_tcp_be_liberal"] => {
                Reply::text(u8::from(self.state().hosts[host].liberal))
            }
            ["sysctl", .., "-w", setting]
                if setting.starts_with("net.netfilter.nf_conntrack_tcp_be_liberal=") =>
            {
                self.state().hosts.get_mut(host).unwrap().liberal = setting.ends_with("=1");
                Reply::default()
            }
            ["sysctl", "-w", setting] => {
                let value = setting.strip_prefix("net.netfilter.nf_conntrack_max=").unwrap().parse().unwrap();
                self.state().hosts.get_mut(host).unwrap().conntrack_max = value;
                Reply::default()
            }
            ["pct", "start", vmid] => self.start(host, vmid),
            _ => self.defined(host, argv),
        }
    }

    fn defined(&self, host: &str, argv: &[&str]) -> Reply {
        let line = argv.join(" ");
        let definition = DEFINITIONS.iter().find(|it| line.starts_with(&format!("{} ", it.0)));
        let (words, names, method, route) = definition.unwrap_or_else(|| panic!("no stand-in for `{line}`"));
        let (values, rest) = argv[words.split(' ').count()..].split_at(names.len());
        let (mut params, mut path) = (options(rest), route.replace("{node}", host));
        for (name, value) in names.iter().zip(values) {
            if path.contains(&format!("{{{name}}}")) {
                path = path.replace(&format!("{{{name}}}"), value);
            } else {
                params.insert((*name).into(), (*value).into());
            }
        }
        if *words == "pct config" {
            params.insert("output-format".into(), "pct".into());
        }
        self.call(host, method, &path, params)
    }

    fn call(&self, host: &str, method: &str, path: &str, mut params: Params) -> Reply {
        let format = params.remove("output-format");
        let outcome = self.state().call(host, method, path, params);
        if method != "GET" && path.contains("/lxc") {
            self.publish_guests();
        }
        match (outcome, format.as_deref()) {
            (Err(why), _) => Reply::failure(why),
            (Ok(Value::Null), _) => Reply::default(),
            (Ok(data), Some("json")) => Reply::text(data),
            (Ok(Value::Object(config)), Some("pct")) => {
                let line = |(key, value): (&String, &Value)| match (key.as_str(), value.as_str().unwrap()) {
                    ("description", text) => format!("{key}: {}%0A", percent_encoded(text)),
                    (_, text) => format!("{key}: {text}"),
                };
                Reply::text(config.iter().map(line).collect::<Vec<_>>().join("\n"))
            }
            (Ok(_), _) => Reply::text("┌─ a table ─┐"),
        }
    }

    /// A hookscript's failure after the start is only logged.
    fn start(&self, host: &str, vmid: &str) -> Reply {
        let config = self.state().guests[&vmid.parse().unwrap()].config.clone();
        let hook = |phase| {
            let script = config.get("hookscript").map(|it| it.replace("local:", "/var/lib/vz/"));
            script.map_or_else(Reply::default, |script| {
                self.host(host).run(&[script.as_str(), vmid, phase], b"")
            })
        };
        let before = hook("pre-start");
        if before.status != 0 {
            return before;
        }
        for bridge in config.values().filter_map(|it| it.split_once("bridge=")?.1.split(',').next()) {
            if self.host(host).enter(|| nix::net::if_::if_nametoindex(bridge)).is_err() {
                return Reply::failure(format!("bridge '{bridge}' does not exist"));
            }
        }
        let started = self.defined(host, &["pct", "start", vmid]);
        if started.status != 0 {
            return started;
        }
        let after = hook("post-start");
        Reply { status: 0, stdout: before.stderr + &after.stdout + &after.stderr, stderr: String::new() }
    }

    fn modprobe(&self, host: &str, words: &[&str]) -> Reply {
        let machine = self.host(host);
        let (modules, options) = if words[0] == "-a" { (&words[1..], &[][..]) } else { words.split_at(1) };
        machine.enter(|| {
            let configured = std::fs::read_dir("/etc/modprobe.d").into_iter().flatten().flatten();
            let configured: String = configured.flat_map(|it| std::fs::read_to_string(it.path())).collect();
            let is_large =
                configured.contains("\noptions ip_vs conn_tab_bits=20") || options == ["conn_tab_bits=20"];
            for folder in modules.iter().map(|module| format!("/sys/module/{module}")) {
                if std::fs::create_dir(&folder).is_ok() && folder.ends_with("/ip_vs") {
                    let bits = if is_large { b"20\n" } else { b"12\n" };
                    super::machine::write(&format!("{folder}/parameters/conn_tab_bits"), bits, 0o444);
                }
            }
        });
        Reply::default()
    }

    /// Gives every host that is online a bridge for each VNet, and applies its pending interfaces.
    pub fn reload_networks(&self) {
        let state = self.state().clone();
        let vnets = state.running_sdn.iter().filter(|(key, _)| key.0 == "vnets");
        let links = vnets.map(|((_, name), vnet)| {
            let is_vxlan = state.running_sdn[&("zones".into(), vnet["zone"].clone())]["type"] == "vxlan";
            format!("link add {name} mtu {} up type bridge\n", if is_vxlan { 1450 } else { 1500 })
        });
        let batch: String = links.collect();
        for (name, _) in state.hosts.iter().filter(|(_, host)| !host.offline) {
            let _ = self
                .host(name)
                .enter(|| std::fs::rename("/etc/network/interfaces.new", "/etc/network/interfaces"));
            // Those that exist are refused, which does no harm.
            self.host(name).run(&["/usr/bin/env", "ip", "-force", "-batch", "-"], batch.as_bytes());
        }
    }
}
