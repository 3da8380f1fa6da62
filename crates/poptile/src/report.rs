//! Whether a model fits, and how fast it would run.

use std::fmt;
use std::time::Duration;

use poptile_graph::Location;
use poptile_ipu::{Cycles, Memory, OpProfile, Profile, Program};
use serde::Serialize;

use crate::Fit;

/// The cycles and memory of one call. It serializes to what `poptile run --json` prints, and
/// displays as a short summary.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The name of the chip.
    pub target: String,
    /// How many chips the program uses.
    pub ipus: usize,
    /// How many tiles hold anything.
    pub tiles_used: usize,
    /// The cycles of one call on the chip.
    pub cycles: Cycles,
    /// Those cycles at the chip's clock.
    pub device_seconds: f64,
    /// Tile memory.
    pub memory: Memory,
    /// What was chosen to make the model fit, if it did not at first.
    pub fit: Option<Fit>,
    /// Wall time on the host from the file or graph to the executable; in a session's report,
    /// until the weights were on the tiles.
    pub compile_seconds: f64,
    /// The median wall time on the host of the session's latest calls, once there is one.
    pub run_seconds: Option<f64>,
    /// The cycles of each op, in the order that they run.
    pub ops: Vec<OpProfile>,
    /// The ops whose `f16` results have overflowed in the session, in the order that they first did.
    pub overflows: Vec<OpOverflows>,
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
    pub(crate) fn new(
        program: &Program,
        profile: &Profile,
        fit: Option<Fit>,
        compile_time: Duration,
    ) -> Report {
        Report {
            target: program.target.name.clone(),
            ipus: 1,
            tiles_used: profile.tiles_used(),
            cycles: profile.cycles,
            device_seconds: profile.cycles.total as f64 / (program.target.clock_ghz * 1e9),
            memory: profile.memory,
            fit,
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
        writeln!(f, "chip     {}, {} tiles used", self.target, self.tiles_used)?;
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
        if let Some(fit) = &self.fit {
            writeln!(f, "fit      {fit}")?;
        }
        for OpOverflows { op, scope, source, count } in &self.overflows {
            let location = Location::new(scope, source.as_deref().unwrap_or("")).within(op);
            writeln!(f, "overflow {count} f16 results of {location}")?;
        }
        write!(f, "host     compiled in {}", time(self.compile_seconds))?;
        self.run_seconds.map_or(Ok(()), |seconds| write!(f, ", ran in {}", time(seconds)))
    }
}
