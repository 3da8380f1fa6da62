//! Products whose operands are 8-bit floats.
//!
//! Each operand is scaled by a power of two that brings its greatest element to the top of the
//! format. A frozen weight has one scale, which the prepare graph finds. Any other operand has one
//! for each row of a matrix or sample of a convolution, found on the tiles. So no sample depends on
//! another, and the product can still run in slices.

use std::collections::HashMap;

use poptile_graph::{DType, Location, Operation, Result, Rewriter, ValueId, ViewOp};
use poptile_ir::BinaryOp::{And, Div, Max, Min, Mul};
use poptile_ir::{Builder, CoreOp, Graph, Node, Op, ReduceOp, ScalarOp, UnaryOp};

use crate::constants::exact_splat;
use crate::frozen::{Dependence, dependences};
use crate::precision::is_named;

/// The greatest power of two in `f16`.
const HALF_TOP: f64 = 32768.0;
/// The `f16` sums of so many products cannot overflow, since each is below 3.6.
const SAFE_DEPTH: usize = 1 << 14;

/// Gives `format` to the operands of each 16-bit product in a graph of core ops, but for those in the
/// ops and layers that `kept` names.
pub(crate) fn quantize_products(graph: &Graph, format: DType, kept: &[String]) -> Result<Graph> {
    let mut pass = Quantizer {
        rewriter: Rewriter::new(graph)?,
        format,
        dependence: dependences(graph),
        weights: HashMap::new(),
    };
    for node in graph.nodes() {
        if gains(graph, node) && !kept.iter().any(|name| is_named(node, name)) {
            pass.product(node)?;
        } else {
            pass.rewriter.copy(node, |region| quantize_products(region, format, kept))?;
        }
    }
    pass.rewriter.finish()
}

/// Whether `node` is a 16-bit product that 8 bits suit. Attention would spend more on rounding its
/// weights than it saves, and a depthwise convolution does not use the matrix unit.
fn gains(graph: &Graph, node: &Node) -> bool {
    let is_dense = match node.op {
        Op::Core(CoreOp::Dot) => true,
        Op::Core(CoreOp::Convolve { groups, .. }) => {
            groups == 1 || graph.ty(node.operands[1]).shape[1] > 1
        }
        _ => false,
    };
    is_dense
        && node.operands.len() == 2
        && node.operands.iter().all(|&x| graph.ty(x).elements() > 0)
        && matches!(graph.ty(node.operands[0]).dtype, DType::F16 | DType::BF16)
        && !node.location.op().is_some_and(|op| op.contains("Attention"))
}

/// An operand in 8 bits.
#[derive(Clone, Copy)]
struct Scaled {
    elements: ValueId,
    /// In `f32`: what the product's result must be multiplied by, for this operand's sake.
    scale: ValueId,
}

struct Quantizer<'a> {
    rewriter: Rewriter<'a, Op>,
    format: DType,
    dependence: Vec<Dependence>,
    /// By the old value, the frozen weights so far. All their readers share them.
    weights: HashMap<ValueId, Scaled>,
}

impl Quantizer<'_> {
    fn product(&mut self, node: &Node) -> Result<()> {
        let (graph, origin) = (self.rewriter.old, node.origin());
        let (x, w) = (node.operands[0], node.operands[1]);
        let is_matrix = node.op == Op::Core(CoreOp::Dot);
        let inner = Vec::from_iter(1..graph.ty(x).rank());
        let summed: [&[usize]; 2] = if is_matrix { [&[2], &[1]] } else { [&inner, &inner] };
        let depth: usize = summed[1].iter().map(|&axis| graph.ty(w).shape[axis]).product();
        let headroom = depth.div_ceil(SAFE_DEPTH).next_power_of_two() as f64;
        // A frozen weight is scaled once for all its products, so the other operand makes the room.
        let rooms = if self.is_frozen(x) { [1.0, headroom] } else { [headroom, 1.0] };
        let left = self.operand(x, summed[0], rooms[0], &origin)?;
        let mut right = self.operand(w, summed[1], rooms[1], &origin)?;

        let b = &mut Builder::new(&mut self.rewriter.new, origin);
        if !is_matrix && b.ty(right.scale).rank() > 0 {
            right.scale = b.swap_axes(right.scale, 0, 1)?;
        }
        let zero = b.scalar(0, DType::F16)?;
        let sums = b.op(node.op.clone(), &[left.elements, right.elements, zero])?;
        let scale = b.mul(left.scale, right.scale)?;
        // A composite rounds its sums to the operands' dtype. A bare product does not.
        let is_rounded = node.location.op().is_some_and(|op| op != node.op.name());
        let result = match graph.ty(x).dtype {
            // The scale may be beyond `f16`. Neither of its two parts is, and the first makes
            // nothing overflow that the second would bring back.
            DType::F16 if is_rounded && b.ty(scale).elements() < b.ty(sums).elements() => {
                let first = b.with(Min, scale, HALF_TOP)?;
                let second = b.div(scale, first)?;
                let second = b.with(Min, second, HALF_TOP)?;
                let (first, second) = (b.cast(first, DType::F16)?, b.cast(second, DType::F16)?);
                let half_way = b.mul(sums, first)?;
                let result = b.mul(half_way, second)?;
                b.widen(result)?
            }
            _ => {
                let sums = b.widen(sums)?;
                b.mul(sums, scale)?
            }
        };
        self.rewriter.replace(&node.results, &[result])
    }

    fn is_frozen(&self, old: ValueId) -> bool {
        self.dependence[old.index()] < Dependence::Call
    }

    /// An old value, with scales that are the same along `summed`. It stays `headroom` times below
    /// the top of the format.
    fn operand(
        &mut self,
        old: ValueId,
        summed: &[usize],
        headroom: f64,
        origin: &Location,
    ) -> Result<Scaled> {
        if self.is_frozen(old) && headroom == 1.0 {
            self.weight(old, origin)
        } else {
            self.scaled(old, summed, headroom, origin)
        }
    }

    /// A frozen value is rounded before its views, so the tiles hold it once. A slice has its own scale.
    fn weight(&mut self, old: ValueId, origin: &Location) -> Result<Scaled> {
        let graph = self.rewriter.old;
        let is_slice = |node: &Node| matches!(node.op, Op::Core(CoreOp::View(ViewOp::Slice(_))));
        if let Some(view) = graph.producer(old).filter(|it| it.op.is_view() && !is_slice(it)) {
            let Scaled { elements, scale } = self.weight(view.operands[0], origin)?;
            let b = &mut Builder::new(&mut self.rewriter.new, view.origin());
            return Ok(Scaled { elements: b.op(view.op.clone(), &[elements])?, scale });
        }
        if !self.weights.contains_key(&old) {
            let all = Vec::from_iter(0..graph.ty(old).rank());
            let Scaled { elements, scale } = self.scaled(old, &all, 1.0, origin)?;
            let scale = Builder::new(&mut self.rewriter.new, origin.clone()).reshape(scale, &[])?;
            self.weights.insert(old, Scaled { elements, scale });
        }
        Ok(self.weights[&old])
    }

    fn scaled(
        &mut self,
        old: ValueId,
        summed: &[usize],
        headroom: f64,
        origin: &Location,
    ) -> Result<Scaled> {
        let (x, is_positive) = (self.rewriter.get(old)?, is_rectified(self.rewriter.old, old));
        let b = &mut Builder::new(&mut self.rewriter.new, origin.clone());
        let format = self.format.float_format().expect("the precision is a float");
        let sizes = if is_positive { x } else { b.unary(UnaryOp::Abs, x)? };
        let most = b.reduce(ReduceOp::Max, sizes, summed)?;
        let most = b.widen(most)?;
        // The scale is the power of two below this, so `most` becomes at most the greatest number.
        let bound = b.with(Mul, most, headroom * 2.0 * format.top() / format.greatest)?;
        let bits = b.bitcast(bound, DType::I32)?;
        let exponent = b.with(And, bits, 0x7f80_0000)?;
        let scale = b.bitcast(exponent, DType::F32)?;
        // With the greatest factor of `f16`, the format already reaches down to its least number.
        let most_factor = if b.dtype(x) == DType::F16 { HALF_TOP } else { 2f64.powi(120) };
        let scale = b.with(Max, scale, format.top() / most_factor)?;
        let factor = b.number_with(Div, format.top(), scale)?;
        let factor = b.cast(factor, b.dtype(x))?;
        let spread = b.mul(x, factor)?;
        Ok(Scaled { elements: b.cast(spread, self.format)?, scale })
    }
}

/// Whether `value` comes from a ReLU, and so has no negative element.
fn is_rectified(graph: &Graph, mut value: ValueId) -> bool {
    while let Some(node) = graph.producer(value) {
        if node.op == Op::Core(CoreOp::Elementwise(ScalarOp::Binary(Max))) {
            let least = exact_splat(graph, node.operands[1], DType::F16);
            return least.is_some_and(|least| least.to_f64() >= 0.0);
        } else if !node.op.is_view() {
            break;
        }
        value = node.operands[0];
    }
    false
}
