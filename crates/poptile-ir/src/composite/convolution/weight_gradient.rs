//! The gradient for a convolution's filters, as matrix products.
//!
//! As a convolution it would have a window as large as the field, which no tile can share with
//! another. As a product it sums over one axis of `batch · positions`, which can be cut anywhere.

use poptile_graph::{Result, ValueId, ensure};

use super::patches::patches;
use super::taps::{Sliding, concat};
use crate::{Builder, CoreOp, Pads, Window};

/// Taps share a product as long as their copies of `x` have no more elements than this.
const MAX_STACKED: usize = 1 << 23;

/// The most products that the taps are spread over.
const MAX_PRODUCTS: usize = 64;

pub(super) fn conv_weight_gradient(
    b: &mut Builder,
    x: &[ValueId],
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Pads,
    groups: usize,
    sizes: Vec<usize>,
) -> Result<ValueId> {
    let (input, output) = (b.ty(x[0]).clone(), b.ty(x[1]).clone());
    let suits = input.rank() >= 2
        && input.rank() == output.rank()
        && input.shape[0] == output.shape[0]
        && groups > 0
        && [&input, &output].iter().all(|ty| ty.shape[1].is_multiple_of(groups));
    ensure!(suits, "no convolution in {groups} groups makes {output} of {input}");
    let window = Window { sizes, strides, dilations };
    let axes = Sliding::each(&window, &pads, &input.shape[2..], &output.shape[2..])?;

    let padded = b.pad(x[0], pads, 0)?;
    let summed = output.shape[0] * output.shape[2..].iter().product::<usize>();
    let rows = b.swap_axes(x[1], 0, 1)?;
    let rows = b.reshape(rows, &[groups, output.shape[1] / groups, summed])?;
    let sums = for_taps(b, padded, rows, &axes, &vec![0; axes.len()], MAX_PRODUCTS)?;
    b.cast(sums, input.dtype)
}

/// The gradient for a box of taps that begins at `starts`, in at most `products` products.
fn for_taps(
    b: &mut Builder,
    x: ValueId,
    rows: ValueId,
    axes: &[Sliding],
    starts: &[usize],
    products: usize,
) -> Result<ValueId> {
    let per_tap = b.size(x, 1)?.saturating_mul(b.size(rows, 2)?);
    let stacked = axes.iter().fold(per_tap, |count, axis| count.saturating_mul(axis.taps));
    let needed = stacked.div_ceil(MAX_STACKED).min(products);
    let Some(i) = axes.iter().position(|axis| axis.taps > 1).filter(|_| needed > 1) else {
        return product(b, x, rows, axes, starts);
    };
    let Sliding { taps, dilation, .. } = axes[i];
    let each = taps.div_ceil(needed);
    let mut parts = Vec::new();
    for first in (0..taps).step_by(each) {
        let (mut axes, mut starts) = (axes.to_vec(), starts.to_vec());
        axes[i].taps = each.min(taps - first);
        starts[i] += first * dilation;
        parts.push(for_taps(b, x, rows, &axes, &starts, products / taps.div_ceil(each))?);
    }
    concat(b, &parts, 2 + i)
}

fn product(
    b: &mut Builder,
    x: ValueId,
    rows: ValueId,
    axes: &[Sliding],
    starts: &[usize],
) -> Result<ValueId> {
    let (groups, outputs, summed) = (b.size(rows, 0)?, b.size(rows, 1)?, b.size(rows, 2)?);
    let (channels, rank) = (b.size(x, 1)? / groups, axes.len());
    let taps: Vec<_> = axes.iter().map(|axis| axis.taps).collect();

    let stack = patches(b, x, axes, starts)?;
    let stack = b.regroup(stack, 1..2, &[groups, channels])?;
    let order = [1, 0].into_iter().chain(3 + rank..3 + 2 * rank).chain(2..3 + rank);
    let stack = b.transpose(stack, &order.collect::<Vec<_>>())?;
    let stack = b.reshape(stack, &[groups, summed, channels * taps.iter().product::<usize>()])?;
    let sums = b.op(CoreOp::Dot, &[rows, stack])?;
    b.reshape(sums, &[&[groups * outputs, channels], &taps[..]].concat())
}
