"""The Proxmox cluster, reached through its own commands."""

import json
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Interface
from pathlib import Path
from typing import Any

from .report import CommandFailed, Refusal, listed

Json = dict[str, Any]
NODES = Path("/etc/pve/nodes")
COROSYNC_CONFIG = Path("/etc/pve/corosync.conf")
OLDEST = (8, 2)
BRIDGE = r"^net\d+:.*\bbridge=([^,\s]+)"
# For `sh -c`: writes standard input to the file $1, whole or not at all.
WRITE_FILE = 'mkdir -p "${1%/*}" && cat >"$1.new" && mv "$1.new" "$1"'


def run(argv: list[str], stdin: bytes = b"", shown: str = "") -> str:
    """Secrets travel on standard input and output only, so an error repeats neither."""
    done = subprocess.run(argv, input=stdin, capture_output=True, check=False)
    if done.returncode != 0:
        said = "\n  ".join(done.stderr.decode(errors="replace").strip().splitlines()[-25:])
        shown = shown or f"`{shlex.join(argv)}`"
        raise CommandFailed(f"{shown} failed with status {done.returncode}:\n  {said}", done.returncode)
    return done.stdout.decode(errors="replace")


def options(values: Json) -> list[str]:
    return [word for key, value in values.items() if value is not None for word in (f"--{key}", str(value))]


def api(verb: str, path: str, values: Json | None = None) -> None:
    run(["pvesh", verb, path, *options(values or {})])


def get(path: str, **values: object) -> Any:
    text = run(["pvesh", "get", path, *options(values), "--output-format", "json"])
    try:
        return json.loads(text)
    except ValueError:
        raise Refusal(f"`pvesh get {path}` printed no JSON: see whether it works by hand") from None


def is_newer(version: str, other: str) -> bool:
    """Of two Debian packages."""
    try:
        return version != other and not run(["dpkg", "--compare-versions", version, "gt", other])
    except CommandFailed:
        return False


def is_set(flag: object) -> bool:
    return str(flag) == "1"


def parts(option: str) -> dict[str, str]:
    """Reads a property string, such as a network device's."""
    return dict(part.partition("=")[::2] for part in option.split(","))


@dataclass(frozen=True)
class Link:
    mtu: int
    addresses: list[IPv4Interface]


@dataclass
class Host:
    name: str
    address: str
    online: bool
    local: bool

    def run(self, *argv: str, stdin: bytes = b"", shown: str = "") -> str:
        shown = f"{shown or f'`{shlex.join(argv)}`'} on {self.name}"
        if self.local:
            return run(list(argv), stdin, shown)
        if not self.online:
            raise Refusal(f"{self.name} is offline: bring it back, or take it out of the cluster")
        # The hosts trust each other under these options, which are Proxmox's own.
        ssh = ["BatchMode=yes", f"HostKeyAlias={self.name}", "ConnectTimeout=15"]
        if (known := NODES / self.name / "ssh_known_hosts").exists():
            ssh += [f"UserKnownHostsFile={known}", "GlobalKnownHostsFile=none"]
        flags = [word for option in ssh for word in ("-o", option)]
        return run(
            ["ssh", "-e", "none", *flags, f"root@{self.address}", "--", shlex.join(argv)], stdin, shown
        )

    def shell(self, shown: str, script: str, *args: str, stdin: bytes = b"") -> str:
        return self.run("sh", "-ec", script, "sh", *args, stdin=stdin, shown=shown)

    def write(self, path: str, text: str) -> None:
        self.shell(f"writing {path}", WRITE_FILE, path, stdin=text.encode())

    def read_links(self) -> dict[str, Link]:
        def link(found: Json) -> Link:
            v4 = [it for it in found.get("addr_info", []) if it.get("family") == "inet"]
            return Link(found["mtu"], [IPv4Interface(f"{it['local']}/{it['prefixlen']}") for it in v4])

        self.links = {it["ifname"]: link(it) for it in json.loads(self.run("ip", "-json", "address"))}
        return self.links

    @cached_property
    def links(self) -> dict[str, Link]:
        return self.read_links()

    @cached_property
    def routes(self) -> list[Json]:
        routes: list[Json] = json.loads(self.run("ip", "-json", "-4", "route") or "[]")
        return routes

    @cached_property
    def container_tools(self) -> str:
        """The version of pve-container."""
        return self.run("dpkg-query", "--show", "--showformat", "${Version}", "pve-container").strip()

    def storages(self, content: str) -> list[str]:
        """The usable ones, the roomiest first."""
        found = [it for it in get(f"/nodes/{self.name}/storage", content=content) if is_set(it.get("active"))]
        return [
            it["storage"] for it in sorted(found, key=lambda it: (-int(it.get("avail", 0)), it["storage"]))
        ]


@dataclass(frozen=True)
class Guest:
    vmid: int
    host: str
    is_container: bool
    config: str
    # With its snapshots and pending changes.
    whole: str

    def value(self, key: str) -> str:
        found = re.search(rf"^{key}: *(.*)$", self.config, re.MULTILINE)
        return found[1].strip() if found else ""

    @property
    def bridges(self) -> list[str]:
        return re.findall(BRIDGE, self.config, re.MULTILINE)

    @property
    def ever_bridges(self) -> list[str]:
        """Also those that it would need after a restart or a rollback."""
        return re.findall(BRIDGE, self.whole, re.MULTILINE)

    @property
    def storages(self) -> list[str]:
        return re.findall(r"^\w+: *(?:.*\b(?:file|volume)=)?([\w.-]+):", self.whole, re.MULTILINE)

    @property
    def addresses(self) -> list[str]:
        return re.findall(r"^(?:net|ipconfig)\d+:.*\bip=([\d.]+)/", self.config, re.MULTILINE)


def guests() -> list[Guest]:
    """From the files that all hosts share: the API would take a second for each guest."""
    found = []
    for path in sorted([*NODES.glob("*/lxc/*.conf"), *NODES.glob("*/qemu-server/*.conf")]):
        if path.stem.isdigit():
            whole = path.read_text(errors="replace")
            # Snapshots and pending changes follow, in sections of their own.
            current = whole.split("\n[")[0]
            found.append(Guest(int(path.stem), path.parts[-3], path.parent.name == "lxc", current, whole))
    return found


class Cluster:
    def __init__(self) -> None:
        if not shutil.which("pvesh"):
            raise Refusal("there is no pvesh here: run this as root on a Proxmox VE host")
        version = get("/version")["version"]
        self.version = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
        if self.version < OLDEST:
            raise Refusal(f"this is Proxmox VE {version}: upgrade it to {OLDEST[0]}.{OLDEST[1]} or later")
        status = get("/cluster/status")
        if any(it["type"] == "cluster" and not is_set(it.get("quorate")) for it in status):
            raise Refusal("the cluster has no quorum, so nothing can be changed: see `pvecm status`")
        if COROSYNC_CONFIG.exists() and not any(it["type"] == "cluster" for it in status):
            raise Refusal("this host is a cluster's member but runs without corosync: see `pvecm status`")
        self.hosts = {
            it["name"]: Host(it["name"], it.get("ip", ""), is_set(it.get("online")), is_set(it.get("local")))
            for it in sorted(status, key=lambda it: str(it["name"]))
            if it["type"] == "node"
        }
        self.local = next(host for host in self.hosts.values() if host.local)
        self.online = [host for host in self.hosts.values() if host.online]
        self.addresses = [host.address for host in self.hosts.values() if host.address]

    def host(self, name: str) -> Host:
        if name not in self.hosts:
            raise Refusal(f"the cluster has no host {name}: give --hosts from {listed(self.hosts)}")
        return self.hosts[name]
