//! `--remove` takes away what was made, and nothing else.

use pontoon_simulator::GuestSpec;

use crate::support::*;

#[test]
fn one_of_two_installations_goes_and_the_other_is_whole() {
    let pve = cluster(9, 2);
    let bare = pve.snapshot().lasting();
    pve.setup(&format!("{ONE} {PAIR}"));
    let first = pve.snapshot();
    let words = ["overlaps --range 192.0.2.100-192.0.2.149 of k8s"];
    pve.refuses(&format!("{SECOND} --range 192.0.2.140-192.0.2.160"), &words);
    pve.refuses(&format!("{SECOND} --vnet k8s"), &["serves k8s"]);
    pve.setup(&format!("{SECOND} --management 192.0.2.31,192.0.2.32 --zone k8s --storage pontoon-k8s"));
    assert_eq!(pve.agent_config(102)["group"]["routerId"], 52);
    for name in ["k8s", "staging"] {
        for vmid in 100..104 {
            let fence =
                [format!("/vms/{vmid}"), format!("pontoon-{name}-capi@pve"), format!("Pontoon-{name}-Audit")];
            assert!(pve.state().acl.contains(&fence), "{fence:?}");
        }
    }

    assert_has(&pve.changes_nothing("--name staging --remove --dry-run"), &["destroy container 103"]);
    pve.setup("--name staging --remove");
    assert_same(&pve.snapshot(), &first);
    pve.setup("--remove");
    assert_same(&pve.snapshot().lasting(), &bare);
    assert_has(&pve.changes_nothing("--remove"), &["nothing to remove"]);
}

#[test]
fn what_another_installation_has_come_to_use_is_kept() {
    let pve = cluster(9, 1);
    pve.setup(ONE);
    pve.setup(&format!("{SECOND} --zone k8s --storage pontoon-k8s"));
    let said = pve.setup("--remove");
    assert_has(&said, &["keep SDN zone k8s, which is used by vnet staging", "keep the storage pontoon-k8s"]);
    assert_has(&pve.changes_nothing("--name staging"), &["Nothing needs to change"]);
}

#[test]
fn a_storage_with_a_guests_drive_is_kept() {
    let pve = cluster(9, 1);
    pve.setup(ONE);
    pve.simulator.add_volume("pve1", "pontoon-k8s:iso/rescue.iso", 1 << 20);
    pve.simulator.add_guest(GuestSpec::vm(200, "mail").set("ide2", "pontoon-k8s:iso/rescue.iso,media=cdrom"));
    assert_has(&pve.setup("--remove"), &["keep the storage pontoon-k8s, which is used by the guests 200"]);
    assert!(pve.state().storages.contains_key("pontoon-k8s"));
}

#[test]
fn a_zone_a_vnet_a_storage_and_a_template_that_were_reused_stay() {
    let pve = cluster(8, 1);
    pve.admin("pvesh create /cluster/sdn/zones --zone vlans --type vlan --bridge vmbr0");
    pve.admin("pvesh create /cluster/sdn/vnets --vnet nodes --zone vlans --tag 50");
    pve.admin("pvesh create /cluster/sdn/vnets/nodes/subnets --type subnet --subnet 198.51.100.0/24");
    pve.admin("pvesh set /cluster/sdn");
    pve.admin("pveam download local debian-12-standard_12.7-1_amd64.tar.zst");
    pve.admin("pvesm add dir isos --path /srv/isos --content iso,import");
    pve.edit(|it| it.host("pve1").conntrack_max = 1 << 22);
    let before = pve.snapshot().lasting();
    pve.refuses(&format!("{ONE} --zone vlans"), &["give --tag"]);

    let said = pve.setup(&format!("{ONE} --vnet nodes --storage isos"));
    assert_has(&said, &["MTU 1500"]);
    assert!(!said.contains("SDN") && !pve.host("pve1").has("/etc/sysctl.d/30-pontoon-k8s.conf"), "{said}");
    assert_eq!(pve.state().hosts["pve1"].conntrack_max, 1 << 22);
    pve.setup("--remove");
    assert_same(&pve.snapshot().lasting(), &before);
}

#[test]
fn what_is_in_use_or_has_become_somebody_elses_is_spared() {
    let pve = cluster(9, 1);
    pve.setup(ONE);
    pve.admin("pct exec 100 -- lbctl create web --port 80 --target 198.51.100.11");
    pve.refuses("--remove", &["still serves k8s/web", "--force"]);
    let node = pve.simulator.add_guest(node_on(200, "k8s"));
    pve.refuses("--remove", &["gateway of the guests 200"]);
    pve.admin("pct set 100 --description mine");
    pve.refuses("--remove --force", &["container 100 is named k8s-lb1 but lacks our mark"]);

    pve.admin("pct destroy 100 --force 1");
    let theirs = pve.simulator.add_guest(GuestSpec::container(100, "mail"));
    pve.admin("pveum acl modify /vms --users root@pam --roles Pontoon-k8s-Audit");
    pve.host("pve1").write("/var/lib/pontoon/k8s/import/debian.qcow2", "image");
    pve.host("pve1").write("/root/pontoon/k8s/ssh_config", "edited");
    assert_has(&pve.setup("--remove --force"), &["keep SDN vnet k8s, which is used by guest 200"]);
    let state = pve.state();
    assert_eq!(state.guests, [(100, theirs), (200, node)].into());
    assert_eq!((state.running_sdn.len(), state.tokens.len()), (3, 0));
    assert_eq!(Vec::from_iter(state.roles.keys()), ["Pontoon-k8s-Audit"]);
    assert_eq!(pve.host("pve1").shell("find pontoon /var/lib/pontoon -type f").lines().count(), 2);
}

#[test]
fn an_agent_that_cannot_say_what_it_serves_is_removed_only_by_force() {
    let pve = cluster(9, 1);
    pve.setup(&ONE.replace("--subnet 198.51.100.0/24", "--flat"));
    pve.admin("pct exec 100 -- lbctl create web --port 80 --target 192.0.2.50");
    pve.admin("pct exec 100 -- systemctl disable --now lbagent");
    pve.refuses("--remove", &["k8s-lb1 does not answer", "--force"]);
    pve.admin("pct stop 100");
    pve.refuses("--remove", &["k8s-lb1 is stopped", "--force"]);
    pve.setup("--remove --force");
    assert_eq!(pve.state().guests, [].into());
}

#[test]
fn a_name_that_another_took_first_is_not_claimed() {
    let pve = cluster(9, 1);
    let theirs = params([("type", "vxlan"), ("peers", "192.0.2.99")]);
    let zone = [(("zones".to_owned(), "k8s".to_owned()), theirs)];
    let made = zone.clone();
    pve.intercept(move |pve, command, carry_out| {
        if command.contains("create /cluster/sdn/zones") {
            pve.simulator.edit_sdn(|sdn| sdn.extend(made.clone()));
        }
        carry_out()
    });
    assert_has(&pve.try_setup(ONE).stderr, &["already defined"]);
    pve.setup("--remove");
    assert_eq!(pve.state().sdn, zone.into());
}

#[test]
fn a_record_of_version_1_is_understood() {
    let pve = cluster(9, 1);
    pve.admin("pveum role add Pontoon-k8s-CCM --privs VM.Audit");
    pve.admin("pveum user add pontoon-k8s-ccm@pve --comment 'pontoon-setup k8s 0123456789abcdef'");
    pve.host("pve1").write(RECORD, include_str!("fixture/record-v1.json"));
    pve.setup("--remove");
    assert!(pve.state().roles.is_empty() && pve.state().users.is_empty());
}
