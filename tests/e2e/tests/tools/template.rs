//! `pontoon-capi template create`.

use pontoon_lab::tokens::POOL;
use pontoon_simulator::{Grant, Guest, GuestSpec, HostState, Options, StorageSpec, Version};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::support::{Output, Proxmox, TOKEN, program, with_file};

/// The simulator serves it from memory.
pub const URL: &str = "https://user:hunter2@images.invalid/noble.img?signature=hunter2";
/// A qcow2 header, for a disk of 3 GiB.
const IMAGE: &[u8] = b"QFI\xfb\0\0\0\x03\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x10\0\0\0\0\xc0\0\0\0";
const SHA256: &str = "692af9eb8b54b4abde0c7a0d1d94f80ed6aaa50b190321986d3c03257936e1bb";
const SHA512: &str = "1457d9db80d2a7b1a542ec4cc1b75b20b198f3d80a8c02569578eaccc5fca2d4377dee3e49208bf38f887c95d2e8b6923ca8da855e184a1f701a2b0fac3c6493";

pub async fn start(options: Options) -> Proxmox {
    let pve = Proxmox::for_provider(options).await;
    pve.publish(URL, IMAGE);
    pve
}

/// Flags in `line` take the place of the usual ones.
pub fn command(pve: &Proxmox, line: &str) -> Command {
    let usual = [("--url", URL), ("--checksum", SHA256), ("--storage", "local-lvm")];
    let usual =
        usual.iter().filter(|(flag, _)| !line.contains(flag)).map(|(flag, value)| format!(" {flag} {value}"));
    let line = format!("template create noble {line}{}", usual.collect::<String>());
    // Runs at the same time must not see each other's file half written.
    let secrets = pve.write(&format!("secrets-{}.yaml", uuid::Uuid::new_v4()), pve.secret("pontoon-proxmox"));
    with_file(program("pontoon-capi", &line), "-f", &secrets)
}

pub async fn create(pve: &Proxmox, line: &str) -> Output {
    let output = Output::of(&mut command(pve, line)).await;
    assert!(!format!("{output:?}{:?}", pve.guests()).contains("hunter2"), "{output:#?}");
    output
}

fn places(pve: &Proxmox) -> Vec<(String, u32)> {
    pve.guests().into_iter().filter(Guest::is_template).map(|guest| (guest.host, guest.vmid)).collect()
}

#[tokio::test]
async fn an_image_becomes_a_template_on_8_and_9_and_a_second_run_writes_nothing() {
    for (version, minor) in [(Version::V8, Some(4)), (Version::V9, None)] {
        let pve = start(Options { version, minor, ..Options::default() }).await;
        pve.admin("POST", "/pools", &[("poolid", "k8s")]).unwrap();
        pve.grant_like_pool("/pool/k8s");
        let line = format!("--bridge k8s --tag Ubuntu,v24 --pool k8s --checksum sha512:{SHA512}");
        let output = create(&pve, &line).await.succeeded();
        assert_eq!(output.stdout, "noble is now template 9000 on pve1\n");
        assert_eq!(output.stderr.matches("pve1: 100%").count(), 2, "{}", output.stderr);

        let template = pve.guest(9000).unwrap();
        assert!(template.is_template() && template.pool.as_deref() == Some("k8s"));
        assert_eq!(
            ["scsi0", "boot", "tags", "scsihw", "serial0"].map(|key| template.get(key).unwrap()),
            [
                "local-lvm:base-9000-disk-0,discard=on,iothread=1,size=3G",
                "order=scsi0",
                "ubuntu;v24",
                "virtio-scsi-single",
                "socket"
            ]
        );
        assert!(template.get("net0").unwrap().ends_with("bridge=k8s,mtu=1"));
        assert_eq!(pve.volume_ids(), ["local-lvm:base-9000-disk-0"]);

        pve.take_calls();
        let again = create(&pve, &line).await.succeeded();
        assert_eq!((&*again.stdout, &*again.stderr), ("noble is already template 9000 on pve1\n", ""));
        let other =
            create(&pve, &format!("--checksum {SHA512} --storage shared --tag new")).await.succeeded();
        assert!(other.stderr.contains("does not match --storage and --tag"), "{other:#?}");
        assert_eq!(pve.writes(), [""; 0]);
    }
}

#[tokio::test]
async fn each_host_gets_a_copy_and_one_that_was_down_gets_it_later() {
    let mut options = Options::default();
    options.storages[2] = StorageSpec { shared: true, ..StorageSpec::new("shared", "nfs", &["import"]) };
    let pve = start(options).await;
    pve.grant(TOKEN, Grant::new("/storage/shared", pve.privileges(TOKEN, "/storage/local")));
    pve.add_guest(GuestSpec::container(9998, "bystander"));
    pve.set_host_state("pve2", HostState::Offline);
    let line = "--each-node --vmid 9997 --image-storage shared -o json";
    create(&pve, line).await.failed(1, "pve2: error: it is offline");
    assert_eq!(places(&pve), [("pve1".into(), 9997), ("pve3".into(), 10000)], "9999 is the CSI plugin's");
    assert_eq!(pve.volumes().iter().filter(|volume| volume.content() == "import").count(), 1);

    pve.set_host_state("pve2", HostState::Online);
    let result: Value = serde_json::from_str(&create(&pve, line).await.succeeded().stdout).unwrap();
    let expected = [("pve1", 9997, false), ("pve2", 10001, true), ("pve3", 10000, false)]
        .map(|(node, vmid, changed)| json!({"node": node, "vmid": vmid, "changed": changed}));
    assert_eq!(pve.guest(10001).unwrap().pool.as_deref(), Some(POOL));
    assert_eq!(result, json!({"version": 1, "name": "noble", "templates": expected}));
    assert!(pve.volumes().iter().all(|volume| volume.content() == "images"));
}

#[tokio::test]
async fn no_other_guest_is_touched() {
    let pve = start(Options::default()).await;
    let notes = format!("pontoon-template/v1 9000 sha256:{SHA256}");
    pve.add_guest(GuestSpec::vm(100, "noble").set("description", notes));
    pve.add_guest(GuestSpec::vm(9000, "noble"));
    pve.add_guest(GuestSpec::template(101, "noble").on("pve2").pool(POOL));
    pve.add_guest(GuestSpec::template(102, "noble").set("description", "Another installation's."));
    let others = pve.guests();

    create(&pve, "--node pve1 --vmid 9000").await.failed(1, "belongs to another guest");
    create(&pve, "--node pve2")
        .await
        .failed(1, "template 101 is called noble, and this command did not make it");
    assert_eq!(pve.writes(), [""; 0]);
    create(&pve, "--node pve1").await.succeeded();
    pve.take_calls();
    create(&pve, &format!("--node pve1 --checksum {}", "0".repeat(64))).await.failed(1, "from another image");
    assert_eq!(pve.writes(), [""; 0]);
    assert_eq!(pve.guests()[..4], others);
    assert_eq!(places(&pve), [("pve2".into(), 101), ("pve1".into(), 102), ("pve1".into(), 9001)]);
}

#[tokio::test]
async fn a_mistake_is_named_and_leaves_nothing() {
    let pve = start(Options::default()).await;
    pve.publish("https://images.invalid/page.qcow2", "<html>");
    let page = "--url https://images.invalid/page.qcow2 --checksum b7d082ee12e91b756ea22e8513b8594eebcf5d39fab813da3cb55794dc888ad7";
    for (line, code, cause) in [
        (&*format!("--checksum {}", "0".repeat(64)), 1, "check --checksum"),
        ("--url https://images.invalid/gone.qcow2", 1, "ERROR 404: Not Found"),
        (page, 1, "check that it is a disk image"),
        ("--url https://images.invalid/a.raw.xz", 1, "cannot unpack"),
        ("--url /root/a.qcow2", 2, "give an http"),
        ("--checksum md5:d41d8cd98f00b204e9800998ecf8427e", 2, "sha256: and 64 hex digits"),
        ("--storage local", 1, "pvesm set local --content iso,vztmpl,snippets,import,images"),
        ("--storage ceph", 1, "no host has a storage ceph"),
        ("--image-storage shared", 1, "does not take the content type import"),
        ("--bridge vmbr9", 1, "no bridge or VNet vmbr9"),
        ("--bridge vmbr0,tag=7", 2, "use only letters"),
        ("--node pve9", 1, "only pve1, pve2, pve3"),
        ("--vmid 9999", 1, "CSI"),
        ("--credentials other", 1, "the Secret other is in no given file"),
    ] {
        create(&pve, line).await.failed(code, cause);
        assert_eq!((pve.guests(), pve.volumes()), (vec![], vec![]), "{line}");
    }
    let old = start(Options { version: Version::V8, ..Options::default() }).await;
    create(&old, "").await.failed(1, "8.2 cannot download a disk image: upgrade to 8.4");
}

#[tokio::test]
async fn the_lines_that_it_prints_grant_all_that_it_needs() {
    let pve = Proxmox::start(Options::default(), &["Datastore.Audit"]).await;
    pve.publish(URL, IMAGE);
    let refused = create(&pve, "").await.failed(1, "without Sys.AccessNetwork on /nodes");
    assert_eq!(pve.writes(), [""; 0]);
    assert_eq!(pve.paste(&refused.stderr).await, 4);

    let mut by_variables = program(
        "pontoon-capi",
        &format!("template create noble --storage local-lvm --url {URL} --checksum {SHA256}"),
    );
    let secret = pve.secret("");
    let variables = secret["stringData"].as_object().unwrap().iter();
    by_variables.envs(
        variables.map(|(key, value)| (format!("PROXMOX_{}", key.to_uppercase()), value.as_str().unwrap())),
    );
    let output = Output::of(&mut by_variables).await.succeeded();
    assert!(output.stderr.contains("no longer needed, and cannot be removed"), "{output:#?}");
    assert_eq!(places(&pve), [("pve1".into(), 9000)]);
}
