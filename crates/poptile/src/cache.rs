//! The cache of compiled programs.
//!
//! An entry holds what follows from the `ir` stage and the options. No pass reads a weight, and what
//! is folded is computed at each upload, so an entry has no weight that could go stale. Entries
//! appear whole and never change, so processes need no locks.

use std::fmt::Write;
use std::fs;
use std::hash::{Hash, Hasher};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use poptile_graph::{Error, Result, SharedBytes, ensure};
use poptile_ir::Graph;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::files::{UNFINISHED, write_whole};
use crate::ptile::container::{Reader, Writer};
use crate::ptile::convert::{Load, Store};
use crate::ptile::{Programs, newest};
use crate::stages::{Stages, Tiles};
use crate::{BUILD, Options};

/// A file that has been unfinished for this long was left by a process that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// The place of one compile in the cache.
pub(crate) struct Entry<'a> {
    folder: &'a Path,
    key: String,
}

/// Only this build reads it, since the key has its fingerprint.
#[derive(Serialize, Deserialize)]
struct Description {
    key: String,
    programs: newest::Programs,
}

impl<'a> Entry<'a> {
    /// There is none without a cache, or with passes of the user's, whose code cannot be compared.
    pub fn of(ir: &Graph, options: &'a Options) -> Option<Entry<'a>> {
        // Each field is named, so that a new one cannot be left out of the key unnoticed. The
        // input types and the custom ops are in the graph.
        let Options { compile, cache, input_types: _, custom_ops: _, hosting: _ } = options;
        let folder = cache.as_deref().filter(|_| compile.purpose.passes.added.is_empty())?;
        let settings = format!("{compile:?}");
        let mut digest = Digesting(Sha256::new());
        (BUILD, settings, ir).hash(&mut digest);
        let mut key = String::new();
        digest.0.finalize().iter().for_each(|byte| _ = write!(key, "{byte:02x}"));
        Some(Entry { folder, key })
    }

    fn path(&self) -> PathBuf {
        self.folder.join(format!("{}.programs", self.key))
    }

    /// Puts the entry in `stages`, and tells whether there is a sound one.
    pub fn restore(&self, stages: &mut Stages, options: &Options) -> Result<bool> {
        let path = self.path();
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            read => read.map_err(|error| Error::io(&path, error)),
        };
        let restored = bytes.and_then(|bytes| {
            let mut reader = Reader::open(&SharedBytes::new(bytes))?;
            let entry: Description = reader.description()?;
            ensure!(entry.key == self.key, "it belongs to another compile");
            entry.programs.load()?.restore(stages, &mut reader, &options.hosting.monitor)
        });
        stages.is_cached = restored.is_ok();
        match restored {
            Ok(()) => tracing::info!(target: "ir", "found {} in the cache", path.display()),
            Err(Error::Cancelled) => return Err(Error::Cancelled),
            Err(why) => tracing::warn!(target: "ir", "building {} again: {why}", path.display()),
        }
        Ok(stages.is_cached)
    }

    /// Keeps programs that fit. A cache that cannot be written costs only time, so that is no error.
    pub fn store(&self, stages: &Stages) {
        let Some((Tiles::Verified(_), _)) = stages.tiles else { return };
        let store = || {
            let mut writer = Writer::default();
            let programs = Store::store(&Programs::of(stages, &mut writer))?;
            fs::create_dir_all(self.folder).map_err(|error| Error::io(self.folder, error))?;
            let entry = Description { key: self.key.clone(), programs };
            writer.finish(&entry, |parts| write_whole(&self.path(), parts))
        };
        if let Err(why) = store() {
            tracing::warn!(target: "ir", "the compile is not cached: {why}");
        }
        self.remove_abandoned();
    }

    fn remove_abandoned(&self) {
        for file in fs::read_dir(self.folder).into_iter().flatten().flatten() {
            let age = || file.metadata().ok()?.modified().ok()?.elapsed().ok();
            if file.file_name().to_string_lossy().starts_with(UNFINISHED)
                && age() > Some(ABANDONED_AFTER)
            {
                let _ = fs::remove_file(file.path());
            }
        }
    }
}

/// Lets what is `Hash` feed a digest that is too long to collide.
struct Digesting(Sha256);

impl Hasher for Digesting {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.clone().finalize().iter().fold(0, |short, &byte| short << 8 | u64::from(byte))
    }
}
