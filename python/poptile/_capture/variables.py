"""Reading and writing the places that hold Python's state.

A place is a dict of globals, a closure's cell, a class, a Python module or any other object.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from poptile._guards import MISSING


@dataclass(frozen=True)
class Change:
    """A place that `forward` has written. For a container, the values are tuples of its items."""

    label: str
    old: object
    new: object
    put: Callable[[Any], None]
    was_read: bool
    is_append: bool = False
    """Whether the place is a list that is only appended to. `new` then has the added items."""


def assign(table: dict[Any, Any], key: object, value: object) -> None:
    """Sets an item, or deletes it for `MISSING`."""
    if value is MISSING:
        table.pop(key, None)
    else:
        table[key] = value


def refill(container: Any, items: tuple[object, ...]) -> None:
    """Gives a container the items that `items_of` took from it."""
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def getter_of(place: Any) -> Callable[[Any, Any], Any]:
    """A function of a name and a default, as `dict.get` is."""
    if isinstance(place, dict):
        return place.get
    if isinstance(place, types.CellType):
        return partial(cell_value, place)
    return (
        vars(place).get if isinstance(place, type | types.ModuleType) else partial(getattr, place)
    )


def cell_value(cell: types.CellType, name: str, default: object) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def put(place: Any, name: str, value: object) -> None:
    if isinstance(place, dict):
        assign(place, name, value)
    elif value is MISSING:
        delattr(place, "cell_contents" if isinstance(place, types.CellType) else name)
    else:
        setattr(place, "cell_contents" if isinstance(place, types.CellType) else name, value)
