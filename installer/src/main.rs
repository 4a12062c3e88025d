//! `setup-proxmox`: installs, changes, checks and removes Pontoon on a Proxmox VE cluster.
//!
//! Start reading at `install.rs`. Each part, such as `sdn` or `storage`, looks at what exists and takes only the steps
//! that are missing. A thing is noted in the record before it is made. So any run can be interrupted and repeated, and
//! a removal takes only what is ours.

mod access;
mod addresses;
mod agent;
mod api;
mod check;
mod cli;
mod cluster;
mod command;
mod containers;
mod firewall;
mod guests;
mod host;
mod install;
mod installation;
mod kernel;
mod outputs;
mod package;
mod probe;
mod proposal;
mod record;
mod remove;
mod report;
mod sdn;
mod settings;
mod storage;
mod traffic;
mod vm_template;

use std::fs::File;
use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::{Mode, umask};

use self::api::Api;
use self::cli::Action;
use self::cluster::Cluster;
use self::installation::Installation;
use self::record::Record;
use self::report::{listed, printable, say};
use self::settings::{Options, Settings, complete};

const LOCK: &str = "/run/lock/pontoon-setup";

fn main() -> ExitCode {
    let (action, given) = cli::parse();
    match run(&action, given) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", printable(format_args!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

fn run(action: &Action, mut given: Options) -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "run this as root on a Proxmox VE host");
    // What the hosts get must be readable by all. Secrets are written with a mode of their own.
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let lock = File::create(LOCK).with_context(|| format!("cannot open {LOCK}"))?;
    lock.try_lock().ok().context("setup-proxmox is already running on this host: wait until it has ended")?;
    let api = Api::new()?;
    api.runtime.spawn(async {
        if tokio::signal::ctrl_c().await.is_ok() {
            eprintln!("\nInterrupted. Run the same command again to go on.");
            std::process::exit(130);
        }
    });

    let (name, cluster) = (&action.name, Cluster::read(&api)?);
    if !action.check {
        cluster.check_quorum()?;
    }
    let (mut own, others): (Vec<_>, Vec<_>) =
        Record::load_all()?.into_iter().partition(|record| record.name == *name);
    let others = others
        .iter()
        .map(|record| Settings::recorded(&record.name, &record.settings))
        .collect::<Result<Vec<_>>>()?;
    let known = listed(others.iter().map(|other| &other.name));
    let mut proposed = None;
    let settings = match own.first() {
        Some(record) if action.check => Settings::recorded(name, &record.settings)?,
        Some(record) if action.remove => complete::for_removal(name, &record.settings, &given)?,
        Some(record) => complete::for_later_run(record, &given, &action.without, &cluster, &others)?,
        None if action.remove => {
            say(format!("{name} is not set up, so there is nothing to remove. Set up: {known}."));
            return Ok(());
        }
        None if action.check || !action.without.is_empty() => {
            bail!("{name} is not set up: give another --name. Set up: {known}")
        }
        None => {
            if !complete::missing(&given).is_empty() && (action.yes || std::io::stdin().is_terminal()) {
                given = proposal::complete(given, &api, &cluster, &others, !action.no_probe)?;
                proposed = Some(cli::command_line(name, &given)?);
            }
            complete::for_first_run(name, given, &cluster, &others)?
        }
    };
    let mut installation =
        Installation::new(api, cluster, own.pop().unwrap_or_else(|| Record::new(name)), settings, others)?;
    installation.restricts_tokens = action.restrict_tokens;
    if action.check {
        installation.dry_run = false;
        check::run(&installation)
    } else if action.remove {
        remove::run(installation, action)
    } else {
        install::run(installation, action, proposed)
    }
}
