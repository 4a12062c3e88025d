//! The privileged containers in which the agents run.

mod checks;
mod devices;
mod os_template;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

pub use self::checks::{check, check_removal};
pub use self::devices::{DNSMASQ_NIC, OUTSIDE_NIC, PEER_NIC, VNET_NIC, disconnect_unused};
use crate::guests::{Guest, guests};
use crate::host::{Host, NODES, WRITE_FILE};
use crate::installation::Installation;
use crate::kernel;
use crate::report::listed;

const BASE_MIB: u64 = 512;
/// conntrackd keeps each connection in its cache, which the agent limits to so many entries.
const MOST_CACHED: u64 = 1 << 22;
const CACHE_ENTRY_BYTES: u64 = 512;
/// `pct exec` passes on the host's environment, whose locale the container lacks.
const PREAMBLE: &str = "export LC_ALL=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n";

#[derive(Clone)]
pub struct Container {
    /// Its place among the management addresses.
    pub index: usize,
    pub name: String,
    pub host: Arc<Host>,
    /// `None` until it is made.
    pub vmid: Option<u32>,
    pub running: bool,
}

impl Container {
    /// Its VMID, or in a dry run what stands for it.
    pub fn id(&self) -> String {
        self.vmid.map_or_else(|| format!("<{}>", self.name), |vmid| vmid.to_string())
    }

    /// Its place in the API.
    pub fn path(&self) -> String {
        format!("/nodes/{}/lxc/{}", self.host.name, self.id())
    }

    pub fn guest(&self) -> Result<Guest> {
        let guest = guests()?.into_iter().find(|guest| Some(guest.vmid) == self.vmid);
        guest.with_context(|| format!("{} has just been destroyed", self.name))
    }

    /// Values reach the script as its arguments, so that they stay text.
    pub fn shell(&self, shown: &str, script: &str, args: &[&str], stdin: &[u8]) -> Result<String> {
        let (id, script) = (self.id(), format!("{PREAMBLE}{script}"));
        let argv = [&["pct", "exec", &id, "--", "sh", "-ec", &script, "sh"], args].concat();
        self.host.run_with(&format!("{shown} in {}", self.name), &argv, stdin)
    }

    pub fn write(&self, path: &str, text: &str) -> Result<()> {
        self.shell(&format!("writing {path}"), WRITE_FILE, &[path], text.as_bytes()).map(drop)
    }

    /// Only root can read the file.
    pub fn write_private(&self, path: &str, text: &str) -> Result<()> {
        let script = format!("mkdir -p \"${{1%/*}}\"\numask 077\n{WRITE_FILE}");
        self.shell(&format!("writing {path}"), &script, &[path], text.as_bytes()).map(drop)
    }

    pub fn read(&self, paths: &[&str]) -> Result<String> {
        self.shell(&format!("reading {}", listed(paths)), r#"cat "$@""#, paths, b"")
    }

    fn pct(&self, verb: &str, options: &[&str]) -> Result<String> {
        self.host.run_with(&format!("`pct {verb}`"), &[&["pct", verb, &self.id()], options].concat(), b"")
    }
}

/// A container is ours only at the recorded VMID and with our mark, on whichever host it is by now.
pub fn locate(installation: &Installation, index: usize) -> Result<Option<Container>> {
    let name = installation.settings.member(index);
    let Some(vmid) = installation.record().vmids.get(&name).copied() else { return Ok(None) };
    let Some(guest) = guests()?.into_iter().find(|guest| guest.vmid == vmid && guest.is_container) else {
        return Ok(None);
    };
    if !is_ours(installation, &name, &guest)? {
        return Ok(None);
    }
    let host = installation.cluster.find(&guest.host).cloned().with_context(|| {
        format!(
            "{name} is on {0}, which is not in the cluster: if that host is gone for good, delete \
             {NODES}/{0}/lxc/{vmid}.conf, then run this again",
            guest.host
        )
    })?;
    ensure!(
        host.online,
        "{name} is on {}, which is offline: bring that back, then run this again",
        host.name
    );
    let container = Container { index, name, host, vmid: Some(vmid), running: false };
    let running =
        installation.api.get(&format!("{}/status/current", container.path()))?["status"] == "running";
    Ok(Some(Container { running, ..container }))
}

fn is_ours(installation: &Installation, name: &str, guest: &Guest) -> Result<bool> {
    let (Guest { vmid, host, .. }, mark) = (guest, installation.mark());
    if let Some("create" | "destroyed") = guest.config.lock() {
        bail!(
            "container {vmid} is half made or half destroyed. Wait until its task has ended. If none runs and it is \
             {name}, run `pct unlock {vmid} && pct destroy {vmid}` on {host}"
        );
    }
    let is_marked = guest.notes.contains(&mark);
    ensure!(
        is_marked || guest.config.name() != Some(name),
        "container {vmid} is named {name} but lacks our mark. If it is ours, put the line `{mark}` back into its \
         notes. If it is not, rename it"
    );
    // Both of a pair have the mark, and one can have got the VMID that was meant for the other.
    let is_the_other = [0, 1]
        .map(|index| installation.settings.member(index))
        .iter()
        .any(|other| other != name && guest.config.name() == Some(other));
    Ok(is_marked && !is_the_other)
}

/// Those that exist, including a second one that the settings no longer have.
pub fn existing(installation: &Installation) -> Result<Vec<Container>> {
    (0..2).filter_map(|index| locate(installation, index).transpose()).collect()
}

/// One for each management address, whether or not it exists.
pub fn planned(installation: &Installation) -> Result<Vec<Container>> {
    (0..installation.settings.management.len()).map(|index| plan(installation, index)).collect()
}

pub fn plan(installation: &Installation, index: usize) -> Result<Container> {
    if let Some(container) = locate(installation, index)? {
        return Ok(container);
    }
    let settings = &installation.settings;
    let host = installation.cluster.host(settings.items("hosts").get(index).unwrap_or(&""))?;
    Ok(Container { index, name: settings.member(index), host, vmid: None, running: false })
}

/// The names of a host's usable storages for one kind of content, the roomiest first.
pub fn storages(installation: &Installation, host: &Host, content: &str) -> Result<Vec<String>> {
    let mut found = host.storages(&installation.api)?;
    found.retain(|storage| storage.available && storage.holds(content));
    found.sort_by(|a, b| (b.free_bytes, &a.name).cmp(&(a.free_bytes, &b.name)));
    Ok(found.into_iter().map(|storage| storage.name).collect())
}

fn asked_vmid(installation: &Installation, container: &Container) -> Option<u32> {
    installation.settings.items("vmid").get(container.index)?.parse().ok()
}

/// Each of a pair holds as many connections as either host allows.
fn memory_mib(containers: &[Container]) -> Result<u64> {
    let mut entries = 0;
    for container in containers.iter().filter(|_| containers.len() > 1) {
        entries = entries.max(kernel::conntrack_limit(&container.host)?.min(MOST_CACHED));
    }
    Ok(BASE_MIB + (entries * CACHE_ENTRY_BYTES).div_ceil(1 << 20))
}

pub fn install(installation: &Installation, containers: &mut [Container]) -> Result<()> {
    let memory = memory_mib(containers)?;
    for container in containers {
        let (name, host) = (container.name.clone(), container.host.name.clone());
        if container.vmid.is_none() {
            os_template::install(installation, &container.host)?;
            let what = format!("make the privileged container {name} on {host}, to start at boot");
            installation.step(what, || create(installation, container, memory))?;
        } else {
            // Proxmox applies both to a running container.
            let guest = container.guest()?;
            if guest.config.memory_mib() < memory {
                installation.step(format!("give {name} {memory} MiB"), || {
                    container.pct("set", &["--memory", &memory.to_string()])
                })?;
            }
            devices::connect_missing(installation, container, &guest)?;
        }
        if !container.running {
            installation.step(format!("start {name}"), || {
                container.pct("start", &[]).map(|_| container.running = true)
            })?;
        }
    }
    Ok(())
}

fn create(installation: &Installation, container: &mut Container, memory: u64) -> Result<()> {
    let (settings, host) = (&installation.settings, &container.host);
    let vmid = match asked_vmid(installation, container) {
        Some(vmid) => vmid,
        None => installation.api.call(async |client| client.next_vmid().await)?.get(),
    };
    let storage = match settings.options.get("disk-storage") {
        Some(storage) => storage.clone(),
        None => storages(installation, host, "rootdir")?
            .into_iter()
            .next()
            .context("no storage takes containers")?,
    };
    let mut options = vec![os_template::find(installation, host)?.context("the container template is gone")?];
    let values = [
        ("hostname", container.name.clone()),
        ("description", format!("Pontoon's load balancer. Keep the next line.\n\n{}", installation.mark())),
        ("tags", "pontoon".into()),
        ("ostype", "debian".into()),
        ("unprivileged", "0".into()),
        ("features", "nesting=1".into()),
        ("cores", "2".into()),
        ("memory", memory.to_string()),
        ("swap", "0".into()),
        ("rootfs", format!("{storage}:4")),
        ("nameserver", settings.items("dns").join(" ")),
        // Guests with no order start after it and stop before it.
        ("onboot", "1".into()),
        ("startup", "order=1,up=10".into()),
    ];
    options.extend(values.into_iter().flat_map(|(key, value)| [format!("--{key}"), value]));
    let devices = devices::wanted(settings, container.index);
    options.extend(
        devices.into_iter().flat_map(|(number, device)| [format!("--net{number}"), device.to_string()]),
    );
    installation.update_record(|record| {
        record.vmids.insert(container.name.clone(), vmid);
        record.configured.remove(&container.name);
    })?;
    container.vmid = Some(vmid);
    container.pct("create", &Vec::from_iter(options.iter().map(String::as_str))).map(drop)
}

pub fn destroy(installation: &Installation, container: &Container) -> Result<()> {
    let what = format!(
        "stop and destroy container {}, {}, on {}",
        container.id(),
        container.name,
        container.host.name
    );
    installation.step(what, || container.pct("destroy", &["--force", "1", "--purge", "1"]))
}

pub fn remove(installation: &Installation, containers: &[Container]) -> Result<()> {
    containers.iter().try_for_each(|container| destroy(installation, container))?;
    os_template::remove(installation)
}
