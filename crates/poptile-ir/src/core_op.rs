//! The core ops and their type rules.

use std::sync::Arc;

use poptile_graph::text::join;
use poptile_graph::{
    DType, Dims, Range, Result, Scalar, TensorType, ViewOp, broadcast_shapes, ensure, invalid,
};
use poptile_kernels::{MapProgram, Partials, ReduceOp, ScalarOp, Window};

/// The closed set of ops that everything else expands to. Each has one result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum CoreOp {
    /// One scalar op, on operands that broadcast by NumPy's rule.
    Elementwise(ScalarOp),
    /// Several, fused.
    Map(Arc<MapProgram>),
    /// Reduces these axes to size 1.
    Reduce { op: ReduceOp, axes: Vec<usize> },
    /// `[g,m,k]` times `[g,k,n]`, giving `[g,m,n]` in the accumulator type.
    ///
    /// A third operand, an `f16` zero for the sums to start from, makes them and the result `f16`.
    /// Then 8-bit floats count in units of their format's greatest power of two.
    Dot,
    /// `[n,c,field...]` with filters `[o,c/groups,window...]`, giving `[n,o,field...]` in the
    /// accumulator type. It may have a third operand, as `Dot` may.
    Convolve { strides: Vec<usize>, dilations: Vec<usize>, pads: Pads, groups: usize },
    /// Reduces a sliding window over the last axes. Padding holds the reduction's identity.
    ReduceWindow { op: ReduceOp, window: Window, pads: Pads },
    /// Rows of a table `[b,r,c]` at indices `[b,n]`, giving `[b,n,c]`. An index outside `0..r` is
    /// an error at run time.
    Lookup,
    /// A table `[b,rows,c]` of the identity, with updates `[b,n,c]` combined into its rows at
    /// indices `[b,n]`. An index outside `0..rows` is an error at run time.
    Scatter { op: ReduceOp, rows: usize },
    /// Each element combined with all those before it along `axis`.
    Scan { op: ReduceOp, axis: usize },
    /// Sorts `i64` elements along `axis`, least first.
    Sort { axis: usize },
    /// `0, 1, ..., size - 1` in `i64`.
    Iota { size: usize },
    /// The same elements, read another way.
    View(ViewOp),
    /// Joins the operands along `axis`.
    Concat { axis: usize },
    /// Surrounds the operand with `value`.
    Pad { pads: Pads, value: Scalar },
    /// The first operand, with the second written over `ranges` of it.
    UpdateSlice { ranges: Vec<Range> },
    /// The operand, which training keeps. The backward pass computes what led to it again.
    Checkpoint,
}

/// Elements added before and after each of the last few axes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pads(pub Vec<[usize; 2]>);

impl Pads {
    /// The same amount on both sides of each axis.
    pub fn symmetric(amounts: &[usize]) -> Pads {
        Pads(amounts.iter().map(|&amount| [amount; 2]).collect())
    }

    /// Whether nothing is added.
    pub fn is_zero(&self) -> bool {
        self.0.iter().all(|&sides| sides == [0, 0])
    }

    /// The padded shape, and where the original elements lie in it.
    pub fn around(&self, shape: &[usize]) -> (Vec<usize>, Vec<Range>) {
        let unpadded = std::iter::repeat_n([0, 0], shape.len() - self.0.len());
        let axis = |(&size, [before, after]): (&usize, [usize; 2])| {
            (size.saturating_add(before).saturating_add(after), Range::dense(before, size))
        };
        shape.iter().zip(unpadded.chain(self.0.iter().copied())).map(axis).unzip()
    }
}

impl CoreOp {
    /// The type of the result, or why these operands are wrong.
    pub fn infer(&self, operands: &[&TensorType]) -> Result<TensorType> {
        let dtypes = || operands.iter().map(|ty| ty.dtype).collect::<Vec<_>>();
        let broadcast =
            || operands.iter().try_fold(Vec::new(), |s, ty| broadcast_shapes(&s, &ty.shape));
        let (dtype, shape) = match (self, operands) {
            (CoreOp::Elementwise(op), _) => (op.infer(&dtypes())?, broadcast()?),
            (CoreOp::Map(program), _) => (program.infer(&dtypes())?, broadcast()?),
            (CoreOp::Reduce { op, axes }, [x]) => {
                (op.result_dtype(x.dtype), reduced_shape(&x.shape, axes)?)
            }
            (
                CoreOp::ReduceWindow { op: ReduceOp::WideSum, .. }
                | CoreOp::Scatter { op: ReduceOp::WideSum, .. }
                | CoreOp::Scan { op: ReduceOp::WideSum, .. },
                _,
            ) => return Err(invalid!("only `Reduce` has `WideSum`")),
            (CoreOp::Dot | CoreOp::Convolve { .. }, [a, b, zero]) => {
                let suits = Partials::F16.dtype(a.dtype) == DType::F16
                    && **zero == TensorType::new(DType::F16, []);
                ensure!(suits, "the sums of a product of {a} cannot start from {zero}");
                (DType::F16, self.infer(&[a, b])?.shape)
            }
            (CoreOp::Dot, [a, b]) => match (&a.shape[..], &b.shape[..]) {
                (&[g, m, k], &[h, l, n]) if (g, k) == (h, l) => {
                    (product_dtype(a, b)?, vec![g, m, n])
                }
                _ => return Err(invalid!("cannot multiply {a} by {b}")),
            },
            (CoreOp::Convolve { strides, dilations, pads, groups }, [x, w]) => {
                let suits = x.rank() >= 2
                    && x.rank() == w.rank()
                    && *groups > 0
                    && w.shape[1].checked_mul(*groups) == Some(x.shape[1])
                    && w.shape[0].is_multiple_of(*groups);
                ensure!(suits, "cannot convolve {x} with filters {w} in {groups} groups");
                let mut shape = slide(&x.shape, &filter_window(w, strides, dilations), pads)?;
                shape[1] = w.shape[0];
                (product_dtype(x, w)?, shape)
            }
            (CoreOp::ReduceWindow { window, pads, .. }, [x]) => {
                (x.dtype, slide(&x.shape, window, pads)?)
            }
            (CoreOp::Lookup, [table, indices]) => (table.dtype, lookup_shape(table, indices)?),
            (
                CoreOp::Scatter { op: ReduceOp::Merge, .. }
                | CoreOp::Scan { op: ReduceOp::Merge, .. },
                _,
            ) => {
                return Err(invalid!("`Merge` serves only to join the parts of a lookup"));
            }
            (CoreOp::Scatter { rows, .. }, [updates, indices]) => {
                let suits = updates.rank() == 3 && updates.shape[..2] == indices.shape;
                ensure!(suits, "cannot scatter {updates} by {indices}");
                let table =
                    TensorType::new(updates.dtype, [updates.shape[0], *rows, updates.shape[2]]);
                lookup_shape(&table, indices)?;
                (table.dtype, table.shape)
            }
            (CoreOp::Scan { axis, .. } | CoreOp::Sort { axis }, [x]) => {
                ensure!(*axis < x.rank(), "{x} has no axis {axis}");
                let suits = x.dtype == DType::I64 || matches!(self, CoreOp::Scan { .. });
                ensure!(suits, "is not defined for {}", x.dtype);
                (x.dtype, x.shape.clone())
            }
            (CoreOp::Iota { size }, []) => (DType::I64, vec![*size]),
            (CoreOp::Checkpoint, [x]) => (x.dtype, x.shape.clone()),
            (CoreOp::View(op), [x]) => (x.dtype, op.infer(&x.shape)?),
            (CoreOp::Concat { axis }, [first, ..]) => (first.dtype, joined_shape(operands, *axis)?),
            (CoreOp::Pad { pads, .. }, [x]) => {
                ensure!(pads.0.len() <= x.rank(), "cannot pad {} axes of {x}", pads.0.len());
                (x.dtype, pads.around(&x.shape).0)
            }
            (CoreOp::UpdateSlice { ranges }, [base, update]) => {
                let slice =
                    TensorType::new(base.dtype, ViewOp::Slice(ranges.clone()).infer(&base.shape)?);
                ensure!(slice == **update, "cannot write a {update} over a {slice}");
                (base.dtype, base.shape.clone())
            }
            _ => return Err(invalid!("cannot take {} operands", operands.len())),
        };
        Ok(TensorType::new(dtype, shape))
    }
}

/// The window of a convolution with filters of type `w`.
pub(crate) fn filter_window(w: &TensorType, strides: &[usize], dilations: &[usize]) -> Window {
    Window {
        sizes: w.shape[2..].to_vec(),
        strides: strides.to_vec(),
        dilations: dilations.to_vec(),
    }
}

fn product_dtype(a: &TensorType, b: &TensorType) -> Result<DType> {
    ensure!(a.dtype == b.dtype && a.dtype != DType::Bool, "cannot multiply {a} by {b}");
    Ok(a.dtype.accumulator())
}

fn reduced_shape(shape: &[usize], axes: &[usize]) -> Result<Vec<usize>> {
    let mut reduced = ViewOp::Reverse(axes.to_vec()).infer(shape)?;
    axes.iter().for_each(|&axis| reduced[axis] = 1);
    Ok(reduced)
}

/// `shape` with each of its last axes replaced by the number of windows that fit on it.
pub(crate) fn slide(shape: &[usize], window: &Window, pads: &Pads) -> Result<Vec<usize>> {
    window.check()?;
    let suits = window.rank() <= shape.len() && pads.0.len() == window.rank();
    ensure!(suits, "a {window} window with {} pads does not suit {}", pads.0.len(), Dims(shape));
    let mut result = pads.around(shape).0;
    TensorType::new(DType::F64, result.clone()).check_limits()?;
    let first = shape.len() - window.rank();
    for (axis, size) in result[first..].iter_mut().enumerate() {
        ensure!(*size >= window.span(axis), "a {window} window is larger than {}", Dims(shape));
        *size = (*size - window.span(axis)) / window.strides[axis] + 1;
    }
    Ok(result)
}

fn lookup_shape(table: &TensorType, indices: &TensorType) -> Result<Vec<usize>> {
    match (&table.shape[..], &indices.shape[..]) {
        (&[b, rows, c], &[other, n]) if b == other && indices.dtype.is_integer() => {
            ensure!(rows > 0 || [b, n, c].contains(&0), "cannot index an axis of size 0");
            Ok(vec![b, n, c])
        }
        _ => Err(invalid!("cannot index {table} with {indices}")),
    }
}

fn joined_shape(operands: &[&TensorType], axis: usize) -> Result<Vec<usize>> {
    let without_axis = |ty: &TensorType| {
        let mut ty = ty.clone();
        *ty.shape.get_mut(axis)? = 0;
        Some(ty)
    };
    let common = without_axis(operands[0])
        .filter(|common| operands.iter().all(|ty| without_axis(ty).as_ref() == Some(common)));
    let mut shape = common
        .ok_or_else(|| invalid!("cannot join {} on axis {axis}", join(operands, ", ")))?
        .shape;
    shape[axis] = operands.iter().fold(0, |sum, ty| ty.shape[axis].saturating_add(sum));
    Ok(shape)
}
