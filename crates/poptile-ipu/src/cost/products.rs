//! The cycles of matrix products and convolutions.

use poptile_graph::DType;
use poptile_kernels::{BinaryOp, Kernel, Partials, Window};

use super::data_path::{lanes, transposition, width};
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
            DType::F8E4M3FNUZ | DType::F8E5M2FNUZ
                if partials == Partials::F16 && target.f8_macs_per_cycle > 0 =>
            {
                (32, 4, target.f8_macs_per_cycle)
            }
            _ => return None,
        };
        // A unit of less than one column takes longer over each row.
        let outputs = (macs * row_cycles / inputs).max(1);
        let row_cycles = row_cycles.max(inputs.div_ceil(macs));
        Some(MatrixUnit { inputs, outputs, row_cycles })
    }

    /// Loading one block's depth of `held` output channels, a block at a time, and passing `rows`
    /// through each block. `restarts` is what each pass spends between runs of rows.
    fn passes(&self, target: &Target, dtype: DType, [held, rows, restarts]: [f64; 3]) -> f64 {
        let load = held * dtype.bytes(self.inputs) as f64 / target.weight_bytes_per_cycle as f64;
        // The workers take turns, so a pass lasts as long as if all had the largest share. One
        // more turn drains the unit's pipeline.
        let workers = target.workers as f64;
        let streaming = ((rows / workers).ceil() + 1.0) * workers * self.row_cycles as f64;
        let pass = target.pass_start_cycles as f64 + streaming + restarts;
        load + (held / self.outputs as f64).ceil() * pass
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
    let (channels, groups, outputs) = (extents[0], extents[2] as f64, extents[3] as f64);
    let rows = extents[1] as f64 * product(&extents[4..]);
    let taps = product(&window.sizes);
    let results = rows * groups * outputs;
    let macs = results * channels as f64 * taps;
    let start = target.pass_start_cycles as f64;
    let Some(unit) = MatrixUnit::of(target, dtype, partials) else {
        let each = scalar(BinaryOp::Mul.into(), dtype) + scalar(BinaryOp::Add.into(), dtype);
        return start + macs * each;
    };
    let (sums, restart) = (partials.dtype(dtype), target.run_start_cycles as f64);

    // Few channels leave room in a block for more taps of one axis, a load's width at a time.
    let widest = window.sizes.iter().copied().max().unwrap_or(1);
    let together = (unit.inputs / channels.next_multiple_of(lanes(dtype))).clamp(1, widest);
    let depth = (channels.div_ceil(unit.inputs) * widest.div_ceil(together)) as f64;
    let depths = groups * depth * taps / widest as f64;
    // The loops over input and output channels both start again after each depth.
    let passes =
        |shape| depths * unit.passes(target, dtype, shape) + (depths - 1.0) * 2.0 * restart;
    // Only the loop for 16-bit matrix products has a form that starts its sums from zero.
    let clearing = if taps > 1.0 || dtype.size() > 2 { results * width(sums) } else { 0.0 };
    // The vector unit loads a word of each operand in a cycle.
    let dot_products = |lanes: usize, runs: f64| {
        let lanes = lanes.min(unit.inputs * unit.outputs / unit.row_cycles).max(1);
        start + macs / lanes as f64 + results + runs * restart
    };
    if taps > 1.0 {
        // Halos lie between the lines of a field, so each line is a run of its own.
        let lines = rows / extents[4..].iter().copied().max().unwrap_or(1) as f64;
        // A 16-bit filter of few channels stays in registers while it slides, which doubles the rate.
        let is_held = dtype.size() == 2 && channels <= lanes(dtype);
        let sliding = lanes(dtype) * if is_held { 2 } else { 1 };
        let matrix = passes([outputs, rows, lines.max(target.workers as f64) * restart]);
        return (matrix + clearing).min(dot_products(sliding, lines * groups * outputs));
    }
    // Without a window the unit can hold either operand, but then the results come out transposed.
    let turning = match [rows as usize, outputs as usize] {
        [1, _] | [_, 1] => 0.0,
        lengths => results * transposition(sums, lengths) + start,
    };
    let matrix = passes([outputs, rows, 0.0]).min(passes([rows, outputs, 0.0]) + turning);
    (matrix + clearing).min(dot_products(lanes(dtype), results))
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
