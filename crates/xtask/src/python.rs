//! The Python environment with the pinned PyTorch, and the files made with it.
//!
//! Both live in a cache folder outside the checkout. Each is made again when what it was made from
//! changes, and counts as made only once that has succeeded.

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use crate::{cargo, root, run};

const REQUIREMENTS: &str = "python/requirements.txt";

/// Where the dynamic linker looks for libtorch.
const LIBRARY_PATH: &str =
    if cfg!(target_os = "macos") { "DYLD_LIBRARY_PATH" } else { "LD_LIBRARY_PATH" };

pub struct Python {
    cache: PathBuf,
    venv: PathBuf,
    path: OsString,
    library_path: OsString,
}

impl Python {
    pub fn set_up() -> Result<Python> {
        let cache = cache_folder()?;
        let venv = cache.join("venv");
        let interpreter = venv.join("bin/python");
        unless_fresh(&venv, &[root().join(REQUIREMENTS)], || {
            run(Command::new("python3").args(["-m", "venv"]).arg(&venv))?;
            run(Command::new(&interpreter).args([
                "-m",
                "pip",
                "install",
                "--quiet",
                "--requirement",
                REQUIREMENTS,
            ]))
        })?;

        let query = "import sysconfig; print(sysconfig.get_path('platlib'))";
        let answer = Command::new(&interpreter)
            .args(["-c", query])
            .output()
            .ok()
            .filter(|a| a.status.success());
        let answer = answer.with_context(|| {
            format!("{} does not start; delete that environment", interpreter.display())
        })?;
        let libtorch = Path::new(String::from_utf8(answer.stdout)?.trim()).join("torch/lib");
        Ok(Python {
            path: prepended("PATH", venv.join("bin"))?,
            library_path: prepended(LIBRARY_PATH, libtorch)?,
            cache,
            venv,
        })
    }

    /// The environment's interpreter, which imports the package from the checkout.
    pub fn command(&self) -> Command {
        let mut python = Command::new(self.venv.join("bin/python"));
        let folders = env::join_paths(["python", "python/tools"].map(|folder| root().join(folder)));
        python.env("PATH", &self.path).env("PYTHONPATH", folders.unwrap_or_default());
        python
    }

    /// A program that finds this PyTorch's libtorch.
    pub fn with_libtorch(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env(LIBRARY_PATH, &self.library_path);
        command
    }

    /// Cargo, set up to build `tch` and the native module against this environment.
    pub fn cargo(&self) -> Command {
        let mut cargo = self.with_libtorch(cargo());
        cargo
            .env("PATH", &self.path)
            .env("VIRTUAL_ENV", &self.venv)
            .env("LIBTORCH_USE_PYTORCH", "1");
        cargo
            .env("PYO3_PYTHON", self.venv.join("bin/python"))
            .env("PYO3_BUILD_EXTENSION_MODULE", "1");
        cargo
    }

    /// A folder of the cache.
    pub fn cached(&self, name: &str) -> PathBuf {
        self.cache.join(name)
    }

    /// The folder that a script under `python/tools` writes. `sources` are that script, and then
    /// the files and folders beside it that it imports.
    pub fn generate(&self, name: &str, sources: &[&str], arguments: &[&str]) -> Result<PathBuf> {
        let folder = self.cached("generated").join(name);
        let mut sources: Vec<_> =
            sources.iter().map(|source| root().join("python/tools").join(source)).collect();
        sources.push(root().join(REQUIREMENTS));
        unless_fresh(&folder, &sources, || {
            if folder.exists() {
                fs::remove_dir_all(&folder)?;
            }
            run(self.command().arg(&sources[0]).args(arguments).arg("--out").arg(&folder))
        })?;
        Ok(folder)
    }
}

fn cache_folder() -> Result<PathBuf> {
    let set = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = set("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = set("POPTILE_DEV_CACHE").or_else(|| Some(caches?.join("poptile")));
    Ok(std::path::absolute(folder.context("there is no home folder; set POPTILE_DEV_CACHE")?)?)
}

fn prepended(variable: &str, first: PathBuf) -> Result<OsString> {
    let old = env::var_os(variable).unwrap_or_default();
    let rest = env::split_paths(&old).filter(|path| !path.as_os_str().is_empty());
    Ok(env::join_paths([first].into_iter().chain(rest))?)
}

/// Calls `make`, unless it has filled `folder` since `sources` last changed.
fn unless_fresh(
    folder: &Path,
    sources: &[PathBuf],
    make: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut hasher = DefaultHasher::new();
    for source in sources {
        let files = WalkDir::new(source).sort_by_file_name().into_iter();
        for entry in files.filter_entry(|entry| entry.file_name() != "__pycache__") {
            let path = entry?.into_path();
            if path.is_file() {
                fs::read(path)?.hash(&mut hasher);
            }
        }
    }
    let (stamp, fingerprint) = (folder.join(".made-from"), format!("{:016x}", hasher.finish()));
    if fs::read_to_string(&stamp).is_ok_and(|old| old == fingerprint) {
        return Ok(());
    }
    make()?;
    ensure!(folder.is_dir(), "{} was not made", folder.display());
    Ok(fs::write(stamp, fingerprint)?)
}
