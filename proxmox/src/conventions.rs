//! What the provider, the making of templates and the installer must agree on.

use std::collections::BTreeSet;

use crate::VmId;

/// The CSI plugin names its volumes after this VMID, so destroying a VM that had it would destroy them.
pub const CSI_VMID: u32 = 9999;

/// For whatever neither a spec nor a template says. Proxmox's own defaults suit no current Linux:
/// RHEL 9 needs x86-64-v2, cloud kernels lack the LSI driver, and Debian's images panic with no serial port.
pub const DEFAULT_HARDWARE: [(&str, &str); 5] = [
    ("cpu", "x86-64-v2-AES"),
    ("scsihw", "virtio-scsi-single"),
    ("serial0", "socket"),
    ("agent", "1"),
    ("ostype", "l26"),
];

/// Proxmox ignores the case and the order of tags.
pub fn tag_set(tags: &[String]) -> BTreeSet<String> {
    tags.iter().map(|tag| tag.to_lowercase()).collect()
}

/// The word in a VM's notes by which the provider knows it. It includes the VMID, so that a clone or a restored
/// backup of the VM does not have it.
pub fn machine_mark(record_id: &str, vmid: VmId) -> String {
    format!("pontoon/v1/{record_id}/{vmid}")
}

/// Whether some provider made this VM, for a machine or to hold its VMID.
pub fn has_machine_mark(notes: &str, vmid: VmId) -> bool {
    notes.split_whitespace().any(|word| {
        let word = word.strip_suffix("/placeholder").unwrap_or(word);
        word.split('/').nth(2).is_some_and(|record_id| word == machine_mark(record_id, vmid))
    })
}
