//! The cloud image, and its checksum.

use anyhow::{Context, Result, anyhow};
use pontoon_proxmox::Checksum;
use url::Url;

use crate::host::Host;
use crate::installation::Installation;
use crate::settings::Settings;

const DEBIAN_FOLDER: &str = "https://cloud.debian.org/images/cloud/trixie/latest";
const DEBIAN_FILE: &str = "debian-13-generic-amd64.qcow2";

pub struct Image {
    /// The name of the template. Each image has its own, since a template is never replaced.
    pub name: String,
    pub url: Url,
    /// Debian's is read from its list, which changes with each of its builds.
    pub checksum: Option<Checksum>,
}

impl Image {
    pub fn of(settings: &Settings) -> Result<Self> {
        if !settings.has("template-url") {
            let url = format!("{DEBIAN_FOLDER}/{DEBIAN_FILE}").parse()?;
            return Ok(Self { name: format!("{}-debian-13", settings.name), url, checksum: None });
        }
        let checksum: Checksum = settings.text("template-checksum").parse().context("--template-checksum")?;
        let url = pontoon_template::web_address(settings.text("template-url"))
            .map_err(|why| anyhow!("--template-url: {why}"))?;
        Ok(Self {
            name: format!("{}-image-{:.8}", settings.name, checksum.hex()),
            url,
            checksum: Some(checksum),
        })
    }

    /// The checksum of what the URL gives now.
    pub fn current_checksum(&self, installation: &Installation) -> Result<Checksum> {
        self.checksum.clone().map_or_else(|| debians_checksum(&installation.cluster.local), Ok).map_err(|error| {
            anyhow!(
                "{error:#}\nThe VM template needs Debian's checksums. Set https_proxy if this host needs a proxy, give \
                 another image with --template-url and --template-checksum, or go without --template"
            )
        })
    }
}

/// It uses wget, with which Proxmox downloads the image too.
pub fn debians_checksum(host: &Host) -> Result<Checksum> {
    let list = format!("{DEBIAN_FOLDER}/SHA512SUMS");
    let sums =
        host.run(&["wget", "--no-verbose", "--timeout=20", "--tries=2", "--output-document=-", &list])?;
    find_checksum(&sums, DEBIAN_FILE).with_context(|| format!("{list} has no checksum of {DEBIAN_FILE}"))
}

/// Reads a list as `sha512sum` writes it.
fn find_checksum(sums: &str, file: &str) -> Option<Checksum> {
    let mut entries = sums.lines().filter_map(|line| line.split_once(' '));
    entries.find(|(_, name)| name.trim().trim_start_matches('*') == file)?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_files_own_line_counts() {
        let [other, own] = ["a", "b"].map(|digit| digit.repeat(128));
        let sums = format!("{other}  x-{DEBIAN_FILE}\n{other}  {DEBIAN_FILE}.xz\r\n{own} *{DEBIAN_FILE}\r\n");
        assert_eq!(find_checksum(&sums, DEBIAN_FILE).unwrap().hex(), own);
        assert_eq!(find_checksum(&format!("<html> {DEBIAN_FILE}"), DEBIAN_FILE), None);
    }
}
