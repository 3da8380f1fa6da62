"""A sample as a module whose arguments are the sample's tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from suites.case import Sample

WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


class Observed(NamedTuple):
    """All that a call can be seen to do."""

    result: Any
    inputs: list[Tensor]
    weights: dict[str, Tensor]


class Call(nn.Module):
    """It holds none of the tensors that it takes, so none can be folded into the program."""

    def __init__(self, target: Callable[..., Any], leaves: list[Any], spec: Any, holes: list[int]):
        super().__init__()
        self.target = target
        self._leaves = [None if at in holes else leaf for at, leaf in enumerate(leaves)]
        self._unflatten = partial(pytree.tree_unflatten, treespec=spec)
        self._holes = holes

    def forward(self, *inputs: Tensor) -> Any:
        leaves = list(self._leaves)
        for at, tensor in zip(self._holes, inputs, strict=True):
            leaves[at] = tensor
        args, kwargs = self._unflatten(leaves)
        return self.target(*args, **kwargs)

    def observed(self, result: Any, inputs: list[Tensor]) -> Observed:
        return Observed(result, inputs, dict([*self.named_parameters(), *self.named_buffers()]))


def _flattened(sample: Sample) -> tuple[list[Any], Any, list[int]]:
    """The arguments' leaves and structure, and the positions of the leaves that are inputs."""
    leaves, spec = pytree.tree_flatten((tuple(sample.args), dict(sample.kwargs)))
    fixed = {id(tensor) for tensor in sample.fixed}
    holes = [at for at, x in enumerate(leaves) if isinstance(x, Tensor) and id(x) not in fixed]
    return leaves, spec, holes


def inputs_of(sample: Sample) -> list[Tensor]:
    """The sample's own tensors, of which `instantiate` gives copies."""
    leaves, _, holes = _flattened(sample)
    return [leaves[at] for at in holes]


def instantiate(sample: Sample, in_f64: bool = False) -> tuple[Call, list[Tensor]]:
    """A module and its inputs. Both are copies, with the sample's strides and aliases."""
    leaves, spec, holes = _flattened(sample)
    memo: dict[int, Any] = {}
    inputs = [
        copy.deepcopy(x.detach(), memo) if x.layout is torch.strided else x.detach().clone()
        for x in (leaves[at] for at in holes)
    ]
    target = sample.target
    if isinstance(target, nn.Module):
        target = copy.deepcopy(target)
        target = target.double() if in_f64 else target
    if in_f64:
        inputs = [tensor.to(WIDER.get(tensor.dtype, tensor.dtype)) for tensor in inputs]
        leaves = [WIDER.get(x, x) if isinstance(x, torch.dtype) else x for x in leaves]
    return Call(target, leaves, spec, holes), inputs


def run_eagerly(sample: Sample, in_f64: bool = False) -> Observed:
    """What PyTorch does."""
    call, inputs = instantiate(sample, in_f64)
    with as_reference(in_f64), torch.no_grad():
        return call.observed(call(*inputs), inputs)


@contextmanager
def as_reference(in_f64: bool) -> Iterator[None]:
    """The settings under which PyTorch's result is the one to match."""
    default, has_fast_path = torch.get_default_dtype(), torch.backends.mha.get_fastpath_enabled()
    torch.set_default_dtype(torch.float64 if in_f64 else default)
    # The Transformer layers' fast path writes zeros at padded positions, unlike their definition.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.set_default_dtype(default)
        torch.backends.mha.set_fastpath_enabled(has_fast_path)
