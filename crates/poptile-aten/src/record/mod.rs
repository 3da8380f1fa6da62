//! Builds an aten graph call by call, for every front.
//!
//! An op that cannot be compiled does not stop the recording. Its result is [`Value::Unknown`],
//! which spreads to whatever depends on it, so that one error can list every such op.

mod aliases;
mod blocks;
mod computed;
mod control;
mod counted;
mod counts;
mod known;
pub(crate) mod numbers;
mod operands;
mod recording;
mod selections;
mod sizes;
mod value;
mod writes;

use std::collections::{HashMap, HashSet};

use poptile_graph::{
    Argument, Attribute, Diagnostic, Error, InputKind, Location, Result, Scalar, Tensor,
    TensorType, ValueId, ensure, invalid, unsupported,
};

use crate::functionalize::written_inputs;
use crate::ops::{self, Place};
use crate::schema::Kind;
use crate::weights::{Held, WeightTable};
use crate::{AtenGraph, AtenOp};

pub(crate) use blocks::Block;
pub(crate) use control::Join;
pub use recording::{Operand, Recorded, Recording, Region, Typed};
pub(crate) use value::{Value, is_needed_sooner, needed_sooner};

type Arguments<'a> = [(Option<&'a str>, Value)];

/// Gives the graph of one use of an op, from its arguments, its operands' types and its place.
type Expand<'a> = dyn Fn(&[Argument], &[&TensorType], &Location) -> Result<AtenGraph> + Sync + 'a;

/// An op that the user defines. Of several with one name, the last counts.
pub(crate) struct Definition<'a> {
    pub name: &'a str,
    pub graph: Box<Expand<'a>>,
}

pub(crate) struct Recorder<'a> {
    graph: AtenGraph,
    weights: &'a WeightTable,
    custom: &'a [Definition<'a>],
    weight_values: HashMap<String, ValueId>,
    /// What stands for a tensor since an op such as `unsqueeze_` changed its shape, and for a
    /// placeholder since its loop or branch was recorded.
    replaced: HashMap<ValueId, ValueId>,
    /// The first node of each block that has begun and not ended, and whether it repeats.
    open_blocks: Vec<(usize, bool)>,
    placeholders: HashSet<ValueId>,
    /// The nodes of the blocks that have ended.
    taken: HashSet<usize>,
    /// The nodes that stay in the top graph, though they are recorded within a block.
    pinned: HashSet<usize>,
    /// The inputs and weights that PyTorch may hold with other strides than row-major ones.
    strided: HashSet<String>,
    sizes: counts::Sizes,
    refusals: Vec<Diagnostic>,
    /// Whether the graph is to show what a file tells about gradients.
    pub is_training: bool,
}

impl<'a> Recorder<'a> {
    pub fn new(weights: &'a WeightTable, custom: &'a [Definition<'a>]) -> Self {
        Recorder {
            graph: AtenGraph::default(),
            weights,
            custom,
            weight_values: HashMap::new(),
            replaced: HashMap::new(),
            open_blocks: Vec::new(),
            taken: HashSet::new(),
            placeholders: HashSet::new(),
            pinned: HashSet::new(),
            strided: HashSet::new(),
            sizes: Default::default(),
            refusals: Vec::new(),
            is_training: false,
        }
    }

    /// A recorder of the same model, with nothing in it.
    pub fn blank(&self) -> Self {
        Recorder { is_training: self.is_training, ..Recorder::new(self.weights, self.custom) }
    }

    pub fn input(&mut self, name: &str, ty: TensorType) -> Result<Value> {
        self.graph.add_input(name, InputKind::Data, ty).map(Value::Tensor)
    }

    pub fn held(&mut self, held: &Held) -> Result<Value> {
        let name = match held {
            Held::Constant(tensor) => return self.constant(tensor.clone()).map(Value::Tensor),
            Held::Weight(name) => name,
        };
        if !self.weight_values.contains_key(name) {
            let ty = self.weights.types[name].clone();
            let value = self.graph.add_input(name, self.weights.kind(name), ty)?;
            self.weight_values.insert(name.clone(), value);
        }
        let weight = Value::Tensor(self.weight_values[name]);
        if self.is_training && self.weights.is_frozen(name) {
            return self.apply("aten.detach", [weight], &Location::default());
        }
        Ok(weight)
    }

    pub fn ty(&self, tensor: ValueId) -> &TensorType {
        self.graph.ty(self.current(tensor))
    }

    pub fn node_count(&self) -> usize {
        self.graph.nodes().len()
    }

    /// Records a call of the op `name`, such as `aten.add`, or works it out if it is static.
    pub fn call(
        &mut self,
        name: &str,
        arguments: Vec<(Option<&str>, Value)>,
        location: &Location,
    ) -> Result<Value> {
        self.call_with_regions(name, arguments, Vec::new(), location)
    }

    /// The same, with all arguments by position.
    pub fn apply(
        &mut self,
        name: &str,
        arguments: impl IntoIterator<Item = Value>,
        location: &Location,
    ) -> Result<Value> {
        self.call(name, arguments.into_iter().map(|value| (None, value)).collect(), location)
    }

    fn call_with_regions(
        &mut self,
        name: &str,
        arguments: Vec<(Option<&str>, Value)>,
        regions: Vec<AtenGraph>,
        location: &Location,
    ) -> Result<Value> {
        let custom =
            self.custom.iter().rfind(|op| op.name == name).filter(|_| ops::find(name).is_err());
        let result = if arguments.iter().any(|(_, value)| value.is_unknown()) {
            let is_known = custom.is_some() || sizes::is_on_numbers(name);
            if is_known { Ok(Value::Unknown) } else { ops::find(name).map(|_| Value::Unknown) }
        } else if let Some(op) = custom {
            self.add_custom(op, &arguments, location)
        } else if let Some(result) = self.call_on_numbers(name, &arguments, location) {
            result
        } else if let Some(result) = self.call_selection(name, &arguments, location).transpose() {
            result
        } else if arguments.iter().any(|(_, value)| matches!(value, Value::Computed(_))) {
            ops::find(name).and_then(|_| self.add_with_computed(name, &arguments, location))
        } else {
            self.add_op(name, &arguments, regions, location)
        };
        result.or_else(|error| self.refuse(error.at(&location.within(name))))
    }

    /// The type of the first result that a call would have. Nothing is recorded.
    pub fn type_of_call(&mut self, name: &str, arguments: &Arguments) -> Option<TensorType> {
        let refusals = self.refusals.len();
        self.begin_block(false);
        let result = self.call(name, arguments.to_vec(), &Location::default());
        self.end_block();
        self.forget_refusals(refusals);
        let first = match result.ok()? {
            Value::List(results) => results.into_iter().next()?,
            only => only,
        };
        Some(self.ty(first.tensor().ok()?).clone())
    }

    /// Notes `error` for the end if it is about something unsupported, and else returns it.
    pub fn refuse(&mut self, error: Error) -> Result<Value> {
        let Error::Unsupported(refusals) = error else { return Err(error) };
        self.refusals.extend(refusals);
        Ok(Value::Unknown)
    }

    pub fn refusal_count(&self) -> usize {
        self.refusals.len()
    }

    pub fn refusals_since(&self, count: usize) -> &[Diagnostic] {
        &self.refusals[count..]
    }

    /// Keeps only the first so many.
    pub fn forget_refusals(&mut self, count: usize) {
        self.refusals.truncate(count);
    }

    /// The graph that gives `returned`, flattened. An output is named by the keys that lead to it.
    pub fn finish(mut self, returned: Result<Value>) -> Result<AtenGraph> {
        if !self.refusals.is_empty() {
            let mut seen = HashSet::new();
            self.refusals.retain(|refusal| seen.insert(refusal.to_string()));
            return Err(Error::Unsupported(self.refusals));
        }
        self.add_outputs(&returned?, "", false)?;
        self.add_counts()?;
        let graph = self.top_graph()?;
        graph.verify()?;
        if !self.strided.is_empty() {
            // A graph takes its inputs to be contiguous. This refuses a write that would show
            // otherwise.
            written_inputs(&graph, &|name| self.strided.contains(name))?;
        }
        Ok(graph)
    }

    fn add_outputs(&mut self, value: &Value, path: &str, has_key: bool) -> Result<()> {
        let child = |key: &str| if path.is_empty() { key.into() } else { format!("{path}.{key}") };
        let output = match value {
            Value::None => return Ok(()),
            Value::List(items) => {
                let mut items = items.iter().enumerate();
                return items.try_for_each(|(index, item)| {
                    self.add_outputs(item, &child(&index.to_string()), has_key)
                });
            }
            Value::Dict(items) => {
                let mut items = items.iter();
                return items.try_for_each(|(key, item)| self.add_outputs(item, &child(key), true));
            }
            Value::Tensor(tensor) | Value::Computed(tensor) => self.current(*tensor),
            Value::Number(number) | Value::Boxed { number, .. } => {
                self.constant(boxed(*number)?)?
            }
            _ => {
                return Err(unsupported!(
                    "the model returns a string or an object; return only tensors and numbers"
                ));
            }
        };
        self.graph.add_output(has_key.then(|| path.to_owned()), output);
        Ok(())
    }

    fn add_op(
        &mut self,
        name: &str,
        arguments: &Arguments,
        regions: Vec<AtenGraph>,
        location: &Location,
    ) -> Result<Value> {
        let (arguments, outs) = writes::split_outs(ops::find(name)?.0, arguments);
        let ((arguments, sizes), mut given) =
            (self.with_capacities(arguments, location)?, Vec::new());
        let mut op = AtenOp::resolve(name, &self.attributes(&arguments, &mut given)?)?;
        let place = |(position, item, size): (usize, _, _)| {
            let by_name = arguments[position].0.and_then(|key| op.overload.schema.position(key));
            (Place::Number { parameter: by_name.unwrap_or(position), item }, size)
        };
        let sizes: Vec<_> = sizes.into_iter().map(place).collect();
        if let Some((_, Value::Boxed { is_stored, .. })) = arguments.first() {
            if op.is_in_place && *is_stored {
                return Err(crate::functionalize::write_to_constant());
            }
            // A size is a Python number, which `+=` replaces rather than changes.
            op.is_in_place = false;
        }
        let mut operands = Vec::new();
        for (parameter, value) in op.overload.schema.parameters.iter().zip(&mut op.values) {
            if parameter.kind != Kind::Literal {
                self.collect_operands(value, &given, &mut operands)?;
            }
        }

        // As with `out=`, an op that takes a dtype computes in that of the tensor that it writes.
        if op.is_in_place
            && op.value("dtype").is_none()
            && let Some(subject) = op.subject()
        {
            op.set("dtype", self.ty(operands[subject]).dtype.into());
        }

        let returns_many = op.overload.returns_many();
        // A region has its own ops on the padded tensors that it reads from outside.
        let is_counted = regions.is_empty()
            && (!sizes.is_empty()
                || op.overload.is_selecting
                || operands.iter().any(|&operand| self.is_counted(operand)));
        let results = if !outs.is_empty() {
            self.ensure_fixed(&[&operands[..], &outs].concat(), "an op with `out`")?;
            let is_fixed = sizes.is_empty() && !op.overload.is_selecting;
            ensure!(is_fixed, "an op with `out` needs fixed sizes");
            self.add_with_outs(op, &operands, &outs, location)?
        } else if is_counted {
            self.add_counted(op, &operands, sizes, location)?
        } else if op.is_in_place && (op.aliasing().is_view() || op.is_resize()) {
            vec![self.rebind(op.pure(), &operands, location)?]
        } else if regions.is_empty() {
            self.add_updating(op, &operands, location)?
        } else {
            self.graph.add_node(op, &operands, regions, location.clone())?.to_vec()
        };
        Ok(match results[..] {
            [result] if !returns_many => Value::Tensor(result),
            _ => Value::List(results.into_iter().map(Value::Tensor).collect()),
        })
    }

    fn add_custom(
        &mut self,
        op: &Definition,
        arguments: &Arguments,
        at: &Location,
    ) -> Result<Value> {
        let mut given = Vec::new();
        let arguments = self.attributes(arguments, &mut given)?;
        self.ensure_fixed(&given, "an op of your own")?;
        let graph = (op.graph)(&arguments, &self.graph.types(&given), at)?;
        Ok(match self.graph.inline(&graph, &given)?[..] {
            [result] => Value::Tensor(result),
            ref results => Value::List(results.iter().copied().map(Value::Tensor).collect()),
        })
    }

    fn attributes(&self, arguments: &Arguments, given: &mut Vec<ValueId>) -> Result<Vec<Argument>> {
        let argument = |(name, value): &(Option<&str>, Value)| {
            Ok(Argument { name: name.map(str::to_owned), value: self.attribute(value, given)? })
        };
        arguments.iter().map(argument).collect()
    }

    /// `value` as an argument, in which tensors are positions in `given`.
    fn attribute(&self, value: &Value, given: &mut Vec<ValueId>) -> Result<Attribute> {
        Ok(match value {
            Value::None => Attribute::None,
            Value::Number(number) => Attribute::Scalar(*number),
            Value::Boxed { number, .. } => Attribute::Tensor(boxed(*number)?),
            Value::String(text) => Attribute::String(text.clone()),
            Value::DType(dtype) => Attribute::DType(*dtype),
            Value::Type(ty) => Attribute::Type(ty.clone()),
            Value::Tensor(tensor) => {
                given.push(self.current(*tensor));
                Attribute::Operand(given.len() - 1)
            }
            Value::List(items) => {
                let items = items.iter().map(|item| self.attribute(item, given));
                Attribute::List(items.collect::<Result<_>>()?)
            }
            Value::Global(name) => return Err(invalid!("`{name}` is not defined")),
            Value::Computed(_) => return Err(needed_sooner()),
            _ => {
                return Err(unsupported!(
                    "an argument is a dictionary or an object, which no op takes"
                ));
            }
        })
    }

    /// Numbers the tensors of a bound argument in schema order, making constants of boxed numbers.
    fn collect_operands(
        &mut self,
        value: &mut Attribute,
        given: &[ValueId],
        operands: &mut Vec<ValueId>,
    ) -> Result<()> {
        let operand = match value {
            Attribute::Operand(index) => given[*index],
            Attribute::Tensor(boxed) => self.constant(boxed.clone())?,
            Attribute::List(items) => {
                return items
                    .iter_mut()
                    .try_for_each(|i| self.collect_operands(i, given, operands));
            }
            _ => return Ok(()),
        };
        *value = Attribute::Operand(operands.len());
        operands.push(operand);
        Ok(())
    }

    pub fn constant(&mut self, tensor: Tensor) -> Result<ValueId> {
        let op = AtenOp::resolve("aten.constant", &[Argument::positional(tensor)])?;
        Ok(self.graph.add_node(op, &[], Vec::new(), Location::default())?[0])
    }

    fn current(&self, mut tensor: ValueId) -> ValueId {
        while let Some(&newer) = self.replaced.get(&tensor) {
            tensor = newer;
        }
        tensor
    }
}

/// The rank-0 tensor in which TorchScript holds `number`.
fn boxed(number: Scalar) -> Result<Tensor> {
    Tensor::from_scalars(TensorType::new(computed::dtype_of(number), []), &[number])
}
