//! `cargo xtask`: the tests, lints and benchmarks, each with the set-up that it needs.

mod bench;
mod fuzz;
mod package;
mod python;
mod snapshots;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::package::Profile;
use crate::python::Python;

/// The features that need PyTorch: the tracer, and the tests on files that PyTorch writes.
const FEATURES: &str = "--features=poptile/tch,poptile/pytorch-tests";

const SMALL_MODELS: [&str; 2] = ["resnet18", "minilm"];
const ALL_MODELS: [&str; 4] = ["resnet18", "resnet50", "minilm", "bert"];

const EXAMPLES: [&str; 8] =
    ["custom_chip", "custom_op", "custom_pass", "embed", "run_saved", "stages", "trace", "train"];

/// Each case of `nn` has one sample, so that suite runs whole.
const SUITES_IN_TEST: [&[&str]; 3] = [
    &["nn", "onnx", "--variant=f32", "--variant=f16", "--variant=grad", "--variant=opset6"],
    &["modules", "ops", "--sample=2", "--every=5"],
    &[
        "files",
        "onnx",
        "--variant=pt2",
        "--variant=pt",
        "--variant=script",
        "--variant=node",
        "--every=7",
    ],
];

/// One small architecture, through each of the readers.
const CORPUS_IN_TEST: [&str; 5] =
    ["--only=^densenet$", "--kind=trace", "--kind=script", "--kind=export", "--kind=onnx"];

/// Poptile's tests, lints and benchmarks. Each sets up the Python environment that it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every test, and fail on a changed or orphaned snapshot
    Test {
        /// Write changed snapshots and delete orphaned ones. Read the diff before committing it
        #[arg(long)]
        accept: bool,
    },
    /// Build the Python package's native module in the checkout, and run pytest
    Pytest {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run PyTorch's own module and operator suites on all cores, and print a table for each
    #[command(disable_help_flag = true)]
    Suites {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Make model files with the usual tools, and compare each with its own runtime
    #[command(disable_help_flag = true)]
    Corpus {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Install the package outside the checkout, from a wheel and from git, and test it there
    Wheel {
        /// What pip should install as PyTorch, for each environment to test in
        #[arg(default_values = ["torch==2.10.*", "torch"])]
        torches: Vec<String>,
    },
    /// Run rustfmt, clippy, rustdoc, ruff and mypy
    Lint,
    /// Compare all the pretrained models with PyTorch, the large ones too, and ops larger than a
    /// tile
    Models,
    /// Compare cycles and fit with published runs on real IPUs, and with poplibs' layers
    Hardware {
        /// The models to compile, such as `bert-base-16`; by default all, and the single layers
        rows: Vec<OsString>,
    },
    /// Compile each family of ops at real sizes, and list the slowest against a lower bound
    #[command(disable_help_flag = true)]
    Cliffs {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Measure compile time, run time and memory against PyTorch and ONNX Runtime
    Bench {
        /// The models to measure; all by default
        #[arg(value_parser = bench::MODELS)]
        models: Vec<String>,
    },
    /// Fuzz the parsers with libFuzzer, under a cap of 4 GB
    Fuzz {
        #[arg(value_parser = fuzz::TARGETS, default_values = fuzz::TARGETS)]
        targets: Vec<String>,
        /// For each target
        #[arg(long, default_value_t = 600)]
        seconds: u32,
    },
    /// Compare random PyTorch programs with eager PyTorch
    #[command(disable_help_flag = true)]
    Programs {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Compare random scripts of training and evaluation with eager PyTorch
    #[command(disable_help_flag = true)]
    Scripts {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run cargo with libtorch and the tests' files, as in `torch run --features tch --example
    /// trace`
    Torch {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
}

fn main() -> Result<()> {
    let task = Task::parse();
    let python = &Python::set_up()?;
    match task {
        Task::Fuzz { targets, seconds } => fuzz::fuzz(python, &targets, seconds),
        Task::Programs { arguments } => random(python, "suites.random_programs", &arguments),
        Task::Scripts { arguments } => random(python, "suites.random_scripts", &arguments),
        Task::Test { accept } => test(python, accept),
        Task::Pytest { arguments } => {
            package::build_in_place(python, Profile::Dev)?;
            run(python.command().args(["-m", "pytest"]).args(arguments))
        }
        Task::Suites { arguments } => {
            package::build_in_place(python, Profile::Dev)?;
            run(suites(python).args(arguments))
        }
        Task::Corpus { arguments } => {
            package::build_in_place(python, Profile::Dev)?;
            run(corpus(python).args(arguments))
        }
        Task::Wheel { torches } => package::test_installed(python, &torches),
        Task::Lint => lint(python),
        Task::Models => models(python),
        Task::Hardware { rows } => hardware(python, &rows),
        Task::Cliffs { arguments } => {
            package::build_in_place(python, Profile::Release)?;
            run(python.command().args(["-m", "cliffs"]).args(arguments))
        }
        Task::Bench { models } => bench::bench(python, &models),
        Task::Torch { arguments } => {
            let mut cargo =
                if arguments[0] == "test" { cargo_for_tests(python)? } else { python.cargo() };
            run(cargo.args(arguments))
        }
    }
}

/// Runs one of the suites of seeded random cases on all cores.
fn random(python: &Python, suite: &str, arguments: &[OsString]) -> Result<()> {
    package::build_in_place(python, Profile::Dev)?;
    run(python.command().args(["-m", suite, "--jobs", &cores()]).args(arguments))
}

fn hardware(python: &Python, rows: &[OsString]) -> Result<()> {
    package::build_in_place(python, Profile::Release)?;
    let models = run(python.command().args(["-m", "hardware"]).args(rows));
    if rows.is_empty() {
        let example = ["run", "--release", "--package=poptile", "--example=calibrate"];
        run(python.cargo().args(example).args(["--", "--check"]))?;
    }
    models
}

fn models(python: &Python) -> Result<()> {
    let mut cargo = python.cargo();
    cargo.env("POPTILE_PRETRAINED", std::env::join_paths(pretrained(python, &ALL_MODELS)?)?);
    cargo.args([
        "test",
        "--release",
        "--package=poptile",
        "--features=pytorch-tests",
        "--test=pytorch",
    ]);
    run(cargo.args(["--", "--nocapture", "pretrained"]))?;
    package::build_in_place(python, Profile::Release)?;
    let tests = [
        "python/tests/test_pretrained.py",
        "python/tests/test_half_models.py",
        "python/tests/test_large_chips.py",
        "python/tests/test_large_language_models.py",
        "python/tests/test_large_models.py",
        "python/tests/test_large_ops.py",
        "python/tests/test_onnx_models.py",
    ];
    let pytest = ["-m", "pytest", "--capture=no"];
    run(python.command().args(pytest).args(tests).env("POPTILE_ALL_MODELS", "1"))?;
    run(python.command().arg("examples/pipeline_bert.py"))?;
    run(python.command().arg("examples/size_llama.py"))?;
    run(python.command().arg("examples/decode.py"))
}

fn test(python: &Python, accept: bool) -> Result<()> {
    let references = tempfile::NamedTempFile::new()?;
    let test = ["test", "--workspace", "--locked", "--no-fail-fast", FEATURES];
    let build = || run(python.cargo().args(test).arg("--no-run"));
    run(beside(build, || cargo_for_tests(python))?
        .args(test)
        .env("INSTA_UPDATE", if accept { "always" } else { "no" })
        .env("INSTA_SNAPSHOT_REFERENCES_FILE", references.path()))?;
    snapshots::check_orphans(references.path(), accept)?;
    for example in EXAMPLES {
        run(python
            .with_libtorch(target().join("debug/examples").join(example))
            .stdout(Stdio::null()))?;
    }
    run(python.with_libtorch(target().join("debug/examples/calibrate")).arg("--check"))?;
    package::build_in_place(python, Profile::Dev)?;
    run(python.command().arg("examples/inference.py").stdout(Stdio::null()))?;
    run(python.command().args(["-m", "pytest", "--quiet", "--numprocesses", &cores()]))?;
    SUITES_IN_TEST.iter().try_for_each(|arguments| run(suites(python).args(*arguments)))?;
    run(corpus(python).args(CORPUS_IN_TEST))
}

/// The corpus's runner, with its files in the cache.
fn corpus(python: &Python) -> Command {
    let mut command = python.command();
    command.args(["-m", "corpus", "--jobs", &cores(), "--cache"]).arg(python.cached("corpus"));
    command
}

/// The suites' runner, which holds the results to the list of refused cases.
fn suites(python: &Python) -> Command {
    let mut command = python.command();
    command.args(["-m", "suites", "--check", "--jobs", &cores()]);
    command
}

/// Cargo, with the files that PyTorch writes for the tests.
fn cargo_for_tests(python: &Python) -> Result<Command> {
    let mut cargo = python.cargo();
    cargo.env("POPTILE_OP_CASES", python.generate("cases", &["op_cases.py", "cases"], &[])?);
    cargo.env("POPTILE_PRETRAINED", std::env::join_paths(pretrained(python, &SMALL_MODELS)?)?);
    Ok(cargo)
}

/// The folder of each model's files.
fn pretrained(python: &Python, names: &[&str]) -> Result<Vec<PathBuf>> {
    names
        .iter()
        .map(|name| Ok(python.generate(name, &["pretrained.py"], &[name])?.join(name)))
        .collect()
}

fn lint(python: &Python) -> Result<()> {
    beside(|| lint_python(python), || lint_rust(python))
}

fn lint_rust(python: &Python) -> Result<()> {
    run(python.cargo().args(["fmt", "--all", "--check"]))?;
    run(python.cargo().args([
        "clippy",
        "--workspace",
        "--locked",
        "--all-targets",
        FEATURES,
        "--features=poptile-fuzz/engine",
        "--",
        "--deny=warnings",
    ]))?;
    // A program that only runs executables builds without the front ends.
    let runtime = ["--package=poptile", "--no-default-features", "--lib", "--example=run_saved"];
    run(python.cargo().arg("clippy").args(runtime).args(["--", "--deny=warnings"]))?;
    run(python.cargo().args(["doc", "--no-deps", FEATURES]).env("RUSTDOCFLAGS", "--deny=warnings"))
}

fn lint_python(python: &Python) -> Result<()> {
    run(python.command().args(["-m", "ruff", "check"]))?;
    run(python.command().args(["-m", "ruff", "format", "--check"]))?;
    run(python.command().args(["-m", "mypy"]))
}

/// Does two jobs at once, and fails if either does.
fn beside<T>(
    other: impl FnOnce() -> Result<()> + Send,
    job: impl FnOnce() -> Result<T>,
) -> Result<T> {
    std::thread::scope(|scope| {
        let (other, result) = (scope.spawn(other), job());
        other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(result)
    })
}

fn cores() -> String {
    std::thread::available_parallelism().map_or(1, usize::from).to_string()
}

fn cargo() -> OsString {
    std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into())
}

/// Where cargo builds.
fn target() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// The top of the repository.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("this crate is two folders down")
}

/// Runs a command from the top of the repository unless it has a folder, and fails if it does.
fn run(command: &mut Command) -> Result<()> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    eprintln!("$ {line}");
    if command.get_current_dir().is_none() {
        command.current_dir(root());
    }
    let status = command.status().with_context(|| format!("cannot start `{line}`"))?;
    ensure!(status.success(), "`{line}` failed ({status})");
    Ok(())
}
