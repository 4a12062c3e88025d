//! What a program takes from the machine that it runs on.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use pontoon_lab::{Agent, Lab};

/// For each process of a name, prints the number of its open files, its `statm` and its `stat`.
/// Only the shell's own commands are used, since starting a program under emulation is slow.
const SCRIPT: &str = r#"
for process in /proc/[0-9]*; do
  { read -r name <"$process/comm"; } 2>/dev/null && [ "$name" = "$0" ] || continue
  read -r statm <"$process/statm"
  read -r stat <"$process/stat"
  set -- "$process"/fd/*
  echo "$# $statm $stat"
done
"#;
// Both are fixed on x86-64, the only machine that the lab runs on.
const TICKS_PER_SECOND: f64 = 100.0;
const PAGES_PER_MIB: f64 = 256.0;

/// Summed over the program's processes. They map the same files, so the pages of those count once.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub resident_mib: f64,
    /// The resident part that is no file's. The kernel may drop the rest at any time, which would hide a leak.
    pub anonymous_mib: f64,
    /// Since it started, with that of the children that it has waited for.
    pub cpu_seconds: f64,
    pub open_files: f64,
}

impl Usage {
    /// Of the processes with this name in an agent's container.
    pub async fn in_container(agent: &Agent, program: &str) -> Result<Self> {
        Self::sum(agent.command("sh").args(["-c", SCRIPT, program]).run().await?.lines(), program)
    }

    /// Of the processes with this name that run beside the lab's API server, on this machine's own kernel.
    pub fn on_machine(lab: &Lab, program: &str) -> Result<Self> {
        let namespace = |process: &Path| fs::read_link(process.join("ns/pid"));
        let labs = namespace(&Path::new("/proc").join(lab.kubernetes().process().id().to_string()))?;
        let describe = |process: &Path| {
            let name = fs::read_to_string(process.join("comm")).ok()?;
            (name.trim_end() == program && namespace(process).ok()? == labs).then_some(())?;
            let files = process.join("fd").read_dir().ok()?.count();
            let read = |file: &str| fs::read_to_string(process.join(file)).ok();
            Some(format!("{files} {} {}", read("statm")?.trim_end(), read("stat")?))
        };
        Self::sum(fs::read_dir("/proc")?.filter_map(|entry| describe(&entry.ok()?.path())), program)
    }

    fn sum(processes: impl Iterator<Item = impl AsRef<str>>, program: &str) -> Result<Self> {
        let (mut usage, mut files_mib) = (Self::default(), 0.0_f64);
        for line in processes {
            let parts: Vec<&str> = line.as_ref().splitn(9, ' ').collect();
            let [files, _, resident, shared, _, _, _, _, stat] = parts[..] else {
                bail!("cannot read {:?}", line.as_ref());
            };
            let (resident, shared): (f64, f64) = (resident.parse()?, shared.parse()?);
            let after_name: Vec<_> = stat.rsplit(") ").next().unwrap_or_default().split(' ').collect();
            // Numbered as in proc(5).
            let field = |number: usize| {
                let value = after_name.get(number - 3).and_then(|text| text.parse::<f64>().ok());
                value.with_context(|| format!("{stat:?} has no field {number}"))
            };
            usage.cpu_seconds += (14..=17).map(field).sum::<Result<f64>>()? / TICKS_PER_SECOND;
            files_mib = files_mib.max(shared / PAGES_PER_MIB);
            usage.anonymous_mib += (resident - shared) / PAGES_PER_MIB;
            usage.open_files += files.parse::<f64>()?;
        }
        usage.resident_mib = usage.anonymous_mib + files_mib;
        ensure!(usage.resident_mib > 0.0, "{program} is not running");
        Ok(usage)
    }
}
