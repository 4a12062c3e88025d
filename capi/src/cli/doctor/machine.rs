//! Whether the machines of a PVEMachineTemplate can be made: on which hosts, from what, and with which privileges.

use std::collections::BTreeSet;

use pontoon_capi_api::{NetworkDevice, PveClusterSpec, PveMachineSpec, is_listed};
use pontoon_proxmox::doctor::{Finding, HostNetworks, NicAttachment, ProxmoxCluster, RequiredPrivileges};
use pontoon_proxmox::{Guest, GuestConfig, Storage, VolumeId};

use super::{iso_storage, mappings};
use crate::machine::plan::query::Blocked;
use crate::machine::plan::{addressing, hardware, template};

const MAKE_VMS: &str = "VM.Audit VM.Allocate VM.PowerMgmt VM.Config.CPU VM.Config.Memory VM.Config.Disk \
                        VM.Config.Network VM.Config.CDROM VM.Config.Options VM.Config.HWType";
const MAKE_TEMPLATE: &str = "make one with `pontoon-capi template create`, or correct the PVEMachineTemplate";
const CORRECT_TEMPLATE: &str = "correct the PVEMachineTemplate";

/// What every machine needs, whatever its template.
pub fn common_requirements(proxmox: &ProxmoxCluster, pool: Option<&str>) -> Vec<RequiredPrivileges> {
    let hosts = proxmox.inventory.hosts.first().map(|host| format!("/nodes/{}", host.name));
    vec![
        RequiredPrivileges::new("/", "Sys.Audit", "see the quorum"),
        RequiredPrivileges::new("/nodes", "Sys.Audit", "see the hosts' memory").or_on(hosts),
        RequiredPrivileges::new(
            "/vms",
            "VM.Audit",
            "count the memory of other guests when it chooses a host",
        )
        .optional(),
        RequiredPrivileges::new(proxmox.permissions.path_for_vms(pool), MAKE_VMS, "make and destroy VMs")
            .or_on(["/vms".into()]),
    ]
}

pub struct MachineTemplateCheck<'a> {
    proxmox: &'a ProxmoxCluster,
    networks: &'a HostNetworks,
    cluster: &'a PveClusterSpec,
    spec: &'a PveMachineSpec,
    /// The hosts that no check has ruled out so far.
    hosts: Vec<&'a str>,
    requirements: Vec<RequiredPrivileges>,
    findings: Vec<Finding>,
}

impl<'a> MachineTemplateCheck<'a> {
    pub async fn run(
        proxmox: &'a ProxmoxCluster,
        networks: &'a HostNetworks,
        cluster: &'a PveClusterSpec,
        spec: &'a PveMachineSpec,
    ) -> Vec<Finding> {
        let requirements = common_requirements(proxmox, spec.pool.as_deref());
        let mut check =
            Self { proxmox, networks, cluster, spec, hosts: Vec::new(), requirements, findings: Vec::new() };
        check.choose_hosts();
        let template = match &spec.boot_iso {
            Some(image) => check.check_boot_iso(image).await,
            None => check.check_template().await,
        };
        let inherited = template.clone().unwrap_or_default();
        check.check_storages(&inherited);
        check.check_iso_storage().await;
        check.requirements.extend(mappings::requirements(proxmox.version, spec, &inherited));
        check.findings.extend(mappings::for_root_only(&inherited));
        for device in addressing::devices(spec, cluster) {
            check.check_device(&device, template.as_ref());
        }
        if let Some(pool) = &spec.pool {
            check.check_pool(pool).await;
        }
        if spec.high_availability {
            check.requirements.push(RequiredPrivileges::new("/", "Sys.Console", "put VMs under Proxmox HA"));
        }
        check.findings.extend(proxmox.check_privileges(&check.requirements).await);
        check.findings
    }

    /// `required` is given the path of the machines' pool.
    fn require_on_vms(&mut self, required: impl FnOnce(&str) -> RequiredPrivileges) {
        let path = self.proxmox.permissions.path_for_vms(self.spec.pool.as_deref());
        self.requirements.push(required(&path).or_on(["/vms".into()]));
    }

    /// A missing pool is made, after the missing pools that hold it.
    async fn check_pool(&mut self, pool: &str) {
        let required = |pool, purpose| {
            RequiredPrivileges::new(format!("/pool/{pool}"), "Pool.Audit Pool.Allocate", purpose)
        };
        let listed = match self.proxmox.client.pools().await {
            Ok(listed) => listed,
            Err(error) => return self.findings.push(Finding::of_error("privileges", &error)),
        };
        let exists = |pool: &str| listed.iter().any(|listed| listed == pool);
        if !exists(pool) {
            self.requirements.push(required(pool, "find or make the pool"));
            let parents = pool.rmatch_indices('/').map(|(end, _)| &pool[..end]);
            let unseen = parents.take_while(|parent| !exists(parent));
            self.requirements.extend(unseen.map(|parent| required(parent, "find or make the pool's parent")));
        }
    }

    fn choose_hosts(&mut self) {
        let Self { proxmox, cluster, spec, .. } = *self;
        let allowed = [&cluster.allowed_nodes, &spec.allowed_nodes];
        let denied = [&cluster.denied_nodes, &cluster.maintenance_nodes, &spec.denied_nodes];
        let domains = cluster.failure_domains.iter().map(|domain| &domain.nodes);
        for name in allowed.into_iter().chain(denied).chain(domains).flatten() {
            if proxmox.inventory.host(name).is_none() {
                let remedy = "correct the list of nodes that names it";
                self.findings.push(Finding::warning("hosts", format!("there is no host {name}"), remedy));
            }
        }
        let online = proxmox.inventory.hosts.iter().filter(|host| host.online).map(|host| host.name.as_str());
        self.hosts = online
            .filter(|host| cluster.allows(host) && !is_listed(&spec.denied_nodes, host))
            .filter(|host| spec.allowed_nodes.is_empty() || is_listed(&spec.allowed_nodes, host))
            .collect();
        if self.hosts.is_empty() {
            let remedy = "widen allowedNodes, or shorten deniedNodes or maintenanceNodes";
            self.findings.push(Finding::failure(
                "hosts",
                "no host that is online may take its machines",
                remedy,
            ));
        }
    }

    /// Rules out the hosts that lack something. That is a failure only if no host is left.
    fn require_on_hosts(
        &mut self,
        check: &'static str,
        what: &str,
        has: impl Fn(&str) -> bool,
        remedy: &str,
    ) {
        let (with, without): (Vec<_>, Vec<_>) = self.hosts.iter().partition(|host| has(host));
        if !without.is_empty() {
            let message = format!("{what} is missing on {}", without.join(", "));
            self.findings
                .push(Finding { fatal: with.is_empty(), ..Finding::warning(check, message, remedy) });
        } else if !with.is_empty() {
            self.findings.push(Finding::ok(check, format!("{what} is on {}", with.join(", "))));
        }
        // If no host is left, the list stays, so that the other checks still have hosts to report on.
        if !with.is_empty() {
            self.hosts = with;
        }
    }

    fn report_blocked(&mut self, check: &'static str, blocked: Blocked, remedy: &str) {
        if let Blocked::Wait(report) = blocked {
            self.findings.push(Finding::failure(check, report.message, remedy));
        }
    }

    async fn check_boot_iso(&mut self, image: &str) -> Option<GuestConfig> {
        let volume = image.parse::<VolumeId>();
        let volume = volume
            .map_err(|error| {
                self.findings.push(Finding::failure("template", error.to_string(), CORRECT_TEMPLATE))
            })
            .ok()?;
        let mut holders = BTreeSet::new();
        for host in &self.hosts {
            let listed = self.proxmox.client.volumes(host, &volume.storage, "iso").await.unwrap_or_default();
            holders.extend(listed.iter().any(|listed| listed.id == volume).then_some(*host));
        }
        self.require_on_hosts(
            "template",
            image,
            |host| holders.contains(host),
            "upload it, or correct bootISO",
        );
        self.requirements.push(RequiredPrivileges::new(
            format!("/storage/{}", volume.storage),
            "Datastore.Audit",
            "read the boot ISO",
        ));
        Some(GuestConfig::default())
    }

    /// Returns the configuration of a usable copy of the template.
    async fn check_template(&mut self) -> Option<GuestConfig> {
        let copies = template::copies(self.spec, &self.proxmox.inventory, &self.proxmox.permissions);
        let copies =
            copies.map_err(|blocked| self.report_blocked("template", blocked, MAKE_TEMPLATE)).ok()?;
        let mut usable = None;
        for copy in &copies {
            usable = self.check_copy(copy, copies.len() == 1).await.or(usable);
        }
        let config = usable?;
        let is_shared = |name: &str| {
            self.proxmox.inventory.storages.iter().any(|storage| storage.name == name && storage.shared)
        };
        let sources = config.disks().into_iter().filter_map(|disk| disk.volume).map(|volume| volume.storage);
        let target = self.spec.storage.iter().map(|name| name.to_string());
        let has_copy = |host: &str| copies.iter().any(|copy| copy.host == host);
        if sources.chain(target).all(|name| is_shared(&name)) || self.hosts.iter().all(|host| has_copy(host))
        {
            return Some(config);
        }
        match self.spec.full {
            true => self.require_on_vms(|path| {
                RequiredPrivileges::new(path, "VM.Migrate", "move a clone to a host without the template")
            }),
            false => {
                let remedy =
                    "a linked clone stays with its template: use `template create --each-node`, or set full";
                self.require_on_hosts("template", "a copy of the template", has_copy, remedy);
            }
        }
        Some(config)
    }

    async fn check_copy(&mut self, copy: &Guest, is_only: bool) -> Option<GuestConfig> {
        let (vmid, host) = (copy.vmid, &copy.host);
        let config = match self.proxmox.client.config(&copy.reference()).await {
            Ok(config) if config.is_template() => config,
            Ok(_) => {
                let remedy =
                    format!("check that it is the right VM, then run `qm template {vmid}` on {host}");
                self.findings.push(Finding::failure(
                    "template",
                    format!("VM {vmid} is not a template"),
                    remedy,
                ));
                return None;
            }
            Err(error) => {
                self.findings.push(Finding { fatal: is_only, ..Finding::of_error("template", &error) });
                return None;
            }
        };
        match hardware::boot_disk(self.spec, &config) {
            Ok(_) => self.findings.push(Finding::ok("template", format!("template {vmid} is on {host}"))),
            Err(blocked) => self.report_blocked("template", blocked, CORRECT_TEMPLATE),
        }
        self.requirements.push(RequiredPrivileges::new(
            format!("/vms/{vmid}"),
            "VM.Clone",
            "clone the template",
        ));
        if config.disks().iter().any(|disk| disk.is_cloud_init()) {
            self.require_on_vms(|path| {
                RequiredPrivileges::new(path, "VM.Config.Cloudinit", "remove the template's cloud-init drive")
            });
        }
        // Cloning needs the template's own bridges, even those that the machine will not use.
        for nic in config.nics() {
            if let Some(bridge) = &nic.bridge {
                self.require_bridge(bridge, nic.vlan);
            }
        }
        Some(config)
    }

    fn check_storages(&mut self, template: &GuestConfig) {
        let named = self.spec.storage.iter().map(|name| name.to_string());
        for name in hardware::space_gib(self.spec, template).into_keys().chain(named).collect::<BTreeSet<_>>()
        {
            self.check_storage(&name, "images");
            self.requirements.push(RequiredPrivileges::new(
                format!("/storage/{name}"),
                "Datastore.Audit Datastore.AllocateSpace",
                "make disks",
            ));
        }
    }

    async fn check_iso_storage(&mut self) {
        let iso_storages = match iso_storage::IsoStorages::of(self.proxmox).await {
            Ok(iso_storages) => iso_storages,
            Err(error) => return self.findings.push(Finding::of_error("storage", &error)),
        };
        let names: BTreeSet<_> = match self.cluster.iso_storage.as_deref() {
            Some(name) => {
                self.check_storage(name, "iso");
                [name].into()
            }
            None => {
                let what =
                    "a storage for ISOs, on which the token may delete or that holds no disks or backups,";
                self.require_on_hosts(
                    "storage",
                    what,
                    |host| iso_storages.default_on(host).is_some(),
                    iso_storage::ADD_ISO_STORAGE,
                );
                self.hosts.iter().filter_map(|host| iso_storages.default_on(host)).collect()
            }
        };
        for name in names {
            match iso_storages.required(name) {
                Ok(required) => self.requirements.push(required),
                Err(finding) => self.findings.push(finding),
            }
        }
    }

    fn check_storage(&mut self, name: &str, content: &str) {
        let places: Vec<&Storage> =
            self.proxmox.inventory.storages.iter().filter(|storage| storage.name == name).collect();
        // Content types are the same on every host.
        if let Some(storage) = places.iter().find(|storage| !storage.holds(content)) {
            let message = format!("storage {name} does not take the content type {content}");
            let remedy = format!("choose another, or {}", storage.how_to_add(content));
            return self.findings.push(Finding::failure("storage", message, remedy));
        }
        let is_on = |host: &str| places.iter().any(|storage| storage.host == host && storage.available);
        let remedy = "check the name, that `pvesm status` shows it active there, and that the token has Datastore.Audit";
        self.require_on_hosts("storage", &format!("storage {name}, for {content},"), is_on, remedy);
    }

    fn require_bridge(&mut self, bridge: &str, vlan: Option<u16>) {
        if let Some(path) = self.networks.path(bridge) {
            let of_vlan = vlan.map(|vlan| format!("{path}/{vlan}"));
            self.requirements.push(RequiredPrivileges::new(path, "SDN.Use", "connect VMs").or_on(of_vlan));
        }
    }

    /// Without the template, only what the spec itself says can be checked.
    fn check_device(&mut self, device: &NetworkDevice, template: Option<&GuestConfig>) {
        if device.dhcp4 || device.dhcp6 {
            let proxmox = self.proxmox;
            self.require_on_vms(|path| proxmox.guest_agent_privileges(path));
        }
        let (networks, unknown, nic) = (self.networks, GuestConfig::default(), &device.name);
        let bridge = match hardware::bridge(device, template.unwrap_or(&unknown)) {
            Ok(bridge) => bridge,
            Err(blocked) if template.is_some() => {
                return self.report_blocked("bridge", blocked, CORRECT_TEMPLATE);
            }
            Err(_) => return,
        };
        let remedy = format!(
            "check the name, and that SDN changes are applied. A VNet is hidden unless the token has SDN.Use on it: \
             `pvesh get /cluster/sdn/vnets` shows its zone, and the path is /sdn/zones/ZONE/{bridge}"
        );
        self.require_on_hosts("bridge", &bridge, |host| networks.bridge(host, &bridge).is_some(), &remedy);
        self.require_bridge(&bridge, device.vlan);
        let Some(listed) = self.hosts.iter().find_map(|host| networks.bridge(host, &bridge)) else { return };
        if let Some(vlan) = device.vlan.filter(|_| listed.is_vnet && !listed.vlan_aware) {
            let message = format!("{nic} has the VLAN {vlan}, and the VNet {bridge} takes no tags");
            self.findings.push(Finding::failure(
                "bridge",
                message,
                "remove vlan, or make the VNet VLAN-aware",
            ));
        }

        let inherited =
            template.unwrap_or(&unknown).nics().into_iter().find(|own| format!("net{}", own.index) == *nic);
        let inherited = inherited.as_ref().and_then(NicAttachment::of);
        let is_virtio = device
            .model
            .as_ref()
            .map_or(inherited.as_ref().is_none_or(|own| own.is_virtio), |model| model == "virtio");
        let mtu = device.mtu.map(u32::from).or(inherited.and_then(|own| own.mtu)).or(Some(1));
        let attachment = NicAttachment { bridge: bridge.clone(), mtu, is_virtio };
        let remedy = "give the network device the model virtio and mtu: 1, which takes the bridge's";
        let finding = networks.check_mtu(nic, &attachment, &self.hosts, remedy);
        self.findings.push(finding.unwrap_or_else(|| match (mtu, is_virtio) {
            (Some(1), true) => Finding::ok("mtu", format!("{nic} takes the MTU of {bridge}")),
            _ => Finding::warning(
                "mtu",
                format!("the MTU of {bridge} is hidden"),
                "grant SDN.Audit on its zone",
            ),
        }));
    }
}
