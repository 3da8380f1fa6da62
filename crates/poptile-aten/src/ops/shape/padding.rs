//! Padding. `pad` has two amounts for each axis, from the last, and a negative one crops.

use poptile_graph::{Range, Result, Scalar, ValueId, ensure, invalid};
use poptile_ir::composite::Padding;
use poptile_ir::{Builder, CoreOp, Pads};

use super::view::unsqueeze;
use crate::ops::promotion::check_range;
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("constant_pad_nd(Tensor self, int[] pad, Scalar value=0)", |b, a| {
        constant(b, a.this()?, &sides(b, a, "pad")?, a.get("value")?)
    }),
    op("pad(Tensor self, int[] pad, str mode='constant', float? value=None)", pad),
    op("_pad_circular(Tensor self, int[] pad)", |b, a| {
        circular(b, a.this()?, &sides(b, a, "pad")?)
    }),
    op("reflection_pad1d(Tensor self, int[2] padding)", |b, a| fixed(b, a, 1, reflect)),
    op("reflection_pad2d(Tensor self, int[4] padding)", |b, a| fixed(b, a, 2, reflect)),
    op("reflection_pad3d(Tensor self, int[6] padding)", |b, a| fixed(b, a, 3, reflect)),
    op("replication_pad1d(Tensor self, int[2] padding)", |b, a| fixed(b, a, 1, replicate)),
    op("replication_pad2d(Tensor self, int[4] padding)", |b, a| fixed(b, a, 2, replicate)),
    op("replication_pad3d(Tensor self, int[6] padding)", |b, a| fixed(b, a, 3, replicate)),
    op(
        "pad_sequence(Tensor[] sequences, bool batch_first=False, float padding_value=0.0, \
         str padding_side='right')",
        sequences,
    ),
];

/// The amounts before and after each of the last axes, in the order of the axes.
type Sides = [[i64; 2]];
type Mode = fn(&mut Builder, ValueId, &Sides) -> Result<ValueId>;

fn sides(b: &Builder, a: &Args, name: &str) -> Result<Vec<[i64; 2]>> {
    let (ty, amounts) = (b.ty(a.this()?), a.get::<Vec<i64>>(name)?);
    let suits = amounts.len().is_multiple_of(2) && amounts.len() <= 2 * ty.rank();
    ensure!(suits, "{} amounts of padding do not suit {ty}", amounts.len());
    Ok(amounts.chunks_exact(2).rev().map(|pair| [pair[0], pair[1]]).collect())
}

/// A batch of sequences, each padded to the longest. It has the dtype of the first.
fn sequences(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (sequences, side) = (a.tensors("sequences")?, a.get::<String>("padding_side")?);
    ensure!(!sequences.is_empty(), "there is no sequence");
    ensure!(side == "left" || side == "right", "there is no padding side `{side}`");
    let lengths = sequences.iter().map(|&x| b.size(x, 0)).collect::<Result<Vec<_>>>()?;
    let longest = lengths.iter().copied().max().unwrap_or(0);
    let (axis, value) = (usize::from(!a.get::<bool>("batch_first")?), a.get("padding_value")?);
    let mut rows = Vec::new();
    for (&x, length) in sequences.iter().zip(lengths) {
        let (x, more) = (b.cast(x, b.dtype(sequences[0]))?, (longest - length) as i64);
        let mut sides = vec![[0, 0]; b.ty(x).rank()];
        sides[0] = if side == "left" { [more, 0] } else { [0, more] };
        let padded = constant(b, x, &sides, value)?;
        rows.push(unsqueeze(b, padded, axis)?);
    }
    b.op(CoreOp::Concat { axis }, &rows)
}

fn pad(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, sides) = (a.this()?, sides(b, a, "pad")?);
    let value = a.get::<Option<Scalar>>("value")?.unwrap_or(0.into());
    let mode = a.get::<String>("mode")?;
    if mode == "constant" {
        return constant(b, x, &sides, value);
    }
    ensure!(value.to_f64() == 0.0, "only constant padding takes a value");
    in_mode(b, x, &sides, &mode)
}

/// The padding of that name. The constant one is zeros.
pub(crate) fn in_mode(b: &mut Builder, x: ValueId, sides: &Sides, mode: &str) -> Result<ValueId> {
    match mode {
        "constant" => constant(b, x, sides, 0.into()),
        "reflect" => reflect(b, x, sides),
        "replicate" => replicate(b, x, sides),
        "circular" => circular(b, x, sides),
        _ => Err(invalid!("there is no padding mode `{mode}`")),
    }
}

fn fixed(b: &mut Builder, a: &Args, axes: usize, mode: Mode) -> Result<ValueId> {
    let sides = sides(b, a, "padding")?;
    ensure!(sides.len() == axes, "`padding` must have {} amounts", 2 * axes);
    mode(b, a.this()?, &sides)
}

pub(crate) fn constant(
    b: &mut Builder,
    x: ValueId,
    sides: &Sides,
    value: Scalar,
) -> Result<ValueId> {
    check_range(value, b.dtype(x))?;
    let (x, pads, value) = (crop(b, x, sides)?, added(sides), value.shortest(b.dtype(x)));
    if pads.is_zero() { Ok(x) } else { b.op(CoreOp::Pad { pads, value }, &[x]) }
}

/// What is cropped may still be reflected.
fn reflect(b: &mut Builder, x: ValueId, sides: &Sides) -> Result<ValueId> {
    for (size, widest) in widest(b, x, sides)? {
        ensure!(widest < size, "cannot reflect {widest} elements of an axis of size {size}");
    }
    let padded = b.op(Padding::ReflectPad { pads: added(sides) }, &[x])?;
    crop(b, padded, sides)
}

fn replicate(b: &mut Builder, x: ValueId, sides: &Sides) -> Result<ValueId> {
    widest(b, x, sides)?;
    let padded = b.op(Padding::EdgePad { pads: added(sides) }, &[x])?;
    crop(b, padded, sides)
}

/// What is cropped does not come round again.
fn circular(b: &mut Builder, x: ValueId, sides: &Sides) -> Result<ValueId> {
    let x = crop(b, x, sides)?;
    for (size, widest) in widest(b, x, sides)? {
        ensure!(widest <= size, "padding of {widest} wraps more than once round {size} elements");
    }
    b.op(Padding::WrapPad { pads: added(sides) }, &[x])
}

/// The size of each padded axis and the larger amount added to it. Before those axes must come
/// channels, and perhaps a batch.
fn widest(b: &Builder, x: ValueId, sides: &Sides) -> Result<Vec<(usize, usize)>> {
    let (ty, count) = (b.ty(x), sides.len());
    let first = ty.rank() - count;
    ensure!((1..=2).contains(&first), "this mode cannot pad the last {count} axes of {ty}");
    let widest = added(sides).0.into_iter().map(|[before, after]| before.max(after));
    Ok(ty.shape[first..].iter().copied().zip(widest).collect())
}

fn added(sides: &Sides) -> Pads {
    Pads(sides.iter().map(|pair| pair.map(|side| side.max(0) as usize)).collect())
}

fn crop(b: &mut Builder, mut x: ValueId, sides: &Sides) -> Result<ValueId> {
    for (pair, axis) in sides.iter().rev().zip((0..b.ty(x).rank()).rev()) {
        let [before, after] = pair.map(|side| side.min(0).unsigned_abs() as usize);
        let (size, cropped) = (b.size(x, axis)?, before.saturating_add(after));
        ensure!(cropped <= size, "cannot crop {cropped} from an axis of size {size}");
        x = b.slice(x, axis, Range::dense(before, size - cropped))?;
    }
    Ok(x)
}
