//! Calls that change a tensor otherwise than an in-place op does, spelled out in simpler ones.
//!
//! | Call | Recorded as |
//! |---|---|
//! | `add(x, y, out=z)` | `copy_(z, add(x, y))` |
//! | `batch_norm` in training mode | `batch_norm_functional`, and a `copy_` for each statistic |
//! | `t_(x)`, `resize_(x, ...)` | a view or a new tensor, which stands for `x` from then on |

use poptile_graph::{
    Argument, FromAttribute, Location, Result, ValueId, ensure, invalid, unsupported,
};

use super::{Arguments, Recorder, Value};
use crate::AtenOp;
use crate::ops::{self, Aliasing, Overload, Sketch};
use crate::strides::Geometry;

/// What PyTorch's schemas call the tensors that take an op's results, besides `out0`, `out1`, ...
const OUT_NAMES: &[&str] = &[
    "out",
    "output",
    "values",
    "indices",
    "max",
    "max_values",
    "min",
    "min_indices",
    "mantissa",
    "exponent",
    "grad_input",
    "total_weight",
    "save_mean",
    "save_invstd",
];

/// The arguments of the pure op, and the tensors that its results are to be written to.
pub(super) fn split_outs<'a, 'b>(
    overloads: &[Overload],
    mut arguments: &'a Arguments<'b>,
) -> (&'a Arguments<'b>, Vec<ValueId>) {
    let is_out = |name: &str| {
        OUT_NAMES.contains(&name.trim_end_matches(|c: char| c.is_ascii_digit()))
            && overloads.iter().all(|overload| overload.schema.position(name).is_none())
    };
    let tensor = |value: &Value| if let Value::Tensor(x) = value { Some(*x) } else { None };
    let mut outs = Vec::new();
    while let [rest @ .., (Some(name), value)] = arguments
        && is_out(name)
        && let Some(tensors) = match value {
            Value::List(items) => items.iter().map(tensor).collect(),
            one => tensor(one).map(|x| vec![x]),
        }
    {
        (arguments, outs) = (rest, [tensors, outs].concat());
    }
    (arguments, outs)
}

impl Recorder<'_> {
    /// Adds `op`, and writes its results to `outs`, which are then the results.
    pub(super) fn add_with_outs(
        &mut self,
        mut op: AtenOp,
        operands: &[ValueId],
        outs: &[ValueId],
        at: &Location,
    ) -> Result<Vec<ValueId>> {
        let aliases = op.aliasing().may_alias() && op.aliasing() != Aliasing::MaybeSame;
        ensure!(!op.is_in_place && !aliases, "has no form with `out`");
        if let ([out], None) = (outs, op.value("dtype")) {
            op.set("dtype", self.ty(*out).dtype.into());
        }
        let results = self.add_updating(op, operands, at)?;
        let (count, given) = (results.len(), outs.len());
        ensure!(count == given, "has {count} results, but is given {given} tensors for them");
        results.iter().zip(outs).map(|(&result, &out)| self.write_out(result, out, at)).collect()
    }

    fn write_out(&mut self, result: ValueId, out: ValueId, at: &Location) -> Result<ValueId> {
        let (out, from, to) = (self.current(out), self.ty(result).clone(), self.ty(out).clone());
        let can_cast = ops::can_cast(from.dtype, to.dtype);
        ensure!(can_cast, "gives {from}, which cannot be written to {to}");
        if from.shape == to.shape {
            return self.emit("aten.copy_", &[out, result], Vec::new(), at).map(|_| out);
        }
        if to.elements() > 0 || !self.owns_memory(out) {
            return Err(unsupported!(
                "gives {from}, so `out` would be resized from {to}; leave `out` out"
            ));
        }
        let new = self.converted(result, to.dtype, at)?;
        self.reshape_in_place(out, new).map(|()| new)
    }

    /// Adds `op`, and a write to each argument that its rule updates.
    pub(super) fn add_updating(
        &mut self,
        op: AtenOp,
        operands: &[ValueId],
        at: &Location,
    ) -> Result<Vec<ValueId>> {
        let (op, updated) = match op.functional() {
            Some(functional) => match Sketch::of(&functional, &self.graph.types(operands)) {
                Ok(Sketch { outcome, .. }) if !outcome.updated.is_empty() => {
                    (functional, outcome.updated)
                }
                _ => (op, Vec::new()),
            },
            None => (op, Vec::new()),
        };
        let mut results = self.graph.add_node(op, operands, Vec::new(), at.clone())?.to_vec();
        let values = results.split_off(results.len() - updated.len());
        for (operand, value) in updated.into_iter().zip(values) {
            self.ensure_fixed(&[operands[operand]], "a running statistic")?;
            self.emit("aten.copy_", &[operands[operand], value], Vec::new(), at)?;
        }
        Ok(results)
    }

    /// The in-place form of a view writes no element. It makes the tensor that view of itself.
    pub(super) fn rebind(
        &mut self,
        op: AtenOp,
        operands: &[ValueId],
        at: &Location,
    ) -> Result<ValueId> {
        let subject = op.subject().filter(|_| !op.overload.returns_many());
        let subject = operands[subject.ok_or_else(|| invalid!("has no in-place form"))?];
        let is_input = self.graph.as_input(subject).is_some();
        let result = if op.is_resize() {
            self.resize(op, operands, at)?
        } else {
            let result = self.graph.add_node(op.clone(), operands, Vec::new(), at.clone())?[0];
            let steps = Sketch::of(&op, &self.graph.types(operands))?.view_steps(0);
            if is_input && steps.is_some_and(|(_, steps)| steps.is_empty()) {
                return self.reshape_in_place(subject, result).map(|()| result);
            }
            result
        };
        if result != subject {
            if is_input {
                return Err(unsupported!(
                    "changes the shape of an input or a weight in place; use the op without `_`"
                ));
            }
            self.reshape_in_place(subject, result)?;
        }
        Ok(result)
    }

    /// What `resize_` makes of its operand: the start of its memory, if that is enough.
    fn resize(&mut self, op: AtenOp, operands: &[ValueId], at: &Location) -> Result<ValueId> {
        let (x, ty) = (operands[0], self.ty(operands[0]).clone());
        let shape = match operands {
            [_, template] => Some(self.ty(*template).shape.clone()),
            _ => op.value("size").and_then(Vec::<usize>::from_attribute),
        };
        let shape = shape.ok_or_else(|| invalid!("a size is negative"))?;
        if op.value("memory_format").is_some() {
            return Err(unsupported!("the argument `memory_format` is not supported"));
        }
        if shape == ty.shape {
            return Ok(x);
        }
        if shape.iter().fold(1, |n, size| size.max(&1).saturating_mul(n)) <= ty.elements() {
            let mut arguments = Geometry::row_major(&shape).arguments();
            arguments.retain(|argument| argument.name.as_deref() != Some("storage_offset"));
            return self.emit("aten.as_strided", &[x], arguments, at);
        }
        if !self.owns_memory(x) {
            return Err(unsupported!(
                "gives new memory to a view, an input or a weight; make a new tensor instead"
            ));
        }
        Ok(self.graph.add_node(op, operands, Vec::new(), at.clone())?[0])
    }

    /// Whether an op of the graph made `tensor` in new memory.
    fn owns_memory(&self, tensor: ValueId) -> bool {
        let producer = self.graph.producer(tensor);
        producer.is_some_and(|node| !node.op.is_in_place && !node.op.aliasing().may_alias())
    }

    pub(super) fn emit(
        &mut self,
        name: &str,
        operands: &[ValueId],
        rest: Vec<Argument>,
        at: &Location,
    ) -> Result<ValueId> {
        let op = AtenOp::on_operands(name, operands.len(), rest)?;
        Ok(self.graph.add_node(op, operands, Vec::new(), at.clone())?[0])
    }
}
