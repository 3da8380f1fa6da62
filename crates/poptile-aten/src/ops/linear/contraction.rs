//! Products of tensors of any rank.

use poptile_graph::{
    DType, Range, Result, TensorType, ValueId, ViewOp, broadcast_shapes, ensure, invalid,
};
use poptile_ir::BinaryOp::Equal;
use poptile_ir::composite::{Product, einsum_view_axes};
use poptile_ir::{Builder, CoreOp, ReduceOp};

use crate::ops::Aliasing::{AnyLayout, Einsum, RowMajor};
use crate::ops::promotion::{Operand, promote, unify, widened};
use crate::ops::shape::view::unsqueeze;
use crate::ops::{Args, Entry, op};
use crate::strides::Geometry;

pub(crate) const OPS: &[Entry] = &[
    op("einsum(str equation, Tensor[] tensors, *, int[]? path=None)", |b, a| {
        let tensors = a.tensors("tensors")?;
        let dtype = tensors.iter().try_fold(DType::Bool, |dtype, &x| promote(dtype, b.dtype(x)))?;
        let operands: Vec<_> = tensors.iter().map(|&x| b.cast(x, dtype)).collect::<Result<_>>()?;
        let path = a.get::<Option<_>>("path")?.unwrap_or_default();
        b.op(Product::Einsum { equation: a.get("equation")?, path }, &operands)
    })
    .with(Einsum),
    op("tensordot(Tensor self, Tensor other, int[] dims_self, int[] dims_other)", |b, a| {
        let [x, y] = [a.this()?, a.tensor("other")?];
        let left = a.axes("dims_self", b.ty(x).rank())?.unwrap_or_default();
        let right = a.axes("dims_other", b.ty(y).rank())?.unwrap_or_default();
        tensordot(b, [x, y], &left, &right)
    })
    .with(RowMajor),
    op("inner(Tensor self, Tensor other)", inner).with(AnyLayout),
    op("linalg_vecdot(Tensor x, Tensor y, *, int dim=-1)", vecdot).with(AnyLayout),
    op("kron(Tensor self, Tensor other)", kronecker).with(AnyLayout),
    op("bilinear(Tensor input1, Tensor input2, Tensor weight, Tensor? bias=None)", bilinear)
        .with(AnyLayout),
    op(
        "_trilinear(Tensor i1, Tensor i2, Tensor i3, int[] expand1, int[] expand2, int[] expand3, \
         int[] sumdim, int ~unroll_dim)",
        trilinear,
    )
    .with(AnyLayout),
    op("linalg_cross(Tensor self, Tensor other, *, int dim=-1)", cross).with(RowMajor),
    op("cross(Tensor self, Tensor other, int? dim=None)", cross).with(RowMajor),
    op("vander(Tensor x, int? N=None, bool increasing=False)", |b, a| {
        ensure!(b.ty(a.this()?).rank() == 1, "{} is not a vector", b.ty(a.this()?));
        let powers = vandermonde(b, a)?;
        if a.get("increasing")? { Ok(powers) } else { b.view(powers, ViewOp::Reverse(vec![1])) }
    })
    .with(RowMajor),
    op("linalg_vander(Tensor x, *, int? N=None)", |b, a| {
        let powers = vandermonde(b, a)?;
        ensure!(b.shape(powers).last() > Some(&1), "`N` must be at least 2");
        Ok(powers)
    })
    .with(RowMajor),
];

/// The view that `einsum` is, if it has one operand and sums nothing.
pub(crate) fn einsum_view(a: &Args, of: &Geometry) -> Result<Option<Geometry>> {
    let equation: String = a.get("equation")?;
    if equation.contains(',') {
        return Ok(None);
    }
    let axes = einsum_view_axes(&TensorType::new(DType::F32, &of.shape[..]), &equation)?;
    let stride =
        |axes: &Vec<usize>| axes.iter().map(|&at| of.strides[at]).fold(0, usize::saturating_add);
    Ok(axes.map(|axes| Geometry {
        shape: axes.iter().map(|axes| of.shape[axes[0]]).collect(),
        strides: axes.iter().map(stride).collect(),
        offset: of.offset,
    }))
}

/// An `Einsum` from left to right, with a result in the operands' dtype.
pub(super) fn einsum(b: &mut Builder, equation: &str, x: &[ValueId]) -> Result<ValueId> {
    let result = b.op(Product::Einsum { equation: equation.to_owned(), path: Vec::new() }, x)?;
    b.cast(result, b.dtype(x[0]))
}

/// The same, with numbers for subscripts.
fn contract(b: &mut Builder, terms: &[(ValueId, Vec<usize>)], output: &[usize]) -> Result<ValueId> {
    let letter = |&label: &usize| {
        ('a'..='z').chain('A'..='Z').nth(label).ok_or_else(|| invalid!("there are too many axes"))
    };
    let letters = |labels: &[usize]| labels.iter().map(letter).collect::<Result<String>>();
    let inputs = terms.iter().map(|(_, labels)| letters(labels)).collect::<Result<Vec<_>>>()?;
    let operands: Vec<_> = terms.iter().map(|&(value, _)| value).collect();
    einsum(b, &format!("{}->{}", inputs.join(","), letters(output)?), &operands)
}

/// Sums over each axis in `left` of `x` with its partner in `right` of `y`.
fn tensordot(
    b: &mut Builder,
    [x, y]: [ValueId; 2],
    left: &[usize],
    right: &[usize],
) -> Result<ValueId> {
    ensure!(left.len() == right.len(), "must name as many axes of each tensor");
    let rank = b.ty(x).rank();
    let label = |axis| right.iter().position(|&at| at == axis).map_or(rank + axis, |at| left[at]);
    let (first, second): (Vec<_>, Vec<_>) =
        ((0..rank).collect(), (0..b.ty(y).rank()).map(label).collect());
    let output: Vec<_> =
        first.iter().chain(&second).filter(|l| !left.contains(l)).copied().collect();
    contract(b, &[(x, first), (y, second)], &output)
}

fn inner(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let [x, y] = [a.this()?, a.tensor("other")?];
    let [Some(left), Some(right)] = [x, y].map(|x| b.ty(x).rank().checked_sub(1)) else {
        let [x, y] = unify(b, [x, y].map(Operand::Tensor))?;
        return b.mul(x, y);
    };
    let suits = b.size(x, left)? == b.size(y, right)?;
    ensure!(suits, "the last axes of {} and {} differ", b.ty(x), b.ty(y));
    tensordot(b, [x, y], &[left], &[right])
}

fn vecdot(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let [x, y] = [a.this()?, a.tensor("y")?];
    ensure!(b.dtype(x).is_float(), "is not defined for {}", b.dtype(x));
    let rank = broadcast_shapes(&b.shape(x), &b.shape(y))?.len();
    let axis = a.axis("dim", rank.max(1))?;
    let terms = [x, y].map(|x| (x, (rank - b.ty(x).rank()..rank).collect()));
    contract(b, &terms, &(0..rank).filter(|&other| other != axis).collect::<Vec<_>>())
}

/// Each axis of `self` goes outside the matching axis of `other`.
fn kronecker(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let [x, y] = [a.this()?, a.tensor("other")?];
    let rank = b.ty(x).rank().max(b.ty(y).rank());
    let [outer, inner] = [x, y].map(|x| [vec![1; rank - b.ty(x).rank()], b.shape(x)].concat());
    let x = b.reshape(x, &outer.iter().flat_map(|&size| [size, 1]).collect::<Vec<_>>())?;
    let y = b.reshape(y, &inner.iter().flat_map(|&size| [1, size]).collect::<Vec<_>>())?;
    let [x, y] = unify(b, [x, y].map(Operand::Tensor))?;
    let product = b.mul(x, y)?;
    b.reshape(product, &outer.iter().zip(inner).map(|(m, n)| m * n).collect::<Vec<_>>())
}

fn bilinear(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, y, weight) = (a.this()?, a.tensor("input2")?, a.tensor("weight")?);
    let (first, second) = (b.shape(x), b.shape(y));
    let suits = match (first.split_last(), second.split_last(), &b.shape(weight)[..]) {
        (Some((m, batch)), Some((n, other)), [_, i, j]) => batch == other && (m, n) == (i, j),
        _ => false,
    };
    ensure!(suits, "a weight {} does not join {} and {}", b.ty(weight), b.ty(x), b.ty(y));
    let product = einsum(b, "...i,oij,...j->...o", &[x, weight, y])?;
    let Some(bias) = a.optional("bias")? else { return Ok(product) };
    ensure!(b.shape(bias) == [b.size(weight, 0)?], "{} is not a bias for each output", b.ty(bias));
    b.add(product, bias)
}

/// The product of three tensors, each of which lacks some axes, summed over `sumdim`.
fn trilinear(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let rank = b.ty(a.this()?).rank() + a.get::<Vec<i64>>("expand1")?.len();
    let without = |name: &str| -> Result<Vec<usize>> {
        let axes = a.axes(name, rank)?.unwrap_or_default();
        Ok((0..rank).filter(|axis| !axes.contains(axis)).collect())
    };
    let term = |tensor, lacking| -> Result<_> { Ok((a.tensor(tensor)?, without(lacking)?)) };
    let terms = [term("i1", "expand1")?, term("i2", "expand2")?, term("i3", "expand3")?];
    contract(b, &terms, &without("sumdim")?)
}

/// Without a `dim`, the axis is the first of size 3.
fn cross(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let [x, y] = [a.this()?, a.tensor("other")?];
    let (left, right) = (b.ty(x).clone(), b.ty(y).clone());
    let axis = match a.get::<Option<i64>>("dim")? {
        Some(_) => a.axis("dim", left.rank())?,
        None => left.shape.iter().position(|&size| size == 3).unwrap_or(0),
    };
    let suits = (left.rank(), left.dtype) == (right.rank(), right.dtype)
        && [&left, &right].iter().all(|ty| ty.shape.get(axis) == Some(&3));
    ensure!(suits, "{left} and {right} are not like vectors of 3 along axis {axis}");
    widened(b, [x, y].map(Operand::Tensor), left.dtype, |b, [x, y]| {
        let mut turned = |x, by| {
            let front = b.slice(x, axis, Range::dense(by, 3 - by))?;
            let back = b.slice(x, axis, Range::dense(0, by))?;
            b.op(CoreOp::Concat { axis }, &[front, back])
        };
        let [x1, y2, x2, y1] = [turned(x, 1)?, turned(y, 2)?, turned(x, 2)?, turned(y, 1)?];
        let (forward, backward) = (b.mul(x1, y2)?, b.mul(x2, y1)?);
        b.sub(forward, backward)
    })
}

/// The first `N` powers of each element, from the 0th on, along a new last axis.
fn vandermonde(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.this()?;
    let x = if b.ty(x).rank() == 0 { unsqueeze(b, x, 0)? } else { x };
    let (axis, dtype) = (b.ty(x).rank(), promote(b.dtype(x), DType::I64)?);
    let count = a.get::<Option<usize>>("N")?.unwrap_or(b.size(x, axis - 1)?);
    let (column, exponents) = (unsqueeze(b, x, axis)?, b.iota(count)?);
    let is_first = b.with(Equal, exponents, 0)?;
    widened(b, [Operand::Tensor(column)], dtype, |b, [column]| {
        let factors = b.masked(column, is_first, 1)?;
        b.op(CoreOp::Scan { op: ReduceOp::Prod, axis }, &[factors])
    })
}
