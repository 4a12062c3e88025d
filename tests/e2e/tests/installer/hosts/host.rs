//! A host's commands that are not Proxmox's own, and its bridges.

use pontoon_simulator::HostState;
use serde_json::Value;

use super::{Pve, Reply, machine};

pub const COMMANDS: [&str; 10] =
    ["dpkg-query", "pvesh", "pct", "pveum", "pveam", "pvesm", "ssh", "modprobe", "sysctl", "wget"];
const LIMIT: &str = "net.netfilter.nf_conntrack_max";
const LIBERAL: &str = "net.netfilter.nf_conntrack_tcp_be_liberal";
/// Tells a VNet's bridge from one that a test has made.
const OF_SDN: &str = "sdn";

impl Pve {
    pub(super) fn host_command(&self, host: &str, argv: &[&str], stdin: &[u8]) -> Reply {
        match argv {
            ["sh", rest @ ..] => self.host(host).run(&[&["/bin/sh"], rest].concat(), stdin),
            ["ssh", options @ .., target, "--", command] => self.ssh(options, target, command, stdin),
            ["dpkg-query", "--show", "--showformat", "${Version}", "pve-container"] => {
                Reply::text(self.simulator.hosts()[host].container_tools.map(|it| it.to_string()).join("."))
            }
            ["wget", .., "--output-document=-", url] => match self.simulator.download(url) {
                Some(file) => Reply::text(String::from_utf8_lossy(&file)),
                None => Reply { status: 4, ..Reply::failure(format!("wget: cannot fetch {url}")) },
            },
            ["modprobe", modules @ ..] => self.modprobe(host, modules),
            ["sysctl", "-n", LIMIT] => Reply::text(self.edit(|it| it.host(host).conntrack_max)),
            ["sysctl", "-n", LIBERAL] => Reply::text(self.edit(|it| u8::from(it.host(host).liberal))),
            ["sysctl", .., "-w", setting] => {
                self.edit(|systems| match setting.split_once('=').unwrap() {
                    (LIMIT, value) => systems.host(host).conntrack_max = value.parse().unwrap(),
                    (LIBERAL, value) => systems.host(host).liberal = value == "1",
                    _ => panic!("{setting} is not faked"),
                });
                Reply::default()
            }
            _ => self.proxmox_command(host, argv, stdin),
        }
    }

    fn ssh(&self, options: &[&str], target: &str, command: &str, stdin: &[u8]) -> Reply {
        let found =
            self.simulator.hosts().into_iter().find(|(_, it)| target == format!("root@{}", it.address));
        let (name, found) = found.expect("ssh goes only to the cluster's hosts");
        assert!(
            options.contains(&"BatchMode=yes") && options.contains(&format!("HostKeyAlias={name}").as_str())
        );
        if found.state != HostState::Online {
            return Reply::failure("ssh: connect: No route to host");
        }
        self.host(&name).run(&["/bin/sh", "-c", command], stdin)
    }

    fn modprobe(&self, host: &str, words: &[&str]) -> Reply {
        let (modules, options) = if words[0] == "-a" { (&words[1..], &[][..]) } else { words.split_at(1) };
        self.host(host).enter(|| {
            let configured = std::fs::read_dir("/etc/modprobe.d").into_iter().flatten().flatten();
            let configured: String = configured.flat_map(|it| std::fs::read_to_string(it.path())).collect();
            let is_large =
                configured.contains("\noptions ip_vs conn_tab_bits=20") || options == ["conn_tab_bits=20"];
            for folder in modules.iter().map(|module| format!("/sys/module/{module}")) {
                if std::fs::create_dir(&folder).is_ok() && folder.ends_with("/ip_vs") {
                    let bits = if is_large { b"20\n" } else { b"12\n" };
                    machine::write(&format!("{folder}/parameters/conn_tab_bits"), bits, 0o444);
                }
            }
        });
        Reply::default()
    }

    /// Each with whether SDN has made it.
    fn bridges(&self, host: &str) -> Vec<(String, bool)> {
        let listed =
            self.host(host).run(&["/usr/bin/env", "ip", "-json", "link", "show", "type", "bridge"], b"");
        let links: Vec<Value> = serde_json::from_str(&listed.stdout).unwrap();
        links.iter().filter_map(|it| Some((it["ifname"].as_str()?.into(), it["ifalias"] == OF_SDN))).collect()
    }

    /// Tells the simulator of the bridges that a test has made.
    pub(super) fn report_bridges(&self, host: &str) {
        let bridges = self.bridges(host).into_iter().map(|(name, _)| name);
        self.simulator
            .edit_host(host, |host| host.bridges = bridges.filter(|it| !host.vnets.contains(it)).collect());
    }

    /// Gives every host that is online a bridge for each of its VNets, and applies its pending interfaces.
    pub fn reload_networks(&self) {
        let sdn = self.simulator.configuration().running_sdn;
        let mtu = |vnet: &str| {
            let zone = &sdn[&("zones".into(), sdn[&("vnets".into(), vnet.into())]["zone"].clone())];
            zone.get("mtu").map_or(if zone["type"] == "vxlan" { "1450" } else { "1500" }, String::as_str)
        };
        for (name, host) in self.simulator.hosts().iter().filter(|(_, it)| it.state == HostState::Online) {
            let (machine, present) = (self.host(name), self.bridges(name));
            let _ =
                machine.enter(|| std::fs::rename("/etc/network/interfaces.new", "/etc/network/interfaces"));
            let gone = present.iter().filter(|(bridge, of_sdn)| *of_sdn && !host.vnets.contains(bridge));
            let new = host.vnets.iter().filter(|vnet| present.iter().all(|(bridge, _)| bridge != *vnet));
            let add = |vnet: &String| {
                format!("link add {vnet} mtu {} up type bridge\nlink set {vnet} alias {OF_SDN}\n", mtu(vnet))
            };
            let batch: String =
                gone.map(|(bridge, _)| format!("link delete {bridge}\n")).chain(new.map(add)).collect();
            if !batch.is_empty() {
                machine.run(&["/usr/bin/env", "ip", "-batch", "-"], batch.as_bytes()).succeeded();
            }
        }
    }
}
