//! A Proxmox host: its shell, which is reached by SSH unless it is this one, and its network.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, ensure};
use ipnet::{IpNet, Ipv4Net};
use pontoon_proxmox::{HostStatus, Storage};
use serde_json::Value;

use crate::api::{Api, text};
use crate::command;

pub const NODES: &str = "/etc/pve/nodes";
/// For `sh -c`: writes standard input to the file $1, whole or not at all.
pub const WRITE_FILE: &str = r#"mkdir -p "${1%/*}" && cat >"$1.new" && mv "$1.new" "$1""#;

#[derive(Debug, Clone)]
pub struct Link {
    pub mtu: u32,
    pub addresses: Vec<IpNet>,
}

pub type Links = BTreeMap<String, Link>;

#[derive(Debug, Clone)]
pub struct Route {
    pub destination: Ipv4Net,
    pub gateway: Option<Ipv4Addr>,
    pub device: String,
}

#[derive(Debug)]
pub struct Host {
    pub name: String,
    /// Empty if Proxmox knows none.
    pub address: String,
    pub online: bool,
    pub local: bool,
    links: Mutex<Option<Arc<Links>>>,
    storages: OnceLock<Vec<Storage>>,
}

impl From<HostStatus> for Host {
    fn from(HostStatus { name, ip, online, local, .. }: HostStatus) -> Self {
        Self {
            name,
            address: ip.unwrap_or_default(),
            online,
            local,
            links: Mutex::default(),
            storages: OnceLock::new(),
        }
    }
}

impl Host {
    pub fn run(&self, argv: &[&str]) -> Result<String> {
        self.run_with(&format!("`{}`", argv.join(" ")), argv, b"")
    }

    /// An error names the command as `shown`.
    pub fn run_with(&self, shown: &str, argv: &[&str], stdin: &[u8]) -> Result<String> {
        let shown = format!("{shown} on {}", self.name);
        if self.local {
            return command::run(&shown, argv, stdin);
        }
        let line = self.command_line(argv)?;
        command::run(&shown, &Vec::from_iter(line.iter().map(String::as_str)), stdin)
    }

    /// What must be started here for `argv` to run on this host.
    pub fn command_line(&self, argv: &[&str]) -> Result<Vec<String>> {
        if self.local {
            return Ok(argv.iter().map(|word| (*word).into()).collect());
        }
        ensure!(self.online, "{} is offline: bring it back, or take it out of the cluster", self.name);
        // The hosts trust each other under these options, which are Proxmox's own.
        let mut options =
            vec!["BatchMode=yes".into(), format!("HostKeyAlias={}", self.name), "ConnectTimeout=15".into()];
        let known = format!("{NODES}/{}/ssh_known_hosts", self.name);
        if Path::new(&known).exists() {
            options.extend([format!("UserKnownHostsFile={known}"), "GlobalKnownHostsFile=none".into()]);
        }
        let mut line = Vec::from(["ssh", "-e", "none"].map(String::from));
        line.extend(options.into_iter().flat_map(|option| ["-o".into(), option]));
        line.extend([format!("root@{}", self.address), "--".into(), command::quoted(argv.iter().copied())?]);
        Ok(line)
    }

    /// Values reach the script as its arguments, so that they stay text.
    pub fn shell(&self, shown: &str, script: &str, args: &[&str], stdin: &[u8]) -> Result<String> {
        self.run_with(shown, &[&["sh", "-ec", script, "sh"], args].concat(), stdin)
    }

    pub fn write(&self, path: &str, text: &str) -> Result<()> {
        self.shell(&format!("writing {path}"), WRITE_FILE, &[path], text.as_bytes()).map(drop)
    }

    /// As they were when they were first read, since each call of pvesh takes a second.
    pub fn storages(&self, api: &Api) -> Result<Vec<Storage>> {
        if self.storages.get().is_none() {
            let _ = self.storages.set(api.call(async |client| client.storages(&self.name).await)?);
        }
        Ok(self.storages.get().cloned().unwrap_or_default())
    }

    /// As they were when they were last read.
    pub fn links(&self) -> Result<Arc<Links>> {
        let known = self.links.lock().unwrap_or_else(PoisonError::into_inner).clone();
        known.map_or_else(|| self.read_links(), Ok)
    }

    /// On all its interfaces.
    pub fn addresses(&self) -> Result<Vec<IpNet>> {
        Ok(self.links()?.values().flat_map(|link| link.addresses.clone()).collect())
    }

    pub fn has_link(&self, name: &str) -> Result<bool> {
        Ok(self.links()?.contains_key(name))
    }

    pub fn read_links(&self) -> Result<Arc<Links>> {
        let address = |it: &Value| format!("{}/{}", text(it, "local"), it["prefixlen"]).parse().ok();
        let link = |it: &Value| {
            let addresses = it["addr_info"].as_array().into_iter().flatten().filter_map(address).collect();
            Some((
                text(it, "ifname").to_owned(),
                Link { mtu: it["mtu"].as_u64()?.try_into().ok()?, addresses },
            ))
        };
        let links = Arc::new(Links::from_iter(self.ip(&["address"])?.iter().filter_map(link)));
        *self.links.lock().unwrap_or_else(PoisonError::into_inner) = Some(links.clone());
        Ok(links)
    }

    pub fn routes(&self) -> Result<Vec<Route>> {
        let route = |it: &Value| {
            let destination = match text(it, "dst") {
                "default" => Ipv4Net::default(),
                written => {
                    written.parse().or_else(|_| written.parse::<Ipv4Addr>().map(Ipv4Net::from)).ok()?
                }
            };
            Some(Route {
                destination,
                gateway: text(it, "gateway").parse().ok(),
                device: text(it, "dev").into(),
            })
        };
        Ok(self.ip(&["-4", "route"])?.iter().filter_map(route).collect())
    }

    /// The router of its default route, if that lies in `network`.
    pub fn router_in(&self, network: Ipv4Net) -> Result<Option<Ipv4Addr>> {
        let defaults = self.routes()?.into_iter().filter(|route| route.destination.prefix_len() == 0);
        Ok(defaults.filter_map(|route| route.gateway).find(|router| network.contains(router)))
    }

    /// Its IPv4 addresses on an interface.
    pub fn networks_on(&self, link: &str) -> Result<Vec<Ipv4Net>> {
        let links = self.links()?;
        let addresses = links.get(link).into_iter().flat_map(|link| &link.addresses);
        Ok(addresses
            .filter_map(|address| if let IpNet::V4(v4) = address { Some(*v4) } else { None })
            .collect())
    }

    fn ip(&self, words: &[&str]) -> Result<Vec<Value>> {
        let printed = self.run(&[&["ip", "-json"], words].concat())?;
        serde_json::from_str(&printed).with_context(|| format!("`ip -json` on {} printed no list", self.name))
    }
}
