//! Trains a small `tch` CNN on the simulated chip to tell which way the stripes of an image run.
//!
//! `cargo xtask torch run --features tch --example train`

use std::error::Error;
use std::f64::consts::{FRAC_PI_4, TAU};

use indicatif::{ProgressBar, ProgressStyle};
use poptile::trace::{from_tch, to_tch};
use poptile::{Adam, Model, Options, Training};
use tch::nn::{self, ModuleT};
use tch::{Device, Kind, Tensor};

const FLOAT: (Kind, Device) = (Kind::Float, Device::Cpu);
const SIDE: i64 = 12;
const BATCH: i64 = 32;
const STEPS: u64 = 100;

/// Noisy stripes in one of four directions, and those directions.
fn batch(count: i64) -> [Tensor; 2] {
    let labels = Tensor::randint(4, [count], (Kind::Int64, Device::Cpu));
    let angles = labels.to_kind(Kind::Float).view([count, 1, 1, 1]) * FRAC_PI_4;
    let steps = Tensor::arange(SIDE, FLOAT);
    let across = angles.cos() * &steps + angles.sin() * steps.unsqueeze(1);
    let stripes = (across * 1.5 + Tensor::rand([count, 1, 1, 1], FLOAT) * TAU).sin();
    [stripes.randn_like() * 0.7 + stripes, labels]
}

fn main() -> Result<(), Box<dyn Error>> {
    tch::manual_seed(0);
    let store = nn::VarStore::new(Device::Cpu);
    let root = store.root();
    let net = nn::seq_t()
        .add(nn::conv2d(&root / "conv", 1, 8, 3, Default::default()))
        .add(nn::batch_norm2d(&root / "norm", 8, Default::default()))
        .add_fn_t(|x, train| x.relu().max_pool2d_default(2).flatten(1, -1).dropout(0.2, train))
        .add(nn::linear(&root / "classify", 8 * 5 * 5, 4, Default::default()));

    // Each call of this program is a whole step: forward, backward and update.
    let loss = |x: &[Tensor]| vec![net.forward_t(&x[0], true).cross_entropy_for_logits(&x[1])];
    let options = Options::new().training(Training::new(Adam::new(0.01)));
    let mut session = Model::trace(loss, &store, &batch(BATCH))?.compile(&options)?.session()?;

    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}")?;
    let bar = ProgressBar::new(STEPS).with_style(style);
    for _ in 0..STEPS {
        let [images, labels] = batch(BATCH);
        let outputs = session.run(&[from_tch(&images)?.view(), from_tch(&labels)?.view()])?;
        bar.set_message(format!("loss {:.3}", outputs[0].to_f64_vec()[0]));
        bar.inc(1);
    }
    bar.finish();

    // The weights have stayed on the tiles. Bring them back, and let `tch` judge them.
    for (name, mut variable) in store.variables() {
        let trained = to_tch(&session.weight(&name)?)?;
        tch::no_grad(|| variable.copy_(&trained));
    }
    let [images, labels] = batch(1000);
    let accuracy = net.forward_t(&images, false).accuracy_for_logits(&labels).double_value(&[]);
    println!("{:.1}% of 1,000 new images are classified correctly.", 100.0 * accuracy);
    assert!(accuracy > 0.95, "the network has not learned");
    Ok(())
}
