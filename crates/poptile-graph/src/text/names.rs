//! Names in stage text.

use std::collections::HashMap;
use std::fmt::{self, Write};

/// Hands out distinct names. A repeated stem gets a counter of its own, so adding a layer to a
/// model renames nothing in other layers.
#[derive(Default)]
pub struct Namer {
    /// Every name given out, with the last suffix tried on it.
    taken: HashMap<String, usize>,
}

impl Namer {
    /// `stem` if it is free, or else the first free one of `stem_1`, `stem_2`, ...
    pub fn fresh(&mut self, stem: &str) -> String {
        let mut name = stem.to_owned();
        while self.taken.contains_key(&name) {
            let count = self.taken.entry(stem.to_owned()).or_default();
            *count += 1;
            name = format!("{stem}_{count}");
        }
        self.taken.insert(name.clone(), 0);
        name
    }
}

pub(super) fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '.'
}

/// Displays a name, in quotes if it would not read back as one word.
pub struct Name<'a>(pub &'a str);

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.0.is_empty() && self.0.chars().all(is_word_char) {
            f.write_str(self.0)
        } else {
            Quoted(self.0).fmt(f)
        }
    }
}

/// Displays a string literal.
pub(super) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for c in self.0.chars() {
            match c {
                '"' | '\\' => write!(f, "\\{c}")?,
                _ if c.is_control() => write!(f, "{}", c.escape_unicode())?,
                _ => f.write_char(c)?,
            }
        }
        f.write_char('"')
    }
}
