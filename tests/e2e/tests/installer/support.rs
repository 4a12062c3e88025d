//! The release files, and what the tests ask of every run.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use pontoon_e2e::in_checkout;
use pontoon_simulator::{Guest, GuestSpec, Params};
use regex::Regex;
use serde_json::Value;

use crate::hosts::machine::{self, Files};
use crate::hosts::{Pve, Reply, Snapshot, State};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const ONE: &str = "--no-probe --egress 192.0.2.10 --management 192.0.2.11 --range 192.0.2.100-192.0.2.149 --subnet 198.51.100.0/24";
/// An option that is given again replaces the first.
pub const PAIR: &str = "--management 192.0.2.11,192.0.2.12";
pub const SECOND: &str = "--name staging --no-probe --egress 192.0.2.30 --management 192.0.2.31 \
                          --range 192.0.2.150-192.0.2.199 --subnet 203.0.113.0/24";
pub const FLAT_PAIR: &str = "--no-probe --flat --egress 192.0.2.10 --management 192.0.2.11,192.0.2.12 \
                             --fixed 192.0.2.13,192.0.2.14 --range 192.0.2.100-192.0.2.149";
pub const AGENT_CONFIG: &str = "/etc/lbmanager/lbmanager.yaml";
pub const DATACENTER_FIREWALL: &str = "/etc/pve/firewall/cluster.fw";
const INSTALLER: &str = "/root/dist/setup-proxmox";
pub const RECORD: &str = "/etc/pve/priv/pontoon/k8s.json";

/// What `scripts/package` would leave in dist/ beside the installer, with an empty package.
pub fn dist(version: &str) -> Files {
    const SCRIPT: &str = r#"
        mkdir -p -m 755 deb/DEBIAN dist
        printf 'Package: pontoon-agent\nVersion: %s\nArchitecture: amd64\nMaintainer: test\nDescription: test\n' "$2" >deb/DEBIAN/control
        dpkg-deb -Znone --build deb "dist/pontoon-agent_$2_amd64.deb"
        install "$1/scripts/installLB.sh" dist
        printf 'providers:\n  - {name: pontoon, type: InfrastructureProvider, url: "%s"}\n' \
          "https://example.com/v$2/infrastructure-components.yaml" >dist/clusterctl.yaml
        cd dist && sha256sum -- * >../sums && mv ../sums SHA256SUMS"#;
    let folder = tempfile::tempdir().unwrap();
    let mut build = Command::new("sh");
    let output = build
        .args(["-ec", SCRIPT, "sh"])
        .arg(in_checkout(""))
        .arg(version)
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    machine::files_under(&folder.path().join("dist"))
}

/// A cluster whose first host has dist/.
pub fn cluster(major: u8, hosts: usize) -> Arc<Pve> {
    static DIST: LazyLock<Files> = LazyLock::new(|| dist(VERSION));
    let pve = Pve::new(major, hosts);
    pve.copy_dist("pve1", &DIST);
    pve
}

pub fn params<const N: usize>(pairs: [(&str, &str); N]) -> Params {
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
}

pub fn node_on(vmid: u32, bridge: &str) -> GuestSpec {
    GuestSpec::vm(vmid, "node").set("net0", format!("virtio,bridge={bridge}"))
}

/// An option as it was given, without the MAC address that Proxmox adds to a network device.
pub fn option(guest: &Guest, key: &str) -> String {
    guest.config[key].split(",hwaddr=").next().unwrap().into()
}

/// As text, without what differs between two installations that are alike: marks, secrets, MAC addresses and times.
pub fn without_chance(state: &State) -> String {
    static CHANCE: LazyLock<Regex> = LazyLock::new(|| {
        let forms =
            r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}|BC:24:11(:\w\w){3}|started_at: .*";
        Regex::new(forms).unwrap()
    });
    CHANCE.replace_all(&format!("{state:#?}"), "*").into()
}

#[track_caller]
pub fn assert_has(text: &str, wanted: &[&str]) {
    for it in wanted {
        assert!(text.contains(it), "{it:?} is not in:\n{text}");
    }
}

#[track_caller]
pub fn assert_same(actual: &Snapshot, expected: &Snapshot) {
    assert_eq!(actual.state, expected.state);
    let all = |snapshot: &Snapshot| -> BTreeSet<_> {
        let files = snapshot.files.iter().flat_map(|(place, files)| files.iter().map(move |it| (place, it)));
        files.map(|(place, (path, file))| (place.clone(), path.clone(), file.clone())).collect()
    };
    let differing: Vec<_> = (&all(actual) ^ &all(expected)).into_iter().map(|it| (it.0, it.1)).collect();
    assert_eq!(differing, [], "these files differ");
}

impl Snapshot {
    /// Without what a removal leaves until the next boot.
    pub fn lasting(mut self) -> Self {
        self.state.hosts.values_mut().for_each(|host| host.conntrack_max = 0);
        self.files.values_mut().for_each(|files| files.retain(|path, _| !path.starts_with("/sys")));
        self
    }
}

impl Pve {
    pub fn copy_dist(&self, host: &str, dist: &Files) {
        if !self.host(host).has(INSTALLER) {
            self.host(host).place_program("setup-proxmox", INSTALLER);
        }
        self.host(host).enter(|| {
            let old = std::fs::read_dir("/root/dist").unwrap().map(|file| file.unwrap().path());
            old.filter(|path| path != INSTALLER).for_each(|path| std::fs::remove_file(path).unwrap());
            for (path, (mode, content)) in dist {
                machine::write(&format!("/root/dist{}", path.display()), content, *mode);
            }
        });
    }

    /// Puts Debian's cloud image and its checksums where the hosts can download them.
    pub fn publish_debian_image(&self) {
        const FOLDER: &str = "https://cloud.debian.org/images/cloud/trixie/latest";
        const FILE: &str = "debian-13-generic-amd64.qcow2";
        // A header that gives the disk's size.
        let image = [&b"QFI\xfb"[..], &[0; 20], &(3_u64 << 30).to_be_bytes()].concat();
        let sum = self.host("pve1").run(&["/usr/bin/sha512sum"], &image).succeeded();
        self.simulator.publish(&format!("{FOLDER}/SHA512SUMS"), sum.replace('-', FILE));
        self.simulator.publish(&format!("{FOLDER}/{FILE}"), image);
    }

    /// A faked agent carries no traffic.
    pub fn try_setup(&self, args: &str) -> Reply {
        let untested = if self.real_agents.get().is_none() { "--no-traffic-test" } else { "" };
        self.run("pve1", &format!("dist/setup-proxmox {untested} {args}"))
    }

    #[track_caller]
    pub fn setup(&self, args: &str) -> String {
        self.try_setup(args).succeeded()
    }

    /// The run must fail with these words, and change nothing.
    #[track_caller]
    pub fn refuses(&self, args: &str, words: &[&str]) {
        let before = self.snapshot();
        let reply = self.try_setup(args);
        assert!(matches!(reply.status, 1 | 2) && !reply.stderr.contains("panicked"), "{args}: {reply:?}");
        assert_has(&reply.stderr, words);
        assert_same(&self.snapshot(), &before);
    }

    #[track_caller]
    pub fn changes_nothing(&self, args: &str) -> String {
        let before = self.snapshot();
        let said = self.setup(args);
        assert_same(&self.snapshot(), &before);
        said
    }

    pub fn admin(&self, line: &str) -> String {
        self.run("pve1", line).succeeded()
    }

    pub fn output(&self, name: &str) -> String {
        self.host("pve1").read(&format!("/root/pontoon/k8s/{name}"))
    }

    pub fn helm_values(&self) -> Value {
        serde_saphyr::from_str(&self.output("helm-values.yaml")).unwrap()
    }

    pub fn secret(&self, name: &str) -> Value {
        let all: Vec<Value> = serde_saphyr::from_multiple(&self.output("secrets.yaml")).unwrap();
        all.into_iter().find(|secret| secret["metadata"]["name"] == name).unwrap()
    }

    /// Leaves a container's config as it was written before every pair had a peer link.
    pub fn strip_peer_link(&self, vmid: u32) {
        self.container(vmid).shell(&format!("sed -i '/peerInterface\\|peerAddress/d' {AGENT_CONFIG}"));
    }

    pub fn agent_config(&self, vmid: u32) -> Value {
        serde_saphyr::from_str(&self.container(vmid).read(AGENT_CONFIG)).unwrap()
    }

    /// The files hold the tokens that Proxmox has, and the CA that every agent has.
    #[track_caller]
    pub fn assert_credentials_work(&self, vmids: &[u32]) {
        let token = |client: &str| self.state().tokens[&format!("pontoon-k8s-{client}@pve!{client}")].clone();
        let values = self.helm_values();
        assert_eq!(values["proxmox"]["apiToken"], token("ccm"));
        assert_eq!(self.secret("pontoon-ccm")["stringData"]["secret"], token("ccm"));
        assert_eq!(self.secret("pontoon-proxmox")["stringData"]["secret"], token("capi"));
        for vmid in vmids {
            let ca = self.container(*vmid).read("/etc/lbmanager/ca.pem");
            assert_eq!(values["lbmanager"]["tls"]["caCert"], ca);
            assert_eq!(self.secret("pontoon-agents")["stringData"]["ca.crt"], ca);
            assert!(self.state().containers[vmid].active_units.contains("lbagent"));
        }
    }
}
