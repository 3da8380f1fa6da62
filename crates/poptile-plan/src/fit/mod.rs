//! The search for a fit: from the `ir` stage to tile programs that the chips have room for.

mod advice;
mod aim;
mod balance;
mod bracket;
mod candidate;
mod cuts;
mod fewest;
mod memory;
mod packing;
mod rebatch;

use std::borrow::Cow;

use poptile_graph::{Result, ensure};
use poptile_ipu::MAX_REPLICAS;
use poptile_ir::Graph;
use poptile_passes::Passes;

pub use self::advice::remedies;
use self::candidate::Context;
pub use self::candidate::{Attempt, Backend, Candidate};
pub use self::rebatch::smaller_inputs;
use crate::options::Options;
use crate::partition::{MAX_CHIPS, Partition};

/// `ir` after the user's passes that come before all others.
pub fn with_first_passes<'a>(ir: &'a Graph, options: &Options) -> Result<Cow<'a, Graph>> {
    match &options.purpose.passes {
        passes if passes.added.is_empty() => Ok(Cow::Borrowed(ir)),
        passes => passes.run("canonicalize", ir, |ir| Ok(ir.clone())).map(Cow::Owned),
    }
}

/// Runs the passes of the attempt that a compile would choose, until the options stop them.
pub fn up_to_last_pass(ir: &Graph, stopping: &Options, backend: Backend) -> Result<()> {
    let (ir, mut options) = (&with_first_passes(ir, stopping)?, stopping.clone());
    let is_late =
        options.purpose.passes.last.take().is_some_and(|(name, _)| Passes::is_arranging(&name));
    if !is_late && options.ipus.is_none() && !options.finds_ipus {
        let stages = Partition::for_options(ir, stopping)?;
        return Candidate::new(ir, stages, stopping, Context::new(backend)).map(drop);
    }
    let (candidate, chosen) = best(ir, &options, backend)?;
    Candidate::new(ir, candidate.stages, stopping, candidate.context)?
        .arrange(&chosen.tradeoff)
        .map(drop)
}

/// The best attempt that the options allow. It may not fit.
pub fn best<'a>(
    ir: &Graph,
    options: &Options,
    backend: Backend<'a>,
) -> Result<(Candidate<'a>, Attempt)> {
    let replication = options.purpose.replication;
    ensure!(
        replication.replicas.saturating_mul(replication.processes) <= MAX_REPLICAS,
        "there can be at most {MAX_REPLICAS} replicas"
    );
    ensure!(replication.process < replication.processes, "there is no such process");
    ensure!(options.width() <= MAX_CHIPS, "a replica has at most {MAX_CHIPS} chips");
    let is_automatic = options.finds_ipus || options.ipus.is_some();
    ensure!(
        !is_automatic || !Partition::given(ir, false)?.is_spread(),
        "the model has blocks of its own, so it cannot be partitioned automatically too"
    );
    match options.finds_ipus {
        true => fewest::fewest(
            ir,
            &Options { finds_ipus: false, ..options.clone() },
            &Context::new(backend),
        ),
        false => on_chips(ir, options, Context::new(backend)),
    }
}

/// The same, on as many chips as the options or the model's blocks say.
fn on_chips<'a>(
    ir: &Graph,
    options: &Options,
    context: Context<'a>,
) -> Result<(Candidate<'a>, Attempt)> {
    let (chips, width) = (options.ipus.map_or(options.width(), usize::from), options.width());
    ensure!(chips <= MAX_CHIPS, "a replica has at most {MAX_CHIPS} chips");
    ensure!(
        chips.is_multiple_of(width),
        "each layer is split over {width} chips, so the chips must be a multiple of that, but are {chips}"
    );
    if chips > width {
        return balance::best(ir, chips / width, options, &context);
    }
    let candidate = Candidate::new(ir, Partition::for_options(ir, options)?, options, context)?;
    let attempt = candidate.searched(candidate.first_attempt()?)?;
    Ok((candidate, attempt))
}
