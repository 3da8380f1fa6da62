//! Runs a saved executable. This needs none of the compiler:
//!
//! ```sh
//! cargo run -p poptile --no-default-features --example run_saved -- model.ptile input.npy
//! ```

use poptile::{Executable, Result, Tensor, npy};

const MODELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/models");

fn main() -> Result<()> {
    let mut paths: Vec<_> = std::env::args_os().skip(1).collect();
    if paths.is_empty() {
        paths = ["mlp.ptile", "mlp.input.npy"].map(|name| format!("{MODELS}/{name}").into()).into();
    }
    let executable = Executable::load(&paths[0])?;
    let inputs = paths[1..].iter().map(npy::read).collect::<Result<Vec<_>>>()?;
    let mut session = executable.session()?;
    let outputs = session.run(&inputs.iter().map(Tensor::view).collect::<Vec<_>>())?;
    for (port, tensor) in executable.outputs().iter().zip(outputs.iter()) {
        println!("{} = {tensor:?}", port.name);
    }
    println!("{}", session.report());
    Ok(())
}
