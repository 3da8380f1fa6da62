//! Convolutions and their gradients. A bias is added before the result is rounded.

mod patches;
pub(super) mod taps;
mod transposed;
mod weight_gradient;

use poptile_graph::{Result, ValueId};

use super::per_channel;
use super::product::finish;
use crate::{Builder, CoreOp, Pads};

composites! {
    /// A convolution.
    Convolution:

    /// `(x[n, c, field...], filters[o, c/groups, window...], [bias[o]])`
    Conv { strides: Vec<usize>, dilations: Vec<usize>, pads: Pads, groups: usize },
        2..=3, Own => conv;
    /// `(y[n, o, positions...], filters[o, c/groups, window...], [bias[c]])`, giving
    /// `[n, c, field...]`: the gradient for `x` of the `Conv` with these attributes. The padded field
    /// must have room for a window at each position, and may have more.
    ConvTranspose { strides: Vec<usize>, dilations: Vec<usize>, pads: Pads, groups: usize, field: Vec<usize> },
        2..=3, Own => transposed::conv_transpose;
    /// `(x[n, c, field...], y[n, o, positions...])`, giving `[o, c/groups, window...]`: the gradient
    /// for the filters of the `Conv` with these attributes. The field may likewise have room to spare.
    ConvWeightGradient { strides: Vec<usize>, dilations: Vec<usize>, pads: Pads, groups: usize, window: Vec<usize> },
        2..=2, Own => weight_gradient::conv_weight_gradient;
    /// `x[n, c, field...]` to `[n, c · taps, positions]`: each window as a column.
    Im2Col { window: Vec<usize>, strides: Vec<usize>, dilations: Vec<usize>, pads: Pads },
        1..=1, Own => patches::to_columns;
    /// The transpose of `Im2Col`: each column is added to its window of `[n, c, field...]`.
    Col2Im { window: Vec<usize>, strides: Vec<usize>, dilations: Vec<usize>, pads: Pads, field: Vec<usize> },
        1..=1, Widened => patches::from_columns;
}

fn conv(
    b: &mut Builder,
    x: &[ValueId],
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Pads,
    groups: usize,
) -> Result<ValueId> {
    let sums = b.op(CoreOp::Convolve { strides, dilations, pads, groups }, &x[..2])?;
    with_bias(b, sums, x)
}

/// Adds the third operand, if there is one, to each channel, and rounds.
fn with_bias(b: &mut Builder, sums: ValueId, operands: &[ValueId]) -> Result<ValueId> {
    let bias = operands.get(2).map(|&bias| per_channel(b, bias, sums)).transpose()?;
    finish(b, sums, bias, operands[0])
}
