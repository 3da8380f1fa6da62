//! Tensors as PyTorch stores them: strided windows on flat storages.

use std::collections::HashMap;
use std::ops::Range;

use poptile_graph::{
    Buffer, Error, Result, Scalar, SharedBytes, Tensor, TensorType, ensure, invalid, unsupported,
};

use super::{Archive, Object, Pickled};
use crate::dtypes;
use crate::strides::{is_contiguous, is_ordered};

/// How many bytes a tensor that repeats elements may take beyond its storage.
const MAX_EXPANSION: usize = 1 << 30;

/// Where a tensor's elements are. Tied weights are equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StoredTensor {
    pub ty: TensorType,
    /// The archive's entry that holds the storage. It is "" if there is none.
    pub entry: String,
    /// In elements, as the strides are.
    pub offset: usize,
    pub strides: Vec<usize>,
}

impl StoredTensor {
    /// The tensor that `object` is, if it is one. Its storage is an entry of `folder`.
    pub fn from_pickle(mut object: Pickled, folder: &str) -> Result<Option<StoredTensor>> {
        if let Some(("torch._utils._rebuild_parameter", arguments)) = object.call() {
            object = arguments.item(0).unwrap_or(object);
        }
        let Some((callee, arguments)) = object.call() else { return Ok(None) };
        let Some(kind) = callee.strip_prefix("torch._utils._rebuild_") else { return Ok(None) };
        let malformed = || invalid!("a tensor's record is malformed");
        let sizes = |index| -> Option<Vec<usize>> {
            arguments.item(index)?.items()?.into_iter().map(Pickled::size).collect()
        };
        if kind == "meta_tensor_no_storage" {
            let dtype = arguments.item(0).and_then(Pickled::global).ok_or_else(malformed)?;
            let (shape, strides) = sizes(1).zip(sizes(2)).ok_or_else(malformed)?;
            let ty = TensorType::new(dtypes::from_torch_name(dtype)?, shape);
            return Ok(Some(StoredTensor { ty, entry: String::new(), offset: 0, strides }));
        }
        let storage = arguments.item(0).and_then(Pickled::persistent);
        let dtype = match kind {
            "tensor_v2" => storage.and_then(|storage| storage.item(1)),
            "tensor_v3" => arguments.item(6),
            _ => {
                return Err(unsupported!(
                    "the file holds a {kind}; only dense tensors are read, so use to_dense() or dequantize() before saving"
                ));
            }
        };
        let dtype = dtypes::from_pickle(dtype.and_then(Pickled::global).ok_or_else(malformed)?)?;
        // The last argument marks a tensor whose elements are to be negated or conjugated.
        let flags = arguments.item(if kind == "tensor_v2" { 6 } else { 7 });
        if flags.and_then(Pickled::entries).is_some_and(|flags| !flags.is_empty()) {
            return Err(unsupported!(
                "the file holds a lazily negated or conjugated tensor; call resolve_conj() and resolve_neg() on it before saving"
            ));
        }
        let read = || {
            Some(StoredTensor {
                ty: TensorType::new(dtype, sizes(2)?),
                entry: format!("{folder}/{}", storage?.item(2)?.string()?),
                offset: arguments.item(1)?.size()?,
                strides: sizes(3)?,
            })
        };
        read().ok_or_else(malformed).map(Some)
    }

    /// Whether the tensor that `object` is has `requires_grad` off.
    pub fn is_frozen(object: Pickled) -> bool {
        let flag = object.call().and_then(|(callee, arguments)| {
            arguments.item(if callee.ends_with("_rebuild_parameter") { 1 } else { 4 })
        });
        flag.is_some_and(|flag| matches!(flag.object(), Object::Number(Scalar::Bool(false))))
    }

    pub fn is_contiguous(&self) -> bool {
        is_contiguous(&self.ty.shape, &self.strides)
    }

    /// Whether it behaves as a fresh tensor does, down to the strides of axes of size 1.
    pub fn is_row_major(&self) -> bool {
        self.is_contiguous() && is_ordered(&self.ty.shape, &self.strides)
    }

    /// The storage's bytes from the first element to the last.
    pub fn span(&self) -> Range<usize> {
        if self.ty.elements() == 0 {
            return 0..0;
        }
        let axes = self.ty.shape.iter().zip(&self.strides);
        let end = axes.fold(self.offset.saturating_add(1), |end, (size, &stride)| {
            end.saturating_add((size - 1).saturating_mul(stride))
        });
        let width = self.ty.dtype.size();
        self.offset.saturating_mul(width)..end.saturating_mul(width)
    }
}

/// The storages of an archive, each inflated at most once.
pub(crate) struct Storages<'a> {
    archive: &'a Archive,
    nested: HashMap<String, Archive>,
    loaded: HashMap<String, SharedBytes>,
}

/// Parts an entry that is an archive itself from the name of an entry within that.
pub(crate) const WITHIN: &str = "!/";

impl<'a> Storages<'a> {
    pub fn new(archive: &'a Archive) -> Self {
        Storages { archive, nested: HashMap::new(), loaded: HashMap::new() }
    }

    /// The entry that `torch.save` has written, as an archive.
    pub fn nested(&mut self, entry: &str) -> Result<&Archive> {
        if !self.nested.contains_key(entry) {
            let nested = Archive::open(self.archive.read(entry)?).map_err(|e| e.context(entry))?;
            nested.verify().map_err(|error| error.context(entry))?;
            self.nested.insert(entry.to_owned(), nested);
        }
        Ok(&self.nested[entry])
    }

    /// Whether the file has only the tensor's type. PyTorch writes an empty storage, or none, for a
    /// tensor on the `meta` device and for a fake tensor.
    pub fn lacks_values(&mut self, stored: &StoredTensor) -> Result<bool> {
        Ok(self.storage_of(stored)?.is_empty() && stored.ty.elements() > 0)
    }

    /// The bytes of the tensor's storage, if its type and strides are sound.
    fn storage_of(&mut self, stored: &StoredTensor) -> Result<&SharedBytes> {
        let StoredTensor { ty, entry, strides, .. } = stored;
        ty.check_limits()?;
        ensure!(strides.len() == ty.rank(), "a tensor of type {ty} has {} strides", strides.len());
        if !self.loaded.contains_key(entry) {
            let bytes = match entry.split_once(WITHIN) {
                None if entry.is_empty() => Ok(SharedBytes::new(Vec::new())),
                Some((outer, inner)) => self.nested(outer)?.read(inner),
                None => self.archive.read(entry),
            };
            self.loaded.insert(entry.clone(), bytes?);
        }
        Ok(&self.loaded[entry])
    }

    /// The tensor, which shares the file's bytes if it is contiguous.
    pub fn load(&mut self, stored: &StoredTensor) -> Result<Tensor> {
        let StoredTensor { ty, entry, strides, .. } = stored;
        let (storage, span) = (self.storage_of(stored)?, stored.span());
        let bytes = storage.slice(span.start, span.len()).ok_or_else(|| {
            invalid!("a tensor of type {ty} lies outside the {} bytes of {entry}", storage.len())
        })?;
        if stored.is_contiguous() {
            return Tensor::from_shared(ty.clone(), bytes);
        }
        if ty.bytes() > bytes.len() + MAX_EXPANSION {
            let stored = bytes.len();
            return Err(Error::limit(format!("{stored} bytes are expanded to a {ty}")));
        }
        Tensor::from_shared(ty.clone(), SharedBytes::new(gather(ty, strides, &bytes)?))
    }
}

/// The elements in row-major order. `source` spans them all.
fn gather(ty: &TensorType, strides: &[usize], source: &[u8]) -> Result<Buffer> {
    let width = ty.dtype.size();
    let mut buffer = Buffer::zeroed(ty.bytes())?;
    let (mut index, mut position) = (vec![0; ty.rank()], 0);
    for element in buffer.chunks_exact_mut(width) {
        element.copy_from_slice(&source[position * width..][..width]);
        for axis in (0..ty.rank()).rev() {
            if index[axis] + 1 < ty.shape[axis] {
                index[axis] += 1;
                position += strides[axis];
                break;
            }
            position -= index[axis] * strides[axis];
            index[axis] = 0;
        }
    }
    Ok(buffer)
}
