//! `pontoon-ccm doctor`.

mod adopt;
mod nodes;
mod service;

use std::{collections::BTreeMap, path::PathBuf, process::ExitCode};

use anyhow::Context;
use clap::{Args, Subcommand};
use jiff::Timestamp;
use pontoon_manager::{
    describe,
    doctor::{AgentSummary, EXIT_CODES, Report, ReportFlags},
};
use pontoon_proto::v1::{AgentStatus, Empty};
use pontoon_proxmox::doctor::{Finding, ProxmoxCluster};

use crate::{
    config::{Cluster, Config, LoadBalancers},
    renewal::Renewals,
};

#[derive(Args, Debug)]
#[command(after_help = EXIT_CODES)]
pub struct Doctor {
    #[command(subcommand)]
    subject: Option<Subject>,
    /// The configuration file, which names the Proxmox clusters and the load balancer agents. The default is where
    /// the Helm chart mounts it
    #[arg(long, value_name = "FILE", default_value = "/etc/pontoon/config.yaml", global = true)]
    cloud_config: PathBuf,
    /// The kubeconfig file for reaching Kubernetes [default: $KUBECONFIG, ~/.kube/config, or the pod's service
    /// account]
    #[arg(long, value_name = "FILE", global = true)]
    kubeconfig: Option<String>,
    /// Check only Proxmox and the agents. Use this before the Kubernetes cluster exists
    #[arg(long, conflicts_with = "kubeconfig")]
    skip_kubernetes: bool,
    /// Say for each LoadBalancer Service whether it would keep its address, and what to do if not. Use this before
    /// you switch from another load balancer
    #[arg(long, conflicts_with = "skip_kubernetes")]
    adopt: bool,
    #[command(flatten)]
    report: ReportFlags,
}

#[derive(Subcommand, Debug)]
enum Subject {
    /// Follow a Service's traffic from the client to the pods, and name what is broken
    Service(service::ServiceArgs),
}

impl Doctor {
    pub async fn run(&self) -> anyhow::Result<ExitCode> {
        let mut report = Report::default();
        let config = self.check_config(&mut report);
        if self.adopt || self.subject.is_some() {
            if let Some(config) = &config
                && let Err(error) = self.check_services(&mut report, config).await
            {
                report.failure(
                    "services",
                    describe(error.as_ref()),
                    "run `pontoon-ccm doctor` for the cause",
                );
            }
            return report.print(&self.report);
        }
        let mut clusters = BTreeMap::new();
        for Cluster { region, connection } in config.iter().flat_map(|config| &config.clusters) {
            report.section(format!("Proxmox, region {region}"));
            let mut findings = Vec::new();
            if let Some(proxmox) = ProxmoxCluster::check_connection(connection, &mut findings).await {
                findings.extend(proxmox.check_ccm_token(&Default::default()).await);
                clusters.insert(region.as_str(), proxmox);
            }
            add_findings(&mut report, findings);
        }
        if let Some(agents) = config.as_ref().and_then(|config| config.load_balancers.as_ref()) {
            if !self.skip_kubernetes
                && let Ok(client) = pontoon_manager::connect(self.kubeconfig.as_deref()).await
            {
                load_renewed_certificate(&client, agents).await;
            }
            check_agents(&mut report, agents).await;
        }
        // Without Proxmox, the Nodes are not this controller's.
        if !self.skip_kubernetes && config.as_ref().is_none_or(|config| !config.clusters.is_empty()) {
            nodes::check(&mut report, self.kubeconfig.as_deref(), &clusters).await;
        }
        report.print(&self.report)
    }

    async fn check_services(&self, report: &mut Report, config: &Config) -> anyhow::Result<()> {
        let agents = config.load_balancers.as_ref().context("the cloud config has no lbmanager")?;
        let client = pontoon_manager::connect(self.kubeconfig.as_deref()).await?;
        load_renewed_certificate(&client, agents).await;
        match &self.subject {
            Some(Subject::Service(args)) => {
                report.section(format!("Service {}", args.service));
                service::check(report, &client, agents, args).await
            }
            None => {
                report.section("Services");
                adopt::check(report, &client, agents).await
            }
        }
    }

    fn check_config(&self, report: &mut Report) -> Option<Config> {
        report.section("The cloud config");
        let config = Config::load(&self.cloud_config);
        match &config {
            Ok(config) => {
                report.ok("config", format!("{} is valid", self.cloud_config.display()));
                config.cautions.iter().for_each(|caution| report.warning("config", caution, "edit the file"));
            }
            Err(mistakes) => {
                for mistake in mistakes.to_string().lines() {
                    report.failure(
                        "config",
                        mistake,
                        "correct the file, or name another with --cloud-config",
                    );
                }
            }
        }
        config.ok()
    }
}

async fn load_renewed_certificate(client: &kube::Client, agents: &LoadBalancers) {
    // In a pod, the default namespace is the one that the CCM runs in.
    for namespace in [client.default_namespace(), "kube-system"] {
        Renewals::new(client.clone(), namespace).load_stored(&agents.tls).await;
    }
}

fn add_findings(report: &mut Report, findings: impl IntoIterator<Item = Finding>) {
    findings.into_iter().for_each(|found| report.add(found.check, found.message, found.remedy, found.fatal));
}

async fn check_agents(report: &mut Report, agents: &LoadBalancers) {
    report.section("The agents");
    report.check_certificate(agents.tls.certificate().unwrap_or_default().as_bytes(), Timestamp::now());
    let answers = agents.group().each(async |mut agent| agent.status(Empty {}).await).await;
    report.check_agents(answers, |status: AgentStatus| AgentSummary {
        serves: status.is_active(),
        has_room: status.has_room(),
        name: status.name,
        version: status.version,
        members: status.members,
        warnings: status.warnings,
        not_granting: status.not_granting,
    });
}
