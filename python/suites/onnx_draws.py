"""The cases that expect particular random draws, checked by their statistics instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy
import onnx
from poptile import onnx_backend

_COPIES = 2000
_STANDARD_ERRORS = 5

_Way = dict[str, Any]


def checker(model: onnx.ModelProto, inputs: Sequence[Any]) -> Callable[[_Way], str | None] | None:
    """If the model draws at random, a function that says what is wrong with its draws."""
    ops = {node.op_type for node in model.graph.node}
    if ops == {"Bernoulli"}:
        return partial(_bernoulli, model, inputs, inputs[0])
    # The standard expands that op to `uniform > p`, which holds with the opposite chance.
    if ops == {"RandomUniformLike", "Greater", "Cast"}:
        return partial(_bernoulli, model, inputs, 1 - inputs[0])
    if ops == {"Dropout"} and len(inputs) == 3 and inputs[1] > 0 and inputs[2]:
        return partial(_dropout, model, inputs)
    return None


def _bernoulli(model: onnx.ModelProto, inputs: Sequence[Any], chance: Any, way: _Way) -> str | None:
    (draws,) = _on_copies(model, inputs, way)
    if not numpy.isin(draws, (0, 1)).all():
        return "a draw is neither 0 nor 1"
    return _frequency_fault(draws, chance)


def _dropout(model: onnx.ModelProto, inputs: Sequence[Any], way: _Way) -> str | None:
    (data, ratio, _), (output, *masks) = inputs, _on_copies(model, inputs, way)
    kept = masks[0] if masks else output != 0
    if not numpy.allclose(output, kept * data / (1 - ratio), rtol=1e-6, atol=0):
        return "an element is neither dropped nor scaled"
    return _frequency_fault(kept, 1 - ratio)


def _on_copies(model: onnx.ModelProto, inputs: Sequence[Any], way: _Way) -> Sequence[Any]:
    """The outputs for many copies of the first input, along a new axis 0."""
    opened = onnx.ModelProto()
    opened.CopyFrom(model)
    for port in opened.graph.input[0], *opened.graph.output:
        port.type.tensor_type.ClearField("shape")
    return onnx_backend.run_model(opened, [numpy.stack([inputs[0]] * _COPIES), *inputs[1:]], **way)


def _frequency_fault(hits: Any, chance: Any) -> str | None:
    error = numpy.abs(hits.mean(axis=0, dtype=numpy.float64) - chance)
    if (error > _STANDARD_ERRORS * numpy.sqrt(chance * (1 - chance) / _COPIES)).any():
        return f"a frequency is off by {error.max():.3f} in {_COPIES} draws"
    return None
