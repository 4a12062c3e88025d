//! What is on the NoCloud ISO, and what a real cloud-init makes of it.

use base64::Engine;
use pontoon_lab::{Lab, Options};
use serde_json::{Value, json};

use crate::world::{CLUSTER, USER_DATA, World, assert_says, proxmox};

/// A file of the one bootstrap ISO, found through its Rock Ridge name.
fn on_iso(world: &World, name: &str) -> Vec<u8> {
    const SECTOR: usize = 2048;
    let image = &world.isos()[0].bytes;
    let extent = |record: &[u8]| {
        let number = |at: usize| u32::from_le_bytes(record[at..at + 4].try_into().unwrap()) as usize;
        &image[number(2) * SECTOR..][..number(10)]
    };
    let named = [b"NM", &[5 + name.len() as u8, 1, 0][..], name.as_bytes()].concat();
    let mut records = extent(&image[16 * SECTOR + 156..]);
    while records[0] != 0 {
        let (record, rest) = records.split_at(records[0].into());
        if record.windows(named.len()).any(|window| window == named) {
            return extent(record).to_vec();
        }
        records = rest;
    }
    panic!("the ISO has no {name}");
}

pub fn json_on_iso(world: &World, name: &str) -> Value {
    serde_json::from_slice(&on_iso(world, name)).unwrap()
}

#[tokio::test]
async fn debians_cloud_init_finds_our_iso_and_renders_the_hostname_addresses_and_provider_id() {
    let cluster = json!({
        "ipv6Config": {"addresses": ["2001:db8:1::101"], "prefix": 64, "gateway": "2001:db8:1::1"},
        "dnsServers": ["198.18.0.53"],
        "searchDomains": ["example.com"],
        "failureDomains": [{"name": "rack-a", "nodes": ["pve2"]}],
    });
    let world = World::on(proxmox().await, cluster).await;
    world.grant_like_pool("/sdn/zones/localnetwork/vmbr0");
    let devices = json!([
        {"name": "net0", "mtu": 1450, "routes": [{"to": "203.0.113.0/24", "via": "198.51.100.9"}]},
        {"name": "net1", "bridge": "vmbr0", "dhcp4": true},
    ]);
    let vm = world
        .boot("prod-md-0-x7k2p", json!({"allowedNodes": ["pve2"], "network": {"networkDevices": devices}}))
        .await;

    // The lab's kernel can mount an ISO, which this machine's may not.
    let lab = Lab::start(Options { nodes: 0, ..Options::bare() }).await.unwrap();
    let container = lab.agent(1);
    std::fs::write(container.etc().join("seed.iso"), &world.isos()[0].bytes).unwrap();
    let macs = ["net0", "net1"].map(|nic| vm.mac(nic).unwrap());
    let boot = container.command("unshare").args(["--mount", "--net", "--uts", "sh"]);
    let boot = boot
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/capi/first-boot.sh"), "/etc/lbmanager/seed.iso"])
        .args(&macs);
    let printed = boot.run().await.unwrap();

    let provider_id = world.get("PVEMachine", "prod-md-0-x7k2p").await["spec"]["providerID"].take();
    assert_says(
        &printed.into(),
        &[
            "[seed=/dev/loop",
            "hostname: prod-md-0-x7k2p\n",
            "name: prod-md-0-x7k2p\n",
            &format!("provider-id: {}\n", provider_id.as_str().unwrap()),
            &format!("labels: rack-a pve2 100 prod-md-0-x7k2p prod {}", vm.uuid().unwrap()),
            &format!("MACAddress={}\nName=ens10\n", macs[0]),
            &format!("MACAddress={}\nName=ens11\n", macs[1]),
            "Address=198.51.100.101/24\n",
            "Address=2001:db8:1::101/64\n",
            "Gateway=198.51.100.1\n",
            "Gateway=2001:db8:1::1\n",
            "Destination=203.0.113.0/24\nGateway=198.51.100.9\n",
            "DNS=198.18.0.53\n",
            "Domains=example.com\n",
            "MTUBytes=1450\n",
            "DHCP=ipv4\n",
        ],
    );
}

#[tokio::test]
async fn user_data_and_a_users_own_network_config_arrive_unchanged() {
    let world = World::usual().await;
    let own = "# mine\nversion: 2\nethernets: {eth0: {dhcp6: true}}\n";
    world.boot("m", json!({"network": {"config": own}})).await;
    assert_eq!(
        (on_iso(&world, "user-data"), on_iso(&world, "network-config")),
        (USER_DATA.into(), own.into())
    );
    assert_eq!(
        world.get("PVEMachine", "m").await["status"]["addresses"],
        json!([{"type": "Hostname", "address": "m"}])
    );
}

#[tokio::test]
async fn ignition_keeps_its_own_content_and_gains_the_hostname_network_and_provider_id() {
    let world = World::usual().await;
    world.patch("Secret", "bootstrap", json!({"stringData": {"format": "ignition"}})).await;
    world.add_machine("m", json!({})).await;
    assert_says(&world.machine_is("m", "InvalidBootstrapData").await["message"], &["not an Ignition 2 or 3"]);

    let own_file =
        json!({"filesystem": "root", "path": "/etc/kubeadm.yml", "contents": {"source": "data:,token"}});
    let own = json!({"ignition": {"version": "2.3.0"}, "storage": {"files": [own_file]}, "systemd": {"units": [{"name": "kubeadm.service"}]}});
    world.patch("Secret", "bootstrap", json!({"stringData": {"value": own.to_string()}})).await;
    let vm = world.booted("m").await;
    let mut delivered = json_on_iso(&world, "user-data");
    let added = delivered["storage"]["files"].as_array_mut().unwrap().split_off(1);
    assert_eq!(delivered, own);
    let text = |path: &str| {
        let file = added.iter().find(|file| file["path"] == path && file["filesystem"] == "root").unwrap();
        let encoded = file["contents"]["source"].as_str().unwrap().strip_prefix("data:;base64,").unwrap();
        Value::from(String::from_utf8(base64::prelude::BASE64_STANDARD.decode(encoded).unwrap()).unwrap())
    };
    assert_eq!(text("/etc/hostname"), "m\n");
    let provider_id = format!("COREOS_CUSTOM_PROVIDER_ID=proxmox://{}\n", vm.uuid().unwrap());
    assert_says(&text("/etc/proxmox-env"), &[&provider_id, "COREOS_CUSTOM_PRIVATE_IPV4=198.51.100.101\n"]);
    let unit = format!(
        "[Match]\nMACAddress={}\n[Network]\nDHCP=no\nAddress=198.51.100.101/24\nGateway=198.51.100.1\n",
        vm.mac("net0").unwrap()
    );
    assert_eq!(text("/etc/systemd/network/10-eth0.network"), unit);
}

#[tokio::test]
async fn a_flavors_blank_fields_are_unset_and_the_variables_that_it_does_not_use_are_named() {
    let world = World::usual().await;
    let unused = "CNI=none\nIPV6_PREFIX=unset\nNODE_IPV6_RANGES=[\"2001:db8:1::101\"]\n";
    let annotations = json!({"capi.pontoon/unused-variables": unused});
    world.patch("Cluster", CLUSTER, json!({"metadata": {"annotations": annotations}})).await;
    let blank = json!({
        "templateID": 0, "templateName": "debian", "sourceNode": "", "storage": "", "pool": "",
        "disks": {"bootVolume": {"disk": "", "sizeGb": 8}, "dataVolumes": [{"name": "a", "sizeGb": 1, "storage": ""}]},
        "network": {"networkDevices": [{"name": "net0", "vlan": 0}]},
    });
    let vm = world.boot("m", blank).await;
    assert!(
        vm.pool.as_deref() == Some(pontoon_lab::tokens::POOL) && !vm.get("net0").unwrap().contains("tag="),
        "{vm:?}"
    );

    let event = world.event("UnusedVariables").await;
    assert_eq!([&event["type"], &event["involvedObject"]["kind"]], ["Warning", "Cluster"]);
    assert_says(&event["message"], &["does not use them: CNI, NODE_IPV6_RANGES. "]);
}
