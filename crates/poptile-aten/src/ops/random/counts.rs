//! Draws from the Poisson and binomial distributions, computed in `f64`.
//!
//! A small mean takes a search along the probabilities. A large one takes Hörmann's transformed
//! rejection, with the constants of his algorithms PTRS and BTRS (1993).

use poptile_graph::{Result, ValueId, broadcast_shapes, ensure};
use poptile_ir::BinaryOp::{
    Add, And, Div, Equal, Greater, GreaterOrEqual, Less, Max, Min, Mul, Sub,
};
use poptile_ir::Builder;
use poptile_ir::UnaryOp::{Abs, Exp, Floor, Lgamma, Log, Log1p, Neg, Sqrt};

use super::continuous::uniform;
use super::rounds::{affine, exponential, first, repeated};
use super::{exact_parameter, require};
use crate::ops::Aliasing::RowMajor;
use crate::ops::pointwise::marks::{regardless, underived};
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("poisson(Tensor self, Generator? generator=None)", poisson).with(RowMajor),
    op("binomial(Tensor count, Tensor prob, Generator? generator=None)", binomial).with(RowMajor),
];

/// The rejection holds from this mean on.
const LARGE_MEAN: f64 = 10.0;
/// With a smaller mean, a count is beyond this less than once in 10¹⁵ draws.
const LONGEST_SEARCH: usize = 48;
/// Over 70% of proposals are accepted, so all of these fail less than once in 10¹⁰ draws.
const PROPOSALS: usize = 20;

fn poisson(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let rate = exact_parameter(b, a.this()?)?;
    let is_valid = b.with(GreaterOrEqual, rate, 0)?;
    require(b, is_valid, "each rate must be 0 or more")?;
    let (log_of_none, zeros) = (b.unary(Neg, rate)?, b.zeros_like(rate)?);
    let few = searched(b, log_of_none, rate, zeros)?;

    let mean = b.with(Max, rate, LARGE_MEAN)?;
    let deviation = b.unary(Sqrt, mean)?;
    let spread = affine(b, deviation, 2.53, 0.931)?;
    let shifted = b.with(Sub, spread, 3.4)?;
    let excess = b.number_with(Div, 1.1328, shifted)?;
    let hat = Hat {
        center: b.with(Add, mean, 0.43)?,
        spread,
        tails: affine(b, spread, 0.02483, -0.059)?,
        area: b.with(Add, excess, 1.1239)?,
    };
    let log_mean = b.unary(Log, mean)?;
    let many = hat.draw(b, [mean, log_mean], |b, k, [mean, log_mean]| {
        let count = b.with(Max, k, 0)?;
        let (power, orders) = (b.mul(count, log_mean)?, log_factorial(b, count)?);
        let divisor = b.add(mean, orders)?;
        Ok((count, b.sub(power, divisor)?))
    })?;
    let is_small = b.with(Less, rate, LARGE_MEAN)?;
    let drawn = b.select(is_small, few, many)?;
    let drawn = b.cast(drawn, b.dtype(a.this()?))?;
    regardless(b, drawn, a.this()?)
}

/// It counts the rarer of the two outcomes.
fn binomial(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (count, prob) = (a.this()?, a.tensor("prob")?);
    ensure!(b.dtype(count) == b.dtype(prob), "{} and {} differ in dtype", b.ty(count), b.ty(prob));
    let shape = broadcast_shapes(&b.shape(count), &b.shape(prob))?;
    let (n, given) = (exact_parameter(b, count)?, exact_parameter(b, prob)?);
    let (n, given) = (b.with(Max, n, 0)?, b.clamp(given, 0, 1)?);
    let (n, given) = (b.broadcast(n, &shape)?, b.broadcast(given, &shape)?);
    let other = b.number_with(Sub, 1, given)?;
    let p = b.binary(Min, given, other)?;
    let (mean, negated, odds) = (b.mul(n, p)?, b.unary(Neg, p)?, odds(b, p)?);
    let log_of_miss = b.unary(Log1p, negated)?;
    let (log_of_none, ratio) = (b.mul(n, log_of_miss)?, b.mul(n, odds)?);
    let few = searched(b, log_of_none, ratio, odds)?;

    let is_small = b.with(Less, mean, LARGE_MEAN)?;
    let (trials, p) = (b.masked(n, is_small, 2.0 * LARGE_MEAN)?, b.masked(p, is_small, 0.5)?);
    let many = many_successes(b, trials, p)?;
    let rarer = b.select(is_small, few, many)?;
    let (is_flipped, rest) = (b.with(Greater, given, 0.5)?, b.sub(n, rarer)?);
    let drawn = b.select(is_flipped, rest, rarer)?;
    let drawn = b.cast(drawn, b.dtype(count))?;
    underived(b, drawn, &[count, prob])
}

fn many_successes(b: &mut Builder, n: ValueId, p: ValueId) -> Result<ValueId> {
    let (mean, q) = (b.mul(n, p)?, b.number_with(Sub, 1, p)?);
    let variance = b.mul(mean, q)?;
    let deviation = b.unary(Sqrt, variance)?;
    let spread = affine(b, deviation, 2.53, 1.15)?;
    let (tails, skew) = (affine(b, spread, 0.0248, -0.0873)?, b.with(Mul, p, 0.01)?);
    let excess = b.number_with(Div, 5.1, spread)?;
    let area = b.with(Add, excess, 2.83)?;
    let hat = Hat {
        center: b.with(Add, mean, 0.5)?,
        spread,
        tails: b.add(tails, skew)?,
        area: b.mul(area, deviation)?,
    };
    // The logarithm of the probability of `k`, but for a constant.
    let weight = |b: &mut Builder, k, n, log_odds| {
        let misses = b.sub(n, k)?;
        let (of_hits, of_misses) = (log_factorial(b, k)?, log_factorial(b, misses)?);
        let (power, orders) = (b.mul(k, log_odds)?, b.add(of_hits, of_misses)?);
        b.sub(power, orders)
    };
    let (mode, odds) = (b.add(mean, p)?, odds(b, p)?);
    let (mode, log_odds) = (b.unary(Floor, mode)?, b.unary(Log, odds)?);
    let peak = weight(b, mode, n, log_odds)?;
    hat.draw(b, [n, log_odds, peak], |b, k, [n, log_odds, peak]| {
        let count = b.with(Max, k, 0)?;
        let count = b.binary(Min, count, n)?;
        let log = weight(b, count, n, log_odds)?;
        Ok((count, b.sub(log, peak)?))
    })
}

fn odds(b: &mut Builder, p: ValueId) -> Result<ValueId> {
    let q = b.number_with(Sub, 1, p)?;
    b.div(p, q)
}

fn log_factorial(b: &mut Builder, k: ValueId) -> Result<ValueId> {
    let next = b.with(Add, k, 1)?;
    b.unary(Lgamma, next)
}

/// The count at which the probabilities add up to a uniform draw. That of `k + 1` is that of `k`
/// times `(ratio - fall · k) / (k + 1)`.
fn searched(
    b: &mut Builder,
    log_of_none: ValueId,
    ratio: ValueId,
    fall: ValueId,
) -> Result<ValueId> {
    let (start, left) = (b.zeros_like(ratio)?, uniform(b, b.ty(ratio).clone(), 0.0, 1.0)?);
    let operands = [start, left, b.unary(Exp, log_of_none)?, ratio, fall];
    repeated(b, LONGEST_SEARCH, &operands, |b, inputs| {
        let [k, left, chance, ratio, fall] = first(inputs);
        let (left, fallen) = (b.sub(left, chance)?, b.mul(fall, k)?);
        let (factor, next) = (b.sub(ratio, fallen)?, b.with(Add, k, 1)?);
        let (factor, goes_on) = (b.div(factor, next)?, b.with(Greater, left, 0)?);
        let chance = b.mul(chance, factor)?;
        Ok(vec![b.select(goes_on, next, k)?, left, b.only_where(goes_on, chance)?])
    })
}

/// A curve above the probabilities. For `u` uniform in `±½` and `s = ½ - |u|`, it proposes
/// `⌊center + u (spread + 2 tails / s)⌋`, and its height there is `area / (spread + tails / s²)`.
struct Hat {
    center: ValueId,
    spread: ValueId,
    tails: ValueId,
    area: ValueId,
}

impl Hat {
    /// `target` gives the possible count that is nearest to a proposal, and the logarithm of its
    /// probability on the hat's scale.
    fn draw<const N: usize>(
        self,
        b: &mut Builder,
        given: [ValueId; N],
        target: impl FnOnce(&mut Builder, ValueId, [ValueId; N]) -> Result<(ValueId, ValueId)>,
    ) -> Result<ValueId> {
        let own = [b.unary(Floor, self.center)?, self.center, self.spread, self.tails, self.area];
        repeated(b, PROPOSALS, &[&own[..], &given].concat(), |b, inputs| {
            let [kept, center, spread, tails, area] = first(inputs);
            let u = uniform(b, b.ty(kept).clone(), -0.5, 0.5)?;
            let size = b.unary(Abs, u)?;
            let s = b.number_with(Sub, 0.5, size)?;
            let tail = b.div(tails, s)?;
            let (twice, steepness) = (b.with(Mul, tail, 2)?, b.div(tail, s)?);
            let (reach, steepness) = (b.add(spread, twice)?, b.add(spread, steepness)?);
            let (offset, height) = (b.mul(u, reach)?, b.div(area, steepness)?);
            let point = b.add(center, offset)?;
            let (k, log_height) = (b.unary(Floor, point)?, b.unary(Log, height)?);
            let (count, log) = target(b, k, first(&inputs[own.len()..]))?;
            let (needed, time) = (b.sub(log_height, log)?, exponential(b, kept)?);
            let (is_possible, is_likely) =
                (b.binary(Equal, count, k)?, b.binary(Greater, time, needed)?);
            let is_accepted = b.binary(And, is_possible, is_likely)?;
            Ok(vec![b.select(is_accepted, k, kept)?])
        })
    }
}
