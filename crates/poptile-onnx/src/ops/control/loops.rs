//! `Loop`, in the first of three forms that suits it.
//!
//! - If its condition always holds, it is a `Repeat`.
//! - If it has a bound and stacks nothing, it is a `Repeat` of an `If`.
//! - Otherwise, and if its shapes change from round to round, it is unrolled.

use poptile_graph::{DType, Error, Result, ValueId, ensure, unsupported};
use poptile_ir::BinaryOp::Add;
use poptile_ir::{Builder, CoreOp, Graph, Loop, Op};

use super::types;
use crate::ops::Args;
use crate::walk::{Need, Subgraph};

/// A larger trip count stands for none: PyTorch gives a `while` loop `i64::MAX`.
const MAX_ROUNDS: usize = 1 << 24;

const MAX_UNROLLED: usize = 1024;

struct Parts<'a> {
    body: Subgraph<'a>,
    bound: Option<usize>,
    condition: ValueId,
    carried: Vec<ValueId>,
    stacked: usize,
}

pub(super) fn repeat(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (body, carried) = (a.subgraph("body")?, a.inputs_from(2)?);
    let bound = a.maybe_known::<i64>(b, 0)?.map(|count| count.max(0) as usize);
    // As in ONNX Runtime, the body's own condition ends the loop even if there is no first one.
    let condition = a.optional(1).map_or_else(|| b.scalar(true, DType::Bool), Ok)?;
    let condition = b.reshape(condition, &[])?;
    let outputs = body.proto.output.len();
    ensure!(outputs > carried.len(), "the body must return a condition and each carried value");
    let stacked = outputs - carried.len() - 1;
    let bound = bound.filter(|&count| count <= MAX_ROUNDS);
    let parts = Parts { body, bound, condition, carried, stacked };
    match parts.rolled(b, a) {
        Ok(Some(results)) => Ok(results),
        Ok(None) => parts.unrolled(b, a, parts.need()),
        Err(Error::Invalid(_) | Error::Unsupported(_)) => parts.unrolled(b, a, Need::Required),
        Err(error) => Err(error),
    }
}

impl Parts<'_> {
    /// The conditions fix the length of what is stacked. Otherwise they are data.
    fn need(&self) -> Need {
        if self.stacked > 0 { Need::Required } else { Need::Optional }
    }

    /// The loop as a `Repeat`, if the number of its rounds allows that.
    fn rolled(&self, b: &mut Builder, a: &Args) -> Result<Option<Vec<ValueId>>> {
        let Some(mut count) = self.bound else { return Ok(None) };
        let first = [b.scalar(0, DType::I64)?, self.condition];
        let (state, fixed) = ([&first, &self.carried[..]].concat(), self.body.captures());

        // The body runs only while its condition holds, so it is given `true` for that.
        let mut goes_on = None;
        let mut round =
            self.body.region(b, (&types(b, &state), &fixed, &[]), |b, inputs, body| {
                let yes = b.scalar(true, DType::Bool)?;
                let mut outputs =
                    body.run(b, &[&[inputs[0], yes], &inputs[2..state.len()]].concat())?;
                outputs[0] = b.reshape(outputs[0], &[])?;
                goes_on = body.known.flag(b, outputs[0], self.need()).ok();
                outputs.insert(0, b.with(Add, inputs[0], 1)?);
                Ok(outputs)
            })?;
        match (a.flag(b, first[1], self.need()).ok(), goes_on) {
            (Some(false), _) => count = 0,
            (Some(true), Some(true)) => {}
            _ if self.stacked > 0 => return Ok(None),
            _ => round = guarded(b, round, &[&state[..], &fixed].concat(), state.len())?,
        }
        let rounds = Loop { stacked: self.stacked, ..Loop::times(count) };
        Ok(Some(b.node(Op::Repeat(rounds), &[state, fixed].concat(), vec![round])?[2..].to_vec()))
    }

    fn unrolled(&self, b: &mut Builder, a: &Args, need: Need) -> Result<Vec<ValueId>> {
        let (mut condition, mut carried) = (self.condition, self.carried.clone());
        let mut stacks = vec![Vec::new(); self.stacked];
        for round in 0..self.bound.unwrap_or(usize::MAX) {
            let holds = a.flag(b, condition, need);
            if !holds.map_err(|e| e.context("the number of rounds must be known when compiling"))? {
                break;
            }
            if round == MAX_UNROLLED {
                return Err(unsupported!("it would be unrolled to over {MAX_UNROLLED} rounds"));
            }
            let first = [b.scalar(round as i64, DType::I64)?, b.scalar(true, DType::Bool)?];
            let mut outputs = self.body.inline(b, &[&first, &carried[..]].concat())?;
            for (stack, item) in stacks.iter_mut().zip(outputs.split_off(1 + carried.len())) {
                stack.push(b.reshape(item, &[&[1], &b.shape(item)[..]].concat())?);
            }
            carried = outputs.split_off(1);
            condition = outputs[0];
        }
        for stack in stacks {
            if stack.is_empty() {
                return Err(unsupported!("it has no rounds to give its outputs a shape"));
            }
            carried.push(b.op(CoreOp::Concat { axis: 0 }, &stack)?);
        }
        Ok(carried)
    }
}

/// A body that runs `round` while its second operand holds, and else keeps the `carried` first.
fn guarded(b: &Builder, round: Graph, operands: &[ValueId], carried: usize) -> Result<Graph> {
    b.region(operands, |b, inputs| {
        let idle = b.region(inputs, |_, inputs| Ok(inputs[..carried].to_vec()))?;
        Ok(b.node(Op::If, &[&inputs[1..2], inputs].concat(), vec![round, idle])?.to_vec())
    })
}
