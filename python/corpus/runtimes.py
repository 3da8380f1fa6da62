"""Runs a file in its own runtime, and records the results that Poptile is held to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import onnx
import onnxruntime  # type: ignore[import-untyped]
import torch
from numpy.typing import NDArray
from onnx import numpy_helper
from torch.utils import _pytree as pytree

from corpus.architecture import Architecture, Inputs, Sizes

Arrays = list[NDArray[Any]]
_Runtime = Callable[[Inputs], Arrays]

_MOVED_COPIES = 6
_F32_MOVE = 1e-5


def record(
    architecture: Architecture, path: Path, calls: Sequence[Sequence[Sizes]], is_rounded: bool
) -> None:
    """Writes a folder `call-N` beside the file for each of `calls` that the runtime takes.

    Each of `calls` lists sizes, of which the first that the runtime takes is used. The folder has
    `inputs.npz` and the runtime's `outputs.npz`; `unrelated.npz`, from other inputs; and if the
    file `is_rounded`, `rerun-N.npz` from runs that differ by rounding alone.
    """
    runtime = _load(architecture, path)
    done: dict[Path, Inputs] = {}
    used: list[Sizes] = []
    failure: Exception = ValueError("there are no calls")
    for choices in calls:
        for sizes in (sizes for sizes in choices if sizes not in used):
            inputs = architecture.inputs(sizes, draw=2)
            try:
                outputs = runtime(inputs)
                unrelated = runtime(architecture.inputs(sizes, draw=3))
            except Exception as error:
                failure = error
                continue
            folder = path.with_name(f"call-{len(done)}")
            folder.mkdir()
            _save_inputs(folder / "inputs.npz", inputs, by_name=path.suffix == ".onnx")
            numpy.savez(folder / "outputs.npz", *outputs)
            numpy.savez(folder / "unrelated.npz", *unrelated)
            done[folder] = inputs
            used.append(sizes)
            break
    if not done:
        raise failure
    for number, rerun in enumerate(_reruns(path) if is_rounded else ()):
        for folder, inputs in done.items():
            numpy.savez(folder / f"rerun-{number}.npz", *rerun(inputs))


def _save_inputs(path: Path, inputs: Inputs, by_name: bool) -> None:
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in inputs.items()}
    numpy.savez(path, **arrays) if by_name else numpy.savez(path, *arrays.values())


def _load(architecture: Architecture, path: Path) -> _Runtime:
    if path.suffix == ".onnx":
        return _session(str(path), optimizes=True)
    is_exported = path.suffix == ".pt2"
    if is_exported and architecture.takes_keywords:
        # Importing the model's class registers the class of its outputs.
        architecture.build()
    module = torch.export.load(path).module() if is_exported else torch.jit.load(path)

    def run(inputs: Inputs) -> Arrays:
        by_name = is_exported and architecture.takes_keywords
        with torch.no_grad():
            outputs = module(**inputs) if by_name else module(*inputs.values())
        return [leaf.numpy() for leaf in pytree.tree_leaves(outputs) if leaf is not None]

    return run


def _session(model: str | bytes, optimizes: bool) -> _Runtime:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # A forked process must not count on the threads of its parent.
    options.intra_op_num_threads = 1
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    start = partial(onnxruntime.InferenceSession, model, options, ["CPUExecutionProvider"])
    try:
        # Without this, products of bytes saturate on x86 processors that lack VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = start()
    except Exception:
        # A few files load only without it.
        options.add_session_config_entry("session.x64quantprecision", "0")
        session = start()
    names = [port.name for port in session.get_inputs()]
    return lambda inputs: list(session.run(None, {name: inputs[name].numpy() for name in names}))


def _reruns(path: Path) -> Iterator[_Runtime]:
    """The file without optimizations, and copies of it whose weights and scales are moved."""
    yield _session(str(path), optimizes=False)
    generator, model = numpy.random.default_rng(0), onnx.load(path)
    originals = [(t, numpy_helper.to_array(t)) for t in model.graph.initializer if _may_move(t)]
    for _ in range(_MOVED_COPIES):
        for tensor, values in originals:
            tensor.CopyFrom(numpy_helper.from_array(_moved(values, generator), tensor.name))
        yield _session(model.SerializeToString(), optimizes=True)


def _may_move(tensor: onnx.TensorProto) -> bool:
    """Other small tensors may be exponents or sizes, which must stay exact."""
    is_float = tensor.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    return is_float and (numpy.prod(tensor.dims) > 5 or tensor.name.endswith("_scale"))


def _moved(values: NDArray[Any], generator: numpy.random.Generator) -> NDArray[Any]:
    """Each element goes up, down or nowhere: by its last place in `f16`, or by 1e-5 of itself."""
    steps = generator.integers(-1, 2, values.shape, dtype=numpy.int8)
    if values.dtype == numpy.float16:
        # Neighbouring floats have neighbouring bits. Zero and the greatest stay as they are.
        stays = (values == 0) | (numpy.abs(values) >= numpy.finfo(numpy.float16).max)
        return numpy.where(stays, values, (values.view(numpy.int16) + steps).view(numpy.float16))
    return numpy.asarray(values * (1 + steps * numpy.float32(_F32_MOVE)), dtype=numpy.float32)
