//! What `scripts/package` makes: the files, the images in a real registry, and the .deb in a real LXC container.

mod container;
mod files;
mod registry;

use std::path::Path;

use pontoon_e2e::in_checkout;
use pontoon_lab::{Command, Host, binary};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DEB: &str = concat!("pontoon-agent_", env!("CARGO_PKG_VERSION"), "_amd64.deb");

/// `scripts/package`, on the programs that `scripts/test` has linked statically.
fn package(host: &Host, out: &Path) -> Command {
    let command = host.command(in_checkout("scripts/package"));
    command.arg("--profile=dev").arg("--binaries").arg(binary("")).arg("--out").arg(out)
}

fn shell(host: &Host, dir: &Path, script: &str) -> Command {
    host.command("bash").args(["-euo", "pipefail", "-c", &format!("cd \"$0\"; {script}")]).arg(dir)
}
