use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use pontoon_capi::{CredentialText, Settings, Tool};
use pontoon_manager::{Component, Flags};

const COMPONENT: Component =
    Component { name: "pontoon-capi", lease_name: "pontoon-capi", lease_namespace: None, port: 8443 };

/// Cluster API infrastructure provider for Proxmox VE.
///
/// A PVECluster without a credentialsRef uses $PROXMOX_URL, $PROXMOX_TOKEN (the token's ID) and
/// $PROXMOX_SECRET, with $PROXMOX_ROOT_CA (PEM text) or $PROXMOX_INSECURE.
#[derive(Parser)]
#[command(name = COMPONENT.name, version, args_conflicts_with_subcommands = true)]
struct Program {
    #[command(subcommand)]
    tool: Option<Tool>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    manager: Flags,
}

// The provider mostly waits for Proxmox. More threads would only spread its heap over more of glibc's arenas.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Program { tool, mut settings, manager } = Program::parse();
    let outcome = match tool {
        Some(tool) => tool.run(Program::command()).await,
        None => {
            settings.default_credentials = CredentialText::from_environment();
            pontoon_capi::serve(COMPONENT, manager.clone(), settings).await.map(|()| ExitCode::SUCCESS)
        }
    };
    outcome.unwrap_or_else(|error| manager.report_failure(COMPONENT.name, &error))
}
