//! `.pt2` archives, as `torch.export.save` writes them.
//!
//! `models/NAME.json` holds the graph. `data/weights` and `data/constants` hold raw storages with
//! an index of them, and `data/sample_inputs/NAME.pt` is a nested `torch.save` of the examples.

mod replay;
mod schema;
mod shapes;

use std::collections::HashMap;

use poptile_graph::{InputKind, Result, Tensor, ensure, invalid, unsupported};
use serde::de::DeserializeOwned;

use self::schema::{Argument, Header, InputSpec, Payloads, Program};
use crate::archive::{Archive, Storages, StoredTensor};
use crate::captured::DataInput;
use crate::weights::{Held, WeightTable};

/// The major version of the schema. A minor version only adds to it.
const SCHEMA_VERSION: u32 = 8;

/// How many objects are searched for sample inputs.
const MAX_SAMPLE_OBJECTS: usize = 100_000;

/// An exported program.
pub(crate) struct Export {
    program: Program,
    /// The graph's names for the data inputs, in order.
    inputs: Vec<String>,
    /// The graph's names for the tensors of the file.
    held: Vec<(String, Held)>,
    /// The graph's name for each parameter and buffer.
    placeholders: HashMap<String, String>,
}

impl Export {
    /// Reads the archive's one program, and adds its tensors to `weights`.
    pub fn read(archive: &Archive, weights: &mut WeightTable) -> Result<(Export, Vec<DataInput>)> {
        let model = model_name(archive)?;
        let program = read_program(archive, model)?;
        let mut export =
            Export { program, inputs: Vec::new(), held: Vec::new(), placeholders: HashMap::new() };
        export.read_signature(archive, model, weights)?;

        let mut inputs = Vec::new();
        for name in &export.inputs {
            let example = export.meta(name)?.example("").map_err(|error| error.context(name))?;
            let (is_strided, ty) = (!example.is_row_major(), Some(example.ty));
            inputs.push(DataInput { name: weights.input_name(name), ty, is_strided, sample: None });
        }
        let samples = read_samples(archive, model).unwrap_or_default();
        if samples.iter().map(|s| Some(s.ty())).eq(inputs.iter().map(|input| input.ty.as_ref())) {
            inputs.iter_mut().zip(samples).for_each(|(input, sample)| input.sample = Some(sample));
        }
        Ok((export, inputs))
    }

    fn read_signature(
        &mut self,
        archive: &Archive,
        model: &str,
        weights: &mut WeightTable,
    ) -> Result<()> {
        let index = Index::read(archive, model)?;
        let mut storages = Storages::new(archive);
        let mut closed_over = Vec::new();
        for spec in &self.program.graph_module.signature.input_specs {
            let (arg, name, kind) = match spec {
                InputSpec::Parameter { arg, parameter_name: name } => {
                    (arg, name, InputKind::Parameter)
                }
                InputSpec::Buffer { arg, buffer_name: name } => (arg, name, InputKind::Buffer),
                InputSpec::TensorConstant { arg, tensor_constant_name: name } => {
                    closed_over.push((arg, name));
                    continue;
                }
                InputSpec::UserInput { arg: Argument::Tensor(input) } => {
                    self.inputs.push(input.name.clone());
                    continue;
                }
                InputSpec::UserInput { arg: Argument::Union(_) } | InputSpec::CustomObj(_) => {
                    return Err(unsupported!(
                        "the program takes a dynamic number, a custom object or an effect token; \
                         only tensors can be inputs"
                    ));
                }
                // The graph was specialised to the example's value.
                InputSpec::UserInput { .. } | InputSpec::ConstantInput(_) => continue,
            };
            let held = weights.add(name, kind, index.find(name)?, &mut storages)?;
            self.held.push((arg.name.clone(), held));
            self.placeholders.insert(name.clone(), arg.name.clone());
        }
        for (arg, name) in closed_over {
            let held = weights.add_closed_over(name, index.find(name)?, &mut storages)?;
            self.held.push((arg.name.clone(), held));
            self.placeholders.insert(name.clone(), arg.name.clone());
        }
        Ok(())
    }

    fn meta(&self, name: &str) -> Result<&schema::TensorMeta> {
        let meta = self.program.graph_module.graph.tensor_values.get(name);
        meta.ok_or_else(|| invalid!("the graph gives no type for `{name}`"))
    }
}

fn model_name(archive: &Archive) -> Result<&str> {
    let names = archive.names().filter_map(|n| n.strip_prefix("models/")?.strip_suffix(".json"));
    match names.collect::<Vec<_>>()[..] {
        [name] => Ok(name),
        [] => Err(invalid!(
            "the .pt2 file holds no exported program, as when it is an AOTInductor package; \
             save one with torch.export.save"
        )),
        ref names => Err(unsupported!(
            "the .pt2 file holds several programs ({}); save each with torch.export.save",
            names.join(", ")
        )),
    }
}

fn read_program(archive: &Archive, model: &str) -> Result<Program> {
    let entry = format!("models/{model}.json");
    let has_index = archive.contains(&format!("data/weights/{model}_weights_config.json"));
    match read_json::<Program>(archive, &entry) {
        Ok(program) if program.schema_version.major == SCHEMA_VERSION && has_index => Ok(program),
        outcome => {
            let Header { schema_version: version, torch_version } = read_json(archive, &entry)?;
            let writer = format!(
                "the file was written by PyTorch {torch_version} (schema {}.{})",
                version.major, version.minor
            );
            Err(match outcome {
                Err(error) => error.context(writer),
                Ok(_) => unsupported!(
                    "{writer}; Poptile reads schema {SCHEMA_VERSION} with raw weights, so export \
                     the model again with PyTorch 2.15"
                ),
            })
        }
    }
}

fn read_json<T: DeserializeOwned>(archive: &Archive, entry: &str) -> Result<T> {
    serde_json::from_slice(&archive.read(entry)?).map_err(|error| invalid!("{entry}: {error}"))
}

/// The indices of the weights' folder and the constants'. A buffer may be in either.
struct Index([(&'static str, Payloads); 2]);

impl Index {
    fn read(archive: &Archive, model: &str) -> Result<Index> {
        let read = |kind| -> Result<_> {
            Ok((kind, read_json(archive, &format!("data/{kind}/{model}_{kind}_config.json"))?))
        };
        Ok(Index([read("weights")?, read("constants")?]))
    }

    fn find(&self, name: &str) -> Result<StoredTensor> {
        let found = self.0.iter().find_map(|(kind, index)| Some((kind, index.config.get(name)?)));
        let (kind, payload) =
            found.ok_or_else(|| invalid!("the archive lacks the weight {name}"))?;
        ensure!(!payload.use_pickle, "{name} is a tensor subclass; only plain tensors are read");
        let meta = payload.tensor_meta.as_ref().ok_or_else(|| invalid!("{name} has no type"))?;
        meta.example(&format!("data/{kind}/{}", payload.path_name)).map_err(|e| e.context(name))
    }
}

/// The tensors of the example `(args, kwargs)` in order, if they can be read.
fn read_samples(archive: &Archive, model: &str) -> Option<Vec<Tensor>> {
    let nested = archive.share(&format!("data/sample_inputs/{model}.pt")).ok()?;
    let nested = Archive::open(nested).ok()?;
    let pickle = nested.pickle("data.pkl").ok()?;
    let mut storages = Storages::new(&nested);
    let (mut samples, mut pending) = (Vec::new(), vec![pickle.root()]);
    let mut budget = MAX_SAMPLE_OBJECTS;
    while let Some(object) = pending.pop() {
        if let Some(stored) = StoredTensor::from_pickle(object, "data").ok()? {
            samples.push(storages.load(&stored).ok()?);
        }
        let values = || Some(object.entries()?.into_iter().map(|(_, value)| value).collect());
        let children = object.items().or_else(values).unwrap_or_default();
        budget = budget.checked_sub(children.len())?;
        pending.extend(children.into_iter().rev());
    }
    Some(samples)
}
