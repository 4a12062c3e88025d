//! What runs inside the containers: our package, the agent with its CA, and dnsmasq.

mod config;
mod dnsmasq;
mod edit;
pub mod lbctl;
mod membership;
mod reconfigure;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, ensure};
use lbagent_config::{DEFAULT_CA_KEY, DEFAULT_PATH as CONFIG};

pub use self::config::node_mtu;
use crate::command::is_newer;
use crate::containers::Container;
use crate::installation::Installation;
use crate::package::{self, Package};
use crate::report::listed;

const CA: &str = "/etc/lbmanager/ca.pem";
/// The last file that `lbagent init` writes.
const LBCTL_CONFIG: &str = "/etc/lbmanager/lbctl.yaml";

/// A container that has just started may not have its network or systemd yet.
const INSTALL: &str = r#"deb=/var/tmp/pontoon-agent.deb
trap 'rm -f $deb' EXIT
cat >$deb
chmod 644 $deb
echo "$1  $deb" | sha256sum --check --quiet >&2
shift
export DEBIAN_FRONTEND=noninteractive
dpkg --configure -a >&2 || true
for pause in 1 2 4 8 0; do apt-get update --error-on=any >&2 && break; sleep $pause; done
apt-get install --yes --no-install-recommends -o DPkg::Lock::Timeout=120 -o Dpkg::Options::=--force-confold $deb "$@" >&2"#;
/// /run is in memory, so the copy of a key never reaches the disk.
const IN_SCRATCH: &str = r#"dir=$(mktemp -d -p /run)
trap 'rm -rf "$dir"' EXIT
"#;
const JOIN: &str = r#"(umask 077 && cat >"$dir/ca.pem")
ln "$dir/ca.pem" "$dir/ca-key.pem"
lbagent init --host "$1" --join "$dir""#;
const START: &str = r#"for pause in 1 2 4 8; do systemctl show --property=Version >/dev/null 2>&1 && break; sleep $pause; done
lbagent check >&2
systemctl enable lbagent
systemctl start lbagent"#;

/// What a container has.
#[derive(Default)]
struct Contents {
    /// With their versions.
    packages: BTreeMap<String, String>,
    files: BTreeSet<String>,
    active_units: BTreeSet<&'static str>,
}

impl Contents {
    fn of(installation: &Installation, container: &Container) -> Result<Self> {
        let mut found = Self::default();
        if !container.running {
            return Ok(found);
        }
        let script = format!(
            r#"dpkg-query --show --showformat '${{db:Status-Status}} ${{Package}} ${{Version}}\n' "$@" 2>/dev/null || true
for path in {CONFIG} {LBCTL_CONFIG} {}; do [ ! -e $path ] || echo "file $path"; done
echo units $(systemctl is-active lbagent dnsmasq 2>/dev/null)"#,
            dnsmasq::FILES.join(" ")
        );
        for line in container
            .shell("looking", &script, &[vec![package::NAME], extras(installation)].concat(), b"")?
            .lines()
        {
            match Vec::from_iter(line.split_whitespace())[..] {
                ["installed", name, version] => found.packages.extend([(name.into(), version.into())]),
                ["file", path] => found.files.extend([path.into()]),
                ["units", agent, dnsmasq] => {
                    let units = [("lbagent", agent), ("dnsmasq", dnsmasq)].into_iter();
                    found.active_units =
                        units.filter(|(_, state)| *state == "active").map(|(unit, _)| unit).collect();
                }
                _ => {}
            }
        }
        Ok(found)
    }

    fn is_initialised(&self) -> bool {
        self.files.contains(LBCTL_CONFIG)
    }

    fn lacks(&self, packages: &[&str]) -> bool {
        packages.iter().any(|name| !self.packages.contains_key(*name))
    }
}

/// netcat carries SSH to the nodes.
fn extras(installation: &Installation) -> Vec<&'static str> {
    let settings = &installation.settings;
    let wanted = [
        ("netcat-openbsd", !settings.flat),
        ("dnsmasq", settings.dhcp),
        ("keepalived", settings.is_pair()),
        ("conntrackd", settings.is_pair()),
        ("bird2", !settings.bgp_peers.is_empty()),
    ];
    wanted.into_iter().filter(|(_, is_needed)| *is_needed).map(|(name, _)| name).collect()
}

/// Whether the agents will accept the settings. With `force`, what is in use may be taken away.
pub fn check(
    installation: &Installation,
    containers: &[Container],
    deb: &Package,
    force: bool,
) -> Result<()> {
    let mut is_configured = false;
    for container in containers {
        let found = Contents::of(installation, container)?;
        if let Some(installed) =
            found.packages.get(package::NAME).filter(|_| found.lacks(&extras(installation)))
        {
            ensure!(
                !is_newer(installed, &deb.version)?,
                "{} has version {installed}: run the installer of that release",
                container.name
            );
        }
        if containers.iter().any(|other| other.vmid.is_none()) {
            dnsmasq::check(installation, container, &found)?;
        }
        if found.files.contains(CONFIG) {
            reconfigure::new_text(installation, container)?;
            is_configured = true;
        }
    }
    // An existing file may have networks of the user's own, which new pools refer to.
    if !is_configured {
        config::validate(&config::text(&installation.settings, 0, None)?)?;
    }
    if !force {
        reconfigure::refuse_to_cut_off(installation, containers)?;
    }
    membership::check(installation, containers)
}

pub fn install(installation: &Installation, containers: &[Container], deb: &Package) -> Result<()> {
    let steps_before = installation.steps_taken();
    let mut all =
        containers.iter().map(|it| Ok((it, Contents::of(installation, it)?))).collect::<Result<Vec<_>>>()?;
    // Whoever has the CA goes first, so that a container that replaces another joins the survivor.
    all.sort_by_key(|(_, found)| !found.is_initialised());
    let (old, new) = all.split_at(all.partition_point(|(_, found)| found.is_initialised()).max(1));
    let first = old.first().context("there is no container")?.0;
    dnsmasq::reserve_leases(installation, containers)?;
    for (container, found) in old {
        equip(installation, container, found, deb, None)?;
    }
    membership::prepare(installation, first)?;
    let configured =
        old.iter().filter(|(_, found)| found.files.contains(CONFIG)).map(|(container, _)| *container);
    reconfigure::apply(installation, configured.collect())?;
    for (container, found) in new {
        equip(installation, container, found, deb, Some(first))?;
    }
    let ca = if old[0].1.is_initialised() { first.read(&[CA])? } else { String::new() };
    let due = lbctl::certificates_due(installation, &ca);
    if installation.steps_taken() > steps_before || !due.is_empty() {
        installation.step("wait until `lbctl status` finds the agents ready", || {
            lbctl::wait_until_ready(installation, first)
        })?;
    }
    due.into_iter().try_for_each(|client| lbctl::issue(installation, first, client))
}

/// Brings a container to where its agent runs. A new one takes its config and CA from `peer`.
fn equip(
    installation: &Installation,
    container: &Container,
    found: &Contents,
    deb: &Package,
    peer: Option<&Container>,
) -> Result<()> {
    let (settings, name, extras) = (&installation.settings, &container.name, extras(installation));
    // Before dnsmasq is installed, which would otherwise start on every interface.
    dnsmasq::configure(installation, container, found, peer)?;
    // An older package is never put over a newer.
    let installs = match found.packages.get(package::NAME) {
        Some(installed) => {
            is_newer(&deb.version, installed)? || (*installed == deb.version && found.lacks(&extras))
        }
        None => true,
    };
    // The agent runs a BIRD of its own.
    let debians_bird = format!("bird {name}");
    if installs {
        installation.step(
            format!("install {} in {name}", [&[package::NAME, &deb.version], &extras[..]].concat().join(" ")),
            || {
                if extras.contains(&"bird2") && found.lacks(&["bird2"]) {
                    installation.claim(&debians_bird)?;
                }
                let installed = container.shell(
                    "installing packages",
                    INSTALL,
                    &[&[deb.sha256.as_str()], &extras[..]].concat(),
                    &deb.content,
                );
                installed.map_err(|error| {
                    anyhow!(
                        "{error:#}\nFor this, the container must reach Debian's mirrors through its router"
                    )
                })
            },
        )?;
    }
    if installation.owns(&debians_bird) {
        let disable = || container.shell("stopping Debian's BIRD", "systemctl disable --now bird", &[], b"");
        installation.removing(&debians_bird, format!("turn off Debian's own BIRD in {name}"), disable)?;
    }
    if !found.files.contains(CONFIG) {
        installation.step(format!("write {CONFIG} in {name}"), || {
            let text = match peer {
                Some(peer) => {
                    config::from_peer(settings, &peer.read(&[CONFIG])?, peer.index, container.index)?
                }
                None => config::text(settings, container.index, node_mtu(installation, container)?)?,
            };
            reconfigure::note(installation, container)?;
            container.write_private(CONFIG, &text)
        })?;
    }
    if !found.is_initialised() {
        let address = settings.management[container.index].to_string();
        match peer {
            Some(peer) => installation.step(format!("give {name} the CA of {}", peer.name), || {
                let ca = peer.read(&[CA, DEFAULT_CA_KEY])?;
                container.shell(
                    "`lbagent init --join`",
                    &format!("{IN_SCRATCH}{JOIN}"),
                    &[&address],
                    ca.as_bytes(),
                )
            }),
            None => installation.step(format!("make a CA in {name}"), || {
                container.shell("`lbagent init`", r#"lbagent init --host "$1""#, &[&address], b"")
            }),
        }?;
    }
    // After an upgrade too: a version that rejects the config or does not start must not reach the peer.
    if installs || !found.active_units.contains("lbagent") {
        installation.step(format!("check and start the agent in {name}"), || {
            container.shell("starting the agent", START, &[], b"")
        })?;
    }
    if settings.dhcp && !found.active_units.contains("dnsmasq") {
        installation.step(format!("start dnsmasq in {name}"), || dnsmasq::restart(container))?;
    }
    Ok(())
}

/// The kernel serves on while an agent is down, so one that cannot say counts as in use.
pub fn refuse_if_serving(installation: &Installation, container: &Container) -> Result<()> {
    let found = Contents::of(installation, container)?;
    // An agent that was never initialised has never started.
    if container.running && !found.is_initialised() {
        return Ok(());
    }
    let mut served = lbctl::load_balancers(container)?;
    served.retain(|it| !crate::traffic::is_temporary(it));
    let names = listed(served.iter().map(|it| format!("{}/{}", it.owner, it.name)));
    ensure!(served.is_empty(), "it still serves {names}: delete the cluster first, or give --force");
    Ok(())
}
