//! The commands of the installation tutorial and the installer's guide that are typed on a Proxmox host.

use pontoon_e2e::read;

use crate::hookscript::make_container;
use crate::support::*;

/// Both pages, with continued lines joined.
fn page() -> String {
    ["docs/tutorials/install.md", "docs/guides/installer.md"].map(read).concat().replace("\\\n", "")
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
    let page = page();
    let mut run = 0;
    for sections in [
        &["Run the installer", "Try the load balancer", "A second installation", "Later runs", "Remove"][..],
        &["A pair"],
        &["A flat network"],
        &["A container made for the predecessor"],
    ] {
        let pve = cluster(9, 2);
        // A file that this process wrote may still be open in another thread's child, and could not be run.
        pve.host("pve1").shell("cp -r dist copy; rm -r dist; mv copy dist");
        if sections[0].ends_with("predecessor") {
            make_container(&pve);
        }
        for command in sections.iter().flat_map(|section| commands(section)) {
            let said = pve.admin(&format!("sh -c '{command}'"));
            assert!(!said.contains("error:") && !said.contains("warning:"), "{command}: {said}");
            run += 1;
        }
        let serving =
            pve.state().containers.values().filter(|it| it.active_units.contains("lbagent")).count();
        assert!(serving > 0, "{sections:?}");
    }
    assert_eq!(run, page.matches("\npve1# ").count());

    let help = cluster(9, 1).setup("--help");
    for option in help.lines().filter_map(|line| line.strip_prefix("  --")?.split(' ').next()) {
        assert!(option == "version" || page.contains(&format!("--{option}")), "the page lacks --{option}");
    }
}
