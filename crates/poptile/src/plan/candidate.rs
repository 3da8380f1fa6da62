//! A model that is optimized for one set of stages, and the ways to lower it.

use poptile_graph::{InputKind, Result, TensorType, Weights};
use poptile_ipu::{Port, Profile, System};
use poptile_ir::arrange::{self, Arranged, Arrangement};
use poptile_ir::chips::Stages;
use poptile_ir::{Graph, Optimized, RANDOM_STATE, Specialized};

use crate::{Fit, Options, TensorKind};

/// No value is sliced that takes less than this share of a chip.
const LEAST_SLICED: f64 = 0.015;

#[derive(Clone)]
pub(crate) struct Candidate {
    pub options: Options,
    pub stages: Stages,
    /// Its main graph has yet to be arranged.
    pub optimized: Optimized,
    /// The weights that the compiler adds, with their first values.
    pub state: Weights,
    /// The types of the inputs and the outputs of one batch, before complex numbers become pairs.
    pub declared: [Vec<TensorType>; 2],
}

/// How much time one plan trades for memory.
#[derive(Clone, Debug, Default)]
pub(super) struct Knobs {
    /// Without one, nothing is sliced.
    pub proportion: Option<f64>,
    /// Without them, the user's checkpoints count.
    pub segments: Option<usize>,
    pub recomputed_stages: Vec<usize>,
}

/// One way to lower a candidate, which may not fit.
#[derive(Clone)]
pub(crate) struct Plan {
    pub arranged: Arranged,
    pub system: System,
    pub profile: Profile,
    /// Set if a search has found it.
    pub fit: Option<Fit>,
    pub(super) knobs: Knobs,
}

impl Plan {
    pub fn fits(&self) -> bool {
        self.profile.memory.fits()
    }

    /// Among plans that fit the fastest is best, and among the others the smallest.
    pub(super) fn rating(&self) -> (usize, u64) {
        (
            if self.fits() { 0 } else { self.profile.memory.max_tile_bytes },
            self.profile.cycles.total,
        )
    }
}

impl Candidate {
    pub(super) fn new(ir: &Graph, stages: Stages, options: &Options) -> Result<Candidate> {
        Candidate::of_labelled(&stages.label(ir)?, stages, options)
    }

    pub(super) fn of_labelled(ir: &Graph, stages: Stages, options: &Options) -> Result<Candidate> {
        let (passes, mut rest) = (&options.purpose.passes, Default::default());
        let graph = passes.run("specialize", ir, |ir| {
            let Specialized { graph, state, sharded, declared } =
                poptile_ir::specialize(ir, &options.purpose, &options.hosting.monitor)?;
            rest = (state, sharded, declared);
            Ok(graph)
        })?;
        let (state, sharded, declared) = rest;
        let optimized = poptile_ir::optimize_with(&graph, passes, &options.hosting.monitor)?;
        let (mut options, main) = (options.clone(), &optimized.main);
        let (lowering, off_chip) = (&mut options.lowering, &options.chips.off_chip);
        for input in
            main.inputs().iter().filter(|x| x.kind != InputKind::Data && x.name != RANDOM_STATE)
        {
            let is_state = state.contains_key(&input.name);
            let kind = if is_state { TensorKind::OptimizerState } else { TensorKind::Weights };
            if off_chip.get(&kind).is_some_and(|&least| main.ty(input.value).elements() >= least) {
                lowering.off_chip.insert(input.name.clone());
            }
        }
        // With traps on, any op can fail. But what lives off the chip must not all wait on it.
        lowering.stores_early = !options.floats.traps || !lowering.off_chip.is_empty();
        lowering.least_off_chip_sum = off_chip.get(&TensorKind::Accumulators).copied();
        lowering.sharded =
            sharded.iter().map(|name| Port::new(name, state[name].ty().clone())).collect();
        Ok(Candidate { options, stages, optimized, state, declared })
    }

    pub(super) fn chip_bytes(&self) -> usize {
        self.options.lowering.target.tiles * self.options.lowering.target.bytes_per_tile
    }

    /// The bytes of the weights that stay on the tiles.
    pub(super) fn resident_bytes(&self) -> usize {
        let (graph, off_chip) = (&self.optimized.main, &self.options.lowering.off_chip);
        let weights = graph
            .inputs()
            .iter()
            .filter(|x| x.kind != InputKind::Data && !off_chip.contains(&x.name));
        weights.fold(0, |sum, input| graph.ty(input.value).bytes().saturating_add(sum))
    }

    pub(super) fn arrange(&self, knobs: &Knobs) -> Result<Arranged> {
        let own = self.options.lowering.memory_proportions.values().copied();
        // An op has an operand and a result, which share the proportion.
        let share = own
            .chain(knobs.proportion)
            .reduce(f64::min)
            .map(|least| (least / 2.0).max(LEAST_SLICED));
        let arrangement = Arrangement {
            largest_value: share
                .map_or(usize::MAX, |share| (self.chip_bytes() as f64 * share) as usize),
            segments: knobs.segments,
            recomputed_stages: &knobs.recomputed_stages,
            least_off_chip: self.options.chips.off_chip.get(&TensorKind::Activations).copied(),
            stages: &self.stages,
            passes: &self.options.purpose.passes,
        };
        arrange::arrange(&self.optimized.main, arrangement, &self.options.hosting.monitor)
    }

    pub(super) fn lower(&self, arranged: Arranged, knobs: Knobs) -> Result<Plan> {
        let mut lowering = self.options.lowering.clone();
        lowering.memory_proportion = knobs.proportion.unwrap_or(lowering.memory_proportion);
        let system =
            poptile_lower::draft(&arranged.graph, &lowering, &self.options.hosting.monitor)?;
        let profile =
            tracing::debug_span!("pass", name = "profile").in_scope(|| Profile::of(&system));
        Ok(Plan { arranged, system, profile, fit: None, knobs })
    }

    pub(super) fn plan(&self, knobs: Knobs) -> Result<Plan> {
        self.lower(self.arrange(&knobs)?, knobs)
    }
}
