//! Matrix products and convolutions, as one product through tables of offsets.
//!
//! A row is a batch item at one output position, a column is an output channel, and the depth runs
//! over window taps and then input channels. `x[row + depth]` then needs no unfolded copy.

use bytemuck::cast_slice_mut;
use poptile_graph::{DType, Result};

use crate::access::positions;
use crate::arithmetic::Arithmetic;
use crate::depthwise::depthwise;
use crate::exceptions::{Terms, are_in_range, element};
use crate::half_partials::HalfSums;
use crate::lane::{Chunk, Lane, with_lane};
use crate::microkernel::{CHAIN, LANES, Offsets, PANEL, Product, Results};
use crate::one_row::one_row;
use crate::scratch::at_least;
use crate::{Block, FloatUnit, Scratch, Window};

/// Where a product's elements lie.
pub(crate) struct Tables {
    pub groups: usize,
    /// From one group to the next in `x`, `w` and the output.
    pub group_strides: [usize; 3],
    pub columns: usize,
    /// From one column to the next in `w` and the output.
    pub column_strides: [usize; 2],
    /// Offsets in `x` and the output.
    pub rows: Offsets,
    /// Offsets in `x` and `w`.
    pub depth: Offsets,
}

impl Tables {
    pub fn new(window: &Window, extents: &[usize], inputs: &[Block], output: &Block) -> Tables {
        let (x, w, out) = (&inputs[0].strides, &inputs[1].strides, &output.strides);
        let (channels, batch, groups, columns) = (extents[0], extents[1], extents[2], extents[3]);
        let field = 0..window.rank();
        let places =
            field.clone().map(|i| (extents[4 + i], window.strides[i] * x[3 + i], out[4 + i]));
        let taps = field.map(|i| (window.sizes[i], window.dilations[i] * x[3 + i], w[3 + i]));
        Tables {
            groups,
            group_strides: [x[1], w[0], out[2]],
            columns,
            column_strides: [w[1], out[3]],
            rows: offsets([(batch, x[0], out[1])].into_iter().chain(places)),
            depth: offsets(taps.chain([(channels, x[2], w[2])])),
        }
    }

    /// How many elements of `x` and of `w` there are from the first read to the last.
    fn spans(&self) -> [usize; 2] {
        let within = [self.rows.last()[0], (self.columns - 1) * self.column_strides[0]];
        [0, 1].map(|i| {
            (self.groups - 1) * self.group_strides[i] + self.depth.last()[i] + within[i] + 1
        })
    }
}

pub(crate) struct PreparedContract {
    dtype: DType,
    tables: Tables,
    method: Method,
    /// How many elements of `x` and of `w` are first copied as `f32`; none if it is read in place.
    copied: [usize; 2],
    /// How many `f32` the method works in.
    room: usize,
}

/// How `f32` sums are taken. Tables of offsets here are in `x` and a panel.
enum Method {
    /// The microkernel reads `w` as it lies.
    Direct,
    /// The blocks hold one dense row of `x` and of the output, and rows of `w` so far apart.
    OneRow(usize),
    Packed(Offsets),
    Depthwise(Offsets),
    /// The partial sums are `f16`.
    HalfSums(HalfSums),
}

impl PreparedContract {
    pub fn new(window: &Window, extents: &[usize], inputs: &[Block], output: &Block) -> Self {
        let (tables, dtype) = (Tables::new(window, extents, inputs, output), inputs[0].dtype);
        let Tables { groups, group_strides, columns, column_strides, ref rows, ref depth } = tables;
        let (spans, length, pitch) = (tables.spans(), depth.pairs().len(), panel_pitch(columns));
        let mut copied = [if dtype == DType::F32 { 0 } else { spans[0] }, 0];
        // Rows far apart would evict each other from the cache.
        let w_pitch = inputs[1].strides[2];
        let is_panel = column_strides[0] == 1 && w_pitch <= 4 * PANEL;
        // A single row is summed in another order. The strides decide this, since all of a step's
        // boxes share them, even the smaller last ones. So equal rows or columns get equal bits.
        let is_row = column_strides[1] == 1
            && output.strides[4..].iter().chain([&output.strides[1]]).all(|&stride| stride == 0)
            && depth.pairs().iter().enumerate().all(|(k, pair)| *pair == [k, k * w_pitch]);
        let w_copied = if dtype == DType::F32 { 0 } else { spans[1] };
        let (method, room) = if output.dtype == DType::F16 {
            let sums = HalfSums::new(rows, &depth.packed(pitch), [extents[0], columns], dtype);
            let room = length * pitch + sums.room();
            (Method::HalfSums(sums), room)
        } else if columns == 1 && [group_strides[0], group_strides[2]] == [1, 1] && length <= CHAIN
        {
            let pitch = groups.next_multiple_of(LANES);
            if pitch != groups {
                copied[0] = spans[0];
            }
            (Method::Depthwise(depth.packed(pitch)), length * pitch)
        } else if is_panel && is_row {
            copied[1] = w_copied;
            (Method::OneRow(w_pitch), 0)
        } else if is_panel
            && columns.is_multiple_of(LANES)
            && w_copied <= 2 * groups * length * columns
        {
            copied[1] = w_copied;
            (Method::Direct, 0)
        } else {
            (Method::Packed(depth.packed(pitch)), length * pitch)
        };
        Self { dtype, tables, method, copied, room }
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
        let dtype = if matches!(self.method, Method::HalfSums(_)) {
            DType::F16
        } else {
            self.dtype.accumulator()
        };
        let Tables { groups, group_strides, columns, column_strides, ref rows, ref depth } =
            self.tables;
        let [w_stride, out_stride] = column_strides;
        let mut sums = vec![L::zeroed(); columns];
        for group in 0..groups {
            let [x_at, w_at, out_at] = group_strides.map(|stride| group * stride);
            for [x_row, out_row] in rows.pairs() {
                L::load(dtype, output, out_at + out_row, out_stride, &mut sums);
                if are_in_range(dtype, &sums) {
                    continue;
                }
                unit.settle("a product", dtype, &mut sums, &|column| {
                    Terms::NONE.with(depth.pairs().iter().flat_map(|[in_x, in_w]| {
                        let factor = element(self.dtype, x, x_at + x_row + in_x);
                        [factor, element(self.dtype, w, w_at + column * w_stride + in_w)]
                    }))
                })?;
            }
        }
        Ok(())
    }

    fn run_f32(&self, x: &[u8], w: &[u8], output: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let Tables { groups, group_strides, columns: all, column_strides, ref rows, ref depth } =
            self.tables;
        let Scratch { arch, floats: unit, repeats, widened: [x_copy, w_copy], chunks } = scratch;
        let (arch, chunk_count) = (*arch, (4 * self.room).div_ceil(size_of::<Chunk>()));
        let room: &mut [f32] = cast_slice_mut(at_least(chunks, chunk_count));
        let x = x_copy.of(self.dtype, x, self.copied[0], repeats[0]);
        let is_direct = matches!(self.method, Method::Direct | Method::OneRow(_));
        let direct =
            w_copy.of(self.dtype, if is_direct { w } else { &[] }, self.copied[1], repeats[1]);

        let [w_stride, column_stride] = column_strides;
        let starts = (0..groups).map(|group| group_strides.map(|stride| group * stride));
        let panels = starts.clone().flat_map(|[x_at, w_at, out_at]| {
            (0..all).step_by(PANEL).map(move |first| {
                let columns = PANEL.min(all - first);
                ([x_at, w_at + first * w_stride, out_at + first * column_stride], columns)
            })
        });
        let multiply = |[x, w]: [&[f32]; 2], output: &mut [u8], at: usize, depth, columns| {
            let output = Results::new(&mut cast_slice_mut(output)[at..]);
            Product { x, w, output, rows, depth, columns, column_stride, ahead: &[] }.run(arch);
        };
        match &self.method {
            Method::Direct => {
                for [x_at, w_at, out_at] in starts {
                    multiply([&x[x_at..], &direct[w_at..]], output, out_at, depth, all);
                }
            }
            Method::OneRow(pitch) => {
                for [x_at, w_at, out_at] in starts {
                    let results = &mut cast_slice_mut(output)[out_at..][..all];
                    let row = &x[x_at..][..depth.pairs().len()];
                    one_row(arch, row, &direct[w_at..], *pitch, results);
                }
            }
            Method::Packed(depth) => {
                for ([x_at, w_at, out_at], columns) in panels {
                    self.pack(w, w_at, w_stride, columns, panel_pitch(all), room);
                    multiply([&x[x_at..], room], output, out_at, depth, columns);
                }
            }
            Method::Depthwise(taps) => {
                self.pack(w, 0, group_strides[1], groups, groups.next_multiple_of(LANES), room);
                depthwise(arch, [x, room], cast_slice_mut(output), [rows, taps], groups);
            }
            Method::HalfSums(half_sums) => {
                let (sums, panel) = room.split_at_mut(half_sums.room());
                for ([x_at, w_at, out_at], columns) in panels {
                    self.pack(w, w_at, w_stride, columns, panel_pitch(all), panel);
                    let results = half_sums.run(arch, [&x[x_at..], panel], columns, sums, unit)?;
                    for (row, [_, at]) in results.zip(rows.pairs()) {
                        f32::store(DType::F16, output, out_at + at, column_stride, row);
                    }
                }
            }
        }
        Ok(())
    }

    /// Fills rows of `pitch` in `panel` with `count` elements of `w`, `stride` apart from `first`.
    fn pack(
        &self,
        w: &[u8],
        first: usize,
        stride: usize,
        count: usize,
        pitch: usize,
        panel: &mut [f32],
    ) {
        let depth = self.tables.depth.pairs();
        if count < pitch {
            panel[..depth.len() * pitch].fill(0.0);
        }
        for ([_, at], row) in depth.iter().zip(panel.chunks_exact_mut(pitch)) {
            f32::load(self.dtype, w, first + at, stride, &mut row[..count]);
        }
    }

    /// For `f64` and the integers, which are rare enough to leave to the compiler's vectoriser.
    fn run_plain<L: Arithmetic>(&self, x: &[u8], w: &[u8], output: &mut [u8]) {
        let Tables { groups, group_strides, columns, column_strides, ref rows, ref depth } =
            self.tables;
        let [w_stride, out_stride] = column_strides;
        let mut x_lanes = vec![L::zeroed(); self.tables.spans()[0]];
        L::load(self.dtype, x, 0, 1, &mut x_lanes);
        let mut panel = vec![L::zeroed(); depth.pairs().len() * columns];
        let mut sums = vec![L::zeroed(); columns];
        for group in 0..groups {
            let [x_at, w_at, out_at] = group_strides.map(|stride| group * stride);
            for (row, [_, at]) in panel.chunks_mut(columns).zip(depth.pairs()) {
                L::load(self.dtype, w, w_at + at, w_stride, row);
            }
            for [x_row, out_row] in rows.pairs() {
                sums.fill(L::zeroed());
                for (weights, [at, _]) in panel.chunks(columns).zip(depth.pairs()) {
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
    PANEL.min(columns.next_multiple_of(LANES))
}

/// The positions, in two blocks at once, of a box of `(size, stride, other stride)` axes.
fn offsets(axes: impl Iterator<Item = (usize, usize, usize)> + Clone) -> Offsets {
    let first = positions(axes.clone().map(|(size, stride, _)| (size, stride)));
    let second = positions(axes.map(|(size, _, stride)| (size, stride)));
    Offsets::new(first.into_iter().zip(second).map(Into::into))
}

#[cfg(test)]
mod tests {
    use bytemuck::cast_slice;
    use pulp::Arch;

    use super::*;

    fn ramp(length: usize) -> Vec<f32> {
        (0..length).map(|i| (i as f32 * 0.37).sin()).collect()
    }

    /// The product, which must have the same bits on every instruction set.
    fn product(extents: [usize; 4], strides: [&[usize]; 3], x: &[f32], w: &[f32]) -> Vec<f32> {
        let [a, b, out] =
            strides.map(|strides| Block { dtype: DType::F32, strides: strides.to_vec() });
        let kernel = PreparedContract::new(&Window::default(), &extents, &[a, b], &out);
        let on = |arch| {
            let mut results = vec![f32::NAN; extents[1..].iter().product()];
            let scratch = &mut Scratch::with_arch(arch);
            kernel
                .run(cast_slice(x), cast_slice(w), cast_slice_mut(&mut results), scratch)
                .unwrap();
            results
        };
        let results = on(Arch::new());
        assert_eq!(results, on(Arch::Scalar), "{extents:?}");
        #[cfg(target_arch = "x86_64")]
        if let Some(narrow) = pulp::x86::V3::try_new() {
            assert_eq!(results, on(Arch::V3(narrow)), "{extents:?}");
        }
        results
    }

    #[test]
    fn every_size_of_product_is_right_and_the_same_on_every_instruction_set() {
        let sizes = (1..20).flat_map(|m| [1, 7, 8, 16, 24, 32, 40, 48, 64, 81].map(|n| (m, n)));
        for (m, n, k) in sizes.flat_map(|(m, n)| [5, 131].map(|k| (m, n, k))).chain([(1, 16, 603)])
        {
            let (x, w) = (ramp(m * k), ramp(k * n));
            // A block has no stride on an axis of size 1.
            let output = [0, if m == 1 { 0 } else { n }, 0, 1];
            let results = product([k, m, 1, n], [&[k, 0, 1], &[0, 1, n], &output], &x, &w);
            for (i, result) in results.into_iter().enumerate() {
                let term = |c: usize| f64::from(x[i / n * k + c]) * f64::from(w[c * n + i % n]);
                let exact: f64 = (0..k).map(term).sum();
                assert!((f64::from(result) - exact).abs() < 2e-7 * k as f64, "{m}x{n}x{k}");
            }
        }
    }

    #[test]
    fn groups_of_one_channel_are_products_of_elements() {
        for (m, groups) in (1..10).flat_map(|m| (2..20).map(move |groups| (m, groups))) {
            let (x, w) = (ramp(m * groups), ramp(groups));
            let strides: [&[usize]; 3] = [&[groups, 1, 0], &[1, 0, 0], &[0, groups, 1, 0]];
            let expected: Vec<_> = x.iter().zip(w.iter().cycle()).map(|(x, w)| x * w).collect();
            assert_eq!(product([1, m, groups, 1], strides, &x, &w), expected);
        }
    }
}
