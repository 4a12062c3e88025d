//! When a deleted machine goes without its host.

use kube::ResourceExt;
use pontoon_capi_api::keys::{CLUSTER_FINALIZER, HOST_IS_OFF};
use pontoon_capi_api::upstream::MANAGED_BY;
use pontoon_proxmox::HostStatus;

use super::*;
use crate::machine::plan::action::Effect;
use crate::machine::plan::dead_host::offline_host;
use crate::machine::plan::input::{NodeState, Outage};
use crate::workload::WorkloadError;

fn deleted() -> (Fixture, Observations) {
    let mut fixture = Fixture::new();
    fixture.advance();
    fixture.skip_to_started();
    fixture.object.metadata.deletion_timestamp = serde_json::from_value(json!(fixture.now)).unwrap();
    fixture.owners.machine = Some(Arc::new(object(json!({}), json!({"nodeRef": {"name": "n"}}))));
    Arc::make_mut(fixture.owners.infrastructure.as_mut().unwrap())
        .finalizers_mut()
        .push(CLUSTER_FINALIZER.into());
    let observed = Observations {
        failure: Some(StatusReport::new(Reason::ProxmoxError, "595")),
        outage: offline_for(600),
        node: node("Unknown", &[]),
        attached_volumes: Some(Ok(Vec::new())),
        ..Observations::default()
    };
    (fixture, observed)
}

fn offline_for(seconds: u64) -> Option<Option<Outage>> {
    Some(Some(Outage { host: "pve1".into(), lasted: Duration::from_secs(seconds) }))
}

fn node(ready: &str, volumes: &[&str]) -> Option<NodeState> {
    let volumes: Value = volumes.iter().map(|name| json!({"name": name, "devicePath": ""})).collect();
    let status = json!({"conditions": [{"type": "Ready", "status": ready}], "volumesAttached": volumes});
    Some(NodeState::Found(object(json!({}), status)))
}

fn confirm(fixture: &mut Fixture, host: &str) {
    fixture.object.annotations_mut().insert(HOST_IS_OFF.into(), host.into());
}

#[test]
fn it_takes_ten_minutes_a_silent_node_and_no_volume_or_else_the_users_confirmation() {
    type Change = fn(&mut Fixture, &mut Observations);
    let cases: [(Change, &str); 14] = [
        (|_, _| (), "goes"),
        (|_, observed| observed.outage = offline_for(599), "counts as dead after 10m"),
        (|_, observed| observed.node = node("False", &[]), "still reports"),
        (|_, observed| observed.node = node("Unknown", &["iscsi"]), "such as iscsi"),
        (
            |_, observed| observed.node = Some(NodeState::Unknown(WorkloadError::Timeout)),
            "cannot be read (the workload cluster does not answer)",
        ),
        (|_, observed| observed.node = Some(NodeState::NoKubeconfig), "cannot be read"),
        (
            |_, observed| observed.attached_volumes = Some(Err(WorkloadError::KubeconfigGone)),
            "cannot be read (the cluster's kubeconfig Secret has gone)",
        ),
        (|_, observed| observed.node = Some(NodeState::Missing), "goes"),
        (
            |_, observed| {
                (observed.node, observed.attached_volumes) =
                    (Some(NodeState::Missing), Some(Ok(vec!["pv".into()])))
            },
            "such as pv",
        ),
        (|fixture, observed| (_, observed.outage) = (confirm(fixture, "pve1"), offline_for(0)), "goes"),
        (
            |fixture, observed| (_, observed.outage) = (confirm(fixture, "pve2"), offline_for(0)),
            "counts as dead",
        ),
        (|fixture, observed| (_, observed.outage) = (confirm(fixture, "pve1"), Some(None)), "595"),
        (|fixture, _| fixture.object.metadata.deletion_timestamp = None, "595"),
        (
            |fixture, _| {
                let cluster = Arc::make_mut(fixture.owners.infrastructure.as_mut().unwrap());
                cluster.annotations_mut().insert(MANAGED_BY.into(), String::new());
            },
            "can record VM 100",
        ),
    ];
    for (change, expected) in cases {
        let (mut fixture, mut observed) = deleted();
        change(&mut fixture, &mut observed);
        let Fixture { now, settings, object, owners, record, .. } = &fixture;
        let outcome = match plan(PlanInput {
            now: *now,
            settings,
            object,
            record,
            owners,
            other_machines: &[],
            observed: &observed,
        }) {
            Ok(Action::Apply(Effect::OrphanVm(_))) => "goes".into(),
            Err(Blocked::Wait(report)) => report.message,
            other => panic!("{other:?}"),
        };
        assert!(outcome.contains(expected), "{expected}: {outcome}");
    }
}

#[test]
fn only_the_vms_own_quorate_cluster_can_call_its_present_host_offline() {
    let (mut fixture, _) = deleted();
    fixture.record.vm.as_mut().unwrap().host = "pve3".into();
    let hosts = HOSTS.map(|name| HostStatus {
        name: name.into(),
        id: 1,
        ip: None,
        online: name != "pve3",
        local: false,
    });
    let status = ClusterStatus { name: Some("lab".into()), authoritative: true, hosts: hosts.into() };
    let mut inventory = fixture.inventory();
    assert_eq!(offline_host(&fixture.record, &status, &inventory).as_deref(), Some("pve3"));
    for other in [
        ClusterStatus { authoritative: false, ..status.clone() },
        ClusterStatus { name: Some("other".into()), ..status.clone() },
    ] {
        assert_eq!(offline_host(&fixture.record, &other, &inventory), None);
    }
    // HA has started it on pve1.
    inventory.guests[0].vmid = vmid(100);
    assert_eq!(offline_host(&fixture.record, &status, &inventory), None);
}
