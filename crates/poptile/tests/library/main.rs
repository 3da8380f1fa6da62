//! The library as its users see it, and the simulator's honesty. None of this needs Python.

mod cache;
mod checking;
mod chips;
mod collectives;
mod compiling;
mod damage;
mod executables;
mod extending;
mod files;
mod fitting;
mod floats;
mod gradients;
mod host;
mod iterations;
mod limits;
mod loading;
mod overlap;
mod plans;
mod reviewing;
mod sessions;
mod sizing;
mod splits;
mod training;
mod while_loops;
#[cfg(unix)]
mod writing;

use std::path::{Path, PathBuf};

use poptile::{Model, Options, Target, Tensor};

fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/models").join(name)
}

/// A file that an earlier release of Poptile or of PyTorch has written.
fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name)
}

/// The inputs in a stored `.npz` file, and PyTorch's result, which is its last array.
fn stored_call(name: &str) -> (Vec<Tensor>, Tensor) {
    let arrays = poptile::arrays::read(stored(name)).unwrap();
    let mut arrays: Vec<_> = arrays.into_iter().map(|(_, tensor)| tensor).collect();
    let expected = arrays.pop().unwrap();
    (arrays, expected)
}

fn views(tensors: &[Tensor]) -> Vec<poptile::TensorView<'_>> {
    tensors.iter().map(Tensor::view).collect()
}

fn model(text: &str) -> Model {
    Model::from_bytes(text).unwrap()
}

fn chip(toml: &str) -> Options {
    Options::new().target(Target::from_toml(toml).unwrap())
}

/// An `f32` tensor whose element at each row-major position is given by `value`.
fn tensor(shape: &[usize], value: impl Fn(usize) -> f32) -> Tensor {
    Tensor::new(shape, &(0..shape.iter().product()).map(value).collect::<Vec<_>>()).unwrap()
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor) {
    let mut pairs = actual.to_f64_vec().into_iter().zip(expected.to_f64_vec());
    let is_close =
        actual.ty() == expected.ty() && pairs.all(|(a, e)| (a - e).abs() <= 1e-5 * (1.0 + e.abs()));
    assert!(is_close, "{actual:?} is not {expected:?}");
}
