//! The search for the split of a product, a lookup or a scatter.
//!
//! A split costs the exchange of its operands, its slowest vertex, and joining its partial results.
//! Splits whose temporary memory is within a share of the tile come first; if there is none, the
//! one that needs least is taken, and the allocator has the last word.

use poptile_graph::{Result, TensorType};
use poptile_ipu::Split;
use poptile_ipu::cost::{self, MatrixUnit};
use poptile_kernels::{Index, Kernel, Operand, ReduceOp, Signature};

use super::Planner;

/// The share of a tile that one op's temporary variables should stay within, as in poplibs.
const MEMORY_PROPORTION: f64 = 0.6;

/// A kernel whose first iteration axis gives partial results when it is cut.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub kernel: Kernel,
    pub extents: Vec<usize>,
    pub inputs: Vec<TensorType>,
    /// For each input, whether it is a weight that can still be placed where the split wants it.
    pub are_new_weights: Vec<bool>,
}

impl Problem {
    /// Neighbouring tiles differ in output channels or columns, and so receive the same data.
    pub fn tile_order(&self) -> Vec<usize> {
        (0..self.extents.len()).filter(|&axis| axis != 3).chain([3]).collect()
    }
}

/// The split that a search has found.
#[derive(Clone, Debug)]
pub(crate) struct Choice {
    pub split: Split,
    /// Whether its temporary memory is within the share of a tile that one op should take.
    pub is_within_budget: bool,
}

/// Bytes over the memory budget, then cycles, then tiles: less is better in that order.
type Score = (usize, u64, usize);

struct Search<'a> {
    planner: &'a Planner<'a>,
    problem: &'a Problem,
    signature: Signature,
    join: Kernel,
    /// For each axis, the `(block, parts)` to try, with the fewest parts first.
    choices: Vec<Vec<(usize, usize)>>,
    block: Vec<usize>,
    parts: Vec<usize>,
    best: (Score, Vec<usize>),
}

pub(super) fn cheapest(planner: &Planner, problem: &Problem) -> Result<Choice> {
    let Problem { kernel, extents, inputs, .. } = problem;
    let mut search = Search {
        planner,
        problem,
        signature: kernel.signature(extents, &inputs.iter().collect::<Vec<_>>())?,
        join: Kernel::Reduce(ReduceOp::Sum, vec![0]),
        choices: Vec::new(),
        block: extents.clone(),
        parts: vec![1; extents.len()],
        best: ((usize::MAX, u64::MAX, usize::MAX), extents.clone()),
    };
    // Channels come in whole blocks of the matrix unit, unless nothing fits that way.
    let mut multiples = vec![1; extents.len()];
    if let Kernel::Contract(_, partials) = kernel
        && let Some(unit) = MatrixUnit::of(planner.target, inputs[0].dtype, *partials)
    {
        (multiples[0], multiples[3]) = (unit.inputs, unit.outputs);
    }
    for multiples in [multiples, vec![1; extents.len()]] {
        let axis = |(&size, multiple)| choices(size, multiple, planner.target.tiles);
        search.choices = extents.iter().zip(multiples).map(axis).collect();
        search.visit(0, 1);
        if search.best.0.0 == 0 {
            break;
        }
    }
    let split = Split {
        first_tile: 0,
        extents: extents.clone(),
        block: search.best.1,
        order: problem.tile_order(),
    };
    Ok(Choice { split, is_within_budget: search.best.0.0 == 0 })
}

/// The smallest block, in multiples, for each number of parts that one gives.
fn choices(size: usize, multiple: usize, tiles: usize) -> Vec<(usize, usize)> {
    let block = |parts: usize| size.div_ceil(parts).next_multiple_of(multiple).min(size);
    let mut blocks: Vec<_> = (1..=size.min(tiles)).map(block).collect();
    blocks.dedup();
    blocks.into_iter().map(|block| (block, size.div_ceil(block))).collect()
}

impl Search<'_> {
    /// Tries every way to cut the axes from `axis` on, after `tiles` pieces of the earlier ones.
    fn visit(&mut self, axis: usize, tiles: usize) {
        if axis == self.block.len() {
            let score = self.score(tiles);
            if score < self.best.0 {
                self.best = (score, self.block.clone());
            }
            return;
        }
        for index in 0..self.choices[axis].len() {
            (self.block[axis], self.parts[axis]) = self.choices[axis][index];
            if tiles * self.parts[axis] > self.planner.target.tiles {
                break;
            }
            self.visit(axis + 1, tiles * self.parts[axis]);
        }
    }

    fn score(&self, tiles: usize) -> Score {
        let (target, problem) = (self.planner.target, self.problem);
        let mut received = 0;
        for ((operand, ty), &is_new) in
            self.signature.inputs.iter().zip(&problem.inputs).zip(&problem.are_new_weights)
        {
            let (elements, blocks) = self.share(operand, &ty.shape);
            let bytes = elements * ty.dtype.size();
            if !(is_new && blocks == tiles && bytes <= self.planner.fair_share(ty)) {
                received += bytes;
            }
        }
        let dtype = self.signature.dtype;
        let results = self.block[1..].iter().product::<usize>();
        let mut bytes = received + results * dtype.size();
        let mut cycles = cost::exchange(target, received).saturating_add(cost::vertex(
            target,
            &problem.kernel,
            &self.block,
            problem.inputs[0].dtype,
        ));

        if self.parts[0] > 1 {
            let all_results = problem.extents[1..].iter().product::<usize>();
            let joiners = self.planner.tiles_for(all_results.saturating_mul(self.parts[0]));
            let joined = all_results.div_ceil(joiners).saturating_mul(self.parts[0]);
            cycles = cycles
                .saturating_add(target.sync_cycles as u64)
                .saturating_add(cost::exchange(
                    target,
                    joined.max(results).saturating_mul(dtype.size()),
                ))
                .saturating_add(cost::vertex(target, &self.join, &[joined], dtype));
            bytes = bytes.max(joined.saturating_add(results).saturating_mul(dtype.size()));
        }
        let budget = (target.bytes_per_tile as f64 * MEMORY_PROPORTION) as usize;
        (bytes.saturating_sub(budget), cycles, tiles)
    }

    /// The elements of one block of an operand, and the number of distinct blocks.
    fn share(&self, operand: &Operand, shape: &[usize]) -> (usize, usize) {
        operand.axes.iter().zip(shape).fold((1, 1), |(elements, blocks), (index, &size)| {
            let (extent, parts) = match *index {
                Index::Whole => (size, 1),
                Index::Axis(axis) => (self.block[axis], self.parts[axis]),
                Index::Part(axis) => (1, self.parts[axis]),
                Index::Window { axis, stride, span } => {
                    ((self.block[axis] - 1) * stride + span, self.parts[axis])
                }
            };
            (elements * extent, blocks * parts)
        })
    }
}
