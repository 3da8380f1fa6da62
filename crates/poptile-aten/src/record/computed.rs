//! Python numbers that depend on a tensor's elements, such as `x.max().item() + 1`.
//!
//! Each is a rank-0 tensor of `bool`, `i64` or `f64` on the tiles. It can decide a branch, be an
//! operand, or pick an element. It cannot be a size or an axis.

use poptile_graph::{
    Argument, DType, Location, Result, Scalar, Tensor, TensorType, ValueId, invalid,
};

use super::{Arguments, Recorder, Value, needed_sooner, numbers};
use crate::AtenOp;
use crate::ops::can_cast;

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
            Value::Computed(x) => self.converted(self.current(x), dtype, at),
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
        // The op, the dtype of its operands, and the one that its result is then given.
        let (op, dtype, then) = match (name, arguments.len()) {
            ("NumToTensor", 1) => {
                let tensor = self.number_as(&arguments[0].1, widest, at);
                return Some(tensor.and_then(|x| self.converted(x, widest, at)).map(Value::Tensor));
            }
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
            (_, 1) if numbers::real_function(name).is_some() => {
                (name.trim_start_matches("sym_"), F64, None)
            }
            ("div" | "truediv", 2) => ("div", F64, None),
            ("floordiv", 2) => ("floor_divide", common, None),
            ("mod", 2) => ("remainder", common, None),
            ("sym_max", 2) => ("maximum", common, None),
            ("sym_min", 2) => ("minimum", common, None),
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
            then.map_or(Ok(result), |dtype| self.converted(result, dtype, at))
        };
        Some(record().map(Value::Computed))
    }

    /// Records an op of the table that has such numbers among its arguments.
    pub(super) fn add_with_computed(
        &mut self,
        name: &str,
        arguments: &Arguments,
        at: &Location,
    ) -> Result<Value> {
        if let ("aten.select" | "aten.select_copy", [x, axis, (_, Value::Computed(index))]) =
            (name, arguments)
        {
            let arguments = [x.clone(), axis.clone(), (None, Value::Tensor(*index))];
            return self.add_op(&name.replace("aten.", "poptile."), &arguments, Vec::new(), at);
        }
        let with = |each: &dyn Fn(ValueId) -> Value| -> Vec<_> {
            let replace = |(key, value): &(_, Value)| match value {
                Value::Computed(number) => (*key, each(*number)),
                _ => (*key, value.clone()),
            };
            arguments.iter().map(replace).collect()
        };
        // No size, axis or dtype takes a fraction. A tensor in such a place could pick an overload
        // that means something else, as in `max(x, n)`.
        let mut tensors = Vec::new();
        let fractions = self.attributes(&with(&|_| Value::Number(0.5.into())), &mut tensors)?;
        AtenOp::resolve(name, &fractions).map_err(|_| needed_sooner())?;

        let mut numbers = arguments.iter().filter(|(_, x)| matches!(x, Value::Computed(_)));
        if let "aten.full" | "aten.full_like" | "aten.new_full" | "aten.scalar_tensor" = name
            && let Some((_, Value::Computed(number))) = numbers.next()
        {
            let zeros = with(&|number| Value::Number(Scalar::Int(0).cast(self.ty(number).dtype)));
            let blank = self.add_op(name, &zeros, Vec::new(), at)?;
            return self.apply("aten.fill", [blank, Value::Tensor(*number)], at);
        }
        let mut arguments = arguments.to_vec();
        for (_, value) in &mut arguments {
            if let Value::Computed(number) = *value {
                let dtype = self.dtype_beside(self.ty(number).dtype, &tensors);
                *value = Value::Tensor(self.number_as(&Value::Computed(number), dtype, at)?);
            }
        }
        let attributes = self.attributes(&arguments, &mut Vec::new())?;
        AtenOp::resolve(name, &attributes).map_err(|_| needed_sooner())?;
        self.add_op(name, &arguments, Vec::new(), at)
    }

    /// The dtype in which a rank-0 tensor promotes with `tensors` as a number of dtype `own` does.
    fn dtype_beside(&self, own: DType, tensors: &[ValueId]) -> DType {
        let peers = tensors.iter().map(|&x| self.ty(x)).filter(|ty| can_cast(own, ty.dtype));
        let default = if own.is_float() { DType::F32 } else { own };
        match peers.max_by_key(|ty| (ty.rank() > 0, ty.dtype.bits())) {
            Some(peer) if peer.rank() == 0 || peer.dtype == DType::F64 => peer.dtype,
            _ => default,
        }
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
