//! What would make a model fit that does not.
//!
//! Arithmetic on the nearest attempt picks the changes that could be enough. Each is then compiled,
//! and is advised only if it fits. That compile is the last resort alone, which the user's own will
//! also come to if it finds nothing faster.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::num::NonZeroUsize;

use poptile_graph::{DType, Error, InputKind, Remedy, Result, Rewriter, ensure};
use poptile_ir::{CoreOp, Graph, Op, Partials};

use super::balance;
use super::candidate::{Attempt, Candidate, Estimate, LEAST_OFF_CHIP, Outcome, is_state};
use super::rebatch::{batch_of, rebatched};
use crate::options::TensorKind;
use crate::partition::{MAX_CHIPS, Partition};

/// The most changes that are compiled. Each takes about as long as a compile that fits at once.
const COMPILES: usize = 3;

/// The same for training that is cut over chips, where each takes half as long again.
const COMPILES_OF_CUT_TRAINING: usize = 2;

/// Once there is any advice, a refusal makes no more than this many times the attempts of a compile
/// that fits at once. Training makes one fewer, since each of its attempts also chooses what to recompute.
const ATTEMPTS: usize = 5;

/// The share of memory that a guess counts on. The rest is lost to gaps and uneven tiles.
const USABLE: f64 = 0.8;

/// So many values as large as the largest must fit one chip, or more chips are of no use.
const LIVE_TOGETHER: usize = 3;

/// The changes that each make `ir` fit, whose nearest attempt does not.
pub fn remedies(ir: &Graph, candidate: &Candidate, nearest: &Attempt) -> Result<Vec<Remedy>> {
    let (mut pending, mut found) = (Guesser::new(ir, candidate, nearest).guesses(), Vec::new());
    // A compile that cuts the model starts with a trial, so it makes two attempts at least.
    let is_cut = candidate.options.ipus.is_some();
    let enough = (ATTEMPTS - usize::from(candidate.is_training())) * (1 + usize::from(is_cut));
    let most = if is_cut && candidate.is_training() { COMPILES_OF_CUT_TRAINING } else { COMPILES };
    for _ in 0..most {
        if !found.is_empty() && candidate.context.attempts() >= enough {
            break;
        }
        let Some(remedy) = pending.pop_front() else { break };
        let need = need_with(remedy, ir, candidate);
        tracing::debug!(target: "ir", "{remedy:?} needs {need:?} of a tile");
        match (need, remedy) {
            (Err(Error::Cancelled), _) => return Err(Error::Cancelled),
            (Ok(..=1.0), Remedy::AutomaticFit) => return Ok(vec![remedy]),
            (Ok(..=1.0), _) => found.push(remedy),
            (Ok(need), Remedy::Batch(size @ 2..)) => {
                let smaller = (size as f64 * USABLE / need.powi(2)) as usize;
                pending.push_front(Remedy::Batch(smaller.max(1)));
            }
            // If it is still far off, one layer is too large for any chip.
            (Ok(..2.0), Remedy::Ipus(count)) if 2 * count <= MAX_CHIPS => {
                let more = (count + count.div_ceil(2)).next_multiple_of(candidate.options.width());
                pending.push_back(Remedy::Ipus(more));
            }
            _ => {}
        }
    }
    Ok(found)
}

/// The share of its fullest tile that the model needs after a change. An error means that the change
/// cannot be made, or that the weights alone do not fit.
fn need_with(remedy: Remedy, ir: &Graph, refused: &Candidate) -> Result<f64> {
    let (mut ir, mut options) = (Cow::Borrowed(ir), refused.options.clone());
    let mut stream = |kind| _ = options.off_chip.insert(kind, LEAST_OFF_CHIP);
    match remedy {
        Remedy::StreamedWeights => stream(TensorKind::Weights),
        Remedy::StreamedOptimizerState => stream(TensorKind::OptimizerState),
        Remedy::StreamedActivations => stream(TensorKind::Activations),
        Remedy::AutomaticFit => {
            (options.memory_proportion, options.memory_proportions) = Default::default();
            ir = Cow::Owned(without_checkpoints(&ir)?);
        }
        Remedy::Batch(size) => {
            let smaller = rebatched(&ir, size);
            ir = Cow::Owned(smaller.ok_or_else(|| Error::unsupported("the batch is fixed"))?);
        }
        Remedy::Ipus(count) => options.ipus = NonZeroUsize::new(count),
        Remedy::HalfPrecision => options.purpose.precision = Some(DType::F16),
        Remedy::HalfPartials => options.purpose.partials = Partials::F16,
        _ => return Err(Error::internal("a remedy has no option")),
    }
    let stages = match options.ipus {
        Some(count) => balance::by_memory(&ir, count.get() / options.width(), &options)?,
        None => Partition::for_options(&ir, &options)?,
    };
    let candidate = Candidate::new(&ir, stages, &options, refused.context.clone())?;
    ensure!(candidate.holds_weights(), "the weights do not fit");
    let attempt = candidate.last_resort()?;
    let streamed = attempt.system.chips.iter().map(|chip| chip.remote_bytes()).max().unwrap_or(0);
    ensure!(streamed <= options.target.streaming_bytes, "streaming memory is too small");
    Ok(attempt.profile.memory.max_tile_bytes as f64 / options.target.bytes_per_tile as f64)
}

fn without_checkpoints(graph: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    for node in graph.nodes() {
        match node.op {
            Op::Core(CoreOp::Checkpoint) => {
                rewriter.replace(&node.results, &rewriter.operands(node)?)?;
            }
            _ => rewriter.copy(node, without_checkpoints)?,
        }
    }
    rewriter.finish()
}

/// A refused model, with its needs in bytes of one tile.
struct Guesser<'c, 'a> {
    ir: &'c Graph,
    candidate: &'c Candidate<'a>,
    first: Outcome,
    /// The bytes of the largest value, on the whole chip.
    largest: usize,
    nearest: Outcome,
    tile: f64,
    weights: f64,
    code: f64,
    /// The least that the values are known to need.
    values: f64,
}

impl<'c, 'a> Guesser<'c, 'a> {
    fn new(ir: &'c Graph, candidate: &'c Candidate<'a>, nearest: &Attempt) -> Self {
        let (outcome, tile) = (nearest.outcome(), candidate.options.target.bytes_per_tile as f64);
        let estimates = candidate.estimates(&nearest.arranged);
        let most = |part: fn(&Estimate) -> f64| estimates.iter().map(part).fold(0.0, f64::max);
        let values = most(|it| it.sums)
            + match candidate.holds_weights() {
                true => outcome.used,
                // No search has tried to make them smaller.
                false => most(|it| it.values).min(tile / 4.0),
            };
        let code = nearest.profile.memory.overhead_tile_bytes as f64;
        let largest = nearest.arranged.needs.iter().map(|needs| needs.largest).max().unwrap_or(0);
        let (first, weights) = (nearest.first(), candidate.weight_bytes());
        let weights = weights - candidate.streamable_bytes();
        Guesser { ir, candidate, first, largest, nearest: outcome, tile, weights, code, values }
    }

    /// The changes that could be enough, with those first that cost the user least.
    fn guesses(&self) -> VecDeque<Remedy> {
        let (candidate, purpose) = (self.candidate, &self.candidate.options.purpose);
        let is_open = candidate.is_fixed() && candidate.holds_weights();
        let halves = !purpose.runs_in_half()
            && self.is_mostly(DType::F32)
            && self.has_room((self.weights + self.values) / 2.0);
        let narrows = purpose.partials == Partials::F32
            && (purpose.runs_in_half() || self.is_mostly(DType::F16))
            && self.has_room(self.weights + self.values / 2.0);
        let all = [
            is_open.then_some(Remedy::AutomaticFit),
            self.batch().map(Remedy::Batch),
            halves.then_some(Remedy::HalfPrecision),
            self.chips().map(Remedy::Ipus),
            self.streaming(),
            narrows.then_some(Remedy::HalfPartials),
        ];
        all.into_iter().flatten().collect()
    }

    fn has_room(&self, bytes: f64) -> bool {
        bytes + self.code <= self.tile
    }

    /// Whether the model's floats take more bytes in this dtype than in all others.
    fn is_mostly(&self, dtype: DType) -> bool {
        let results = self.ir.nodes().iter().flat_map(|node| &node.results);
        let values = self.ir.inputs().iter().map(|input| &input.value).chain(results);
        let floats = values.map(|&value| self.ir.ty(value)).filter(|ty| ty.dtype.is_float());
        floats.map(|ty| ty.bytes() as f64 * if ty.dtype == dtype { 1.0 } else { -1.0 }).sum::<f64>()
            > 0.0
    }

    /// The bytes of each tile that the gradients of the parameters take.
    fn gradients(&self) -> f64 {
        let candidate = self.candidate;
        let is_trained = |kind| kind == InputKind::Parameter && candidate.is_training();
        candidate.spread_bytes(|input| is_trained(input.kind))
    }

    fn accumulates(&self) -> bool {
        self.candidate.options.purpose.training.as_ref().is_some_and(|it| it.accumulation() > 1)
    }

    fn batch(&self) -> Option<usize> {
        // Code shrinks with the batch too, so it is not taken to leave less than half of the room.
        let share = |Outcome { free, used, .. }| {
            let free = f64::max(free, (self.tile - self.weights) / 2.0);
            // Sums of gradients are not among the bytes used.
            let gradients = if self.accumulates() { 0.0 } else { self.gradients() };
            let fixed = gradients.min(used.min(free) / 2.0);
            (free > 0.0).then(|| (USABLE * free - fixed) / (used - fixed))
        };
        let share = [self.first, self.nearest].into_iter().filter_map(share).reduce(f64::max)?;
        let batch = batch_of(self.ir).filter(|&batch| batch > 1)?;
        Some(((batch as f64 * share) as usize).clamp(1, batch - 1))
    }

    fn chips(&self) -> Option<usize> {
        let (candidate, chips) = (self.candidate, self.candidate.stages.chips());
        let has_blocks = candidate.options.ipus.is_none() && candidate.stages.ipus != [0];
        // Each chip needs the values of one layer, but what training keeps is shared among them.
        let (shared, each) = match candidate.is_training() {
            true => (self.values.max(self.gradients()), 0.0),
            false => (0.0, self.values),
        };
        let room = USABLE * self.tile - each;
        let guess = chips as f64 * (self.weights + self.code + shared) / room;
        let count = (guess.ceil() as usize).max(chips + 1).next_multiple_of(candidate.stages.width);
        let has_room = room > 0.0 && self.largest <= candidate.chip_bytes() / LIVE_TOGETHER;
        (!has_blocks && has_room && count <= MAX_CHIPS).then_some(count)
    }

    /// The kind of tensor that is cheapest to stream, among those that are large enough.
    fn streaming(&self) -> Option<Remedy> {
        let (candidate, options) = (self.candidate, &self.candidate.options);
        let state = candidate.spread_bytes(|input| is_state(&candidate.state, input));
        let state = state - candidate.streamable_bytes();
        let kept = if candidate.is_training() { self.values * USABLE } else { 0.0 };
        let kinds = [
            (TensorKind::OptimizerState, Remedy::StreamedOptimizerState, state),
            (TensorKind::Activations, Remedy::StreamedActivations, kept),
            (TensorKind::Weights, Remedy::StreamedWeights, self.weights - state),
        ];
        let suits = |&(kind, _, bytes): &(TensorKind, Remedy, f64)| {
            let is_open = options.target.streaming_bytes > 0
                && options.off_chip.get(&kind).is_none_or(|&least| least > LEAST_OFF_CHIP);
            let lacking = match candidate.holds_weights() {
                true => self.nearest.used - self.nearest.free,
                false => self.weights + self.values + self.code - self.tile,
            };
            is_open && bytes >= lacking
        };
        kinds.into_iter().find(suits).map(|(_, remedy, _)| remedy)
    }
}
