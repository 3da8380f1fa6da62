"""A model with the inputs of one call, and random operands for it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]

_GENERATOR = np.random.default_rng(0)


class Case(NamedTuple):
    model: onnx.ModelProto
    feeds: dict[str, Array]


def floats(*shape: int, dtype: Any = np.float32) -> Array:
    return _GENERATOR.standard_normal(shape).astype(dtype)


def scales(*shape: int) -> Array:
    return _GENERATOR.uniform(0.01, 0.03, shape).astype(np.float32)


def integers(low: int, end: int, *shape: int, dtype: Any = np.int32) -> Array:
    return _GENERATOR.integers(low, end, shape).astype(dtype)


def i32(numbers: Sequence[Any]) -> Array:
    return np.array(numbers, np.int32)


def u8(*shape: int) -> Array:
    return integers(0, 256, *shape, dtype=np.uint8)


def i8(*shape: int) -> Array:
    return integers(-128, 128, *shape, dtype=np.int8)


def i7(*shape: int) -> Array:
    """Weights whose products ONNX Runtime sums exactly on any processor."""
    return integers(-64, 64, *shape, dtype=np.int8)


def node(
    op: str,
    inputs: Sequence[Any],
    outputs: Sequence[int] = (0,),
    domain: str = "com.microsoft",
    **attributes: Any,
) -> Case:
    """One node with the outputs at these positions. Its first input is fed, the others are
    initializers, and `None` is left out."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    x = arrays.pop("x0")
    results = [f"y{i}" if i in outputs else "" for i in range(max(outputs) + 1)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info("x0", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(value, name) for name, value in arrays.items()],
    )
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    return Case(helper.make_model(graph, ir_version=10, opset_imports=opsets), {"x0": x})
