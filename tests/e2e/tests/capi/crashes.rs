//! Whatever is interrupted, a machine ends with exactly one VM, and its deletion with none.
//!
//! A first, undisturbed lifecycle lists the calls. Then each fault is injected at each write. To save time, one
//! lifecycle gets several faults, far apart. With `PONTOON_TEST_EXHAUSTIVE` set, each fault gets its own.
//! Reads change nothing, so one lifecycle gets a fault at each of them.

use std::collections::BTreeSet;

use anyhow::ensure;
use futures::StreamExt;
use pontoon_e2e::wait_within;
use pontoon_lab::WAIT_TIMEOUT;
use pontoon_simulator::{Grant, Options};
use serde_json::json;
use tokio::sync::OnceCell;

use crate::fault_injector::{FaultInjector, Injection, Point, Selector};
use crate::world::{World, bare_proxmox, template};

const AT_ONCE: usize = 3;
const WRITES_BETWEEN_FAULTS: usize = 6;
const CSI_VOLUME: &str = "local-lvm:vm-9999-pvc-1";

/// In the order in which they came.
type Points = Vec<Point>;

/// A machine that needs every step there is.
struct Lifecycle {
    fault_injector: FaultInjector,
    world: World,
}

impl Lifecycle {
    async fn begin() -> Self {
        let proxmox = bare_proxmox(Options::default()).await;
        proxmox.add_guest(template().set("ide2", "local-lvm:cloudinit"));
        let world = World::empty(proxmox).await;
        // The installer's token would leave out the steps that make a pool and delete a leftover disk.
        world.widen_token();
        world.proxmox.grant(&world.token.id, Grant::new("/", ["Sys.Console"]));
        let fault_injector = FaultInjector::start(&world);
        world.provision(json!({})).await;
        fault_injector.take();
        Self { fault_injector, world }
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
            // A fault at every read restarts the manager some fifty times.
            wait_within(&format!("the step {step}"), 5 * WAIT_TIMEOUT, async || {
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
        assert_eq!(world.unattached_volumes(), [""; 0], "{case}");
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
        // Each fault can cost a restart of the manager and a settling time.
        wait_within("the machine to be gone", 5 * WAIT_TIMEOUT, async || {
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
        assert_eq!(self.world.unattached_volumes(), kept, "{case}");
        assert_eq!(self.world.list("IPAddressClaim").await.len(), 0, "{case}");
    }

    /// The points that were seen and those that got a fault, in the creation and in the deletion.
    async fn run(case: &str, selectors: [Selector; 2]) -> [(Points, Points); 2] {
        let (lifecycle, [creating, deleting]) = (Self::begin().await, selectors);
        lifecycle.fault_injector.selector(creating);
        lifecycle.create(|| false).await;
        lifecycle.assert_one_vm(case).await;
        let creation = lifecycle.fault_injector.take();
        lifecycle.fault_injector.selector(deleting);
        lifecycle.delete(case).await;
        [creation, lifecycle.fault_injector.take()]
    }
}

async fn undisturbed() -> &'static [Points; 2] {
    static SEEN: OnceCell<[Points; 2]> = OnceCell::const_new();
    let run = async || Lifecycle::run("undisturbed", [Box::new(|_| None), Box::new(|_| None)]).await;
    SEEN.get_or_init(async || run().await.map(|(seen, _)| seen)).await
}

fn writes(points: &Points) -> Points {
    points.iter().filter(|point| matches!(point, Point::Write(_))).cloned().collect()
}

fn only(targets: Points, injection: Injection) -> Selector {
    Box::new(move |point| targets.contains(point).then_some(injection))
}

fn exhaustive() -> bool {
    std::env::var_os("PONTOON_TEST_EXHAUSTIVE").is_some()
}

async fn inject_at_each_write(injection: Injection) {
    let mut missed = undisturbed().await.each_ref().map(writes);
    assert!(missed[0].len() >= 35 && missed[1].len() >= 12, "{missed:#?}");
    println!("{} writes in a creation, {} in a deletion", missed[0].len(), missed[1].len());
    // A fault can keep a later write from being made, so those are tried again, alone.
    for runs in [if exhaustive() { usize::MAX } else { WRITES_BETWEEN_FAULTS }, usize::MAX] {
        let runs = runs.min(missed[0].len().max(missed[1].len()));
        let share = |lifecycle, points: &Points| {
            Points::from_iter(points.iter().skip(lifecycle).step_by(runs).cloned())
        };
        let shares = (0..runs).map(|lifecycle| missed.each_ref().map(|points| share(lifecycle, points)));
        let lived = futures::stream::iter(shares).map(async |targets| {
            Lifecycle::run(
                &format!("{injection:?} {targets:?}"),
                targets.map(|targets| only(targets, injection)),
            )
            .await
        });
        for phases in lived.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await {
            for (missed, (_, injected)) in missed.iter_mut().zip(phases) {
                missed.retain(|point| !injected.contains(point));
            }
        }
    }
    assert_eq!(missed, [[], []], "{injection:?}: these calls were never made");
}

#[tokio::test]
async fn a_kill_before_any_write_loses_nothing() {
    inject_at_each_write(Injection::KillBefore).await;
}

#[tokio::test]
async fn a_kill_after_any_write_loses_nothing() {
    inject_at_each_write(Injection::KillAfter).await;
}

#[tokio::test]
async fn a_lost_reply_to_any_write_loses_nothing() {
    inject_at_each_write(Injection::LoseReply).await;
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
            let lifecycle = Lifecycle::begin().await;
            lifecycle.fault_injector.selector(only(vec![target.clone()], Injection::KillAfter));
            lifecycle.fault_injector.stay_down();
            lifecycle.create(|| lifecycle.fault_injector.is_down()).await;
            lifecycle
                .world
                .until("PVEMachine", "m", "be interrupted", |_| lifecycle.fault_injector.is_down())
                .await;
            lifecycle.world.delete("PVEMachine", "m").await;
            lifecycle.fault_injector.revive();
            lifecycle.world.gone("PVEMachine", "m").await;
            lifecycle.assert_no_vm(&format!("{target:?}"), &[]).await;
        })
        .await;
}

/// A read, and the write to Proxmox before it. A fault can change what the record says next, but not that.
fn as_read(point: &Point) -> Option<(String, String)> {
    match point {
        Point::Read { call, after: [proxmox, _] } => Some((proxmox.clone(), call.clone())),
        Point::Write(_) => None,
    }
}

async fn inject_at_each_read(injection: Injection) {
    let reads = |points: &Points| BTreeSet::from_iter(points.iter().filter_map(as_read));
    let mut missed = undisturbed().await.each_ref().map(reads);
    // A kill can cost a write its reply, and then nobody asks about its task. Such reads are tried again, alone.
    for again in [false, true] {
        let selectors = missed.clone().map(|missed| -> Selector {
            Box::new(move |point| {
                as_read(point).filter(|read| !again || missed.contains(read)).map(|_| injection)
            })
        });
        for (missed, (_, injected)) in
            missed.iter_mut().zip(Lifecycle::run(&format!("{injection:?}"), selectors).await)
        {
            println!("{injection:?} at {} reads", injected.len());
            *missed = &*missed - &reads(&injected);
        }
        if missed.iter().all(BTreeSet::is_empty) {
            return;
        }
    }
    panic!("{injection:?}: these never got a fault: {missed:#?}");
}

#[tokio::test]
async fn a_kill_or_a_lost_reply_at_any_read_loses_nothing() {
    futures::future::join_all(
        [Injection::KillBefore, Injection::KillAfter, Injection::LoseReply].map(inject_at_each_read),
    )
    .await;
}

#[tokio::test]
async fn there_is_still_one_vm_when_each_write_of_the_record_is_first_refused_as_a_conflict() {
    let selector = |point: &Point| {
        matches!(point, Point::Write(name) if name.starts_with("record")).then_some(Injection::Conflict)
    };
    let [(_, injected), _] = Lifecycle::run("conflicts", [Box::new(selector), Box::new(selector)]).await;
    assert!(format!("{injected:?}").contains("record Creating Clone running"), "{injected:#?}");
}
