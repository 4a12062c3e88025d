"""Turns the options that were given into all that an installation needs."""

import re
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path

from .cli import OPTIONS
from .proxmox import Cluster
from .report import Refusal, listed, refuse_all
from .settings import Settings


def for_later_run(name: str, recorded: dict[str, str], given: dict[str, str]) -> Settings:
    # A pair that is still to get its peer link can be told where.
    open_keys = ("peer-bridge", "zone", "tag") if Settings(name, recorded).lacks_peer_link else ()

    def conflicts() -> Iterator[str]:
        for key, value in given.items():
            was = recorded.get(key, "")
            same = value == was or (key == "egress" and value == was.partition("/")[0])
            if not same and not OPTIONS[key].changeable and key not in open_keys:
                had = f"with --{key} {was}" if was else f"without --{key}"
                yield f"{name} was set up {had}: leave that option out, give another --name, or --remove it first"

    refuse_all(conflicts())
    changed = {key: it for key, it in given.items() if OPTIONS[key].changeable or key in open_keys}
    settings = Settings(name, recorded | changed)
    refuse_all(mistakes(settings))
    return settings


def for_first_run(name: str, given: dict[str, str], cluster: Cluster, others: list[Settings]) -> Settings:
    required = ["egress", "management", "range"] + ([] if "flat" in given else ["subnet"])
    if missing := [f"--{key}" for key in required if key not in given]:
        known = f"; those that are set up: {listed(it.name for it in others)}" if others else ""
        raise Refusal(f"{name} is not set up yet, so give {listed(missing)}: see --help{known}")
    settings = Settings(name, dict(given))
    refuse_all(mistakes(settings))
    options = settings.options
    options.setdefault("bridge", "vmbr0")
    options.setdefault("storage", f"pontoon-{name}")
    options.setdefault("output", f"/root/pontoon/{name}")
    hosts = [cluster.local, *(host for host in cluster.online if not host.local)][: len(settings.members)]
    if len(hosts) < len(settings.members):
        raise Refusal("a pair needs two hosts that are online: give one --management address")
    options.setdefault("hosts", ",".join(host.name for host in hosts))
    options["egress"] = str(egress(options["egress"], options["bridge"], cluster))
    options["router"] = options.get("router") or router(settings, cluster)
    options["dns"] = options.get("dns") or dns_servers()
    if settings.pair:
        taken = {other.text("router-id") for other in others}
        options.setdefault("router-id", next(str(id) for id in range(51, 255) if str(id) not in taken))
        if options["router-id"] in taken:
            raise Refusal(f"another installation has --router-id {options['router-id']}: give another")
    return settings


def mistakes(settings: Settings) -> Iterator[str]:
    options, count = settings.options, len(settings.members)
    if count > 2:
        yield "--management takes one address, or two for a pair"
    for key in ("hosts", "vmid"):
        if key in options and not len(set(values := settings.list_of(key, str))) == len(values) == count:
            yield f"--{key} must have one value for each --management address, and none twice"
    # A flat pair's only VNet is its peer link.
    of_sdn = () if settings.pair and "peer-bridge" not in options else ("zone", "tag")
    for key in ("subnet", "vnet", *of_sdn, "dhcp", "admin-sources"):
        if settings.flat and key in options:
            yield f"--{key} needs a VNet, and --flat has none: leave one of them out"
    for key in ("peer-bridge", "router-id"):
        if key in options and not settings.pair:
            yield f"--{key} is for a pair: give two --management addresses"
    if len(settings.list_of("fixed", str)) != (2 if settings.flat and settings.pair else 0):
        yield "a pair with --flat, and nothing else, takes two more free outside addresses as --fixed"


def egress(text: str, bridge: str, cluster: Cluster) -> IPv4Interface:
    if "/" in text:
        return IPv4Interface(text)
    link = cluster.local.links.get(bridge)
    if not link:
        raise Refusal(f"{cluster.local.name} has no bridge {bridge}: name the outside network with --bridge")
    for own in link.addresses:
        if IPv4Address(text) in own.network:
            return IPv4Interface(f"{text}/{own.network.prefixlen}")
    raise Refusal(f"{text} is in no network that this host has on {bridge}: if it is right, add its /PREFIX")


def router(settings: Settings, cluster: Cluster) -> str:
    for route in cluster.local.routes:
        via = route.get("gateway")
        if route["dst"] == "default" and via and IPv4Address(via) in settings.egress.network:
            return str(via)
    raise Refusal(f"this host's default route does not lead into {settings.egress.network}: give --router")


def dns_servers() -> str:
    path = Path("/etc/resolv.conf")
    text = path.read_text(errors="replace") if path.exists() else ""
    servers = re.findall(r"^nameserver\s+(\d+(?:\.\d+){3})\s", text + "\n", re.MULTILINE)
    # These answer only on the host itself. The second is Tailscale's.
    usable = [it for it in servers if not it.startswith("127.") and it != "100.100.100.100"]
    if not usable:
        raise Refusal(f"{path} names no IPv4 server that a guest could use: give --dns")
    return ",".join(usable)
