//! Storages, their content, and uploads.

use serde_json::{Value, json};

use super::{Refusal, Reply, Request, USE_STORAGE, listing::merged};
use crate::{HostState, StorageSpec, Volume, world::World, world::tasks::Job};

pub(super) fn definitions(world: &mut World, request: &Request) -> Reply {
    let visible = (world.options.storages.iter())
        .filter(|it| world.require(&request.caller, &format!("/storage/{}", it.name), USE_STORAGE).is_ok());
    let entries = visible.map(|it| {
        let entry = json!({"storage": it.name, "type": it.kind, "content": it.content.join(",")});
        let nodes = (!it.hosts.is_empty()).then(|| it.hosts.join(","));
        merged(entry, json!({"path": it.path, "shared": it.shared.then_some(1), "nodes": nodes}))
    });
    Ok(entries.collect())
}

fn check_content(world: &World, request: &Request) -> Result<(), Refusal> {
    if world.options.release() < (8, 3) && request.list("content").any(|content| content == "import") {
        return Err(Refusal::new(500, "storage does not support content type 'import'"));
    }
    Ok(world.check_quorum()?)
}

pub(super) fn define(world: &mut World, request: &Request) -> Reply {
    let (name, kind) = (request.need("storage")?, request.need("type")?);
    check_content(world, request)?;
    if world.options.storages.iter().any(|storage| storage.name == name) {
        return Err(format!("create storage failed: storage ID '{name}' already defined").into());
    }
    world.options.storages.push(StorageSpec {
        path: request.get("path").map(String::from),
        shared: request.flag("shared"),
        hosts: request.list("nodes").map(String::from).collect(),
        ..StorageSpec::new(name, kind, &Vec::from_iter(request.list("content")))
    });
    Ok(json!({"storage": name, "type": kind}))
}

fn position(world: &World, name: &str) -> Result<usize, String> {
    let position = world.options.storages.iter().position(|storage| storage.name == name);
    position.ok_or_else(|| format!("storage '{name}' does not exist"))
}

pub(super) fn redefine(world: &mut World, request: &Request) -> Reply {
    check_content(world, request)?;
    let position = position(world, request.need("storage")?)?;
    let storage = &mut world.options.storages[position];
    for (key, list) in [("content", &mut storage.content), ("nodes", &mut storage.hosts)] {
        if request.get(key).is_some() {
            *list = request.list(key).map(String::from).collect();
        }
    }
    Ok(json!({"storage": storage.name, "type": storage.kind}))
}

/// Its volumes stay where they are.
pub(super) fn undefine(world: &mut World, request: &Request) -> Reply {
    let name = request.need("storage")?;
    world.check_quorum()?;
    let position = position(world, name)?;
    world.options.storages.remove(position);
    world.revoke_all_on(&format!("/storage/{name}"));
    world.pools.values_mut().for_each(|pool| _ = pool.storages.remove(name));
    Ok(Value::Null)
}

pub(super) fn list(world: &mut World, request: &Request) -> Reply {
    let storages = (world.options.storages.iter())
        .filter(|storage| {
            world.require(&request.caller, &format!("/storage/{}", storage.name), USE_STORAGE).is_ok()
        })
        .filter(|storage| storage.is_on(request.host()) || !request.flag("enabled"))
        .filter(|storage| request.get("content").is_none_or(|content| storage.holds(content)));
    let entries = storages.map(|storage| {
        let (used, enabled) =
            (world.used_bytes(request.host(), &storage.name), u8::from(storage.is_on(request.host())));
        json!({
            "storage": storage.name,
            "type": storage.kind,
            "content": storage.content.join(","),
            "shared": u8::from(storage.shared),
            "enabled": enabled,
            "active": enabled,
            "total": storage.total_bytes,
            "used": used,
            "avail": storage.total_bytes.saturating_sub(used),
        })
    });
    Ok(entries.collect())
}

pub(super) fn content(world: &mut World, request: &Request) -> Reply {
    let storage = &world.storage_on(request.host(), request.need("storage")?)?.name;
    let may_see = |volume: &Volume| {
        world.may(&request.caller, &format!("/storage/{storage}"), "Datastore.Allocate")
            || volume
                .owner
                .is_none_or(|owner| world.may(&request.caller, &format!("/vms/{owner}"), "VM.Config.Disk"))
    };
    let volumes = (world.volumes.iter())
        .filter(|volume| volume.storage() == storage && volume.is_on(request.host()) && may_see(volume))
        .filter(|volume| request.get("content").is_none_or(|content| content == volume.content()))
        .filter(|volume| request.get("vmid").is_none() || volume.owner == request.number("vmid").ok());
    let entries = volumes.map(|volume| {
        let mut entry = json!({"volid": volume.id, "content": volume.content(), "size": volume.size_bytes});
        if let Some(owner) = volume.owner {
            entry["vmid"] = owner.into();
        }
        entry
    });
    Ok(entries.collect())
}

/// Nothing stops it from deleting a volume that a guest uses.
pub(super) fn delete(world: &mut World, request: &Request) -> Reply {
    let (host, storage, volume) =
        (request.host().to_owned(), request.need("storage")?, request.need("volume")?);
    world.storage_on(&host, storage)?;
    let id = if volume.contains(':') { volume.into() } else { format!("{storage}:{volume}") };
    let job = Job::default().work(1.0, move |world| world.free_volume(&host, &id));
    Ok(world.begin(&request.caller, request.host(), "imgdel", storage, job).into())
}

pub(super) fn file_name(given: &str) -> String {
    let name = given.rsplit('/').next().unwrap_or_default();
    name.replace(|c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c), "_")
}

/// The closing of the connection has removed the file that the task was to copy.
pub(crate) fn lose_upload(world: &mut World, request: &Request) {
    let file = format!("/var/tmp/pveupload-{}", uuid::Uuid::new_v4().simple());
    let job = Job::default().work(0.0, move |_| Err(format!("failed to stat '{file}'")));
    world.begin(&request.caller, &request.via, "imgcopy", "", job);
}

pub(super) fn upload(world: &mut World, request: &Request) -> Reply {
    let (host, storage, content) =
        (request.host().to_owned(), request.need("storage")?, request.need("content")?);
    let file = request.upload.clone().ok_or_else(|| "missing temporary file name".to_owned())?;
    let spec = world.storage_on(&host, storage)?;
    if !spec.is_file_based() {
        return Err(format!("can't upload to storage type '{}'", spec.kind).into());
    }
    if !["iso", "vztmpl", "import"].contains(&content) {
        return Err(Refusal::parameter("content", format!("upload content type '{content}' not allowed")));
    }
    if !spec.holds(content) {
        return Err(format!("storage '{storage}' does not support '{content}' content").into());
    }
    let name = file_name(request.need("filename")?);
    if content == "iso" && !name.ends_with(".iso") && !name.ends_with(".img") {
        return Err(Refusal::parameter("filename", "wrong file extension"));
    }
    let id = format!("{storage}:{content}/{name}");
    let expected = request
        .get("checksum")
        .filter(|_| request.get("checksum-algorithm") == Some("sha256"))
        .map(String::from);
    let job = Job::default().work(2.0, move |world| {
        let actual = hex::encode(ring::digest::digest(&ring::digest::SHA256, &file));
        if let Some(expected) = expected.filter(|expected| *expected != actual) {
            return Err(format!("checksum mismatch: got '{actual}' != expect '{expected}'"));
        }
        if world.hosts.get(&host).is_none_or(|host| host.state != HostState::Online) {
            return Err("import failed: scp failed: exit code 255".into());
        }
        world.put_volume(&host, &id, file.len() as u64, file)
    });
    Ok(world.begin(&request.caller, &request.via, "imgcopy", "", job).into())
}
