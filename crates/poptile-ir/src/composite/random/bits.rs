//! Random bits, and fractions made of them.

use poptile_graph::{DType, Result, TensorType, ValueId, ensure};

use crate::BinaryOp::{And, Mul, Or, ShiftRight, Threefry};
use crate::Builder;

/// 64 random bits for each element of `shape`, in `i64`.
///
/// The counter is the sum of a part for the leading axes and a part for the others. Both are small,
/// and their sum fuses into the map that uses the bits.
pub(super) fn random_bits(b: &mut Builder, key: ValueId, shape: &[usize]) -> Result<ValueId> {
    ensure!(*b.ty(key) == TensorType::new(DType::I64, []), "{} is no key", b.ty(key));
    TensorType::new(DType::Bool, shape).check_limits()?;
    let counts = |cut: usize| [&shape[..cut], &shape[cut..]].map(|s| s.iter().product::<usize>());
    let cut = (0..shape.len()).min_by_key(|&cut| counts(cut).iter().sum::<usize>()).unwrap_or(0);
    let [rows, columns] = counts(cut);
    let within = b.iota(columns)?;
    let mut counter = b.reshape(within, &shape[cut..])?;
    if cut > 0 {
        let mut leading = shape.to_vec();
        leading[cut..].fill(1);
        let row = b.iota(rows)?;
        let row = b.reshape(row, &leading)?;
        let start = b.with(Mul, row, columns as i64)?;
        counter = b.add(start, counter)?;
    }
    b.binary(Threefry, key, counter)
}

/// Another 64 bits for each element.
pub(super) fn more_bits(b: &mut Builder, bits: ValueId) -> Result<ValueId> {
    b.with(Threefry, bits, 0)
}

/// The lowest `count` bits, of at most 63, as a float below 1. It may round to 1 if `dtype` has
/// fewer digits.
fn fraction(b: &mut Builder, bits: ValueId, count: u32, dtype: DType) -> Result<ValueId> {
    let whole = b.with(And, bits, i64::MAX >> (63 - count))?;
    let whole = b.cast(whole, dtype)?;
    b.with(Mul, whole, 0.5f64.powi(count as i32))
}

/// A float in `[0, 1)` from as many of the lowest bits as `dtype`, `f32` or `f64`, has digits.
pub(super) fn below_one(b: &mut Builder, bits: ValueId, dtype: DType) -> Result<ValueId> {
    let digits = if dtype == DType::F64 { f64::MANTISSA_DIGITS } else { f32::MANTISSA_DIGITS };
    fraction(b, bits, digits, dtype)
}

/// A float in `(0, 1]` from the highest `count` bits. Its steps get finer towards 0, where a
/// logarithm or a small probability needs them.
pub(super) fn above_zero(
    b: &mut Builder,
    bits: ValueId,
    count: u32,
    dtype: DType,
) -> Result<ValueId> {
    let highest = b.with(ShiftRight, bits, i64::from(64 - count))?;
    let odd = b.with(Or, highest, 1)?;
    fraction(b, odd, count, dtype)
}
