//! What an ONNX file makes of the options that change results.

use std::borrow::Cow;

use poptile_graph::{DType, Result, Weights, ensure, invalid};
use poptile_ir::{Graph, Overflow, Partials};
use poptile_passes::run_in_half;

use crate::settings::Settings;
use crate::stages::Stages;

impl Stages {
    /// The `ir` stage in the precision of `settings`. Those that ONNX cannot express are refused.
    pub fn export_onnx(&self, weights: &Weights, settings: &Settings) -> Result<Vec<u8>> {
        let graph = match settings.precision {
            None | Some(DType::F32) => self.ir()?,
            Some(DType::F16) => Cow::Owned(run_in_half(&*self.ir()?, &settings.keep_f32)?),
            Some(other) => {
                poptile_passes::check_precision(other)?;
                return Err(invalid!("products in {other} cannot be exported to ONNX"));
            }
        };
        let has_half = has_half(&graph);
        for (is_set, what) in [
            (settings.training.is_some(), "training"),
            (settings.floats.traps, "floating-point exceptions"),
            (has_half && settings.stochastic_rounding, "stochastic rounding"),
            (has_half && settings.partials == Partials::F16, "partial sums in f16"),
            (has_half && settings.floats.overflow == Overflow::Nan, "overflow to NaN"),
        ] {
            ensure!(!is_set, "{what} cannot be exported to ONNX");
        }
        poptile_onnx::export(&graph, weights)
    }
}

/// Whether any op gives an `f16` result.
fn has_half(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| {
        node.results.iter().any(|&result| graph.ty(result).dtype == DType::F16)
            || node.regions.iter().any(has_half)
    })
}
