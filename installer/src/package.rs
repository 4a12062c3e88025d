//! The release's files, which lie beside the installer.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::command::run;
use crate::report::listed;

pub const NAME: &str = "pontoon-agent";
const SUMS: &str = "SHA256SUMS";

/// The agent's .deb.
pub struct Package {
    pub version: String,
    pub content: Vec<u8>,
    pub sha256: String,
    /// The part of clusterctl's config that says where the release's provider is.
    pub clusterctl: Option<String>,
}

pub fn sha256(content: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, content))
}

/// Each file's name and checksum.
fn checksums(folder: &Path) -> Result<Vec<(String, String)>> {
    let text = String::from(pontoon_input::decode(&read(&folder.join(SUMS))?));
    let entry = |line: &str| {
        let (sum, name) = line.trim().split_once(char::is_whitespace)?;
        Some((
            name.trim_start().trim_start_matches('*').trim_start_matches("./").into(),
            sum.to_ascii_lowercase(),
        ))
    };
    Ok(text.split(['\r', '\n']).filter_map(entry).collect())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    ensure!(path.is_file(), "there is no {}: copy it from the release's dist/", path.display());
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn read_verified(path: &Path) -> Result<Vec<u8>> {
    let (content, folder) = (read(path)?, path.parent().unwrap_or(path));
    let sum = sha256(&content);
    let is_listed = checksums(folder)?.iter().any(|(name, its)| path.ends_with(name) && *its == sum);
    ensure!(
        is_listed,
        "{} does not match its checksum in {}: copy both again",
        path.display(),
        folder.join(SUMS).display()
    );
    Ok(content)
}

fn find() -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot find this program's folder: give --package")?;
    let folder = program.parent().unwrap_or(&program);
    let names = fs::read_dir(folder)?.flatten().filter_map(|file| file.file_name().into_string().ok());
    let mut found = Vec::from_iter(
        names.filter(|name| name.starts_with(&format!("{NAME}_")) && name.ends_with("_amd64.deb")),
    );
    found.sort();
    // dist/ keeps older versions, of which its checksums say nothing.
    let sums = checksums(folder).unwrap_or_default();
    let is_listed = |name: &String| sums.iter().any(|(listed, _)| listed == name);
    if found.iter().any(is_listed) {
        found.retain(is_listed);
    }
    match &found[..] {
        [] => bail!(
            "there is no {NAME}_*_amd64.deb in {}: copy all of dist/ there, or give --package",
            folder.display()
        ),
        [only] => Ok(folder.join(only)),
        _ => bail!("there are several packages ({}): give --package", listed(found)),
    }
}

impl Package {
    pub fn load(given: Option<&Path>) -> Result<Self> {
        let path = given.map_or_else(find, |given| Ok(std::path::absolute(given)?))?;
        let content = read_verified(&path)?;
        let shown = run("`dpkg-deb --show`", &["dpkg-deb", "--show", &path.to_string_lossy()], b"")?;
        let (name, version) = shown.trim().split_once('\t').unwrap_or_default();
        ensure!(name == NAME, "{} is the package {name}, not {NAME}", path.display());
        let clusterctl = Some(path.with_file_name("clusterctl.yaml")).filter(|path| path.exists());
        let clusterctl = clusterctl.map(|path| read_verified(&path)).transpose()?;
        let clusterctl = clusterctl.map(|bytes| pontoon_input::decode(&bytes).into_owned());
        Ok(Self { version: version.into(), sha256: sha256(&content), content, clusterctl })
    }
}
