//! How often a loop runs, where its condition follows from values that are known when compiling.
//! Keras, for one, gives a loop the trip count 2³¹ - 1 and compares a counter with the real bound.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use poptile_graph::{Location, Result, Tensor, ValueId, ensure, unsupported};
use poptile_ir::{Builder, Graph};

use crate::ops::Args;
use crate::walk::{Known, Need};

/// The most nodes that are evaluated, over all rounds. A large one counts several times.
const MAX_WORK: usize = 1 << 16;

/// Where a round takes its condition, and where it returns the next.
const CONDITION: usize = 1;

/// Runs the part of `round` that its condition depends on, until that is false or `bound` is
/// reached. `round` takes `operands`, and returns the next values of the first `carried`.
pub(super) fn count_rounds(
    b: &Builder,
    a: &Args,
    round: &mut Graph,
    (operands, carried): (&[ValueId], usize),
    bound: usize,
    need: Need,
) -> Result<usize> {
    let outputs: Vec<_> = round.outputs()[..carried].iter().map(|output| output.value).collect();
    let is_steady =
        round.types(&outputs).into_iter().eq(operands[..carried].iter().map(|&x| b.ty(x)));
    ensure!(is_steady, "the body must return the types that it takes");
    let (positions, work) = sources(round, &outputs);
    let initial = positions.into_iter().map(|at| Ok((at, a.evaluate(b, operands[at], need)?)));
    let mut values: BTreeMap<usize, Tensor> = initial.collect::<Result<_>>()?;
    let body = Builder::new(round, Location::default());
    let mut count = 0;
    while count < bound && values[&CONDITION].as_bytes() != [0] {
        count += 1;
        if count * work > MAX_WORK {
            return Err(unsupported!("it has too many rounds to count"));
        }
        a.spend(work)?;
        let source = |input: ValueId, _| Ok(values[&input.index()].clone());
        let known = Known::new(&source);
        let next = |(&at, _)| Ok((at, known.value(&body, outputs[at], need)?));
        let changed: Vec<(usize, _)> = values.range(..carried).map(next).collect::<Result<_>>()?;
        values.extend(changed);
    }
    Ok(count)
}

/// The positions of the inputs that the condition depends on in any round, and the work of one round.
fn sources(round: &Graph, outputs: &[ValueId]) -> (BTreeSet<usize>, usize) {
    let (mut positions, mut seen, mut work) = (BTreeSet::new(), HashSet::new(), 1_usize);
    let mut pending = vec![round.inputs()[CONDITION].value];
    while let Some(value) = pending.pop() {
        if !seen.insert(value) {
            continue;
        }
        match round.producer(value) {
            Some(node) => {
                work = (work + 1 + round.ty(value).elements() / 256).min(MAX_WORK + 1);
                pending.extend(&node.operands);
            }
            // Inputs are the first values of a region, so a value's index is its position.
            None => {
                positions.insert(value.index());
                pending.extend(outputs.get(value.index()));
            }
        }
    }
    (positions, work)
}
