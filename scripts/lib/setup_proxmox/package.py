"""The agent's .deb, which lies beside the installer."""

import hashlib
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from .proxmox import run
from .report import Refusal, listed

NAME = "pontoon-agent"


@dataclass(frozen=True)
class Package:
    version: str
    content: bytes
    sha256: str


def find() -> Path:
    beside = Path(sys.argv[0]).resolve().parent
    found = sorted(beside.glob(f"{NAME}_*_amd64.deb")) or sorted(beside.glob(f"../dist/{NAME}_*_amd64.deb"))
    if not found:
        raise Refusal(
            f"there is no {NAME}_*_amd64.deb in {beside}: copy all of dist/ there, or give --package"
        )
    # dist/ keeps older versions, of which its checksums say nothing.
    sums = found[0].with_name("SHA256SUMS")
    named = sums.read_text(errors="replace") if sums.is_file() else ""
    found = [it for it in found if it.name in named] or found
    if len(found) > 1:
        raise Refusal(f"there are several packages ({listed(it.name for it in found)}): give --package")
    return found[0]


def load(given: Path | None) -> Package:
    path = given or find()
    sums = path.with_name("SHA256SUMS")
    for needed in (path, sums):
        if not needed.is_file():
            raise Refusal(f"there is no {needed}: copy it from dist/, where `scripts/package` writes it")
    content = path.read_bytes()
    sha256 = hashlib.sha256(content).hexdigest()
    line = rf"^\s*{sha256}\s+\*?(\./)?{re.escape(path.name)}\s*$"
    if not re.search(line, sums.read_text("utf-8-sig", "replace"), re.MULTILINE | re.IGNORECASE):
        raise Refusal(f"{path} does not match its checksum in {sums}: copy both again")
    name, _, version = run(["dpkg-deb", "--show", str(path.absolute())]).strip().partition("\t")
    if name != NAME:
        raise Refusal(f"{path} is the package {name}, not {NAME}")
    return Package(version, content, sha256)
