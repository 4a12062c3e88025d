//! The small file system that holds an agent's store, and how it is made full. This runs on the agents' machine.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::statvfs;
use redb::backends::InMemoryBackend;
use redb::{BackendError, Database, StorageBackend};

use crate::locked;

const PAGE: u64 = 4096;
const SIZE: u64 = 512 << 20;
/// A store that has not changed for this long is not in the middle of a commit.
const QUIET: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Action {
    Make,
    Fill,
    Free,
}

/// What the container sees as `/var/lib/lbmanager`.
pub(crate) fn path(container: &str) -> PathBuf {
    Path::new("/run/stores").join(container)
}

pub fn run(action: Action, container: &str) -> Result<()> {
    let dir = path(container);
    match action {
        Action::Make => {
            fs::create_dir_all(&dir)?;
            mount_with(&dir, MsFlags::empty(), SIZE)
        }
        Action::Fill => fill(&dir),
        Action::Free => mount_with(&dir, MsFlags::MS_REMOUNT, SIZE),
    }
}

fn mount_with(dir: &Path, flags: MsFlags, size: u64) -> Result<()> {
    Ok(mount(Some("store"), dir, Some("tmpfs"), flags, Some(&*format!("mode=700,size={size}")))?)
}

/// Shrinks the file system to what it holds. redb writes each change to free pages of its file, so those lose their
/// blocks first. It then fails as it does on ZFS, where every write needs a new block.
fn fill(dir: &Path) -> Result<()> {
    let database = dir.join("store.redb");
    if database.exists() {
        release_free_pages(&database)?;
    }
    let space = statvfs(dir)?;
    let used = (space.blocks() - space.blocks_free()) * space.fragment_size();
    // To tmpfs a size of 0 means no limit.
    ensure!(used > 0, "the store is empty: start the agent first");
    mount_with(dir, MsFlags::MS_REMOUNT, used)
}

fn release_free_pages(path: &Path) -> Result<()> {
    let file = File::options().write(true).open(path)?;
    loop {
        let content = fs::read(path)?;
        std::thread::sleep(QUIET);
        if fs::read(path)? != content {
            continue;
        }
        let free = free_pages(&content)?;
        if fs::read(path)? != content {
            continue;
        }
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        for run in free.chunk_by(|page, next| page + 1 == *next) {
            let [offset, length] = [run[0], run.len() as u64].map(|pages| (pages * PAGE).cast_signed());
            fallocate(&file, flags, offset, length)?;
        }
        return Ok(());
    }
}

/// The pages that redb does not need in order to check all of a database.
fn free_pages(content: &[u8]) -> Result<Vec<u64>> {
    let copy = Traced { bytes: InMemoryBackend::new(), first_use: Arc::default() };
    let (length, first_use) = (content.len() as u64, copy.first_use.clone());
    copy.bytes.set_len(length)?;
    copy.bytes.write(0, content)?;
    Database::builder().create_with_backend(copy)?.check_integrity()?;
    let first_use = locked(&first_use);
    Ok((0..length / PAGE).filter(|page| first_use.get(page) != Some(&Use::Read)).collect())
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Use {
    Read,
    Write,
}

#[derive(Debug)]
struct Traced {
    bytes: InMemoryBackend,
    first_use: Arc<Mutex<BTreeMap<u64, Use>>>,
}

impl Traced {
    fn note(&self, offset: u64, length: usize, kind: Use) {
        for page in offset / PAGE..(offset + length as u64).div_ceil(PAGE) {
            locked(&self.first_use).entry(page).or_insert(kind);
        }
    }
}

impl StorageBackend for Traced {
    fn len(&self) -> Result<u64, BackendError> {
        self.bytes.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.note(offset, out.len(), Use::Read);
        self.bytes.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.bytes.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.note(offset, data.len(), Use::Write);
        self.bytes.write(offset, data)
    }
}
