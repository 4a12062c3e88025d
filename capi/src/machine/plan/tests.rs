//! Tests that need injected time or many random cases. The rest of the planner is tested end to end.

mod dead_host;

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use pontoon_capi_api::PveMachine;
use pontoon_proxmox::access::Permissions;
use pontoon_proxmox::{
    ClusterStatus, Guest, GuestConfig, GuestKind, GuestStatus, Host, Inventory, Power, Storage, Upid, VmId,
};
use proptest::prelude::*;
use serde_json::{Value, json};
use uuid::Uuid;

use super::action::Action;
use super::input::{Observations, Owners, PlanInput, VmLookup, VolumeList};
use super::plan;
use super::query::{Blocked, Query};
use super::tasks::record_failed_creation;
use crate::records::machine::{MachineRecord, RecordedVolume, Stage};
use crate::report::{Reason, StatusReport};
use crate::reservations::Reservation;
use crate::settings::{Settings, after};

const HOSTS: [&str; 3] = ["pve1", "pve2", "pve3"];

/// A control-plane machine on three hosts with shared storage, with the default settings.
struct Fixture {
    now: Timestamp,
    settings: Settings,
    object: PveMachine,
    owners: Owners,
    record: MachineRecord,
    other_machines: Vec<Reservation>,
    host_gib: [u64; 3],
    vm_lookup: VmLookup,
    running_tasks: Vec<Upid>,
}

fn object<K: serde::de::DeserializeOwned>(spec: Value, status: Value) -> K {
    let metadata = json!({"name": "m", "namespace": "ns", "labels": {"cluster.x-k8s.io/control-plane": ""}});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}

fn vmid(number: u32) -> VmId {
    VmId::new(number).unwrap()
}

impl Fixture {
    fn new() -> Self {
        let machine = object(json!({"clusterName": "c", "bootstrap": {"dataSecretName": "s"}}), json!({}));
        let cluster = object(json!({}), json!({"initialization": {"infrastructureProvisioned": true}}));
        let infrastructure = Some(Arc::new(object(json!({}), json!({}))));
        Self {
            now: Timestamp::constant(1_800_000_000, 0),
            settings: Settings::default(),
            object: object(json!({"templateID": 9000}), json!({})),
            owners: Owners {
                machine: Some(Arc::new(machine)),
                cluster: Some(Arc::new(cluster)),
                infrastructure,
            },
            record: MachineRecord::new("m", Uuid::new_v4()),
            other_machines: Vec::new(),
            host_gib: [64; 3],
            vm_lookup: VmLookup::VmIdFree,
            running_tasks: Vec::new(),
        }
    }

    fn advance_clock(&mut self, seconds: u64) {
        self.now = after(self.now, Duration::from_secs(seconds));
    }

    fn inventory(&self) -> Inventory {
        let host = |(name, gib): (&str, u64)| Host {
            name: name.into(),
            online: true,
            offline: false,
            cpus: None,
            memory_bytes: Some(gib << 30),
            memory_used_bytes: None,
        };
        let storage = |host: &str| Storage {
            name: "nfs".into(),
            host: host.into(),
            kind: "nfs".into(),
            content: vec!["images".into(), "iso".into()],
            shared: true,
            available: true,
            total_bytes: 1 << 40,
            free_bytes: 1 << 40,
        };
        let template = Guest {
            vmid: vmid(9000),
            kind: GuestKind::Qemu,
            host: "pve1".into(),
            tags: Vec::new(),
            lock: None,
            pool: None,
            ha_state: None,
            name: None,
            power: Power::Stopped,
            template: true,
            cpus: 1,
            memory_bytes: 0,
            uptime_seconds: 0,
        };
        let hosts = HOSTS.into_iter().zip(self.host_gib).map(host).collect();
        Inventory {
            hosts,
            guests: vec![template],
            storages: HOSTS.map(storage).into(),
            taken_at: Instant::now(),
        }
    }

    /// Plans until an intent is recorded, or there is something to wait for.
    fn advance(&mut self) -> Option<StatusReport> {
        let mut observed = Observations::default();
        loop {
            let Self { settings, object, owners, record, .. } = &*self;
            let other_machines: Vec<_> = self.other_machines.iter().collect();
            match plan(PlanInput {
                now: self.now,
                settings,
                object,
                record,
                owners,
                other_machines: &other_machines,
                observed: &observed,
            }) {
                Err(Blocked::Wait(report)) => return Some(report),
                Err(Blocked::Query(query)) => self.answer(query, &mut observed),
                Ok(Action::UpdateRecord(record)) => self.record = *record,
                Ok(Action::StartTask(record, _)) => {
                    self.record = *record;
                    return None;
                }
                Ok(other) => panic!("{other:?}"),
            }
        }
    }

    fn answer(&self, query: Query, observed: &mut Observations) {
        let template =
            [("template", "1"), ("scsi0", "nfs:base-9000-disk-0,size=8G"), ("net0", "virtio,bridge=vmbr0")];
        match query {
            Query::ClusterStatus => {
                observed.cluster_status =
                    Some(ClusterStatus { name: Some("lab".into()), authoritative: true, hosts: vec![] })
            }
            Query::Inventory => observed.inventory = Some(self.inventory()),
            Query::Template(guest) => {
                _ = observed.templates.insert(guest.vmid, Ok(GuestConfig::from_iter(template)))
            }
            Query::Bridges(host) => _ = observed.bridges.insert(host, Ok(vec!["vmbr0".into()])),
            Query::Volumes(storage_ref) => {
                _ = observed
                    .volumes
                    .insert(storage_ref, Ok(VolumeList { host: "pve1".into(), volumes: vec![] }))
            }
            Query::Privileges(path) => {
                let held = ["Datastore.AllocateTemplate", "Datastore.Allocate"];
                observed.privileges.insert(path, held.map(|name| (name.into(), true)).into());
            }
            Query::Permissions => {
                observed.permissions = Some(Permissions::new(
                    "a@pve!t",
                    ["VM.Allocate", "VM.Clone"].map(|name| ("/", name, true)),
                ))
            }
            Query::NextVmId => observed.next_vmid = Some(vmid(100)),
            Query::VmIdFree(vmid) => _ = observed.free_vmids.insert(vmid, true),
            Query::Vm => observed.vm_lookup = Some(self.vm_lookup.clone()),
            Query::RunningTasks => observed.running_tasks = Some(self.running_tasks.clone()),
            Query::Power(_) => {
                observed.power = Some(GuestStatus {
                    power: Power::Running,
                    lock: None,
                    ha_managed: false,
                    uptime_seconds: 1,
                });
            }
            other => panic!("{other:?}"),
        }
    }

    fn reason(&mut self) -> Option<Reason> {
        self.advance().map(|report| report.reason)
    }

    /// Treats the VM that is about to be cloned as started.
    fn skip_to_started(&mut self) {
        let vm = self.record.vm.as_mut().unwrap();
        (vm.stage, vm.started_at, self.record.pending) = (Stage::Started, Some(self.now), None);
    }

    /// Places one more machine, on one of the `allowed` hosts.
    fn add_machine(&mut self, allowed: &[&str]) {
        self.advance_clock(60);
        self.object = object(json!({"templateID": 9000, "allowedNodes": allowed}), json!({}));
        assert_eq!(self.advance(), None);
        self.skip_to_started();
        let record = Some(std::mem::replace(&mut self.record, MachineRecord::new("m", Uuid::new_v4())));
        self.other_machines.push(Reservation {
            namespace: "ns".into(),
            cluster: "c".into(),
            deleting: false,
            published: vec![],
            record,
        });
    }
}

proptest! {
    #[test]
    fn a_rollout_ends_with_one_vm_on_each_host_however_it_began_and_whichever_goes_first(
        start in prop::array::uniform3(0..3usize),
        host_gib in prop::array::uniform3(16..512u64),
        victims in (0..3usize, 0..2usize),
    ) {
        let mut fixture = Fixture { host_gib, ..Fixture::new() };
        start.iter().for_each(|host| fixture.add_machine(&[HOSTS[*host]]));
        for victim in [victims.0, victims.1, 0] {
            fixture.add_machine(&[]);
            fixture.other_machines.remove(victim);
        }
        let mut hosts: Vec<_> = fixture.other_machines.into_iter().map(|other| other.record.unwrap().vm.unwrap().host).collect();
        hosts.sort();
        prop_assert_eq!(hosts, HOSTS);
    }
}

#[test]
fn a_clone_with_no_reply_is_given_up_only_after_two_minutes_and_when_no_clone_of_ours_runs() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.advance(), None);
    let with_intent = fixture.record.clone();
    let started = fixture.now.as_second();
    let task = |kind, subject| {
        format!("UPID:pve1:1:1:{started:08X}:{kind}:{subject}:a@pve!b:").parse::<Upid>().unwrap()
    };
    fixture.advance_clock(119);
    assert_eq!(fixture.reason(), Some(Reason::Settling));

    fixture.advance_clock(86_400);
    fixture.running_tasks = vec![task("qmclone", 9000)];
    assert_eq!((fixture.reason(), &fixture.record), (Some(Reason::Cloning), &with_intent));

    // That task turns out to be another machine's, and the others are of another kind or template.
    let theirs =
        with_intent.with(|record| record.pending.as_mut().unwrap().task = Some(task("qmclone", 9000)));
    fixture.other_machines.push(Reservation {
        namespace: "ns".into(),
        cluster: "c".into(),
        deleting: false,
        published: vec![],
        record: Some(*theirs),
    });
    fixture.running_tasks.extend([task("qmclone", 9001), task("qmstart", 9000)]);
    assert_eq!((fixture.reason(), &fixture.record.vm), (Some(Reason::CreationFailed), &None));
}

#[test]
fn failed_clones_wait_twice_as_long_each_time_and_stop_after_five() {
    let mut fixture = Fixture::new();
    for seconds in [10, 20, 40, 80] {
        record_failed_creation(&mut fixture.record, fixture.now, true, "no space".into());
        fixture.advance_clock(seconds - 1);
        assert_eq!(fixture.reason(), Some(Reason::CreationFailed));
        fixture.advance_clock(1);
        assert_eq!(fixture.reason(), None);
        (fixture.record.vm, fixture.record.pending) = (None, None);
    }
    record_failed_creation(&mut fixture.record, fixture.now, true, "no space".into());
    fixture.advance_clock(86_400);
    assert_eq!((fixture.reason(), &fixture.record.addresses), (Some(Reason::ProvisioningStopped), &None));
}

#[test]
fn a_node_has_seven_minutes_to_join() {
    let mut fixture = Fixture::new();
    fixture.advance();
    fixture.skip_to_started();
    let iso = super::prepare::iso(&fixture.record, fixture.record.vm.as_ref().unwrap());
    fixture.record = *fixture.record.with_vm(|vm| _ = vm.volumes.insert(RecordedVolume::new("pve1", &iso)));
    let config = GuestConfig::from_iter([("description", fixture.record.mark(vmid(100)))]);
    fixture.vm_lookup = VmLookup::Found { host: "pve1".into(), config };
    fixture.object = object(
        json!({"templateID": 9000, "network": {"networkDevices": [{"name": "net0", "defaultIPv4": false}]}}),
        json!({}),
    );
    fixture.advance_clock(419);
    let waiting = fixture.advance().unwrap();
    fixture.advance_clock(1);
    assert_eq!((waiting.reason, waiting.until), (Reason::WaitingForNode, Some(fixture.now)));
    assert_eq!(fixture.reason(), Some(Reason::JoinTimedOut));
}
