//! The commands of the guide to installing without a registry, with a real kubelet that can reach none.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use pontoon_e2e::{example, wait_for};
use pontoon_lab::Lab;
use serde_json::Value;

use crate::VERSION;
use crate::servers::Site;

const PAGE: &str = "docs/guides/no-registry.md";
/// The lab's nodes have no sshd. All that the guide asks of one is its containerd.
const SSH: &str = r#"ssh() { CONTAINERD_ADDRESS=$PWD/${1#root@}/containerd.sock sh -c "${*:2}"; }"#;

fn block(heading: &str, language: &str) -> String {
    example(PAGE, heading, language).replace("0.1.0", VERSION)
}

pub async fn follow_the_guide(lab: &Lab, assets: &Path, site: &Site, site_root: &Path) -> Result<()> {
    let run = async |script: &str| {
        let bash = lab.kubernetes().command("bash").env("NODES", lab.node(1).name());
        bash.args(["-euo", "pipefail", "-c", &format!("cd \"$0\"; {SSH}\n{script}")])
            .arg(lab.dir())
            .run()
            .await
    };
    let images = "ssh $NODES ctr -n k8s.io images list | grep -v ^sha256: | grep /pontoon-";
    for name in [format!("pontoon-{VERSION}.tar.gz"), "SHA256SUMS".into()].into_iter().chain(archives()) {
        std::fs::hard_link(assets.join(&name), lab.dir().join(&name))?;
    }
    std::fs::create_dir(lab.dir().join("k8s"))?;
    std::fs::copy(lab.chart_values().await?, lab.dir().join("k8s/helm-values.yaml"))?;

    boot_as_a_machine(lab, assets, site, site_root).await?;
    assert!(run(images).await?.contains(&format!("/pontoon-ccm:{VERSION}")));
    run("ssh $NODES 'ctr -n k8s.io images list -q | grep /pontoon- | xargs ctr -n k8s.io images remove'")
        .await?;

    for heading in ["Get the archives", "Import the images", "Install the CCM", "Install the provider"] {
        run(&block(heading, "sh")).await?;
    }
    lab.wait_for_nodes(true).await?;
    // It cannot become ready, since this cluster has no Cluster API.
    wait_for("the provider to start", async || {
        let pods = run("kubectl get pods --namespace=pontoon-system --output=json").await?;
        let container = &serde_json::from_str::<Value>(&pods)?["items"][0]["status"]["containerStatuses"][0];
        ensure!(container["state"]["running"].is_object(), "its container is {container}");
        Ok(())
    })
    .await;

    run(&block("Keep the images", "sh")).await?;
    assert_eq!(run(images).await?.matches("io.cri-containerd.pinned=pinned").count(), 2);
    Ok(())
}

fn archives() -> [String; 2] {
    ["ccm", "capi"].map(|program| format!("pontoon-{program}-{VERSION}.tar"))
}

/// Runs the lines that the guide adds to a machine's first boot.
async fn boot_as_a_machine(lab: &Lab, assets: &Path, site: &Site, site_root: &Path) -> Result<()> {
    let [ccm, _] = archives();
    std::fs::hard_link(assets.join(&ccm), site_root.join(&ccm))?;
    let added: Value = serde_saphyr::from_str(&block("Clusters that the provider makes", "yaml"))?;
    let lines = added["preKubeadmCommands"].as_array().context("the guide has no preKubeadmCommands")?;
    let script: Vec<_> = lines.iter().filter_map(Value::as_str).collect();
    // The node's own /var/tmp.
    let script = format!("mount -t tmpfs node /var/tmp\n{}", script.join("\n"));
    let socket = lab.dir().join(lab.node(1).name()).join("containerd.sock");
    site.visitor()
        .launching("sh")
        .env("CONTAINERD_ADDRESS", socket)
        .args(["-ec", &script])
        .run()
        .await
        .map(drop)
}
