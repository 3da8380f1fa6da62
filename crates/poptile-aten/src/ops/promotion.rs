//! PyTorch's type promotion.

use poptile_graph::{DType, Result, Scalar, ValueId, ensure, invalid, unsupported};
use poptile_ir::Builder;

/// The dtype of a Python float, and of a division of integers.
pub(crate) const DEFAULT_FLOAT: DType = DType::F32;

/// A tensor or a Python number.
#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Tensor(ValueId),
    Number(Scalar),
}

impl Operand {
    /// The operand as a tensor of `dtype`.
    pub fn to(self, b: &mut Builder, dtype: DType) -> Result<ValueId> {
        match self {
            Operand::Tensor(tensor) => b.cast(tensor, dtype),
            Operand::Number(number) => b.scalar(number, dtype),
        }
    }

    /// The same, but a number must be one that `dtype` can hold, as when it fills a tensor.
    pub fn to_exactly(self, b: &mut Builder, dtype: DType) -> Result<ValueId> {
        if let Operand::Number(number) = self {
            check_range(number, dtype)?;
        }
        self.to(b, dtype)
    }

    fn is_scalar(self, b: &Builder) -> bool {
        !matches!(self, Operand::Tensor(tensor) if b.ty(tensor).rank() > 0)
    }
}

/// PyTorch lets an unsigned dtype wrap a negative number, and a float overflow to infinity.
pub(crate) fn check_range(number: Scalar, dtype: DType) -> Result<()> {
    if dtype.is_integer() && (dtype.bits() < 64 || matches!(number, Scalar::Float(_))) {
        let values = 2f64.powi(dtype.bits() as i32);
        let limit = if dtype.is_signed() { values / 2.0 } else { values };
        ensure!((-limit..limit).contains(&number.to_f64()), "{number} does not fit {dtype}");
    }
    Ok(())
}

pub(crate) fn dtype_of(number: Scalar) -> DType {
    match number {
        Scalar::Bool(_) => DType::Bool,
        Scalar::Int(_) => DType::I64,
        Scalar::Float(_) => DEFAULT_FLOAT,
    }
}

/// `torch.result_type`: tensors with axes outrank those without, which outrank numbers. A lower
/// rank counts only if it is of a higher category.
pub(crate) fn result_type(b: &Builder, operands: &[Operand]) -> Result<DType> {
    let mut by_rank = [None; 3];
    for operand in operands {
        let (rank, dtype) = match *operand {
            Operand::Number(number) => (0, dtype_of(number)),
            Operand::Tensor(tensor) => (1 + b.ty(tensor).rank().min(1), b.dtype(tensor)),
        };
        by_rank[rank] = Some(by_rank[rank].map_or(Ok(dtype), |other| promote(other, dtype))?);
    }
    let mut dtypes = by_rank.into_iter().flatten();
    let lowest = dtypes.next().ok_or_else(|| invalid!("there is no operand"))?;
    dtypes.try_fold(lowest, outrank)
}

/// A float that meets a complex number of lower rank becomes complex, but keeps its precision.
fn outrank(lower: DType, higher: DType) -> Result<DType> {
    if !(lower.is_complex() && higher.is_float()) {
        return Ok(if category(lower) > category(higher) { lower } else { higher });
    }
    match higher {
        DType::F16 | DType::BF16 => Err(unsupported!("complex {higher} is not supported")),
        _ => Ok(higher.complex()),
    }
}

/// `torch.promote_types`
pub(crate) fn promote(a: DType, b: DType) -> Result<DType> {
    use DType::*;
    let key = |dtype: DType| (category(dtype), dtype.bits());
    let (low, high) = if key(a) <= key(b) { (a, b) } else { (b, a) };
    Ok(match (low, high) {
        _ if a == b => a,
        (F16, BF16) | (BF16, F16) => F32,
        (F64, C64) => C128,
        _ if high.part().is_float() => high,
        (U16 | U32 | U64, _) | (_, U16 | U32 | U64) => {
            return Err(invalid!("PyTorch has no common dtype for {a} and {b}"));
        }
        (U8, I8) | (I8, U8) => I16,
        _ => high,
    })
}

/// Whether a result of dtype `from` may be written to a tensor of dtype `to`.
pub(crate) fn can_cast(from: DType, to: DType) -> bool {
    category(from) <= category(to)
}

fn category(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool)
        + u8::from(dtype.part().is_float())
        + u8::from(dtype.is_complex())
}

/// `dtype` if it is a float or complex, or else the default float.
pub(crate) fn floating(dtype: DType) -> DType {
    if dtype.part().is_float() { dtype } else { DEFAULT_FLOAT }
}

/// The operands in their common dtype.
pub(crate) fn unify<const N: usize>(
    b: &mut Builder,
    operands: [Operand; N],
) -> Result<[ValueId; N]> {
    let dtype = result_type(b, &operands)?;
    try_map(operands, |operand| operand.to(b, dtype))
}

/// A formula of several steps with a result of `dtype`. For 16-bit floats it is carried out in
/// `f32` and rounded once, and scalars keep their precision.
pub(crate) fn widened<const N: usize>(
    b: &mut Builder,
    operands: [Operand; N],
    dtype: DType,
    formula: impl FnOnce(&mut Builder, [ValueId; N]) -> Result<ValueId>,
) -> Result<ValueId> {
    let values = try_map(operands, |operand| {
        let is_precise = operand.is_scalar(b);
        let value = operand.to(b, if is_precise { dtype.accumulator() } else { dtype })?;
        b.widen(value)
    })?;
    let result = formula(b, values)?;
    b.cast(result, dtype)
}

/// One step of arithmetic with a result of `dtype`, widened only if that keeps a scalar precise.
pub(crate) fn one_step(
    b: &mut Builder,
    operands: [Operand; 2],
    dtype: DType,
    op: poptile_ir::BinaryOp,
) -> Result<ValueId> {
    let is_exact = |operand: &Operand| match *operand {
        Operand::Tensor(tensor) => b.dtype(tensor) == dtype || !operand.is_scalar(b),
        Operand::Number(number) => number.cast(dtype).to_f64() == number.to_f64(),
    };
    if operands.iter().all(is_exact) {
        let [x, y] = try_map(operands, |operand| operand.to(b, dtype))?;
        return b.binary(op, x, y);
    }
    widened(b, operands, dtype, |b, [x, y]| b.binary(op, x, y))
}

fn try_map<const N: usize>(
    operands: [Operand; N],
    convert: impl FnMut(Operand) -> Result<ValueId>,
) -> Result<[ValueId; N]> {
    let values: Vec<_> = operands.into_iter().map(convert).collect::<Result<_>>()?;
    Ok(std::array::from_fn(|index| values[index]))
}
