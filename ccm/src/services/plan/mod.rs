//! What to tell the agents about a Service, and what to write on it in return.

#[cfg(test)]
mod tests;

use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::{api::core::v1::LoadBalancerIngress, apimachinery::pkg::apis::meta::v1::Time};
use pontoon_proto::{
    Entry, Family, Reason, Refusal, Wish,
    client::{Report, Unreachable},
};
use serde_json::{Value, json};

use super::{
    backends::EXCLUDE_LABEL,
    observed::{CONDITION, FINALIZER, Intent, Observed},
    translate::{Problem, Wanted},
};

pub(super) const NO_NODES: &str = "NoEligibleNodes";
const PENDING: &str = "Pending";
const UNREACHABLE: &str = "AgentUnreachable";

/// Without the finalizer a Service is given nothing, though the addresses that it arrives with are reserved.
pub(super) fn entry(service: &Observed) -> Entry {
    Entry {
        name: service.name.clone(),
        uid: service.uid.clone(),
        spec: service.wanted().filter(|_| service.has_finalizer).map(|wanted| wanted.spec.clone()),
        published: service.published(),
    }
}

/// A Service's part in the complete set. One that has no address yet is left to its reconcile, which lets
/// older rivals go first.
pub(super) fn initial_entry(service: &Observed) -> Option<Entry> {
    let entry = entry(service);
    let holds_something = !entry.published.is_empty() || (service.has_finalizer && !is_new(service));
    (matches!(service.intent, Intent::Serve(_)) && holds_something).then_some(entry)
}

/// Whether a Service has neither an address nor any answer from the agents.
pub(super) fn is_new(service: &Observed) -> bool {
    let unanswered = |reason: &str| [PENDING, UNREACHABLE].contains(&reason);
    service.ingress.is_empty()
        && service.condition.as_ref().is_none_or(|condition| unanswered(&condition.reason))
}

/// How a Service fares.
#[derive(Debug, PartialEq)]
pub(super) struct Verdict {
    /// `None` leaves the status as it is.
    pub addresses: Option<Vec<IpAddr>>,
    /// `None` leaves the condition as it is.
    pub state: Option<State>,
    /// Each is worth a Warning.
    pub problems: Vec<Problem>,
}

/// The value of our condition.
#[derive(Debug, PartialEq)]
pub(super) struct State {
    pub status: &'static str,
    pub reason: &'static str,
    pub message: String,
}

impl State {
    fn failing(problems: &[Problem]) -> Option<Self> {
        let messages: Vec<_> = problems.iter().map(|problem| problem.message.as_str()).collect();
        Some(Self { status: "False", reason: problems.first()?.reason, message: messages.join("; ") })
    }
}

/// Judges the agents' answer. `families` are those that some eligible Node has.
pub(super) fn answered(wanted: &Result<Wanted, Problem>, report: Report, families: &[Family]) -> Verdict {
    let Report { addresses, refusals } = report;
    let as_problem =
        |refusal: &Refusal| Problem { reason: refusal.reason.camel_case(), message: refusal.message.clone() };
    let (mut problems, mut remarks) = (Vec::new(), Vec::new());
    match wanted {
        Err(problem) => problems.push(problem.clone()),
        Ok(wanted) => {
            for refusal in &refusals {
                if can_do_without(wanted, refusal, &addresses) {
                    remarks.push(format!(" with one family only: {refusal}"));
                } else {
                    problems.push(as_problem(refusal));
                }
            }
            let families_published = addresses.iter().map(|address| Family::of(*address));
            let unserved = families_published.filter(|family| !families.contains(family));
            problems.extend(unserved.map(|family| no_nodes(family, families)));
        }
    }
    problems.dedup();
    let serving = || State {
        status: "True",
        reason: "Serving",
        message: format!("the load balancer is serving{}", remarks.concat()),
    };
    Verdict {
        addresses: Some(addresses),
        state: Some(State::failing(&problems).unwrap_or_else(serving)),
        problems,
    }
}

fn can_do_without(wanted: &Wanted, refusal: &Refusal, addresses: &[IpAddr]) -> bool {
    let any_would_do =
        refusal.family.is_some_and(|family| wanted.spec.addresses.contains(&Wish::Any(family)));
    let has_only_the_other = matches!(addresses, [only] if Some(Family::of(*only)) != refusal.family);
    wanted.one_family_suffices && refusal.reason == Reason::NoPool && any_would_do && has_only_the_other
}

fn no_nodes(family: Family, families: &[Family]) -> Problem {
    let message = if families.is_empty() {
        format!(
            "there is no eligible Node with an address. If every Node is excluded, as kubeadm's control-plane \
             nodes are, run: kubectl label nodes --all {EXCLUDE_LABEL}-"
        )
    } else {
        format!("no eligible Node has an {family} address: give each kubelet one with --node-ip")
    };
    Problem { reason: NO_NODES, message }
}

/// Judges the agents' silence. They go on serving without us, so addresses stay, and so does the condition of
/// a Service that is not known to have been `edited` since it was written.
pub(super) fn unanswered(service: &Observed, edited: bool, cause: &Unreachable) -> Verdict {
    let silence = Problem { reason: UNREACHABLE, message: format!("no agent can be reached: {cause}") };
    if let Intent::Serve(Err(problem)) = &service.intent {
        let state = State::failing(std::slice::from_ref(problem));
        return Verdict { addresses: None, state, problems: vec![problem.clone(), silence] };
    }
    let reason = service.condition.as_ref().map_or(PENDING, |condition| &condition.reason);
    // The cause's wording can differ at every try, and each write would bring on another.
    let outdated = reason == PENDING || (edited && reason != UNREACHABLE);
    let state =
        outdated.then(|| State { status: "Unknown", reason: UNREACHABLE, message: silence.message.clone() });
    Verdict { addresses: None, state, problems: vec![silence] }
}

/// The start of a strategic merge patch that applies only to the very version that was observed.
fn patch_for(service: &Observed) -> Value {
    json!({"metadata": {"uid": service.uid, "resourceVersion": service.version}})
}

fn condition(service: &Observed, state: &State, now: Timestamp) -> Value {
    let unchanged = service.condition.as_ref().filter(|old| old.status == state.status);
    let since = unchanged.map_or(Time(now), |old| old.last_transition_time.clone());
    json!([{
        "type": CONDITION,
        "status": state.status,
        "reason": state.reason,
        "message": state.message,
        "lastTransitionTime": since,
    }])
}

/// Adds the finalizer, and with it the condition that marks the Service as ours.
pub(super) fn claim(service: &Observed, now: Timestamp) -> Value {
    let pending = State { status: "Unknown", reason: PENDING, message: "waiting for the agents".into() };
    let mut patch = patch_for(service);
    patch["metadata"]["finalizers"] = json!([FINALIZER]);
    patch["status"]["conditions"] = condition(service, &pending, now);
    patch
}

/// `None` if the status already says all that.
pub(super) fn publish(service: &Observed, verdict: &Verdict, now: Timestamp) -> Option<Value> {
    let mut patch = patch_for(service);
    // With `VIP`, kube-proxy would capture the address on every node, bypassing source ranges and shared ports.
    let as_ingress = |address: &IpAddr| LoadBalancerIngress {
        ip: Some(address.to_string()),
        ip_mode: Some("Proxy".into()),
        ..LoadBalancerIngress::default()
    };
    let ingress =
        verdict.addresses.as_ref().map(|addresses| Vec::from_iter(addresses.iter().map(as_ingress)));
    if let Some(ingress) = ingress.filter(|ingress| *ingress != service.ingress) {
        patch["status"]["loadBalancer"]["ingress"] = json!((!ingress.is_empty()).then_some(ingress));
    }
    let is_written = |state: &State| {
        let old = service.condition.as_ref();
        old.is_some_and(|old| {
            old.status == state.status && old.reason == state.reason && old.message == state.message
        })
    };
    if let Some(state) = verdict.state.as_ref().filter(|state| !is_written(state)) {
        patch["status"]["conditions"] = condition(service, state, now);
    }
    patch.get("status").is_some().then_some(patch)
}

/// Takes away all that we wrote, in one step.
pub(super) fn withdraw(service: &Observed) -> Value {
    let mut patch = patch_for(service);
    if service.has_finalizer {
        patch["metadata"]["$deleteFromPrimitiveList/finalizers"] = json!([FINALIZER]);
    }
    if service.condition.is_some() {
        patch["status"]["conditions"] = json!([{"type": CONDITION, "$patch": "delete"}]);
    }
    if service.intent == Intent::Retire && !service.ingress.is_empty() {
        patch["status"]["loadBalancer"]["ingress"] = Value::Null;
    }
    patch
}
