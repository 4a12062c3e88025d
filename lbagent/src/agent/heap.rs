//! Keeps glibc's allocator from holding on to what the agent no longer uses.
#![expect(unsafe_code, reason = "neither call takes a pointer, and both may be made from any thread")]

use std::time::Duration;

/// For how long a spare thread is kept. Each fills a cache of free chunks, which only its end gives back.
pub const THREAD_LINGER: Duration = Duration::from_millis(100);

/// Work moves from thread to thread, and each thread's own arena would grow to hold the largest job.
pub fn use_one_arena() {
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
    }
}

/// Gives back what a large update needed for a moment.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
