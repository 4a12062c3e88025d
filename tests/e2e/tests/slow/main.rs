//! Machines that really boot. `scripts/test --slow` makes what they need, and runs them.

#![expect(clippy::unwrap_used, reason = "a failure in a helper fails its test")]

mod cluster;
mod qemu;
mod regrouping;
#[path = "../capi/server.rs"]
mod server;
mod vm;
#[path = "../capi/world/mod.rs"]
#[expect(dead_code, reason = "the area capi uses the rest")]
mod world;

/// A file that `need_slow_tests` in `scripts/lib/setup.sh` has made.
fn cached(name: &str) -> anyhow::Result<std::path::PathBuf> {
    let path = std::path::PathBuf::from(std::env::var_os("PONTOON_CACHE").unwrap_or_default()).join(name);
    anyhow::ensure!(path.exists(), "{} is missing: run scripts/test --slow", path.display());
    Ok(path)
}
