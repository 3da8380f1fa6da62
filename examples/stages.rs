//! Prints every stage of a model, compiled for a chip of four tiles so that its exchanges show.
//!
//! `cargo run --example stages [MODEL]`

use std::path::{Path, PathBuf};

use poptile::{Model, Options, Stage, Target};

fn main() -> poptile::Result<()> {
    let sample = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/models/mlp.pt2");
    let model = Model::load(std::env::args_os().nth(1).map_or_else(sample, PathBuf::from))?;
    let options = Options::new().target(Target::from_toml("tiles = 4")?).finest_split(true);
    let executable = model.compile(&options)?;
    for &stage in Stage::ALL {
        println!("{}", executable.stage(stage));
    }
    Ok(())
}
