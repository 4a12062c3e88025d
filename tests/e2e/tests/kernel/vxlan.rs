//! A Proxmox host puts what reaches its VXLAN port on any VNet, so nothing from the nodes may get there.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use pontoon_e2e::wait_for;
use pontoon_lab::plan;
use serde_json::json;
use socket2::{Domain, Socket, Type};
use tokio::time::timeout;

use crate::support::{WEB, apply, lab};

const VXLAN: u16 = 4789;

#[tokio::test]
async fn a_node_reaches_no_vxlan_port_outside_by_itself_or_by_a_forged_request() -> Result<()> {
    let lab = lab().await?;
    let (node, host) = (lab.node(1), lab.client());
    let port = json!({"protocol": "UDP", "port": 80, "check": "none", "targets": [node.address()]});
    apply(&lab, vec![json!({"name": "echo", "addresses": [WEB.v4()], "ports": [port]})]).await?;

    for address in plan::CLIENT.addresses() {
        let from = if address.is_ipv4() { node.address() } else { node.address6() };
        let [closed, open] = [VXLAN, VXLAN + 1].map(|port| host.udp_socket((address, port)));
        let (closed, open, sender) = (closed?, open?, node.host().udp_socket((from, 0))?);
        if address.is_ipv4() {
            let forger = node.host().enter(|| Socket::new(Domain::IPV4, Type::DGRAM, None))??;
            forger.set_ip_transparent_v4(true)?;
            forger.bind(&SocketAddr::new(address, VXLAN).into())?;
            forger.send_to(b"who\n", &SocketAddr::new(WEB.v4(), 80).into())?;
        }
        wait_for("the next port to be reached", async || {
            for port in [VXLAN, VXLAN + 1] {
                sender.send_to(b"frame", (address, port)).await?;
            }
            Ok(timeout(Duration::from_secs(1), open.recv(&mut [0; 64])).await??)
        })
        .await;
        assert!(timeout(Duration::from_secs(1), closed.recv(&mut [0; 64])).await.is_err(), "{address}");
    }
    Ok(())
}
