//! What a sweep keeps of each review.

use std::fmt::Display;

use poptile_graph::{DType, InputKind};
use poptile_ir::Graph;
use serde::{Serialize, Serializer};

use crate::{Ipus, Report, Review};

/// One choice of all that a sweep varies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SweepPoint {
    /// The samples of one batch. A call may have several batches.
    pub batch_size: usize,
    /// The chips to cut one replica over.
    pub ipus: Ipus,
    /// What the model's `f32` ops run in.
    #[serde(serialize_with = "as_text")]
    pub precision: DType,
    /// The name of the chip.
    pub target: String,
}

impl SweepPoint {
    #[doc(hidden)]
    pub fn new(batch_size: usize, ipus: Ipus, precision: DType, target: String) -> SweepPoint {
        SweepPoint { batch_size, ipus, precision, target }
    }
}

/// The outcome at one point.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SweepRow {
    /// What was asked for.
    #[serde(flatten)]
    pub point: SweepPoint,
    /// Whether it compiled, and every tile has room.
    pub fits: bool,
    /// The throughput of all replicas together, if it fits.
    pub samples_per_second: Option<f64>,
    /// How long one call takes on the chips, with all its batches, if it fits.
    pub latency_seconds: Option<f64>,
    /// What it needs, unless it was refused.
    #[serde(flatten)]
    pub sizing: Option<Sizing>,
    /// Why it could not be compiled, if it could not.
    pub refusal: Option<String>,
}

/// What a point needs. If it does not fit, this is of the plan that came nearest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Sizing {
    /// The chips that the program uses, in all its replicas.
    pub chips: usize,
    /// Whether the stages run at once, each on another batch.
    pub pipelined: bool,
    /// The batches of one call, over all device iterations, accumulation steps and replicas.
    pub batches: usize,
    /// The float type of most of the model's weights. Only `f32` is changed by the precision.
    #[serde(serialize_with = "as_text")]
    pub model_dtype: DType,
    /// The bytes needed on the fullest tile.
    pub max_tile_bytes: usize,
    /// The bytes that a tile has.
    pub available_tile_bytes: usize,
    /// How many more the fullest tile would need; 0 if it fits.
    pub missing_tile_bytes: usize,
}

impl SweepRow {
    #[doc(hidden)]
    pub fn of(point: SweepPoint, review: &Review) -> SweepRow {
        let &Report {
            fits,
            ipus,
            pipelined,
            batches,
            batches_per_second,
            device_seconds,
            memory,
            ..
        } = review.report();
        let sizing = Sizing {
            chips: ipus,
            pipelined,
            batches,
            model_dtype: review.ir().and_then(main_float_type).unwrap_or(DType::F32),
            max_tile_bytes: memory.max_tile_bytes,
            available_tile_bytes: memory.available_tile_bytes,
            missing_tile_bytes: memory.max_tile_bytes.saturating_sub(memory.available_tile_bytes),
        };
        SweepRow {
            fits,
            samples_per_second: fits.then_some(batches_per_second * point.batch_size as f64),
            latency_seconds: fits.then_some(device_seconds),
            sizing: Some(sizing),
            refusal: None,
            point,
        }
    }

    #[doc(hidden)]
    pub fn refused(point: SweepPoint, reason: String) -> SweepRow {
        SweepRow {
            point,
            fits: false,
            samples_per_second: None,
            latency_seconds: None,
            sizing: None,
            refusal: Some(reason),
        }
    }

    /// The fullest tile's bytes, as a percentage of those that it has.
    pub(super) fn memory_percent(&self) -> Option<f64> {
        let sizing = self.sizing.as_ref()?;
        Some(100.0 * sizing.max_tile_bytes as f64 / sizing.available_tile_bytes.max(1) as f64)
    }
}

/// What people are shown as the precision of `point`, among these rows. A model in `bf16` stays in
/// that whatever its `f32` ops run in, so "f32" would mislead.
pub(super) fn shown_precision(point: &SweepPoint, rows: &[SweepRow]) -> String {
    let own = rows.iter().find_map(|row| Some(row.sizing.as_ref()?.model_dtype));
    match (own.unwrap_or(DType::F32), point.precision) {
        (DType::F32, only) | (only, DType::F32) => only.to_string(),
        (own, precision) => format!("{own}+{precision}"),
    }
}

/// The float type that most elements of the weights have, or without any, of the inputs.
fn main_float_type(graph: &Graph) -> Option<DType> {
    let floats = graph.inputs().iter().map(|input| (input.kind, graph.ty(input.value)));
    let floats: Vec<_> = floats.filter(|(_, ty)| ty.dtype.is_float()).collect();
    let elements = |dtype: DType, of_weights: bool| -> u128 {
        let counted = floats
            .iter()
            .filter(|(kind, ty)| ty.dtype == dtype && (*kind != InputKind::Data) == of_weights);
        counted.map(|(_, ty)| ty.elements() as u128).sum()
    };
    let dtypes = floats.iter().map(|(_, ty)| ty.dtype);
    dtypes.max_by_key(|&dtype| (elements(dtype, true), elements(dtype, false)))
}

fn as_text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}
