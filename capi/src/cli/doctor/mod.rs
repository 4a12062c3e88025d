//! `pontoon-capi doctor` checks the credentials, each PVECluster and each PVEMachineTemplate, and changes
//! nothing.

mod credentials;
mod iso_storage;
mod machine;
mod mappings;

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use kube::ResourceExt;
use pontoon_capi_api::upstream::{cluster_name, owner};
use pontoon_capi_api::{PveCluster, PveMachineTemplate};
use pontoon_manager::describe;
use pontoon_manager::doctor::{EXIT_CODES, Report, ReportFlags};
use pontoon_proxmox::doctor::{Finding, ProxmoxCluster};

use self::machine::{MachineTemplateCheck, common_requirements};
use super::objects::{ObjectFlags, Objects, PROXMOX_SECRET};
use crate::connections::CredentialText;

/// The names that the installer gives these Secrets.
const AGENTS_SECRET: &str = "pontoon-agents";
const CCM_SECRET: &str = "pontoon-ccm";
const GIVE_SECRET: &str =
    "apply the installer's Secrets in the cluster's namespace, or give their file with -f";

#[derive(Args, Debug)]
#[command(after_help = EXIT_CODES)]
pub struct Doctor {
    /// Check only the PVECluster with this name. By default, every PVECluster is checked. If there are none
    /// yet, the Secrets that the installer made are checked instead
    #[arg(value_name = "PVECLUSTER")]
    cluster: Option<String>,
    #[command(flatten)]
    report: ReportFlags,
    #[command(flatten)]
    objects: ObjectFlags,
}

struct DoctorRun<'a> {
    objects: Objects<'a>,
    report: Report,
}

impl Doctor {
    pub async fn run(&self) -> Result<ExitCode> {
        let mut report = Report::default();
        report.section("Resources");
        match Objects::read(&self.objects) {
            Ok(objects) => {
                let mut run = DoctorRun { objects, report };
                run.check_all(self.cluster.as_deref()).await;
                report = run.report;
            }
            Err(error) => report.failure("config", describe(error.as_ref()), "correct the file"),
        }
        report.print(&self.report)
    }
}

impl DoctorRun<'_> {
    fn add_findings(&mut self, findings: impl IntoIterator<Item = Finding>) {
        findings
            .into_iter()
            .for_each(|found| self.report.add(found.check, found.message, found.remedy, found.fatal));
    }

    fn or_report<T>(&mut self, check: &'static str, outcome: Result<T>, remedy: &str) -> Option<T> {
        outcome.map_err(|error| self.report.failure(check, describe(error.as_ref()), remedy)).ok()
    }

    async fn check_all(&mut self, only: Option<&str>) {
        let listed = async {
            Ok((self.objects.list::<PveCluster>().await?, self.objects.list::<PveMachineTemplate>().await?))
        }
        .await;
        let (check, remedy) = match self.objects.has_files() {
            true => ("config", "correct the file"),
            false => (
                "kubernetes",
                "install the provider, and give --kubeconfig or --namespace; or give files with -f",
            ),
        };
        let (clusters, templates) = self.or_report(check, listed, remedy).unwrap_or_default();
        let chosen: Vec<_> =
            clusters.iter().filter(|cluster| only.is_none_or(|name| cluster.name_any() == name)).collect();
        match only {
            Some(name) if chosen.is_empty() => {
                self.report.failure(
                    check,
                    format!("there is no PVECluster {name}"),
                    "check its name and namespace",
                );
            }
            None if chosen.is_empty() => self.check_installation().await,
            _ => {}
        }
        // Clusters often share their Secrets.
        let mut connected = BTreeMap::new();
        for cluster in chosen {
            let namespace = cluster.namespace();
            let key = (namespace.clone(), cluster.spec.credentials_name());
            if !connected.contains_key(&key) {
                connected.insert(key.clone(), self.connect_as_provider(namespace.as_deref(), key.1).await);
            }
            let mut pools = BTreeSet::new();
            if let Some(Some(proxmox)) = connected.get(&key) {
                let is_alone = clusters.iter().filter(|other| other.namespace() == namespace).count() == 1;
                let own: Vec<_> =
                    templates.iter().filter(|template| belongs_to(template, cluster, is_alone)).collect();
                self.check_machine_templates(proxmox, cluster, &own).await;
                let named = own.iter().map(|template| template.spec.template.spec.pool.clone());
                pools.extend(named.filter_map(|pool| pool.or_else(|| proxmox.permissions.own_pool())));
            }
            if let Some(agents) = &cluster.spec.load_balancer {
                self.check_agents(namespace.as_deref(), &agents.credentials_ref.name, agents.pool()).await;
            }
            if let Some(ccm) = &cluster.spec.cloud_controller_manager {
                self.check_ccm_token(namespace.as_deref(), &ccm.credentials_ref.name, &pools).await;
            }
        }
    }

    /// Checks the installer's Secrets, for when there is no cluster yet.
    async fn check_installation(&mut self) {
        self.report.section(format!("Proxmox, with {PROXMOX_SECRET} or the PROXMOX_* variables"));
        let text = self.objects.default_credentials().await;
        let mut pools = BTreeSet::new();
        if let Some(proxmox) = self.connect_provider(text).await {
            pools.extend(proxmox.permissions.own_pool());
            self.add_findings(proxmox.check_privileges(&common_requirements(&proxmox, None)).await);
            let templates = proxmox.inventory.guests.iter().filter(|guest| guest.template);
            let templates =
                templates.filter(|it| proxmox.permissions.may_on_guest(it.vmid, "VM.Clone")).count();
            self.add_findings([match templates {
                0 => Finding::warning(
                    "template",
                    "there is no template that the token may clone",
                    "make one with `pontoon-capi template create`",
                ),
                _ => Finding::ok("template", format!("templates that the token may clone: {templates}")),
            }]);
        }
        if self.has_secret(AGENTS_SECRET).await {
            self.check_agents(None, AGENTS_SECRET, None).await;
        }
        if self.has_secret(CCM_SECRET).await {
            self.check_ccm_token(None, CCM_SECRET, &pools).await;
        }
    }

    async fn has_secret(&self, name: &str) -> bool {
        match self.objects.has_files() {
            true => !matches!(self.objects.secret_in_files(None, name), Ok(None)),
            false => matches!(self.objects.secret_in_kubernetes(None, name).await, Ok(Some(_))),
        }
    }

    async fn connect_as_provider(
        &mut self,
        namespace: Option<&str>,
        secret: Option<&str>,
    ) -> Option<ProxmoxCluster> {
        let Some(name) = secret else {
            self.report.section("Proxmox, with the PROXMOX_* variables");
            let Some(text) = CredentialText::from_environment() else {
                let remedy =
                    "set credentialsRef, or run this where the variables are set: in the provider's pod";
                self.report.failure(
                    "credentials",
                    "a PVECluster has no credentialsRef, and none of them is set",
                    remedy,
                );
                return None;
            };
            return self.connect_provider(Ok(text)).await;
        };
        self.report.section(format!("Proxmox, with the Secret {}", qualified(namespace, name)));
        let secret = self.objects.secret(namespace, name).await;
        self.connect_provider(secret.map(|secret| CredentialText::from_secret(&secret))).await
    }

    async fn check_machine_templates(
        &mut self,
        proxmox: &ProxmoxCluster,
        cluster: &PveCluster,
        templates: &[&PveMachineTemplate],
    ) {
        let networks = proxmox.networks().await;
        self.report.section(format!(
            "PVECluster {}",
            qualified(cluster.namespace().as_deref(), &cluster.name_any())
        ));
        self.add_findings(networks.unreachable_hosts());
        if templates.is_empty() {
            let remedy = "apply its PVEMachineTemplates, or give their file with -f";
            self.report.warning(
                "template",
                "it has no PVEMachineTemplate, so storages and bridges are not checked",
                remedy,
            );
            self.add_findings(proxmox.check_privileges(&common_requirements(proxmox, None)).await);
        }
        for template in templates {
            let name = qualified(template.namespace().as_deref(), &template.name_any());
            self.report.section(format!("PVEMachineTemplate {name}"));
            self.add_findings(
                MachineTemplateCheck::run(proxmox, &networks, &cluster.spec, &template.spec.template.spec)
                    .await,
            );
        }
    }
}

/// Cluster API makes the Cluster a template's owner once it uses it. Before that, there is only the name to go by.
fn belongs_to(template: &PveMachineTemplate, cluster: &PveCluster, is_alone: bool) -> bool {
    let own_name = cluster.name_any();
    let name = cluster_name(cluster).unwrap_or(&own_name);
    template.namespace() == cluster.namespace()
        && match cluster_name(template) {
            Some(user) => user == name,
            None if owner(template, "ClusterClass").is_some() => false,
            None => is_alone || template.name_any().starts_with(&format!("{name}-")),
        }
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}/{name}"))
}
