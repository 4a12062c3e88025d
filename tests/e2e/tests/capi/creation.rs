//! What a machine's VM is made of, and how it comes to run.

use pontoon_simulator::{Fault, Grant, GuestSpec, Options, StorageSpec, TaskFault, Version};
use serde_json::{Value, json};

use crate::world::{TEMPLATE, World, assert_says, bare_proxmox, condition, template};

#[track_caller]
fn assert_has(vm: &pontoon_simulator::Guest, expected: &[(&str, &[&str])]) {
    for (key, parts) in expected {
        let value: Vec<_> = vm.get(key).unwrap_or_default().split(',').collect();
        let has = |part: &&str| {
            value.iter().any(|it| it == part || (part.ends_with([':', '=']) && it.starts_with(part)))
        };
        assert!(parts.iter().all(has), "{key} is {value:?}, not {parts:?}");
    }
}

#[tokio::test]
async fn a_machine_goes_from_waiting_to_running_and_says_so_at_each_step() {
    let mut world = World::empty(crate::world::proxmox().await).await;
    world.start();
    world.add_cluster(json!({})).await;
    world.add_machine_as("m", json!({"spec": {"bootstrap": {"dataSecretName": null, "configRef": {"apiGroup": "b.example.com", "kind": "Config", "name": "m"}}}}), json!({})).await;
    world.machine_is("m", "WaitingForCluster").await;
    world.mark_provisioned().await;
    world.machine_is("m", "WaitingForBootstrapData").await;
    assert_eq!(world.vms(), []);
    world.patch("Machine", "m", json!({"spec": {"bootstrap": {"dataSecretName": "bootstrap"}}})).await;

    let vm = world.booted("m").await;
    let object = world.get("PVEMachine", "m").await;
    assert_eq!(object["spec"]["providerID"], format!("proxmox://{}", vm.uuid().unwrap()));
    assert_eq!(object["status"]["initialization"]["provisioned"], true);
    let addresses =
        json!([{"type": "InternalIP", "address": "198.51.100.101"}, {"type": "Hostname", "address": "m"}]);
    assert_eq!(object["status"]["addresses"], addresses);
    let states = ["Ready", "NodeJoined", "Paused"].map(|kind| condition(&object, kind)["status"].clone());
    assert_eq!(states, ["True", "False", "False"]);
    assert_has(
        &vm,
        &[
            ("cpu", &["x86-64-v2-AES"]),
            ("serial0", &["socket"]),
            ("onboot", &["1"]),
            ("net0", &["bridge=k8s"]),
        ],
    );
    assert_eq!((world.isos().len(), world.unattached_volumes().len()), (1, 0));

    world.join("m").await;
    world.machine_is("m", "Running").await;
    assert_eq!((world.isos().len(), world.vm("m").get("scsi30")), (0, Some("none,media=cdrom")));
    assert_eq!((world.vm("m").get("boot"), world.vm("m").pending.len()), (Some("order=scsi0"), 0));
    assert!(
        world.proxmox.calls().iter().all(|call| !call.path.contains("/agent")),
        "static addresses need no agent"
    );
    for reason in ["Cloning", "UploadingBootstrapData", "Starting", "Running"] {
        assert_eq!(world.event(reason).await["type"], "Normal");
    }
    let table = crate::server::server()
        .await
        .kubectl(["get", "pvemachines", "-n", &world.namespace])
        .run()
        .await
        .unwrap();
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().take(7).collect();
    assert_eq!(row, ["m", "prod", "True", "Running", &vm.host, "100", "198.51.100.101"]);

    world.proxmox.take_calls();
    world.patch("PVEMachine", "m", json!({"spec": {"joinTimeoutSeconds": 600}})).await;
    world.until("PVEMachine", "m", "be seen", |it| condition(it, "Ready")["observedGeneration"] == 3).await;
    assert!(world.proxmox.calls().iter().all(|call| !call.is_write()), "a running VM is never changed");
}

#[tokio::test]
async fn every_hardware_field_reaches_the_vm() {
    let world = World::usual().await;
    world.widen_token();
    world.proxmox.edit_guest(TEMPLATE, |template| {
        template.set("net2", "virtio=BC:24:11:00:00:02,bridge=vmbr0");
        template.set("tags", "template");
        template.set("protection", 1);
    });
    let spec = json!({
        "numSockets": 2, "numCores": 3, "cpuType": "host", "memoryMiB": 4096, "firmware": "uefi", "onBoot": false,
        "storage": "shared", "format": "raw", "pool": "k8s", "tags": ["Prod", "k8s"],
        "disks": {
            "bootVolume": {"disk": "scsi0", "sizeGb": 40},
            "dataVolumes": [{"name": "etcd", "sizeGb": 10, "storage": "local-lvm"}, {"name": "logs", "sizeGb": 5}],
        },
        "network": {"networkDevices": [
            {"name": "net0", "mtu": 1450},
            {"name": "net1", "bridge": "vmbr0", "vlan": 20, "model": "e1000"},
        ]},
    });
    let vm = world.boot("m", spec).await;
    assert_has(
        &vm,
        &[
            ("sockets", &["2"]),
            ("cores", &["3"]),
            ("cpu", &["host"]),
            ("memory", &["4096"]),
            ("bios", &["ovmf"]),
            ("efidisk0", &["shared:"]),
            ("tags", &["k8s;prod"]),
            ("scsi0", &["shared:", "size=40G"]),
            ("scsi1", &["local-lvm:", "serial=etcd", "size=10G"]),
            ("scsi2", &["shared:", "serial=logs", "size=5G"]),
            ("net0", &["virtio=", "bridge=k8s", "mtu=1450"]),
            ("net1", &["e1000=", "bridge=vmbr0", "tag=20"]),
        ],
    );
    assert_eq!((vm.get("net2"), vm.get("protection"), vm.get("onboot").unwrap_or("0")), (None, None, "0"));
    assert_eq!(vm.pool.as_deref(), Some("k8s"));
    world.remove_machine("m").await;
    world.assert_nothing_is_left().await;
}

#[tokio::test]
async fn a_vm_can_boot_from_an_iso_which_is_ejected_once_the_node_has_joined() {
    let world = World::on(bare_proxmox(Options::default()).await, json!({})).await;
    let image = "local:iso/talos.iso";
    let disks = json!({"bootVolume": {"sizeGb": 20}});
    world.add_machine("m", json!({"templateID": null, "bootISO": image, "storage": "local-lvm", "memoryMiB": 4096, "disks": disks})).await;
    assert_says(
        &world.machine_is("m", "NoHostFits").await["message"],
        &["pve3: has no image local:iso/talos.iso"],
    );
    world.proxmox.add_volume("pve3", image, 100 << 20);

    let vm = world.booted("m").await;
    assert_eq!(vm.host, "pve3");
    assert_has(
        &vm,
        &[
            ("cpu", &["x86-64-v2-AES"]),
            ("scsihw", &["virtio-scsi-single"]),
            ("serial0", &["socket"]),
            ("boot", &["order=scsi0;ide2"]),
            ("ide2", &[image]),
            ("scsi0", &["size=20G"]),
            ("memory", &["4096"]),
        ],
    );
    world.join("m").await;
    world.machine_is("m", "Running").await;
    assert_eq!((world.vm("m").get("ide2"), world.vm("m").pending.len()), (Some("none,media=cdrom"), 0));
    world.remove_machine("m").await;
    assert_eq!((world.vms(), world.unattached_volumes()), (vec![], vec![image.into()]));
}

#[tokio::test]
async fn a_linked_clone_works_on_a_standalone_proxmox_8() {
    let proxmox = bare_proxmox(Options { version: Version::V8, ..Options::standalone() }).await;
    proxmox.add_guest(template());
    let world = World::on(proxmox, json!({})).await;
    world.boot("m", json!({"full": false})).await;
    let clone = world.proxmox.calls().into_iter().find(|call| call.path.ends_with("/clone")).unwrap();
    assert_eq!(clone.params["full"], "0");
    world.remove_machine("m").await;
    world.assert_nothing_is_left().await;
}

#[tokio::test]
async fn a_template_with_the_old_boot_options_and_a_cloud_init_drive_boots_with_our_configuration() {
    let proxmox = bare_proxmox(Options::default()).await;
    proxmox
        .add_guest(template().set("boot", "c").set("bootdisk", "scsi0").set("ide2", "local-lvm:cloudinit"));
    let world = World::on(proxmox, json!({})).await;
    let vm = world.boot("m", json!({})).await;
    let discs: Vec<_> = vm.drives().filter(|(_, drive)| drive.contains("media=cdrom")).collect();
    assert!(matches!(discs[..], [(_, only)] if only.starts_with(&world.isos()[0].id)), "{discs:?}");
    assert_eq!((vm.get("boot"), vm.running, vm.pending.len()), (Some("order=scsi0"), true, 0));
}

#[tokio::test]
async fn a_busy_cloud_init_volume_is_removed_in_the_end_so_that_the_vmid_can_be_reused() {
    let proxmox = bare_proxmox(Options::standalone()).await;
    proxmox.add_guest(template().set("ide2", "local-lvm:cloudinit"));
    let world = World::on(proxmox, json!({})).await;
    world.widen_token();
    for joins in [true, false] {
        world.proxmox.make_volume_busy_once("vm-100-cloudinit");
        world.proxmox.make_volume_busy_once("vm-100-cloudinit");
        assert_eq!(world.boot("m", json!({})).await.vmid, 100);
        assert_eq!(world.unattached_volumes(), ["local-lvm:vm-100-cloudinit"]);
        if joins {
            world.join("m").await;
            world.machine_is("m", "Running").await;
            assert_eq!(world.unattached_volumes(), [""; 0]);
        }
        world.remove_machine("m").await;
        world.assert_nothing_is_left().await;
    }
}

#[tokio::test]
async fn a_smaller_disk_is_grown_once_and_a_larger_one_is_refused_before_any_clone() {
    let world = World::usual().await;
    world.add_machine("small", json!({"disks": {"bootVolume": {"sizeGb": 4}}})).await;
    assert_says(
        &world.machine_is("small", "InvalidSpec").await["message"],
        &["disks cannot shrink", "8 GiB"],
    );
    assert_eq!(world.tasks("qmclone"), []);
    world.boot("same", json!({"disks": {"bootVolume": {"sizeGb": 8}}})).await;
    assert_has(
        &world.boot("large", json!({"disks": {"bootVolume": {"sizeGb": 30}}})).await,
        &[("scsi0", &["size=30G"])],
    );
    assert_eq!(world.tasks("resize").len(), 1);
}

#[tokio::test]
async fn the_iso_reaches_another_host_than_the_urls_and_its_task_is_checked() {
    let world = World::usual().await;
    world.proxmox.fail_next_task("imgcopy", TaskFault::Fail("import failed: scp: connection lost".into()));
    let vm = world.boot("m", json!({"allowedNodes": ["pve2"]})).await;
    let uploads: Vec<_> =
        world.tasks("imgcopy").into_iter().map(|task| (task.host, task.exit.unwrap() == "OK")).collect();
    assert_eq!(uploads, [("pve1".into(), false), ("pve1".into(), true)]);
    assert_eq!((world.isos()[0].host.as_deref(), &*vm.host), (Some("pve2"), "pve2"));
    assert_eq!(world.tasks("qmstart").len(), 1);
}

#[tokio::test]
async fn a_vm_that_does_not_join_in_time_gets_the_likely_causes_and_its_console() {
    let world = World::usual().await;
    world.add_machine("m", json!({"joinTimeoutSeconds": 1, "allowedNodes": ["pve3"]})).await;
    world.machine_is("m", "JoinTimedOut").await;
    let object = world.get("PVEMachine", "m").await;
    assert_says(
        &condition(&object, "NodeJoined")["message"],
        &["cloud-init", "gateway", "on pve3: qm terminal 100"],
    );
    assert_eq!(condition(&object, "Ready")["status"], "True");
    world.join("m").await;
    world.machine_is("m", "Running").await;
}

#[tokio::test]
async fn ready_follows_the_vm_which_is_neither_restarted_nor_replaced() {
    let mut world = World::usual().await;
    world.proxmox.grant(&world.token.id, Grant::new("/", ["Sys.Console"]));
    world.restart_with(|settings| settings.sync_period = settings.retry_interval).await;
    let vm = world.boot("m", json!({"highAvailability": true})).await;
    assert_eq!(vm.ha, None, "HA cannot move a VM while it has its ISO");
    world.join("m").await;
    let ready_at = async |step| -> Value {
        let status = world.machine_is("m", step).await;
        condition(&json!({"status": status}), "Ready")["status"].clone()
    };
    assert_eq!((ready_at("Running").await, world.vm("m").ha), (json!("True"), Some("started".into())));

    world.proxmox.set_running(vm.vmid, false);
    assert_eq!(ready_at("VMStopped").await, "False");
    world.proxmox.inject(Fault::refuse(595, "No route to host"));
    assert_eq!(ready_at("ProxmoxError").await, "Unknown");
    world.proxmox.clear_faults();
    world.proxmox.remove_guest(vm.vmid);
    world.proxmox.add_guest(GuestSpec::container(vm.vmid, "newcomer"));
    assert_eq!(ready_at("VMGone").await, "False");
    assert_eq!((world.tasks("qmclone").len(), world.tasks("qmstart").len()), (1, 1));
}

#[tokio::test]
async fn a_vm_does_not_start_on_boot_before_it_has_its_iso_and_is_restarted_if_someone_starts_it() {
    let world = World::usual().await;
    world.proxmox.edit_guest(TEMPLATE, |template| template.set("onboot", 1));
    world.proxmox.hold_tasks("imgcopy");
    world.add_machine("m", json!({})).await;
    world.machine_is("m", "UploadingBootstrapData").await;
    assert_ne!(world.vm("m").get("onboot"), Some("1"));
    world.proxmox.set_running(100, true);
    world.proxmox.release_tasks("imgcopy");
    let vm = world.booted("m").await;
    assert_eq!(
        (vm.get("onboot"), world.tasks("qmstop").len(), world.tasks("qmstart").len()),
        (Some("1"), 1, 1)
    );
}

#[tokio::test]
async fn the_format_is_asked_only_of_storage_that_has_a_choice() {
    let world = World::usual().await;
    let data = json!([{"name": "data", "sizeGb": 10}, {"name": "files", "sizeGb": 1, "storage": "shared"}]);
    let disks = json!({"bootVolume": {"sizeGb": 20}, "dataVolumes": data});
    world.boot("m", json!({"format": "qcow2", "storage": "local-lvm", "disks": disks})).await;
    let params = world.proxmox.calls().into_iter().flat_map(|call| call.params);
    let formats: Vec<_> =
        params.filter(|(key, value)| key == "format" || value.contains("format=")).collect();
    assert_eq!(formats, [("scsi2".into(), "shared:1,format=qcow2,serial=files".into())]);
}

#[tokio::test]
async fn a_start_that_qemu_refuses_is_reported_with_the_cause_from_the_tasks_log() {
    let world = World::on(crate::world::proxmox().await, json!({"vlan": 7})).await;
    world.add_machine("m", json!({})).await;
    assert_says(
        &world.machine_is("m", "OperationFailed").await["message"],
        &["QEMU exited with code 1", "vlans are not allowed on vnet k8s"],
    );
}

#[tokio::test]
async fn the_iso_goes_by_default_to_a_storage_that_the_token_may_use() {
    let mut options = Options::standalone();
    options.storages.push(StorageSpec::new("seeds", "dir", &["iso"]));
    let proxmox = bare_proxmox(options).await;
    proxmox.add_guest(template());
    let world = World::on(proxmox, json!({})).await;
    world.widen_token();
    world
        .proxmox
        .grant(&world.token.id, Grant::new("/storage", ["Datastore.Audit", "Datastore.AllocateSpace"]));
    world.add_machine("m", json!({})).await;
    assert_says(&world.machine_is("m", "NoHostFits").await["message"], &["may upload and delete"]);

    let all = ["Datastore.Audit", "Datastore.AllocateTemplate", "Datastore.Allocate"];
    world.proxmox.grant(&world.token.id, Grant::new("/storage/seeds", all));
    world.booted("m").await;
    assert_eq!(world.isos()[0].storage(), "seeds");
}
