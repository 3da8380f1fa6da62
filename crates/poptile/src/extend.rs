//! Extending the compiler: ops and passes of your own.
//!
//! Both are written in PyTorch's aten ops, by way of an [`Expansion`].
//!
//! ```
//! use poptile::extend::{Argument, CustomOp};
//!
//! let double = CustomOp::new("mylib::double", |b, call| {
//!     Ok(vec![b.op("aten.mul", [call.tensor(0)?.into(), Argument::Float(2.0)])?])
//! });
//! let options = poptile::Options::new().custom_op(double).skip_pass("fold_batch_norm");
//! ```

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::Arc;

pub use poptile_aten::{Argument, Call, CustomOp, Expansion, Value};
use poptile_graph::text::join;
use poptile_graph::{Location, Operation, Result, Rewriter, TensorType, ValueId, ensure, invalid};
use poptile_ir::{Graph, Node};
use poptile_passes::{AddedPass, remove_dead_code};

use crate::Options;

type Rewrite = dyn Fn(&mut Expansion, Op) -> Result<Option<Vec<Value>>> + Send + Sync;

/// A pass that looks at each op of the graph, and may replace it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pass(AddedPass);

impl Pass {
    /// `rewrite` gives the values that replace an op's results, or `None` to keep the op. Ops that
    /// nothing reads any more are removed. It runs on the `ir` stage, before differentiation.
    pub fn new(
        name: impl Into<String>,
        rewrite: impl Fn(&mut Expansion, Op) -> Result<Option<Vec<Value>>> + Send + Sync + 'static,
    ) -> Pass {
        let run = Arc::new(move |graph: &Graph| rewritten(graph, &rewrite));
        Pass(AddedPass { name: name.into(), after: "canonicalize".to_owned(), run })
    }

    /// Runs it after this built-in pass instead, which may be any from `specialize` to
    /// `remove_dead_code`.
    pub fn after(self, pass: impl Into<String>) -> Pass {
        Pass(AddedPass { after: pass.into(), ..self.0 })
    }
}

/// One op of the graph that a [`Pass`] reads, as `poptile show --after` prints it.
#[derive(Clone, Copy)]
pub struct Op<'a> {
    graph: &'a Graph,
    node: &'a Node,
    /// The values that the expansion has taken as inputs.
    read: &'a RefCell<Vec<ValueId>>,
}

impl<'a> Op<'a> {
    /// Such as `Conv`.
    pub fn name(self) -> Cow<'a, str> {
        self.node.op.name()
    }

    /// Its layer and line.
    pub fn location(self) -> &'a Location {
        &self.node.location
    }

    /// The attribute of this name, such as `axis`.
    pub fn attribute(self, name: &str) -> Option<Argument> {
        let all = self.node.op.arguments(self.node.operands.len());
        all.iter().find(|x| x.name.as_deref() == Some(name)).map(|x| Argument::of(&x.value, &[]))
    }

    /// The types of its operands.
    pub fn operand_types(self) -> Vec<&'a TensorType> {
        self.graph.types(&self.node.operands)
    }

    /// The op that makes the operand at this position, unless that is an input or a weight.
    pub fn producer(self, position: usize) -> Option<Op<'a>> {
        Some(Op { node: self.graph.producer(*self.node.operands.get(position)?)?, ..self })
    }

    /// The operand at this position, for `expansion` to read.
    pub fn operand(self, expansion: &mut Expansion, position: usize) -> Result<Value> {
        let operand = self.node.operands.get(position);
        let &operand =
            operand.ok_or_else(|| invalid!("{} has no operand {position}", self.name()))?;
        self.read.borrow_mut().push(operand);
        expansion.input(self.graph.ty(operand))
    }
}

fn rewritten(graph: &Graph, rewrite: &Rewrite) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    for node in graph.nodes() {
        let (mut expansion, read) = (Expansion::new(node.location.clone()), RefCell::default());
        let at_node = |error: poptile_graph::Error| error.or_at(&node.origin());
        let Some(results) =
            rewrite(&mut expansion, Op { graph, node, read: &read }).map_err(at_node)?
        else {
            rewriter.copy(node, |region| rewritten(region, rewrite))?;
            continue;
        };
        let replace = || {
            let replacement = poptile_aten::canonicalize(&expansion.finish(&results)?)?;
            let arguments: Vec<_> =
                read.borrow().iter().map(|&x| rewriter.get(x)).collect::<Result<_>>()?;
            let new = rewriter.new.inline(&replacement, &arguments)?;
            let (before, after) = (graph.types(&node.results), rewriter.new.types(&new));
            ensure!(
                before == after,
                "it gives ({}) in place of ({})",
                join(after, ", "),
                join(before, ", ")
            );
            rewriter.replace(&node.results, &new)
        };
        replace().map_err(at_node)?;
    }
    let new = rewriter.finish()?;
    // The weights that nothing reads stay, so that the model keeps its ports.
    let (live, mut pruned) = (new.live_nodes(), Rewriter::new(&new)?);
    let mut nodes = new.nodes().iter().zip(live).filter(|(_, is_live)| *is_live);
    nodes.try_for_each(|(node, _)| pruned.copy(node, remove_dead_code))?;
    pruned.finish()
}

impl Options {
    /// Defines an op that Poptile lacks. An op that it has stays as it is.
    pub fn custom_op(mut self, op: CustomOp) -> Options {
        self.custom_ops.push(op);
        self
    }

    /// Adds a pass, after any others at its place.
    pub fn pass(mut self, pass: Pass) -> Options {
        self.compile.purpose.passes.added.push(pass.0);
        self
    }

    /// Leaves out one of [`Options::pass_names`], unless the compile needs it.
    pub fn skip_pass(mut self, name: impl Into<String>) -> Options {
        self.compile.purpose.passes.skipped.push(name.into());
        self
    }

    /// The passes from the `ir` stage to the `optimized` one, in order.
    pub fn pass_names(&self) -> Vec<&str> {
        self.compile.purpose.passes.names()
    }
}
