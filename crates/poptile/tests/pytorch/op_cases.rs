//! Every aten op, in every form of file, gives PyTorch's results on the tiles.

use std::path::Path;

use poptile::{Mode, Options, Result};

use crate::case::{Case, model_files};

#[test]
fn every_case_gives_pytorchs_results() {
    let mut all = Vec::new();
    for file in model_files() {
        let found = faults(&file).unwrap_or_else(|error| vec![error.to_string()]);
        all.extend(found.into_iter().map(|fault| format!("{}: {fault}", file.display())));
    }
    assert!(all.is_empty(), "{} faults:\n{}", all.len(), all.join("\n"));
}

/// As a user would run it; and cut finely, since cases this small otherwise stay on one tile.
fn faults(file: &Path) -> Result<Vec<String>> {
    let case = Case::load(file)?;
    let (plain, fine) =
        (case.compile(Options::new())?, case.compile(Options::new().finest_split(true))?);
    let mut faults = Vec::new();
    for (executable, mode) in
        [(&plain, Mode::Tiles), (&plain, Mode::Evaluate), (&fine, Mode::Strict)]
    {
        faults.extend(
            case.faults(&case.run(executable, mode)?)
                .iter()
                .map(|fault| format!("{mode:?}: {fault}")),
        );
    }
    if case.run(&fine, Mode::Tiles)? != case.run(&fine, Mode::Strict)? {
        faults.push("tiles and strict give different bits".to_owned());
    }
    Ok(faults)
}
