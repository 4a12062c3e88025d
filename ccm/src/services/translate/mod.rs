//! What a Service asks of the agents.

mod annotations;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use kube::ResourceExt;
use pontoon_proto::{
    Backends, Check, Family, Invalid, Listener, Name, Spec, Wish, input::parse_duration, quoted,
};

use self::annotations::Annotations;

/// Kubernetes' default for `sessionAffinityConfig.clientIP.timeoutSeconds`.
const DEFAULT_AFFINITY_SECONDS: i32 = 10_800;

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Wanted {
    pub spec: Spec,
    /// Under `PreferDualStack`, one family is enough.
    pub one_family_suffices: bool,
}

/// Why a Service cannot be served as it is written.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Problem {
    pub reason: &'static str,
    pub message: String,
}

impl Problem {
    fn unsupported(message: impl ToString) -> Self {
        Self { reason: "InvalidSpec", message: message.to_string() }
    }
}

pub(super) fn translate(name: Name, service: &Service, fields: &ServiceSpec) -> Result<Wanted, Problem> {
    let annotations = Annotations::new(service.annotations())?;
    let namespace = service.namespace().unwrap_or_default();
    let check = check(fields)?;
    let listeners = fields.ports.iter().flatten().map(|port| listener(port, &check));
    let defaults = Spec::new(name);
    let spec = Spec {
        addresses: wishes(fields, &annotations)?,
        pool: annotations.read(annotations::POOL, str::parse)?,
        // Whoever may create a Service in one namespace must not gain ports of another's address.
        sharing_key: annotations.read(annotations::SHARING_KEY, |key| Ok(format!("{namespace}/{key}")))?,
        listeners: listeners.collect::<Result<_, _>>()?,
        scheduler: annotations.read(annotations::SCHEDULER, str::parse)?.unwrap_or(defaults.scheduler),
        affinity: affinity(fields),
        source_ranges: source_ranges(fields, &annotations)?,
        drain_timeout: annotations
            .read(annotations::DRAIN_TIMEOUT, drain_timeout)?
            .unwrap_or(defaults.drain_timeout),
        ..defaults
    };
    spec.validate().map_err(Problem::unsupported)?;
    Ok(Wanted { spec, one_family_suffices: fields.ip_family_policy.as_deref() == Some("PreferDualStack") })
}

fn wishes(fields: &ServiceSpec, annotations: &Annotations) -> Result<Vec<Wish>, Problem> {
    let families = fields.ip_families.iter().flatten().map(|family| family.parse());
    let mut families: Vec<Family> = families.collect::<Result<_, _>>().map_err(Problem::unsupported)?;
    if families.is_empty() {
        families.push(Family::V4);
    }
    let read = |text: &str| requested(text, &families);
    let annotated = annotations.read(annotations::IPS, read)?.unwrap_or_default();
    let field =
        fields.load_balancer_ip.as_deref().filter(|text| !text.trim().is_empty()).map(read).transpose();
    let field = field.map_err(|cause| Problem::unsupported(format!("spec.loadBalancerIP: {cause}")))?;
    let field = field.unwrap_or_default();

    let wish = |&family: &Family| {
        let among = |addresses: &[IpAddr]| addresses.iter().copied().find(|ip| Family::of(*ip) == family);
        match (among(&annotated), among(&field)) {
            (Some(one), Some(other)) if one != other => Err(Problem::unsupported(format!(
                "an annotation asks for {one} and spec.loadBalancerIP for {other}: remove one of them"
            ))),
            (one, other) => Ok(one.or(other).map_or(Wish::Any(family), Wish::Exactly)),
        }
    };
    families.iter().map(wish).collect()
}

fn requested(text: &str, families: &[Family]) -> Result<Vec<IpAddr>, Invalid> {
    let mut addresses = Vec::new();
    for item in text.split(',').map(str::trim) {
        let address = item.parse::<IpAddr>().map(|address| address.to_canonical()).map_err(|_| {
            Invalid(format!(
                "{} is not an IP address: write 192.0.2.10, or 192.0.2.10,2001:db8::10",
                quoted(item)
            ))
        })?;
        let family = Family::of(address);
        if !families.contains(&family) {
            return Err(Invalid(format!("{address} is {family}, which is not among spec.ipFamilies")));
        }
        if addresses.iter().any(|earlier| Family::of(*earlier) == family) {
            return Err(Invalid(format!(
                "there are two {family} addresses, and a Service can have only one"
            )));
        }
        addresses.push(address);
    }
    Ok(addresses)
}

fn port_number(number: Option<i32>) -> Option<u16> {
    number.and_then(|number| u16::try_from(number).ok()).filter(|number| *number != 0)
}

fn check(fields: &ServiceSpec) -> Result<Check, Problem> {
    if fields.external_traffic_policy.as_deref() != Some("Local") {
        return Ok(Check::KubeProxy);
    }
    port_number(fields.health_check_node_port).map(Check::Local).ok_or_else(|| {
        Problem::unsupported("externalTrafficPolicy is Local, but there is no healthCheckNodePort")
    })
}

fn listener(port: &ServicePort, check: &Check) -> Result<Listener, Problem> {
    let protocol = port.protocol.as_deref().unwrap_or("TCP").parse().map_err(Problem::unsupported)?;
    let node_port = port_number(port.node_port).ok_or_else(|| Problem {
        reason: "NoNodePorts",
        message: format!(
            "port {}/{protocol} has no node port, and traffic can only be sent to node ports: \
             set spec.allocateLoadBalancerNodePorts to true, or give the port a nodePort",
            port.port
        ),
    })?;
    Ok(Listener {
        protocol,
        port: port_number(Some(port.port)).unwrap_or_default(),
        backends: Backends::Nodes(node_port),
        check: check.clone(),
    })
}

fn affinity(fields: &ServiceSpec) -> Option<Duration> {
    let seconds =
        fields.session_affinity_config.as_ref().and_then(|config| config.client_ip.as_ref()?.timeout_seconds);
    let timeout = Duration::from_secs(seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS).unsigned_abs().into());
    (fields.session_affinity.as_deref() == Some("ClientIP")).then_some(timeout)
}

fn source_ranges(fields: &ServiceSpec, annotations: &Annotations) -> Result<Vec<IpNet>, Problem> {
    let listed = fields.load_balancer_source_ranges.as_deref().unwrap_or_default();
    if listed.is_empty() {
        return Ok(annotations
            .read(annotations::SOURCE_RANGES, |text| ranges(text.split(',')))?
            .unwrap_or_default());
    }
    ranges(listed.iter().map(String::as_str))
        .map_err(|cause| Problem::unsupported(format!("spec.loadBalancerSourceRanges: {cause}")))
}

fn ranges<'a>(items: impl Iterator<Item = &'a str>) -> Result<Vec<IpNet>, Invalid> {
    let parse = |item: &str| {
        let range = item.trim().parse::<IpNet>().map(|range| range.trunc());
        range.map_err(|_| {
            Invalid(format!("{} is not a CIDR: write 192.0.2.0/24 or 192.0.2.7/32", quoted(item)))
        })
    };
    let mut ranges: Vec<_> = items.map(parse).collect::<Result<_, _>>()?;
    ranges.sort();
    ranges.dedup();
    Ok(ranges)
}

/// Rounded up, since agents count whole seconds and zero would cut connections at once.
fn drain_timeout(text: &str) -> Result<Duration, Invalid> {
    let timeout = parse_duration(text)?;
    if timeout > Spec::LONGEST_TIMEOUT {
        return Err(Invalid(format!("{} is longer than the limit of 7 days", quoted(text))));
    }
    Ok(Duration::from_secs(timeout.as_secs() + u64::from(timeout.subsec_nanos() > 0)))
}
