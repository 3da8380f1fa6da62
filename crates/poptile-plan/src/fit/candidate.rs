//! A model that is optimized for one partition, and the attempts to fit it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use poptile_graph::{Input, InputKind, Monitor, Result, TensorType, Weights};
use poptile_ipu::{ChipProfile, Port, Profile, Program, System};
use poptile_ir::Graph;
use poptile_passes::{Optimized, Pieces, RANDOM_STATE, Specialized, blamed};

use crate::arrange::{self, Arranged, Arrangement, ChipNeeds};
use crate::call::{WeightStorage, plan};
use crate::options::{Options, TensorKind};
use crate::partition::Partition;
use crate::plan::Plan;
use crate::search::Solutions;
use crate::shard::shard;
use crate::splits::DEFAULT_PROPORTION;

/// No value is sliced that takes less than this share of a chip.
pub(super) const LEAST_SLICED: f64 = 0.015;

/// State of less than one part in this many of a tile stays on the chip, since the code that would
/// load it is about as large.
const SMALL_STATE: usize = 16;

/// A memory proportion that no op reaches.
const UNLIMITED: f64 = 1e6;

/// The fewest elements of a tensor in streaming memory, as Python and the command have it.
pub(super) const LEAST_OFF_CHIP: usize = 2;

/// What a search needs from its caller. Only tile programs show what a plan needs and costs, and
/// the crate that makes them is above this one.
#[derive(Clone, Copy)]
pub struct Backend<'a> {
    /// Gives a plan's tile programs, without addresses.
    pub emit: fn(Plan) -> Result<System>,
    /// Gives them addresses, whether or not they then fit.
    pub allocate: fn(&mut System, &Monitor) -> Result<()>,
    /// It hears of progress, and may cancel.
    pub monitor: &'a Monitor,
}

/// What all attempts of one compile share.
#[derive(Clone)]
pub(super) struct Context<'a> {
    backend: Backend<'a>,
    solutions: Solutions,
    attempts: Arc<AtomicUsize>,
}

impl<'a> Context<'a> {
    pub fn new(backend: Backend<'a>) -> Self {
        Context { backend, solutions: Solutions::default(), attempts: Arc::default() }
    }

    /// How many plans the compile has made so far.
    pub fn attempts(&self) -> usize {
        self.attempts.load(Ordering::Relaxed)
    }
}

/// A model that is optimized for one partition.
#[derive(Clone)]
pub struct Candidate<'a> {
    pub(super) context: Context<'a>,
    pub(super) options: Options,
    pub(super) weights: WeightStorage,
    /// The same, with all of the optimizer's state that the search may send to streaming memory.
    streaming: WeightStorage,
    /// The chip and the stage of each op.
    pub stages: Partition,
    /// Its main graph has yet to be arranged.
    pub optimized: Optimized,
    /// The weights that it takes in pieces.
    pub pieces: BTreeMap<String, Pieces>,
    /// The weights that the compiler adds, with their first values.
    pub state: Weights,
    /// The types of the inputs and the outputs of one batch, before complex numbers become pairs.
    pub declared: [Vec<TensorType>; 2],
}

/// How much time one attempt trades for memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Tradeoff {
    /// The memory proportion of each chip. Without them, the options' hold.
    pub proportions: Vec<f64>,
    /// Unless the user has given those, the bytes that they leave for the values of each chip. Where
    /// the values take less, an op may take more.
    pub for_values: Vec<usize>,
    /// Whether ops may take any memory, which spares the search for their slices.
    pub is_unlimited: bool,
    /// Whether the optimizer's state is in streaming memory, though the user has left that open.
    pub streams_state: bool,
    /// The rest are as in an [`Arrangement`]. Without the first two, nothing is sliced.
    pub largest_layers: Option<usize>,
    pub largest_values: Vec<usize>,
    pub rooms: Vec<usize>,
}

impl Tradeoff {
    /// Whether it is aimed at amounts of memory, rather than given by the user.
    pub fn is_aimed(&self) -> bool {
        !self.for_values.is_empty()
    }
}

/// A candidate that is planned and lowered for one tradeoff. It may not fit.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Attempt {
    pub arranged: Arranged,
    pub system: System,
    pub profile: Profile,
    pub(super) tradeoff: Tradeoff,
    /// That of each chip.
    pub(super) outcomes: Vec<Outcome>,
    /// The least that each chip has needed, in this attempt or in one that it was preferred to.
    pub(super) least_tile_bytes: Vec<usize>,
    /// If a search has found it, the first attempt, whose place it takes.
    pub(super) replaced: Option<Outcome>,
}

/// What a search remembers of an attempt on one chip.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outcome {
    /// Those of the whole call.
    pub cycles: u64,
    /// The bytes that weights, sums of gradients and code leave of a tile. It may be negative.
    pub free: f64,
    /// The bytes that the other variables take there, with the gaps between them.
    pub used: f64,
}

/// The bytes of a tile that a graph needs on one chip, if all are spread evenly.
#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    /// These two are as in [`ChipNeeds`].
    pub values: f64,
    pub sums: f64,
    /// Those that the user has left on the chip, and the part of them that the search may stream.
    pub weights: f64,
    pub streamable: f64,
}

impl Attempt {
    /// The share of a tile that one op's temporary variables stay within, on the chip where it is least.
    pub fn proportion(&self) -> f64 {
        self.tradeoff.proportions.iter().copied().reduce(f64::min).unwrap_or(DEFAULT_PROPORTION)
    }

    /// Whether the search has sent the optimizer's state to streaming memory.
    pub fn streams_state(&self) -> bool {
        self.tradeoff.streams_state
    }

    /// Whether every tile has room for it.
    pub fn fits(&self) -> bool {
        self.profile.memory.fits()
    }

    /// If a search has found it, the cycles that it takes more than the first attempt.
    pub fn extra_cycles(&self) -> Option<i64> {
        Some(self.profile.cycles.total.wrapping_sub(self.replaced?.cycles) as i64)
    }

    /// That of the chip that is the most short of memory.
    pub(super) fn outcome(&self) -> Outcome {
        let all = self.outcomes.iter().copied();
        let worst = all.min_by(|a, b| (a.free / a.used).total_cmp(&(b.free / b.used)));
        worst.expect("a system has a chip")
    }

    /// That of the first attempt, which may be this one.
    pub(super) fn first(&self) -> Outcome {
        self.replaced.unwrap_or_else(|| self.outcome())
    }

    /// Notes that it takes the place of a first attempt.
    pub(super) fn replacing(self, first: Outcome) -> Attempt {
        Attempt { replaced: Some(first), ..self }
    }

    /// The better of two attempts for the same stages.
    pub(super) fn or(self, other: Attempt) -> Attempt {
        let both = self.least_tile_bytes.iter().zip(&other.least_tile_bytes);
        let least_tile_bytes = both.map(|(a, b)| *a.min(b)).collect();
        Attempt { least_tile_bytes, ..std::cmp::min_by_key(self, other, Attempt::rating) }
    }

    /// Among attempts that fit the fastest is best, and among the others the smallest.
    pub(super) fn rating(&self) -> (usize, u64) {
        (
            if self.fits() { 0 } else { self.profile.memory.max_tile_bytes },
            self.profile.cycles.total,
        )
    }
}

/// Whether a weight is among those that the compiler adds, or is a piece of one.
pub(super) fn is_state(state: &Weights, Input { name, .. }: &Input) -> bool {
    state.contains_key(name) || Pieces::whole(name).is_some_and(|whole| state.contains_key(whole))
}

/// Whether the user has turned the search off.
fn is_fixed(options: &Options, graph: &Graph) -> bool {
    options.memory_proportion.is_some()
        || !options.memory_proportions.is_empty()
        || (arrange::has_checkpoints(graph) && arrange::has_backward_pass(graph))
}

impl<'a> Candidate<'a> {
    pub(super) fn new(
        ir: &Graph,
        stages: Partition,
        options: &Options,
        context: Context<'a>,
    ) -> Result<Self> {
        Candidate::of_labelled(&stages.label(ir)?, stages, options, context)
    }

    pub(super) fn of_labelled(
        ir: &Graph,
        stages: Partition,
        options: &Options,
        context: Context<'a>,
    ) -> Result<Self> {
        let monitor = context.backend.monitor;
        options.check()?;
        let (passes, mut rest) = (&options.purpose.passes, Default::default());
        let graph = passes.run("specialize", ir, |ir| {
            let Specialized { graph, state, sharded, declared } =
                poptile_passes::specialize(ir, &options.purpose, monitor)?;
            rest = (state, sharded, declared);
            Ok(graph)
        })?;
        let (state, sharded, declared): (Weights, Vec<String>, _) = rest;
        let mut optimized = poptile_passes::optimize_with(&graph, passes, monitor)?;
        let mut pieces = BTreeMap::new();
        if stages.splits_ops() || passes.last.as_ref().is_some_and(|(last, _)| last == "shard") {
            // Replicas have dealt these out among themselves already.
            let is_dealt = |name: &str| {
                options.purpose.weight_groups.contains_key(name)
                    || sharded.iter().any(|it| it == name)
            };
            optimized.main = passes.run("shard", &optimized.main, |main| {
                let split = shard(main, &stages, &options.target, &is_dealt);
                blamed(
                    "shard",
                    split.map(|(graph, weights)| {
                        pieces = weights;
                        graph
                    }),
                )
            })?;
        }
        let (main, off_chip, mut weights) =
            (&optimized.main, &options.off_chip, WeightStorage::default());
        // With traps on, a trap in the optimizer could then leave the weights half updated.
        let may_stream = !off_chip.contains_key(&TensorKind::OptimizerState)
            && options.purpose.training.is_some()
            && !options.floats.traps
            && !is_fixed(options, main);
        let mut streamable = BTreeSet::new();
        for input in
            main.inputs().iter().filter(|x| x.kind != InputKind::Data && x.name != RANDOM_STATE)
        {
            let (is_state, ty) = (is_state(&state, input), main.ty(input.value));
            let kind = if is_state { TensorKind::OptimizerState } else { TensorKind::Weights };
            if off_chip.get(&kind).is_some_and(|&least| ty.elements() >= least) {
                weights.off_chip.insert(input.name.clone());
            }
            if may_stream && is_state && ty.bytes() >= options.target.bytes_per_tile / SMALL_STATE {
                streamable.insert(input.name.clone());
            }
        }
        weights.sharded =
            sharded.iter().map(|name| Port::new(name, state[name].ty().as_real())).collect();
        let mut streaming = weights.clone();
        streaming.off_chip.extend(streamable);
        let all_bytes = WeightStorage::default().resident_bytes(main);
        if all_bytes - streaming.resident_bytes(main) > options.target.streaming_bytes {
            streaming = weights.clone();
        }
        Ok(Candidate {
            context,
            options: options.clone(),
            weights,
            streaming,
            stages,
            optimized,
            pieces,
            state,
            declared,
        })
    }

    pub(super) fn chip_bytes(&self) -> usize {
        self.options.target.tiles * self.options.target.bytes_per_tile
    }

    pub(super) fn is_fixed(&self) -> bool {
        is_fixed(&self.options, &self.optimized.main)
    }

    pub(super) fn is_training(&self) -> bool {
        arrange::has_backward_pass(&self.optimized.main)
    }

    /// Whether weights or activations are loaded from streaming memory for each layer.
    pub(super) fn streams_layers(&self) -> bool {
        let kinds = [TensorKind::Weights, TensorKind::Activations];
        kinds.iter().any(|kind| self.options.off_chip.contains_key(kind))
    }

    /// The bytes of each tile that the weights on the chips take, if they are spread evenly.
    pub(super) fn weight_bytes(&self) -> f64 {
        let off_chip = &self.weights.off_chip;
        self.spread_bytes(|x| x.kind != InputKind::Data && !off_chip.contains(&x.name))
    }

    /// The same for the inputs of the main graph that `picks`.
    pub(super) fn spread_bytes(&self, picks: impl Fn(&Input) -> bool) -> f64 {
        let graph = &self.optimized.main;
        let picked = graph.inputs().iter().filter(|input| picks(input));
        let bytes: f64 = picked.map(|input| graph.ty(input.value).bytes() as f64).sum();
        bytes / (self.options.target.tiles * self.stages.chips()) as f64
    }

    /// That for the optimizer's state that the search may send to streaming memory.
    pub(super) fn streamable_bytes(&self) -> f64 {
        self.spread_bytes(|input| self.is_streamable(input))
    }

    fn is_streamable(&self, Input { name, .. }: &Input) -> bool {
        self.streaming.off_chip.contains(name) && !self.weights.off_chip.contains(name)
    }

    /// About how many bytes of each tile of each chip an arranged graph needs.
    pub(super) fn estimates(&self, arranged: &Arranged) -> Vec<Estimate> {
        let (graph, tiles) = (&arranged.graph, self.options.target.tiles as f64);
        let estimate = |needs: &ChipNeeds| {
            let inputs = needs.weights.iter().map(|&at| &graph.inputs()[at]);
            let inputs = inputs.filter(|input| !self.weights.off_chip.contains(&input.name));
            let bytes = |input: &Input| graph.ty(input.value).bytes() as f64 / tiles;
            Estimate {
                values: needs.values as f64 / tiles,
                sums: needs.sums as f64 / tiles,
                weights: inputs.clone().map(bytes).sum(),
                streamable: inputs.filter(|x| self.is_streamable(x)).map(bytes).sum(),
            }
        };
        arranged.needs.iter().map(estimate).collect()
    }

    fn storage(&self, tradeoff: &Tradeoff) -> &WeightStorage {
        if tradeoff.streams_state { &self.streaming } else { &self.weights }
    }

    fn arrangement<'t>(&'t self, tradeoff: &'t Tradeoff) -> Arrangement<'t> {
        Arrangement {
            off_chip: &self.storage(tradeoff).off_chip,
            largest_layers: tradeoff.largest_layers.unwrap_or(usize::MAX),
            largest_values: &tradeoff.largest_values,
            rooms: &tradeoff.rooms,
            stages: &self.stages,
            options: &self.options,
        }
    }

    pub(super) fn arrange(&self, tradeoff: &Tradeoff) -> Result<Arranged> {
        let monitor = self.context.backend.monitor;
        arrange::arrange(&self.optimized.main, self.arrangement(tradeoff), monitor)
    }

    /// The first part of [`Self::arrange`], which is enough for [`Self::estimates`].
    pub(super) fn shrink(&self, tradeoff: &Tradeoff) -> Result<Arranged> {
        let monitor = self.context.backend.monitor;
        arrange::shrink(&self.optimized.main, self.arrangement(tradeoff), monitor)
    }

    /// The tile programs without addresses, which is enough for cycles.
    pub(super) fn emit(&self, arranged: &Arranged, tradeoff: &Tradeoff) -> Result<System> {
        let Context { backend, solutions, attempts } = &self.context;
        attempts.fetch_add(1, Ordering::Relaxed);
        backend.monitor.report("attempt", 0, 1)?;
        let (mut options, weights) = (self.options.clone(), self.storage(tradeoff));
        // The passes may have emptied the last stages, whose chips the search still counts.
        options.ipus = self.stages.chips().try_into().ok();
        let limit = |&proportion: &f64| if tradeoff.is_unlimited { UNLIMITED } else { proportion };
        options.memory_proportions.extend(tradeoff.proportions.iter().map(limit).enumerate());
        let spare = match &tradeoff.for_values[..] {
            [] => Vec::new(),
            rooms => arrange::spare_bytes(&arranged.graph, rooms, &options),
        };
        let plan = plan(&arranged.graph, &options, weights, &spare, solutions, backend.monitor)?;
        tracing::trace!(target: "ir", "{plan}");
        (backend.emit)(plan)
    }

    /// The attempt for a tradeoff, and for what [`Self::shrink`] has given for it.
    pub(super) fn lower(&self, (tradeoff, shrunk): (Tradeoff, Arranged)) -> Result<Attempt> {
        let arranged = arrange::finish(shrunk, self.arrangement(&tradeoff))?;
        let (mut system, backend) = (self.emit(&arranged, &tradeoff)?, self.context.backend);
        (backend.allocate)(&mut system, backend.monitor)?;
        let profile =
            tracing::debug_span!("pass", name = "profile").in_scope(|| Profile::of(&system));
        let cycles = profile.cycles.total;
        let outcome = |((program, chip), estimate): ((&Program, &ChipProfile), Estimate)| {
            let weights = program.high_water(|variable| variable.is_resident()).into_iter().max();
            let fixed = weights.unwrap_or(0) + chip.memory.overhead_tile_bytes;
            let fixed = fixed as f64 + estimate.sums;
            tracing::debug!(target: "ir", "{estimate:.0?}, {} cycles, {:?}", chip.cycles.total, chip.memory);
            Outcome {
                cycles,
                free: chip.memory.available_tile_bytes as f64 - fixed,
                used: (chip.memory.max_tile_bytes as f64 - fixed).max(1.0),
            }
        };
        tracing::debug!(target: "ir", "{tradeoff:?} gives {cycles} cycles");
        let chips = system.chips.iter().zip(&profile.chips);
        let outcomes = chips.zip(self.estimates(&arranged)).map(outcome).collect();
        let least_tile_bytes = profile.chips.iter().map(|x| x.memory.max_tile_bytes).collect();
        Ok(Attempt {
            arranged,
            system,
            profile,
            outcomes,
            least_tile_bytes,
            replaced: None,
            tradeoff,
        })
    }

    pub(super) fn attempt(&self, tradeoff: Tradeoff) -> Result<Attempt> {
        let shrunk = self.shrink(&tradeoff)?;
        self.lower((tradeoff, shrunk))
    }
}
