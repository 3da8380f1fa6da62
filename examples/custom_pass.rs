//! Adds a pass, stops after it to see what it did, and skips a built-in pass to see what that
//! saves.
//!
//! `cargo run --example custom_pass`

use std::path::Path;

use poptile::extend::{Argument, Pass};
use poptile::{Model, Options};

fn main() -> poptile::Result<()> {
    let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/models");
    let model = Model::load(models.join("conv_block.pt"))?;

    // Caps each activation at 6, as quantised networks do.
    let relu6 = Pass::new("relu6", |b, op| {
        if op.name() != "Relu" {
            return Ok(None);
        }
        let x = op.operand(b, 0)?;
        Ok(Some(vec![b.op("aten.clamp", [x.into(), Argument::Int(0), Argument::Int(6)])?]))
    });
    let options = Options::new().pass(relu6);
    println!("passes: {}\n", options.pass_names().join(", "));
    println!("{}", model.after_pass("relu6", &options)?.diff());

    let unfused = options.clone().skip_pass("fuse_elementwise");
    for (what, options) in [("with every pass", options), ("without fusion", unfused)] {
        println!("{what}: {} cycles", model.compile(&options)?.report().cycles.total);
    }
    Ok(())
}
