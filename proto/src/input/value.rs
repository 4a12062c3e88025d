//! Reading single values and maps of a [`Document`].

use std::any::type_name;
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use super::tree::{Content, Node};
use super::{Document, Mistake, one_line, parse_duration};
use crate::{parse_network, quoted};

/// A place in a document, which may hold nothing.
#[derive(Clone)]
pub struct Value<'a> {
    document: &'a Document,
    key: String,
    line: usize,
    found: Found,
}

#[derive(Clone)]
enum Found {
    Nothing,
    /// Nothing, under a parent whose mistake has been reported.
    Unreadable,
    Text(String),
    List(Vec<Arc<Node>>),
    Map(Vec<Arc<Node>>),
}

impl<'a> Value<'a> {
    pub(super) fn root(document: &'a Document, node: Option<Arc<Node>>) -> Self {
        let nothing = Self { document, key: String::new(), line: 1, found: Found::Nothing };
        node.map_or(nothing.clone(), |node| nothing.child(String::new(), &node))
    }

    fn child(&self, key: String, node: &Node) -> Self {
        let found = match &node.content {
            Content::Text(text) if !text.trim().is_empty() => Found::Text(text.trim().into()),
            Content::Null | Content::Text(_) => Found::Nothing,
            Content::List(items) => Found::List(items.clone()),
            Content::Map(pairs) => Found::Map(pairs.clone()),
        };
        Self { document: self.document, key, line: node.line, found }
    }

    /// False for a missing key, a null and an empty string.
    pub fn is_present(&self) -> bool {
        !matches!(self.found, Found::Nothing | Found::Unreadable)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.found, Found::Map(_))
    }

    pub fn is_list(&self) -> bool {
        matches!(self.found, Found::List(_))
    }

    /// Records a mistake at this place.
    pub fn mistake(&self, message: impl Display) {
        self.document.mistakes.borrow_mut().push(Mistake {
            file: self.document.file.clone(),
            line: Some(self.line),
            key: self.key.clone(),
            message: one_line(&message.to_string()),
        });
    }

    /// Records the error, if it is one.
    pub fn check<T>(&self, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|error| self.mistake(error)).ok()
    }

    /// Records a mistake if nothing is here.
    pub fn required(self) -> Self {
        if matches!(self.found, Found::Nothing) {
            self.mistake("is missing: add it");
        }
        self
    }

    /// The trimmed text. It is never quoted in a mistake, so secrets are read with this.
    pub fn text(&self) -> Option<String> {
        match &self.found {
            Found::Text(text) => return Some(text.clone()),
            Found::List(_) | Found::Map(_) => self.mistake("must be a single value, not a list or a map"),
            Found::Nothing | Found::Unreadable => {}
        }
        None
    }

    pub fn parse<T: FromStr<Err: Display>>(&self) -> Option<T> {
        let text = self.text()?;
        self.check(text.parse().map_err(|error: T::Err| {
            // The errors of the standard library name neither the value nor what would do.
            let expected = match type_name::<T>().rsplit("::").next() {
                Some("u8") => "a whole number from 0 to 255",
                Some("u16") => "a whole number from 0 to 65535",
                Some("u32" | "u64" | "usize") => "a whole number, or is too large",
                Some("f32" | "f64") => "a number such as 0.5",
                Some("IpAddr") => "an IP address such as 192.0.2.1",
                Some("IpNet") => "an address and prefix such as 192.0.2.1/24",
                Some("SocketAddr") => "an address and port such as 192.0.2.1:80 or [2001:db8::1]:80",
                _ => return error.to_string(),
            };
            format!("{} is not {expected}", quoted(&text))
        }))
    }

    pub fn boolean(&self) -> Option<bool> {
        let text = self.text()?;
        self.check(match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err(format!("{} is neither true nor false", quoted(&text))),
        })
    }

    pub fn duration(&self) -> Option<Duration> {
        self.check(parse_duration(&self.text()?))
    }

    /// A list's items. Text is split at commas, and a lone map is a list of one.
    pub fn list(&self) -> Vec<Self> {
        match &self.found {
            Found::Nothing | Found::Unreadable => Vec::new(),
            Found::Map(_) => vec![self.clone()],
            Found::Text(text) => (text.split(',').map(str::trim).filter(|item| !item.is_empty()))
                .map(|item| Self { found: Found::Text(item.into()), key: self.key.clone(), ..*self })
                .collect(),
            Found::List(items) => (items.iter().enumerate())
                .map(|(index, item)| self.child(format!("{}[{index}]", self.key), item).required())
                .collect(),
        }
    }

    /// The items that parse, with a mistake for each that does not.
    pub fn parse_list<T: FromStr<Err: Display>>(&self) -> Vec<T> {
        self.list().iter().filter_map(Self::parse).collect()
    }

    /// CIDRs or single addresses.
    pub fn networks(&self) -> Vec<IpNet> {
        self.list().iter().filter_map(|item| item.check(parse_network(&item.text()?))).collect()
    }

    /// The keys here. Nothing at all is an empty map.
    pub fn map(&self) -> Map<'a> {
        let mut map =
            Map { place: self.clone(), pairs: Vec::new(), known: RefCell::default(), lenient: false.into() };
        match &self.found {
            Found::Map(nodes) => map.collect(nodes),
            Found::Text(_) | Found::List(_) => {
                self.mistake("must be a map of keys and values: check its colons and indentation");
                map.place.found = Found::Unreadable;
            }
            Found::Nothing | Found::Unreadable => {}
        }
        map
    }
}

/// A map that is being read. When dropped, it reports the keys that nobody asked for.
pub struct Map<'a> {
    place: Value<'a>,
    pairs: Vec<(String, Value<'a>)>,
    known: RefCell<Vec<&'static str>>,
    lenient: Cell<bool>,
}

fn normal(key: &str) -> String {
    key.trim().to_lowercase().replace(['-', '_'], "")
}

/// A key with no space after its colon takes in its value, which may be a secret.
fn shown(key: &str) -> String {
    let key = key.trim();
    let is_name = |character: &char| !character.is_whitespace() && !matches!(character, ':' | '=');
    let name: String = key.chars().take_while(is_name).take(80).collect();
    format!("{}{}", name.escape_debug(), if name.len() < key.len() { "..." } else { "" })
}

impl<'a> Map<'a> {
    fn path(&self, key: &str) -> String {
        let key = shown(key);
        if self.place.key.is_empty() { key } else { format!("{}.{key}", self.place.key) }
    }

    fn collect(&mut self, nodes: &[Arc<Node>]) {
        let (mut seen, mut merged) = (HashSet::new(), Vec::new());
        for [key, node] in nodes.as_chunks().0 {
            let Content::Text(name) = &key.content else {
                self.place.child(self.place.key.clone(), key).mistake("a key must be plain text");
                continue;
            };
            let value = Value { line: key.line, ..self.place.child(self.path(name), node) };
            if name == "<<" {
                merged.extend(Value { key: self.place.key.clone(), ..value }.list());
            } else if seen.insert(normal(name)) {
                self.pairs.push((normal(name), value));
            } else {
                value.mistake("is given twice: remove one");
            }
        }
        for source in merged {
            let pairs = std::mem::take(&mut source.map().pairs);
            self.pairs.extend(pairs.into_iter().filter(|(name, _)| seen.insert(name.clone())));
        }
    }

    /// The value of a key, whatever its letter case, hyphens and underscores.
    pub fn get(&self, key: &'static str) -> Value<'a> {
        self.known.borrow_mut().push(key);
        let wanted = normal(key);
        match self.pairs.iter().find(|(name, _)| *name == wanted) {
            Some((_, value)) => value.clone(),
            None => {
                let unreadable = matches!(self.place.found, Found::Unreadable);
                let found = if unreadable { Found::Unreadable } else { Found::Nothing };
                Value { key: self.path(key), found, ..self.place }
            }
        }
    }

    /// Whether the key is written, even with a blank value.
    pub fn has(&self, key: &str) -> bool {
        self.pairs.iter().any(|(name, _)| *name == normal(key))
    }

    /// As [`Self::get`], for a list that lets everybody in when it is empty. A blank is what a template leaves of
    /// an unset variable, so it must not count as empty.
    pub fn restriction(&self, key: &'static str) -> Value<'a> {
        let value = self.get(key);
        if self.has(key) && !value.is_list() && value.list().is_empty() {
            value.mistake("is blank: fill it in, or write [] to let everybody in");
        }
        value
    }

    /// Lets keys pass that are not read, as in another program's file.
    pub fn ignore_unknown(&self) {
        self.lenient.set(true);
    }
}

impl Drop for Map<'_> {
    fn drop(&mut self) {
        let mut known = self.known.take();
        known.sort_unstable();
        known.dedup();
        for (name, value) in &self.pairs {
            if !self.lenient.get() && !known.iter().any(|key| normal(key) == *name) {
                let hint = if name.contains(':') { "put a space after its colon; " } else { "" };
                value.mistake(format!("is not a known key: {hint}those here are {}", known.join(", ")));
            }
        }
    }
}
