//! The cluster to simulate.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// 8.2: an error's text is only in the reason phrase, and the guest agent needs VM.Monitor.
    V8,
    V9,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub version: Version,
    /// In place of the 2 of 8.2 or 9.2. Disk images can be downloaded from 8.4 on.
    pub minor: Option<u32>,
    /// The first one answers at [`crate::Simulator::url`].
    pub hosts: Vec<String>,
    /// The cluster's name, or nothing for a standalone host.
    pub cluster: Option<String>,
    pub storages: Vec<StorageSpec>,
    /// The VNets that it starts with, in the VXLAN zone `sdn`.
    pub vnets: Vec<String>,
    /// Real seconds for each simulated one. A full clone takes 20 simulated seconds, statistics come every 10.
    pub time_scale: f64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            version: Version::V9,
            minor: None,
            hosts: ["pve1", "pve2", "pve3"].map(String::from).into(),
            cluster: Some("lab".into()),
            storages: vec![
                StorageSpec::new("local", "dir", &["iso", "vztmpl", "snippets", "import"]),
                StorageSpec::new("local-lvm", "lvmthin", &["images", "rootdir"]),
                StorageSpec { shared: true, ..StorageSpec::new("shared", "nfs", &["images", "iso"]) },
            ],
            vnets: vec!["k8s".into()],
            time_scale: 0.01,
        }
    }
}

impl Options {
    pub(crate) fn release(&self) -> (u32, u32) {
        (if self.version == Version::V8 { 8 } else { 9 }, self.minor.unwrap_or(2))
    }

    pub fn standalone() -> Self {
        Self { hosts: vec!["pve1".into()], cluster: None, ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StorageSpec {
    pub name: String,
    /// `dir`, `nfs`, `lvm`, `lvmthin`, `zfspool` or `rbd`.
    pub kind: String,
    pub content: Vec<String>,
    /// A `dir`'s folder.
    pub path: Option<String>,
    pub shared: bool,
    /// Empty means all.
    pub hosts: Vec<String>,
    pub total_bytes: u64,
}

impl StorageSpec {
    /// A local storage of 100 TiB on every host.
    pub fn new(name: &str, kind: &str, content: &[&str]) -> Self {
        let content = content.iter().map(|content| (*content).into()).collect();
        Self {
            name: name.into(),
            kind: kind.into(),
            content,
            path: None,
            shared: false,
            hosts: vec![],
            total_bytes: 100 << 40,
        }
    }

    pub(crate) fn is_on(&self, host: &str) -> bool {
        self.hosts.is_empty() || self.hosts.iter().any(|own| own == host)
    }

    pub(crate) fn holds(&self, content: &str) -> bool {
        self.content.iter().any(|held| held == content)
    }

    pub(crate) fn is_file_based(&self) -> bool {
        ["dir", "nfs"].contains(&self.kind.as_str())
    }
}

#[derive(Clone, Debug)]
pub struct Host {
    pub state: HostState,
    pub address: String,
    pub cpus: u32,
    /// From 0 to 1.
    pub cpu_usage: f64,
    pub memory_bytes: u64,
    pub bridges: Vec<String>,
    pub bridge_mtu: Option<u32>,
    /// The SDN VNets that are up on it.
    pub vnets: Vec<String>,
    /// The version of pve-container.
    pub container_tools: [u8; 3],
    /// Whether it has fetched the list of container templates.
    pub knows_appliances: bool,
    /// It takes over 5 s to answer over SSH, so another host that gets an upload for it closes the connection.
    pub slow: bool,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            state: HostState::Online,
            address: String::new(),
            cpus: 32,
            cpu_usage: 0.05,
            memory_bytes: 256 << 30,
            bridges: vec!["vmbr0".into()],
            bridge_mtu: None,
            vnets: vec![],
            container_tools: [0; 3],
            knows_appliances: false,
            slow: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostState {
    Online,
    /// Out of the cluster. Calls for it get 595, and its guests' statistics linger for five minutes.
    Offline,
    /// Still listed as online, but calls for it get 595.
    Unreachable,
    /// Still listed as online, but calls for it get 596 after 30 real seconds.
    Hung,
}
