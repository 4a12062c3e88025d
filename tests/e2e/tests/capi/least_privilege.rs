//! What a token that may change only its own resource pool does to a machine's life.

use pontoon_lab::tokens::{self, POOL};
use pontoon_proxmox::access::Controller;
use pontoon_simulator::{Grant, GuestSpec};
use serde_json::json;

use crate::world::{TEMPLATE, World, assert_says, bare_proxmox, proxmox, template};

#[tokio::test]
async fn a_machine_that_names_no_pool_lands_in_the_tokens_own_even_while_the_token_is_still_wide() {
    let world = World::usual().await;
    assert_eq!(world.boot("a", json!({})).await.pool.as_deref(), Some(POOL));
    assert_eq!(world.get("PVEMachine", "a").await["spec"]["pool"], json!(null), "the spec is left as it is");

    // As between the installer's two steps.
    let on_pool = world.proxmox.privileges(&world.token.id, &format!("/pool/{POOL}"));
    let mut grants = tokens::grants(Controller::Provider, world.proxmox.version());
    grants.push(Grant::new("/vms", on_pool));
    let token = world.proxmox.add_token("pontoon-lab-capi@pve!capi", &grants);
    world
        .patch("Secret", "proxmox", json!({"stringData": {"token": token.id, "secret": token.secret}}))
        .await;
    world.proxmox.remove_token(&world.token.id);
    assert_eq!(world.boot("b", json!({})).await.pool.as_deref(), Some(POOL));
}

#[tokio::test]
async fn a_machine_waits_for_a_grant_on_the_pool_that_it_names() {
    let world = World::usual().await;
    world.proxmox.admin("POST", "/pools", &[("poolid", "team")]).unwrap();
    world.add_machine("m", json!({"pool": "team"})).await;
    assert_says(&world.machine_is("m", "ProxmoxError").await["message"], &["in the pool team", "doctor"]);
    assert_eq!(world.tasks("qmclone"), []);
    world.grant_like_pool("/pool/team");
    assert_eq!(world.booted("m").await.pool.as_deref(), Some("team"));
}

#[tokio::test]
async fn only_the_tokens_own_templates_are_cloned_and_another_names_the_command() {
    let proxmox = proxmox().await;
    for (vmid, name) in [(8000, "debian"), (8001, "foreign")] {
        proxmox.add_guest(GuestSpec::template(vmid, name).unset("net0"));
    }
    let world = World::on(proxmox, json!({})).await;
    world.boot("a", json!({"templateID": null, "templateName": "debian"})).await;
    assert!(world.tasks("qmclone")[0].upid.contains(&format!(":{TEMPLATE}:")));

    world.add_machine("b", json!({"templateID": 8001})).await;
    let waiting = world.machine_is("b", "TemplateNotFound").await;
    assert_says(&waiting["message"], &["pveum pool modify pontoon-lab --vms 8001"]);
    world.proxmox.admin("PUT", "/pools", &[("poolid", POOL), ("vms", "8001")]).unwrap();
    world.booted("b").await;
}

#[tokio::test]
async fn old_volumes_that_the_token_cannot_see_stop_no_machine_and_are_spared() {
    let proxmox = bare_proxmox(Default::default()).await;
    proxmox.add_guest(template().set("scsi0", "shared:8").set("ide2", "shared:cloudinit"));
    let old = ["shared:100/vm-100-cloudinit.qcow2", "shared:101/vm-101-disk-0.qcow2"];
    old.iter().for_each(|volume| proxmox.add_volume("pve1", volume, 4 << 20));
    let world = World::on(proxmox, json!({})).await;
    assert_eq!(world.boot("m", json!({})).await.vmid, 101);
    world.remove_machine("m").await;
    world.event("Deleted").await;
    assert!(world.vms().is_empty() && world.unattached_volumes().contains(&old[1].into()));
    assert!(!json!(world.list("Event").await).to_string().contains("VolumeLeftBehind"));
}
