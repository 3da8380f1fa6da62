//! Copies of `tch`'s tensors, and conversion to and from Poptile's.

use poptile_graph::{
    Buffer, DType, Error, Result, SharedBytes, Tensor, TensorType, ensure, invalid, unsupported,
};
use tch::{Kind, TchError};

const KINDS: &[(Kind, DType)] = &[
    (Kind::Bool, DType::Bool),
    (Kind::Uint8, DType::U8),
    (Kind::Int8, DType::I8),
    (Kind::Int16, DType::I16),
    (Kind::Int, DType::I32),
    (Kind::Int64, DType::I64),
    (Kind::Float8e4m3fn, DType::F8E4M3FN),
    (Kind::Float8e4m3fnuz, DType::F8E4M3FNUZ),
    (Kind::Float8e5m2, DType::F8E5M2),
    (Kind::Float8e5m2fnuz, DType::F8E5M2FNUZ),
    (Kind::Half, DType::F16),
    (Kind::BFloat16, DType::BF16),
    (Kind::Float, DType::F32),
    (Kind::Double, DType::F64),
    (Kind::ComplexFloat, DType::C64),
    (Kind::ComplexDouble, DType::C128),
];

/// A copy of `tensor`, which may be on any device and have any strides.
pub fn from_tch(tensor: &tch::Tensor) -> Result<Tensor> {
    ensure!(tensor.defined(), "the tensor is undefined");
    let kind = tensor.f_kind().map_err(libtorch)?;
    let found = KINDS.iter().find(|(known, _)| *known == kind);
    let &(_, dtype) = found.ok_or_else(|| unsupported!("the kind {kind:?} is not supported"))?;
    let shape: Vec<_> = tensor.size().into_iter().map(|size| size as usize).collect();
    let ty = TensorType::new(dtype, shape);
    let mut bytes = Buffer::zeroed(ty.bytes())?;
    if ty.elements() > 0 {
        // The stored elements of a lazily conjugated or negated tensor are not its values.
        let resolved = tensor.f_resolve_conj().and_then(|t| t.f_resolve_neg()).map_err(libtorch)?;
        resolved.f_copy_data_u8(&mut bytes, ty.elements()).map_err(libtorch)?;
    }
    Tensor::from_shared(ty, SharedBytes::new(bytes))
}

/// A copy of `tensor` on the CPU.
pub fn to_tch(tensor: &Tensor) -> Result<tch::Tensor> {
    let found = KINDS.iter().find(|(_, dtype)| *dtype == tensor.dtype());
    let &(kind, _) = found.ok_or_else(|| unsupported!("tch has no kind for {}", tensor.dtype()))?;
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as i64).collect();
    tch::Tensor::f_from_data_size(tensor.as_bytes(), &shape, kind).map_err(libtorch)
}

pub(crate) fn libtorch(error: TchError) -> Error {
    invalid!("libtorch failed: {}", without_backtrace(&error.to_string()))
}

/// libtorch appends the C++ stack to its messages.
pub(crate) fn without_backtrace(message: &str) -> &str {
    let starts = ["Exception raised from", "frame #0"].map(|marker| message.find(marker));
    let end = starts.into_iter().flatten().min().unwrap_or(message.len());
    message[..end].trim_end_matches("\\n").trim_end()
}

/// A copy in new memory.
pub(crate) fn duplicate(x: &tch::Tensor) -> Result<tch::Tensor, TchError> {
    let mut copy = x.f_empty_like()?;
    copy.f_copy_(x).map(|()| copy)
}
