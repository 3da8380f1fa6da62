//! The `poptile` command. It does nothing that the library cannot.

mod arguments;
mod check;
mod inputs;
mod job;
mod output;
mod report;
mod show;
mod snapshot;
mod sweep;

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, Parser};
use poptile::{Outputs, Session, Tensor};

use crate::arguments::{Cli, Command, Compile, Export, Run};
use crate::job::{Job, Subject, target};
use crate::output::{ensure_apart, json_line, print, print_beside, print_json, write_file};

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
        Command::Compile(arguments) => compile(&arguments),
        Command::Check(arguments) => check::check(&arguments),
        Command::Export(arguments) => export(&arguments),
        Command::Show(arguments) => show::show(&arguments),
        Command::Report(arguments) => report::report(&arguments, &line),
        Command::Sweep(arguments) => sweep::sweep(&arguments),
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

fn run(arguments: &Run) -> Result<(), Failure> {
    let job = Job::new(&arguments.common)?;
    let inputs = job.values()?;
    let mut session = job.executable()?.session_with(arguments.mode)?;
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

fn compile(Compile { common, out, json }: &Compile) -> Result<(), Failure> {
    ensure_apart(out, &common.model)?;
    let executable = Job::new(common)?.executable()?;
    executable.save(out)?;
    let text = if *json {
        json_line(serde_json::to_string_pretty(&executable.report()))?
    } else {
        format!("{}\nwrote {}\n", executable.report(), out.display())
    };
    print_beside(&[out], &text)
}

fn export(Export { common, out }: &Export) -> Result<(), Failure> {
    ensure_apart(out, &common.model)?;
    let bytes = match Job::new(common)?.subject {
        Subject::Model(model, options) => model.export_onnx(&options),
        Subject::Saved(executable) => executable.export_onnx(&Default::default()),
    };
    write_file(out, &bytes?)
}

fn summary(session: &Session, outputs: &Outputs) -> String {
    const SHOWN: usize = 6;
    let line = |(port, tensor): (&poptile::Port, &Tensor)| {
        let (ty, dtype) = (tensor.ty(), tensor.dtype());
        let first = &tensor.as_bytes()[..dtype.bytes(ty.elements().min(SHOWN))];
        let number = |value: &f64| {
            if dtype.is_float() { format!(" {value:.4}") } else { format!(" {value}") }
        };
        let first = Tensor::from_bytes(dtype, &[first.len() / dtype.size()], first);
        let values: String =
            first.iter().flat_map(Tensor::to_f64_vec).map(|value| number(&value)).collect();
        let more = if ty.elements() > SHOWN { " ..." } else { "" };
        format!("output   {}: {ty} ={values}{more}\n", port.name.escape_debug())
    };
    let lines: String =
        session.executable().outputs().iter().zip(outputs.iter()).map(line).collect();
    format!("{lines}{}\n", session.report())
}
