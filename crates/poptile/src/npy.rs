//! NumPy's `.npy` files.

use std::io::Write;
use std::path::Path;

use npyz::{Endianness, NpyHeader, Order, TypeChar};
use poptile_graph::text::join;
use poptile_graph::{
    Buffer, DType, Error, Result, SharedBytes, Tensor, TensorType, TensorView, View, ensure,
    invalid, ordered_strides,
};

/// Reads an array of numbers or truth values, in either order and either endianness.
pub fn read(path: impl AsRef<Path>) -> Result<Tensor> {
    let path = path.as_ref();
    let bytes = std::fs::read(path).map_err(|error| Error::io(path, error))?;
    decode(&bytes).map_err(|error| error.context(path.display()))
}

/// Writes an array. NumPy has no `bf16`, so that is widened to `f32`, which is exact.
pub fn write(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    let path = path.as_ref();
    if tensor.dtype() == DType::BF16 {
        let wide = TensorType::new(DType::F32, tensor.shape());
        return write(path, &Tensor::from_scalars(wide, &tensor.scalars().collect::<Vec<_>>())?);
    }
    let save = || {
        let mut file = std::fs::File::create(path)?;
        file.write_all(&header(tensor.ty()))?;
        file.write_all(tensor.as_bytes())
    };
    save().map_err(|error| Error::io(path, error))
}

fn kind(dtype: DType) -> TypeChar {
    match dtype {
        DType::Bool => TypeChar::Bool,
        _ if dtype.is_float() => TypeChar::Float,
        _ if dtype.is_signed() => TypeChar::Int,
        _ => TypeChar::Uint,
    }
}

/// A header of version 1.0, padded so that the data starts at a multiple of 64 bytes.
fn header(ty: &TensorType) -> Vec<u8> {
    const START: &[u8] = b"\x93NUMPY\x01\x00";
    let sizes = join(ty.shape.iter().map(|size| format!("{size},")), " ");
    let descr = format!("<{}{}", kind(ty.dtype).to_str(), ty.dtype.size());
    let fields = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({sizes}), }}");
    let length = (START.len() + 2 + fields.len() + 1).next_multiple_of(64) - START.len() - 2;
    let padded = format!("{fields:width$}\n", width = length - 1);
    [START, &(length as u16).to_le_bytes(), padded.as_bytes()].concat()
}

fn decode(mut bytes: &[u8]) -> Result<Tensor> {
    ensure!(bytes.starts_with(b"\x93NUMPY"), "this is not a .npy file, as numpy.save writes");
    let header = NpyHeader::from_reader(&mut bytes)
        .map_err(|error| invalid!("the header is damaged: {error}"))?;
    let unknown = || invalid!("the array holds {}, not plain numbers", header.dtype().descr());
    let npyz::DType::Plain(descr) = header.dtype() else { return Err(unknown()) };
    let matches = |dtype: &DType| {
        *dtype != DType::BF16
            && kind(*dtype) == descr.type_char()
            && dtype.size() as u64 == descr.size_field()
    };
    let dtype = DType::ALL.iter().copied().find(matches).ok_or_else(unknown)?;
    let shape: Vec<_> =
        header.shape().iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect();
    let stored = TensorView::from_bytes(dtype, &shape, bytes)?;

    let mut buffer = Buffer::zeroed(bytes.len())?;
    if header.order() == Order::Fortran && !bytes.is_empty() {
        let strides = ordered_strides(&shape, &(0..shape.len()).rev().collect::<Vec<_>>());
        poptile_kernels::copy(
            dtype,
            &View::strided(0, &shape, &strides).copy_out(),
            bytes,
            &mut buffer,
        );
    } else {
        buffer.copy_from_slice(bytes);
    }
    if descr.endianness() == Endianness::Big {
        buffer.chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    Tensor::from_shared(stored.ty().clone(), SharedBytes::new(buffer))
}
