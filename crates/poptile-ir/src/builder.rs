//! Making IR nodes.

use poptile_graph::{
    DType, InputKind, Location, Range, Result, Scalar, Tensor, TensorType, ValueId, ViewOp, ensure,
    invalid,
};
use poptile_kernels::{BinaryOp, ReduceOp, ScalarOp, UnaryOp};

use crate::{CoreOp, Graph, Node, Op, Pads};

/// Adds nodes to a graph, all with one location. Types are inferred, and a view or cast that
/// changes nothing is not added, so a rule can read like its formula.
pub struct Builder<'a> {
    graph: &'a mut Graph,
    location: Location,
}

macro_rules! binary_ops {
    ($($method:ident => $op:ident),*) => {$(
        #[doc = concat!("[`BinaryOp::", stringify!($op), "`] of `a` and `b`.")]
        pub fn $method(&mut self, a: ValueId, b: ValueId) -> Result<ValueId> {
            self.binary(BinaryOp::$op, a, b)
        }
    )*};
}

impl<'a> Builder<'a> {
    /// A builder that appends to `graph`.
    pub fn new(graph: &'a mut Graph, location: Location) -> Self {
        Builder { graph, location }
    }

    /// A builder that adds to the same graph, with another location.
    pub fn at(&mut self, location: Location) -> Builder<'_> {
        Builder { graph: self.graph, location }
    }

    /// A region that takes values of the types of `arguments`, and returns what `body` does.
    pub fn region(
        &self,
        arguments: &[ValueId],
        body: impl FnOnce(&mut Builder, &[ValueId]) -> Result<Vec<ValueId>>,
    ) -> Result<Graph> {
        let mut region = Graph::default();
        let input = |(position, &value): (usize, &ValueId)| {
            region.add_input(&format!("operand{position}"), InputKind::Data, self.ty(value).clone())
        };
        let inputs: Vec<_> = arguments.iter().enumerate().map(input).collect::<Result<_>>()?;
        for output in body(&mut Builder::new(&mut region, self.location.clone()), &inputs)? {
            region.add_output(None, output);
        }
        Ok(region)
    }

    /// Adds the nodes of `region`, on `arguments`, and gives its outputs.
    pub fn inline(&mut self, region: &Graph, arguments: &[ValueId]) -> Result<Vec<ValueId>> {
        self.graph.inline(region, arguments)
    }

    /// Where its nodes come from.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// A value's type.
    pub fn ty(&self, value: ValueId) -> &TensorType {
        self.graph.ty(value)
    }

    /// The node that defines `value`, unless an input does.
    pub fn producer(&self, value: ValueId) -> Option<&Node> {
        self.graph.producer(value)
    }

    /// Whether a value is a parameter or a buffer of the graph.
    pub fn is_weight(&self, value: ValueId) -> bool {
        self.graph.as_input(value).is_some_and(|input| input.kind != InputKind::Data)
    }

    /// A value's dtype.
    pub fn dtype(&self, value: ValueId) -> DType {
        self.ty(value).dtype
    }

    /// A value's shape.
    pub fn shape(&self, value: ValueId) -> Vec<usize> {
        self.ty(value).shape.clone()
    }

    /// The size of one axis, or an error if there is no such axis.
    pub fn size(&self, value: ValueId, axis: usize) -> Result<usize> {
        let ty = self.ty(value);
        ensure!(axis < ty.rank(), "{ty} has no axis {axis}");
        Ok(ty.shape[axis])
    }

    /// Adds an op that has one result and no regions.
    pub fn op(&mut self, op: impl Into<Op>, operands: &[ValueId]) -> Result<ValueId> {
        self.op_with_results(op, operands).map(|[result]| result)
    }

    /// Adds an op that has `N` results and no regions.
    pub fn op_with_results<const N: usize>(
        &mut self,
        op: impl Into<Op>,
        operands: &[ValueId],
    ) -> Result<[ValueId; N]> {
        let results = self.node(op.into(), operands, Vec::new())?;
        results.try_into().map_err(|_| invalid!("has {} results, not {N}", results.len()))
    }

    /// Adds any op.
    pub fn node(
        &mut self,
        op: Op,
        operands: &[ValueId],
        regions: Vec<Graph>,
    ) -> Result<&[ValueId]> {
        self.graph.add_node(op, operands, regions, self.location.clone())
    }

    /// A constant tensor.
    pub fn constant(&mut self, value: Tensor) -> Result<ValueId> {
        self.op(Op::Constant(value), &[])
    }

    /// A constant of rank 0.
    pub fn scalar(&mut self, value: impl Into<Scalar>, dtype: DType) -> Result<ValueId> {
        self.constant(Tensor::from_scalars(TensorType::new(dtype, []), &[value.into()])?)
    }

    /// A tensor of type `ty` whose elements are all `value`.
    pub fn full(&mut self, value: impl Into<Scalar>, ty: &TensorType) -> Result<ValueId> {
        let scalar = self.scalar(value, ty.dtype)?;
        self.broadcast(scalar, &ty.shape)
    }

    /// Zeros of the type of `x`.
    pub fn zeros_like(&mut self, x: ValueId) -> Result<ValueId> {
        self.full(0, &self.ty(x).clone())
    }

    /// `0, 1, ..., size - 1` in `i64`.
    pub fn iota(&mut self, size: usize) -> Result<ValueId> {
        self.op(CoreOp::Iota { size }, &[])
    }

    /// `0, 1, ..., count - 1` in `dtype`, followed by `ones` axes of size 1.
    pub fn counting(&mut self, count: usize, dtype: DType, ones: usize) -> Result<ValueId> {
        let numbers = self.iota(count)?;
        let numbers = self.cast(numbers, dtype)?;
        self.regroup(numbers, 1..1, &vec![1; ones])
    }

    /// Each position along `axis` in `i64`, shaped to broadcast against `x`.
    pub fn positions(&mut self, x: ValueId, axis: usize) -> Result<ValueId> {
        let positions = self.iota(self.size(x, axis)?)?;
        self.along(positions, x, axis)
    }

    /// A function of each element.
    pub fn unary(&mut self, op: UnaryOp, x: ValueId) -> Result<ValueId> {
        self.op(CoreOp::Elementwise(op.into()), &[x])
    }

    /// A function of two operands of one dtype, which broadcast.
    pub fn binary(&mut self, op: BinaryOp, a: ValueId, b: ValueId) -> Result<ValueId> {
        self.op(CoreOp::Elementwise(op.into()), &[a, b])
    }

    binary_ops!(add => Add, sub => Sub, mul => Mul, div => Div);

    /// `op(x, number)`, with the number in the dtype of `x`.
    pub fn with(&mut self, op: BinaryOp, x: ValueId, number: impl Into<Scalar>) -> Result<ValueId> {
        let number = self.scalar(number, self.dtype(x))?;
        self.binary(op, x, number)
    }

    /// `a` where `condition` is true, or else `b`.
    pub fn select(&mut self, condition: ValueId, a: ValueId, b: ValueId) -> Result<ValueId> {
        self.op(CoreOp::Elementwise(ScalarOp::Where), &[condition, a, b])
    }

    /// `number` where `condition` is true, or else `x`.
    pub fn masked(
        &mut self,
        x: ValueId,
        condition: ValueId,
        number: impl Into<Scalar>,
    ) -> Result<ValueId> {
        let number = self.scalar(number, self.dtype(x))?;
        self.select(condition, number, x)
    }

    /// `x` where `condition` is true, or else 0.
    pub fn only_where(&mut self, condition: ValueId, x: ValueId) -> Result<ValueId> {
        let zero = self.scalar(0, self.dtype(x))?;
        self.select(condition, x, zero)
    }

    /// `min(max(x, low), high)`
    pub fn clamp<T: Into<Scalar>>(&mut self, x: ValueId, low: T, high: T) -> Result<ValueId> {
        let raised = self.with(BinaryOp::Max, x, low)?;
        self.with(BinaryOp::Min, raised, high)
    }

    /// Where `x` holds the extreme `y`, which is NaN if any `x` is.
    pub(crate) fn holds_extreme(&mut self, x: ValueId, y: ValueId) -> Result<ValueId> {
        let is_equal = self.binary(BinaryOp::Equal, x, y)?;
        let is_nan = self.binary(BinaryOp::NotEqual, x, x)?;
        self.binary(BinaryOp::Or, is_equal, is_nan)
    }

    /// `op(number, x)`, with the number in the dtype of `x`.
    pub fn number_with(
        &mut self,
        op: BinaryOp,
        number: impl Into<Scalar>,
        x: ValueId,
    ) -> Result<ValueId> {
        let number = self.scalar(number, self.dtype(x))?;
        self.binary(op, number, x)
    }

    /// `x / totals`, for totals that broadcast and are at least 1. It takes one reciprocal for each
    /// total, since a division costs the chip several times what a product does.
    pub(crate) fn divide_rows(&mut self, x: ValueId, totals: ValueId) -> Result<ValueId> {
        let factors = self.number_with(BinaryOp::Div, 1, totals)?;
        self.mul(x, factors)
    }

    /// `x` in another dtype.
    pub fn cast(&mut self, x: ValueId, to: DType) -> Result<ValueId> {
        if self.dtype(x) == to {
            Ok(x)
        } else {
            self.op(CoreOp::Elementwise(ScalarOp::Cast(to)), &[x])
        }
    }

    /// The bits of `x` as another dtype of the same size.
    pub fn bitcast(&mut self, x: ValueId, to: DType) -> Result<ValueId> {
        self.op(CoreOp::Elementwise(ScalarOp::Bitcast(to)), &[x])
    }

    /// `x` in its accumulator type.
    pub fn widen(&mut self, x: ValueId) -> Result<ValueId> {
        self.cast(x, self.dtype(x).accumulator())
    }

    /// The two 4-bit integers in each `u8` of the last axis, the low one first.
    pub fn nibbles(&mut self, bytes: ValueId, dtype: DType) -> Result<ValueId> {
        let rank = self.ty(bytes).rank();
        let (size, twice) = (self.size(bytes, rank.wrapping_sub(1))?, self.copies(bytes, rank, 2)?);
        // The chip shifts one integer at a time, but multiplies several floats at once.
        let shifts =
            self.constant(Tensor::new(&[2], &[1.0, 0.0625].map(poptile_graph::f16::from_f32))?)?;
        let numbers = self.cast(twice, DType::F16)?;
        let shifted = self.mul(numbers, shifts)?;
        let digits = self.cast(shifted, dtype)?;
        self.regroup(digits, rank - 1..rank + 1, &[2 * size])
    }

    /// Reduces `axes` to size 1, in the dtype of `x`.
    pub fn reduce(&mut self, op: ReduceOp, x: ValueId, axes: &[usize]) -> Result<ValueId> {
        self.op(CoreOp::Reduce { op, axes: axes.to_vec() }, &[x])
    }

    /// Makes the call fail with `message` if any of `faults` is true.
    pub fn check(&mut self, faults: ValueId, message: &str) -> Result<()> {
        let any =
            self.reduce(ReduceOp::Max, faults, &(0..self.ty(faults).rank()).collect::<Vec<_>>())?;
        self.node(Op::Check { message: message.to_owned() }, &[any], Vec::new()).map(drop)
    }

    /// A view of `x`.
    pub fn view(&mut self, x: ValueId, op: ViewOp) -> Result<ValueId> {
        let shape = &self.ty(x).shape;
        let keeps_order = match &op {
            ViewOp::Transpose(order) => order.is_sorted(),
            ViewOp::Reverse(axes) => axes.is_empty(),
            ViewOp::Reshape(_) | ViewOp::Slice(_) | ViewOp::Broadcast(_) => true,
        };
        if keeps_order && op.infer(shape).is_ok_and(|result| result == *shape) {
            return Ok(x);
        }
        self.op(CoreOp::View(op), &[x])
    }

    /// The same elements in another shape.
    pub fn reshape(&mut self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        let source = match self.graph.producer(x) {
            Some(node) if matches!(node.op, Op::Core(CoreOp::View(ViewOp::Reshape(_)))) => {
                node.operands[0]
            }
            _ => x,
        };
        let start = if self.ty(x).shape == shape { x } else { source };
        self.view(start, ViewOp::Reshape(shape.to_vec()))
    }

    /// `x` with some axes reshaped to `sizes`.
    pub fn regroup(
        &mut self,
        x: ValueId,
        axes: std::ops::Range<usize>,
        sizes: &[usize],
    ) -> Result<ValueId> {
        let shape = self.shape(x);
        self.reshape(x, &[&shape[..axes.start], sizes, &shape[axes.end..]].concat())
    }

    /// A vector, shaped to broadcast along `axis` of `x`.
    pub fn along(&mut self, vector: ValueId, x: ValueId, axis: usize) -> Result<ValueId> {
        let size = self.size(x, axis)?;
        self.reshape(vector, &[vec![size], vec![1; self.ty(x).rank() - 1 - axis]].concat())
    }

    /// `count` copies of `x` along a new axis, which is `axis` of the result.
    pub fn copies(&mut self, x: ValueId, axis: usize, count: usize) -> Result<ValueId> {
        let one = self.regroup(x, axis..axis, &[1])?;
        let mut shape = self.shape(one);
        shape[axis] = count;
        self.broadcast(one, &shape)
    }

    /// Axis `i` of the result is axis `order[i]` of `x`.
    pub fn transpose(&mut self, x: ValueId, order: &[usize]) -> Result<ValueId> {
        self.view(x, ViewOp::Transpose(order.to_vec()))
    }

    /// Exchanges two axes.
    pub fn swap_axes(&mut self, x: ValueId, a: usize, b: usize) -> Result<ValueId> {
        self.size(x, a.max(b))?;
        let mut order: Vec<_> = (0..self.ty(x).rank()).collect();
        order.swap(a, b);
        self.transpose(x, &order)
    }

    /// Repeats `x` to `shape`, by NumPy's rule.
    pub fn broadcast(&mut self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        self.view(x, ViewOp::Broadcast(shape.to_vec()))
    }

    /// `x` with `value` around it.
    pub fn pad(&mut self, x: ValueId, pads: Pads, value: impl Into<Scalar>) -> Result<ValueId> {
        if pads.is_zero() {
            Ok(x)
        } else {
            self.op(CoreOp::Pad { pads, value: value.into() }, &[x])
        }
    }

    /// The ranges that take all of `x` but for `range` on `axis`.
    pub fn ranges(&self, x: ValueId, axis: usize, range: Range) -> Result<Vec<Range>> {
        self.size(x, axis)?;
        let mut ranges = Range::covering(&self.ty(x).shape);
        ranges[axis] = range;
        Ok(ranges)
    }

    /// `range` of one axis.
    pub fn slice(&mut self, x: ValueId, axis: usize, range: Range) -> Result<ValueId> {
        self.view(x, ViewOp::Slice(self.ranges(x, axis, range)?))
    }
}
