//! A model before it is compiled.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use poptile_aten::{AtenGraph, Captured};
use poptile_graph::files::{Format, decode_text, may_be_text, wrong_format};
use poptile_graph::{
    DType, Graph, InputKind, Monitor, Operation, Result, SharedBytes, Tensor, TensorType, Weights,
    invalid, text,
};
use poptile_ipu::Port;
use poptile_onnx::{DeclaredInput, Folder, Given, OnnxModel};

use crate::files::read_file;
use crate::stages::Stages;
use crate::weights::WeightSet;
use crate::{Executable, Options, Stage};

const WANTED: &str = "a .pt file from torch.jit, a .pt2 file from torch.export, an ONNX file, \
    or the text of the aten, functional or ir stage";

/// What the file that a command is given holds.
#[doc(hidden)]
pub enum File {
    Model(Model),
    Executable(Executable),
}

impl File {
    /// The file is read once, since it may be a pipe.
    pub fn load(path: &Path) -> Result<File> {
        let start = Instant::now();
        let bytes = read_file(path, WANTED, may_be_model)?;
        match Format::of(&bytes) {
            Some(Format::Ptile) => Executable::read(bytes, start).map(File::Executable),
            _ => Model::read(bytes, path, start).map(File::Model),
        }
        .map_err(|error| error.context(path.display()))
    }
}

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
    /// Reads a `.pt` file from `torch.jit`, a `.pt2` file from `torch.export`, an ONNX file,
    /// or the text of the `aten`, `functional` or `ir` stage. They are told apart by content.
    ///
    /// The model holds a copy of the file and of its external data, so those may then change.
    pub fn load(path: impl AsRef<Path>) -> Result<Model> {
        let (path, start) = (path.as_ref(), Instant::now());
        let bytes = read_file(path, WANTED, may_be_model)?;
        Model::read(bytes, path, start).map_err(|error| error.context(path.display()))
    }

    fn read(bytes: SharedBytes, path: &Path, start: Instant) -> Result<Model> {
        let open = |path: &Path| read_file(path, "data", |_| true);
        Ok(Model::new(Source::read(bytes, Some(Folder { model: path, open }))?, start))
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

    /// Models as the entries of one, so that they share their chips and their weights. Each call of
    /// [`Session::run_entry`](crate::Session::run_entry) runs one. The weights lie as the first wants them.
    #[doc(hidden)]
    pub fn from_entries(entries: &[(&str, &Model)], options: &Options) -> Result<Model> {
        let start = Instant::now();
        let stages =
            entries.iter().map(|(_, model)| Stages::up_to(Stage::Ir.into(), model, options));
        let stages = stages.collect::<Result<Vec<_>>>()?;
        let graphs = entries
            .iter()
            .zip(&stages)
            .filter_map(|((name, _), it)| Some((*name, it.ir.as_ref()?)));
        let mut joined =
            Model::new(Source::Ir(poptile_passes::entries::join(&Vec::from_iter(graphs))?), start);
        joined.weights.values.extend(entries.iter().flat_map(|(_, it)| it.weights.values.clone()));
        Ok(joined)
    }

    pub(crate) fn new(source: Source, start: Instant) -> Model {
        let weights = match &source {
            Source::Captured(captured) => {
                let types = captured.weight_types().iter();
                let ports = types.map(|(name, ty)| Port::new(name, ty.clone())).collect();
                WeightSet { ports, values: captured.weights().clone() }
            }
            Source::Onnx(onnx) => WeightSet::of_values(onnx.weights()),
            Source::Aten(graph) => WeightSet::of_graph(graph),
            Source::Ir(graph) => WeightSet::of_graph(graph),
        };
        Model { source: Arc::new(source), weights, load_time: start.elapsed() }
    }

    /// The first stage that it has.
    #[doc(hidden)]
    pub fn first_stage(&self) -> Stage {
        if let Source::Ir(_) | Source::Onnx(_) = &*self.source { Stage::Ir } else { Stage::Aten }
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

    /// The inputs that have a default, which counts unless they are given to
    /// [`Model::with_optional_inputs`]: those of an ONNX file that have an initializer, which is a
    /// weight, and the parameters of a scripted `forward`.
    pub fn optional_input_names(&self) -> Vec<String> {
        match &*self.source {
            Source::Captured(captured) => {
                captured.optional_inputs().into_iter().map(str::to_owned).collect()
            }
            Source::Onnx(onnx) => onnx.optional_inputs().map(str::to_owned).collect(),
            Source::Aten(_) | Source::Ir(_) => Vec::new(),
        }
    }

    /// The model that takes these optional inputs after its others, in place of their defaults.
    pub fn with_optional_inputs(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Model> {
        let mut model = self.clone();
        for name in names {
            let name = name.as_ref();
            model.source = Arc::new(match &*model.source {
                Source::Captured(captured) => {
                    Source::Captured(Box::new(captured.clone().overriding(name)?))
                }
                Source::Onnx(onnx) => Source::Onnx(Box::new(onnx.clone().overriding(name)?)),
                _ => return Err(invalid!("the model has no optional input `{name}`")),
            });
            model.weights.ports.retain(|port| port.name != name);
            model.weights.values.remove(name);
        }
        Ok(model)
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

    /// For each input, whether the file leaves the size of its axis 0 open.
    pub(crate) fn open_first_axes(&self) -> Vec<bool> {
        match &*self.source {
            Source::Captured(captured) => captured.open_first_axes(),
            Source::Onnx(onnx) => {
                onnx.inputs().iter().map(DeclaredInput::has_open_first_axis).collect()
            }
            Source::Aten(_) | Source::Ir(_) => vec![false; self.input_names().len()],
        }
    }

    /// The types of the inputs to compile for.
    pub(crate) fn input_types_under(&self, options: &Options) -> Result<Vec<TensorType>> {
        options.input_types.clone().or_else(|| self.input_types()).ok_or_else(|| {
            let names = self.input_names().join(", ");
            invalid!("the file does not record the types of its inputs ({names}); give them")
        })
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

    /// Replaces some weights, or gives them to a model whose file has none: stage text, or a `.pt2`
    /// file from the `meta` device. If a name or a type is wrong, nothing changes.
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
            .in_pool(|| Stages::up_to(stage.into(), self, options))
            .map(|stages| stages.text(stage, options.hosting.style))
    }

    /// The bytes of a standard ONNX file that holds the `ir` stage and the weights.
    pub fn export_onnx(&self, options: &Options) -> Result<Vec<u8>> {
        let stages = options.in_pool(|| Stages::up_to(Stage::Ir.into(), self, options))?;
        stages.export_onnx(&self.weights.values, &options.settings())
    }
}

impl Source {
    fn read(bytes: SharedBytes, folder: Option<Folder>) -> Result<Source> {
        let format = Format::of(&bytes);
        // The reader explains the archives and the old checkpoints that are no models.
        if format == Some(Format::Zip) || bytes.starts_with(b"\x80\x02\x8a") {
            return Captured::from_archive(bytes)
                .map(|captured| Source::Captured(Box::new(captured)));
        }
        if format.is_none() && OnnxModel::recognizes(&bytes) {
            return OnnxModel::read(bytes, folder).map(|onnx| Source::Onnx(Box::new(onnx)));
        }
        let text = decode_text(&bytes).unwrap_or_default();
        match text::header(&text).as_deref() {
            Some("aten" | "functional") => text::parse(&text).map(Source::Aten),
            Some("ir") => text::parse(&text).map(Source::Ir),
            Some(stage @ ("prepare" | "optimized")) => Err(invalid!(
                "the text of `{stage}` does not read back; give that of aten, functional or ir"
            )),
            _ => Err(wrong_format(&bytes, WANTED)),
        }
    }
}

/// Whether a file that starts with `head` is worth reading. Checkpoints are, for their own message.
fn may_be_model(head: &[u8]) -> bool {
    match Format::of(head) {
        Some(format) => matches!(format, Format::Zip | Format::Pickle | Format::Ptile),
        None => may_be_text(head) || OnnxModel::recognizes(head),
    }
}

fn data_ports<O: Operation>(graph: &Graph<O>) -> impl Iterator<Item = Port> {
    graph.data_inputs().map(|input| Port::new(&input.name, graph.ty(input.value).clone()))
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
    pub(crate) fn with(&self, more: &Weights) -> WeightSet {
        let mut all = WeightSet::of_values(more);
        all.ports.extend(self.ports.iter().cloned());
        all.ports.sort_by(|a, b| a.name.cmp(&b.name));
        all.values.extend(self.values.clone());
        all
    }

    /// Those that `graph` takes. An ONNX initializer that fixes a shape is not among them.
    pub(crate) fn taken_by(&self, graph: &poptile_ir::Graph) -> WeightSet {
        let ports = WeightSet::of_graph(graph).ports;
        let value = |port: &Port| Some((port.name.clone(), self.values.get(&port.name)?.clone()));
        WeightSet { values: ports.iter().filter_map(value).collect(), ports }
    }
}
