//! Products in groups whose sizes are data, as a mixture of experts has them.

use poptile_graph::{DType, Result, Scalar, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{And, Less, LessOrEqual};
use poptile_ir::composite::Product;
use poptile_ir::{Builder, Pads};

use crate::ops::Aliasing::AnyLayout;
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[op(
    "_grouped_mm(Tensor self, Tensor mat2, Tensor? offs=None, Tensor? bias=None, \
     ScalarType? out_dtype=None)",
    grouped_mm,
)
.with(AnyLayout)];

/// `offs` cuts the matrix that has no axis of groups. If neither has one, it cuts the summed axis.
fn grouped_mm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, y) = (a.this()?, a.tensor("mat2")?);
    ensure!(a.optional("bias")?.is_none(), "takes no bias");
    let dtype = a.get::<Option<DType>>("out_dtype")?;
    ensure!(dtype.is_none_or(|it| it == b.dtype(x)), "must give the dtype of its operands");
    match (b.ty(x).rank(), b.ty(y).rank(), a.optional("offs")?) {
        (3, 3, None) => {
            ensure!(
                b.size(x, 0)? == b.size(y, 0)?,
                "the operands have different numbers of groups"
            );
            b.op(Product::MatMul, &[x, y])
        }
        (2, 3, Some(ends)) => by_rows(b, x, y, ends),
        (3, 2, Some(ends)) => {
            let (columns, matrices) = (b.swap_axes(y, 0, 1)?, b.swap_axes(x, 1, 2)?);
            let product = by_rows(b, columns, matrices, ends)?;
            b.swap_axes(product, 0, 1)
        }
        (2, 2, Some(ends)) => {
            let is_member = members(b, ends, b.size(x, 1)?)?;
            let (of_x, of_y) =
                (b.regroup(is_member, 1..1, &[1])?, b.regroup(is_member, 2..2, &[1])?);
            let operands = [b.only_where(of_x, x)?, b.only_where(of_y, y)?];
            b.op(Product::MatMul, &operands)
        }
        _ => Err(invalid!("takes operands of 2 or 3 axes, and `offs` unless both have 3")),
    }
}

fn by_rows(b: &mut Builder, x: ValueId, matrices: ValueId, ends: ValueId) -> Result<ValueId> {
    let is_member = members(b, ends, b.size(x, 0)?)?;
    ensure!(b.size(ends, 0)? == b.size(matrices, 0)?, "`offs` must have an end for each group");
    b.op(Product::GroupedMatMul, &[x, matrices, is_member])
}

/// For each group and each of `count` positions, whether the group has it.
fn members(b: &mut Builder, ends: ValueId, count: usize) -> Result<ValueId> {
    let ty = b.ty(ends).clone();
    ensure!(
        ty.dtype == DType::I32 && ty.rank() == 1,
        "`offs` is {ty}, but must be a vector of i32"
    );
    let edges = b.pad(ends, Pads(vec![[1, 0]]), Scalar::Int(0))?;
    let starts = b.slice(edges, 0, poptile_graph::Range::dense(0, ty.shape[0]))?;
    let (starts, ends) = (b.regroup(starts, 1..1, &[1])?, b.regroup(ends, 1..1, &[1])?);
    let positions = b.counting(count, DType::I32, 0)?;
    let (has_begun, goes_on) =
        (b.binary(LessOrEqual, starts, positions)?, b.binary(Less, positions, ends)?);
    b.binary(And, has_begun, goes_on)
}
