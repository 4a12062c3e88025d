//! Debian boots with the hardware and the ISO that the provider gave a VM.

use anyhow::{Context, Result, ensure};
use pontoon_e2e::{read, wait_for};
use pontoon_lab::Host;
use pontoon_simulator::{Guest, Options};
use serde_json::{Value, json};

use crate::cached;
use crate::qemu::{Qemu, file_of};
use crate::server::server;
use crate::world::{World, bare_proxmox, template};

const NAME: &str = "prod-md-0-x7k2p";
const VERSION: &str = "v1.34.3";

/// The two networks, in a namespace that has no route out. Each has a server behind its router.
const NETWORKS: &str = "\
link add k8s up mtu 1450 type bridge mcast_snooping 0
link add vmbr0 up type bridge mcast_snooping 0
address add 198.51.100.1/24 dev k8s
address add 2001:db8:1::1/64 dev k8s nodad
address add 198.18.0.1/16 dev vmbr0
address add 192.0.2.1/32 dev lo
address add 2001:db8:2::1/128 dev lo
address add 203.0.113.1/32 dev lo";

/// The templates' own scripts, with stand-ins for the two programs of Kubernetes that they prepare for.
fn user_data() -> String {
    let file = |path: &str, content: &str| json!({"path": path, "permissions": "0755", "content": content});
    let script = |name: &str| {
        file(&format!("/opt/pontoon/{name}"), &read(format!("capi/templates/source/scripts/{name}.sh")))
    };
    let kubelet = "[Unit]\nWants=network-online.target\nAfter=network-online.target\n\
        [Service]\nType=oneshot\nRemainAfterExit=yes\nStandardOutput=file:/run/kubelet-arguments\n\
        ExecStart=/bin/echo --provider-id={{ ds.meta_data.provider_id }} $KUBELET_EXTRA_ARGS\n\
        [Install]\nWantedBy=multi-user.target\n";
    let config = json!({
        "write_files": [
            script("prepare-node"),
            script("node-ip"),
            file("/usr/local/bin/kubeadm", &format!("#!/bin/sh\necho {VERSION}\n")),
            json!({"path": "/etc/systemd/system/kubelet.service", "content": kubelet}),
        ],
        "runcmd": [
            "set -e",
            "/opt/pontoon/prepare-node '{{ ds.meta_data.kubernetes_version }}' dual-stack",
            "systemctl enable --now kubelet",
        ],
    });
    format!("## template: jinja\n#cloud-config\n{config:#}\n")
}

/// A machine with two NICs, whose data disk comes before its boot disk on the bus.
async fn provision() -> (World, Guest) {
    let proxmox = bare_proxmox(Options::default()).await;
    proxmox.add_guest(
        template().unset("scsihw").unset("scsi0").set("scsi1", "shared:1").set("boot", "order=scsi1"),
    );
    let cluster = json!({
        "ipv6Config": {"addresses": ["2001:db8:1::101"], "prefix": 64, "gateway": "2001:db8:1::1"},
        "dnsServers": ["198.51.100.1"],
        "searchDomains": ["example.com"],
    });
    let world = World::on(proxmox, cluster).await;
    world.grant_like_pool("/sdn/zones/localnetwork/vmbr0");
    world.patch("Secret", "bootstrap", json!({"stringData": {"value": user_data()}})).await;
    let second = json!({
        "name": "net1", "bridge": "vmbr0", "mtu": 1400, "routes": [{"to": "203.0.113.0/24", "via": "198.18.0.1"}],
        "ipPoolRef": [{"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "outside"}],
    });
    let spec = json!({
        "numCores": 1, "memoryMiB": 768, "network": {"networkDevices": [{"name": "net0"}, second]},
        "disks": {"bootVolume": {"sizeGb": 3}, "dataVolumes": [{"name": "data", "sizeGb": 2}]},
    });
    world.add_machine_as(NAME, json!({"spec": {"version": VERSION}}), spec).await;
    let claim =
        wait_for("a claim", async || world.list("IPAddressClaim").await.pop().context("there is none")).await;
    world.bind(&claim, json!({"address": "198.18.0.101", "prefix": 16, "gateway": "198.18.0.1"})).await;
    let vm = world.booted(NAME).await;
    (world, vm)
}

/// Waits for the boot to end, and gives all that is not as configured.
async fn faults(qemu: &mut Qemu, host: &Host, vm: &Guest, provider_id: &str) -> Result<Vec<String>> {
    qemu.run("systemctl is-system-running --wait || true").await?;
    let mut faults = Vec::new();
    let uuid = vm.uuid().context("the VM has no UUID")?;
    ensure!(provider_id == format!("proxmox://{uuid}"), "{provider_id} is not of {uuid}");
    let kubelet = format!("--provider-id={provider_id} --node-ip=198.51.100.101,2001:db8:1::101");
    for (script, expected) in [
        ("systemctl --failed --no-legend", ""),
        ("hostname", NAME),
        ("cat /sys/class/dmi/id/product_uuid", &uuid.to_string()),
        ("cat /run/kubelet-arguments", &kubelet),
        (
            "grep -E '^(nameserver|search)' /run/systemd/resolve/resolv.conf",
            "nameserver 198.51.100.1\nsearch example.com",
        ),
        // Rounded up. The image's file system has 1 GiB.
        ("df --block-size=1G --output=size / | tail -n 1", "3"),
        ("lsblk --nodeps --noheadings --output SIZE,SERIAL | grep data | xargs", "2G data"),
        ("sysctl -n net.ipv4.ip_forward net.bridge.bridge-nf-call-iptables", "1\n1"),
    ] {
        let printed = qemu.run(script).await.unwrap_or_else(|error| error.to_string());
        if printed.trim() != expected {
            faults.push(format!("`{script}` printed {printed}, not {expected}"));
        }
    }

    let links: Vec<Value> = serde_json::from_str(&qemu.run("ip -json address").await?)?;
    for (nic, mtu, addresses, destinations) in [
        ("net0", 1450, &["198.51.100.101/24", "2001:db8:1::101/64"][..], &["192.0.2.1", "2001:db8:2::1"][..]),
        ("net1", 1400, &["198.18.0.101/16"], &["203.0.113.1"]),
    ] {
        let link = links.iter().find(|link| link["address"] == json!(vm.mac(nic))).context(nic)?;
        let global = link["addr_info"].as_array().into_iter().flatten().filter(|it| it["scope"] == "global");
        let held: Vec<_> =
            global.map(|it| format!("{}/{}", it["local"].as_str().unwrap(), it["prefixlen"])).collect();
        if held != addresses || link["mtu"] != mtu {
            faults.push(format!("{nic} is {link}"));
            continue;
        }
        for (address, server) in addresses.iter().zip(destinations) {
            let routes: Value =
                serde_json::from_str(&qemu.run(&format!("ip -json route get {server}")).await?)?;
            faults.extend(
                (routes[0]["dev"] != link["ifname"]).then(|| format!("{server} is routed by {routes}")),
            );
            // A packet as large as the MTU, from behind the router and back.
            let size = mtu - if server.contains(':') { 48 } else { 28 };
            let ping = host.command("ping").args(["-c1", "-w60", "-Mdo", &format!("-s{size}"), "-I", server]);
            faults.extend(
                ping.args(address.split('/').next()).run().await.err().map(|error| error.to_string()),
            );
        }
    }
    Ok(faults)
}

#[tokio::test]
async fn debian_comes_up_as_configured_and_again_after_the_iso_has_gone() -> Result<()> {
    let image = cached("vm-image-1.raw")?;
    let (world, vm) = provision().await;
    let provider_id = world.get("PVEMachine", NAME).await["spec"]["providerID"].take();
    let provider_id = provider_id.as_str().context("the machine has no providerID")?;

    let (host, folder) = (server().await.host(), server().await.dir());
    host.ip(NETWORKS).await?;
    // What Proxmox's clone task does.
    let boot_volume =
        vm.get("scsi1").and_then(|drive| drive.split(',').next()).context("the boot disk has gone")?;
    host.command("cp").arg("--sparse=always").args([image, file_of(folder, boot_volume)]).run().await?;

    let mut qemu = Qemu::start(host, folder, &world.proxmox, &vm).await?;
    assert_eq!(faults(&mut qemu, host, &vm, provider_id).await?, [""; 0], "at the first boot");

    world.join(NAME).await;
    wait_for("the ISO to go", async || {
        ensure!(world.isos().is_empty(), "it is still there");
        Ok(())
    })
    .await;
    qemu.shut_down().await?;
    let vm = world.vm(NAME);
    let mut qemu = Qemu::start(host, folder, &world.proxmox, &vm).await?;
    assert_eq!(faults(&mut qemu, host, &vm, provider_id).await?, [""; 0], "without the ISO");
    assert_eq!(qemu.run("lsblk --noheadings --output LABEL | xargs").await?, "root\n");
    Ok(())
}
