//! From a model's nodes to the `ir` stage.
//!
//! Rules build a draft, in which every initializer is an input. Where a rule needs a value to fix a
//! shape, it asks for it, and the part of the draft that gives it is evaluated. Afterwards the
//! initializers that were asked for become constants, and the arithmetic on shapes is dead code.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};

use poptile_graph::text::join;
use poptile_graph::{
    Input, InputKind, Location, Monitor, Result, Tensor, TensorType, ValueId, Weights, ensure,
    unsupported,
};
use poptile_ir::BinaryOp::{And, Equal, NotEqual, Or};
use poptile_ir::counted::add_counts;
use poptile_ir::{Builder, Graph};
use poptile_passes::remove_dead_code;

use crate::read::check_output;
use crate::walk::{Context, Definitions, Known, Names, Need, Value};
use crate::{OnnxModel, ops};

/// What is known of the inputs when a model is imported.
#[derive(Clone, Copy, Debug)]
pub enum Given<'a> {
    /// Their types. A shape that depends on an input's value is refused.
    Types(&'a [TensorType]),
    /// Their values, which are read only where they fix a shape.
    Values(&'a [Tensor]),
}

/// The `ir` stage of a model.
#[derive(Debug)]
pub struct Imported {
    /// It takes all the model's inputs, and the weights that fix no shape.
    pub graph: Graph,
    /// The positions of the inputs whose values were read. A call with other values there fails.
    pub fixed_inputs: Vec<usize>,
}

impl OnnxModel {
    /// The `ir` stage, with `weights` in place of [`OnnxModel::weights`]. Ops that cannot be
    /// compiled are all listed in one [`Error::Unsupported`](poptile_graph::Error::Unsupported).
    pub fn import(&self, given: Given, weights: &Weights, monitor: &Monitor) -> Result<Imported> {
        self.import_with(given, weights, &|_, _, _, _| None, monitor)
    }

    /// The same, with the user's definitions of ops that have no rule.
    pub fn import_with(
        &self,
        given: Given,
        weights: &Weights,
        custom: &Definitions,
        monitor: &Monitor,
    ) -> Result<Imported> {
        let _span = tracing::info_span!("import").entered();
        let mut draft = self.declare(given, weights)?;
        let inputs = draft.inputs().to_vec();
        let mut names = Names::default();
        inputs
            .iter()
            .try_for_each(|input| names.define(&input.name, Value::Tensor(input.value)))?;

        // Inputs are the first values of the draft, so a value's index is its position.
        let asked = RefCell::new(BTreeSet::new());
        let source = |value: ValueId, need| {
            let (position, name) = (value.index(), &inputs[value.index()].name);
            let tensor = match (inputs[position].kind, given) {
                _ if need == Need::Optional => None,
                (InputKind::Data, Given::Types(_)) => None,
                (InputKind::Data, _) if need == Need::Stored => None,
                (InputKind::Data, Given::Values(values)) => values.get(position),
                _ => weights.get(name),
            };
            let advice = match need {
                Need::Required => "; compile with its value, or make it an initializer",
                _ => "",
            };
            let tensor =
                tensor.ok_or_else(|| unsupported!("it depends on the input `{name}`{advice}"))?;
            asked.borrow_mut().insert(position);
            Ok(tensor.clone())
        };
        let context = Context {
            model: self,
            find_rule: ops::find,
            custom,
            monitor,
            steps: &Cell::new(0),
            known: &Known::new(&source),
            seeded_key: &Cell::new(None),
            opsets: &self.opsets,
            attributes: &HashMap::new(),
            depth: 0,
        };
        let mut b = Builder::new(&mut draft, Location::default());
        let returned = self.graph.output.iter().map(|info| &*info.name);
        let outputs = context.run(&mut b, &self.graph.node, names, returned)?;
        let (counted, mut named) = (&context.known.counted, Vec::new());
        for (info, value) in self.graph.output.iter().zip(outputs) {
            let value =
                value.tensor().map_err(|e| e.context(format!("the output `{}`", info.name)))?;
            let padded = counted.padded(&b, value);
            check_output(info, b.ty(value), &padded.axes())?;
            named.push((Some(info.name.clone()), padded));
        }
        add_counts(&mut draft, named, &counted.counts())?;

        let asked = asked.into_inner();
        let fixed_inputs: Vec<_> = asked.range(..self.inputs().len()).copied().collect();
        if let Given::Values(values) = given {
            let mut b = Builder::new(&mut draft, Location::default());
            fixed_inputs.iter().try_for_each(|&at| guard(&mut b, &inputs[at], &values[at]))?;
        }
        Ok(Imported { graph: finish(&draft, &asked, weights)?, fixed_inputs })
    }

    /// A graph that takes the model's inputs, and then its weights.
    fn declare(&self, given: Given, weights: &Weights) -> Result<Graph> {
        let types: Vec<_> = match given {
            Given::Types(types) => types.iter().collect(),
            Given::Values(values) => values.iter().map(Tensor::ty).collect(),
        };
        let (wanted, count) = (self.inputs().len(), types.len());
        let all = join(self.inputs(), ", ");
        ensure!(wanted == count, "the model takes {wanted} inputs ({all}), but got {count}");
        let mut draft = Graph::default();
        for (input, ty) in self.inputs().iter().zip(types) {
            input.check(ty)?;
            draft.add_input(&input.name, InputKind::Data, ty.clone())?;
        }
        for (name, tensor) in weights {
            let is_float = tensor.dtype().is_float();
            let kind = if is_float { InputKind::Parameter } else { InputKind::Buffer };
            draft.add_input(name, kind, tensor.ty().clone())?;
        }
        Ok(draft)
    }
}

/// Makes a call fail unless `input` has the `value` that it was compiled for. NaN matches NaN.
fn guard(b: &mut Builder, input: &Input, value: &Tensor) -> Result<()> {
    let (given, wanted) = (input.value, b.constant(value.clone())?);
    let mut differs = b.binary(NotEqual, given, wanted)?;
    if value.scalars().any(|x| x.to_f64().is_nan()) {
        let numbers = [b.binary(Equal, given, given)?, b.binary(Equal, wanted, wanted)?];
        let is_either = b.binary(Or, numbers[0], numbers[1])?;
        differs = b.binary(And, differs, is_either)?;
    }
    b.check(differs, &format!("`{}` fixes a shape, and was compiled as {value:?}", input.name))
}

/// `draft` without its dead code, and with constants for the weights at the `asked` positions.
fn finish(draft: &Graph, asked: &BTreeSet<usize>, weights: &Weights) -> Result<Graph> {
    let mut graph = Graph::default();
    let mut arguments = Vec::new();
    for (position, input) in draft.inputs().iter().enumerate() {
        arguments.push(if input.kind != InputKind::Data && asked.contains(&position) {
            Builder::new(&mut graph, Location::default()).constant(weights[&input.name].clone())?
        } else {
            graph.add_input(&input.name, input.kind, draft.ty(input.value).clone())?
        });
    }
    for (output, value) in draft.outputs().iter().zip(graph.inline(draft, &arguments)?) {
        graph.add_output(output.name.clone(), value);
    }
    remove_dead_code(&graph)
}
