//! Comparing, sorting and slicing values, which must be known at compile time.

use poptile_graph::{Result, ensure, unsupported};

use super::integer;
use crate::record::numbers::{self, is_true};
use crate::record::{Value, needed_sooner};

/// What a string has in place of a value that is not known at compile time. It serves for a message.
pub(super) const GAP: &str = "<value>";

/// `text`, if it has no gap.
pub(super) fn ensure_known(text: &str) -> Result<&str> {
    if text.contains(GAP) { Err(needed_sooner()) } else { Ok(text) }
}

/// Python's `==`.
pub(super) fn are_equal(a: &Value, b: &Value) -> Result<bool> {
    let all = |a: Vec<&Value>, b: Vec<&Value>| {
        a.iter()
            .zip(&b)
            .try_fold(a.len() == b.len(), |so_far, (a, b)| Ok(so_far && are_equal(a, b)?))
    };
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => {
            Ok(numbers::apply("eq", &[*a, *b]).transpose()?.is_some_and(is_true))
        }
        (Value::String(a), Value::String(b)) => Ok(ensure_known(a)? == ensure_known(b)?),
        (Value::None, other) | (other, Value::None) => Ok(matches!(other, Value::None)),
        (Value::List(a), Value::List(b)) => all(a.iter().collect(), b.iter().collect()),
        (Value::Dict(a), Value::Dict(b)) => {
            a.iter().try_fold(a.len() == b.len(), |so_far, (key, a)| {
                let other = b.iter().find(|(own, _)| own == key).filter(|_| so_far);
                other.map_or(Ok(false), |(_, b)| are_equal(a, b))
            })
        }
        (Value::Computed(_), _) | (_, Value::Computed(_)) => Err(needed_sooner()),
        _ => Err(unsupported!(
            "only numbers and strings can be compared within containers, or be keys; compare tensors with torch.equal"
        )),
    }
}

pub(super) fn sort(items: &mut [Value]) -> Result<()> {
    for item in items.iter() {
        are_equal(item, item)?;
        ensure!(
            matches!(item, Value::Number(_) | Value::String(_)),
            "only numbers and strings can be sorted"
        );
    }
    let key = |item: &Value| match item {
        Value::Number(number) => (number.to_f64(), number.to_i64(), String::new()),
        other => (0.0, 0, other.key().unwrap_or_default()),
    };
    items.sort_by(|a, b| {
        let (a, b) = (key(a), key(b));
        a.0.total_cmp(&b.0).then((a.1, a.2).cmp(&(b.1, b.2)))
    });
    Ok(())
}

/// `items[start:end:step]`, where any of the three may be `None` or left out.
pub(super) fn slice<T: Clone>(items: &[T], bounds: &[Value]) -> Result<Vec<T>> {
    let bound =
        |at: usize| bounds.get(at).filter(|x| !matches!(x, Value::None)).map(integer).transpose();
    let step = bound(2)?.unwrap_or(1);
    ensure!(step != 0, "a slice has the step 0");
    let (length, shift) = (items.len(), -i64::from(step < 0));
    let [lowest, highest] = [shift, length as i64 + shift];
    let [start, end] =
        [bound(0)?, bound(1)?].map(|index| index.map(|index| clamped(index, length, shift)));
    let step_size = usize::try_from(step.unsigned_abs()).unwrap_or(usize::MAX);
    let positions: Vec<_> = match step > 0 {
        true => (start.unwrap_or(lowest)..end.unwrap_or(highest)).step_by(step_size).collect(),
        false => (end.unwrap_or(lowest) + 1..=start.unwrap_or(highest))
            .rev()
            .step_by(step_size)
            .collect(),
    };
    Ok(positions.into_iter().map(|position| items[position as usize].clone()).collect())
}

/// An index counted from the start, and brought within `shift..=length + shift`.
pub(super) fn clamped(index: i64, length: usize, shift: i64) -> i64 {
    let length = length as i64;
    (if index < 0 { index + length } else { index }).clamp(shift, length + shift)
}
