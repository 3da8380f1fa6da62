//! `Loop`, in the first of four forms that suits it.
//!
//! - If the number of its rounds is known, it is a `Repeat`.
//! - If it has a bound and stacks nothing, it is a `Repeat` of an `If`.
//! - If it has no bound and stacks nothing, it is a `While`.
//! - Otherwise, and if its shapes change from round to round, it is unrolled.

use poptile_graph::{DType, Error, Result, ValueId, ensure, unsupported};
use poptile_ir::BinaryOp::{Add, And, Less};
use poptile_ir::{Builder, CoreOp, Graph, Loop, Op};

use super::counting::count_rounds;
use super::types;
use crate::ops::{Args, tensors};
use crate::read::declared_item;
use crate::walk::{Need, Subgraph, Value};

/// A larger trip count is no bound to plan for: PyTorch gives a `while` loop `i64::MAX`.
const MAX_ROUNDS: usize = 1 << 24;

const MAX_UNROLLED: usize = 1024;

const UNKNOWN_ROUNDS: &str = "a loop whose outputs grow or change shape needs its number of rounds when \
    compiling (let it fill a tensor of fixed size instead)";

struct Parts<'a> {
    body: Subgraph<'a>,
    /// The trip count, if it is known and not huge.
    bound: Option<usize>,
    /// The trip count, if there is another.
    limit: Option<ValueId>,
    condition: ValueId,
    carried: Vec<Value>,
    stacked: usize,
}

pub(super) fn repeat(b: &mut Builder, a: &Args) -> Result<Vec<Value>> {
    let body = a.subgraph("body")?;
    let carried: Vec<_> = (2..a.input_count()).map(|index| a.value(index)).collect();
    // As in ONNX Runtime, the body's own condition ends the loop even if there is no first one.
    let condition = a.optional(1).map_or_else(|| b.scalar(true, DType::Bool), Ok)?;
    let condition = b.reshape(condition, &[])?;
    ensure!(b.dtype(condition) == DType::Bool, "the condition is {}", b.ty(condition));
    let outputs = body.proto.output.len();
    ensure!(outputs > carried.len(), "the body must return a condition and each carried value");
    let stacked = outputs - carried.len() - 1;
    let count = match a.maybe_known::<i64>(b, 0) {
        Err(Error::Unsupported(_)) if stacked == 0 => None,
        count => count?.map(|count| count.max(0) as usize),
    };
    let bound = count.filter(|&count| count <= MAX_ROUNDS);
    let limit = a.optional(0).filter(|_| bound.is_none());
    let parts = Parts { body, bound, limit, condition, carried, stacked };
    match parts.rolled(b, a) {
        Ok(Some(results)) => Ok(tensors(results)),
        // Only a `While` can go by a trip count that is data.
        Err(error) if count.is_none() && limit.is_some() => Err(error),
        Ok(None) => parts.unrolled(b, a, parts.need()),
        // The tiles would have decided the rounds, so the cause lies in the body.
        Err(error @ Error::Unsupported(_)) if stacked == 0 => {
            parts.unrolled(b, a, Need::Required).map_err(|_| error)
        }
        Err(Error::Invalid(_) | Error::Unsupported(_)) => parts.unrolled(b, a, Need::Required),
        Err(error) => Err(error),
    }
}

impl Parts<'_> {
    /// The conditions fix the length of what is stacked. Otherwise they are data.
    fn need(&self) -> Need {
        if self.stacked > 0 { Need::Required } else { Need::Stored }
    }

    /// The loop as a `Repeat` or a `While`, if it can be one.
    fn rolled(&self, b: &mut Builder, a: &Args) -> Result<Option<Vec<ValueId>>> {
        let limit = self.limit.map(|limit| b.reshape(limit, &[])).transpose()?;
        let first = b.scalar(0, DType::I64)?;
        let condition = within(b, self.condition, first, limit)?;
        let mut state = vec![first, condition];
        state.extend(self.carried.iter().map(Value::tensor).collect::<Result<Vec<_>>>()?);
        let fixed = Vec::from_iter(self.body.captures().into_iter().chain(limit));
        let operands = [&state[..], &fixed].concat();
        // A bounded loop that stacks nothing can do without its conditions, so reads no weight for them.
        let can_guard = self.bound.is_some() && self.stacked == 0;
        let need = if can_guard { Need::Optional } else { self.need() };

        // The body runs only while its condition holds, so it is given `true` for that.
        let mut goes_on = None;
        let mut round =
            self.body.region(b, (&types(b, &state), &fixed, &[]), |b, inputs, body| {
                let yes = b.scalar(true, DType::Bool)?;
                let mut outputs =
                    body.run(b, &[&[inputs[0], yes], &inputs[2..state.len()]].concat())?;
                let (holds, next) = (b.reshape(outputs[0], &[])?, b.with(Add, inputs[0], 1)?);
                outputs[0] = within(b, holds, next, limit.and(inputs.last().copied()))?;
                goes_on = body.known.flag(b, outputs[0], need).ok();
                outputs.insert(0, next);
                Ok(outputs)
            })?;
        let count = match (a.flag(b, condition, need).ok(), goes_on, self.bound) {
            (Some(false), ..) => 0,
            (Some(true), Some(true), Some(bound)) => bound,
            (.., Some(bound)) if can_guard => {
                round = guarded(b, round, &operands, state.len())?;
                bound
            }
            (.., bound) => {
                let (taken, bound) = ((&operands[..], state.len()), bound.unwrap_or(usize::MAX));
                match count_rounds(b, a, &mut round, taken, bound, need) {
                    Err(Error::Unsupported(_)) if self.stacked > 0 => return Ok(None),
                    Err(Error::Unsupported(_)) => {
                        let ended = b.repeat_while(condition, &state, &fixed, |b, inputs| {
                            let next =
                                b.inline(&round, &[inputs.carried, inputs.fixed].concat())?;
                            Ok((next[1], next))
                        });
                        return Ok(Some(ended?.split_off(2)));
                    }
                    count => count?,
                }
            }
        };
        let rounds = Loop { stacked: self.stacked, ..Loop::times(count) };
        Ok(Some(b.node(Op::Repeat(rounds), &operands, vec![round])?[2..].to_vec()))
    }

    fn unrolled(&self, b: &mut Builder, a: &Args, need: Need) -> Result<Vec<Value>> {
        let (mut condition, mut carried) = (self.condition, self.carried.clone());
        let mut stacks = vec![Vec::new(); self.stacked];
        for round in 0..self.bound.unwrap_or(usize::MAX) {
            let holds = a.flag(b, condition, need);
            if !holds.map_err(|e| e.context(UNKNOWN_ROUNDS))? {
                break;
            }
            if round == MAX_UNROLLED {
                return Err(unsupported!(
                    "it would be unrolled to over {MAX_UNROLLED} rounds; give its body the same shapes in \
                     every round"
                ));
            }
            let first = [b.scalar(round as i64, DType::I64)?, b.scalar(true, DType::Bool)?];
            let mut outputs =
                self.body.inline(b, &[&first.map(Value::Tensor), &carried[..]].concat())?;
            for (stack, item) in stacks.iter_mut().zip(outputs.split_off(1 + carried.len())) {
                let item = item.tensor()?;
                stack.push(b.reshape(item, &[&[1], &b.shape(item)[..]].concat())?);
            }
            carried = outputs.split_off(1);
            condition = outputs[0].tensor()?;
        }
        for (stack, info) in stacks.iter().zip(&self.body.proto.output[1 + carried.len()..]) {
            carried.push(Value::Tensor(if stack.is_empty() {
                let mut ty = declared_item(info)?;
                ty.shape.insert(0, 0);
                b.full(0, &ty)?
            } else {
                b.op(CoreOp::Concat { axis: 0 }, stack)?
            }));
        }
        Ok(carried)
    }
}

/// Whether `condition` holds, and `round` is below any `limit`.
fn within(
    b: &mut Builder,
    condition: ValueId,
    round: ValueId,
    limit: Option<ValueId>,
) -> Result<ValueId> {
    let Some(limit) = limit else { return Ok(condition) };
    let is_below = b.binary(Less, round, limit)?;
    b.binary(And, condition, is_below)
}

/// A body that runs `round` while its second operand holds, and else keeps the `carried` first.
fn guarded(b: &Builder, round: Graph, operands: &[ValueId], carried: usize) -> Result<Graph> {
    b.region(operands, |b, inputs| {
        let idle = b.region(inputs, |_, inputs| Ok(inputs[..carried].to_vec()))?;
        Ok(b.node(Op::If, &[&inputs[1..2], inputs].concat(), vec![round, idle])?.to_vec())
    })
}
