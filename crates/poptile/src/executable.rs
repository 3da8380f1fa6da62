//! A compiled model.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use poptile_graph::{InputKind, Result};
use poptile_ipu::Port;
use poptile_ir::{Op, Optimized};
use poptile_sim::Simulator;

use crate::boundary::Ports;
use crate::model::{Source, WeightSet};
use crate::pipeline::{Stages, Tiles};
use crate::{Mode, Model, Options, Report, Session, SessionOptions, Stage};

/// A model compiled for a chip. It holds no tile memory, is `Send + Sync`, and is cheap to clone.
#[derive(Clone)]
pub struct Executable(pub(crate) Arc<Compiled>);

pub(crate) struct Compiled {
    pub stages: Arc<Stages>,
    pub simulator: Arc<Simulator>,
    pub ports: Ports,
    pub weights: WeightSet,
    pub options: Options,
    report: Report,
}

impl Compiled {
    pub fn ir(&self) -> &poptile_ir::Graph {
        self.stages.ir.as_ref().expect("an executable has every stage from `ir` on")
    }

    pub fn optimized(&self) -> &Optimized {
        self.stages.optimized.as_ref().expect("an executable has every stage from `ir` on")
    }
}

impl Executable {
    pub(crate) fn compile(model: &Model, options: &Options) -> Result<Executable> {
        let start = Instant::now();
        let stages = Stages::up_to(Stage::Profile.into(), model, options)?;
        let Some((Tiles::Verified(program), _)) = &stages.tiles else {
            unreachable!("the last stage has been made, and fits")
        };
        let simulator = tracing::debug_span!("pass", name = "resolve")
            .in_scope(|| Simulator::new(program.clone(), &options.monitor))?;
        let report = Report::new(&stages, model.load_time + start.elapsed());
        tracing::info!(
            target: "ir",
            "compiled {} steps for {} in {:.3} s: {} cycles, {} bytes on the fullest tile",
            program.chips.iter().map(|chip| chip.steps.len()).sum::<usize>(), report.target, report.compile_seconds, report.cycles.total, report.memory.max_tile_bytes
        );
        let weights = match (&*model.source, &stages.ir) {
            (Source::Onnx(_), Some(graph)) => model.weights.taken_by(graph),
            _ => model.weights.clone(),
        };
        let ports = Ports::new(&stages.declared, program);
        let (weights, options) = (weights.with(&stages.state), options.clone());
        Ok(Executable(Arc::new(Compiled {
            stages: Arc::new(stages),
            simulator: Arc::new(simulator),
            ports,
            weights,
            options,
            report,
        })))
    }

    /// The inputs, in order, with the batches of all device iterations and replicas joined on axis
    /// 0.
    pub fn inputs(&self) -> &[Port] {
        &self.0.ports.inputs
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.0.ports.outputs
    }

    /// What [`Options::anchor`] may name: each value by its name in the `ir` stage and, in
    /// training, also `Gradient___NAME` and a parameter's `UpdatedVar___NAME`.
    pub fn tensor_names(&self) -> Vec<String> {
        poptile_ir::tensor_names(self.0.ir(), self.0.options.purpose.training.is_some())
    }

    /// The parameters and buffers, in order of name. Those whose names start with `poptile.` hold
    /// the optimizer's settings and state, and the generator's. A checkpoint is all of them.
    pub fn weights(&self) -> &[Port] {
        &self.0.weights.ports
    }

    /// The names of the weights that a call changes.
    pub fn updated_weights(&self) -> Vec<&str> {
        let graph = &self.0.optimized().main;
        let updates = graph.nodes().iter().filter(|node| node.op == Op::VarUpdate);
        let targets = updates.filter_map(|node| graph.as_input(node.operands[0]));
        let (weights, mut seen) =
            (targets.filter(|input| input.kind != InputKind::Data), HashSet::new());
        weights.map(|input| &*input.name).filter(|&name| seen.insert(name)).collect()
    }

    /// The positions of the inputs that a call changes in place.
    pub fn updated_inputs(&self) -> &[usize] {
        &self.0.simulator.system().updated_inputs
    }

    /// How many steps the tile program of the first chip has.
    pub fn steps(&self) -> usize {
        self.0.simulator.system().chips[0].steps.len()
    }

    /// The text of a stage.
    pub fn stage(&self, stage: Stage) -> String {
        self.0.stages.text(stage, self.0.options.style)
    }

    /// [`Model::export_onnx`], for a front end that holds all the weights itself.
    #[doc(hidden)]
    pub fn export_onnx(&self, weights: &poptile_graph::Weights) -> Result<Vec<u8>> {
        self.0.stages.export_onnx(weights, &self.0.options)
    }

    /// Cycles and memory. They do not depend on the data, so nothing has to run.
    pub fn report(&self) -> Report {
        self.0.report.clone()
    }

    /// A simulated chip with the model's weights loaded, in [`Mode::Tiles`].
    pub fn session(&self) -> Result<Session> {
        self.session_with(Mode::Tiles)
    }

    /// A session with other [`SessionOptions`], or just another [`Mode`].
    pub fn session_with(&self, options: impl Into<SessionOptions>) -> Result<Session> {
        let options = options.into();
        self.0.options.in_pool(|| Session::new(self.clone(), options))
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Executable");
        fields
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}
