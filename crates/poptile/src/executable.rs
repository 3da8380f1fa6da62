//! A compiled model.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use poptile_graph::{DType, InputKind, Monitor, Result, Weights};
use poptile_ipu::{Port, StreamTimes, Target, Verified};
use poptile_ir::Op;
use poptile_sim::Simulator;

use crate::boundary::Ports;
use crate::pieces::whole_name;
use crate::settings::{Hosting, Settings};
use crate::stages::{Stages, Tiles};
use crate::weights::WeightSet;
use crate::{Report, Stage};

/// A model compiled for a chip. It holds no tile memory, is `Send + Sync`, and is cheap to clone.
#[derive(Clone)]
pub struct Executable(pub(crate) Arc<Compiled>);

#[derive(Clone)]
pub(crate) struct Compiled {
    pub parts: Parts,
    pub system: Arc<Verified>,
    /// The first session on the tiles makes it, since a report needs none of its tables.
    simulator: Arc<OnceLock<Arc<Simulator>>>,
    pub ports: Ports,
    pub report: Report,
}

/// What a compile or a file gives.
#[derive(Clone)]
pub(crate) struct Parts {
    /// All from `optimized` on, with programs that fit.
    pub stages: Arc<Stages>,
    pub weights: WeightSet,
    pub settings: Settings,
    pub hosting: Hosting,
    /// Unless it was loaded.
    #[cfg(feature = "compiler")]
    pub options: Option<crate::Options>,
    pub saved: Saved,
}

/// What only a loaded executable has.
#[derive(Clone, Default)]
pub(crate) struct Saved {
    pub tensor_names: Vec<String>,
    /// What a front end has stored beside the weights.
    pub attachments: Weights,
}

impl Compiled {
    /// Whether a call has several device iterations or replicas.
    pub fn has_batches(&self) -> bool {
        self.parts.settings.iterations.get() > 1 || self.system.replicas > 1
    }

    pub fn simulator(&self, monitor: &Monitor) -> Result<Arc<Simulator>> {
        if let Some(made) = self.simulator.get() {
            return Ok(made.clone());
        }
        let made = tracing::debug_span!("pass", name = "resolve")
            .in_scope(|| Simulator::new(self.system.clone(), monitor))?;
        Ok(self.simulator.get_or_init(|| Arc::new(made)).clone())
    }
}

impl Executable {
    pub(crate) fn new(parts: Parts, elapsed: impl FnOnce() -> Duration) -> Result<Executable> {
        let Some((Tiles::Verified(system), _)) = &parts.stages.tiles else {
            unreachable!("the last stage has been made, and fits")
        };
        let ports = Ports::new(&parts.stages.choices.declared, system)?;
        Simulator::ensure_blocks_fit(system)?;
        let (system, simulator) = (system.clone(), Arc::default());
        let report = Report::new(&parts.stages, elapsed());
        Ok(Executable(Arc::new(Compiled { parts, system, simulator, ports, report })))
    }

    /// The same with other values for some weights, which its sessions then start from.
    pub fn with_weights(
        &self,
        weights: impl IntoIterator<Item = (impl Into<String>, poptile_graph::Tensor)>,
    ) -> Result<Executable> {
        let given = self.0.parts.weights.checked(weights)?;
        Ok(self.changed(|parts| parts.weights.values.extend(given)))
    }

    pub(crate) fn changed(&self, change: impl FnOnce(&mut Parts)) -> Executable {
        let mut compiled = Compiled::clone(&self.0);
        change(&mut compiled.parts);
        Executable(Arc::new(compiled))
    }

    /// The chip that it was compiled for.
    pub fn target(&self) -> &Target {
        self.0.system.target()
    }

    /// What the model's `f32` ops run in.
    pub fn precision(&self) -> DType {
        self.0.parts.settings.precision.unwrap_or(DType::F32)
    }

    /// The inputs, in order, with the batches of all device iterations and replicas joined on axis
    /// 0.
    pub fn inputs(&self) -> &[Port] {
        &self.0.ports.inputs
    }

    /// The outputs, in order. Where a size depends on data, the type has the most that it can be.
    pub fn outputs(&self) -> &[Port] {
        &self.0.ports.outputs
    }

    /// What `Options::anchor` may name: each value by its name in the `ir` stage and, in
    /// training, also `Gradient___NAME` and a parameter's `UpdatedVar___NAME`.
    pub fn tensor_names(&self) -> Vec<String> {
        let Parts { stages, settings, saved, .. } = &self.0.parts;
        match &stages.ir {
            Some(ir) => poptile_passes::tensor_names(ir, settings.training.is_some()),
            None => saved.tensor_names.clone(),
        }
    }

    /// The parameters and buffers, in order of name. Those whose names start with `poptile.` hold
    /// the optimizer's settings and state, and the generator's. A checkpoint is all of them.
    pub fn weights(&self) -> &[Port] {
        &self.0.parts.weights.ports
    }

    /// The names of the weights that a call changes.
    pub fn updated_weights(&self) -> Vec<&str> {
        let graph = &self.0.parts.stages.optimized().main;
        let updates = graph.nodes().iter().filter(|node| node.op == Op::VarUpdate);
        let targets = updates.filter_map(|node| graph.as_input(node.operands[0]));
        let (weights, mut seen) =
            (targets.filter(|input| input.kind != InputKind::Data), HashSet::new());
        let names =
            weights.map(|input| whole_name(&self.0.parts.stages.choices.pieces, &input.name));
        names.filter(|&name| seen.insert(name)).collect()
    }

    /// The positions of the inputs that a call changes in place.
    pub fn updated_inputs(&self) -> &[usize] {
        &self.0.system.updated_inputs
    }

    /// How many steps the tile program of the first chip has.
    pub fn steps(&self) -> usize {
        self.0.system.chips[0].step_count()
    }

    /// The text of a stage.
    pub fn stage(&self, stage: Stage) -> String {
        self.0.parts.stages.text(stage, self.0.parts.hosting.style)
    }

    /// Cycles and memory. They do not depend on the data, so nothing has to run.
    pub fn report(&self) -> Report {
        self.0.report.clone()
    }

    /// When each batch's inputs and outputs are streamed, on the modelled chips.
    pub fn stream_times(&self) -> StreamTimes {
        let (system, profile) = self.0.parts.stages.lowered();
        poptile_ipu::stream_times(system, profile)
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
