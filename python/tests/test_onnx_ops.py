"""Forms of ONNX's spatial, indexing and layer ops that the standard cases leave out."""

import numpy as np
import poptile
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from poptile import onnx_backend  # noqa: E402

GENERATOR = np.random.default_rng(0)


def floats(*shape):
    return GENERATOR.standard_normal(shape, np.float32)


def case(op, opset, inputs, outputs=1, **attributes):
    """A model of one node, and its inputs. `None` is an input that is left out."""
    helper = onnx.helper
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    node = helper.make_node(op, names, [f"y{i}" for i in range(outputs)], **attributes)
    graph = helper.make_graph([node], op, ports, [onnx.ValueInfoProto(name=y) for y in node.output])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    return model, feeds


def recurrent(op, gates, *more, **attributes):
    rows, lengths = 3 * gates, np.int32([4, 2])
    weights = [floats(2, rows, 5), floats(2, rows, 3), floats(2, 2 * rows)]
    inputs = [floats(4, 2, 5), *weights, lengths, floats(2, 2, 3), *more]
    outputs = 3 if op == "LSTM" else 2
    return case(op, 14, inputs, outputs, hidden_size=3, direction="bidirectional", **attributes)


IMAGE = floats(2, 3, 7, 6)
# Flat parts show where a sum falls just short of an integer.
STEPS = np.sign(IMAGE).astype(np.int64) * 50 + 27
BOXES = np.float32([[0.3, 1, 5, 6.5], [-3, -2, 2.2, 9], [2, 2, 2.4, 2.1]])
REGIONS = [IMAGE, BOXES, [1, 0, 1]]
OVERHANG = {"ceil_mode": 1, "count_include_pad": 1}
CASES = {
    "lstm_peepholes": recurrent("LSTM", 4, floats(2, 2, 3), floats(2, 9), clip=1.5),
    "lstm_coupled": recurrent("LSTM", 4, input_forget=1),
    "gru_lengths": recurrent("GRU", 3),
    "gru_linear_first": recurrent("GRU", 3, linear_before_reset=1),
    "rnn_activations": recurrent(
        "RNN",
        1,
        activations=["LeakyRelu", "ScaledTanh"],
        activation_alpha=[0.1, 2.0],
        activation_beta=[0.5],
    ),
    "regions_adaptive": case("RoiAlign", 16, REGIONS, output_height=2, output_width=3),
    "regions_old": case("RoiAlign", 10, REGIONS, output_height=2, spatial_scale=0.7),
    "regions_max": case("RoiAlign", 16, REGIONS, output_width=2, mode="max"),
    "regions_few_max": case("RoiAlign", 16, REGIONS, output_height=2, sampling_ratio=2, mode="max"),
    "regions_large": case("RoiAlign", 16, [IMAGE, 9 * BOXES, [0, 1, 0]], output_width=2),
    "regions_large_max": case("RoiAlign", 16, [-abs(IMAGE), 9 * BOXES, [0, 1, 0]], mode="max"),
    "deformable": case(
        "DeformConv",
        19,
        [IMAGE, floats(6, 1, 2, 3), floats(2, 36, 4, 6), floats(6), floats(2, 18, 4, 6)],
        group=3,
        offset_group=3,
        strides=[2, 1],
        pads=[0, 2, 1, 0],
    ),
    "pool_indices": case("MaxPool", 12, [IMAGE], 2, kernel_shape=[2, 3], storage_order=1),
    "pool_dilated": case(
        "AveragePool", 19, [IMAGE], kernel_shape=[2, 3], dilations=[2, 2], pads=[1, 0, 1, 2]
    ),
    "pool_overhang": case(
        "AveragePool", 19, [IMAGE], kernel_shape=[2, 3], strides=[2, 2], **OVERHANG
    ),
    "transposed_same": case(
        "ConvTranspose", 11, [IMAGE, floats(3, 2, 3, 4)], strides=[2, 3], auto_pad="SAME_LOWER"
    ),
    "transposed_shape": case(
        "ConvTranspose", 11, [IMAGE, floats(3, 2, 3, 4)], strides=[2, 3], output_shape=[14, 16]
    ),
    "resize_old": case("Resize", 10, [IMAGE, np.float32([1, 1, 0.6, 1.5])]),
    "resize_doubled": case("Resize", 13, [IMAGE, None, None, [2, 3, 14, 24]], mode="linear"),
    **{
        f"resize_{x.dtype}_to_{sizes}": case("Resize", 13, [x, None, None, sizes], mode="linear")
        for x in (STEPS.astype(np.uint8), STEPS.astype(np.int8), STEPS.astype(np.int32))
        for sizes in ([2, 3, 14, 12], [2, 3, 11, 5], [2, 3, 7, 17], [2, 7, 10, 6])
    },
    "upsample": case("Upsample", 7, [IMAGE], scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    "batch_norm_by_element": case(
        "BatchNormalization", 7, [IMAGE, *abs(floats(4, 3, 7, 6))], spatial=0
    ),
    "gather_tuples": case("GatherND", 13, [IMAGE, [[[-1, 2]], [[0, -7]]]], batch_dims=1),
    "scatter_tuples": case(
        "ScatterND", 16, [IMAGE, [[1, -1, 2]] * 2, floats(2, 6)], reduction="add"
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_op_matches_onnx_runtime(name):
    model, feeds = CASES[name]
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    model = onnx.shape_inference.infer_shapes(model)
    for ours, theirs in zip(onnx_backend.prepare(model).run(feeds), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        ("Gather", [IMAGE, [-3]], "out of range"),
        # As one number, this tuple would be within the tensor.
        ("GatherND", [IMAGE, [[0, 3]]], "out of range for axis 1"),
        ("ReverseSequence", [IMAGE, [1, 2, 3]], "a length"),
        ("RoiAlign", [IMAGE, BOXES, [0, 2, 0]], "out of range"),
    ],
)
def test_a_bad_value_fails_the_call(op, inputs, message):
    model, feeds = case(op, 16, inputs)
    prepared = onnx_backend.prepare(onnx.shape_inference.infer_shapes(model))
    with pytest.raises(poptile.Error, match=message):
        prepared.run(feeds)
