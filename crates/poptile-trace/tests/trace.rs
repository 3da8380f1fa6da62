//! Traces `tch` code, and compares the IR's results with `tch`'s own.

use poptile_aten::{Captured, canonicalize};
use poptile_graph::{InputKind, Monitor};
use poptile_ir::{Evaluation, evaluate};
use poptile_trace::{from_tch, to_tch, trace, trace_module};
use tch::nn::{self, Module, VarStore};
use tch::{Device, Kind, Tensor};

const FLOAT: (Kind, Device) = (Kind::Float, Device::Cpu);

type Closure<'a> = &'a dyn Fn(&[Tensor]) -> Tensor;

#[test]
fn scopes_and_kinds_of_weights_come_from_the_var_store() {
    let store = VarStore::new(Device::Cpu);
    let net = tch::vision::resnet::resnet18(&store.root(), 10);
    let model = trace_module(&net, &store, &Tensor::zeros([1, 3, 32, 32], FLOAT)).unwrap();
    let graph = model.bind(&model.input_types().unwrap()).unwrap();
    assert!(graph.nodes().iter().any(|node| node.location.scope() == "layer2.0.downsample.0"));
    let kind = |name: &str| graph.inputs().iter().find(|input| input.name == name).unwrap().kind;
    assert_eq!(kind("fc.bias"), InputKind::Parameter);
    assert_eq!(kind("bn1.running_var"), InputKind::Buffer);
}

#[test]
fn a_closure_has_several_inputs_and_outputs() {
    let store = VarStore::new(Device::Cpu);
    let embedding = nn::embedding(store.root() / "embed", 9, 4, Default::default());
    let norm = nn::layer_norm(store.root() / "norm", vec![4], Default::default());
    let (small, large) = (Tensor::randn([4], FLOAT), Tensor::randn([4, 8], FLOAT));
    let forward = |x: &[Tensor]| {
        let hidden = norm.forward(&(embedding.forward(&x[0]) * &small + &x[1]));
        let mut padded = Tensor::zeros([4, 4], FLOAT);
        padded.narrow(0, 1, 3).copy_(&hidden.gelu("none"));
        padded += 0.5;
        vec![
            padded.matmul(&large).softmax(-1, Kind::Float),
            2.0 / (1.0 - hidden.tr() * 0.1),
            x[0].sum(Kind::Int64),
        ]
    };
    let inputs = [Tensor::from_slice(&[8i64, 0, 3]), Tensor::randn([4, 3], FLOAT).tr()];
    let model = trace(forward, &store, &inputs).unwrap();
    let (actual, expected) = (run(&model, &[&inputs[0], &inputs[1]]).outputs, forward(&inputs));
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(&expected).for_each(|(actual, expected)| assert_close(actual, expected));
}

#[test]
fn writes_are_captured_and_leave_the_originals_alone() {
    let store = VarStore::new(Device::Cpu);
    let total = store.root().ones_no_train("total", &[2]);
    let inputs = [Tensor::from_slice(&[-3f32, 4.0])];
    let forward =
        |x: &[Tensor]| vec![total.shallow_clone().g_add_(&x[0].shallow_clone().relu_()) * 2];
    let model = trace(forward, &store, &inputs).unwrap();
    assert_eq!(values(&total), [1.0, 1.0]);
    assert_eq!(values(&inputs[0]), [-3.0, 4.0]);

    let Evaluation { outputs, updates } = run(&model, &[&inputs[0]]);
    assert_eq!(outputs[0].to_f64_vec(), [2.0, 10.0]);
    let updates: Vec<_> = updates.iter().map(|(name, new)| (&**name, new.to_f64_vec())).collect();
    assert_eq!(updates, [("input0", vec![0.0, 4.0]), ("total", vec![1.0, 5.0])]);
}

#[test]
fn values_read_into_rust_are_refused() {
    let store = VarStore::new(Device::Cpu);
    let gain = store.root().ones("gain", &[]);
    let inputs = [Tensor::ones([3], FLOAT), Tensor::from_slice(&[1i64, 2])];
    let closures: [Closure; 4] = [
        &|x| &x[0] / x[0].sum(Kind::Float).double_value(&[]),
        &|x| if x[0].double_value(&[0]) > 0.0 { x[0].exp() } else { x[0].sin() },
        &|x| &x[0] * gain.double_value(&[]),
        &|x| x[0].narrow(0, 0, x[1].max().int64_value(&[])),
    ];
    for closure in closures {
        let error = trace(|x| vec![closure(x)], &store, &inputs).unwrap_err().to_string();
        assert!(error.contains("depends on values"), "{error}");
    }
}

#[test]
fn an_integer_divisor_is_not_mistaken_for_a_frozen_value() {
    let inputs = [Tensor::from_slice(&[7i64, -7]), Tensor::from_slice(&[1i64, 2])];
    let forward = |x: &[Tensor]| vec![x[0].floor_divide(&x[1])];
    let model = trace(forward, &VarStore::new(Device::Cpu), &inputs).unwrap();
    assert_eq!(run(&model, &[&inputs[0], &inputs[1]]).outputs[0].to_f64_vec(), [7.0, -4.0]);
}

#[test]
fn a_tensor_made_from_rust_data_is_refused() {
    let forward = |x: &[Tensor]| vec![&x[0] * Tensor::from_slice(&[2f32, 3.0])];
    let error = trace(forward, &VarStore::new(Device::Cpu), &[Tensor::ones([2], FLOAT)]);
    let error = error.unwrap_err().to_string();
    assert!(error.contains("from_slice"), "{error}");
}

#[test]
fn a_failure_leaves_the_tracer_usable() {
    let store = VarStore::new(Device::Cpu);
    let weight = store.root().ones("weight", &[2]);
    let foreign = Tensor::ones([2], FLOAT).set_requires_grad(true);
    let inputs = [Tensor::from_slice(&[1f32, 2.0])];
    let failures: [(Closure, &str); 4] = [
        (&|_| panic!("on purpose"), "on purpose"),
        (&|x| x[0].view([3]), "is invalid for input of size 2"),
        (&|x| &x[0] * &foreign, "requires grad"),
        (&|x| Tensor::special_airy_ai(&x[0]), "aten.special_airy_ai"),
    ];
    for (closure, why) in failures {
        let error = trace(|x| vec![closure(x)], &store, &inputs).unwrap_err().to_string();
        assert!(error.contains(why) && !error.contains("frame #"), "{error}");
        assert_eq!(values(&weight), [1.0, 1.0]);
        assert!((&weight * 2.0f64).requires_grad());
        let model = trace(|x| vec![&x[0] + &weight], &store, &inputs).unwrap();
        assert_eq!(run(&model, &[&inputs[0]]).outputs[0].to_f64_vec(), [2.0, 3.0]);
    }
}

#[test]
fn tensors_convert_both_ways() {
    use Kind::*;
    let transposed = Tensor::from_slice(&[0i64, 1, 1, 1, 0, 0]).view([2, 3]).tr();
    for kind in [Bool, Uint8, Int8, Int16, Int, Int64, Half, BFloat16, Float, Double] {
        let original = transposed.to_kind(kind);
        assert_eq!(values(&original), [0.0, 1.0, 1.0, 0.0, 1.0, 0.0]);
        for original in [original.narrow(0, 0, 0), original.get(1).get(0), original] {
            let back = to_tch(&from_tch(&original).unwrap()).unwrap();
            assert!(back.kind() == kind && back.equal(&original));
        }
    }
    let complex = transposed.to_kind(ComplexFloat);
    assert!(to_tch(&from_tch(&complex).unwrap()).unwrap().equal(&complex));
    assert!(from_tch(&Tensor::new()).is_err());
}

fn run(model: &Captured, inputs: &[&Tensor]) -> Evaluation {
    let inputs: Vec<_> = inputs.iter().map(|input| from_tch(input).unwrap()).collect();
    let types: Vec<_> = inputs.iter().map(|input| input.ty().clone()).collect();
    let ir = canonicalize(&model.bind(&types).unwrap()).unwrap();
    evaluate(&ir, &inputs, model.weights(), &Monitor::default()).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f64> {
    from_tch(tensor).unwrap().to_f64_vec()
}

/// Within 1e-4 of the largest element.
fn assert_close(actual: &poptile_graph::Tensor, expected: &Tensor) {
    let actual = to_tch(actual).unwrap();
    assert_eq!(actual.size(), expected.size());
    assert_eq!(actual.kind(), expected.kind());
    let largest = |x: &Tensor| x.abs().max().double_value(&[]);
    let error = largest(&(actual - expected)) / largest(expected);
    assert!(error < 1e-4, "off by {error} of the largest element");
}
