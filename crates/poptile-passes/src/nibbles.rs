//! Frozen weights of 4-bit integers, two to a byte.
//!
//! Elsewhere such an element has a byte to itself. Packing is work on the weight alone, so it moves
//! to the prepare graph. Unpacking enlarges the weight, so it stays next to what reads it.

use poptile_graph::{DType, Range, Result, Rewriter, ValueId};
use poptile_ir::{BinaryOp, Builder, Graph, Pads};

use crate::frozen::{Dependence, dependences};

/// Packs and unpacks each such weight, before its first reader.
pub(crate) fn pack_nibbles(graph: &Graph) -> Result<Graph> {
    if graph.inputs().iter().all(|input| graph.ty(input.value).dtype.bits() != 4) {
        return Ok(graph.clone());
    }
    let (mut rewriter, dependence) = (Rewriter::new(graph)?, dependences(graph));
    let mut is_waiting = vec![false; graph.value_count()];
    for value in graph.inputs().iter().map(|input| input.value) {
        let (ty, is_frozen) = (graph.ty(value), dependence[value.index()] < Dependence::Call);
        is_waiting[value.index()] = is_frozen && ty.dtype.bits() == 4 && ty.elements() > 1;
    }
    for node in graph.nodes() {
        for &weight in &node.operands {
            if std::mem::take(&mut is_waiting[weight.index()]) {
                let new = rewriter.get(weight)?;
                let again = repacked(&mut Builder::new(&mut rewriter.new, node.origin()), new)?;
                rewriter.replace(&[weight], &[again])?;
            }
        }
        rewriter.copy(node, |region| Ok(region.clone()))?;
    }
    rewriter.finish()
}

fn repacked(b: &mut Builder, weight: ValueId) -> Result<ValueId> {
    let (ty, count) = (b.ty(weight).clone(), b.ty(weight).elements());
    // Rows stay rows if they can, so that the weight can be cut between them.
    let is_even = ty.shape.last().is_some_and(|length| length.is_multiple_of(2));
    let rows = if is_even { weight } else { b.reshape(weight, &[count])? };
    let (axis, rows) = (b.ty(rows).rank() - 1, b.pad(rows, Pads(vec![[0, count % 2]]), 0)?);
    let (size, digits) = (b.size(rows, axis)? / 2, b.cast(rows, DType::U4)?);
    let digits = b.cast(digits, DType::U8)?;
    let low = b.slice(digits, axis, Range { start: 0, size, step: 2 })?;
    let high = b.slice(digits, axis, Range { start: 1, size, step: 2 })?;
    let high = b.with(BinaryOp::ShiftLeft, high, 4)?;
    let bytes = b.binary(BinaryOp::Or, low, high)?;
    let rows = b.nibbles(bytes, ty.dtype)?;
    let rows = if is_even { rows } else { b.slice(rows, 0, Range::dense(0, count))? };
    b.reshape(rows, &ty.shape)
}
