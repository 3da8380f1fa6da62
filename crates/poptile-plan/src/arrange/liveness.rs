//! Which values hold memory, and for how long.

use poptile_graph::ValueId;

use poptile_ir::{ChipOp, CoreOp, Graph, Node, Op};

/// Whether the node's result is its operand's memory, read another way.
pub(super) fn is_view(node: &Node) -> bool {
    matches!(node.op, Op::Core(CoreOp::View(_) | CoreOp::Checkpoint))
}

/// For each value, the computed value whose memory it reads. Inputs and constants have none.
pub(super) struct Roots(Vec<Option<ValueId>>);

impl Roots {
    pub fn new(graph: &Graph) -> Roots {
        let mut roots = vec![None; graph.value_count()];
        let is_elsewhere =
            |node: &Node| matches!(node.op, Op::Constant(_) | Op::Chip(ChipOp::Offload));
        for node in graph.nodes().iter().filter(|node| !is_elsewhere(node)) {
            for &result in &node.results {
                roots[result.index()] =
                    if is_view(node) { roots[node.operands[0].index()] } else { Some(result) };
            }
        }
        Roots(roots)
    }

    pub fn of(&self, value: ValueId) -> Option<ValueId> {
        self.0[value.index()]
    }

    /// The distinct roots of a node's operands.
    pub fn read_by(&self, node: &Node) -> Vec<ValueId> {
        let mut roots: Vec<_> = node.operands.iter().filter_map(|&value| self.of(value)).collect();
        roots.sort_unstable();
        roots.dedup();
        roots
    }

    /// The roots that live until the graph ends: those of its outputs.
    pub fn pinned<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = ValueId> + 'a {
        graph.outputs().iter().filter_map(|output| self.of(output.value))
    }
}

/// The most bytes of computed values that are live at once.
pub fn peak_bytes(graph: &Graph) -> usize {
    peak(graph, &Vec::from_iter(0..graph.nodes().len()), &|value| graph.ty(value).bytes())
}

/// The same if the nodes ran in `order`, and values had these sizes.
pub(super) fn peak(graph: &Graph, order: &[usize], bytes: &dyn Fn(ValueId) -> usize) -> usize {
    let roots = Roots::new(graph);
    let nodes = || order.iter().map(|&at| &graph.nodes()[at]).filter(|node| !is_view(node));
    let mut is_needed = vec![false; graph.value_count()];
    let mut first_need = |root: ValueId| match std::mem::replace(&mut is_needed[root.index()], true)
    {
        true => 0,
        false => bytes(root) as u128,
    };
    // From the end backwards, so that a value's last use is met first.
    let mut live: u128 = roots.pinned(graph).map(&mut first_need).sum();
    let mut most = live;
    for node in nodes().rev() {
        let results = || node.results.iter().filter_map(|&result| roots.of(result));
        live += roots.read_by(node).into_iter().chain(results()).map(&mut first_need).sum::<u128>();
        most = most.max(live + node.regions.iter().map(peak_bytes).max().unwrap_or(0) as u128);
        live -= results().map(|root| bytes(root) as u128).sum::<u128>();
    }
    most.try_into().unwrap_or(usize::MAX)
}
