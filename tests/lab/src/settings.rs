//! A YAML file that tests edit.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;

pub struct Settings(pub PathBuf);

impl Settings {
    /// Applies a JSON merge patch.
    pub fn patch(&self, patch: &Value) -> Result<()> {
        let mut settings = if self.0.exists() { self.read()? } else { Value::Null };
        merge(&mut settings, patch);
        // Whoever watches the file must never see half of it.
        let draft = self.0.with_extension("draft");
        std::fs::write(&draft, serde_saphyr::to_string(&settings)?)?;
        Ok(std::fs::rename(draft, &self.0)?)
    }

    fn read(&self) -> Result<Value> {
        Ok(serde_saphyr::from_str(&std::fs::read_to_string(&self.0)?)?)
    }
}

/// Applies a JSON merge patch (RFC 7386): objects merge, `null` removes, all else replaces.
pub fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else {
        *target = patch.clone();
        return;
    };
    let mut fields = target.as_object_mut().map(std::mem::take).unwrap_or_default();
    for (key, change) in changes {
        if change.is_null() {
            fields.remove(key);
        } else {
            merge(fields.entry(key).or_insert(Value::Null), change);
        }
    }
    *target = fields.into();
}
