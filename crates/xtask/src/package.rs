//! Building the Python package: in the checkout for tests, and as users install it.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::python::Python;
use crate::{root, run, target};

pub enum Profile {
    Dev,
    Release,
}

/// Builds the native module and the command, and puts the module beside the package's sources.
pub fn build_in_place(python: &Python, profile: Profile) -> Result<()> {
    // Neither may link libtorch, so `poptile/tch` stays off.
    let (folder, arguments) = match profile {
        // With these, the crates below `poptile` have the features of the tests, and are built once.
        Profile::Dev => {
            ("debug", "--workspace --features=poptile-trace/tch --lib --bins --example=embed")
        }
        Profile::Release => ("release", "--release --package=poptile-py --package=poptile-cli"),
    };
    run(python.cargo().args(["build", "--locked"]).args(arguments.split(' ')))?;
    // A rename leaves the old file to any process that has it loaded.
    let (fresh, module) =
        (root().join("python/poptile/new.abi3.so"), root().join("python/poptile/_native.abi3.so"));
    fs::copy(target().join(folder).join(format!("{DLL_PREFIX}_native{DLL_SUFFIX}")), &fresh)?;
    Ok(fs::rename(fresh, module)?)
}

/// Runs the package's tests on one wheel with each PyTorch. The last environment then installs the
/// checkout's last commit from a git URL instead.
pub fn test_installed(python: &Python, torches: &[String]) -> Result<()> {
    let outside = tempfile::tempdir()?;
    let wheels = outside.path().join("wheels");
    run(python
        .command()
        .args(["-m", "maturin", "build", "--release", "--locked", "--out"])
        .arg(&wheels))?;
    let wheel = fs::read_dir(&wheels)?.next().context("maturin built no wheel")??.path();

    for (position, torch) in torches.iter().enumerate() {
        let venv =
            python.cached("installed").join(torch.replace(|c: char| !c.is_alphanumeric(), "_"));
        let program = |name: &str| {
            let mut command = Command::new(venv.join("bin").join(name));
            command.current_dir(outside.path());
            command
        };
        run(Command::new("python3").args(["-m", "venv"]).arg(&venv))?;
        run(program("pip").args([
            "install",
            "--quiet",
            "--upgrade",
            torch,
            "numpy",
            "playwright",
            "pytest",
            "tqdm",
            "transformers",
        ]))?;
        let install = ["install", "--quiet", "--force-reinstall", "--no-deps"];
        run(program("pip").args(install).arg(&wheel))?;
        try_out(&program)?;
        // Without the checkout on its path, pytest imports the installed package.
        let tests = root().join("python/tests");
        let pytest = ["-m", "pytest", "--quiet", "--override-ini=pythonpath=", "--ignore"];
        run(program("python").args(pytest).args([tests.join("test_pretrained.py"), tests]))?;
        if position + 1 == torches.len() {
            run(program("pip").args(install).arg(format!("git+file://{}", root().display())))?;
            try_out(&program)?;
        }
    }
    Ok(())
}

/// The example, the command, and the `torch.compile` entry point, which only an install has.
fn try_out(program: &dyn Fn(&str) -> Command) -> Result<()> {
    const BACKEND: &str = "import torch; x = torch.randn(4); print('torch', torch.__version__); \
        torch.testing.assert_close(torch.compile(lambda x: x.exp() + 1, backend='poptile')(x), x.exp() + 1)";
    let example = |name: &str| root().join(Path::new("examples").join(name));
    run(program("python").arg(example("inference.py")))?;
    run(program("poptile").arg("run").arg(example("models/mlp.pt2")))?;
    run(program("python").args(["-c", BACKEND]))
}
