//! The numbers of steps, by which lifetimes, profiles and faults refer to them.
//!
//! Steps are numbered from 0 in the order of the program's text. The end of each body takes a
//! number too, like the line with its `}`: a variable that every round needs lives until there.

use std::ops::Range;

use poptile_graph::Location;

use crate::{Step, StepKind};

/// A step with its number.
#[derive(Clone, Copy, Debug)]
pub struct Numbered<'a> {
    /// Its number.
    pub at: usize,
    /// The number of the end of its last body, or `at` if it has no body.
    pub last: usize,
    /// What it does.
    pub kind: &'a StepKind,
    /// The op that it is a part of.
    pub location: &'a Location,
}

impl<'a> Numbered<'a> {
    /// The lists of steps that it holds.
    pub fn bodies(self) -> impl Iterator<Item = Body<'a>> {
        self.kind.bodies().scan(self.at + 1, |next, steps| {
            Some(Body::new(steps, std::mem::replace(next, *next + count(steps) + 1)))
        })
    }
}

/// An iterator over one list of steps. It does not enter their bodies.
#[derive(Clone, Debug)]
pub struct Body<'a> {
    steps: &'a [Step],
    next: usize,
}

impl<'a> Body<'a> {
    pub(crate) fn new(steps: &'a [Step], next: usize) -> Self {
        Body { steps, next }
    }

    /// The numbers of its steps at every depth. The body's end has the number after them.
    pub fn numbers(&self) -> Range<usize> {
        self.next..self.next + count(self.steps)
    }

    pub(crate) fn list(self, all: &mut Vec<Numbered<'a>>) {
        for step in self {
            all.push(step);
            for body in step.bodies() {
                body.list(all);
                all.push(step);
            }
        }
    }
}

impl<'a> Iterator for Body<'a> {
    type Item = Numbered<'a>;

    fn next(&mut self) -> Option<Numbered<'a>> {
        let (Step { kind, location }, at) = (self.steps.split_off_first()?, self.next);
        self.next += width(kind);
        Some(Numbered { at, last: self.next - 1, kind, location })
    }
}

/// How many numbers a step takes, with its bodies.
fn width(kind: &StepKind) -> usize {
    1 + kind.bodies().map(|body| count(body) + 1).sum::<usize>()
}

fn count(steps: &[Step]) -> usize {
    steps.iter().map(|step| width(&step.kind)).sum()
}
