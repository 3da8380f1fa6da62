//! Fit and speed over batch sizes, chip counts, precisions and targets.
//!
//! `grid` reviews each point for a [`Model`](crate::Model); Python has a loop of its own, since it
//! captures each point anew. All that follows from the reviews is made here, for both.

mod grid;
mod plot;
mod row;
mod scale;
mod table;

use std::fmt;
use std::path::Path;

use poptile_graph::{Result, invalid};
use serde::Serialize;

pub use self::grid::SweepOptions;
pub use self::row::{Sizing, SweepPoint, SweepRow};
use crate::files::write_whole;
use crate::{Model, Options};

/// The fit, throughput and latency of one model at several points. It displays as a table, and
/// serializes to what `poptile sweep --json` prints.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Sweep {
    name: String,
    /// A position among the rows.
    best: Option<usize>,
    rows: Vec<SweepRow>,
}

impl Model {
    /// Reviews the model at each point of `grid`, and otherwise under `options`. Nothing runs, and
    /// no weight needs a value. A point that does not fit, or is refused, is a row that says so.
    ///
    /// [`Options::on_progress`] also hears of the phase `sweep`, whose units are the points.
    ///
    /// ```
    /// use poptile::{DType, Model, Options, SweepOptions};
    ///
    /// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/models/mlp.pt2");
    /// let grid = SweepOptions::new().precisions([DType::F32, DType::F16]);
    /// let sweep = Model::load(path)?.sweep(&Options::new(), &grid)?;
    /// assert!(sweep.rows().len() == 2 && sweep.best().is_some());
    /// println!("{sweep}");
    /// # Ok::<(), poptile::Error>(())
    /// ```
    pub fn sweep(&self, options: &Options, grid: &SweepOptions) -> Result<Sweep> {
        grid.rows(self, options).map(Sweep::new)
    }
}

impl Sweep {
    #[doc(hidden)]
    pub fn new(rows: Vec<SweepRow>) -> Sweep {
        let ranked = rows.iter().enumerate().filter_map(|(at, row)| {
            Some((row.samples_per_second?, row.sizing.as_ref()?.chips, at))
        });
        let best = ranked.min_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        Sweep { name: "model".to_owned(), best: best.map(|(_, _, at)| at), rows }
    }

    /// What the plot and the JSON call the model.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Sweep {
        Sweep { name: name.into(), ..self }
    }

    /// One for each point: by target, then chips, then precision, then batch size.
    pub fn rows(&self) -> &[SweepRow] {
        &self.rows
    }

    /// Of the rows that fit, the one with the most samples a second. Of equal ones, it is the
    /// first with the fewest chips.
    pub fn best(&self) -> Option<&SweepRow> {
        self.best.map(|at| &self.rows[at])
    }

    /// The name, the rows, and the position of the best, as JSON.
    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a sweep has no map with other keys than text")
            + "\n"
    }

    /// A plot of throughput, latency and memory. It is one file, and needs no network.
    pub fn svg(&self) -> String {
        plot::svg(&self.name, &self.rows, self.best)
    }

    /// Writes the plot or the JSON, as the path ends in `.svg` or `.json`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        write_whole(path, &[Sweep::text_for(path)?(self).as_bytes()])
    }

    /// Refuses a path that [`Sweep::save`] has no format for.
    #[doc(hidden)]
    pub fn check_path(path: &Path) -> Result<()> {
        Sweep::text_for(path).map(drop)
    }

    fn text_for(path: &Path) -> Result<fn(&Sweep) -> String> {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("svg") => Ok(Sweep::svg),
            Some("json") => Ok(Sweep::json),
            _ => Err(invalid!("a sweep is saved as .svg or .json, but got {}", path.display())),
        }
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&table::text(&self.rows, self.best))
    }
}
