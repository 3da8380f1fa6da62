//! Whether a model fits, and how fast it would run.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use poptile_graph::Location;
use poptile_graph::text::{Name, join};
use poptile_ipu::{
    ChipProfile, Cycles, LayerProfile, LoopProfile, Memory, OpProfile, Profile, Program, Traffic,
};
use serde::Serialize;

use crate::choices::{Cut, Fit};
use crate::stages::Stages;

/// The cycles and memory of one call. It serializes to what `poptile run --json` prints, and
/// displays as a short summary.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The name of the chip.
    pub target: String,
    /// How many chips the program uses, in all its replicas.
    pub ipus: usize,
    /// How many replicas there are.
    pub replicas: usize,
    /// Whether the stages run at once, each on another batch.
    pub pipelined: bool,
    /// How many tiles hold anything.
    pub tiles_used: usize,
    /// The cycles of one call. Where chips work at once, they are those of the slowest.
    pub cycles: Cycles,
    /// If the chips hold several programs, as they do to generate text, the cycles of each by its
    /// name. The rest of the report is then of one run of each.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub programs: BTreeMap<String, Cycles>,
    /// The loops that end on a value. Each says how many of its rounds the other figures count.
    pub loops: Vec<LoopProfile>,
    /// The cycles of one call at the chip's clock.
    pub device_seconds: f64,
    /// The batches of one call, over all device iterations, accumulation steps and replicas.
    pub batches: usize,
    /// The throughput.
    pub batches_per_second: f64,
    /// The multiply-adds of a call's products, as a share of what the chips could do in its time.
    pub peak_share: f64,
    /// Whether every tile has room. Only a [`Review`](crate::Review) can be of a model that has
    /// none.
    pub fits: bool,
    /// Tile memory.
    pub memory: Memory,
    /// The stages of the forward pass, in order. One that several chips share is listed for each.
    pub stages: Vec<Cut>,
    /// Each chip of one replica.
    pub chips: Vec<ChipReport>,
    /// What was chosen to make the model fit, if it did not at first.
    pub fit: Option<Fit>,
    /// Whether the tile program came from the cache.
    pub cached: bool,
    /// Wall time on the host from the file or graph to the executable; in a session's report,
    /// until the weights were on the tiles.
    pub compile_seconds: f64,
    /// The median wall time on the host of the session's latest calls, once there is one.
    pub run_seconds: Option<f64>,
    /// The cycles of each op, chip by chip, in the order that they run.
    pub ops: Vec<OpProfile>,
    /// The cycles and memory of each module, in the order that they first run.
    pub layers: Vec<LayerProfile>,
    /// The ops whose `f16` results have overflowed in the session, in the order that they first
    /// did.
    pub overflows: Vec<OpOverflows>,
}

/// One chip's part in a call. Its three kinds of cycles add up to those of the call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ChipReport {
    /// In which it works, or computes with other replicas.
    pub cycles: Cycles,
    /// In which all chips meet and trade tensors.
    pub link_cycles: u64,
    /// In which it waits for others.
    pub idle_cycles: u64,
    /// Its tiles'.
    pub memory: Memory,
    /// What it holds in streaming memory.
    pub streaming_memory_bytes: usize,
    /// What enters and leaves it.
    pub traffic: Traffic,
}

/// How many `f16` results of one op have overflowed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct OpOverflows {
    /// The op's name in the `ir` stage.
    pub op: String,
    /// Its module path.
    pub scope: String,
    /// Its file and line, if they are known.
    pub source: Option<String>,
    /// The elements, over all calls and uploads.
    pub count: u64,
}

impl OpOverflows {
    pub(crate) fn new(location: &Location, count: u64) -> OpOverflows {
        OpOverflows {
            op: location.op().unwrap_or_default().to_owned(),
            scope: location.scope().to_owned(),
            source: location.source().map(str::to_owned),
            count,
        }
    }
}

impl Report {
    pub(crate) fn new(stages: &Stages, compile_time: Duration) -> Report {
        Report::with_profile(stages, stages.lowered().1, compile_time)
    }

    pub(crate) fn with_profile(
        stages: &Stages,
        profile: &Profile,
        compile_time: Duration,
    ) -> Report {
        let system = stages.lowered().0;
        let chip = |(program, chip): (&Program, &ChipProfile)| ChipReport {
            cycles: chip.cycles,
            link_cycles: profile.link_cycles,
            idle_cycles: profile.idle_cycles(chip),
            memory: chip.memory,
            streaming_memory_bytes: program.remote_bytes(),
            traffic: chip.traffic,
        };
        let (target, replicas, mut memory) = (system.target(), system.replicas, profile.memory);
        memory.total_bytes = memory.total_bytes.saturating_mul(replicas);
        let cycles = profile.cycles.total.max(1) as f64;
        let at_peak: f64 = profile.chips.iter().map(|chip| chip.peak_cycles).sum();
        Report {
            fits: memory.fits(),
            batches: stages.choices.batches,
            batches_per_second: stages.choices.batches as f64 * target.clock_ghz * 1e9 / cycles,
            peak_share: at_peak / (cycles * system.chips.len() as f64),
            layers: poptile_ipu::layers(system, profile),
            target: target.name.clone(),
            ipus: system.chips.len() * replicas,
            replicas,
            pipelined: stages.choices.is_pipelined,
            tiles_used: profile.chips.iter().map(ChipProfile::tiles_used).sum::<usize>() * replicas,
            cycles: profile.cycles,
            programs: profile.entries.iter().cloned().collect(),
            loops: profile.chips.iter().flat_map(|chip| chip.loops.clone()).collect(),
            device_seconds: profile.cycles.total as f64 / (target.clock_ghz * 1e9),
            memory,
            stages: stages.choices.cuts.clone(),
            chips: system.chips.iter().zip(&profile.chips).map(chip).collect(),
            fit: stages.choices.fit.clone(),
            cached: stages.is_cached,
            compile_seconds: compile_time.as_secs_f64(),
            run_seconds: None,
            ops: profile.ops.clone(),
            overflows: Vec::new(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Cycles { total, compute, exchange, sync, host_io, .. } = self.cycles;
        let Memory { max_tile_bytes, total_bytes, available_tile_bytes, .. } = self.memory;
        let share = |cycles: u64| 100.0 * cycles as f64 / total.max(1) as f64;
        let time = |seconds: f64| {
            format!("{:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        };
        let count = if self.ipus > 1 { format!("{} x ", self.ipus) } else { String::new() };
        write!(f, "chip     {count}{}, {} tiles used", self.target, self.tiles_used)?;
        if self.chips.len() > 1 {
            write!(f, ", {}", if self.pipelined { "pipelined" } else { "sharded" })?;
        }
        if self.replicas > 1 {
            write!(f, ", in {} replicas", self.replicas)?;
        }
        writeln!(f)?;
        writeln!(
            f,
            "memory   {max_tile_bytes} of {available_tile_bytes} bytes on the fullest tile, {total_bytes} in all"
        )?;
        writeln!(
            f,
            "cycles   {total} ({}): {:.0}% compute, {:.0}% exchange, {:.0}% sync, {:.0}% host I/O",
            time(self.device_seconds),
            share(compute),
            share(exchange),
            share(sync),
            share(host_io),
        )?;
        for LoopProfile { op, scope, source, round_cycles, rounds, .. } in &self.loops {
            let location = Location::new(scope, source.as_deref().unwrap_or("")).within(op);
            let counted = match rounds {
                Some(rounds) => format!("all its rounds in the latest call, {rounds}"),
                None => "only one round each time that it starts".to_owned(),
            };
            writeln!(
                f,
                "loop     {location}: {round_cycles} cycles a round; the totals count {counted}"
            )?;
        }
        let (rate, peak) = (self.batches_per_second, 100.0 * self.peak_share);
        writeln!(f, "speed    {rate:.0} batches a second, {peak:.1}% of peak arithmetic")?;
        let mut layers: Vec<_> =
            self.layers.iter().filter(|layer| !layer.scope.is_empty()).collect();
        layers.sort_by_key(|layer| std::cmp::Reverse(layer.cycles));
        if !layers.is_empty() {
            let costliest =
                layers.iter().take(3).map(|x| format!("{} ({} cycles)", Name(&x.scope), x.cycles));
            writeln!(f, "slowest  {}", join(costliest, ", "))?;
        }
        for (ipu, chip) in self.chips.iter().enumerate() {
            if self.chips.len() > 1 {
                let on_chip = self.stages.iter().filter(|stage| stage.ipu == ipu);
                let layers = join(
                    on_chip.map(|Cut { first, last, .. }| {
                        format!("{} to {}", Name(first), Name(last))
                    }),
                    ", ",
                );
                writeln!(
                    f,
                    "ipu {ipu:<4} {} bytes on the fullest tile, {:.0}% idle, {} bytes sent: {layers}",
                    chip.memory.max_tile_bytes,
                    share(chip.idle_cycles),
                    chip.traffic.link_bytes_sent,
                )?;
            }
            if let held @ 1.. = chip.streaming_memory_bytes {
                let Traffic { streamed_bytes, streaming_cycles, .. } = chip.traffic;
                writeln!(
                    f,
                    "off chip {held} bytes held, {streamed_bytes} moved in {streaming_cycles} cycles"
                )?;
            }
        }
        if let Some(fit) = &self.fit {
            writeln!(f, "fit      {fit}")?;
        }
        for OpOverflows { op, scope, source, count } in &self.overflows {
            let location = Location::new(scope, source.as_deref().unwrap_or("")).within(op);
            writeln!(f, "overflow {count} f16 results of {location}")?;
        }
        write!(f, "host     ready in {}", time(self.compile_seconds))?;
        f.write_str(if self.cached { " from the cache" } else { "" })?;
        self.run_seconds.map_or(Ok(()), |seconds| write!(f, ", ran in {}", time(seconds)))
    }
}
