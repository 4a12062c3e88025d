//! The Helm values and the Secrets, which hold the tokens and certificates.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use pontoon_proto::DEFAULT_PORT;
use serde_json::{Value, json};

use crate::access;
use crate::host::NODES;
use crate::installation::Installation;
use crate::report::{joined, listed};

const ROOT_CA: &str = "/etc/pve/pve-root-ca.pem";

/// The hosts whose certificate Proxmox's CA did not sign.
fn with_custom_certificates(installation: &Installation) -> Vec<&str> {
    let names = installation.cluster.hosts.iter().map(|host| host.name.as_str());
    names.filter(|name| Path::new(&format!("{NODES}/{name}/pveproxy-ssl.pem")).exists()).collect()
}

pub fn check(installation: &Installation) -> Result<()> {
    let custom = with_custom_certificates(installation);
    ensure!(
        custom.is_empty() || installation.settings.has("proxmox-url"),
        "{} has a custom or ACME certificate, which Proxmox's CA did not sign: give --proxmox-url with the names in it, \
         and --proxmox-ca unless it is publicly trusted",
        listed(custom)
    );
    proxmox_ca(installation).map(drop)
}

/// Empty for certificates that are publicly trusted.
pub fn proxmox_ca(installation: &Installation) -> Result<String> {
    let path = match installation.settings.options.get("proxmox-ca") {
        Some(given) => given,
        None if with_custom_certificates(installation).is_empty() => ROOT_CA,
        None => return Ok(String::new()),
    };
    let text = pontoon_input::read_pem(Path::new(path))
        .ok()
        .filter(|text| text.contains("BEGIN CERTIFICATE") && !text.contains("PRIVATE KEY"));
    text.with_context(|| {
        format!("{path} must hold a CA's certificate in PEM form, and no key: give another --proxmox-ca")
    })
}

pub fn proxmox_urls(installation: &Installation) -> Vec<String> {
    if installation.settings.has("proxmox-url") {
        return installation.settings.items("proxmox-url").into_iter().map(String::from).collect();
    }
    let url = |address: &str| {
        if address.contains(':') {
            format!("https://[{address}]:8006")
        } else {
            format!("https://{address}:8006")
        }
    };
    installation.cluster.addresses().into_iter().map(url).collect()
}

pub fn helm_values(installation: &Installation) -> Result<Option<String>> {
    let record = installation.record();
    let Some((secret, certificate)) = record.tokens.get("ccm").zip(record.certificates.get("ccm")) else {
        return Ok(None);
    };
    Ok(Some(serde_saphyr::to_string(&json!({
        "proxmox": {
            "apiURL": proxmox_urls(installation),
            "user": access::token(installation, "ccm"),
            "apiToken": secret,
            "caCert": proxmox_ca(installation)?,
        },
        "lbmanager": {
            "hostname": installation.settings.management,
            "tls": {"cert": certificate.cert, "key": certificate.key, "caCert": certificate.ca},
        },
    }))?))
}

pub fn secrets(installation: &Installation) -> Result<Option<String>> {
    let (record, ca) = (installation.record(), proxmox_ca(installation)?);
    let proxmox = |client: &str| {
        let (urls, token) = (proxmox_urls(installation).join(","), access::token(installation, client));
        let mut data = json!({"url": urls, "token": token, "secret": record.tokens.get(client)?});
        if !ca.is_empty() {
            data["root_ca"] = ca.as_str().into();
        }
        Some(data)
    };
    let agents = record.certificates.get("capi").map(|admin| {
        let agents = joined(
            installation.settings.management.iter().map(|address| format!("{address}:{DEFAULT_PORT}")),
            ",",
        );
        json!({"agents": agents, "tls.crt": admin.cert, "tls.key": admin.key, "ca.crt": admin.ca})
    });
    let secret = |(name, data): (&str, Option<Value>)| {
        let metadata = json!({"name": name, "labels": {"clusterctl.cluster.x-k8s.io/move": ""}});
        Some(serde_saphyr::to_string(
            &json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data?}),
        ))
    };
    let all =
        [("pontoon-proxmox", proxmox("capi")), ("pontoon-ccm", proxmox("ccm")), ("pontoon-agents", agents)];
    let documents: Option<Result<Vec<_>, _>> = all.into_iter().map(secret).collect();
    Ok(documents.transpose()?.map(|documents| documents.join("---\n")))
}
