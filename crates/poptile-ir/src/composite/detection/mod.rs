//! The ops of object detectors. A box is `[left, top, right, bottom]`.

mod deformable;
mod roi;
mod roi_align;
mod roi_pool;
mod suppression;

use poptile_graph::Scalar;

use crate::Pads;

composites! {
    /// The ops of object detectors.
    Detection:

    /// `(boxes[..., n, 4], scores[..., n], valid[..., n], threshold[])`: the positions by falling
    /// score, as `ArgSort` gives them, and whether each place of that order is kept. A box is kept
    /// unless its intersection over union with an earlier kept box is above the threshold. One that
    /// is not valid counts with the least score, is not kept, and may hold anything.
    NonMaxSuppression, 4..=4, Own => suppression::suppress;
    /// `(x[n, c, h, w], boxes[k, 4], images[k])`, giving `[k, c, bins...]`. Each box, times `scale`, is
    /// a region of its image, whose bins get the mean of `samples` by `samples` interpolated points.
    /// With 0, a bin has as many as it is wide, rounded up. If `aligned`, elements lie at the halves;
    /// else they lie at the integers, and a region is at least 1 wide. With `greatest`, a bin gets
    /// the greatest term of its interpolations, as in ONNX. The boxes get no gradient.
    RoiAlign { bins: Vec<usize>, scale: Scalar, samples: usize, aligned: bool, greatest: bool },
        3..=3, Float => roi_align::align;
    /// The same operands give each bin's greatest element, and its `i32` place in its image. A region
    /// is rounded to whole elements. An empty bin gives 0, and one with nothing above the least
    /// finite `f32` gives that. The place is then -1.
    RoiPool { bins: Vec<usize>, scale: Scalar }, 3..=3, Float => roi_pool::pool;
    /// `(x, filters, bias, offsets[n, offset_groups · taps · axes, positions...], [mask])`: a `Conv`
    /// whose taps are moved by the offsets, interpolated by lines, and multiplied by
    /// `mask[n, offset_groups · taps, positions...]`. Each offset group is a range of the channels.
    DeformConv { strides: Vec<usize>, dilations: Vec<usize>, pads: Pads, groups: usize, offset_groups: usize },
        4..=5, Own => deformable::convolve;
}
