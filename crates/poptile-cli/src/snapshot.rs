//! `poptile snapshot`.

use std::path::PathBuf;

use clap::Args;
use poptile::{SnapshotMode, SnapshotOptions, Stage};

use crate::arguments::Common;
use crate::output::print_diff;
use crate::{Failure, Job};

#[derive(Args)]
pub struct Snapshot {
    /// The folder of this model's snapshots. Missing ones are written
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,

    /// Make the snapshots match the model
    #[arg(long, conflicts_with = "check")]
    accept: bool,

    /// Write nothing, and fail if a snapshot is missing, as CI should
    #[arg(long)]
    check: bool,

    /// The stages to compare [default: all]
    #[arg(long, value_name = "STAGE,...", value_delimiter = ',')]
    stages: Vec<Stage>,

    /// Fail if a call takes more cycles
    #[arg(long, value_name = "N")]
    max_cycles: Option<u64>,

    /// Fail if the fullest tile needs more bytes
    #[arg(long, value_name = "N")]
    max_tile_bytes: Option<usize>,

    #[command(flatten)]
    common: Common,
}

pub(crate) fn snapshot(given: &Snapshot) -> Result<(), Failure> {
    let mode = match (given.accept, given.check) {
        (true, _) => SnapshotMode::Accept,
        (_, true) => SnapshotMode::Check,
        _ => SnapshotMode::Compare,
    };
    let wanted = SnapshotOptions::new()
        .mode(mode)
        .stages(given.stages.iter().copied())
        .max_cycles(given.max_cycles.unwrap_or(u64::MAX))
        .max_tile_bytes(given.max_tile_bytes.unwrap_or(usize::MAX));
    let outcome = Job::new(&given.common)?.review()?.snapshot(&given.dir, &wanted)?;
    print_diff(&outcome.to_string())?;
    match (outcome.passed(), given.accept || outcome.changed.is_empty()) {
        (true, _) => Ok(()),
        (false, true) => Err(Failure::Refused("the snapshot check has failed".into())),
        (false, false) => Err(Failure::Refused(
            "the snapshots differ; if that is meant, run again with --accept".into(),
        )),
    }
}
