//! Guarding a model with a folder of snapshots.
//!
//! The folder has `STAGE.txt` for each stage, and `layers.json` with the figures that they were
//! accepted at. Only stages are compared; the figures say what a change has cost.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write as _};
use std::io::ErrorKind;
use std::path::Path;

use poptile_graph::files::decode_text;
use poptile_graph::text::{Name, join};
use poptile_graph::{Error, Result};
use serde::{Deserialize, Serialize};

use super::diff::unified;
use crate::{Report, Review, Stage};

const FIGURES: &str = "layers.json";

/// The most lines of diff for the first stage that changed, and for each later one.
const MOST_LINES: [usize; 2] = [400, 20];

/// The most layers whose change is listed.
const MOST_LAYERS: usize = 12;

/// What may be written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SnapshotMode {
    /// Missing snapshots are written, unless another has changed.
    #[default]
    Compare,
    /// All are written, and no change is a failure.
    Accept,
    /// Nothing is written, and a missing snapshot is a failure.
    Check,
}

/// What [`Review::snapshot`] holds a model to. Setters chain.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SnapshotOptions {
    mode: SnapshotMode,
    stages: Vec<Stage>,
    max_cycles: Option<u64>,
    max_tile_bytes: Option<usize>,
}

impl SnapshotOptions {
    /// [`SnapshotMode::Compare`] on every stage, with no budget.
    pub fn new() -> SnapshotOptions {
        SnapshotOptions::default()
    }

    /// What may be written.
    pub fn mode(self, mode: SnapshotMode) -> SnapshotOptions {
        SnapshotOptions { mode, ..self }
    }

    /// Only these stages. With none, all that the model has.
    pub fn stages(self, stages: impl IntoIterator<Item = Stage>) -> SnapshotOptions {
        SnapshotOptions { stages: stages.into_iter().collect(), ..self }
    }

    /// Fails, in any mode, if a call takes more cycles.
    pub fn max_cycles(self, cycles: u64) -> SnapshotOptions {
        SnapshotOptions { max_cycles: Some(cycles), ..self }
    }

    /// Fails, in any mode, if the fullest tile needs more bytes.
    pub fn max_tile_bytes(self, bytes: usize) -> SnapshotOptions {
        SnapshotOptions { max_tile_bytes: Some(bytes), ..self }
    }
}

/// What [`Review::snapshot`] found and did. It displays as the diffs and their cost.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct SnapshotOutcome {
    /// Each reason why it fails. There are none if it passes.
    pub failures: Vec<String>,
    /// The stages that differ from their snapshots, in order.
    pub changed: Vec<Stage>,
    /// Those whose snapshots were written.
    pub written: Vec<Stage>,
    text: String,
}

impl SnapshotOutcome {
    /// Whether nothing fails.
    pub fn passed(&self) -> bool {
        self.failures.is_empty()
    }
}

impl fmt::Display for SnapshotOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)?;
        if !self.written.is_empty() {
            writeln!(f, "wrote {}", join(&self.written, ", "))?;
        } else if self.passed() {
            writeln!(f, "no stage has changed")?;
        }
        self.failures.iter().try_for_each(|failure| writeln!(f, "failed: {failure}"))
    }
}

impl Review {
    /// Compares the stages with their snapshots in `folder`. It fails if the model does not fit.
    pub fn snapshot(
        &self,
        folder: impl AsRef<Path>,
        options: &SnapshotOptions,
    ) -> Result<SnapshotOutcome> {
        let (folder, mode) = (folder.as_ref(), options.mode);
        options.stages.iter().try_for_each(|&stage| self.stages.require(stage))?;
        let is_chosen = |stage: &Stage| {
            self.stages.has(*stage) && (options.stages.is_empty() || options.stages.contains(stage))
        };
        let file = |stage: Stage| folder.join(format!("{stage}.txt"));
        let (mut outcome, mut missing) = (SnapshotOutcome::default(), Vec::new());
        for stage in Stage::ALL.iter().copied().filter(is_chosen) {
            match read(&file(stage))?.map(|before| unified(&before, &self.stage(stage))) {
                None => missing.push(stage),
                Some(diff) if diff.is_empty() => {}
                Some(diff) => outcome.add_diff(stage, &diff),
            }
        }
        let (figures, figures_file) = (Figures::of(self.report()), folder.join(FIGURES));
        // Figures that do not read cost only their part of the message.
        let accepted =
            read(&figures_file)?.and_then(|text| serde_json::from_str::<Figures>(&text).ok());
        if let Some(accepted) = accepted.filter(|_| !outcome.changed.is_empty()) {
            outcome.text += &accepted.change_to(&figures);
        }

        if let Some(first) = outcome.changed.first().filter(|_| mode != SnapshotMode::Accept) {
            outcome.failures.push(format!("the model has changed, from the stage `{first}` on"));
        }
        if mode == SnapshotMode::Check && !missing.is_empty() {
            outcome.failures.push(format!(
                "{} has no snapshot of {}",
                folder.display(),
                join(&missing, ", ")
            ));
        }
        if mode == SnapshotMode::Accept
            || (mode == SnapshotMode::Compare && outcome.changed.is_empty())
        {
            outcome.written = Stage::ALL
                .iter()
                .copied()
                .filter(|x| missing.contains(x) || outcome.changed.contains(x))
                .collect();
            outcome
                .written
                .iter()
                .try_for_each(|&stage| write(&file(stage), &self.stage(stage)))?;
            if mode == SnapshotMode::Accept || !missing.is_empty() {
                let json = serde_json::to_string_pretty(&figures)
                    .map_err(|e| Error::internal(e.to_string()))?;
                write(&figures_file, &(json + "\n"))?;
            }
        }
        outcome.failures.extend(self.refusal().map(ToString::to_string));
        for (what, used, budget) in [
            ("a call takes {} cycles", figures.cycles, options.max_cycles),
            (
                "the fullest tile needs {} bytes",
                figures.max_tile_bytes,
                options.max_tile_bytes.map(|x| x as u64),
            ),
        ] {
            if let Some(budget) = budget.filter(|&budget| used > budget) {
                outcome.failures.push(format!(
                    "{}, and the budget is {budget}",
                    what.replace("{}", &used.to_string())
                ));
            }
        }
        Ok(outcome)
    }
}

impl SnapshotOutcome {
    fn add_diff(&mut self, stage: Stage, diff: &str) {
        let count = |sign: char| diff.lines().filter(|line| line.starts_with(sign)).count();
        let most = MOST_LINES[usize::from(!self.changed.is_empty())];
        let _ =
            writeln!(self.text, "=== {stage}: {} lines removed, {} added", count('-'), count('+'));
        diff.lines().take(most).for_each(|line| _ = writeln!(self.text, "{line}"));
        if let more @ 1.. = diff.lines().count().saturating_sub(most) {
            let _ = writeln!(self.text, "... and {more} more lines");
        }
        self.text.push('\n');
        self.changed.push(stage);
    }
}

/// The cycles and the memory of a compile.
#[derive(Serialize, Deserialize)]
struct Figures {
    cycles: u64,
    max_tile_bytes: u64,
    layers: BTreeMap<String, Layer>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Layer {
    cycles: u64,
    /// Its weights, and its temporaries at their peak.
    bytes: u64,
}

impl Figures {
    fn of(report: &Report) -> Figures {
        let layers = report.layers.iter().map(|layer| {
            let bytes = layer.weight_bytes.saturating_add(layer.temporary_bytes) as u64;
            (layer.scope.clone(), Layer { cycles: layer.cycles, bytes })
        });
        Figures {
            cycles: report.cycles.total,
            max_tile_bytes: report.memory.max_tile_bytes as u64,
            layers: layers.collect(),
        }
    }

    fn change_to(&self, new: &Figures) -> String {
        let change = |before: u64, after: u64| i128::from(after) - i128::from(before);
        let mut text = String::from("=== cost\n");
        for (what, before, after) in [
            ("cycles", self.cycles, new.cycles),
            ("fullest tile", self.max_tile_bytes, new.max_tile_bytes),
        ] {
            let share = 100.0 * change(before, after) as f64 / before.max(1) as f64;
            let _ = writeln!(text, "{what:<13}{before} to {after} ({share:+.1}%)");
        }
        let scopes: BTreeSet<_> = self.layers.keys().chain(new.layers.keys()).collect();
        let row = |scope: &String| {
            let [before, after] =
                [self, new].map(|all| all.layers.get(scope).copied().unwrap_or_default());
            let name =
                if scope.is_empty() { "(top module)".to_owned() } else { Name(scope).to_string() };
            (before != after).then(|| {
                (change(before.cycles, after.cycles), change(before.bytes, after.bytes), name)
            })
        };
        let mut rows: Vec<_> = scopes.into_iter().filter_map(row).collect();
        rows.sort_by_key(|&(cycles, bytes, _)| (-cycles.abs(), -bytes.abs()));
        if !rows.is_empty() {
            let _ = writeln!(text, " {:>12} {:>13}  layer", "cycles", "bytes");
        }
        for (cycles, bytes, name) in rows.iter().take(MOST_LAYERS) {
            let _ = writeln!(text, " {cycles:>+12} {bytes:>+13}  {name}");
        }
        if let more @ 1.. = rows.len().saturating_sub(MOST_LAYERS) {
            let _ = writeln!(text, "... and {more} more layers");
        }
        text + "\n"
    }
}

/// A file's text as it was written, whatever a checkout has done to its line ends.
fn read(path: &Path) -> Result<Option<String>> {
    match std::fs::read(path) {
        Ok(bytes) => {
            let text = decode_text(&bytes).map_err(|error| error.context(path.display()))?;
            Ok(Some(text.replace("\r\n", "\n")))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::io(path, error)),
    }
}

fn write(path: &Path, text: &str) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder).map_err(|error| Error::io(path, error))?;
    crate::files::write_whole(path, &[text.as_bytes()])
}
