//! Traces a small `tch` network, prints its IR, and checks the simulated result against `tch`.
//!
//! `cargo xtask torch run --features tch --example trace`

use poptile::trace::{from_tch, to_tch};
use poptile::{Model, Options, Stage};
use tch::{Device, Kind, Tensor, nn};

fn main() -> poptile::Result<()> {
    let store = nn::VarStore::new(Device::Cpu);
    let root = store.root();
    let net = nn::seq()
        .add(nn::conv2d(&root / "conv", 1, 16, 3, Default::default()))
        .add_fn(|x| x.relu().max_pool2d_default(2).flatten(1, -1))
        .add(nn::linear(&root / "classify", 16 * 13 * 13, 10, Default::default()))
        .add_fn(|x| x.log_softmax(-1, Kind::Float));
    let images = Tensor::randn([4, 1, 28, 28], (Kind::Float, Device::Cpu));

    let executable = Model::trace_module(&net, &store, &images)?.compile(&Options::new())?;
    println!("{}", executable.stage(Stage::Ir));

    let mut session = executable.session()?;
    let simulated = to_tch(&session.run(&[from_tch(&images)?.view()])?[0])?;
    let difference = (simulated - images.apply(&net)).abs().max().double_value(&[]);
    println!("{}\n\nThe largest difference from tch is {difference:.1e}.", session.report());
    Ok(())
}
