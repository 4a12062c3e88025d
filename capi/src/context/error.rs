//! Why a reconcile could not finish, and how that is reported.

use pontoon_manager::describe;
use pontoon_proxmox::ErrorKind;

use crate::machine::{Reason, Report};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Kubernetes: {}", describe(.0))]
    Kubernetes(Box<kube::Error>),
    #[error(transparent)]
    Proxmox(#[from] pontoon_proxmox::Error),
    #[error("the object has changed")]
    Outdated,
    #[error("{1}")]
    Other(Reason, String),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Kubernetes(Box::new(error))
    }
}

impl Error {
    /// The object has changed or gone since we read it, which is no fault.
    pub fn is_outdated(&self) -> bool {
        let Self::Kubernetes(error) = self else { return matches!(self, Self::Outdated) };
        matches!(&**error, kube::Error::Api(status) if status.is_conflict() || status.is_not_found())
    }

    pub fn report(&self) -> Report {
        let (reason, hint) = match self {
            Self::Kubernetes(_) | Self::Outdated => (Reason::KubernetesError, ""),
            Self::Other(reason, _) => (*reason, ""),
            Self::Proxmox(error) => match error.kind() {
                ErrorKind::Unauthorized | ErrorKind::Settings => (Reason::InvalidCredentials, ""),
                ErrorKind::Tls => (
                    Reason::InvalidCredentials,
                    ". Unlike CAPMOX, Pontoon verifies TLS by default: give the credentials the key root_ca \
                     (the text of /etc/pve/pve-root-ca.pem), or insecure: \"true\"",
                ),
                _ => (Reason::ProxmoxError, ""),
            },
        };
        Report::new(reason, format!("{self}{hint}"))
    }
}
