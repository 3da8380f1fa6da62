//! Source lines, from the `.debug_pkl` entry beside each file of code.
//!
//! The pickle is `(format, strings, ranges)`. A range is `(offset, (source, start, end), tag)` and
//! covers the code up to the next one. A source is `(pieces of text, file, line)`, as indices into
//! the strings. The tracer's text is a stack trace, innermost frame first.

use std::collections::HashMap;
use std::sync::Arc;

use crate::archive::{Pickle, Pickled};
use crate::source::{Frame, is_decorated, user_line};

/// The source line of each stretch of one file of code.
#[derive(Default)]
pub(super) struct SourceMap {
    /// Sorted by the offset at which each starts.
    stretches: Vec<(usize, Origin)>,
}

/// The Python that a stretch was traced from.
#[derive(Clone, Default)]
pub(super) struct Origin {
    /// `file.py:line`, or nothing.
    pub line: Arc<str>,
    /// Whether a decorator had set the grad mode.
    pub has_lost_grad_mode: bool,
}

impl SourceMap {
    /// The map, unless the pickle is in another format. A model compiles without one.
    pub fn read(pickle: &Pickle) -> Option<SourceMap> {
        let strings = pickle.root().item(1)?;
        let mut lines: HashMap<usize, Origin> = HashMap::new();
        let mut stretches = Vec::new();
        for range in pickle.root().item(2)?.items()? {
            let source = range.item(1)?.item(0)?;
            let line = lines
                .entry(source.id())
                .or_insert_with(|| origin(source, strings).unwrap_or_default());
            stretches.push((range.item(0)?.size()?, line.clone()));
        }
        stretches.sort_by_key(|(offset, _)| *offset);
        Some(SourceMap { stretches })
    }

    /// That of the code at `offset`.
    pub fn at(&self, offset: usize) -> Origin {
        let before = &self.stretches[..self.stretches.partition_point(|(at, _)| *at <= offset)];
        before.last().map(|(_, origin)| origin.clone()).unwrap_or_default()
    }
}

fn origin(source: Pickled, strings: Pickled) -> Option<Origin> {
    let pieces = source.item(0)?.items()?.into_iter();
    let frames = pieces.filter_map(|index| frame(strings.item(index.size()?)?.string()?));
    Some(Origin {
        has_lost_grad_mode: is_decorated(frames.clone()),
        line: user_line(frames)?.into(),
    })
}

/// Reads `path(line): function`.
fn frame(text: &str) -> Option<Frame<'_>> {
    let (path, line) = text.rsplit_once("): ")?.0.rsplit_once('(')?;
    line.parse::<u32>().is_ok().then_some((path, line))
}
