//! What is made, and what later runs do.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use pontoon_e2e::in_checkout;
use pontoon_simulator::Version;
use serde_json::{Value, json};

use crate::hosts::Pve;
use crate::hosts::machine::REAL;
use crate::support::*;

const POOL: &str = "/pool/pontoon-k8s";

fn steps(said: &str) -> Vec<&str> {
    said.lines().skip(1).take_while(|line| line.starts_with("  ")).collect()
}

fn privileges(pve: &Pve, client: &str, path: &str) -> BTreeSet<String> {
    pve.simulator.privileges(&format!("pontoon-k8s-{client}@pve!{client}"), path)
}

fn made_from(pve: &Pve, vmid: u32) -> String {
    pve.simulator.guest(vmid).unwrap().os_template.unwrap()
}

/// Workload clusters hold the CCM's token.
#[track_caller]
pub fn assert_the_ccm_only_reads(pve: &Pve) {
    let state = pve.state();
    let own = state.acl.iter().filter(|[_, holder, _]| holder == "pontoon-k8s-ccm@pve");
    let granted = BTreeSet::from_iter(own.flat_map(|[.., role]| &state.roles[role]));
    assert!(!granted.is_empty() && granted.iter().all(|name| name.ends_with(".Audit")), "{granted:?}");
}

#[test]
fn a_bare_host_gets_what_the_dry_run_said_and_a_second_run_changes_nothing() {
    let pve = cluster(9, 1);
    let plan = pve.changes_nothing(&format!("{ONE} --dry-run"));
    let said = pve.setup(ONE);
    assert_eq!(steps(&plan.replace("<k8s-lb1>", "100")), steps(&said));
    assert_has(&said, &["k8s is ready", "MTU 1450", &format!("dist/pontoon-ccm-{VERSION}.tgz")]);

    let state = pve.state();
    assert_eq!(state.sdn, state.running_sdn);
    let subnet = &state.sdn[&("subnets".into(), "k8s-198.51.100.0-24".into())];
    assert_eq!(*subnet, params([("type", "subnet"), ("vnet", "k8s"), ("gateway", "198.51.100.1")]));
    let expected = params([
        ("unprivileged", "0"),
        ("features", "nesting=1"),
        ("onboot", "1"),
        ("startup", "order=1,up=10"),
        ("net0", "name=eth0,bridge=vmbr0,ip=192.0.2.11/24,gw=192.0.2.1"),
        ("net1", "name=eth1,bridge=k8s"),
        ("net2", "name=eth2,bridge=vmbr0"),
    ]);
    expected.iter().for_each(|(key, value)| assert_eq!(option(&state.guests[&100], key), *value));
    assert_eq!(made_from(&pve, 100), "local:vztmpl/debian-13-standard_13.6-1_amd64.tar.zst");
    assert!(state.containers[&100].enabled_units.contains("lbagent"));
    let ipam =
        json!({"cidr": "192.0.2.10/24", "dynamicRange": {"startAt": "192.0.2.100", "endAt": "192.0.2.149"}});
    let network = json!({"externalInterface": "eth2", "internalInterface": "eth1", "gateway": "198.51.100.1/24",
                         "router": "192.0.2.1", "mtu": 1450, "ipam": ipam});
    assert_eq!(pve.agent_config(100), json!({"loadbalancer": network}));
    assert_eq!(state.storages["pontoon-k8s"].content, ["import", "iso"]);

    let host = pve.host("pve1");
    assert_has(
        &host.read("/etc/modules-load.d/pontoon-k8s.conf"),
        &["\nip_vs\n", "\nip_vs_mh\n", "\nnf_conntrack\n"],
    );
    assert_has(&host.read("/etc/sysctl.d/30-pontoon-k8s.conf"), &["nf_conntrack_max = 1048576"]);
    assert_eq!(host.read("/sys/module/ip_vs/parameters/conn_tab_bits"), "20\n");
    assert_eq!(state.hosts["pve1"].conntrack_max, 1 << 20);

    assert_the_ccm_only_reads(&pve);
    for (path, privilege, granted) in [
        (POOL, "VM.Allocate", true),
        ("/vms/101", "VM.Allocate", false),
        ("/vms/100", "VM.Clone", false),
        ("/storage/pontoon-k8s", "Datastore.Allocate", true),
        ("/storage/local-lvm", "Datastore.Allocate", false),
        ("/storage/local-lvm", "Datastore.AllocateSpace", true),
        ("/sdn/zones/k8s/k8s", "SDN.Use", true),
        ("/sdn/zones/localnetwork/vmbr0", "SDN.Use", false),
        ("/nodes/pve1", "Sys.Audit", true),
        ("/nodes/pve1", "Sys.AccessNetwork", true),
    ] {
        assert_eq!(privileges(&pve, "capi", path).contains(privilege), granted, "{privilege} on {path}");
    }

    assert_has(&pve.changes_nothing(ONE), &["Nothing needs to change"]);
    pve.refuses("--subnet 203.0.113.0/24", &["was set up with --subnet 198.51.100.0/24"]);
}

#[test]
fn a_pair_shares_a_ca_a_peer_link_and_dhcp_and_shows_no_secret() {
    let pve = cluster(8, 3);
    let said =
        pve.setup(&format!("{ONE} {PAIR} --hosts pve2,pve3 --dhcp --metrics --admin-sources 192.0.2.64/28"));
    let commands = pve.take_commands().join("\n");
    let state = pve.state();
    for (vmid, host, dnsmasq, leases) in [
        (100, "pve2", "198.51.100.4", "198.51.100.192,198.51.100.223"),
        (101, "pve3", "198.51.100.5", "198.51.100.224,198.51.100.254"),
    ] {
        let (guest, software, config) =
            (&state.guests[&vmid], &state.containers[&vmid], pve.agent_config(vmid));
        assert_eq!((guest.host.as_str(), option(guest, "net3").as_str()), (host, "name=eth3,bridge=k8sp"));
        assert_eq!(option(guest, "net4"), format!("name=eth4,bridge=k8s,ip={dnsmasq}/24"));
        assert_has(&made_from(&pve, vmid), &["debian-12-standard_12.12-1"]);
        assert!(["keepalived", "conntrackd", "dnsmasq"].iter().all(|it| software.packages.contains_key(*it)));
        assert_eq!(config["group"]["name"], guest.config["hostname"]);
        assert_eq!(config["group"]["peerInterface"], "eth3");
        assert_eq!(config["metrics"]["listen"], format!("192.0.2.{}:9100", vmid - 89));
        assert_eq!(config["loadbalancer"]["adminSources"], json!(["192.0.2.64/28"]));
        let served = pve.container(vmid).read("/etc/dnsmasq.d/pontoon.conf");
        assert_has(
            &served,
            &[leases, "router,198.51.100.1\n", "mtu,1450", "dns-server,198.51.100.4,198.51.100.5"],
        );
        assert!(!served.contains("authoritative") && software.active_units.contains("dnsmasq"));
        assert_eq!((guest.config["memory"].as_str(), state.hosts[host].liberal), ("1024", true));
        assert_has(&pve.host(host).read("/etc/sysctl.d/31-pontoon-k8s.conf"), &["tcp_be_liberal = 1"]);
        assert!(pve.host(host).has("/sys/module/ip_vs") && !pve.host("pve1").has("/sys/module/ip_vs"));
    }
    assert_the_ccm_only_reads(&pve);
    assert!(privileges(&pve, "capi", POOL).contains("VM.Monitor"));
    pve.assert_credentials_work(&[100, 101]);

    let key_line = |file| pve.container(100).read(file).lines().nth(2).unwrap().to_owned();
    let keys = ["/var/lib/lbmanagerca/ca-key.pem", "/etc/lbmanager/lbctl-key.pem"].map(key_line);
    for secret in state.tokens.values().chain(&keys) {
        assert!(
            !said.contains(secret) && !commands.contains(secret),
            "a secret was printed, or was an argument"
        );
        let mut holders = 0;
        for (place, files) in pve.snapshot().files {
            for (path, (mode, _)) in
                files.iter().filter(|it| String::from_utf8_lossy(&it.1.1).contains(secret))
            {
                assert!(
                    *mode == 0o600 && !path.starts_with("/run"),
                    "{place}: {} has a secret",
                    path.display()
                );
                holders += 1;
            }
        }
        assert!(holders > 0);
    }
    assert_eq!(pve.host("pve1").shell("stat -c %a /root/pontoon/k8s"), "700\n");

    check_what_kubernetes_gets(&pve);
}

fn check_what_kubernetes_gets(pve: &Pve) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, pve.output("helm-values.yaml")).unwrap();
    let mut helm = Command::new("helm");
    helm.args(["template", "proxmox-ccm", "--kube-version=1.34.0"]).arg(in_checkout("chart"));
    let output = helm.arg("--values").arg(file.path()).output().expect("helm must be on the PATH");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let objects: Vec<Value> = serde_saphyr::from_multiple(str::from_utf8(&output.stdout).unwrap()).unwrap();
    let secret = objects.into_iter().find(|it| it["kind"] == "Secret").unwrap();
    let secret: k8s_openapi::api::core::v1::Secret = serde_json::from_value(secret).unwrap();
    let mounted: String =
        secret.data.unwrap().into_values().map(|it| String::from_utf8(it.0).unwrap()).collect();
    assert_has(
        &mounted,
        &["https://192.0.2.23:8006", "192.0.2.12", "pontoon-k8s-ccm@pve!ccm", "# --owner k8s"],
    );

    let proxmox = ["root_ca", "secret", "token", "url"];
    let agents = ["agents", "ca.crt", "tls.crt", "tls.key"];
    for (name, keys) in [("pontoon-proxmox", proxmox), ("pontoon-ccm", proxmox), ("pontoon-agents", agents)] {
        let secret = pve.secret(name);
        assert_eq!(secret["metadata"]["labels"], json!({"clusterctl.cluster.x-k8s.io/move": ""}));
        let found: BTreeSet<_> =
            secret["stringData"].as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(found, keys.into());
    }
    let (provider, agents) =
        (&pve.secret("pontoon-proxmox")["stringData"], &pve.secret("pontoon-agents")["stringData"]);
    assert_eq!(provider["url"], "https://192.0.2.21:8006,https://192.0.2.22:8006,https://192.0.2.23:8006");
    assert_eq!(provider["root_ca"], pve.host("pve1").read("/etc/pve/pve-root-ca.pem"));
    assert_eq!(agents["agents"], "192.0.2.11:9999,192.0.2.12:9999");
    assert_has(agents["tls.crt"].as_str().unwrap(), &["# --admin"]);

    // In a container without a network, where the provider reads the Secrets and gets as far as connecting.
    pve.container(100).write("/root/secrets.yaml", pve.output("secrets.yaml"));
    let doctor =
        pve.container(100).run(&[&format!("{REAL}/pontoon-capi"), "doctor", "-f", "secrets.yaml"], b"");
    assert_has(&(doctor.stdout + &doctor.stderr), &["192.0.2.21:8006", "nreachable"]);

    // What is in the shell's file is in clusterctl's too, and the latter is all that the default template needs.
    let mut config: BTreeMap<String, Value> = serde_saphyr::from_str(&pve.output("clusterctl.yaml")).unwrap();
    assert_eq!(config.remove("providers").unwrap()[0]["name"], "pontoon");
    let exported = pve.host("pve1").shell("env -i sh -c '. pontoon/k8s/clusterctl.env; env -u PWD'");
    for (name, value) in exported.lines().map(|line| line.split_once('=').unwrap()) {
        assert_eq!(config[name], value);
    }
    let mut variables: Vec<_> =
        config.iter().map(|(name, it)| (name.as_str(), it.as_str().unwrap())).collect();
    variables.push(("CLUSTER_NAME", "prod"));
    let manifests = pontoon_lab::clusterctl::generate("", &variables).unwrap();
    assert_has(&manifests, &["198.51.100.64-198.51.100.191", "198.51.100.4", "198.51.100.5", "pontoon-k8s"]);
}

#[test]
fn flat_with_a_peer_bridge_leaves_sdn_alone_even_with_pending_changes() {
    let pve = cluster(8, 2);
    pve.admin("pvesh create /cluster/sdn/zones --zone theirs --type simple");
    let sdn = pve.state().cluster.sdn;
    for host in ["pve1", "pve2"] {
        pve.host(host).shell("ip link add vmbr9 up type bridge");
    }
    let said = pve.setup(&format!("{FLAT_PAIR} --peer-bridge vmbr9"));
    assert_has(&said, &["bridge vmbr0, 192.0.2.0/24, MTU 1500"]);
    let state = pve.state();
    assert_eq!((&state.sdn, &state.running_sdn), (&sdn, &[].into()));
    assert!(!state.guests[&101].config.contains_key("net1"));
    assert_eq!(pve.agent_config(101)["loadbalancer"]["mode"], "flat");
    assert_eq!(pve.agent_config(101)["group"]["members"][1]["fixed"], "192.0.2.14/24");
    assert!(privileges(&pve, "capi", "/sdn/zones/localnetwork/vmbr0").contains("SDN.Use"));
    assert!(!privileges(&pve, "ccm", POOL).contains("VM.Monitor"));

    // After an upgrade of Proxmox, the roles get what only the new version has.
    pve.simulator.edit_options(|options| options.version = Version::V9);
    pve.setup("");
    assert!(privileges(&pve, "ccm", POOL).contains("VM.GuestAgent.Audit"));
}

#[test]
fn a_later_run_upgrades_renews_and_replaces_and_keeps_what_was_edited() {
    let pve = cluster(9, 3);
    pve.setup(&format!("{ONE} {PAIR}"));
    let (ca, values) = (pve.container(101).read("/etc/lbmanager/ca.pem"), pve.output("helm-values.yaml"));
    let entries = "entries:\n  - {name: apiserver, addresses: [192.0.2.10], ports: [{port: 6443, targets: [198.51.100.11]}]}\n";
    let config = pve.container(101).read("/etc/lbmanager/lbmanager.yaml");
    pve.container(101).write("/etc/lbmanager/lbmanager.yaml", config + entries);
    pve.admin("pct destroy 100 --force 1");
    let node = pve.simulator.add_guest(node_on(100, "k8s"));
    pve.simulator.move_guest(101, "pve3");
    // Beside an older package, as in a dist/ that was built twice.
    pve.copy_dist("pve1", &dist("99.0.0"));
    pve.host("pve1").write("/root/dist/pontoon-agent_0.0.9_amd64.deb", "old");
    pve.setup("");
    assert_eq!(pve.state().guests[&100], node);
    assert_eq!(pve.agent_config(102)["group"]["name"], "k8s-lb1");
    assert_eq!(pve.agent_config(102)["entries"][0]["name"], "apiserver");
    assert_eq!(pve.container(102).read("/etc/lbmanager/ca.pem"), ca);
    assert_eq!(pve.state().containers[&101].packages["pontoon-agent"], "99.0.0");
    assert!(pve.host("pve3").has("/etc/modules-load.d/pontoon-k8s.conf"));
    assert_eq!(pve.output("helm-values.yaml"), values);

    // A certificate near its end, a deleted token, an edited file and an older package.
    let mut record: Value = serde_json::from_str(&pve.host("pve1").read(RECORD)).unwrap();
    record["certificates"]["capi"]["expires"] = (jiff::Timestamp::now().as_second() + 3600).into();
    pve.host("pve1").write(RECORD, record.to_string());
    pve.admin("pveum user token remove pontoon-k8s-ccm@pve ccm");
    pve.host("pve1").write("/root/pontoon/k8s/clusterctl.env", "mine");
    pve.copy_dist("pve1", &dist("0.0.1"));
    let said = pve.setup("");
    assert_has(&said, &["issue the certificate k8s-capi", "clusterctl.env is not as it was written"]);
    assert!(!said.contains("certificate k8s-ccm") && !said.contains("install pontoon-agent"), "{said}");
    assert_eq!(pve.output("clusterctl.env"), "mine");
    pve.assert_credentials_work(&[101, 102]);
}

#[test]
fn a_host_whose_tools_refuse_debian_13_gets_debian_12() {
    let pve = cluster(9, 2);
    for host in ["pve1", "pve2"] {
        pve.simulator.edit_host(host, |host| host.container_tools = [6, 0, 9]);
    }
    let newer = "local:vztmpl/debian-13-standard_13.6-1_amd64.tar.zst";
    pve.simulator.add_volume("pve1", newer, 1 << 20);
    pve.refuses(&format!("{ONE} --os-template {newer}"), &["upgrade its pve-container to 6.0.10"]);
    pve.setup(ONE);
    assert_has(&made_from(&pve, 100), &["debian-12-standard_12.12-1"]);
}

#[test]
fn a_custom_certificate_needs_its_names() {
    let pve = cluster(9, 1);
    let host = pve.host("pve1");
    host.write("/etc/pve/nodes/pve1/pveproxy-ssl.pem", "from ACME");
    pve.refuses(ONE, &["pve1 has a custom or ACME certificate", "--proxmox-url"]);

    pve.setup(&format!("{ONE} --proxmox-url https://pve1.example.com:8006"));
    let provider = &pve.secret("pontoon-proxmox")["stringData"];
    assert_eq!(
        (&provider["url"], &provider["root_ca"]),
        (&json!("https://pve1.example.com:8006"), &Value::Null)
    );
    assert_eq!(pve.helm_values()["proxmox"]["caCert"], "");
}
