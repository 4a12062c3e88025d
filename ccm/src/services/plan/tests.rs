use super::*;
use crate::services::{fixtures::service, observed::Scope};

const BOTH: &[Family] = &[Family::V4, Family::V6];
const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn observe(changes: Value) -> Observed {
    Scope { class: "pontoon/ipvs".into(), default: true }.observe(&service(changes)).unwrap()
}

fn claimed(spec: Value, status: Value) -> Observed {
    observe(json!({"metadata": {"finalizers": [FINALIZER]}, "spec": spec, "status": status}))
}

fn judge(
    service: &Observed,
    addresses: &[&str],
    refusals: &[(Family, Reason)],
    families: &[Family],
) -> Verdict {
    let Intent::Serve(wanted) = &service.intent else { panic!("{service:?}") };
    let refusal = |&(family, reason)| Refusal { family: Some(family), reason, message: "why".into() };
    let report = Report {
        addresses: addresses.iter().map(|address| address.parse().unwrap()).collect(),
        refusals: refusals.iter().map(refusal).collect(),
    };
    answered(wanted, report, families)
}

fn reason(verdict: &Verdict) -> Option<&str> {
    verdict.state.as_ref().map(|state| state.reason)
}

fn serving() -> Observed {
    let new = claimed(json!({}), json!({}));
    let patch = publish(&new, &judge(&new, &["192.0.2.1"], &[], BOTH), NOW).unwrap();
    claimed(json!({}), patch["status"].clone())
}

#[test]
fn a_service_without_the_finalizer_asks_for_nothing_but_reserves_what_it_arrives_with() {
    assert_eq!(initial_entry(&observe(json!({}))), None);
    let ingress = json!([{"hostname": "a.example"}, {"ip": "192.0.2.1"}, {"ip": "192.0.2.2"}]);
    let entry = initial_entry(&observe(json!({"status": {"loadBalancer": {"ingress": ingress}}}))).unwrap();
    assert_eq!((entry.spec, entry.published), (None, vec!["192.0.2.1".parse().unwrap()]));
}

#[test]
fn the_complete_set_keeps_a_mistaken_service_as_stored_and_lacks_a_retired_one() {
    let good = serving();
    assert!(initial_entry(&good).unwrap().spec.is_some());
    let problem = Problem { reason: "InvalidAnnotation", message: "why".into() };
    let mistaken = initial_entry(&Observed { intent: Intent::Serve(Err(problem)), ..good.clone() }).unwrap();
    assert_eq!((mistaken.spec, mistaken.published), (None, good.published()));
    assert_eq!(initial_entry(&Observed { intent: Intent::Retire, ..good }), None);
}

#[test]
fn planning_again_after_publishing_writes_nothing() {
    let service = serving();
    assert!(service.is_ready());
    assert_eq!(json!(service.ingress), json!([{"ip": "192.0.2.1", "ipMode": "Proxy"}]));
    assert_eq!(publish(&service, &judge(&service, &["192.0.2.1"], &[], BOTH), Timestamp::MAX), None);
}

#[test]
fn a_refusal_changes_the_condition_and_leaves_the_last_good_address() {
    let service = serving();
    let verdict = judge(&service, &["192.0.2.1"], &[(Family::V4, Reason::AddressTaken)], BOTH);
    let patch = publish(&service, &verdict, NOW).unwrap();
    assert_eq!(patch["status"]["conditions"][0]["reason"], "AddressTaken");
    assert_eq!(patch["status"].get("loadBalancer"), None);
    assert_eq!(patch["metadata"], json!({"uid": "u1", "resourceVersion": "7"}));
}

#[test]
fn only_a_preferred_family_may_lack_a_pool() {
    let outcome = |policy: &str, addresses: &[&str], refused| {
        let service = claimed(json!({"ipFamilies": ["IPv4", "IPv6"], "ipFamilyPolicy": policy}), json!({}));
        let verdict = judge(&service, addresses, &[(Family::V6, refused)], BOTH);
        (verdict.state.unwrap().reason, verdict.problems.len())
    };
    assert_eq!(outcome("PreferDualStack", &["192.0.2.1"], Reason::NoPool), ("Serving", 0));
    assert_eq!(outcome("PreferDualStack", &[], Reason::NoPool), ("NoPool", 1));
    assert_eq!(outcome("PreferDualStack", &["192.0.2.1"], Reason::PoolExhausted), ("PoolExhausted", 1));
    assert_eq!(outcome("RequireDualStack", &["192.0.2.1"], Reason::NoPool), ("NoPool", 1));
}

#[test]
fn an_address_without_nodes_of_its_family_is_published_with_a_warning() {
    let verdict = judge(&serving(), &["192.0.2.1"], &[], &[Family::V6]);
    assert_eq!(reason(&verdict), Some(NO_NODES));
    assert_eq!(verdict.addresses.unwrap().len(), 1);
}

#[test]
fn silent_agents_cost_no_service_its_address_and_an_unedited_one_not_even_its_condition() {
    let cause = Unreachable("connection refused".into());
    let (old, new) = (serving(), claimed(json!({}), json!({})));
    assert_eq!(publish(&old, &unanswered(&old, false, &cause), NOW), None);
    assert_eq!(reason(&unanswered(&new, false, &cause)), Some(UNREACHABLE));

    let patch = publish(&old, &unanswered(&old, true, &cause), NOW).unwrap();
    assert_eq!(patch["status"].get("loadBalancer"), None);
    let told = claimed(json!({}), patch["status"].clone());
    assert_eq!(publish(&told, &unanswered(&told, true, &Unreachable("timed out".into())), NOW), None);
}

#[test]
fn ceding_a_service_leaves_its_new_controllers_addresses() {
    let clears = |intent| withdraw(&Observed { intent, ..serving() })["status"].get("loadBalancer").is_some();
    assert!(clears(Intent::Retire));
    assert!(!clears(Intent::Cede));
}
