//! The command line.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches};

use crate::command::quoted;
use crate::settings::options::{self, Definition, GROUPS, Kind, Later};
use crate::settings::{Options, values};

const DEFAULT_NAME: &str = "k8s";

/// Create a private network for Kubernetes nodes, a load balancer for them, and the credentials that clusters need
///
/// Run this as root on a Proxmox VE host. With no options it proposes everything, and asks before it changes anything.
/// Run it again to repair, upgrade or change the installation.
///
/// The outside network is the one that your clients use, usually that of vmbr0.
#[derive(clap::Parser)]
#[command(name = "setup-proxmox", version, args_override_self = true, max_term_width = 100)]
pub struct Action {
    /// The name of the installation
    #[arg(long, default_value = DEFAULT_NAME, value_parser = values::installation_name)]
    pub name: String,
    /// Run the checks and print the plan, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Accept the proposal for the addresses that are not given, without a question
    #[arg(long)]
    pub yes: bool,
    /// Test the installation without disturbing it, and write a report that holds no secrets
    #[arg(long, conflicts_with_all = ["remove", "dry_run", "without"])]
    pub check: bool,
    /// Remove everything that was created for this installation
    #[arg(long)]
    pub remove: bool,
    /// With --remove or --without, go on even if what is removed may be in use
    #[arg(long, requires = "removal")]
    pub force: bool,
    /// Take away metrics, admin-sources, pool=NAME, network=NAME or bgp-peer=ADDRESS
    #[arg(long, value_name = "OPTION", value_parser = removable)]
    pub without: Vec<String>,
    /// Take from the tokens every privilege that they do not need. Upgrade the Cluster API provider first
    #[arg(long, conflicts_with_all = ["remove", "check"])]
    pub restrict_tokens: bool,
    /// Do not use ARP to check that the addresses are free
    #[arg(long)]
    pub no_probe: bool,
    /// Do not end by sending test traffic
    #[arg(long)]
    pub no_traffic_test: bool,
    /// The agent's .deb [default: the one in this program's folder]
    #[arg(long, value_name = "FILE")]
    pub package: Option<PathBuf>,
}

/// Gives the option's key in the record.
fn removable(text: &str) -> Result<String> {
    let (key, name) = text.split_once('=').unwrap_or((text, ""));
    let definition =
        options::all().find(|definition| definition.key == key && definition.later == Later::Remove);
    let is_named = matches!(definition.context("it cannot be taken away: see --help")?.kind, Kind::Named(_));
    ensure!(is_named != name.is_empty(), "write {key}{}", if is_named { "=NAME" } else { " alone" });
    let name = name.parse::<std::net::IpAddr>().map_or(name.into(), |address| address.to_string());
    Ok(if is_named { format!("{key}:{name}") } else { key.into() })
}

fn argument(heading: &'static str, definition: &'static Definition) -> Arg {
    let argument = Arg::new(definition.key)
        .long(definition.key)
        .help(definition.help)
        .help_heading(heading)
        .conflicts_with("check");
    let argument =
        argument.value_parser(|text: &str| definition.read(text).map_err(|error| format!("{error:#}")));
    match definition.kind {
        Kind::Switch => argument.num_args(0).default_missing_value("yes"),
        Kind::Named(_) => argument.value_name(definition.value).action(ArgAction::Append),
        Kind::One(_) | Kind::List(_) => argument.value_name(definition.value),
    }
}

fn given(matches: &ArgMatches) -> Options {
    options::all()
        // A switch that is not given has a default value.
        .filter(|definition| {
            matches.value_source(definition.key) == Some(clap::parser::ValueSource::CommandLine)
        })
        .filter_map(|definition| matches.get_many::<(String, String)>(definition.key))
        .flatten()
        .cloned()
        .collect()
}

/// Gives what to do, and the options that describe the installation.
pub fn parse() -> (Action, Options) {
    let arguments = GROUPS
        .iter()
        .flat_map(|(heading, group)| group.iter().map(|definition| argument(heading, definition)));
    let removal = clap::ArgGroup::new("removal").args(["remove", "without"]);
    let matches = Action::command().args(arguments).group(removal).get_matches();
    (Action::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()), given(&matches))
}

/// The command that gives these options.
pub fn command_line(name: &str, given: &Options) -> Result<String> {
    let mut words =
        vec![quoted([std::env::args_os().next().unwrap_or_default().to_string_lossy().as_ref()])?];
    if name != DEFAULT_NAME {
        words.push(format!("--name {name}"));
    }
    for definition in options::all() {
        for (_, value) in given.iter().filter(|(key, _)| key.split(':').next() == Some(definition.key)) {
            words.push(format!("--{}", definition.key));
            if !matches!(definition.kind, Kind::Switch) {
                words.push(quoted([value.as_str()])?);
            }
        }
    }
    Ok(words.join(" "))
}
