//! The cycles of matrix products and convolutions.

use poptile_graph::DType;
use poptile_kernels::{BinaryOp, Kernel, Partials, Window};

use super::data_path::DATA_PATH;
use super::elementwise::scalar;
use crate::{Compute, Program, StepKind, Target};

/// The matrix unit for one dtype: it holds a block of weights, and rows stream through it.
#[derive(Clone, Copy, Debug)]
pub struct MatrixUnit {
    /// The input channels of a block.
    pub inputs: usize,
    /// The output channels of a block.
    pub outputs: usize,
    /// The cycles that one row takes.
    pub row_cycles: usize,
}

impl MatrixUnit {
    /// The unit that multiplies `dtype`, if the chip has one. `bf16` is charged as `f16`.
    pub fn of(target: &Target, dtype: DType, partials: Partials) -> Option<MatrixUnit> {
        let (inputs, row_cycles, macs) = match dtype {
            DType::F32 => (8, 8, target.f32_macs_per_cycle),
            DType::F16 if partials == Partials::F16 => {
                (16, 4, target.f16_partials_macs_per_cycle.max(target.f16_macs_per_cycle))
            }
            DType::F16 | DType::BF16 => (16, 4, target.f16_macs_per_cycle),
            _ => return None,
        };
        // A unit of less than one column takes longer over each row.
        let outputs = (macs * row_cycles / inputs).max(1);
        Some(MatrixUnit { inputs, outputs, row_cycles: (inputs * outputs).div_ceil(macs) })
    }

    /// Loading one block of `dtype`, and passing `rows` through it in this many contiguous `runs`.
    fn pass(&self, target: &Target, dtype: DType, rows: f64, runs: f64) -> f64 {
        let load = dtype.bytes(self.inputs * self.outputs) / target.weight_bytes_per_cycle;
        // The workers take turns, so the pass lasts as long as if all had the largest share.
        let workers = target.workers as f64;
        let rows = (rows / workers).ceil() * workers;
        (load + target.pass_start_cycles) as f64
            + rows * self.row_cycles as f64
            + (runs - 1.0) * target.run_start_cycles as f64
    }
}

/// The matrix unit's cycles, or the vector unit's where few channels make those fewer.
pub(super) fn contraction(
    target: &Target,
    window: &Window,
    extents: &[usize],
    dtype: DType,
    partials: Partials,
) -> f64 {
    let (channels, groups, outputs) = (extents[0], extents[2] as f64, extents[3]);
    let rows = extents[1] as f64 * product(&extents[4..]);
    let taps = product(&window.sizes);
    let macs = product(extents) * taps;
    let Some(unit) = MatrixUnit::of(target, dtype, partials) else {
        return macs * (scalar(BinaryOp::Mul.into(), dtype) + scalar(BinaryOp::Add.into(), dtype));
    };

    // Few channels leave room in a block for more taps of one axis, a load's width at a time.
    let widest = window.sizes.iter().copied().max().unwrap_or(1);
    let loaded = channels.next_multiple_of(DATA_PATH / dtype.size());
    let together = (unit.inputs / loaded).clamp(1, widest);
    let depth = (channels.div_ceil(unit.inputs) * widest.div_ceil(together)) as f64;
    let passes =
        |held: f64| groups * depth * taps / widest as f64 * (held / unit.outputs as f64).ceil();
    let results = rows * groups * outputs as f64;
    // Halos lie between the lines of a field, so each line is a run of its own.
    let lines = rows / extents[4..].iter().copied().max().unwrap_or(1) as f64;
    let (matrix, runs) = if taps > 1.0 {
        (
            passes(outputs as f64) * unit.pass(target, dtype, rows, lines),
            lines * groups * outputs as f64,
        )
    } else {
        // Without a window, the unit can hold either operand.
        let holding = |held, streamed| passes(held) * unit.pass(target, dtype, streamed, 1.0);
        (holding(outputs as f64, rows).min(holding(rows, outputs as f64)), results)
    };

    // Accumulating takes two loads' width per cycle, and each result is then stored.
    let lanes = (2 * DATA_PATH / dtype.size()).min(unit.inputs * unit.outputs / unit.row_cycles);
    matrix.min(macs / lanes.max(1) as f64 + results + runs * target.run_start_cycles as f64)
}

/// The cycles that a step would take at the peak rate of all tiles, for so many `runs`. There are
/// none unless it is a product on the matrix unit.
pub(crate) fn peak_cycles(program: &Program, step: &StepKind, runs: u64) -> Option<f64> {
    let StepKind::Compute(Compute { kernel, split, inputs, .. }) = step else { return None };
    let Kernel::Contract(window, partials) = kernel else { return None };
    let unit = MatrixUnit::of(&program.target, program[inputs[0]].ty.dtype, *partials)?;
    let rate = (unit.inputs * unit.outputs * program.target.tiles) as f64 / unit.row_cycles as f64;
    Some(runs as f64 * product(&[&split.extents[..], &window.sizes].concat()) / rate)
}

pub(super) fn product(sizes: &[usize]) -> f64 {
    sizes.iter().map(|&size| size as f64).product()
}
