//! Matrix products and convolutions, as one product through tables of offsets.
//!
//! A row is a batch item at one output position, a column is an output channel, and the depth runs
//! over window taps and then input channels. `x[row + depth]` then needs no unfolded copy. Each
//! result is summed in depth order, whatever the strides.

use bytemuck::{cast_slice, cast_slice_mut};
use poptile_graph::{DType, Result};

use crate::access::positions;
use crate::arithmetic::Arithmetic;
use crate::exceptions::{Terms, are_in_range, element};
use crate::half_partials::HalfSums;
use crate::lane::{Chunk, GROUP, Lane, with_lane};
use crate::microkernel::{self, Offsets, PANEL};
use crate::{Block, FloatUnit, Scratch, Window, binary16};

pub(crate) struct ContractPlan {
    dtype: DType,
    groups: usize,
    /// From one group to the next in `x`, `w` and the output.
    group_strides: [usize; 3],
    columns: usize,
    /// From one column to the next in `w` and the output.
    column_strides: [usize; 2],
    /// Offsets in `x` and the output.
    rows: Offsets,
    /// Offsets in `x` and `w`.
    depth: Offsets,
    /// Offsets in `x` and a packed panel, if the microkernel cannot read `w` where it lies.
    packed_depth: Option<Offsets>,
    /// Set if the partial sums are `f16`.
    half_sums: Option<HalfSums>,
}

impl ContractPlan {
    pub fn new(window: &Window, extents: &[usize], inputs: &[Block], output: &Block) -> Self {
        let (x, w, out) = (&inputs[0].strides, &inputs[1].strides, &output.strides);
        let (channels, batch, groups, columns) = (extents[0], extents[1], extents[2], extents[3]);
        let field = 0..window.rank();
        let places =
            field.clone().map(|i| (extents[4 + i], window.strides[i] * x[3 + i], out[4 + i]));
        let taps = field.map(|i| (window.sizes[i], window.dilations[i] * x[3 + i], w[3 + i]));
        let rows = offsets([(batch, x[0], out[1])].into_iter().chain(places));
        let depth = offsets(taps.chain([(channels, x[2], w[2])]));

        let dtype = inputs[0].dtype;
        let is_panel = dtype == DType::F32 && w[1] == 1 && columns.is_multiple_of(GROUP);
        // Rows far apart would evict each other from the cache.
        let packed_depth = (!is_panel || w[2] > 4 * PANEL).then(|| {
            let pitch = panel_pitch(columns);
            Offsets::new(depth.pairs().iter().enumerate().map(|(k, [x, _])| [*x, k * pitch]))
        });
        let (group_strides, column_strides) = ([x[1], w[0], out[2]], [w[1], out[3]]);
        let half_sums = packed_depth.as_ref().filter(|_| output.dtype == DType::F16);
        let half_sums = half_sums.map(|depth| HalfSums::new(&rows, depth, channels, columns));
        Self {
            dtype,
            groups,
            group_strides,
            columns,
            column_strides,
            rows,
            depth,
            packed_depth,
            half_sums,
        }
    }

    pub fn run(&self, x: &[u8], w: &[u8], output: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        if self.dtype.accumulator() == DType::F32 {
            self.run_f32(x, w, output, scratch)?;
        } else {
            with_lane!(self.dtype, L => self.run_plain::<L>(x, w, output));
        }
        match self.dtype {
            _ if !scratch.floats.control.traps || !self.dtype.is_float() => Ok(()),
            DType::F64 => self.find_traps::<f64>([x, w, output], &mut scratch.floats),
            _ => self.find_traps::<f32>([x, w, output], &mut scratch.floats),
        }
    }

    /// Fails if a result is not finite for a reason of this product's own.
    fn find_traps<L: Lane>(&self, [x, w, output]: [&[u8]; 3], unit: &mut FloatUnit) -> Result<()> {
        let dtype = if self.half_sums.is_some() { DType::F16 } else { self.dtype.accumulator() };
        let [w_stride, out_stride] = self.column_strides;
        let mut sums = vec![L::zeroed(); self.columns];
        for group in 0..self.groups {
            let [x_at, w_at, out_at] = self.group_strides.map(|stride| group * stride);
            for [x_row, out_row] in self.rows.pairs() {
                L::load(dtype, output, out_at + out_row, out_stride, &mut sums);
                if are_in_range(dtype, &sums) {
                    continue;
                }
                unit.settle("a product", dtype, &mut sums, &|column| {
                    Terms::NONE.with(self.depth.pairs().iter().flat_map(|[in_x, in_w]| {
                        let factor = element(self.dtype, x, x_at + x_row + in_x);
                        [factor, element(self.dtype, w, w_at + column * w_stride + in_w)]
                    }))
                })?;
            }
        }
        Ok(())
    }

    /// How many elements of `x` there are from the first read to the last.
    fn x_span(&self) -> usize {
        (self.groups - 1) * self.group_strides[0] + self.rows.last()[0] + self.depth.last()[0] + 1
    }

    fn run_f32(&self, x: &[u8], w: &[u8], output: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let arch = scratch.arch;
        let pitch = panel_pitch(self.columns);
        let panel_length =
            self.packed_depth.as_ref().map_or(0, |depth| depth.pairs().len() * pitch);
        let widened_length = if self.dtype == DType::F32 { 0 } else { self.x_span() };
        let sums_length = self.half_sums.as_ref().map_or(0, HalfSums::room);
        let bytes = 4 * (panel_length + sums_length + widened_length);
        let (room, unit) = scratch.parts(bytes.div_ceil(size_of::<Chunk>()));
        let (panel, rest) = cast_slice_mut::<_, f32>(room).split_at_mut(panel_length);
        let (sums, widened) = rest.split_at_mut(sums_length);
        let x: &[f32] = if self.dtype == DType::F32 {
            cast_slice(x)
        } else {
            f32::load(self.dtype, x, 0, 1, &mut widened[..widened_length]);
            widened
        };

        let [w_stride, out_stride] = self.column_strides;
        for group in 0..self.groups {
            let [x_at, w_at, out_at] = self.group_strides.map(|stride| group * stride);
            for first in (0..self.columns).step_by(PANEL) {
                let columns = PANEL.min(self.columns - first);
                let w_at = w_at + first * w_stride;
                let (w, depth) = match &self.packed_depth {
                    None => (&cast_slice(w)[w_at..], &self.depth),
                    Some(packed_depth) => {
                        self.pack(w, w_at, columns, panel);
                        (&*panel, packed_depth)
                    }
                };
                let out_at = out_at + first * out_stride;
                if let Some(half_sums) = &self.half_sums {
                    let rows = half_sums.run(arch, [&x[x_at..], w], columns, sums, unit)?;
                    for (row, [_, at]) in rows.zip(self.rows.pairs()) {
                        f32::store(DType::F16, output, out_at + at, out_stride, row);
                    }
                    continue;
                }
                arch.dispatch(microkernel::Product {
                    x: &x[x_at..],
                    w,
                    output: &mut cast_slice_mut(output)[out_at..],
                    rows: &self.rows,
                    depth,
                    columns,
                    column_stride: out_stride,
                });
            }
        }
        Ok(())
    }

    /// Fills `panel` with `columns` of `w`, from the one at `first`.
    fn pack(&self, w: &[u8], first: usize, columns: usize, panel: &mut [f32]) {
        let (pitch, stride) = (panel_pitch(self.columns), self.column_strides[0]);
        if columns < pitch {
            panel.fill(0.0);
        }
        let starts = self.depth.pairs().iter().map(|[_, at]| first + at);
        let rows = starts.zip(panel.chunks_exact_mut(pitch));
        if self.dtype == DType::F16 && stride == 1 {
            binary16::load_rows(cast_slice(w), columns, rows);
        } else {
            rows.for_each(|(at, row)| f32::load(self.dtype, w, at, stride, &mut row[..columns]));
        }
    }

    /// For `f64` and the integers, which are rare enough to leave to the compiler's vectoriser.
    fn run_plain<L: Arithmetic>(&self, x: &[u8], w: &[u8], output: &mut [u8]) {
        let [w_stride, out_stride] = self.column_strides;
        let mut x_lanes = vec![L::zeroed(); self.x_span()];
        L::load(self.dtype, x, 0, 1, &mut x_lanes);
        let mut panel = vec![L::zeroed(); self.depth.pairs().len() * self.columns];
        let mut sums = vec![L::zeroed(); self.columns];
        for group in 0..self.groups {
            let [x_at, w_at, out_at] = self.group_strides.map(|stride| group * stride);
            for (row, [_, at]) in panel.chunks_mut(self.columns).zip(self.depth.pairs()) {
                L::load(self.dtype, w, w_at + at, w_stride, row);
            }
            for [x_row, out_row] in self.rows.pairs() {
                sums.fill(L::zeroed());
                for (weights, [at, _]) in panel.chunks(self.columns).zip(self.depth.pairs()) {
                    let factor = x_lanes[x_at + x_row + at];
                    sums.iter_mut()
                        .zip(weights)
                        .for_each(|(sum, &w)| *sum = sum.add(factor.mul(w)));
                }
                L::store(self.dtype, output, out_at + out_row, out_stride, &sums);
            }
        }
    }
}

fn panel_pitch(columns: usize) -> usize {
    PANEL.min(columns.next_multiple_of(GROUP))
}

/// The positions, in two blocks at once, of a box of `(size, stride, other stride)` axes.
fn offsets(axes: impl Iterator<Item = (usize, usize, usize)> + Clone) -> Offsets {
    let first = positions(axes.clone().map(|(size, stride, _)| (size, stride)));
    let second = positions(axes.map(|(size, _, stride)| (size, stride)));
    Offsets::new(first.into_iter().zip(second).map(Into::into))
}

#[cfg(test)]
mod tests {
    use pulp::Arch;

    use super::*;

    #[test]
    fn every_size_of_product_is_the_same_chain_of_multiply_adds_on_every_instruction_set() {
        let ramp = |length: usize| (0..length).map(|i| (i as f32 * 0.37).sin()).collect::<Vec<_>>();
        let block = |strides: &[usize]| Block { dtype: DType::F32, strides: strides.to_vec() };
        let mut arches = vec![Arch::new(), Arch::Scalar];
        #[cfg(target_arch = "x86_64")]
        arches.extend(pulp::x86::V3::try_new().map(Arch::V3));
        for (m, n) in (1..20).flat_map(|m| [1, 7, 16, 24, 32, 48, 64, 81].map(|n| (m, n))) {
            let k = 5;
            let (x, w) = (ramp(m * k), ramp(k * n));
            let dot = |i: usize| {
                (0..k).fold(0.0, |sum, c| x[i / n * k + c].mul_add(w[c * n + i % n], sum))
            };
            let expected: Vec<f32> = (0..m * n).map(dot).collect();

            let inputs = [block(&[k, 0, 1]), block(&[0, 1, n])];
            let output = block(&[0, n, 0, 1]);
            let plan = ContractPlan::new(&Window::default(), &[k, m, 1, n], &inputs, &output);
            for &arch in &arches {
                let mut product = vec![f32::NAN; m * n];
                let scratch = &mut Scratch::with_arch(arch);
                plan.run(cast_slice(&x), cast_slice(&w), cast_slice_mut(&mut product), scratch)
                    .unwrap();
                assert_eq!(product, expected, "{m}x{n} on {arch:?}");
            }
        }
    }
}
