//! The hosts and containers of a simulated Proxmox cluster, as the installer and the hookscript see them.
//!
//! Each is a set of namespaces. Proxmox's own commands only call the simulator, and apt, systemd and the kernel's
//! settings are faked. Every such command is a small client that calls back into the test.

mod commands;
mod container;
mod host;
pub mod machine;
mod proxmox;
mod state;

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpListener;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, RwLock, Weak};

use ipnet::IpNet;
use pontoon_lab::{locked, plan};
use pontoon_simulator::{Guest, Options, Simulator, StorageSpec, Version};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

pub use self::commands::Reply;
use self::commands::{CallWatcher, Interceptor};
use self::machine::Machine;
pub use self::state::{Snapshot, State, Systems};

/// Serves the hosts' API, since most tests have no runtime of their own.
static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

/// Answers for a container's agent, or leaves the command to the fake.
pub type RealAgents = Box<dyn Fn(&Pve, u32, &[&str]) -> Option<Reply> + Send + Sync>;

pub struct Pve {
    pub simulator: Simulator,
    pub real_agents: OnceLock<RealAgents>,
    systems: Mutex<Systems>,
    /// `/etc/pve`, and the guests whose configs it has.
    shared: TempDir,
    published: Mutex<BTreeMap<u32, Guest>>,
    machines: Mutex<BTreeMap<String, Arc<Machine>>>,
    listeners: Mutex<Vec<socket2::Socket>>,
    commands: Mutex<Vec<String>>,
    misuses: Mutex<Vec<String>>,
    interceptor: Mutex<Option<Interceptor>>,
    call_watcher: Mutex<Option<CallWatcher>>,
    program: AtomicU32,
    /// Held for reading by every command that is being answered.
    busy: RwLock<()>,
    this: Weak<Self>,
}

/// Proxmox VE 8.4 or 9.2 as it is after installation, on the hosts `pve1`….
pub fn bare(major: u8, hosts: usize) -> Options {
    let local = StorageSpec::new("local", "dir", &["iso", "vztmpl", "backup", "snippets"]);
    Options {
        version: if major == 8 { Version::V8 } else { Version::V9 },
        minor: (major == 8).then_some(4),
        hosts: (1..=hosts).map(|number| format!("pve{number}")).collect(),
        cluster: (hosts > 1).then(|| "lab".into()),
        storages: vec![
            StorageSpec { path: Some("/var/lib/vz".into()), ..local },
            StorageSpec::new("local-lvm", "lvmthin", &["rootdir", "images"]),
        ],
        vnets: vec![],
        time_scale: 0.001,
    }
}

impl Pve {
    /// A [`bare`] cluster at 192.0.2.21….
    pub fn new(major: u8, hosts: usize) -> Arc<Self> {
        let _inside = RUNTIME.enter();
        let simulator =
            Simulator::serve(bare(major, hosts), TcpListener::bind("127.0.0.1:0").unwrap()).unwrap();
        for (name, number) in simulator.hosts().keys().zip(21..) {
            simulator.edit_host(name, |host| host.address = format!("192.0.2.{number}"));
        }
        Self::on(simulator, "192.0.2.1/24".parse().unwrap())
    }

    /// Each host has its address in the simulator on `vmbr0`, in the router's network, and serves the API there.
    /// The bridge is connected to nothing. This takes the simulator's hook: see [`Self::watch_calls`].
    pub fn on(simulator: Simulator, router: IpNet) -> Arc<Self> {
        let pve = Arc::new_cyclic(|this| Self {
            systems: Mutex::new(Systems::new(simulator.hosts().into_keys())),
            simulator,
            real_agents: OnceLock::new(),
            shared: tempfile::tempdir().unwrap(),
            published: Mutex::default(),
            machines: Mutex::default(),
            listeners: Mutex::default(),
            commands: Mutex::default(),
            misuses: Mutex::default(),
            interceptor: Mutex::default(),
            call_watcher: Mutex::default(),
            program: AtomicU32::default(),
            busy: RwLock::default(),
            this: this.clone(),
        });
        fs::create_dir(pve.shared.path().join("priv")).unwrap();
        fs::write(pve.shared.path().join("pve-root-ca.pem"), pve.simulator.ca_pem()).unwrap();
        for (name, host) in pve.simulator.hosts() {
            pve.boot_host(&name, &host.address, router);
        }
        pve.reload_networks();
        pve.hook_calls();
        pve
    }

    fn boot_host(&self, name: &str, address: &str, router: IpNet) {
        let host = self.boot(name, Machine::new(name, &[(self.shared.path(), "/etc/pve")]), &host::COMMANDS);
        host.write("/etc/resolv.conf", "search example.com\nnameserver 192.0.2.53\n");
        host.write("/etc/network/interfaces", "source /etc/network/interfaces.d/*\n");
        let network = format!(
            "link set lo up\nlink add vmbr0 up type bridge\naddress add {address}/{} dev vmbr0\n\
             route add default via {}\n",
            router.prefix_len(),
            router.addr()
        );
        host.run(&["/usr/bin/env", "ip", "-batch", "-"], network.as_bytes()).succeeded();
        let api = host.enter(|| TcpListener::bind((address, plan::PROXMOX_PORT))).unwrap();
        let _inside = RUNTIME.enter();
        self.simulator.listen(name, api).unwrap();
    }

    pub fn host(&self, name: &str) -> Arc<Machine> {
        locked(&self.machines)[name].clone()
    }

    pub fn container(&self, vmid: u32) -> Arc<Machine> {
        let found = locked(&self.machines).get(&vmid.to_string()).cloned();
        found.unwrap_or_else(|| {
            let guest = self.simulator.guest(vmid).unwrap();
            self.boot(&vmid.to_string(), Machine::new(guest.name().unwrap(), &[]), &container::COMMANDS)
        })
    }
}

impl Drop for Pve {
    fn drop(&mut self) {
        for listener in locked(&self.listeners).iter() {
            let _ = listener.shutdown(std::net::Shutdown::Both);
        }
    }
}
