//! `.safetensors` files of weights.

use std::collections::BTreeMap;
use std::path::Path;

use poptile_graph::files::Format;
use poptile_graph::{DType, Result, SharedBytes, Tensor, TensorType, invalid};
use safetensors::SafeTensors;

use crate::files::read_file;

/// Reads every tensor, by name, as for [`Session::set_weights`](crate::Session::set_weights).
pub fn read(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    let path = path.as_ref();
    let suits = |head: &[u8]| Format::of(head) == Some(Format::Safetensors);
    decode(&read_file(path, "a safetensors file", suits)?)
        .and_then(|entries| entries.into_iter().map(|(name, x)| Ok((name, x?))).collect())
        .map_err(|error| error.context(path.display()))
}

/// A tensor of an unsupported dtype has an error of its own.
pub(crate) fn decode(bytes: &SharedBytes) -> Result<Vec<(String, Result<Tensor>)>> {
    let (header_length, metadata) = SafeTensors::read_metadata(bytes)
        .map_err(|error| invalid!("the safetensors file is truncated or corrupt: {error}"))?;
    let entries: BTreeMap<_, _> = metadata.tensors().into_iter().collect();
    let tensor = |name: &str, info: &safetensors::tensor::TensorInfo| {
        // The format has the same names for dtypes, in capitals, but for the 8-bit floats.
        let lower = info.dtype.to_string().to_lowercase().replace('_', "");
        let lower = if lower == "f8e4m3" { "f8e4m3fn" } else { &lower };
        let dtype: DType = lower.parse().map_err(|_| {
            invalid!("`{name}` has the dtype {}, which is not supported", info.dtype)
        })?;
        let (start, end) = info.data_offsets;
        let data = bytes.slice(size_of::<u64>() + header_length + start, end - start);
        let data = data.ok_or_else(|| invalid!("`{name}` lies beyond the end of the file"))?;
        Tensor::from_shared(TensorType::new(dtype, &info.shape[..]), data)
    };
    Ok(entries.iter().map(|(name, info)| (name.clone(), tensor(name, info))).collect())
}
