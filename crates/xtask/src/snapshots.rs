//! Finding snapshots that no test compares with.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use walkdir::WalkDir;

/// Fails on, or deletes, each snapshot that is not among `references`, where insta has listed the
/// ones that the tests used.
pub fn check_orphans(references: &Path, delete: bool) -> Result<()> {
    let used: HashSet<_> =
        fs::read_to_string(references)?.lines().flat_map(fs::canonicalize).collect();
    let mut orphans = Vec::new();
    for entry in WalkDir::new(crate::root().join("snapshots")).sort_by_file_name() {
        let path = entry?.into_path().canonicalize()?;
        if path.extension().is_some_and(|extension| extension == "snap") && !used.contains(&path) {
            if delete { fs::remove_file(path)? } else { orphans.push(path.display().to_string()) }
        }
    }
    ensure!(
        orphans.is_empty(),
        "no test uses these snapshots; `cargo xtask test --accept` deletes them:\n{}",
        orphans.join("\n")
    );
    Ok(())
}
