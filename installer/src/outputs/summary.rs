//! What an installation consists of, and what to do next.

use std::path::Path;

use anyhow::Result;

use crate::agent::node_mtu;
use crate::command::quoted;
use crate::containers::Container;
use crate::installation::Installation;
use crate::report::{listed, say};

pub fn summary(installation: &Installation, containers: &[Container], version: &str) -> Result<()> {
    let (settings, mut rows) = (&installation.settings, Vec::new());
    for (container, address) in containers.iter().zip(&settings.management) {
        rows.push((
            container.name.as_str(),
            format!("container {} on {}, {address}", container.id(), container.host.name),
        ));
    }
    rows.push(("Services", format!("{}, egress {}", settings.range, settings.egress.addr())));
    let mtu = containers.first().map(|first| node_mtu(installation, first)).transpose()?.flatten();
    rows.push((
        "Nodes",
        format!("bridge {}, {}, MTU {}", settings.node_bridge(), settings.node_network, listed(mtu)),
    ));
    rows.push(("", format!("gateway {}, DNS {}", settings.gateway(), listed(settings.node_dns()))));
    if !settings.flat {
        let [by_hand, provider, dhcp] = settings.node_ranges().map(|(first, last)| format!("{first}-{last}"));
        rows.push(("", format!("{by_hand} by hand, {provider} for Cluster API")));
        rows.extend(settings.dhcp.then(|| ("", format!("{dhcp} by DHCP"))));
    }
    say(format!("\n{} is ready.\n", settings.name));
    let width = rows.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    rows.iter().for_each(|(label, text)| say(format!("  {label:<width$}  {text}")));

    let folder = settings.text("output");
    let source = quoted([format!("root@{}:{folder}", installation.cluster.local.address).as_str()])?;
    let copy = quoted([Path::new(folder).file_name().unwrap_or_default().to_string_lossy().as_ref()])?;
    say(format!(
        "\nNext, fetch the files to where you have kubectl. They hold secrets.\n  scp -rp {source} ."
    ));
    if installation.previous.as_ref().is_some_and(|previous| previous.management != settings.management) {
        say(
            "\nThe agents' addresses have changed, so give each cluster the new secrets.yaml or helm-values.yaml.",
        );
    }
    say(format!(
        "
For Cluster API:
  clusterctl init --config {copy}/clusterctl.yaml --infrastructure pontoon --wait-providers
  kubectl apply --server-side -f {copy}/secrets.yaml
  clusterctl generate cluster prod --config {copy}/clusterctl.yaml | kubectl apply -f -

For a cluster that you build yourself:
  helm install proxmox-ccm dist/pontoon-ccm-{version}.tgz -n kube-system -f {copy}/helm-values.yaml"
    ));
    if !settings.flat {
        say(format!("\nSSH to a node:\n  ssh -F {copy}/ssh_config USER@NODE-ADDRESS"));
    }
    Ok(())
}
