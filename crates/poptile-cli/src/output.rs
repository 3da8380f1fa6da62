//! Writing to the terminal and to files.

use std::io::{ErrorKind, Write};
use std::path::Path;

use clap::builder::styling::{AnsiColor, Style};

use crate::Failure;

/// Writes to standard output. A reader that has seen enough, as `head` has, is no error.
pub fn print(text: &str) -> Result<(), Failure> {
    checked(std::io::stdout().write_all(text.as_bytes()))
}

pub fn print_json(json: serde_json::Result<String>) -> Result<(), Failure> {
    print(&json_line(json)?)
}

pub fn json_line(json: serde_json::Result<String>) -> Result<String, Failure> {
    Ok(json.map_err(|error| Failure::Refused(error.to_string()))? + "\n")
}

/// Prints after writing `files`. If one of them is standard output, the text goes to standard
/// error, so that it does not become a part of the file.
pub fn print_beside(files: &[&Path], text: &str) -> Result<(), Failure> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        let identity = |path: &Path| path.metadata().ok().map(|facts| (facts.dev(), facts.ino()));
        let output = identity(Path::new("/dev/stdout"));
        if output.is_some() && files.iter().any(|file| identity(file) == output) {
            return checked(std::io::stderr().write_all(text.as_bytes()));
        }
    }
    print(text)
}

/// The same for text with diffs in it. They get colours on a terminal, unless `NO_COLOR` is set.
pub fn print_diff(text: &str) -> Result<(), Failure> {
    let coloured = |line: &str| {
        let style = match line.as_bytes() {
            [b'+', ..] => AnsiColor::Green.on_default(),
            [b'-', ..] => AnsiColor::Red.on_default(),
            [b'@', ..] => AnsiColor::Cyan.on_default(),
            [b'=', ..] => Style::new().bold(),
            _ => Style::new(),
        };
        format!("{style}{line}{style:#}\n")
    };
    checked(anstream::stdout().write_all(text.lines().map(coloured).collect::<String>().as_bytes()))
}

/// Tells the user something on standard error, so that standard output stays as it is.
pub fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "note: {text}");
}

pub fn write_file(path: &Path, bytes: &[u8]) -> Result<(), Failure> {
    poptile::write_whole(path, &[bytes])
        .map_err(|error| Failure::Refused(format!("cannot write {error}")))
}

/// Refuses to write over the model.
pub fn ensure_apart(out: &Path, model: &Path) -> Result<(), Failure> {
    match (out.canonicalize(), model.canonicalize()) {
        (Ok(first), Ok(second)) if first == second => Err(Failure::Usage(format!(
            "{} is the model itself; write another file",
            out.display()
        ))),
        _ => Ok(()),
    }
}

fn checked(written: std::io::Result<()>) -> Result<(), Failure> {
    match written {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Refused(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}
