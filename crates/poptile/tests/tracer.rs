//! A model traced through `tch` runs on the tiles.

use poptile::trace::{from_tch, to_tch};
use poptile::{Model, Options};
use tch::nn::{ModuleT, VarStore};
use tch::{Device, Kind, Tensor};

#[test]
fn resnet18_from_tch_fits_one_mk2_and_matches() {
    tch::manual_seed(0);
    let noise = |shape: [i64; 4]| Tensor::randn(shape, (Kind::Float, Device::Cpu));
    let store = VarStore::new(Device::Cpu);
    let net = tch::vision::resnet::resnet18(&store.root(), 1000);
    // Training passes move the batch norms' statistics away from 0 and 1.
    for _ in 0..3 {
        let _ = tch::no_grad(|| net.forward_t(&(noise([4, 3, 64, 64]) * 2 + 1), true));
    }
    let model = Model::trace_module(&net, &store, &noise([1, 3, 224, 224])).unwrap();
    let mut session = model.compile(&Options::new()).unwrap().session().unwrap();

    let image = noise([1, 3, 224, 224]);
    let ours = to_tch(&session.run(&[from_tch(&image).unwrap().view()]).unwrap()[0]).unwrap();
    let theirs = net.forward_t(&image, false);
    let error = ((ours - &theirs).abs().max() / theirs.abs().max()).double_value(&[]);
    println!("tch::vision ResNet-18: error {error:.1e} of the largest output");
    assert!(error <= 1e-4, "{error}");
    let report = session.report();
    let large: Vec<_> = report.ops.iter().filter(|op| op.macs >= 10_000_000).collect();
    assert!(large.len() == 17 && large.iter().all(|op| op.tiles >= 1000), "{large:#?}");
}
