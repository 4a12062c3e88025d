"""The crates that the released programs are linked with, for the third-party notices and the SBOM."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

# A package of `cargo metadata`. Ours have no "source". "links_with" holds the IDs of its dependencies.
Package = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
# The packages that hold the released programs.
RELEASED = ["lbagent", "lbctl", "pontoon-ccm", "pontoon-capi", "pontoon-installer"]
OTHER_TARGETS = {
    "aarch64-unknown-linux-gnu": ["lbctl", "pontoon-ccm", "pontoon-capi"],
    "aarch64-apple-darwin": ["lbctl"],
    "x86_64-apple-darwin": ["lbctl"],
}


def output(*command: str) -> str:
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode != 0:
        sys.exit(f"error: `{' '.join(command)}` failed, so the programs' crates cannot be listed")
    return done.stdout


def linked_for(target: str, programs: list[str]) -> dict[str, Package]:
    """Leaves out macros, and what only tests and build scripts use: none of their code is in the programs."""
    metadata = json.loads(
        output("cargo", "metadata", "--format-version=1", "--locked", f"--filter-platform={target}")
    )
    packages = {
        package["id"]: package
        for package in metadata["packages"]
        if not any("proc-macro" in it["kind"] for it in package["targets"])
    }
    dependencies = {node["id"]: node["deps"] for node in metadata["resolve"]["nodes"]}
    ours = {packages[key]["name"]: key for key in metadata["workspace_members"]}
    waiting = [ours[name] for name in programs]
    linked: dict[str, Package] = {}
    while waiting:
        key = waiting.pop()
        if key not in linked:
            normal = {
                it["pkg"] for it in dependencies[key] if any(not use["kind"] for use in it["dep_kinds"])
            }
            linked[key] = packages[key] | {"links_with": normal & packages.keys()}
            waiting += linked[key]["links_with"]
    return linked


def linked_crates() -> list[Package]:
    """Those of this machine's platform, and of the others too if the script was given --all-platforms."""
    others = OTHER_TARGETS if "--all-platforms" in sys.argv else {}
    linked: dict[str, Package] = {}
    for target, programs in (others | {output("rustc", "--print", "host-tuple").strip(): RELEASED}).items():
        for key, package in linked_for(target, programs).items():
            linked.setdefault(key, package)["links_with"] |= package["links_with"]
    return sorted(linked.values(), key=lambda package: (package["name"], package["version"]))
