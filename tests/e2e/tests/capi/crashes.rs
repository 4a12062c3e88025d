//! Whatever is interrupted, a machine ends with exactly one VM, and its deletion with none.
//!
//! A first, undisturbed life lists the calls. Then each write is struck in each way. To save time, one
//! life takes several blows, far apart; with `PONTOON_TEST_EXHAUSTIVE` set, each gets a life of its own.
//! Reads change nothing, so one life is struck at all of them in turn.

use std::collections::BTreeSet;

use anyhow::ensure;
use futures::StreamExt;
use pontoon_e2e::wait_within;
use pontoon_lab::PATIENCE;
use pontoon_simulator::{Grant, Options};
use serde_json::json;
use tokio::sync::OnceCell;

use crate::saboteur::{Aim, Blow, Point, Saboteur};
use crate::world::{World, bare_proxmox, template};

const AT_ONCE: usize = 3;
const WRITES_BETWEEN_BLOWS: usize = 6;
const CSI_VOLUME: &str = "local-lvm:vm-9999-pvc-1";

/// In the order in which they came.
type Points = Vec<Point>;

/// A machine that needs every step there is.
struct Life {
    saboteur: Saboteur,
    world: World,
}

impl Life {
    async fn begin() -> Self {
        let proxmox = bare_proxmox(Options::default()).await;
        proxmox.add_guest(template().set("ide2", "local-lvm:cloudinit"));
        let world = World::empty(proxmox).await;
        world.proxmox.grant(&world.token.id, Grant::new("/", ["Sys.Console"]));
        let saboteur = Saboteur::start(&world);
        world.provision(json!({})).await;
        saboteur.take();
        Self { saboteur, world }
    }

    /// Plays IPAM and the node until the machine is complete, or `enough` says so.
    async fn create(&self, enough: impl Fn() -> bool) {
        let world = &self.world;
        let pool = json!({"apiGroup": "ipam.example.com", "kind": "Pool", "name": "nodes"});
        let spec = json!({
            "allowedNodes": ["pve2"],
            "pool": "k8s",
            "highAvailability": true,
            "disks": {"bootVolume": {"sizeGb": 20}, "dataVolumes": [{"name": "data", "sizeGb": 5}]},
            "network": {"networkDevices": [{"name": "net0", "defaultIPv4": true, "ipPoolRef": [pool]}]},
        });
        world.add_machine("m", spec).await;
        for step in ["WaitingForAddress", "WaitingForNode", "Running"] {
            // A life that is struck at every read restarts its manager some fifty times on the way.
            wait_within(&format!("the step {step}"), 5 * PATIENCE, async || {
                let status = world.get("PVEMachine", "m").await["status"].take();
                ensure!(enough() || status["step"] == step, "{status}");
                Ok(())
            })
            .await;
            match step {
                _ if enough() => return,
                "WaitingForAddress" => {
                    let claims = world.list("IPAddressClaim").await;
                    world.bind(&claims[0], json!({"address": "2001:db8:1::5", "prefix": 64})).await;
                }
                "WaitingForNode" => world.join("m").await,
                _ => {}
            }
        }
    }

    async fn assert_one_vm(&self, case: &str) {
        let world = &self.world;
        let [vm] = &world.vms()[..] else { panic!("{case}: {:#?}", world.vms()) };
        let provider_id = &world.get("PVEMachine", "m").await["spec"]["providerID"];
        assert_eq!(*provider_id, format!("proxmox://{}", vm.uuid().unwrap()), "{case}");
        assert_eq!((vm.running, &*vm.host, vm.ha.is_some()), (true, "pve2", true), "{case}");
        let disks = vm.drives().filter(|(_, drive)| !drive.starts_with("none"));
        let sizes: Vec<_> =
            disks.map(|(_, drive)| drive.split(',').find(|part| part.starts_with("size="))).collect();
        assert_eq!(sizes, [Some("size=20G"), Some("size=5G")], "{case}: {vm:#?}");
        assert_eq!(world.strays(), [""; 0], "{case}");
        assert_eq!(world.list("IPAddressClaim").await.len(), 1, "{case}");
        for kind in ["qmclone", "qmigrate", "resize", "qmstart"] {
            assert_eq!(world.tasks(kind).len(), 1, "{case}: {kind}");
        }
    }

    /// With a PersistentVolume attached, and a disk that outlasts the VM.
    async fn delete(&self, case: &str) {
        let (world, vmid) = (&self.world, self.world.vm("m").vmid);
        world.proxmox.add_volume("pve2", CSI_VOLUME, 1 << 30);
        world.proxmox.edit_guest(vmid, |vm| vm.set("scsi5", CSI_VOLUME));
        world.proxmox.make_volume_busy_once("-disk-0");
        world.delete("PVEMachine", "m").await;
        // Each blow can cost a restart of the manager and a settling time.
        wait_within("the machine to be gone", 5 * PATIENCE, async || {
            let machine = world.get("PVEMachine", "m").await;
            ensure!(machine.is_null(), "{}", machine["status"]);
            Ok(())
        })
        .await;
        world.delete("Machine", "m").await;
        self.assert_no_vm(case, &[CSI_VOLUME]).await;
    }

    async fn assert_no_vm(&self, case: &str, kept: &[&str]) {
        // A task that was forgotten would show its work only now.
        self.world.proxmox.settle();
        assert_eq!(self.world.vms(), [], "{case}");
        assert_eq!(self.world.strays(), kept, "{case}");
        assert_eq!(self.world.list("IPAddressClaim").await.len(), 0, "{case}");
    }

    /// The points that were seen and struck, in the creation and in the deletion.
    async fn live(case: &str, aims: [Aim; 2]) -> [(Points, Points); 2] {
        let (life, [creating, deleting]) = (Self::begin().await, aims);
        life.saboteur.aim(creating);
        life.create(|| false).await;
        life.assert_one_vm(case).await;
        let creation = life.saboteur.take();
        life.saboteur.aim(deleting);
        life.delete(case).await;
        [creation, life.saboteur.take()]
    }
}

async fn undisturbed() -> &'static [Points; 2] {
    static SEEN: OnceCell<[Points; 2]> = OnceCell::const_new();
    let live = async || Life::live("undisturbed", [Box::new(|_| None), Box::new(|_| None)]).await;
    SEEN.get_or_init(async || live().await.map(|(seen, _)| seen)).await
}

fn writes(points: &Points) -> Points {
    points.iter().filter(|point| matches!(point, Point::Write(_))).cloned().collect()
}

fn only(targets: Points, blow: Blow) -> Aim {
    Box::new(move |point| targets.contains(point).then_some(blow))
}

fn exhaustive() -> bool {
    std::env::var_os("PONTOON_TEST_EXHAUSTIVE").is_some()
}

async fn strike_each_write(blow: Blow) {
    let mut unstruck = undisturbed().await.each_ref().map(writes);
    assert!(unstruck[0].len() >= 35 && unstruck[1].len() >= 12, "{unstruck:#?}");
    println!("{} writes in a creation, {} in a deletion", unstruck[0].len(), unstruck[1].len());
    // A blow can keep a later write from being made, so those are tried again, alone.
    for lives in [if exhaustive() { usize::MAX } else { WRITES_BETWEEN_BLOWS }, usize::MAX] {
        let lives = lives.min(unstruck[0].len().max(unstruck[1].len()));
        let share =
            |life, points: &Points| Points::from_iter(points.iter().skip(life).step_by(lives).cloned());
        let shares = (0..lives).map(|life| unstruck.each_ref().map(|points| share(life, points)));
        let lived = futures::stream::iter(shares).map(async |targets| {
            Life::live(&format!("{blow:?} {targets:?}"), targets.map(|targets| only(targets, blow))).await
        });
        for phases in lived.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await {
            for (unstruck, (_, struck)) in unstruck.iter_mut().zip(phases) {
                unstruck.retain(|point| !struck.contains(point));
            }
        }
    }
    assert_eq!(unstruck, [[], []], "{blow:?}: these calls were never made");
}

#[tokio::test]
async fn a_kill_before_any_write_loses_nothing() {
    strike_each_write(Blow::KillBefore).await;
}

#[tokio::test]
async fn a_kill_after_any_write_loses_nothing() {
    strike_each_write(Blow::KillAfter).await;
}

#[tokio::test]
async fn a_lost_reply_to_any_write_loses_nothing() {
    strike_each_write(Blow::LoseReply).await;
}

#[tokio::test]
async fn a_machine_deleted_just_after_any_kill_leaves_nothing() {
    let mut targets = writes(&undisturbed().await[0]);
    if !exhaustive() {
        // These are the writes that make something which could be left.
        targets.retain(|point| matches!(point, Point::Write(name) if name.starts_with("POST")));
    }
    futures::stream::iter(targets)
        .for_each_concurrent(AT_ONCE, async |target| {
            let life = Life::begin().await;
            life.saboteur.aim(only(vec![target.clone()], Blow::KillAfter));
            life.saboteur.stay_down();
            life.create(|| life.saboteur.is_down()).await;
            life.world.until("PVEMachine", "m", "be interrupted", |_| life.saboteur.is_down()).await;
            life.world.delete("PVEMachine", "m").await;
            life.saboteur.revive();
            life.world.gone("PVEMachine", "m").await;
            life.assert_no_vm(&format!("{target:?}"), &[]).await;
        })
        .await;
}

/// A read, and the write to Proxmox before it. A blow can change what the record says next, but not that.
fn as_read(point: &Point) -> Option<(String, String)> {
    match point {
        Point::Read { call, after: [proxmox, _] } => Some((proxmox.clone(), call.clone())),
        Point::Write(_) => None,
    }
}

async fn strike_each_read(blow: Blow) {
    let reads = |points: &Points| BTreeSet::from_iter(points.iter().filter_map(as_read));
    let mut unstruck = undisturbed().await.each_ref().map(reads);
    // A kill can cost a write its reply, and then nobody asks about its task. Such reads are tried again, alone.
    for again in [false, true] {
        let aims = unstruck.clone().map(|missed| -> Aim {
            Box::new(move |point| as_read(point).filter(|read| !again || missed.contains(read)).map(|_| blow))
        });
        for (unstruck, (_, struck)) in unstruck.iter_mut().zip(Life::live(&format!("{blow:?}"), aims).await) {
            println!("{blow:?} at {} reads", struck.len());
            *unstruck = &*unstruck - &reads(&struck);
        }
        if unstruck.iter().all(BTreeSet::is_empty) {
            return;
        }
    }
    panic!("{blow:?}: these were never struck: {unstruck:#?}");
}

#[tokio::test]
async fn a_kill_or_a_lost_reply_at_any_read_loses_nothing() {
    futures::future::join_all([Blow::KillBefore, Blow::KillAfter, Blow::LoseReply].map(strike_each_read))
        .await;
}

#[tokio::test]
async fn there_is_still_one_vm_when_each_write_of_the_record_is_first_refused_as_a_conflict() {
    let aim = |point: &Point| {
        matches!(point, Point::Write(name) if name.starts_with("record")).then_some(Blow::Conflict)
    };
    let [(_, struck), _] = Life::live("conflicts", [Box::new(aim), Box::new(aim)]).await;
    assert!(format!("{struck:?}").contains("record Creating Clone running"), "{struck:#?}");
}
