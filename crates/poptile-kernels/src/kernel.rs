//! The kernels, and how the operands of each follow its iteration space.
//!
//! That relation is all that is needed to split a kernel: a box of the iteration space reads and
//! writes one box of each operand. The lowering derives layouts from it, and the tile verifier
//! checks them against it.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use poptile_graph::text::join;
use poptile_graph::{DType, Dims, Error, Result, Scalar, TensorType, ensure, invalid};
use serde::{Deserialize, Serialize};

use crate::scalar_op::named_enum;
use crate::{BinaryOp, MapProgram};

/// What a vertex computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// A fused elementwise map. Operands have the output's rank, and size 1 where they broadcast.
    Map(Arc<MapProgram>),
    /// Reduces these axes, and keeps them. Iterates over the input.
    Reduce(ReduceOp, Vec<usize>),
    /// Reduces a sliding window over the last axes. Iterates over the output.
    Window(ReduceOp, Window),
    /// A grouped convolution without padding; with no window, a batch of matrix products.
    ///
    /// Iterates over `[c, n, g, o, position...]`, reads `x[n, g, c, field...]` and
    /// `w[g, o, c, window...]`, and writes `[part of c, n, g, o, position...]` in the type of
    /// the partial sums.
    Contract(Window, Partials),
    /// Looks up rows of a table that has this many in all.
    ///
    /// Iterates over `[r, b, n, c]`, reads `table[b, r, c]` and `indices[b, n]`, and writes
    /// `[part of r, b, n, c]`: the row if this part has it, and zero bits otherwise.
    Gather(usize),
    /// Combines updates into the rows of a table that has this many in all, in index order.
    ///
    /// Iterates over `[n, b, r, c]`, reads `updates[b, n, c]` and `indices[b, n]`, and writes
    /// `[part of n, b, r, c]`, which starts as the identity.
    Scatter(ReduceOp, usize),
    /// The running reduction of each row of a matrix. A box must hold whole rows.
    Scan(ReduceOp),
    /// Sorts each row of a matrix of `i64`, least first. A box must hold whole rows.
    Sort,
    /// Counts from 0 in `i64`.
    Iota,
}

/// The type of the running sums of a product of `f16` operands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Partials {
    /// The result is rounded once.
    #[default]
    F32,
    /// Sums are rounded after each block of 16 input channels, or of 32 in FP8. The chip is then
    /// twice as fast.
    F16,
}

impl Partials {
    /// The dtype of the sums for operands of `dtype`.
    #[doc(hidden)]
    pub fn dtype(self, dtype: DType) -> DType {
        let is_narrow = dtype == DType::F16 || dtype.float8().is_some();
        if self == Partials::F16 && is_narrow { DType::F16 } else { dtype.accumulator() }
    }
}

impl FromStr for Partials {
    type Err = Error;

    fn from_str(name: &str) -> Result<Partials> {
        match name {
            "f32" => Ok(Partials::F32),
            "f16" => Ok(Partials::F16),
            _ => Err(invalid!("partials are f32 or f16, not `{name}`")),
        }
    }
}

named_enum! {
    /// How a reduction combines two elements.
    ReduceOp {
        Sum,
        Prod,
        /// NaN if any element is.
        Max,
        /// NaN if any element is.
        Min,
        /// The bitwise or of the stored bits, which joins the parts of a gather exactly.
        Merge,
        /// A sum that is not rounded to the elements' dtype, but given in its accumulator type.
        /// Only a reduction over axes has it.
        WideSum,
    }
}

poptile_graph::named_attribute!(ReduceOp: Sum, Prod, Max, Min, Merge, WideSum);

impl ReduceOp {
    /// The result for no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            ReduceOp::Sum | ReduceOp::WideSum | ReduceOp::Merge => Scalar::Int(0).cast(dtype),
            ReduceOp::Prod => Scalar::Int(1).cast(dtype),
            ReduceOp::Max => Scalar::lowest(dtype),
            ReduceOp::Min => Scalar::highest(dtype),
        }
    }

    /// Whether results are rounded, rather than picked from the elements.
    pub fn rounds(self) -> bool {
        matches!(self, ReduceOp::Sum | ReduceOp::WideSum | ReduceOp::Prod)
    }

    /// The dtype of the result for elements of `dtype`.
    pub fn result_dtype(self, dtype: DType) -> DType {
        if self == ReduceOp::WideSum { dtype.accumulator() } else { dtype }
    }

    /// The same for two operands. `Merge` has that for integers alone.
    pub fn pairwise(self) -> BinaryOp {
        match self {
            ReduceOp::Sum | ReduceOp::WideSum => BinaryOp::Add,
            ReduceOp::Prod => BinaryOp::Mul,
            ReduceOp::Max => BinaryOp::Max,
            ReduceOp::Min => BinaryOp::Min,
            ReduceOp::Merge => BinaryOp::Or,
        }
    }
}

/// A sliding window, with one entry per axis in each field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Window {
    /// The number of taps.
    pub sizes: Vec<usize>,
    /// The distance between windows.
    pub strides: Vec<usize>,
    /// The distance between taps.
    pub dilations: Vec<usize>,
}

impl Window {
    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.sizes.len()
    }

    /// The distance from the first tap to just past the last.
    pub fn span(&self, axis: usize) -> usize {
        (self.sizes[axis] - 1) * self.dilations[axis] + 1
    }

    /// Refuses fields of different lengths, zeros, and numbers that could overflow.
    pub fn check(&self) -> Result<()> {
        let Window { sizes, strides, dilations } = self;
        let is_valid = |field: &&Vec<usize>| {
            field.len() == sizes.len() && field.iter().all(|n| (1..1 << 31).contains(n))
        };
        ensure!(
            [sizes, strides, dilations].iter().all(is_valid),
            "window {}, strides {} and dilations {} must be of one length, and from 1 to 2^31",
            Dims(sizes),
            Dims(strides),
            Dims(dilations)
        );
        Ok(())
    }

    fn indices(&self, first_axis: usize) -> impl Iterator<Item = Index> {
        (0..self.rank()).map(move |i| Index::Window {
            axis: first_axis + i,
            stride: self.strides[i],
            span: self.span(i),
        })
    }
}

/// How one axis of an operand follows the iteration space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Index {
    /// It is this axis.
    Axis(usize),
    /// Every box needs all of it.
    Whole,
    /// Position `i` of `axis` needs `span` elements from `i * stride`.
    #[allow(missing_docs)]
    Window { axis: usize, stride: usize, span: usize },
    /// It has one partial result for each piece that this axis is cut into.
    Part(usize),
}

/// How one operand follows the iteration space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operand {
    /// One entry per axis.
    pub axes: Vec<Index>,
    /// The order in memory, outermost axis first, that the kernel is fastest on, if it has one.
    pub order: Option<Vec<usize>>,
}

impl FromIterator<Index> for Operand {
    fn from_iter<I: IntoIterator<Item = Index>>(axes: I) -> Self {
        Operand { axes: axes.into_iter().collect(), order: None }
    }
}

/// How all operands follow the iteration space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    /// In order.
    pub inputs: Vec<Operand>,
    /// Every kernel has one.
    pub output: Operand,
    /// The output's dtype.
    pub dtype: DType,
}

impl Kernel {
    /// The iteration axis on which a vertex is told where its box starts.
    pub fn origin_axis(&self) -> usize {
        if let Kernel::Scatter(..) = self { 2 } else { 0 }
    }

    /// The iteration axis that may not be cut, if there is one.
    pub fn whole_axis(&self) -> Option<usize> {
        matches!(self, Kernel::Scan(_) | Kernel::Sort).then_some(1)
    }

    /// The signature over an iteration space of `extents`, or why `inputs` do not suit it.
    pub fn signature(&self, extents: &[usize], inputs: &[&TensorType]) -> Result<Signature> {
        let signature = self.unchecked_signature(extents, inputs)?;
        let follows = |index: &Index, size: usize| match *index {
            Index::Axis(axis) => size == extents[axis],
            Index::Window { axis, stride, span } => size >= (extents[axis] - 1) * stride + span,
            Index::Whole | Index::Part(_) => true,
        };
        let suits = |(operand, ty): (&Operand, &&TensorType)| {
            operand.axes.len() == ty.rank()
                && operand.axes.iter().zip(&ty.shape).all(|(index, &size)| follows(index, size))
        };
        ensure!(
            !extents.contains(&0) && signature.inputs.iter().zip(inputs).all(suits),
            "{self} over {} cannot read ({})",
            Dims(extents),
            join(inputs, ", ")
        );
        Ok(signature)
    }

    fn unchecked_signature(&self, extents: &[usize], inputs: &[&TensorType]) -> Result<Signature> {
        use Index::{Axis, Part, Whole};
        let rank = extents.len();
        let all = || (0..rank).map(Axis);
        let parted = || [Part(0)].into_iter().chain(all().skip(1)).collect::<Operand>();
        let (inputs, output, dtype) = match (self, inputs) {
            (Kernel::Map(program), _) => {
                let dtypes: Vec<_> = inputs.iter().map(|ty| ty.dtype).collect();
                let index = |(axis, &size): (usize, &usize)| match size {
                    1 if extents[axis] != 1 => Whole,
                    _ => Axis(axis),
                };
                let operand =
                    |ty: &&TensorType| ty.shape.iter().take(rank).enumerate().map(index).collect();
                ensure!(inputs.iter().all(|ty| ty.rank() == rank), "a map's ranks differ");
                (inputs.iter().map(operand).collect(), all().collect(), program.infer(&dtypes)?)
            }
            (Kernel::Window(op, _) | Kernel::Scatter(op, _) | Kernel::Scan(op), _)
                if *op == ReduceOp::WideSum =>
            {
                return Err(invalid!("only a reduction over axes has `WideSum`"));
            }
            (Kernel::Reduce(op, axes), [input]) if axes.iter().all(|&axis| axis < rank) => {
                let index = |axis| if axes.contains(&axis) { Part(axis) } else { Axis(axis) };
                (
                    vec![all().collect()],
                    (0..rank).map(index).collect(),
                    op.result_dtype(input.dtype),
                )
            }
            (Kernel::Window(_, window), [input]) if window.rank() <= rank => {
                window.check()?;
                let first = rank - window.rank();
                let operand = all().take(first).chain(window.indices(first)).collect();
                (vec![operand], all().collect(), input.dtype)
            }
            (Kernel::Contract(window, partials), [x, w])
                if rank == 4 + window.rank() && w.shape.get(3..) == Some(&window.sizes) =>
            {
                window.check()?;
                ensure!(x.dtype == w.dtype && x.dtype != DType::Bool, "cannot multiply {x} by {w}");
                // Channels go last, so that the innermost loop runs along output channels.
                let ordered = |operand: Operand, before: &[usize], from, after: &[usize]| {
                    let field: Vec<_> = (from..operand.axes.len()).collect();
                    Operand { order: Some([before, &field, after].concat()), ..operand }
                };
                let field = [Axis(1), Axis(2), Axis(0)].into_iter().chain(window.indices(4));
                let taps = window.sizes.iter().map(|_| Whole);
                let filter = [Axis(2), Axis(3), Axis(0)].into_iter().chain(taps);
                let inputs = vec![
                    ordered(field.collect(), &[0], 3, &[1, 2]),
                    ordered(filter.collect(), &[0], 3, &[2, 1]),
                ];
                (inputs, ordered(parted(), &[0, 1], 4, &[2, 3]), partials.dtype(x.dtype))
            }
            (Kernel::Gather(_), [table, indices]) if rank == 4 && indices.dtype.is_integer() => {
                let rows = [Axis(1), Axis(0), Axis(3)].into_iter().collect();
                (vec![rows, [Axis(1), Axis(2)].into_iter().collect()], parted(), table.dtype)
            }
            (Kernel::Scatter(..), [updates, indices])
                if rank == 4 && indices.dtype.is_integer() =>
            {
                let rows = [Axis(1), Axis(0), Axis(3)].into_iter().collect();
                (vec![rows, [Axis(1), Axis(0)].into_iter().collect()], parted(), updates.dtype)
            }
            (Kernel::Scan(_), [input]) if rank == 2 => {
                (vec![all().collect()], all().collect(), input.dtype)
            }
            (Kernel::Sort, [input]) if rank == 2 && input.dtype == DType::I64 => {
                (vec![all().collect()], all().collect(), input.dtype)
            }
            (Kernel::Iota, []) if rank == 1 => (Vec::new(), all().collect(), DType::I64),
            _ => {
                let (over, inputs) = (Dims(extents), join(inputs, ", "));
                return Err(invalid!("{self} over {over} cannot read ({inputs})"));
            }
        };
        Ok(Signature { inputs, output, dtype })
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Kernel::Map(program) => write!(f, "map<{program}>"),
            Kernel::Reduce(op, axes) => write!(f, "reduce<{}, axes={}>", op.name(), Dims(axes)),
            Kernel::Window(op, window) => write!(f, "window<{}, {window}>", op.name()),
            Kernel::Contract(window, partials) => match (window.rank(), partials) {
                (0, Partials::F32) => f.write_str("matmul"),
                (0, Partials::F16) => f.write_str("matmul<partials=f16>"),
                (_, Partials::F32) => write!(f, "conv<{window}>"),
                (_, Partials::F16) => write!(f, "conv<{window}, partials=f16>"),
            },
            Kernel::Gather(_) => f.write_str("gather"),
            Kernel::Scatter(op, _) => write!(f, "scatter<{}>", op.name()),
            Kernel::Scan(op) => write!(f, "scan<{}>", op.name()),
            Kernel::Sort => f.write_str("sort"),
            Kernel::Iota => f.write_str("iota"),
        }
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&join(&self.sizes, "x"))?;
        for (name, values) in [("strides", &self.strides), ("dilations", &self.dilations)] {
            if values.iter().any(|&value| value != 1) {
                write!(f, ", {name}={}", Dims(values))?;
            }
        }
        Ok(())
    }
}
