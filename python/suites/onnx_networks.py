"""The networks of `onnx.backend.test` with random weights, against ONNX Runtime.

As they are shipped, each weight is one number throughout, which would hide a misplaced element.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy
import onnx
import onnxruntime  # type: ignore[import-untyped]
from onnx import helper, numpy_helper
from onnx.backend.test import BackendTest
from onnx.backend.test.case.test_case import TestCase


def compare(backend: Any, case: TestCase, rtol: float, atol: float, **way: bool) -> None:
    """Raises an `AssertionError` unless `backend` gives what ONNX Runtime does."""
    generator = numpy.random.default_rng(0)
    model = onnx.load(Path(onnx.__file__).parents[1] / str(case.url))
    _draw_weights(model.graph, generator)
    _return_scores(model.graph)
    # From this version on, an initializer need not be an input too.
    model.ir_version = max(model.ir_version, 4)

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # A forked process must not count on the threads of its parent.
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (port,) = session.get_inputs()
    image = generator.standard_normal(port.shape, dtype=numpy.float32)
    expected = session.run(None, {port.name: image})
    del session
    outputs = backend.prepare(model, "CPU", **way).run([image])
    BackendTest.assert_similar_outputs(expected, outputs, rtol, atol)


def _draw_weights(graph: onnx.GraphProto, generator: numpy.random.Generator) -> None:
    """Replaces each `ConstantOfShape` by an initializer that keeps the activations lively."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    factors = _factors(graph)
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        (name,), shape = node.output, numpy_helper.to_array(tensors[node.input[0]]).tolist()
        values = generator.standard_normal(shape, dtype=numpy.float32)
        fan_in = math.prod(shape[1:])
        if name in factors:
            values = numpy.exp(values / 10)
        else:
            values *= math.sqrt(2 / fan_in) if fan_in > 1 else 0.1
        graph.node.remove(node)
        graph.initializer.append(numpy_helper.from_array(values, name))


def _factors(graph: onnx.GraphProto) -> set[str]:
    """The names of the scales and variances."""
    names: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type == "BatchNormalization":
            names |= {node.input[1], node.input[4]}
        elif node.op_type == "Mul":
            names.add(node.input[1])
        elif node.op_type == "Unsqueeze" and node.output[0] in names:
            names.add(node.input[0])
    return names


def _return_scores(graph: onnx.GraphProto) -> None:
    """A softmax hides all but the greatest scores, so they are returned too, scaled to 1."""
    softmaxes = [node.input[0] for node in graph.node if node.op_type == "Softmax"]
    scores = softmaxes[-1] if softmaxes else graph.output.pop().name
    graph.node.append(helper.make_node("Abs", [scores], ["magnitudes"]))
    graph.node.append(helper.make_node("ReduceMax", ["magnitudes"], ["greatest"]))
    graph.node.append(helper.make_node("Div", [scores, "greatest"], ["scores"]))
    graph.output.append(helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, None))
