//! A model as its file holds it.

mod traced;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use poptile_graph::text::join;
use poptile_graph::{
    Error, Result, SharedBytes, Tensor, TensorType, Weights, ensure, invalid, unsupported,
};

use crate::archive::{Archive, HOW_TO_EXPORT, Object};
use crate::export::Export;
use crate::functionalize::written_inputs;
use crate::ops::NO_RULE;
use crate::record::Recorder;
use crate::script::Script;
use crate::weights::{DataInput, WeightTable};
use crate::{AtenGraph, CustomOp};

/// A model's code and weights, before the types of its inputs are fixed.
#[derive(Clone)]
pub struct Captured {
    code: Code,
    weights: Arc<WeightTable>,
    inputs: Vec<DataInput>,
    /// The outputs of a trace whose gradients are not those of its closure.
    unknown_gradients: Vec<usize>,
}

#[derive(Clone)]
enum Code {
    Script(Arc<Script>),
    Export(Arc<Export>),
}

impl Captured {
    /// Reads a `.pt` file from `torch.jit` or a `.pt2` file from `torch.export`, told apart by
    /// content. Weights that are stored contiguous and uncompressed share `bytes`.
    pub fn from_archive(bytes: SharedBytes) -> Result<Captured> {
        let _span = tracing::info_span!("read").entered();
        // Before its zip format, `torch.save` began with a pickle of this magic number.
        ensure!(
            !bytes.starts_with(b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"),
            "the file was written by torch.save, so it holds weights but no graph; {HOW_TO_EXPORT}"
        );
        ensure!(
            bytes.starts_with(b"PK"),
            "the file is not a zip archive, as .pt and .pt2 files are"
        );
        let archive = Archive::open(bytes)?;
        let is_export = archive.contains("archive_format");
        if !is_export && !archive.contains("constants.pkl") {
            return Err(not_a_model(&archive));
        }
        archive.verify()?;
        let mut weights = WeightTable::default();
        let (code, inputs) = if is_export {
            let (export, inputs) = Export::read(&archive, &mut weights)?;
            (Code::Export(Arc::new(export)), inputs)
        } else {
            let mut script = Script::read(&archive, &mut weights)?;
            let inputs = script.read_inputs(&archive, &mut weights)?;
            (Code::Script(Arc::new(script)), inputs)
        };
        Ok(Captured { code, weights: weights.into(), inputs, unknown_gradients: Vec::new() })
    }

    /// The parameters and buffers by name. Tied weights are there once, under their first name.
    pub fn weight_types(&self) -> &BTreeMap<String, TensorType> {
        &self.weights.types
    }

    /// Their values. A file that was exported on the `meta` device lacks some or all.
    pub fn weights(&self) -> &Weights {
        &self.weights.tensors
    }

    /// The names of the inputs in order. Tensors within containers are inputs of their own.
    pub fn input_names(&self) -> Vec<&str> {
        self.inputs.iter().map(|input| input.name.as_str()).collect()
    }

    /// The parameters of a scripted `forward` that have a default, and could be inputs.
    pub fn optional_inputs(&self) -> Vec<&str> {
        let Code::Script(script) = &self.code else { return Vec::new() };
        let taken = self.input_names();
        script.optional_inputs().filter(|name| !taken.contains(name)).collect()
    }

    /// The model that takes this optional input after its others.
    pub fn overriding(mut self, name: &str) -> Result<Captured> {
        ensure!(self.optional_inputs().contains(&name), "the model has no optional input `{name}`");
        self.inputs.push(DataInput {
            name: name.into(),
            ty: None,
            is_strided: false,
            sample: None,
        });
        Ok(self)
    }

    /// The types of the inputs that the model was captured with, if the file records them.
    pub fn input_types(&self) -> Option<Vec<TensorType>> {
        self.inputs.iter().map(|input| input.ty.clone()).collect()
    }

    /// For each input, whether its axis 0 may have another size than it was captured with.
    pub fn open_first_axes(&self) -> Vec<bool> {
        match &self.code {
            Code::Export(export) => export.dynamic_first_axes(),
            Code::Script(_) => self.inputs.iter().map(|input| input.ty.is_none()).collect(),
        }
    }

    /// The inputs that the model was captured with, if the file holds their values.
    pub fn samples(&self) -> Option<Vec<Tensor>> {
        self.inputs.iter().map(|input| input.sample.clone()).collect()
    }

    /// The `aten` stage for inputs of these types.
    ///
    /// Capturing freezes whatever Python decided from shapes, so the types must be those that the
    /// model was captured with, but for the sizes that a `.pt2` file declares dynamic. Ops that
    /// cannot be compiled are all listed in one [`Error::Unsupported`].
    pub fn bind(&self, inputs: &[TensorType]) -> Result<AtenGraph> {
        self.bind_with(inputs, &[], false)
    }

    /// The same, with the user's definitions of ops that have no rule.
    ///
    /// For training, frozen parameters are detached, and ops whose gradients the file has lost are
    /// marked, so that no gradient may pass them.
    pub fn bind_with(
        &self,
        inputs: &[TensorType],
        custom: &[CustomOp],
        is_training: bool,
    ) -> Result<AtenGraph> {
        let _span = tracing::info_span!("bind").entered();
        self.check_inputs(inputs)?;
        let custom: Vec<_> = custom.iter().map(CustomOp::definition).collect();
        let mut recorder = Recorder::new(&self.weights, &custom);
        recorder.is_training = is_training;
        let pairs = self.inputs.iter().zip(inputs);
        let values = pairs.map(|(input, ty)| recorder.input(&input.name, ty.clone()));
        let values = values.collect::<Result<Vec<_>>>()?;
        let returned = match &self.code {
            Code::Script(script) => {
                let inputs: Vec<_> = self.input_names().into_iter().zip(values).collect();
                let outputs = script.record(&mut recorder, &inputs);
                outputs.and_then(|outputs| self.mark_outputs(outputs, &mut recorder))
            }
            Code::Export(export) => export.record(&mut recorder, &values),
        };
        let mut graph = recorder.finish(returned).map_err(with_way_out)?;
        if matches!(&self.code, Code::Script(script) if script.is_from_rust) {
            graph = traced::with_scopes_of_weights(&graph)?;
        }
        self.check_writes(&graph)?;
        Ok(graph)
    }

    fn check_inputs(&self, types: &[TensorType]) -> Result<()> {
        let (wanted, given) = (self.inputs.len(), types.len());
        let names = join(self.input_names(), ", ");
        ensure!(wanted == given, "the model takes {wanted} inputs ({names}), but got {given}");
        if let Code::Export(export) = &self.code {
            return export.check_inputs(types);
        }
        for (DataInput { name, ty: captured, .. }, ty) in self.inputs.iter().zip(types) {
            if let Some(captured) = captured {
                ensure!(
                    captured == ty,
                    "the input `{name}` is {ty}, but the model was traced for {captured} and may \
                     be wrong for anything else; it must be traced again for that"
                );
            }
        }
        Ok(())
    }

    /// A graph takes its inputs to be contiguous and apart from each other. Where the file says
    /// otherwise, no write or `as_strided` may show the difference.
    fn check_writes(&self, graph: &AtenGraph) -> Result<()> {
        if !crate::functionalize::depends_on_memory(graph) {
            return Ok(());
        }
        let is_strided = |name: &str| {
            self.weights.is_strided(name)
                || self.inputs.iter().any(|i| i.is_strided && i.name == name)
        };
        let is_special = |name| is_strided(name) || self.weights.why_read_only(name).is_some();
        if graph.inputs().iter().any(|input| is_special(&input.name)) {
            for (name, location) in written_inputs(graph, &is_strided)? {
                if let Some(why) = self.weights.why_read_only(name) {
                    return Err(unsupported!("writes to `{name}`, but {why}").at(&location));
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Captured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Captured");
        fields.field("inputs", &self.input_names()).field("weights", &self.weights.types.len());
        fields.finish_non_exhaustive()
    }
}

/// Adds to the last of the ops without a rule what can be done about them.
fn with_way_out(mut error: Error) -> Error {
    if let Error::Unsupported(refusals) = &mut error
        && let Some(last) = refusals.iter_mut().rfind(|refusal| refusal.message == NO_RULE)
    {
        last.message += "; a .pt2 file that is saved after run_decompositions() may do without such \
                         an op, or else replace it in the model, or define it with Options::custom_op";
    }
    error
}

/// Says what a zip archive is instead.
fn not_a_model(archive: &Archive) -> Error {
    const OLD_PROGRAM: &str = "serialized_exported_program.json";
    if archive.contains(OLD_PROGRAM) {
        return crate::export::other_version(archive, OLD_PROGRAM);
    }
    if archive.names().next().is_some_and(|name| name.ends_with(".npy")) {
        return invalid!("the file holds NumPy arrays (.npz), not a model");
    }
    if !archive.contains("data.pkl") {
        return invalid!("the zip archive is not a PyTorch model; {HOW_TO_EXPORT}");
    }
    let pickle = match archive.pickle("data.pkl") {
        Ok(pickle) => pickle,
        Err(error) => return error,
    };
    let what = match (pickle.root().object(), pickle.root().call()) {
        (Object::Dict(_), _) => "a state dict or a checkpoint, with weights but no graph".into(),
        (_, Some((class, _))) if !class.starts_with("torch._") => {
            format!("a pickled {class}, which only its Python code can run")
        }
        _ => "data with no graph".to_owned(),
    };
    invalid!("the file was written by torch.save and is {what}; {HOW_TO_EXPORT}")
}
