//! What the readers make of PyTorch's files, apart from the numbers.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use poptile::extend::CustomOp;
use poptile::{Model, Options};
use poptile_aten::{AtenGraph, Captured, canonicalize, functionalize, supported_ops};
use poptile_graph::text::{Style, parse, print};
use poptile_graph::{Result, SharedBytes, Tensor};

use crate::case::{files_in, folder as cases, in_order, model_files};

#[test]
fn every_overload_is_in_some_case() {
    let mut missing: BTreeSet<_> = supported_ops().map(|op| op.schema).collect();
    for (_, graph) in model_files().iter().filter_map(|file| bind(file).ok()) {
        for node in graph.nodes() {
            missing.remove(node.op.schema());
        }
    }
    assert!(missing.is_empty(), "no case uses {missing:#?}");
}

#[test]
fn the_text_of_every_case_reads_back() {
    let style = Style { sources: true, ..Style::default() };
    for file in model_files() {
        let aten = bind(&file).unwrap().1;
        for graph in [functionalize(&aten).unwrap(), aten] {
            let text = print("aten", &graph, style);
            let parsed: AtenGraph = parse(&text).unwrap_or_else(|e| panic!("{e} in\n{text}"));
            assert_eq!(print("aten", &parsed, style), text);
            let ir = |graph| print("ir", &canonicalize(graph).unwrap(), style);
            assert_eq!(ir(&parsed), ir(&graph));
        }
    }
}

#[test]
fn every_refusal_says_why() {
    let mut faults = Vec::new();
    let expectations = files_in(&cases().join("refused"), &["txt"]);
    assert!(!expectations.is_empty());
    for expectation in expectations {
        let file = expectation.with_extension("");
        let outcome = load(&file).and_then(|captured| {
            canonicalize(&captured.bind(&captured.input_types().unwrap_or_default())?)
        });
        let message = outcome.map_or_else(|error| error.to_string(), |_| "it compiles".into());
        if !fs::read_to_string(expectation).unwrap().lines().all(|line| message.contains(line)) {
            faults.push(format!("{}: {message}", file.display()));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn the_user_can_define_the_ops_that_are_refused() -> Result<()> {
    let mut options = Options::new();
    for (name, part) in
        [("airy_ai", "aten.neg"), ("bessel_j0", "aten.exp"), ("bessel_y0", "aten.sin")]
    {
        let op = CustomOp::new(&format!("aten::special_{name}"), move |b, call| {
            Ok(vec![b.op(part, [call.tensor(0)?])?])
        });
        options = options.custom_op(op);
    }
    let x = Tensor::new(&[2, 2, 4, 4], &[-0.5f32; 64])?;
    for form in ["model.pt", "model.pt2", "core.pt2"] {
        let model = Model::load(cases().join(format!("refused/several_unsupported.{form}")))?;
        let outputs = model.compile(&options)?.session()?.run(&[x.view()])?;
        for (at, expected) in [1.5f64.exp(), -0.5f64.sin()].into_iter().enumerate() {
            assert!((outputs[at].to_f64_vec()[63] - expected).abs() < 1e-6, "{form}");
        }
    }
    Ok(())
}

#[test]
fn tied_weights_are_one_and_only_used_weights_are_inputs() {
    for form in ["model.pt", "model.pt2", "core.pt2"] {
        let (captured, graph) = bind(&cases().join("stored_tensors").join(form)).unwrap();
        let has = |name: &str| graph.inputs().iter().any(|input| input.name == name);
        assert!(has("embed.weight") && !captured.weights().contains_key("project.weight"));
        assert!(!has("unused.weight") && captured.weights().contains_key("unused.weight"));
        // Of the two tensors that it closes over, the small one is a constant.
        let shapes: Vec<_> = captured.weights().values().map(Tensor::shape).collect();
        assert!(shapes.contains(&&[8, 5][..]));
        let constants = graph.nodes().iter().filter(|n| n.op.schema().starts_with("constant("));
        assert_eq!(constants.count(), 1, "{form}");
    }
}

#[test]
fn outputs_are_named_by_their_keys() {
    for form in ["model.pt", "model.pt2"] {
        let graph = bind(&cases().join("dict_output").join(form)).unwrap().1;
        let names: Vec<_> = graph.outputs().iter().map(|output| output.name.as_deref()).collect();
        assert_eq!(names, [Some("logits"), Some("hidden é")]);
    }
}

#[test]
fn a_dynamic_program_keeps_its_static_sizes() {
    let captured = load(&cases().join("dynamic_sizes/model.pt2")).unwrap();
    let mut types = captured.input_types().unwrap();
    types[0].shape = vec![5, 6];
    let error = captured.bind(&types).unwrap_err().to_string();
    assert!(error.contains("axis 1 static"), "{error}");
}

fn bind(file: &Path) -> Result<(Captured, AtenGraph)> {
    let (captured, inputs) = (load(file)?, in_order(&file.with_file_name("inputs.safetensors"))?);
    let graph =
        captured.bind(&inputs.iter().map(|input| input.ty().clone()).collect::<Vec<_>>())?;
    Ok((captured, graph))
}

fn load(file: &Path) -> Result<Captured> {
    Captured::from_archive(SharedBytes::new(fs::read(file).unwrap()))
}
