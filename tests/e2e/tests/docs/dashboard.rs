//! The dashboard's queries, run on what the programs export.

use pontoon_e2e::read;
use regex::Regex;
use serde_json::{Value, json};

use crate::{exported, promtool};

pub const DASHBOARD: &str = "chart/monitoring/dashboard.json";

/// Those of the panels and of the variables, as Grafana sends them while every variable is "All".
fn queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&read(DASHBOARD)).unwrap();
    let each = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let panels = each(&dashboard["panels"]).into_iter().filter(|panel| panel["type"] != "row");
    let targets = panels.flat_map(|panel| panel["targets"].as_array().expect("a panel's targets").clone());
    let mut queries: Vec<_> = targets.map(|target| text(&target["expr"])).collect();

    let label_values = Regex::new(r"^label_values\((.+), (\w+)\)$").unwrap();
    let variables = each(&dashboard["templating"]["list"]);
    let variables = || variables.iter().filter(|variable| variable["type"] == "query");
    queries.extend(variables().map(|variable| {
        label_values
            .replace(&text(&variable["query"]), r#"label_replace($1, "x", "x", "$2", ".+")"#)
            .into_owned()
    }));
    for query in &mut queries {
        *query = query.replace("$__rate_interval", "5m");
        for variable in variables() {
            *query = query.replace(&format!("${}", text(&variable["name"])), &text(&variable["allValue"]));
        }
    }
    queries
}

#[tokio::test]
async fn every_query_parses_and_finds_data() {
    let mut series = Vec::new();
    for page in exported::pages().await {
        let target = format!(r#"job="{}",instance="{}""#, page.job(), page.program);
        series.push(json!({"series": format!("up{{{target}}}"), "values": "1x5"}));
        for sample in &page.samples {
            // Counters must rise for a rate to be found.
            let rises = ["_total", "_bucket", "_count", "_sum"].iter().any(|end| sample.name.ends_with(end));
            let values = format!("{0}+{1}x5", sample.value, if rises { sample.value } else { 0.0 });
            series.push(json!({"series": sample.with_labels(&target), "values": values}));
        }
    }
    let expectations: Vec<_> =
        queries().iter().map(|query| promtool::expectation(query, "5m", true)).collect();
    assert!(expectations.len() > 20, "the dashboard's queries were not found");
    promtool::test(series, expectations).unwrap_or_else(|said| panic!("{said}"));
}
