//! Embeds the compiler: loads a model, asks whether it fits two chips, runs it, and swaps a weight.
//!
//! `cargo run --example embed`

use std::path::Path;

use poptile::{Error, Model, Options, Target, Tensor, npy};

fn main() -> poptile::Result<()> {
    let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/models");
    let model = Model::load(models.join("conv_block.pt"))?;

    let cramped = Target::from_toml("tiles = 2\nbytes_per_tile = 512")?;
    match model.compile(&Options::new().target(cramped)) {
        Err(Error::DoesNotFit(why)) => println!("On two tiles of 512 bytes, {why}\n"),
        other => println!("On two tiles of 512 bytes:\n{}\n", other?.report()),
    }

    let executable = model.compile(&Options::new())?;
    let mut session = executable.session()?;
    let image = npy::read(models.join("conv_block.input.npy"))?;
    println!("Poptile  {:?}", session.run(&[image.view()])?[0]);
    println!("PyTorch  {:?}", npy::read(models.join("conv_block.expected.npy"))?);
    println!("\n{}\n", session.report());

    // New weights need no recompile, even those that were folded into a convolution.
    for port in executable.weights().iter().filter(|port| port.name.ends_with("running_var")) {
        let variance = Tensor::new(&port.ty.shape, &vec![4.0f32; port.ty.elements()])?;
        session.set_weights([(&port.name, variance)])?;
        println!("With {} at 4: {:?}", port.name, session.run(&[image.view()])?[0]);
    }
    Ok(())
}
