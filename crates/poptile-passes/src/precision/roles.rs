//! What each op needs of its operands' precision.

use poptile_graph::{DType, Scalar};
use poptile_ir::UnaryOp::{Ceil, Floor, Round, Trunc};
use poptile_ir::composite::{
    Activation, Annotation, Detection, Indexing, Normalization, Ordering, Product, Resampling,
    Special,
};
use poptile_ir::{Composite, CoreOp, Graph, Node, Op, ScalarOp};

/// The least normal `f16`, and the greatest.
const HALF_RANGE: std::ops::RangeInclusive<f64> = 1.0 / 16384.0..=65504.0;

/// How an op takes part in a model that runs in `f16`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// A layer with weights, which always runs in `f16`.
    Layer,
    /// A product, which runs in `f16` unless it is index arithmetic.
    Product,
    /// Its result is in range even if an operand is not.
    Normalizing,
    /// Its result is as fragile as its operands.
    Arithmetic,
    /// It reads its operands in the dtype that they have.
    View,
    /// It stays in `f32`, and its result is fragile.
    Fragile,
    /// The model's own cast to `f32`. Its result is pinned.
    Pinning,
    /// It stays in `f32`, and so does the arithmetic that leads to it.
    Exacting,
    /// It stays in `f32`.
    Opaque,
}

pub(super) fn role(graph: &Graph, node: &Node) -> Role {
    if node.operands.iter().chain(&node.results).any(|&x| graph.ty(x).dtype.is_complex()) {
        return Role::Opaque;
    }
    match &node.op {
        Op::Constant(tensor) if tensor.scalars().any(is_extreme) => Role::Fragile,
        Op::Core(op) => core_role(op, node.operands.last().map(|&x| graph.ty(x).dtype)),
        Op::Composite(op) => composite_role(op),
        Op::VarUpdate => Role::Exacting,
        _ => Role::Opaque,
    }
}

fn core_role(op: &CoreOp, source: Option<DType>) -> Role {
    match op {
        CoreOp::View(_) | CoreOp::Checkpoint => Role::View,
        CoreOp::Dot | CoreOp::Convolve { .. } => Role::Product,
        CoreOp::Pad { value, .. } if is_extreme(*value) => Role::Fragile,
        CoreOp::Elementwise(ScalarOp::Cast(to)) if to.is_integer() => Role::Exacting,
        CoreOp::Elementwise(ScalarOp::Cast(_)) if source == Some(DType::Bool) => Role::Opaque,
        CoreOp::Elementwise(ScalarOp::Cast(_)) if source.is_some_and(DType::is_float) => {
            Role::Pinning
        }
        // An integer may be a position.
        CoreOp::Elementwise(ScalarOp::Cast(_)) | CoreOp::Map(_) => Role::Fragile,
        CoreOp::Elementwise(
            ScalarOp::Bitcast(_) | ScalarOp::Unary(Floor | Ceil | Round | Trunc),
        ) => Role::Exacting,
        _ => Role::Arithmetic,
    }
}

fn composite_role(op: &Composite) -> Role {
    match op {
        Composite::Convolution(_)
        | Composite::Detection(Detection::DeformConv { .. })
        | Composite::Recurrent(_)
        | Composite::Product(Product::Linear | Product::GroupedMatMul)
        | Composite::Indexing(Indexing::Embedding { .. }) => Role::Layer,
        Composite::Product(Product::MatMul | Product::Einsum { .. }) => Role::Product,
        Composite::Normalization(Normalization::LogSoftmax { .. }) => Role::Arithmetic,
        Composite::Annotation(Annotation::KeepF32) => Role::Pinning,
        Composite::Fourier(_) => Role::Opaque,
        Composite::Loss(_)
        | Composite::Annotation(Annotation::ComposedLoss)
        | Composite::Normalization(Normalization::Moments { .. })
        | Composite::Resampling(Resampling::AffineGrid { .. }) => Role::Fragile,
        Composite::Product(_) | Composite::Normalization(_) => Role::Normalizing,
        Composite::Activation(
            Activation::HardTanh { min: a, max: b }
            | Activation::Threshold { threshold: a, value: b },
        ) if is_extreme(*a) || is_extreme(*b) => Role::Fragile,
        Composite::Activation(Activation::Identity | Activation::StopGradient)
        | Composite::Annotation(
            Annotation::AvailableMemory { .. } | Annotation::ForbidGradient { .. },
        ) => Role::View,
        Composite::Ordering(Ordering::SearchSorted { .. })
        | Composite::Detection(_)
        | Composite::Resampling(Resampling::GridSample { .. })
        | Composite::Solver(_)
        | Composite::Special(
            Special::FloorDivide
            | Special::TruncateDivide { .. }
            | Special::Remainder
            | Special::NextAfter
            | Special::Frexp,
        ) => Role::Exacting,
        _ => Role::Arithmetic,
    }
}

/// Where the mask of an attention is among its operands. For another op it is past the last.
pub(super) fn mask_position(node: &Node) -> usize {
    match node.op {
        Op::Composite(Composite::Product(Product::Attention { .. })) => 3,
        Op::Composite(Composite::Product(Product::AttentionWeights { .. })) => 2,
        _ => node.operands.len(),
    }
}

/// Whether `f16` would overflow on the number, or lose its digits.
fn is_extreme(number: Scalar) -> bool {
    let size = number.to_f64().abs();
    size.is_finite() && size != 0.0 && !HALF_RANGE.contains(&size)
}

/// For each value, whether arithmetic alone leads from it to an exacting op, or to an output if
/// those are `exact`.
pub(super) fn exact_values(graph: &Graph, exact: bool) -> Vec<bool> {
    let mut table = vec![false; graph.value_count()];
    graph.outputs().iter().for_each(|output| table[output.value.index()] = exact);
    for node in graph.nodes().iter().rev() {
        let is_exact = node.results.iter().any(|x| table[x.index()]);
        let passes_on = match role(graph, node) {
            Role::Exacting => true,
            Role::Arithmetic | Role::View | Role::Pinning => is_exact,
            _ => node.regions.iter().any(|region| {
                let inner = exact_values(region, is_exact);
                let mut inputs = region.inputs().iter().map(|input| input.value);
                inputs.any(|x| inner[x.index()] && region.ty(x).dtype == DType::F32)
            }),
        };
        for &x in node.operands.iter().filter(|&&x| graph.ty(x).dtype == DType::F32) {
            table[x.index()] |= passes_on;
        }
    }
    table
}
