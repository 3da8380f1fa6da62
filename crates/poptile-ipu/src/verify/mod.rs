//! The tile verifier. It works on boxes of tiles, addresses and steps, never on elements.
//!
//! The simulator takes only a [`Verified`] program, and its memory safety rests on these checks.

mod memory;
mod steps;

use std::ops::Deref;

use poptile_graph::{Monitor, Result};

use crate::Program;

/// A program that has passed [`verify`], and cannot be changed.
#[derive(Debug)]
pub struct Verified(Program);

impl Deref for Verified {
    type Target = Program;

    fn deref(&self) -> &Program {
        &self.0
    }
}

/// Checks that every variable lies on the chip, that none is read before it is written, that each
/// vertex finds its operands on its own tile, and that no two live variables overlap.
///
/// An exchange must bring as many elements as its variable has, but is not checked for bringing one
/// twice in place of another. Strict mode shows that.
pub fn verify(program: Program, monitor: &Monitor) -> Result<Verified> {
    program.target.check()?;
    memory::check_variables(&program)?;
    steps::check(&program)?;
    memory::check_overlaps(&program, monitor)?;
    Ok(Verified(program))
}
