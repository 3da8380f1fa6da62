//! Functions of single elements.

use std::f64::consts::{LOG2_E, LOG10_E, PI};

use poptile_graph::{DType, Result};
use poptile_ir::{BinaryOp, UnaryOp};

use super::refusal;
use super::writer::{Writer, flag};

/// `op(x, number)`
fn by(w: &mut Writer, op: &str, x: &str, number: f64, dtype: DType) -> String {
    let number = w.scalar(number, dtype);
    w.op(op, &[x, &number])
}

pub(super) fn unary(w: &mut Writer, op: UnaryOp, x: &str, dtype: DType) -> Result<String> {
    use UnaryOp::*;
    Ok(match op {
        Floor | Ceil | Round | Trunc if !dtype.is_float() => x.to_owned(),
        Not if dtype != DType::Bool => w.op("BitwiseNot", &[x]),
        Neg | Abs | Not | Floor | Ceil | Round | Sqrt | Exp | Log | Sin | Cos | Tan | Asin
        | Acos | Atan | Sinh | Cosh | Tanh | Asinh | Acosh | Atanh | Erf => w.op(op.name(), &[x]),
        // ONNX's own leaves open what NaN gives.
        Sign => {
            let [above, below] = ["Greater", "Less"].map(|op| {
                let holds = by(w, op, x, 0.0, dtype);
                w.cast(&holds, DType::Bool, dtype)
            });
            w.op("Sub", &[&above, &below])
        }
        Trunc => {
            let (is_negative, up, down) =
                (by(w, "Less", x, 0.0, dtype), w.op("Ceil", &[x]), w.op("Floor", &[x]));
            w.op("Where", &[&is_negative, &up, &down])
        }
        // `tanh(x / 2) · (e^x + 1)` does not cancel near 0.
        Expm1 => {
            let (half, power) = (by(w, "Mul", x, 0.5, dtype), w.op("Exp", &[x]));
            let (ratio, sum) = (w.op("Tanh", &[&half]), by(w, "Add", &power, 1.0, dtype));
            w.op("Mul", &[&ratio, &sum])
        }
        // The slope between 1 and the rounded `1 + x` makes up for that rounding.
        Log1p => {
            let sum = by(w, "Add", x, 1.0, dtype);
            let (log, rounded) = (w.op("Log", &[&sum]), by(w, "Sub", &sum, 1.0, dtype));
            let slope = w.op("Div", &[&log, &rounded]);
            let (near, is_lost) = (w.op("Mul", &[&slope, x]), by(w, "Equal", &sum, 1.0, dtype));
            let (near, is_far) =
                (w.op("Where", &[&is_lost, x, &near]), by(w, "Greater", x, 1.0, dtype));
            w.op("Where", &[&is_far, &log, &near])
        }
        Log2 | Log10 => {
            let log = w.op("Log", &[x]);
            by(w, "Mul", &log, if op == Log2 { LOG2_E } else { LOG10_E }, dtype)
        }
        Erfc => {
            let (one, erf) = (w.scalar(1, dtype), w.op("Erf", &[x]));
            w.op("Sub", &[&one, &erf])
        }
        _ => return Err(refusal(&format!("`{}`", op.name()))),
    })
}

pub(super) fn binary(
    w: &mut Writer,
    op: BinaryOp,
    [x, y]: [&str; 2],
    dtype: DType,
) -> Result<String> {
    use BinaryOp::*;
    Ok(match op {
        And | Or | Xor if dtype != DType::Bool => w.op(&format!("Bitwise{}", op.name()), &[x, y]),
        Add | Sub | Mul | Div | Pow | Max | Min | And | Or | Xor | Equal | Less | LessOrEqual
        | Greater | GreaterOrEqual => w.op(op.name(), &[x, y]),
        NotEqual => {
            let is_equal = w.op("Equal", &[x, y]);
            w.op("Not", &[&is_equal])
        }
        Rem if dtype.is_float() => w.with("Mod", &[x, y], vec![flag("fmod", true)]),
        Rem => {
            let quotient = w.op("Div", &[x, y]);
            let whole = w.op("Mul", &[&quotient, y]);
            w.op("Sub", &[x, &whole])
        }
        // The squares of an `f32` cannot overflow an `f64`.
        Hypot if dtype != DType::F64 => {
            let [x, y] = [x, y].map(|side| {
                let side = w.cast(side, dtype, DType::F64);
                w.op("Mul", &[&side, &side])
            });
            let sum = w.op("Add", &[&x, &y]);
            let root = w.op("Sqrt", &[&sum]);
            w.cast(&root, DType::F64, dtype)
        }
        Atan2 => angle(w, x, y, dtype),
        _ => return Err(refusal(&format!("`{}` of {dtype}", op.name()))),
    })
}

/// `atan(y / x)`, with half a turn towards `y` on the left of the origin.
fn angle(w: &mut Writer, y: &str, x: &str, dtype: DType) -> String {
    let [zero, one, half_turn, back] = [0.0, 1.0, PI, -PI].map(|number| w.scalar(number, dtype));
    // The reciprocal shows the sign of a zero.
    let [is_below, is_left] = [y, x].map(|side| {
        let reciprocal = w.op("Div", &[&one, side]);
        let sum = w.op("Add", &[side, &reciprocal]);
        w.op("Less", &[&sum, &zero])
    });
    let (ratio, is_level) = (w.op("Div", &[y, x]), w.op("Equal", &[y, &zero]));
    let ratio = w.op("Where", &[&is_level, &zero, &ratio]);
    let (right, turn) = (w.op("Atan", &[&ratio]), w.op("Where", &[&is_below, &back, &half_turn]));
    let left = w.op("Add", &[&right, &turn]);
    w.op("Where", &[&is_left, &left, &right])
}
