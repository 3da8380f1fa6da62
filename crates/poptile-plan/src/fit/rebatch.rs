//! The `ir` that a model would have if it were captured at a smaller batch.
//!
//! It serves only to learn whether that batch fits, so shapes matter here and values do not. The
//! inputs shrink on axis 0, and the type rules carry that through the graph. An op that names a
//! shape gets a new one. An operand that has the batch without coming from an input, such as a mask
//! or a first state, shrinks when an op would otherwise not accept it.

use std::collections::HashMap;

use poptile_graph::{
    Input, InputKind, Operation, Range, TensorType, ValueId, ViewOp, row_major_strides,
};
use poptile_ir::composite::Random;
use poptile_ir::{Composite, CoreOp, Graph, Node, Op};

/// How many ops back a shrinking operand is followed. Beyond that, it is cut from the whole value.
const MAX_DEPTH: usize = 16;

/// How many ways to shrink operands are tried for each node of the graph, on average.
const TRIES_PER_NODE: usize = 64;

/// Axis 0 of the first input.
pub(super) fn batch_of(ir: &Graph) -> Option<usize> {
    ir.ty(ir.data_inputs().next()?.value).shape.first().copied()
}

/// `ir` with a batch of `size`, unless its ops do not allow that.
pub(super) fn rebatched(ir: &Graph, size: usize) -> Option<Graph> {
    let mut sizes = Sizes { old: batch_of(ir)?, new: size, tries: 0 };
    let types = ir.inputs().iter().map(|x| sizes.input(ir, x).unwrap_or(ir.ty(x.value).clone()));
    let types = types.collect();
    sizes.tries = TRIES_PER_NODE * (ir.nodes().len() + TRIES_PER_NODE);
    Rebatcher::run(ir, types, &mut sizes)
}

/// The name and the new shape of each input that a batch of `size` makes smaller.
pub fn smaller_inputs(ir: &Graph, size: usize) -> Vec<(String, Vec<usize>)> {
    let sizes = batch_of(ir).map(|old| Sizes { old, new: size, tries: 0 });
    let smaller = |x: &Input| Some((x.name.clone(), sizes.as_ref()?.input(ir, x)?.shape));
    ir.inputs().iter().filter_map(smaller).collect()
}

struct Sizes {
    old: usize,
    new: usize,
    /// How many are left. Nested loops multiply them.
    tries: usize,
}

impl Sizes {
    /// The new type of an input of `ir`, if it has the batch.
    fn input(&self, ir: &Graph, input: &Input) -> Option<TensorType> {
        let ty = ir.ty(input.value);
        let has_batch = input.kind == InputKind::Data && ty.shape.first() == Some(&self.old);
        has_batch.then(|| self.shrunk(ty, 0))
    }

    fn shrunk(&self, ty: &TensorType, axis: usize) -> TensorType {
        let mut ty = ty.clone();
        ty.shape[axis] = ty.shape[axis] / self.old * self.new;
        ty
    }

    /// The axes that could hold the batch, the likeliest first.
    fn axes(&self, shape: &[usize]) -> Vec<usize> {
        let holds = |&axis: &usize| shape[axis] > 0 && shape[axis].is_multiple_of(self.old);
        let mut axes: Vec<_> = (0..shape.len()).filter(holds).collect();
        axes.sort_by_key(|&axis| shape[axis] != self.old);
        axes
    }
}

/// For each operand of a node, the axis on which it is to shrink, if any.
type Shrinking = Vec<Option<usize>>;

struct Rebatcher<'a> {
    old: &'a Graph,
    new: Graph,
    sizes: &'a mut Sizes,
    /// What each value has become, and its copies that have shrunk on demand.
    mapped: HashMap<ValueId, ValueId>,
    shrunk: HashMap<(ValueId, usize), ValueId>,
    /// For each value that has shrunk, how many positions in a row on that axis one sample has.
    runs: HashMap<ValueId, usize>,
}

impl<'a> Rebatcher<'a> {
    /// `old` with inputs of these types.
    fn run(old: &'a Graph, inputs: Vec<TensorType>, sizes: &'a mut Sizes) -> Option<Graph> {
        let (new, mapped, shrunk, runs) = Default::default();
        let mut this = Rebatcher { old, new, sizes, mapped, shrunk, runs };
        for (input, ty) in old.inputs().iter().zip(inputs) {
            this.mapped.insert(input.value, this.new.add_input(&input.name, input.kind, ty).ok()?);
        }
        old.nodes().iter().try_for_each(|node| this.copy(node))?;
        for output in old.outputs() {
            this.new.add_output(output.name.clone(), this.mapped[&output.value]);
        }
        Some(this.new)
    }

    fn changed_axis(&self, value: ValueId) -> Option<usize> {
        let (old, new) = (self.old.ty(value), self.new.ty(self.mapped[&value]));
        old.shape.iter().zip(&new.shape).position(|(old, new)| old != new)
    }

    fn copy(&mut self, node: &Node) -> Option<()> {
        let changed = node.operands.iter().find_map(|&x| Some((x, self.changed_axis(x)?)));
        let Some((operand, axis)) = changed else {
            let unchanged = vec![None; node.operands.len()];
            let results = self.add(node, node.op.clone(), &unchanged, node.regions.clone(), 0)?;
            self.mapped.extend(node.results.iter().copied().zip(results));
            return Some(());
        };
        let mut run = self.runs.get(&operand).copied().unwrap_or(1);
        let (from, mut op) = (&self.old.ty(operand).shape, node.op.clone());
        let result_axis = match &op {
            Op::Core(CoreOp::View(ViewOp::Reshape(to))) => {
                let result_axis;
                (result_axis, run) = self.reshaped(row_major_strides(from)[axis] * run, to)?;
                Some(result_axis)
            }
            // Other shapes that an op names line up with its operand's from the right.
            _ => (node.results.first())
                .and_then(|&result| (self.old.ty(result).rank() + axis).checked_sub(from.len())),
        };
        if let Some(axis) = result_axis {
            op = self.resized(op, &self.old.ty(node.results[0]).shape, axis);
        }
        // A batch of one would broadcast against an operand that has yet to shrink.
        let wanted = result_axis.filter(|_| matches!(op, Op::Core(CoreOp::Elementwise(_))));
        let wanted = wanted.map(|axis| self.sizes.shrunk(self.old.ty(node.results[0]), axis));
        let results = (wanted.and_then(|ty| self.first_that_suits(node, &op, Some(&ty), 0)))
            .or_else(|| self.first_that_suits(node, &op, None, 0))?;
        self.mapped.extend(node.results.iter().copied().zip(results));
        self.runs.extend(node.results.iter().map(|&result| (result, run)));
        Some(())
    }

    /// The axis of `shape` that has the batch, and its run, if samples lie `stride` elements apart.
    fn reshaped(&self, stride: usize, shape: &[usize]) -> Option<(usize, usize)> {
        let (strides, axes) = (row_major_strides(shape), self.sizes.axes(shape));
        let holds = |&&axis: &&usize| {
            stride.is_multiple_of(strides[axis])
                && (strides[axis] * shape[axis]).is_multiple_of(stride * self.sizes.old)
        };
        let exact = axes.iter().find(holds).map(|&axis| (axis, stride / strides[axis]));
        exact.or(axes.first().map(|&axis| (axis, 1)))
    }

    /// `op` for a result that shrinks from `shape` on `axis`, if it names that shape.
    fn resized(&self, mut op: Op, shape: &[usize], axis: usize) -> Op {
        let size = match &mut op {
            Op::Core(CoreOp::View(ViewOp::Reshape(to) | ViewOp::Broadcast(to))) => &mut to[axis],
            Op::Core(CoreOp::View(ViewOp::Slice(ranges)) | CoreOp::UpdateSlice { ranges }) => {
                &mut ranges[axis].size
            }
            Op::Core(CoreOp::Iota { size }) => size,
            Op::Composite(Composite::Random(
                Random::RandomUniform { ty: TensorType { shape, .. }, .. }
                | Random::RandomNormal { ty: TensorType { shape, .. }, .. }
                | Random::RandomExponential { ty: TensorType { shape, .. } }
                | Random::RandomInteger { shape, .. }
                | Random::Bernoulli { shape },
            )) => &mut shape[axis],
            _ => return op,
        };
        if *size == shape[axis] && size.is_multiple_of(self.sizes.old) {
            *size = *size / self.sizes.old * self.sizes.new;
        }
        op
    }

    /// Adds `node` as `op`, with the fewest operands shrunk for it to accept them and to give the
    /// `wanted` type, if there is one.
    fn first_that_suits(
        &mut self,
        node: &Node,
        op: &Op,
        wanted: Option<&TensorType>,
        depth: usize,
    ) -> Option<Vec<ValueId>> {
        for shrinking in self.shrinkings(node) {
            self.sizes.tries = self.sizes.tries.checked_sub(1)?;
            let ty = |(value, axis): (&ValueId, &Option<usize>)| {
                let ty = self.new.ty(self.mapped[value]);
                axis.map_or_else(|| ty.clone(), |axis| self.sizes.shrunk(ty, axis))
            };
            let types: Vec<_> = node.operands.iter().zip(&shrinking).map(ty).collect();
            let Some(regions) = self.regions(node, &types) else { continue };
            let results = op.infer(&Vec::from_iter(&types), &regions);
            if results.is_ok_and(|results| wanted.is_none_or(|ty| results.first() == Some(ty))) {
                return self.add(node, op.clone(), &shrinking, regions, depth);
            }
        }
        None
    }

    /// The ways to try: no operand, one of them, or all that could. Weights never shrink.
    fn shrinkings(&self, node: &Node) -> Vec<Shrinking> {
        let axes = |&x: &ValueId| match (self.old.producer(x), self.changed_axis(x)) {
            (Some(_), None) => self.sizes.axes(&self.old.ty(x).shape),
            _ => Vec::new(),
        };
        let axes: Vec<_> = node.operands.iter().map(axes).collect();
        let mut all = vec![vec![None; axes.len()]];
        for (position, &axis) in (0..).zip(&axes).flat_map(|(i, x)| x.iter().map(move |x| (i, x))) {
            all.push((0..axes.len()).map(|other| (other == position).then_some(axis)).collect());
        }
        let exact = |(&value, axes): (&ValueId, &Vec<usize>)| {
            axes.first().copied().filter(|&axis| self.old.ty(value).shape[axis] == self.sizes.old)
        };
        all.push(node.operands.iter().zip(&axes).map(exact).collect());
        all.push(axes.iter().map(|axes| axes.first().copied()).collect());
        all
    }

    /// The regions of `node`, for operands of these types.
    fn regions(&mut self, node: &Node, operands: &[TensorType]) -> Option<Vec<Graph>> {
        let mut inputs = operands.to_vec();
        match &node.op {
            Op::Repeat(rounds) => {
                inputs.iter_mut().rev().take(rounds.scanned).for_each(|ty| _ = ty.shape.remove(0));
            }
            Op::If | Op::While => _ = inputs.remove(0),
            Op::CustomGradient { results } => {
                _ = inputs.drain(*results..results + node.regions[0].outputs().len());
            }
            _ => {}
        }
        let regions = node.regions.iter();
        regions.map(|region| Rebatcher::run(region, inputs.clone(), self.sizes)).collect()
    }

    fn add(
        &mut self,
        node: &Node,
        op: Op,
        shrinking: &Shrinking,
        regions: Vec<Graph>,
        depth: usize,
    ) -> Option<Vec<ValueId>> {
        let operand = |(&value, &axis): (&ValueId, &Option<usize>)| match axis {
            Some(axis) => self.shrink(value, axis, depth + 1),
            None => Some(self.mapped[&value]),
        };
        let operands: Vec<_> =
            node.operands.iter().zip(shrinking).map(operand).collect::<Option<_>>()?;
        Some(self.new.add_node(op, &operands, regions, node.location.clone()).ok()?.to_vec())
    }

    /// A copy of a value that has not shrunk by itself, which has on `axis`.
    fn shrink(&mut self, value: ValueId, axis: usize, depth: usize) -> Option<ValueId> {
        if let Some(&known) = self.shrunk.get(&(value, axis)) {
            return Some(known);
        }
        let (node, whole) = (self.old.producer(value)?, self.old.ty(value));
        let (wanted, mut shrunk) = (self.sizes.shrunk(whole, axis), None);
        if depth < MAX_DEPTH && node.results.len() == 1 && !node.has_effect() {
            let op = self.resized(node.op.clone(), &whole.shape, axis);
            shrunk = self.first_that_suits(node, &op, Some(&wanted), depth);
        }
        let shrunk = shrunk.or_else(|| {
            let op = CoreOp::View(ViewOp::Slice(Range::covering(&wanted.shape))).into();
            let (operands, location) = ([self.mapped[&value]], node.location.clone());
            Some(self.new.add_node(op, &operands, Vec::new(), location).ok()?.to_vec())
        })?[0];
        self.shrunk.insert((value, axis), shrunk);
        Some(shrunk)
    }
}
