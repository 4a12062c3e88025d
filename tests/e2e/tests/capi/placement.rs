//! Which host a VM lands on, and how it gets there.

use futures::future::join_all;
use pontoon_simulator::{GuestSpec, HostState, Options, StorageSpec};
use serde_json::{Value, json};

use crate::world::{CLUSTER, World, assert_says, bare_proxmox, proxmox, template};

fn hosts(world: &World) -> Vec<String> {
    let mut hosts: Vec<_> = world.vms().into_iter().map(|vm| vm.host).collect();
    hosts.sort();
    hosts
}

fn labelled(label: &str) -> Value {
    json!({"metadata": {"labels": {format!("cluster.x-k8s.io/{label}"): "md-0"}}})
}

#[tokio::test]
async fn when_nothing_fits_the_condition_says_why_for_each_host() {
    let names: Vec<_> = (1..=9).map(|number| format!("pve{number}")).collect();
    let small = StorageSpec {
        total_bytes: 20 << 30,
        hosts: names[..8].into(),
        ..StorageSpec::new("small", "lvmthin", &["images"])
    };
    let storages = vec![StorageSpec::new("local", "dir", &["iso", "images"]), small];
    let proxmox = bare_proxmox(Options { hosts: names.clone(), storages, ..Options::default() }).await;
    proxmox.add_guest(template().set("scsi0", "local:8"));
    proxmox.set_host_state("pve4", HostState::Offline);
    proxmox.add_guest(
        GuestSpec::vm(500, "stopped").set("scsi0", "local:1").set("memory", 255 * 1024).on("pve5"),
    );
    proxmox.add_volume("pve6", "small:vm-9999-pvc-1", 15 << 30);
    proxmox.edit_host("pve7", |host| host.vnets.clear());
    proxmox.set_host_state("pve8", HostState::Unreachable);
    proxmox.settle();
    let cluster = json!({"allowedNodes": names[1..], "maintenanceNodes": ["pve3"]});
    let world = World::on(proxmox, cluster).await;
    world.add_machine("m", json!({"deniedNodes": ["pve2"], "storage": "small"})).await;
    assert_says(
        &world.machine_is("m", "NoHostFits").await["message"],
        &[
            "pve1: not in allowedNodes",
            "pve2: in deniedNodes",
            "pve3: in maintenanceNodes",
            "pve4: offline",
            "pve5: 1024 MiB of memory to spare at a memoryAdjustment of 100, and 2048 are needed",
            "pve6: storage small has 5 GiB to spare, and 8 are needed",
            "pve7: has no bridge or VNet k8s",
            "pve8: Proxmox GET /nodes/pve8/network",
            "pve9: storage small is not available",
        ],
    );
    world.change_cluster(json!({"schedulerHints": {"memoryAdjustment": 150}})).await;
    assert_eq!(world.booted("m").await.host, "pve5");
}

#[tokio::test]
async fn clones_in_flight_count_against_memory_and_an_oversized_template_does_not() {
    let proxmox = bare_proxmox(Options::standalone()).await;
    proxmox.edit_host("pve1", |host| host.memory_bytes = 8 << 30);
    proxmox.add_guest(template().set("memory", 65_536));
    let world = World::on(proxmox, json!({})).await;
    world.proxmox.hold_tasks("qmclone");
    for (name, step) in [("a", "Cloning"), ("b", "Cloning"), ("c", "NoHostFits")] {
        world.add_machine(name, json!({"memoryMiB": 4096})).await;
        world.machine_is(name, step).await;
    }
    world.proxmox.release_tasks("qmclone");
    join_all(["a", "b"].map(|name| world.booted(name))).await;
    world.remove_machine("a").await;
    world.booted("c").await;
}

#[tokio::test]
async fn a_rollout_on_three_hosts_ends_with_one_control_plane_vm_on_each() {
    let world = World::usual().await;
    // The emptiest host is always the same one.
    world.proxmox.edit_host("pve2", |host| host.memory_bytes *= 4);
    let add = async |name: &str| {
        world.add_machine_as(name, labelled("control-plane"), json!({})).await;
        world.booted(name).await
    };
    for name in ["old0", "old1", "old2"] {
        add(name).await;
    }
    for (new, old) in [("new0", "old0"), ("new1", "old1"), ("new2", "old2")] {
        add(new).await;
        world.remove_machine(old).await;
        assert_eq!(hosts(&world), ["pve1", "pve2", "pve3"]);
    }
}

#[tokio::test]
async fn a_machine_deployment_made_all_at_once_is_spread_and_maintenance_moves_nothing() {
    let world = World::usual().await;
    world.proxmox.edit_host("pve2", |host| host.memory_bytes *= 4);
    let add = async |name: &str| {
        world.add_machine_as(name, labelled("deployment-name"), json!({})).await;
        world.booted(name).await
    };
    join_all(["a", "b", "c"].map(add)).await;
    assert_eq!(hosts(&world), ["pve1", "pve2", "pve3"]);
    world.change_cluster(json!({"maintenanceNodes": ["pve2"]})).await;
    join_all(["d", "e"].map(add)).await;
    assert_eq!(hosts(&world), ["pve1", "pve1", "pve2", "pve3", "pve3"]);
    assert_eq!(world.tasks("qmigrate"), []);
}

#[tokio::test]
async fn failure_domains_are_offered_obeyed_and_reported() {
    let domains = json!([
        {"name": "rack-a", "nodes": ["pve1"]},
        {"name": "rack-b", "nodes": ["pve3"], "controlPlane": false},
        {"name": "rack-c", "nodes": ["pve2"]},
    ]);
    let world =
        World::on(proxmox().await, json!({"failureDomains": domains, "maintenanceNodes": ["pve2"]})).await;
    let offered =
        ["a", "b", "c"].map(|rack| json!({"name": format!("rack-{rack}"), "controlPlane": rack == "a"}));
    assert_eq!(world.get("PVECluster", CLUSTER).await["status"]["failureDomains"], json!(offered));
    world.add_machine_as("m", json!({"spec": {"failureDomain": "rack-b"}}), json!({})).await;
    let status = world.machine_is("m", "WaitingForNode").await;
    assert_eq!((&*world.vm("m").host, &status["failureDomain"]), ("pve3", &json!("rack-b")));
    world.add_machine_as("lost", json!({"spec": {"failureDomain": "rack-z"}}), json!({})).await;
    assert_says(&world.machine_is("lost", "InvalidSpec").await["message"], &["no failure domain rack-z"]);
}

#[tokio::test]
async fn a_shared_template_is_cloned_straight_to_its_host_or_to_local_storage_by_a_migration() {
    let mut options = Options::default();
    options
        .storages
        .push(StorageSpec { hosts: vec!["pve2".into()], ..StorageSpec::new("nvme", "lvmthin", &["images"]) });
    let proxmox = bare_proxmox(options).await;
    proxmox.add_guest(template().set("scsi0", "shared:8"));
    let world = World::on(proxmox, json!({})).await;
    world.widen_token();
    assert_eq!(world.boot("direct", json!({"allowedNodes": ["pve3"]})).await.host, "pve3");
    assert_eq!(world.tasks("qmigrate"), []);

    // The migration fails to remove the disk that it has copied.
    world.proxmox.make_volume_busy_once("local-lvm:vm-101-disk-0");
    let vm = world.boot("moved", json!({"storage": "nvme"})).await;
    assert_eq!((&*vm.host, vm.get("scsi0").unwrap().split(':').next()), ("pve2", Some("nvme")));
    assert_eq!((world.tasks("qmigrate").len(), world.unattached_volumes().len()), (1, 0));
}

#[tokio::test]
async fn each_host_clones_its_own_copy_of_a_template_chosen_by_name_or_tags() {
    let proxmox = bare_proxmox(Options::default()).await;
    let own = |vmid, name| GuestSpec::template(vmid, name).unset("net0").pool(pontoon_lab::tokens::POOL);
    for (vmid, host) in [(9001, "pve1"), (9002, "pve2")] {
        proxmox.add_guest(own(vmid, "debian").set("tags", "debian;v1.34").on(host));
    }
    proxmox.add_guest(own(9003, "gpu").set("tags", "debian;gpu;v1.34").on("pve2"));
    let world = World::on(proxmox, json!({"allowedNodes": ["pve2", "pve3"]})).await;
    let tags = |tags: Value, policy| json!({"templateID": null, "templateSelector": {"matchTags": tags, "matchPolicy": policy}});
    for (source, expected) in [
        (json!({"templateID": null, "templateName": "debian"}), "9002"),
        (tags(json!(["V1.34", "debian"]), "exact"), "9002"),
        (tags(json!(["debian"]), "bestSubset"), "9002"),
        (tags(json!(["gpu"]), "uniqueSubset"), "9003"),
    ] {
        world.boot("m", crate::world::merged(source, json!({"full": false}))).await;
        assert_eq!(world.tasks("qmclone").pop().unwrap().subject, expected);
        world.remove_machine("m").await;
    }
    assert_eq!(world.tasks("qmigrate"), []);

    world.add_machine("vague", tags(json!(["debian"]), "uniqueSubset")).await;
    assert_says(
        &world.machine_is("vague", "TemplateNotFound").await["message"],
        &["9002", "9003", "make it unique"],
    );
    world.add_machine("missing", json!({"templateID": 9001, "sourceNode": "pve2"})).await;
    assert_says(
        &world.machine_is("missing", "TemplateNotFound").await["message"],
        &["no template on pve2 has VMID 9001"],
    );
    world.add_machine("tied", json!({"templateID": 9001, "full": false})).await;
    assert_says(
        &world.machine_is("tied", "NoHostFits").await["message"],
        &["pve3: a linked clone cannot leave pve1"],
    );
}
