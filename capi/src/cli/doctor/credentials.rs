//! Checks that the credentials in a cluster's three Secrets work.

use std::collections::BTreeSet;

use anyhow::Result;
use jiff::Timestamp;
use pontoon_manager::doctor::AgentSummary;
use pontoon_proto::v1::{AgentStatus, Empty};
use pontoon_proxmox::access::Controller;
use pontoon_proxmox::doctor::ProxmoxCluster;

use super::{DoctorRun, GIVE_SECRET, qualified};
use crate::agents::AgentAccess;
use crate::connections::CredentialText;

const CORRECT_SECRET: &str = "correct the Secret";

impl DoctorRun<'_> {
    async fn connect(&mut self, text: Result<CredentialText>) -> Option<ProxmoxCluster> {
        let text = self.or_report("credentials", text, GIVE_SECRET)?;
        let settings =
            self.or_report("credentials", text.settings().map_err(anyhow::Error::from), CORRECT_SECRET)?;
        let mut findings = Vec::new();
        let proxmox = ProxmoxCluster::check_connection(&settings, &mut findings).await;
        self.add_findings(findings);
        proxmox
    }

    /// Connects with the provider's token, and checks that it has no more than it needs.
    pub(super) async fn connect_provider(&mut self, text: Result<CredentialText>) -> Option<ProxmoxCluster> {
        let proxmox = self.connect(text).await?;
        self.add_findings(proxmox.check_excess(Controller::Provider).await);
        Some(proxmox)
    }

    pub(super) async fn check_ccm_token(
        &mut self,
        namespace: Option<&str>,
        name: &str,
        pools: &BTreeSet<String>,
    ) {
        self.report.section(format!("Proxmox, for the CCM, with the Secret {}", qualified(namespace, name)));
        let secret = self.objects.secret(namespace, name).await;
        let Some(proxmox) = self.connect(secret.map(|secret| CredentialText::from_secret(&secret))).await
        else {
            return;
        };
        self.add_findings(proxmox.check_ccm_token(pools).await);
    }

    pub(super) async fn check_agents(&mut self, namespace: Option<&str>, name: &str, pool: Option<&str>) {
        self.report.section(format!("The agents, with the Secret {}", qualified(namespace, name)));
        let secret = self.objects.secret(namespace, name).await;
        let Some(secret) = self.or_report("credentials", secret, GIVE_SECRET) else { return };
        let pem = secret.data.as_ref().and_then(|data| data.get("tls.crt"));
        self.report.check_certificate(pem.map_or(&[], |pem| &pem.0), Timestamp::now());
        let Some(access) = self.or_report(
            "credentials",
            AgentAccess::from_secret(&secret).map_err(anyhow::Error::from),
            CORRECT_SECRET,
        ) else {
            return;
        };
        let group = access.group();

        let answers = group.each(async |mut agent| agent.status(Empty {}).await).await;
        let answered = answers.iter().find_map(|(_, answer)| answer.as_ref().ok());
        let pools =
            answered.map(|status| status.pools.iter().map(|pool| pool.name.clone()).collect::<Vec<_>>());
        self.report.check_agents(answers, |status: AgentStatus| AgentSummary {
            serves: status.is_active(),
            has_room: status.has_room(),
            name: status.name,
            version: status.version,
            members: status.members,
            warnings: status.warnings,
            not_granting: status.not_granting,
        });
        let Some(pools) = pools else { return };
        if let Some(pool) = pool.filter(|wanted| !pools.iter().any(|pool| pool == wanted)) {
            let remedy = format!("set loadBalancer.pool to one of: {}", pools.join(", "));
            self.report.failure("pools", format!("the agents have no pool {pool}"), remedy);
        }
        // Only an administrator may ask this, and the provider must be one to issue the CCM's certificate.
        if let Err(error) = group.any(async |mut agent| agent.list_certificates(Empty {}).await).await {
            self.report.failure(
                "certificate",
                error.to_string(),
                "use an administrator's, as `lbctl cert issue NAME --admin` makes",
            );
        }
    }
}
