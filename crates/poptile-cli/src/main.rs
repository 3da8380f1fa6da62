//! The `poptile` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    poptile_cli::main(std::env::args_os()).into()
}
