//! Prints a built-in chip as TOML, edits it, and writes a page that compares the two chips.
//!
//! `cargo run --example custom_chip [PAGE.html]`

use std::error::Error;
use std::path::{Path, PathBuf};

use poptile::{Model, Options, Target};

fn main() -> Result<(), Box<dyn Error>> {
    let toml = Target::named("mk2")?.to_toml();
    println!("{toml}");
    let edited = toml.replace("tiles = 1472", "tiles = 2").replace("\"mk2\"", "\"two tiles\"");

    let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/models");
    let model = Model::load(models.join("attention.pt2"))?;
    let review = |target| model.review(&Options::new().target(target));
    let stock = review(Target::named("mk2")?)?.named("attention on mk2");
    let small = review(Target::from_toml(&edited)?)?.named("attention on two tiles");

    let default = || std::env::temp_dir().join("custom_chip.html");
    let page = std::env::args_os().nth(1).map_or_else(default, PathBuf::from);
    std::fs::write(&page, stock.html_against(&small))?;
    let [before, after] = [&stock, &small].map(|review| review.report().cycles.total);
    println!("{before} cycles become {after}; see {}", page.display());
    Ok(())
}
