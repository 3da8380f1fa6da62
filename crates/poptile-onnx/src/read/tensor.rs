//! ONNX's element types and tensors.

use poptile_graph::{DType, Result, SharedBytes, Tensor, TensorType, ensure, invalid, unsupported};

use crate::proto::TensorProto;

/// The dtype that ONNX gives this number.
pub(crate) fn dtype(number: i64) -> Result<DType> {
    if let Some(dtype) = DType::with_code(|codes| codes.onnx == number) {
        return Ok(dtype);
    }
    let kind = match number {
        8 => "strings",
        24 => "8-bit floats without a significand",
        23 => "4-bit floats",
        25 | 26 => "2-bit integers",
        27 | 28 => "6-bit floats",
        _ => return Err(invalid!("there is no element type {number}")),
    };
    let advice = match number {
        8 => "turn text into numbers on the host",
        _ => "export the model with a wider type",
    };
    Err(unsupported!("{kind} are not supported; {advice}"))
}

/// The declared type of `proto`, within the compiler's limits.
pub(super) fn tensor_type(proto: &TensorProto) -> Result<TensorType> {
    let size = |&size: &i64| usize::try_from(size).map_err(|_| invalid!("a size is {size}"));
    let shape = proto.dims.iter().map(size).collect::<Result<Vec<_>>>()?;
    let ty = TensorType::new(dtype(proto.data_type.into())?, shape);
    ty.check_limits()?;
    Ok(ty)
}

/// The value of `proto`. Raw data is shared, unless it is not aligned for its dtype.
pub(crate) fn tensor(proto: &TensorProto) -> Result<Tensor> {
    let ty = tensor_type(proto)?;
    if ty.dtype.bits() == 4 {
        return nibbles(proto, ty);
    } else if !proto.raw_data.is_empty() {
        return Tensor::from_shared(ty, SharedBytes::new(proto.raw_data.clone()));
    }
    let width = ty.dtype.part().size();
    let bytes = match ty.dtype.part() {
        DType::F32 => low_bytes(&proto.float_data, width, |x| x.to_bits().into()),
        DType::F64 => low_bytes(&proto.double_data, width, f64::to_bits),
        DType::I64 => low_bytes(&proto.int64_data, width, |x| x as u64),
        DType::U32 | DType::U64 => low_bytes(&proto.uint64_data, width, |x| x),
        DType::Bool => low_bytes(&proto.int32_data, width, |x| (x != 0).into()),
        // A narrow float is stored as its bit pattern.
        _ => low_bytes(&proto.int32_data, width, |x| x as u64),
    };
    let count = bytes.len() / ty.dtype.size();
    ensure!(bytes.len() == ty.bytes(), "a tensor of type {ty} has {count} elements");
    Tensor::from_shared(ty, SharedBytes::new(bytes))
}

/// What a tensor takes in a file, where 4-bit integers lie two to a byte.
pub(super) fn stored_bytes(ty: &TensorType) -> usize {
    if ty.dtype.bits() == 4 { ty.elements().div_ceil(2) } else { ty.bytes() }
}

fn nibbles(proto: &TensorProto, ty: TensorType) -> Result<Tensor> {
    let listed = low_bytes(&proto.int32_data, 1, |x| x as u64);
    let packed = if proto.raw_data.is_empty() { &listed[..] } else { &proto.raw_data };
    ensure!(packed.len() == stored_bytes(&ty), "a tensor of type {ty} has {} bytes", packed.len());
    let extend = |high: u8| if ty.dtype.is_signed() { (high as i8 >> 4) as u8 } else { high >> 4 };
    let both = packed.iter().flat_map(|&byte| [extend(byte << 4), extend(byte)]);
    let bytes = Vec::from_iter(both.take(ty.elements()));
    Tensor::from_shared(ty, SharedBytes::new(bytes))
}

fn low_bytes<T: Copy>(values: &[T], width: usize, bits: impl Fn(T) -> u64) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(values.len() * width);
    values.iter().for_each(|&value| bytes.extend_from_slice(&bits(value).to_le_bytes()[..width]));
    bytes
}
