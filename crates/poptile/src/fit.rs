//! Automatic fit: trading cycles for memory until a model fits.
//!
//! There are two knobs. A lower memory proportion gives each op less room, and cuts smaller values
//! into slices. More segments make the backward pass keep less and compute more.

use std::fmt;

use poptile_graph::{Error, InputKind, Location, OutOfMemory, Remedy, Result, ensure};
use poptile_ipu::{Profile, Program};
use poptile_ir::Graph;
use poptile_ir::arrange::{self, Arranged, Arrangement};
use serde::Serialize;

use crate::Options;

/// The memory proportions to try. The first is the default, as in poplibs.
const PROPORTIONS: [f64; 5] = [0.6, 0.3, 0.15, 0.07, 0.03];

/// The numbers of segments to try. With one, nothing is recomputed.
const SEGMENTS: [usize; 6] = [1, 2, 4, 8, 16, 32];

/// The share of memory that an estimate counts on. The rest is lost to gaps and uneven tiles.
const USABLE: f64 = 0.85;

/// What the compiler chose to make a model fit that did not at first.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Fit {
    /// The share of a tile that one op's temporary variables stay within.
    pub memory_proportion: f64,
    /// The chains of ops that run in slices.
    pub sliced: Vec<SlicedChain>,
    /// How many ops of the forward pass the backward pass computes again.
    pub recomputed_ops: usize,
    /// The cycles of one call, less those of the first plan, which did not fit.
    pub extra_cycles: i64,
}

/// Ops that run as a loop over slices, so that their large values never exist whole.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SlicedChain {
    /// The first op's name in the `ir` stage.
    pub op: String,
    /// Its module path.
    pub scope: String,
    /// The rounds of the loop.
    pub slices: usize,
}

impl fmt::Display for Fit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "memory proportion {}", self.memory_proportion)?;
        for (count, what) in
            [(self.sliced.len(), "chains in slices"), (self.recomputed_ops, "ops recomputed")]
        {
            if count > 0 {
                write!(f, ", {what}: {count}")?;
            }
        }
        write!(f, "; {:+} cycles", self.extra_cycles)
    }
}

/// One way to lower a graph, which may not fit.
pub(crate) struct Plan {
    /// The main graph of the `optimized` stage.
    pub graph: Graph,
    pub program: Program,
    pub profile: Profile,
    /// Set if a search has found it.
    pub fit: Option<Fit>,
    arranged: Arranged,
    proportion: f64,
}

impl Plan {
    pub fn fits(&self) -> bool {
        self.profile.memory.max_tile_bytes <= self.profile.memory.available_tile_bytes
    }

    /// An estimate of the largest batch that would fit.
    fn largest_batch(&self) -> Option<usize> {
        let memory = self.profile.memory;
        let resident = self.program.high_water(|variable| variable.is_resident());
        let fixed = resident.into_iter().max().unwrap_or(0) + memory.overhead_tile_bytes;
        let share = memory.available_tile_bytes.saturating_sub(fixed) as f64
            / memory.max_tile_bytes.saturating_sub(fixed).max(1) as f64;
        arrange::largest_batch(&self.arranged.graph, share * USABLE)
    }

    /// Among plans that fit the fastest is best, and among the others the smallest.
    fn rating(&self) -> (usize, u64) {
        (
            if self.fits() { 0 } else { self.profile.memory.max_tile_bytes },
            self.profile.cycles.total,
        )
    }
}

pub(crate) struct Fitter<'a> {
    pub graph: &'a Graph,
    pub options: &'a Options,
}

impl Fitter<'_> {
    /// The plan that the user asks for; or, if that leaves it open and the default does not fit, the
    /// best that a search finds.
    pub fn plan(&self) -> Result<Plan> {
        let proportion = self.options.memory_proportion.unwrap_or(PROPORTIONS[0]);
        ensure!(
            (0.0..=1.0).contains(&proportion),
            "the memory proportion {proportion} is not from 0 to 1"
        );
        let first = self.lower(self.arrange(self.options.memory_proportion, None)?, proportion)?;
        if first.fits() || self.is_fixed() { Ok(first) } else { self.search(first) }
    }

    /// Why `plan` does not fit, and what would, as far as the graph tells.
    pub fn refuse(&self, mut plan: Plan) -> Result<OutOfMemory> {
        let mut why =
            poptile_lower::overflow(&plan.program).ok_or_else(|| Error::internal("it fits"))?;
        if self.is_fixed() {
            plan = self.search(plan)?;
            if plan.fits() {
                why.remedies.push(Remedy::AutomaticFit);
                return Ok(why);
            }
        }
        // The slices of a loop do not shrink with the batch, so a plan without them may promise more.
        let unsliced = self.lower(self.arrange(None, Some(SEGMENTS[3]))?, PROPORTIONS[0])?;
        why.remedies.extend(plan.largest_batch().max(unsliced.largest_batch()).map(Remedy::Batch));
        let memory = plan.profile.memory;
        // More chips do not help where one value is too large for any.
        let is_held = |variable: &poptile_ipu::Variable| variable.ty.bytes() < self.chip_bytes();
        if plan.program.variables.iter().all(is_held) {
            let chips = memory.total_bytes as f64 / (USABLE * self.chip_bytes() as f64);
            why.remedies.push(Remedy::Ipus((chips.ceil() as usize).max(2)));
        }
        Ok(why)
    }

    fn is_fixed(&self) -> bool {
        self.options.memory_proportion.is_some()
            || (arrange::has_checkpoints(self.graph) && arrange::has_backward_pass(self.graph))
    }

    fn search(&self, first: Plan) -> Result<Plan> {
        let weights = self.graph.inputs().iter().filter(|input| input.kind != InputKind::Data);
        let weights =
            weights.fold(0, |sum, input| self.graph.ty(input.value).bytes().saturating_add(sum));
        let Some(room) = self.chip_bytes().checked_sub(weights) else { return Ok(first) };
        let (first_cycles, mut best) = (first.profile.cycles.total, first);
        let segments =
            if arrange::has_backward_pass(self.graph) { &SEGMENTS[1..] } else { &SEGMENTS[..0] };
        // Each knob is turned alone, and then segments at the proportion that came nearest.
        best = self.turn(best, room, &PROPORTIONS.map(|proportion| (proportion, SEGMENTS[0])))?;
        let at =
            |proportion: f64| Vec::from_iter(segments.iter().map(|&count| (proportion, count)));
        let nearest = best.proportion;
        best = self.turn(best, room, &at(PROPORTIONS[0]))?;
        if !best.fits() && nearest != PROPORTIONS[0] {
            best = self.turn(best, room, &at(nearest))?;
        }
        let chain = |(location, slices): &(Location, usize)| SlicedChain {
            op: location.op().unwrap_or_default().to_owned(),
            scope: location.scope().to_owned(),
            slices: *slices,
        };
        best.fit = Some(Fit {
            memory_proportion: best.proportion,
            sliced: best.arranged.sliced.iter().map(chain).collect(),
            recomputed_ops: best.arranged.recomputed,
            extra_cycles: best.profile.cycles.total.wrapping_sub(first_cycles) as i64,
        });
        Ok(best)
    }

    /// The better of `best` and the first plan that fits among `settings`, each of which has a
    /// proportion and segments. Values may take `room` bytes.
    fn turn(&self, mut best: Plan, room: usize, settings: &[(f64, usize)]) -> Result<Plan> {
        for (position, &(proportion, segments)) in settings.iter().enumerate() {
            let arranged = self.arrange(Some(proportion), Some(segments))?;
            // The last is lowered in any case, so that an error can show how near it comes.
            if arrange::peak_bytes(&arranged.graph) > room && position + 1 < settings.len() {
                continue;
            }
            let plan = self.lower(arranged, proportion)?;
            let (fits, cycles) = (plan.fits(), plan.profile.cycles.total);
            tracing::debug!(
                target: "ir",
                "{segments} segments at a proportion of {proportion}: {:?}, {cycles} cycles",
                plan.profile.memory
            );
            best = std::cmp::min_by_key(best, plan, Plan::rating);
            // Cycles only grow as a knob is turned.
            if fits || (best.fits() && cycles >= best.profile.cycles.total) {
                break;
            }
        }
        Ok(best)
    }

    fn chip_bytes(&self) -> usize {
        self.options.lowering.target.tiles * self.options.lowering.target.bytes_per_tile
    }

    /// Without a proportion, nothing is sliced.
    fn arrange(&self, proportion: Option<f64>, segments: Option<usize>) -> Result<Arranged> {
        // An op has an operand and a result, which share the proportion.
        let share = |proportion: f64| proportion.max(PROPORTIONS[PROPORTIONS.len() - 1]) / 2.0;
        let largest_value =
            proportion.map_or(usize::MAX, |p| (self.chip_bytes() as f64 * share(p)) as usize);
        arrange::arrange(self.graph, Arrangement { largest_value, segments }, &self.options.monitor)
    }

    fn lower(&self, arranged: Arranged, proportion: f64) -> Result<Plan> {
        let graph = arrange::outline(&arranged.graph)?;
        let lowering = poptile_lower::Options {
            memory_proportion: proportion,
            ..self.options.lowering.clone()
        };
        let program = poptile_lower::draft(&graph, &lowering, &self.options.monitor)?;
        let profile =
            tracing::debug_span!("pass", name = "profile").in_scope(|| Profile::of(&program));
        Ok(Plan { graph, program, profile, fit: None, arranged, proportion })
    }
}
