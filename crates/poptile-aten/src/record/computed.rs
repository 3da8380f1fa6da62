//! Python numbers that depend on a tensor's elements, such as `x.max().item() + 1`.
//!
//! Each is a rank-0 tensor of `bool`, `i64` or `f64` on the tiles. It can decide a branch, be an
//! operand, or pick an element. It can be a size if something bounds it.

use poptile_graph::{
    Argument, DType, Location, Result, Scalar, Tensor, TensorType, ValueId, invalid,
};

use super::{Arguments, Recorder, Value, numbers};

impl Recorder<'_> {
    /// The one element of `tensor`. It is a copy, which no gradient passes.
    pub(super) fn read_on_tiles(
        &mut self,
        tensor: ValueId,
        dtype: DType,
        at: &Location,
    ) -> Result<ValueId> {
        let mut x = self.emit("aten.detach", &[self.current(tensor)], Vec::new(), at)?;
        if self.ty(x).rank() > 0 {
            x = self.emit("aten.squeeze", &[x], Vec::new(), at)?;
        }
        self.cast_number(x, dtype, at)
    }

    /// A copy of `x` in `dtype`. As in Python, the call fails if there is no such integer.
    fn cast_number(&mut self, x: ValueId, dtype: DType, at: &Location) -> Result<ValueId> {
        if dtype == DType::I64 && self.ty(x).dtype.is_float() {
            let wide = self.converted(x, self.ty(x).dtype.accumulator(), at)?;
            let size = self.apply("aten.abs", [Value::Tensor(wide)], at)?;
            let fits = self.apply("aten.lt", [size, Value::Number(2f64.powi(63).into())], at)?;
            let message = "a float that is infinite, NaN or too large is converted to an integer";
            self.check(&Value::Computed(fits.tensor()?), message, at)?;
        }
        self.converted(x, dtype, at)
    }

    /// A copy of `x` in `dtype`.
    pub(super) fn converted(&mut self, x: ValueId, dtype: DType, at: &Location) -> Result<ValueId> {
        self.emit("aten._to_copy", &[x], vec![Argument::named("dtype", dtype)], at)
    }

    /// The dtype in which a number is held, if `value` is one.
    pub fn number_dtype(&self, value: &Value) -> Option<DType> {
        match value {
            Value::Number(number) | Value::Boxed { number, .. } => Some(dtype_of(*number)),
            Value::Computed(tensor) => Some(self.ty(*tensor).dtype),
            _ => None,
        }
    }

    /// A number as a rank-0 tensor.
    pub fn number_as(&mut self, value: &Value, dtype: DType, at: &Location) -> Result<ValueId> {
        match *value {
            Value::Number(number) | Value::Boxed { number, .. } => {
                self.constant(Tensor::from_scalars(TensorType::new(dtype, []), &[number])?)
            }
            Value::Computed(x) if self.ty(x).dtype == dtype => Ok(self.current(x)),
            Value::Computed(x) => self.cast_number(self.current(x), dtype, at),
            _ => Err(invalid!("a number is expected")),
        }
    }

    /// As [`numbers::apply`], on the tiles.
    pub(super) fn compute(
        &mut self,
        name: &str,
        arguments: &Arguments,
        at: &Location,
    ) -> Option<Result<Value>> {
        use DType::{Bool, F64, I64};
        let dtypes = arguments.iter().map(|(_, value)| self.number_dtype(value));
        let dtypes: Vec<_> = dtypes.collect::<Option<_>>()?;
        let widest = [F64, I64].into_iter().find(|dtype| dtypes.contains(dtype)).unwrap_or(Bool);
        let common = if widest == Bool { I64 } else { widest };
        if let Some(result) = self.compute_in_steps(name, arguments, widest, at) {
            return Some(result);
        }
        // The op, the dtype of its operands, and the one that its result is then given.
        let (op, dtype, then) = match (name, arguments.len()) {
            ("ScalarImplicit" | "item" | "pos", 1) => ("alias", widest, None),
            ("Int" | "sym_int" | "trunc", 1) => ("alias", I64, None),
            ("Float" | "sym_float", 1) => ("alias", F64, None),
            ("Bool", 1) => ("alias", Bool, None),
            ("not" | "sym_not", 1) => ("logical_not", Bool, None),
            ("floor" | "ceil" | "round", 1) => (name, common, Some(I64)),
            ("neg" | "abs", 1) | ("add" | "sub" | "mul" | "remainder" | "pow", 2) => {
                (name, common, None)
            }
            ("isnan" | "isinf" | "isfinite", 1) | ("eq" | "ne" | "lt" | "le" | "gt" | "ge", 2) => {
                (name, widest, None)
            }
            ("fabs", 1) => ("abs", F64, None),
            ("real_floor" | "real_round", 1) => (name.trim_start_matches("real_"), F64, None),
            ("radians", 1) => ("deg2rad", F64, None),
            ("degrees", 1) => ("rad2deg", F64, None),
            (_, 1) if numbers::real_function(name).is_some() => {
                (name.trim_start_matches("sym_"), F64, None)
            }
            ("div" | "truediv", 2) => ("div", F64, None),
            ("floordiv" | "floor_divide", 2) => ("floor_divide", common, None),
            ("mod", 2) => ("remainder", common, None),
            ("copysign" | "atan2" | "fmod", 2) => (name, F64, None),
            ("gcd", 2) => (name, I64, None),
            ("and", 2) => ("bitwise_and", widest, None),
            ("or", 2) => ("bitwise_or", widest, None),
            ("xor", 2) => ("bitwise_xor", widest, None),
            ("lshift", 2) => ("bitwise_left_shift", I64, None),
            ("rshift", 2) => ("bitwise_right_shift", I64, None),
            _ => return None,
        };
        let mut record = || {
            let operands = arguments.iter().map(|(_, value)| self.number_as(value, dtype, at));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            let result = self.emit(&format!("aten.{op}"), &operands, Vec::new(), at)?;
            then.map_or(Ok(result), |dtype| self.cast_number(result, dtype, at))
        };
        Some(record().map(Value::Computed))
    }

    /// The functions that are not one op. `dtype` is the widest of the arguments'.
    fn compute_in_steps(
        &mut self,
        name: &str,
        arguments: &Arguments,
        dtype: DType,
        at: &Location,
    ) -> Option<Result<Value>> {
        let mut choose = |flag: &Value, a: &Value, b: &Value| {
            let operands = [
                self.number_as(flag, DType::Bool, at)?,
                self.number_as(a, dtype, at)?,
                self.number_as(b, dtype, at)?,
            ];
            self.emit("aten.where", &operands, Vec::new(), at).map(Value::Computed)
        };
        Some(match (name, arguments) {
            ("sym_ite", [(_, flag), (_, a), (_, b)]) => choose(flag, a, b),
            ("sym_max" | "sym_min", [(_, a), (_, b)]) => {
                let beats = if name == "sym_max" { "aten.gt" } else { "aten.lt" };
                let flag = self.apply(beats, [b.clone(), a.clone()], at);
                flag.and_then(|flag| self.apply("torch.sym_ite", [flag, b.clone(), a.clone()], at))
            }
            // A loop that may break early still ends at its known bound.
            (
                "and" | "or",
                [(_, Value::Number(Scalar::Bool(known))), _]
                | [_, (_, Value::Number(Scalar::Bool(known)))],
            ) if dtype == DType::Bool && *known == (name == "or") => Ok((*known).into()),
            // A trace holds each size in a tensor, where the model had a Python number.
            ("NumToTensor", [(_, size)]) if self.formula(size).is_some() => Ok(size.clone()),
            ("NumToTensor", [(_, number)]) => self
                .number_as(number, dtype, at)
                .and_then(|x| self.converted(x, dtype, at))
                .map(Value::Tensor),
            _ => return None,
        })
    }
}

/// The dtype in which TorchScript holds `number` in a tensor.
pub(super) fn dtype_of(number: Scalar) -> DType {
    match number {
        Scalar::Bool(_) => DType::Bool,
        Scalar::Int(_) => DType::I64,
        Scalar::Float(_) => DType::F64,
    }
}
