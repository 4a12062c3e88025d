//! `pontoon-capi template create` makes a VM template from a cloud image.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use pontoon_manager::doctor::Format;
use pontoon_manual::print;
use pontoon_proxmox::Client;
use pontoon_proxmox::doctor::ProxmoxCluster;
use pontoon_template::{BuiltTemplate, TemplateSpec, choose_hosts};
use serde_json::json;

use super::objects::{ObjectFlags, Objects};
use crate::connections::CredentialText;

#[derive(Args, Debug)]
pub struct Create {
    #[command(flatten)]
    spec: TemplateSpec,
    /// Print the result in this format. Progress messages go to standard error
    #[arg(short, long, value_name = "FORMAT", value_enum, default_value_t = Format::Text)]
    output: Format,
    /// Take the Proxmox credentials from this Secret [default: the Secret pontoon-proxmox in a given file,
    /// then the PROXMOX_* variables, then pontoon-proxmox in Kubernetes]
    #[arg(long, value_name = "NAME")]
    credentials: Option<String>,
    #[command(flatten)]
    objects: ObjectFlags,
}

impl Create {
    pub async fn run(&self) -> Result<ExitCode> {
        self.spec.file_name()?;
        let proxmox = &ProxmoxCluster::read(self.connect().await?).await?;
        let hosts = choose_hosts(&self.spec, &proxmox.inventory)?;
        // A closed standard error is no reason to stop.
        let log = |host: &str, line: &str| _ = writeln!(std::io::stderr(), "{host}: {line}");
        let outcomes = pontoon_template::create(proxmox, &self.spec, &hosts, &log).await?;
        let any_failed = outcomes.iter().any(Result::is_err);
        print(self.summary(&hosts.into_iter().zip(outcomes).collect::<Vec<_>>()))?;
        Ok(if any_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }

    async fn connect(&self) -> Result<Client> {
        let objects = Objects::read(&self.objects)?;
        let text = match &self.credentials {
            Some(name) => CredentialText::from_secret(&objects.secret(None, name).await?),
            None => objects.default_credentials().await.context(
                "no credentials: give the installer's Secrets with -f, or set PROXMOX_URL, PROXMOX_TOKEN, \
                 PROXMOX_SECRET and PROXMOX_ROOT_CA",
            )?,
        };
        Ok(Client::new(text.settings().map_err(|fault| anyhow!("the credentials are unusable: {fault}"))?)?)
    }

    fn summary(&self, outcomes: &[(&str, Result<BuiltTemplate>)]) -> String {
        let name = &self.spec.name;
        if self.output == Format::Json {
            let entries = outcomes.iter().map(|(host, outcome)| match outcome {
                Ok(BuiltTemplate { vmid, changed }) => {
                    json!({"node": host, "vmid": vmid, "changed": changed})
                }
                Err(error) => json!({"node": host, "error": format!("{error:#}")}),
            });
            return format!(
                "{:#}\n",
                json!({"version": 1, "name": name, "templates": entries.collect::<Vec<_>>()})
            );
        }
        let lines = outcomes.iter().filter_map(|(host, outcome)| {
            let BuiltTemplate { vmid, changed } = outcome.as_ref().ok()?;
            Some(format!(
                "{name} is {} template {vmid} on {host}\n",
                if *changed { "now" } else { "already" }
            ))
        });
        lines.collect()
    }
}
