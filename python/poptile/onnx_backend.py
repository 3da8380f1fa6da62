"""Poptile as an ONNX backend: `prepare`, `run_model`, `run_node` and `supports_device`.

It answers to the device "CPU", and computes on the simulated tiles. It needs the `onnx` package.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import onnx
from onnx import helper
from onnx.backend import base

from poptile import _native
from poptile._errors import Error
from poptile._onnx_programs import Array, Program, Programs, as_array
from poptile._target import default_target_text, target_text

__all__ = ["PreparedModel", "prepare", "run_model", "run_node", "supports_device"]

_Path = str | os.PathLike[str]
_Inputs = Sequence[Any] | Mapping[str, Any] | Array


class PreparedModel(base.BackendRep):
    """A model that compiles when it is run: once for each set of types of its inputs, and of
    values of those inputs that fix a shape."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._last: Program | None = None

    def run(self, inputs: _Inputs, **kwargs: Any) -> tuple[Array, ...]:
        """The outputs, by position or by name. The inputs are in order, or by name. One that has
        an initializer as its default may be given by name."""
        named = inputs if isinstance(inputs, Mapping) else {}
        optional = [name for name in self._programs.optional_names if name in named]
        names = [*self._programs.input_names, *optional]
        arrays = [as_array(each) for each in _in_order(inputs, names)]
        program = self._last = self._programs.find(arrays, optional)
        outputs = base.namedtupledict("Outputs", program.executable.output_names)
        return outputs(*program.run(arrays))

    def stage(self, name: str = "tiles") -> str:
        """The text of a stage of the program that ran last, from `ir` on."""
        if self._last is None:
            raise Error("the model has not been compiled yet; run it first")
        return self._last.executable.stage(name)


def supports_device(device: str) -> bool:
    """Whether `device` is "CPU", which is where the simulator runs."""
    return device in ("CPU", "CPU:0")


def prepare(
    model: onnx.ModelProto | bytes | _Path,
    device: str = "CPU",
    *,
    target: _Path | None = None,
    finest_split: bool = False,
    strict: bool = False,
    **kwargs: Any,
) -> PreparedModel:
    """Reads a model, its bytes or its file.

    Args:
        target: A chip's name or file, as for `poptile run --target`.
        finest_split: Cuts every op over as many tiles as it can use.
        strict: Simulates phase by phase, with dead memory poisoned.
        kwargs: Ignored, because `onnx.backend.test` passes its tolerances here.
    """
    if not supports_device(device):
        raise Error(f"the device must be `CPU`, but is `{device}`")
    if isinstance(model, onnx.ModelProto):
        model = model.SerializeToString()
    chip = default_target_text(None) if target is None else target_text(target)
    native = _native.OnnxModel(os.fspath(model))
    return PreparedModel(Programs(native, chip, finest_split, strict))


def run_model(
    model: onnx.ModelProto | bytes | _Path, inputs: _Inputs, device: str = "CPU", **kwargs: Any
) -> tuple[Array, ...]:
    """Prepares a model and runs it once."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: _Inputs,
    device: str = "CPU",
    outputs_info: Sequence[tuple[Any, Sequence[int]]] | None = None,
    *,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Array, ...]:
    """Runs one node, by default in the newest opset. `outputs_info` has dtypes and shapes."""
    names = [name for name in node.input if name]
    arrays = dict(zip(names, map(as_array, _in_order(inputs, names)), strict=True))
    taken = [_value_info(name, array.dtype, array.shape) for name, array in arrays.items()]
    given = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    for info, (dtype, shape) in zip(given, outputs_info or (), strict=False):
        info.CopyFrom(_value_info(info.name, dtype, shape))
    if opset_version is None:
        opset_version = onnx.defs.onnx_opset_version() if node.domain in ("", "ai.onnx") else 1
    graph = helper.make_graph([node], node.op_type, taken, given)
    opsets = [helper.make_opsetid(node.domain, opset_version)]
    return run_model(helper.make_model(graph, opset_imports=opsets), arrays, device, **kwargs)


def _value_info(name: str, dtype: Any, shape: Sequence[int]) -> onnx.ValueInfoProto:
    number = helper.np_dtype_to_tensor_dtype(numpy.dtype(dtype))
    return helper.make_tensor_value_info(name, number, shape)


def _in_order(inputs: _Inputs, names: Sequence[str]) -> list[Any]:
    if isinstance(inputs, Mapping):
        if set(inputs) != set(names):
            raise Error(f"the inputs are {list(names)}, but got {list(inputs)}")
        return [inputs[name] for name in names]
    values = [inputs] if isinstance(inputs, numpy.ndarray | numpy.generic) else list(inputs)
    if len(values) != len(names):
        raise Error(f"the inputs are {list(names)}, but got {len(values)} values")
    return values
