//! `poptile show`.

use crate::arguments::Show;
use crate::output::{print, print_diff};
use crate::{Failure, Job, Subject};

pub(crate) fn show(show: &Show) -> Result<(), Failure> {
    let (model, options) = match (Job::new(&show.common)?.subject, show.stage) {
        (Subject::Model(model, options), _) => (model, options),
        (Subject::Saved(executable), Some(stage)) => {
            let review = executable.review().source_lines(show.source_lines);
            return print(&if show.dot { review.dot(stage)? } else { review.stage(stage) });
        }
        (Subject::Saved(_), None) => {
            return Err(Failure::Usage("--after needs the model, not its executable".into()));
        }
    };
    let options = &options.source_lines(show.source_lines);
    if let Some(stage) = show.stage {
        return print(&if show.dot {
            model.dot(stage, options)
        } else {
            model.stage(stage, options)
        }?);
    }
    let (name, names) = (show.after.as_deref().unwrap_or_default(), options.pass_names());
    if !names.contains(&name) {
        return Err(Failure::Usage(format!(
            "there is no pass `{name}`{}; the passes are {}",
            poptile::suggestion(name, &names),
            names.join(", ")
        )));
    }
    let pass = model.after_pass(name, options)?;
    match (show.diff.then(|| pass.diff()), show.dot) {
        (Some(diff), _) if diff.is_empty() => print(&format!("{name} changes nothing\n")),
        (Some(diff), _) => print_diff(&diff),
        (None, true) => print(&pass.dot()),
        (None, false) => print(&pass.after()),
    }
}
