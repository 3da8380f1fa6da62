//! Reading files without copying them, and writing them whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use poptile_graph::{Error, Result, SharedBytes};

/// How the name of a file starts while it is being written.
pub(crate) const UNFINISHED: &str = ".poptile-unfinished-";

/// The bytes of a file: mapped if it is a regular one, or else read.
#[allow(unsafe_code, reason = "mapping keeps large weights from being copied")]
pub(crate) fn map_file(path: &Path) -> Result<SharedBytes> {
    let read = || {
        let mut file = File::open(path)?;
        if file.metadata()?.is_file() {
            // SAFETY: the file must not change while it is mapped, which the callers document.
            return unsafe { memmap2::Mmap::map(&file) }.map(SharedBytes::new);
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map(|_| SharedBytes::new(bytes))
    };
    read().map_err(|error| Error::io(path, error))
}

/// Writes `parts` in a row. A reader finds the old file or the whole new one, even if this process
/// is killed; and a mapping of the old one stays as it was.
pub fn write_whole(path: &Path, parts: &[&[u8]]) -> Result<()> {
    let fill = |file: &mut File| parts.iter().try_for_each(|part| file.write_all(part));
    let write = || -> io::Result<()> {
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            // A pipe or a device is not to be replaced.
            return fill(&mut File::create(path)?);
        }
        // A link goes on pointing to the file.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let create = |path: &Path| File::create_new(path);
        let folder = path.parent().unwrap_or(&path);
        let mut new = tempfile::Builder::new().prefix(UNFINISHED).make_in(folder, create)?;
        old.iter().try_for_each(|old| new.as_file().set_permissions(old.permissions()))?;
        fill(new.as_file_mut())?;
        new.as_file().sync_data()?;
        new.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|error| Error::io(path, error))
}
