//! `.pt2` archives, as `torch.export.save` writes them.
//!
//! `models/NAME.json` holds the graph. `data/weights` and `data/constants` hold raw storages with
//! an index of them, and `data/sample_inputs/NAME.pt` is a nested `torch.save` of the examples.
//! A model on the `meta` device leaves the types of all these, and no values.

mod arguments;
mod formula;
mod replay;
mod schema;
mod shapes;
mod stack;
mod tensors;

use std::collections::HashMap;

use poptile_graph::{Error, InputKind, Result, invalid, unsupported};
use serde::de::DeserializeOwned;

use self::arguments::Call;
use self::schema::{Argument, Header, InputSpec, Program};
use self::tensors::{Index, read_samples};
use crate::archive::{Archive, Storages};
use crate::weights::{DataInput, Held, WeightTable};

/// The major version of the schema. A minor version only adds to it.
const SCHEMA_VERSION: u32 = 8;

/// An exported program.
pub(crate) struct Export {
    program: Program,
    /// The graph's names for the data inputs, in order.
    inputs: Vec<String>,
    /// Those for the integers that were declared dynamic, with the examples' values.
    integers: Vec<(String, i64)>,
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
        let (inputs, integers, held, placeholders) = Default::default();
        let mut export = Export { program, inputs, integers, held, placeholders };
        export.read_signature(archive, model, weights)?;

        let mut inputs = Vec::new();
        for name in &export.inputs {
            let example = export.meta(name)?.example("").map_err(|error| error.context(name))?;
            let (is_strided, ty) = (!example.is_row_major(), Some(example.ty));
            inputs.push(DataInput { name: weights.input_name(name), ty, is_strided, sample: None });
        }
        let call = Call::of(&export.program.graph_module);
        let samples = call.and_then(|call| read_samples(archive, model, &call)).unwrap_or_default();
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
        let mut storages = Storages::new(archive);
        let index = Index::read(archive, model, &mut storages)?;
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
                InputSpec::UserInput { arg: Argument::Union(number) } => {
                    self.integers.push(self.example_integer(number)?);
                    continue;
                }
                InputSpec::CustomObj(_) => {
                    return Err(unsupported!(
                        "the program takes a custom object, which only PyTorch can run; export it \
                         without the custom class"
                    ));
                }
                InputSpec::Token { .. } => continue,
                // The graph was specialised to the example's value.
                InputSpec::UserInput { .. } | InputSpec::ConstantInput(_) => continue,
            };
            let stored = index.find(name)?;
            let held = match storages.lacks_values(&stored).map_err(|error| error.context(name))? {
                true => weights.add_without_values(name, Some(kind), stored),
                false => weights.add(name, kind, stored, &mut storages)?,
            };
            if self.meta(&arg.name).is_ok_and(|meta| meta.requires_grad == Some(false)) {
                weights.freeze(&held);
            }
            self.held.push((arg.name.clone(), held));
            self.placeholders.insert(name.clone(), arg.name.clone());
        }
        for (arg, name) in closed_over {
            let stored = index.find(name)?;
            let held = match storages.lacks_values(&stored).map_err(|error| error.context(name))? {
                true => weights.add_without_values(name, None, stored),
                false => weights.add_closed_over(name, stored, &mut storages)?,
            };
            self.held.push((arg.name.clone(), held));
            self.placeholders.insert(name.clone(), arg.name.clone());
        }
        Ok(())
    }

    /// An input that is a number keeps the example's value, even if it was declared dynamic.
    fn example_integer(&self, input: &Argument) -> Result<(String, i64)> {
        let example = |name: &String| {
            let value = self.program.graph_module.graph.sym_int_values.get(name)?;
            let value = value.pointer("/as_expr/hint/as_int").or_else(|| value.get("as_int"))?;
            Some((name.clone(), value.as_i64()?))
        };
        let found = if let Argument::Name(name) = input { example(name) } else { None };
        found.ok_or_else(|| {
            unsupported!("the program takes a dynamic number with no example; pass it as a tensor")
        })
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
    match read_json::<Program>(archive, &entry) {
        Ok(program) if program.schema_version.major == SCHEMA_VERSION => Ok(program),
        Ok(_) => Err(other_version(archive, &entry)),
        Err(error) => Err(error.context(writer(archive, &entry)?)),
    }
}

/// The error for a program in a schema, or in an archive, that is not read.
pub(crate) fn other_version(archive: &Archive, entry: &str) -> Error {
    writer(archive, entry).map_or_else(std::convert::identity, |writer| {
        unsupported!(
            "{writer}; Poptile reads schema {SCHEMA_VERSION} as PyTorch 2.8 and later save it, so \
             export the model again with one of those"
        )
    })
}

fn writer(archive: &Archive, entry: &str) -> Result<String> {
    let Header { schema_version: version, torch_version } = read_json(archive, entry)?;
    let release = torch_version.as_deref().unwrap_or("before 2.8");
    Ok(format!(
        "the file was written by PyTorch {release} (schema {}.{})",
        version.major, version.minor
    ))
}

fn read_json<T: DeserializeOwned>(archive: &Archive, entry: &str) -> Result<T> {
    serde_json::from_slice(&archive.read(entry)?).map_err(|error| invalid!("{entry}: {error}"))
}
