//! The project's own files.

use std::path::{Path, PathBuf};

/// An absolute `path` is left as it is.
pub fn in_checkout(path: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Reads a file by its path in the checkout, or by an absolute one. Panics if it cannot.
pub fn read(path: impl AsRef<Path>) -> String {
    let path = in_checkout(path);
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}
