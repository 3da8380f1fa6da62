"""`Resize` picks the elements and the sizes that ONNX Runtime does, whatever the scale."""

import numpy as np
import pytest
import torch
from torch import nn

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from poptile import onnx_backend  # noqa: E402

TRANSFORMS = [
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
FILTERS = [
    *({"nearest_mode": x} for x in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
    {"mode": "linear"},
]
# Each is a length, and a scale or a size. Most have a coordinate at or near a whole or a half.
SCALES = [(9, 1 / 3), (10, 0.7), (30, 0.1), (17, 0.3), (16, 1.3), (7, 7 / 3), (7, 0.6), (8, 1.05)]
SIZES = [(7, 38), (7, 2), (14, 19), (14, 1), (18, 39), (26, 22), (46, 14), (2, 41)]


@pytest.mark.parametrize(
    ("length", "scale", "expected"),
    [(9, 1 / 3, [0, 3, 6]), (10, 0.7, [0, 1, 2, 4, 5, 7, 8])],
)
def test_an_exported_interpolation_matches_pytorch(length, scale, expected, tmp_path):
    model, x = nn.Upsample(scale_factor=scale).eval(), torch.arange(float(length)).view(1, 1, -1)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", verbose=False)
    (found,) = onnx_backend.run_model(tmp_path / "model.onnx", [x.numpy()])
    assert found.ravel().tolist() == model(x).ravel().tolist() == expected


def assert_same(resizes, opset):
    """Each resize is a length, the node's other inputs, and its attributes."""
    nodes, constants, feeds = [], [], {}
    for at, (length, inputs, attributes) in enumerate(resizes):
        feeds[f"x{length}"] = np.arange(3 * length, dtype=np.float32).reshape(3, length)
        names = ["" if x is None else f"c{at}_{i}" for i, x in enumerate(inputs)]
        given = zip(inputs, names, strict=True)
        constants += [onnx.numpy_helper.from_array(x, name) for x, name in given if name]
        node = onnx.helper.make_node("Resize", [f"x{length}", *names], [f"y{at}"], **attributes)
        nodes.append(node)
    ports = [onnx.helper.make_tensor_value_info(name, 1, x.shape) for name, x in feeds.items()]
    outputs = [onnx.ValueInfoProto(name=node.output[0]) for node in nodes]
    graph = onnx.helper.make_graph(nodes, "resizes", ports, outputs, constants)
    opsets = [onnx.helper.make_opsetid("", opset)]
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    found = onnx_backend.run_model(model, feeds)
    for ours, theirs, resize in zip(found, expected, resizes, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-6, 1e-5, err_msg=str(resize), strict=True)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_transform_and_rounding_matches_onnx_runtime(transform):
    is_crop = transform == "tf_crop_and_resize"
    region = np.float32([0, 0.1, 1, 1.1]) if is_crop else None
    changes = [(n, [region, np.float32([1, scale])]) for n, scale in SCALES]
    changes += [(n, [region, None, np.int64([3, size])]) for n, size in SIZES]
    # ONNX Runtime does not crop if the size stays, against the standard.
    changes = [change for change in changes if not (is_crop and change[0] == 8)]
    shared = {"coordinate_transformation_mode": transform, "extrapolation_value": -1.0}
    assert_same([(*change, shared | own) for change in changes for own in FILTERS], 19)


def test_the_form_of_opset_10_matches_onnx_runtime():
    changes = [(n, [np.float32([1, scale])]) for n, scale in SCALES]
    assert_same([(*each, {"mode": mode}) for each in changes for mode in ("nearest", "linear")], 10)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_a_kept_aspect_ratio_matches_onnx_runtime(policy):
    attributes = {"keep_aspect_ratio_policy": policy}
    assert_same([(n, [None, None, np.int64([5, size])], attributes) for n, size in SIZES], 19)
