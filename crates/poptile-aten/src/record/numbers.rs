//! Calls that are worked out while recording: sizes, arithmetic on them, and checks of types.
//!
//! Arithmetic follows Python, since a size is a Python number when the model runs eagerly.

use poptile_graph::{DType, Result, Scalar, Tensor, TensorType, ensure, invalid, unsupported};

use super::{Arguments, Recorder, Value};

/// Whether `name` is an op that never becomes a node.
pub(super) fn is_static_op(name: &str) -> bool {
    const NAMES: &[&str] = &[
        "size",
        "sym_size",
        "numel",
        "sym_numel",
        "dim",
        "len",
        "Int",
        "Float",
        "Bool",
        "ScalarImplicit",
        "item",
        "_local_scalar_dense",
        "_assert_tensor_metadata",
        "_assert_scalar",
        "sym_constrain_range_for_size",
    ];
    match name.split_once('.') {
        Some(("aten", name)) => NAMES.contains(&name),
        Some(("_operator" | "math" | "torch", _)) => true,
        _ => name == "prim.NumToTensor",
    }
}

/// The result of the call, if it does not depend on any tensor's elements.
pub(super) fn fold(
    name: &str,
    arguments: &Arguments,
    recorder: &Recorder,
) -> Option<Result<Value>> {
    let (namespace, name) = name.split_once('.')?;
    if !matches!(namespace, "aten" | "prim" | "_operator" | "math" | "torch") {
        return None;
    }
    let size = |size: usize| Value::Number(Scalar::Int(size as i64));
    match (name, arguments) {
        (_, [(_, Value::Tensor(tensor)), rest @ ..]) => {
            let ty = recorder.ty(*tensor);
            let shape = || Value::List(ty.shape.iter().copied().map(size).collect());
            Some(match (name, rest) {
                ("size" | "sym_size", []) => Ok(shape()),
                ("size" | "sym_size", [(_, axis)]) => shape().item(axis),
                ("len", []) => shape().item(&size(0)),
                ("numel" | "sym_numel", []) => Ok(size(ty.elements())),
                ("dim", []) => Ok(size(ty.rank())),
                ("_assert_tensor_metadata", _) => check_type(ty, rest).map(|()| Value::None),
                (
                    "Int" | "Float" | "Bool" | "ScalarImplicit" | "item" | "_local_scalar_dense",
                    _,
                ) => Err(unsupported!(
                    "a tensor's value is read into a Python number; keep it in a tensor"
                )),
                _ => return None,
            })
        }
        ("len", [(_, Value::List(items))]) => Some(Ok(size(items.len()))),
        ("_assert_scalar", [(_, Value::Number(holds)), (_, Value::String(message))]) => {
            let failure = || invalid!("the inputs' shapes fail a check: {message}");
            Some((holds.to_f64() != 0.0).then_some(Value::None).ok_or_else(failure))
        }
        ("sym_constrain_range_for_size", [(_, Value::Number(_))]) => Some(Ok(Value::None)),
        _ => arithmetic(name, arguments),
    }
}

/// The rank-0 tensor in which TorchScript holds `number`.
pub(super) fn boxed(number: Scalar) -> Result<Tensor> {
    let dtype = match number {
        Scalar::Bool(_) => DType::Bool,
        Scalar::Int(_) => DType::I64,
        Scalar::Float(_) => DType::F64,
    };
    Tensor::from_scalars(TensorType::new(dtype, []), &[number])
}

/// Strides, device and layout are not checked: they do not exist here.
fn check_type(ty: &TensorType, expectations: &Arguments) -> Result<()> {
    for (name, expected) in expectations {
        if let (Some("dtype"), Value::DType(dtype)) = (name, expected) {
            ensure!(ty.dtype == *dtype, "the model expects {dtype} here, but got {ty}");
        }
    }
    Ok(())
}

fn arithmetic(name: &str, arguments: &Arguments) -> Option<Result<Value>> {
    let (mut name, mut numbers, mut is_boxed) = (name, Vec::new(), false);
    for (key, argument) in arguments {
        match (key, argument) {
            (Some("rounding_mode"), Value::String(mode)) if name == "div" => {
                name = if mode == "floor" { "floordiv" } else { "truncdiv" };
            }
            (None, Value::Number(number)) => numbers.push(*number),
            (None, Value::Boxed { number, .. }) => {
                numbers.push(*number);
                is_boxed = true;
            }
            _ => return None,
        }
    }
    // Python numbers cannot change, so `n += 1` only makes a new one. A stored one may be state.
    let is_stored = matches!(arguments.first(), Some((_, Value::Boxed { is_stored: true, .. })));
    let name = name.strip_suffix('_').filter(|_| !is_stored).unwrap_or(name);
    let number = match (name, &numbers[..]) {
        ("NumToTensor", &[number]) => return Some(Ok(Value::Boxed { number, is_stored: false })),
        ("Int" | "sym_int", &[a]) => return Some(Ok(Value::Number(a.to_i64().into()))),
        ("Float" | "sym_float", &[a]) => return Some(Ok(Value::Number(a.to_f64().into()))),
        ("Bool", &[a]) => return Some(Ok(Value::Number((a.to_f64() != 0.0).into()))),
        ("ScalarImplicit" | "item", &[a]) => return Some(Ok(Value::Number(a))),
        ("neg", &[a]) => binary("mul", a, Scalar::Int(-1))?,
        ("abs", &[a]) => binary("mul", a, Scalar::Int(if a.to_f64() < 0.0 { -1 } else { 1 }))?,
        ("reciprocal", &[a]) => binary("div", Scalar::Int(1), a)?,
        ("sqrt" | "_sym_sqrt", &[a]) => Some(a.to_f64().sqrt().into()),
        ("floor" | "ceil" | "trunc", &[a]) => {
            let rounded = match name {
                "floor" => a.to_f64().floor(),
                "ceil" => a.to_f64().ceil(),
                _ => a.to_f64().trunc(),
            };
            Some(if is_boxed && is_float(a) { rounded.into() } else { (rounded as i64).into() })
        }
        ("sym_not" | "__not__", &[a]) => Some((a.to_f64() == 0.0).into()),
        ("rsub", &[a, b]) => binary("sub", b, a)?,
        (_, &[a, b]) => binary(name, a, b)?,
        _ => return None,
    };
    let number = number.ok_or_else(|| invalid!("arithmetic on sizes overflows or divides by zero"));
    let value = |number| match is_boxed {
        true => Value::Boxed { number, is_stored: false },
        false => Value::Number(number),
    };
    Some(number.map(value))
}

/// Nothing if there is no such operator; and within, nothing if the result does not exist.
fn binary(name: &str, a: Scalar, b: Scalar) -> Option<Option<Scalar>> {
    let (x, y, i, j) = (a.to_f64(), b.to_f64(), a.to_i64(), b.to_i64());
    let is_real = is_float(a) || is_float(b);
    let pick = |real: f64, integer: Option<i64>| match is_real {
        true => Some(Scalar::Float(real)),
        false => integer.map(Scalar::Int),
    };
    let order = if is_real { x.partial_cmp(&y) } else { Some(i.cmp(&j)) };
    let holds = |test: fn(std::cmp::Ordering) -> bool| Some(order.is_some_and(test).into());
    let modulo = i.checked_rem(j).map(|r| if r != 0 && (r < 0) != (j < 0) { r + j } else { r });
    Some(match name {
        "add" => pick(x + y, i.checked_add(j)),
        "sub" => pick(x - y, i.checked_sub(j)),
        "mul" => pick(x * y, i.checked_mul(j)),
        "div" | "truediv" => Some((x / y).into()),
        "truncdiv" => pick((x / y).trunc(), i.checked_div(j)),
        "floor_divide" | "floordiv" => {
            let whole = ((x - real_modulo(x, y)) / y).round();
            pick(whole, modulo.and_then(|modulo| i.checked_sub(modulo)?.checked_div(j)))
        }
        "remainder" | "mod" => pick(real_modulo(x, y), modulo),
        "pow" if j < 0 => Some(x.powf(y).into()),
        "pow" => pick(x.powf(y), u32::try_from(j).ok().and_then(|power| i.checked_pow(power))),
        "sym_max" => pick(x.max(y), Some(i.max(j))),
        "sym_min" => pick(x.min(y), Some(i.min(j))),
        "eq" => holds(|order| order.is_eq()),
        "ne" => Some((!order.is_some_and(|order| order.is_eq())).into()),
        "lt" => holds(|order| order.is_lt()),
        "le" => holds(|order| order.is_le()),
        "gt" => holds(|order| order.is_gt()),
        "ge" => holds(|order| order.is_ge()),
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
        assert_eq!(of("floordiv", 1, 0), None);
        assert_eq!(binary("floordiv", 1.0.into(), 0.1.into()), Some(Some(Scalar::Float(9.0))));
    }
}
