//! The options of a compile, as Python sends them.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use poptile::{DType, Options, OutputMode, Result, Target, Training};
use poptile_graph::invalid;
use serde::Deserialize;

/// What is left out has the library's default.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    /// In TOML.
    target: String,
    iterations: Option<NonZeroUsize>,
    /// With its period.
    output_mode: Option<(String, usize)>,
    finest_split: bool,
    overflow: Option<String>,
    traps: bool,
    stochastic_rounding: bool,
    partials: Option<String>,
    half: bool,
    keep_f32: Vec<String>,
    /// In JSON.
    training: Option<String>,
    /// Each has a name, and perhaps a mode of its own with a period.
    anchors: Vec<(String, Option<String>, usize)>,
    /// By chip.
    memory_proportions: BTreeMap<usize, f64>,
    ipus: Option<NonZeroUsize>,
    execution: Option<String>,
    replicas: Option<NonZeroUsize>,
    broadcast_buffers: Option<bool>,
    /// This one, and how many there are.
    process: Option<(usize, NonZeroUsize)>,
    /// The fewest elements, by kind.
    off_chip: BTreeMap<String, usize>,
    least_sharded: Option<usize>,
    skipped_passes: Vec<String>,
}

pub fn options(json: &str) -> Result<Options> {
    let given: Settings =
        serde_json::from_str(json).map_err(|error| invalid!("the options are wrong: {error}"))?;
    let (process, processes) = given.process.unwrap_or((0, NonZeroUsize::MIN));
    let mut options = Options::new()
        .target(Target::from_toml(&given.target)?)
        .device_iterations(given.iterations.unwrap_or(NonZeroUsize::MIN))
        .finest_split(given.finest_split)
        .floating_point_exceptions(given.traps)
        .stochastic_rounding(given.stochastic_rounding)
        .precision(if given.half { DType::F16 } else { DType::F32 })
        .keep_f32(given.keep_f32)
        .ipus(given.ipus.unwrap_or(NonZeroUsize::MIN))
        .replicas(given.replicas.unwrap_or(NonZeroUsize::MIN))
        .broadcast_buffers(given.broadcast_buffers.unwrap_or(true))
        .process(process, processes);
    if let Some((name, period)) = given.output_mode {
        options = options.output_mode(mode(&name, period)?);
    }
    if let Some(name) = given.overflow {
        options = options.overflow(name.parse()?);
    }
    if let Some(name) = given.partials {
        options = options.partials(name.parse()?);
    }
    if let Some(json) = given.training {
        options = options.training(parse_training(&json)?);
    }
    if let Some(name) = given.execution {
        options = options.execution(name.parse()?);
    }
    if let Some(least) = given.least_sharded {
        options = options.shard_optimizer_state(least);
    }
    for (name, own_mode, period) in given.anchors {
        options = options.anchor(name, own_mode.map(|name| mode(&name, period)).transpose()?);
    }
    for (ipu, proportion) in given.memory_proportions {
        options = options.available_memory_proportion_on(ipu, proportion);
    }
    for (kind, least) in given.off_chip {
        options = options.off_chip(kind.parse()?, least);
    }
    Ok(given.skipped_passes.into_iter().fold(options, Options::skip_pass))
}

fn mode(name: &str, period: usize) -> Result<OutputMode> {
    match name {
        "all" => Ok(OutputMode::All),
        "final" => Ok(OutputMode::Final),
        "sum" => Ok(OutputMode::Sum),
        "every" => Ok(OutputMode::Every(period)),
        _ => Err(invalid!("there is no output mode `{name}`")),
    }
}

pub fn parse_training(json: &str) -> Result<Training> {
    serde_json::from_str(json).map_err(|error| invalid!("the training settings are wrong: {error}"))
}
