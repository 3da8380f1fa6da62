//! The derivatives of the scalar ops. Where a function has none, they are what PyTorch takes.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10};

use poptile_graph::{Error, Result, ValueId, unsupported};

use crate::BinaryOp::{self, *};
use crate::UnaryOp::{self, *};
use crate::composite::Special;
use crate::{Backward, Builder, ScalarOp};

pub(super) fn gradients(
    b: &mut Builder,
    op: ScalarOp,
    g: &Backward,
) -> Result<Vec<Option<ValueId>>> {
    let (x, y, dy) = (&g.operands, g.results[0], g.gradient());
    Ok(match op {
        ScalarOp::Unary(op) => vec![Some(unary(b, op, x[0], y, dy)?)],
        ScalarOp::Binary(op) => binary(b, op, [x[0], x[1]], y, dy)?.map(Some).into(),
        ScalarOp::Where => {
            let zero = b.scalar(0, b.dtype(dy))?;
            vec![None, Some(b.select(x[0], dy, zero)?), Some(b.select(x[0], zero, dy)?)]
        }
        ScalarOp::Cast(to) if to.is_complex() && !b.dtype(x[0]).is_complex() => {
            vec![Some(b.unary(Real, dy)?)]
        }
        ScalarOp::Cast(_) => vec![Some(dy)],
        ScalarOp::Bitcast(_) => {
            return Err(unsupported!("a view as another dtype has no gradient"));
        }
    })
}

/// The gradient of `x`, given that of `y = op(x)`.
fn unary(b: &mut Builder, op: UnaryOp, x: ValueId, y: ValueId, dy: ValueId) -> Result<ValueId> {
    // The derivative is a factor or a divisor.
    let (combine, term) = match op {
        Neg => return b.unary(Neg, dy),
        Real | Imag => {
            let zero = b.scalar(0, b.dtype(dy))?;
            return b.complex(if op == Real { [dy, zero] } else { [zero, dy] });
        }
        Tanh => return b.binary(TanhGradient, dy, y),
        Sigmoid => return b.binary(SigmoidGradient, dy, y),
        Swish => return b.binary(SwishGradient, dy, x),
        GeluErf => return b.binary(GeluErfGradient, dy, x),
        GeluTanh => return b.binary(GeluTanhGradient, dy, x),
        // `-y³ / 2`
        Rsqrt => {
            let scaled = b.with(Mul, dy, -0.5)?;
            return (0..3).try_fold(scaled, |product, _| b.mul(product, y));
        }
        // These are zeros, not `None`: a weight behind one still decays.
        Sign | Floor | Ceil | Round | Trunc => return b.zeros_like(x),
        Abs => (Mul, b.unary(Sign, x)?),
        Sqrt => (Div, b.with(Mul, y, 2)?),
        Exp => (Mul, y),
        Expm1 => (Mul, b.with(Add, y, 1)?),
        Log => (Div, x),
        Log1p => (Div, b.with(Add, x, 1)?),
        Log2 => (Div, b.with(Mul, x, LN_2)?),
        Log10 => (Div, b.with(Mul, x, LN_10)?),
        Sin => (Mul, b.unary(Cos, x)?),
        Cos => {
            let sine = b.unary(Sin, x)?;
            (Mul, b.unary(Neg, sine)?)
        }
        Sinh => (Mul, b.unary(Cosh, x)?),
        Cosh => (Mul, b.unary(Sinh, x)?),
        Tan => (Mul, with_square(b, 1, Add, y)?),
        Atan => (Div, with_square(b, 1, Add, x)?),
        Atanh => (Div, with_square(b, 1, Sub, x)?),
        Asin | Acos | Asinh | Acosh => {
            let (number, op_with_square) = match op {
                Asinh => (1, Add),
                Acosh => (-1, Add),
                _ => (1, Sub),
            };
            let square = with_square(b, number, op_with_square, x)?;
            let root = b.unary(Sqrt, square)?;
            (Div, if op == Acos { b.unary(Neg, root)? } else { root })
        }
        Erf | Erfc => {
            let exponent = with_square(b, 0, Sub, x)?;
            let bell = b.unary(Exp, exponent)?;
            (Mul, b.with(Mul, bell, if op == Erf { FRAC_2_SQRT_PI } else { -FRAC_2_SQRT_PI })?)
        }
        Lgamma => (Mul, b.op(Special::Polygamma { order: 0 }, &[x])?),
        Not => return Err(not_real(op.name())),
    };
    b.binary(combine, dy, term)
}

/// `op(number, x²)`
fn with_square(b: &mut Builder, number: i64, op: BinaryOp, x: ValueId) -> Result<ValueId> {
    let square = b.mul(x, x)?;
    b.number_with(op, number, square)
}

/// The gradients of `p` and `q`, given that of `y = op(p, q)`.
fn binary(
    b: &mut Builder,
    op: BinaryOp,
    [p, q]: [ValueId; 2],
    y: ValueId,
    dy: ValueId,
) -> Result<[ValueId; 2]> {
    let negated = b.unary(Neg, dy)?;
    Ok(match op {
        Complex => b.parts(dy)?,
        Add => [dy, dy],
        Sub => [dy, negated],
        Mul => [b.mul(dy, q)?, b.mul(dy, p)?],
        Div => {
            let slope = b.div(y, q)?;
            [b.div(dy, q)?, b.mul(negated, slope)?]
        }
        Rem => {
            let quotient = b.div(p, q)?;
            let whole = b.unary(Trunc, quotient)?;
            [dy, b.mul(negated, whole)?]
        }
        Pow => power(b, p, q, y, dy)?,
        Atan2 => {
            let length = b.binary(Hypot, p, q)?;
            let is_origin = b.with(Equal, length, 0)?;
            let length = b.masked(length, is_origin, 1)?;
            let mut part = |gradient, other| {
                let share = b.div(other, length)?;
                let slope = b.div(share, length)?;
                b.mul(gradient, slope)
            };
            [part(dy, q)?, part(negated, p)?]
        }
        Hypot => {
            let (along_p, along_q) = (b.div(p, y)?, b.div(q, y)?);
            [b.mul(dy, along_p)?, b.mul(dy, along_q)?]
        }
        Max | Min => {
            // Equal operands get half each.
            let (are_equal, half) = (b.binary(Equal, p, q)?, b.with(Mul, dy, 0.5)?);
            let share = b.select(are_equal, half, dy)?;
            let (p_loses, q_loses) = if op == Max { (Less, Greater) } else { (Greater, Less) };
            let (p_loses, q_loses) = (b.binary(p_loses, p, q)?, b.binary(q_loses, p, q)?);
            [b.masked(share, p_loses, 0)?, b.masked(share, q_loses, 0)?]
        }
        ReluGradient | SigmoidGradient | TanhGradient | SwishGradient | GeluErfGradient
        | GeluTanhGradient => {
            return Err(unsupported!("{} cannot be differentiated again", op.name()));
        }
        Gcd | ShiftLeft | ShiftRight | And | Or | Xor | Threefry | Equal | NotEqual | Less
        | LessOrEqual | Greater | GreaterOrEqual => return Err(not_real(op.name())),
    })
}

/// `q · p^(q - 1)`, which is 0 where `q` is; and `y · log p`, which is 0 where `p` is and `q ≥ 0`.
fn power(b: &mut Builder, p: ValueId, q: ValueId, y: ValueId, dy: ValueId) -> Result<[ValueId; 2]> {
    let lower = b.with(Sub, q, 1)?;
    let lower = b.binary(Pow, p, lower)?;
    let slope = b.mul(q, lower)?;
    let (of_base, is_constant) = (b.mul(dy, slope)?, b.with(Equal, q, 0)?);

    let logarithm = b.unary(Log, p)?;
    let growth = b.mul(y, logarithm)?;
    let (is_zero, is_rising) = (b.with(Equal, p, 0)?, b.with(GreaterOrEqual, q, 0)?);
    let is_flat = b.binary(And, is_zero, is_rising)?;
    let growth = b.masked(growth, is_flat, 0)?;
    Ok([b.masked(of_base, is_constant, 0)?, b.mul(dy, growth)?])
}

fn not_real(name: &str) -> Error {
    Error::internal(format!("{name} is no function of real numbers, but is on the tape"))
}
