//! Saved executables from Python.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use poptile_graph::Weights;
use pyo3::prelude::*;

use crate::executable::parse_training;
use crate::executable::{Executable, borrow_all};
use crate::supervise::Watch;
use crate::tensors::{Array, Data};

/// Saves the executable with these weights, and with the numbers of `training`.
#[pyfunction]
pub fn save(
    py: Python,
    executable: &Executable,
    path: PathBuf,
    weights: BTreeMap<String, Data>,
    attachments: BTreeMap<String, Data>,
    training: Option<&str>,
) -> PyResult<()> {
    let (mut weights, attachments) = (borrow_all(weights)?, borrow_all(attachments)?);
    Arc::<Watch>::default().supervise(py, None, || {
        if let Some(json) = training {
            weights.extend(parse_training(json)?.settings()?);
        }
        executable
            .0
            .with_weights(weights)?
            .with_attachments(Weights::from_iter(attachments))
            .save(path)
    })
}

type Arrays = BTreeMap<String, Array>;

/// The executable as it was before it had weights, and copies of those and of the attachments.
#[pyfunction]
pub fn load(py: Python, path: PathBuf) -> PyResult<(Executable, Arrays, Arrays)> {
    let copies = |tensors: Weights| -> poptile::Result<Arrays> {
        let copy = |(name, tensor): (_, poptile::Tensor)| {
            Ok((name, Array::of_fresh(&tensor.view().to_tensor()?)))
        };
        tensors.into_iter().map(copy).collect()
    };
    Arc::<Watch>::default().supervise(py, None, || {
        let (bare, [weights, attachments]) = poptile::Executable::load(path)?.unpacked();
        Ok((Executable(bare), copies(weights)?, copies(attachments)?))
    })
}
