"""IPVS and conntrack on the hosts of the containers, which cannot load or size them themselves."""

from functools import partial

from .proxmox import Host
from .report import warn
from .site import Site, Step, Steps

MODULES = [
    "ip_vs",
    *(f"ip_vs_{scheduler}" for scheduler in ("rr", "wrr", "lc", "wlc", "sh", "mh")),
    *(
        "nf_conntrack",
        "nf_conntrack_netlink",
        "nf_tables",
        "nft_ct",
        "nft_nat",
        "nft_chain_nat",
        "nft_fib_inet",
    ),
    "macvlan",
]
TABLE_BITS = 20
CONNTRACK_MAX = 1 << 20
CONNTRACK_KEY = "net.netfilter.nf_conntrack_max"
# After a failover and back, a host sees a connection again with a stale TCP window. Unless it is liberal it calls
# those packets INVALID, and Proxmox's firewall drops them.
LIBERAL_KEY = "net.netfilter.nf_conntrack_tcp_be_liberal"
LOOK = f"""
for path; do [ ! -e "$path" ] || echo "$path=yes"; done
echo "bits=$(cat /sys/module/ip_vs/parameters/conn_tab_bits 2>/dev/null)"
echo "max=$(sysctl -n {CONNTRACK_KEY} 2>/dev/null)"
echo "liberal=$(sysctl -n {LIBERAL_KEY} 2>/dev/null)"
"""


def files(site: Site) -> dict[str, str]:
    """Named for the installation, so that removing one takes nothing from another."""
    name = f"pontoon-{site.settings.name}.conf"
    return {
        f"/etc/modprobe.d/{name}": f"options ip_vs conn_tab_bits={TABLE_BITS}",
        f"/etc/modules-load.d/{name}": "\n".join(MODULES),
        # Early in the order, so that the administrator's own files win.
        f"/etc/sysctl.d/30-{name}": f"{CONNTRACK_KEY} = {CONNTRACK_MAX}",
        **({f"/etc/sysctl.d/31-{name}": f"{LIBERAL_KEY} = 1"} if site.settings.pair else {}),
    }


def look(host: Host, *paths: str) -> dict[str, str]:
    lines = host.shell("reading the kernel's settings", LOOK, *paths).splitlines()
    return dict(line.partition("=")[::2] for line in lines)


def conntrack_limit(host: Host) -> int:
    """As it is once the host has been tuned."""
    return max(int(look(host)["max"] or 0), CONNTRACK_MAX)


def install(site: Site, host: Host) -> Steps:
    modules = {module: f"/sys/module/{module}" for module in MODULES}
    found = look(host, *files(site), *modules.values())
    limit = int(found["max"] or 0)
    for path, text in files(site).items():
        # A limit that is higher already is never lowered.
        if path not in found and not (CONNTRACK_KEY in text and limit > CONNTRACK_MAX):
            write = partial(
                host.write, path, f"# For Pontoon's load balancer {site.settings.name}.\n{text}\n"
            )
            yield site.making(f"file {host.name} {path}", f"write {path} on {host.name}", write)
    if any(path not in found for path in modules.values()):
        yield Step(f"load IPVS and conntrack on {host.name}", partial(host.run, "modprobe", "-a", *MODULES))
    if limit < CONNTRACK_MAX:
        raise_limit = partial(host.run, "sysctl", "-w", f"{CONNTRACK_KEY}={CONNTRACK_MAX}")
        yield Step(f"let {host.name} track {CONNTRACK_MAX} connections", raise_limit)
    if site.settings.pair and found["liberal"] != "1":
        what = f"have {host.name} accept a connection that comes back after a failover"
        yield site.making(f"liberal {host.name}", what, partial(host.run, "sysctl", "-w", f"{LIBERAL_KEY}=1"))
    if found["bits"] and int(found["bits"]) < TABLE_BITS:
        warn(f"IPVS was loaded on {host.name} with a small table, which gets its full size at the next boot")


def remove(site: Site) -> Steps:
    """What is loaded stays until the next boot, since others may have come to use it."""
    for thing in site.record.all_made("file"):
        name, _, path = thing.partition(" ")
        if host := site.cluster.hosts.get(name):
            yield site.removing(
                f"file {thing}", f"remove {path} on {name}", partial(host.run, "rm", "-f", path)
            )
    # Another pair may need it, and has a file of its own for the next boot.
    for name in [] if any(other.pair for other in site.others) else site.record.all_made("liberal"):
        if host := site.cluster.hosts.get(name):
            # The key is missing while conntrack is not loaded.
            strict = partial(host.run, "sysctl", "-e", "-w", f"{LIBERAL_KEY}=0")
            yield site.removing(f"liberal {name}", f"put back {LIBERAL_KEY} on {name}", strict)
