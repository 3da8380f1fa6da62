"""ONNX files through `poptile run`, against ONNX Runtime.

The pretrained ones run if `POPTILE_ALL_MODELS` is set.
"""

import os

import numpy as np
import pretrained
import pytest
import torch
from poptile import _native

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

large = pytest.mark.skipif(not os.environ.get("POPTILE_ALL_MODELS"), reason="it is slow")


def check(path, inputs, folder):
    session = onnxruntime.InferenceSession(path)
    feeds = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
    arguments = ["poptile", "run", str(path), "--out", str(folder / "out")]
    for position, (name, value) in enumerate(feeds.items()):
        np.save(folder / f"{position}.npy", value)
        arguments += ["--input", f"{name}={folder}/{position}.npy"]
    assert _native.main(arguments) == 0
    for position, expected in enumerate(session.run(None, feeds)):
        actual = np.load(folder / "out" / f"{position}.npy")
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5, strict=True)


@pytest.fixture
def open_sizes(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 18]>
        g (int32[N,M] x, int64[1] axes) => (int32[?] y) {
            y = ReduceSum <keepdims = 0> (x, axes)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "sum.onnx")
    return tmp_path / "sum.onnx"


def test_open_sizes_and_axes_come_from_the_inputs(open_sizes, tmp_path):
    check(open_sizes, [np.arange(6, dtype=np.int32).reshape(2, 3), np.array([1])], tmp_path)


def test_a_shape_alone_does_not_give_axes(open_sizes, capfd):
    shapes = ["--shape", "x=2x3", "--shape", "axes=1"]
    assert _native.main(["poptile", "show", str(open_sizes), "--stage", "ir", *shapes]) == 1
    assert "`axes` must be known when compiling" in capfd.readouterr().err


@large
def test_minilm_as_published(tmp_path):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 32))
    mask = (np.arange(32) < [[32], [20]]).astype(np.int64)
    check(path, [ids, mask, np.zeros_like(ids)], tmp_path)


@large
def test_resnet50_from_torch_onnx_export(tmp_path):
    module, inputs = pretrained.load("resnet50")
    torch.onnx.export(module, inputs, tmp_path / "resnet50.onnx", verbose=False)
    check(tmp_path / "resnet50.onnx", [x.numpy() for x in inputs], tmp_path)
