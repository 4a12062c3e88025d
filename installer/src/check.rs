//! `--check`: the harmless part of the traffic test, and a report that a user can attach to a bug.

mod secrets;

use std::fmt::{Display, Write};
use std::path::Path;

use anyhow::Result;
use lbagent_config::DEFAULT_PATH;

use self::secrets::Secrets;
use crate::containers::{self, Container};
use crate::host::Host;
use crate::installation::Installation;
use crate::record::write_private;
use crate::report::{joined, printable, say, with_progress};
use crate::traffic::{self, Findings};

/// Runs each of its arguments as a command line. One that fails shows as much as one that succeeds.
const TRANSCRIPT: &str = r#"for line; do echo "\$ $line"; eval "$line" 2>&1 || echo "(status $?)"; done"#;
const ON_HOST: [&str; 6] = [
    "uname -r",
    "ip -brief address",
    "ip route",
    "ip -details link show type vxlan",
    "bridge link",
    "grep . /proc/sys/net/netfilter/nf_conntrack_max /proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal",
];
const IN_CONTAINER: [&str; 6] = [
    "systemctl is-active lbagent",
    "lbagent check",
    "lbctl status",
    "lbctl list",
    "ip -netns LB address",
    "journalctl --unit lbagent --lines 200 --no-pager",
];
/// The rest of a container's options can hold anything, as its notes and its environment can.
const CONTAINER_OPTIONS: [&str; 7] =
    ["cores", "features", "memory", "net", "onboot", "ostype", "unprivileged"];

pub fn run(installation: &Installation) -> Result<()> {
    // What would stop another run is a finding here, since that is when the report is needed.
    let mut findings = Findings::begin();
    findings.prepare("the quorum", || installation.cluster.check_quorum());
    let members = installation.settings.members().into_iter().enumerate();
    let containers = &Vec::from_iter(
        members.filter_map(|(index, name)| findings.prepare(&name, || containers::plan(installation, index))),
    );
    let findings = traffic::send(installation, containers, false, findings);
    let report = with_progress("", || report(installation, containers, &findings));
    // Not among the credential files, one of which could be attached by mistake.
    let path = format!("/root/pontoon-{}-report.txt", installation.settings.name);
    write_private(Path::new(&path), &report)?;
    say(format!(
        "The report is in {path}. It holds no secrets, but it names your hosts, addresses and Services."
    ));
    findings.into_result()
}

fn report(installation: &Installation, containers: &[Container], findings: &Findings) -> String {
    let Installation { cluster, settings, .. } = installation;
    let (mut text, mut secrets) = (String::new(), Secrets::of(&installation.record()));
    let mut section = |title: &str, body: Result<String>| {
        let body = body.unwrap_or_else(|error| format!("error: {error:#}"));
        let _ = writeln!(text, "== {title}\n{}\n", body.trim_end());
    };
    let state = |host: &Host| {
        format!("{} {} {}", host.name, host.address, if host.online { "online" } else { "offline" })
    };
    let (version, now) = (env!("CARGO_PKG_VERSION"), jiff::Timestamp::now());
    section(
        "Run",
        Ok(format!(
            "setup-proxmox {version} on {}, Proxmox VE {}, at {now:.0}",
            cluster.local.name, cluster.version
        )),
    );
    section("Hosts", lines(cluster.hosts.iter().map(|host| state(host))));
    section("Options", lines(settings.options.iter().map(|(key, value)| format!("{key}: {value}"))));
    section("Test traffic", Ok(findings.to_string()));
    for host in
        cluster.online().filter(|host| host.local || containers.iter().any(|it| it.host.name == host.name))
    {
        section(&format!("Host {}", host.name), host.shell("looking", TRANSCRIPT, &ON_HOST, b""));
    }
    for container in containers {
        let Container { name, host, .. } = container;
        section(
            &format!("Container {name}, {} on {}", container.id(), host.name),
            container_options(container),
        );
        if !container.running {
            section(&format!("Agent {name}"), Ok("The container is stopped.".into()));
            continue;
        }
        section(&format!("Agent {name}"), container.shell("looking", TRANSCRIPT, &IN_CONTAINER, b""));
        let config = container.read(&[DEFAULT_PATH]).and_then(|config| secrets.take_from_config(&config));
        section(&format!("{DEFAULT_PATH} in {name}"), config);
    }
    printable(secrets.hide(&text))
}

fn lines(items: impl Iterator<Item = impl Display>) -> Result<String> {
    Ok(joined(items, "\n"))
}

fn container_options(container: &Container) -> Result<String> {
    let guest = container.guest()?;
    let is_shown =
        |key: &str| CONTAINER_OPTIONS.contains(&key.trim_end_matches(|it: char| it.is_ascii_digit()));
    lines(guest.config.iter().filter(|(key, _)| is_shown(key)).map(|(key, value)| format!("{key}: {value}")))
}
