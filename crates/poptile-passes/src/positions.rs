//! Finding the float arithmetic by which a model turns sizes and constants into integers.
//!
//! A bucket such as `(log(distance) / log(16) * 8).long()` often lands on a whole number exactly, so
//! wider floats would give another integer, and with it another model rather than a more exact one.

use poptile_graph::{DType, ValueId};
use poptile_ir::UnaryOp::{Ceil, Floor, Round, Trunc};
use poptile_ir::{CoreOp, Graph, Node, Op, ScalarOp};

/// For each node, whether it is such arithmetic, in `f32`.
pub(crate) fn computes_positions(graph: &Graph) -> Vec<bool> {
    let mut is_fixed = vec![false; graph.value_count()];
    for node in graph.nodes() {
        let is_pure = matches!(node.op, Op::Constant(_) | Op::Core(_) | Op::Composite(_));
        let fixed = is_pure && node.operands.iter().all(|x| is_fixed[x.index()]);
        node.results.iter().for_each(|x| is_fixed[x.index()] = fixed);
    }

    let dtype = |&x: &ValueId| graph.ty(x).dtype;
    let mut leads_to_integer = vec![false; graph.value_count()];
    let mut found = vec![false; graph.nodes().len()];
    for (node, found) in graph.nodes().iter().zip(&mut found).rev() {
        let decides = |x: &ValueId| {
            is_fixed[x.index()]
                && (leads_to_integer[x.index()] || !is_inexact(dtype(x)) || rounds(node))
        };
        if node.results.iter().any(decides) {
            node.operands.iter().for_each(|x| leads_to_integer[x.index()] = true);
            let dtypes = node.operands.iter().chain(&node.results).map(dtype);
            *found = dtypes.filter(|&it| is_inexact(it)).all(|it| it == DType::F32);
        }
    }
    found
}

fn is_inexact(dtype: DType) -> bool {
    dtype.part().is_float()
}

fn rounds(node: &Node) -> bool {
    matches!(node.op, Op::Core(CoreOp::Elementwise(ScalarOp::Unary(Floor | Ceil | Round | Trunc))))
}
