//! Tensors whose elements lie in other files.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use poptile_graph::files::refuse_placeholder;
use poptile_graph::{Error, Result, SharedBytes, ensure, invalid};

use super::tensor::{stored_bytes, tensor_type};
use crate::proto::{Bytes, TensorProto};

/// How many times over the tensors may cover their files. Tied weights share a range, but each
/// may need a copy of it.
const MAX_COVERAGE: usize = 16;

/// Where a model's external data is.
#[derive(Clone, Copy)]
pub struct Folder<'a> {
    /// The folder that the model's file is in. No file outside it is opened.
    pub path: &'a Path,
    /// Gives the bytes of a regular file.
    pub open: fn(&Path) -> Result<SharedBytes>,
}

pub(super) struct ExternalData<'a> {
    folder: Option<Folder<'a>>,
    files: HashMap<PathBuf, SharedBytes>,
    /// How many more bytes the tensors may take.
    allowance: usize,
}

impl<'a> ExternalData<'a> {
    pub fn new(folder: Option<Folder<'a>>) -> Self {
        ExternalData { folder, files: HashMap::new(), allowance: 0 }
    }

    /// Gives `proto` its raw data, if that is external.
    pub fn attach(&mut self, proto: &mut TensorProto) -> Result<()> {
        if !proto.is_external {
            return Ok(());
        }
        let size = stored_bytes(&tensor_type(proto)?);
        let entry = |key: &str| {
            proto.external_data.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
        };
        let number = |key: &str, default: usize| match entry(key) {
            Some(text) => text.parse().map_err(|_| invalid!("the {key} of its data is `{text}`")),
            None => Ok(default),
        };
        let location = entry("location").ok_or_else(|| invalid!("its data has no location"))?;
        let (offset, length) = (number("offset", 0)?, number("length", size)?);
        ensure!(length == size, "it takes {size} bytes, but its data has {length}");
        let bytes = self.file(location)?.slice(offset, length).ok_or_else(|| {
            invalid!("`{location}` is truncated: it has no {length} bytes at offset {offset}")
        })?;
        self.allowance = self.allowance.checked_sub(length).ok_or_else(|| {
            Error::limit(format!("tensors cover `{location}` more than {MAX_COVERAGE} times"))
        })?;
        proto.raw_data = Bytes::from_owner(bytes);
        Ok(())
    }

    fn file(&mut self, location: &str) -> Result<&SharedBytes> {
        let folder = self.folder.ok_or_else(|| {
            invalid!("its data is in `{location}`, so the model must be loaded from its path")
        })?;
        let path = confined(folder.path, location)?;
        if !self.files.contains_key(&path) {
            let bytes = (folder.open)(&path)?;
            if !bytes.is_empty() {
                refuse_placeholder(&bytes).map_err(|error| error.context(location))?;
            }
            self.allowance = self.allowance.saturating_add(bytes.len() * MAX_COVERAGE);
            self.files.insert(path.clone(), bytes);
        }
        Ok(&self.files[&path])
    }
}

/// The regular file at `location`, if neither that nor a link on the way leads out of `folder`.
fn confined(folder: &Path, location: &str) -> Result<PathBuf> {
    let outside = || invalid!("its data is in `{location}`, which is outside the model's folder");
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(location).components().all(descends) {
        return Err(outside());
    }
    let resolve = |path: PathBuf| path.canonicalize().map_err(|error| Error::io(path, error));
    // The folder of a bare file name is the empty path.
    let (root, path) = (resolve(folder.join("."))?, resolve(folder.join(location))?);
    if !path.starts_with(root) {
        return Err(outside());
    }
    ensure!(path.is_file(), "its data is in `{location}`, which is not a regular file");
    Ok(path)
}
