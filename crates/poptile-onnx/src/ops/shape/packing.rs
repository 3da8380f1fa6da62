//! Small codes packed into words.
//!
//! Both directions regroup digits along the last axis, least significant first: codes make numbers,
//! whose bits, laid end to end, make words.

use poptile_graph::{DType, Range, Result, Tensor, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::Rem;
use poptile_ir::composite::Reduction;
use poptile_ir::{Builder, CoreOp, Pads};

use crate::ops::axes::axis;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[op("Pack", 29, pack), op("Unpack", 29, unpack)];

/// How a number is written: its base and its count of digits, whose power fits in `i64`.
#[derive(Clone, Copy)]
struct Digits {
    radix: i64,
    count: usize,
}

impl Digits {
    /// The codes of one number, and its bits.
    fn of_codes(a: &Args) -> Result<[Digits; 2]> {
        let (radix, count) =
            match (a.maybe::<i64>("bits")?, a.maybe("radix")?, a.maybe("group_size")?) {
                (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
                (None, Some(radix @ 2..=256), Some(count @ 1..64)) => (radix, count),
                _ => {
                    return Err(invalid!(
                        "needs 1 to 8 bits, or a radix of 2 to 256 and a group size"
                    ));
                }
            };
        let numbers = i64::checked_pow(radix, count as u32);
        let numbers = numbers.ok_or_else(|| invalid!("a group does not fit in 63 bits"))?;
        Ok([
            Digits { radix, count },
            Digits { radix: 2, count: (numbers - 1).ilog2() as usize + 1 },
        ])
    }

    fn of_word(dtype: DType) -> Result<Digits> {
        ensure!(matches!(dtype, DType::U8 | DType::U32), "a word is u8 or u32, not {dtype}");
        Ok(Digits { radix: 2, count: dtype.bits() })
    }

    fn places(self, b: &mut Builder) -> Result<ValueId> {
        let places: Vec<_> = (0..self.count as u32).map(|place| self.radix.pow(place)).collect();
        b.constant(Tensor::new(&[self.count], &places)?)
    }

    /// The numbers that `digits` make. The last is filled up with zeros.
    fn join(self, b: &mut Builder, digits: ValueId) -> Result<ValueId> {
        let mut shape = b.shape(digits);
        let length = shape.pop().unwrap_or(1);
        let pads = Pads(vec![[0, length.next_multiple_of(self.count) - length]]);
        let padded = b.op(CoreOp::Pad { pads, value: 0.into() }, &[digits])?;
        shape.extend([length.div_ceil(self.count), self.count]);
        let (grouped, places) = (b.reshape(padded, &shape)?, self.places(b)?);
        let terms = b.mul(grouped, places)?;
        b.op(Reduction::ReduceSum { axes: vec![shape.len() - 1], keep: false }, &[terms])
    }

    /// The digits of `numbers`, end to end.
    fn split(self, b: &mut Builder, numbers: ValueId) -> Result<ValueId> {
        let mut shape = b.shape(numbers);
        let (column, places) = (b.reshape(numbers, &[&shape[..], &[1]].concat())?, self.places(b)?);
        let shifted = b.div(column, places)?;
        let digits = b.with(Rem, shifted, self.radix)?;
        shape.last_mut().into_iter().for_each(|length| *length *= self.count);
        b.reshape(digits, &shape)
    }
}

/// `regroup` of the input in `i64`, with its axis as the last one.
fn along_axis(
    b: &mut Builder,
    a: &Args,
    dtype: DType,
    regroup: impl FnOnce(&mut Builder, ValueId, usize) -> Result<ValueId>,
) -> Result<ValueId> {
    let x = b.cast(a.input(0)?, DType::I64)?;
    let axis = axis(a.or("axis", -1)?, b.ty(x).rank())?;
    let last = b.ty(x).rank() - 1;
    let rows = b.swap_axes(x, axis, last)?;
    let result = regroup(b, rows, last)?;
    let result = b.cast(result, dtype)?;
    b.swap_axes(result, axis, last)
}

fn pack(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let ([codes, bits], dtype) = (Digits::of_codes(a)?, a.or("output_type", DType::U8)?);
    along_axis(b, a, dtype, |b, rows, _| {
        let numbers = codes.join(b, rows)?;
        let stream = bits.split(b, numbers)?;
        Digits::of_word(dtype)?.join(b, stream)
    })
}

fn unpack(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let ([codes, bits], word) = (Digits::of_codes(a)?, Digits::of_word(b.dtype(a.input(0)?))?);
    let count: usize = a.known(b, 1)?;
    along_axis(b, a, DType::U8, |b, rows, last| {
        let (words, used) =
            (b.size(rows, last)?, count.div_ceil(codes.count).saturating_mul(bits.count));
        ensure!(words == used.div_ceil(word.count), "{words} words do not hold {count} codes");
        let stream = word.split(b, rows)?;
        let stream = b.slice(stream, last, Range::dense(0, used))?;
        let numbers = bits.join(b, stream)?;
        let all = codes.split(b, numbers)?;
        b.slice(all, last, Range::dense(0, count))
    })
}
