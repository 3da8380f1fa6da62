//! Runs the models that `python/tools/op_cases.py` writes, and compares with PyTorch's results.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use poptile_aten::{AtenGraph, Captured, canonicalize, functionalize, supported_ops};
use poptile_graph::text::{Style, parse, print};
use poptile_graph::{DType, Monitor, Result, SharedBytes, Tensor};
use poptile_ir::evaluate;
use safetensors::{Dtype, SafeTensors};

#[test]
fn every_case_gives_pytorchs_results() {
    let mut faults = Vec::new();
    for file in model_files() {
        let found = run(&file).unwrap_or_else(|error| vec![error.to_string()]);
        faults.extend(found.into_iter().map(|fault| format!("{}: {fault}", file.display())));
    }
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
}

#[test]
fn every_overload_is_in_some_case() {
    let mut missing: BTreeSet<_> = supported_ops().map(|op| op.schema).collect();
    for (_, _, graph) in model_files().iter().filter_map(|file| bind(file).ok()) {
        for node in graph.nodes() {
            missing.remove(node.op.schema());
        }
    }
    assert!(missing.is_empty(), "no case uses {missing:#?}");
}

#[test]
fn the_text_of_every_case_reads_back() {
    let style = Style { sources: true };
    for file in model_files() {
        let aten = bind(&file).unwrap().2;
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
fn tied_weights_are_one_and_only_used_weights_are_inputs() {
    for form in ["model.pt", "model.pt2", "core.pt2"] {
        let (captured, _, graph) = bind(&cases().join("stored_tensors").join(form)).unwrap();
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
        let graph = bind(&cases().join("dict_output").join(form)).unwrap().2;
        let names: Vec<_> = graph.outputs().iter().map(|output| output.name.as_deref()).collect();
        assert_eq!(names, [Some("logits"), Some("hidden é")]);
    }
}

#[test]
fn a_dynamic_program_keeps_its_static_sizes_and_its_ranges() {
    let captured = load(&cases().join("dynamic_sizes/model.pt2")).unwrap();
    for (shape, why) in [([5, 6], "axis 1 static"), ([1, 4], "axis 0 at least 2")] {
        let mut types = captured.input_types().unwrap();
        types[0].shape = shape.to_vec();
        let error = captured.bind(&types).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}

/// How the results of one file differ from PyTorch's.
fn run(file: &Path) -> Result<Vec<String>> {
    let (captured, inputs, aten) = bind(file)?;
    let ir = canonicalize(&functionalize(&aten)?)?;
    let actual = evaluate(&ir, &inputs, captured.weights(), &Monitor::default())?;

    let expected = in_order(&file.with_file_name("expected.safetensors"));
    if actual.outputs.len() != expected.len() {
        return Ok(vec![format!("{} outputs, not {}", actual.outputs.len(), expected.len())]);
    }
    let mut faults = Vec::new();
    for (index, (actual, expected)) in actual.outputs.iter().zip(&expected).enumerate() {
        let op = aten.producer(aten.outputs()[index].value).map(|node| node.origin());
        let fault = difference(actual, expected);
        faults
            .extend(fault.map(|why| format!("output {index}, {}: {why}", op.unwrap_or_default())));
    }

    let after = file.with_file_name("after.safetensors");
    let mut changed = if after.exists() { tensors(&after) } else { BTreeMap::new() };
    for (name, actual) in &actual.updates {
        let position = captured.input_names().iter().position(|input| input == name);
        let before = position.map_or_else(|| &captured.weights()[name], |index| &inputs[index]);
        let expected = changed.remove(&position.map_or(name.clone(), |index| index.to_string()));
        let fault = difference(actual, expected.as_ref().unwrap_or(before));
        faults.extend(fault.map(|why| format!("`{name}` after the call: {why}")));
    }
    faults.extend(changed.keys().map(|key| format!("`{key}` is not updated")));
    Ok(faults)
}

/// Integers must be equal, and floats as close as `torch.testing.assert_close` asks.
fn difference(actual: &Tensor, expected: &Tensor) -> Option<String> {
    if actual.ty() != expected.ty() {
        return Some(format!("is {}, not {}", actual.ty(), expected.ty()));
    }
    let (relative, absolute) = match actual.dtype() {
        DType::F16 => (1e-3, 1e-5),
        DType::BF16 => (1.6e-2, 1e-5),
        DType::F32 => (1.3e-6, 1e-5),
        DType::F64 => (1e-7, 1e-7),
        _ => return (actual != expected).then(|| format!("is {actual:?}, not {expected:?}")),
    };
    let is_close = |&(_, (a, e)): &(usize, (f64, f64))| match e.is_finite() {
        true => (a - e).abs() <= absolute + relative * e.abs(),
        false => a == e || (a.is_nan() && e.is_nan()),
    };
    let mut pairs = actual.to_f64_vec().into_iter().zip(expected.to_f64_vec()).enumerate();
    pairs.find(|pair| !is_close(pair)).map(|(at, (a, e))| format!("element {at} is {a}, not {e}"))
}

fn bind(file: &Path) -> Result<(Captured, Vec<Tensor>, AtenGraph)> {
    let (captured, inputs) = (load(file)?, in_order(&file.with_file_name("inputs.safetensors")));
    let graph =
        captured.bind(&inputs.iter().map(|input| input.ty().clone()).collect::<Vec<_>>())?;
    Ok((captured, inputs, graph))
}

fn load(file: &Path) -> Result<Captured> {
    Captured::from_archive(SharedBytes::new(fs::read(file).unwrap()))
}

fn cases() -> PathBuf {
    let folder = std::env::var_os("POPTILE_OP_CASES");
    folder.expect("POPTILE_OP_CASES must name what python/tools/op_cases.py wrote").into()
}

fn model_files() -> Vec<PathBuf> {
    let folders = fs::read_dir(cases()).unwrap().map(|entry| entry.unwrap().path());
    let folders = folders.filter(|folder| folder.join("inputs.safetensors").exists());
    let mut files: Vec<_> = folders.flat_map(|folder| files_in(&folder, &["pt", "pt2"])).collect();
    assert!(!files.is_empty(), "there are no cases");
    files.sort();
    files
}

fn files_in(folder: &Path, extensions: &[&str]) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|file| extensions.iter().any(|e| file.extension() == Some(e.as_ref()))).collect()
}

fn in_order(file: &Path) -> Vec<Tensor> {
    let tensors = tensors(file);
    (0..tensors.len()).map(|index| tensors[&index.to_string()].clone()).collect()
}

fn tensors(file: &Path) -> BTreeMap<String, Tensor> {
    let bytes = fs::read(file).unwrap();
    let convert = |(name, view): (String, safetensors::tensor::TensorView)| {
        let dtype = match view.dtype() {
            Dtype::BOOL => DType::Bool,
            other => format!("{other:?}").to_lowercase().parse().unwrap(),
        };
        (name, Tensor::from_bytes(dtype, view.shape(), view.data()).unwrap())
    };
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(convert).collect()
}
