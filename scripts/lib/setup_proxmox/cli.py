"""The command line."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

from . import settings
from .settings import number, plain, sdn_id

EXAMPLE = """example:
  setup-proxmox --egress 192.0.2.10 --management 192.0.2.11 \\
    --range 192.0.2.100-192.0.2.199 --subnet 198.51.100.0/24

A later run needs only --name: it makes whatever is missing, and upgrades the package."""


@dataclass(frozen=True)
class Option:
    key: str
    # Without one, the option is a switch. A comma means that it takes a list.
    value: str
    parse: Callable[[str], object]
    help: str
    # Whether a later run may give another value. The others are built into what has been made.
    changeable: bool = False


def switch(key: str, help: str) -> Option:
    return Option(key, "", str, help)


GROUPS = {
    "free addresses": [
        Option(
            "egress", "ADDRESS[/PREFIX]", settings.egress, "what the nodes appear as on the outside network"
        ),
        Option("management", "ADDRESS[,ADDRESS]", IPv4Address, "the container's own; two make a pair"),
        Option("range", "FIRST-LAST", settings.address_range, "the outside addresses to give to Services"),
        Option("subnet", "CIDR", settings.subnet, "the nodes' new network; not with --flat"),
    ],
    "features": [
        Option(
            "hosts", "HOST[,HOST]", plain, "where containers are made (default: here, and the next)", True
        ),
        switch("flat", "put the nodes on the outside network"),
        switch("dhcp", "serve DHCP and DNS on the VNet, with dnsmasq"),
        switch("metrics", "serve metrics on port 9100 of the management addresses"),
        Option(
            "admin-sources", "CIDR[,...]", settings.block, "outside ranges that may connect into the VNet"
        ),
    ],
    "network": [
        Option("bridge", "NAME", plain, "the outside network (default: vmbr0)"),
        Option("router", "ADDRESS", IPv4Address, "its router (default: this host's)"),
        Option("dns", "ADDRESS[,...]", IPv4Address, "DNS servers (default: this host's)"),
        Option("zone", "ID", sdn_id, "the SDN zone to make or reuse (default: from --name)"),
        Option("vnet", "ID", sdn_id, "the VNet to make or reuse (default: from --name)"),
        Option("tag", "N[,N]", number(1, 16777215), "the VNet's VLAN or VXLAN ID, then the peer link's"),
        Option("peer-bridge", "NAME", plain, "an existing bridge for a pair's link (default: a new VNet)"),
        Option("fixed", "ADDRESS,ADDRESS", IPv4Address, "two more outside addresses, for a pair with --flat"),
        Option("router-id", "N", number(1, 254), "a pair's VRRP ID (default: the first free from 51)"),
    ],
    "Proxmox": [
        Option(
            "storage", "ID", plain, "the storage for ISOs and images to make or reuse (default: pontoon-NAME)"
        ),
        Option("disk-storage", "ID", plain, "for the containers' disks (default: the roomiest)", True),
        Option(
            "os-template", "VOLUME", settings.volume, "a Debian container template (default: Proxmox's)", True
        ),
        Option(
            "vmid", "N[,N]", number(100, 999999999), "the containers' VMIDs (default: the next free)", True
        ),
        Option(
            "proxmox-url", "URL[,...]", settings.url, "the API's URLs (default: every host's address)", True
        ),
        Option(
            "proxmox-ca", "FILE", lambda text: Path(text).absolute(), "the CA of a custom certificate", True
        ),
        Option("output", "DIR", lambda text: Path(text).absolute(), "default: /root/pontoon/NAME", True),
    ],
}
OPTIONS = {option.key: option for group in GROUPS.values() for option in group}


def canonical(parse: Callable[[str], object], is_list: bool = False) -> Callable[[str], str]:
    """One spelling for each value, so that a later run can compare it with the record."""

    def convert(text: str) -> str:
        try:
            if not text.strip(", "):
                raise ValueError("it is empty")
            return ",".join(map(str, settings.several(parse, text) if is_list else [parse(text.strip())]))
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not valid: {error}") from None

    return convert


def parse(version: str) -> tuple[argparse.Namespace, dict[str, str]]:
    """Gives what to do, and the options that describe the installation."""
    parser = argparse.ArgumentParser(
        prog="setup-proxmox",
        usage="%(prog)s --egress ADDRESS --management ADDRESS --range FIRST-LAST --subnet CIDR [options]",
        description="Sets up Pontoon's load balancer. Run it as root on a Proxmox VE host.",
        epilog=EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--version", action="version", version=f"%(prog)s {version}")
    add("--name", default="k8s", type=canonical(settings.installation_name), help="which installation (k8s)")
    add("--dry-run", action="store_true", help="check, and print the plan")
    add("--remove", action="store_true", help="take away what was made for this name")
    add("--force", action="store_true", help="with --remove: even though it is or may be in use")
    add(
        "--no-probe", action="store_true", help="do not ask the network by ARP whether the addresses are free"
    )
    add("--package", type=Path, metavar="FILE", help="the .deb (default: the one beside this program)")
    for title, options in GROUPS.items():
        add = parser.add_argument_group(title).add_argument
        for it in options:
            if it.value:
                convert = canonical(it.parse, "," in it.value)
                add(f"--{it.key}", dest=it.key, metavar=it.value, type=convert, help=it.help)
            else:
                add(f"--{it.key}", dest=it.key, action="store_const", const="yes", help=it.help)
    args = parser.parse_args()
    if args.force and not args.remove:
        parser.error("--force goes only with --remove")
    return args, {key: value for key in OPTIONS if (value := getattr(args, key)) is not None}
