//! Changes of dtype.

use poptile_graph::{DType, Result, Scalar, ValueId};
use poptile_ir::{BinaryOp, Builder, UnaryOp};

use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("Cast", 6, |b, a| {
        let to = a.attribute("to")?;
        let x = within_range(b, a, a.input(0)?, to)?;
        b.own_cast(x, to)
    }),
    op("CastLike", 15, |b, a| {
        let to = b.dtype(a.input(1)?);
        let x = within_range(b, a, a.input(0)?, to)?;
        b.cast(x, to)
    }),
    op("BitCast", 26, bit_cast),
];

/// What to cast in place of `x`, so that too large a number becomes what `saturate` asks for.
pub(crate) fn within_range(b: &mut Builder, a: &Args, x: ValueId, to: DType) -> Result<ValueId> {
    // It bears only on a format that is not supported.
    a.ignore("round_mode");
    let saturates = a.or("saturate", true)?;
    if to.bits() == 4 && b.dtype(x).is_float() {
        // The standard leaves a float outside the range open. Its tests expect 0.
        let wide = b.widen(x)?;
        let whole = b.unary(UnaryOp::Trunc, wide)?;
        let clamped = b.clamp(whole, Scalar::lowest(to), Scalar::highest(to))?;
        let is_within = b.binary(BinaryOp::Equal, whole, clamped)?;
        return b.only_where(is_within, whole);
    }
    let Some(format) = to.float8().and(to.float_format()) else { return Ok(x) };
    let x = b.cast(x, DType::F32)?;
    let (size, clamped) =
        (b.unary(UnaryOp::Abs, x)?, b.clamp(x, -format.greatest, format.greatest)?);
    match to {
        // Before opset 24, the formats without a negative zero take an infinity to NaN.
        DType::F8E4M3FNUZ | DType::F8E5M2FNUZ if saturates && a.opset() < 24 => {
            let is_infinite = b.with(BinaryOp::Equal, size, f64::INFINITY)?;
            b.select(is_infinite, x, clamped)
        }
        _ if saturates => Ok(clamped),
        // The cast to this format saturates by itself.
        DType::F8E4M3FN => {
            let limit = format.greatest + format.ulp(format.greatest) / 2.0;
            let is_too_large = b.with(BinaryOp::Greater, size, limit)?;
            b.masked(x, is_too_large, f64::NAN)
        }
        _ => Ok(x),
    }
}

/// A `bool` is the byte 0 or 1.
fn bit_cast(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, to) = (a.input(0)?, a.attribute("to")?);
    let stored = |dtype| if dtype == DType::Bool { DType::U8 } else { dtype };
    let x = b.cast(x, stored(b.dtype(x)))?;
    let bits = if b.dtype(x) == stored(to) { x } else { b.bitcast(x, stored(to))? };
    b.cast(bits, to)
}
