//! Whether a cluster's three Secrets open what they are for.

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use pontoon_manager::doctor::AgentFacts;
use pontoon_proto::v1::{AgentStatus, Empty};
use pontoon_proxmox::checkup::Site;

use super::{Examination, GIVE_SECRET, qualified};
use crate::CredentialText;
use crate::agents::AgentAccess;

const CORRECT: &str = "correct the Secret";

impl Examination<'_> {
    pub(super) async fn site(&mut self, text: Result<CredentialText>) -> Option<Site> {
        let text = self.found("credentials", text, GIVE_SECRET)?;
        let settings = self.found("credentials", text.settings().map_err(|fault| anyhow!(fault)), CORRECT)?;
        let mut findings = Vec::new();
        let site = Site::examine(&settings, &mut findings).await;
        self.note(findings);
        site
    }

    pub(super) async fn ccm_token(&mut self, namespace: Option<&str>, name: &str) {
        self.report.about(format!("Proxmox, for the CCM, with the Secret {}", qualified(namespace, name)));
        let secret = self.objects.secret(namespace, name).await;
        let Some(site) = self.site(secret.map(|secret| CredentialText::from_secret(&secret))).await else {
            return;
        };
        self.note(site.judge_ccm_token().await);
    }

    pub(super) async fn agents(&mut self, namespace: Option<&str>, name: &str, pool: Option<&str>) {
        self.report.about(format!("The agents, with the Secret {}", qualified(namespace, name)));
        let secret = self.objects.secret(namespace, name).await;
        let Some(secret) = self.found("credentials", secret, GIVE_SECRET) else { return };
        let pem = secret.data.as_ref().and_then(|data| data.get("tls.crt"));
        self.report.judge_certificate(pem.map_or(&[], |pem| &pem.0), Timestamp::now());
        let Some(access) = self.found(
            "credentials",
            AgentAccess::from_secret(&secret).map_err(|fault| anyhow!(fault)),
            CORRECT,
        ) else {
            return;
        };
        let group = access.group();

        let answers = group.each(async |mut agent| agent.status(Empty {}).await).await;
        let answered = answers.iter().find_map(|(_, answer)| answer.as_ref().ok());
        let pools =
            answered.map(|status| status.pools.iter().map(|pool| pool.name.clone()).collect::<Vec<_>>());
        self.report.judge_agents(answers, |status: AgentStatus| AgentFacts {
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
