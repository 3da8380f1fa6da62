//! The fast transform: Cooley and Tukey's for small factors of the length, and Bluestein's for the rest.
//!
//! Signals are `[parts, rows, size]`, with one part if they are real. The short transforms are
//! products with their matrices. The matrix unit does those so fast that few long stages beat many
//! short ones, each of which has its own exchanges.

use poptile_graph::{Range, Result, ValueId, ViewOp};

use super::roots::{Root, conjugates, times};
use crate::{Builder, CoreOp, Pads};

/// The longest transform that a stage does by its matrix.
const MAX_RADIX: usize = 64;

/// The same for a prime length, for which the alternative is three transforms of twice the length.
const MAX_PRIME: usize = 127;

/// `y[k] = scale · Σ x[j] · e^(∓2πi·j·k / length)`. A signal may be shorter than `length`. Neither the
/// zeros that it lacks nor the results that are not wanted cost a whole stage's work.
#[derive(Clone, Copy)]
pub(super) struct Transform {
    pub length: usize,
    /// How many results are wanted, from the first.
    pub count: usize,
    /// 1 if only their real parts are, or else 2.
    pub parts: usize,
    pub inverse: bool,
    pub scale: f64,
}

impl Transform {
    /// `[parts, rows, count]`
    pub fn apply(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        match radix(self.length) {
            Some(radix) if radix == self.length => self.by_matrix(b, x),
            Some(radix) => self.by_stages(b, x, radix),
            None => self.by_convolution(b, x),
        }
    }

    fn by_matrix(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let [parts, rows, size] = sizes(b, x);
        let root = Root::new(self.length, self.inverse, b.dtype(x));
        let matrix = root.matrix(b, [self.parts, self.count], [parts, size], self.scale)?;
        let columns = b.swap_axes(x, 1, 2)?;
        let columns = b.reshape(columns, &[1, parts * size, rows])?;
        let y = b.op(CoreOp::Dot, &[matrix, columns])?;
        let y = b.reshape(y, &[self.parts, self.count, rows])?;
        b.swap_axes(y, 1, 2)
    }

    /// With `length = radix · rest`, `j = j₁ · rest + j₀` and `k = k₁ · radix + k₀`: a transform from
    /// `j₁` to `k₀`, a twiddle factor for `j₀ · k₀`, and a transform from `j₀` to `k₁`.
    fn by_stages(self, b: &mut Builder, x: ValueId, radix: usize) -> Result<ValueId> {
        let ([parts, rows, size], rest) = (sizes(b, x), self.length / radix);
        let [j1, j0] = [size.div_ceil(rest), size.min(rest)];
        let [k1, k0] = [self.count.div_ceil(radix), self.count.min(radix)];
        let x = b.pad(x, Pads(vec![[0, j1 * j0 - size]]), 0)?;
        let x = b.reshape(x, &[parts, rows, j1, j0])?;
        let x = b.swap_axes(x, 2, 3)?;
        let x = b.reshape(x, &[parts, rows * j0, j1])?;
        let x = Transform { length: radix, count: k0, parts: 2, scale: 1.0, ..self }.apply(b, x)?;
        let x = b.reshape(x, &[2, rows, j0, k0])?;
        let x = b.swap_axes(x, 2, 3)?;

        let twiddles = Root::new(self.length, self.inverse, b.dtype(x)).products(b, k0, j0)?;
        let x = times(b, x, twiddles)?;

        let x = b.reshape(x, &[2, rows * k0, j0])?;
        let y = Transform { length: rest, count: k1, ..self }.apply(b, x)?;
        let y = b.reshape(y, &[self.parts, rows, k0, k1])?;
        let y = b.swap_axes(y, 2, 3)?;
        let y = b.reshape(y, &[self.parts, rows, k1 * k0])?;
        b.slice(y, 2, Range::dense(0, self.count))
    }

    /// Since `2·j·k = j² + k² - (k - j)²`, the transform is a convolution with a chirp's conjugate,
    /// between two products with the chirp. It is done by transforms of a convenient length.
    fn by_convolution(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let (size, count) = (b.size(x, 2)?, self.count);
        let root = Root::new(2 * self.length, self.inverse, b.dtype(x));
        let chirp = root.squares(b, size.max(count))?;
        let length = smooth_length(size + count - 1);
        let forward = Transform { length, count: length, parts: 2, inverse: false, scale: 1.0 };

        // The filter has the lags `0..count`, and wraps round for those from `1 - size` to -1.
        let lags = conjugates(b, chirp)?;
        let ahead = b.slice(lags, 1, Range::dense(0, count))?;
        let ahead = b.pad(ahead, Pads(vec![[0, length + 1 - size - count]]), 0)?;
        let behind = b.slice(lags, 1, Range::dense(1, size - 1))?;
        let behind = b.view(behind, ViewOp::Reverse(vec![1]))?;
        let filter = b.op(CoreOp::Concat { axis: 1 }, &[ahead, behind])?;
        let filter = b.reshape(filter, &[2, 1, length])?;
        let response = forward.apply(b, filter)?;

        let before = b.slice(chirp, 1, Range::dense(0, size))?;
        let x = times(b, x, before)?;
        let spectrum = forward.apply(b, x)?;
        let spectrum = times(b, spectrum, response)?;
        let scale = self.scale / length as f64;
        let y = Transform { count, inverse: true, scale, ..forward }.apply(b, spectrum)?;
        let after = b.slice(chirp, 1, Range::dense(0, count))?;
        let y = times(b, y, after)?;
        b.slice(y, 0, Range::dense(0, self.parts))
    }
}

fn sizes(b: &Builder, signal: ValueId) -> [usize; 3] {
    std::array::from_fn(|axis| b.ty(signal).shape[axis])
}

/// The length of the first stage, if `length` has a small factor. It aims at the fewest stages, all of
/// about one length.
fn radix(length: usize) -> Option<usize> {
    if length <= MAX_RADIX {
        return Some(length);
    }
    let stages = (length - 1).ilog(MAX_RADIX) + 1;
    let divides = |radix: &usize| length.is_multiple_of(*radix);
    let radices = || (2..=MAX_RADIX).filter(divides);
    let long_enough = radices().find(|radix| radix.saturating_pow(stages) >= length);
    long_enough.or_else(|| radices().next_back()).or_else(|| (MAX_RADIX..=MAX_PRIME).find(divides))
}

/// A length of at least `least`, and at most an eighth more, whose factors are all small.
fn smooth_length(least: usize) -> usize {
    least.next_multiple_of(1 << least.ilog2().saturating_sub(3))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn radices(length: usize) -> Vec<usize> {
        match radix(length) {
            Some(radix) if radix < length => [vec![radix], radices(length / radix)].concat(),
            last => Vec::from_iter(last),
        }
    }

    #[test]
    fn stages_are_few_and_even() {
        assert_eq!(radices(400), [20, 20]);
        assert_eq!(radices(4096), [64, 64]);
        assert_eq!(radices(1 << 20), [32; 4]);
        assert_eq!(radices(2 * 127), [2, 127]);
        assert_eq!(radices(6 * 131), [6]);
    }

    #[test]
    fn a_convolution_needs_no_other_convolution() {
        for least in (1..5000).chain([2 * 1_000_003 - 1]) {
            let length = smooth_length(least);
            assert!((least..=least + least / 8).contains(&length));
            assert_eq!(radices(length).iter().product::<usize>(), length);
        }
    }
}
