//! Gradients that a value has in some runs only.
//!
//! In PyTorch a gradient of zeros differs from `None`, for which the optimizer skips the parameter.
//! After a branch the data decides which of the two it is, so each gradient may have a flag.

use poptile_graph::{DType, Result, ValueId};
use poptile_ir::{BinaryOp, Builder};

/// The gradient of a value.
#[derive(Clone, Copy)]
pub(crate) struct Gradient {
    /// It means nothing in a run without the gradient, and may then hold NaN.
    pub value: ValueId,
    /// A `bool` scalar that says whether this run has the gradient. Nothing if every run does.
    pub flag: Option<ValueId>,
}

impl Gradient {
    /// A gradient that every run has.
    pub fn certain(value: ValueId) -> Gradient {
        Gradient { value, flag: None }
    }

    pub fn is_certain(&self) -> bool {
        self.flag.is_none()
    }

    /// The value, with zeros in a run without the gradient.
    pub fn or_zeros(self, b: &mut Builder) -> Result<ValueId> {
        self.under(b, None)
    }

    /// The same, for a result that matters only if `flag` is true.
    pub fn under(self, b: &mut Builder, flag: Option<ValueId>) -> Result<ValueId> {
        let Some(is_present) = self.flag.filter(|_| self.flag != flag) else {
            return Ok(self.value);
        };
        let zero = b.scalar(0, b.dtype(self.value))?;
        b.select(is_present, self.value, zero)
    }

    /// The sum of two gradients of one value.
    pub fn plus(self, b: &mut Builder, other: Gradient) -> Result<Gradient> {
        let flag = any_flag(b, &[self, other])?;
        let (first, second) = (self.under(b, flag)?, other.under(b, flag)?);
        Ok(Gradient { value: b.add(first, second)?, flag })
    }
}

/// The flag that is true if the run has any of some gradients, of which there is at least one.
pub(crate) fn any_flag(b: &mut Builder, gradients: &[Gradient]) -> Result<Option<ValueId>> {
    let flags: Option<Vec<_>> = gradients.iter().map(|gradient| gradient.flag).collect();
    let Some([first, rest @ ..]) = flags.as_deref() else { return Ok(None) };
    let mut others = rest.iter().filter(|&flag| flag != first);
    others.try_fold(*first, |any, &flag| b.binary(BinaryOp::Or, any, flag)).map(Some)
}

/// Whether the run has `gradient`, as a value even where that is known now.
pub(super) fn flag_of(b: &mut Builder, gradient: Option<Gradient>) -> Result<ValueId> {
    let flag = gradient.and_then(|gradient| gradient.flag);
    flag.map_or_else(|| b.scalar(gradient.is_some(), DType::Bool), Ok)
}

/// The values of some gradients, and their flags, to pass into a region.
pub(super) fn unzipped(gradients: &[Option<Gradient>]) -> (Vec<ValueId>, Vec<ValueId>) {
    let present = || gradients.iter().flatten();
    (present().map(|g| g.value).collect(), present().filter_map(|g| g.flag).collect())
}

/// The inverse: gradients of the form of `like`.
pub(super) fn zipped(
    like: &[Option<Gradient>],
    values: &[ValueId],
    flags: &[ValueId],
) -> Vec<Option<Gradient>> {
    let (mut values, mut flags) = (values.iter().copied(), flags.iter().copied());
    let next = |like: &Option<Gradient>| {
        let flag = like.as_ref()?.flag.and_then(|_| flags.next());
        Some(Gradient { value: values.next()?, flag })
    };
    like.iter().map(next).collect()
}
