//! How far one tensor is from another.

use poptile_graph::{DType, FloatFormat, Tensor};

/// Beyond this, a number is a mask such as `finfo(float32).min`, for which the greatest of a
/// narrower dtype, or an infinity, stands as well.
const MASK: f64 = 1e38;

/// What has been seen of one value, over all rounds of the loops around it.
#[derive(Clone, Default)]
pub(super) struct Measure {
    /// Nothing for integers and truth values.
    format: Option<FloatFormat>,
    elements: u64,
    unequal: u64,
    greatest_difference: f64,
    greatest_found: f64,
    pub worst_ulps: f64,
    /// Of the finite exact values.
    pub range: Option<[f64; 2]>,
    pub overflows: u64,
    pub underflows: u64,
}

impl Measure {
    pub fn new(dtype: DType) -> Measure {
        Measure { format: dtype.part().float_format(), ..Measure::default() }
    }

    pub fn with(mut self, found: &Tensor, exact: &Tensor) -> Measure {
        self.add(found, exact);
        self
    }

    pub fn add(&mut self, found: &Tensor, exact: &Tensor) {
        for (found, exact) in found.scalars().zip(exact.scalars()) {
            self.elements += 1;
            let (is_same, found, exact) = (found == exact, found.to_f64(), exact.to_f64());
            match self.format {
                Some(format) => self.add_float(format, found, exact),
                None => {
                    // Beyond 2^53, different integers may be one `f64`.
                    let is_same = is_same || (found == exact && exact.abs() < 9e15);
                    self.unequal += u64::from(!is_same);
                    self.widen_range(exact);
                }
            }
        }
    }

    fn add_float(&mut self, format: FloatFormat, found: f64, exact: f64) {
        let is_mask = exact.abs() > MASK
            && format.greatest < MASK
            && found * exact.signum() >= format.greatest;
        if is_mask || (!exact.is_finite() && (found == exact || found.is_nan() && exact.is_nan())) {
            return;
        }
        if exact.is_finite() {
            self.widen_range(exact);
            let excess = exact.abs() - format.greatest;
            self.overflows += u64::from(excess >= format.ulp(format.greatest) / 2.0);
            self.underflows += u64::from(exact != 0.0 && 2.0 * exact.abs() <= format.ulp(0.0));
        }
        if exact.is_finite() && found.is_finite() {
            let difference = (found - exact).abs();
            self.greatest_difference = self.greatest_difference.max(difference);
            self.greatest_found = self.greatest_found.max(found.abs());
            self.worst_ulps = self.worst_ulps.max(difference / format.ulp(exact));
        } else {
            (self.greatest_difference, self.worst_ulps) = (f64::INFINITY, f64::INFINITY);
        }
    }

    fn widen_range(&mut self, value: f64) {
        let [least, greatest] = self.range.unwrap_or([value; 2]);
        self.range = Some([least.min(value), greatest.max(value)]);
    }

    fn scale(&self) -> f64 {
        self.range.iter().flatten().fold(self.greatest_found, |scale, end| scale.max(end.abs()))
    }

    /// The greatest difference over the greatest magnitude, so that an element which cancels to
    /// nearly 0 weighs no more than any other. For integers, the share that differ.
    pub fn error(&self) -> f64 {
        match self.format {
            None => self.unequal as f64 / self.elements.max(1) as f64,
            Some(_) if self.greatest_difference == 0.0 => 0.0,
            Some(_) => self.greatest_difference / self.scale(),
        }
    }

    /// The greatest difference, in steps of the dtype at the greatest magnitude.
    pub fn ulps(&self) -> f64 {
        self.format.map_or(0.0, |format| self.greatest_difference / format.ulp(self.scale()))
    }
}
