//! What a check gives.

use std::fmt;

use poptile_graph::Location;
use serde::Serialize;

/// How many of the worst layers and gradients the table lists.
const LISTED: usize = 5;

/// How far a call on the tiles is from the same in `f64`. It serializes to what
/// `poptile check --json` prints, and displays as a table.
///
/// An *error* is a tensor's greatest difference over its greatest magnitude, or infinity if only one
/// side of an element is finite. For integers and truth values it is the share that differ.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// Whether every output is within the tolerance.
    pub passed: bool,
    /// The greatest error that an output may have.
    pub tolerance: f64,
    /// The model's outputs, in order.
    pub outputs: Vec<OutputCheck>,
    /// The position in `ops` of the first whose error jumps.
    pub first_jump: Option<usize>,
    /// Each result of an `ir` op that computes, in order.
    pub ops: Vec<OpCheck>,
    /// The ops whose results the tiles have no room to store.
    pub unobserved: Vec<String>,
    /// In training, the gradient of each parameter. All of them together are the last of `outputs`.
    pub gradients: Vec<OutputCheck>,
    /// The ops whose products take 8-bit floats, from the one that loses most.
    pub losses: Vec<LayerLoss>,
    /// What to keep in a wider float.
    pub advice: Advice,
}

/// Names to add to the options. Each is the path of a module or, outside any, the name of an op.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// For [`Options::keep_f16`](crate::Options::keep_f16): the layers that lose far more in 8 bits
    /// than rounding usually costs. If the check fails, further ones are added until a run passes.
    pub keep_f16: Vec<String>,
    /// For [`Options::keep_f32`](crate::Options::keep_f32): those in which the precision makes the
    /// error jump, if the check fails.
    pub keep_f32: Vec<String>,
}

/// What one op loses in 8 bits, when its operands are exact.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LayerLoss {
    /// The op's name in the `ir` stage.
    pub op: String,
    /// Its module path.
    pub scope: String,
    /// The norm of the result's error, over that of the result.
    pub loss: f64,
}

/// The accuracy of one output.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OutputCheck {
    /// The output's name.
    pub name: String,
    /// Against `f64`.
    pub error: f64,
    /// Against the caller's own value, if one was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expected_error: Option<f64>,
}

/// The accuracy of one op's result, with all the error that it inherits.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OpCheck {
    /// The op's name in the `ir` stage.
    pub op: String,
    /// Its module path.
    pub scope: String,
    /// Its file and line, if they are known.
    pub source: Option<String>,
    /// The dtype that it rounds to.
    pub dtype: String,
    /// Against `f64`.
    pub error: f64,
    /// The greatest difference, in ULPs of the dtype at the tensor's greatest magnitude.
    pub ulps: f64,
    /// The greatest difference in ULPs at the element itself. It is large where one cancels.
    pub worst_ulps: f64,
    /// The least and the greatest finite value in `f64`, if there is any.
    pub range: Option<[f64; 2]>,
    /// How many values in `f64` are finite, but too large for the dtype.
    pub overflows: u64,
    /// How many values in `f64` are not 0, but round to it.
    pub underflows: u64,
    /// Whether the error is far above that of all the ops that lead to it.
    pub jumps: bool,
}

impl OpCheck {
    fn location(&self) -> Location {
        Location::new(&self.scope, self.source.as_deref().unwrap_or("")).within(&self.op)
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ulps = |n: f64| if n < 1e5 { format!("{n:.1}") } else { format!("{n:.1e}") };
        writeln!(
            f,
            "  dtype    error     ULPs    worst      least   greatest  overflow underflow  op"
        )?;
        for op in &self.ops {
            let [least, greatest] = op.range.unwrap_or([f64::NAN; 2]);
            writeln!(
                f,
                "{} {:5} {:8.1e} {:>8} {:>8} {least:10.2e} {greatest:10.2e} {:9} {:9}  {}",
                if op.jumps { '>' } else { ' ' },
                op.dtype,
                op.error,
                ulps(op.ulps),
                ulps(op.worst_ulps),
                op.overflows,
                op.underflows,
                op.location(),
            )?;
        }
        writeln!(f)?;
        for op in &self.unobserved {
            writeln!(f, "unseen   {op}: the tiles have no room for its result")?;
        }
        if let Some(op) = self.ops.iter().find(|op| op.overflows > 0) {
            writeln!(f, "overflow first in {}: {} values", op.location(), op.overflows)?;
        }
        match self.first_jump.and_then(|position| self.ops.get(position)) {
            Some(op) => writeln!(f, "jump     first in {}: error {:.1e}", op.location(), op.error),
            None => writeln!(f, "jump     none"),
        }?;
        for LayerLoss { op, scope, loss } in self.losses.iter().take(LISTED) {
            writeln!(f, "loses    {loss:.1e} in 8 bits: {}", Location::new(scope, "").within(op))?;
        }
        let mut gradients = Vec::from_iter(&self.gradients);
        gradients.sort_by(|a, b| b.error.total_cmp(&a.error));
        for OutputCheck { name, error, .. } in gradients.into_iter().take(LISTED) {
            writeln!(f, "gradient {}: error {error:.1e} against f64", name.escape_debug())?;
        }
        write!(f, "{}", self.advice)?;
        for OutputCheck { name, error, expected_error } in &self.outputs {
            let expected =
                expected_error.map(|error| format!(", {error:.1e} against the expected"));
            let (name, expected) = (name.escape_debug(), expected.unwrap_or_default());
            writeln!(f, "output   {name}: error {error:.1e} against f64{expected}")?;
        }
        let verdict = if self.passed { "passed   within" } else { "failed   beyond" };
        write!(f, "{verdict} the tolerance of {:e}", self.tolerance)
    }
}

/// A line for Python's `setComputeType`, and one for the command.
impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (bits, names) in [(16, &self.keep_f16), (32, &self.keep_f32)] {
            if names.is_empty() {
                continue;
            }
            // A list of strings in JSON is one in Python too.
            let list = serde_json::to_string(names).map_err(|_| fmt::Error)?;
            writeln!(f, "advice   keep_float{bits}={list}")?;
            write!(f, "      or")?;
            for name in names {
                write!(f, " --keep-f{bits}='{}'", name.replace('\'', r"'\''"))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
