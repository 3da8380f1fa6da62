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
    /// The model's file. No file is opened that is outside its folder and, if it is a link, outside
    /// that of its target: Hugging Face's cache links a model and its data into one folder.
    pub model: &'a Path,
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
        let path = confined(folder.model, location)?;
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

/// The regular file at `location` beside `model`, unless that or a link on the way leads elsewhere.
fn confined(model: &Path, location: &str) -> Result<PathBuf> {
    let outside = || {
        invalid!(
            "its data is in `{location}`, which is outside the model's folder; copy the data \
             beside the model, and name it by a relative path"
        )
    };
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(location).components().all(descends) {
        return Err(outside());
    }
    let resolve = |path: PathBuf| path.canonicalize().map_err(|error| Error::io(path, error));
    // The folder of a bare file name is the empty path.
    let folder = resolve(model.parent().unwrap_or(model).join("."))?;
    let path = resolve(folder.join(location))?;
    let target = model.canonicalize().ok();
    let store = target.as_deref().and_then(Path::parent);
    if !path.starts_with(folder) && !store.is_some_and(|store| path.starts_with(store)) {
        return Err(outside());
    }
    ensure!(path.is_file(), "its data is in `{location}`, which is not a regular file");
    Ok(path)
}
