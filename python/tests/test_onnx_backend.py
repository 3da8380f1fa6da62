"""`poptile.onnx_backend`, and what the standard cases leave out: control flow and functions."""

import numpy as np
import poptile
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from poptile import onnx_backend  # noqa: E402

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
RESHAPE = "g (float[N,3] x, int64[2] shape) => (float[?,?] y) { r = Relu(x) y = Reshape(r, shape) }"


def model(text, opset=18):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]> {text}'
    )


def check(text, *calls, opset=18):
    """Compares each call with ONNX Runtime, both ways, and gives the last `ir` stage."""
    proto = model(text, opset)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for is_finest in (False, True):
        prepared = onnx_backend.prepare(proto, finest_split=is_finest, strict=is_finest)
        for call in calls:
            feeds = {p.name: np.asarray(x) for p, x in zip(session.get_inputs(), call, strict=True)}
            for ours, theirs in zip(prepared.run(feeds), session.run(None, feeds), strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-6, strict=True)
    return prepared.stage("ir")


def test_only_an_input_that_fixes_a_shape_is_compiled_in():
    prepared = onnx_backend.prepare(model(RESHAPE))
    programs = []
    for x, shape in [(X, [3, 2]), (-X, [3, 2]), (X, [1, 6]), (X[:1], [3, 1]), (X, [3, 2])]:
        outputs = prepared.run({"shape": np.array(shape), "x": x})
        np.testing.assert_array_equal(outputs["y"], np.maximum(x, 0).reshape(shape), strict=True)
        programs.append(prepared._last)
    assert [programs.index(program) for program in programs] == [0, 0, 2, 3, 0]
    assert "Relu" in prepared.stage("ir")


def test_a_program_refuses_another_value_of_such_an_input():
    prepared = onnx_backend.prepare(model(RESHAPE))
    prepared.run([X, np.array([3, 2])])
    with pytest.raises(poptile.Error, match="`shape` fixes a shape"):
        prepared._last.run([X, np.array([6, 1])])


def test_a_node_runs_in_the_opset_given():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), np.float32)
    assert (onnx_backend.run_node(node, [x])[0] == 1 / 4).all()
    assert (onnx_backend.run_node(node, [x], opset_version=11)[0] == 1 / 8).all()


@pytest.mark.parametrize(
    "imports", ['"" : 11, "" : 13', '"" : 13, "" : 11', '"" : 11, "ai.onnx" : 13']
)
def test_the_highest_import_of_a_domain_counts(imports):
    graph = "g (float[1,2,4] x) => (y) { y = Softmax(x) }"
    text = f"<ir_version: 10, opset_import: [{imports}]> {graph}"
    (y,) = onnx_backend.run_model(onnx.parser.parse_model(text), [np.zeros((1, 2, 4), np.float32)])
    assert (y == 1 / 4).all()


@pytest.mark.parametrize(
    "declared", ["float[2,4]", "float[N]", "float[1,N]", "float", "int64[2,3]"]
)
def test_an_output_that_contradicts_its_declaration_is_refused(declared):
    text = f"g (float[N,3] x) => ({declared} y) {{ y = Relu(x) }}"
    with pytest.raises(poptile.Error, match=r"the output `y` is f32.*, but declared"):
        onnx_backend.run_model(model(text), [X])


def test_nodes_with_one_seed_draw_alike():
    def draws(*seeds):
        nodes = (f"y{i} = RandomNormalLike <seed = {s}> (x)" for i, s in enumerate(seeds))
        text = f"g (float[2,3] x) => (y0, y1, y2) {{ {' '.join(nodes)} }}"
        prepared = onnx_backend.prepare(model(text))
        return [y.tobytes() for _ in range(2) for y in prepared.run([X])]

    found = draws(1.0, 2.0, 1.0)
    assert [found.index(y) for y in found] == [0, 1, 0, 3, 4, 3]
    assert draws(2.0, 3.0, 1.0)[0:3:2] == [found[1], found[0]]


def test_a_seeded_node_draws_anew_in_each_round_of_an_unrolled_loop():
    text = """g (float[1] x) => (y) <int64 n = {3}, bool yes = {1}> {
        y = Loop(n, yes, x) <body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w) {
            d = Identity(c) r = RandomNormalLike <seed = 1.0> (x) w = Concat <axis = 0> (v, r) }>
    }"""
    assert len(set(onnx_backend.run_model(model(text), [np.float32([9])])[0])) == 4


def test_f16_overflows_to_infinity():
    node, x = onnx.helper.make_node("Mul", ["x", "x"], ["y"]), np.float16([300, 2])
    np.testing.assert_array_equal(onnx_backend.run_node(node, [x, x])[0], [np.inf, 4])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X], "got 1 values"),
        ({"x": X, "size": X}, "size"),
        ([X.T, np.array([3, 2])], r"takes x: f32\[N,3\], but got f32\[3,2\]"),
        ([X.astype(str), np.array([3, 2])], "dtype"),
        ([X, np.array([4, 2])], "cannot reshape.*\n  in Reshape"),
    ],
)
def test_wrong_inputs_are_named(inputs, message):
    with pytest.raises(poptile.Error, match=message):
        onnx_backend.run_model(model(RESHAPE), inputs)


def test_it_answers_to_the_cpu_alone():
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")
    with pytest.raises(poptile.Error, match="CUDA"):
        onnx_backend.prepare(model(RESHAPE), "CUDA")


def test_external_data_is_read_from_beside_the_file(tmp_path):
    proto = model("g (float[2,3] x) => (float[2,3] y) { y = Mul(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    np.testing.assert_array_equal(onnx_backend.run_model(tmp_path / "m.onnx", X)[0], X * X)


def test_a_branch_on_data_is_taken_on_the_tiles():
    text = """g (float[2,3] x) => (float[3,2] y) <float zero = {0}, int64[2] shape = {3, 2}> {
        sum = ReduceSum <keepdims = 0> (x)
        c = Greater(sum, zero)
        y = If(c) <
            then_branch = t () => (float[3,2] a) { a = Reshape(x, shape) },
            else_branch = e () => (float[3,2] b) <float two = {2}> {
                t = Transpose(x) b = Mul(t, two) }>
    }"""
    assert "If(" in check(text, [X], [-X])


def test_a_branch_that_fixes_a_shape_is_taken_when_compiling():
    text = """g (float[N,3] x) => (y) <int64[1] one = {1}, int64[1] zero = {0}> {
        rows = Shape <end = 1> (x)
        c = Equal(rows, one)
        y = If(c) <then_branch = t () => (a) { a = Squeeze(x, zero) },
                   else_branch = e () => (b) { b = Neg(x) }>
    }"""
    assert "If(" not in check(text, [X[:1]], [X])


def test_a_counted_loop_is_a_repeat():
    text = """g (float[2,3] x, int64 n) => (y, all) <bool yes = {1}> {
        y, all = Loop(n, yes, x) <body = b (int64 i, bool c, float[2,3] v)
                => (bool d, float[2,3] w, float[2,3] s) {
            d = Identity(c) f = Cast <to = 1> (i) t = Mul(x, f) w = Add(v, t) s = Neg(w) }>
    }"""
    ir = check(text, [X, 1], [X, 4])
    assert "Repeat(" in ir and "If(" not in ir


def test_a_bounded_loop_stops_on_the_tiles():
    text = """g (float x, bool start) => (float y) <int64 n = {8}, float most = {100}> {
        y = Loop(n, start, x) <body = b (int64 i, bool c, float v) => (bool d, float w) {
            w = Add(v, v) d = Less(w, most) }>
    }"""
    ir = check(text, *([np.float32(x), go] for x in (0.1, 7, 200) for go in (True, False)))
    assert "Repeat(" in ir and "If(" in ir


def test_a_loop_with_no_first_condition_still_stops_on_that_of_its_body():
    text = """g (float x) => (float y) <int64 n = {8}, float most = {100}> {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float v) => (bool d, float w) {
            w = Add(v, v) d = Less(w, most) }>
    }"""
    check(text, *([np.float32(x)] for x in (0.1, 7, 200)))


def test_a_loop_whose_shapes_change_is_unrolled():
    text = """g (float[2,3] x) => (y) <int64 n = {3}, bool yes = {1}> {
        y = Loop(n, yes, x) <body = b (int64 i, bool c, float[?,3] v) => (bool d, float[?,3] w) {
            d = Identity(c) m = Neg(v) w = Concat <axis = 0> (m, x) }>
    }"""
    assert "Repeat(" not in check(text, [X])


def test_a_loop_without_a_bound_ends_on_its_condition():
    text = """g (float x, bool start) => (float y) {
        y = Loop("", start, x) <body = b (int64 i, bool c, float v) => (bool d, float w) {
            w = Mul(v, v) d = Less(w, v) }>
    }"""
    assert "While(" in check(text, [np.float32(0.5), True], [np.float32(0.5), False])


def test_a_scan_follows_its_axes_and_directions():
    text = """g (float[2,3] s, float[2,3,4] a, float[4,2,3] b) => (t, u, v) {
        t, u, v = Scan(s, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
            scan_input_directions = [1, 0], scan_output_axes = [2, 1],
            scan_output_directions = [0, 1],
            body = f (float[2,3] p, float[2,3] q, float[2,3] r)
                => (float[2,3] n, float[2,3] o, float[2,3] m) {
                k = Add(p, q) n = Sub(k, r) o = Mul(n, s) m = Neg(k) }>
    }"""
    numbers = np.arange(24, dtype=np.float32)
    check(text, [X, numbers.reshape(2, 3, 4), numbers.reshape(4, 2, 3) ** 2])


def test_functions_pass_attributes_on():
    text = """g (float[2,3] x) => (float[2,3] y, float[2,3] z) {
        y = own.Outer <slope = 0.25> (x)
        z = own.Inner(x)
    }
    <domain: "own", opset_import: ["" : 18, "own" : 1]>
    Outer <slope> (a) => (b) { t = own.Inner <leak: float = @slope> (a) b = Neg(t) }
    <domain: "own", opset_import: ["" : 18]>
    Inner <leak: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @leak> (a) }"""
    check(text, [X])
