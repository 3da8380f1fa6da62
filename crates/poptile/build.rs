//! Gives the compiler's sources a fingerprint, so that the cache never serves what another build
//! has compiled. Sources that a registry has published are told apart by their version.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use walkdir::WalkDir;

const PARTS: [&str; 9] =
    ["", "-aten", "-graph", "-ipu", "-ir", "-kernels", "-lower", "-passes", "-plan"];

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let mut hasher = DefaultHasher::new();
    let folders = PARTS.map(|part| format!("../poptile{part}/src"));
    for folder in folders.iter().filter(|folder| Path::new(folder).is_dir()) {
        println!("cargo::rerun-if-changed={folder}");
        for entry in WalkDir::new(folder).sort_by_file_name() {
            let path = entry?.into_path();
            if path.is_file() {
                std::fs::read(path)?.hash(&mut hasher);
            }
        }
    }
    println!("cargo::rustc-env=POPTILE_SOURCES={:016x}", hasher.finish());
    Ok(())
}
