"""What Proxmox's firewall must let through. It changes our containers' filters, the conntrack limit and our rule."""

import re
from collections.abc import Iterator
from functools import partial
from ipaddress import ip_address
from pathlib import Path

from .containers import Container
from .kernel import CONNTRACK_MAX
from .proxmox import Host, Json, api, get, guests, is_set, parts
from .report import listed, say, warn
from .site import Site, Step, Steps

API_PORT = 8006
CLUSTER_CONFIG = Path("/etc/pve/firewall/cluster.fw")
RULES = "/cluster/firewall/rules"


def datacenter_options() -> dict[str, str]:
    """From the file, since pvesh fails on /cluster/firewall/options in Proxmox VE 9.2.7 to 9.2.11."""
    text = CLUSTER_CONFIG.read_text(errors="replace") if CLUSTER_CONFIG.exists() else ""
    found, section = {}, ""
    for line in (line.strip().lower() for line in text.splitlines()):
        if line.startswith("["):
            section = line
        elif section == "[options]" and (option := re.fullmatch(r"(\w+):\s*(\S+)", line)):
            found[option[1]] = option[2]
    return found


def install(site: Site, containers: list[Container], vxlan_port: int | None) -> Steps:
    cluster_options = datacenter_options()
    # A higher number is a time, and turns it on only for the minute after.
    on = is_set(cluster_options.get("enable"))
    for it in containers:
        options = get(f"{it.path}/firewall/options") if it.vmid else {}
        # Even while the firewall is off, so that turning it on later does not cut the VIPs.
        if is_set(options.get("macfilter", 1)) or is_set(options.get("ipfilter")):
            yield Step(f"turn off Proxmox's MAC and IP filters for {it.name}", partial(unfilter, it))
        if on and is_set(options.get("enable")):
            for problem in container_problems(it, options):
                warn(problem)
    if not on:
        return
    cluster_rules = get(RULES)
    closed: dict[tuple[str, int], list[str]] = {}
    for host in site.cluster.online:
        path = f"/nodes/{host.name}/firewall"
        options = get(f"{path}/options")
        if (
            any(it.host is host for it in containers)
            and int(options.get("nf_conntrack_max", 0)) < CONNTRACK_MAX
        ):
            what = f"have the firewall of {host.name} keep the conntrack limit, which it would reset"
            was = options.get("nf_conntrack_max", "unset")
            command = partial(api, "set", f"{path}/options", {"nf_conntrack_max": CONNTRACK_MAX})
            yield site.making(f"conntrack-limit {host.name} {was}", what, command)
        if is_set(options.get("enable", 1)) and cluster_options.get("policy_in") != "accept":
            # A rule of another installation goes with it, and ours is compared below.
            rules = [it for it in get(f"{path}/rules") + cluster_rules if not is_an_installations(it)]
            for needed in host_ports(site, host, vxlan_port):
                if not any(admits(rule, *needed) for rule in rules):
                    closed.setdefault(needed, []).append(host.name)
    for (protocol, port), names in closed.items():
        if protocol == "udp":
            yield from admit_vxlan(site, port, cluster_rules)
        else:
            # Who may reach the API is the administrator's decision.
            warn(
                f"no firewall rule of {listed(names)} admits the nodes to the API. Unless a security group does, "
                f"run: pvesh create {RULES} --type in --action ACCEPT --proto tcp --dport {port} "
                f"--source {site.settings.egress.ip} --enable 1"
            )


def is_an_installations(rule: Json) -> bool:
    return str(rule.get("comment", "")).startswith("pontoon-setup ")


def admit_vxlan(site: Site, port: int, rules: list[Json]) -> Steps:
    sources = ",".join(site.cluster.addresses)
    if not any(it.get("comment") == site.record.mark and it.get("source") == sources for it in rules):
        rule = {"type": "in", "action": "ACCEPT", "proto": "udp", "dport": port, "source": sources}
        create = partial(api, "create", RULES, {**rule, "enable": 1, "comment": site.record.mark})
        yield site.making("rule vxlan", f"have the firewall admit UDP port {port} between the hosts", create)


def delete_rules(site: Site) -> None:
    # Rules go by position, so the digest makes Proxmox refuse if the list has changed since it was read.
    while rule := next((it for it in get(RULES) if it.get("comment") == site.record.mark), None):
        api("delete", f"{RULES}/{rule['pos']}", {"digest": rule["digest"]})


def unfilter(container: Container) -> None:
    api("set", f"{container.path}/firewall/options", {"macfilter": 0, "ipfilter": 0})


def container_problems(container: Container, options: Json) -> Iterator[str]:
    guest = next(it for it in guests() if it.vmid == container.vmid)
    nics = re.findall(r"^(net\d+): *(.*)$", guest.config, re.MULTILINE)
    filtered = [key for key, value in nics if is_set(parts(value).get("firewall"))]
    sets = [it["name"] for it in get(f"{container.path}/firewall/ipset")]
    for key in filtered:
        if f"ipfilter-{key}" in sets:
            yield f"the IP set ipfilter-{key} of {container.name} drops VIPs and forwarded traffic: delete it"
    if filtered and options.get("policy_in") != "ACCEPT":
        yield (
            f"Proxmox's firewall drops whatever no rule of {container.name} admits on {listed(filtered)}. Only net0 "
            "can be filtered, with a rule for TCP port 9999: turn the firewall off on the other devices"
        )


def host_ports(site: Site, host: Host, vxlan_port: int | None) -> Iterator[tuple[str, int]]:
    if vxlan_port and len(site.cluster.hosts) > 1:
        yield "udp", vxlan_port
    # Proxmox admits its own network to the API by itself.
    if ip_address(host.address) not in site.settings.egress.network:
        yield "tcp", API_PORT


def admits(rule: Json, protocol: str, port: int) -> bool:
    if not (is_set(rule.get("enable")) and rule["type"] == "in" and rule["action"] == "ACCEPT"):
        return False
    spans = re.findall(r"(?:^|,)(\d+)(?::(\d+))?", str(rule.get("dport", "0:65535")))
    covers = any(int(first) <= port <= int(last or first) for first, last in spans)
    return covers and rule.get("proto", protocol) == protocol and "macro" not in rule


def remove(site: Site) -> Steps:
    if site.owns("rule vxlan"):
        yield site.removing("rule vxlan", "remove the firewall's rule for VXLAN", partial(delete_rules, site))
    for thing in site.record.all_made("conntrack-limit"):
        name, _, was = thing.partition(" ")
        path = f"/nodes/{name}/firewall/options"
        if name not in site.cluster.hosts or int(get(path).get("nf_conntrack_max", 0)) != CONNTRACK_MAX:
            continue
        if site.others:
            say(f"  keep the conntrack limit in the firewall of {name}, for the other installations")
            continue
        values = {"delete": "nf_conntrack_max"} if was == "unset" else {"nf_conntrack_max": was}
        what = f"put back the conntrack limit in the firewall of {name}"
        yield site.removing(f"conntrack-limit {thing}", what, partial(api, "set", path, values))
