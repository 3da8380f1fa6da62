//! Products whose partial sums are `f16`.

use poptile_graph::{DType, Result, Rewriter};
use poptile_ir::{Builder, CoreOp, Graph, Op};

/// Makes each product of `f16` operands in a graph of core ops keep its sums in `f16`.
///
/// With `spares_gradients`, those of the backward pass stay in `f32`. Automatic loss scaling needs
/// that, since it could not see a partial sum that saturates and then shrinks.
pub fn narrow_partials(graph: &Graph, spares_gradients: bool) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    for node in graph.nodes() {
        match (&node.op, &rewriter.operands(node)?[..]) {
            (Op::Core(op @ (CoreOp::Dot | CoreOp::Convolve { .. })), &[x, w])
                if rewriter.new.ty(x).dtype == DType::F16
                    && !(spares_gradients && node.location.is_gradient()) =>
            {
                let b = &mut Builder::new(&mut rewriter.new, node.origin());
                let zero = b.scalar(0, DType::F16)?;
                let sums = b.op(op.clone(), &[x, w, zero])?;
                // This fuses with the bias and the rounding that follow.
                let sums = b.widen(sums)?;
                rewriter.replace(&node.results, &[sums])?;
            }
            _ => rewriter.copy(node, |region| narrow_partials(region, spares_gradients))?,
        }
    }
    rewriter.finish()
}
