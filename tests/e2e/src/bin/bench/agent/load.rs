//! Traffic from wrk and iperf3 to servers on the first node. Both ends run natively, so the balancer is the limit.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use pontoon_lab::{Lab, Process, retry};

const HTTP_PORT: u16 = 8000;
const BULK_PORT: u16 = 5201;
pub const PORTS: [u16; 2] = [HTTP_PORT, BULK_PORT];

#[derive(Debug, Clone, Copy)]
pub enum Load {
    Requests,
    Connections,
    Bulk,
}

pub async fn start_servers(lab: &Lab) -> Result<[Process; 2]> {
    let node = lab.node(1);
    let config = lab.dir().join("web.cfg");
    let web = format!(
        "global\n nbthread 1\nfrontend web\n mode http\n timeout client 1m\n bind :{HTTP_PORT}\n \
         http-request return status 200 content-type text/plain string ok\n"
    );
    std::fs::write(&config, web)?;
    Ok([
        node.host().command("haproxy").args(["-db", "-f"]).arg(config).spawn("web")?,
        node.host().command("iperf3").args(["--server", &format!("--port={BULK_PORT}")]).spawn("bulk")?,
    ])
}

pub async fn await_answer(lab: &Lab, vip: IpAddr) -> Result<()> {
    retry(&format!("{vip} to answer"), || lab.client().fetch((vip, HTTP_PORT), "/")).await.map(drop)
}

impl Load {
    pub const ALL: [Self; 3] = [Self::Requests, Self::Connections, Self::Bulk];

    /// Its name and its unit.
    pub fn label(self) -> (&'static str, &'static str) {
        match self {
            Self::Requests => ("requests", "1/s"),
            Self::Connections => ("connections", "1/s"),
            Self::Bulk => ("bulk", "Mbit/s"),
        }
    }

    /// About a third of a second of it.
    pub async fn sample(self, lab: &Lab, vip: IpAddr) -> Result<f64> {
        match self {
            Self::Requests => wrk(lab, vip, "keep-alive").await,
            Self::Connections => wrk(lab, vip, "close").await,
            // The server takes one client at a time, and may still be closing the last.
            Self::Bulk => retry("iperf3", || iperf(lab, vip)).await,
        }
    }
}

async fn wrk(lab: &Lab, vip: IpAddr, connection: &str) -> Result<f64> {
    // wrk takes whole seconds only, and reports as usual when it is interrupted.
    let wrk = lab.client().command("timeout").args(["--preserve-status", "--signal=INT", "0.28", "wrk"]);
    let wrk = wrk.args(["-t1", "-c16", "-d9s", "-H", &format!("Connection: {connection}")]);
    let report = wrk.arg(format!("http://{vip}:{HTTP_PORT}/")).run().await?;
    let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse::<f64>().ok());
    ensure!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
    rate.with_context(|| format!("wrk gave no rate: {report}"))
}

async fn iperf(lab: &Lab, vip: IpAddr) -> Result<f64> {
    let flags = [format!("--client={vip}"), format!("--port={BULK_PORT}")];
    let report = lab
        .client()
        .command("iperf3")
        .args(flags)
        .args(["--bytes=128M", "--reverse", "--json"])
        .run()
        .await?;
    let rate = serde_json::from_str::<serde_json::Value>(&report)?["end"]["sum_received"]["bits_per_second"]
        .as_f64();
    Ok(rate.with_context(|| format!("iperf3 gave no rate: {report}"))? / 1e6)
}
