//! Values at compile time.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};

use poptile_graph::{
    DType, Monitor, Operation, Result, Tensor, ValueId, Weights, ensure, unsupported,
};
use poptile_ir::{Builder, Graph, Node, Op, evaluate};

use super::counted::Counted;

/// The most elements of any tensor on the way to a known value.
const MAX_ELEMENTS: usize = 1 << 16;

/// The most elements that are computed for one graph.
const MAX_TOTAL: usize = 1 << 24;

/// Why a value is wanted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    /// It fixes a shape or an attribute, so weights and given inputs may be read.
    Required,
    /// The same, but inputs may not be read: nearly every call would need another program.
    Stored,
    /// It would only make a better graph, so nothing but constants and shapes may be read.
    Optional,
}

/// The value of an input of the graph, or why it is not known.
type Source<'a> = &'a dyn Fn(ValueId, Need) -> Result<Tensor>;

/// Evaluates the values of one graph on demand, each once.
pub(crate) struct Known<'a> {
    source: Source<'a>,
    /// For each [`Need`].
    values: [RefCell<HashMap<ValueId, Tensor>>; 3],
    /// How many elements have been computed.
    total: Cell<usize>,
    /// The sizes that depend on data.
    pub counted: Counted,
}

impl<'a> Known<'a> {
    pub fn new(source: Source<'a>) -> Self {
        Known {
            source,
            values: Default::default(),
            total: Cell::new(0),
            counted: Counted::default(),
        }
    }

    /// What would be known of the same graph if its counts were these numbers.
    pub fn supposing(
        &self,
        b: &Builder,
        numbers: impl Iterator<Item = (usize, usize)>,
    ) -> Result<Self> {
        let known = Known::new(self.source);
        for (count, number) in numbers {
            let value = self.counted.origin(count);
            let tensor = Tensor::from_scalars(b.ty(value).clone(), &[(number as i64).into()])?;
            known
                .values
                .iter()
                .for_each(|all| drop(all.borrow_mut().insert(value, tensor.clone())));
        }
        Ok(known)
    }

    /// The value of `wanted`, or why it is not known.
    pub fn value(&self, b: &Builder, wanted: ValueId, need: Need) -> Result<Tensor> {
        let values = &mut *self.values[need as usize].borrow_mut();
        let (mut missing, mut pending) = (BTreeSet::new(), vec![wanted]);
        while let Some(value) = pending.pop() {
            if !values.contains_key(&value) && missing.insert(value) {
                check(b, value)?;
                if self.counted.is_count(value) || self.counted.has_padding(value) {
                    return Err(unsupported!("it depends on how many elements the data selects"));
                }
                pending.extend(b.producer(value).iter().flat_map(|node| &node.operands));
            }
        }
        // A value is numbered after those that it is made from.
        for value in missing {
            match b.producer(value) {
                None => drop(values.insert(value, (self.source)(value, need)?)),
                Some(node) if !values.contains_key(&value) => {
                    self.total.set(self.total.get() + b.ty(value).elements());
                    if self.total.get() > MAX_TOTAL {
                        return Err(unsupported!("it takes over {MAX_TOTAL} elements to compute"));
                    }
                    let results = compute(node, values)?;
                    values.extend(node.results.iter().copied().zip(results));
                }
                Some(_) => {}
            }
        }
        Ok(values[&wanted].clone())
    }

    /// The same for a condition.
    pub fn flag(&self, b: &Builder, wanted: ValueId, need: Need) -> Result<bool> {
        let ty = b.ty(wanted);
        let is_flag = ty.dtype == DType::Bool && ty.elements() == 1;
        ensure!(is_flag, "the condition is {ty}, but must be one bool");
        Ok(self.value(b, wanted, need)?.as_bytes() != [0])
    }
}

/// Refuses what might take long, and what has no one value.
fn check(b: &Builder, value: ValueId) -> Result<()> {
    if b.ty(value).elements() > MAX_ELEMENTS {
        return Err(unsupported!(
            "it depends on a {}, which is too large to compute when compiling",
            b.ty(value)
        ));
    }
    match b.producer(value) {
        Some(node) if !is_foldable(node) => Err(unsupported!(
            "it depends on the result of {}, which only the tiles compute",
            node.op.name()
        )),
        _ => Ok(()),
    }
}

fn is_foldable(node: &Node) -> bool {
    matches!(node.op, Op::Constant(_) | Op::Core(_) | Op::Composite(_))
}

fn compute(node: &Node, values: &HashMap<ValueId, Tensor>) -> Result<Vec<Tensor>> {
    if let Op::Constant(tensor) = &node.op {
        return Ok(vec![tensor.clone()]);
    }
    let mut graph = Graph::default();
    let mut b = Builder::new(&mut graph, node.location.clone());
    let operands = node.operands.iter().map(|operand| b.constant(values[operand].clone()));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    let results = b.node(node.op.clone(), &operands, Vec::new())?.to_vec();
    results.into_iter().for_each(|result| graph.add_output(None, result));
    Ok(evaluate(&graph, &[], &Weights::new(), &Monitor::default())?.outputs)
}
