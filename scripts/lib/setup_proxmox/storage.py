"""A storage of its own for bootstrap ISOs and cloud images, since the right to delete one reaches all beside it."""

from functools import partial

from .proxmox import Json, get, guests, run
from .report import Refusal, listed, say, warn
from .site import Site, Step, Steps

ROOT = "/var/lib/pontoon"
GUEST_DATA = {"backup", "images", "rootdir"}
# Folders only, and only empty ones.
TIDY = '[ ! -d "$1" ] || find "$1" -depth -type d -empty -delete\nrmdir "${1%/*}" 2>/dev/null || true'


def folder(site: Site) -> str:
    return f"{ROOT}/{site.settings.name}"


def find(site: Site) -> Json | None:
    return next((it for it in get("/storage") if it["storage"] == site.settings.text("storage")), None)


def contents(site: Site) -> set[str]:
    """Older versions know no `import` on a folder."""
    return {"iso", "import"} if site.cluster.version >= (8, 3) else {"iso"}


def check(site: Site) -> None:
    name, found = site.settings.text("storage"), find(site)
    if not found:
        return
    has = set(found.get("content", "").split(","))
    if "iso" not in has:
        raise Refusal(
            f"storage {name} does not take ISOs: allow the content `iso` there, or give another --storage"
        )
    if site.is_new and (precious := sorted(has & GUEST_DATA)):
        raise Refusal(
            f"storage {name} also holds {listed(precious)}, which the provider's token could delete: "
            "leave out --storage, or give one for ISOs alone"
        )
    if contents(site) - has:
        warn(
            f"storage {name} does not allow the content `import`, which `pontoon-capi template create` needs"
        )


def install(site: Site) -> Steps:
    name = site.settings.text("storage")
    if not find(site):
        argv = [
            "pvesm",
            "add",
            "dir",
            name,
            "--path",
            folder(site),
            "--content",
            ",".join(sorted(contents(site))),
        ]
        yield site.making(f"storage {name}", f"make the storage {name} in {folder(site)}", partial(run, argv))


def remove(site: Site) -> Steps:
    name, found = site.settings.text("storage"), find(site)
    if not site.owns(f"storage {name}") or (found and found.get("path") != folder(site)):
        return
    if user := next((other for other in site.others if other.text("storage") == name), None):
        say(f"  keep the storage {name}, which {user.name} uses")
        return
    # A guest does not start while one of its drives is on a storage that is gone.
    if found and (users := [it.vmid for it in guests() if name in it.storages]):
        say(f"  keep the storage {name}, which is used by the guests {listed(users)}")
        return
    if found:
        yield Step(f"remove the storage {name}", partial(run, ["pvesm", "remove", name]))

    def tidy() -> None:
        for host in site.cluster.online:
            host.shell(f"tidying {folder(site)}", TIDY, folder(site))

    yield site.removing(f"storage {name}", f"remove {folder(site)} on every host where it is empty", tidy)
