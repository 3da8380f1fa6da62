//! The parts of complex numbers.

composites! {
    /// The parts of complex numbers.
    Complex:
}
