//! The commands of the installer's guide that are typed on a Proxmox host.

use pontoon_e2e::read;

use crate::hookscript::make_container;
use crate::support::*;

/// With continued lines joined.
fn page() -> String {
    read("docs/guides/installer.md").replace("\\\n", "")
}

/// The lines of one section's examples that have the host's prompt.
fn commands(heading: &str) -> Vec<String> {
    let page = page();
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).expect(heading);
    let found: Vec<_> =
        section.lines().filter_map(|line| line.strip_prefix("pve1# ")).map(Into::into).collect();
    assert!(!found.is_empty(), "{heading} has no commands");
    found
}

#[test]
fn every_command_for_the_host_works() {
    let mut run = 0;
    // Each has a cluster of its own. Those that follow the tutorial start with an installation.
    for (installed, sections) in [
        (true, &["A second installation", "Later runs", "Remove"][..]),
        (true, &["Change an installation"]),
        (false, &["The proposal", "A pair"]),
        (false, &["A flat network"]),
        (false, &["A management network"]),
        (false, &["A container made for the predecessor"]),
    ] {
        let pve = cluster(9, 2);
        pve.publish_debian_image();
        pve.host("pve1").shell("ip link add vmbr1 up type bridge");
        if installed {
            pve.setup(ONE);
        } else if sections[0].ends_with("predecessor") {
            make_container(&pve);
        }
        for command in sections.iter().flat_map(|section| commands(section)) {
            // A faked agent carries no traffic, and probes would only cost time.
            let command = command.replace("setup-proxmox", "setup-proxmox --no-traffic-test --no-probe");
            let said = pve.admin(&format!("sh -c '{command}'"));
            assert!(!said.contains("error:") && !said.contains("warning:"), "{command}: {said}");
            run += 1;
        }
        let serving =
            pve.state().containers.values().filter(|it| it.active_units.contains("lbagent")).count();
        assert!(serving > 0, "{sections:?}");
    }
    assert_eq!(run, page().matches("\npve1# ").count());
}
