//! `pontoon-capi doctor`, on manifests that have not been applied.

use pontoon_lab::clusterctl;
use pontoon_lab::tokens::{self, POOL};
use pontoon_simulator::{Grant, GuestSpec, Options, StorageSpec, Version, privileges};
use serde_json::{Value, json};

use crate::support::{Diagnosis, Proxmox, TOKEN, manifest, program, with_file};

/// A PVECluster and its PVEMachineTemplate, with these fields changed.
pub fn cluster(cluster: Value, machine: Value) -> [Value; 2] {
    let merged = |mut spec: Value, changes: Value| {
        spec.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        spec
    };
    let object = |kind, name, spec| json!({"apiVersion": "infrastructure.cluster.x-k8s.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let machine = merged(json!({"templateName": "debian", "storage": "local-lvm"}), machine);
    [
        object(
            "PVECluster",
            "prod",
            merged(json!({"credentialsRef": {"name": "pontoon-proxmox"}, "bridge": "k8s"}), cluster),
        ),
        object("PVEMachineTemplate", "prod-worker", json!({"template": {"spec": machine}})),
    ]
}

async fn doctor(pve: &Proxmox, cluster_changes: Value, machine: Value) -> Diagnosis {
    let secrets = pve.write("secrets.yaml", manifest(&[pve.secret("pontoon-proxmox"), pve.ccm_secret()]));
    let cluster = pve.write("cluster.yaml", manifest(&cluster(cluster_changes, machine)));
    pve.doctor(&mut with_file(with_file(program("pontoon-capi", "doctor"), "-f", &secrets), "-f", &cluster))
        .await
}

fn add_template(pve: &Proxmox) {
    pve.add_guest(
        GuestSpec::template(9000, "debian").set("ide2", "local-lvm:cloudinit").unset("net0").pool(POOL),
    );
}

#[tokio::test]
async fn what_would_keep_a_machine_from_being_made_is_found() {
    let mut options = Options::default();
    options
        .storages
        .push(StorageSpec { hosts: vec!["pve2".into()], ..StorageSpec::new("fast", "zfspool", &["images"]) });
    let pve = Proxmox::for_provider(options).await;
    add_template(&pve);
    pve.add_guest(GuestSpec::vm(100, "plain"));
    pve.edit_host("pve3", |host| host.bridge_mtu = Some(9000));
    pve.edit_host("pve1", |host| host.bridges.push("vmbr1".into()));
    pve.grant_like_pool("/sdn/zones/localnetwork");
    pve.add_guest(GuestSpec::template(9001, "foreign"));

    let healthy = doctor(&pve, json!({"isoStorage": null}), json!({"pool": null})).await;
    healthy
        .has_no("failed")
        .has(&["ok template", "9000"])
        .has(&["ok storage"])
        .has(&["ok bridge"])
        .has(&["ok mtu", "1450"]);
    let nic = |mut device: Value| {
        device["name"] = "net0".into();
        json!({"network": {"networkDevices": [device]}})
    };
    let none = || json!({});
    for (cluster, machine, expected) in [
        (none(), json!({"templateName": "ubuntu"}), &["failed template", "template create"][..]),
        (none(), json!({"templateName": "foreign"}), &["failed privileges", "VM.Clone on /vms/9001"]),
        (none(), json!({"templateName": null, "templateID": 100}), &["failed template", "qm template 100"]),
        (none(), json!({"disks": {"bootVolume": {"sizeGb": 4}}}), &["failed template", "cannot shrink"]),
        (
            none(),
            json!({"full": false, "storage": null}),
            &["warning template", "missing on pve2, pve3", "--each-node"],
        ),
        (
            none(),
            json!({"templateName": null, "bootISO": "local:iso/talos.iso"}),
            &["failed template", "upload it"],
        ),
        (
            none(),
            json!({"storage": "local"}),
            &["failed storage", "pvesm set local --content iso,vztmpl,snippets,import,images"],
        ),
        (none(), json!({"storage": "fast"}), &["warning storage", "missing on pve1, pve3"]),
        (
            json!({"bridge": "vmbr1"}),
            json!({"storage": "fast"}),
            &["failed bridge", "vmbr1 is missing on pve2"],
        ),
        (json!({"isoStorage": "local-lvm"}), none(), &["failed storage", "content type iso"]),
        (json!({"allowedNodes": ["pve9"]}), none(), &["failed hosts", "allowedNodes"]),
        (json!({"vlan": 7}), none(), &["failed bridge", "takes no tags"]),
        (json!({"bridge": "vmbr0"}), none(), &["failed mtu", "1500 on one host and 9000 on another"]),
        (none(), nic(json!({"mtu": 1500})), &["failed mtu", "only 1450", "mtu: 1"]),
        (none(), nic(json!({"model": "e1000"})), &["warning mtu", "large packets"]),
        (none(), json!({"highAvailability": true}), &["failed privileges", "Sys.Console"]),
        (none(), json!({"memoryMiB": "many"}), &["failed config", "prod-worker"]),
        (json!({"credentialsRef": null}), none(), &["failed credentials", "no credentialsRef"]),
        (
            json!({"cloudControllerManager": {"credentialsRef": {"name": "pontoon-proxmox"}}}),
            none(),
            &["failed privileges", "goes to the workload cluster", "VM.Allocate"],
        ),
        (
            json!({"cloudControllerManager": {"credentialsRef": {"name": "pontoon-ccm"}}}),
            json!({"pool": "team"}),
            &["failed privileges", "VM.Audit on /pool/team", "reader@pve"],
        ),
    ] {
        doctor(&pve, cluster, machine).await.has(expected);
    }
}

#[tokio::test]
async fn each_privilege_of_the_manual_is_missed_and_its_line_restores_it() {
    let all = privileges::provider(Version::V9);
    let mut pve = Proxmox::start(Options::default(), &[]).await;
    add_template(&pve);
    for missing in &all {
        let held: Vec<_> = all.iter().copied().filter(|privilege| privilege != missing).collect();
        let reads =
            held.iter().filter(|it| it.starts_with("Sys.") || it.starts_with("SDN.") || **it == "VM.Audit");
        let on_disks = held.iter().filter(|it| ["Datastore.Audit", "Datastore.AllocateSpace"].contains(it));
        let on_guests = held.iter().filter(|it| it.starts_with("VM.") || it.starts_with("Pool."));
        let grants = [
            Grant::new("/", reads.chain(on_disks)),
            Grant::new("/storage/local", &held),
            Grant::new("/pool/k8s", on_guests.clone()),
            Grant::new("/vms/9000", on_guests.chain(&["VM.Audit"])),
        ];
        pve.token = pve.add_token(TOKEN, &grants);
        let examine = async || {
            doctor(&pve, json!({"bridge": "vmbr0", "isoStorage": "local"}), json!({"pool": "k8s"})).await
        };
        let before = examine().await;
        before.has(&["", &format!("privileges: without {missing} on"), "pveum role add"]);
        pve.paste(&before.text()).await;
        examine().await.has_no("failed").has_no("warning privileges");
    }
}

#[tokio::test]
async fn a_custom_cpu_model_a_mapped_device_and_a_pools_parent_need_privileges_of_their_own() {
    let pve = Proxmox::for_provider(Options::default()).await;
    pve.add_guest(
        GuestSpec::template(9000, "debian")
            .set("cpu", "custom-old")
            .set("hostpci0", "mapping=gpu")
            .pool(POOL),
    );
    pve.grant_like_pool("/pool/k8s/prod");
    pve.grant(TOKEN, Grant::new("/pool/k8s/prod", ["Pool.Audit", "Pool.Allocate"]));
    let examine =
        async || doctor(&pve, json!({}), json!({"cpuType": "cputype=custom-new", "pool": "k8s/prod"})).await;
    let before = examine().await;
    for path in ["/mapping/cpu/old,", "/mapping/cpu/new,", "/mapping/pci/gpu,", "/pool/k8s,"] {
        before.has(&["failed privileges", path]);
    }
    pve.paste(&before.text()).await;
    examine().await.has_no("failed");

    // Once the pool exists, its parent is of no concern.
    pve.revoke(TOKEN, "/pool/k8s");
    for pool in ["k8s", "k8s/prod"] {
        pve.admin("POST", "/pools", &[("poolid", pool)]).unwrap();
    }
    examine().await.has_no("failed");
    pve.edit_guest(9000, |template| template.set("usb0", "host=1-2"));
    examine().await.has(&["failed template", "usb0", "only root"]);
}

#[tokio::test]
async fn the_right_to_delete_is_never_advised_where_disks_or_backups_are() {
    let mut options = Options::default();
    options.storages[0].content.push("backup".into());
    options.storages.push(StorageSpec::new("seeds", "dir", &["iso"]));
    let pve = Proxmox::for_provider(options).await;
    add_template(&pve);
    doctor(&pve, json!({}), json!({})).await.has(&[
        "failed privileges",
        "Datastore.Allocate on /storage/local",
        "backups",
    ]);
    pve.revoke(TOKEN, "/storage/local");
    let examine = async |cluster| {
        let found = doctor(&pve, cluster, json!({})).await;
        assert!(
            !found.text().contains("modify /storage/local ")
                && !found.text().contains("modify /storage/shared ")
        );
        found
    };
    examine(json!({"isoStorage": "local"})).await.has(&["failed storage", "backups", "pvesm add dir"]);
    let before = examine(json!({})).await;
    before.has(&["failed privileges", "Datastore.Allocate on /storage/seeds"]);
    pve.paste(&before.text()).await;
    examine(json!({})).await.has_no("failed");
    pve.grant(TOKEN, Grant::no_access("/storage/seeds"));
    examine(json!({})).await.has(&["failed storage", "pvesm add dir"]);
}

#[tokio::test]
async fn a_token_with_more_than_it_needs_fails_and_its_lines_cure_it() {
    let mut pve = Proxmox::start(Options::default(), &[]).await;
    let installers = tokens::install(&pve, "k8s").unwrap().provider;
    add_template(&pve);
    let grant = |path, role, kind, holder| {
        pve.admin("PUT", "/access/acl", &[("path", path), ("roles", role), (kind, holder)]).unwrap()
    };
    grant("/vms", "Pontoon-lab-Machines", "users", "pontoon-lab-capi@pve");
    grant("/", "Administrator", "tokens", TOKEN);

    // Each round shows what the one before has made visible.
    let examine =
        async |pve: &Proxmox| doctor(pve, json!({"bridge": "vmbr0", "isoStorage": "local"}), json!({})).await;
    let mut found = examine(&pve).await;
    found.has(&[
        "failed privileges",
        "only the VMs of its own pool",
        "pveum acl delete / --roles Administrator",
    ]);
    for _ in 0..4 {
        pve.paste(&found.text()).await;
        pve.admin("PUT", "/pools", &[("poolid", "pontoon"), ("vms", "9000"), ("allow-move", "1")]).ok();
        found = examine(&pve).await;
    }
    found.has_no("failed").has(&["ok privileges", "make and destroy VMs (/pool/pontoon)"]);

    pve.grant(TOKEN, Grant::new("/pool/pontoon", ["Pool.Audit"]));
    pve.add_guest(GuestSpec::container(100, "agent").pool("pontoon"));
    let found = examine(&pve).await;
    pve.paste(&found.has(&["failed privileges", "may change the container 100"]).text()).await;
    examine(&pve).await.has_no("failed");

    pve.token = installers;
    examine(&pve).await.has(&[
        "failed privileges",
        "VM.Allocate",
        "on /vms",
        "setup-proxmox --name lab --restrict-tokens",
    ]);
}

#[tokio::test]
async fn secrets_alone_are_checked_and_a_broken_file_shows_none() {
    let pve = Proxmox::for_provider(Options::standalone()).await;
    let doctor = async |text: String| {
        pve.doctor(&mut with_file(program("pontoon-capi", "doctor"), "-f", &pve.write("secrets.yaml", text)))
            .await
    };
    let list = json!({"kind": "List", "items": [pve.secret("pontoon-proxmox")]});
    doctor(format!("\u{feff}{list:#}").replace('\n', "\r\n"))
        .await
        .has_no("failed")
        .has(&["warning template", "template create"]);
    let secret = &pve.token.secret;
    let head = "kind: Secret\nmetadata: {name: pontoon-proxmox}";
    doctor(format!("{head}\nstringData:\n  secret: {secret}\n token: ["))
        .await
        .has(&["failed config", "line 5"]);
    doctor(format!("{head}\nstringData: {secret}")).await.has(&["failed credentials", "is invalid"]);
    doctor(format!("{head}\nstringData: {{secret: {secret}}}"))
        .await
        .has(&["failed credentials", "no value for url or token"]);
    doctor(String::new()).await.has(&["failed config", "no Kubernetes object"]);
}

#[tokio::test]
async fn what_clusterctl_generates_is_understood() {
    let pve = Proxmox::for_provider(Options::default()).await;
    add_template(&pve);
    let variables = "CLUSTER_NAME=prod KUBERNETES_VERSION=v1.33.0 CONTROL_PLANE_MACHINE_COUNT=1 WORKER_MACHINE_COUNT=1 \
                     BRIDGE=k8s NODE_IP_RANGES=[198.51.100.64/26] IP_PREFIX=24 GATEWAY=198.51.100.1 \
                     DNS_SERVERS=[192.0.2.53] VM_SSH_KEYS=key TEMPLATE_NAME=debian";
    let values: Vec<_> = variables.split_whitespace().filter_map(|pair| pair.split_once('=')).collect();
    let generated = pve.write("prod.yaml", clusterctl::generate("", &values).unwrap());
    let secrets = pve.write("secrets.yaml", manifest(&[pve.secret("pontoon-proxmox"), pve.ccm_secret()]));
    let mut command = with_file(program("pontoon-capi", "doctor -f -"), "-f", &secrets);
    let found = pve.doctor(command.stdin(std::fs::File::open(generated).unwrap())).await;
    found.has(&["ok template", "9000"]).has(&["ok bridge"]).has(&["failed credentials", "pontoon-agents"]);
    assert_eq!(found.0.iter().filter(|line| line.starts_with("failed")).count(), 1, "{found:#?}");
}
