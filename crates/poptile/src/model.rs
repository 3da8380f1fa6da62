//! A model before it is compiled.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use poptile_aten::{AtenGraph, Captured};
use poptile_graph::text::{self, join};
use poptile_graph::{
    DType, Error, Graph, InputKind, Monitor, Operation, Result, SharedBytes, Tensor, TensorType,
    Weights, ensure, invalid,
};
use poptile_ipu::Port;
use poptile_onnx::{DeclaredInput, Folder, Given, OnnxModel};

use crate::pipeline::{self, Stage};
use crate::{Executable, Options};

/// A model's graph and weights. Cloning shares them.
#[derive(Clone, Debug)]
pub struct Model {
    pub(crate) source: Arc<Source>,
    pub(crate) weights: WeightSet,
    pub(crate) load_time: Duration,
}

#[derive(Debug)]
pub(crate) enum Source {
    Captured(Box<Captured>),
    Onnx(Box<OnnxModel>),
    Aten(AtenGraph),
    Ir(poptile_ir::Graph),
}

impl Model {
    /// Reads a `.pt` file from `torch.jit.trace`, a `.pt2` file from `torch.export`, an ONNX file,
    /// or the text of the `aten`, `functional` or `ir` stage. They are told apart by content.
    ///
    /// The file is mapped rather than copied, so it must not be overwritten while the model, or
    /// anything made from it, is in use. Where it may be, use [`Model::from_bytes`].
    pub fn load(path: impl AsRef<Path>) -> Result<Model> {
        let (path, start) = (path.as_ref(), Instant::now());
        let folder = path.parent().map(|path| Folder { path, open: map_file });
        let source =
            Source::read(map_file(path)?, folder).map_err(|error| error.context(path.display()))?;
        Ok(Model::new(source, start))
    }

    /// Reads what [`Model::load`] does, from memory.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Model> {
        let start = Instant::now();
        Ok(Model::new(Source::read(SharedBytes::new(bytes.into()), None)?, start))
    }

    /// A model from a front end outside this crate. It has no values for its weights.
    #[doc(hidden)]
    pub fn from_aten(graph: AtenGraph) -> Model {
        Model::new(Source::Aten(graph), Instant::now())
    }

    pub(crate) fn new(source: Source, start: Instant) -> Model {
        let weights = match &source {
            Source::Captured(captured) => WeightSet::of_values(captured.weights()),
            Source::Onnx(onnx) => WeightSet::of_values(onnx.weights()),
            Source::Aten(graph) => WeightSet::of_graph(graph),
            Source::Ir(graph) => WeightSet::of_graph(graph),
        };
        Model { source: Arc::new(source), weights, load_time: start.elapsed() }
    }

    /// The names of the inputs, in order.
    pub fn input_names(&self) -> Vec<String> {
        match &*self.source {
            Source::Captured(captured) => {
                captured.input_names().into_iter().map(str::to_owned).collect()
            }
            Source::Onnx(onnx) => onnx.inputs().iter().map(|input| input.name.clone()).collect(),
            Source::Aten(graph) => data_ports(graph).map(|port| port.name).collect(),
            Source::Ir(graph) => data_ports(graph).map(|port| port.name).collect(),
        }
    }

    /// The types of the inputs that the model was captured with, if they are known.
    pub fn input_types(&self) -> Option<Vec<TensorType>> {
        match &*self.source {
            Source::Captured(captured) => captured.input_types(),
            Source::Onnx(onnx) => onnx.inputs().iter().map(DeclaredInput::ty).collect(),
            Source::Aten(graph) => Some(data_ports(graph).map(|port| port.ty).collect()),
            Source::Ir(graph) => Some(data_ports(graph).map(|port| port.ty).collect()),
        }
    }

    /// The dtypes of the inputs, if they are known. An ONNX file has them even if sizes are open.
    pub fn input_dtypes(&self) -> Option<Vec<DType>> {
        match &*self.source {
            Source::Onnx(onnx) => Some(onnx.inputs().iter().map(|input| input.dtype).collect()),
            _ => Some(self.input_types()?.iter().map(|ty| ty.dtype).collect()),
        }
    }

    /// The model for these inputs, and the positions of those whose values fix a shape in it, as
    /// only an ONNX model's can. A call with other values there fails.
    #[doc(hidden)]
    pub fn specialize(&self, inputs: &[Tensor]) -> Result<(Model, Vec<usize>)> {
        let Source::Onnx(onnx) = &*self.source else { return Ok((self.clone(), Vec::new())) };
        let start = Instant::now();
        let imported =
            onnx.import(Given::Values(inputs), &self.weights.values, &Monitor::default())?;
        let weights = self.weights.taken_by(&imported.graph);
        let source = Arc::new(Source::Ir(imported.graph));
        let load_time = self.load_time + start.elapsed();
        Ok((Model { source, weights, load_time }, imported.fixed_inputs))
    }

    /// The inputs that the model was captured with, if their values are known.
    pub fn sample_inputs(&self) -> Option<Vec<Tensor>> {
        if let Source::Captured(captured) = &*self.source { captured.samples() } else { None }
    }

    /// The names and types of the parameters and buffers, in order of name.
    pub fn weights(&self) -> &[Port] {
        &self.weights.ports
    }

    /// Replaces some weights, or gives them to a model that was read from stage text. If a name or
    /// a type is wrong, nothing changes.
    pub fn set_weights(
        &mut self,
        weights: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Result<()> {
        let weights = self.weights.checked(weights)?;
        self.weights.values.extend(weights);
        Ok(())
    }

    /// Compiles the model.
    pub fn compile(&self, options: &Options) -> Result<Executable> {
        options.in_pool(|| Executable::compile(self, options))
    }

    /// The text of one stage. This compiles no further than that stage, so it also shows the
    /// graphs of a model that does not fit.
    pub fn stage(&self, stage: Stage, options: &Options) -> Result<String> {
        options
            .in_pool(|| pipeline::Stages::up_to(stage.into(), self, options))
            .map(|stages| stages.text(stage, options.style))
    }

    /// The bytes of a standard ONNX file that holds the `ir` stage and the weights.
    pub fn export_onnx(&self, options: &Options) -> Result<Vec<u8>> {
        let stages =
            options.in_pool(|| pipeline::Stages::up_to(Stage::Ir.into(), self, options))?;
        stages.export_onnx(&self.weights.values, options)
    }
}

impl Source {
    fn read(bytes: SharedBytes, folder: Option<Folder>) -> Result<Source> {
        ensure!(!bytes.is_empty(), "the file is empty");
        // A zip archive, or a pickle; the reader explains those that are no models.
        if bytes.starts_with(b"PK") || bytes.starts_with(b"\x80\x02\x8a") {
            return Captured::from_archive(bytes)
                .map(|captured| Source::Captured(Box::new(captured)));
        }
        if OnnxModel::recognizes(&bytes) {
            return OnnxModel::read(bytes, folder).map(|onnx| Source::Onnx(Box::new(onnx)));
        }
        let text = std::str::from_utf8(&bytes).unwrap_or_default();
        match text::header(text).as_deref() {
            Some("aten" | "functional") => text::parse(text).map(Source::Aten),
            Some("ir") => text::parse(text).map(Source::Ir),
            _ => Err(invalid!(
                "this is not a .pt file from torch.jit.trace, a .pt2 file from torch.export, an ONNX \
                 file, or the text of the aten, functional or ir stage"
            )),
        }
    }
}

/// The bytes of a file: mapped if it is a regular one, or else read.
#[allow(unsafe_code, reason = "mapping keeps large weights from being copied")]
pub(crate) fn map_file(path: &Path) -> Result<SharedBytes> {
    let read = || {
        let mut file = File::open(path)?;
        if file.metadata()?.is_file() {
            // SAFETY: the file must not change while it is mapped, which the callers document.
            return unsafe { memmap2::Mmap::map(&file) }.map(SharedBytes::new);
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map(|_| SharedBytes::new(bytes))
    };
    read().map_err(|error| Error::io(path, error))
}

fn data_ports<O: Operation>(graph: &Graph<O>) -> impl Iterator<Item = Port> {
    graph.data_inputs().map(|input| Port::new(&input.name, graph.ty(input.value).clone()))
}

/// The weights that a model declares, and the values that it has for them.
#[derive(Clone, Debug)]
pub(crate) struct WeightSet {
    /// In order of name.
    pub ports: Vec<Port>,
    pub values: Weights,
}

impl WeightSet {
    fn of_values(values: &Weights) -> WeightSet {
        let ports = values.iter().map(|(name, tensor)| Port::new(name, tensor.ty().clone()));
        WeightSet { ports: ports.collect(), values: values.clone() }
    }

    fn of_graph<O: Operation>(graph: &Graph<O>) -> WeightSet {
        let inputs = graph.inputs().iter().filter(|input| input.kind != InputKind::Data);
        let mut ports: Vec<_> =
            inputs.map(|input| Port::new(&input.name, graph.ty(input.value).clone())).collect();
        ports.sort_by(|a, b| a.name.cmp(&b.name));
        WeightSet { ports, values: Weights::new() }
    }

    /// These and `more`.
    pub fn with(&self, more: &Weights) -> WeightSet {
        let mut all = WeightSet::of_values(more);
        all.ports.extend(self.ports.iter().cloned());
        all.ports.sort_by(|a, b| a.name.cmp(&b.name));
        all.values.extend(self.values.clone());
        all
    }

    /// Those that `graph` takes. An ONNX initializer that fixes a shape is not among them.
    pub fn taken_by(&self, graph: &poptile_ir::Graph) -> WeightSet {
        let ports = WeightSet::of_graph(graph).ports;
        let value = |port: &Port| Some((port.name.clone(), self.values.get(&port.name)?.clone()));
        WeightSet { values: ports.iter().filter_map(value).collect(), ports }
    }

    pub fn port(&self, name: &str) -> Result<&Port> {
        const LISTED: usize = 5;
        let position =
            self.ports.binary_search_by(|port| port.name.as_str().cmp(name)).map_err(|near| {
                let start =
                    near.saturating_sub(LISTED / 2).min(self.ports.len().saturating_sub(LISTED));
                let names =
                    join(self.ports[start..].iter().take(LISTED).map(|port| &port.name), ", ");
                let hint = if names.is_empty() {
                    "it has none".to_owned()
                } else {
                    format!("it has {names}")
                };
                let more = if self.ports.len() > LISTED { " and more" } else { "" };
                invalid!("the model has no weight `{name}`; {hint}{more}")
            })?;
        Ok(&self.ports[position])
    }

    /// `weights`, if each has the name and type of one of these.
    pub fn checked(
        &self,
        weights: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Result<Weights> {
        let check = |(name, tensor): (String, Tensor)| {
            let ty = &self.port(&name)?.ty;
            ensure!(tensor.ty() == ty, "the weight `{name}` must be {ty}, but is {}", tensor.ty());
            Ok((name, tensor))
        };
        weights.into_iter().map(|(name, tensor)| check((name.into(), tensor))).collect()
    }
}
