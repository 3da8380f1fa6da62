//! Reading files into memory of our own, and writing them whole or not at all.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use poptile_graph::files::wrong_format;
use poptile_graph::{Error, Result, SharedBytes};

/// How the name of a file starts while it is being written.
pub(crate) const UNFINISHED: &str = ".poptile-unfinished-";

/// How many bytes are read to tell what a file is.
const HEAD: u64 = 4096;

/// The bytes of a file. They are a copy, so nothing that later happens to the file changes them.
///
/// If `suits` rejects its first bytes, the rest is not read, and the error says what is `wanted`.
pub(crate) fn read_file(
    path: &Path,
    wanted: &str,
    suits: fn(&[u8]) -> bool,
) -> Result<SharedBytes> {
    let failed = |error| Error::io(path, error);
    let (mut file, mut bytes) = (File::open(path).map_err(failed)?, Vec::new());
    let before = file.metadata().map_err(failed)?;
    (&mut file).take(HEAD).read_to_end(&mut bytes).map_err(failed)?;
    if !suits(&bytes) {
        return Err(wrong_format(&bytes, wanted).context(path.display()));
    }
    #[cfg(unix)]
    if before.is_file() && before.len() > HEAD {
        return read_in_parallel(&file, &before).map_err(failed);
    }
    file.read_to_end(&mut bytes).map_err(failed)?;
    Ok(SharedBytes::new(bytes))
}

/// Most of the time goes to first touching memory, which large pages and several threads shorten.
#[cfg(unix)]
fn read_in_parallel(file: &File, before: &Metadata) -> io::Result<SharedBytes> {
    use std::os::unix::fs::FileExt;
    use std::thread;

    const LEAST_PIECE: usize = 8 << 20;
    let length = usize::try_from(before.len()).map_err(io::Error::other)?;
    let mut memory = memmap2::MmapMut::map_anon(length).map_err(|error| {
        io::Error::new(error.kind(), format!("the host cannot allocate its {length} bytes"))
    })?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let size = length.div_ceil(threads).next_multiple_of(LEAST_PIECE);
    let read = thread::scope(|scope| {
        let readers = memory.chunks_mut(size).enumerate().map(|(at, piece)| {
            let read = move || file.read_exact_at(piece, (at * size) as u64);
            thread::Builder::new().spawn_scoped(scope, read)
        });
        let mut readers = readers.collect::<io::Result<Vec<_>>>()?.into_iter();
        readers.try_for_each(|reader| reader.join().expect("reading does not panic"))
    });
    let after = file.metadata()?;
    if (before.len(), before.modified()?) != (after.len(), after.modified()?) {
        return Err(io::Error::other("the file changed while it was being read"));
    }
    read.map(|()| SharedBytes::new(memory))
}

/// Writes `parts` in a row. A reader finds the old file or the whole new one, even if this process
/// is killed.
///
/// A link goes on pointing to the file, and the file keeps its permissions. A pipe, a device and an
/// open descriptor, such as `/dev/stdout`, cannot be replaced and are written as streams.
pub fn write_whole(path: &Path, parts: &[&[u8]]) -> Result<()> {
    let fill = |file: &mut dyn Write| {
        parts.iter().try_for_each(|part| file.write_all(part)).and_then(|()| file.flush())
    };
    let write = || -> io::Result<()> {
        let old = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            found => Some(found?),
        };
        let end = follow_links(path)?;
        match descriptor(&end) {
            // Opened again, a redirected stream would lose its position.
            Some(1) => return fill(&mut io::stdout().lock()),
            Some(2) => return fill(&mut io::stderr().lock()),
            None if old.as_ref().is_none_or(Metadata::is_file) => {}
            _ => return fill(&mut File::create(path)?),
        }
        let create = |path: &Path| File::create_new(path);
        let folder = end.parent().unwrap_or(&end);
        let mut new = tempfile::Builder::new().prefix(UNFINISHED).make_in(folder, create)?;
        if let Some(old) = old {
            // Renaming alone would replace a file that may not be written.
            File::options().write(true).open(&end)?;
            inherit(new.as_file(), &old)?;
        }
        fill(new.as_file_mut())?;
        new.as_file().sync_data()?;
        new.persist(end).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|error| Error::io(path, error))
}

/// Where a chain of links ends, whether or not a file is there.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    const MOST_LINKS: usize = 64;
    let mut path = std::path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        if !path.is_symlink() || descriptor(&path).is_some() {
            return Ok(path);
        }
        path = path.with_file_name(path.read_link()?);
    }
    Err(io::Error::other("too many links"))
}

/// The number of this process's open file that `path` names, as `/dev/fd/1` does.
fn descriptor(path: &Path) -> Option<u32> {
    let number = path.file_name()?.to_str()?.parse().ok()?;
    (path.parent()?.canonicalize().ok()? == fs::canonicalize("/dev/fd").ok()?).then_some(number)
}

/// Gives `new` the permissions of the file that it replaces, and its owners as far as we may.
fn inherit(new: &File, old: &Metadata) -> io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        let _ = fchown(new, None, Some(old.gid()));
        let _ = fchown(new, Some(old.uid()), None);
    }
    new.set_permissions(old.permissions())
}
