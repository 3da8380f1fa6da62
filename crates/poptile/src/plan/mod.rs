//! From the `ir` stage to tile programs that fit: stages, passes, and the searches around the
//! lowering.

mod candidate;
mod cuts;
mod fit;
mod partition;

use std::borrow::Cow;

use poptile_graph::{DType, Error, OutOfMemory, Remedy, Result, ensure, invalid};
use poptile_ir::chips::{MAX_CHIPS, Stages, does_work};
use poptile_ir::passes::Passes;
use poptile_ir::{Graph, Node};

pub(crate) use self::candidate::{Candidate, Plan};
use crate::{Cut, Execution, Options};

/// The most replicas of all processes.
const MAX_REPLICAS: usize = 1 << 12;

/// `ir` after the user's passes that come before all others.
pub(crate) fn with_first_passes<'a>(ir: &'a Graph, options: &Options) -> Result<Cow<'a, Graph>> {
    match &options.purpose.passes {
        passes if passes.added.is_empty() => Ok(Cow::Borrowed(ir)),
        passes => passes.run("canonicalize", ir, |ir| Ok(ir.clone())).map(Cow::Owned),
    }
}

/// Runs the passes of the plan that a compile would choose, until the options stop them.
pub(crate) fn up_to_last_pass(ir: &Graph, stopping: &Options) -> Result<()> {
    let (ir, mut options) = (&with_first_passes(ir, stopping)?, stopping.clone());
    let is_late =
        options.purpose.passes.last.take().is_some_and(|(name, _)| Passes::is_arranging(&name));
    if !is_late && options.chips.automatic.is_none() {
        return Candidate::new(ir, given_stages(ir, stopping)?, stopping).map(drop);
    }
    let (candidate, chosen) = plan(ir, &options)?;
    Candidate::new(ir, candidate.stages, stopping)?.arrange(&chosen.knobs).map(drop)
}

/// The best plan for `ir` that the options allow. It may not fit.
pub(crate) fn plan(ir: &Graph, options: &Options) -> Result<(Candidate, Plan)> {
    let replication = options.purpose.replication;
    ensure!(
        replication.replicas.saturating_mul(replication.processes) <= MAX_REPLICAS,
        "there can be at most {MAX_REPLICAS} replicas"
    );
    ensure!(replication.process < replication.processes, "there is no such process");
    let Some(count) = options.chips.automatic else {
        let candidate = Candidate::new(ir, given_stages(ir, options)?, options)?;
        let plan = candidate.searched(candidate.first_plan()?)?;
        return Ok((candidate, plan));
    };
    ensure!(count.get() <= MAX_CHIPS, "a replica has at most {MAX_CHIPS} chips");
    ensure!(
        !Stages::given(ir, false)?.is_spread(),
        "the model has blocks of its own, so it cannot be partitioned automatically too"
    );
    partition::plan(ir, count.get(), options)
}

/// Why `plan` does not fit, and what would.
pub(crate) fn refusal(ir: &Graph, candidate: &Candidate, plan: &Plan) -> Result<OutOfMemory> {
    let mut why = candidate.refuse(plan)?;
    if candidate.options.purpose.precision != Some(DType::F16) {
        match self::plan(ir, &candidate.options.clone().precision(DType::F16)) {
            Err(Error::Cancelled) => return Err(Error::Cancelled),
            Ok((_, plan)) if plan.fits() => why.remedies.push(Remedy::HalfPrecision),
            _ => {}
        }
    }
    Ok(why)
}

/// The layers of each stage.
pub(crate) fn cuts_of(ir: &Graph, stages: &Stages) -> Vec<Cut> {
    let name = |node: &Node| match node.location.scope() {
        "" => node.origin().op().unwrap_or_default().to_owned(),
        scope => scope.to_owned(),
    };
    let cut = |(stage, &ipu): (usize, &usize)| {
        let nodes = ir.nodes().iter().zip(&stages.of_nodes).filter(|&(_, &own)| own == stage);
        let mut nodes = nodes.map(|(node, _)| node).filter(|node| does_work(node));
        let first = nodes.next().map(name).unwrap_or_default();
        Cut { ipu, last: nodes.next_back().map_or_else(|| first.clone(), name), first }
    };
    stages.ipus.iter().enumerate().map(cut).collect()
}

fn given_stages(ir: &Graph, options: &Options) -> Result<Stages> {
    let sharded = Stages::given(ir, false)?;
    if options.chips.execution == Some(Execution::Sharded) {
        return Ok(sharded);
    }
    match (
        Stages::given(ir, true).and_then(|stages| filled(stages, options)),
        options.chips.execution,
    ) {
        (Err(_), None) => Ok(sharded),
        (pipelined, _) => pipelined,
    }
}

/// A pipeline, if a call has the batches to fill it.
fn filled(stages: Stages, options: &Options) -> Result<Stages> {
    let (count, training) = (stages.ipus.len(), options.purpose.training.as_ref());
    let (what, batches) = match training {
        Some(training) => ("steps of gradient accumulation", training.accumulation()),
        None => ("device iterations", options.lowering.iterations.get()),
    };
    match stages.depth(training.is_some()) {
        depth if depth > batches => Err(invalid!(
            "a pipeline of {count} stages needs at least {depth} {what}, but has {batches}. Give it \
             more, or shard the model"
        )),
        _ => Ok(stages),
    }
}
