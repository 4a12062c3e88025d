//! How a command on a host or in a container reaches the test, which can watch it, change it or kill its caller.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Stdio;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use pontoon_lab::locked;
use pontoon_simulator::{Call, Phase, Verdict};
use regex::Regex;

use super::Pve;
use super::machine::{self, Machine};

pub const CLIENT: &str = "/opt/client";

#[derive(Debug, Clone, Default)]
pub struct Reply {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Reply {
    pub const KILLED: i32 = 137;

    pub fn text(text: impl std::fmt::Display) -> Self {
        Self { stdout: format!("{text}\n"), ..Self::default() }
    }

    pub fn failure(why: impl std::fmt::Display) -> Self {
        Self { status: 255, stderr: format!("{why}\n"), ..Self::default() }
    }

    /// All that it printed.
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.status, 0, "{}{}", self.stdout, self.stderr);
        self.stdout + &self.stderr
    }
}

/// Is given a command and the way to carry it out, and decides on the reply.
pub type Interceptor = Arc<dyn Fn(&Pve, &str, &dyn Fn() -> Reply) -> Reply + Send + Sync>;
pub type CallWatcher = Arc<dyn Fn(&Pve, &Call, Phase) -> Verdict + Send + Sync>;

/// A command without what differs from run to run.
pub fn stable(argv: &[&str]) -> String {
    static RANDOM: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"/run/tmp\.[A-Za-z0-9]+|k8s [0-9a-f]{16}|(:[0-9A-F]{8}){3}").unwrap());
    RANDOM.replace_all(&argv.join(" "), "*").into()
}

pub fn link_commands(folder: &str, names: &[&str]) {
    fs::create_dir_all(folder).unwrap();
    for name in names {
        let _ = fs::remove_file(format!("{folder}/{name}"));
        std::os::unix::fs::symlink(CLIENT, format!("{folder}/{name}")).unwrap();
    }
}

impl Pve {
    /// Runs a command line on a host. No command may be misused meanwhile, and every call must fit the schema.
    pub fn run(&self, host: &str, line: &str) -> Reply {
        self.run_from(host, line, Stdio::null())
    }

    /// As [`Self::run`], with a terminal as its input, in which this has been typed.
    pub fn run_in_terminal(&self, host: &str, line: &str, typed: &str) -> Reply {
        let terminal = nix::pty::openpty(None, None).unwrap();
        nix::unistd::write(&terminal.master, typed.as_bytes()).unwrap();
        self.run_from(host, line, terminal.slave.into())
    }

    fn run_from(&self, host: &str, line: &str, input: Stdio) -> Reply {
        self.publish_guests();
        let script = format!("exec {line}");
        let started = |child: &std::process::Child| self.program.store(child.id(), Ordering::SeqCst);
        let reply = self.host(host).enter(|| machine::run_from(&["/bin/sh", "-c", &script], input, started));
        self.program.store(0, Ordering::SeqCst);
        // Not `write`, whose waiting would hold up a command that an unfinished one is waiting for.
        while self.busy.try_write().is_err() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        assert_eq!(*locked(&self.misuses), [""; 0], "{reply:?}");
        assert_eq!(self.simulator.schema_violations(), [""; 0], "{reply:?}");
        reply
    }

    /// `kill -9` of what [`Self::run`] has started.
    pub fn kill_program(&self) {
        if let pid @ 1.. = self.program.swap(0, Ordering::SeqCst) {
            kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL).unwrap();
        }
    }

    pub fn intercept(
        &self,
        interceptor: impl Fn(&Self, &str, &dyn Fn() -> Reply) -> Reply + Send + Sync + 'static,
    ) {
        *locked(&self.interceptor) = Some(Arc::new(interceptor));
    }

    /// As [`Self::intercept`], for the calls that come over HTTPS.
    pub fn watch_calls(&self, watcher: impl Fn(&Self, &Call, Phase) -> Verdict + Send + Sync + 'static) {
        *locked(&self.call_watcher) = Some(Arc::new(watcher));
    }

    pub(super) fn hook_calls(&self) {
        let this = self.this.clone();
        self.simulator.set_hook(move |call, phase| {
            let verdict = this.upgrade().and_then(|pve| {
                pve.publish_guests();
                let watcher = locked(&pve.call_watcher).clone()?;
                Some(watcher(&pve, &call, phase))
            });
            std::future::ready(verdict.unwrap_or(Verdict::Continue))
        });
    }

    /// Has `sh` on a host go through the test too, so that the installer's own scripts can be intercepted.
    pub fn watch_scripts(&self, host: &str) {
        self.host(host).enter(|| link_commands("/usr/local/sbin", &["sh"]));
    }

    /// The commands since the last call, each after its host or VMID.
    pub fn take_commands(&self) -> Vec<String> {
        std::mem::take(&mut locked(&self.commands))
    }

    pub(super) fn boot(&self, name: &str, machine: Machine, commands: &[&str]) -> Arc<Machine> {
        let listener = machine.enter(|| {
            link_commands("/usr/local/sbin", commands);
            UnixListener::bind("/run/commands.sock").unwrap()
        });
        // By a process of its own: a file that another thread's child still holds open could not be run.
        let install = ["/bin/sh", "-c", r#"cat >"$0" && chmod +x "$0""#, CLIENT];
        machine.run(&install, include_bytes!("client.pl")).succeeded();
        locked(&self.listeners).push(std::os::fd::OwnedFd::from(listener.try_clone().unwrap()).into());
        let (this, place) = (self.this.clone(), name.to_owned());
        std::thread::spawn(move || {
            while let (Ok((stream, _)), Some(pve)) = (listener.accept(), this.upgrade()) {
                let place = place.clone();
                std::thread::spawn(move || pve.answer(&place, stream));
            }
        });
        let machine = Arc::new(machine);
        locked(&self.machines).insert(name.into(), machine.clone());
        machine
    }

    fn answer(&self, place: &str, mut stream: UnixStream) {
        let _busy = self.busy.read().unwrap();
        let mut request = Vec::new();
        stream.read_to_end(&mut request).unwrap();
        let (mut rest, mut fields) = (&request[..], Vec::new());
        while let Some((length, after)) = rest.split_first_chunk() {
            let field;
            (field, rest) = after.split_at(u32::from_be_bytes(*length) as usize);
            fields.push(field);
        }
        // Its caller was killed before it had said anything.
        let Some((stdin, argv)) = fields.split_first() else { return };
        let argv: Vec<_> = argv.iter().map(|it| str::from_utf8(it).unwrap()).collect();
        locked(&self.commands).push(format!("{place}: {}", argv.join(" ")));
        let carry_out = || match place.parse() {
            Ok(vmid) => self.container_command(vmid, &argv),
            Err(_) => self.host_command(place, &argv, stdin),
        };
        let interceptor = locked(&self.interceptor).clone();
        let reply = catch_unwind(AssertUnwindSafe(|| match interceptor {
            Some(interceptor) => interceptor(self, &format!("{place}: {}", stable(&argv)), &carry_out),
            None => carry_out(),
        }));
        self.publish_guests();
        let reply = reply.unwrap_or_else(|panic| {
            locked(&self.misuses).push(format!("{argv:?}: {:?}", panic.downcast_ref::<String>()));
            Reply::failure("the command was misused")
        });
        for field in [reply.status.to_string(), reply.stdout, reply.stderr] {
            // The caller may have been killed.
            let _ = stream.write_all(&[&(field.len() as u32).to_be_bytes(), field.as_bytes()].concat());
        }
    }
}
