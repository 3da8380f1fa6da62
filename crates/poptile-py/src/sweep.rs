//! The results of a sweep, whose reviews Python makes.

use std::path::PathBuf;

use poptile::{Result, SweepPoint};
use pyo3::prelude::*;

use crate::errors::guarded;
use crate::review::Review;

/// A batch size, and the text of the chip count, the precision and the target.
type Point = (usize, String, String, String);

fn parsed((batch_size, ipus, precision, target): Point) -> Result<SweepPoint> {
    Ok(SweepPoint::new(batch_size, ipus.parse()?, precision.parse()?, target))
}

#[pyclass(frozen, module = "poptile._native")]
pub struct SweepRow(poptile::SweepRow);

#[pymethods]
impl SweepRow {
    #[staticmethod]
    fn of(point: Point, review: &Review) -> PyResult<SweepRow> {
        guarded(|| Ok(SweepRow(poptile::SweepRow::of(parsed(point)?, &review.0))))
    }

    #[staticmethod]
    fn refused(point: Point, reason: String) -> PyResult<SweepRow> {
        guarded(|| Ok(SweepRow(poptile::SweepRow::refused(parsed(point)?, reason))))
    }
}

#[pyclass(frozen, module = "poptile._native")]
pub struct Sweep(poptile::Sweep);

#[pymethods]
impl Sweep {
    #[new]
    fn new(name: &str, rows: Vec<PyRef<SweepRow>>) -> Sweep {
        Sweep(poptile::Sweep::new(rows.iter().map(|row| row.0.clone()).collect()).named(name))
    }

    fn table(&self) -> PyResult<String> {
        guarded(|| Ok(self.0.to_string()))
    }

    fn json(&self) -> PyResult<String> {
        guarded(|| Ok(self.0.json()))
    }

    fn svg(&self) -> PyResult<String> {
        guarded(|| Ok(self.0.svg()))
    }

    fn save(&self, path: PathBuf) -> PyResult<()> {
        guarded(|| self.0.save(path))
    }
}
