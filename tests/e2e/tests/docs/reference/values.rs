//! The charts' values, from the comment above each.

use pontoon_e2e::read;
use regex::Regex;
use serde_json::Value;

/// The comment above each key that has one, by the key's JSON pointer, in the file's order.
fn comments(yaml: &str) -> Vec<(String, String)> {
    let key = Regex::new(r"^( *)([A-Za-z][\w.-]*):").unwrap();
    let (mut found, mut path, mut comment) = (Vec::new(), Vec::new(), Vec::new());
    for line in yaml.lines() {
        if let Some(words) = line.trim().strip_prefix('#') {
            comment.push(words.trim());
            continue;
        }
        if let Some((_, [indent, name])) = key.captures(line).map(|found| found.extract()) {
            path.truncate(indent.len() / 2);
            path.push(name);
            if !comment.is_empty() {
                found.push((format!("/{}", path.join("/")), comment.join(" ")));
            }
        }
        comment.clear();
    }
    found
}

fn table(chart: &str) -> String {
    let yaml = read(format!("{chart}/values.yaml"));
    let (values, comments): (Value, _) = (serde_saphyr::from_str(&yaml).unwrap(), comments(&yaml));
    let is_section =
        |pointer: &str| comments.iter().any(|(other, _)| other.starts_with(&format!("{pointer}/")));

    let mut sections = vec![String::new()];
    while let Some(section) = sections.pop() {
        for name in values.pointer(&section).unwrap().as_object().unwrap().keys() {
            let pointer = format!("{section}/{name}");
            if is_section(&pointer) {
                sections.push(pointer);
            } else {
                let is_described = comments.iter().any(|(other, _)| *other == pointer);
                assert!(is_described, "{chart}/values.yaml has no comment above {pointer}");
            }
        }
    }

    let rows = comments.iter().map(|(pointer, comment)| {
        let default = match values.pointer(pointer).unwrap().to_string() {
            _ if is_section(pointer) => String::new(),
            long if long.len() > 60 => format!("see [values.yaml](../../{chart}/values.yaml)"),
            short => format!("`{short}`"),
        };
        [format!("`{}`", pointer[1..].replace('/', ".")), default, super::plain(comment)]
    });
    super::table(["Value", "Default", "Meaning"], rows)
}

#[test]
fn the_page_has_every_value_of_both_charts() {
    let page = format!(
        "# Helm values\n\n## The cloud controller manager\n\n{}\n## The Cluster API provider\n\n{}",
        table("chart"),
        table("capi/chart"),
    );
    super::assert_current("helm-values.md", &page);
}
