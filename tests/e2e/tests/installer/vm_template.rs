//! The VM template that the installer makes. The simulator serves every image from memory.

use pontoon_simulator::{Guest, GuestSpec, HostState, StorageSpec, Verdict};

use crate::hosts::{Pve, Reply};
use crate::support::*;

const URL: &str = "https://images.invalid/noble.img";
/// A qcow2 header, for a disk of 3 GiB.
const IMAGE: &[u8] = b"QFI\xfb\0\0\0\x03\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x10\0\0\0\0\xc0\0\0\0";
const SHA256: &str = "692af9eb8b54b4abde0c7a0d1d94f80ed6aaa50b190321986d3c03257936e1bb";

fn own_image(checksum: &str) -> String {
    format!("--template-url {URL} --template-checksum sha256:{checksum}")
}

/// The VMID, host and name of each.
fn templates(pve: &Pve) -> Vec<String> {
    let templates = pve.simulator.guests().into_iter().filter(Guest::is_template);
    templates.map(|it| format!("{} {} {}", it.vmid, it.host, it.name().unwrap())).collect()
}

fn downloads(pve: &Pve) -> usize {
    pve.simulator.volumes().iter().filter(|volume| volume.content() == "import").count()
}

#[test]
fn debians_image_becomes_a_template_on_each_host_and_one_with_a_linked_clone_outlasts_the_removal() {
    let pve = cluster(9, 2);
    pve.refuses(&format!("{ONE} --template"), &["Debian's checksums", "--template-url"]);
    pve.publish_debian_image();
    pve.setup(&format!("{ONE} --template"));
    assert_eq!(templates(&pve), ["9000 pve1 k8s-debian-13", "9001 pve2 k8s-debian-13"]);
    assert_eq!(
        (pve.simulator.guest(9001).unwrap().pool.as_deref(), downloads(&pve)),
        (Some("pontoon-k8s"), 0)
    );
    assert_has(&pve.output("clusterctl.yaml"), &["k8s-debian-13"]);

    // An upgrade must not depend on what Debian has published since.
    pve.take_commands();
    assert_has(&pve.changes_nothing(""), &["Nothing needs to change"]);
    assert!(!pve.take_commands().join("\n").contains("wget"));

    pve.simulator.add_guest(GuestSpec::vm(200, "linked"));
    pve.simulator.edit_guest(200, |guest| guest.set("scsi1", "local-lvm:base-9000-disk-0/vm-200-disk-1"));
    let said = pve.setup("--remove");
    assert_has(
        &said,
        &["keep the VM template 9000, whose disk is used by the guests 200", "keep the resource pool"],
    );
    assert_eq!(templates(&pve), ["9000 pve1 k8s-debian-13"]);
}

#[test]
fn a_wrong_checksum_makes_no_template_and_a_shared_storage_gets_one_copy() {
    let pve = cluster(9, 2);
    let shared = StorageSpec { shared: true, ..StorageSpec::new("ceph", "rbd", &["images", "rootdir"]) };
    pve.simulator.edit_options(|options| options.storages.push(shared));
    pve.simulator.publish(URL, IMAGE);
    let bare = pve.snapshot().lasting();
    let failed = pve.try_setup(&format!("{ONE} --disk-storage ceph {}", own_image(&"0".repeat(64))));
    assert_eq!((failed.status, templates(&pve), downloads(&pve)), (1, vec![], 0), "{failed:?}");
    assert_has(&failed.stderr, &["checksum mismatch"]);

    pve.setup(&own_image(SHA256));
    assert_eq!(templates(&pve), ["9000 pve1 k8s-image-692af9eb"]);
    assert_has(&pve.changes_nothing(""), &["Nothing needs to change"]);
    pve.setup("--remove");
    assert_same(&pve.snapshot().lasting(), &bare);
}

#[test]
fn a_host_that_was_down_gets_its_copy_later() {
    let pve = cluster(9, 3);
    pve.simulator.publish(URL, IMAGE);
    pve.setup(ONE);
    pve.simulator.set_host_state("pve3", HostState::Offline);
    pve.setup(&own_image(SHA256));
    assert_eq!(templates(&pve).len(), 2);
    pve.simulator.set_host_state("pve3", HostState::Online);
    pve.setup("");
    assert_eq!(templates(&pve)[2], "9002 pve3 k8s-image-692af9eb");
}

#[test]
fn a_removal_takes_what_an_interrupted_run_has_left() {
    let pve = cluster(9, 1);
    pve.simulator.publish(URL, IMAGE);
    let bare = pve.snapshot().lasting();
    pve.watch_calls(|pve, call, _| {
        if !call.path.ends_with("/template") {
            return Verdict::Continue;
        }
        pve.kill_program();
        Verdict::Disconnect
    });
    assert_eq!(pve.try_setup(&format!("{ONE} {}", own_image(SHA256))).status, Reply::KILLED);
    assert_eq!((downloads(&pve), pve.simulator.guest(9000).unwrap().is_template()), (1, false));
    pve.setup("--remove");
    assert_same(&pve.snapshot().lasting(), &bare);
}

#[test]
fn what_could_not_work_is_refused_before_any_change() {
    let pve = cluster(8, 1);
    let packed = own_image(SHA256).replace(".img", ".raw.xz");
    pve.refuses(&format!("{ONE} {packed}"), &["cannot unpack"]);
    pve.simulator.edit_options(|options| options.storages.push(StorageSpec::new("isos", "dir", &["iso"])));
    pve.refuses(
        &format!("{ONE} --storage isos {}", own_image(SHA256)),
        &["pvesm set isos --content iso,import"],
    );
    pve.simulator.edit_options(|options| options.minor = Some(3));
    pve.refuses(&format!("{ONE} --template"), &["upgrade it to 8.4"]);
}
