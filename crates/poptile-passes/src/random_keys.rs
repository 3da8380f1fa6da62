//! Giving each random draw a key of its own.
//!
//! A step's key is a hash of the seed and the step's number, and a node's key is a hash of that and
//! the node's position. A loop carries a key that it hashes again in each round. After this no op
//! is random: passes may merge, move and repeat them all.

use poptile_graph::{
    DType, InputKind, Location, Range, Result, Rewriter, Tensor, TensorType, ValueId, Weights,
};
use poptile_ir::BinaryOp::Threefry;
use poptile_ir::{Builder, Graph, Node, Op, carried_outputs};

use crate::Replication;

/// The weight that holds the generator's seed and the number of steps so far, as two `i64`.
pub const RANDOM_STATE: &str = "poptile.random_state";

/// Replaces the `RandomKey`s, if any, and adds [`RANDOM_STATE`] to the graph and to `weights`.
///
/// If the graph has that buffer already, its new draws get keys apart from the earlier ones. Each
/// replica of `replication` gets keys of its own.
pub fn derive_keys(
    graph: &Graph,
    seed: u64,
    replication: &Replication,
    weights: &mut Weights,
) -> Result<Option<Graph>> {
    if !graph.nodes().iter().any(draws) {
        return Ok(None);
    }
    weights.insert(RANDOM_STATE.to_owned(), Tensor::new(&[2], &[seed as i64, 0])?);
    let mut rewriter = Rewriter::new(graph)?;
    let existing = graph.inputs().iter().find(|input| input.name == RANDOM_STATE);
    let state = match existing {
        Some(input) => rewriter.get(input.value)?,
        None => rewriter.new.add_input(
            RANDOM_STATE,
            InputKind::Buffer,
            TensorType::new(DType::I64, [2]),
        )?,
    };
    let b = &mut Builder::new(&mut rewriter.new, Location::default().within("RandomKey"));
    let (seed, step) =
        (b.slice(state, 0, Range::dense(0, 1))?, b.slice(state, 0, Range::dense(1, 1))?);
    let key = b.binary(Threefry, seed, step)?;
    let key = b.reshape(key, &[])?;
    let key = replication.index(b)?.map_or(Ok(key), |replica| b.binary(Threefry, key, replica))?;
    if existing.is_some() {
        // No node has the position -2.
        let key = b.with(Threefry, key, -2)?;
        return keyed(rewriter, key).map(Some);
    }
    let one_step = b.constant(Tensor::new(&[2], &[0i64, 1])?)?;
    let next = b.add(state, one_step)?;
    b.node(Op::VarUpdate, &[state, next], Vec::new())?;
    keyed(rewriter, key).map(Some)
}

pub(crate) fn draws(node: &Node) -> bool {
    node.op == Op::RandomKey || node.regions.iter().flat_map(Graph::nodes).any(draws)
}

/// The rewriter's graph, with every draw keyed by `key`.
fn keyed(mut rewriter: Rewriter<Op>, key: ValueId) -> Result<Graph> {
    // One op makes all the keys. With its position as a constant, each draw would have code of its
    // own, and no two layers that draw would be alike.
    let count = rewriter.old.nodes().iter().filter(|node| draws(node)).count();
    let b = &mut Builder::new(&mut rewriter.new, Location::default().within("RandomKey"));
    let positions = b.iota(count)?;
    let (keys, mut position) = (b.binary(Threefry, key, positions)?, 0);
    for node in rewriter.old.nodes() {
        if !draws(node) {
            rewriter.copy(node, |region| Ok(region.clone()))?;
            continue;
        }
        let mut operands = rewriter.operands(node)?;
        let b = &mut Builder::new(&mut rewriter.new, node.location.clone());
        let node_key = b.at(node.origin()).slice(keys, 0, Range::dense(position, 1))?;
        let node_key = b.at(node.origin()).reshape(node_key, &[])?;
        position += 1;
        let regions: Vec<_> = node.regions.iter().map(taking_key).collect::<Result<_>>()?;
        let results = match carried_outputs(node) {
            _ if node.op == Op::RandomKey => vec![node_key],
            Some(carried) => {
                operands.insert(carried.start, node_key);
                let body = carrying_key(&regions[0], carried.start, node)?;
                b.node(node.op.clone(), &operands, vec![body])?[1..].to_vec()
            }
            None => {
                operands.push(node_key);
                b.node(node.op.clone(), &operands, regions)?.to_vec()
            }
        };
        rewriter.replace(&node.results, &results)?;
    }
    rewriter.finish()
}

/// `region` with its key as a last input.
fn taking_key(region: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(region)?;
    let key =
        rewriter.new.add_input("poptile.key", InputKind::Data, TensorType::new(DType::I64, []))?;
    keyed(rewriter, key)
}

/// A loop's `body` with its key as the first input instead, and the next round's as the output at
/// `position`.
fn carrying_key(body: &Graph, position: usize, node: &Node) -> Result<Graph> {
    let (mut inputs, mut carrying) = (body.inputs().to_vec(), Graph::default());
    inputs.rotate_right(1);
    let inputs =
        inputs.iter().map(|i| carrying.add_input(&i.name, i.kind, body.ty(i.value).clone()));
    let mut arguments: Vec<_> = inputs.collect::<Result<_>>()?;
    // No node has the position -1.
    let next = Builder::new(&mut carrying, node.origin()).with(Threefry, arguments[0], -1)?;
    arguments.rotate_left(1);
    let mut outputs = carrying.inline(body, &arguments)?;
    outputs.insert(position, next);
    outputs.into_iter().for_each(|output| carrying.add_output(None, output));
    Ok(carrying)
}
