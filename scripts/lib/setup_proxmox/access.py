"""A user, its roles and a token for the CCM, and the same for the Cluster API provider."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from .containers import Container
from .proxmox import get, guests, run
from .report import Refusal, listed, say
from .site import Site, Step, Steps

CLIENTS = ("ccm", "capi")
CONFIG = ("CPU", "Memory", "Disk", "Network", "CDROM", "Options", "HWType", "Cloudinit")


def user(site: Site, client: str) -> str:
    return f"pontoon-{site.settings.name}-{client}@pve"


def token(site: Site, client: str) -> str:
    return f"{user(site, client)}!{client}"


def role(site: Site, kind: str) -> str:
    return f"Pontoon-{site.settings.name}-{kind}"


def roles(site: Site) -> dict[str, set[str]]:
    reads_agent = {"VM.GuestAgent.Audit"} if site.cluster.version >= (9, 0) else set()
    # On Proxmox 8 the right to ask a guest for its addresses also runs commands in it. Only the provider gets it,
    # whose token stays in the management cluster, and only for DHCP.
    asks_agent = reads_agent or ({"VM.Monitor"} if site.settings.dhcp else set())
    disks = {"Datastore.Audit", "Datastore.AllocateSpace"}
    audit = {"Sys.Audit", "VM.Audit"}
    machines = {
        "VM.Clone",
        "VM.Allocate",
        "VM.PowerMgmt",
        "VM.Migrate",
        *(f"VM.Config.{it}" for it in CONFIG),
    }
    kinds = {
        "CCM": audit | reads_agent,
        "Audit": audit | {"SDN.Audit"},
        # Each privilege counts only on its own kind of path.
        "Machines": audit | asks_agent | machines | disks | {"SDN.Audit", "SDN.Use", "Sys.AccessNetwork"},
        "Images": disks | {"Datastore.AllocateTemplate", "Datastore.Allocate"},
    }
    return {role(site, kind): privileges for kind, privileges in kinds.items()}


def acl_path(container: Container) -> str:
    return f"/vms/{container.vmid or f'<{container.name}>'}"


def fences(site: Site, containers: list[Container], existing: set[str]) -> Iterator[tuple[str, str, str]]:
    """Keeps this installation's provider from the others' containers, and theirs from ours."""
    for other in (replace(site, settings=it) for it in site.others):
        for guest in guests():
            if guest.is_container and guest.value("hostname") in other.settings.members:
                yield f"/vms/{guest.vmid}", user(site, "capi"), role(site, "Audit")
        theirs = user(other, "capi"), role(other, "Audit")
        if existing.issuperset(theirs):
            yield from ((acl_path(it), *theirs) for it in containers)


def grants(site: Site, containers: list[Container], zone: str) -> list[tuple[str, str, str]]:
    """The path, the user and the role. A deeper path replaces what is inherited."""
    settings = site.settings
    # First, since whoever may change or clone a privileged container is root on its host.
    provider = [(acl_path(it), "Audit") for it in containers]
    provider += [("/", "Audit"), (f"/storage/{settings.text('storage')}", "Images")]
    provider += [
        (it, "Machines") for it in ("/vms", "/storage", "/nodes", f"/sdn/zones/{zone}/{settings.node_bridge}")
    ]
    return [("/", user(site, "ccm"), role(site, "CCM"))] + [
        (path, user(site, "capi"), role(site, kind)) for path, kind in provider
    ]


def check(site: Site) -> None:
    names = {user(site, client) for client in CLIENTS}
    taken = [it["userid"] for it in get("/access/users") if it["userid"] in names and not is_ours(site, it)]
    present = {it["roleid"] for it in get("/access/roles")}
    taken += [name for name in roles(site) if name in present and not site.owns(f"role {name}")]
    if taken:
        raise Refusal(
            f"Proxmox has {listed(taken)}, which this installation did not make: give another --name"
        )


def is_ours(site: Site, found: dict[str, str]) -> bool:
    return site.record.mark in found.get("comment", "")


def pveum(*argv: str) -> str:
    return run(["pveum", *argv])


def keep_read_only(site: Site, present: dict[str, set[str]]) -> Steps:
    """Workload clusters hold the CCM's token."""
    name = role(site, "CCM")
    held = present.get(name, set()) | roles(site)[name]
    if writes := {it for it in held if it and not it.endswith(".Audit")}:
        narrow = partial(pveum, "role", "modify", name, "--privs", ",".join(sorted(held - writes - {""})))
        yield Step(f"take {listed(sorted(writes))} away from the role {name}", narrow)


def install(site: Site, containers: list[Container], zone: str) -> Steps:
    present = {it["roleid"]: set(it.get("privs", "").split(",")) for it in get("/access/roles")}
    for name, privileges in roles(site).items():
        if name not in present:
            add = partial(pveum, "role", "add", name, "--privs", ",".join(sorted(privileges)))
            yield site.making(f"role {name}", f"make the role {name}", add)
        elif lacking := ",".join(sorted(privileges - present[name])):
            extend = partial(pveum, "role", "modify", name, "--append", "1", "--privs", lacking)
            yield Step(f"add {lacking} to the role {name}", extend)
    yield from keep_read_only(site, present)
    users = {it["userid"]: it for it in get("/access/users", full=1)}
    for name in (user(site, client) for client in CLIENTS):
        if name not in users:
            yield Step(
                f"make the user {name}", partial(pveum, "user", "add", name, "--comment", site.record.mark)
            )
    granted = {(it["path"], it["ugid"], it["roleid"]) for it in get("/access/acl")}
    for path, name, what in [*fences(site, containers, {*users, *present}), *grants(site, containers, zone)]:
        if (path, name, what) not in granted:
            grant = partial(pveum, "acl", "modify", path, "--users", name, "--roles", what)
            yield Step(f"grant {what} on {path}", grant)
    for client in CLIENTS:
        exists = any(it["tokenid"] == client for it in users.get(user(site, client), {}).get("tokens") or [])
        if exists and client not in site.record.tokens:
            delete = partial(pveum, "user", "token", "remove", user(site, client), client)
            yield Step(f"remove the token {token(site, client)}, whose secret was never stored", delete)
        if not exists or client not in site.record.tokens:
            yield Step(f"make the token {token(site, client)}", partial(make_token, site, client))


def make_token(site: Site, client: str) -> None:
    # Or an interruption would leave the secret of an earlier token standing for this one.
    if site.record.tokens.pop(client, None):
        site.record.save()
    made = pveum(
        "user", "token", "add", user(site, client), client, "--privsep", "0", "--output-format", "json"
    )
    site.record.tokens[client] = json.loads(made)["value"]
    site.record.save()


def remove(site: Site) -> Steps:
    names = {user(site, client) for client in CLIENTS}
    going = [
        it["userid"] for it in get("/access/users", full=1) if it["userid"] in names and is_ours(site, it)
    ]
    for name in going:
        yield Step(
            f"remove the user {name}, with its token and grants", partial(pveum, "user", "delete", name)
        )
    present, acl = {it["roleid"] for it in get("/access/roles")}, get("/access/acl")
    for name in site.record.all_made("role"):
        if holders := [
            it["ugid"] for it in acl if it["roleid"] == name and it["ugid"].split("!")[0] not in going
        ]:
            say(f"  keep the role {name}, which is granted to {listed(holders)}")
        elif name in present:
            yield site.removing(
                f"role {name}", f"remove the role {name}", partial(pveum, "role", "delete", name)
            )
