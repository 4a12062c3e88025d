//! A new pair: its test traffic, its credentials and its report.

use anyhow::Result;
use pontoon_e2e::wait_for;
use pontoon_lab::{Options, plan};
use serde_json::Value;

use super::{REPORT, on_vnet, two_hosts};
use crate::hosts::Pve;
use crate::support::*;

/// Puts secrets wherever the report looks, and returns them with the installation's own.
fn plant_secrets(pve: &Pve) -> Vec<String> {
    let container = pve.container(100);
    let keys = container.shell("cat /etc/lbmanager/*key.pem /var/lib/lbmanagerca/ca-key.pem");
    let record: Value = serde_json::from_str(&pve.host("pve1").read(RECORD)).unwrap();
    let issued = record["certificates"].as_object().unwrap().values().map(|it| &it["key"]);
    let recorded =
        record["tokens"].as_object().unwrap().values().chain(issued).map(|it| it.as_str().unwrap());
    let log = format!("{keys}{}\nnear planted-password\n", Vec::from_iter(recorded).join("\n"));
    container.write("/root/log", format!("the log begins\n{log}"));
    container.shell(
        "printf '#!/bin/sh\\ncat /root/log' >/usr/local/sbin/journalctl; chmod +x /usr/local/sbin/journalctl",
    );
    let bgp = format!(
        "bgp: {{asn: 64513, peers: [{{address: {}, asn: 64512, password: planted-password}}]}}",
        plan::ROUTER.v4()
    );
    container.write(AGENT_CONFIG, format!("{}{bgp}\n# planted-comment\n", container.read(AGENT_CONFIG)));
    pve.simulator
        .edit_guest(100, |guest| guest.config.get_mut("description").unwrap().push_str("\nplanted-note"));
    log.lines()
        .filter(|line| line.len() > 20 && !line.starts_with('-'))
        .chain(["planted"])
        .map(Into::into)
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pair_proves_its_paths_accepts_its_certificates_and_reports_no_secret() -> Result<()> {
    let (lab, pve) = two_hosts(Options::bare()).await?;
    let said = pve.setup(&on_vnet(2));
    assert_has(
        &said,
        &[
            "ok       between pve1 and pve2 over the VNet: packets of 1450 bytes pass",
            "ok       through a VIP and back",
            &format!(
                "ok       out through the gateway: packets of 1450 bytes leave from {}",
                plan::EGRESS.v4()
            ),
            "ok       through a failover",
        ],
    );
    pve.assert_tidy(&[]);

    let (cluster, provider) =
        (pve.helm_values()["lbmanager"]["tls"].clone(), pve.secret("pontoon-agents")["stringData"].clone());
    let lbctl = |[cert, key, ca]: [&Value; 3], args: &str| {
        for (name, text) in [("cert", cert), ("key", key), ("ca", ca)] {
            pve.container(100).write(&format!("/root/{name}.pem"), text.as_str().unwrap());
        }
        let agents = provider["agents"].as_str().unwrap();
        let files = "--cert cert.pem --key key.pem --ca ca.pem";
        pve.run("pve1", &format!("pct exec 100 -- lbctl {args} --addr {agents} {files}"))
    };
    let scoped = [&cluster["cert"], &cluster["key"], &cluster["caCert"]];
    let admin = [&provider["tls.crt"], &provider["tls.key"], &provider["ca.crt"]];
    let node = lab.node(1);
    lbctl(admin, &format!("create web --port 80 --target {}", node.address())).succeeded();
    assert!(!lbctl(scoped, "list").succeeded().contains("web"));
    assert_has(&lbctl(admin, "cert list").succeeded(), &["k8s-capi", "owner k8s"]);

    let vip: Value = serde_json::from_str(&lbctl(admin, "get web -o json").stdout)?;
    let vip: std::net::IpAddr = vip["addresses"][0].as_str().unwrap().parse()?;
    let answer = wait_for("an answer from the VIP", async || lab.client().fetch((vip, 80), "/").await).await;
    assert_eq!(answer.trim(), format!("node1 {}", plan::CLIENT.v4()));

    // The way of ssh_config, from the active agent and from the standby.
    for agent in lab.agents() {
        let request = format!(
            "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | socat -t 5 - TCP:{}:80,connect-timeout=5",
            node.address()
        );
        let answer =
            wait_for("the node", async || agent.in_lb("sh").args(["-c", &request]).run().await).await;
        assert_has(&answer, &["node1"]);
    }

    // A pair without a peer link gets one under traffic.
    for vmid in [100, 101] {
        pve.strip_peer_link(vmid);
        pve.container(vmid).shell("lbagent check; systemctl restart lbagent");
    }
    wait_for("a healthy pair", async || {
        let status = lbctl(admin, "status");
        anyhow::ensure!(status.status == 0, "{}{}", status.stdout, status.stderr);
        Ok(())
    })
    .await;
    let mut held = wait_for("a connection", async || lab.client().hold((vip, 80)).await).await;
    assert_has(
        &pve.setup("--no-traffic-test"),
        &["restart the agent in k8s-lb1", "restart the agent in k8s-lb2"],
    );
    held.ping().await?;

    pve.refuses("--remove", &["still serves lbctl/web"]);

    let (secrets, active) = (plant_secrets(&pve), pve.active_agent());
    let said = pve.setup("--check");
    assert!(said.matches("  ok  ").count() == 3 && said.contains(REPORT), "{said}");
    assert_eq!(pve.active_agent(), active);
    held.ping().await?;
    pve.assert_tidy(&["web"]);
    let report = pve.host("pve1").read(REPORT);
    assert_has(
        &report,
        &["through a VIP", "== Host pve2", "net1: ", "k8s-lb2", "web", "the log begins", "asn: 64512"],
    );
    assert!(secrets.len() > 10);
    for secret in secrets {
        assert!(!report.contains(&secret), "the report holds {secret}");
    }
    Ok(())
}
