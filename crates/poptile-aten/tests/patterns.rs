//! Functionalization and canonicalization: text in, snapshot out, with the numbers checked too.

use poptile_aten::{AtenGraph, canonicalize, functionalize};
use poptile_graph::text::{Style, parse, print};
use poptile_graph::{Error, InputKind, Monitor, Scalar, Tensor, Weights};
use poptile_ir::evaluate;

/// Snapshots the stages of `text`. Every input and weight holds 1, 2, 3, ... in row-major order;
/// `expected` has the outputs for that, and then the new values of what the graph changes.
fn check(name: &str, text: &str, expected: &[&[f64]]) {
    let aten: AtenGraph = parse(text).unwrap();
    let functional = functionalize(&aten).unwrap();
    let ir = canonicalize(&functional).unwrap();

    let (mut inputs, mut weights) = (Vec::new(), Weights::new());
    for input in aten.inputs() {
        let ty = aten.ty(input.value).clone();
        let values: Vec<_> = (1..=ty.elements() as i64).map(Scalar::Int).collect();
        let tensor = Tensor::from_scalars(ty, &values).unwrap();
        match input.kind {
            InputKind::Data => inputs.push(tensor),
            _ => drop(weights.insert(input.name.clone(), tensor)),
        }
    }
    let result = evaluate(&ir, &inputs, &weights, &Monitor::default()).unwrap();
    let actual = result.outputs.iter().chain(result.updates.iter().map(|(_, new)| new));
    assert_eq!(actual.map(Tensor::to_f64_vec).collect::<Vec<_>>(), expected);

    let style = Style::default();
    let mut stages = vec![print("aten", &aten, style), print("ir", &ir, style)];
    if print("aten", &functional, style) != stages[0] {
        stages.insert(1, print("functional", &functional, style));
    }
    insta::with_settings!({
        snapshot_path => "../../../snapshots/aten",
        prepend_module_to_snapshot => false,
        omit_expression => true,
    }, { insta::assert_snapshot!(name, stages.join("\n")) });
}

fn refusal(text: &str) -> Error {
    parse(text).and_then(|aten| canonicalize(&aten)).unwrap_err()
}

#[test]
fn an_in_place_op_keeps_the_dtype_of_its_target() {
    let text = "aten {
        input %x: i32[2]
        input %wide: i64[2]
        %y = aten.clone(%x)
        %before = aten.neg(%y)
        %same = aten.add_(%y, %wide, alpha=10)
        return %before, %y, %same
    }";
    check("in_place", text, &[&[-1., -2.], &[11., 22.], &[11., 22.]]);
}

#[test]
fn a_write_through_views_reaches_the_base_and_its_other_views() {
    let text = "aten {
        input %x: f32[2,3]
        %y = aten.clone(%x)
        %row = aten.select(%y, 0, 0)
        %t = aten.t(%y)
        %ends = aten.slice(%t, step=2)
        %written = aten.mul_(%ends, 10)
        return %y, %row
    }";
    check("write_through_views", text, &[&[10., 2., 30., 40., 5., 60.], &[10., 2., 30.]]);
}

#[test]
fn reshape_aliases_only_where_the_strides_allow() {
    let text = "aten {
        input %x: f32[2,2]
        %y = aten.clone(%x)
        %t = aten.t(%y)
        %copy = aten.reshape(%t, [4])
        %alias = aten.reshape(%y, [4])
        %a = aten.add_(%copy, 100)
        %b = aten.neg_(%alias)
        return %y, %copy
    }";
    check("alias_or_copy", text, &[&[-1., -2., -3., -4.], &[101., 103., 102., 104.]]);
}

#[test]
fn changed_inputs_and_buffers_are_updated_once_at_the_end() {
    let text = "aten {
        input %x: f32[2]
        buffer %total: f32[2]
        %a = aten.add_(%total, %x)
        %b = aten.mul_(%total, 3)
        %c = aten.zero_(%x)
        %y = aten.sub(%total, %x)
        return %y
    }";
    check("changed_state", text, &[&[6., 12.], &[0., 0.], &[6., 12.]]);
}

#[test]
fn promotion_ranks_axes_over_scalars_over_numbers() {
    let text = "aten {
        input %n: i16[2]
        input %half: f16[2]
        input %scalar: f64[]
        %a = aten.add(%n, 1)
        %b = aten.div(%n, 4)
        %c = aten.mul(%n, %scalar)
        %d = aten.add(%n, %half)
        %e = aten.gt(%n, 1.5)
        return %a, %b, %c, %d, %e
    }";
    check("promotion", text, &[&[2., 3.], &[0.25, 0.5], &[1., 2.], &[2., 4.], &[0., 1.]]);
}

#[test]
fn half_arithmetic_is_widened_only_for_a_number_that_needs_it() {
    // 2^17 is infinite in f16.
    let text = "aten {
        input %x: f16[2]
        %a = aten.mul(%x, 1024)
        %b = aten.div(%a, 131072)
        return %b
    }";
    check("half_with_number", text, &[&[1. / 128., 1. / 64.]]);
}

#[test]
fn a_linear_layer_keeps_its_weight_in_place() {
    let text = "aten {
        input %x: f32[1,2]
        parameter %fc.weight: f32[3,2]
        parameter %fc.bias: f32[3]
        %whole = aten.linear(%x, %fc.weight, %fc.bias) @fc
        %t = aten.permute(%fc.weight, [1, 0]) @fc
        %decomposed = aten.addmm(%fc.bias, %x, %t) @fc
        return %whole, %decomposed
    }";
    check("linear", text, &[&[6., 13., 20.], &[6., 13., 20.]]);
}

#[test]
fn unused_results_leave_nothing_behind() {
    let text = "aten {
        input %x: f32[1,2,4]
        %values, %indices = aten.max_pool2d_with_indices(%x, [2, 2])
        %greatest, %position = aten.max(%values, 2)
        return %values, %greatest
    }";
    check("unused_results", text, &[&[6., 8.], &[8.]]);
}

#[test]
fn a_write_that_would_show_unknown_strides_is_refused() {
    let text = |returned| {
        format!(
            r#"aten {{
                input %x: f32[2,2]
                %t = aten.t(%x)
                %y = aten.relu(%t)
                %flat = aten.flatten(%y) @head at "net.py:7"
                %z = aten.neg_(%flat) at "net.py:8"
                return {returned}
            }}"#
        )
    };
    check("unknown_strides", &text("%z"), &[&[-1., -3., -2., -4.]]);
    assert_eq!(
        refusal(&text("%y")).to_string(),
        "aten.neg_ (net.py:8): the result depends on whether aten.flatten in head (net.py:7) \
         copies its operand or aliases it, which depends on strides that cannot be known; use \
         view() to alias or clone() to copy"
    );
}

#[test]
fn an_index_out_of_range_on_any_axis_is_an_error() {
    // Position [0, 2] would be [1, 0] if only the joined index were checked.
    let text = "aten {
        input %x: f32[2,2]
        %row = aten.constant(i64[1]{0})
        %column = aten.constant(i64[1]{2})
        %y = aten.index(%x, [%row, %column])
        return %y
    }";
    let ir = canonicalize(&parse(text).unwrap()).unwrap();
    let x = Tensor::new(&[2, 2], &[0f32; 4]).unwrap();
    let error = evaluate(&ir, &[x], &Weights::new(), &Monitor::default()).unwrap_err();
    assert!(error.to_string().contains("index 2 is out of range"), "{error}");
}

#[test]
fn classes_repeats_and_starts_are_checked_at_run_time() {
    let run = |call: &str, values: [i64; 2]| {
        let text = format!(
            "aten {{ input %n: i64[2] %first = aten.select(%n, 0, 0) %y = {call} return %y }}"
        );
        let ir = canonicalize(&parse(&text).unwrap()).unwrap();
        evaluate(&ir, &[Tensor::new(&[2], &values).unwrap()], &Weights::new(), &Monitor::default())
    };
    let cases: [(_, _, &[_]); 3] = [
        ("aten.one_hot(%n, 3)", [2, 0], &[[3, 0], [0, -1]]),
        ("aten.repeat_interleave(%n, output_size=3)", [1, 2], &[[1, 1], [2, 2], [-1, 4], [4, -1]]),
        ("aten.narrow(%n, 0, %first, 2)", [-2, 0], &[[1, 0], [-3, 0]]),
    ];
    for (call, right, wrong) in cases {
        assert!(run(call, right).is_ok(), "{call}");
        for &values in wrong {
            assert!(run(call, values).is_err(), "{call} takes {values:?}");
        }
    }
}

#[test]
fn memory_that_is_unknown_or_shared_is_not_addressed_or_written() {
    let cases = [
        ("aten.relu(%t)", "aten.as_strided(%a, [2], [1])", "how the operand lies in memory"),
        ("aten.unfold(%x, 1, 2, 1)", "aten.neg_(%a)", "whose elements share memory"),
        ("aten.as_strided(%x, [2, 2], [1, 1])", "aten.neg_(%a)", "may share memory"),
        ("aten.empty_strided([2], [0])", "aten.fill_(%a, 1)", "may share memory"),
    ];
    for (first, second, why) in cases {
        let error = refusal(&format!(
            "aten {{ input %x: f32[2,3] %t = aten.t(%x) %a = {first} %b = {second} return %b }}"
        ));
        assert!(error.to_string().contains(why), "{second}: {error}");
    }
}

#[test]
fn wrong_calls_are_errors() {
    let cases = [
        ("aten.add_(%n, 0.5)", "gives f32[2,3], which cannot be written to i64[2,3]"),
        ("aten.view(%n, [4, -1])", "the sizes [4,-1] do not suit i64[2,3]"),
        ("aten.select(%n, 1, -4)", "index -4 is out of range for an axis of size 3"),
        ("aten.sum(%n, [0, -2])", "has the axis 0 twice"),
        ("aten.view(%n, 0.5)", "no overload that takes (Tensor, 0.5)"),
        ("aten.view(%n, c128)", "not whole"),
        ("aten.unfold(%n, 1, 4, 1)", "a window of 4 is larger than an axis of size 3"),
        ("aten.diagonal(%n, 0, 1, -1)", "two different axes"),
        ("aten.as_strided(%n, [2], [6])", "reach beyond 6 elements"),
        ("aten.as_strided(%n, [3], [9223372036854775807])", "reach beyond 6 elements"),
        ("aten.hsplit(%n, 2)", "no 2 equal sections"),
        ("aten.reflection_pad1d(%n, [3, 0])", "cannot reflect 3 elements"),
        ("aten._pad_circular(%n, [0, 4])", "wraps more than once"),
        ("aten._pack_padded_sequence(%n, %n, false)", "packed sequences"),
        ("aten.gru(%n, %n, %n, [%n, %n], false, 1, 0.0, false, false)", "packed sequences"),
        ("aten.one_hot(%n)", "give `num_classes`"),
        ("aten.resize(%n, [7])", "only an empty tensor"),
        ("aten.relu(%n, inplace=true)", "there is no argument `inplace`"),
        ("aten.relu(%n, 1)", "no overload that takes (Tensor, 1)"),
        ("aten.full([1], 300, dtype=u8)", "300 does not fit u8"),
        ("aten.dropout(%n, 0.5, true)", "not defined for i64"),
        ("aten.t_(%n)", "cannot be written"),
    ];
    for (call, why) in cases {
        let error = refusal(&format!("aten {{ input %n: i64[2,3] %y = {call} return %y }}"));
        assert!(error.to_string().contains(why), "{call}: {error}");
    }
}

#[test]
fn regions_are_made_pure_and_each_branch_gets_its_own_operands() {
    let text = "aten {
        input %x: f32[2]
        input %flag: i64[]
        %looped = poptile.for_loop([%x, %x], count=3) {
            input %h: f32[2]
            input %step: f32[2]
            %next = aten.mul(%h, 2)
            %same = aten.add_(%next, %step)
            return %next
        }
        %y = poptile.cond(%flag, [%looped], [%x, %x]) {
            input %a: f32[2]
            %negated = aten.neg(%a)
            return %negated
        } {
            input %a: f32[2]
            input %b: f32[2]
            return %b
        }
        return %y
    }";
    check("regions", text, &[&[-15.0, -30.0]]);
}

#[test]
fn a_region_may_not_write_to_what_it_is_given() {
    let text = "aten {
        input %x: f32[2]
        %y = poptile.for_loop([%x], count=2) { input %h: f32[2] %r = aten.relu_(%h) return %r }
        return %y
    }";
    assert!(refusal(text).to_string().contains("writes in place to a tensor from outside it"));
}
