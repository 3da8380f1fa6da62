"""The ways in which PyTorch writes a model to a file."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from corpus.architecture import Architecture, Inputs


def trace(architecture: Architecture, path: Path) -> None:
    model, example = _positional(architecture), tuple(_example(architecture).values())
    with torch.no_grad():
        torch.jit.trace(model, example, strict=False, check_trace=False).save(path)


def script(architecture: Architecture, path: Path) -> None:
    torch.jit.script(_model(architecture)).save(path)


def export(architecture: Architecture, path: Path, strict: bool = False) -> None:
    torch.compiler.reset()
    program = torch.export.export(_model(architecture), strict=strict, **_call(architecture))
    torch.export.save(program, path)


def strict_export(architecture: Architecture, path: Path) -> None:
    export(architecture, path, strict=True)


def onnx_by_tracing(architecture: Architecture, path: Path) -> None:
    example = _example(architecture)
    torch.onnx.export(
        _positional(architecture),
        tuple(example.values()),
        path,
        dynamo=False,
        input_names=list(example),
        dynamic_axes={port.name: port.open_axes for port in architecture.ports},
    )


def onnx_by_dynamo(architecture: Architecture, path: Path) -> None:
    names = [port.name for port in architecture.ports]
    model, call = _model(architecture), _call(architecture)
    torch.onnx.export(model, f=path, dynamo=True, input_names=names, verbose=False, **call)


class _Positional(nn.Module):
    """The tracer passes no keywords, and takes no class of outputs but tuples and dictionaries."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(**dict(zip(self.names, inputs, strict=True)))
        return tuple(leaf for leaf in pytree.tree_leaves(outputs) if isinstance(leaf, Tensor))


def _positional(architecture: Architecture) -> nn.Module:
    model, names = _model(architecture), [port.name for port in architecture.ports]
    return _Positional(model, names).eval() if architecture.takes_keywords else model


def _call(architecture: Architecture) -> dict[str, Any]:
    """The example and its open sizes, as `torch.export` takes them."""
    example = _example(architecture)
    axes = {p.name: dict.fromkeys(p.open_axes, torch.export.Dim.AUTO) for p in architecture.ports}
    if architecture.takes_keywords:
        return {"args": (), "kwargs": example, "dynamic_shapes": axes}
    return {"args": tuple(example.values()), "dynamic_shapes": tuple(axes.values())}


def _example(architecture: Architecture) -> Inputs:
    return architecture.inputs(architecture.example_sizes, draw=1)


def _model(architecture: Architecture) -> nn.Module:
    """A copy, since a tool may change the model."""
    return deepcopy(_original(architecture))


_original = functools.lru_cache(maxsize=1)(Architecture.model)
