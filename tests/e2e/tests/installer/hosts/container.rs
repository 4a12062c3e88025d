//! A container's commands. The agent's are the real ones, as far as they get without IPVS.

use std::collections::BTreeSet;
use std::sync::Mutex;

use serde_json::{Value, json};

use super::commands::{link_commands, stable};
use super::machine::{self, REAL};
use super::{Pve, Reply};

pub const COMMANDS: [&str; 5] = ["apt-get", "dpkg", "dpkg-query", "systemctl", "sysctl"];
const IN_DEBIAN: [&str; 5] = ["netcat-openbsd", "dnsmasq", "keepalived", "conntrackd", "bird2"];
const LISTS: &str = "/var/lib/apt/lists/fetched";
const UNREACHABLE: i32 = 5;

impl Pve {
    pub(super) fn container_command(&self, vmid: u32, argv: &[&str]) -> Reply {
        let guest = self.edit(|it| it.container(vmid).clone());
        let real = |argv: &[&str]| {
            let program = format!("{REAL}/{}", argv[0]);
            self.container(vmid).run(&[&[program.as_str()], &argv[1..]].concat(), b"")
        };
        if let Some(reply) = self.real_agents.get().and_then(|agents| agents(self, vmid, argv)) {
            return reply;
        }
        match argv {
            ["dpkg", "--configure", "-a"] | ["sysctl", "-w", "net.ipv4.ip_forward=0"] => Reply::default(),
            ["dpkg-query", "--show", "--showformat", format, names @ ..] => {
                assert_eq!(*format, r"${db:Status-Status} ${Package} ${Version}\n");
                let found = guest.packages.iter().filter(|(name, _)| names.contains(&name.as_str()));
                let lines: Vec<_> =
                    found.map(|(name, version)| format!("installed {name} {version}")).collect();
                Reply { status: (lines.len() < names.len()).into(), ..Reply::text(lines.join("\n")) }
            }
            ["apt-get", "update", "--error-on=any"] => {
                if !self.simulator.has_internet() {
                    // Succeeding spares the test the script's pauses, and the installation fails next.
                    return Reply::text("W: Temporary failure resolving 'deb.debian.org'");
                }
                self.container(vmid).write(LISTS, "");
                Reply::default()
            }
            ["apt-get", "install", "--yes", words @ ..] => self.install(vmid, words),
            ["systemctl", "show", "--property=Version"] => Reply::default(),
            ["systemctl", "is-active", units @ ..] => {
                let state =
                    |unit: &&str| if guest.active_units.contains(*unit) { "active" } else { "inactive" };
                Reply::text(units.iter().map(state).collect::<Vec<_>>().join("\n"))
            }
            ["systemctl", verb, .., unit] => self.control(vmid, verb, unit),
            ["lbagent", "init", ..] => real(argv),
            ["lbagent", "check"] if self.simulator.guest(vmid).unwrap().get("unprivileged") == Some("1") => {
                Reply::failure("error    permission to use IPVS")
            }
            ["lbagent", "check"] => real(&["lbagent", "check", "--config-only"]),
            ["lbctl", rest @ ..] => {
                // It gets as far as the connection only if its arguments, config and certificates are good.
                static TRIED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
                if TRIED.lock().unwrap().insert(stable(argv)) {
                    let reply = real(argv);
                    assert_eq!(reply.status, UNREACHABLE, "{argv:?}: {}", reply.stderr);
                }
                if !guest.active_units.contains("lbagent") {
                    return Reply { status: UNREACHABLE, ..Reply::failure("no agent could be reached") };
                }
                match rest {
                    ["status"] => Reply::text("No problems."),
                    ["status", "-o", "json"] => {
                        let mut agents = vec![json!({"role": "alone", "caughtUp": null})];
                        if self.is_in_a_pair(vmid) {
                            agents = vec![
                                json!({"role": "standby", "caughtUp": true}),
                                json!({"role": "active", "name": "k8s-lb1"}),
                            ];
                        }
                        // Nothing answers behind a faked agent's load balancers.
                        let problem = |name| json!({"message": format!("{name} has no backend")});
                        let problems: Vec<_> = guest.load_balancers.iter().map(problem).collect();
                        let status = if problems.is_empty() { 0 } else { 6 };
                        Reply { status, ..Reply::text(json!({"agents": agents, "problems": problems})) }
                    }
                    ["list", ..] => {
                        let all =
                            guest.load_balancers.iter().map(|name| json!({"owner": "k8s", "name": name}));
                        Reply::text(json!(all.collect::<Vec<_>>()))
                    }
                    ["create", name, ..] => {
                        self.edit(|it| it.container(vmid).load_balancers.push((*name).into()));
                        Reply::default()
                    }
                    ["delete", name] => {
                        self.edit(|it| it.container(vmid).load_balancers.retain(|it| it != name));
                        Reply::default()
                    }
                    ["cert", "issue", name, scope @ .., "--dir", dir, "-o", "json"] => {
                        self.issue(vmid, name, scope, dir)
                    }
                    _ => panic!("{argv:?} is not faked"),
                }
            }
            _ => panic!("{argv:?} is not faked"),
        }
    }

    fn is_in_a_pair(&self, vmid: u32) -> bool {
        let config = self.container(vmid).read("/etc/lbmanager/lbmanager.yaml");
        serde_saphyr::from_str::<Value>(&config).unwrap()["group"]["members"][1].is_object()
    }

    /// The administrator's files serve, under a comment that tells what was asked for.
    fn issue(&self, vmid: u32, name: &str, scope: &[&str], dir: &str) -> Reply {
        let container = self.container(vmid);
        for ending in [".pem", "-key.pem"] {
            let text = format!(
                "# {}\n{}",
                scope.join(" "),
                container.read(&format!("/etc/lbmanager/lbctl{ending}"))
            );
            container.enter(|| machine::write(&format!("{dir}/{name}{ending}"), text.as_bytes(), 0o600));
        }
        let end = jiff::Timestamp::now().as_second() + 1095 * 24 * 3600;
        Reply::text(json!({"notAfter": jiff::Timestamp::from_second(end).unwrap().to_string()}))
    }

    fn install(&self, vmid: u32, words: &[&str]) -> Reply {
        let container = self.container(vmid);
        let names: Vec<_> =
            words.iter().filter(|word| !word.starts_with('-') && !word.contains('=')).collect();
        let had = self.edit(|it| it.container(vmid).packages.clone());
        let needed = names[1..].iter().map(|it| **it).chain(["nftables"]).filter(|it| !had.contains_key(*it));
        let mut new: Vec<_> = needed.map(|name| (name.to_owned(), "1".to_owned())).collect();
        assert!(
            new.iter().all(|(name, _)| name == "nftables" || IN_DEBIAN.contains(&name.as_str())),
            "{new:?}"
        );
        if !new.is_empty() && (!self.simulator.has_internet() || !container.has(LISTS)) {
            return Reply { status: 100, ..Reply::failure("E: Unable to fetch some archives") };
        }
        let shown = container.run(&["/usr/bin/dpkg-deb", "--show", names[0]], b"").succeeded();
        let (name, version) = shown.trim().split_once('\t').unwrap();
        new.push((name.into(), version.into()));
        self.link_programs(vmid);
        self.edit(|it| it.container(vmid).packages.extend(new));
        Reply::default()
    }

    /// As the agent's package puts them there.
    pub fn link_programs(&self, vmid: u32) {
        self.container(vmid).enter(|| link_commands("/usr/bin", &["lbagent", "lbctl"]));
    }

    fn control(&self, vmid: u32, verb: &str, unit: &str) -> Reply {
        let container = self.container(vmid);
        if (verb, unit) == ("restart", "dnsmasq") {
            let tested = container
                .run(&["/usr/sbin/dnsmasq", "--test", "--conf-file=/etc/dnsmasq.d/pontoon.conf"], b"");
            if tested.status != 0 {
                return tested;
            }
        }
        if (verb, unit) == ("start", "lbagent") && !container.has("/etc/lbmanager/cert.pem") {
            return Reply::failure("Job for lbagent.service failed");
        }
        self.edit(|systems| {
            let software = systems.container(vmid);
            match verb {
                "enable" => software.enabled_units.insert(unit.into()),
                "start" | "restart" => software.active_units.insert(unit.into()),
                "stop" => software.active_units.remove(unit),
                "disable" => software.enabled_units.remove(unit) | software.active_units.remove(unit),
                "reload" if software.active_units.contains(unit) => true,
                "reload" => return Reply::failure(format!("{unit}.service is not active, cannot reload.")),
                _ => panic!("systemctl {verb} is not faked"),
            };
            Reply::default()
        })
    }
}
