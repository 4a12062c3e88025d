//! Drives libFuzzer, which only `scripts/fuzz` links. Time is CPU time, so a busy machine changes no result.

#![expect(unsafe_code, reason = "libFuzzer has a C interface")]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_long, c_uint};
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs, process, slice, thread};

use fastrand::Rng;

use crate::{Fuzz, mutate};

/// One input that takes longer is a hang.
const PATIENCE: Duration = Duration::from_secs(5);

type Callback = unsafe extern "C" fn(*const u8, usize) -> c_int;
type Target = Box<dyn Fn(&[u8]) -> bool>;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(count: *mut c_int, arguments: *mut *const *const c_char, run: Callback) -> c_int;
    fn LLVMFuzzerMutate(data: *mut u8, size: usize, capacity: usize) -> usize;
    safe fn clock() -> c_long;
    safe fn _exit(status: c_int) -> !;
}

struct Campaign {
    fuzz: Fuzz,
    target: Target,
    folder: PathBuf,
    accepted: u64,
    last_accepted: Vec<u8>,
    /// For each line that has panicked, the length of the shortest input.
    findings: BTreeMap<String, usize>,
}

thread_local!(static CAMPAIGN: RefCell<Option<Campaign>> = const { RefCell::new(None) });
static RUNS: AtomicU64 = AtomicU64::new(0);
static TIME_IS_UP: AtomicBool = AtomicBool::new(false);
/// The place and the message of the last panic.
static PANIC: Mutex<(String, String)> = Mutex::new((String::new(), String::new()));

pub fn run(fuzz: Fuzz, target: Target) {
    let setting = |name| env::var(name).expect("this build is for scripts/fuzz to run");
    let folder = PathBuf::from(setting("PONTOON_FUZZ_FOLDER"));
    let time = Duration::from_secs(setting("PONTOON_FUZZ_SECONDS").parse().expect("a number of seconds"));
    for (number, input) in fuzz.seeds.iter().chain(&fuzz.cases).enumerate() {
        fs::write(folder.join(format!("corpus/seed-{number}")), input).expect("a folder for the corpus");
    }
    let arguments = [
        "fuzz".into(),
        "-max_len=4096".into(),
        "-len_control=50".into(),
        "-rss_limit_mb=512".into(),
        // These two go by the wall clock.
        "-timeout=0".into(),
        format!("-report_slow_units={}", c_int::MAX),
        format!("-artifact_prefix={}/findings/", folder.display()),
        format!("{}/corpus", folder.display()),
    ]
    .map(|argument: String| CString::new(argument).expect("a path without NUL"));

    let (last_accepted, findings) = (fuzz.seeds[0].clone(), BTreeMap::new());
    CAMPAIGN.set(Some(Campaign { fuzz, target, folder, accepted: 0, last_accepted, findings }));
    panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(|place| format!("{}:{}", place.file(), place.line()));
        *PANIC.lock().expect("no panic here") = (place.unwrap_or_default(), panic.to_string());
    }));
    thread::spawn(move || keep_time(time));

    let pointers: Vec<_> = arguments.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect();
    // SAFETY: the arguments are C strings in a list that ends with null, and they outlive the call.
    unsafe { LLVMFuzzerRunDriver(&mut (arguments.len() as c_int), &mut pointers.as_ptr(), run_one) };
}

fn cpu_time() -> Duration {
    Duration::from_micros(clock().unsigned_abs())
}

fn keep_time(time: Duration) {
    let (mut runs, mut since) = (0, cpu_time());
    loop {
        thread::sleep(Duration::from_millis(100));
        let (runs_now, now) = (RUNS.load(Relaxed), cpu_time());
        TIME_IS_UP.store(now >= time, Relaxed);
        if runs_now != runs {
            (runs, since) = (runs_now, now);
        } else if now - since > PATIENCE {
            eprintln!("ERROR: one input has taken over {PATIENCE:?}");
            // libFuzzer then saves it.
            process::abort();
        }
    }
}

unsafe extern "C" fn run_one(data: *const u8, size: usize) -> c_int {
    // SAFETY: libFuzzer passes `size` bytes, and never null.
    let input = unsafe { slice::from_raw_parts(data, size) };
    CAMPAIGN.with_borrow_mut(|campaign| campaign.as_mut().expect("libFuzzer's own thread").run(input));
    0
}

impl Campaign {
    fn run(&mut self, input: &[u8]) {
        if TIME_IS_UP.load(Relaxed) {
            eprintln!("RESULT {} {} {}", RUNS.load(Relaxed), self.accepted, cpu_time().as_secs());
            // libFuzzer would take `exit` for a crash.
            _exit(0);
        }
        match panic::catch_unwind(AssertUnwindSafe(|| (self.target)(input))) {
            Ok(true) => {
                self.accepted += 1;
                input.clone_into(&mut self.last_accepted);
            }
            Ok(false) => {}
            // Going on lets one build show every fault.
            Err(_) => self.keep(input),
        }
        RUNS.fetch_add(1, Relaxed);
    }

    /// Most of libFuzzer's corpus is refused, and what follows from acceptance would seldom be tried from there.
    fn origin<'a>(&'a self, offered: &'a [u8], random: &mut Rng) -> &'a [u8] {
        match random.u8(..4) {
            0 => &self.fuzz.seeds[random.usize(..self.fuzz.seeds.len())],
            1 => &self.last_accepted,
            _ => offered,
        }
    }

    fn keep(&mut self, input: &[u8]) {
        let (place, message) = PANIC.lock().expect("no panic here").clone();
        let file = self.folder.join("findings").join(place.replace(['/', ':', '.'], "-").trim_matches('-'));
        let shortest = self.findings.entry(place).or_insert(usize::MAX);
        if input.len() < *shortest {
            *shortest = input.len();
            let report = format!("{message}\ninput: b\"{}\"\n", input.escape_ascii());
            fs::write(file.with_extension("txt"), report).expect("a folder for the findings");
            fs::write(file, input).expect("a folder for the findings");
        }
    }
}

/// libFuzzer looks for a function of this name.
#[cfg_attr(fuzzing, unsafe(export_name = "LLVMFuzzerCustomMutator"))]
#[cfg_attr(not(fuzzing), expect(dead_code))]
unsafe extern "C" fn mutator(data: *mut u8, size: usize, capacity: usize, seed: c_uint) -> usize {
    let mut random = Rng::with_seed(seed.into());
    // SAFETY: libFuzzer passes `size` bytes.
    let offered = unsafe { slice::from_raw_parts(data, size) };
    let (input, is_changed) = CAMPAIGN.with_borrow(|campaign| {
        let campaign = campaign.as_ref().expect("libFuzzer's own thread");
        let origin = campaign.origin(offered, &mut random);
        let changed = mutate::text(origin, &campaign.fuzz.words, &mut random).filter(|_| random.u8(..3) > 0);
        changed.map_or_else(|| (origin.to_vec(), false), |changed| (changed, true))
    });
    let size = input.len().min(capacity);
    // SAFETY: its buffer has room for `capacity` bytes.
    unsafe {
        data.copy_from_nonoverlapping(input.as_ptr(), size);
        if is_changed && size > 0 { size } else { LLVMFuzzerMutate(data, size, capacity) }
    }
}
