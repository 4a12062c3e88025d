//! Downloads to a storage. No connection is ever made: the only files are those that a test has published.

use bytes::Bytes;
use ring::digest::{SHA256, SHA512, digest};

use super::{Refusal, Reply, Request, storage::file_name};
use crate::{world::World, world::tasks::Job};

const QCOW2_MAGIC: &[u8] = b"QFI\xfb";

#[derive(Clone)]
struct Download {
    host: String,
    volume: String,
    url: String,
    /// The algorithm, and the sum.
    checksum: Option<(String, String)>,
}

pub(super) fn download(world: &mut World, request: &Request) -> Reply {
    let (caller, host, storage) = (&request.caller, request.host(), request.need("storage")?);
    if !["Sys.Audit", "Sys.Modify"].iter().all(|privilege| world.may(caller, "/", privilege))
        && !world.may(caller, &format!("/nodes/{host}"), "Sys.AccessNetwork")
    {
        return Err(Refusal::new(403, "Permission check failed"));
    }
    let (content, name) = (request.need("content")?, file_name(request.need("filename")?));
    let spec = world.storage_on(host, storage)?;
    if !spec.is_file_based() {
        return Err(format!("can't upload to storage type '{}', not a file based storage!", spec.kind).into());
    }
    if !spec.holds(content) {
        return Err(format!("storage '{storage}' is not configured for content-type '{content}'").into());
    }
    let endings: &[&str] = match content {
        "import" if world.options.release() >= (8, 4) => &[".ova", ".qcow2", ".raw", ".vmdk"],
        "import" => &[".ova"],
        _ => &[".iso", ".img"],
    };
    if !endings.iter().any(|ending| name.ends_with(ending)) {
        return Err(Refusal::parameter("filename", "invalid filename or wrong extension"));
    }
    let checksum = request.get("checksum-algorithm").zip(request.get("checksum"));
    let download = Download {
        host: host.into(),
        volume: format!("{storage}:{content}/{name}"),
        url: request.need("url")?.into(),
        checksum: checksum.map(|(algorithm, sum)| (algorithm.into(), sum.to_lowercase())),
    };
    let early = download.clone();
    let job = Job::default()
        .then(5.0, move |world| early.begin(world))
        .work(15.0, move |world| download.end(world));
    Ok(world.begin(caller, host, "download", name, job).into())
}

impl World {
    pub fn download(&self, url: &str) -> Option<Bytes> {
        self.published.get(url).filter(|_| !self.no_internet).cloned()
    }
}

impl Download {
    fn begin(&self, world: &mut World) -> Result<(), String> {
        world.tasks.print(format!("downloading {} to {}", self.url, self.volume));
        if world.volume(&self.host, &self.volume).is_ok() {
            return Ok(());
        }
        self.published(world)?;
        world.tasks.print(" 98304K ........ ........ ........ ........ 38% 41.2M 5s");
        Ok(())
    }

    fn end(&self, world: &mut World) -> Result<(), String> {
        if let Ok(existing) = world.volume(&self.host, &self.volume) {
            self.checksum.as_ref().ok_or(format!("refusing to override existing file '{}'", self.volume))?;
            self.verify(&existing.bytes).map_err(|mismatch| format!("{mismatch}, aborting"))?;
            world.tasks.print(
                "calculating checksum of existing file...OK, got correct file already, no need to download",
            );
            return Ok(());
        }
        let file = self.published(world)?;
        world.tasks.print("327680K ........ ..                        100% 44.0M=7.9s");
        self.verify(&file)?;
        let unreadable =
            |why| format!("failed to verify file: qemu-img: Could not open '{}': {why}", self.volume);
        let size_bytes = match self.volume.rsplit('.').next() {
            Some("qcow2") => virtual_size(&file).ok_or_else(|| unreadable("Image is not in qcow2 format"))?,
            Some("vmdk") if file.starts_with(QCOW2_MAGIC) => {
                return Err(unreadable("invalid VMDK image descriptor"));
            }
            _ => file.len() as u64,
        };
        world.put_volume(&self.host, &self.volume, size_bytes, file)
    }

    fn published(&self, world: &mut World) -> Result<Bytes, String> {
        world.download(&self.url).ok_or_else(|| {
            world.tasks.print("2026-01-01 00:00:00 ERROR 404: Not Found.");
            "download failed: exit code 8".into()
        })
    }

    fn verify(&self, file: &[u8]) -> Result<(), String> {
        let Some((algorithm, expected)) = &self.checksum else { return Ok(()) };
        match hex::encode(digest(if algorithm == "sha512" { &SHA512 } else { &SHA256 }, file)) {
            actual if actual == *expected => Ok(()),
            actual => Err(format!("checksum mismatch: got '{actual}' != expect '{expected}'")),
        }
    }
}

fn virtual_size(qcow2: &[u8]) -> Option<u64> {
    Some(u64::from_be_bytes(qcow2.strip_prefix(QCOW2_MAGIC)?.get(20..28)?.try_into().ok()?))
}
