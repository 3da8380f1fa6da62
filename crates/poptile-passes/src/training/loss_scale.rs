//! Automatic loss scaling.
//!
//! A step is bad if an `f16` gradient saturates anywhere in the backward pass, or if a parameter's
//! gradient is not finite. An infinity on the way needs no test of its own: it reaches a parameter
//! unless a mask discards it.

use std::collections::HashSet;

use poptile_graph::{DType, Error, InputKind, Result, Tensor, ValueId, Weights};
use poptile_ir::BinaryOp::{Add, Equal, Less, Max, Min, Mul};
use poptile_ir::{Builder, CoreOp, Graph, Node, Op, ReduceOp, UnaryOp};

/// The weight that holds the scale, and the number of good steps since that changed.
const STATE: &str = "poptile.loss_scale";
/// The scale doubles after this many good steps in a row.
const PERIOD: f64 = 1000.0;
/// The scale stays between this and its inverse, so that it can always come back.
const LIMIT: f64 = 16_777_216.0;
const GREATEST_HALF: f64 = 65504.0;

/// Adds the weight that holds the state.
pub(super) fn declare(graph: &mut Graph, first: f64, state: &mut Weights) -> Result<ValueId> {
    let value = Tensor::new(&[2], &[first, 0.0])?;
    let input = graph.add_input(STATE, InputKind::Buffer, value.ty().clone())?;
    state.insert(STATE.to_owned(), value);
    Ok(input)
}

/// The scale in the state.
pub(super) fn scale(b: &mut Builder, state: ValueId) -> Result<ValueId> {
    element(b, state, 0)
}

fn element(b: &mut Builder, state: ValueId, position: usize) -> Result<ValueId> {
    let element = b.slice(state, 0, poptile_graph::Range::dense(position, 1))?;
    b.reshape(element, &[])
}

/// The `f16` values that are computed on the way from `scale` to `gradients`.
pub(super) fn half_gradients(
    graph: &Graph,
    scale: ValueId,
    gradients: &[ValueId],
) -> Result<Vec<ValueId>> {
    let nodes =
        Vec::from_iter(graph.ancestors(gradients, |_| false).iter().map(|&at| &graph.nodes()[at]));
    let needed: HashSet<_> = nodes.iter().flat_map(|x| &x.operands).chain(gradients).collect();
    let (is_scaled, mut found) = (graph.descendants(|value| value == scale), Vec::new());
    for node in nodes.iter().filter(|node| node.operands.iter().any(|x| is_scaled[x.index()])) {
        for &result in node.results.iter().filter(|x| needed.contains(x)) {
            if nests_half(node) {
                let why = "automatic loss scaling cannot watch the f16 gradients within a loop or \
                           a branch; use a fixed loss scaling, or keep that part in f32";
                return Err(Error::unsupported(why).at(&node.origin()));
            }
            if graph.ty(result).dtype == DType::F16 && !node.op.is_view() {
                found.push(result);
            }
        }
    }
    Ok(found)
}

fn nests_half(node: &Node) -> bool {
    node.regions.iter().any(|region| {
        let is_half = |&x: &ValueId| region.ty(x).dtype == DType::F16;
        region.nodes().iter().any(|inner| inner.results.iter().any(is_half) || nests_half(inner))
    })
}

/// How many of `values` hold the greatest `f16`, as an `f32`.
pub(super) fn count_saturated(b: &mut Builder, values: &[ValueId]) -> Result<ValueId> {
    count(b, values, |b, size| b.with(Equal, size, GREATEST_HALF))
}

/// That count, plus how many of `gradients` are not finite.
pub(super) fn count_faults(
    b: &mut Builder,
    saturated: ValueId,
    gradients: &[ValueId],
) -> Result<ValueId> {
    let infinite = count(b, gradients, |b, size| {
        let is_finite = b.with(Less, size, f64::INFINITY)?;
        b.with(Equal, is_finite, 0)
    })?;
    b.add(saturated, infinite)
}

/// How many of `values` have an element whose magnitude passes `test`.
fn count(
    b: &mut Builder,
    values: &[ValueId],
    test: impl Fn(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let mut total = b.scalar(0, DType::F32)?;
    for &x in values {
        let size = b.unary(UnaryOp::Abs, x)?;
        let passes = test(b, size)?;
        let any = b.reduce(ReduceOp::Max, passes, &(0..b.ty(x).rank()).collect::<Vec<_>>())?;
        let any = b.reshape(any, &[])?;
        let any = b.cast(any, DType::F32)?;
        total = b.add(total, any)?;
    }
    Ok(total)
}

/// Halves the scale after a bad step, and doubles it after a run of good ones.
pub(super) fn adjust(b: &mut Builder, state: ValueId, is_good: ValueId) -> Result<()> {
    let (scale, run) = (element(b, state, 0)?, element(b, state, 1)?);
    let (run, zero) = (b.with(Add, run, 1)?, b.scalar(0, DType::F64)?);
    let (doubled, halved) = (b.with(Mul, scale, 2)?, b.with(Mul, scale, 0.5)?);
    let (doubled, halved) = (b.with(Min, doubled, LIMIT)?, b.with(Max, halved, 1.0 / LIMIT)?);
    let is_early = b.with(Less, run, PERIOD)?;
    let mut next = Vec::new();
    for [early, due, bad] in [[scale, doubled, halved], [run, zero, zero]] {
        let good = b.select(is_early, early, due)?;
        let value = b.select(is_good, good, bad)?;
        next.push(b.reshape(value, &[1])?);
    }
    let next = b.op(CoreOp::Concat { axis: 0 }, &next)?;
    b.node(Op::VarUpdate, &[state, next], Vec::new()).map(drop)
}
