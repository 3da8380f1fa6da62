"""Undoes what a `forward` on stand-ins does to its module."""

from __future__ import annotations

import operator
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from poptile._capture.stand_ins import is_stand_in

_MUTABLE = (dict, list, set, deque)
_OPAQUE = (Tensor, type, types.FunctionType, types.MethodType, types.ModuleType)
# How many objects deep to look beyond a module. A Hugging Face cache holds its tensors two deep.
_OBJECT_DEPTH = 2


class Snapshot:
    """On exit, puts back the attributes of a module and its children, and what they contain.

    Other objects that they refer to, such as a logger or a cache, may be in use elsewhere. One is
    put back only if it has come to hold a stand-in.
    """

    def __init__(self, root: nn.Module) -> None:
        seen: set[int] = set()
        objects: dict[int, object] = {}
        self._own = [(c, _contents(c)) for c in _containers([root], seen, 0, objects)]
        self._foreign = [
            (each, [(c, _contents(c)) for c in _containers([each], seen, _OBJECT_DEPTH, {})])
            for each in objects.values()
        ]

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        _restore(self._own)
        seen = {id(container) for container, _ in self._own}
        for each, saved in self._foreign:
            containers = list(_containers([each], seen, _OBJECT_DEPTH, {}))
            if any(_holds_stand_in(_contents(container)) for container in containers):
                _restore(saved)


def _containers(
    items: Iterable[object], seen: set[int], depth: int, beyond: dict[int, object]
) -> Iterator[Any]:
    """The mutable containers within `items`, attribute tables included.

    Objects other than modules are entered `depth` deep; the next are added to `beyond`.
    """
    stack = [(item, depth) for item in items]
    while stack:
        item, left = stack.pop()
        if item is None or isinstance(item, str | int | float) or id(item) in seen:
            continue
        if isinstance(item, (*_MUTABLE, tuple)):
            seen.add(id(item))
            if not isinstance(item, tuple):
                yield item
            if item:
                children = item.values() if isinstance(item, dict) else item
                stack.extend((child, left) for child in list(children))
        elif isinstance(item, nn.Module):
            stack.append((vars(item), left))
        elif not isinstance(item, _OPAQUE) and hasattr(item, "__dict__"):
            if left > 0:
                stack.append((vars(item), left - 1))
            else:
                beyond[id(item)] = item


def _contents(container: Any) -> list[Any]:
    """A dict's keys and values alternate."""
    if isinstance(container, dict):
        return [each for pair in list(container.items()) for each in pair]
    return list(container)


def _holds_stand_in(items: Iterable[object]) -> bool:
    return any(_holds_stand_in(x) if isinstance(x, tuple) else is_stand_in(x) for x in items)


def _restore(saved: list[tuple[Any, list[Any]]]) -> None:
    for container, old in saved:
        new = _contents(container)
        if len(new) == len(old) and all(map(operator.is_, new, old)):
            continue
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(old[::2], old[1::2], strict=True):
                container[key] = value
        elif isinstance(container, set):
            container.update(old)
        else:
            container.extend(old)
