"""Tells rounding from a fault, where an `f16` case misses its tolerance."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator


def is_as_exact(model: onnx.ModelProto, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    """Whether `f16` outputs are as close to the model in `f32` as `onnx.reference` gets."""
    if any(output.dtype != np.float16 for output in outputs):
        return False
    widened = [x.astype(np.float32) if x.dtype == np.float16 else x for x in inputs]
    try:
        theirs, exact = _reference(model, inputs), _reference(_in_f32(model), widened)
    except Exception:
        return False
    return all(
        ours.shape == truth.shape and np.abs(ours - truth).max() <= np.abs(other - truth).max()
        for ours, other, truth in zip(outputs, theirs, exact, strict=True)
    )


def _reference(model: onnx.ModelProto, inputs: Sequence[Any]) -> Any:
    names = (each.name for each in model.graph.input)
    return ReferenceEvaluator(model).run(None, dict(zip(names, inputs, strict=False)))


def _in_f32(model: onnx.ModelProto) -> onnx.ModelProto:
    model = copy.deepcopy(model)
    for node in model.graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.i == onnx.TensorProto.FLOAT16:
                attribute.i = onnx.TensorProto.FLOAT
    return model
