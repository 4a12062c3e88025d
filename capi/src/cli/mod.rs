//! The subcommands that run once and exit: `doctor`, `template create` and `crds`.

mod doctor;
mod objects;
mod template;

use std::process::ExitCode;

use clap::Subcommand;
use pontoon_manual::{Manual, print};

use self::doctor::Doctor;
use self::template::Create;

#[derive(Subcommand)]
pub enum Command {
    /// Check Proxmox, the VM templates and the load-balancer agents, and explain how to fix each problem.
    /// This command changes nothing
    Doctor(Doctor),
    /// Make the Proxmox VM templates that machines are cloned from
    #[command(subcommand)]
    Template(Template),
    /// Print the provider's CustomResourceDefinitions as YAML
    Crds,
    #[command(flatten)]
    Manual(Manual),
}

#[derive(Subcommand)]
pub enum Template {
    /// Make a VM template from a cloud image. If the command is interrupted, run it again to finish
    Create(Box<Create>),
}

impl Command {
    pub async fn run(self, program: clap::Command) -> anyhow::Result<ExitCode> {
        match self {
            Self::Doctor(doctor) => return doctor.run().await,
            Self::Template(Template::Create(create)) => return create.run().await,
            Self::Crds => print(pontoon_capi_api::crds_yaml()?)?,
            Self::Manual(manual) => manual.write(program)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
