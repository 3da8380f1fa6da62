//! `poptile report`.

use std::ffi::OsString;
use std::path::Path;

use clap::Parser;
use poptile::Review;

use crate::arguments::{Cli, Command, Common, Report};
use crate::output::{ensure_apart, print_beside, write_file};
use crate::{Failure, Job};

/// `line` is the whole command line, of which `given` is the reading.
pub(crate) fn report(given: &Report, line: &[OsString]) -> Result<(), Failure> {
    let files: Vec<_> = [&*given.out].into_iter().chain(given.trace.as_deref()).collect();
    for out in &files {
        ensure_apart(out, &given.common.model)?;
    }
    let first = review(&given.common, &[])?;
    let page = if given.against.is_none() && given.changes.is_empty() {
        first.html()
    } else {
        let shared = line.iter().take_while(|word| *word != "--");
        let mut second =
            match Cli::try_parse_from(shared.chain(&given.changes)).map(|cli| cli.command) {
                Ok(Command::Report(second)) => second.common,
                Ok(_) => unreachable!("the line starts as it did"),
                Err(error) => {
                    let text = error.to_string();
                    let why = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
                    return Err(Failure::Usage(format!("after `--`: {why}")));
                }
            };
        second.model = given.against.clone().unwrap_or(second.model);
        first.html_against(&review(&second, &given.changes)?)
    };
    write_file(&given.out, page.as_bytes())?;
    given.trace.iter().try_for_each(|path| write_file(path, first.trace().as_bytes()))?;
    let verdict = if first.report().fits { "" } else { "the model does not fit\n" };
    print_beside(&files, &format!("{}\n{verdict}wrote {}\n", first.report(), given.out.display()))
}

/// It is named after its file, without the folder, and then the words that set it apart.
fn review(common: &Common, changes: &[OsString]) -> Result<Review, Failure> {
    let words = [common.model.as_os_str()].into_iter().chain(changes.iter().map(|word| &**word));
    let words = words.map(|word| Path::new(word).file_name().unwrap_or(word).to_string_lossy());
    Ok(Job::new(common)?.review()?.named(words.collect::<Vec<_>>().join(" ")))
}
