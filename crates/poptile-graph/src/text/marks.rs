//! Marks that tie a line of stage text to the places that it stems from.
//!
//! They are made of control characters, which stage text always escapes, so no name can pass for
//! one.

use super::Style;
use crate::Location;

const EDGE: char = '\u{1}';
const SEPARATOR: char = '\u{2}';

impl Style {
    /// The marks for `locations`, if this style has any.
    pub fn mark<'a>(self, locations: impl IntoIterator<Item = &'a Location>) -> String {
        let mark = |location: &Location| {
            let parts = [location.op(), Some(location.scope()), location.source()];
            let parts =
                parts.map(|part| part.unwrap_or_default().replace(char::is_control, "\u{fffd}"));
            format!("{EDGE}{}{EDGE}", parts.join(&SEPARATOR.to_string()))
        };
        locations.into_iter().filter(|_| self.marks).map(mark).collect()
    }
}

/// A line without its marks, and the distinct places that they give.
pub fn unmarked(line: &str) -> (String, Vec<Location>) {
    let mut locations = Vec::new();
    for mark in line.split(EDGE).skip(1).step_by(2) {
        if let [op, scope, source] = mark.split(SEPARATOR).collect::<Vec<_>>()[..] {
            let location = Location::new(scope, source).within(op);
            if mark.len() > 2 && !locations.contains(&location) {
                locations.push(location);
            }
        }
    }
    (line.split(EDGE).step_by(2).collect(), locations)
}
