//! The API's routes. As in Proxmox, a call is checked for privileges, forwarded, validated and only then run.

mod appliances;
mod cloning;
mod cluster;
mod config;
mod containers;
mod download;
mod firewall;
mod interfaces;
mod lifecycle;
mod listing;
mod permissions;
mod pools;
mod routes;
mod sdn;
mod storage;
mod tasks;
mod users;
mod without_corosync;

use std::{collections::BTreeMap, fmt};

use bytes::Bytes;
use serde_json::Value;

use self::routes::{ROUTES, USE_STORAGE};
pub(crate) use self::{permissions::csrf_token, storage::lose_upload};
use crate::{Guest, HostState, cpus, schema, wire, world::World, world::access::ROOT};

pub(crate) const FORWARDING_FAILED: u16 = 596;

/// An error reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub status: u16,
    pub message: String,
    /// By parameter.
    pub errors: BTreeMap<String, String>,
}

impl Refusal {
    pub(crate) fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), errors: BTreeMap::new() }
    }

    fn parameters(errors: BTreeMap<String, String>) -> Self {
        Self { errors, ..Self::new(400, "Parameter verification failed.") }
    }

    fn parameter(name: &str, fault: impl Into<String>) -> Self {
        Self::parameters([(name.into(), fault.into())].into())
    }
}

/// What Perl's `die` comes to.
impl From<String> for Refusal {
    fn from(message: String) -> Self {
        Self::new(500, message)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.status, self.message)?;
        self.errors.iter().try_for_each(|(name, fault)| write!(f, " {name}: {fault}"))
    }
}

impl std::error::Error for Refusal {}

type Reply = Result<Value, Refusal>;

#[derive(Clone)]
pub(crate) struct Request {
    pub method: String,
    pub segments: Vec<String>,
    /// Once routed, with those of the path.
    pub params: BTreeMap<String, String>,
    pub upload: Option<Bytes>,
    pub caller: String,
    pub via: String,
}

impl Request {
    pub fn by_root(host: &str, method: &str, path: &str, params: BTreeMap<String, String>) -> Self {
        let segments = wire::segments(path.trim_start_matches("/api2/json"));
        Self {
            method: method.to_uppercase(),
            segments,
            params,
            upload: None,
            caller: ROOT.into(),
            via: host.into(),
        }
    }

    /// The items of a parameter that is a list.
    fn list(&self, name: &str) -> impl Iterator<Item = &str> {
        self.get(name).unwrap_or_default().split([',', ';', ' ']).filter(|word| !word.is_empty())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.params.get(name).map(String::as_str)
    }

    fn need(&self, name: &str) -> Result<&str, Refusal> {
        self.get(name).ok_or_else(|| Refusal::parameter(name, schema::MISSING))
    }

    fn number(&self, name: &str) -> Result<u32, Refusal> {
        self.need(name)?.parse().map_err(|_| Refusal::parameter(name, "type check ('integer') failed"))
    }

    fn flag(&self, name: &str) -> bool {
        self.get(name) == Some("1")
    }

    fn host(&self) -> &str {
        self.get("node").unwrap_or(&self.via)
    }

    /// `qemu` or `lxc`, for a route below a guest.
    fn kind(&self) -> &str {
        self.segments.get(2).map_or("qemu", String::as_str)
    }

    fn guest<'a>(&self, world: &'a mut World) -> Result<&'a mut Guest, String> {
        world.guest_on(self.host(), self.kind(), self.number("vmid").unwrap_or_default())
    }

    fn unlocked_guest<'a>(&self, world: &'a mut World) -> Result<&'a mut Guest, String> {
        let guest = self.guest(world)?;
        if !self.flag("skiplock") {
            guest.check_unlocked()?;
        }
        Ok(guest)
    }
}

/// The parameters in a path that fits the route.
fn capture(route: &str, segments: &[String]) -> Option<Vec<(String, String)>> {
    let parts: Vec<_> = route.split('/').skip(1).collect();
    // A volume's name may hold slashes.
    let last = route.ends_with("{volume}") && segments.len() > parts.len();
    if parts.len() != segments.len() && !last {
        return None;
    }
    let mut captured = vec![];
    for (index, (part, segment)) in parts.iter().zip(segments).enumerate() {
        match part.strip_prefix('{').and_then(|name| name.strip_suffix('}')) {
            Some("kind") if ["qemu", "lxc"].contains(&segment.as_str()) => {}
            Some("kind") => return None,
            Some("volume") => captured.push(("volume".into(), segments[index..].join("/"))),
            Some(name) => captured.push((name.into(), segment.clone())),
            None if part == segment => {}
            None => return None,
        }
    }
    Some(captured)
}

pub(crate) fn dispatch(world: &mut World, mut request: Request, violations: &mut Vec<String>) -> Reply {
    let call = format!("{} /{}", request.method, request.segments.join("/"));
    let mut routes = ROUTES.iter().filter(|(method, ..)| *method == request.method);
    let Some((&(method, route, needs, handler), captured)) =
        routes.find_map(|route| Some((route, capture(route.1, &request.segments)?)))
    else {
        violations.push(format!("{call}: no such route"));
        return Err(Refusal::new(501, format!("Method '{call}' not implemented")));
    };
    request.params.extend(captured);

    if let Some((path, privileges)) = needs {
        let fill =
            |path: String, (name, value): (&String, &String)| path.replace(&format!("{{{name}}}"), value);
        world.require(&request.caller, &request.params.iter().fold(path.into(), fill), privileges)?;
    }
    // An upload is taken by the host that receives it.
    if route.starts_with("/nodes/") && request.upload.is_none() {
        forward(world, request.host())?;
    }
    let errors = schema::check(method, &route.replace("{kind}", request.kind()), &request.params);
    if !errors.is_empty() {
        violations.push(format!("{call}: {errors:?}"));
        return Err(Refusal::parameters(errors));
    }
    if let Some(cpu) = request.get("cpu") {
        cpus::check_known(cpu).map_err(|fault| Refusal::parameter("cpu", fault))?;
    }
    if request.flag("skiplock") && request.caller != ROOT {
        return Err(Refusal::parameter("skiplock", "Only root may use this option."));
    }
    without_corosync::answer(world, &request, route, handler)
}

fn forward(world: &World, host: &str) -> Result<(), Refusal> {
    match world.hosts.get(host).map(|host| host.state) {
        Some(HostState::Online) => Ok(()),
        Some(HostState::Offline) => Err(Refusal::new(595, "No route to host")),
        Some(HostState::Unreachable) => Err(Refusal::new(595, "Connection refused")),
        Some(HostState::Hung) => Err(Refusal::new(FORWARDING_FAILED, "Connection timed out")),
        None => {
            let cause = "Temporary failure in name resolution";
            Err(format!("hostname lookup '{host}' failed - failed to get address info for: {host}: {cause}")
                .into())
        }
    }
}
