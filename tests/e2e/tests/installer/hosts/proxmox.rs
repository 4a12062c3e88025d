//! Proxmox's own commands. Each is turned into the API call that its source defines it as.

use pontoon_simulator::{Params, Refusal, Task, Version};
use serde_json::Value;

use super::{Pve, Reply};

/// The words, the names of the arguments that follow them, and the call.
#[rustfmt::skip]
const DEFINITIONS: [(&str, &[&str], &str, &str); 23] = [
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
    ("pveum acl delete", &["path"], "PUT", "/access/acl"),
    ("pveum pool add", &["poolid"], "POST", "/pools"),
    ("pveum pool modify", &["poolid"], "PUT", "/pools"),
    ("pveum pool delete", &["poolid"], "DELETE", "/pools"),
    ("pveam remove", &["volume"], "DELETE", "/nodes/{node}/storage/{storage}/content/{volume}"),
];
const VERBS: [(&str, &str); 4] = [("get", "GET"), ("create", "POST"), ("set", "PUT"), ("delete", "DELETE")];

fn options(words: &[&str]) -> Params {
    let (mut params, mut words) = (Params::new(), words.iter().copied());
    while let Some(word) = words.next() {
        assert!(word.starts_with('-'), "{word} is not an option");
        let name = word.trim_start_matches('-');
        let (name, value) = name.split_once('=').unwrap_or_else(|| (name, words.next().expect("a value")));
        assert!(params.insert(name.into(), value.into()).is_none(), "{name} is given twice");
    }
    params
}

/// As Proxmox writes a description.
pub fn percent_encoded(text: &str) -> String {
    let plain = |byte: u8| (b' '..=b'~').contains(&byte) && !b":%".contains(&byte);
    text.bytes()
        .map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}

fn refused(Refusal { status, message, errors }: Refusal) -> Reply {
    let faults: String = errors.iter().map(|(name, fault)| format!("\n{name}: {fault}")).collect();
    match status {
        400 => Reply::failure(format!("400 {message}{faults}")),
        595.. => Reply::failure(format!("ssh: connect: {message}\nproxy handler failed: exit code 255")),
        _ => Reply::failure(message),
    }
}

/// A task runs in the foreground. Its failure does not change the exit status by itself.
fn logged(task: Option<&Task>) -> Reply {
    let Some(task) = task else { return Reply::default() };
    let failure = task.exit.iter().filter(|exit| *exit != "OK" && !exit.starts_with("WARNINGS"));
    let lines = |line: &String| format!("{line}\n");
    Reply { status: 0, stdout: task.log.iter().map(lines).collect(), stderr: failure.map(lines).collect() }
}

fn formatted(data: &Value, format: Option<&str>) -> String {
    match (data, format) {
        (Value::Null, _) => String::new(),
        (_, Some("json")) => format!("{data}\n"),
        (Value::String(text), _) => format!("{text}\n"),
        _ => "┌─ a table ─┐\n".into(),
    }
}

impl Pve {
    pub(super) fn proxmox_command(&self, host: &str, argv: &[&str], stdin: &[u8]) -> Reply {
        match argv {
            // As on 9.2.7 to 9.2.11.
            ["pvesh", "get", "/cluster/firewall/options", ..] if self.simulator.version() == Version::V9 => {
                Reply::failure("unknown schema type (not an object?)")
            }
            ["pvesh", verb, path, rest @ ..] => self.pvesh(host, verb, path, options(rest)),
            ["pct", "exec", vmid, "--", command @ ..] => {
                let vmid = vmid.parse().unwrap();
                if !self.simulator.guest(vmid).is_some_and(|guest| guest.host == host && guest.running) {
                    return Reply::failure(format!("container '{vmid}' not running!"));
                }
                self.container(vmid).run(&[&["/usr/bin/env"], command].concat(), stdin)
            }
            ["pct", "start", vmid] => self.start(host, vmid),
            ["pct", "unlock", vmid] => {
                self.simulator.edit_guest(vmid.parse().unwrap(), |guest| _ = guest.config.remove("lock"));
                Reply::default()
            }
            ["pveam", "update"] => {
                let reachable = self.simulator.has_internet();
                self.simulator.edit_host(host, |host| host.knows_appliances |= reachable);
                Reply::default()
            }
            _ => self.defined(host, argv),
        }
    }

    fn pvesh(&self, host: &str, verb: &str, path: &str, mut params: Params) -> Reply {
        let (_, method) = VERBS.iter().find(|it| it.0 == verb).unwrap();
        let format = params.remove("output-format");
        let target = path.strip_prefix("/nodes/").and_then(|rest| rest.split('/').next());
        if let Some(target) = target.filter(|_| path.ends_with("/network")) {
            self.report_bridges(target);
        }
        let (mut data, task) = match self.simulator.call_on(host, method, path, params) {
            Ok(outcome) => outcome,
            Err(refusal) => return refused(refusal),
        };
        if (verb, path) == ("set", "/cluster/sdn") {
            self.reload_networks();
        }
        let mut reply = logged(task.as_ref());
        // From another host, the log and the result come as one string, with no line breaks.
        if target.is_some_and(|target| target != host) && !reply.stdout.is_empty() {
            data = format!("{}{data}", std::mem::take(&mut reply.stdout).replace('\n', "")).into();
        }
        reply.stdout += &formatted(&data, format.as_deref());
        reply
    }

    fn defined(&self, host: &str, argv: &[&str]) -> Reply {
        let line = argv.join(" ");
        let definition = DEFINITIONS.iter().find(|it| line.starts_with(&format!("{} ", it.0)));
        let (words, names, method, route) = definition.unwrap_or_else(|| panic!("`{line}` is not simulated"));
        let (values, rest) = argv[words.split(' ').count()..].split_at(names.len());
        let (mut params, mut path) = (options(rest), route.replace("{node}", host));
        match *words {
            "pct set" | "pct start" => self.report_bridges(host),
            "pveum acl delete" => _ = params.insert("delete".into(), "1".into()),
            "pveam remove" => path = path.replace("{storage}", values[0].split(':').next().unwrap()),
            _ => {}
        }
        for (name, value) in names.iter().zip(values) {
            if path.contains(&format!("{{{name}}}")) {
                path = path.replace(&format!("{{{name}}}"), value);
            } else {
                params.insert((*name).into(), (*value).into());
            }
        }
        let format = params.remove("output-format");
        match self.simulator.call_on(host, method, &path, params) {
            Err(refusal) => refused(refusal),
            Ok((Value::Object(config), _)) if *words == "pct config" => {
                let line = |(key, value): (&String, &Value)| match (key.as_str(), value.as_str()) {
                    ("digest", _) => String::new(),
                    ("description", Some(text)) => format!("{key}: {}\n", percent_encoded(text)),
                    (_, Some(text)) => format!("{key}: {text}\n"),
                    _ => format!("{key}: {value}\n"),
                };
                Reply { stdout: config.iter().map(line).collect(), ..Reply::default() }
            }
            Ok((data, None)) => Reply { stdout: formatted(&data, format.as_deref()), ..Reply::default() },
            // pct passes on the failure of a task, and pveam does not.
            Ok((_, task)) => {
                let reply = logged(task.as_ref());
                Reply { status: if argv[0] == "pct" && !reply.stderr.is_empty() { 255 } else { 0 }, ..reply }
            }
        }
    }

    /// A hookscript's failure after the start is only logged.
    fn start(&self, host: &str, vmid: &str) -> Reply {
        let guest = self.simulator.guest(vmid.parse().unwrap()).unwrap();
        let hook = |phase| {
            let script = guest.get("hookscript").map(|it| it.replace("local:", "/var/lib/vz/"));
            script.map_or_else(Reply::default, |script| {
                self.host(host).run(&[script.as_str(), vmid, phase], b"")
            })
        };
        let before = hook("pre-start");
        if before.status != 0 {
            return before;
        }
        let started = self.defined(host, &["pct", "start", vmid]);
        if started.status != 0 {
            return started;
        }
        self.publish_guests();
        let after = hook("post-start");
        Reply { status: 0, stdout: before.stderr + &after.stdout + &after.stderr, stderr: String::new() }
    }
}
