//! `.safetensors` files of weights.

use std::collections::BTreeMap;
use std::path::Path;

use poptile_graph::files::Format;
use poptile_graph::{DType, Result, SharedBytes, Tensor, TensorType, invalid};
use safetensors::{Dtype, SafeTensors};

use crate::files::read_file;

/// Reads every tensor, by name, as for [`Session::set_weights`](crate::Session::set_weights).
pub fn read(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    let path = path.as_ref();
    let suits = |head: &[u8]| Format::of(head) == Some(Format::Safetensors);
    decode(&read_file(path, "a safetensors file", suits)?)
        .map_err(|error| error.context(path.display()))
}

pub(crate) fn decode(bytes: &SharedBytes) -> Result<BTreeMap<String, Tensor>> {
    let (header_length, metadata) = SafeTensors::read_metadata(bytes)
        .map_err(|error| invalid!("the safetensors file is truncated or corrupt: {error}"))?;
    let entries: BTreeMap<_, _> = metadata.tensors().into_iter().collect();
    let tensor = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let dtype = dtype(info.dtype).ok_or_else(|| {
            invalid!("`{name}` has the dtype {}, which is not supported", info.dtype)
        })?;
        let (start, end) = info.data_offsets;
        let data = bytes.slice(size_of::<u64>() + header_length + start, end - start);
        let data = data.ok_or_else(|| invalid!("`{name}` lies beyond the end of the file"))?;
        Ok((name, Tensor::from_shared(TensorType::new(dtype, &info.shape[..]), data)?))
    };
    entries.into_iter().map(tensor).collect()
}

fn dtype(dtype: Dtype) -> Option<DType> {
    Some(match dtype {
        Dtype::BOOL => DType::Bool,
        Dtype::U8 => DType::U8,
        Dtype::U16 => DType::U16,
        Dtype::U32 => DType::U32,
        Dtype::U64 => DType::U64,
        Dtype::I8 => DType::I8,
        Dtype::I16 => DType::I16,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::F32 => DType::F32,
        Dtype::F64 => DType::F64,
        Dtype::C64 => DType::C64,
        _ => return None,
    })
}
