//! Sorting and selecting by rank.

composites! {
    /// Sorting and selecting by rank.
    Ordering:
}
