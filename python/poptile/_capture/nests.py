"""Tensors within tuples, lists and dicts, in a form in which two structures can be compared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

_TENSOR = object()


@dataclass(frozen=True)
class Structure:
    """All of a nest but its tensors."""

    containers: pytree.TreeSpec
    leaves: list[object]


def split(nest: object) -> tuple[list[Tensor], Structure]:
    leaves, containers = pytree.tree_flatten(nest)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    return tensors, Structure(containers, [_TENSOR if isinstance(x, Tensor) else x for x in leaves])


def join(tensors: Sequence[Tensor], structure: Structure) -> Any:
    rest = iter(tensors)
    leaves = [next(rest) if leaf is _TENSOR else leaf for leaf in structure.leaves]
    return pytree.tree_unflatten(leaves, structure.containers)


def tensors_in(value: object) -> Iterator[Tensor]:
    """Those in an op's argument or result."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
