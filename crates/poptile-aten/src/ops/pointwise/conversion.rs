//! Copies, and changes of dtype.

use poptile_graph::{DType, Result, ValueId, ensure};
use poptile_ir::Builder;

use super::complex::real_part;
use super::marks::{regardless, requested};
use crate::ops::Aliasing::Convert;
use crate::ops::promotion::Operand;
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op(
        "to(Tensor self, ScalarType dtype, bool ~non_blocking, bool copy=False, \
         MemoryFormat? memory_format=None)",
        to,
    )
    .with(Convert),
    op(
        "to(Tensor self, Device? device=None, ScalarType dtype, bool ~non_blocking, \
         bool copy=False, MemoryFormat? memory_format=None)",
        to,
    )
    .with(Convert),
    op(
        "to(Tensor self, *, ScalarType? dtype=None, Layout? ~layout, Device? device=None, \
         bool? ~pin_memory, bool ~non_blocking, bool copy=False, MemoryFormat? memory_format=None)",
        to,
    )
    .with(Convert),
    op(
        "to(Tensor self, Tensor other, bool ~non_blocking, bool copy=False, \
         MemoryFormat? memory_format=None)",
        |b, a| {
            a.get::<bool>("copy")?;
            cast_to(b, a.this()?, b.dtype(a.tensor("other")?))
        },
    )
    .with(Convert),
    op("type_as(Tensor self, Tensor other)", |b, a| {
        cast_to(b, a.this()?, b.dtype(a.tensor("other")?))
    })
    .with(Convert),
    op(
        "_to_copy(Tensor self, *, TensorOptions, bool ~non_blocking, \
         MemoryFormat? memory_format=None)",
        cast,
    ),
    op("clone(Tensor self, *, MemoryFormat? memory_format=None)", |_, a| a.this()),
    op("lift_fresh_copy(Tensor self)", |_, a| a.this()),
    op("copy(Tensor self, Operand src, bool ~non_blocking)", |b, a| {
        let ty = b.ty(a.this()?).clone();
        let source = match a.operand("src")? {
            Operand::Tensor(source) => {
                let source = convertible(b, source, ty.dtype)?;
                b.cast(source, ty.dtype)?
            }
            number => number.to(b, ty.dtype)?,
        };
        let copied = b.broadcast(source, &ty.shape)?;
        // No gradient is wanted of a weight that may be written.
        if b.is_weight(a.this()?) { Ok(copied) } else { regardless(b, copied, a.this()?) }
    }),
    op("fill(Tensor self, Operand value)", |b, a| {
        let ty = b.ty(a.this()?).clone();
        let value = a.operand("value")?.to_exactly(b, ty.dtype)?;
        ensure!(b.ty(value).rank() == 0, "the value is {}, but must be a scalar", b.ty(value));
        let filled = b.broadcast(value, &ty.shape)?;
        regardless(b, filled, a.this()?)
    }),
    op("zero(Tensor self)", |b, a| {
        let zeros = b.zeros_like(a.this()?)?;
        regardless(b, zeros, a.this()?)
    }),
];

fn to(b: &mut Builder, a: &Args) -> Result<ValueId> {
    // Whether to copy bears on aliasing alone.
    a.get::<bool>("copy")?;
    cast(b, a)
}

fn cast(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.this()?;
    a.get::<Option<DType>>("dtype")?.map_or(Ok(x), |dtype| cast_to(b, x, dtype))
}

fn cast_to(b: &mut Builder, x: ValueId, to: DType) -> Result<ValueId> {
    let x = convertible(b, x, to)?;
    requested(b, x, Some(to))
}

/// A complex number that becomes a real one loses its imaginary part.
fn convertible(b: &mut Builder, x: ValueId, to: DType) -> Result<ValueId> {
    if to.is_complex() || to == DType::Bool { Ok(x) } else { real_part(b, x) }
}
