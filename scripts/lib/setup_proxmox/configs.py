"""The text of the config files in a container. Each is written once, and is the user's from then on."""

import re

from .containers import DNSMASQ_NIC, OUTSIDE_NIC, PEER_NIC, VNET_NIC, Container
from .report import Refusal, listed
from .settings import Range
from .site import Site

AGENT_PORT = 9999
METRICS_PORT = 9100


def mtu(site: Site, container: Container) -> int:
    return container.host.links[site.settings.node_bridge].mtu


def lbmanager(site: Site, container: Container) -> str:
    settings = site.settings
    lines = ["# After a change, run `systemctl reload lbagent`, on every agent."]
    if settings.metrics:
        lines += ["metrics:", f"  listen: {settings.management[container.index]}:{METRICS_PORT}"]
    lines += ["loadbalancer:", f"  externalInterface: {OUTSIDE_NIC}", f"  router: {settings.text('router')}"]
    if settings.flat:
        lines += ["  mode: flat"]
    else:
        lines += [f"  internalInterface: {VNET_NIC}", f"  gateway: {settings.inside(settings.gateway)}"]
        lines += [f"  mtu: {mtu(site, container)}"]
    if sources := settings.list_of("admin-sources", str):
        lines += [f"  adminSources: [{', '.join(sources)}]"]
    lines += ["  ipam:", f"    cidr: {settings.egress}"]
    lines += [f"    dynamicRange: {{startAt: {settings.pool.first}, endAt: {settings.pool.last}}}"]
    if settings.pair:
        lines += ["group:", f"  name: {container.name}", f"  routerId: {settings.text('router-id')}"]
        lines += [f"  peerInterface: {PEER_NIC}", "  members:"]
        for index, name in enumerate(settings.members):
            lines += [f"    - name: {name}", f"      address: {settings.management[index]}:{AGENT_PORT}"]
            lines += [f"      fixed: {settings.inside(settings.fixed[index])}"]
            lines += [f"      peerAddress: {settings.peer_address(index)}"]
    return "\n".join(lines) + "\n"


def lbmanager_from_peer(site: Site, text: str, peer: Container, container: Container) -> str:
    """A group's files must agree, and the peer's may have been edited since it was written."""
    own_name = rf"^(group:.*\n(?:(?: .*|#.*|)\n)*?  name: *)[\"']?{peer.name}[\"']?"
    text, found = re.subn(own_name, rf"\g<1>{container.name}", text, count=1, flags=re.MULTILINE)
    if not found:
        raise Refusal(
            f"cannot find group.name in the lbmanager.yaml of {peer.name}: copy that file to {container.name} "
            "yourself, change the name, and run this again"
        )
    theirs, ours = (site.settings.management[it.index] for it in (peer, container))
    return re.sub(rf"(listen: *[\"']?){re.escape(str(theirs))}\b", rf"\g<1>{ours}", text)


def lacks_peer_link(text: str) -> bool:
    settings = re.sub(r"#.*", "", text).lower()
    return bool(re.search(r"^group:", settings, re.MULTILINE)) and "peerinterface" not in settings


def with_peer_link(site: Site, text: str, container: Container) -> str:
    """Only adds lines, so that the user's edits and comments stay."""
    settings = site.settings
    additions = {r"^group:[ \t]*(?:#.*)?\n(?=(?:[ \t]*(?:#.*)?\n)*( +)\w)": f"peerInterface: {PEER_NIC}"}
    for index, fixed in enumerate(settings.fixed):
        line = rf"^( +)fixed:.*\b{re.escape(str(fixed))}/.*\n"
        additions[line] = f"peerAddress: {settings.peer_address(index)}"
    text = text.rstrip("\n") + "\n"
    for after, added in additions.items():
        text, found = re.subn(after, rf"\g<0>\g<1>{added}\n", text, flags=re.MULTILINE)
        if found != 1:
            wanted = listed(f"`{it}`" for it in additions.values())
            raise Refusal(
                f"cannot add the peer link to the lbmanager.yaml of {container.name}, whose `group` was rewritten: "
                f"add {wanted} to the group and its two members in both containers, and restart both agents"
            )
    return text


def dnsmasq(site: Site, container: Container) -> str:
    settings = site.settings
    leases = settings.node_ranges()[2]
    if settings.pair:
        # The two share no lease file, so each has half, and neither may refuse the other's clients.
        middle = leases.first + (int(leases.last) - int(leases.first)) // 2
        leases = [Range(leases.first, middle), Range(middle + 1, leases.last)][container.index]
        role = []
    else:
        domain = f"{settings.name}.internal"
        role = ["dhcp-authoritative", f"domain={domain}", f"local=/{domain}/"]
    lines = [
        "# DHCP and DNS for the nodes. After a change, run `systemctl restart dnsmasq`.",
        f"interface={DNSMASQ_NIC}",
        "except-interface=lo",
        "bind-dynamic",
        "no-hosts",
        "no-resolv",
        *(f"server={server}" for server in settings.list_of("dns", str)),
        f"dhcp-range={leases.first},{leases.last},{settings.subnet.netmask},7d",
        f"dhcp-option=option:router,{settings.gateway}",
        f"dhcp-option=option:dns-server,{','.join(map(str, settings.dnsmasq))}",
        f"dhcp-option=option:mtu,{mtu(site, container)}",
        *role,
    ]
    return "\n".join(lines) + "\n"


# A new container inherits the host's setting, and with a leg on each network it would be a way round the agent.
NO_FORWARDING = "net.ipv4.ip_forward = 0\n"
