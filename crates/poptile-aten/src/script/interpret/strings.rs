//! TorchScript's functions of strings. Models use them for modes, keys and messages.

use poptile_graph::{Result, Scalar, invalid};

use super::Interpreter;
use super::known::{GAP, ensure_known, slice};
use crate::record::Value;
use crate::script::heap::Cell;

impl Interpreter<'_, '_> {
    /// Python's `str`.
    pub(super) fn text(&mut self, value: &Value) -> Result<String> {
        self.by_value(value).map(|value| text(&value))
    }

    /// The result of `name`, if it is a function of the string that comes first.
    pub(super) fn on_string(&mut self, name: &str, arguments: &[Value]) -> Result<Option<Value>> {
        let string = |text: &str| Value::String(text.to_owned());
        let (this, rest) = match (name, arguments) {
            ("str", [value]) => return Ok(Some(Value::String(self.text(value)?))),
            ("add", [Value::String(a), Value::String(b)]) => {
                return Ok(Some(string(&[&**a, b].concat())));
            }
            ("format", [Value::String(template), values @ ..]) => {
                let mut pieces = template.split("{}");
                let mut whole = pieces.next().unwrap_or_default().to_owned();
                for (piece, value) in pieces.zip(values) {
                    whole.extend([&self.text(value)?, piece]);
                }
                return Ok(Some(Value::String(whole)));
            }
            ("join", [Value::String(separator), list]) => {
                let items = self.items(list)?.unwrap_or_default();
                self.spend(items.len().saturating_mul(separator.len()))?;
                let texts = items.iter().map(|item| self.text(item)).collect::<Result<Vec<_>>>()?;
                return Ok(Some(Value::String(texts.join(separator))));
            }
            ("RaiseException" | "warn" | "print" | "Print", _) => return Ok(None),
            (_, [Value::String(this), rest @ ..]) => (ensure_known(this)?, rest),
            _ => return Ok(None),
        };
        let unreadable = || invalid!("`{this}` is not a number");
        Ok(Some(match (name, rest) {
            // All tensors are taken to be on one device, which is its name.
            ("device", _) => string("cpu"),
            ("type", []) => string(this),
            ("index", []) => Value::None,
            ("len", []) => this.chars().count().into(),
            ("lower", []) => string(&this.to_lowercase()),
            ("upper", []) => string(&this.to_uppercase()),
            ("strip", []) => string(this.trim()),
            ("Int", []) => {
                Value::Number(Scalar::Int(this.trim().parse().map_err(|_| unreadable())?))
            }
            ("Float", []) => {
                Value::Number(Scalar::Float(this.trim().parse().map_err(|_| unreadable())?))
            }
            ("slice", bounds) => {
                Value::String(slice(&Vec::from_iter(this.chars()), bounds)?.into_iter().collect())
            }
            ("eq" | "ne", [Value::String(other)]) => {
                ((this == ensure_known(other)?) == (name == "eq")).into()
            }
            ("startswith", [Value::String(part)]) => this.starts_with(ensure_known(part)?).into(),
            ("endswith", [Value::String(part)]) => this.ends_with(ensure_known(part)?).into(),
            ("__contains__", [Value::String(part)]) => this.contains(ensure_known(part)?).into(),
            ("find", [Value::String(part)]) => {
                Value::Number(this.find(ensure_known(part)?).map_or(-1, |at| at as i64).into())
            }
            ("split", []) => self.add(Cell::List(this.split_whitespace().map(string).collect()))?,
            ("split", [Value::String(separator)]) if !separator.is_empty() => {
                self.add(Cell::List(this.split(ensure_known(separator)?).map(string).collect()))?
            }
            _ => return Ok(None),
        }))
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::None => "None".to_owned(),
        Value::String(text) => text.clone(),
        Value::Number(Scalar::Bool(flag)) => if *flag { "True" } else { "False" }.to_owned(),
        Value::Number(Scalar::Int(number)) => number.to_string(),
        Value::Number(Scalar::Float(number)) => real_text(*number),
        Value::List(items) => format!("[{}]", Vec::from_iter(items.iter().map(text)).join(", ")),
        _ => GAP.to_owned(),
    }
}

/// TorchScript writes 2.0 as `2.`, and other floats as C's `%.17g` does.
fn real_text(number: f64) -> String {
    if number.fract() == 0.0 && number.abs() < 2f64.powi(63) {
        return format!("{}.", number as i64);
    }
    let scientific = format!("{number:.16e}");
    let Some((digits, Ok(exponent))) =
        scientific.split_once('e').map(|(a, b)| (a, b.parse::<i32>()))
    else {
        return scientific.to_lowercase();
    };
    let trimmed = |text: &str| match text.contains('.') {
        true => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => text.to_owned(),
    };
    match exponent {
        -4..17 => trimmed(&format!("{number:.*}", (16 - exponent) as usize)),
        _ => format!("{}e{exponent:+03}", trimmed(digits)),
    }
}
