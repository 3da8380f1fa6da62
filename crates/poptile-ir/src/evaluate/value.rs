//! The evaluator's values: views of slots, which are copied only when a kernel needs it.

use std::cmp::Reverse;

use poptile_graph::{Range, Result, Scalar, Tensor, TensorType, View, ViewOp, ordered_strides};

use super::memory::{Place, Slot};
use super::schedule::Scheduler;
use super::step::{Whole, Work};

#[derive(Clone)]
pub(super) struct Value {
    pub ty: TensorType,
    pub slot: Slot,
    /// Meaningless if the value is empty; no action reads an empty operand.
    pub view: View,
}

impl Value {
    /// All of a slot, whose axes lie in `order` from the outermost.
    pub fn ordered(ty: TensorType, slot: Slot, order: &[usize]) -> Value {
        let view = View::strided(0, &ty.shape, &ordered_strides(&ty.shape, order));
        Value { ty, slot, view }
    }

    pub fn contiguous(ty: &TensorType, slot: Slot) -> Value {
        Value { ty: ty.clone(), slot, view: View::contiguous(&ty.shape) }
    }

    /// Where its first element is.
    pub fn place(&self) -> Place {
        Place { slot: self.slot, start: self.view.offset() * self.ty.dtype.size() }
    }

    /// The order of its axes in memory, unless it repeats elements or has no plain strides. Results
    /// keep their operands' order, so that images stay channels-last between convolutions.
    pub fn order(&self) -> Option<Vec<usize>> {
        let (strides, shape) = (self.view.strides()?, &self.ty.shape);
        let mut order: Vec<_> = (0..shape.len()).collect();
        order.sort_by_key(|&axis| Reverse(strides[axis]));
        order.iter().all(|&axis| strides[axis] > 0 || shape[axis] == 1).then_some(order)
    }
}

impl Scheduler {
    /// A value whose elements are all `number`.
    pub fn splat(&mut self, ty: &TensorType, number: Scalar) -> Result<Value> {
        let one = Tensor::from_scalars(TensorType::new(ty.dtype, []), &[number])?;
        let view = View::strided(0, &ty.shape, &vec![0; ty.rank()]);
        Ok(Value { ty: ty.clone(), view, ..self.constant(&one) })
    }

    /// A value that starts as `fill`, with each piece copied over its ranges. Its axes lie in
    /// `order`, or else in their own.
    pub fn assemble<'a>(
        &mut self,
        ty: &TensorType,
        order: Option<Vec<usize>>,
        fill: Option<Scalar>,
        pieces: impl IntoIterator<Item = (&'a Value, &'a [Range])>,
    ) -> Value {
        let order = order.unwrap_or_else(|| (0..ty.rank()).collect());
        let shape: Vec<_> = order.iter().map(|&axis| ty.shape[axis]).collect();
        let piece = |(piece, ranges): (&Value, &[Range])| {
            let ranges: Vec<_> = order.iter().map(|&axis| ranges[axis]).collect();
            let view = piece.view.apply(&ViewOp::Transpose(order.clone()));
            (piece.slot, view.expect("a transpose is a view").copy_into(&shape, &ranges))
        };
        let (to, pieces) = (self.add_slot(), pieces.into_iter().map(piece).collect());
        self.push(Work::Assemble { to, ty: ty.clone(), fill, pieces });
        Value::ordered(ty.clone(), to, &order)
    }

    /// A copy without gaps.
    pub fn copied(&mut self, value: &Value, order: Option<Vec<usize>>) -> Value {
        self.assemble(&value.ty, order, None, [(value, &Range::covering(&value.ty.shape)[..])])
    }

    /// The same elements in row-major order without gaps.
    pub fn whole(&mut self, value: &Value) -> Whole {
        let place = match value.ty.elements() {
            0 => Place { slot: value.slot, start: 0 },
            _ if value.view.is_contiguous() => value.place(),
            _ => self.copied(value, None).place(),
        };
        Whole { place, ty: value.ty.clone() }
    }

    pub fn viewed(&mut self, value: &Value, ops: &[ViewOp]) -> Result<Value> {
        ops.iter().try_fold(value.clone(), |value, op| {
            let ty = TensorType::new(value.ty.dtype, op.infer(&value.ty.shape)?);
            if ty.elements() == 0 {
                return Ok(Value { ty, ..value });
            }
            Ok(match value.view.apply(op) {
                Some(view) => Value { ty, view, ..value },
                None => {
                    let copy = self.copied(&value, None);
                    let view = copy.view.apply(op).expect("a contiguous view takes every op");
                    Value { ty, view, ..copy }
                }
            })
        })
    }
}
