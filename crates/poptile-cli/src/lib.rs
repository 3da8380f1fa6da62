//! The `poptile` command. It does nothing that the library cannot.

mod arguments;
mod check;
mod inputs;
mod output;
mod report;
mod show;
mod snapshot;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;

use clap::{CommandFactory, Parser};
use poptile::{Model, Options, Outputs, Session, Target, Tensor, TensorType};

use crate::arguments::{Cli, Command, Common, Export, Run};
use crate::output::{print, print_json, write_file};

/// Why a command ended early.
#[derive(Debug, thiserror::Error)]
enum Failure {
    /// The call is wrong, whatever the files hold.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Poptile(#[from] poptile::Error),
}

/// Runs the command and gives its exit status. The first argument is the program's name.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let line: Vec<_> = arguments.into_iter().collect();
    let command = match Cli::try_parse_from(&line) {
        Ok(cli) => cli.command,
        Err(help_or_mistake) => {
            let _ = help_or_mistake.print();
            return if help_or_mistake.use_stderr() { 2 } else { 0 };
        }
    };
    let result = match command {
        Command::Run(arguments) => run(&arguments),
        Command::Check(arguments) => check::check(&arguments),
        Command::Export(arguments) => export(&arguments),
        Command::Show(arguments) => show::show(&arguments),
        Command::Report(arguments) => report::report(&arguments, &line),
        Command::Snapshot(arguments) => snapshot::snapshot(&arguments),
        Command::Target { chip } => target(&chip).and_then(|target| print(&target.to_toml())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "poptile", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
    };
    let Err(failure) = result else { return 0 };
    let _ = writeln!(std::io::stderr(), "error: {failure}");
    if let Failure::Usage(_) = failure { 2 } else { 1 }
}

/// What every command starts from.
struct Job {
    model: Model,
    options: Options,
    /// The value of each input, if they are all known.
    inputs: Option<Vec<Tensor>>,
}

fn target(chip: &Path) -> Result<Target, Failure> {
    match Target::named(&chip.to_string_lossy()) {
        Ok(target) => Ok(target),
        Err(_) if chip.extension().is_some() || chip.exists() => Ok(Target::load(chip)?),
        Err(error) => Err(Failure::Usage(format!("{error}; or give a .toml file"))),
    }
}

fn load(common: &Common) -> Result<Job, Failure> {
    let target = target(&common.target)?;
    let mut model = Model::load(&common.model)?;
    if let Some(path) = &common.weights {
        model.set_weights(poptile::safetensors::read(path)?)?;
    }
    let (types, inputs) = inputs::resolve(&model, common)?;
    if let Some(inputs) = inputs.as_ref().filter(|_| inputs::batches(common) == 1) {
        // They are the same in every call, so they may fix shapes.
        model = model.specialize(inputs)?.0;
    }
    let mut options = Options::new()
        .target(target)
        .overflow(common.overflow)
        .floating_point_exceptions(common.traps)
        .stochastic_rounding(common.stochastic_rounding)
        .partials(common.partials)
        .finest_split(common.finest_split)
        .ipus(common.ipus)
        .device_iterations(common.device_iterations)
        .replicas(common.replicas)
        .input_types(types);
    options = common.off_chip.iter().fold(options, |options, &kind| options.off_chip(kind, 2));
    options = common.skip_pass.iter().fold(options, Options::skip_pass);
    if let Some(execution) = common.execution {
        options = options.execution(execution);
    }
    if let Some(proportion) = common.available_memory_proportion {
        options = options.available_memory_proportion(proportion);
    }
    if let Some(precision) = &common.precision {
        options = options.precision(precision.parse()?).keep_f32(&common.keep_f32);
    }
    Ok(Job { model, options, inputs })
}

fn values_to_run(model: &Model, inputs: Option<Vec<Tensor>>) -> Result<Vec<Tensor>, Failure> {
    inputs.ok_or_else(|| {
        let names = model.input_names().join(", ");
        Failure::Usage(format!(
            "running needs a value for each input ({names}); give them with --input FILE.npy"
        ))
    })
}

fn run(arguments: &Run) -> Result<(), Failure> {
    let Job { model, options, inputs } = load(&arguments.common)?;
    let inputs = values_to_run(&model, inputs)?;
    let mut session = model.compile(&options)?.session_with(arguments.mode)?;
    let views: Vec<_> = inputs.iter().map(Tensor::view).collect();
    let mut outputs = session.run(&views)?;
    for _ in 1..arguments.repeat.get() {
        outputs = session.run(&views)?;
    }

    if let Some(folder) = &arguments.out {
        std::fs::create_dir_all(folder).map_err(|error| {
            Failure::Refused(format!("cannot make the folder {}: {error}", folder.display()))
        })?;
        for (position, tensor) in outputs.iter().enumerate() {
            poptile::npy::write(folder.join(format!("{position}.npy")), tensor)?;
        }
    }
    if arguments.json {
        print_json(serde_json::to_string_pretty(&session.report()))
    } else {
        print(&summary(&session, &outputs))
    }
}

fn export(Export { common, out }: &Export) -> Result<(), Failure> {
    let Job { model, options, .. } = load(common)?;
    write_file(out, &model.export_onnx(&options)?)
}

fn summary(session: &Session, outputs: &Outputs) -> String {
    const SHOWN: usize = 6;
    let line = |(port, tensor): (&poptile::Port, &Tensor)| {
        let TensorType { dtype, .. } = port.ty;
        let first = &tensor.as_bytes()[..port.ty.elements().min(SHOWN) * dtype.size()];
        let number = |value: &f64| {
            if dtype.is_float() { format!(" {value:.4}") } else { format!(" {value}") }
        };
        let first = Tensor::from_bytes(dtype, &[first.len() / dtype.size()], first);
        let values: String =
            first.iter().flat_map(Tensor::to_f64_vec).map(|value| number(&value)).collect();
        let more = if port.ty.elements() > SHOWN { " ..." } else { "" };
        format!("output   {}: {} ={values}{more}\n", port.name.escape_debug(), port.ty)
    };
    let lines: String =
        session.executable().outputs().iter().zip(outputs.iter()).map(line).collect();
    format!("{lines}{}\n", session.report())
}
