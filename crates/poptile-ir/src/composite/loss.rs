//! Losses.

composites! {
    /// Losses.
    Loss:
}
