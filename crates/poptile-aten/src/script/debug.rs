//! Source lines, from the `.debug_pkl` entry beside each file of code.
//!
//! The pickle is `(format, strings, ranges)`. A range is `(offset, (source, start, end), tag)` and
//! covers the code up to the next one. A source is `(pieces of text, file, line)`, as indices into
//! the strings. The tracer's text is a stack trace, innermost frame first. That of scripted code is
//! the function's Python, which starts at that line, and `start` is a position in it.

use std::collections::HashMap;
use std::sync::Arc;

use crate::archive::{Pickle, Pickled};
use crate::source::{Frame, is_decorated, path_within_torch, user_line};

/// The source line of each stretch of one file of code.
#[derive(Default)]
pub(super) struct SourceMap {
    /// Sorted by the offset at which each starts.
    stretches: Vec<(usize, Origin)>,
}

/// The Python that a stretch comes from.
#[derive(Clone, Default)]
pub(super) struct Origin {
    /// `file.py:line`, or nothing.
    pub line: Arc<str>,
    /// Whether a decorator had set the grad mode.
    pub has_lost_grad_mode: bool,
    /// Whether it is PyTorch's own scripted code, whose caller's line tells more.
    pub is_library: bool,
}

impl SourceMap {
    /// The map, unless the pickle is in another format. A model compiles without one.
    pub fn read(pickle: &Pickle) -> Option<SourceMap> {
        let strings = pickle.root().item(1)?;
        let mut sources = HashMap::new();
        let mut stretches = Vec::new();
        for range in pickle.root().item(2)?.items()? {
            let (source, start) = (range.item(1)?.item(0)?, range.item(1)?.item(1)?.size()?);
            let source =
                sources.entry(source.id()).or_insert_with(|| Source::read(source, strings));
            let origin = source.as_ref().map(|source| source.at(start));
            stretches.push((range.item(0)?.size()?, origin.unwrap_or_default()));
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

enum Source<'a> {
    Traced(Origin),
    Scripted {
        path: &'a str,
        first_line: usize,
        /// Where each piece of the text ends. A piece is a line.
        ends: Vec<usize>,
    },
}

impl<'a> Source<'a> {
    fn read(source: Pickled, strings: Pickled<'a>) -> Option<Source<'a>> {
        let string = |index: Pickled| strings.item(index.size()?)?.string();
        let pieces: Vec<_> = source.item(0)?.items()?.into_iter().filter_map(string).collect();
        if pieces.iter().find(|piece| !piece.is_empty()).and_then(|first| frame(first)).is_some() {
            let frames = pieces.iter().filter_map(|piece| frame(piece));
            let has_lost_grad_mode = is_decorated(frames.clone());
            let line = user_line(frames)?.into();
            return Some(Source::Traced(Origin { line, has_lost_grad_mode, is_library: false }));
        }
        let path = string(source.item(1)?).filter(|path| !path.is_empty())?;
        let ends = pieces.iter().scan(0, |end, piece| {
            *end += piece.len();
            Some(*end)
        });
        Some(Source::Scripted { path, first_line: source.item(2)?.size()?, ends: ends.collect() })
    }

    fn at(&self, start: usize) -> Origin {
        match self {
            Source::Traced(origin) => origin.clone(),
            Source::Scripted { path, first_line, ends } => {
                let number = (first_line + ends.partition_point(|&end| end <= start)).to_string();
                let line = user_line([(*path, &*number)].into_iter()).unwrap_or_default().into();
                let is_library = path_within_torch(path).is_some();
                Origin { line, has_lost_grad_mode: false, is_library }
            }
        }
    }
}

/// Reads `path(line): function`.
fn frame(text: &str) -> Option<Frame<'_>> {
    let (path, line) = text.rsplit_once("): ")?.0.rsplit_once('(')?;
    line.parse::<u32>().is_ok().then_some((path, line))
}
