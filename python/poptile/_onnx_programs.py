"""The compiled programs of one ONNX model, on NumPy's arrays."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import onnx
from numpy.typing import NDArray

from poptile import _native
from poptile._errors import Error

Array = NDArray[Any]

# Each program holds a chip's worth of weights.
_PROGRAMS_KEPT = 8

_NOT_IN_NUMPY = {
    "bf16": onnx.TensorProto.BFLOAT16,
    "f8e4m3fn": onnx.TensorProto.FLOAT8E4M3FN,
    "f8e4m3fnuz": onnx.TensorProto.FLOAT8E4M3FNUZ,
    "f8e5m2": onnx.TensorProto.FLOAT8E5M2,
    "f8e5m2fnuz": onnx.TensorProto.FLOAT8E5M2FNUZ,
    "u4": onnx.TensorProto.UINT4,
    "i4": onnx.TensorProto.INT4,
}
_DTYPES: dict[str, numpy.dtype[Any]] = {
    "bool": numpy.dtype(bool),
    **{name: onnx.helper.tensor_dtype_to_np_dtype(code) for name, code in _NOT_IN_NUMPY.items()},
    **{f"{kind}{8 * size}": numpy.dtype(f"{kind}{size}") for kind in "ui" for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": numpy.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"c{8 * size}": numpy.dtype(f"c{size}") for size in (8, 16)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def as_array(value: Any) -> Array:
    """A contiguous array of a dtype that the tiles have."""
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    array = numpy.asarray(value, order="C")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in _NAMES:
        raise Error(f"an input of dtype {array.dtype} is not supported")
    return array


def _data(array: Array) -> tuple[str, list[int], Any]:
    return _NAMES[array.dtype], list(array.shape), array.reshape(-1).view(numpy.uint8)


def _types(inputs: Sequence[Array]) -> list[object]:
    return [(array.dtype, array.shape) for array in inputs]


@dataclass(frozen=True, eq=False)
class Program:
    """A model compiled for some inputs, and loaded."""

    optional: list[str]
    """The inputs that it takes in place of their initializers, after the others."""

    types: list[object]
    fixed: dict[int, bytes]
    """The inputs that fix a shape, by position."""

    executable: _native.Executable
    session: _native.Session

    def suits(self, inputs: Sequence[Array], optional: list[str]) -> bool:
        return (optional, _types(inputs)) == (self.optional, self.types) and all(
            inputs[position].tobytes() == value for position, value in self.fixed.items()
        )

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        outputs: list[Any] = self.session.run([_data(array) for array in inputs])[0]
        return [numpy.frombuffer(x, _DTYPES[x.dtype]).reshape(x.shape) for x in outputs]


class Programs:
    """Compiles on demand, and keeps the programs that were used last."""

    def __init__(self, model: _native.OnnxModel, chip: str, is_finest: bool, strict: bool) -> None:
        self._model, self._chip, self._is_finest, self._strict = model, chip, is_finest, strict
        self._kept: list[Program] = []
        self._lock = threading.Lock()
        self.input_names = model.input_names
        self.optional_names = model.optional_input_names

    def find(self, inputs: Sequence[Array], optional: list[str]) -> Program:
        with self._lock:
            program = next((p for p in self._kept if p.suits(inputs, optional)), None)
            program = program or self._compile(inputs, optional)
            self._kept = [program, *(p for p in self._kept if p is not program)][:_PROGRAMS_KEPT]
            return program

    def _compile(self, inputs: Sequence[Array], optional: list[str]) -> Program:
        model = self._model.with_optional_inputs(optional)
        graph, positions = model.specialize([_data(array) for array in inputs])
        # ONNX defines its floats by IEEE 754.
        floats = {"overflow": "Ieee"}
        settings = {"target": self._chip, "finest_split": self._is_finest, "floats": floats}
        executable = graph.compile(json.dumps(settings))
        session = executable.session({}, {}, strict=self._strict)
        fixed = {position: inputs[position].tobytes() for position in positions}
        return Program(optional, _types(inputs), fixed, executable, session)
