//! Products of small integers, on the matrix unit.
//!
//! The chip multiplies only floats there. But `f16` holds every integer up to 2^11, and an `f32` sum
//! of integers is exact up to 2^24. So a product is cut into parts that stay within that, and the
//! parts' results are added as integers.

use poptile_graph::{DType, Result, Rewriter, Scalar, ValueId};
use poptile_ir::{BinaryOp, Builder, CoreOp, Graph, Node, Op, Pads, ReduceOp, ScalarOp};

const EXACT_OPERAND: i64 = 1 << 11;
const EXACT_SUM: i64 = 1 << 24;
/// How many ops back the range of an operand is followed.
const REACH: usize = 16;

/// Rewrites a graph of core ops. Products of larger integers stay as they are.
pub(crate) fn route_integer_products(graph: &Graph) -> Result<Graph> {
    if !has_small_product(graph) {
        return Ok(graph.clone());
    }
    let mut rewriter = Rewriter::new(graph)?;
    for node in graph.nodes() {
        let Some(channels) = exact_channels(graph, node) else {
            rewriter.copy(node, route_integer_products)?;
            continue;
        };
        let operands = rewriter.operands(node)?;
        let b = &mut Builder::new(&mut rewriter.new, node.origin());
        let halves = [b.cast(operands[0], DType::F16)?, b.cast(operands[1], DType::F16)?];
        let (parts, axis) = match &node.op {
            Op::Core(CoreOp::Convolve { groups, .. }) => {
                (convolved(b, &node.op, *groups, halves, channels)?, 2)
            }
            _ => (multiplied(b, halves, channels)?, 1),
        };
        // A narrower result wraps round, as the sum of its terms would have.
        let result = graph.ty(node.results[0]);
        let parts = b.cast(parts, DType::I32)?;
        let parts = b.cast(parts, result.dtype)?;
        let sums = b.reduce(ReduceOp::Sum, parts, &[axis])?;
        let sums = b.reshape(sums, &result.shape)?;
        rewriter.replace(&node.results, &[sums])?;
    }
    rewriter.finish()
}

fn has_small_product(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| {
        exact_channels(graph, node).is_some() || node.regions.iter().any(has_small_product)
    })
}

/// For a product of small integers, how many input channels one part may have.
fn exact_channels(graph: &Graph, node: &Node) -> Option<usize> {
    let (Op::Core(op @ (CoreOp::Dot | CoreOp::Convolve { .. })), &[x, w]) =
        (&node.op, &node.operands[..])
    else {
        return None;
    };
    let size = |value| {
        let [least, most] = range(graph, value, REACH)?;
        Some(most.max(-least).max(1)).filter(|&it| it <= EXACT_OPERAND)
    };
    let taps = if *op == CoreOp::Dot { 1 } else { graph.ty(w).shape[2..].iter().product() };
    let terms = (EXACT_SUM / size(x)? / size(w)?) as usize;
    let has_work = graph.ty(x).elements() > 0 && graph.ty(w).elements() > 0;
    has_work.then(|| terms / taps).filter(|&channels| channels > 0)
}

/// The least and the greatest element that an integer value can have, if those are within 32 bits.
fn range(graph: &Graph, value: ValueId, reach: usize) -> Option<[i64; 2]> {
    let dtype = Some(graph.ty(value).dtype).filter(|it| it.is_integer() && *it != DType::U64)?;
    let held = [Scalar::lowest(dtype).to_i64(), Scalar::highest(dtype).to_i64()];
    let computed = || {
        let node = graph.producer(value).filter(|_| reach > 0)?;
        let of = |at: usize| range(graph, node.operands[at], reach - 1);
        match &node.op {
            Op::Constant(tensor) => {
                let numbers = || tensor.scalars().map(Scalar::to_i64);
                Some([numbers().min()?, numbers().max()?])
            }
            Op::Core(CoreOp::View(_) | CoreOp::Elementwise(ScalarOp::Cast(_))) => of(0),
            Op::Core(CoreOp::Pad { value, .. }) => {
                of(0).map(|[least, most]| [least.min(value.to_i64()), most.max(value.to_i64())])
            }
            Op::Core(CoreOp::Elementwise(ScalarOp::Binary(op))) => match (op, of(0)?, of(1)?) {
                (BinaryOp::Add, [a, b], [c, d]) => Some([a + c, b + d]),
                (BinaryOp::Sub, [a, b], [c, d]) => Some([a - d, b - c]),
                _ => None,
            },
            _ => None,
        }
    };
    let found = computed().filter(|&[least, most]| held[0] <= least && most <= held[1]);
    Some(found.unwrap_or(held)).filter(|ends| ends.iter().all(|&end| i32::try_from(end).is_ok()))
}

/// `x` with `axis` cut into equal parts of at most `most`, which a new axis before it counts. Zeros
/// fill the last.
fn parted(b: &mut Builder, x: ValueId, axis: usize, most: usize) -> Result<ValueId> {
    let size = b.size(x, axis)?;
    let (count, mut pads) = (size.div_ceil(most), vec![[0, 0]; b.ty(x).rank() - axis]);
    let length = size.div_ceil(count);
    pads[0][1] = count * length - size;
    let padded = b.pad(x, Pads(pads), 0)?;
    b.regroup(padded, axis..axis + 1, &[count, length])
}

/// The parts of a matrix product, as `[g, part, m, n]`.
fn multiplied(b: &mut Builder, [x, w]: [ValueId; 2], most: usize) -> Result<ValueId> {
    let (x, w) = (parted(b, x, 2, most)?, parted(b, w, 1, most)?);
    let (x, groups) = (b.swap_axes(x, 1, 2)?, b.shape(w)[..2].to_vec());
    let all = [groups[0] * groups[1]];
    let operands = [b.regroup(x, 0..2, &all)?, b.regroup(w, 0..2, &all)?];
    let sums = b.op(CoreOp::Dot, &operands)?;
    b.regroup(sums, 0..1, &groups)
}

/// Those of a convolution, as `[n, group, part, o, field...]`. Each part is a group of its own.
fn convolved(
    b: &mut Builder,
    op: &Op,
    groups: usize,
    [x, w]: [ValueId; 2],
    most: usize,
) -> Result<ValueId> {
    let (outputs, channels) = (b.size(w, 0)? / groups, b.size(w, 1)?);
    let (x, w) =
        (b.regroup(x, 1..2, &[groups, channels])?, b.regroup(w, 0..1, &[groups, outputs])?);
    let (x, w) = (parted(b, x, 2, most)?, parted(b, w, 2, most)?);
    let (count, length, w) = (b.size(w, 2)?, b.size(w, 3)?, b.swap_axes(w, 1, 2)?);
    let x = b.regroup(x, 1..4, &[groups * count * length])?;
    let w = b.regroup(w, 0..3, &[groups * count * outputs])?;
    let mut op = op.clone();
    if let Op::Core(CoreOp::Convolve { groups, .. }) = &mut op {
        *groups *= count;
    }
    let sums = b.op(op, &[x, w])?;
    b.regroup(sums, 1..2, &[groups, count, outputs])
}
