//! `PVEMachine`.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, Initialization, Name, Network, unset, yes};

/// One VM. Once it has a providerID, only joinTimeoutSeconds and highAvailability may change; for more, replace its Machine.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1alpha1",
    kind = "PVEMachine",
    root = "PveMachine",
    plural = "pvemachines",
    namespaced,
    status = "PveMachineStatus",
    category = "cluster-api",
    doc = "The Proxmox VE virtual machine of a Cluster API Machine.",
    printcolumn(
        name = "Cluster",
        type_ = "string",
        json_path = r".metadata.labels.cluster\.x-k8s\.io/cluster-name"
    ),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(name = "Step", type_ = "string", json_path = ".status.step"),
    printcolumn(name = "Host", type_ = "string", json_path = ".status.proxmoxNode"),
    printcolumn(name = "VMID", type_ = "integer", json_path = ".status.virtualMachineID"),
    printcolumn(
        name = "Address",
        type_ = "string",
        json_path = r#".status.addresses[?(@.type=="InternalIP")].address"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "ProviderID", type_ = "string", json_path = ".spec.providerID", priority = "1"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message", priority = "1")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "[has(self.templateID) && self.templateID != 0, has(self.templateName) && size(self.templateName) > 0, has(self.templateSelector), has(self.bootISO)].exists_one(given, given)", "message": "give exactly one of templateID, templateName, templateSelector and bootISO"},
    {"rule": "self.full || ((!has(self.storage) || size(self.storage) == 0) && !has(self.format))", "message": "a linked clone stays on its template's storage: remove storage and format, or set full"},
    {"rule": "!has(self.bootISO) || (has(self.storage) && size(self.storage) > 0 && has(self.memoryMiB) && has(self.disks) && has(self.disks.bootVolume))", "message": "bootISO needs storage, memoryMiB and disks.bootVolume"},
    {"rule": "!has(self.bootISO) || !has(self.sourceNode) || size(self.sourceNode) == 0", "message": "sourceNode is for templates; use allowedNodes with bootISO"},
]))]
pub struct PveMachineSpec {
    /// Set by the provider.
    #[serde(rename = "providerID")]
    #[schemars(length(min = 1, max = 512))]
    pub provider_id: Option<String>,

    /// The VMID of the template to clone.
    #[serde(rename = "templateID", default, deserialize_with = "unset::if_blank")]
    #[schemars(range(min = 100, max = 999_999_999))]
    pub template_id: Option<u32>,
    /// The name of the template to clone. Each host may have a copy.
    #[serde(default, deserialize_with = "unset::if_blank")]
    pub template_name: Option<Name>,
    pub template_selector: Option<TemplateSelector>,
    /// Use only the template on this host.
    #[serde(default, deserialize_with = "unset::if_blank")]
    pub source_node: Option<Name>,
    /// Instead of cloning, make a new VM that boots this image, such as local:iso/talos.iso.
    #[serde(rename = "bootISO")]
    #[schemars(length(max = 512), pattern(r"^[A-Za-z][A-Za-z0-9._-]*:iso/[^,;=/]+$"))]
    pub boot_iso: Option<String>,
    /// A full clone, or else a linked one.
    #[serde(default = "yes")]
    pub full: bool,
    /// The storage for the VM's disks. By default, the template's.
    #[serde(default, deserialize_with = "unset::if_blank")]
    pub storage: Option<Name>,
    /// The disk format, on storage that has a choice.
    #[schemars(extend("enum" = ["raw", "qcow2", "vmdk"]))]
    pub format: Option<String>,

    #[schemars(range(min = 1, max = 16))]
    pub num_sockets: Option<u32>,
    /// Cores per socket.
    #[schemars(range(min = 1, max = 1024))]
    pub num_cores: Option<u32>,
    /// Proxmox's cpu option, such as host. By default the template's, else x86-64-v2-AES.
    #[schemars(length(min = 1, max = 512))]
    pub cpu_type: Option<String>,
    #[serde(rename = "memoryMiB")]
    #[schemars(range(min = 16, max = 67_108_864))]
    pub memory_mib: Option<u32>,
    /// By default the template's, else bios.
    pub firmware: Option<Firmware>,
    /// Start the VM when its host boots.
    #[serde(default = "yes")]
    pub on_boot: bool,
    pub disks: Option<Disks>,
    pub network: Option<Network>,

    /// The VM's Proxmox tags. The template's are not inherited.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(pattern(r"^[A-Za-z0-9_][A-Za-z0-9_+.-]*$")))]
    pub tags: Vec<String>,
    /// The resource pool, which is made if it is missing. By default it is the token's own pool.
    #[schemars(length(max = 256), pattern(r"^[A-Za-z0-9._-]+(/[A-Za-z0-9._-]+){0,2}$"))]
    #[serde(default, deserialize_with = "unset::if_blank")]
    pub pool: Option<String>,
    #[serde(rename = "vmIDRange")]
    pub vmid_range: Option<VmIdRange>,
    /// Put the VM under Proxmox HA once its node has joined.
    #[serde(default)]
    pub high_availability: bool,
    /// Narrows the PVECluster's allowedNodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowed_nodes: Vec<Name>,
    /// Adds to the PVECluster's deniedNodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denied_nodes: Vec<Name>,
    /// How long a VM may take to join. Then its bootstrap ISO is deleted, and NodeJoined says what to check.
    #[serde(default = "join_timeout")]
    #[schemars(range(min = 1, max = 86_400))]
    pub join_timeout_seconds: u32,
}

// Below the 600 s after which a MachineHealthCheck deletes the evidence.
fn join_timeout() -> u32 {
    420
}

/// Chooses the template by its tags. Each host may have a copy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateSelector {
    #[schemars(length(min = 1, max = 64))]
    pub match_tags: Vec<String>,
    /// exact: these tags and no others. uniqueSubset: these among others. bestSubset: the same, preferring the fewest others.
    #[serde(default)]
    pub match_policy: MatchPolicy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum MatchPolicy {
    #[default]
    Exact,
    UniqueSubset,
    BestSubset,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Firmware {
    Bios,
    Uefi,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Disks {
    pub boot_volume: Option<BootVolume>,
    /// Empty disks to add.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub data_volumes: Vec<DataVolume>,
}

/// The disk that the VM boots from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BootVolume {
    /// Such as scsi0. By default, the first in the template's boot order.
    #[schemars(pattern(r"^(scsi|virtio|sata|ide)[0-9]{1,2}$"))]
    #[serde(default, deserialize_with = "unset::if_blank")]
    pub disk: Option<String>,
    /// The size to grow it to, in GiB.
    #[schemars(range(min = 1, max = 1_048_576))]
    pub size_gb: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DataVolume {
    /// Becomes the disk's serial number, by which the guest can find it.
    #[schemars(pattern(r"^[a-z0-9][a-z0-9-]{0,19}$"))]
    pub name: String,
    /// In GiB.
    #[schemars(range(min = 1, max = 1_048_576))]
    pub size_gb: u32,
    /// By default, the boot disk's.
    #[serde(default, deserialize_with = "unset::if_blank")]
    pub storage: Option<Name>,
}

/// The VMIDs to choose from, both ends included. By default, from Proxmox's next free one upwards.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self.start <= self.end", "message": "start must not exceed end"}]))]
pub struct VmIdRange {
    #[schemars(range(min = 100, max = 999_999_999))]
    pub start: u32,
    #[schemars(range(min = 100, max = 999_999_999))]
    pub end: u32,
}

impl PveMachineSpec {
    pub fn boot_volume(&self) -> Option<&BootVolume> {
        self.disks.as_ref()?.boot_volume.as_ref()
    }

    pub fn data_volumes(&self) -> &[DataVolume] {
        self.disks.as_ref().map_or(&[], |disks| &disks.data_volumes)
    }

    pub fn own_network_config(&self) -> Option<&str> {
        self.network.as_ref()?.config.as_deref()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PveMachineStatus {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    pub initialization: Option<Initialization>,
    /// What the provider is doing or waiting for.
    pub step: Option<String>,
    /// The details of that step.
    pub message: Option<String>,
    /// The host that the VM is on.
    pub proxmox_node: Option<String>,
    #[serde(rename = "virtualMachineID")]
    pub vmid: Option<u32>,
    /// The failure domain of that host.
    pub failure_domain: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<MachineAddress>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MachineAddress {
    /// Hostname or InternalIP.
    #[serde(rename = "type")]
    pub kind: String,
    pub address: String,
}
