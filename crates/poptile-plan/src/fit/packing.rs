//! Stages for a model whose weights crowd its chips: each gets the same bytes.
//!
//! A cut may then go through a product or a lookup, which leaves a share of its weight on each side.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use poptile_graph::ValueId;
use poptile_ir::chips::entry_of;
use poptile_ir::composite::{Convolution, Indexing, Product};
use poptile_ir::{Composite, CoreOp, Graph, Node, Op};
use poptile_passes::weights_behind;

use super::cuts::Row;
use crate::partition::Spans;

/// A weight is cut only if it takes more than one part in this many of a stage's room.
const LEAST_DIVIDED: f64 = 16.0;

/// Its shares then take about one part in this many.
const SHARES_PER_STAGE: f64 = 128.0;

/// A stage ends early by up to this share of its room, where that spares a weight or some transfer.
const SLACK: f64 = 0.01;

/// The first node of each stage but the first, and the ops that span several.
pub(super) struct Packing {
    /// A node is listed once for each stage that starts within it or at it.
    pub cuts: Vec<usize>,
    pub spans: Spans,
    /// The bytes of the fullest stage.
    pub fullest: f64,
}

/// A node, or one share of its weight.
struct Item {
    node: usize,
    /// Which share, of how many.
    share: [usize; 2],
    /// The bytes of each weight or share that it reads, by a key of that.
    weights: Vec<((usize, usize), f64)>,
    /// What a cut before it costs, if there may be one.
    cut: Option<f64>,
}

/// The most even packing into at most `count` stages. With a `room`, which is the bytes of one stage,
/// large weights may be cut.
pub(super) fn pack(ir: &Graph, row: &Row, count: usize, room: Option<f64>) -> Packing {
    let (items, divided) = items(ir, row, room);
    let (mut low, mut high) = (0.0, items.iter().flat_map(|it| &it.weights).map(|it| it.1).sum());
    for _ in 0..24 {
        let middle = (low + high) / 2.0;
        let fits = starts(&items, middle).is_some_and(|starts| starts.len() < count);
        (low, high) = if fits { (low, middle) } else { (middle, high) };
    }
    let starts = starts(&items, high).unwrap_or_default();
    let stage_at = |item: usize| starts.partition_point(|&start| start <= item);
    // All readers of a weight cut it at the same places.
    let mut edges: HashMap<ValueId, BTreeSet<usize>> = HashMap::new();
    for Item { node, share: [share, all], .. } in starts.iter().map(|&start| &items[start]) {
        if *share > 0 {
            edges.entry(divided[node]).or_default().extend([0, *share, *all]);
        }
    }
    let mut spans = Spans::new();
    for (first, item) in items.iter().enumerate().filter(|(_, item)| item.share[0] == 0) {
        let Some(edges) = divided.get(&item.node).and_then(|it| edges.get(it)) else { continue };
        let runs = edges.iter().zip(edges.iter().skip(1));
        let span = match item.share[1] {
            1 => spans.values().next_back().cloned().unwrap_or_default(),
            _ => runs.map(|(start, end)| (stage_at(first + start), end - start)).collect(),
        };
        spans.insert(item.node, span);
    }
    Packing { cuts: starts.iter().map(|&start| items[start].node).collect(), spans, fullest: high }
}

/// The items in order, and the weight of each node that may be cut.
fn items(ir: &Graph, row: &Row, room: Option<f64>) -> (Vec<Item>, BTreeMap<usize, ValueId>) {
    let (mut items, mut divided) = (Vec::new(), BTreeMap::new());
    let nodes = ir.nodes().iter().zip(&row.units).zip(weights_behind(ir));
    for (node, ((op, unit), values)) in nodes.enumerate() {
        let mut weights =
            Vec::from_iter(unit.weights.iter().map(|&at| ((at, 0), row.weight_bytes[at])));
        let largest = (0..weights.len()).max_by(|&a, &b| weights[a].1.total_cmp(&weights[b].1));
        let is_large = |&(at, room): &(usize, f64)| weights[at].1 * LEAST_DIVIDED > room;
        let Some((at, room)) = largest.zip(room).filter(is_large).filter(|_| is_divisible(op))
        else {
            items.push(Item { node, share: [0, 1], weights, cut: unit.cut_cycles });
            continue;
        };
        let ((key, _), bytes) = weights.remove(at);
        // The same layer of another entry goes wherever the one before it has gone.
        let is_twin = node.checked_sub(1).is_some_and(|before| {
            divided.get(&before) == Some(&values[at])
                && entry_of(&ir.nodes()[before].location) != entry_of(&op.location)
        });
        divided.insert(node, values[at]);
        if is_twin {
            items.push(Item { node, share: [0, 1], weights, cut: None });
            continue;
        }
        let count = (bytes * SHARES_PER_STAGE / room).ceil() as usize;
        for share in 0..count {
            weights.push(((key, share + 1), bytes / count as f64));
            let cut = if share == 0 { unit.cut_cycles } else { Some(f64::MAX) };
            let weights = std::mem::take(&mut weights);
            items.push(Item { node, share: [share, count], weights, cut });
        }
    }
    (items, divided)
}

fn is_divisible(node: &Node) -> bool {
    matches!(
        node.op,
        Op::Core(CoreOp::Dot | CoreOp::Convolve { .. } | CoreOp::Lookup)
            | Op::Composite(
                Composite::Product(
                    Product::MatMul
                        | Product::Linear
                        | Product::GroupedMatMul
                        | Product::Einsum { .. }
                ) | Composite::Convolution(
                    Convolution::Conv { .. } | Convolution::ConvTranspose { .. }
                ) | Composite::Indexing(Indexing::Gather { .. } | Indexing::Embedding { .. })
            )
    )
}

/// The first item of each stage but the first, if each takes all that it can within `level` bytes.
fn starts(items: &[Item], level: f64) -> Option<Vec<usize>> {
    let (mut starts, mut start) = (Vec::new(), 0);
    loop {
        let (mut held, mut bytes, mut places) = (BTreeSet::new(), 0.0, Vec::new());
        for (at, item) in items.iter().enumerate().skip(start) {
            places.extend(item.cut.filter(|_| at > start).map(|cost| (bytes, cost, at)));
            bytes += item.weights.iter().filter(|it| held.insert(it.0)).map(|it| it.1).sum::<f64>();
            if bytes > level {
                break;
            }
        }
        if bytes <= level {
            return Some(starts);
        }
        let least = places.last()?.0 - SLACK * level;
        let near = places.into_iter().rev().take_while(|place| place.0 >= least);
        start = near.min_by(|a, b| a.1.total_cmp(&b.1))?.2;
        starts.push(start);
    }
}
