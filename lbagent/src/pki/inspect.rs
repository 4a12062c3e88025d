//! The certificates' part of `lbagent check`.

use std::os::unix::fs::MetadataExt;

use jiff::Timestamp;

use super::Error;
use super::authority::{hosts, is_signed_by};
use super::loaded::{Files, Loaded};
use super::pem::Pem;
use crate::config::Auth;

#[derive(Debug, Default)]
pub struct Report {
    /// These keep the agent from starting.
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
    /// What the agent's certificate is good for.
    pub hosts: Vec<String>,
    pub can_issue: bool,
}

/// Examines the files, and changes none.
pub fn inspect(auth: &Auth, now: Timestamp) -> Report {
    let mut report = Report::default();
    let faults = [
        Pem::read(&auth.cert).and_then(|pem| pem.certificates()).err(),
        Pem::read(&auth.key).and_then(|pem| pem.key()).err(),
        Pem::read(&auth.ca).and_then(|pem| pem.certificates()).err(),
    ];
    report.errors.extend(faults.iter().flatten().map(Error::to_string));
    if !report.errors.is_empty() {
        return report;
    }
    let loaded = match Files::read(auth).and_then(Loaded::new) {
        Ok(loaded) => loaded,
        Err(error) => return Report { errors: vec![error.to_string()], ..report },
    };

    report.hosts = hosts(&loaded.leaf).unwrap_or_default();
    report.can_issue = loaded.authority.is_ok();
    report.warnings = loaded.expiry_warnings(now);
    if let Err(reason) = &loaded.authority {
        report.warnings.push(format!("the agent will neither issue nor renew certificates: {reason}"));
    }
    let chain = loaded.files.cert.certificates().unwrap_or_default();
    let trusted = loaded.files.ca.certificates().unwrap_or_default();
    if !chain.iter().any(|der| trusted.iter().any(|ca| is_signed_by(der, ca))) {
        let (cert, ca) = (auth.cert.display(), auth.ca.display());
        report.warnings.push(format!("{cert} is not from the CA in {ca}, so lbctl and peers will refuse it"));
    }
    for path in [&auth.key, &auth.ca_key] {
        if path.metadata().is_ok_and(|metadata| metadata.mode() & 0o077 != 0) {
            report.warnings.push(format!("other users can read a key: run `chmod 600 {}`", path.display()));
        }
    }
    report
}
