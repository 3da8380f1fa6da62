//! Parts of messages: lists, and the name that a misspelt one was meant to be.

use std::fmt::{Display, Write};

/// How alike two names must be, from 0 to 1, for one to be offered in place of the other.
const LEAST_LIKENESS: f64 = 0.5;

/// The end of an error's message, as ``; the nearest is `tiles` ``. It is empty if none is near.
pub fn suggestion<T: AsRef<str>>(name: &str, valid: impl IntoIterator<Item = T>) -> String {
    // Names are cut short, since comparing two takes time in the product of their lengths.
    let key = |name: &str| name.chars().take(200).collect::<String>().to_lowercase();
    let given = key(name);
    let rated = valid
        .into_iter()
        .map(|other| (strsim::normalized_damerau_levenshtein(&given, &key(other.as_ref())), other));
    match rated.reduce(|best, next| if next.0 > best.0 { next } else { best }) {
        Some((likeness, nearest)) if likeness >= LEAST_LIKENESS => {
            format!("; the nearest is `{}`", nearest.as_ref())
        }
        _ => String::new(),
    }
}

/// The items with `separator` between them.
pub fn join<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    let mut text = String::new();
    for (index, item) in items.into_iter().enumerate() {
        let _ = write!(text, "{}{item}", if index == 0 { "" } else { separator });
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_name_is_offered() {
        let keys = ["name", "tiles", "bytes_per_tile"];
        assert_eq!(suggestion("Tlies", keys), "; the nearest is `tiles`");
        assert_eq!(suggestion("bytes-per-tile", keys), "; the nearest is `bytes_per_tile`");
        assert_eq!(suggestion("colour", keys), "");
    }
}
