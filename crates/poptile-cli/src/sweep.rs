//! `poptile sweep`.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use poptile::{DType, File, Options, SweepOptions};

use crate::Failure;
use crate::arguments::{Grid, Sweep};
use crate::inputs::{self, Offered, Wanted};
use crate::job::{target, tuned, weights};
use crate::output::{ensure_apart, print};

pub(crate) fn sweep(Sweep { common, out, json }: &Sweep) -> Result<(), Failure> {
    for path in out {
        poptile::Sweep::check_path(path).map_err(|error| Failure::Usage(error.to_string()))?;
        ensure_apart(path, &common.model)?;
    }
    let grid = grid(&common.hardware)?;
    let File::Model(mut model) = File::load(&common.model)? else {
        let file = common.model.display();
        return Err(Failure::Usage(format!("{file} is already compiled; sweep the model itself")));
    };
    model.set_weights(weights(common)?)?;
    let offered = Offered::read(common)?;
    model = offered.overriding(&model)?;
    let wanted = Wanted::by(&model, &common.tuning);
    let (types, values) = inputs::resolve(&wanted, offered)?;
    let has_one_shape = wanted.batches == 1 && common.hardware.batch_sizes.is_empty();
    if let Some(values) = values.filter(|_| has_one_shape) {
        model = model.specialize(&values)?.0;
    }

    let (options, bar) = with_progress_bar(tuned(common).input_types(types));
    let sweep = model.sweep(&options, &grid);
    bar.finish_and_clear();
    let sweep = sweep?.named(common.model.file_name().unwrap_or_default().to_string_lossy());

    print(&if *json { sweep.json() } else { format!("{sweep}\n") })?;
    for path in out {
        sweep.save(path).map_err(|error| Failure::Refused(format!("cannot write {error}")))?;
    }
    match sweep.rows().iter().all(|row| row.refusal.is_some()) {
        true => Err(Failure::Refused("every point was refused".into())),
        false => Ok(()),
    }
}

fn grid(Grid { batch_sizes, ipus, precisions, targets }: &Grid) -> Result<SweepOptions, Failure> {
    // Rows call a target what the user did, since files need not name their chips.
    let named = |chip: &PathBuf| {
        let mut target = target(chip)?;
        target.name = chip.display().to_string();
        Ok(target)
    };
    let targets = targets.iter().map(named).collect::<Result<Vec<_>, Failure>>()?;
    let precisions = precisions.iter().map(|name| name.parse());
    Ok(SweepOptions::new()
        .batch_sizes(batch_sizes.iter().map(|size| size.get()))
        .ipus(ipus.iter().copied())
        .precisions(precisions.collect::<poptile::Result<Vec<DType>>>()?)
        .targets(targets))
}

/// The bar counts points. It is drawn on standard error, if that is a terminal.
fn with_progress_bar(options: Options) -> (Options, ProgressBar) {
    let style = ProgressStyle::with_template("Sweeping {wide_bar} {pos}/{len} {elapsed}");
    let bar = ProgressBar::new(1).with_style(style.expect("the template is valid"));
    bar.enable_steady_tick(Duration::from_millis(500));
    let shown = bar.clone();
    let options = options.on_progress(move |progress| {
        if progress.phase == "sweep" {
            shown.set_length(progress.total as u64);
            shown.set_position(progress.done as u64);
        }
        ControlFlow::Continue(())
    });
    (options, bar)
}
