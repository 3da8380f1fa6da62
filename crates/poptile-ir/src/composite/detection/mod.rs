//! The ops of object detectors. A box is `[left, top, right, bottom]`.

mod suppression;

composites! {
    /// The ops of object detectors.
    Detection:

    /// `(boxes[..., n, 4], scores[..., n], valid[..., n], threshold[])`: the positions by falling
    /// score, as `ArgSort` gives them, and whether each place of that order is kept. A box is kept
    /// unless its intersection over union with an earlier kept box is above the threshold. One that
    /// is not valid counts with the least score, is not kept, and may hold anything.
    NonMaxSuppression, 4..=4, Own => suppression::suppress;
}
