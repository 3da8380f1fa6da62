//! Loops of a fixed number of rounds, which may go along sequences.

use poptile_graph::{Argument, Arguments, InputKind, Result, TensorType, ValueId, ensure};

use crate::{Builder, Graph, Op};

/// How a `Repeat` runs its body.
///
/// Its operands are carried, fixed and scanned, in that order; its results are carried and stacked.
/// The body takes the operands and returns the results, but has one item of each sequence. What it
/// returns for a carried value is that operand in the next round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Loop {
    /// The number of rounds, which is the size of axis 0 of each sequence.
    pub count: usize,
    /// How many of the last operands are sequences.
    pub scanned: usize,
    /// How many of the last results are sequences.
    pub stacked: usize,
    /// Whether the first round has the last item of each sequence.
    pub reverse: bool,
}

/// A loop's operands, or its body's inputs.
#[derive(Clone, Copy, Debug, Default)]
pub struct LoopInputs<'a> {
    /// They change from round to round.
    pub carried: &'a [ValueId],
    /// They are the same in every round.
    pub fixed: &'a [ValueId],
    /// Each round has the next item of each.
    pub scanned: &'a [ValueId],
}

/// A loop's results, or its body's outputs.
#[derive(Clone, Debug, Default)]
pub struct LoopOutputs {
    /// The values after the round, or after the last.
    pub carried: Vec<ValueId>,
    /// Each round gives one item of each.
    pub stacked: Vec<ValueId>,
}

impl Loop {
    /// A loop without sequences.
    pub fn times(count: usize) -> Loop {
        Loop { count, scanned: 0, stacked: 0, reverse: false }
    }

    /// The position in each sequence that a round has.
    pub fn position(&self, round: usize) -> usize {
        if self.reverse { self.count - 1 - round } else { round }
    }

    /// The type of one item of a sequence.
    pub(crate) fn item(&self, sequence: &TensorType) -> Result<TensorType> {
        let count = self.count;
        ensure!(sequence.shape.first() == Some(&count), "{sequence} does not have {count} items");
        Ok(TensorType::new(sequence.dtype, &sequence.shape[1..]))
    }

    pub(crate) fn attributes(&self) -> Vec<Argument> {
        let counts = [("scanned", self.scanned), ("stacked", self.stacked)];
        let counts = counts.into_iter().filter(|&(_, count)| count > 0);
        let counts = [("count", self.count)].into_iter().chain(counts);
        let reverse = self.reverse.then(|| Argument::named("reverse", true));
        counts.map(|(name, count)| Argument::named(name, count)).chain(reverse).collect()
    }

    pub(crate) fn parse(arguments: &mut Arguments) -> Result<Loop> {
        Ok(Loop {
            count: arguments.take("count")?,
            scanned: arguments.take_optional("scanned")?.unwrap_or(0),
            stacked: arguments.take_optional("stacked")?.unwrap_or(0),
            reverse: arguments.take_optional("reverse")?.unwrap_or(false),
        })
    }
}

impl Builder<'_> {
    /// A `Repeat` of `count` rounds. `body` builds a graph of its own, so it may use no value but
    /// those that it is given.
    pub fn repeat(
        &mut self,
        count: usize,
        reverse: bool,
        operands: LoopInputs,
        body: impl FnOnce(&mut Builder, LoopInputs) -> Result<LoopOutputs>,
    ) -> Result<LoopOutputs> {
        let mut rounds = Loop { scanned: operands.scanned.len(), reverse, ..Loop::times(count) };
        let mut region = Graph::default();
        let mut declare = |stem: &str, values: &[ValueId], are_sequences: bool| {
            let input = |(position, &value): (usize, &ValueId)| {
                let ty = self.ty(value);
                let ty = if are_sequences { rounds.item(ty)? } else { ty.clone() };
                region.add_input(&format!("{stem}{position}"), InputKind::Data, ty)
            };
            values.iter().enumerate().map(input).collect::<Result<Vec<_>>>()
        };
        let carried = &declare("carried", operands.carried, false)?;
        let fixed = &declare("fixed", operands.fixed, false)?;
        let scanned = &declare("item", operands.scanned, true)?;
        let mut inner = Builder::new(&mut region, self.location().clone());
        let outputs = body(&mut inner, LoopInputs { carried, fixed, scanned })?;
        ensure!(outputs.carried.len() == carried.len(), "the body must return each carried value");
        rounds.stacked = outputs.stacked.len();
        for value in outputs.carried.into_iter().chain(outputs.stacked) {
            region.add_output(None, value);
        }
        let all = [operands.carried, operands.fixed, operands.scanned].concat();
        let results = self.node(Op::Repeat(rounds), &all, vec![region])?;
        let (carried, stacked) = results.split_at(carried.len());
        Ok(LoopOutputs { carried: carried.to_vec(), stacked: stacked.to_vec() })
    }
}
