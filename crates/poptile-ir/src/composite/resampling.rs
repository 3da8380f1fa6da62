//! Resizing and sampling between elements.

composites! {
    /// Resizing and sampling between elements.
    Resampling:
}
