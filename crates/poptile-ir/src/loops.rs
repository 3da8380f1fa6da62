//! Loops: those of a fixed number of rounds, which may go along sequences, and those that end on a
//! value.

use std::ops::Range;

use poptile_graph::{Argument, Arguments, InputKind, Result, TensorType, ValueId, ensure};

use crate::{Builder, Graph, Node, Op};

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
        let region = self.loop_body(&rounds, operands, |b, inputs| {
            let LoopOutputs { carried, stacked } = body(b, inputs)?;
            ensure_all_returned(&carried, inputs)?;
            Ok([carried, stacked].concat())
        })?;
        rounds.stacked = region.outputs().len() - operands.carried.len();
        let all = [operands.carried, operands.fixed, operands.scanned].concat();
        let results = self.node(Op::Repeat(rounds), &all, vec![region])?;
        let (carried, stacked) = results.split_at(operands.carried.len());
        Ok(LoopOutputs { carried: carried.to_vec(), stacked: stacked.to_vec() })
    }

    /// A `While`, which gives the carried values at its end. `body` is as for [`Self::repeat`], but
    /// has no sequences. It returns the next condition and the next carried values.
    pub fn repeat_while(
        &mut self,
        condition: ValueId,
        carried: &[ValueId],
        fixed: &[ValueId],
        body: impl FnOnce(&mut Builder, LoopInputs) -> Result<(ValueId, Vec<ValueId>)>,
    ) -> Result<Vec<ValueId>> {
        let operands = LoopInputs { carried, fixed, scanned: &[] };
        let region = self.loop_body(&Loop::times(0), operands, |b, inputs| {
            let (condition, carried) = body(b, inputs)?;
            ensure_all_returned(&carried, inputs)?;
            Ok([vec![condition], carried].concat())
        })?;
        Ok(self.node(Op::While, &[&[condition], carried, fixed].concat(), vec![region])?.to_vec())
    }

    /// The region that `build` makes. It takes `operands`, with one item of each sequence.
    fn loop_body(
        &self,
        rounds: &Loop,
        operands: LoopInputs,
        build: impl FnOnce(&mut Builder, LoopInputs) -> Result<Vec<ValueId>>,
    ) -> Result<Graph> {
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
        for value in build(&mut inner, LoopInputs { carried, fixed, scanned })? {
            region.add_output(None, value);
        }
        Ok(region)
    }
}

fn ensure_all_returned(carried: &[ValueId], inputs: LoopInputs) -> Result<()> {
    ensure!(carried.len() == inputs.carried.len(), "the body must return each carried value");
    Ok(())
}

/// If `node` is a loop, the positions of its carried values among its body's outputs. They are the
/// body's first inputs.
pub fn carried_outputs(node: &Node) -> Option<Range<usize>> {
    match &node.op {
        Op::Repeat(rounds) => Some(0..node.results.len() - rounds.stacked),
        Op::While => Some(1..node.results.len() + 1),
        _ => None,
    }
}
