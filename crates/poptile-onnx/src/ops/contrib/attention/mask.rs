//! The masks of `Attention` and `MultiHeadAttention`. A masked key gets a finite penalty, so a query
//! that may see no key still sees them all.

use poptile_graph::{DType, Range, Result, ValueId, invalid, unsupported};
use poptile_ir::BinaryOp::{Add, Equal, Greater, GreaterOrEqual, Less, LessOrEqual, Or};
use poptile_ir::Builder;

use crate::ops::Args;

/// The sizes of the scores.
#[derive(Clone, Copy)]
pub(super) struct Scores {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    /// How many of the keys are from earlier calls.
    pub past: usize,
}

impl Scores {
    /// What is added to the scores, in `f32`: the penalties of `mask` and of `unidirectional`, and
    /// the node's own `bias`.
    pub fn bias(
        self,
        b: &mut Builder,
        a: &Args,
        mask: Option<ValueId>,
        bias: Option<ValueId>,
    ) -> Result<Option<ValueId>> {
        let zero = b.scalar(0, DType::F32)?;
        let (penalty, mut sum) = (a.or("mask_filter_value", -10000.0)?, None);
        if let Some(mask) = mask {
            let is_masked = self.masked(b, mask)?;
            sum = Some(b.masked(zero, is_masked, penalty)?);
        }
        if a.or("unidirectional", false)? && self.queries > 1 {
            let (rows, columns) = (b.counting(self.queries, DType::I64, 1)?, b.iota(self.keys)?);
            let rows = b.with(Add, rows, self.past as i64)?;
            // The last query sees all keys, even if there are more new keys than queries.
            let is_last = b.with(Equal, rows, (self.past + self.queries - 1) as i64)?;
            let rows = b.masked(rows, is_last, self.keys as i64)?;
            let is_later = b.binary(Greater, columns, rows)?;
            sum = Some(b.masked(sum.unwrap_or(zero), is_later, f64::from(f32::MIN))?);
        }
        let Some(bias) = bias else { return Ok(sum) };
        let bias = b.cast(bias, DType::F32)?;
        sum.map_or(Ok(bias), |sum| b.add(sum, bias)).map(Some)
    }

    /// Which keys `mask` hides. It has flags, or where each sequence ends and then where it starts.
    fn masked(self, b: &mut Builder, mask: ValueId) -> Result<ValueId> {
        let Scores { batch, queries, keys, .. } = self;
        let (shape, mask) = (b.shape(mask), b.cast(mask, DType::I64)?);
        let bound = |b: &mut Builder, start: usize, op| {
            let bounds = b.slice(mask, 0, Range::dense(start, batch))?;
            let (bounds, columns) = (b.reshape(bounds, &[batch, 1, 1, 1])?, b.iota(keys)?);
            b.binary(op, columns, bounds)
        };
        let rows = match shape[..] {
            // The longer form adds offsets that only a GPU uses.
            [size] if size == batch || size == 3 * batch + 2 => {
                return bound(b, 0, GreaterOrEqual);
            }
            [size] if size == 2 * batch => {
                let (is_after, is_before) = (bound(b, 0, GreaterOrEqual)?, bound(b, batch, Less)?);
                return b.binary(Or, is_after, is_before);
            }
            // One flag for all keys changes no weight.
            [1, 1] => return b.scalar(false, DType::Bool),
            [samples, 1] if samples == batch && keys > 1 => return b.scalar(false, DType::Bool),
            [_, _] if shape == [batch, keys] => 1,
            [_, _, _] if shape == [batch, queries, keys] => queries,
            [_, _, _, _] => {
                return Err(unsupported!("a mask of four axes is for GPUs; give it as a bias"));
            }
            _ => {
                return Err(invalid!(
                    "a mask of {shape:?} does not suit {batch} samples of {queries} queries and \
                     {keys} keys"
                ));
            }
        };
        let flags = b.reshape(mask, &[batch, 1, rows, keys])?;
        b.with(LessOrEqual, flags, 0)
    }
}
