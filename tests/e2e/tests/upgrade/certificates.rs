//! Certificates like those of `lbagent init` and `lbctl cert issue`, but valid whenever the test may run.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;
use pontoon_lab::{Lab, OWNER, plan};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
    KeyUsagePurpose, SanType,
};

use crate::site::clients;

/// Replaces those that `lbagent init` has made.
pub fn write(lab: &Lab) -> Result<()> {
    let mut ca = named("Pontoon CA fixture");
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    ca.extended_key_usages.clear();
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;
    let issue = |mut params: CertificateParams, dir: &Path, certificate: &str, key_file: &str| {
        let key = KeyPair::generate()?;
        params.use_authority_key_identifier_extension = true;
        std::fs::write(dir.join(certificate), params.signed_by(&key, &ca)?.pem())?;
        anyhow::Ok(std::fs::write(dir.join(key_file), key.serialize_pem())?)
    };

    for agent in lab.agents() {
        std::fs::write(agent.etc().join("ca.pem"), ca.pem())?;
        std::fs::write(agent.etc().join("ca-key.pem"), ca.key().serialize_pem())?;
        let addresses = plan::management(agent.number()).addresses();
        let mut server = named(&format!("lbagent {}", addresses[0]));
        server.subject_alt_names =
            addresses.into_iter().chain([Ipv4Addr::LOCALHOST.into()]).map(SanType::IpAddress).collect();
        server.extended_key_usages = vec![ServerAuth, ClientAuth];
        issue(server, agent.etc(), "cert.pem", "key.pem")?;
        issue(named("lbctl"), agent.etc(), "lbctl.pem", "lbctl-key.pem")?;
    }
    std::fs::create_dir_all(clients(lab))?;
    for (name, owner) in [("ccm", OWNER), ("leaked", "other")] {
        let mut scoped = named(name);
        scoped.subject_alt_names = vec![SanType::URI(format!("pontoon://owner/{owner}").try_into()?)];
        issue(scoped, &clients(lab), &format!("{name}.pem"), &format!("{name}-key.pem"))?;
    }
    Ok(())
}

/// A client's. rcgen's own validity is from 1975 to 4096.
fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ClientAuth];
    params
}
