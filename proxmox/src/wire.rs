//! Tolerant reading of replies. Proxmox does not check them against its schema: numbers come as strings,
//! booleans as 0 or 1, and a false value is often left out.

use serde_json::Value;

/// The fields of an object in a reply.
pub trait Fields {
    fn text(&self, key: &str) -> Option<String>;
    fn number(&self, key: &str) -> Option<u64>;
    fn flag(&self, key: &str) -> bool;
    /// A list kept in one string, such as tags or content types.
    fn words(&self, key: &str) -> Vec<String>;
}

impl Fields for Value {
    fn text(&self, key: &str) -> Option<String> {
        text(self.get(key)?)
    }

    fn number(&self, key: &str) -> Option<u64> {
        number(&self.text(key)?)
    }

    fn flag(&self, key: &str) -> bool {
        self.text(key).is_some_and(|text| is_true(&text))
    }

    fn words(&self, key: &str) -> Vec<String> {
        words(&self.text(key).unwrap_or_default())
    }
}

pub(crate) fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(flag) => Some(u8::from(*flag).to_string()),
        _ => None,
    }
}

/// Perl prints large numbers as floats.
pub(crate) fn number(text: &str) -> Option<u64> {
    let float = || text.parse::<f64>().ok().filter(|n| n.is_finite() && *n >= 0.0).map(|n| n as u64);
    text.parse().ok().or_else(float)
}

pub(crate) fn is_true(text: &str) -> bool {
    ["1", "true", "yes", "on"].iter().any(|word| text.eq_ignore_ascii_case(word))
}

pub(crate) fn words(text: &str) -> Vec<String> {
    text.split([';', ',', ' ']).filter(|word| !word.is_empty()).map(String::from).collect()
}

/// Reads every entry of a list, or none: a list with an entry dropped would pass for a complete one.
pub(crate) fn list<T>(data: &Value, entry: impl Fn(&Value) -> Option<T>) -> Option<Vec<T>> {
    data.as_array()?.iter().map(entry).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn numbers_and_booleans_are_read_in_every_spelling() {
        let reply = json!({"a": 1, "b": "1", "c": true, "d": 1.0, "zero": "0", "big": 1.5e10, "minus": -1});
        assert!(["a", "b", "c"].iter().all(|key| reply.flag(key)));
        assert!(["a", "b", "d"].iter().all(|key| reply.number(key) == Some(1)));
        assert!(!reply.flag("zero") && !reply.flag("absent"));
        assert_eq!((reply.number("big"), reply.number("minus")), (Some(15_000_000_000), None));
    }
}
