//! Each path of the traffic test fails when it is broken, and the test takes nothing that is another's.

use anyhow::{Result, ensure};
use pontoon_e2e::wait_for;
use pontoon_lab::{Layout, Options, plan};
use tokio::runtime::Handle;

use super::joined::uplink;
use super::{REPORT, addresses, on_vnet, two_hosts};
use crate::hosts::Reply;
use crate::support::*;

const HOSTS: &str = "between pve1 and pve2 over the VNet";
const VIP: &str = "through a VIP and back";
const GATEWAY: &str = "out through the gateway";
const FAILOVER: &str = "through a failover";
/// Passes only the connections that begin from now on, as an agent would that had been sent none.
const FORGET_CONNECTIONS: &str = "table ip forget {
    set begun { type inet_service; flags dynamic; }
    chain inbound {
        type filter hook prerouting priority raw
        tcp dport 80 tcp flags syn add @begun { tcp sport }
        tcp dport 80 tcp sport != @begun drop
    }
}";

fn failed(said: &str) -> Vec<&str> {
    said.lines().filter_map(|line| line.strip_prefix("  FAILED   ")).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes: `scripts/test --slow` runs it"]
async fn each_broken_path_is_named_with_its_cause() -> Result<()> {
    let (lab, pve) = two_hosts(Options::bare()).await?;
    let [first, third] = [0x101, 0x103].map(|number| plan::OUTSIDE.address_pair(number).v4());
    let said = pve.setup(&format!("{} --range {first}-{third}", on_vnet(1)));
    assert!(said.matches("  ok  ").count() == 3 && !said.contains(FAILOVER), "{said}");
    let vip = pve.expose("web", lab.node(1).address(), "");
    let mut held = wait_for("a connection", async || lab.client().hold((vip, 80)).await).await;
    let breaks = |paths: &[&str], words: &[&str]| {
        assert_eq!(failed(&pve.fails("--check", words)), paths);
        assert_has(&pve.host("pve1").read(REPORT), words);
    };
    let port = async |host, bridge, setting| {
        lab.switch().ip(&format!("link set {} {setting}", uplink(host, bridge))).await
    };

    // A veth leaves four more bytes for a VLAN tag.
    port("pve2", "k8s", "mtu 1396").await?;
    breaks(&[HOSTS], &["more than 1400 bytes are lost", "between the hosts by 50"]);
    port("pve2", "k8s", "mtu 1500 nomaster").await?;
    breaks(&[HOSTS], &["no packet passes", "4789"]);
    port("pve2", "k8s", "master vnet").await?;
    pve.host("pve2").shell("ip link set k8s mtu 1400");
    breaks(&[HOSTS], &["k8s has the MTU 1450 on pve1, and 1400 on pve2"]);
    pve.host("pve2").shell("ip link set k8s mtu 1450");

    let set_agents_mtu = |mtu| {
        pve.container(100)
            .shell(&format!("sed -i 's/mtu: .*/mtu: {mtu}/' {AGENT_CONFIG}; systemctl reload lbagent"))
    };
    set_agents_mtu(1396);
    breaks(&[GATEWAY], &["more than 1400 bytes are lost", "`mtu` in lbmanager.yaml"]);
    set_agents_mtu(1450);
    port("pve1", "vmbr0", "mtu 1300").await?;
    breaks(&[VIP, GATEWAY], &["carries no full packets"]);
    port("pve1", "vmbr0", "mtu 1500").await?;
    port("pve1", "k8s", "nomaster").await?;
    breaks(&[HOSTS, VIP, GATEWAY], &["cannot connect to", "reach each other on vmbr0 and k8s"]);
    port("pve1", "k8s", "master vnet").await?;
    pve.assert_tidy(&["web"]);
    // Those tests were long enough for the agent to probe the client's address.
    assert!(!lab.agent(1).log().contains("answers for"), "{}", lab.agent(1).log());

    pve.container(100).shell("systemctl stop lbagent");
    breaks(&["the agents"], &["`lbctl delete` in k8s-lb1"]);
    pve.container(100).shell("systemctl start lbagent");

    pve.intercept(|pve, command, carry_out| {
        let reply = carry_out();
        if command.starts_with("100: lbctl create setup-proxmox/check ") {
            assert_eq!(pve.test_links(), 2);
            pve.kill_program();
        }
        reply
    });
    assert_eq!(pve.try_setup("--check").status, Reply::KILLED);
    pve.intercept(|_, _, carry_out| carry_out());
    wait_for("the links to end with the installer", async || {
        ensure!(pve.test_links() == 0);
        Ok(())
    })
    .await;
    assert_eq!(pve.load_balancers().len(), 3);
    assert!(!pve.fails("--remove", &["still serves lbctl/web"]).contains("check"));

    // One spare address is set in a stopped guest, and a host answers for another.
    pve.simulator.add_guest(node_on(200, "k8s").set("ipconfig0", "ip=198.51.100.6/24"));
    lab.node(2).host().ip("address add 198.51.100.7/24 dev eth0").await?;
    assert_has(&pve.setup(""), &["reached 198.51.100.8 by"]);
    pve.assert_tidy(&["web"]);
    pve.expose("last", lab.node(1).address(), "");
    assert_has(&pve.setup("--check"), &["skipped  through the agent: the test gets no address from --range"]);
    pve.host("pve1").shell("ip address add 198.51.100.8/24 dev k8s");
    assert_has(&pve.setup("--check"), &["skipped  every path: the test needs two free addresses"]);
    pve.assert_tidy(&["last", "web"]);
    held.ping().await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes: `scripts/test --slow` runs it"]
async fn a_flat_pair_that_loses_a_connection_fails_back_and_is_tested_again() -> Result<()> {
    let (lab, pve) = two_hosts(Options { layout: Layout::Flat, ..Options::bare() }).await?;
    let (agents, runtime, once) = (lab.agents(), Handle::current(), std::sync::Once::new());
    pve.intercept(move |_, command, carry_out| {
        if command.starts_with("100: lbctl failover") {
            once.call_once(|| {
                for agent in &agents {
                    runtime
                        .block_on(agent.in_lb("nft").args(["-f", "-"]).stdin(FORGET_CONNECTIONS).run())
                        .unwrap();
                }
            });
        }
        carry_out()
    });
    let [first, second] = [1, 2].map(|agent| Layout::Flat.fixed(agent).v4());
    let flat = format!("{} --flat --fixed {first},{second}", addresses(2));
    let said = pve.fails(
        &flat,
        &["k8s-lb2 has taken over, but an open connection was lost", "k8s-lb1 is active again"],
    );
    assert_eq!(failed(&said), [FAILOVER]);
    assert_eq!(pve.active_agent(), "k8s-lb1");
    pve.assert_tidy(&[]);

    for agent in lab.agents() {
        agent.in_lb("nft").args(["delete", "table", "ip", "forget"]).run().await?;
    }
    let said = pve.setup("");
    assert_has(&said, &[&format!("ok       {VIP}"), &format!("ok       {FAILOVER}")]);
    assert!(!said.contains(GATEWAY) && !said.contains(HOSTS), "{said}");
    assert!(!pve.setup("").contains(FAILOVER));
    pve.assert_tidy(&[]);
    Ok(())
}
