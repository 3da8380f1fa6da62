//! A compiled model.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use poptile_graph::Result;
use poptile_ipu::Port;
use poptile_ir::Optimized;
use poptile_sim::Simulator;

use crate::model::WeightSet;
use crate::pipeline::Stages;
use crate::{Mode, Model, Options, Report, Session, Stage};

/// A model compiled for a chip. It holds no tile memory, is `Send + Sync`, and is cheap to clone.
#[derive(Clone)]
pub struct Executable(pub(crate) Arc<Compiled>);

pub(crate) struct Compiled {
    stages: Stages,
    pub simulator: Arc<Simulator>,
    pub weights: WeightSet,
    pub options: Options,
    report: Report,
}

impl Compiled {
    pub fn optimized(&self) -> &Optimized {
        self.stages.optimized.as_ref().expect("an executable has every stage from `ir` on")
    }
}

impl Executable {
    pub(crate) fn compile(model: &Model, options: &Options) -> Result<Executable> {
        let start = Instant::now();
        let stages = Stages::up_to(Stage::Profile, model, options)?;
        let (program, profile) = stages.tiles.as_ref().expect("the last stage has been made");
        let simulator = tracing::debug_span!("pass", name = "resolve")
            .in_scope(|| Simulator::new(program.clone()));
        let report = Report::new(program, profile, model.load_time + start.elapsed());
        let (weights, options) = (model.weights.clone(), options.clone());
        Ok(Executable(Arc::new(Compiled {
            stages,
            simulator: Arc::new(simulator),
            weights,
            options,
            report,
        })))
    }

    /// The inputs, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.0.simulator.program().inputs
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> &[Port] {
        let program = self.0.simulator.program();
        &program.outputs[..program.outputs.len() - program.updated_inputs.len()]
    }

    /// The parameters and buffers, in order of name.
    pub fn weights(&self) -> &[Port] {
        &self.0.weights.ports
    }

    /// The text of a stage.
    pub fn stage(&self, stage: Stage) -> String {
        self.0.stages.text(stage, &self.0.options)
    }

    /// Cycles and memory. They do not depend on the data, so nothing has to run.
    pub fn report(&self) -> Report {
        self.0.report.clone()
    }

    /// A simulated chip with the model's weights loaded, in [`Mode::Tiles`].
    pub fn session(&self) -> Result<Session> {
        self.session_in(Mode::Tiles)
    }

    /// A session that runs in `mode`.
    pub fn session_in(&self, mode: Mode) -> Result<Session> {
        self.0.options.in_pool(|| Session::new(self.clone(), mode))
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
