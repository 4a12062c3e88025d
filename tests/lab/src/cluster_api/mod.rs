//! A management cluster: the provider, with Cluster API's controllers or a stand-in for them.

mod definitions;
mod moving;
mod real;
mod stand_in;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use crate::background::Background;
use crate::objects::Objects;
use crate::vm::ApiServers;
use crate::{ApiServer, Process};

pub(crate) const MOVE_LABEL: &str = "clusterctl.cluster.x-k8s.io/move";

/// Who does the work of Cluster API's own controllers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Core {
    StandIn,
    /// The managers in this folder.
    Real(PathBuf),
}

impl Core {
    /// The real ones if `CAPI_BIN_DIR` is set. A folder that lacks any of their files is an error.
    pub fn from_environment() -> Result<Self> {
        match std::env::var_os("CAPI_BIN_DIR").filter(|dir| !dir.is_empty()) {
            Some(dir) => real::check(Path::new(&dir)).map(Self::Real),
            None => Ok(Self::StandIn),
        }
    }

    /// Installs the definitions, the provider's too, and starts the controllers.
    pub(crate) async fn start(&self, kubernetes: &ApiServer, api_servers: &ApiServers) -> Result<Running> {
        let (stand_in, processes) = match self {
            Self::StandIn => {
                kubernetes.install_definitions(definitions::for_the_stand_in()?).await?;
                (Some(stand_in::start(kubernetes, api_servers.clone())?), Vec::new())
            }
            Self::Real(dir) => (None, real::start(dir, kubernetes).await?),
        };
        // Only now, since it looks for new kinds but twice a minute.
        let _collector = kubernetes.start_garbage_collector()?;
        Ok(Running { _stand_in: stand_in, _managers: processes, _collector })
    }
}

pub(crate) struct Running {
    _stand_in: Option<Background>,
    _managers: Vec<Process>,
    _collector: Process,
}

pub struct Management {
    pub(crate) core: Core,
    pub(crate) kubernetes: Arc<ApiServer>,
    pub(crate) _running: Running,
}

impl Management {
    pub fn core(&self) -> &Core {
        &self.core
    }

    pub fn kubernetes(&self) -> &ApiServer {
        &self.kubernetes
    }

    /// Does what `clusterctl move` does for a namespace.
    pub async fn move_to(&self, target: &Self, namespace: &str) -> Result<()> {
        let [from, to] = [self, target].map(|management| Objects(management.kubernetes.client()));
        moving::run(&from, &to, namespace).await
    }
}
