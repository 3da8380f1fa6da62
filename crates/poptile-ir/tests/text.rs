//! Reading `ir` text: what reads back, and what is refused.

use poptile_graph::Result;
use poptile_graph::text::{Style, parse, print};
use poptile_ir::{Graph, verify};

fn refusal(body: &str) -> String {
    let graph: Result<Graph> =
        parse(&format!("ir {{\n input %x: f32[2,3]\n {body}\n return %x }}"));
    graph.and_then(|graph| verify(&graph)).unwrap_err().to_string()
}

#[test]
fn any_name_and_any_number_reads_back() {
    let text = r#"ir {
  input %"a \"b\"\\\u{a}é": f32[]
  %"</b> {" = Constant(value=f32[6]{0.1, -0.0, inf, -inf, nan, 1e-45}) : f32[6] @"</b> {" at "my file.py:3"
  %constant = Constant(value=i64[2]{-9223372036854775808, 9223372036854775807}) : i64[2]
  return "out put"=%"</b> {", %constant
}
"#;
    let style = Style { sources: true, ..Style::default() };
    for variant in
        [text.to_owned(), format!("\u{feff}// A comment.\r\n{}", text.replace('\n', "\r\n"))]
    {
        assert_eq!(print("ir", &parse::<poptile_ir::Op>(&variant).unwrap(), style), text);
    }
}

#[test]
fn each_core_op_prints_as_it_is_read() {
    let ops = [
        "Cast(%x, to=f16)",
        "Bitcast(%x, to=i32)",
        "Reduce(%x, op=\"Sum\", axes=[1])",
        "Dot(%x, %x)",
        "Convolve(%x, %x, strides=[1], dilations=[2], pads=[3,4], groups=1)",
        "ReduceWindow(%x, op=\"Max\", window=[2], strides=[3], dilations=[1], pads=[0,1])",
        "RecomputationCheckpoint(%x)",
        "Lookup(%x, %i)",
        "Scatter(%x, %i, op=\"Sum\", rows=3)",
        "Scan(%x, op=\"Sum\", axis=1)",
        "Sort(%i, axis=1)",
        "Iota(size=3)",
        "Reshape(%x, shape=[4])",
        "Transpose(%x, perm=[2,0,1])",
        "Slice(%i, starts=[0,1], sizes=[1,1], steps=[1,2])",
        "Broadcast(%i, shape=[3,2])",
        "Reverse(%x, axes=[2])",
        "Concat(%x, %x, axis=0)",
        "Pad(%x, pads=[1,2], value=0.5)",
        "UpdateSlice(%i, %i, starts=[0,0], sizes=[1,2])",
    ];
    for op in ops {
        let text = format!("ir {{ input %x: f32[1,2,2] input %i: i64[1,2] %y = {op} return %y }}");
        let printed = print("ir", &parse::<poptile_ir::Op>(&text).unwrap(), Style::default());
        assert!(printed.contains(op), "{op} became {printed}");
    }
}

#[test]
fn each_mistake_is_named_with_its_line() {
    let cases = [
        ("%y = Relu(%z)", "line 3: `%z` is not defined"),
        ("%x = Relu(%x)", "line 3: `%x` is defined twice"),
        ("%y = Rely(%x)", "Rely: line 3: the `ir` stage has no such op"),
        ("%y = Softmax(%x)", "Softmax: line 3: the argument `axis` is missing"),
        ("%y = Softmax(%x, axis=1, dim=1)", "there is no argument `dim`"),
        ("%y = Softmax(%x, axis=-1)", "`axis` must be an integer of 0 or more"),
        ("%y = Softmax(%x, axis=2)", "[2] are not distinct axes of [2,3]"),
        ("%y = Relu(%x) : f32[3,2]", "Relu gives f32[2,3], but the text says f32[3,2]"),
        ("%y = MatMul(%x, %x) @fc", "MatMul in fc: line 3: cannot multiply f32[2,3] by f32[2,3]"),
        ("%y = Broadcast(%x, shape=[99999999999,99999999999,2,3])", "is over 2^48 bytes"),
        ("%y = Constant(value=f32[3]{1.0})", "1 values do not make a f32[3]"),
        ("%y = Neg(%x) VarUpdate(%y, %x)", "the target must be an input or weight"),
        (
            "%y = Repeat(%x, count=2) { input %h: f32[3] return %h }",
            "a region takes (f32[3]), but is given (f32[2,3])",
        ),
        ("%y = Relu(%x) ?", "line 3: unexpected character '?'"),
    ];
    for (body, expected) in cases {
        assert!(refusal(body).contains(expected), "{body}: {}", refusal(body));
    }
}

#[test]
fn deep_nesting_is_refused_rather_than_overflowing_the_stack() {
    assert!(
        refusal(&format!("%y = Reshape(%x, shape={}", "[".repeat(100_000)))
            .contains("nests more than")
    );
}
