//! What the installer leaves in its containers, run by real agents on a real IPVS kernel.

use std::sync::Arc;

use anyhow::Result;
use pontoon_e2e::wait_for;
use pontoon_lab::{Lab, Options, binary, plan};
use tokio::runtime::Handle;

use crate::hosts::machine::{self, REAL};
use crate::hosts::{Pve, Reply};
use crate::support::*;

const FOLDERS: &str = "/etc/lbmanager /var/lib/lbmanager /var/lib/lbmanagerca";

/// Gives the lab's container the stand-in's files, checks them there, and starts its agent. One that runs
/// gets only the config.
async fn check_and_start(lab: &Lab, pve: &Pve, vmid: u32) -> Result<Reply> {
    let agent = lab.agent(u16::try_from(vmid - 99)?);
    if agent.is_running() {
        let config = pve.container(vmid).read(AGENT_CONFIG);
        agent.command("tee").arg(AGENT_CONFIG).stdin(config).run().await?;
        agent.command(binary("lbagent")).arg("check").run().await?;
        return Ok(Reply::default());
    }
    let archive = pve.container(vmid).shell(&format!("mkdir -p {FOLDERS}; tar -cPz {FOLDERS} | base64"));
    let unpack = format!("mkdir -p {FOLDERS}; find {FOLDERS} -mindepth 1 -delete; base64 -d | tar -xPzm");
    agent.command("sh").args(["-ec", &unpack]).stdin(archive).run().await?;
    agent.command(binary("lbagent")).arg("check").run().await?;
    agent.start().await?;
    Ok(Reply::default())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pair_carries_traffic_and_accepts_the_certificates_that_were_written() -> Result<()> {
    let lab =
        Arc::new(Lab::start(Options { agents: 2, nodes: 1, peer_link: true, ..Options::bare() }).await?);
    let pve = cluster(9, 2);
    let (shared, runtime) = (lab.clone(), Handle::current());
    let _ = pve.real_agents.set(Box::new(move |pve, vmid, argv| match argv {
        ["lbagent", "check"] => Some(runtime.block_on(check_and_start(&shared, pve, vmid)).unwrap()),
        ["systemctl", "restart", "lbagent"] => {
            runtime.block_on(shared.agent(u16::try_from(vmid - 99).unwrap()).restart()).unwrap();
            Some(Reply::default())
        }
        ["lbctl", rest @ ..] => {
            let (container, lbctl) = (pve.container(vmid), format!("{REAL}/lbctl"));
            let run = || machine::run(&[&[lbctl.as_str()], rest].concat(), b"", |_| ());
            Some(shared.client().enter(|| container.enter_files(run)).unwrap())
        }
        _ => None,
    }));
    let [first, last] = plan::POOL;
    pve.setup(&format!(
        "--egress {} --router {} --management {},{} --range {first}-{last} --subnet {} --no-probe",
        plan::EGRESS.cidrs()[0],
        plan::ROUTER.v4(),
        plan::management(1).v4(),
        plan::management(2).v4(),
        plan::VNET.v4,
    ));

    let (cluster, provider) =
        (pve.helm_values()["lbmanager"]["tls"].clone(), pve.secret("pontoon-agents")["stringData"].clone());
    let lbctl = |[cert, key, ca]: [&serde_json::Value; 3], args: &str| {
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

    let vip: serde_json::Value = serde_json::from_str(&lbctl(admin, "get web -o json").stdout)?;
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
    assert_has(&pve.setup(""), &["restart the agent in k8s-lb1", "restart the agent in k8s-lb2"]);
    held.ping().await?;

    pve.refuses("--remove", &["still serves lbctl/web"]);
    Ok(())
}
