"""Graphs and files that ONNX Runtime takes, against ONNX Runtime."""

import numpy as np
import poptile
import pytest
from poptile import _native

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from onnx_forms import GRAPHS  # noqa: E402
from onnx_forms.graphs import X, backwards, data_loop, parsed  # noqa: E402
from poptile import onnx_backend  # noqa: E402


def assert_same(prepared, source, feeds):
    expected = onnxruntime.InferenceSession(source).run(None, feeds)
    for ours, theirs in zip(prepared.run(feeds), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_matches_onnx_runtime_in_any_order(name):
    case = GRAPHS[name]
    for model, feeds in (case, backwards(case)):
        prepared = onnx_backend.prepare(model)
        assert_same(prepared, case.model.SerializeToString(), feeds)
        assert not prepared._last.fixed


@pytest.mark.parametrize("name", ["keras_loop", "keras_loop_stacked"])
def test_a_loop_with_a_known_bound_stays_a_loop(name):
    prepared = onnx_backend.prepare(GRAPHS[name].model)
    prepared.run([X])
    assert prepared.stage("ir").count("Repeat") == 1


@pytest.mark.parametrize("count", ['""', "most", "k"])
def test_a_loop_ends_on_its_data(count):
    # A trip count from a tensor that is too large to evaluate when compiling.
    nodes = """big = Constant <value = int64[3] {20000, 2, 3}> () all = Expand(x, big)
               top = ReduceMax <keepdims = 0> (all) k = Cast <to = 7> (top)"""
    model, _ = data_loop(count, nodes)
    prepared = onnx_backend.prepare(model)
    for x in (X, X + 4, X + 50, X / 9):
        assert_same(prepared, model.SerializeToString(), {"x": x})
    assert "While" in prepared.stage("ir")
    assert not prepared._last.fixed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{ y = SplitToSequence(x) }", "the output `y`: a sequence.*ConcatFromSequence"),
        ("{ s = SplitToSequence(x) y = Neg(s) }", "a sequence is not supported here"),
        ("<int64 i = {2}> { s = SplitToSequence(x) y = SequenceAt(s, i) }", "no position 2"),
        ("{ y = Neg(w) }", "`w` is used, but no input, initializer or node gives it"),
        (
            """<bool c = {1}> { y = If(c) <then_branch = t () => (p) { p = Neg(y) },
                                           else_branch = e () => (q) { q = Neg(x) }> }""",
            "cycle: `y` depends on itself",
        ),
    ],
)
def test_a_refusal_names_its_cause(text, message):
    with pytest.raises(poptile.Error, match=message):
        onnx_backend.run_model(*parsed("y", text))


@pytest.fixture
def with_defaults(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 18]>
        g (float[N] w, float[2,3] x, int64[2] shape) => (y)
          <float[1] w = {2}, int64[2] shape = {3, 2}> { p = Mul(x, w) y = Reshape(p, shape) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "defaults.onnx")
    return tmp_path / "defaults.onnx"


def test_an_input_overrides_its_initializer(with_defaults):
    prepared, w = onnx_backend.prepare(with_defaults), np.float32([1, 5, 7])
    for more in [{}, {"w": w}, {"w": -w}, {"shape": np.array([6, 1])}, {"w": w[1:2]}, {}]:
        assert_same(prepared, with_defaults, {"x": X, **more})


def test_the_command_overrides_an_initializer(with_defaults, tmp_path):
    w = np.float32([1, 5, 7])
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "w.npy", w)
    np.savez(tmp_path / "both.npz", w=-w, x=X)
    for inputs, factor in [
        (["{}/x.npy"], 2),
        (["w={}/w.npy", "{}/x.npy"], w),
        (["{}/both.npz"], -w),
    ]:
        arguments = [f"--input={text.format(tmp_path)}" for text in inputs]
        assert _native.main(["", "run", str(with_defaults), *arguments, f"--out={tmp_path}"]) == 0
        np.testing.assert_array_equal(np.load(tmp_path / "0.npy"), (X * factor).reshape(3, 2))


def test_a_model_in_hugging_faces_cache_finds_its_data(tmp_path):
    model, feeds = parsed("y", "{ y = Mul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(X + 1, "w"))
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    path = snapshot / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    for blob, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(blob))
        file.symlink_to(f"../../../blobs/{blob}")
    assert_same(onnx_backend.prepare(path), path, feeds)
