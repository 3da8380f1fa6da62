"""The ops that ONNX Runtime adds to the standard, against ONNX Runtime."""

import copy
import re
from pathlib import Path

import numpy as np
import poptile
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from onnx_forms import CONTRIB, attention, quantized  # noqa: E402
from onnx_forms.case import floats, node  # noqa: E402
from poptile import onnx_backend  # noqa: E402
from poptile._onnx_programs import _data  # noqa: E402


@pytest.mark.parametrize("name", CONTRIB)
def test_an_op_matches_onnx_runtime(name):
    model, feeds = CONTRIB[name]
    options = onnxruntime.SessionOptions()
    # Each thread quantizes its part of an LSTM's batch to a range of its own.
    options.intra_op_num_threads = 1
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    for ours, theirs in zip(onnx_backend.run_model(model, feeds), expected, strict=True):
        # Integers must be equal, and halves may differ in their last place.
        rtol = {"float32": 1e-4, "float16": 1e-3}.get(theirs.dtype.name, 0)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=1e-5, strict=True)


def test_every_op_has_a_case():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    listed = set(re.findall(r"`com\.microsoft\.(\w+)`", page.partition("| Family |")[2]))
    assert listed
    assert listed <= {case.model.graph.node[0].op_type for case in CONTRIB.values()}


X = floats(2, 3, 8)
REFUSED = {
    "ORT_ENABLE_EXTENDED": node("ReorderInput", [X], domain="com.microsoft.nchwc"),
    "for GPUs alone; use the original": node("BiasSplitGelu", [X, floats(8)]),
    "step by step": node("BeamSearch", [X]),
    "`do_rotary` = true is not supported": attention.packed(do_rotary=1),
    "four axes is for GPUs": attention.packed(np.ones((2, 1, 3, 3), np.int32)),
    "does not suit 2 samples": attention.packed(np.ones(5, np.int32)),
    "does not have 0 heads": node("MultiHeadAttention", [X, X, X], num_heads=0),
    "input 14 is not understood": attention.grouped(3, 0, [3], *[None] * 7, *floats(2, 16)),
    "`seqlens_k` does not suit": attention.grouped(1, 2, [5]),
    "`g_idx` is not supported": quantized.n_bits(4, None, np.zeros(40, np.int32)),
    "full length": quantized.lstm(1, lengths=np.int32([3, 2])),
    "the output `y1` is not supported": node("SkipLayerNormalization", [X, X, floats(8)], (0, 1)),
    "the attribute `alpha` is not understood": node("Gelu", [X], alpha=1.0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_its_cause(message):
    with pytest.raises(poptile.Error, match=message):
        onnx_backend.run_model(*REFUSED[message])


@pytest.mark.parametrize("name", [name for name in CONTRIB if not name.endswith("_i8")])
def test_a_damaged_node_is_an_error_and_no_crash(name):
    for model, feeds in damaged(CONTRIB[name]):
        try:
            prepared = onnx_backend.prepare(model)
            prepared._programs._model.specialize([_data(x) for x in feeds.values()])
        except poptile.Error as error:
            assert "internal" not in str(error)


def damaged(case):
    """The case with an extreme attribute, or with an initializer of another rank or size."""
    graph = case.model.graph
    for position, attribute in enumerate(graph.node[0].attribute):
        for number in (0, -1, 2**62, 2**63 - 1) if attribute.type == attribute.INT else ():
            model = copy.deepcopy(case.model)
            model.graph.node[0].attribute[position].i = number
            yield model, case.feeds
    for position, tensor in enumerate(graph.initializer):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        for shape in [(), (0,), (*tensor.dims, 1), (*tensor.dims[:-1], 0), (0, *tensor.dims[1:])]:
            model = copy.deepcopy(case.model)
            other = onnx.numpy_helper.from_array(np.ones(shape, dtype), tensor.name)
            model.graph.initializer[position].CopyFrom(other)
            yield model, case.feeds
    x = case.feeds["x0"]
    for shape in [
        (),
        (0,),
        (1,) * 5,
        *((*x.shape[:i], 0, *x.shape[i + 1 :]) for i in range(x.ndim)),
    ]:
        model = copy.deepcopy(case.model)
        model.graph.input[0].type.tensor_type.ClearField("shape")
        yield model, {"x0": np.ones(shape, x.dtype)}
