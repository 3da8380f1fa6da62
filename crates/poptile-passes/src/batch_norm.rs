//! Batch-norm folding.

use poptile_graph::{Result, Rewriter, Scalar, ValueId};
use poptile_ir::composite::{Convolution, Normalization, Product, batch_norm_factor};
use poptile_ir::{Builder, Composite, Graph, Node, Op};

use crate::frozen::{Dependence, dependences};

/// Folds a batch norm into the convolution or linear layer before it.
///
/// The new weights are ops on the old ones, which later move to the prepare graph, so folding is
/// redone whenever weights are set. 16-bit layers are left alone: rounding their scaled weights
/// would change the result, and could overflow.
pub fn fold_batch_norm(graph: &Graph) -> Result<Graph> {
    let (uses, dependence) = (graph.use_counts(), dependences(graph));
    let has_frozen_weights =
        |node: &Node| node.operands[1..].iter().all(|v| dependence[v.index()] < Dependence::Call);
    let layer_before = |norm: &Node| {
        let (x, ty) = (norm.operands[0], graph.ty(norm.operands[0]));
        let layer = graph.producer(x).filter(|_| uses[x.index()] == 1)?;
        let has_channels_on_axis_1 = match layer.op {
            Op::Composite(Composite::Convolution(Convolution::Conv { .. })) => true,
            Op::Composite(Composite::Product(Product::Linear)) => {
                let bias_is_vector = layer.operands[2..].iter().all(|&v| graph.ty(v).rank() <= 1);
                ty.rank() == 2 && graph.ty(layer.operands[1]).rank() == 2 && bias_is_vector
            }
            _ => false,
        };
        let is_wide = norm.operands.iter().all(|&v| graph.ty(v).dtype == ty.dtype.accumulator());
        (has_channels_on_axis_1 && is_wide && has_frozen_weights(layer) && has_frozen_weights(norm))
            .then_some(layer)
    };

    let mut rewriter = Rewriter::new(graph)?;
    for node in graph.nodes() {
        if let Op::Composite(Composite::Normalization(Normalization::BatchNormalization {
            epsilon,
        })) = node.op
            && let Some(layer) = layer_before(node)
        {
            let (old, norm) = (rewriter.operands(layer)?, rewriter.operands(node)?);
            let mut b = Builder::new(&mut rewriter.new, node.origin());
            let [weight, bias] = folded(&mut b, &old[1..], &norm[1..], epsilon)?;
            let mut b = Builder::new(&mut rewriter.new, layer.location.clone());
            let result = b.op(layer.op.clone(), &[old[0], weight, bias])?;
            rewriter.replace(&node.results, &[result])?;
        } else {
            rewriter.copy(node, fold_batch_norm)?;
        }
    }
    rewriter.finish()
}

/// `weight · f` and `shift + (bias - mean) · f`, with `f = scale / √(variance + epsilon)`.
fn folded(
    b: &mut Builder,
    layer: &[ValueId],
    norm: &[ValueId],
    epsilon: Scalar,
) -> Result<[ValueId; 2]> {
    let &[scale, shift, mean, variance] = norm else {
        unreachable!("the op has been type-checked")
    };
    let factor = batch_norm_factor(b, scale, variance, epsilon)?;
    let mut shape = vec![1; b.ty(layer[0]).rank()];
    shape[0] = b.size(factor, 0)?;
    let per_filter = b.reshape(factor, &shape)?;
    let weight = b.mul(layer[0], per_filter)?;
    let offset = layer.get(1).map_or(Ok(mean), |&bias| b.sub(mean, bias))?;
    let offset = b.mul(offset, factor)?;
    Ok([weight, b.sub(shift, offset)?])
}
