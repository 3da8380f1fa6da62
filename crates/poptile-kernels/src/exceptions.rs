//! What happens when a result is not finite: the chip's control bits, its traps, and the count of
//! overflows.
//!
//! Kernels test their results in bulk, and come here only for those that are infinite or NaN. Such
//! a result raises an exception if it arose in the op, and none if an operand brought it.

use std::fmt;
use std::str::FromStr;

use poptile_graph::{DType, Error, Location, Result, f16, invalid};
use serde::{Deserialize, Serialize};

use crate::lane::Lane;

/// What an `f16` result becomes if it is too large although its operands were finite.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Overflow {
    /// ±65504, as on the chip.
    #[default]
    Saturate,
    /// NaN, as on the chip with its bit for that set.
    Nan,
    /// ±∞, as in IEEE 754 and PyTorch.
    Ieee,
}

impl Overflow {
    /// The value for a result that IEEE 754 rounds to `infinity`.
    pub(crate) fn replace(self, infinity: f64) -> f64 {
        match self {
            Overflow::Saturate => infinity.clamp(f16::MIN.into(), f16::MAX.into()),
            Overflow::Nan => f64::NAN,
            Overflow::Ieee => infinity,
        }
    }
}

impl FromStr for Overflow {
    type Err = Error;

    fn from_str(name: &str) -> Result<Overflow> {
        match name {
            "saturate" => Ok(Overflow::Saturate),
            "nan" => Ok(Overflow::Nan),
            "ieee" => Ok(Overflow::Ieee),
            _ => Err(invalid!("unknown overflow `{name}`; the choices are saturate, nan and ieee")),
        }
    }
}

/// The floating-point control bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FloatControl {
    /// For `f16` alone; other floats overflow to infinity.
    pub overflow: Overflow,
    /// Whether an invalid operation, a division by zero and an overflow are errors.
    pub traps: bool,
}

/// The control bits, and the overflows under them so far.
#[derive(Clone, Debug, Default)]
pub struct FloatState {
    /// How kernels behave.
    pub control: FloatControl,
    /// How many `f16` results of each op have overflowed, in the order that they first did.
    pub overflows: Vec<(Location, u64)>,
}

impl FloatState {
    /// With nothing counted.
    pub fn new(control: FloatControl) -> FloatState {
        FloatState { control, overflows: Vec::new() }
    }

    /// Takes the counts from all the threads that ran one kernel, for the op at `location`.
    pub fn absorb<'a>(
        &mut self,
        units: impl IntoIterator<Item = &'a mut FloatUnit>,
        location: &Location,
    ) {
        let mut counts: Vec<_> = units.into_iter().flat_map(|unit| unit.counts.drain(..)).collect();
        counts.sort_by_key(|count| count.position);
        for Count { location: recorded, overflows, .. } in counts {
            let location = recorded.as_ref().unwrap_or(location);
            match self.overflows.iter_mut().find(|(known, _)| known == location) {
                Some((_, total)) => *total += overflows,
                None => self.overflows.push((location.clone(), overflows)),
            }
        }
    }
}

/// One thread's view of the control bits, and what it has counted in the current kernel.
#[derive(Default)]
pub struct FloatUnit {
    /// How kernels behave.
    pub control: FloatControl,
    /// The tile that a trap names.
    pub tile: Option<usize>,
    /// Which of the kernels of a fused vertex is running.
    pub stage: usize,
    counts: Vec<Count>,
}

struct Count {
    /// The stage and the instruction.
    position: (usize, usize),
    /// That of an instruction of a map. Other kernels belong to one op.
    location: Option<Location>,
    overflows: u64,
}

/// The exceptions of IEEE 754 that the chip can trap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exception {
    Invalid,
    DivisionByZero,
    Overflow,
}

impl FloatUnit {
    /// Whether results of `dtype` that are not finite need a closer look.
    pub(crate) fn watches(&self, dtype: DType) -> bool {
        dtype == DType::F16 || (self.control.traps && dtype.is_float())
    }

    pub(crate) fn count_overflow(&mut self, instruction: usize, location: Option<&Location>) {
        let position = (self.stage, instruction);
        match self.counts.iter_mut().find(|count| count.position == position) {
            Some(count) => count.overflows += 1,
            None => {
                self.counts.push(Count { position, location: location.cloned(), overflows: 1 });
            }
        }
    }

    /// The error for a trap in `what`, whose result is of `dtype`.
    pub(crate) fn trap(&self, kind: Exception, dtype: DType, what: impl fmt::Display) -> Error {
        let kind = match kind {
            Exception::Invalid => "invalid operation",
            Exception::DivisionByZero => "division by zero",
            Exception::Overflow => "overflow",
        };
        let tile = self.tile.map(|tile| format!(" on tile {tile}")).unwrap_or_default();
        Error::runtime(format!("floating-point exception{tile}: {kind} in {dtype}, in {what}"))
    }

    /// Applies the control bits to sums or products that are about to be rounded to `dtype`.
    /// `terms` gives what went into the result at a position.
    pub(crate) fn settle<L: Lane>(
        &mut self,
        name: &str,
        dtype: DType,
        results: &mut [L],
        terms: &dyn Fn(usize) -> Terms,
    ) -> Result<()> {
        if !self.watches(dtype) || are_in_range(dtype, results) {
            return Ok(());
        }
        for (position, result) in results.iter_mut().enumerate() {
            if are_in_range(dtype, &[*result]) {
                continue;
            }
            let (value, terms) = (result.cast::<f64>(), terms(position));
            let kind = match (terms.least.is_finite() && terms.greatest.is_finite(), value) {
                _ if terms.has_nan => continue,
                (true, _) => Exception::Overflow,
                (false, value) if value.is_nan() => Exception::Invalid,
                (false, _) => continue,
            };
            if self.control.traps {
                let [least, greatest] = [terms.least, terms.greatest].map(|x| number(x, dtype));
                let what = format!("{name} of operands from {least} to {greatest}");
                return Err(self.trap(kind, dtype, what));
            }
            if kind == Exception::Overflow {
                *result = L::from_f64(self.control.overflow.replace(value * f64::INFINITY));
                self.count_overflow(0, None);
            }
        }
        Ok(())
    }
}

/// Whether all of `lanes` round to finite numbers of `dtype`.
pub(crate) fn are_in_range<L: Lane>(dtype: DType, lanes: &[L]) -> bool {
    // Halfway from the greatest number to the next power of two.
    let limit = match dtype.float_format() {
        Some(format) if dtype.bits() < 32 => format.greatest + format.ulp(format.greatest) / 2.0,
        _ => f64::INFINITY,
    };
    let (low, high) = (L::from_f64(-limit), L::from_f64(limit));
    lanes.iter().fold(true, |all, &lane| all & (low < lane) & (lane < high))
}

/// A number of `dtype`, as messages give it.
pub(crate) fn number(value: f64, dtype: DType) -> String {
    if dtype == DType::F64 { format!("{value:?}") } else { format!("{:?}", value as f32) }
}

/// What is known of the operands of one sum or product.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    least: f64,
    greatest: f64,
    has_nan: bool,
}

impl Terms {
    pub const NONE: Terms =
        Terms { least: f64::INFINITY, greatest: f64::NEG_INFINITY, has_nan: false };

    /// With more operands. A NaN explains any result, so none is read after one.
    pub fn with(mut self, values: impl IntoIterator<Item = f64>) -> Terms {
        for value in values {
            if value.is_nan() {
                return Terms { has_nan: true, ..self };
            }
            (self.least, self.greatest) = (self.least.min(value), self.greatest.max(value));
        }
        self
    }
}

/// The float at a position of `bytes`.
pub(crate) fn element(dtype: DType, bytes: &[u8], at: usize) -> f64 {
    if dtype == DType::F64 {
        return bytemuck::cast_slice(bytes)[at];
    }
    let mut lane = [0.0];
    f32::load(dtype, bytes, at, 0, &mut lane);
    lane[0].into()
}
