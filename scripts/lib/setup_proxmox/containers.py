"""The privileged containers, and the template that they are made from."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from urllib.parse import unquote

from . import kernel
from .proxmox import WRITE_FILE, Guest, Host, Json, get, guests, is_newer, is_set, options, parts
from .report import Refusal, listed, refuse_all, say, warn
from .site import Site, Step, Steps

VNET_NIC, OUTSIDE_NIC, PEER_NIC, DNSMASQ_NIC = "eth1", "eth2", "eth3", "eth4"
BASE_MIB = 512
# conntrackd keeps each connection in its cache, which the agent limits to so many entries.
CACHE_ENTRY_BYTES, MOST_CACHED = 512, 1 << 22
# Older versions of pve-container refuse to make or start Debian 13.1 and later.
TAKES_DEBIAN_13 = "6.0.10"
# `pct exec` passes on the host's environment, whose locale the container lacks.
PREAMBLE = "export LC_ALL=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n"


@dataclass
class Container:
    index: int
    name: str
    host: Host
    # None until it is made.
    vmid: int | None = None
    running: bool = False

    @property
    def path(self) -> str:
        return f"/nodes/{self.host.name}/lxc/{self.vmid}"

    def shell(self, shown: str, script: str, *args: str, stdin: bytes = b"") -> str:
        argv = ["pct", "exec", str(self.vmid), "--", "sh", "-ec", PREAMBLE + script, "sh", *args]
        return self.host.run(*argv, stdin=stdin, shown=f"{shown} in {self.name}")

    def write(self, path: str, content: bytes) -> None:
        self.shell(f"writing {path}", WRITE_FILE, path, stdin=content)

    def read(self, *paths: str) -> str:
        return self.shell(f"reading {listed(paths)}", 'cat "$@"', *paths)


def locate(site: Site, index: int) -> Container | None:
    """A container is ours only at the recorded VMID and with our mark, on whichever host it is by now."""
    name = site.settings.members[index]
    guest = next((it for it in guests() if it.vmid == site.record.vmids.get(name) and it.is_container), None)
    if guest is None or not is_ours(site, name, guest):
        return None
    container = Container(index, name, site.cluster.host(guest.host), guest.vmid)
    if not container.host.online:
        raise Refusal(f"{name} is on {guest.host}, which is offline: bring that back, then run this again")
    container.running = get(f"{container.path}/status/current")["status"] == "running"
    return container


def is_ours(site: Site, name: str, guest: Guest) -> bool:
    if guest.value("lock") in ("create", "destroyed"):
        raise Refusal(
            f"container {guest.vmid} is half made or half destroyed. Wait until its task has ended. If none runs "
            f"and it is {name}, run `pct unlock {guest.vmid} && pct destroy {guest.vmid}` on {guest.host}"
        )
    if site.record.mark in unquote(guest.config):
        return True
    if guest.value("hostname") == name:
        raise Refusal(
            f"container {guest.vmid} is named {name} but lacks our mark. If it is ours, put the line "
            f"`{site.record.mark}` back into its notes. If it is not, rename it"
        )
    return False


def planned(site: Site) -> list[Container]:
    settings = site.settings
    hosts = settings.list_of("hosts", str)
    return [
        locate(site, index) or Container(index, name, site.cluster.host(hosts[index]))
        for index, name in enumerate(settings.members)
    ]


def check(site: Site, containers: list[Container]) -> None:
    if site.settings.pair and all(it.vmid and it.host is containers[0].host for it in containers):
        warn(f"both containers are on {containers[0].host.name}, and would fail together: migrate one")
    refuse_all(problem for it in containers if it.vmid is None for problem in obstacles(site, it, containers))
    refuse_all(problem for it in containers if it.vmid for problem in peer_link_obstacles(site, it))


def peer_link_obstacles(site: Site, container: Container) -> Iterator[str]:
    if not site.settings.pair:
        return
    key, bridge = f"net{PEER_NIC[-1]}", site.settings.text("peer-bridge")
    device = next(it for it in guests() if it.vmid == container.vmid).value(key)
    if device and parts(device).get("name") != PEER_NIC:
        yield f"{container.name} needs {key} for its peer link: give that device another number"
    if not device and bridge and bridge not in container.host.links:
        yield f"{container.host.name} has no bridge {bridge}: give another --peer-bridge"


def obstacles(site: Site, container: Container, containers: list[Container]) -> Iterator[str]:
    settings, host = site.settings, container.host
    if not host.online:
        yield f"{host.name} is offline: give other --hosts"
        return
    if any(other.host is host for other in containers if other is not container):
        yield f"both containers would be on {host.name}: give other --hosts"
    for key in ("bridge", "peer-bridge"):
        if settings.text(key) and settings.text(key) not in host.links:
            yield f"{host.name} has no bridge {settings.text(key)}: give another --{key}"
    address, vmid = str(settings.management[container.index]), asked_vmid(site, container)
    for guest in guests():
        if guest.vmid == vmid:
            yield f"VMID {vmid} is taken: give another --vmid"
        if address in guest.addresses and settings.text("bridge") in guest.bridges and not site.is_new:
            was = site.record.vmids.get(container.name, "that it had")
            yield f"guest {guest.vmid} has the address of {container.name}: if it is a backup, restore it as {was}"
    storages, asked = host.storages("rootdir"), settings.text("disk-storage")
    if not storages or (asked and asked not in storages):
        yield f"--disk-storage must be one for containers on {host.name}, which has: {listed(storages) or 'none'}"
    if not host.storages("vztmpl"):
        yield f"{host.name} has no storage for container templates: allow the content `vztmpl` on one"
    elif settings.text("os-template") and not template(site, host):
        yield f"{host.name} has no template {settings.text('os-template')}: see `pveam list STORAGE` there"
    elif re.search(r"debian-13-standard_13\.[1-9]", settings.text("os-template")) and not takes_debian_13(
        host
    ):
        yield f"{host.name} refuses that --os-template: upgrade its pve-container to {TAKES_DEBIAN_13}, or give Debian 12"


def asked_vmid(site: Site, container: Container) -> int | None:
    vmids = site.settings.list_of("vmid", int)
    return vmids[container.index] if vmids else None


def debian(site: Site) -> str:
    """A release that every host takes, since a container may migrate."""
    return "debian-13-standard" if all(map(takes_debian_13, site.cluster.online)) else "debian-12-standard"


def takes_debian_13(host: Host) -> bool:
    return not is_newer(TAKES_DEBIAN_13, host.container_tools)


def newest(site: Site, names: list[str]) -> str | None:
    fitting = [name for name in names if re.search(rf"(^|/){debian(site)}_.*_amd64\.tar", name)]
    return max(
        fitting, key=lambda name: [int(it) for it in re.findall(r"\d+", name.split("/")[-1])], default=None
    )


def volumes(host: Host, storage: str) -> list[str]:
    return [it["volid"] for it in get(f"/nodes/{host.name}/storage/{storage}/content", content="vztmpl")]


def template(site: Site, host: Host) -> str | None:
    present = [volume for storage in host.storages("vztmpl") for volume in volumes(host, storage)]
    if asked := site.settings.text("os-template"):
        return asked if asked in present else None
    return newest(site, present)


def download(site: Site, host: Host) -> None:
    host.run("pveam", "update")
    name = newest(site, [it["template"] for it in get(f"/nodes/{host.name}/aplinfo")])
    storage = host.storages("vztmpl")[0]
    thing = f"template {host.name} {storage}:vztmpl/{name}"
    if name:
        site.record.claim(thing)
        host.run("pveam", "download", storage, name)
    # pveam succeeds even when a download has failed.
    if not template(site, host):
        site.record.release(thing)
        raise Refusal(
            f"{host.name} could not download {debian(site)}: see its task log, or give --os-template"
        )


def devices(site: Site, index: int) -> Json:
    """None has `firewall=1`, so Proxmox filters none of them."""
    settings = site.settings
    management = f"{settings.management[index]}/{settings.egress.network.prefixlen}"
    nics = {"eth0": f"{settings.text('bridge')},ip={management},gw={settings.text('router')}"}
    nics[OUTSIDE_NIC] = settings.text("bridge")
    if not settings.flat:
        nics[VNET_NIC] = settings.node_bridge
    if settings.peer_bridge:
        nics[PEER_NIC] = settings.peer_bridge
    if settings.dhcp:
        nics[DNSMASQ_NIC] = f"{settings.node_bridge},ip={settings.inside(settings.dnsmasq[index])}"
    return {f"net{name[-1]}": f"name={name},bridge={rest}" for name, rest in sorted(nics.items())}


def memory_mib(site: Site, containers: list[Container]) -> int:
    """Each of a pair holds as many connections as either host allows."""
    if not site.settings.pair:
        return BASE_MIB
    entries = min(max(kernel.conntrack_limit(it.host) for it in containers), MOST_CACHED)
    return BASE_MIB + math.ceil(entries * CACHE_ENTRY_BYTES / 2**20)


def create(site: Site, container: Container, memory: int) -> None:
    host, settings = container.host, site.settings
    vmid = asked_vmid(site, container) or int(get("/cluster/nextid"))
    values = {
        "hostname": container.name,
        "description": f"Pontoon's load balancer. Keep the next line.\n\n{site.record.mark}",
        "tags": "pontoon",
        "ostype": "debian",
        "unprivileged": 0,
        "features": "nesting=1",
        "cores": 2,
        "memory": memory,
        "swap": 0,
        "rootfs": f"{settings.text('disk-storage') or host.storages('rootdir')[0]}:4",
        "nameserver": settings.text("dns").replace(",", " "),
        # Guests with no order start after it and stop before it.
        "onboot": 1,
        "startup": "order=1,up=10",
        **devices(site, container.index),
    }
    site.record.vmids[container.name] = vmid
    site.record.save()
    host.run("pct", "create", str(vmid), template(site, host) or "", *options(values), shown="`pct create`")
    container.vmid = vmid


def start(container: Container) -> None:
    container.host.run("pct", "start", str(container.vmid))
    container.running = True


def update(site: Site, container: Container, memory: int) -> Steps:
    """Proxmox applies both to a running container."""
    guest = next(it for it in guests() if it.vmid == container.vmid)
    change = partial(container.host.run, "pct", "set", str(container.vmid))
    if int(guest.value("memory") or BASE_MIB) < memory:
        yield Step(f"give {container.name} {memory} MiB", partial(change, "--memory", str(memory)))
    key = f"net{PEER_NIC[-1]}"
    if site.settings.peer_bridge and parts(guest.value(key)).get("name") != PEER_NIC:
        device = devices(site, container.index)[key]
        yield Step(f"connect {container.name} to the peer link", partial(change, f"--{key}", device))


def install(site: Site, container: Container, containers: list[Container]) -> Steps:
    host, memory = container.host, memory_mib(site, containers)
    if container.vmid is None:
        if not template(site, host):
            yield Step(f"download {debian(site)} on {host.name}", partial(download, site, host))
        what = f"make the privileged container {container.name} on {host.name}, to start at boot"
        yield Step(what, partial(create, site, container, memory))
    else:
        yield from update(site, container, memory)
    if not container.running:
        yield Step(f"start {container.name}", partial(start, container))


def check_removal(containers: list[Container]) -> None:
    by_vmid = {guest.vmid: guest for guest in guests()}
    for it in containers:
        guest = by_vmid[it.vmid or 0]
        if is_set(guest.value("protection")):
            raise Refusal(f"{it.name} is protected: run `pct set {it.vmid} --protection 0` on {it.host.name}")
        if lock := guest.value("lock"):
            raise Refusal(f"{it.name} is locked ({lock}): wait until that has ended")


def remove(site: Site, containers: list[Container]) -> Steps:
    for it in containers:
        destroy = partial(it.host.run, "pct", "destroy", str(it.vmid), "--force", "1", "--purge", "1")
        yield Step(f"stop and destroy container {it.vmid}, {it.name}, on {it.host.name}", destroy)
    for thing in site.record.all_made("template"):
        name, _, volume = thing.partition(" ")
        host, storage = site.cluster.hosts.get(name), volume.partition(":")[0]
        if any(other.text("os-template") == volume for other in site.others):
            say(f"  keep {volume}, which another installation names")
        elif host and storage in host.storages("vztmpl") and volume in volumes(host, storage):
            delete = partial(host.run, "pveam", "remove", volume)
            yield site.removing(f"template {thing}", f"remove {volume} on {name}", delete)
