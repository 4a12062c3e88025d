//! What an installation was asked to be, and what it has made. It is shared by all hosts, and root's alone.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::settings::Options;

const FOLDER: &str = "/etc/pve/priv/pontoon";
const VERSION: u64 = 2;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    version: u64,
    pub id: String,
    /// With the defaults filled in, so that a later run does not choose others.
    pub settings: Options,
    /// Each is noted before the command that makes it. Nothing else is ever removed.
    pub made: Vec<String>,
    pub vmids: BTreeMap<String, u32>,
    /// For each container, the settings that its config files were last brought to.
    #[serde(default)]
    pub configured: BTreeMap<String, Options>,
    /// Earlier settings, oldest first, of which the containers may still have a part. A finished change leaves none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub superseded: Vec<Options>,
    pub tokens: BTreeMap<String, String>,
    pub certificates: BTreeMap<String, Certificate>,
    pub removing: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Certificate {
    pub ca: String,
    pub cert: String,
    pub key: String,
    /// In seconds since 1970.
    pub expires: i64,
}

/// Whole or not at all, and never readable by others. It uses no chmod, which /etc/pve refuses.
pub fn write_private(path: &Path, text: &str) -> Result<()> {
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        let draft = path.with_added_extension("new");
        let _ = fs::remove_file(&draft);
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

impl Record {
    pub fn new(name: &str) -> Self {
        let id = hex::encode(&uuid::Uuid::new_v4().as_bytes()[8..]);
        Self { name: name.into(), version: VERSION, id, ..Self::default() }
    }

    pub fn load_all() -> Result<Vec<Self>> {
        let files = match fs::read_dir(FOLDER) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            read => read.with_context(|| format!("cannot read {FOLDER}"))?,
        };
        let mut paths = files.map(|file| Ok(file?.path())).collect::<Result<Vec<_>>>()?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
        paths.sort();
        let load = |path: &PathBuf| {
            let text =
                pontoon_input::read_text(path).with_context(|| format!("cannot read {}", path.display()))?;
            Self::parse(&text, path)
        };
        paths.iter().map(load).collect()
    }

    fn parse(text: &str, path: &Path) -> Result<Self> {
        let shown = path.display();
        // The parser's own message could quote a secret.
        let damaged = || format!("{shown} is damaged: restore it from a backup of /etc/pve");
        let stored: Value = serde_json::from_str(text).ok().with_context(damaged)?;
        let version = stored["version"].as_u64().with_context(damaged)?;
        ensure!(
            version <= VERSION,
            "{shown} has version {version}: use the newer setup-proxmox that wrote it"
        );
        let mut record: Self = serde_json::from_value(stored).ok().with_context(damaged)?;
        ensure!(
            path.file_name() == record.path().file_name(),
            "{shown} is a copy of {}.json: move it out of {FOLDER}",
            record.name
        );
        if version == 1 {
            // Its settings could not change.
            record.configured =
                record.vmids.keys().map(|name| (name.clone(), record.settings.clone())).collect();
        }
        Ok(Self { version: VERSION, ..record })
    }

    pub fn path(&self) -> PathBuf {
        format!("{FOLDER}/{}.json", self.name).into()
    }

    /// Stands in the notes of whatever has notes, since a name or a VMID can be taken over.
    pub fn mark(&self) -> String {
        format!("pontoon-setup {} {}", self.name, self.id)
    }

    pub fn save(&self) -> Result<()> {
        write_private(&self.path(), &(serde_json::to_string_pretty(self)? + "\n"))
    }

    pub fn delete(&self) -> Result<()> {
        fs::remove_file(self.path())?;
        // It stays if another installation has a record there.
        let _ = fs::remove_dir(FOLDER);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Record> {
        Record::parse(text, Path::new("k8s.json"))
    }

    #[test]
    fn each_version_opens_whole() {
        let [first, second] =
            [include_str!("../fixtures/record-v1.json"), include_str!("../fixtures/record-v2.json")];
        let second: Value = serde_json::from_str(second).unwrap();
        for text in [first, &second.to_string()] {
            assert_eq!(serde_json::to_value(parse(text).unwrap()).unwrap(), second);
        }
    }

    #[test]
    fn a_damaged_record_is_refused_without_its_content() {
        let text = include_str!("../fixtures/record-v2.json").replace("1900000000", r#""hunter2""#);
        let message = format!("{:#}", parse(&text).err().unwrap());
        assert!(message.contains("is damaged") && !message.contains("hunter2"), "{message}");
    }
}
