//! The containers that PyTorch's files are made of: a zip of pickles and raw storages.

mod pickle;
mod storage;

use std::io::Cursor;

use poptile_graph::files::read_entry;
use poptile_graph::{Error, Result, SharedBytes, invalid};
use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive, ZipReadOptions};

pub(crate) use pickle::{Object, Pickle, Pickled};
pub(crate) use storage::{Storages, StoredTensor, WITHIN};

pub(crate) const HOW_TO_EXPORT: &str = "save the model with \
    torch.export.save(torch.export.export(model.eval(), inputs), \"model.pt2\") or \
    torch.jit.trace(model.eval(), inputs).save(\"model.pt\")";

/// A zip file as PyTorch writes it. Entries are named without the one folder that holds them all.
pub(crate) struct Archive {
    bytes: SharedBytes,
    zip: ZipArchive<Cursor<SharedBytes>>,
    root: String,
    names: Vec<String>,
}

impl Archive {
    pub fn open(bytes: SharedBytes) -> Result<Archive> {
        // PyTorch writes zip64 records even where none is needed, which can mislead the search for
        // the archive's start.
        let config = Config { archive_offset: ArchiveOffset::Known(0) };
        let zip = ZipArchive::with_config(config, Cursor::new(bytes.clone()))
            .map_err(|error| invalid!("the zip archive is truncated or corrupt: {error}"))?;
        let names: Vec<String> = zip.file_names().flatten().map(String::from).collect();
        let folder = names.first().and_then(|name| Some(&name[..=name.find('/')?]));
        let root = folder.filter(|folder| names.iter().all(|name| name.starts_with(folder)));
        let root = root.unwrap_or_default().to_owned();
        let names = names.iter().map(|name| name[root.len()..].to_owned()).collect();
        let archive = Archive { bytes, zip, root, names };
        if archive.contains("byteorder") && archive.text("byteorder")? != "little" {
            return Err(Error::unsupported(
                "the file was written on a big-endian machine; load and save it again with PyTorch on this one",
            ));
        }
        Ok(archive)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.index(name).is_ok()
    }

    /// Compares every entry with its checksum. PyTorch writes 0 when told not to compute one.
    pub fn verify(&self) -> Result<()> {
        let (mut zip, mut unread) = (self.zip.clone(), self.bytes.len() as u64);
        for name in self.names() {
            let file = zip.by_index_raw(self.index(name)?).map_err(|why| corrupt(name, why))?;
            // Entries that overlap could make the same bytes be read over and over.
            unread = (unread.checked_sub(file.compressed_size()))
                .ok_or_else(|| corrupt(name, "it declares more bytes than the file can hold"))?;
            let (bytes, checksum) = (self.read(name)?, file.crc32());
            if checksum != 0 && crc32fast::hash(&bytes) != checksum {
                return Err(corrupt(name, "its checksum does not match"));
            }
        }
        Ok(())
    }

    pub fn text(&self, name: &str) -> Result<String> {
        String::from_utf8(self.read(name)?.to_vec()).map_err(|_| invalid!("{name} is not UTF-8"))
    }

    pub fn pickle(&self, name: &str) -> Result<Pickle> {
        Pickle::parse(&self.read(name)?).map_err(|error| error.context(name))
    }

    fn index(&self, name: &str) -> Result<usize> {
        let index = self.zip.index_for_name(&format!("{}{name}", self.root));
        index.ok_or_else(|| invalid!("the archive has no entry {name}"))
    }

    /// An entry's bytes, which are shared with the archive's unless they are compressed. Only
    /// [`Archive::verify`] looks at checksums.
    pub fn read(&self, name: &str) -> Result<SharedBytes> {
        let mut zip = self.zip.clone();
        let (index, options) = (self.index(name)?, ZipReadOptions::new().ignore_crc32(true));
        let mut file =
            zip.by_index_with_options(index, options).map_err(|why| corrupt(name, why))?;
        let size = usize::try_from(file.size()).map_err(|why| corrupt(name, why))?;
        if file.compression() == CompressionMethod::Stored {
            let start = file.data_start().and_then(|start| usize::try_from(start).ok());
            let bytes = start.and_then(|start| self.bytes.slice(start, size));
            let bytes = bytes.filter(|_| file.size() == file.compressed_size());
            return bytes.ok_or_else(|| corrupt(name, "its size is not that in the file"));
        }
        let available = file.compressed_size().min(self.bytes.len() as u64);
        let buffer = read_entry(&mut file, size as u64, available);
        buffer.map(SharedBytes::new).map_err(|e| e.context(format!("the entry {name} is corrupt")))
    }
}

fn corrupt(name: &str, why: impl std::fmt::Display) -> Error {
    invalid!("the entry {name} is corrupt: {why}")
}
