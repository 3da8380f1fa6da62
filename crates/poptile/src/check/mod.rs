//! Finding where a model loses accuracy.

mod advice;
mod findings;
mod lockstep;
mod measure;

use poptile_graph::{
    DType, Error, Location, Result, Tensor, TensorView, ensure, invalid, unsupported,
};
use poptile_ir::counted::CountOutput;
use poptile_passes::Probe;

pub use self::findings::{Advice, Check, LayerLoss, OpCheck, OutputCheck};
use self::lockstep::{Call, Observed};
use self::measure::Measure;
use crate::boundary::real_weights;
use crate::trimming::trimmed;
use crate::{Executable, SessionOptions};

/// An error jumps if it is this many times what the op inherits, and what one rounding gives.
const JUMP: f64 = 16.0;
/// No smaller error is a jump. It is also the default tolerance without 16-bit floats.
const NEGLIGIBLE: f64 = 1e-4;

/// What [`Executable::check`] holds a model to. Setters chain.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CheckOptions {
    tolerance: Option<f64>,
    expected: Vec<Tensor>,
    session: SessionOptions,
}

impl CheckOptions {
    /// The default tolerance, no expected outputs, and the model's weights.
    pub fn new() -> CheckOptions {
        CheckOptions::default()
    }

    /// The greatest [error](Check) that an output may have. The default is 1e-4; or 32 ULPs of 1 in
    /// the coarsest 16-bit float that the model has, which is 1/32 for `f16`. With an 8-bit float it
    /// is 2 ULPs of that.
    pub fn tolerance(mut self, tolerance: f64) -> CheckOptions {
        self.tolerance = Some(tolerance);
        self
    }

    /// The caller's own values for the first outputs, in order and in any dtype.
    pub fn expect(mut self, outputs: impl IntoIterator<Item = Tensor>) -> CheckOptions {
        self.expected.extend(outputs);
        self
    }

    /// The mode, weights and host functions to run with.
    pub fn session(mut self, session: impl Into<SessionOptions>) -> CheckOptions {
        self.session = session.into();
        self
    }
}

impl Executable {
    /// Compares one call with the `ir` stage evaluated in `f64`, at the outputs and at each op.
    ///
    /// The outputs are this executable's. The ops' values come from a second compile, which sends
    /// each to the host. No session of the caller's is touched.
    pub fn check(&self, inputs: &[TensorView], options: &CheckOptions) -> Result<Check> {
        let (compiled, CheckOptions { tolerance, expected, session }) = (&self.0.parts, options);
        if self.0.has_batches() {
            return Err(unsupported!(
                "a check is of one batch; compile with one device iteration, one step of \
                 accumulation and one replica"
            ));
        }
        if self.0.system.has_synthetic_data {
            return Err(unsupported!("a check is of real inputs; compile without synthetic data"));
        }
        ensure!(tolerance.is_none_or(|most| most >= 0.0), "the tolerance must be 0 or more");
        let ir = &*compiled.stages.ir()?;
        let all = self.0.ports.with_counts.get(..ir.outputs().len());
        let all = all.ok_or_else(|| invalid!("the executable lacks outputs of its `ir`"))?;
        let counts = all.iter().filter_map(|port| CountOutput::named(&port.name));
        let counts: Vec<_> = counts.collect();
        let ports = &all[..all.len() - counts.len()];
        let (given, count) = (expected.len(), ports.len());
        ensure!(given <= count, "{given} outputs are expected, but the model has {count}");
        for (output, (port, ty)) in ports.iter().zip(expected.iter().map(Tensor::ty)).enumerate() {
            let fits = |axis| {
                ty.shape[axis] == port.ty.shape[axis]
                    || counts.contains(&CountOutput { output, axis })
            };
            let suits = ty.rank() == port.ty.rank()
                && (0..ty.rank()).all(fits)
                && ty.dtype.is_complex() == port.ty.dtype.is_complex();
            ensure!(suits, "the output `{}` is {}, but {ty} is expected", port.name, port.ty);
        }

        let found = self.session_with(session.clone())?.run(inputs)?;
        let mut weights = compiled.weights.values.clone();
        weights.extend(session.weights.iter().cloned());
        let inputs: Vec<_> = inputs.iter().map(TensorView::to_tensor).collect::<Result<_>>()?;
        let weights = real_weights(&weights)?;
        let call = Call { executable: self, ir, session, inputs: &inputs, weights };
        let observed = compiled.hosting.in_pool(|| call.observe(0..usize::MAX))?;

        let output = |(position, exact): (usize, &Tensor)| {
            let found = &found[position];
            // Rounding may decide whether an element is selected.
            let error = |other: &Tensor| match counts.is_empty() || other.shape() == found.shape() {
                true => Measure::new(found.dtype()).with(found, other).error(),
                false => f64::INFINITY,
            };
            let (name, expected_error) = (ports[position].name.clone(), expected.get(position));
            OutputCheck { name, error: error(exact), expected_error: expected_error.map(error) }
        };
        let exact = trimmed(observed.outputs.clone(), all)?;
        let mut outputs: Vec<_> = exact.iter().enumerate().map(output).collect();
        let gradients =
            Vec::from_iter(observed.gradients.chunks(1).map(|it| together(&it[0].0, it)));
        outputs.extend((!gradients.is_empty()).then(|| together("gradients", &observed.gradients)));
        let float8 = compiled.settings.precision.filter(|dtype| dtype.float8().is_some());
        let float8 = float8.filter(|_| observed.probes.iter().any(|probe| probe.has_8_bits));
        let dtypes = observed.probes.iter().map(|probe| probe.rounded_to);
        let dtypes = dtypes.chain(ports.iter().map(|port| port.ty.dtype)).chain(float8);
        let tolerance =
            tolerance.unwrap_or_else(|| dtypes.map(usual_error).fold(NEGLIGIBLE, f64::max));
        let passed = outputs.iter().all(|output| {
            output.error <= tolerance && output.expected_error.is_none_or(|e| e <= tolerance)
        });
        let epsilon = float8.and_then(DType::float_format).map_or(0.0, |format| format.epsilon);
        let (ops, unobserved) = judged_ops(&observed, epsilon);
        let first_jump = ops.iter().position(|op| op.jumps);
        let losses = layer_losses(&observed);
        let measured = observed.probes.iter().zip(&observed.measures).filter(|it| it.1.is_some());
        let narrowed = ops.iter().zip(measured).filter(|(_, (it, _))| it.rounded_to != it.ty.dtype);
        let jumps = Vec::from_iter(narrowed.map(|(op, _)| op).filter(|op| op.jumps));
        let mut advice = Advice::of_losses(&losses, epsilon);
        if !passed {
            let is_near = |(found, exact): (&Tensor, &Tensor)| {
                Measure::new(found.dtype()).with(found, exact).error() <= tolerance
            };
            advice = advice.after_failure(&losses, &jumps, |names| match call.with_f16(names) {
                Err(Error::DoesNotFit(_)) => Ok(false),
                found => Ok(found?.iter().zip(&observed.outputs).all(is_near)),
            })?;
        }
        Ok(Check {
            passed,
            tolerance,
            outputs,
            first_jump,
            ops,
            unobserved,
            gradients,
            losses,
            advice,
        })
    }
}

/// The default tolerance for a model that rounds to `dtype`.
fn usual_error(dtype: DType) -> f64 {
    let steps = if dtype.float8().is_some() { 2.0 } else { 32.0 };
    dtype.part().float_format().map_or(0.0, |format| steps * format.epsilon)
}

/// The error of some gradients, taken as one tensor.
fn together(name: &str, gradients: &[(String, [Tensor; 2])]) -> OutputCheck {
    let add = |measure: Measure, (_, [found, exact]): &(_, [Tensor; 2])| measure.with(found, exact);
    let error = gradients.iter().fold(Measure::new(DType::F32), add).error();
    OutputCheck { name: name.to_owned(), error, expected_error: None }
}

fn layer_losses(observed: &Observed) -> Vec<LayerLoss> {
    let layer = |(place, loss): &(Location, f64)| LayerLoss {
        op: place.op().unwrap_or_default().to_owned(),
        scope: place.scope().to_owned(),
        loss: if loss.is_nan() { f64::INFINITY } else { *loss },
    };
    let mut losses = Vec::from_iter(observed.losses.iter().map(layer));
    losses.sort_by(|a, b| b.loss.total_cmp(&a.loss));
    losses
}

/// The ops that were measured, and the places of those that could not be. Those in 8 bits round
/// their operands to steps of `epsilon`.
fn judged_ops(
    Observed { probes, measures, .. }: &Observed,
    epsilon: f64,
) -> (Vec<OpCheck>, Vec<String>) {
    let (mut ops, mut unobserved) = (Vec::new(), Vec::new());
    // For each probe, the greatest error at it or on any way to it.
    let mut reached: Vec<f64> = Vec::new();
    for (probe, measure) in probes.iter().zip(measures) {
        let inherited = probe.sources.iter().fold(0.0, |most, &source| reached[source].max(most));
        reached.push(measure.as_ref().map_or(inherited, |measure| measure.error().max(inherited)));
        match measure {
            Some(measure) if probe.has_8_bits => {
                ops.push(judged(probe, measure, inherited.max(epsilon / 4.0)));
            }
            Some(measure) => ops.push(judged(probe, measure, inherited)),
            None if probe.is_draw => {}
            None => unobserved.push(probe.location.to_string()),
        }
    }
    (ops, unobserved)
}

fn judged(
    Probe { location, rounded_to, .. }: &Probe,
    measure: &Measure,
    inherited: f64,
) -> OpCheck {
    // A few comparisons fall the other way at any precision, so integers get the slack of `f16`.
    let rounding =
        rounded_to.part().float_format().or(DType::F16.float_format()).map_or(0.0, |f| f.epsilon);
    OpCheck {
        op: location.op().unwrap_or_default().to_owned(),
        scope: location.scope().to_owned(),
        source: location.source().map(str::to_owned),
        dtype: rounded_to.to_string(),
        error: measure.error(),
        ulps: measure.ulps(),
        worst_ulps: measure.worst_ulps,
        range: measure.range,
        overflows: measure.overflows,
        underflows: measure.underflows,
        jumps: measure.error() > (JUMP * inherited.max(rounding)).max(NEGLIGIBLE),
    }
}
