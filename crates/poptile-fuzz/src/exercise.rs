//! Doing with a file all that a user would.

use poptile::{
    Error, Executable, Mode, Model, Options, Port, Result, SessionOptions, Stage, Target, Tensor,
};

/// A model may rightly run for long or need much memory, so only those within these are run.
const MOST_CYCLES: u64 = 2_000_000;
const MOST_BYTES: usize = 4 << 20;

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
    for mode in [Mode::Tiles, Mode::Strict] {
        let mut session = executable.session_with(options.clone().mode(mode))?;
        session.run(&inputs.iter().map(Tensor::view).collect::<Vec<_>>())?;
        executable.updated_weights().iter().try_for_each(|name| session.weight(name).map(drop))?;
    }
    Ok(())
}
