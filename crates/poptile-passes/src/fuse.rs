//! Elementwise fusion.

use std::collections::HashMap;
use std::sync::Arc;

use poptile_graph::{Result, Rewriter, Scalar, ValueId, ViewOp};
use poptile_ir::{Builder, CoreOp, Graph, Node, Op};
use poptile_kernels::{MapProgram, Register, ScalarOp};

/// The most ops in one map, which bounds its registers and operands.
const MAX_OPS: usize = 24;

/// The most that it takes to keep an expansion whole. The map can then tell which of the
/// expansion's floating-point exceptions show in its result.
const MAX_OPS_OF_EXPANSION: usize = 96;

/// Turns each elementwise op into a map, together with those before it that nothing else reads.
///
/// An op joins only a map with its own shape, so that nothing is computed once per broadcast copy,
/// and with its own attributes. Constants of one value become part of the code.
pub fn fuse_elementwise(graph: &Graph) -> Result<Graph> {
    let groups = groups(graph);
    let mut rewriter = Rewriter::new(graph)?;
    for (node, members) in graph.nodes().iter().zip(&groups) {
        if scalar_op(node).is_none() {
            rewriter.copy(node, fuse_elementwise)?;
        } else if !members.is_empty() {
            let (program, operands) =
                compile(graph, members.iter().rev().map(|&i| &graph.nodes()[i]))?;
            let operands: Vec<_> =
                operands.iter().map(|&v| rewriter.get(v)).collect::<Result<_>>()?;
            let mut b = Builder::new(&mut rewriter.new, node.origin());
            let result = b.op(CoreOp::Map(Arc::new(program)), &operands)?;
            // The shape may have come from a constant that is now part of the code.
            let result = b.broadcast(result, &graph.ty(node.results[0]).shape)?;
            rewriter.replace(&node.results, &[result])?;
        }
    }
    rewriter.finish()
}

fn scalar_op(node: &Node) -> Option<ScalarOp> {
    if let Op::Core(CoreOp::Elementwise(op)) = node.op { Some(op) } else { None }
}

/// Who reads a value, among the nodes visited so far.
#[derive(Clone, Copy, PartialEq)]
enum Readers {
    None,
    /// Only the group that ends in the node at this position.
    Group(usize),
    Several,
}

/// For each node that ends a group, the positions of the group's nodes, last first.
fn groups(graph: &Graph) -> Vec<Vec<usize>> {
    let nodes = graph.nodes();
    let shape = |index: usize| &graph.ty(nodes[index].results[0]).shape;
    let kind = |index: usize| (shape(index), nodes[index].location.attributes());
    let mut groups = vec![Vec::new(); nodes.len()];
    let mut readers = vec![Readers::None; graph.value_count()];
    graph.outputs().iter().for_each(|output| readers[output.value.index()] = Readers::Several);
    for (index, node) in nodes.iter().enumerate().rev() {
        let mut reader = Readers::Several;
        if scalar_op(node).is_some() {
            let has_room = |group: &[usize]| {
                let is_sibling = |&member: &usize| nodes[member].location == node.location;
                let is_part = || node.location.op().is_some() && group.iter().any(is_sibling);
                group.len() < MAX_OPS || (group.len() < MAX_OPS_OF_EXPANSION && is_part())
            };
            let last = match readers[node.results[0].index()] {
                Readers::Group(last)
                    if kind(last) == kind(index)
                        && has_room(&groups[last])
                        && !would_wait_wide(graph, node, &nodes[last]) =>
                {
                    last
                }
                _ => index,
            };
            groups[last].push(index);
            reader = Readers::Group(last);
        }
        for operand in &node.operands {
            let so_far = &mut readers[operand.index()];
            *so_far =
                if [Readers::None, reader].contains(so_far) { reader } else { Readers::Several };
        }
    }
    groups
}

/// Whether `node` narrows a value that `reader` needs only in a later pass of training.
fn would_wait_wide(graph: &Graph, node: &Node, reader: &Node) -> bool {
    matches!(scalar_op(node), Some(ScalarOp::Cast(_)))
        && graph.ty(node.results[0]).bytes() < graph.ty(node.operands[0]).bytes()
        && node.location.is_gradient() != reader.location.is_gradient()
}

/// The program for a group's nodes, and the values that it reads.
fn compile<'a>(
    graph: &Graph,
    nodes: impl Iterator<Item = &'a Node>,
) -> Result<(MapProgram, Vec<ValueId>)> {
    let mut program = MapProgram::default();
    let mut operands = Vec::new();
    let mut registers: HashMap<ValueId, Register> = HashMap::new();
    for (node, op) in nodes.filter_map(|node| Some((node, scalar_op(node)?))) {
        let register = |&value: &ValueId| {
            let dtype = graph.ty(value).dtype;
            *registers.entry(value).or_insert_with(|| match splat(graph, value) {
                Some(number) => program.constant(number, dtype),
                None => {
                    operands.push(value);
                    program.load(dtype)
                }
            })
        };
        let arguments: Vec<_> = node.operands.iter().map(register).collect();
        registers.insert(node.results[0], program.apply(op, &arguments, node.origin())?);
    }
    Ok((program, operands))
}

/// The number that every element of `value` is, if it is a constant of one element or a view of
/// one.
fn splat(graph: &Graph, mut value: ValueId) -> Option<Scalar> {
    loop {
        let node = graph.producer(value)?;
        match &node.op {
            Op::Constant(tensor) if tensor.ty().elements() == 1 => return tensor.scalars().next(),
            Op::Core(CoreOp::View(ViewOp::Broadcast(_) | ViewOp::Reshape(_))) => {
                value = node.operands[0];
            }
            _ => return None,
        }
    }
}
