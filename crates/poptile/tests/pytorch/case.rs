//! One of the tiny models that `python/tools/op_cases.py` writes, with PyTorch's results.

use std::fs;
use std::path::{Path, PathBuf};

use poptile::{DType, Executable, Mode, Model, Options, Result, Tensor, safetensors};

pub fn folder() -> PathBuf {
    std::env::var_os("POPTILE_OP_CASES").expect("`cargo xtask test` sets POPTILE_OP_CASES").into()
}

/// Every form of every case.
pub fn model_files() -> Vec<PathBuf> {
    let folders = fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path());
    let folders = folders.filter(|folder| folder.join("inputs.safetensors").exists());
    let mut files: Vec<_> = folders.flat_map(|folder| files_in(&folder, &["pt", "pt2"])).collect();
    assert!(!files.is_empty(), "there are no cases");
    files.sort();
    files
}

pub fn files_in(folder: &Path, extensions: &[&str]) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|file| extensions.iter().any(|e| file.extension() == Some(e.as_ref()))).collect()
}

/// The tensors of a file whose keys are positions.
pub fn in_order(file: &Path) -> Result<Vec<Tensor>> {
    let tensors = safetensors::read(file)?;
    Ok((0..tensors.len()).map(|position| tensors[&position.to_string()].clone()).collect())
}

pub struct Case {
    model: Model,
    inputs: Vec<Tensor>,
    /// The outputs, and then each input and weight as a call leaves it.
    expected: Vec<(String, Tensor)>,
}

impl Case {
    pub fn load(file: &Path) -> Result<Case> {
        let beside = |name: &str| file.with_file_name(name).with_extension("safetensors");
        let (model, inputs) = (Model::load(file)?, in_order(&beside("inputs"))?);
        let outputs = in_order(&beside("expected"))?.into_iter().enumerate();
        let mut expected: Vec<_> =
            outputs.map(|(i, tensor)| (format!("output {i}"), tensor)).collect();

        let changes = beside("after").exists().then(|| safetensors::read(beside("after")));
        let mut after = changes.transpose()?.unwrap_or_default();
        for (position, input) in inputs.iter().enumerate() {
            let value = after.remove(&position.to_string()).unwrap_or_else(|| input.clone());
            expected.push((format!("input {position}"), value));
        }
        let mut fresh = Case { model, inputs, expected };
        let mut session = fresh.compile(Options::new())?.session_with(Mode::Evaluate)?;
        for port in fresh.model.weights() {
            let value = after.remove(&port.name).map_or_else(|| session.weight(&port.name), Ok)?;
            fresh.expected.push((port.name.clone(), value));
        }
        assert!(after.is_empty(), "PyTorch changes {:?}, which the model lacks", after.keys());
        Ok(fresh)
    }

    pub fn compile(&self, options: Options) -> Result<Executable> {
        // The expected values are PyTorch's, whose `f16` overflows to infinity.
        let options = options.overflow(poptile::Overflow::Ieee);
        self.model.compile(&options.input_types(self.inputs.iter().map(|input| input.ty().clone())))
    }

    /// One call in a new session: the outputs, and then each input and weight as it leaves it.
    pub fn run(&self, executable: &Executable, mode: Mode) -> Result<Vec<Tensor>> {
        let mut session = executable.session_with(mode)?;
        let outputs = session.run(&self.inputs.iter().map(Tensor::view).collect::<Vec<_>>())?;
        let mut results = outputs.to_vec();
        for (port, input) in executable.inputs().iter().zip(&self.inputs) {
            results.push(outputs.updated_input(&port.name).unwrap_or(input).clone());
        }
        for port in self.model.weights() {
            results.push(session.weight(&port.name)?);
        }
        Ok(results)
    }

    /// How `results` differ from PyTorch's.
    pub fn faults(&self, results: &[Tensor]) -> Vec<String> {
        if results.len() != self.expected.len() {
            return vec![format!("{} results, not {}", results.len(), self.expected.len())];
        }
        let fault = |(ours, (name, theirs)): (&Tensor, &(String, Tensor))| {
            difference(ours, theirs).map(|why| format!("{name}: {why}"))
        };
        results.iter().zip(&self.expected).filter_map(fault).collect()
    }
}

/// Integers must be equal, and floats as close as `torch.testing.assert_close` asks.
fn difference(actual: &Tensor, expected: &Tensor) -> Option<String> {
    if actual.ty() != expected.ty() {
        return Some(format!("is {}, not {}", actual.ty(), expected.ty()));
    }
    let (relative, absolute) = match actual.dtype().part() {
        DType::F16 => (1e-3, 1e-5),
        DType::BF16 => (1.6e-2, 1e-5),
        DType::F32 => (1.3e-6, 1e-5),
        DType::F64 => (1e-7, 1e-7),
        _ => return (actual != expected).then(|| format!("is {actual:?}, not {expected:?}")),
    };
    let is_close = |&(_, (a, e)): &(usize, (f64, f64))| match e.is_finite() {
        true => (a - e).abs() <= absolute + relative * e.abs(),
        false => a == e || (a.is_nan() && e.is_nan()),
    };
    let mut pairs = actual.to_f64_vec().into_iter().zip(expected.to_f64_vec()).enumerate();
    pairs.find(|pair| !is_close(pair)).map(|(at, (a, e))| format!("element {at} is {a}, not {e}"))
}
