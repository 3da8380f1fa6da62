//! What replicas do together: in this process by collectives, and across processes by host calls.

use std::collections::{BTreeMap, HashSet};

use poptile_graph::{
    Error, InputKind, Location, Range, Result, Rewriter, Scalar, Tensor, ValueId, Weights,
};
use poptile_ir::{Builder, ChipOp, Collective, CoreOp, Graph, Group, Op, Pads};

/// The host function that sums a tensor over all processes.
pub const ALL_REDUCE: &str = "poptile.all_reduce";

/// The host function that gives every process the tensor of the first.
pub const FROM_FIRST: &str = "poptile.from_first";

/// How many copies of the model share the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Replication {
    /// In this process.
    pub replicas: usize,
    /// Each has that many replicas. They communicate only in training.
    pub processes: usize,
    /// Which of them this is.
    pub process: usize,
    /// Whether all replicas take the first one's new buffers.
    pub broadcast_buffers: bool,
    /// The size from which a parameter's optimizer state is shared out among this process's
    /// replicas.
    pub least_sharded: Option<usize>,
    /// The replicas of this process that its collectives span, if not all.
    #[serde(skip)]
    pub group: Option<Group>,
}

impl Default for Replication {
    fn default() -> Replication {
        Replication {
            replicas: 1,
            processes: 1,
            process: 0,
            broadcast_buffers: true,
            least_sharded: None,
            group: None,
        }
    }
}

impl Replication {
    /// The replicas of all processes.
    pub fn total(&self) -> usize {
        self.replicas * self.processes
    }

    /// The replicas that have the same value of a weight, if each `group` has its own. They do not
    /// shard it further.
    pub(crate) fn sharing(&self, group: Option<Group>) -> Replication {
        Replication {
            group,
            least_sharded: self.least_sharded.filter(|_| group.is_none()),
            ..*self
        }
    }

    /// The replicas that together have all of a parameter once, if one has only a part of it.
    pub(crate) fn dividing(&self, is_shard: bool, group: Option<Group>) -> Option<Replication> {
        let group = group.map(|group| group.across(self.replicas));
        (is_shard || group.is_some()).then_some(Replication { group, ..*self })
    }

    /// Whether each replica updates only its own shard of a parameter of this size.
    pub(crate) fn shards(&self, elements: usize) -> bool {
        self.replicas > 1 && self.least_sharded.is_some_and(|least| elements >= least.max(1))
    }

    /// The number of this replica among all, as a scalar, unless it is the only one.
    pub(crate) fn index(&self, b: &mut Builder) -> Result<Option<ValueId>> {
        if self.total() == 1 {
            return Ok(None);
        }
        let indices =
            (0..self.replicas).map(|replica| (self.process * self.replicas + replica) as i64);
        let indices = b.constant(Tensor::new(&[self.replicas], &Vec::from_iter(indices))?)?;
        let index = self.locally(b, Collective::OwnShard, indices)?;
        b.reshape(index, &[]).map(Some)
    }

    /// The sum of `x` over all replicas.
    pub(crate) fn sum(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let sum = self.locally(b, Collective::AllReduce, x)?;
        self.across(b, ALL_REDUCE, sum)
    }

    /// This replica's shard of that sum.
    pub(crate) fn shard_of_sum(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let padded = self.padded(b, x)?;
        let shard = self.locally(b, Collective::ReduceScatter, padded)?;
        self.across(b, ALL_REDUCE, shard)
    }

    /// This replica's shard of `x`, which is the same on all.
    pub(crate) fn shard(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let padded = self.padded(b, x)?;
        self.locally(b, Collective::OwnShard, padded)
    }

    /// The tensor of `shape` of which each replica has a shard.
    pub(crate) fn whole(
        &self,
        b: &mut Builder,
        shard: ValueId,
        shape: &[usize],
    ) -> Result<ValueId> {
        let padded = self.locally(b, Collective::AllGather, shard)?;
        let flat = b.slice(padded, 0, Range::dense(0, shape.iter().product()))?;
        b.reshape(flat, shape)
    }

    /// `op` among the replicas of this process.
    pub(crate) fn locally(&self, b: &mut Builder, op: Collective, x: ValueId) -> Result<ValueId> {
        match self.group.unwrap_or(Group::consecutive(self.replicas)) {
            Group { size: 1, .. } => Ok(x),
            replicas => b.op(Op::Chip(ChipOp::Collective { op, replicas }), &[x]),
        }
    }

    /// Refuses a collective of the model's own that its replicas cannot carry out.
    pub fn check_collectives(&self, model: &Graph) -> Result<()> {
        self.check_region(model, false)
    }

    fn check_region(&self, graph: &Graph, is_in_branch: bool) -> Result<()> {
        for node in graph.nodes() {
            if let Op::Chip(ChipOp::Collective { replicas, .. }) = node.op {
                replicas.check(self.replicas).map_err(|error| error.at(&node.origin()))?;
                if is_in_branch {
                    let why = "replicas cannot work together within a branch or a while loop, \
                               which only some may run";
                    return Err(Error::unsupported(why).at(&node.origin()));
                }
            }
            let is_in_branch = is_in_branch || node.op.is_conditional();
            node.regions.iter().try_for_each(|it| self.check_region(it, is_in_branch))?;
        }
        Ok(())
    }

    /// Gives every replica the first one's value of each buffer that the data changes, as PyTorch's
    /// `DistributedDataParallel` does. The compiler's own `state` is the same on all already.
    pub(crate) fn broadcast_buffers(
        &self,
        graph: &Graph,
        state: &Weights,
    ) -> Result<Option<Graph>> {
        if self.total() == 1 || !self.broadcast_buffers {
            return Ok(None);
        }
        let differs = graph.descendants(|value| match graph.producer(value) {
            Some(node) => matches!(node.op, Op::Chip(_) | Op::HostCall { .. }),
            None => graph.as_input(value).is_some_and(|input| input.kind == InputKind::Data),
        });
        let mut rewriter = Rewriter::new(graph)?;
        for node in graph.nodes() {
            let target = node.operands.first().and_then(|&target| graph.as_input(target));
            let is_buffer = target
                .is_some_and(|it| it.kind == InputKind::Buffer && !state.contains_key(&it.name));
            if node.op == Op::VarUpdate && is_buffer && differs[node.operands[1].index()] {
                let operands = rewriter.operands(node)?;
                let b = &mut Builder::new(&mut rewriter.new, node.location.clone());
                let first = self.locally(b, Collective::FromFirst, operands[1])?;
                let first = self.across(b, FROM_FIRST, first)?;
                b.node(Op::VarUpdate, &[operands[0], first], Vec::new())?;
            } else {
                rewriter.copy(node, |region| Ok(region.clone()))?;
            }
        }
        rewriter.finish().map(Some)
    }

    fn across(&self, b: &mut Builder, function: &str, x: ValueId) -> Result<ValueId> {
        if self.processes == 1 {
            return Ok(x);
        }
        b.op(Op::HostCall { function: function.to_owned(), results: vec![b.ty(x).clone()] }, &[x])
    }

    /// `x` as a vector, with zeros up to a length that the replicas can share.
    fn padded(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let elements = b.ty(x).elements();
        let flat = b.reshape(x, &[elements])?;
        match elements.next_multiple_of(self.replicas) - elements {
            0 => Ok(flat),
            more => {
                b.op(CoreOp::Pad { pads: Pads(vec![[0, more]]), value: Scalar::Int(0) }, &[flat])
            }
        }
    }
}

/// Keeps the work on weights that differ from group to group on the chips. The host, which does that
/// on other frozen weights once for all replicas, cannot. So each goes through a collective of one
/// replica, which plans no step.
pub(crate) fn keep_on_chips(graph: &Graph, groups: &BTreeMap<String, Group>) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    let updates = graph.nodes().iter().filter(|node| node.op == Op::VarUpdate);
    let updated: HashSet<_> = updates.map(|node| node.operands[0]).collect();
    for input in graph.inputs().iter().filter(|input| groups.contains_key(&input.name)) {
        if !updated.contains(&input.value) {
            let op = ChipOp::Collective { op: Collective::FromFirst, replicas: Group::ALONE };
            let weight = rewriter.get(input.value)?;
            let own =
                Builder::new(&mut rewriter.new, Location::default()).op(Op::Chip(op), &[weight])?;
            rewriter.replace(&[input.value], &[own])?;
        }
    }
    graph.nodes().iter().try_for_each(|node| rewriter.copy(node, |region| Ok(region.clone())))?;
    rewriter.finish()
}
