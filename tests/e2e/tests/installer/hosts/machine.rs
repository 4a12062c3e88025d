//! A host or a container: this machine's programs under a root of its own, with a network of its own.
//!
//! The root is an overlay in memory, and `/proc` is read-only, so nothing that runs there can change this machine.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{chdir, chroot, sethostname};
use pontoon_lab::on_own_thread;

use super::Reply;

/// Where the workspace's programs are.
pub const REAL: &str = "/opt/real";
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const LAYERS: &str = "/run";

/// The mode and content of each file.
pub type Files = BTreeMap<PathBuf, (u32, Vec<u8>)>;

pub struct Machine {
    mounts: File,
    name: File,
    network: File,
    changes: File,
}

impl Machine {
    /// `shared` has folders of this machine, with the places where they appear writable.
    pub fn new(name: &str, shared: &[(&Path, &str)]) -> Self {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS)
                .expect("hosts and containers need root, for their namespaces");
            sethostname(name).unwrap();
            mount_root(shared);
            let namespace = |kind| File::open(format!("/proc/thread-self/ns/{kind}")).unwrap();
            let changes = File::open(format!("{LAYERS}/upper")).unwrap();
            Self { mounts: namespace("mnt"), name: namespace("uts"), network: namespace("net"), changes }
        })
    }

    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.enter_files(|| {
            setns(&self.network, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        })
    }

    /// Keeps the caller's network.
    pub fn enter_files<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_FS).unwrap();
            setns(&self.mounts, CloneFlags::CLONE_NEWNS).unwrap();
            setns(&self.name, CloneFlags::CLONE_NEWUTS).unwrap();
            chroot(format!("{LAYERS}/root").as_str()).unwrap();
            chdir("/root").unwrap();
            work()
        })
    }

    pub fn run(&self, argv: &[impl AsRef<str> + Sync], stdin: &[u8]) -> Reply {
        self.enter(|| run(argv, stdin, |_| ()))
    }

    /// Runs a script that must succeed.
    pub fn shell(&self, script: &str) -> String {
        self.run(&["/bin/sh", "-ec", script], b"").succeeded()
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]> + Send) {
        self.enter(move || write(path, content.as_ref(), 0o644));
    }

    pub fn read(&self, path: &str) -> String {
        self.enter(|| fs::read_to_string(path).map_err(|error| format!("{path}: {error}"))).unwrap()
    }

    pub fn has(&self, path: &str) -> bool {
        self.enter(|| Path::new(path).exists())
    }

    /// Puts one of the workspace's programs at a path. A copy would be large, and a link would not be its home.
    pub fn place_program(&self, name: &str, path: &str) {
        self.enter(|| {
            write(path, b"", 0o755);
            let none = None::<&str>;
            mount(Some(format!("{REAL}/{name}").as_str()), path, none, MsFlags::MS_BIND, none).unwrap();
        });
    }

    /// The files that differ from this machine's.
    pub fn files(&self) -> Files {
        files_under(Path::new(&format!("/proc/self/fd/{}", self.changes.as_raw_fd())))
    }

    /// What `ip` takes as its `netns`.
    pub fn network(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.network.as_raw_fd())
    }
}

pub fn files_under(root: &Path) -> Files {
    let (mut files, mut folders) = (Files::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder)).into_iter().flatten().flatten() {
            let path = folder.join(entry.file_name());
            match entry.metadata() {
                Ok(found) if found.is_dir() => folders.push(path),
                Ok(found) if found.is_file() => {
                    let content = fs::read(entry.path()).unwrap_or_default();
                    files.insert(Path::new("/").join(path), (found.mode() & 0o777, content));
                }
                _ => {}
            }
        }
    }
    files
}

/// Writes a file where the calling thread is, in place of a link too.
pub fn write(path: &str, content: &[u8], mode: u32) {
    fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
    let _ = fs::remove_file(path);
    fs::write(path, content).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// Runs a program where the calling thread is.
pub fn run(argv: &[impl AsRef<str>], stdin: &[u8], started: impl FnOnce(&Child)) -> Reply {
    let mut input = tempfile::tempfile_in("/run").unwrap();
    input.write_all(stdin).unwrap();
    input.rewind().unwrap();
    run_from(argv, input.into(), started)
}

pub fn run_from(argv: &[impl AsRef<str>], input: Stdio, started: impl FnOnce(&Child)) -> Reply {
    let mut command = Command::new(argv[0].as_ref());
    command.args(argv[1..].iter().map(AsRef::as_ref)).env_clear().env("PATH", PATH).env("HOME", "/root");
    let child = command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let child = child.unwrap_or_else(|error| panic!("cannot run {}: {error}", argv[0].as_ref()));
    started(&child);
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    Reply { status: output.status.code().unwrap_or(Reply::KILLED), stdout, stderr }
}

fn mount_root(shared: &[(&Path, &str)]) {
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
    mount(Some("tmpfs"), LAYERS, Some("tmpfs"), MsFlags::empty(), none).unwrap();
    for layer in ["upper", "work", "root"] {
        fs::create_dir(Path::new(LAYERS).join(layer)).unwrap();
    }
    let (root, layers) =
        (format!("{LAYERS}/root"), format!("lowerdir=/,upperdir={LAYERS}/upper,workdir={LAYERS}/work"));
    mount(Some("overlay"), root.as_str(), Some("overlay"), MsFlags::empty(), Some(layers.as_str())).unwrap();
    let place = |path: &str| {
        let place = format!("{root}{path}");
        fs::create_dir_all(&place).unwrap();
        place
    };
    for folder in ["/run/lock", "/sys/module", "/tmp", "/var/tmp", "/root", "/dev"] {
        place(folder);
    }
    mount(Some("proc"), place("/proc").as_str(), Some("proc"), MsFlags::MS_RDONLY, none).unwrap();
    for device in ["/dev/null", "/dev/random", "/dev/urandom"] {
        let target = format!("{root}{device}");
        File::create(&target).unwrap();
        mount(Some(device), target.as_str(), none, MsFlags::MS_BIND, none).unwrap();
    }
    let programs = pontoon_lab::binary("");
    for (folder, at) in shared.iter().chain([&(programs.as_path(), REAL)]) {
        mount(Some(*folder), place(at).as_str(), none, MsFlags::MS_BIND, none).unwrap();
    }
    mount(
        none,
        place(REAL).as_str(),
        none,
        MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY,
        none,
    )
    .unwrap();
}
