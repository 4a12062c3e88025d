"""What runs inside the containers: our package, the agent with its CA, and dnsmasq."""

import json
import time
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from . import configs, package
from .containers import Container
from .package import Package
from .proxmox import is_newer
from .report import CommandFailed, Refusal, wait_until, warn
from .site import Site, Step, Steps

CONFIG = "/etc/lbmanager/lbmanager.yaml"
CA, CA_KEY = "/etc/lbmanager/ca.pem", "/var/lib/lbmanagerca/ca-key.pem"
# The last file that `lbagent init` writes.
LBCTL_CONFIG = "/etc/lbmanager/lbctl.yaml"
DNSMASQ_CONFIG, SYSCTL_CONFIG = "/etc/dnsmasq.d/pontoon.conf", "/etc/sysctl.d/pontoon.conf"
HEALTHY_SECONDS = 120
RENEW_SECONDS = 90 * 24 * 3600

LOOK = f"""
dpkg-query --show --showformat '${{db:Status-Status}} ${{Package}} ${{Version}}\\n' "$@" 2>/dev/null || true
for path in {CONFIG} {LBCTL_CONFIG} {DNSMASQ_CONFIG} {SYSCTL_CONFIG}; do [ ! -e $path ] || echo "file $path"; done
echo units $(systemctl is-active lbagent dnsmasq 2>/dev/null)
"""
# A container that has just started may not have its network or systemd yet.
INSTALL = """
deb=/var/tmp/pontoon-agent.deb
trap 'rm -f $deb' EXIT
cat >$deb
chmod 644 $deb
echo "$1  $deb" | sha256sum --check --quiet >&2
shift
export DEBIAN_FRONTEND=noninteractive
dpkg --configure -a >&2 || true
for pause in 1 2 4 8 0; do apt-get update --error-on=any >&2 && break; sleep $pause; done
apt-get install --yes --no-install-recommends -o DPkg::Lock::Timeout=120 -o Dpkg::Options::=--force-confold $deb "$@" >&2
"""
# /run is in memory, so the copy of a key never reaches the disk.
IN_SCRATCH = """
dir=$(mktemp -d -p /run)
trap 'rm -rf "$dir"' EXIT
"""
JOIN = f"""{IN_SCRATCH}
(umask 077 && cat >"$dir/ca.pem")
ln "$dir/ca.pem" "$dir/ca-key.pem"
lbagent init --host "$1" --join "$dir"
"""
SEPARATOR = "next-file"
ISSUE = f"""{IN_SCRATCH}
lbctl cert issue "$@" --dir "$dir" -o json
for file in "$1.pem" "$1-key.pem"; do echo {SEPARATOR}; cat "$dir/$file"; done
"""
# It has answered if it prints anything.
STATUS = 'status=$(lbctl status -o json) || [ -n "$status" ]; printf %s "$status"'
START = """
for pause in 1 2 4 8; do systemctl show --property=Version >/dev/null 2>&1 && break; sleep $pause; done
lbagent check >&2
systemctl enable lbagent
systemctl start lbagent
"""


@dataclass
class Contents:
    packages: dict[str, str] = field(default_factory=dict)
    files: set[str] = field(default_factory=set)
    active: set[str] = field(default_factory=set)


def extras(site: Site) -> list[str]:
    """netcat carries SSH to the nodes."""
    settings = site.settings
    wanted = {"netcat-openbsd": not settings.flat, "dnsmasq": settings.dhcp}
    wanted |= {"keepalived": settings.pair, "conntrackd": settings.pair}
    return [name for name, needed in wanted.items() if needed]


def look(site: Site, container: Container) -> Contents:
    found = Contents()
    text = container.shell("looking", LOOK, package.NAME, *extras(site)) if container.running else ""
    for kind, *words in (line.split() for line in text.splitlines() if line.strip()):
        if kind == "installed":
            found.packages[words[0]] = words[1]
        elif kind == "file":
            found.files.add(words[0])
        elif kind == "units":
            states = zip(("lbagent", "dnsmasq"), words, strict=False)
            found.active = {unit for unit, state in states if state == "active"}
    return found


def install(site: Site, containers: list[Container], deb: Package) -> Steps:
    contents = {it.name: look(site, it) for it in containers}
    # Whoever has the CA goes first, so that a container that replaces another joins the survivor.
    ordered = sorted(containers, key=lambda it: LBCTL_CONFIG not in contents[it.name].files)
    changed = False
    for it in ordered:
        for step in equip(site, it, contents[it.name], deb, None if it is ordered[0] else ordered[0]):
            changed = True
            yield step
    for step in add_peer_link(site, ordered):
        changed = True
        yield step
    first = ordered[0]
    ca = first.read(CA) if LBCTL_CONFIG in contents[first.name].files else ""
    clients = {"ccm": ["--owner", site.settings.name], "capi": ["--admin"]}
    due = [client for client in clients if not is_good(site, client, ca)]
    if changed or due:
        yield Step("wait until `lbctl status` finds the agents ready", partial(wait_for_health, site, first))
    for client in due:
        name = f"{site.settings.name}-{client}"
        yield Step(
            f"issue the certificate {name}", partial(issue, site, first, client, [name, *clients[client]])
        )


def equip(site: Site, container: Container, found: Contents, deb: Package, peer: Container | None) -> Steps:
    name, address = container.name, str(site.settings.management[container.index])
    # Before dnsmasq is installed, which would otherwise start on every interface.
    if site.settings.dhcp and SYSCTL_CONFIG not in found.files:
        yield Step(f"keep {name} from routing round its agent", partial(stop_forwarding, container))
    if site.settings.dhcp and DNSMASQ_CONFIG not in found.files:
        yield Step(f"write {DNSMASQ_CONFIG} in {name}", partial(configure_dnsmasq, site, container))
    installed = found.packages.get(package.NAME)
    # An older package is never put over a newer.
    lacks_extras = installed == deb.version and set(extras(site)) - set(found.packages)
    installs = not installed or is_newer(deb.version, installed) or bool(lacks_extras)
    if installs:
        what = f"install {' '.join([package.NAME, deb.version, *extras(site)])} in {name}"
        yield Step(what, partial(install_packages, container, deb, extras(site)))
    if CONFIG not in found.files:
        yield Step(f"write {CONFIG} in {name}", partial(configure, site, container, peer))
    if LBCTL_CONFIG not in found.files:
        what = f"give {name} the CA of {peer.name}" if peer else f"make a CA in {name}"
        yield Step(what, partial(initialise, container, address, peer))
    # After an upgrade too: a version that rejects the config or does not start must not reach the peer.
    if installs or "lbagent" not in found.active:
        yield Step(
            f"check and start the agent in {name}", partial(container.shell, "starting the agent", START)
        )
    if site.settings.dhcp and "dnsmasq" not in found.active:
        restart = partial(container.shell, "starting dnsmasq", "systemctl restart dnsmasq")
        yield Step(f"start dnsmasq in {name}", restart)


def add_peer_link(site: Site, containers: list[Container]) -> Steps:
    """For a pair that was made without one. A restart of an agent drops no packet."""

    def rewrite(container: Container, old: str, new: str) -> None:
        container.write(CONFIG, new.encode())
        try:
            container.shell("`lbagent check`", "lbagent check >&2")
        except CommandFailed:
            container.write(CONFIG, old.encode())
            raise

    if not site.settings.pair:
        return
    # Both texts first, so that one that cannot be changed leaves the two in agreement.
    texts = [(it, it.read(CONFIG)) for it in containers if CONFIG in look(site, it).files]
    edits = [
        (it, old, configs.with_peer_link(site, old, it)) for it, old in texts if configs.lacks_peer_link(old)
    ]
    for it, old, new in edits:
        yield site.making(
            f"restart {it.name}",
            f"add the peer link to {CONFIG} in {it.name}",
            partial(rewrite, it, old, new),
        )
    for it in containers:
        if site.owns(f"restart {it.name}") or any(it is edit[0] for edit in edits):
            restart = partial(it.shell, "restarting the agent", "systemctl restart lbagent")
            yield site.removing(f"restart {it.name}", f"restart the agent in {it.name}", restart)


def stop_forwarding(container: Container) -> None:
    container.shell("turning off forwarding", "sysctl -w net.ipv4.ip_forward=0")
    container.write(SYSCTL_CONFIG, configs.NO_FORWARDING.encode())


def configure_dnsmasq(site: Site, container: Container) -> None:
    container.write(DNSMASQ_CONFIG, configs.dnsmasq(site, container).encode())


def install_packages(container: Container, deb: Package, others: list[str]) -> None:
    try:
        container.shell("installing packages", INSTALL, deb.sha256, *others, stdin=deb.content)
    except CommandFailed as failure:
        raise Refusal(
            f"{failure}\nFor this, the container must reach Debian's mirrors through --router"
        ) from None


def configure(site: Site, container: Container, peer: Container | None) -> None:
    if peer:
        text = configs.lbmanager_from_peer(site, peer.read(CONFIG), peer, container)
    else:
        text = configs.lbmanager(site, container)
    container.write(CONFIG, text.encode())


def initialise(container: Container, address: str, peer: Container | None) -> None:
    if peer:
        container.shell("`lbagent init --join`", JOIN, address, stdin=peer.read(CA, CA_KEY).encode())
    else:
        container.shell("`lbagent init`", 'lbagent init --host "$1"', address)


def wait_for_health(site: Site, container: Container) -> None:
    """A new installation must have no problem. One in use can have some that are not its own, such as a Service
    without a pod, and they must not hold up an upgrade."""
    in_use = bool(site.record.certificates)
    problems: list[str] = []

    def is_ready() -> bool:
        try:
            status = json.loads(container.shell("`lbctl status`", STATUS))
        except CommandFailed as failure:
            problems[:] = [str(failure)]
            return False
        problems[:] = [it["message"] for it in status["problems"]]
        roles = sorted("behind" if it.get("caughtUp") is False else it["role"] for it in status["agents"])
        serving = roles in (["alone"], ["active", *["standby"] * (len(roles) - 1)])
        return serving and (in_use or not problems)

    if not wait_until(is_ready, HEALTHY_SECONDS):
        see = f"See `pct exec {container.vmid} -- journalctl -u lbagent` there"
        raise Refusal("\n".join(["the agents are not ready:", *problems, see]))
    for problem in problems:
        warn(f"`lbctl status` reports: {problem}")


def is_good(site: Site, client: str, ca: str) -> bool:
    held = site.record.certificates.get(client)
    return bool(held and held["ca"] == ca and held["expires"] - time.time() > RENEW_SECONDS)


def issue(site: Site, container: Container, client: str, args: list[str]) -> None:
    facts, certificate, key = container.shell("`lbctl cert issue`", ISSUE, *args).split(f"{SEPARATOR}\n")
    expires = int(datetime.fromisoformat(json.loads(facts)["notAfter"]).timestamp())
    site.record.certificates[client] = {
        "ca": container.read(CA),
        "cert": certificate,
        "key": key,
        "expires": expires,
    }
    site.record.save()


def served(site: Site, container: Container) -> list[str] | None:
    """The names of its load balancers, or None if it cannot say. The kernel serves on while an agent is down."""
    if not container.running:
        return None
    # An agent that was never initialised has never started.
    if not {CONFIG, LBCTL_CONFIG} & look(site, container).files:
        return []
    try:
        found = json.loads(container.shell("`lbctl list`", "lbctl list -o json"))
    except CommandFailed:
        return None
    return [f"{it['owner']}/{it['name']}" for it in found]
