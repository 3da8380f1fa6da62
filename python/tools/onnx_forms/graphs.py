"""Graphs with dead parts, sequences, counted loops, and shapes that follow from constants."""

from collections.abc import Iterable

import numpy as np
import onnx

from onnx_forms.case import Case

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def parsed(outputs: str, text: str) -> Case:
    """A graph of `x`, from its initializers on."""
    imports = '<ir_version: 10, opset_import: ["" : 18, "own" : 1]>'
    model = onnx.parser.parse_model(f"{imports} g (float[2,3] x) => ({outputs}) {text}")
    return Case(model, {"x": X})


def backwards(case: Case) -> Case:
    """The same with every list of nodes reversed."""

    def reverse(owners: Iterable[onnx.GraphProto | onnx.FunctionProto]) -> None:
        for owner in owners:
            owner.node.reverse()
            reverse(it.g for node in owner.node for it in node.attribute if it.HasField("g"))

    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    reverse([model.graph, *model.functions])
    return Case(model, case.feeds)


def keras_loop(outputs: str, stacked: str) -> Case:
    return parsed(
        outputs,
        f"""<int64 most = {{2147483647}}, int32 zero = {{0}}, int32 one = {{1}},
             int32 bound = {{1500}}> {{
            go = Less(zero, bound)
            n, {outputs} = Loop(most, go, zero, x)
                <body = b (int64 i, bool c, int32 t, float[2,3] v)
                    => (bool more, int32 next, float[2,3] w {stacked}) {{
                next = Add(t, one) more = Less(next, bound) w = Add(v, x) item = Neg(v)
            }}>
        }}""",
    )


def data_loop(count: str, nodes: str = "") -> Case:
    """Doubles `x` until its sum is 100, in at most `count` rounds."""
    return parsed(
        "y, z",
        f"""<int64 most = {{9223372036854775807}}, float end = {{100}}, int64 zero = {{0}}> {{
            {nodes} s = ReduceSum <keepdims = 0> (x) go = Less(s, end)
            y, z = Loop({count}, go, x, zero) <body = b (int64 i, bool c, float[2,3] v, int64 n)
                    => (bool more, float[2,3] w, int64 m) {{
                w = Add(v, v) t = ReduceSum <keepdims = 0> (w) more = Less(t, end) m = Add(n, i)
            }}>
        }}""",
    )


# ONNX Runtime has this op, but its shape depends on `x`.
REFUSED = "n = NonZero(x) r = Cast <to = 1> (n)"

CASES = {
    "captures": parsed(
        "y",
        """{
            a = Neg(x) b = Abs(a) s = ReduceSum <keepdims = 0> (x) c = Cast <to = 9> (s)
            y = If(c) <
                then_branch = t () => (float[2,3] q) { p = Exp(b) q = Add(p, a) },
                else_branch = e () => (float[2,3] r) { r = Relu(b) }>
        }""",
    ),
    "dead_node": parsed("y", f"{{ {REFUSED} y = Neg(x) }}"),
    "dead_string": parsed("y", '<string s = {"no"}> { t = Identity(s) y = Neg(x) }'),
    "dead_branch": parsed(
        "y",
        f"""<bool c = {{1}}> {{
            y = If(c) <then_branch = t () => (float[?,?] q) {{ q = Neg(x) }},
                       else_branch = e () => (float[?,?] r) {{ {REFUSED} }}>
        }}""",
    ),
    "dead_capture": parsed(
        "y",
        f"""{{
            {REFUSED} c = Constant <value = bool {{0}}> ()
            y = If(c) <then_branch = t () => (float[?,?] p) {{ p = Neg(r) }},
                       else_branch = e () => (float[?,?] q) {{ q = Neg(x) }}>
        }}""",
    ),
    "dead_loop": parsed(
        "y, z",
        f"""<int64 none = {{0}}> {{
            y, z = Loop(none, "", x) <body = b (int64 i, bool c, float[?,?] v)
                => (bool d, float[?,?] r, float[2,3] s) {{ {REFUSED} d = Identity(c) s = Neg(x) }}>
        }}""",
    ),
    "dead_function": parsed(
        "y",
        f"""{{ y = own.Used(x) }}
        <domain: "own", opset_import: ["" : 18]> Used (x) => (y) {{ a = Neg(x) y = Exp(a) }}
        <domain: "own", opset_import: ["" : 18]> Unused (x) => (r) {{ {REFUSED} }}""",
    ),
    "keras_loop": keras_loop("y", ""),
    "keras_loop_stacked": keras_loop("y, z", ", float[2,3] item"),
    "loop_until_a_size": parsed(
        "y",
        """<int64 end = {40}> {
            y = Loop("", "", x) <body = b (int64 i, bool c, float[?,3] v)
                    => (bool d, float[?,3] w) {
                w = Concat <axis = 0> (v, v) n = Size(w) d = Less(n, end)
            }>
        }""",
    ),
    "while": data_loop('""'),
    "while_huge_count": data_loop("most"),
    "non_zero": parsed(
        "y, n",
        """<float[2,3] m = {0, 2, -1, 0, -0.0, 0.5}> {
            n = NonZero(m) t = Transpose(n) y = GatherND(x, t)
        }""",
    ),
    "non_zero_of_shape": parsed(
        "y, z",
        """<float none = {0}> {
            s = Shape(x) ones = ConstantOfShape <value = int64[1] {1}> (s)
            y = NonZero(ones) z = NonZero(none)
        }""",
    ),
    "compress": parsed(
        "y, z",
        "<bool[3] c = {1, 0, 1}> { y = Compress <axis = -1> (x, c) z = Compress(x, c) }",
    ),
    "unique": parsed(
        "a, b, c, d, e, f, g, h",
        """<float[2,4] m = {3, 1, 3, -2, 0, 5, 0, 5}> {
            a, b, c, d = Unique <sorted = 0> (m)
            e, f, g, h = Unique <axis = 1> (m)
        }""",
    ),
    "sequence": parsed(
        "y, z, n",
        """<int64 two = {2}, int64 last = {-1}, int64 first = {0}> {
            parts = SplitToSequence <axis = 1> (x, two)
            same = Identity(parts)
            z = SequenceAt(same, last)
            more = SequenceInsert(parts, x, last)
            fewer = SequenceErase(more, first)
            n = SequenceLength(more)
            y = ConcatFromSequence <axis = 1> (fewer)
        }""",
    ),
    "sequence_in_loop": parsed(
        "y",
        """{
            rows = SplitToSequence <keepdims = 0> (x)
            count = SequenceLength(rows)
            empty = SequenceEmpty()
            all = Loop(count, "", empty) <body = b (int64 i, bool c, seq(float[3]) s)
                    => (bool d, seq(float[3]) t) {
                d = Identity(c) row = SequenceAt(rows, i) e = Exp(row) t = SequenceInsert(s, e)
            }>
            y = ConcatFromSequence <axis = 1, new_axis = 1> (all)
        }""",
    ),
}
