"""The order of a run: every check, and then every step."""

import argparse
import fcntl
import os
import sys
from itertools import chain

from . import (
    access,
    addresses,
    agent,
    cli,
    containers,
    defaults,
    firewall,
    kernel,
    outputs,
    package,
    sdn,
    storage,
)
from .proxmox import Cluster, get, guests, is_set
from .record import Record, load_all
from .report import Refusal, listed, say
from .settings import Settings
from .site import Site, Step, Steps

LOCK = "/run/lock/pontoon-setup"


def main(version: str = "from a checkout") -> int:
    args, given = cli.parse(version)
    # What the hosts get must be readable by all. Secrets are written with a mode of their own.
    os.umask(0o022)
    os.environ["PATH"] = f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/bin:/sbin:/bin".lstrip(":")
    try:
        if os.geteuid() != 0:
            raise Refusal("run this as root on a Proxmox VE host")
        with open(LOCK, "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(
                    "setup-proxmox is already running on this host: wait until it has ended"
                ) from None
            (remove if args.remove else install)(args, given)
    except (Refusal, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to go on.", file=sys.stderr)
        return 130
    return 0


def open_site(name: str, given: dict[str, str], cluster: Cluster, records: dict[str, Record]) -> Site:
    others = [Settings(it.name, it.settings) for it in records.values() if it.name != name]
    if record := records.get(name):
        return Site(
            cluster, record, defaults.for_later_run(name, record.settings, given), others, is_new=False
        )
    return Site(
        cluster, Record(name), defaults.for_first_run(name, given, cluster, others), others, is_new=True
    )


def carry_out(steps: Steps, dry_run: bool) -> None:
    count = 0
    try:
        for count, step in enumerate(steps, 1):
            if count == 1:
                say("This would:" if dry_run else "Going to:")
            say(f"  {step.what}")
            if not dry_run:
                step.do()
    except Refusal as error:
        raise Refusal(f"{error}\nWhen that is put right, run the same command again to go on.") from None
    if count == 0:
        say("Nothing needs to change.")


def install(args: argparse.Namespace, given: dict[str, str]) -> None:
    site = open_site(args.name, given, Cluster(), load_all())
    settings, record = site.settings, site.record
    if record.removing:
        raise Refusal(f"{args.name} is half removed: finish that with --remove first")
    deb = package.load(args.package)
    members = containers.planned(site)
    hosts = list({it.host.name: it.host for it in members}.values())
    containers.check(site, members)
    network = sdn.Sdn() if not settings.flat or settings.vnets or settings.lacks_peer_link else None
    if network:
        if site.is_new or settings.lacks_peer_link:
            sdn.choose(site, network)
        sdn.check(site, network, hosts)
    storage.check(site)
    access.check(site)
    outputs.check(site)
    if site.is_new:
        addresses.check(site, probe=not args.no_probe)

    def note_settings() -> Steps:
        def save() -> None:
            record.settings = settings.options
            record.save()

        if record.settings != settings.options:
            yield Step(f"note the settings in {record.path}", save)

    steps = chain(
        note_settings(),
        sdn.install(site, network, hosts) if network else [],
        *(kernel.install(site, host) for host in hosts),
        *(containers.install(site, it, members) for it in members),
        firewall.install(site, members, sdn.vxlan_port(site, network) if network else None),
        agent.install(site, members, deb),
        storage.install(site),
        access.install(
            site, members, zone_of(settings.node_bridge) if settings.flat else settings.text("zone")
        ),
        outputs.install(site, members),
    )
    carry_out(steps, args.dry_run)
    if not args.dry_run:
        outputs.summary(site, members, deb.version)


def zone_of(bridge: str) -> str:
    """For its ACL path. The outside network may be somebody's VNet."""
    return next((it["zone"] for it in get(f"{sdn.ROOT}/vnets") if it["vnet"] == bridge), "localnetwork")


def remove(args: argparse.Namespace, given: dict[str, str]) -> None:
    cluster, records = Cluster(), load_all()
    if args.name not in records:
        say(f"{args.name} is not set up, so there is nothing to remove. Set up: {listed(records) or 'none'}.")
        return
    site = open_site(args.name, given, cluster, records)
    record = site.record
    members = [it for index in range(len(site.settings.members)) if (it := containers.locate(site, index))]
    leaving = [it.vmid for it in members if it.vmid]
    containers.check_removal(members)
    if not args.force and not record.removing:
        refuse_if_in_use(site, members, leaving)
    record.removing = True
    network = sdn.Sdn() if site.settings.vnets else None
    if network:
        sdn.check_removal(site, network, leaving)
    steps = chain(
        [Step(f"note the removal in {record.path}", record.save)],
        # The tokens first, so that no controller makes anything meanwhile.
        access.remove(site),
        containers.remove(site, members),
        sdn.remove(site, network, leaving) if network else [],
        storage.remove(site),
        firewall.remove(site),
        kernel.remove(site),
        outputs.remove(site),
        [Step(f"remove {record.path}", record.delete)],
    )
    carry_out(steps, args.dry_run)


def refuse_if_in_use(site: Site, members: list[containers.Container], leaving: list[int]) -> None:
    remedy = "delete the cluster first, or give --force"
    if not site.settings.flat:
        attached = (
            it for it in guests() if site.settings.node_bridge in it.bridges and it.vmid not in leaving
        )
        if nodes := [it.vmid for it in attached if not is_set(it.value("template"))]:
            raise Refusal(f"it is the gateway of the guests {listed(nodes)}: {remedy}")
    for it in members:
        served = agent.served(site, it)
        if served is None:
            state = "does not answer" if it.running else "is stopped"
            raise Refusal(
                f"{it.name} {state}, so it may still have load balancers: start its agent, or give --force"
            )
        if served:
            raise Refusal(f"it still serves {listed(served)}: {remedy}")
