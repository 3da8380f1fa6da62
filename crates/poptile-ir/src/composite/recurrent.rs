//! Recurrent layers.

composites! {
    /// Recurrent layers.
    Recurrent:
}
