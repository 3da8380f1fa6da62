//! Python's arithmetic on numbers, for sizes, guards and TorchScript code.

use std::cmp::Ordering;

use poptile_graph::{Result, Scalar, invalid};
use poptile_ir::gcd;

/// The function `name` of `operands`, unless there is none such. A name is that of Python's
/// `operator` or `math`, of `torch.sym_*` or of TorchScript, without underscores at its ends.
/// `real_floor` and `real_round` give floats.
pub(crate) fn apply(name: &str, operands: &[Scalar]) -> Option<Result<Scalar>> {
    let number = match *operands {
        [a] => unary(name, a)?,
        [a, b] => binary(name, a, b)?,
        [flag, a, b] if name == "sym_ite" => Some(if is_true(flag) { a } else { b }),
        _ => return None,
    };
    Some(number.ok_or_else(|| invalid!("arithmetic on numbers overflows or divides by zero")))
}

pub(crate) fn is_true(number: Scalar) -> bool {
    number.to_f64() != 0.0
}

/// The function of a real number that has this name in Python's `math`.
pub(super) fn real_function(name: &str) -> Option<fn(f64) -> f64> {
    Some(match name.trim_start_matches("sym_") {
        "sqrt" => f64::sqrt,
        "exp" => f64::exp,
        "expm1" => f64::exp_m1,
        "log" => f64::ln,
        "log2" => f64::log2,
        "log10" => f64::log10,
        "log1p" => f64::ln_1p,
        "sin" => f64::sin,
        "cos" => f64::cos,
        "tan" => f64::tan,
        "asin" => f64::asin,
        "acos" => f64::acos,
        "atan" => f64::atan,
        "sinh" => f64::sinh,
        "cosh" => f64::cosh,
        "tanh" => f64::tanh,
        _ => return None,
    })
}

/// Nothing if there is no such function; and within, nothing if the result does not exist.
fn unary(name: &str, a: Scalar) -> Option<Option<Scalar>> {
    let x = a.to_f64();
    let whole = |rounded: f64| match a {
        Scalar::Float(_) => (rounded.abs() < 2f64.powi(63)).then(|| (rounded as i64).into()),
        _ => Some(a.to_i64().into()),
    };
    Some(match name {
        "Int" | "sym_int" | "trunc" => whole(x.trunc()),
        "floor" => whole(x.floor()),
        "ceil" => whole(x.ceil()),
        "round" => whole(x.round_ties_even()),
        "Float" | "sym_float" => Some(x.into()),
        "Bool" => Some(is_true(a).into()),
        "not" | "sym_not" => Some((!is_true(a)).into()),
        "ScalarImplicit" | "item" | "pos" => Some(a),
        "neg" => binary("mul", a, Scalar::Int(-1))?,
        "abs" => binary("mul", a, Scalar::Int(if x.is_sign_negative() { -1 } else { 1 }))?,
        "real_floor" => Some(x.floor().into()),
        "real_round" => Some(x.round_ties_even().into()),
        "fabs" => Some(x.abs().into()),
        "reciprocal" => Some(x.recip().into()),
        "radians" => Some(x.to_radians().into()),
        "degrees" => Some(x.to_degrees().into()),
        "isnan" => Some(x.is_nan().into()),
        "isinf" => Some(x.is_infinite().into()),
        "isfinite" => Some(x.is_finite().into()),
        _ => Some(real_function(name)?(x).into()),
    })
}

fn binary(name: &str, a: Scalar, b: Scalar) -> Option<Option<Scalar>> {
    let (x, y, i, j) = (a.to_f64(), b.to_f64(), a.to_i64(), b.to_i64());
    let is_real = is_float(a) || is_float(b);
    let pick = |real: f64, integer: Option<i64>| match is_real {
        true => Some(Scalar::Float(real)),
        false => integer.map(Scalar::Int),
    };
    let bits = |bits: i64| match (a, b) {
        (Scalar::Bool(_), Scalar::Bool(_)) => Some((bits != 0).into()),
        _ => (!is_real).then(|| bits.into()),
    };
    let order = if is_real { x.partial_cmp(&y) } else { Some(i.cmp(&j)) };
    let holds = |test: fn(Ordering) -> bool| Some(order.is_some_and(test).into());
    let modulo = i.checked_rem(j).map(|r| if r != 0 && (r < 0) != (j < 0) { r + j } else { r });
    let power = |base: i64| base.checked_pow(j.try_into().ok()?);
    Some(match name {
        "add" => pick(x + y, i.checked_add(j)),
        "sub" => pick(x - y, i.checked_sub(j)),
        "rsub" => binary("sub", b, a)?,
        "mul" => pick(x * y, i.checked_mul(j)),
        "div" | "truediv" => Some((x / y).into()),
        "truncdiv" | "round_to_zero_floordiv" => pick((x / y).trunc(), i.checked_div(j)),
        "floor_divide" | "floordiv" => {
            let whole = ((x - real_modulo(x, y)) / y).round();
            pick(whole, modulo.and_then(|modulo| i.checked_sub(modulo)?.checked_div(j)))
        }
        "remainder" | "mod" => pick(real_modulo(x, y), modulo),
        "pow" if j < 0 => Some(x.powf(y).into()),
        "pow" => pick(x.powf(y), power(i)),
        "fmod" => Some((x % y).into()),
        "copysign" => Some(x.copysign(y).into()),
        "gcd" => i64::try_from(gcd(i.unsigned_abs(), j.unsigned_abs())).ok().map(Scalar::Int),
        "atan2" => Some(x.atan2(y).into()),
        "sym_max" => pick(if y > x { y } else { x }, Some(i.max(j))),
        "sym_min" => pick(if y < x { y } else { x }, Some(i.min(j))),
        "and" => bits(i & j),
        "or" => bits(i | j),
        "xor" => bits(i ^ j),
        "lshift" => power(2).and_then(|factor| i.checked_mul(factor)).map(Scalar::Int),
        "rshift" => (j >= 0).then(|| (i >> j.min(63)).into()),
        "eq" => holds(Ordering::is_eq),
        "ne" => Some((!order.is_some_and(Ordering::is_eq)).into()),
        "lt" => holds(Ordering::is_lt),
        "le" => holds(Ordering::is_le),
        "gt" => holds(Ordering::is_gt),
        "ge" => holds(Ordering::is_ge),
        _ => return None,
    })
}

/// The remainder with the sign of the divisor.
fn real_modulo(x: f64, y: f64) -> f64 {
    let rest = x % y;
    if rest != 0.0 && (rest < 0.0) != (y < 0.0) { rest + y } else { rest }
}

fn is_float(number: Scalar) -> bool {
    matches!(number, Scalar::Float(_))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn division_rounds_down_as_in_python() {
        let of = |name, a: i64, b: i64| binary(name, a.into(), b.into()).unwrap();
        assert_eq!(of("floordiv", -7, 2), Some(Scalar::Int(-4)));
        assert_eq!(of("mod", 7, -2), Some(Scalar::Int(-1)));
        assert_eq!(of("pow", 4, -1), Some(Scalar::Float(0.25)));
        assert_eq!(of("rshift", -7, 1), Some(Scalar::Int(-4)));
        assert_eq!(of("floordiv", 1, 0), None);
        assert_eq!(binary("floordiv", 1.0.into(), 0.1.into()), Some(Some(Scalar::Float(9.0))));
    }

    #[test]
    fn rounding_is_to_even_and_to_an_integer_that_exists() {
        assert_eq!(unary("round", 2.5.into()), Some(Some(Scalar::Int(2))));
        assert_eq!(unary("floor", i64::MAX.into()), Some(Some(Scalar::Int(i64::MAX))));
        assert_eq!(unary("Int", f64::NAN.into()), Some(None));
    }
}
