//! An `f32` product of whole tensors, on all threads.
//!
//! Unlike a tile's share, it is large enough to repay packing: `w` is laid out once in panels of
//! columns, each of which the microkernel then reads in one run.

use bytemuck::{cast_slice, cast_slice_mut};
use poptile_graph::DType;
use pulp::Arch;
use rayon::prelude::*;

use crate::contract::Tables;
use crate::microkernel::{self, LANES, Offsets, Product, Results};
use crate::{Block, Kernel};

/// About how many rows take their turns with one panel. Their part of `x` should stay in the cache.
const ROWS: usize = 144;

/// The fewest multiply-adds that are worth a thread.
const THREAD_WORK: usize = 1 << 18;

/// A [`Kernel::Contract`] that raises no traps. Its bits do not depend on the threads.
pub struct WholeProduct {
    tables: Tables,
    arch: Arch,
    /// The columns of a panel.
    width: usize,
    /// Offsets in `x` and a panel.
    depth: Offsets,
    bands: Vec<Offsets>,
}

impl WholeProduct {
    /// It is `None` for other kernels and dtypes, for an output with gaps, and where most of each panel would be padding.
    pub fn new(kernel: &Kernel, extents: &[usize], inputs: &[Block], out: &Block) -> Option<Self> {
        let Kernel::Contract(window, _) = kernel else { return None };
        if inputs[0].dtype != DType::F32 || extents[3] < LANES / 2 {
            return None;
        }
        // Threads rely on each result having a place of its own.
        let mut axes: Vec<_> = out.strides.iter().zip(extents).skip(1).collect();
        axes.retain(|&(_, &size)| size > 1);
        axes.sort_unstable();
        axes.iter().try_fold(1, |span, &(&stride, size)| (stride == span).then(|| span * size))?;
        let (tables, arch) = (Tables::new(window, extents, inputs, out), Arch::new());
        let width = microkernel::widest(arch).min(tables.columns.next_multiple_of(LANES));
        let rows = tables.rows.pairs();
        let height = rows.len().div_ceil((rows.len() / ROWS).max(1));
        let bands = rows.chunks(height).map(|band| Offsets::new(band.iter().copied())).collect();
        Some(WholeProduct { depth: tables.depth.packed(width), tables, arch, width, bands })
    }

    /// The size of what [`WholeProduct::pack`] writes.
    pub fn packed_bytes(&self) -> usize {
        self.tables.groups * self.panels() * self.panel_length() * size_of::<f32>()
    }

    fn panels(&self) -> usize {
        self.tables.columns.div_ceil(self.width)
    }

    fn panel_length(&self) -> usize {
        self.depth.pairs().len() * self.width
    }

    /// The first column of a panel, and how many it has.
    fn columns(&self, panel: usize) -> (usize, usize) {
        (panel * self.width, self.width.min(self.tables.columns - panel * self.width))
    }

    /// Lays out `w`. The result depends on `w` and its strides alone.
    pub fn pack(&self, w: &[u8], packed: &mut [u8]) {
        let (Tables { group_strides, column_strides: [stride, _], depth, .. }, w) =
            (&self.tables, cast_slice::<_, f32>(w));
        let pack = |(number, panel): (usize, &mut [f32])| {
            let (first, columns) = self.columns(number % self.panels());
            let w = &w[number / self.panels() * group_strides[1] + first * stride..];
            for (row, [_, at]) in panel.chunks_exact_mut(self.width).zip(depth.pairs()) {
                let (row, padding) = row.split_at_mut(columns);
                match stride {
                    1 => row.copy_from_slice(&w[*at..][..columns]),
                    _ => row.iter_mut().enumerate().for_each(|(i, to)| *to = w[at + i * stride]),
                }
                padding.fill(0.0);
            }
        };
        let (packed, length) = (cast_slice_mut::<_, f32>(packed), self.panel_length());
        match (THREAD_WORK / 16).div_ceil(length) {
            least if packed.len() < 2 * least * length => {
                packed.chunks_exact_mut(length).enumerate().for_each(pack);
            }
            least => {
                packed.par_chunks_exact_mut(length).with_min_len(least).enumerate().for_each(pack)
            }
        }
    }

    /// Multiplies `x` by what [`WholeProduct::pack`] has written.
    pub fn run(&self, x: &[u8], packed: &[u8], output: &mut [u8]) {
        let Tables { groups, group_strides, column_strides: [_, stride], .. } = self.tables;
        let (x, packed): (&[f32], &[f32]) = (cast_slice(x), cast_slice(packed));
        let (results, length) = (Results::new(cast_slice_mut(output)), self.panel_length());
        let (bands, panels) = (self.bands.len(), self.panels());
        let piece = |number: usize| {
            let (group, band, panel) =
                (number / panels / bands, number / panels % bands, number % panels);
            let (first, columns) = self.columns(panel);
            let (w, later) = packed[(group * panels + panel) * length..].split_at(length);
            let rows = &self.bands[band];
            // Few rows read `w` in one run, which the host foresees by itself.
            let ahead = if rows.pairs().len() > LANES { later.len().min(length) } else { 0 };
            #[allow(unsafe_code, reason = "a piece's results are not one range")]
            // SAFETY: each piece has its own group, rows and columns, and an output has one element
            // for each of those.
            let output = unsafe { results.share(group * group_strides[2] + first * stride) };
            let (x, depth, ahead) = (&x[group * group_strides[0]..], &self.depth, &later[..ahead]);
            Product { x, w, output, rows, depth, columns, column_stride: stride, ahead }
                .run(self.arch);
        };
        let pieces = groups * bands * panels;
        match THREAD_WORK.div_ceil(length * self.bands[0].pairs().len().max(LANES)) {
            least if pieces < 2 * least => (0..pieces).for_each(piece),
            least => (0..pieces).into_par_iter().with_min_len(least).for_each(piece),
        }
    }
}
