//! Norms and distances.

composites! {
    /// Norms and distances.
    Distance:
}
