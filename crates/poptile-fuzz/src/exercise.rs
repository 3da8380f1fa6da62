//! Doing with a file all that a user would.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering};

use poptile::{
    Error, Executable, Mode, Model, Options, Port, Progress, Result, SessionOptions, Stage, Target,
    Tensor,
};

/// A model may rightly run for long or need much memory, so only those within these are run.
const MOST_CYCLES: u64 = 2_000_000;
const MOST_BYTES: usize = 4 << 20;

/// A loop that ends on a value may never do so. A call with one is cancelled when its steps, were
/// they all as costly as a round, would have taken this many cycles.
const MOST_LOOP_CYCLES: u64 = 10 * MOST_CYCLES;

/// What a round counts for at least, since a file's chip may have syncs that cost nothing.
const LEAST_ROUND: u64 = 1000;

/// A chip on which small models are cut, and some do not fit.
pub(crate) fn small_chip() -> Options {
    Options::new()
        .target(Target::from_toml("tiles = 6\nbytes_per_tile = 131072").expect("it is a chip"))
}

/// Loads, compiles, prints and runs a file, and tells whether it ran.
///
/// # Panics
/// If Poptile panics, or admits an internal error.
pub fn exercise(file: &[u8]) -> bool {
    match compile(file).and_then(|executable| run(&executable)) {
        Err(error @ Error::Internal(_)) if !file.starts_with(b"\x89") => panic!("{error}"),
        result => result.is_ok(),
    }
}

fn compile(file: &[u8]) -> Result<Executable> {
    if file.starts_with(b"\x89") {
        return Executable::from_bytes(file);
    }
    let options = if file.len().is_multiple_of(4) { Options::new() } else { small_chip() };
    Model::from_bytes(file)?.compile(&options)
}

fn run(executable: &Executable) -> Result<()> {
    Stage::ALL.iter().for_each(|&stage| drop(executable.stage(stage)));
    let report = executable.report();
    let ports = [executable.inputs(), executable.outputs(), executable.weights()].concat();
    let bytes =
        ports.iter().fold(report.memory.total_bytes, |sum, x| sum.saturating_add(x.ty.bytes()));
    if report.cycles.total > MOST_CYCLES || bytes > MOST_BYTES {
        return Err(Error::Cancelled);
    }
    let zeros =
        |Port { ty, .. }: &Port| Tensor::from_bytes(ty.dtype, &ty.shape, &vec![0; ty.bytes()]);
    let inputs = executable.inputs().iter().map(zeros).collect::<Result<Vec<_>>>()?;
    let weights = executable.weights().iter().map(|port| Ok((port.name.clone(), zeros(port)?)));
    let options = SessionOptions::new().weights(weights.collect::<Result<Vec<_>>>()?);
    let costliest_round = report.loops.iter().map(|it| it.round_cycles.max(LEAST_ROUND)).max();
    let most_steps = costliest_round.map_or(u64::MAX, |cycles| MOST_LOOP_CYCLES / cycles);
    for mode in [Mode::Tiles, Mode::Strict] {
        let steps = AtomicU64::new(0);
        let watch = move |progress: Progress| {
            let is_over =
                progress.phase == "run" && steps.fetch_add(1, Ordering::Relaxed) >= most_steps;
            if is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let mut session = executable.session_with(options.clone().mode(mode).on_progress(watch))?;
        session.run(&inputs.iter().map(Tensor::view).collect::<Vec<_>>())?;
        executable.updated_weights().iter().try_for_each(|name| session.weight(name).map(drop))?;
    }
    Ok(())
}
