//! What `scripts/package` makes: the files, a release in a real registry, and the .deb in a real LXC container.

mod container;
mod files;
mod no_registry;
mod registry;
mod release;
mod servers;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use pontoon_e2e::in_checkout;
use pontoon_lab::{Command, Host, binary};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DEB: &str = concat!("pontoon-agent_", env!("CARGO_PKG_VERSION"), "_amd64.deb");

/// `scripts/package`, on the programs that `scripts/test` has linked statically.
fn package(host: &Host, out: &Path) -> Command {
    let command = host.command(in_checkout("scripts/package"));
    command.arg("--profile=dev").arg("--binaries").arg(binary("")).arg("--out").arg(out)
}

/// The files in `dir`, which must be those that its SHA256SUMS lists and vouches for.
async fn checked_files(host: &Host, dir: &Path) -> Result<BTreeSet<String>> {
    let sums = shell(host, dir, "sha256sum --check --quiet --strict SHA256SUMS; cut -c 67- SHA256SUMS");
    let found = shell(host, dir, "find . -type f ! -name SHA256SUMS -printf '%P\\n'");
    let [sums, found] =
        [sums.run().await?, found.run().await?].map(|text| text.lines().map(String::from).collect());
    assert_eq!(sums, found);
    Ok(found)
}

/// The real clusterctl, with the `clusterctl.yaml` in `dist` as its only settings.
fn clusterctl(launcher: Command, home: &Path, dist: &Path, args: &str) -> Result<Command> {
    let config = home.join("clusterctl.yaml");
    std::fs::copy(dist.join("clusterctl.yaml"), &config)?;
    let command = launcher.launching(pontoon_lab::release::pinned()?.join("clusterctl"));
    let command = command.env("CLUSTERCTL_DISABLE_VERSIONCHECK", "true").env("HOME", home);
    Ok(command.arg("--config").arg(config).args(args.split(' ')))
}

fn shell(host: &Host, dir: &Path, script: &str) -> Command {
    host.command("bash").args(["-euo", "pipefail", "-c", &format!("cd \"$0\"; {script}")]).arg(dir)
}
