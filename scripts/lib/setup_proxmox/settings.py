"""The options that describe an installation, and the names and addresses that follow from them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from typing import TypeVar

from .report import Refusal

T = TypeVar("T")


@dataclass(frozen=True)
class Range:
    first: IPv4Address
    last: IPv4Address

    def __contains__(self, address: IPv4Address) -> bool:
        return self.first <= address <= self.last

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"

    def overlaps(self, other: "Range") -> bool:
        return self.first <= other.last and other.first <= self.last


def block(text: str) -> IPv4Network:
    written = IPv4Interface(text)
    if written.ip != written.network.network_address:
        raise ValueError(f"it is ambiguous: write {written.network} if you mean that whole block")
    return written.network


def address_range(text: str) -> Range:
    if "/" in text:
        network = block(text)
        return Range(network[0], network[-1])
    ends = [IPv4Address(end.strip()) for end in text.split("-", 1)]
    if ends[0] > ends[-1]:
        raise ValueError("it ends before it starts")
    return Range(ends[0], ends[-1])


def subnet(text: str) -> IPv4Network:
    network = block(text)
    if not 8 <= network.prefixlen <= 26:
        raise ValueError("its prefix must be from /8 to /26")
    return network


def egress(text: str) -> IPv4Address | IPv4Interface:
    return IPv4Interface(text) if "/" in text else IPv4Address(text)


def matching(pattern: str, rule: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(rule)
        return text

    return parse


def number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
            raise ValueError(f"it must be a number from {least} to {most}")
        return int(text)

    return parse


def several(parse: Callable[[str], T], text: str) -> list[T]:
    return [parse(item.strip()) for item in text.split(",") if item.strip()]


installation_name = matching(
    r"[a-z][a-z0-9]{1,15}", "use 2 to 16 lower-case letters and digits, starting with a letter"
)
sdn_id = matching(r"[a-zA-Z][a-zA-Z0-9]{1,7}", "use 2 to 8 letters and digits, starting with a letter")
plain = matching(r"[a-zA-Z0-9][a-zA-Z0-9_.-]*", "use letters, digits and - _ .")
volume = matching(r"[a-zA-Z][\w.-]*:vztmpl/[\w.+-]+", "write it like local:vztmpl/NAME.tar.zst")
url = matching(r"https://[a-zA-Z0-9.:\[\]-]+(/api2/json)?/?", "write it like https://pve1.example.com:8006")


class Settings:
    """A view of the options, each of which is text in the form that the command line takes."""

    def __init__(self, name: str, options: dict[str, str]) -> None:
        self.name = name
        self.options = options
        self.flat, self.dhcp, self.metrics = (key in options for key in ("flat", "dhcp", "metrics"))
        self.management = self.list_of("management", IPv4Address)
        self.members = [f"{name}-lb{index + 1}" for index in range(len(self.management))]
        self.pair = len(self.members) == 2

    def text(self, key: str) -> str:
        return self.options.get(key, "")

    def list_of(self, key: str, parse: Callable[[str], T]) -> list[T]:
        try:
            return several(parse, self.text(key))
        except ValueError as error:
            raise Refusal(f"the recorded --{key} is not valid: {error}") from None

    @property
    def egress(self) -> IPv4Interface:
        return self.list_of("egress", IPv4Interface)[0]

    @property
    def pool(self) -> Range:
        return self.list_of("range", address_range)[0]

    @property
    def subnet(self) -> IPv4Network:
        return self.list_of("subnet", subnet)[0]

    @property
    def peer_bridge(self) -> str:
        return self.text("peer-bridge") or self.text("peer-vnet")

    @property
    def lacks_peer_link(self) -> bool:
        return self.pair and not self.peer_bridge

    @property
    def vnets(self) -> list[str]:
        """The nodes' and the peer link's, as far as it has them."""
        return [name for key in ("vnet", "peer-vnet") if (name := self.text(key))]

    @property
    def node_bridge(self) -> str:
        return self.text("bridge" if self.flat else "vnet")

    @property
    def node_network(self) -> IPv4Network:
        return self.egress.network if self.flat else self.subnet

    @property
    def gateway(self) -> IPv4Address:
        return self.list_of("router", IPv4Address)[0] if self.flat else self.subnet[1]

    def inside(self, address: IPv4Address) -> str:
        return f"{address}/{self.node_network.prefixlen}"

    @property
    def fixed(self) -> list[IPv4Address]:
        """Each agent's own address on the nodes' network. One alone needs none."""
        if self.flat or not self.pair:
            return self.list_of("fixed", IPv4Address)
        return [self.subnet[2], self.subnet[3]]

    @property
    def dnsmasq(self) -> list[IPv4Address]:
        return [self.subnet[4 + index] for index in range(len(self.members))] if self.dhcp else []

    @property
    def node_dns(self) -> list[IPv4Address]:
        return self.dnsmasq or self.list_of("dns", IPv4Address)

    def peer_address(self, index: int) -> str:
        return f"169.254.{self.text('router-id')}.{index + 1}/30"

    def node_ranges(self) -> tuple[Range, Range, Range]:
        """For nodes that are built by hand, for Cluster API and for DHCP."""
        network, quarter = self.subnet, self.subnet.num_addresses // 4
        return (
            Range(network[10], network[quarter - 1]),
            Range(network[quarter], network[3 * quarter - 1]),
            Range(network[3 * quarter], network[-2]),
        )

    def outside_ranges(self) -> list[tuple[str, Range]]:
        """All that the installation takes on the outside network, with the option that names it."""
        single = [("--egress", self.egress.ip), *(("--management", it) for it in self.management)]
        single += [("--fixed", it) for it in self.list_of("fixed", IPv4Address)]
        return [*((option, Range(it, it)) for option, it in single), ("--range", self.pool)]
