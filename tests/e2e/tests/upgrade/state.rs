//! The fixture: all that the programs and their surroundings store.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kube::ResourceExt;
use pontoon_e2e::in_checkout;
use pontoon_lab::{Backup, Lab, resource};
use pontoon_simulator::GuestSpec;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::site::{CLUSTER, api_in, clients, lbctl};

/// Each with the folder of etcd's keys that holds it, where that is not `GROUP/PLURAL`.
const KINDS: [(&str, Option<&str>); 9] = [
    ("Namespace", Some("namespaces")),
    ("Node", Some("minions")),
    ("Service", Some("services/specs")),
    ("Secret", Some("secrets")),
    ("Cluster", None),
    ("Machine", None),
    ("ClusterResourceSet", None),
    ("PVECluster", None),
    ("PVEMachine", None),
];
/// The API server or the lab makes these anew.
const LEFT_OUT: [&str; 6] =
    ["default", "kube-public", "kube-node-lease", "kubernetes", "proxmox", "proxmox-reader"];

#[derive(Serialize, Deserialize)]
pub struct State {
    /// As the release's `lbctl list` showed them.
    pub balancers: Vec<Balancer>,
    pub vms: Vec<Vm>,
    /// By their keys in etcd.
    pub objects: BTreeMap<String, Value>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Balancer {
    name: String,
    owner: String,
    pub addresses: Vec<IpAddr>,
    /// Address, port and protocol.
    listeners: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Vm {
    pub vmid: u32,
    host: String,
    pub config: BTreeMap<String, String>,
    /// With their sizes.
    volumes: BTreeMap<String, u64>,
}

fn fixture(name: &str) -> PathBuf {
    in_checkout("tests/e2e/tests/upgrade/fixture").join(name)
}

impl State {
    pub async fn save(lab: &Lab) -> Result<()> {
        let balancers = balancers(&lbctl(lab, &["list"]).await?);
        let state = Self { balancers, vms: vms(lab), objects: objects(lab).await? };
        std::fs::write(fixture("state.json"), format!("{:#}\n", json!(state)))?;
        copy_files(&clients(lab), &fixture("clients"))?;
        for agent in lab.agents() {
            agent.stop().await?;
            copy_files(agent.etc(), &fixture(agent.name()))?;
            let Backup(store) = agent.backup_store().await?;
            tar(lab, "--create", agent.name(), &store).await?;
        }
        Ok(())
    }

    pub async fn restore(lab: &Lab) -> Result<Self> {
        let state: Self = serde_json::from_slice(&std::fs::read(fixture("state.json"))?)?;
        copy_files(&fixture("clients"), &clients(lab))?;
        for agent in lab.agents() {
            copy_files(&fixture(agent.name()), agent.etc())?;
            let store = lab.dir().join(format!("{}-store", agent.name()));
            std::fs::create_dir(&store)?;
            tar(lab, "--extract", agent.name(), &store).await?;
            agent.restore_store(&Backup(store)).await?;
        }
        for (key, object) in &state.objects {
            lab.kubernetes().restore(key, object).await?;
        }
        let proxmox = lab.proxmox();
        proxmox.guests().iter().for_each(|guest| proxmox.remove_guest(guest.vmid));
        for Vm { vmid, host, config, volumes } in &state.vms {
            volumes.iter().for_each(|(id, size)| proxmox.add_volume(host, id, *size));
            // The installer's run has put it into the pool.
            let vm = GuestSpec::vm(*vmid, &config["name"]).pool(pontoon_lab::tokens::POOL);
            proxmox.add_guest(vm.unset("scsi0").on(host).running());
            proxmox.edit_guest(*vmid, |guest| guest.config = config.clone());
        }
        Ok(state)
    }

    pub fn addresses(&self, balancer: &str) -> Result<Vec<IpAddr>> {
        let found = self.balancers.iter().find(|it| it.name == balancer);
        Ok(found.with_context(|| format!("the fixture has no {balancer}"))?.addresses.clone())
    }

    pub fn address(&self, balancer: &str) -> Result<IpAddr> {
        self.addresses(balancer)?.first().copied().context("it has no address")
    }

    pub fn object(&self, kind: &str, name: &str) -> Result<&Value> {
        let found = self.objects.values().find(|it| it["kind"] == kind && it["metadata"]["name"] == name);
        found.with_context(|| format!("the fixture has no {kind} {name}"))
    }

    pub fn endpoint(&self) -> Result<IpAddr> {
        let endpoint = &self.object("PVECluster", CLUSTER)?["spec"]["controlPlaneEndpoint"];
        Ok(serde_json::from_value(endpoint["host"].clone())?)
    }
}

pub fn balancers(listed: &Value) -> Vec<Balancer> {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let listener = |it: &Value| format!("{} {}/{}", text(&it["address"]), it["port"], text(&it["protocol"]));
    let balancer = |it: &Value| Balancer {
        name: text(&it["name"]),
        owner: text(&it["owner"]),
        addresses: items(&it["addresses"]).iter().flat_map(|address| text(address).parse()).collect(),
        listeners: items(&it["listeners"]).iter().map(listener).collect(),
    };
    items(listed).iter().map(balancer).collect()
}

/// Those that run.
pub fn vms(lab: &Lab) -> Vec<Vm> {
    let running = lab.proxmox().guests().into_iter().filter(|guest| guest.running);
    running
        .map(|guest| {
            let volumes = lab.proxmox().volumes().into_iter().filter(|it| it.owner == Some(guest.vmid));
            let volumes = volumes.map(|volume| (volume.id, volume.size_bytes)).collect();
            Vm { vmid: guest.vmid, host: guest.host, config: guest.config, volumes }
        })
        .collect()
}

async fn objects(lab: &Lab) -> Result<BTreeMap<String, Value>> {
    let mut objects = BTreeMap::new();
    for (kind, folder) in KINDS {
        let resource = resource(kind);
        let folder = folder.map_or_else(|| format!("{}/{}", resource.group, resource.plural), String::from);
        let listed = api_in(lab, kind, "").list(&Default::default()).await?;
        for mut object in listed.into_iter().filter(|object| !LEFT_OUT.contains(&&*object.name_any())) {
            let path: Vec<_> = object.namespace().into_iter().chain([object.name_any()]).collect();
            object.metadata.resource_version = None;
            let mut object = json!(object);
            pontoon_lab::merge(&mut object, &json!({"apiVersion": resource.api_version, "kind": kind}));
            objects.insert(format!("/registry/{folder}/{}", path.join("/")), object);
        }
    }
    Ok(objects)
}

fn copy_files(from: &Path, to: &Path) -> Result<()> {
    std::fs::create_dir_all(to)?;
    for file in from.read_dir()? {
        let file = file?;
        std::fs::copy(file.path(), to.join(file.file_name()))?;
    }
    Ok(())
}

/// Most of a store's file is zeros.
async fn tar(lab: &Lab, action: &str, agent: &str, store: &Path) -> Result<()> {
    let tar = lab.client().command("tar").args([action, "--gzip", "--file"]);
    tar.arg(fixture(&format!("{agent}-store.tar.gz")))
        .arg("--directory")
        .arg(store)
        .arg(".")
        .run()
        .await
        .map(drop)
}
