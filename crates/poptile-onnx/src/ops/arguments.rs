//! A node's inputs and attributes, as its rule reads them.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::rc::Rc;

use poptile_graph::text::join;
use poptile_graph::{Result, Tensor, ValueId, invalid, unsupported};
use poptile_ir::{BinaryOp, Builder, Op};

use super::convert::{FromAttribute, FromTensor};
use crate::proto::NodeProto;
use crate::walk::{Attributes, Context, Known, Names, Need, Selection, Subgraph, Value};

/// One node. It notes what is read, because whatever is not read is an error.
pub(super) struct Args<'a> {
    context: Context<'a>,
    names: &'a Names<'a>,
    node: &'a NodeProto,
    opset: i64,
    /// Each with whether it has been read.
    inputs: Vec<(Value, Cell<bool>)>,
    attributes: Attributes<'a>,
    unread: RefCell<Vec<&'a str>>,
    selection: Cell<Option<Selection>>,
}

impl<'a> Args<'a> {
    pub fn new(
        context: Context<'a>,
        names: &'a Names<'a>,
        node: &'a NodeProto,
        opset: i64,
        inputs: Vec<Value>,
        attributes: Attributes<'a>,
    ) -> Self {
        let inputs = inputs.into_iter().map(|input| (input, Cell::new(false))).collect();
        let unread = RefCell::new(attributes.keys().copied().collect());
        Args { context, names, node, opset, inputs, attributes, unread, selection: Cell::new(None) }
    }

    /// The version of the op's domain that the model imports.
    pub fn opset(&self) -> i64 {
        self.opset
    }

    /// The key for the node's draws. The nodes of one graph that have one `seed` get one key.
    pub fn random_key(&self, b: &mut Builder, seed: Option<i64>) -> Result<ValueId> {
        let Some(seed) = seed else { return b.op(Op::RandomKey, &[]) };
        let shared = self.context.seeded_key.get().map_or_else(|| b.op(Op::RandomKey, &[]), Ok)?;
        self.context.seeded_key.set(Some(shared));
        b.with(BinaryOp::Threefry, shared, seed)
    }

    /// An input that must be there.
    pub fn input(&self, index: usize) -> Result<ValueId> {
        self.value(index).optional()?.ok_or_else(|| invalid!("input {index} is missing"))
    }

    /// An input that may be left out.
    pub fn optional(&self, index: usize) -> Option<ValueId> {
        // A sequence stays unread, and so is an error.
        let (Value::Tensor(value), is_read) = self.inputs.get(index)? else { return None };
        is_read.set(true);
        Some(*value)
    }

    /// An input of any kind.
    pub fn value(&self, index: usize) -> Value {
        let Some((value, is_read)) = self.inputs.get(index) else { return Value::Absent };
        is_read.set(true);
        value.clone()
    }

    /// An input that must be a sequence.
    pub fn sequence(&self, index: usize) -> Result<Rc<[ValueId]>> {
        match self.value(index) {
            Value::Sequence(tensors) => Ok(tensors),
            _ => Err(invalid!("input {index} must be a sequence")),
        }
    }

    /// How many inputs the node lists.
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// The first two inputs, and the third if there is one.
    pub fn two_or_three(&self) -> Result<Vec<ValueId>> {
        Ok([self.input(0)?, self.input(1)?].into_iter().chain(self.optional(2)).collect())
    }

    /// The inputs from `start` on, of which none may be left out.
    pub fn inputs_from(&self, start: usize) -> Result<Vec<ValueId>> {
        (start..self.inputs.len()).map(|index| self.input(index)).collect()
    }

    /// An attribute that must be there.
    pub fn attribute<T: FromAttribute<'a>>(&self, name: &str) -> Result<T> {
        self.maybe(name)?.ok_or_else(|| invalid!("the attribute `{name}` is missing"))
    }

    /// An attribute with a default.
    pub fn or<T: FromAttribute<'a>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.maybe(name)?.unwrap_or(default))
    }

    /// An attribute that may be left out.
    pub fn maybe<T: FromAttribute<'a>>(&self, name: &str) -> Result<Option<T>> {
        self.ignore(name);
        let value = self.attributes.get(name).map(|&attribute| T::from_attribute(attribute));
        value.transpose().map_err(|error| error.context(format!("the attribute `{name}`")))
    }

    /// The meaning of a string attribute. The first choice is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&'a str, T)]) -> Result<T> {
        let word = self.or(name, choices[0].0)?;
        let found = choices.iter().find(|(known, _)| *known == word);
        found.map(|&(_, meaning)| meaning).ok_or_else(|| {
            let known = choices.iter().map(|choice| choice.0).filter(|known| !known.is_empty());
            unsupported!("{name} `{word}` is not supported; use one of {}", join(known, ", "))
        })
    }

    /// Refuses any value of an attribute but its default.
    pub fn only<T>(&self, name: &str, default: T, advice: &str) -> Result<()>
    where
        T: FromAttribute<'a> + PartialEq + Display,
    {
        match self.maybe::<T>(name)?.filter(|value| *value != default) {
            Some(value) => Err(unsupported!("`{name}` = {value} is not supported: {advice}")),
            None => Ok(()),
        }
    }

    /// Waives an attribute that has no effect.
    pub fn ignore(&self, name: &str) {
        self.unread.borrow_mut().retain(|unread| *unread != name);
    }

    /// The value of an input that fixes a shape or an attribute. Never ask for data: whatever
    /// this depends on is compiled in.
    pub fn known<T: FromTensor>(&self, b: &Builder, index: usize) -> Result<T> {
        self.value_of(b, self.input(index)?).map_err(|error| {
            error.context(format!("`{}` must be known when compiling", self.node.input[index]))
        })
    }

    /// The same, for an input that may be left out.
    pub fn maybe_known<T: FromTensor>(&self, b: &Builder, index: usize) -> Result<Option<T>> {
        self.optional(index).map(|_| self.known(b, index)).transpose()
    }

    /// The same, for any value of the graph that the node is in.
    pub fn value_of<T: FromTensor>(&self, b: &Builder, value: ValueId) -> Result<T> {
        T::from_tensor(&self.evaluate(b, value, Need::Required)?)
    }

    /// The value, from what `need` allows to be read.
    pub fn evaluate(&self, b: &Builder, value: ValueId, need: Need) -> Result<Tensor> {
        self.context.known.value(b, value, need)
    }

    /// What is known of the graph that the node is in, its sizes that depend on data included.
    pub fn graph(&self) -> &'a Known<'a> {
        self.context.known
    }

    /// Notes that the data decides how many positions of some outputs hold elements.
    pub fn select(&self, selection: Selection) {
        self.selection.set(Some(selection));
    }

    pub fn selection(&self) -> Option<Selection> {
        self.selection.take()
    }

    /// Counts work that is like importing this many nodes, towards the limit on those.
    pub fn spend(&self, steps: usize) -> Result<()> {
        self.context.spend(steps)
    }

    /// What was the attribute `name`, and is the input at `index` from the opset `since` on.
    pub fn moved<T: FromAttribute<'a> + FromTensor>(
        &self,
        b: &Builder,
        name: &str,
        index: usize,
        since: i64,
    ) -> Result<Option<T>> {
        if self.opset < since { self.maybe(name) } else { self.maybe_known(b, index) }
    }

    /// The value, if constants and shapes alone give it. This reads no weight and no input.
    pub fn constant(&self, b: &Builder, value: ValueId) -> Option<Tensor> {
        self.evaluate(b, value, Need::Optional).ok()
    }

    /// The value of a condition.
    pub fn flag(&self, b: &Builder, value: ValueId, need: Need) -> Result<bool> {
        self.context.known.flag(b, value, need)
    }

    /// An attribute that is a graph, and may be left out.
    pub fn maybe_subgraph(&self, name: &str) -> Result<Option<Subgraph<'a>>> {
        self.maybe(name)?.map(|proto| Subgraph::new(self.context, proto, self.names)).transpose()
    }

    /// One that must be there.
    pub fn subgraph(&self, name: &str) -> Result<Subgraph<'a>> {
        Subgraph::new(self.context, self.attribute(name)?, self.names)
    }

    /// How many outputs the node lists.
    pub fn output_count(&self) -> usize {
        self.node.output.len()
    }

    /// Whether the node names this output.
    pub fn wants(&self, index: usize) -> bool {
        self.node.output.get(index).is_some_and(|name| !name.is_empty())
    }

    pub fn check_all_read(&self) -> Result<()> {
        let opset = self.opset;
        if let Some(name) = self.unread.borrow().iter().min() {
            return Err(unsupported!("the attribute `{name}` is not understood in opset {opset}"));
        }
        let is_unread =
            |(value, is_read): &(_, Cell<bool>)| !matches!(value, Value::Absent) && !is_read.get();
        match self.inputs.iter().position(is_unread) {
            Some(index) => Err(unsupported!("input {index} is not understood in opset {opset}")),
            None => Ok(()),
        }
    }
}
