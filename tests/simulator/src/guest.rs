//! A VM or a container.

use std::{collections::BTreeMap, time::Duration};

use uuid::Uuid;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Guest {
    pub vmid: u32,
    pub container: bool,
    pub host: String,
    pub config: BTreeMap<String, String>,
    /// Changes that wait for the next start. `None` deletes the option.
    pub pending: BTreeMap<String, Option<String>>,
    pub running: bool,
    pub pool: Option<String>,
    /// The state requested of Proxmox HA, if it manages the guest.
    pub ha: Option<String>,
    /// Whether the guest agent answers, given that it is enabled and the guest runs.
    pub agent_running: bool,
    /// What the guest has on `net0`, such as `10.0.0.5/24`.
    pub agent_addresses: Vec<String>,
    /// Interfaces beyond `lo` and `net0`.
    pub other_interfaces: Vec<AgentInterface>,
    /// The bytes that it has received and sent.
    pub traffic: [u64; 2],
    /// What a container was made from.
    pub os_template: Option<String>,
    pub(crate) started_at: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentInterface {
    pub name: String,
    pub mac: String,
    pub addresses: Vec<String>,
}

impl Guest {
    pub(crate) fn new(vmid: u32, host: &str) -> Self {
        Self {
            vmid,
            container: false,
            host: host.into(),
            config: BTreeMap::new(),
            pending: BTreeMap::new(),
            running: false,
            pool: None,
            ha: None,
            agent_running: true,
            agent_addresses: vec![],
            other_interfaces: vec![],
            traffic: [0; 2],
            os_template: None,
            started_at: Duration::ZERO,
        }
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.config.get(key).map(String::as_str)
    }

    pub fn set(&mut self, key: &str, value: impl ToString) {
        self.config.insert(key.into(), value.to_string());
    }

    pub fn name(&self) -> Option<&str> {
        self.get(if self.container { "hostname" } else { "name" })
    }

    pub fn uuid(&self) -> Option<Uuid> {
        property(self.get("smbios1")?, "uuid")?.parse().ok()
    }

    pub fn is_template(&self) -> bool {
        self.get("template") == Some("1")
    }

    /// The MAC address of a NIC such as `net0`, in lower case.
    pub fn mac(&self, nic: &str) -> Option<String> {
        mac_in(self.get(nic)?).map(str::to_lowercase)
    }

    /// Each disk and CD drive, by its key.
    pub fn drives(&self) -> impl Iterator<Item = (&str, &str)> {
        self.config.iter().map(|(key, value)| (key.as_str(), value.as_str())).filter(|(key, _)| is_drive(key))
    }

    pub(crate) fn bridges(&self) -> impl Iterator<Item = &str> {
        let nics = self.config.iter().filter(|(key, _)| family(key) == "net");
        nics.filter_map(|(_, nic)| property(nic, "bridge"))
    }

    pub(crate) fn kind(&self) -> &'static str {
        if self.container { "lxc" } else { "qemu" }
    }

    pub(crate) fn cpus(&self) -> u64 {
        ["sockets", "cores"]
            .iter()
            .map(|key| self.get(key).and_then(|n| n.parse().ok()).unwrap_or(1))
            .product()
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        self.get("memory").and_then(|memory| main_value(memory).parse::<u64>().ok()).unwrap_or(512) << 20
    }

    pub(crate) fn digest(&self) -> String {
        let text = format!("{:?}{:?}", self.config, self.pending);
        hex::encode(ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, text.as_bytes()))
    }

    pub(crate) fn check_unlocked(&self) -> Result<(), String> {
        self.get("lock").map_or(Ok(()), |lock| Err(format!("VM is locked ({lock})")))
    }
}

/// A guest for [`crate::Simulator::add_guest`].
#[derive(Clone, Debug)]
pub struct GuestSpec(pub(crate) Guest);

impl GuestSpec {
    /// A stopped VM on the first host: 2 cores, 2 GiB, a random UUID, `net0` on `vmbr0`, 8 GiB on `local-lvm`.
    pub fn vm(vmid: u32, name: &str) -> Self {
        Self(Guest::new(vmid, ""))
            .set("name", name)
            .set("cores", 2)
            .set("memory", 2048)
            .set("scsihw", "virtio-scsi-pci")
            .set("scsi0", "local-lvm:8")
            .set("boot", "order=scsi0")
            .set("net0", "virtio,bridge=vmbr0")
            .uuid(Uuid::new_v4())
    }

    pub fn template(vmid: u32, name: &str) -> Self {
        Self::vm(vmid, name).set("template", 1)
    }

    pub fn container(vmid: u32, name: &str) -> Self {
        Self(Guest { container: true, ..Guest::new(vmid, "") })
            .set("hostname", name)
            .set("cores", 2)
            .set("memory", 2048)
            .set("net0", "name=eth0,bridge=vmbr0,ip=dhcp,type=veth")
    }

    /// Takes what the API takes: `shared:10` allocates 10 GiB, `local-lvm:cloudinit` makes that drive, and a NIC
    /// is given a MAC address.
    #[must_use]
    pub fn set(mut self, key: &str, value: impl ToString) -> Self {
        self.0.set(key, value);
        self
    }

    #[must_use]
    pub fn unset(mut self, key: &str) -> Self {
        self.0.config.remove(key);
        self
    }

    #[must_use]
    pub fn on(mut self, host: &str) -> Self {
        self.0.host = host.into();
        self
    }

    #[must_use]
    pub fn uuid(self, uuid: impl ToString) -> Self {
        self.set("smbios1", format!("uuid={}", uuid.to_string()))
    }

    #[must_use]
    pub fn running(mut self) -> Self {
        self.0.running = true;
        self
    }

    /// The pool is made if it is missing.
    #[must_use]
    pub fn pool(mut self, pool: &str) -> Self {
        self.0.pool = Some(pool.into());
        self
    }

    /// Also enables the guest agent.
    #[must_use]
    pub fn agent_addresses(mut self, addresses: &[&str]) -> Self {
        self.0.agent_addresses = addresses.iter().map(|address| (*address).into()).collect();
        if self.0.container { self } else { self.set("agent", 1) }
    }

    /// An interface that is no NIC of the guest's, as a CNI makes.
    #[must_use]
    pub fn inner_interface(mut self, name: &str, addresses: &[&str]) -> Self {
        let addresses = addresses.iter().map(|address| (*address).into()).collect();
        self.0.other_interfaces.push(AgentInterface {
            name: name.into(),
            mac: random_mac().to_lowercase(),
            addresses,
        });
        self
    }
}

/// `scsi` for `scsi12`.
pub(crate) fn family(key: &str) -> &str {
    key.trim_end_matches(|c: char| c.is_ascii_digit())
}

pub(crate) fn is_drive(key: &str) -> bool {
    let numbered = ["ide", "sata", "scsi", "virtio", "efidisk", "tpmstate", "unused"];
    key == "rootfs" || (numbered.contains(&family(key)) && family(key) != key)
}

pub(crate) fn is_cdrom(drive: &str) -> bool {
    property(drive, "media") == Some("cdrom")
}

pub(crate) fn property<'a>(option: &'a str, key: &str) -> Option<&'a str> {
    option.split(',').find_map(|part| part.strip_prefix(key)?.strip_prefix('='))
}

/// The part whose key may be left out: a drive's volume, or the amount of memory.
pub(crate) fn main_value(option: &str) -> &str {
    let keyed = || ["file", "volume", "current", "enabled"].iter().find_map(|key| property(option, key));
    option.split(',').find(|part| !part.contains('=')).or_else(keyed).unwrap_or_default()
}

pub(crate) fn with_property(option: &str, key: &str, value: Option<&str>) -> String {
    let others = option.split(',').filter(|part| !part.is_empty() && !part.starts_with(&format!("{key}=")));
    others.map(String::from).chain(value.map(|value| format!("{key}={value}"))).collect::<Vec<_>>().join(",")
}

pub(crate) fn mac_in(nic: &str) -> Option<&str> {
    nic.split([',', '=']).find(|part| part.len() == 17 && part.matches(':').count() == 5)
}

pub(crate) fn random_mac() -> String {
    format!("BC:24:11:{:02X}:{:02X}:{:02X}", fastrand::u8(..), fastrand::u8(..), fastrand::u8(..))
}

/// A NIC as Proxmox stores it: with a MAC address, which for a VM follows the model.
pub(crate) fn stored_nic(nic: &str, container: bool) -> String {
    let mac = mac_in(nic).map_or_else(random_mac, str::to_uppercase);
    if container {
        return with_property(nic, "hwaddr", Some(&mac));
    }
    let is_identity =
        |part: &&str| !part.contains('=') || part.starts_with("model=") || mac_in(part).is_some();
    let (identity, rest): (Vec<_>, Vec<_>) = nic.split(',').partition(is_identity);
    let model = identity.iter().filter_map(|part| part.trim_start_matches("model=").split('=').next());
    let model = model.into_iter().find(|model| *model != "macaddr").unwrap_or("virtio");
    [format!("{model}={mac}").as_str()].into_iter().chain(rest).collect::<Vec<_>>().join(",")
}
