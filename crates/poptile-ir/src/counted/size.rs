//! A size as a formula of counts.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use poptile_graph::text::join;
use poptile_graph::{Error, Result, invalid};

use crate::gcd;

/// A polynomial in the counts over a whole divisor, such as `(3*n0*n1+5)/4`. A count is known by its
/// position in a list. Equal formulas have equal forms.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    /// The coefficient of each product of counts, which are sorted. None is 0.
    terms: BTreeMap<Vec<usize>, i64>,
    divisor: i64,
}

impl From<usize> for Size {
    fn from(size: usize) -> Size {
        Size::number(size as i64)
    }
}

impl Size {
    /// A number that is known, which may be negative.
    pub fn number(number: i64) -> Size {
        Size::new([(Vec::new(), number)], 1)
    }

    /// The count at this position.
    pub fn count(position: usize) -> Size {
        Size::new([(vec![position], 1)], 1)
    }

    fn new(given: impl IntoIterator<Item = (Vec<usize>, i64)>, divisor: i64) -> Size {
        let mut terms = BTreeMap::<_, i64>::new();
        for (mut counts, coefficient) in given {
            counts.sort_unstable();
            let sum = terms.entry(counts).or_default();
            *sum = sum.saturating_add(coefficient);
        }
        terms.retain(|_, coefficient| *coefficient != 0);
        let common = terms.values().fold(divisor as u64, |a, b| gcd(a, b.unsigned_abs())) as i64;
        terms.values_mut().for_each(|coefficient| *coefficient /= common);
        Size { terms, divisor: divisor / common }
    }

    fn scaled_terms(&self, by: i64) -> impl Iterator<Item = (Vec<usize>, i64)> {
        self.terms.iter().map(move |(counts, k)| (counts.clone(), k.saturating_mul(by)))
    }

    /// `self + other`
    pub fn plus(&self, other: &Size) -> Size {
        let terms = self.scaled_terms(other.divisor).chain(other.scaled_terms(self.divisor));
        Size::new(terms, self.divisor.saturating_mul(other.divisor))
    }

    /// `self - other`
    pub fn minus(&self, other: &Size) -> Size {
        self.plus(&other.times(&Size::number(-1)))
    }

    /// `self · other`
    pub fn times(&self, other: &Size) -> Size {
        let terms = self.terms.iter().flat_map(|(left, &k)| {
            other.scaled_terms(k).map(move |(right, k)| ([&left[..], &right].concat(), k))
        });
        Size::new(terms, self.divisor.saturating_mul(other.divisor))
    }

    /// The product of all `sizes`.
    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Size {
        sizes.into_iter().fold(Size::number(1), |product, size| product.times(size))
    }

    /// The size in units of `by`, which is positive and must divide it when the model runs.
    pub(super) fn over(&self, by: usize) -> Size {
        Size::new(self.scaled_terms(1), self.divisor.saturating_mul(by as i64))
    }

    /// The same with `each(position)` in place of each count.
    pub fn with(&self, each: impl Fn(usize) -> Size) -> Size {
        let term = |(counts, &k): (&Vec<usize>, _)| {
            counts.iter().fold(Size::number(k), |product, &count| product.times(&each(count)))
        };
        let sum = self.terms.iter().map(term).fold(Size::number(0), |sum, term| sum.plus(&term));
        sum.over(self.divisor as usize)
    }

    /// Its value for these counts, rounded down.
    pub fn signed_at(&self, count: impl Fn(usize) -> usize) -> i64 {
        let term = |(counts, &k): (&Vec<usize>, &i64)| {
            counts.iter().fold(k, |product, &at| product.saturating_mul(count(at) as i64))
        };
        self.terms.iter().map(term).fold(0, i64::saturating_add).div_euclid(self.divisor)
    }

    /// The same, or 0 if that is negative.
    pub fn at(&self, count: impl Fn(usize) -> usize) -> usize {
        self.signed_at(count).max(0) as usize
    }

    /// The positions of the counts that it depends on, some perhaps more than once.
    pub fn counts(&self) -> impl Iterator<Item = usize> {
        self.terms.keys().flatten().copied()
    }

    /// Whether it depends on a count.
    pub fn is_counted(&self) -> bool {
        self.counts().next().is_some()
    }

    /// Whether it is greatest at the capacities, as the size of an axis must be.
    pub fn grows(&self) -> bool {
        self.terms.iter().all(|(counts, &k)| k > 0 || counts.is_empty())
    }

    /// Whether some counts might make it negative.
    pub fn may_be_negative(&self) -> bool {
        self.terms.values().any(|&k| k < 0)
    }

    /// Each product of counts, with its coefficient.
    pub fn terms(&self) -> impl Iterator<Item = (&[usize], i64)> {
        self.terms.iter().map(|(counts, &k)| (&counts[..], k))
    }

    /// What the sum of the terms is divided by.
    pub fn divisor(&self) -> usize {
        self.divisor as usize
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |(counts, &k): (&Vec<usize>, &i64)| {
            let coefficient = (k != 1 || counts.is_empty()).then(|| k.to_string());
            join(coefficient.into_iter().chain(counts.iter().map(|at| format!("n{at}"))), "*")
        };
        let sum = join(self.terms.iter().rev().map(term), "+").replace("+-", "-");
        match self.divisor {
            _ if sum.is_empty() => write!(f, "0"),
            1 => write!(f, "{sum}"),
            divisor => write!(f, "({sum})/{divisor}"),
        }
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Size> {
        let factor = |text: &str| match text.strip_prefix('n') {
            Some(position) => position.parse().ok().map(Size::count),
            None => text.parse().ok().map(Size::number),
        };
        let term = |text: &str| text.split('*').map(factor).collect::<Option<Vec<_>>>();
        let parse = || {
            let (sum, divisor) = text.split_once('/').unwrap_or((text, "1"));
            let sum = sum.trim_matches(['(', ')']).replace('-', "+-");
            let mut terms = sum.trim_start_matches('+').split('+').map(term);
            let sum = terms.try_fold(Size::number(0), |sum, x| Some(sum.plus(&Size::product(&x?))));
            Some(sum?.over(divisor.parse::<u32>().ok().filter(|&by| by > 0)? as usize))
        };
        parse().ok_or_else(|| invalid!("`{text}` is not a size, as `3*n0+5` is"))
    }
}

#[cfg(test)]
mod tests {
    use super::Size;

    #[test]
    fn equal_formulas_are_equal_and_read_back() {
        let (n, m) = (Size::count(0), Size::count(1));
        let size = n.minus(&1.into()).times(&m.plus(&2.into())).times(&6.into()).over(4);
        assert_eq!(size.to_string(), "(-3*n1+3*n0*n1+6*n0-6)/2");
        assert_eq!(size.to_string().parse::<Size>().unwrap(), size);
        assert_eq!(size.at(|count| [5, 7][count]), 4 * 9 * 6 / 4);
        assert_eq!(size.with(|count| [n.clone(), 2.into()][count].clone()).to_string(), "6*n0-6");
        assert_eq!(n.times(&4.into()).over(4), n);
    }
}
