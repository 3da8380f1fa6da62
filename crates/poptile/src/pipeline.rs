//! The stages, and the order in which they are made.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use poptile_aten::{AtenGraph, canonicalize, functionalize};
use poptile_graph::text::{join, print};
use poptile_graph::{Error, Result, TensorType, Weights, ensure, invalid};
use poptile_ipu::{Profile, Verified};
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
    /// The IR after folding, expansion, fusion, scheduling and outlining, with the graph that prepares its weights.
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
    pub tiles: Option<(Arc<Verified>, Profile)>,
}

impl Stages {
    /// Compiles until `last` has been made.
    pub fn up_to(last: Stage, model: &Model, options: &Options) -> Result<Stages> {
        let mut stages = Stages::default();
        let wants = |stage: Stage| stage as u8 <= last as u8;
        options.monitor.report("capture", 0, 1)?;
        let types = options.input_types.clone().or_else(|| model.input_types());
        let types = types.ok_or_else(|| {
            invalid!(
                "the file does not record the types of its inputs ({}); give them",
                model.input_names().join(", ")
            )
        })?;
        match &*model.source {
            Source::Captured(captured) => stages.aten = Some(captured.bind(&types)?),
            Source::Onnx(onnx) => {
                let given = Given::Types(&types);
                stages.ir =
                    Some(onnx.import(given, &model.weights.values, &options.monitor)?.graph);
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
            // What is sliced, recomputed and cut depends on what fits, so this stage ends only with the next.
            let (candidate, plan) = plan::plan(ir, options)?;
            if wants(Stage::Tiles) && !plan.fits() {
                return Err(Error::DoesNotFit(Box::new(plan::refusal(ir, &candidate, plan)?)));
            }
            stages.cuts = Cut::all(ir, &candidate.stages);
            stages.is_pipelined = candidate.stages.overlaps();
            stages.optimized = Some(Optimized { main: plan.arranged.graph, ..candidate.optimized });
            (stages.state, stages.declared, stages.fit) =
                (candidate.state, candidate.declared, plan.fit);
            stages.log(Stage::Optimized, options);
            if wants(Stage::Tiles) {
                let system = poptile_lower::finish(plan.system, &options.monitor)?;
                stages.tiles = Some((Arc::new(system), plan.profile));
                [Stage::Tiles, Stage::Profile]
                    .into_iter()
                    .for_each(|stage| stages.log(stage, options));
            }
        }
        Ok(stages)
    }

    pub fn export_onnx(&self, weights: &Weights, options: &Options) -> Result<Vec<u8>> {
        ensure!(options.purpose.training.is_none(), "training cannot be exported to ONNX");
        poptile_onnx::export(self.ir.as_ref().expect("the `ir` stage has been made"), weights)
    }

    fn log(&self, stage: Stage, options: &Options) {
        tracing::debug!(target: "ir", "stage {stage}:\n{}", self.text(stage, options));
    }

    pub fn text(&self, stage: Stage, options: &Options) -> String {
        let (name, style) = (stage.name(), options.style);
        let text = match stage {
            Stage::Aten => self.aten.as_ref().map(|graph| print(name, graph, style)),
            Stage::Functional => self.functional.as_ref().map(|graph| print(name, graph, style)),
            Stage::Ir => self.ir.as_ref().map(|graph| print(name, graph, style)),
            Stage::Optimized => self.optimized.as_ref().map(|optimized| optimized.text(style)),
            Stage::Tiles => self.tiles.as_ref().map(|(program, _)| program.text(style)),
            Stage::Profile => {
                self.tiles.as_ref().map(|(program, profile)| profile.text(program, style))
            }
        };
        text.unwrap_or_else(|| format!("// This model starts at a later stage than `{name}`.\n"))
    }
}
