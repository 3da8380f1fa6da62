//! The arguments of `forward`, flattened into tensors.

use poptile_graph::{Error, Result, invalid, unsupported};

use super::Script;
use super::syntax::Expression;
use crate::archive::{Archive, HOW_TO_EXPORT, Object, Pickled, Storages, StoredTensor};
use crate::record::Value;
use crate::weights::{DataInput, Held, WeightTable};

/// How deep an argument's containers may nest, and how many items they may hold together.
const MAX_DEPTH: usize = 32;
const MAX_ITEMS: usize = 100_000;

/// An argument of `forward`.
pub(crate) enum Structure {
    /// The data input at this position.
    Input(usize),
    Held(Held),
    Sequence(Vec<Structure>),
    Dict(Vec<(Value, Structure)>),
    /// The default of its parameter, unless there is an input of this name.
    Default(Option<String>),
}

impl Script {
    /// Sets the arguments from the examples that the module was traced with or, where the file has
    /// none, from the types of the parameters.
    pub fn read_inputs(
        &mut self,
        archive: &Archive,
        weights: &mut WeightTable,
    ) -> Result<Vec<DataInput>> {
        let entry = "traced_inputs.pkl";
        let pickle = archive.contains(entry).then(|| archive.pickle(entry)).transpose()?;
        let methods =
            pickle.as_ref().and_then(|pickle| pickle.root().entries()).unwrap_or_default();
        let examples = methods.iter().find(|(method, _)| method.string() == Some("forward"));
        let examples = examples.and_then(|(_, examples)| examples.items());

        let parameters = self.forward()?.parameters.get(1..).unwrap_or_default();
        let storages = Storages::new(archive);
        let mut reader = Reader { storages, weights, inputs: Vec::new(), items: 0 };
        let mut arguments = Vec::new();
        for (index, parameter) in parameters.iter().enumerate() {
            let name = &parameter.name;
            arguments.push(match &examples {
                Some(examples) => {
                    let example =
                        examples.get(index).filter(|_| examples.len() == parameters.len());
                    let example =
                        example.ok_or_else(|| invalid!("{entry} does not fit `forward`"))?;
                    reader.structure(*example, name, 0)?
                }
                None if parameter.default.is_some() => {
                    let is_input = is_single(&parameter.ty.without_optional().as_type().0);
                    Structure::Default(is_input.then(|| reader.weights.input_name(name)))
                }
                None => reader.declared(&parameter.ty, name, self, 0)?,
            });
        }
        self.arguments = arguments;
        Ok(reader.inputs)
    }

    /// The parameters with a default, which an input may replace.
    pub fn optional_inputs(&self) -> impl Iterator<Item = &str> {
        self.arguments.iter().filter_map(|argument| match argument {
            Structure::Default(name) => name.as_deref(),
            _ => None,
        })
    }
}

/// Whether one input can be an argument of this type. A number is given as a tensor of one element.
fn is_single(kind: &str) -> bool {
    matches!(kind, "Tensor" | "int" | "float" | "bool")
}

struct Reader<'a> {
    storages: Storages<'a>,
    weights: &'a mut WeightTable,
    inputs: Vec<DataInput>,
    items: usize,
}

impl Reader<'_> {
    fn count(&mut self, depth: usize) -> Result<()> {
        self.items += 1;
        if depth > MAX_DEPTH || self.items > MAX_ITEMS {
            return Err(Error::limit("the inputs nest too deep or are too many"));
        }
        Ok(())
    }

    /// The inputs for a parameter of this type.
    fn declared(
        &mut self,
        ty: &Expression,
        name: &str,
        script: &Script,
        depth: usize,
    ) -> Result<Structure> {
        self.count(depth)?;
        let (kind, arguments) = ty.without_optional().as_type();
        let mut child =
            |key: &str, ty| self.declared(ty, &format!("{name}.{key}"), script, depth + 1);
        let items: Result<_> = match (kind.as_str(), arguments, script.class(&kind)) {
            ("Tensor", [], _) => return Ok(self.input(name, None)),
            _ if depth == 0 && is_single(&kind) => return Ok(self.input(name, None)),
            ("Tuple", all, _) => {
                all.iter().enumerate().map(|(at, ty)| child(&at.to_string(), ty)).collect()
            }
            (_, _, Ok((class, _))) if class.base == "NamedTuple" => {
                class.fields.iter().map(|(field, ty)| child(field, ty)).collect()
            }
            _ => Err(unsupported!(
                "the argument `{name}` is of the type {kind}, and the file has no example of it; \
                 give it a default, or make it a number, a tensor or a tuple of tensors, or {HOW_TO_EXPORT}"
            )),
        };
        items.map(Structure::Sequence)
    }

    fn structure(&mut self, example: Pickled, name: &str, depth: usize) -> Result<Structure> {
        self.count(depth)?;
        if let Some(stored) = StoredTensor::from_pickle(example, "traced_inputs")? {
            return Ok(self.input(name, Some(stored)));
        }
        let mut child = |key: &str, item| self.structure(item, &format!("{name}.{key}"), depth + 1);
        if let Some(items) = example.items() {
            let items =
                items.into_iter().enumerate().map(|(at, item)| child(&at.to_string(), item));
            return items.collect::<Result<_>>().map(Structure::Sequence);
        }
        let refusal = || invalid!("the input `{name}` is not a tensor, or a container of tensors");
        let entries = example.entries().ok_or_else(refusal)?.into_iter().map(|(key, item)| {
            let key = match key.object() {
                Object::String(text) => Value::String(text.clone()),
                Object::Number(number) => Value::Number(*number),
                _ => return Err(refusal()),
            };
            let structure = child(&key.key()?, item)?;
            Ok((key, structure))
        });
        entries.collect::<Result<_>>().map(Structure::Dict)
    }

    fn input(&mut self, name: &str, example: Option<StoredTensor>) -> Structure {
        self.inputs.push(DataInput {
            name: self.weights.input_name(name),
            // PyTorch may keep an example's type and leave out its data.
            sample: example.as_ref().and_then(|stored| self.storages.load(stored).ok()),
            is_strided: example.as_ref().is_some_and(|stored| !stored.is_row_major()),
            ty: example.map(|stored| stored.ty),
        });
        Structure::Input(self.inputs.len() - 1)
    }
}
