//! The stages, and the order in which they are made.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use poptile_aten::{AtenGraph, CustomOp, canonicalize, functionalize};
use poptile_graph::text::{Style, dot, join, print};
use poptile_graph::{Error, OutOfMemory, Result, TensorType, Weights, ensure, invalid};
use poptile_ipu::{Profile, System, Verified};
use poptile_ir::Optimized;
use poptile_onnx::Given;

use crate::model::Source;
use crate::{Cut, Fit, Model, Options, plan};

/// A form that a model passes through. Each has a text that depends only on the graph and the
/// options: never on weights, paths, time or the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// The captured graph of aten ops.
    Aten,
    /// The same, with in-place ops and writes through views resolved into pure data flow.
    Functional,
    /// The PopART-like IR.
    Ir,
    /// The IR after folding, expansion, fusion, scheduling and outlining, with the graph that
    /// prepares its weights.
    Optimized,
    /// The tile program: variables with layouts and addresses, and steps.
    Tiles,
    /// Cycles and bytes.
    Profile,
}

impl Stage {
    /// The stages in order.
    pub const ALL: &[Stage] = &[
        Stage::Aten,
        Stage::Functional,
        Stage::Ir,
        Stage::Optimized,
        Stage::Tiles,
        Stage::Profile,
    ];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Stage::Aten => "aten",
            Stage::Functional => "functional",
            Stage::Ir => "ir",
            Stage::Optimized => "optimized",
            Stage::Tiles => "tiles",
            Stage::Profile => "profile",
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Stage {
    type Err = Error;

    fn from_str(name: &str) -> Result<Stage> {
        let found = Stage::ALL.iter().copied().find(|stage| stage.name() == name);
        found.ok_or_else(|| {
            invalid!("unknown stage `{name}`; the stages are {}", join(Stage::ALL, ", "))
        })
    }
}

/// The stages made so far. A model that starts at `ir` has none before it.
#[derive(Debug, Default)]
pub(crate) struct Stages {
    aten: Option<AtenGraph>,
    functional: Option<AtenGraph>,
    pub ir: Option<poptile_ir::Graph>,
    /// The weights that the compiler adds, with their first values.
    pub state: Weights,
    /// The types of the inputs and the outputs of one batch, before complex numbers become pairs.
    pub declared: [Vec<TensorType>; 2],
    pub optimized: Option<Optimized>,
    pub fit: Option<Fit>,
    pub cuts: Vec<Cut>,
    pub is_pipelined: bool,
    /// The batches of one call, over all replicas.
    pub batches: usize,
    pub tiles: Option<(Tiles, Profile)>,
    /// Why the tile programs do not fit, if they are a draft.
    pub refusal: Option<OutOfMemory>,
}

#[derive(Debug)]
pub(crate) enum Tiles {
    Verified(Arc<Verified>),
    Draft(System),
}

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

impl Stages {
    /// Compiles until the goal has been reached.
    pub fn up_to(goal: Goal, model: &Model, options: &Options) -> Result<Stages> {
        let mut stages = Stages::default();
        let wants = |stage: Stage| !matches!(goal, Goal::Stage(last) if stage as u8 > last as u8);
        options.purpose.passes.check()?;
        options.monitor.report("capture", 0, 1)?;
        let types = options.input_types.clone().or_else(|| model.input_types());
        let types = types.ok_or_else(|| {
            invalid!(
                "the file does not record the types of its inputs ({}); give them",
                model.input_names().join(", ")
            )
        })?;
        match &*model.source {
            Source::Captured(captured) => {
                stages.aten = Some(captured.bind_with(&types, &options.custom_ops)?)
            }
            Source::Onnx(onnx) => {
                let custom = |name: &str, arguments: &[_], types: &[&_], at: &_| {
                    let graph =
                        CustomOp::find(&options.custom_ops, name)?.graph(arguments, types, at);
                    Some(graph.and_then(|graph| canonicalize(&graph)))
                };
                let (given, weights) = (Given::Types(&types), &model.weights.values);
                stages.ir =
                    Some(onnx.import_with(given, weights, &custom, &options.monitor)?.graph);
            }
            Source::Aten(graph) => stages.aten = Some(graph.clone()),
            Source::Ir(graph) => stages.ir = Some(graph.clone()),
        }
        if let (Source::Aten(_) | Source::Ir(_), Some(declared)) =
            (&*model.source, model.input_types())
        {
            ensure!(
                types == declared,
                "the graph takes ({}), but got ({})",
                join(declared, ", "),
                join(types, ", ")
            );
        }

        stages.log(Stage::Aten, options);
        if let Some(aten) = stages.aten.as_ref().filter(|_| wants(Stage::Functional)) {
            stages.functional = Some(functionalize(aten)?);
            stages.log(Stage::Functional, options);
        }
        if let Some(functional) = stages.functional.as_ref().filter(|_| wants(Stage::Ir)) {
            stages.ir = Some(canonicalize(functional)?);
            stages.log(Stage::Ir, options);
        }
        if let Some(ir) = stages.ir.as_ref().filter(|_| wants(Stage::Optimized)) {
            for name in
                options.purpose.training.iter().flat_map(|training| training.named_parameters())
            {
                model.weights.port(name)?;
            }
            // What is sliced, recomputed and cut depends on what fits, so this stage ends only with
            // the next.
            let ir = &plan::with_first_passes(ir, options)?;
            let (candidate, plan) = plan::plan(ir, options)?;
            if wants(Stage::Tiles) && !plan.fits() {
                let why = plan::refusal(ir, &candidate, &plan)?;
                if goal != Goal::Draft {
                    return Err(Error::DoesNotFit(Box::new(why)));
                }
                stages.refusal = Some(why);
            }
            let accumulation = options.purpose.training.as_ref().map_or(1, |x| x.accumulation());
            stages.batches =
                options.lowering.iterations.get() * accumulation * plan.system.replicas;
            (stages.cuts, stages.is_pipelined) =
                (Cut::all(ir, &candidate.stages), candidate.stages.overlaps());
            stages.optimized = Some(Optimized { main: plan.arranged.graph, ..candidate.optimized });
            (stages.state, stages.declared, stages.fit) =
                (candidate.state, candidate.declared, plan.fit);
            stages.log(Stage::Optimized, options);
            if wants(Stage::Tiles) {
                let tiles = match stages.refusal {
                    Some(_) => Tiles::Draft(plan.system),
                    None => Tiles::Verified(Arc::new(poptile_lower::finish(
                        plan.system,
                        &options.monitor,
                    )?)),
                };
                stages.tiles = Some((tiles, plan.profile));
                stages.log(Stage::Tiles, options);
                stages.log(Stage::Profile, options);
            }
        }
        Ok(stages)
    }

    /// The tile programs, which must have been made, and what they cost.
    pub fn lowered(&self) -> (&System, &Profile) {
        match self.tiles.as_ref().expect("the last stage has been made") {
            (Tiles::Verified(system), profile) => (system, profile),
            (Tiles::Draft(system), profile) => (system, profile),
        }
    }

    pub fn has(&self, stage: Stage) -> bool {
        match stage {
            Stage::Aten | Stage::Functional => self.aten.is_some(),
            Stage::Ir => self.ir.is_some(),
            Stage::Optimized => self.optimized.is_some(),
            Stage::Tiles | Stage::Profile => self.tiles.is_some(),
        }
    }

    pub fn dot(&self, stage: Stage, style: Style) -> Result<String> {
        let text = match stage {
            Stage::Aten => self.aten.as_ref().map(|graph| dot(graph, style)),
            Stage::Functional => self.functional.as_ref().map(|graph| dot(graph, style)),
            Stage::Ir => self.ir.as_ref().map(|graph| dot(graph, style)),
            Stage::Optimized => self.optimized.as_ref().map(|all| dot(&all.main, style)),
            Stage::Tiles | Stage::Profile => {
                return Err(invalid!("the stage `{stage}` is no graph, so it has no DOT form"));
            }
        };
        text.ok_or_else(|| invalid!("the model starts at a later stage than `{stage}`"))
    }

    pub fn export_onnx(&self, weights: &Weights, options: &Options) -> Result<Vec<u8>> {
        ensure!(options.purpose.training.is_none(), "training cannot be exported to ONNX");
        poptile_onnx::export(self.ir.as_ref().expect("the `ir` stage has been made"), weights)
    }

    fn log(&self, stage: Stage, options: &Options) {
        tracing::debug!(target: "ir", "stage {stage}:\n{}", self.text(stage, options.style));
    }

    pub fn text(&self, stage: Stage, style: Style) -> String {
        let (name, lowered) = (stage.name(), self.tiles.is_some().then(|| self.lowered()));
        let text = match stage {
            Stage::Aten => self.aten.as_ref().map(|graph| print(name, graph, style)),
            Stage::Functional => self.functional.as_ref().map(|graph| print(name, graph, style)),
            Stage::Ir => self.ir.as_ref().map(|graph| print(name, graph, style)),
            Stage::Optimized => self.optimized.as_ref().map(|optimized| optimized.text(style)),
            Stage::Tiles => lowered.map(|(system, _)| system.text(style)),
            Stage::Profile => lowered.map(|(system, profile)| profile.text(system, style)),
        };
        text.unwrap_or_else(|| format!("// This model starts at a later stage than `{name}`.\n"))
    }
}
