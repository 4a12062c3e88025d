//! What the doctors find in agents, Nodes and clusters.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use pontoon_e2e::{ApiProxy, read};
use pontoon_lab::tokens::{self, POOL};
use pontoon_lab::{Lab, binary};
use pontoon_proxmox::access::Controller;
use pontoon_simulator::{Grant, GuestSpec, Version};
use serde_json::json;

use super::apply;
use crate::doctor_provider::cluster;
use crate::support::{Diagnosis, Proxmox, TOKEN, manifest, program, secret, with_file};

pub async fn agents_and_certificates_are_judged(lab: &Lab) -> Result<()> {
    let ccm = lab.ccm();
    let doctor = async |name: &str, flags: &[&str], file: PathBuf| {
        let output = ccm
            .host()
            .command(binary(name))
            .args(["doctor", "-ojson"])
            .args(flags)
            .arg(file)
            .output()
            .await?;
        anyhow::Ok(Diagnosis::read(output.status.code(), &output.stdout))
    };
    let kubeconfig = format!("--kubeconfig={}", lab.dir().join("ccm/kubeconfig").display());
    let of_ccm = async || doctor("pontoon-ccm", &[&kubeconfig, "--cloud-config"], ccm.config_path()).await;
    let provider_token = lab.proxmox().add_token(TOKEN, &tokens::grants(Controller::Provider, Version::V9));
    let of_provider = async |files: [PathBuf; 3], pool: &str| {
        let [cert, key, ca] = files.map(|file| std::fs::read_to_string(file).unwrap());
        let access =
            json!({"agents": lab.agent(1).endpoint(), "tls.crt": cert, "tls.key": key, "ca.crt": ca});
        let agents = json!({"kind": "Secret", "metadata": {"name": "agents"}, "stringData": access});
        let [cluster, machines] =
            cluster(json!({"loadBalancer": {"credentialsRef": {"name": "agents"}, "pool": pool}}), json!({}));
        let proxmox = secret("pontoon-proxmox", lab.proxmox(), &provider_token);
        let file = lab.dir().join("doctor.yaml");
        std::fs::write(&file, manifest(&[agents, proxmox, cluster, machines]))?;
        doctor("pontoon-capi", &["-f"], file).await
    };
    let issued = lab.dir().join("issued");
    lab.lbctl(["cert", "issue", "prod", "--owner=prod", "--dir"]).arg(&issued).run().await?;
    let scoped = ["prod.pem", "prod-key.pem", "ca.pem"].map(|name| issued.join(name));
    let stored = async || {
        let list = |what: &'static [&'static str]| lab.lbctl(what).arg("-ojson").run();
        tokio::try_join!(list(&["list"]), list(&["cert", "list"]))
    };

    let before = stored().await?;
    of_ccm()
        .await?
        .has(&["ok agents", "lb1"])
        .has(&["ok certificate"])
        .has(&["ok kubelet"])
        .has_no("failed")
        .has_no("warning agents");
    of_provider(lab.client_files(), "").await?.has(&["ok agents"]).has_no("failed");
    of_provider(lab.client_files(), "blue").await?.has(&["failed pools", "no pool blue"]);
    of_provider(scoped.clone(), "").await?.has(&["failed certificate", "--admin"]);
    assert_eq!(stored().await?, before);

    ccm.configure(json!({"lbmanager": {"cert_file": scoped[0], "key_file": scoped[1]}}))?;
    of_ccm().await?.has(&["ok agents"]).has_no("failed").has_no("warning pools");
    lab.lbctl(["owner", "revoke", "prod", "--force"]).run().await?;
    of_ccm().await?.has(&["failed agents", "revoked"]);
    lab.agent(1).kill().await?;
    of_ccm().await?.has(&["failed agents", "cannot reach"]);
    Ok(())
}

/// A kubeconfig for a proxy on loopback, which notes every request's method. It has the rights of the provider's
/// pod, and of the CCM's only the one to list Nodes.
async fn watched_kubeconfig(lab: &Lab, pve: &Proxmox) -> Result<(PathBuf, Arc<Mutex<Vec<String>>>)> {
    let kubectl = |line: &str| lab.kubernetes().kubectl(line.split(' '));
    kubectl("apply -f-").stdin(read("capi/rbac.yaml")).run().await?;
    kubectl("create clusterrole nodes --verb=list --resource=nodes").run().await?;
    for role in ["pontoon-capi", "nodes"] {
        kubectl(&format!("create clusterrolebinding pod-{role} --clusterrole={role} --user=pod"))
            .run()
            .await?;
    }
    let mut access = lab.kubernetes().config();
    access.auth_info.impersonate = Some("pod".into());
    let methods = Arc::<Mutex<Vec<String>>>::default();
    let noted = methods.clone();
    let proxy =
        ApiProxy::open(access.try_into()?, move |head| noted.lock().unwrap().push(head.method.to_string()));
    Ok((pve.write("kubeconfig", proxy.await?.kubeconfig()), methods))
}

pub async fn nodes_and_clusters_are_only_read(lab: &Lab) -> Result<()> {
    let options = pontoon_simulator::Options { version: Version::V8, ..Default::default() };
    let pve = Proxmox::for_provider(options).await;
    pve.add_guest(GuestSpec::template(9000, "debian").unset("net0").pool(POOL));
    pve.add_guest(GuestSpec::vm(101, "node1").set("net0", "virtio,bridge=k8s").pool(POOL));
    pve.add_guest(GuestSpec::vm(102, "hidden"));
    let node = |name: &str, spec| json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": spec});
    let waiting = json!([{"key": "node.cloudprovider.kubernetes.io/uninitialized", "effect": "NoSchedule"}]);
    let nodes = [
        node("plain", json!({})),
        node("k3s", json!({"providerID": "k3s://k3s"})),
        node("hidden", json!({"providerID": "proxmox://lab/102", "taints": waiting})),
        node("gone", json!({"providerID": "proxmox://lab/103", "taints": waiting})),
    ];
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "team"}});
    let reader = pve.add_token("ccm@pve!test", &tokens::grants(Controller::Ccm, Version::V8));
    pve.grant(&reader.id, Grant::new("/sdn", ["SDN.Audit"]));
    let secrets = [pve.secret("pontoon-proxmox"), secret("reader", &pve, &reader)];
    let resources =
        cluster(json!({"cloudControllerManager": {"credentialsRef": {"name": "reader"}}}), json!({}));
    apply(lab, "team", &[&[namespace][..], &nodes, &secrets, &resources].concat()).await?;

    let (kubeconfig, methods) = watched_kubeconfig(lab, &pve).await?;
    let doctor = |name, line| with_file(program(name, line), "--kubeconfig", &kubeconfig);
    pve.doctor(&mut with_file(
        doctor("pontoon-ccm", "doctor"),
        "--cloud-config",
        &pve.cloud_config(json!({"token_id": reader.id, "token_secret": reader.secret})),
    ))
    .await
    .has(&["failed kubelet", "the kubelets of plain run without --cloud-provider=external"])
    .has(&["warning kubelet", "has taken k3s"])
    .has(&["warning nodes", "initialised: gone, hidden"])
    .has(&["warning nodes", "103 of gone is gone"])
    .has(&["failed privileges", "VM.Audit on /vms/102", "pveum acl modify /vms/102"])
    .has(&["warning mtu", "VM 101 has the MTU 1500 and k8s only 1450"]);
    let healthy = pve.doctor(&mut doctor("pontoon-capi", "doctor -n team")).await;
    healthy
        .has(&["ok template", "9000"])
        .has(&["ok token", "ccm@pve!test"])
        .has_no("failed")
        .has_no("warning privileges");
    pve.doctor(&mut doctor("pontoon-capi", "doctor -n team test"))
        .await
        .has(&["failed kubernetes", "no PVECluster test"]);
    pve.doctor(&mut doctor("pontoon-capi", "doctor -n kube-public"))
        .await
        .has(&["failed credentials", "no Secret pontoon-proxmox"]);
    let methods = methods.lock().unwrap();
    ensure!(methods.len() >= 5 && methods.iter().all(|method| method == "GET"), "{methods:?}");
    Ok(())
}
