"""The files that the user takes away, and what to do with them."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import access
from .configs import AGENT_PORT, mtu
from .containers import Container
from .proxmox import NODES
from .record import write_private
from .report import Refusal, listed, say, warn
from .site import Site, Step, Steps

ROOT_CA = Path("/etc/pve/pve-root-ca.pem")
Tree = dict[str, "str | list[str] | Tree"]


def custom_certificates(site: Site) -> list[str]:
    return [name for name in site.cluster.hosts if (NODES / name / "pveproxy-ssl.pem").exists()]


def check(site: Site) -> None:
    if (custom := custom_certificates(site)) and not site.settings.text("proxmox-url"):
        raise Refusal(
            f"{listed(custom)} has a custom or ACME certificate, which Proxmox's CA did not sign: give "
            "--proxmox-url with the names in it, and --proxmox-ca unless it is publicly trusted"
        )
    proxmox_ca(site)


def proxmox_ca(site: Site) -> str:
    """Empty for certificates that are publicly trusted."""
    given = site.settings.text("proxmox-ca")
    if not given and custom_certificates(site):
        return ""
    path = Path(given or ROOT_CA)
    text = path.read_text(errors="replace") if path.is_file() else ""
    if "BEGIN CERTIFICATE" not in text or "PRIVATE KEY" in text:
        raise Refusal(
            f"{path} must hold a CA's certificate in PEM form, and no key: give another --proxmox-ca"
        )
    return text


def proxmox_urls(site: Site) -> list[str]:
    own = [f"https://{f'[{it}]' if ':' in it else it}:8006" for it in site.cluster.addresses]
    return site.settings.list_of("proxmox-url", str) or own


def yaml(tree: Tree, indent: str = "") -> str:
    text = ""
    for key, value in tree.items():
        if isinstance(value, dict):
            text += f"{indent}{key}:\n{yaml(value, indent + '  ')}"
        elif isinstance(value, str) and "\n" in value:
            lines = (f"{indent}  {line.strip()}\n" for line in value.splitlines() if line.strip())
            text += f"{indent}{key}: |\n{''.join(lines)}"
        else:
            text += f"{indent}{key}: {json.dumps(value)}\n"
    return text


def helm_values(site: Site, _: list[Container]) -> str:
    certificate = site.record.certificates["ccm"]
    values: Tree = {
        "proxmox": {
            "apiURL": proxmox_urls(site),
            "user": access.token(site, "ccm"),
            "apiToken": site.record.tokens["ccm"],
            "caCert": proxmox_ca(site),
        },
        "lbmanager": {
            "hostname": [str(address) for address in site.settings.management],
            "tls": {"cert": certificate["cert"], "key": certificate["key"], "caCert": certificate["ca"]},
        },
    }
    return yaml(values)


def secrets(site: Site, _: list[Container]) -> str:
    def secret(name: str, data: Tree) -> str:
        metadata: Tree = {"name": name, "labels": {"clusterctl.cluster.x-k8s.io/move": ""}}
        return yaml({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})

    def proxmox(client: str) -> Tree:
        data: Tree = {"url": ",".join(proxmox_urls(site)), "token": access.token(site, client)}
        data["secret"] = site.record.tokens[client]
        return data | ({"root_ca": ca} if (ca := proxmox_ca(site)) else {})

    admin = site.record.certificates["capi"]
    agents: Tree = {"agents": ",".join(f"{address}:{AGENT_PORT}" for address in site.settings.management)}
    agents |= {"tls.crt": admin["cert"], "tls.key": admin["key"], "ca.crt": admin["ca"]}
    named = {"pontoon-proxmox": proxmox("capi"), "pontoon-ccm": proxmox("ccm"), "pontoon-agents": agents}
    return "---\n".join(secret(name, data) for name, data in named.items())


def clusterctl_env(site: Site, _: list[Container]) -> str:
    settings = site.settings
    variables = {
        "BRIDGE": settings.node_bridge,
        "IP_PREFIX": settings.node_network.prefixlen,
        "GATEWAY": settings.gateway,
        "DNS_SERVERS": f"[{','.join(map(str, settings.node_dns))}]",
        "ISO_STORAGE": settings.text("storage"),
    }
    if not settings.flat:
        variables["NODE_IP_RANGES"] = f"[{settings.node_ranges()[1]}]"
    note = "# Set NODE_IP_RANGES='[FIRST-LAST]' to free outside addresses.\n" if settings.flat else ""
    return note + "".join(f"export {key}='{value}'\n" for key, value in variables.items())


def ssh_config(_: Site, containers: list[Container]) -> str:
    first = containers[0]
    return (
        "# ssh -F ssh_config USER@NODE-ADDRESS\nHost *\n"
        f"  ProxyCommand ssh root@{first.host.address} pct exec {first.vmid} -- ip netns exec LB nc %h %p\n"
    )


def files(site: Site) -> dict[str, Callable[[Site, list[Container]], str]]:
    always = {"helm-values.yaml": helm_values, "secrets.yaml": secrets, "clusterctl.env": clusterctl_env}
    return {**always, **({} if site.settings.flat else {"ssh_config": ssh_config})}


def claim(site: Site, path: Path, content: bytes) -> str:
    """With the content's checksum, so that a file that the user has edited is neither replaced nor removed."""
    return f"output {site.cluster.local.name} {hashlib.sha256(content).hexdigest()} {path}"


def write(site: Site, path: Path, render: Callable[[], str]) -> None:
    text = render()
    site.record.claim(claim(site, path, text.encode()))
    write_private(path, text)


def install(site: Site, containers: list[Container]) -> Steps:
    # Only a dry run gets here without them.
    complete = all(it in site.record.tokens and it in site.record.certificates for it in access.CLIENTS)
    for name, template in files(site).items():
        path, render = Path(site.settings.text("output"), name), partial(template, site, containers)
        present = path.read_bytes() if path.exists() else None
        if complete and present == render().encode():
            continue
        if present is None or site.owns(claim(site, path, present)):
            yield Step(f"write {path}", partial(write, site, path, render))
        else:
            warn(f"{path} is not as it was written, and is left alone: move it away to get a new one")


REMOVE = """
[ ! -e "$2" ] || if echo "$1  $2" | sha256sum --check --status; then rm "$2"; fi
rmdir "/root/pontoon/$3" /root/pontoon 2>/dev/null || true
"""


def remove(site: Site) -> Steps:
    for thing in site.record.all_made("output"):
        name, checksum, path = thing.split(" ", 2)
        if host := site.cluster.hosts.get(name):
            delete = partial(host.shell, f"removing {path}", REMOVE, checksum, path, site.settings.name)
            yield site.removing(f"output {thing}", f"remove {path} on {name}, unless it was edited", delete)


def summary(site: Site, containers: list[Container], version: str) -> None:
    settings, first = site.settings, containers[0]
    rows = [
        (it.name, f"container {it.vmid} on {it.host.name}, {settings.management[it.index]}")
        for it in containers
    ]
    rows += [("Services", f"{settings.pool}, egress {settings.egress.ip}")]
    rows += [("Nodes", f"bridge {settings.node_bridge}, {settings.node_network}, MTU {mtu(site, first)}")]
    rows += [("", f"gateway {settings.gateway}, DNS {listed(settings.node_dns)}")]
    if not settings.flat:
        by_hand, provider, dhcp = settings.node_ranges()
        rows += [("", f"{by_hand} by hand, {provider} for Cluster API")]
        rows += [("", f"{dhcp} by DHCP")] if settings.dhcp else []
    say(f"\n{settings.name} is ready.\n")
    for label, text in rows:
        say(f"  {label:<{max(len(first.name), 8)}}  {text}")
    copy = Path(settings.text("output")).name
    ssh = "" if settings.flat else f"\nSSH to a node:\n  ssh -F {copy}/ssh_config USER@NODE-ADDRESS\n"
    say(f"""
Next, where you have dist/, kubectl and helm, fetch the files. They hold secrets.
  scp -rp root@{site.cluster.local.address}:{settings.text("output")} .

For a cluster that you build yourself:
  helm install proxmox-ccm dist/pontoon-ccm-{version}.tgz -n kube-system -f {copy}/helm-values.yaml

For Cluster API:
  dist/pontoon-capi doctor -f {copy}/secrets.yaml
  kubectl apply --server-side -f {copy}/secrets.yaml
  . {copy}/clusterctl.env
{ssh}""")
