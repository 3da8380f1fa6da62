//! Padding with the operand's own elements.

composites! {
    /// Padding with the operand's own elements.
    Padding:
}
