//! Automatic fit: trading cycles for memory until a model fits.
//!
//! There are two knobs. A lower memory proportion gives each op less room, and cuts smaller values
//! into slices. More segments make the backward pass keep less and compute more. Before either is
//! turned, the chips of a pipeline that have no room for their stashes recompute their stages.

use poptile_graph::{Error, Location, OutOfMemory, Remedy, Result, ensure};
use poptile_ipu::{ChipProfile, Program};
use poptile_ir::arrange;

use super::candidate::{Candidate, Knobs, Plan};
use crate::{Fit, SlicedChain};

/// The memory proportions to try. The first is the default, as in poplibs.
const PROPORTIONS: [f64; 5] = [0.6, 0.3, 0.15, 0.07, 0.03];

/// The numbers of segments to try. With one, nothing is recomputed.
const SEGMENTS: [usize; 6] = [1, 2, 4, 8, 16, 32];

/// The share of memory that an estimate counts on. The rest is lost to gaps and uneven tiles.
pub(super) const USABLE: f64 = 0.85;

impl Candidate {
    /// The plan that the user asks for.
    pub(super) fn first_plan(&self) -> Result<Plan> {
        let proportion = self.options.memory_proportion;
        for proportion in self.options.lowering.memory_proportions.values().chain(&proportion) {
            ensure!(
                (0.0..=1.0).contains(proportion),
                "the memory proportion {proportion} is not from 0 to 1"
            );
        }
        let main = &self.optimized.main;
        let can_recompute = self.stages.overlaps() && arrange::has_backward_pass(main);
        let mut knobs = Knobs { proportion, ..Knobs::default() };
        if can_recompute && arrange::has_checkpoints(main) {
            knobs.recomputed_stages = self.early_stages(|_| true);
        }
        let first = self.plan(knobs.clone())?;
        let chips = &first.profile.chips;
        let crowded =
            self.early_stages(|ipu| chips.get(ipu).is_some_and(|chip| !chip.memory.fits()));
        if !can_recompute || crowded.len() <= knobs.recomputed_stages.len() {
            return Ok(first);
        }
        let mut plan = self.plan(Knobs { recomputed_stages: crowded, ..knobs })?;
        plan.explain(first.profile.cycles.total);
        Ok(plan)
    }

    /// `first`; or, if it does not fit and the user has left that open, the best that a search
    /// finds.
    pub(super) fn searched(&self, first: Plan) -> Result<Plan> {
        if first.fits() || self.is_fixed() { Ok(first) } else { self.search(first) }
    }

    /// Why `plan` does not fit, and what would, as far as the graph tells.
    pub(super) fn refuse(&self, plan: &Plan) -> Result<OutOfMemory> {
        let mut why =
            poptile_lower::overflow(&plan.system).ok_or_else(|| Error::internal("it fits"))?;
        let search = || {
            let mut open = self.clone();
            open.options.lowering.memory_proportions.clear();
            open.search(plan.clone())
        };
        let searched = self.is_fixed().then(search).transpose()?;
        let plan = searched.as_ref().unwrap_or(plan);
        if plan.fits() {
            why.remedies.push(Remedy::AutomaticFit);
            return Ok(why);
        }
        // The slices of a loop do not shrink with the batch, so a plan without them may promise
        // more.
        let unsliced = self.plan(Knobs {
            proportion: None,
            segments: Some(SEGMENTS[3]),
            ..plan.knobs.clone()
        })?;
        why.remedies.extend(plan.largest_batch().max(unsliced.largest_batch()).map(Remedy::Batch));
        // More chips do not help where one value is too large for any.
        let mut variables = plan.system.chips.iter().flat_map(|chip| &chip.variables);
        if variables.all(|variable| variable.ty.bytes() < self.chip_bytes()) {
            let chips =
                plan.profile.memory.total_bytes as f64 / (USABLE * self.chip_bytes() as f64);
            why.remedies
                .push(Remedy::Ipus((chips.ceil() as usize).max(plan.system.chips.len() + 1)));
        }
        Ok(why)
    }

    /// The stages that have stashes, on the chips that `picks`.
    fn early_stages(&self, picks: impl Fn(usize) -> bool) -> Vec<usize> {
        (0..self.stages.ipus.len() - 1).filter(|&stage| picks(self.stages.ipus[stage])).collect()
    }

    fn is_fixed(&self) -> bool {
        let main = &self.optimized.main;
        self.options.memory_proportion.is_some()
            || !self.options.lowering.memory_proportions.is_empty()
            || (arrange::has_checkpoints(main) && arrange::has_backward_pass(main))
    }

    fn search(&self, first: Plan) -> Result<Plan> {
        let bytes = self.chip_bytes().saturating_mul(self.stages.chips());
        let Some(room) = bytes.checked_sub(self.resident_bytes()) else { return Ok(first) };
        let earlier_cost = first.fit.as_ref().map_or(0, |fit| fit.extra_cycles);
        let first_cycles = first.profile.cycles.total.wrapping_sub(earlier_cost as u64);
        let is_training = arrange::has_backward_pass(&self.optimized.main);
        let segments = if is_training { &SEGMENTS[1..] } else { &[] };
        // Each knob is turned alone, and then segments at the proportion that came nearest.
        let mut best =
            self.turn(first, room, &PROPORTIONS.map(|proportion| (proportion, SEGMENTS[0])))?;
        let at =
            |proportion: f64| Vec::from_iter(segments.iter().map(|&count| (proportion, count)));
        let nearest = best.proportion();
        best = self.turn(best, room, &at(PROPORTIONS[0]))?;
        if !best.fits() && nearest != PROPORTIONS[0] {
            best = self.turn(best, room, &at(nearest))?;
        }
        best.explain(first_cycles);
        Ok(best)
    }

    /// The better of `best` and the first plan that fits among `settings`, each of which has a
    /// proportion and segments. Values may take `room` bytes.
    fn turn(&self, mut best: Plan, room: usize, settings: &[(f64, usize)]) -> Result<Plan> {
        for (position, &(proportion, segments)) in settings.iter().enumerate() {
            let knobs = Knobs {
                proportion: Some(proportion),
                segments: Some(segments),
                ..best.knobs.clone()
            };
            let arranged = self.arrange(&knobs)?;
            // The last is lowered in any case, so that an error can show how near it comes.
            if arrange::peak_bytes(&arranged.whole) > room && position + 1 < settings.len() {
                continue;
            }
            let plan = self.lower(arranged, knobs)?;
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
}

impl Plan {
    fn proportion(&self) -> f64 {
        self.knobs.proportion.unwrap_or(PROPORTIONS[0])
    }

    /// Notes what was chosen, in place of a plan of so many cycles.
    fn explain(&mut self, first_cycles: u64) {
        let chain = |(location, slices): &(Location, usize)| SlicedChain {
            op: location.op().unwrap_or_default().to_owned(),
            scope: location.scope().to_owned(),
            slices: *slices,
        };
        self.fit = Some(Fit {
            memory_proportion: self.proportion(),
            sliced: self.arranged.sliced.iter().map(chain).collect(),
            recomputed_ops: self.arranged.recomputed,
            extra_cycles: self.profile.cycles.total.wrapping_sub(first_cycles) as i64,
        });
    }

    /// An estimate of the largest batch that would fit.
    fn largest_batch(&self) -> Option<usize> {
        let share = |(program, chip): (&Program, &ChipProfile)| {
            let resident = program.high_water(|variable| variable.is_resident());
            let fixed = resident.into_iter().max().unwrap_or(0) + chip.memory.overhead_tile_bytes;
            chip.memory.available_tile_bytes.saturating_sub(fixed) as f64
                / chip.memory.max_tile_bytes.saturating_sub(fixed).max(1) as f64
        };
        let shares = self.system.chips.iter().zip(&self.profile.chips).map(share);
        arrange::largest_batch(&self.arranged.whole, shares.reduce(f64::min)? * USABLE)
    }
}
