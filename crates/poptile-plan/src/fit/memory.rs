//! Automatic fit: trading cycles for memory until a model fits.
//!
//! There are two settings. A lower memory proportion gives each op less room, and cuts smaller values
//! into slices. More segments make the backward pass keep less and compute more. Before either is
//! changed, the chips of a pipeline that have no room for their stashes recompute their stages.

use poptile_graph::{Remedy, Result, ensure};
use poptile_ipu::{ChipProfile, Program};

use super::candidate::{Attempt, Candidate, Tradeoff};
use crate::arrange;
use crate::splits::DEFAULT_PROPORTION;

/// The memory proportions to try.
const PROPORTIONS: [f64; 5] = [DEFAULT_PROPORTION, 0.3, 0.15, 0.07, 0.03];

/// The numbers of segments to try. With one, nothing is recomputed.
const SEGMENTS: [usize; 6] = [1, 2, 4, 8, 16, 32];

/// The share of memory that an estimate counts on. The rest is lost to gaps and uneven tiles.
pub(super) const USABLE: f64 = 0.85;

impl Candidate<'_> {
    /// The attempt with the user's settings.
    pub(super) fn first_attempt(&self) -> Result<Attempt> {
        let proportion = self.options.memory_proportion;
        for proportion in self.options.memory_proportions.values().chain(&proportion) {
            ensure!(
                (0.0..=1.0).contains(proportion),
                "the memory proportion {proportion} is not from 0 to 1"
            );
        }
        let main = &self.optimized.main;
        let can_recompute = self.stages.overlaps() && arrange::has_backward_pass(main);
        let mut tradeoff = Tradeoff { proportion, ..Tradeoff::default() };
        if can_recompute && arrange::has_checkpoints(main) {
            tradeoff.recomputed_stages = self.early_stages(|_| true);
        }
        let first = self.attempt(tradeoff.clone())?;
        let chips = &first.profile.chips;
        let crowded =
            self.early_stages(|ipu| chips.get(ipu).is_some_and(|chip| !chip.memory.fits()));
        if !can_recompute || crowded.len() <= tradeoff.recomputed_stages.len() {
            return Ok(first);
        }
        let mut attempt = self.attempt(Tradeoff { recomputed_stages: crowded, ..tradeoff })?;
        attempt.replaces(first.profile.cycles.total);
        Ok(attempt)
    }

    /// `first`; or, if it does not fit and the user has left that open, the best that a search
    /// finds.
    pub(super) fn searched(&self, first: Attempt) -> Result<Attempt> {
        if first.fits() || self.is_fixed() { Ok(first) } else { self.search(first) }
    }

    /// What would make an attempt fit that does not, as far as the graph tells.
    pub(super) fn remedies(&self, attempt: &Attempt) -> Result<Vec<Remedy>> {
        let search = || {
            let mut open = self.clone();
            open.options.memory_proportions.clear();
            open.search(attempt.clone())
        };
        let searched = self.is_fixed().then(search).transpose()?;
        let attempt = searched.as_ref().unwrap_or(attempt);
        if attempt.fits() {
            return Ok(vec![Remedy::AutomaticFit]);
        }
        // The slices of a loop do not shrink with the batch, so an attempt without them may promise
        // more.
        let unsliced = self.attempt(Tradeoff {
            proportion: None,
            segments: Some(SEGMENTS[3]),
            ..attempt.tradeoff.clone()
        })?;
        let batch = attempt.largest_batch().max(unsliced.largest_batch());
        let mut remedies = Vec::from_iter(batch.map(Remedy::Batch));
        // More chips do not help where one value is too large for any.
        let mut variables = attempt.system.chips.iter().flat_map(|chip| &chip.variables);
        if variables.all(|variable| variable.ty.bytes() < self.chip_bytes()) {
            let chips =
                attempt.profile.memory.total_bytes as f64 / (USABLE * self.chip_bytes() as f64);
            remedies
                .push(Remedy::Ipus((chips.ceil() as usize).max(attempt.system.chips.len() + 1)));
        }
        Ok(remedies)
    }

    /// The stages that have stashes, on the chips that `picks`.
    fn early_stages(&self, picks: impl Fn(usize) -> bool) -> Vec<usize> {
        (0..self.stages.ipus.len() - 1).filter(|&stage| picks(self.stages.ipus[stage])).collect()
    }

    fn is_fixed(&self) -> bool {
        let main = &self.optimized.main;
        self.options.memory_proportion.is_some()
            || !self.options.memory_proportions.is_empty()
            || (arrange::has_checkpoints(main) && arrange::has_backward_pass(main))
    }

    fn search(&self, first: Attempt) -> Result<Attempt> {
        let bytes = self.chip_bytes().saturating_mul(self.stages.chips());
        let Some(room) = bytes.checked_sub(self.resident_bytes()) else { return Ok(first) };
        let earlier_cost = first.extra_cycles.unwrap_or(0);
        let first_cycles = first.profile.cycles.total.wrapping_sub(earlier_cost as u64);
        let is_training = arrange::has_backward_pass(&self.optimized.main);
        let segments = if is_training { &SEGMENTS[1..] } else { &[] };
        // Each setting is changed alone, and then segments at the proportion that came nearest.
        let mut best =
            self.try_each(first, room, &PROPORTIONS.map(|proportion| (proportion, SEGMENTS[0])))?;
        let at =
            |proportion: f64| Vec::from_iter(segments.iter().map(|&count| (proportion, count)));
        let nearest = best.proportion();
        best = self.try_each(best, room, &at(PROPORTIONS[0]))?;
        if !best.fits() && nearest != PROPORTIONS[0] {
            best = self.try_each(best, room, &at(nearest))?;
        }
        best.replaces(first_cycles);
        Ok(best)
    }

    /// The better of `best` and the first attempt that fits among `settings`, each of which has a
    /// proportion and segments. Values may take `room` bytes.
    fn try_each(
        &self,
        mut best: Attempt,
        room: usize,
        settings: &[(f64, usize)],
    ) -> Result<Attempt> {
        for (position, &(proportion, segments)) in settings.iter().enumerate() {
            let tradeoff = Tradeoff {
                proportion: Some(proportion),
                segments: Some(segments),
                ..best.tradeoff.clone()
            };
            let arranged = self.arrange(&tradeoff)?;
            // The last is lowered in any case, so that an error can show how near it comes.
            if arrange::peak_bytes(&arranged.whole) > room && position + 1 < settings.len() {
                continue;
            }
            let attempt = self.lower(arranged, tradeoff)?;
            let (fits, cycles) = (attempt.fits(), attempt.profile.cycles.total);
            tracing::debug!(
                target: "ir",
                "{segments} segments at a proportion of {proportion}: {:?}, {cycles} cycles",
                attempt.profile.memory
            );
            best = std::cmp::min_by_key(best, attempt, Attempt::rating);
            // Cycles only grow along the list.
            if fits || (best.fits() && cycles >= best.profile.cycles.total) {
                break;
            }
        }
        Ok(best)
    }
}

impl Attempt {
    /// Notes that it takes the place of a first attempt of so many cycles.
    fn replaces(&mut self, first_cycles: u64) {
        self.extra_cycles = Some(self.profile.cycles.total.wrapping_sub(first_cycles) as i64);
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
