//! A model traced through `tch` runs and trains on the tiles.

use poptile::trace::{from_tch, to_tch};
use poptile::{Adam, Model, Options, Sgd, Training};
use tch::nn::{self, ModuleT, OptimizerConfig, VarStore};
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

/// Five steps on the tiles give the losses, weights and statistics that `tch` gives.
fn follows(config: impl OptimizerConfig, rate: f64, training: Training) {
    let store = VarStore::new(Device::Cpu);
    let root = store.root();
    // Before a batch norm, a bias's gradient is all rounding error, which Adam would follow.
    let unbiased = nn::ConvConfig { bias: false, ..Default::default() };
    let net = nn::seq_t()
        .add(nn::conv2d(&root / "conv", 2, 4, 3, unbiased))
        .add(nn::batch_norm2d(&root / "norm", 4, Default::default()))
        .add_fn(|x| x.tanh().flatten(1, -1))
        .add(nn::linear(&root / "fc", 4 * 4 * 4, 3, Default::default()));
    let _frozen = store.variables()["fc.bias"].set_requires_grad(false);
    let loss =
        |batch: &[Tensor]| net.forward_t(&batch[0], true).cross_entropy_for_logits(&batch[1]);
    let batch = || {
        let images = Tensor::randn([8, 2, 6, 6], (Kind::Float, Device::Cpu));
        [images, Tensor::randint(3, [8], (Kind::Int64, Device::Cpu))]
    };
    let model = Model::trace(|batch| vec![loss(batch)], &store, &batch()).unwrap();
    let mut session = model.compile(&Options::new().training(training)).unwrap().session().unwrap();

    let mut optimizer = config.build(&store, rate).unwrap();
    for _ in 0..5 {
        let batch = batch();
        let [images, labels] = batch.each_ref().map(|tensor| from_tch(tensor).unwrap());
        let ours = session.run(&[images.view(), labels.view()]).unwrap()[0].to_f64_vec()[0];
        let theirs = loss(&batch);
        optimizer.backward_step(&theirs);
        assert!((ours - theirs.double_value(&[])).abs() < 1e-4, "{ours} is not {theirs}");
    }
    for (name, theirs) in store.variables() {
        let ours = to_tch(&session.weight(&name).unwrap()).unwrap();
        assert!(ours.allclose(&theirs, 1e-4, 1e-5, false), "{name}: {ours} is not {theirs}");
    }
}

#[test]
fn training_follows_the_optimizers_of_tch() {
    let sgd = nn::Sgd { momentum: 0.9, wd: 0.01, ..Default::default() };
    follows(sgd, 0.05, Training::new(Sgd::new(0.05).momentum(0.9).weight_decay(0.01)));
    follows(nn::Adam::default(), 0.001, Training::new(Adam::new(0.001)));
}

#[test]
fn a_traced_dropout_draws_anew_in_each_call() {
    let ones = [Tensor::ones([10_000], (Kind::Float, Device::Cpu))];
    let store = VarStore::new(Device::Cpu);
    let model = Model::trace(|x| vec![x[0].dropout(0.5, true)], &store, &ones).unwrap();
    let mut session = model.compile(&Options::new()).unwrap().session().unwrap();
    let input = from_tch(&ones[0]).unwrap();
    let calls = [(); 2].map(|()| session.run(&[input.view()]).unwrap()[0].to_f64_vec());
    assert_ne!(calls[0], calls[1]);
    for call in calls {
        assert!(call.iter().all(|&value| value == 0.0 || value == 2.0));
        assert!((call.iter().sum::<f64>() - 10_000.0).abs() < 500.0);
    }
}

/// The weight after one step on the output at `objective`, from `[1, 2]` with inputs of ones.
fn stepped(
    objective: usize,
    forward: impl Fn(&Tensor, &Tensor) -> Vec<Tensor>,
) -> poptile::Result<Vec<f64>> {
    let store = VarStore::new(Device::Cpu);
    let weight = store.root().var_copy("w", &Tensor::from_slice(&[1f32, 2.0]));
    let ones = [Tensor::ones([2], (Kind::Float, Device::Cpu))];
    let model = Model::trace(|x| forward(&x[0], &weight), &store, &ones)?;
    assert!(!weight.grad().defined() && weight.double_value(&[1]) == 2.0);
    model.compile(&Options::new()).expect("inference needs no gradient");
    let training = Training::new(Sgd::new(1.0)).objective(objective);
    let mut session = model.compile(&Options::new().training(training))?.session()?;
    session.run(&[from_tch(&ones[0])?.view()])?;
    Ok(session.weight("w")?.to_f64_vec())
}

#[test]
fn no_grad_is_refused_where_it_changes_the_gradient() -> poptile::Result<()> {
    let is_refused = |result: poptile::Result<_>| {
        result.is_err_and(|error| error.to_string().contains("tch::no_grad in the closure"))
    };
    assert!(is_refused(stepped(0, |x, w| vec![w * tch::no_grad(|| x * w)])));
    assert!(is_refused(stepped(0, |x, w| vec![tch::no_grad(|| x * w)])));
    assert!(is_refused(stepped(0, |x, w| vec![(w * tch::no_grad(|| x * w)).softmax(0, None)])));
    let with_metric = |x: &Tensor, w: &Tensor| vec![x * w, tch::no_grad(|| w * w), x.gt(0)];
    assert!(is_refused(stepped(1, with_metric)));
    assert_eq!(stepped(0, with_metric)?, [0.0, 1.0]);
    assert_eq!(stepped(0, |x, w| vec![w * tch::no_grad(|| x * 3)])?, [-2.0, -1.0]);
    assert_eq!(stepped(0, |x, w| vec![w * (x * w).detach()])?, [0.0, 0.0]);

    let noise = |x: &Tensor| x.rand_like() + 1;
    assert!(is_refused(stepped(0, |x, w| vec![w * noise(x) + tch::no_grad(|| w * w)])));
    assert_eq!(stepped(0, |x, w| vec![w * noise(x).floor() + noise(x) * w.detach()])?, [0.0, 1.0]);
    Ok(())
}
