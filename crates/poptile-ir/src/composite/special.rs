//! Mathematical functions beyond the scalar ops.

composites! {
    /// Mathematical functions beyond the scalar ops.
    Special:
}
