//! TorchScript's arithmetic, where it differs from Python's or goes by other names.

use poptile_graph::{Location, Result, Scalar, unsupported};

use super::Interpreter;
use crate::record::Value;

impl Interpreter<'_, '_> {
    /// The result of `name`, if it is such a function of numbers.
    pub(super) fn on_numbers(
        &mut self,
        name: &str,
        arguments: &[Value],
        at: &Location,
    ) -> Result<Option<Value>> {
        if !arguments.iter().all(|x| matches!(x, Value::Number(_) | Value::Computed(_))) {
            return Ok(None);
        }
        let is_real = arguments
            .iter()
            .any(|x| self.recorder.number_dtype(x).is_some_and(|dtype| dtype.is_float()));
        let mut apply = |op: &str, operands: &[&Value]| {
            self.recorder.apply(&format!("aten.{op}"), operands.iter().copied().cloned(), at)
        };
        Ok(Some(match (name, arguments) {
            ("__is__", [a, b]) => apply("eq", &[a, b])?,
            ("__isnot__", [a, b]) => apply("ne", &[a, b])?,
            ("__derive_index", [round, start, step]) => {
                let distance = apply("mul", &[round, step])?;
                apply("add", &[start, &distance])?
            }
            ("__range_length", [start, end, step]) => {
                let back = apply("sub", &[start, end])?;
                let back = apply("floordiv", &[&back, step])?;
                let length = apply("neg", &[&back])?;
                apply("sym_max", &[&length, &0_usize.into()])?
            }
            // Beside NaN these give the second operand, where Python's give the first.
            ("max", [a, b]) => apply("sym_max", &[b, a])?,
            ("min", [a, b]) => apply("sym_min", &[b, a])?,
            ("floordiv", [a, b]) if is_real => {
                apply("div", &[a, b]).and_then(|x| apply("real_floor", &[&x]))?
            }
            ("divmod", [a, b]) => {
                let rest = apply("remainder", &[a, b])?;
                let multiple = apply("sub", &[a, &rest])?;
                Value::List(vec![
                    apply(if is_real { "div" } else { "floordiv" }, &[&multiple, b])?,
                    rest,
                ])
            }
            ("log", [a, base]) => {
                let logs = [apply("log", &[a])?, apply("log", &[base])?];
                apply("div", &[&logs[0], &logs[1]])?
            }
            ("ldexp", [a, power]) => apply("pow", &[&Value::Number(2.0.into()), power])
                .and_then(|x| apply("mul", &[a, &x]))?,
            // Both give floats.
            ("pow", [a, b]) => apply("Float", &[a]).and_then(|base| apply("pow", &[&base, b]))?,
            ("round", [a]) => apply("real_round", &[a])?,
            ("round", [Value::Number(number), Value::Number(Scalar::Int(digits))]) => {
                let digits = usize::try_from(*digits).ok().filter(|&digits| digits < 400);
                let digits = digits.ok_or_else(|| {
                    unsupported!("round takes 0 to 399 digits; scale the number instead")
                })?;
                Value::Number(
                    format!("{:.digits$}", number.to_f64()).parse().unwrap_or(f64::NAN).into(),
                )
            }
            _ => return Ok(None),
        }))
    }
}
