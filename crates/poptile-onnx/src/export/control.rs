//! Loops and branches. A subgraph reads the values around it by their names.
//!
//! Its last output is the token of its run-time checks, which the graph around it takes over.

use poptile_graph::{DType, Result, TensorType};
use poptile_ir::{Graph, Loop};

use super::core_ops::{reduce, reversed};
use super::writer::{Value, Writer};
use super::{checks, inline};
use crate::proto::AttributeProto;

pub(super) fn branch(w: &mut Writer, regions: &[Graph], x: &[Value]) -> Result<Vec<String>> {
    let count = regions[0].outputs().len() + 1;
    let branch = |(name, region)| w.subgraph(name, &[], |w| with_token(w, region, &x[1..]));
    let branches = ["then_branch", "else_branch"].into_iter().zip(regions).map(branch);
    let branches = branches.collect::<Result<_>>()?;
    let mut results = w.node("If", &[&x[0].name], branches, count);
    w.tokens.extend(results.pop());
    Ok(results)
}

pub(super) fn repeat(
    w: &mut Writer,
    rounds: &Loop,
    body: &Graph,
    x: &[Value],
) -> Result<Vec<String>> {
    let (whole, sequences) = x.split_at(x.len() - rounds.scanned);
    let (carried, fixed) = whole.split_at(body.outputs().len() - rounds.stacked);
    let inputs = body_inputs(w, carried);
    let in_order =
        |w: &mut Writer, x: &str| if rounds.reverse { reversed(w, x, &[0]) } else { x.to_owned() };
    let ordered: Vec<_> = sequences.iter().map(|x| in_order(w, &x.name)).collect();

    let graph = w.subgraph("body", &inputs, |w| {
        let mut arguments = [&inputs[2..], fixed].concat();
        for (name, Value { ty, .. }) in ordered.iter().zip(sequences) {
            let name = w.op("Gather", &[name, &inputs[0].name]);
            arguments.push(Value { name, ty: TensorType::new(ty.dtype, &ty.shape[1..]) });
        }
        Ok([vec![inputs[1].clone()], with_token(w, body, &arguments)?].concat())
    })?;
    let (trips, always) = (w.scalar(rounds.count as i64, DType::I64), w.scalar(true, DType::Bool));
    let mut results = write_loop(w, [&trips, &always], carried, graph, body.outputs().len());
    for stacked in &mut results[carried.len()..] {
        *stacked = in_order(w, stacked);
    }
    Ok(results)
}

pub(super) fn repeat_while(w: &mut Writer, body: &Graph, x: &[Value]) -> Result<Vec<String>> {
    let (carried, fixed) = x[1..].split_at(body.outputs().len() - 1);
    let inputs = body_inputs(w, carried);
    let graph = w.subgraph("body", &inputs, |w| {
        let mut results = with_token(w, body, &[&inputs[2..], fixed].concat())?;
        results[0] = as_scalar(w, &results[0]);
        Ok(results)
    })?;
    let condition = as_scalar(w, &x[0]);
    // An empty name leaves the count out.
    Ok(write_loop(w, ["", &condition.name], carried, graph, carried.len()))
}

/// What the body of a `Loop` takes: the round, the condition, and the carried values.
fn body_inputs(w: &mut Writer, carried: &[Value]) -> Vec<Value> {
    let types = [DType::I64, DType::Bool].map(|dtype| TensorType::new(dtype, []));
    let types = types.into_iter().chain(carried.iter().map(|x| x.ty.clone()));
    types.map(|ty| Value { name: w.fresh("carried"), ty }).collect()
}

/// Writes a `Loop` with this count and first condition, and gives its `results` before the tokens.
fn write_loop(
    w: &mut Writer,
    limits: [&str; 2],
    carried: &[Value],
    body: AttributeProto,
    results: usize,
) -> Vec<String> {
    let operands = limits.into_iter().chain(carried.iter().map(|x| &*x.name));
    let mut names = w.node("Loop", &operands.collect::<Vec<_>>(), vec![body], results + 1);
    // The sum of each round's token.
    let token = reduce(w, "ReduceSum", &names.remove(results), &[0], false);
    w.tokens.push(token);
    names
}

fn as_scalar(w: &mut Writer, flag: &Value) -> Value {
    let name = if flag.ty.rank() == 0 { flag.name.clone() } else { w.op("Squeeze", &[&flag.name]) };
    Value { name, ty: TensorType::new(DType::Bool, []) }
}

/// Writes `region`, and gives its outputs and then its token.
fn with_token(w: &mut Writer, region: &Graph, arguments: &[Value]) -> Result<Vec<Value>> {
    let mut results = inline(w, region, arguments)?;
    let name = checks::token(w).unwrap_or_else(|| w.scalar(0, DType::I64));
    results.push(Value { name, ty: TensorType::new(DType::I64, []) });
    Ok(results)
}
