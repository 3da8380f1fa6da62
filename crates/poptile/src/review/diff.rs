//! Differences between two texts of a stage.

use std::time::Duration;

use similar::{Algorithm, TextDiff};

/// After this long, a diff may be longer than it need be.
const PATIENCE: Duration = Duration::from_secs(5);

/// The hunks of a unified diff. There are none if the texts are the same.
pub(super) fn unified(before: &str, after: &str) -> String {
    let mut config = TextDiff::configure();
    let diff = config.algorithm(Algorithm::Patience).timeout(PATIENCE).diff_lines(before, after);
    diff.unified_diff().context_radius(2).missing_newline_hint(false).to_string()
}
