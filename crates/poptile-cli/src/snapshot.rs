//! `poptile snapshot`.

use poptile::{SnapshotMode, SnapshotOptions};

use crate::arguments::Snapshot;
use crate::output::print_diff;
use crate::{Failure, Job};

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
