//! The steps that run a kernel, and the copies that lay out its operands.

use std::sync::Arc;

use poptile_graph::{Range, Result, Scalar, Tensor, TensorType, View, ViewOp};
use poptile_kernels::{Index, Kernel, Operand, WholeProduct};

use super::Scheduler;
use crate::evaluate::memory::{Place, Slot};
use crate::evaluate::slabs::{Slabs, block, slab_count};
use crate::evaluate::step::{Packing, Whole, Work};
use crate::evaluate::value::Value;
use crate::{Feed, Task};

impl Scheduler {
    pub fn compute(&mut self, task: &Task, operands: &[Value]) -> Result<Value> {
        let Task { kernel, extents, feeds, .. } = task;
        let views = feeds.iter().zip(operands).map(|(feed, value)| self.viewed(value, &feed.views));
        let views = views.collect::<Result<Vec<_>>>()?;
        let padded = |(Feed { padding, .. }, Value { ty, .. }): (&Feed, &Value)| match padding {
            Some((pads, _)) => TensorType::new(ty.dtype, pads.around(&ty.shape).0),
            None => ty.clone(),
        };
        let types: Vec<_> = feeds.iter().zip(&views).map(padded).collect();
        let signature = kernel.signature(extents, &types.iter().collect::<Vec<_>>())?;
        let fed = |i: usize| self.fed(&views[i], &feeds[i], &types[i], &signature.inputs[i]);
        let inputs: Vec<_> = (0..views.len()).map(fed).collect();

        let size = |index: &Index| if let Index::Axis(axis) = index { extents[*axis] } else { 1 };
        let shape: Vec<_> = signature.output.axes.iter().map(size).collect();
        let order = match kernel {
            Kernel::Map(_) | Kernel::Reduce(..) | Kernel::Window(..) => {
                inputs.iter().find_map(Value::order)
            }
            _ => signature.output.order.clone(),
        };
        let order = order.unwrap_or_else(|| (0..shape.len()).collect());
        let output =
            Value::ordered(TensorType::new(signature.dtype, shape), self.memory.add_slot(), &order);

        let (to, bytes) = (output.slot, output.ty.bytes());
        let blocks: Vec<_> = inputs.iter().map(block).collect();
        // Only a plan can say where a trap arose.
        let product = WholeProduct::new(kernel, extents, &blocks, &block(&output));
        let work = match product.filter(|_| !self.control.traps).map(Arc::new) {
            Some(product) => {
                let (x, packed) = (inputs[0].place(), self.pack(&product, &inputs[1]));
                Work::Multiply { to, bytes, product, x, packed }
            }
            None => {
                let slabs = Slabs::new(task, &signature, &inputs, &output, &order);
                Work::Compute { to, bytes, slabs }
            }
        };
        self.is_parallel |= slab_count(task) > 1;
        self.push(work);
        self.viewed(&output, &task.result)
    }

    /// `value` as the kernel reads it: padded to `ty`, and with one stride per axis.
    fn fed(&mut self, value: &Value, feed: &Feed, ty: &TensorType, operand: &Operand) -> Value {
        let order = operand.order.clone().or_else(|| value.order());
        match &feed.padding {
            Some((pads, fill)) => {
                let ranges = pads.around(&value.ty.shape).1;
                self.assemble(ty, order, Some(*fill), [(value, &ranges[..])])
            }
            None if value.view.strides().is_some() => value.clone(),
            None => self.copied(value, order),
        }
    }

    /// The slot of `w` as the product reads it. A weight is packed once for all calls.
    fn pack(&mut self, product: &Arc<WholeProduct>, w: &Value) -> Slot {
        let key = (w.slot, w.view.clone());
        if let Some(&known) = self.packed.get(&key) {
            return known;
        }
        let to = self.memory.add_slot();
        let packing = Packing { product: product.clone(), from: w.place(), to };
        if self.resident.contains(&w.slot) {
            self.resident.insert(to);
            self.packed.insert(key, to);
            self.packings.push(packing);
        } else {
            self.push(Work::Pack(packing));
        }
        to
    }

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
        let (to, pieces) = (self.memory.add_slot(), pieces.into_iter().map(piece).collect());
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
