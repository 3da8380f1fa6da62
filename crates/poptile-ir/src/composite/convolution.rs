//! Convolutions. A bias is added before the result is rounded.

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
    let bias = x.get(2).map(|&bias| per_channel(b, bias, sums)).transpose()?;
    finish(b, sums, bias, x[0])
}
