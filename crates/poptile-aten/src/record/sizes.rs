//! Calls that give Python numbers: sizes, reads of elements, arithmetic, and checks on them.
//!
//! Arithmetic follows Python, since a size is a Python number when the model runs eagerly.

use poptile_graph::{DType, Location, Result, Scalar, TensorType, ValueId, ensure, invalid};
use poptile_ir::counted::Size;

use super::{Arguments, Recorder, Value, needed_sooner, numbers};
use crate::ops::promote;

/// The ops that read the one element of a tensor.
const READS: [&str; 7] =
    ["Int", "Float", "Bool", "ScalarImplicit", "item", "_local_scalar_dense", "is_nonzero"];

/// Whether `name` is an op that has no rule because it is handled here.
pub(super) fn is_on_numbers(name: &str) -> bool {
    const NAMES: &str = "size sym_size numel sym_numel dim len _assert_tensor_metadata \
        _assert_scalar sym_constrain_range sym_constrain_range_for_size floordiv __not__";
    match name.split_once('.') {
        Some(("aten", name)) => READS.contains(&name) || NAMES.split(' ').any(|x| x == name),
        Some(("_operator" | "math" | "torch", _)) => true,
        _ => name == "prim.NumToTensor",
    }
}

impl Recorder<'_> {
    /// The result of the call, if it is not one of the table of ops.
    pub(super) fn call_on_numbers(
        &mut self,
        name: &str,
        arguments: &Arguments,
        at: &Location,
    ) -> Option<Result<Value>> {
        let (namespace, name) = name.split_once('.')?;
        if !matches!(namespace, "aten" | "prim" | "_operator" | "math" | "torch") {
            return None;
        }
        match (name, arguments) {
            (_, [(_, Value::Tensor(tensor))]) if READS.contains(&name) => {
                Some(self.read(name, *tensor, at))
            }
            (_, [(_, Value::Tensor(tensor)), rest @ ..]) => self.of_type(name, *tensor, rest, at),
            ("_assert_scalar", [(_, holds), (_, Value::String(message))]) => {
                Some(self.check(holds, message, at).map(|()| Value::None))
            }
            ("promote_types", [(_, Value::DType(a)), (_, Value::DType(b))]) => {
                Some(promote(*a, *b).map(Value::DType))
            }
            // A trace has `6 - n` so.
            ("rsub", [size @ (_, Value::Computed(_)), number]) => {
                self.call_on_numbers("aten.sub", &[number.clone(), size.clone()], at)
            }
            // A program also has each such range as an `_assert_scalar`.
            ("sym_constrain_range" | "sym_constrain_range_for_size", _) => Some(Ok(Value::None)),
            _ if arguments.iter().any(|(_, value)| matches!(value, Value::Computed(_))) => {
                let result = self.compute(name.trim_matches('_'), arguments, at)?;
                if let Ok(Value::Computed(number)) = result {
                    self.note_arithmetic(name.trim_matches('_'), arguments, number);
                }
                Some(result)
            }
            _ => arithmetic(name, arguments),
        }
    }

    /// Fails unless the number `holds`: now if it is known, and else when the model runs.
    pub fn check(&mut self, holds: &Value, message: &str, at: &Location) -> Result<()> {
        match holds {
            Value::Number(holds) => {
                ensure!(numbers::is_true(*holds), "the inputs' shapes fail a check: {message}");
                Ok(())
            }
            Value::Computed(holds) => {
                let arguments = [Value::Tensor(*holds), Value::String(message.to_owned())];
                self.apply("aten._assert_async", arguments, at).map(drop)
            }
            _ => Err(invalid!("what is checked is not a number")),
        }
    }

    /// What a tensor's type and sizes tell.
    fn of_type(
        &mut self,
        name: &str,
        tensor: ValueId,
        rest: &Arguments,
        at: &Location,
    ) -> Option<Result<Value>> {
        let axis = match (name, rest) {
            ("size" | "sym_size", []) => {
                let sizes = self.sizes_of(tensor).into_iter().map(|size| self.number_of(&size, at));
                return Some(sizes.collect::<Result<_>>().map(Value::List));
            }
            ("numel" | "sym_numel", []) => {
                return Some(self.number_of(&Size::product(&self.sizes_of(tensor)), at));
            }
            ("dim", []) => return Some(Ok(self.ty(tensor).rank().into())),
            ("_assert_tensor_metadata", _) => {
                return Some(check_type(self.ty(tensor), rest).map(|()| Value::None));
            }
            ("size" | "sym_size", [(_, axis)]) => axis,
            ("len", []) => &0_usize.into(),
            _ => return None,
        };
        let sizes = self.sizes_of(tensor);
        Some(match (axis.position(sizes.len()), axis) {
            (Some(axis), _) => self.number_of(&sizes[axis], at),
            (_, Value::Computed(_)) => Err(needed_sooner()),
            _ => Err(invalid!("the code reads an item that is not there")),
        })
    }

    fn read(&mut self, name: &str, mut tensor: ValueId, at: &Location) -> Result<Value> {
        if self.is_counted(tensor) {
            let arguments = [Value::Tensor(tensor), Value::List(vec![1_usize.into()])];
            let Value::Tensor(one) = self.apply("aten.reshape", arguments, at)? else {
                return Ok(Value::Unknown);
            };
            tensor = one;
        }
        let ty = self.ty(tensor);
        ensure!(ty.elements() == 1, "{ty} is read as a number, but does not have one element");
        ensure!(!ty.dtype.is_complex(), "a complex Python number is not supported");
        let dtype = match name {
            "Bool" | "is_nonzero" => DType::Bool,
            "Int" => DType::I64,
            _ if name == "Float" || ty.dtype.is_float() => DType::F64,
            _ if ty.dtype.is_integer() => DType::I64,
            _ => DType::Bool,
        };
        match self.known(tensor) {
            Some(number) => {
                numbers::apply(name, &[number]).unwrap_or(Ok(number.cast(dtype))).map(Value::Number)
            }
            None => {
                let number = self.read_on_tiles(tensor, dtype, at)?;
                self.note_limit(number, self.limit_of_elements(tensor));
                Ok(Value::Computed(number))
            }
        }
    }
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
    let (mut name, mut operands, mut is_boxed) = (name, Vec::new(), false);
    for (key, argument) in arguments {
        match (key, argument) {
            (Some("rounding_mode"), Value::String(mode)) if name == "div" => {
                name = if mode == "floor" { "floordiv" } else { "truncdiv" };
            }
            (None, Value::Number(number)) => operands.push(*number),
            (None, Value::Boxed { number, .. }) => {
                operands.push(*number);
                is_boxed = true;
            }
            _ => return None,
        }
    }
    // Python numbers cannot change, so `n += 1` only makes a new one. A stored one may be state.
    let is_stored = matches!(arguments.first(), Some((_, Value::Boxed { is_stored: true, .. })));
    if is_stored && name.ends_with('_') && !name.starts_with("__") {
        return None;
    }
    let name = name.trim_matches('_');
    // Of tensors this keeps integers, where of numbers it gives a float.
    if is_boxed && name == "fmod" {
        return None;
    }
    let boxed = |number| Value::Boxed { number, is_stored: false };
    if let ("NumToTensor", &[number]) = (name, &operands[..]) {
        return Some(Ok(boxed(number)));
    }
    Some(numbers::apply(name, &operands)?.map(|number| match (name, operands[0]) {
        _ if !is_boxed || READS.contains(&name) => Value::Number(number),
        // A tensor that is rounded keeps its dtype.
        ("floor" | "ceil" | "trunc" | "round", Scalar::Float(_)) => boxed(number.to_f64().into()),
        _ => boxed(number),
    }))
}
