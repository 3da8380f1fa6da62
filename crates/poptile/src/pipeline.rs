//! The order in which the stages are made.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use poptile_aten::{CustomOp, canonicalize, explain_unknown_gradients, functionalize};
use poptile_graph::text::{self, Style, join};
use poptile_graph::{Error, Location, OutOfMemory, Result, Weights, ensure, invalid};
use poptile_ir::{Graph, Node};
use poptile_onnx::Given;
use poptile_passes::{Optimized, Purpose};
use poptile_plan::fit::{self, Attempt};
use poptile_plan::{Partition, does_work};

use crate::cache::Entry;
use crate::executable::Parts;
use crate::model::Source;
use crate::stages::{Choices, Stages, Tiles};
use crate::{Cut, Executable, Fit, Model, Options, SlicedChain, Stage};

/// How far to compile.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Goal {
    Stage(Stage),
    /// To the end, whether or not the model fits.
    Draft,
}

impl From<Stage> for Goal {
    fn from(stage: Stage) -> Goal {
        Goal::Stage(stage)
    }
}

impl Goal {
    fn wants(self, stage: Stage) -> bool {
        !matches!(self, Goal::Stage(last) if stage as u8 > last as u8)
    }
}

impl Executable {
    pub(crate) fn compile(model: &Model, options: &Options) -> Result<Executable> {
        let start = Instant::now();
        let stages = Stages::up_to(Stage::Profile.into(), model, options)?;
        let mut weights = match (&*model.source, &stages.ir) {
            (Source::Onnx(_), Some(graph)) => model.weights.taken_by(graph),
            _ => model.weights.clone(),
        };
        let Purpose { weight_groups, replication, .. } = &options.compile.purpose;
        for port in &mut weights.ports {
            let groups = weight_groups.get(&port.name).map(|it| replication.replicas / it.size);
            port.ty.shape.splice(..0, groups);
        }
        let mut settings = options.settings();
        if options.compile.finds_ipus {
            let chips = stages.lowered().0.chips.len();
            settings.automatic_ipus = chips.try_into().ok().filter(|_| chips > 1);
        }
        let parts = Parts {
            weights: weights.with(&stages.state),
            stages: Arc::new(stages),
            settings,
            hosting: options.hosting.clone(),
            options: Some(options.clone()),
            saved: Default::default(),
        };
        let executable = Executable::new(parts, || model.load_time + start.elapsed())?;
        let (report, system) = (&executable.0.report, &executable.0.system);
        tracing::info!(
            target: "ir",
            "compiled {} steps for {} in {:.3} s: {} cycles, {} bytes on the fullest tile",
            system.chips.iter().map(|chip| chip.step_count()).sum::<usize>(),
            report.target,
            report.compile_seconds,
            report.cycles.total,
            report.memory.max_tile_bytes
        );
        Ok(executable)
    }

    /// [`Model::export_onnx`], with these weights in place of the executable's.
    #[doc(hidden)]
    pub fn export_onnx(&self, weights: &Weights) -> Result<Vec<u8>> {
        let Parts { stages, settings, weights: stored, .. } = &self.0.parts;
        let all = stored.values.clone().into_iter().chain(weights.clone()).collect();
        stages.export_onnx(&all, settings)
    }
}

impl Stages {
    /// Compiles until the goal has been reached.
    pub fn up_to(goal: Goal, model: &Model, options: &Options) -> Result<Stages> {
        options.compile.purpose.passes.check()?;
        options.hosting.monitor.report("capture", 0, 1)?;
        let mut stages = Stages::of_front_end(goal, model, options)?;
        let Some(ir) = stages.ir.take_if(|_| goal.wants(Stage::Optimized)) else {
            return Ok(stages);
        };
        for name in options.compile.purpose.training.iter().flat_map(|it| it.named_parameters()) {
            model.weights.port(name)?;
        }
        let entry = Entry::of(&ir, options);
        if !entry.as_ref().map_or(Ok(false), |entry| entry.restore(&mut stages, options))? {
            stages.plan(goal, &ir, options).map_err(explain_unknown_gradients)?;
            entry.inspect(|entry| entry.store(&stages));
        }
        stages.ir = Some(ir);
        let late = [Stage::Optimized, Stage::Tiles, Stage::Profile];
        late.into_iter().filter(|&x| goal.wants(x)).for_each(|stage| stages.log(stage, options));
        Ok(stages)
    }

    /// The stages up to `ir`.
    fn of_front_end(goal: Goal, model: &Model, options: &Options) -> Result<Stages> {
        let types = model.input_types_under(options)?;
        if let (Source::Aten(_) | Source::Ir(_), Some(declared)) =
            (&*model.source, model.input_types())
        {
            let (taken, given) = (join(&declared, ", "), join(&types, ", "));
            ensure!(types == declared, "the graph takes ({taken}), but got ({given})");
        }
        let mut stages = Stages::default();
        let aten = match &*model.source {
            Source::Captured(captured) => captured.bind_with(
                &types,
                &options.custom_ops,
                options.compile.purpose.training.is_some(),
            )?,
            Source::Aten(graph) => graph.clone(),
            Source::Ir(graph) => return Ok(Stages { ir: Some(graph.clone()), ..stages }),
            Source::Onnx(onnx) => {
                let custom = |name: &str, arguments: &[_], types: &[&_], at: &_| {
                    let graph =
                        CustomOp::find(&options.custom_ops, name)?.graph(arguments, types, at);
                    Some(graph.and_then(|graph| canonicalize(&graph)))
                };
                let (given, weights) = (Given::Types(&types), &model.weights.values);
                let imported =
                    onnx.import_with(given, weights, &custom, &options.hosting.monitor)?;
                return Ok(Stages { ir: Some(imported.graph), ..stages });
            }
        };
        let log = |stage: Stage, graph: &dyn crate::stages::Shown| {
            let style = options.hosting.style;
            tracing::debug!(target: "ir", "stage {stage}:\n{}", graph.text(stage, style));
        };
        log(Stage::Aten, &aten);
        if goal.wants(Stage::Functional) {
            let functional = functionalize(&aten)?;
            log(Stage::Functional, &functional);
            stages.ir = goal.wants(Stage::Ir).then(|| canonicalize(&functional)).transpose()?;
            stages.ir.iter().for_each(|ir| log(Stage::Ir, ir));
            stages.early.push((Stage::Functional, Box::new(functional)));
        }
        stages.early.push((Stage::Aten, Box::new(aten)));
        Ok(stages)
    }

    /// Adds the stages after `ir`. What is sliced, recomputed and cut depends on what fits, so
    /// `optimized` ends only with the next.
    fn plan(&mut self, goal: Goal, ir: &Graph, options: &Options) -> Result<()> {
        let (ir, monitor) =
            (&fit::with_first_passes(ir, &options.compile)?, &options.hosting.monitor);
        options.compile.purpose.replication.check_collectives(ir)?;
        let (candidate, attempt) =
            fit::best(ir, &options.compile.for_planning()?, poptile_lower::backend(monitor))?;
        let fit = fit_of(&attempt);
        let tiles = match goal.wants(Stage::Tiles).then(|| poptile_lower::overflow(&attempt.system))
        {
            None => None,
            Some(None) => {
                Some(Tiles::Verified(Arc::new(poptile_lower::finish(attempt.system, monitor)?)))
            }
            Some(Some(mut why)) => {
                if !options.hosting.skips_remedies {
                    why.remedies = fit::remedies(ir, &candidate, &attempt)?;
                }
                for &remedy in &why.remedies {
                    if let poptile_graph::Remedy::Batch(size) = remedy {
                        why.smaller_inputs = fit::smaller_inputs(ir, size);
                    }
                }
                why.front_end = options.hosting.front_end;
                if goal != Goal::Draft {
                    return Err(Error::DoesNotFit(Box::new(why)));
                }
                Some(Tiles::Draft(attempt.system, Box::new(why)))
            }
        };
        let accumulation =
            options.compile.purpose.training.as_ref().map_or(1, |x| x.accumulation());
        let runs = options.compile.iterations().get().saturating_mul(accumulation);
        self.choices = Choices {
            declared: candidate.declared,
            pieces: candidate.pieces,
            fit,
            cuts: cuts_of(ir, &candidate.stages),
            is_pipelined: candidate.stages.overlaps(),
            batches: runs.saturating_mul(
                options.compile.purpose.replication.replicas / options.compile.input_group.size,
            ),
        };
        self.optimized = Some(Optimized { main: attempt.arranged.graph, ..candidate.optimized });
        (self.state, self.tiles) = (candidate.state, tiles.map(|tiles| (tiles, attempt.profile)));
        Ok(())
    }

    /// Why the tile programs do not fit, if they are a draft.
    pub fn refusal(&self) -> Option<&OutOfMemory> {
        if let Some((Tiles::Draft(_, why), _)) = &self.tiles { Some(why) } else { None }
    }

    pub fn has(&self, stage: Stage) -> bool {
        match stage {
            Stage::Optimized => self.optimized.is_some(),
            Stage::Tiles | Stage::Profile => self.tiles.is_some(),
            _ => self.shown(stage).is_some(),
        }
    }

    pub fn require(&self, stage: Stage) -> Result<()> {
        ensure!(self.has(stage), "the model starts at a later stage than `{stage}`");
        Ok(())
    }

    pub fn dot(&self, stage: Stage, style: Style) -> Result<String> {
        self.require(stage)?;
        match (stage, self.shown(stage)) {
            (_, Some(shown)) => shown.dot(style),
            (Stage::Optimized, _) => Ok(text::dot(&self.optimized().main, style)),
            _ => Err(invalid!("the stage `{stage}` is no graph, so it has no DOT form")),
        }
    }

    /// The graph of the `ir` stage, which a saved executable reads from its text.
    pub fn ir(&self) -> Result<Cow<'_, Graph>> {
        if let Some(ir) = &self.ir {
            return Ok(Cow::Borrowed(ir));
        }
        let saved = self.text(Stage::Ir, Style { sources: true, marks: false });
        text::parse(&saved).map(Cow::Owned).map_err(|error| {
            error
                .context("use the model's own file, since the executable's `ir` does not read back")
        })
    }

    fn log(&self, stage: Stage, options: &Options) {
        tracing::debug!(target: "ir", "stage {stage}:\n{}", self.text(stage, options.hosting.style));
    }
}

/// What a search has chosen, for the report.
fn fit_of(attempt: &Attempt) -> Option<Fit> {
    let chain = |(location, slices): &(Location, usize)| SlicedChain {
        op: location.op().unwrap_or_default().to_owned(),
        scope: location.scope().to_owned(),
        slices: *slices,
    };
    Some(Fit {
        extra_cycles: attempt.extra_cycles()?,
        memory_proportion: attempt.proportion(),
        sliced: attempt.arranged.sliced.iter().map(chain).collect(),
        recomputed_ops: attempt.arranged.recomputed,
        streams_optimizer_state: attempt.streams_state(),
    })
}

/// The layers of each stage, once for each of its chips, for the report.
fn cuts_of(ir: &Graph, stages: &Partition) -> Vec<Cut> {
    let name = |node: &Node| match node.location.scope() {
        "" => node.origin().op().unwrap_or_default().to_owned(),
        scope => scope.to_owned(),
    };
    let mut ends = vec![None::<[&Node; 2]>; stages.ipus.len()];
    for (at, node) in ir.nodes().iter().enumerate().filter(|(_, node)| does_work(node)) {
        let spanned = stages.spans.get(&at).into_iter().flatten().map(|&(stage, _)| stage);
        for stage in spanned.chain([stages.of_nodes[at]]) {
            ends[stage] = Some([ends[stage].map_or(node, |[first, _]| first), node]);
        }
    }
    let cut = |(ends, row): (Option<[&Node; 2]>, &usize)| {
        let [first, last] = ends.map(|ends| ends.map(name)).unwrap_or_default();
        let chips = row * stages.width..(row + 1) * stages.width;
        chips.map(move |ipu| Cut { ipu, first: first.clone(), last: last.clone() })
    };
    ends.into_iter().zip(&stages.ipus).flat_map(cut).collect()
}
