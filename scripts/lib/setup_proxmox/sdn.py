"""The SDN zone, the nodes' VNet with its subnet, and a pair's peer link."""

from collections.abc import Iterator
from functools import partial
from ipaddress import ip_network
from itertools import count

from .proxmox import Host, Json, api, get, guests, is_set
from .report import Refusal, listed, refuse_all, say, wait_until, warn
from .site import Site, Step, Steps

ROOT = "/cluster/sdn"
# In the other kinds the hosts route, and would hold the gateway address themselves.
BRIDGED_ZONES = ("vxlan", "vlan", "qinq")
# What else an apply takes with it. Newer versions list more of these.
OTHER_KINDS = {
    "controllers": "controllers",
    "fabrics": "fabrics/all",
    "prefix-lists": "prefix-lists",
    "route-maps": "route-maps/entries",
}
RELOAD_SECONDS = 90
VXLAN_PORT = 4789
HOST_FILES = r"""
[ ! -e /etc/network/interfaces.new ] || echo pending
grep -Eq '^source +/etc/network/interfaces.d/(\*|sdn)' /etc/network/interfaces || echo unsourced
"""


class Sdn:
    """Every object by a name such as `vnet k8s`, with its pending values and, if it has any, its `state`."""

    def __init__(self) -> None:
        self.objects: dict[str, Json] = {}
        self.read("zone", "zones")
        self.read("vnet", "vnets")
        for vnet in self.all("vnet"):
            self.read("subnet", f"vnets/{vnet}/subnets")

    def read(self, kind: str, path: str) -> None:
        for it in get(f"{ROOT}/{path}", pending=1):
            pending = it.get("pending") or {}
            # That word stands for a setting that is being taken away.
            dropped = {key for key, value in pending.items() if value == "deleted"}
            self.objects[f"{kind} {it[kind]}"] = {k: v for k, v in (it | pending).items() if k not in dropped}

    def all(self, kind: str) -> dict[str, Json]:
        present = (it for name, it in self.objects.items() if name.startswith(f"{kind} "))
        return {it[kind]: it for it in present if it.get("state") != "deleted"}

    def pending(self) -> dict[str, str]:
        return {name: it["state"] for name, it in self.objects.items() if it.get("state")}


def choose(site: Site, sdn: Sdn) -> None:
    """Fills in the names and tags of a first run, or of a flat pair that gets its peer link."""
    settings, options, vnets = site.settings, site.settings.options, sdn.all("vnet")
    name = settings.name[:8]
    vnet = "" if settings.flat else options.setdefault("vnet", name)
    zone = options.setdefault("zone", vnets[vnet]["zone"] if vnet in vnets else name)
    if settings.lacks_peer_link:
        base = vnet or name
        peer = options["peer-vnet"] = base[:7] + ("q" if base[7:] == "p" else "p")
        if peer in vnets or any(peer in host.links for host in site.cluster.online):
            other = "" if settings.flat else "another --vnet, or "
            raise Refusal(f"the peer link's name, {peer}, is taken: give {other}--peer-bridge")
    tags = settings.list_of("tag", int)
    if vnet in vnets and (own := int(vnets[vnet].get("tag", 0))) and tags[:1] not in ([], [own]):
        raise Refusal(f"VNet {vnet} has the tag {own}: give that first in --tag, or leave it out")
    if vnet in vnets and not tags:
        tags = [int(vnets[vnet].get("tag", 0))]
    needed = len(settings.vnets)
    if len(tags) < needed and sdn.all("zone").get(zone, {}).get("type") in ("vlan", "qinq"):
        both = " for the VNet and another for the peer link" if needed == 2 else ""
        raise Refusal(f"zone {zone} uses VLANs: give --tag, with one that your switches carry{both}")
    taken = {int(it.get("tag", 0)) for it in vnets.values()} | set(tags)
    taken |= {tag for other in site.others for tag in other.list_of("tag", int)}
    free = (tag for tag in count(100001) if tag not in taken)
    options["tag"] = ",".join(map(str, tags + [next(free) for _ in range(needed - len(tags))]))


def wanted(site: Site) -> Iterator[tuple[str, str, Json]]:
    """Each object's name, where it is made, and with what."""
    settings = site.settings
    zone, vnet = settings.text("zone"), settings.text("vnet")
    yield f"zone {zone}", "zones", {"zone": zone, "type": "vxlan", "peers": ",".join(site.cluster.addresses)}
    for name, tag in zip(settings.vnets, settings.list_of("tag", int), strict=False):
        yield f"vnet {name}", "vnets", {"vnet": name, "zone": zone, "tag": tag, "alias": site.record.mark}
    if not settings.flat:
        subnet = settings.subnet
        values = {"subnet": subnet, "type": "subnet", "gateway": settings.gateway}
        yield f"subnet {zone}-{subnet.network_address}-{subnet.prefixlen}", f"vnets/{vnet}/subnets", values


def zone_hosts(site: Site, sdn: Sdn) -> list[Host]:
    only = sdn.all("zone").get(site.settings.text("zone"), {}).get("nodes")
    return [host for host in site.cluster.online if not only or host.name in only.split(",")]


def vxlan_port(site: Site, sdn: Sdn) -> int | None:
    zone = sdn.all("zone").get(site.settings.text("zone"), {"type": "vxlan"})
    return int(zone.get("vxlan-port", VXLAN_PORT)) if zone["type"] == "vxlan" else None


def missing(site: Site, sdn: Sdn) -> list[tuple[str, str, Json]]:
    return [it for it in wanted(site) if it[0] not in sdn.objects]


def must_apply(site: Site, sdn: Sdn, hosts: list[Host]) -> bool:
    unapplied = any(sdn.pending().get(name) in ("new", "deleted") for name, _, _ in wanted(site))
    unbuilt = any(vnet not in host.links for host in hosts for vnet in site.settings.vnets)
    extending = bool(new_peers(site, sdn)) or site.owns(extension(site))
    return bool(missing(site, sdn)) or unapplied or unbuilt or extending


def peers(site: Site, sdn: Sdn) -> list[str]:
    return str(sdn.all("zone").get(site.settings.text("zone"), {}).get("peers", "")).replace(",", " ").split()


def new_peers(site: Site, sdn: Sdn) -> list[str]:
    """Hosts that have joined the cluster since our zone was made."""
    known = peers(site, sdn)
    ours = known and site.owns(f"zone {site.settings.text('zone')}")
    return [address for address in site.cluster.addresses if address not in known] if ours else []


def extension(site: Site) -> str:
    """Claimed while our own change of the zone's peers is pending."""
    return f"change zone {site.settings.text('zone')}"


def check(site: Site, sdn: Sdn, hosts: list[Host]) -> None:
    refuse_all(misfits(site, sdn, hosts))
    if must_apply(site, sdn, hosts):
        refuse_all(obstacles(site, sdn))
    if offline := [host.name for host in site.cluster.hosts.values() if not host.online and site.is_new]:
        warn(f"{listed(offline)} is offline: apply SDN again when it is back, with `pvesh set {ROOT}`")


def misfits(site: Site, sdn: Sdn, hosts: list[Host]) -> Iterator[str]:
    settings = site.settings
    zone, name = settings.text("zone"), settings.text("vnet")
    if (kind := sdn.all("zone").get(zone, {}).get("type", "vxlan")) not in BRIDGED_ZONES:
        yield f"zone {zone} is of type {kind}, where the hosts route: give a --zone of {listed(BRIDGED_ZONES)}"
    for host in hosts:
        if host.online and host not in zone_hosts(site, sdn):
            yield f"zone {zone} leaves out {host.name}: add it to the zone's nodes, or give other --hosts"
    for other in site.others:
        if shared := sorted(set(other.vnets) & set(settings.vnets)):
            yield f"VNet {listed(shared)} serves {other.name}: give another --vnet, or --peer-bridge"
    if settings.flat:
        return
    for new in set(site.settings.vnets) - set(sdn.all("vnet")):
        if site.is_new and any(new in host.links for host in site.cluster.online):
            yield f"the hosts have an interface named {new} already: give another --vnet"
    vnet = sdn.all("vnet").get(name, {"zone": zone})
    if vnet["zone"] != zone:
        yield f"VNet {name} is in zone {vnet['zone']}: leave out --zone, or give another --vnet"
    for flag in ("vlanaware", "isolate-ports"):
        if is_set(vnet.get(flag)):
            yield f"VNet {name} has {flag} set, which the nodes' network cannot have: give another --vnet"
    for it in sdn.all("subnet").values() if site.is_new else []:
        network = ip_network(it["cidr"], strict=False)
        if it["vnet"] == name and network == settings.subnet:
            if it.get("gateway", str(settings.gateway)) != str(settings.gateway):
                yield f"subnet {network} has the gateway {it['gateway']}: change it to {settings.gateway}"
        elif network.version == 4 and network.overlaps(settings.subnet):
            yield f"--subnet {settings.subnet} overlaps {network} of VNet {it['vnet']}: choose another"


def obstacles(site: Site, sdn: Sdn) -> Iterator[str]:
    """Proxmox applies everybody's pending changes at once, and with them each host's pending interfaces."""
    ours = ("new", "deleted") if site.record.removing else ("new",)
    foreign = [
        name
        for name, state in sdn.pending().items()
        if not (site.owns(name) and state in ours) and not site.owns(f"change {name}")
    ]
    for kind in (it["id"] for it in get(ROOT) if it["id"] in OTHER_KINDS):
        found = get(f"{ROOT}/{OTHER_KINDS[kind]}", pending=1)
        items = [it for group in found.values() for it in group] if isinstance(found, dict) else found
        if any(it.get("state") for it in items):
            foreign.append(kind)
    if foreign:
        yield (
            f"SDN has pending changes that are not this installation's ({listed(foreign)}), and applying ours "
            "would apply them too: have them applied or undone under Datacenter > SDN, then run this again"
        )
    for host in site.cluster.online:
        found = host.shell("reading /etc/network", HOST_FILES).split()
        if "pending" in found:
            yield (
                f"{host.name} has pending network changes, and applying SDN would apply them too: have them "
                f"applied or reverted under {host.name} > Network, then run this again"
            )
        if "unsourced" in found and not site.record.removing:
            yield f"on {host.name}, add the line `source /etc/network/interfaces.d/*` to /etc/network/interfaces"


def apply(site: Site) -> Sdn:
    # Again, since others have had time to change something.
    sdn = Sdn()
    refuse_all(obstacles(site, sdn))
    api("set", ROOT)
    return sdn


def install(site: Site, sdn: Sdn, hosts: list[Host]) -> Steps:
    def apply_and_wait() -> None:
        # Proxmox reports success before the hosts have reloaded, and also if they cannot.
        for host in zone_hosts(site, apply(site)):
            if not wait_until(partial(has_links, host, site.settings.vnets), RELOAD_SECONDS):
                problem = (
                    f"{host.name} did not bring up {listed(site.settings.vnets)}: see `ifreload -a` there"
                )
                if host in hosts:
                    raise Refusal(problem)
                warn(problem)
        site.record.release(extension(site))

    for name, path, values in missing(site, sdn):
        yield site.making(name, f"make SDN {name}", partial(api, "create", f"{ROOT}/{path}", values))
    if new := new_peers(site, sdn):
        zone = site.settings.text("zone")
        extend = partial(api, "set", f"{ROOT}/zones/{zone}", {"peers": ",".join(peers(site, sdn) + new)})
        yield site.making(extension(site), f"extend SDN zone {zone} to {listed(new)}", extend)
    if must_apply(site, sdn, hosts):
        yield Step("apply SDN, which reloads the network of every host", apply_and_wait)


def has_links(host: Host, names: list[str]) -> bool:
    return set(names) <= set(host.read_links())


def doomed(site: Site, sdn: Sdn, leaving: list[int]) -> tuple[list[tuple[str, str]], list[str]]:
    """What can go, with its path, and why the rest of ours stays."""
    going: dict[str, str] = {}
    kept = []
    staying = [guest for guest in guests() if guest.vmid not in leaving]
    for name, path, values in reversed(list(wanted(site))):
        kind, _, id = name.partition(" ")
        if not site.owns(name) or id not in sdn.all(kind):
            continue
        vnet = values.get("vnet", site.settings.text("vnet"))
        users = [f"guest {it.vmid}" for it in staying if kind != "zone" and vnet in it.ever_bridges]
        child = {"zone": "vnet", "vnet": "subnet"}.get(kind, "")
        users += [f"{child} {key}" for key, it in sdn.all(child).items() if it[kind] == id]
        users = [user for user in users if user not in going]
        if kind == "vnet" and sdn.all(kind)[id].get("alias") != site.record.mark:
            kept.append(f"SDN {name}, which no longer has our mark as its alias")
        elif users:
            kept.append(f"SDN {name}, which is used by {listed(users)}")
        else:
            going[name] = f"{ROOT}/{path}/{id}"
    return list(going.items()), kept


def half_removed(site: Site, sdn: Sdn) -> bool:
    return any(site.owns(name) and state == "deleted" for name, state in sdn.pending().items())


def check_removal(site: Site, sdn: Sdn, leaving: list[int]) -> None:
    if doomed(site, sdn, leaving)[0] or half_removed(site, sdn):
        refuse_all(obstacles(site, sdn))


def remove(site: Site, sdn: Sdn, leaving: list[int]) -> Steps:
    going, kept = doomed(site, sdn, leaving)
    for it in kept:
        say(f"  keep {it}")
    for name, path in going:
        # The claim stays, by which a resumed run knows the pending deletion as its own.
        yield Step(f"remove SDN {name}", partial(api, "delete", path))
    if going or half_removed(site, sdn):
        yield Step("apply SDN, which reloads the network of every host", partial(apply, site))
