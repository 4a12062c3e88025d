//! Every call that is simulated, with the privileges that it needs.

use super::{
    Reply, Request, appliances, cloning, cluster, config, containers, download, firewall, interfaces,
    lifecycle, listing, permissions, pools, sdn, storage, tasks, users,
};
use crate::world::World;

/// A method, a route, the path and privileges (any one of which is needed), and the handler.
/// `{kind}` stands for `qemu` and `lxc`. Handlers make the checks that depend on parameters.
pub(super) type Route = (&'static str, &'static str, Needs, fn(&mut World, &Request) -> Reply);
type Needs = Option<(&'static str, &'static [&'static str])>;

const fn on_guest(privileges: &'static [&'static str]) -> Needs {
    Some(("/vms/{vmid}", privileges))
}

const MODIFY_USERS: Needs = Some(("/access/groups", &["User.Modify"]));
const CHANGE_SDN: Needs = Some(("/sdn", &["SDN.Allocate"]));
const CHANGE_POOL: Needs = Some(("/pool/{poolid}", &["Pool.Allocate"]));
const CHANGE_STORAGES: Needs = Some(("/storage", &["Datastore.Allocate"]));
const CONFIGURE: &[&str] = &[
    "VM.Config.Disk",
    "VM.Config.CDROM",
    "VM.Config.CPU",
    "VM.Config.Memory",
    "VM.Config.Network",
    "VM.Config.HWType",
    "VM.Config.Options",
    "VM.Config.Cloudinit",
];
pub(super) const USE_STORAGE: &[&str] = &["Datastore.Audit", "Datastore.AllocateSpace"];

#[rustfmt::skip]
pub(super) const ROUTES: &[Route] = &[
    ("GET", "/version", None, cluster::version),
    ("POST", "/access/ticket", None, permissions::login),
    ("GET", "/access/permissions", None, permissions::own),
    ("PUT", "/access/acl", Some(("/", &["Permissions.Modify"])), permissions::change_acl),
    ("GET", "/access/acl", None, permissions::acl),
    ("GET", "/access/roles", None, permissions::roles),
    ("POST", "/access/roles", Some(("/access", &["Sys.Modify"])), permissions::write_role),
    ("GET", "/access/roles/{roleid}", None, permissions::role),
    ("PUT", "/access/roles/{roleid}", Some(("/access", &["Sys.Modify"])), permissions::write_role),
    ("DELETE", "/access/roles/{roleid}", Some(("/access", &["Sys.Modify"])), permissions::delete_role),
    ("GET", "/access/users", None, users::list),
    ("POST", "/access/users", MODIFY_USERS, users::create),
    ("DELETE", "/access/users/{userid}", MODIFY_USERS, users::delete),
    ("GET", "/access/users/{userid}/token", MODIFY_USERS, users::tokens),
    ("POST", "/access/users/{userid}/token/{tokenid}", MODIFY_USERS, users::create_token),
    ("DELETE", "/access/users/{userid}/token/{tokenid}", MODIFY_USERS, users::delete_token),
    ("GET", "/cluster/status", Some(("/", &["Sys.Audit"])), cluster::status),
    ("GET", "/cluster/config/nodes", Some(("/", &["Sys.Audit"])), cluster::configured_hosts),
    ("GET", "/cluster/nextid", None, cluster::next_id),
    ("GET", "/cluster/resources", None, listing::resources),
    ("GET", "/cluster/ha/groups", Some(("/", &["Sys.Audit"])), cluster::ha_groups),
    ("GET", "/cluster/ha/resources", Some(("/", &["Sys.Audit"])), cluster::ha_resources),
    ("POST", "/cluster/ha/resources", Some(("/", &["Sys.Console"])), cluster::add_to_ha),
    ("DELETE", "/cluster/ha/resources/{sid}", Some(("/", &["Sys.Console"])), cluster::remove_from_ha),
    ("GET", "/cluster/firewall/options", Some(("/", &["Sys.Audit"])), firewall::options),
    ("GET", "/cluster/firewall/rules", Some(("/", &["Sys.Audit"])), firewall::rules),
    ("POST", "/cluster/firewall/rules", Some(("/", &["Sys.Modify"])), firewall::add_rule),
    ("DELETE", "/cluster/firewall/rules/{pos}", Some(("/", &["Sys.Modify"])), firewall::delete_rule),
    ("GET", "/cluster/sdn", Some(("/sdn", &["SDN.Audit"])), sdn::index),
    ("PUT", "/cluster/sdn", CHANGE_SDN, sdn::apply),
    ("GET", "/cluster/sdn/controllers", None, sdn::list),
    ("POST", "/cluster/sdn/controllers", CHANGE_SDN, sdn::create),
    ("GET", "/cluster/sdn/fabrics/all", None, sdn::fabrics),
    ("GET", "/cluster/sdn/zones", None, sdn::list),
    ("POST", "/cluster/sdn/zones", CHANGE_SDN, sdn::create),
    ("PUT", "/cluster/sdn/zones/{zone}", CHANGE_SDN, sdn::change),
    ("DELETE", "/cluster/sdn/zones/{zone}", CHANGE_SDN, sdn::delete),
    ("GET", "/cluster/sdn/vnets", None, sdn::list),
    ("POST", "/cluster/sdn/vnets", CHANGE_SDN, sdn::create),
    ("PUT", "/cluster/sdn/vnets/{vnet}", CHANGE_SDN, sdn::change),
    ("DELETE", "/cluster/sdn/vnets/{vnet}", CHANGE_SDN, sdn::delete),
    ("GET", "/cluster/sdn/vnets/{vnet}/subnets", None, sdn::list),
    ("POST", "/cluster/sdn/vnets/{vnet}/subnets", CHANGE_SDN, sdn::create),
    ("PUT", "/cluster/sdn/vnets/{vnet}/subnets/{subnet}", CHANGE_SDN, sdn::change),
    ("DELETE", "/cluster/sdn/vnets/{vnet}/subnets/{subnet}", CHANGE_SDN, sdn::delete),
    ("GET", "/pools", None, pools::list),
    ("POST", "/pools", CHANGE_POOL, pools::create),
    ("PUT", "/pools", CHANGE_POOL, pools::change),
    ("DELETE", "/pools", CHANGE_POOL, pools::delete),
    ("GET", "/pools/{poolid}", Some(("/pool/{poolid}", &["Pool.Audit"])), pools::read),
    ("PUT", "/pools/{poolid}", CHANGE_POOL, pools::change),
    ("DELETE", "/pools/{poolid}", CHANGE_POOL, pools::delete),
    ("GET", "/storage", None, storage::definitions),
    ("POST", "/storage", CHANGE_STORAGES, storage::define),
    ("PUT", "/storage/{storage}", CHANGE_STORAGES, storage::redefine),
    ("DELETE", "/storage/{storage}", CHANGE_STORAGES, storage::undefine),
    ("GET", "/nodes", None, listing::hosts),
    ("GET", "/nodes/{node}/aplinfo", None, appliances::list),
    ("POST", "/nodes/{node}/aplinfo", Some(("/storage/{storage}", &["Datastore.AllocateTemplate"])), appliances::download),
    ("GET", "/nodes/{node}/firewall/options", Some(("/nodes/{node}", &["Sys.Audit"])), firewall::options),
    ("PUT", "/nodes/{node}/firewall/options", Some(("/nodes/{node}", &["Sys.Modify"])), firewall::change_options),
    ("GET", "/nodes/{node}/firewall/rules", Some(("/nodes/{node}", &["Sys.Audit"])), firewall::rules),
    ("GET", "/nodes/{node}/network", None, listing::bridges),
    ("GET", "/nodes/{node}/tasks", None, tasks::list),
    ("GET", "/nodes/{node}/tasks/{upid}/status", None, tasks::status),
    ("GET", "/nodes/{node}/tasks/{upid}/log", None, tasks::log),
    ("GET", "/nodes/{node}/storage", None, storage::list),
    ("GET", "/nodes/{node}/storage/{storage}/content", Some(("/storage/{storage}", USE_STORAGE)), storage::content),
    ("DELETE", "/nodes/{node}/storage/{storage}/content/{volume}", Some(("/storage/{storage}", &["Datastore.Allocate"])), storage::delete),
    ("POST", "/nodes/{node}/storage/{storage}/upload", Some(("/storage/{storage}", &["Datastore.AllocateTemplate"])), storage::upload),
    ("POST", "/nodes/{node}/storage/{storage}/download-url", Some(("/storage/{storage}", &["Datastore.AllocateTemplate"])), download::download),
    ("GET", "/nodes/{node}/{kind}", None, listing::guests),
    ("POST", "/nodes/{node}/qemu", None, config::create),
    ("POST", "/nodes/{node}/lxc", None, containers::create),
    ("GET", "/nodes/{node}/lxc/{vmid}/firewall/options", on_guest(&["VM.Audit"]), firewall::options),
    ("PUT", "/nodes/{node}/lxc/{vmid}/firewall/options", on_guest(&["VM.Config.Network"]), firewall::change_options),
    ("GET", "/nodes/{node}/lxc/{vmid}/firewall/ipset", on_guest(&["VM.Audit"]), firewall::ip_sets),
    ("DELETE", "/nodes/{node}/{kind}/{vmid}", on_guest(&["VM.Allocate"]), lifecycle::destroy),
    ("GET", "/nodes/{node}/{kind}/{vmid}/config", on_guest(&["VM.Audit"]), config::read),
    ("GET", "/nodes/{node}/qemu/{vmid}/pending", on_guest(&["VM.Audit"]), config::pending),
    ("PUT", "/nodes/{node}/{kind}/{vmid}/config", on_guest(CONFIGURE), config::change),
    ("POST", "/nodes/{node}/qemu/{vmid}/config", on_guest(CONFIGURE), config::change_in_task),
    ("PUT", "/nodes/{node}/qemu/{vmid}/resize", on_guest(&["VM.Config.Disk"]), config::resize),
    ("POST", "/nodes/{node}/qemu/{vmid}/clone", on_guest(&["VM.Clone"]), cloning::clone),
    ("POST", "/nodes/{node}/qemu/{vmid}/template", on_guest(&["VM.Allocate"]), lifecycle::make_template),
    ("POST", "/nodes/{node}/qemu/{vmid}/migrate", on_guest(&["VM.Migrate"]), lifecycle::migrate),
    ("GET", "/nodes/{node}/{kind}/{vmid}/status/current", on_guest(&["VM.Audit"]), listing::guest_status),
    ("POST", "/nodes/{node}/{kind}/{vmid}/status/start", on_guest(&["VM.PowerMgmt"]), lifecycle::start),
    ("POST", "/nodes/{node}/{kind}/{vmid}/status/stop", on_guest(&["VM.PowerMgmt"]), lifecycle::stop),
    ("POST", "/nodes/{node}/{kind}/{vmid}/status/shutdown", on_guest(&["VM.PowerMgmt"]), lifecycle::shutdown),
    ("GET", "/nodes/{node}/qemu/{vmid}/agent/network-get-interfaces", None, interfaces::of_vm),
    ("GET", "/nodes/{node}/lxc/{vmid}/interfaces", on_guest(&["VM.Audit"]), interfaces::of_container),
];
