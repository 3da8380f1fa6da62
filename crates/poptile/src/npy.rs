//! NumPy's `.npy` files.
//!
//! The header is read here rather than by a library, so that no declared size is trusted before it
//! has been checked.

use std::path::Path;

use poptile_graph::files::{Format, wrong_format};
use poptile_graph::text::join;
use poptile_graph::{
    Buffer, DType, Result, SharedBytes, Tensor, TensorType, TensorView, View, ensure, invalid,
    ordered_strides,
};

use crate::files::{read_file, write_whole};

const WANTED: &str = "a .npy file, as numpy.save writes";

/// Reads an array of numbers or truth values, in either order and either endianness.
pub fn read(path: impl AsRef<Path>) -> Result<Tensor> {
    let path = path.as_ref();
    let bytes = read_file(path, WANTED, |head| Format::of(head) == Some(Format::Npy))?;
    decode(&bytes).map_err(|error| error.context(path.display()))
}

/// Writes an array. NumPy has no `bf16`, 8-bit floats or 4-bit integers, so those are widened to
/// `f32` or a byte, which is exact.
pub fn write(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    let path = path.as_ref();
    if let Some(dtype) = widened(tensor.dtype()) {
        let wide = TensorType::new(dtype, tensor.shape());
        return write(path, &Tensor::from_scalars(wide, &tensor.scalars().collect::<Vec<_>>())?);
    }
    write_whole(path, &[&header(tensor.ty()), tensor.as_bytes()])
}

/// What holds the numbers of a dtype that NumPy lacks.
fn widened(dtype: DType) -> Option<DType> {
    match dtype {
        DType::U4 => Some(DType::U8),
        DType::I4 => Some(DType::I8),
        _ => (dtype == DType::BF16 || dtype.float8().is_some()).then_some(DType::F32),
    }
}

/// NumPy's name for a dtype, without the byte order.
fn code(dtype: DType) -> String {
    let kind = match dtype {
        DType::Bool => 'b',
        _ if dtype.is_complex() => 'c',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_signed() => 'i',
        _ => 'u',
    };
    format!("{kind}{}", dtype.size())
}

/// A header of version 1.0, padded so that the data starts at a multiple of 64 bytes.
fn header(ty: &TensorType) -> Vec<u8> {
    const START: &[u8] = b"\x93NUMPY\x01\x00";
    let sizes = join(ty.shape.iter().map(|size| format!("{size},")), " ");
    let descr = format!("<{}", code(ty.dtype));
    let fields = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({sizes}), }}");
    let length = (START.len() + 2 + fields.len() + 1).next_multiple_of(64) - START.len() - 2;
    let padded = format!("{fields:width$}\n", width = length - 1);
    [START, &(length as u16).to_le_bytes(), padded.as_bytes()].concat()
}

/// The header's `descr`, `fortran_order` and `shape`, and the data after it.
fn split(file: &[u8]) -> Option<(&str, bool, Vec<usize>, &[u8])> {
    let (length, rest) = match file.get(6..)? {
        [1, _, a, b, rest @ ..] => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => return None,
    };
    let (header, data) = rest.split_at_checked(length as usize)?;
    let header = std::str::from_utf8(header).ok()?;
    let value = |key: &str| Some(header.split_once(key)?.1.split_once(':')?.1.trim_start());
    let descr = value("descr")?.split(',').next()?.trim_matches(['\'', '"', ' ', '}', '\n']);
    let order = value("fortran_order")?;
    let is_fortran = ["False", "True"].iter().position(|word| order.starts_with(word))? == 1;
    let sizes = value("shape")?.strip_prefix('(')?.split_once(')')?.0;
    let sizes = sizes.split(',').map(str::trim).filter(|size| !size.is_empty());
    // Python 2 wrote an `L` after a long integer.
    let number = |size: &str| size.trim_end_matches('L').parse().ok();
    Some((descr, is_fortran, sizes.map(number).collect::<Option<_>>()?, data))
}

pub(crate) fn decode(file: &[u8]) -> Result<Tensor> {
    if Format::of(file) != Some(Format::Npy) {
        return Err(wrong_format(file, WANTED));
    }
    let (descr, is_fortran, shape, bytes) =
        split(file).ok_or_else(|| invalid!("the header is truncated or damaged"))?;
    let named = descr.trim_start_matches(['<', '>', '|', '=']);
    let dtype =
        DType::ALL.iter().copied().find(|&dtype| widened(dtype).is_none() && code(dtype) == named);
    let dtype = dtype.ok_or_else(|| {
        let content = match named.chars().next() {
            Some('O') => "pickled objects".into(),
            Some('U' | 'S') => "strings".into(),
            Some('M' | 'm') => "dates or times".into(),
            Some('[') => "records".into(),
            _ => format!("`{descr}`"),
        };
        invalid!(
            "the array holds {content}, not plain numbers; save it as floats, integers or truth \
             values of at most 64 bits"
        )
    })?;
    let ty = TensorType::new(dtype, &shape[..]);
    ty.check_limits()?;
    let (needed, held) = (ty.bytes(), bytes.len());
    ensure!(
        needed <= held,
        "the file is truncated: its array takes {needed} bytes, but got {held}"
    );
    let stored = TensorView::from_bytes(dtype, &shape, bytes)?;

    let mut buffer = Buffer::zeroed(bytes.len())?;
    if is_fortran && !bytes.is_empty() {
        let strides = ordered_strides(&shape, &(0..shape.len()).rev().collect::<Vec<_>>());
        // Kernels move real numbers, so the parts of an element are one more axis.
        let parts = dtype.size() / dtype.part().size();
        let strides: Vec<_> = strides.iter().map(|stride| stride * parts).chain([1]).collect();
        let view = View::strided(0, &[&shape[..], &[parts]].concat(), &strides);
        poptile_kernels::copy(dtype.part(), &view.copy_out(), bytes, &mut buffer);
    } else {
        buffer.copy_from_slice(bytes);
    }
    if descr.starts_with('>') {
        buffer.chunks_mut(dtype.part().size()).for_each(<[u8]>::reverse);
    }
    Tensor::from_shared(stored.ty().clone(), SharedBytes::new(buffer))
}
