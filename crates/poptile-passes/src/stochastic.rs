//! Stochastic rounding.
//!
//! Each op that rounds to `f16` computes in `f32` instead, and ends in a cast that takes random
//! bits. Those are a hash of the op's key and the element's position, so they are the same however
//! the op is fused or cut.

use poptile_graph::{DType, Result, Rewriter, ValueId};
use poptile_ir::BinaryOp::Threefry;
use poptile_ir::{Builder, CoreOp, Graph, Op, ScalarOp};

use crate::frozen::{Dependence, dependences};

const TO_HALF: CoreOp = CoreOp::Elementwise(ScalarOp::Cast(DType::F16));

/// Rewrites a graph of core ops. Work on constants and frozen weights alone is not part of a call,
/// and still rounds to nearest.
pub fn round_stochastically(graph: &Graph) -> Result<Graph> {
    let (mut rewriter, dependence) = (Rewriter::new(graph)?, dependences(graph));
    for node in graph.nodes() {
        let is_drawn = |result: ValueId| {
            graph.ty(result).dtype == DType::F16 && dependence[result.index()] == Dependence::Call
        };
        match &node.op {
            Op::Core(op) if rounds(op) && is_drawn(node.results[0]) => {
                let operands = rewriter.operands(node)?;
                let b = &mut Builder::new(&mut rewriter.new, node.origin());
                let wide = in_f32(b, op, &operands)?;
                let bits = random_bits(b, &b.shape(wide))?;
                let rounded = b.op(TO_HALF, &[bits, wide])?;
                rewriter.replace(&node.results, &[rounded])?;
            }
            _ => rewriter.copy(node, round_stochastically)?,
        }
    }
    rewriter.finish()
}

fn rounds(op: &CoreOp) -> bool {
    match op {
        CoreOp::Elementwise(op) => !op.is_exact(),
        CoreOp::Reduce { op, .. }
        | CoreOp::ReduceWindow { op, .. }
        | CoreOp::Scatter { op, .. }
        | CoreOp::Scan { op, .. } => op.rounds(),
        _ => false,
    }
}

/// The result of `op`, before it is rounded.
fn in_f32(b: &mut Builder, op: &CoreOp, operands: &[ValueId]) -> Result<ValueId> {
    if *op == TO_HALF {
        return b.cast(operands[operands.len() - 1], DType::F32);
    }
    let widened: Vec<_> = operands.iter().map(|&x| b.widen(x)).collect::<Result<_>>()?;
    b.op(op.clone(), &widened)
}

/// Bits for each element. The leading axes are counted apart from the rest, so that only the last
/// hash is as large as the result, and that fuses with the cast.
fn random_bits(b: &mut Builder, shape: &[usize]) -> Result<ValueId> {
    let size = |axes: &[usize]| axes.iter().product::<usize>();
    let cuts = (0..=shape.len()).map(|cut| shape.split_at(cut));
    let (leading, rest) =
        cuts.min_by_key(|(leading, rest)| size(leading).max(size(rest))).unwrap_or_default();
    let mut bits = b.op(Op::RandomKey, &[])?;
    for axes in [[leading, &vec![1; rest.len()]].concat(), rest.to_vec()] {
        let positions = b.iota(size(&axes))?;
        let positions = b.reshape(positions, &axes)?;
        bits = b.binary(Threefry, bits, positions)?;
    }
    Ok(bits)
}
