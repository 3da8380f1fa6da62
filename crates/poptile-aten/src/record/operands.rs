//! Numbers that only the tiles know, as the arguments of ops.
//!
//! Where the op takes a tensor, such a number is passed as one of rank 0, which must then promote as a
//! Python number does. Elsewhere it is a size.

use poptile_graph::{DType, Location, Result, Scalar, ValueId};

use super::{Arguments, Recorder, Value, needed_sooner};
use crate::AtenOp;
use crate::ops::can_cast;

impl Recorder<'_> {
    /// Records an op of the table that has such numbers among its arguments.
    pub(super) fn add_with_computed(
        &mut self,
        name: &str,
        arguments: &Arguments,
        at: &Location,
    ) -> Result<Value> {
        // These take a position, and have a form that takes a tensor for it.
        if let ("aten.select" | "aten.narrow", [_, _, (_, Value::Computed(position)), ..]) =
            (name, arguments)
        {
            let mut arguments = arguments.to_vec();
            arguments[2].1 = Value::Tensor(*position);
            let name = if name == "aten.select" { "poptile.select" } else { name };
            return self.add_op(name, &arguments, Vec::new(), at);
        }
        // No size, axis or dtype takes a fraction. A tensor in such a place could pick an overload
        // that means something else, as in `max(x, n)`.
        let halves = replaced(arguments, |_| Ok(Value::Number(0.5.into())))?;
        if !self.has_overload(name, &halves) {
            return self.add_op(name, arguments, Vec::new(), at);
        }

        let ones =
            replaced(arguments, |x| Ok(Value::Number(Scalar::Int(1).cast(self.ty(x).dtype))))?;
        let mut numbers = arguments
            .iter()
            .filter_map(|(_, x)| if let Value::Computed(x) = x { Some(*x) } else { None });
        let Some(wanted) = self.type_of_call(name, &ones) else {
            return self.add_op(name, &ones, Vec::new(), at).and(Err(needed_sooner()));
        };
        if let "aten.full" | "aten.full_like" | "aten.new_full" | "aten.scalar_tensor" = name
            && let Some(number) = numbers.next()
        {
            let blank = self.add_op(name, &ones, Vec::new(), at)?;
            return self.apply("aten.fill", [blank, Value::Tensor(number)], at);
        }
        let dtypes: Vec<_> = numbers.map(|number| self.ty(number).dtype).collect();
        let raised = self.outranking(arguments, &dtypes, at)?;
        // Beside integers alone, a float has the default dtype, unless it only fills them.
        let mut tensors = arguments.iter().flat_map(|(_, value)| value.tensor());
        let stays_wide =
            wanted.dtype.is_integer() || tensors.any(|x| self.ty(x).dtype.part().is_float());
        let operands = replaced(&raised, |x| match self.ty(x).dtype {
            DType::F64 if !stays_wide => {
                self.converted(self.current(x), DType::F32, at).map(Value::Tensor)
            }
            _ => Ok(Value::Tensor(x)),
        })?;
        if !self.has_overload(name, &operands) {
            return self.add_op(name, arguments, Vec::new(), at);
        }
        match self.add_op(name, &operands, Vec::new(), at)? {
            Value::Tensor(result) if self.ty(result).shape == wanted.shape => {
                Ok(Value::Tensor(result))
            }
            Value::Tensor(result) if self.written(result) != result => Ok(arguments[0].1.clone()),
            result @ Value::Tensor(_) => self.apply("aten.squeeze", [result], at),
            other => Ok(other),
        }
    }

    /// Whether the op takes these arguments, with known sizes in place of any on the tiles.
    fn has_overload(&self, name: &str, arguments: &Arguments) -> bool {
        let known = |item: &Value| {
            if let Value::Computed(_) = item { 2_usize.into() } else { item.clone() }
        };
        let arguments = arguments.iter().map(|(key, value)| match value {
            Value::List(items) => (*key, Value::List(items.iter().map(known).collect())),
            other => (*key, other.clone()),
        });
        let attributes = self.attributes(&Vec::from_iter(arguments), &mut Vec::new());
        attributes.is_ok_and(|attributes| AtenOp::resolve(name, &attributes).is_ok())
    }

    /// The arguments, with an axis on each rank-0 tensor if one of those must outrank a number.
    fn outranking<'k>(
        &mut self,
        arguments: &Arguments<'k>,
        numbers: &[DType],
        at: &Location,
    ) -> Result<Vec<(Option<&'k str>, Value)>> {
        let with_axes = arguments
            .iter()
            .filter_map(|(_, x)| Some(self.ty(x.tensor().ok()?)))
            .filter(|ty| ty.rank() > 0);
        let is_outranked = |&number: &DType| with_axes.clone().any(|ty| can_cast(number, ty.dtype));
        let (is_needed, mut arguments) = (!numbers.iter().all(is_outranked), arguments.to_vec());
        for (_, value) in &mut arguments {
            if is_needed && value.tensor().is_ok_and(|x| self.ty(x).rank() == 0) {
                *value = self.apply("aten.unsqueeze", [value.clone(), 0_usize.into()], at)?;
            }
        }
        Ok(arguments)
    }
}

/// The arguments with something else for each such number.
fn replaced<'k>(
    arguments: &Arguments<'k>,
    mut each: impl FnMut(ValueId) -> Result<Value>,
) -> Result<Vec<(Option<&'k str>, Value)>> {
    let replace = |(key, value): &(_, Value)| match value {
        Value::Computed(number) => Ok((*key, each(*number)?)),
        _ => Ok((*key, value.clone())),
    };
    arguments.iter().map(replace).collect()
}
