//! Arrays as people save them: `.npy`, `.npz` and `.safetensors` files, in a dtype that may not be
//! quite the model's.

use std::io::Cursor;
use std::path::Path;

use poptile_graph::files::{Format, read_entry, wrong_format};
use poptile_graph::{
    Buffer, DType, Error, Result, Scalar, SharedBytes, Tensor, TensorType, ensure, invalid,
};
use zip::ZipArchive;

use crate::files::read_file;
use crate::{npy, safetensors};

const WANTED: &str = "a .npy, .npz or .safetensors file";

/// Reads every array of a file, whose format is told by its content.
///
/// Those of a `.npy` file, and those that `numpy.savez` was given by position, have no names.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<(Option<String>, Tensor)>> {
    all(read_each(path)?)
}

/// An array's name, and its values or the reason that it is no tensor.
pub type Entry = (Option<String>, Result<Tensor>);

/// Like [`read`], but an array of an archive that is no tensor, such as one of strings, has an
/// error of its own. So a caller that has no use for it can go on.
pub fn read_each(path: impl AsRef<Path>) -> Result<Vec<Entry>> {
    let path = path.as_ref();
    let suits = |head: &[u8]| {
        matches!(Format::of(head), Some(Format::Npy | Format::Zip | Format::Safetensors))
    };
    let in_file = |error: Error| error.context(path.display());
    let entries = decode(read_file(path, WANTED, suits)?).map_err(in_file)?;
    Ok(entries.into_iter().map(|(name, tensor)| (name, tensor.map_err(in_file))).collect())
}

/// Reads what [`read`] does, from memory.
pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Vec<(Option<String>, Tensor)>> {
    all(decode(SharedBytes::new(bytes.into()))?)
}

fn all(entries: Vec<Entry>) -> Result<Vec<(Option<String>, Tensor)>> {
    entries.into_iter().map(|(name, tensor)| Ok((name, tensor?))).collect()
}

fn decode(bytes: SharedBytes) -> Result<Vec<Entry>> {
    match Format::of(&bytes) {
        Some(Format::Npy) => Ok(vec![(None, Ok(npy::decode(&bytes)?))]),
        Some(Format::Zip) => decode_npz(&bytes),
        Some(Format::Safetensors) => {
            Ok(safetensors::decode(&bytes)?.into_iter().map(|(name, x)| (Some(name), x)).collect())
        }
        _ => Err(wrong_format(&bytes, WANTED)),
    }
}

fn decode_npz(bytes: &[u8]) -> Result<Vec<Entry>> {
    let corrupt = |error| invalid!("the .npz file is truncated or corrupt: {error}");
    let mut zip = ZipArchive::new(Cursor::new(bytes)).map_err(corrupt)?;
    let (mut arrays, mut unread) = (Vec::new(), bytes.len() as u64);
    for index in 0..zip.len() {
        let mut file = zip.by_index(index).map_err(corrupt)?;
        let entry = file.name().map_err(corrupt)?.into_owned();
        let name = entry.strip_suffix(".npy").ok_or_else(|| {
            invalid!("the archive is not a .npz file, since it holds {entry}; use numpy.savez")
        })?;
        // Entries that overlap could declare the same bytes over and over.
        let (size, packed) = (file.size(), file.compressed_size().min(unread));
        unread -= packed;
        let stored = read_entry(&mut file, size, packed).map_err(|error| error.context(&entry))?;
        let tensor = npy::decode(&stored).map_err(|error| error.context(format!("`{name}`")));
        let position = name.strip_prefix("arr_").and_then(|number| number.parse::<usize>().ok());
        let name = position.is_none().then(|| name.to_owned());
        arrays.push((position, (name, tensor)));
    }
    arrays.sort_by_key(|(position, _)| *position);
    Ok(arrays.into_iter().map(|(_, array)| array).collect())
}

/// The tensor in another dtype of its kind, if that is safe.
///
/// Integers must all be in range. Floats are rounded, but none may become infinite. Nothing is
/// converted between integers, floats and truth values, since a model that is given one for another
/// is usually being given the wrong data.
pub fn convert(tensor: &Tensor, to: DType) -> Result<Tensor> {
    let from = tensor.dtype();
    let kind = |dtype: DType| (dtype.is_integer(), dtype.is_float(), dtype.is_complex());
    ensure!(kind(from) == kind(to), "{from} is not converted to {to}, which is of another kind");
    if from == to {
        return Ok(tensor.clone());
    }
    let (ty, width) = (TensorType::new(to, tensor.shape()), to.part().size());
    let exact = |value: Scalar, dtype: DType| match dtype {
        DType::U64 => i128::from(value.to_i64() as u64),
        _ => i128::from(value.to_i64()),
    };
    let mut buffer = Buffer::zeroed(ty.bytes())?;
    for (value, bytes) in tensor.scalars().zip(buffer.chunks_exact_mut(width)) {
        bytes.copy_from_slice(&value.to_bytes(to)[..width]);
        match (value, Scalar::from_bytes(to, bytes)) {
            (Scalar::Float(old), Scalar::Float(new)) => {
                // One format of 8 bits saturates, and has no step above its greatest number.
                let step = to.part().float_format().map_or(0.0, |format| format.ulp(new));
                let is_near = !old.is_finite() || (new - old).abs() <= step;
                ensure!(
                    is_near && new.is_finite() == old.is_finite(),
                    "{value} is too large for {to}"
                );
            }
            (_, new) => {
                let old = exact(value, from);
                ensure!(old == exact(new, to), "{old} is out of the range of {to}");
            }
        }
    }
    Tensor::from_shared(ty, SharedBytes::new(buffer))
}
