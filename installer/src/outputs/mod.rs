//! The files that the user takes away.

mod clusterctl;
mod credentials;
mod summary;

use std::path::Path;

use anyhow::{Context, Result};

pub use self::credentials::{proxmox_ca, proxmox_urls};
pub use self::summary::summary;
use crate::containers::Container;
use crate::installation::Installation;
use crate::package::{Package, sha256};
use crate::record::write_private;
use crate::report::warn;

const REMOVE: &str = r#"[ ! -e "$2" ] || if echo "$1  $2" | sha256sum --check --status; then rm "$2"; fi
rmdir "/root/pontoon/$3" /root/pontoon 2>/dev/null || true"#;

pub fn check(installation: &Installation) -> Result<()> {
    credentials::check(installation)?;
    clusterctl::ssh_keys(installation).map(drop)
}

fn ssh_config(first: &Container) -> String {
    format!(
        "# ssh -F ssh_config USER@NODE-ADDRESS\nHost *\n  ProxyCommand ssh root@{} pct exec {} -- ip netns exec LB nc %h %p\n",
        first.host.address,
        first.id()
    )
}

/// With the content's checksum, so that a file that the user has edited is neither replaced nor removed.
fn claim(installation: &Installation, path: &Path, content: &[u8]) -> String {
    format!("output {} {} {}", installation.cluster.local.name, sha256(content), path.display())
}

pub fn install(installation: &Installation, containers: &[Container], deb: &Package) -> Result<()> {
    // Only a dry run lacks the credentials.
    let mut files = vec![
        ("helm-values.yaml", credentials::helm_values(installation)?),
        ("secrets.yaml", credentials::secrets(installation)?),
        ("clusterctl.yaml", Some(clusterctl::config(installation, deb)?)),
        ("clusterctl.env", Some(clusterctl::environment(installation))),
    ];
    files.extend(
        containers
            .first()
            .filter(|_| !installation.settings.flat)
            .map(|first| ("ssh_config", Some(ssh_config(first)))),
    );
    for (name, text) in files {
        let path = Path::new(installation.settings.text("output")).join(name);
        let present = path
            .exists()
            .then(|| std::fs::read(&path))
            .transpose()
            .with_context(|| format!("cannot read {}", path.display()))?;
        match present {
            Some(present) if text.as_ref().is_some_and(|text| text.as_bytes() == present) => {}
            Some(present) if !installation.owns(&claim(installation, &path, &present)) => {
                warn(format!(
                    "{} is not as it was written, and is left alone: move it away to get a new one",
                    path.display()
                ));
            }
            _ => installation.step(format!("write {}", path.display()), || {
                let text = text.context("the credentials are missing from the record")?;
                installation.claim(&claim(installation, &path, text.as_bytes()))?;
                write_private(&path, &text)
            })?,
        }
    }
    Ok(())
}

pub fn remove(installation: &Installation) -> Result<()> {
    for thing in installation.all_made("output") {
        if let [name, checksum, path] = Vec::from_iter(thing.splitn(3, ' '))[..]
            && let Some(host) = installation.cluster.find(name)
        {
            let delete = || {
                host.shell(
                    &format!("removing {path}"),
                    REMOVE,
                    &[checksum, path, &installation.settings.name],
                    b"",
                )
            };
            installation.removing(
                &format!("output {thing}"),
                format!("remove {path} on {name}, unless it was edited"),
                delete,
            )?;
        }
    }
    Ok(())
}
