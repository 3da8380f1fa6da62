//! What becomes of nodes, and which are refused.

use poptile_graph::{Error, Operation};
use poptile_onnx::proto::ModelProto;

use crate::files::*;

#[test]
fn shape_arithmetic_folds_away_and_the_other_initializers_stay_weights() {
    let nodes = vec![
        node("Shape", "x", "sizes", &[]),
        node("Add", "sizes change", "shape", &[]),
        node("Mul", "x w", "scaled", &[]),
        node("Reshape", "scaled shape", "y", &[]),
    ];
    let graph =
        import(&model(nodes, vec![integers("change", &[1, -1]), floats("w", &[2.0])])).unwrap();
    let inputs: Vec<_> = graph.inputs().iter().map(|input| &*input.name).collect();
    let ops: Vec<_> = graph.nodes().iter().map(|node| node.origin().to_string()).collect();
    assert_eq!(inputs, ["x", "w"]);
    assert_eq!(ops, ["Mul in net.scaled", "Reshape in net.y"]);
    assert_eq!(graph.ty(graph.outputs()[0].value).shape, [3, 2]);
}

#[test]
fn every_op_that_cannot_be_compiled_is_listed() {
    let nodes = vec![
        node("Unused", "x", "dead", &[]),
        node("Unknown", "x", "a", &[]),
        node("Relu", "a", "b", &[]),
        node("Other", "b", "c", &[]),
        node("Relu", "x", "d", &[int("leak", 1)]),
        node("Neg", "x x", "e", &[]),
        node("Cast", "x", "sizes", &[int("to", 7)]),
        node("Expand", "x sizes", "f", &[]),
        node("Sum", "c d e f", "y", &[]),
    ];
    let expected = "5 ops cannot be compiled:
  Unknown in net.a: the op is not supported; define it with `Options::custom_op`
  Other in net.c: the op is not supported; define it with `Options::custom_op`
  Relu in net.d: the attribute `leak` is not understood in opset 18
  Neg in net.e: input 1 is not understood in opset 18
  Expand in net.f: `sizes` must be known when compiling: it depends on the input `x`; compile with \
its value, or make it an initializer";
    assert_eq!(refusal(&model(nodes, Vec::new())), expected);
}

#[test]
fn an_attribute_of_another_opset_or_kind_is_refused() {
    let refused =
        |op, attribute| refusal(&model(vec![node(op, "x", "y", &[attribute])], Vec::new()));
    assert!(refused("ReduceSum", int("axes", 0)).contains("`axes` is not understood"));
    assert!(refused("Elu", int("alpha", 1)).contains("`alpha`: it must be a float"));
}

#[test]
fn an_opset_that_is_too_new_is_refused() {
    let mut model = model(vec![node("Relu", "x", "y", &[])], Vec::new());
    model.opset_import[0].version = poptile_onnx::LATEST_OPSET + 1;
    assert!(refusal(&model).contains("is supported in opsets"));
}

#[test]
fn a_cycle_and_a_name_with_two_values_are_refused() {
    let cycle = vec![node("Add", "x y", "a", &[]), node("Neg", "a", "y", &[])];
    assert!(refusal(&model(cycle, Vec::new())).contains("cycle: `a` depends on itself"));
    let twice = vec![node("Abs", "x", "y", &[]), node("Neg", "x", "y", &[])];
    assert!(refusal(&model(twice, Vec::new())).contains("`y` is defined twice"));
}

#[test]
fn a_long_chain_may_come_last_node_first() {
    let name = |link: usize| if link == 0 { "x".to_owned() } else { format!("v{link}") };
    let mut nodes = vec![node("Neg", &name(100_000), "y", &[])];
    nodes
        .extend((0..100_000).rev().map(|link| node("Identity", &name(link), &name(link + 1), &[])));
    assert_eq!(import(&model(nodes, Vec::new())).unwrap().nodes().len(), 1);
}

#[test]
fn a_function_that_calls_itself_is_refused() {
    let call = || vec![node("F", "x", "y", &[])];
    let model = ModelProto { functions: vec![function("F", call())], ..model(call(), Vec::new()) };
    assert!(refusal(&model).contains("may be calling itself"));
}

#[test]
fn functions_that_unfold_exponentially_are_refused() {
    let level = |level: usize| {
        let next = if level == 30 { "Identity".to_owned() } else { format!("F{}", level + 1) };
        let calls = vec![node(&next, "x", "t", &[]), node(&next, "t", "y", &[])];
        function(&format!("F{level}"), calls)
    };
    let functions = (0..=30).map(level).collect();
    let model = ModelProto { functions, ..model(vec![node("F0", "x", "y", &[])], Vec::new()) };
    assert!(matches!(import(&model), Err(Error::Limit(_))));
}

#[test]
fn a_shape_from_a_large_tensor_is_not_computed() {
    let nodes = vec![
        node("Expand", "one huge", "ones", &[]),
        node("ReduceMax", "ones", "shape", &[]),
        node("Expand", "x shape", "y", &[]),
    ];
    let model = model(nodes, vec![integers("one", &[1]), integers("huge", &[1 << 40])]);
    assert!(refusal(&model).contains("too large"));
}

#[test]
fn two_branches_may_give_one_name_to_different_weights() {
    let branch = |name, value| {
        let mut branch = subgraph(name, "", vec![node("Mul", "x w", "t", &[])], "t");
        branch.g.as_mut().unwrap().initializer.push(floats("w", &[value]));
        branch
    };
    let nodes = vec![
        node("ReduceMax", "x", "greatest", &[]),
        node("Cast", "greatest", "c", &[int("to", 9)]),
        node("If", "c", "y", &[branch("then_branch", 2.0), branch("else_branch", 3.0)]),
    ];
    let model = model(nodes, Vec::new());
    let (file, graph) = (read(&model, None).unwrap(), import(&model).unwrap());
    let values: Vec<_> = file.weights().values().flat_map(|w| w.to_f64_vec()).collect();
    assert_eq!(values, [2.0, 3.0]);
    assert_eq!(graph.inputs().len(), 3);
    assert_eq!(graph.nodes().last().unwrap().op.name(), "If");
}
