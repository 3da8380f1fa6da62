//! An op's rule, run on types alone.

use poptile_graph::{InputKind, Location, Result, TensorType, ViewOp};
use poptile_ir::composite::{Activation, Annotation};
use poptile_ir::{Builder, Composite, CoreOp, Graph, Op};

use super::Outcome;
use crate::{AtenGraph, AtenOp};

/// The IR of one op, in a graph of its own.
pub(crate) struct Sketch {
    graph: Graph,
    pub outcome: Outcome,
}

/// Changes of view, each with the shape that it starts from.
pub(crate) type Steps = Vec<(ViewOp, Vec<usize>)>;

impl Sketch {
    pub fn of(op: &AtenOp, operands: &[&TensorType]) -> Result<Sketch> {
        Sketch::with_regions(op, operands, &[])
    }

    pub fn with_regions(
        op: &AtenOp,
        operands: &[&TensorType],
        regions: &[AtenGraph],
    ) -> Result<Sketch> {
        let regions: Vec<_> = regions.iter().map(outline).collect::<Result<_>>()?;
        let mut graph = Graph::default();
        let input = |ty: &&TensorType| graph.add_input("", InputKind::Data, (*ty).clone());
        let inputs: Vec<_> = operands.iter().map(input).collect::<Result<_>>()?;
        let mut builder = Builder::new(&mut graph, Location::default());
        let outcome = super::run(op, &mut builder, &inputs, &regions, &[])?;
        Ok(Sketch { graph, outcome })
    }

    /// Whether the op may fail a check when it runs.
    pub fn has_check(&self) -> bool {
        self.graph.nodes().iter().any(|node| matches!(node.op, Op::Check { .. }))
    }

    pub fn types(&self) -> Vec<TensorType> {
        self.graph.types(&self.outcome.results).into_iter().cloned().collect()
    }

    /// The operand that a result views and the steps from there, unless the rule computes it.
    pub fn view_steps(&self, result: usize) -> Option<(usize, Steps)> {
        let (mut steps, mut value) = (Vec::new(), self.outcome.results[result]);
        while let Some(node) = self.graph.producer(value) {
            match &node.op {
                Op::Core(CoreOp::View(step)) => {
                    steps.push((step.clone(), self.graph.ty(node.operands[0]).shape.clone()));
                }
                Op::Core(CoreOp::Checkpoint)
                | Op::Composite(
                    Composite::Activation(Activation::StopGradient)
                    | Composite::Annotation(
                        Annotation::AvailableMemory { .. }
                        | Annotation::ComposedLoss
                        | Annotation::KeepF32,
                    ),
                ) => {}
                _ => return None,
            }
            value = node.operands[0];
        }
        steps.reverse();
        Some((self.graph.inputs().iter().position(|input| input.value == value)?, steps))
    }
}

/// A graph with the inputs and outputs of `region` and none of its work, which types do not need.
fn outline(region: &AtenGraph) -> Result<Graph> {
    let mut graph = Graph::default();
    for input in region.inputs() {
        graph.add_input(&input.name, input.kind, region.ty(input.value).clone())?;
    }
    for output in region.outputs() {
        let zeros =
            Builder::new(&mut graph, Location::default()).full(0, region.ty(output.value))?;
        graph.add_output(None, zeros);
    }
    Ok(graph)
}
