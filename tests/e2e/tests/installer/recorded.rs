//! The simulated hosts' commands, held to what Proxmox's own answered to an installation and its removal.

use std::collections::BTreeSet;

use pontoon_e2e::read;
use pontoon_simulator::StorageSpec;
use serde_json::Value;

use crate::hosts::Pve;

/// Each field's place and type, with the items of a list taken together.
fn fields(place: &str, value: &Value) -> BTreeSet<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(|item| fields(&format!("{place}[]"), item)).collect(),
        Value::Object(all) => {
            all.iter().flat_map(|(key, it)| fields(&format!("{place}.{key}"), it)).collect()
        }
        Value::Null => [].into(),
        Value::String(text) if text.is_empty() && place.is_empty() => [].into(),
        Value::String(_) => [format!("{place}: text")].into(),
        _ => [format!("{place}: number")].into(),
    }
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PONTOON_TEST_DATA")]
fn each_recorded_command_succeeds_and_prints_no_field_that_proxmox_lacks() {
    let folder = std::env::var("PONTOON_TEST_DATA").unwrap();
    let files = ["8-installer", "8-installer-later-and-remove"];
    let text = files.map(|name| read(format!("{folder}/pve-transcripts/{name}.jsonl"))).concat();
    let pve = Pve::new(8, 1);
    pve.simulator
        .edit_options(|it| it.storages[1] = StorageSpec::new("disks", "dir", &["rootdir", "images"]));
    pve.simulator.add_volume("pve1", "local:vztmpl/debian-12-standard_12.7-1_amd64.tar.zst", 1 << 20);
    let before = pve.state();

    let (mut real, mut simulated) = (BTreeSet::new(), BTreeSet::new());
    for line in text.replace("/nodes/old/", "/nodes/pve1/").lines() {
        let recording: Value = serde_json::from_str(line).unwrap();
        let argv: Vec<String> = serde_json::from_value(recording["argv"].clone()).unwrap();
        let printed =
            pve.host("pve1").run(&[&["/usr/bin/env".to_owned()], &argv[..]].concat(), b"").succeeded();
        if argv.last().unwrap() == "json" {
            let (sent, recorded) =
                (fields(&argv[2], &printed.parse().unwrap()), fields(&argv[2], &recording["stdout"]));
            assert_eq!(sent.is_empty(), recorded.is_empty(), "{argv:?} printed {printed}");
            simulated.extend(sent);
            real.extend(recorded);
        }
    }
    assert_eq!(&simulated - &real, [].into());
    assert_eq!(pve.simulator.schema_violations(), [""; 0]);
    assert_eq!(pve.state(), before);
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PONTOON_TEST_DATA")]
#[should_panic(expected = "property is not defined in schema")]
fn a_command_that_does_not_fit_the_published_schema_fails_its_test() {
    Pve::new(9, 1).run("pve1", "pvesh create /cluster/sdn/zones --zone k8s --type vxlan --colour red");
}
