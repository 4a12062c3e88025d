//! Keeps secrets out of the report. It reads no file of keys or tokens, so these rules are for the agent's config, the
//! options, and whatever a log may have quoted.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use lbagent_config::{Config, DEFAULT_PATH};
use regex::Regex;
use serde_json::Value;

use crate::record::Record;

const HIDDEN: &str = "(hidden)";
/// A shorter password stands in other words too, and the gaps would spell it out.
const SHORTEST_SEARCHED: usize = 6;

/// What the first group matches is kept.
static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let patterns = [
        r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\z)",
        r#"(?i)((?:password|secret|token)["']?(?: *[:=] *| +["'])).+"#,
        r"(://)[^/\s]*@",
        r"(://\S*?\?)\S+",
    ];
    patterns.into_iter().filter_map(|pattern| Regex::new(pattern).ok()).collect()
});

#[derive(Default)]
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn of(record: &Record) -> Self {
        let key_lines =
            record.certificates.values().flat_map(|it| it.key.lines()).filter(|line| !line.starts_with('-'));
        Self(record.tokens.values().map(String::as_str).chain(key_lines).map(Into::into).collect())
    }

    /// Returns the config without its comments and passwords. In a file that is not valid, any value may be a password.
    pub fn take_from_config(&mut self, text: &str) -> Result<String> {
        let left_out = "it is not valid, so it is left out: see `lbagent check`";
        let mut config: Value = serde_saphyr::from_str(text).ok().context(left_out)?;
        self.take_passwords(&mut config);
        Config::parse(text, Path::new(DEFAULT_PATH)).ok().context(left_out)?;
        Ok(serde_saphyr::to_string(&config)?)
    }

    fn take_passwords(&mut self, value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.take_passwords(item)),
            Value::Object(fields) => {
                for (key, field) in fields {
                    if key.eq_ignore_ascii_case("password") {
                        let password = std::mem::replace(field, HIDDEN.into());
                        self.0.push(password.as_str().map_or_else(|| password.to_string(), Into::into));
                    } else {
                        self.take_passwords(field);
                    }
                }
            }
            _ => {}
        }
    }

    pub fn hide(&self, text: &str) -> String {
        let known = self.0.iter().filter(|secret| secret.len() >= SHORTEST_SEARCHED);
        let text = known.fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN));
        PATTERNS
            .iter()
            .fold(text, |text, pattern| pattern.replace_all(&text, format!("${{1}}{HIDDEN}")).into_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../../../lbagent/config/src/sample.yaml");

    #[test]
    fn a_config_loses_its_passwords_and_comments_however_they_are_written() {
        for written in [
            "password: hunter2",
            "PassWord: 'hunter2'",
            "password: >-\n        hunter2",
            "password: x # hunter2",
        ] {
            let mut secrets = Secrets::default();
            let shown = secrets.take_from_config(&SAMPLE.replace("password: change-me", written)).unwrap();
            assert!(shown.contains("64512") && !shown.contains("hunter2"), "{shown}");
        }
        for broken in ["pasword: hunter2", "password: 'hunter2"] {
            let error = Secrets::default()
                .take_from_config(&SAMPLE.replace("password: change-me", broken))
                .unwrap_err();
            assert!(!format!("{error:#}").contains("hunter2"));
        }
    }

    #[test]
    fn a_log_loses_the_known_secrets_and_whatever_looks_like_one() {
        let mut record = Record::new("k8s");
        record.tokens.insert("ccm".into(), "hunter2-token".into());
        let mut secrets = Secrets::of(&record);
        secrets.take_from_config(&SAMPLE.replace("change-me", "hunter2-bgp")).unwrap();
        for line in [
            "refused hunter2-token",
            "bird: near hunter2-bgp",
            "password \"hunter2\";",
            "-----BEGIN EC PRIVATE KEY-----\nhunter2\n-----END EC PRIVATE KEY-----",
            "template-url: https://me:hunter2@example.com/a.img",
            "template-url: https://example.com/a.img?signature=hunter2",
        ] {
            let shown = secrets.hide(&format!("before\n{line}\nafter"));
            assert!(
                shown.starts_with("before\n") && shown.ends_with("\nafter") && !shown.contains("hunter2"),
                "{shown}"
            );
        }
    }
}
