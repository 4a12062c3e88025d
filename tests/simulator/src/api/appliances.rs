//! The container templates that Proxmox offers for download.

use bytes::Bytes;
use serde_json::json;

use super::{Refusal, Reply, Request};
use crate::world::{World, tasks::Job};

const APPLIANCES: [&str; 5] = [
    "debian-12-standard_12.7-1_amd64.tar.zst",
    "debian-12-standard_12.12-1_amd64.tar.zst",
    "debian-13-standard_13.6-1_amd64.tar.zst",
    "debian-13-standard_13.7-1_arm64.tar.zst",
    "ubuntu-24.04-standard_24.04-2_amd64.tar.zst",
];

pub(super) fn list(world: &mut World, request: &Request) -> Reply {
    let known = APPLIANCES.iter().filter(|_| world.hosts[request.host()].knows_appliances);
    Ok(known.map(|name| json!({"template": name, "type": "lxc", "section": "system"})).collect())
}

pub(super) fn download(world: &mut World, request: &Request) -> Reply {
    let (host, storage, name) =
        (request.host().to_owned(), request.need("storage")?, request.need("template")?);
    if !APPLIANCES.contains(&name) {
        return Err(Refusal::parameter("template", "no such template"));
    }
    if !world.storage_on(&host, storage)?.holds("vztmpl") {
        return Err(format!("storage '{storage}' does not support templates").into());
    }
    let volume = format!("{storage}:vztmpl/{name}");
    let job = Job::default().work(10.0, move |world| {
        world.tasks.print(format!("downloading {volume}"));
        if world.no_internet {
            return Err("download failed: exit code 4".into());
        }
        world.put_volume(&host, &volume, 120 << 20, Bytes::new())
    });
    Ok(world.begin(&request.caller, request.host(), "download", name, job).into())
}
