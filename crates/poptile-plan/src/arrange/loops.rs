//! Replacing a chain of ops by a loop over slices, so that its large values never exist whole.
//!
//! Where the slices do not divide the axis, the ops run once more after the loop, on the remainder.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use poptile_graph::{Location, Range, Result, Rewriter, TensorType, ValueId};
use poptile_ir::{BinaryOp, Builder, CoreOp, Graph, LoopInputs, LoopOutputs, Node, Op, ReduceOp};

use super::axes::{Part, Sliced, Slicing, backward, narrowed};
use super::recompute::repeated;

/// The ops that a loop runs, in order of position. One that the loop does not replace may be here
/// once for each cut.
pub(super) type Body = BTreeMap<(usize, Option<Slicing>), Sliced>;

/// The ops of one loop.
pub(super) struct Chain {
    /// Into how many equal parts the cuts deal each value. A part of the batch is one sample.
    pub parts: usize,
    /// How many parts one slice has.
    pub length: usize,
    pub body: Body,
    /// The positions of the nodes that the loop replaces.
    pub replaced: BTreeSet<usize>,
    /// The values that it gives. Any other that is needed later must be computed again.
    pub results: BTreeMap<ValueId, Part>,
}

impl Chain {
    /// How many slices there are, with the remainder.
    pub fn slices(&self) -> usize {
        self.parts.div_ceil(self.length)
    }

    /// The positions from its first node to its last.
    pub fn span(&self) -> std::ops::Range<usize> {
        let ends = self.replaced.first().zip(self.replaced.last());
        ends.map_or(0..0, |(&first, &last)| first..last + 1)
    }

    /// That of its first op.
    pub fn location(&self, graph: &Graph) -> Location {
        let mut nodes = self.replaced.iter().map(|&at| &graph.nodes()[at]);
        nodes.find(|node| !node.op.is_view()).map(Node::origin).unwrap_or_default()
    }
}

/// How many of `parts` a slice should have, if it may have `most`. A remainder doubles the code, so
/// a slightly shorter slice that leaves none is better.
pub(super) fn slice_length(parts: usize, most: usize) -> usize {
    let even = parts.div_ceil(parts.div_ceil(most.max(1)));
    let nearby = even - even / 5..=even;
    nearby.rev().find(|&length| parts.is_multiple_of(length)).unwrap_or(even)
}

/// The nodes `inside`, and the sources of their sliced operands that `is_wanted` picks, given the
/// position of the source.
pub(super) fn with_sources(
    graph: &Graph,
    inside: &BTreeMap<usize, Sliced>,
    parts: usize,
    is_wanted: impl Fn(usize) -> bool,
) -> Body {
    let mut pending: Vec<_> = inside.iter().map(|(&at, sliced)| (at, sliced.clone())).collect();
    let mut body = Body::new();
    while let Some((at, sliced)) = pending.pop() {
        let cut = if let Part::Slice(cut) = sliced.result { Some(cut) } else { None };
        if body.insert((at, cut), sliced.clone()).is_some() {
            continue;
        }
        for (&value, cut) in graph.nodes()[at].operands.iter().zip(sliced.operands) {
            let source = graph.producer_index(value).filter(|at| !inside.contains_key(at));
            if let Some((source, cut)) = source.zip(cut).filter(|&(at, _)| is_wanted(at)) {
                let sliced = backward(graph, &graph.nodes()[source], cut, parts);
                pending.extend(sliced.map(|sliced| (source, sliced)));
            }
        }
    }
    body
}

/// The values from outside that `body` reads, each with its cut unless it is read whole.
pub(super) fn read_by(graph: &Graph, body: &Body) -> BTreeSet<(ValueId, Option<Slicing>)> {
    let is_inside = |&(value, cut): &(ValueId, Option<Slicing>)| {
        cut.is_some() && graph.producer_index(value).is_some_and(|at| body.contains_key(&(at, cut)))
    };
    let operands = body.iter().flat_map(|((at, _), sliced)| {
        graph.nodes()[*at].operands.iter().copied().zip(sliced.operands.iter().copied())
    });
    operands.filter(|operand| !is_inside(operand)).collect()
}

/// `graph` with a loop for each of `chains`, whose spans follow each other. A loop stands where its
/// chain's last node did, and what needs its results moves behind it.
///
/// It also gives, for each position in `graph`, one in the new graph that nothing later comes before.
pub(super) fn with_loops(graph: &Graph, chains: &[Chain]) -> Result<(Graph, Vec<usize>)> {
    let (nodes, mut rewriter) = (graph.nodes(), Rewriter::new(graph)?);
    let (mut chains, mut moved) = (chains.iter().peekable(), Vec::new());
    let (mut delayed, mut has_delayed_effect) = (Vec::new(), false);
    for (at, node) in nodes.iter().enumerate() {
        moved.push(rewriter.new.nodes().len());
        match chains.peek().filter(|chain| chain.span().contains(&at)) {
            None => copy_with_sources(&mut rewriter, node)?,
            Some(chain) if at + 1 == chain.span().end => {
                Emitter::new(graph, chain).emit(&mut rewriter)?;
                delayed.drain(..).try_for_each(|node| copy_with_sources(&mut rewriter, node))?;
                has_delayed_effect = false;
                chains.next();
            }
            Some(chain) if chain.replaced.contains(&at) => {}
            Some(_)
                if rewriter.operands(node).is_err()
                    || (has_delayed_effect && node.has_effect()) =>
            {
                has_delayed_effect |= node.has_effect();
                delayed.push(node);
            }
            Some(_) => rewriter.copy(node, |region| Ok(region.clone()))?,
        }
    }
    moved.push(rewriter.new.nodes().len());
    Ok((rewriter.finish()?, moved))
}

/// Copies a node, after computing again those of its operands that exist only within a loop.
fn copy_with_sources(rewriter: &mut Rewriter<Op>, node: &Node) -> Result<()> {
    if node.operands.iter().any(|&value| rewriter.get(value).is_err()) {
        let graph = rewriter.old;
        let copy = if node.location.is_gradient() { repeated } else { Node::clone };
        for at in graph.ancestors(&node.operands, |value| rewriter.get(value).is_ok()) {
            rewriter.copy(&copy(&graph.nodes()[at]), |region| Ok(region.clone()))?;
        }
    }
    rewriter.copy(node, |region| Ok(region.clone()))
}

/// A chain, with the values of the old graph that enter and leave it.
struct Emitter<'a> {
    graph: &'a Graph,
    chain: &'a Chain,
    read_whole: Vec<ValueId>,
    read_sliced: Vec<(ValueId, Slicing)>,
    /// The results that combine those of all slices, and those that join them.
    totals: Vec<(ValueId, ReduceOp)>,
    stacks: Vec<(ValueId, Slicing)>,
}

impl<'a> Emitter<'a> {
    fn new(graph: &'a Graph, chain: &'a Chain) -> Self {
        let (read_whole, read_sliced, totals, stacks) = Default::default();
        let mut this = Emitter { graph, chain, read_whole, read_sliced, totals, stacks };
        for (value, cut) in read_by(graph, &chain.body) {
            match cut {
                None => this.read_whole.push(value),
                Some(cut) => this.read_sliced.push((value, cut)),
            }
        }
        for (&value, part) in &chain.results {
            match *part {
                Part::Partial(op) => this.totals.push((value, op)),
                Part::Slice(cut) => this.stacks.push((value, cut)),
            }
        }
        this
    }

    fn emit(&self, rewriter: &mut Rewriter<Op>) -> Result<()> {
        let (graph, &Chain { parts, length, .. }) = (self.graph, self.chain);
        let fixed = self.read_whole.iter().map(|&value| rewriter.get(value));
        let fixed: Vec<_> = fixed.collect::<Result<_>>()?;
        let wholes = self.read_sliced.iter().map(|&(value, cut)| Ok((rewriter.get(value)?, cut)));
        let wholes: Vec<_> = wholes.collect::<Result<_>>()?;
        let b = &mut Builder::new(&mut rewriter.new, self.chain.location(graph));
        let identity = |&(value, op): &(ValueId, ReduceOp)| {
            b.full(op.identity(graph.ty(value).dtype), graph.ty(value))
        };
        let mut totals: Vec<_> = self.totals.iter().map(identity).collect::<Result<_>>()?;

        let mut pieces = vec![Vec::new(); self.stacks.len()];
        let (rounds, rest) = (parts / length, parts % length);
        for (first, rounds, length) in [(0, rounds, length), (parts - rest, 1, rest)] {
            if length == 0 {
                continue;
            }
            let run = Run { parts, first, rounds, length };
            let outputs = self.rounds(b, run, &totals, &fixed, &wholes)?;
            totals = outputs.carried;
            for ((pieces, &(value, cut)), stack) in
                pieces.iter_mut().zip(&self.stacks).zip(outputs.stacked)
            {
                pieces.push(run.gather(b, stack, graph.ty(value), cut)?);
            }
        }
        let mut new = totals;
        for (pieces, &(value, _)) in pieces.iter().zip(&self.stacks) {
            let joined = match pieces[..] {
                [only] => only,
                _ => b.op(CoreOp::Concat { axis: 1 }, pieces)?,
            };
            new.push(b.reshape(joined, &graph.ty(value).shape)?);
        }
        rewriter.replace(&self.results(), &new)
    }

    fn results(&self) -> Vec<ValueId> {
        let totals = self.totals.iter().map(|total| total.0);
        totals.chain(self.stacks.iter().map(|stack| stack.0)).collect()
    }

    /// The slices of `run`. A single one needs no loop, and gives items in place of sequences.
    fn rounds(
        &self,
        b: &mut Builder,
        run: Run,
        carried: &[ValueId],
        fixed: &[ValueId],
        wholes: &[(ValueId, Slicing)],
    ) -> Result<LoopOutputs> {
        let scanned = wholes.iter().map(|&(value, cut)| run.deal(b, value, cut));
        let mut scanned: Vec<_> = scanned.collect::<Result<_>>()?;
        let is_iota = |&(at, _): &(usize, _)| {
            matches!(self.graph.nodes()[at].op, Op::Core(CoreOp::Iota { .. }))
        };
        if self.chain.body.keys().any(is_iota) {
            scanned.push(run.first_parts(b)?);
        }
        let inputs = LoopInputs { carried, fixed, scanned: &scanned };
        match run.rounds {
            1 => self.one_slice(b, run, inputs),
            rounds => b.repeat(rounds, false, inputs, |b, inputs| self.one_slice(b, run, inputs)),
        }
    }

    fn one_slice(&self, b: &mut Builder, run: Run, inputs: LoopInputs) -> Result<LoopOutputs> {
        let graph = self.graph;
        let keys = self.read_whole.iter().map(|&value| (value, None));
        let keys = keys.chain(self.read_sliced.iter().map(|&(value, cut)| (value, Some(cut))));
        let mut values: HashMap<_, _> =
            keys.zip(inputs.fixed.iter().chain(inputs.scanned).copied()).collect();
        let so_far: HashMap<_, _> =
            self.totals.iter().map(|total| total.0).zip(inputs.carried.iter().copied()).collect();
        for (&(at, cut), sliced) in &self.chain.body {
            let (node, old) = (&graph.nodes()[at], graph.nodes()[at].results[0]);
            let b = &mut b.at(node.origin());
            let operands =
                node.operands.iter().zip(&sliced.operands).map(|(&v, &cut)| values[&(v, cut)]);
            let operands: Vec<_> = operands.collect();
            let mut result = match (cut, &node.op) {
                (Some(cut), Op::Core(CoreOp::Iota { size })) => {
                    run.positions(b, *size, cut, inputs.scanned[self.read_sliced.len()])?
                }
                (Some(cut), op) => {
                    let shape = run.slice_shape(&graph.ty(old).shape, cut);
                    b.op(narrowed(op, cut.axis, graph.ty(old).shape[cut.axis], &shape), &operands)?
                }
                (None, op) => b.op(op.clone(), &operands)?,
            };
            if let (Part::Partial(op), Some(&total)) = (sliced.result, so_far.get(&old)) {
                result = b.binary(op.pairwise(), total, result)?;
            }
            values.insert((old, cut), result);
        }
        Ok(LoopOutputs {
            carried: self.totals.iter().map(|&(value, _)| values[&(value, None)]).collect(),
            stacked: self.stacks.iter().map(|&(value, cut)| values[&(value, Some(cut))]).collect(),
        })
    }
}

/// Slices of equal length that follow each other, from the part `first` of `parts` on.
#[derive(Clone, Copy)]
struct Run {
    parts: usize,
    first: usize,
    rounds: usize,
    length: usize,
}

impl Run {
    /// The sequence of a value's slices.
    fn deal(self, b: &mut Builder, value: ValueId, cut: Slicing) -> Result<ValueId> {
        let shape = b.shape(value);
        let [outer, inner] = self.around(&shape, cut);
        let all = b.reshape(value, &[outer, self.parts, inner])?;
        let taken = b.slice(all, 1, Range::dense(self.first, self.rounds * self.length))?;
        let factored = b.reshape(taken, &[outer, self.rounds, self.length * inner])?;
        let dealt = b.swap_axes(factored, 0, 1)?;
        b.reshape(dealt, &self.sequence_shape(&self.slice_shape(&shape, cut)))
    }

    /// The other way: this run's parts of a value of type `ty`, with one part at each position of
    /// axis 1.
    fn gather(
        self,
        b: &mut Builder,
        sequence: ValueId,
        ty: &TensorType,
        cut: Slicing,
    ) -> Result<ValueId> {
        let [outer, inner] = self.around(&ty.shape, cut);
        let factored = b.reshape(sequence, &[self.rounds, outer, self.length * inner])?;
        let joined = b.swap_axes(factored, 0, 1)?;
        b.reshape(joined, &[outer, self.rounds * self.length, inner])
    }

    /// The sequence of the part that each slice starts with.
    fn first_parts(self, b: &mut Builder) -> Result<ValueId> {
        let rounds = b.iota(self.rounds)?;
        let offsets = b.with(BinaryOp::Mul, rounds, self.length as i64)?;
        let firsts = b.with(BinaryOp::Add, offsets, self.first as i64)?;
        b.reshape(firsts, &self.sequence_shape(&[]))
    }

    /// The slice of `0..size` that starts with the part `first`.
    fn positions(
        self,
        b: &mut Builder,
        size: usize,
        cut: Slicing,
        first: ValueId,
    ) -> Result<ValueId> {
        let count = size / self.parts / cut.run;
        let (turns, within) = (b.iota(count)?, b.iota(self.length * cut.run)?);
        let turns = b.with(BinaryOp::Mul, turns, self.parts as i64)?;
        let runs = b.add(turns, first)?;
        let starts = b.with(BinaryOp::Mul, runs, cut.run as i64)?;
        let starts = b.reshape(starts, &[count, 1])?;
        let all = b.add(starts, within)?;
        b.reshape(all, &self.slice_shape(&[size], cut))
    }

    /// The row-major index has three factors, of which the part is the second. These are the others.
    fn around(self, shape: &[usize], cut: Slicing) -> [usize; 2] {
        let inner = cut.run * shape[cut.axis + 1..].iter().product::<usize>();
        [shape.iter().product::<usize>() / self.parts / inner, inner]
    }

    fn slice_shape(self, shape: &[usize], cut: Slicing) -> Vec<usize> {
        let mut shape = shape.to_vec();
        shape[cut.axis] = shape[cut.axis] / self.parts * self.length;
        shape
    }

    fn sequence_shape(self, item: &[usize]) -> Vec<usize> {
        (self.rounds > 1).then_some(self.rounds).into_iter().chain(item.iter().copied()).collect()
    }
}
