//! How a graph tells the host where the padding of its outputs starts.
//!
//! The length of each counted axis is a further output, with a name of a fixed form. So it passes
//! through every stage and format as any output does.

use std::fmt;

use poptile_graph::{Location, Result};

use super::padded::{Count, Padded, overlay};
use crate::{Builder, Graph};

const PREFIX: &str = "poptile.count.";

/// What an output is the length of. It displays as the output's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CountOutput {
    /// The position of the padded output.
    pub output: usize,
    /// Its axis.
    pub axis: usize,
}

impl CountOutput {
    /// What the output of this name counts, if it is such a one.
    pub fn named(name: &str) -> Option<CountOutput> {
        let (output, axis) = name.strip_prefix(PREFIX)?.split_once('.')?;
        Some(CountOutput { output: output.parse().ok()?, axis: axis.parse().ok()? })
    }
}

impl fmt::Display for CountOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}.{}", self.output, self.axis)
    }
}

/// Makes `outputs` those of `graph`, with zeros for their padding, and adds their lengths.
pub fn add_counts(
    graph: &mut Graph,
    outputs: Vec<(Option<String>, Padded)>,
    counts: &[Count],
) -> Result<()> {
    let mut added = Vec::new();
    for (output, (name, x)) in outputs.into_iter().enumerate() {
        let (b, mut lengths) = (&mut Builder::new(graph, Location::default()), Vec::new());
        for axis in x.axes() {
            let length = x.sizes[axis].build(b, counts)?;
            lengths.push((axis, length));
            added.push((CountOutput { output, axis }, length));
        }
        let mut value = x.value;
        if x.is_counted() {
            let zeros = b.zeros_like(value)?;
            value = overlay(b, zeros, value, &lengths)?;
        }
        graph.add_output(name, value);
    }
    added.into_iter().for_each(|(what, length)| graph.add_output(Some(what.to_string()), length));
    Ok(())
}
