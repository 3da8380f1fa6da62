"""Takes nested values apart, and puts them together again around other parts."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from poptile._errors import Error


def parts_of(value: Any) -> list[tuple[str, Any]] | None:
    """What a container holds, each part with the text that selects it. None for anything else."""
    if isinstance(value, (tuple, list)):
        if fields := getattr(value, "_fields", None):
            return [(f".{field}", part) for field, part in zip(fields, value, strict=True)]
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if (attributes := _attributes(value)) is not None:
        return [(f".{name}", part) for name, part in attributes.items()]
    return None


def with_parts(value: Any, parts: Sequence[Any]) -> Any:
    """A container like `value` that holds `parts`, in the order of `parts_of`."""
    if isinstance(value, tuple):
        return value._make(parts) if hasattr(value, "_make") else _construct(value, parts)
    if isinstance(value, Mapping) and not isinstance(value, (dict, UserDict)):
        # A shallow copy of an unknown mapping might share its items with the user's.
        return _construct(value, dict(zip(value, parts, strict=True)))
    twin = copy.copy(value)
    if isinstance(value, list):
        twin[:] = parts
    elif isinstance(value, Mapping):
        for key, part in zip(value, parts, strict=True):
            twin[key] = part
        # This is a common way to offer a dict's items as attributes, and a copy loses it.
        if getattr(value, "__dict__", None) is value:
            twin.__dict__ = twin
    else:
        for name, part in zip(_attributes(value) or (), parts, strict=True):
            # A dataclass may be frozen.
            object.__setattr__(twin, name, part)
    return twin


def storage_of(value: Any) -> Any:
    """The list or dict that has a container's parts. It is empty if those cannot be changed."""
    if isinstance(value, list | dict):
        return value
    return value.data if isinstance(value, UserDict) else getattr(value, "__dict__", {})


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in it."""
    if isinstance(value, Tensor):
        return function(value)
    parts = parts_of(value)
    if parts is None:
        return value
    return with_parts(value, [map_tensors(function, part) for _, part in parts])


def _attributes(value: Any) -> dict[str, Any] | None:
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (field.name for field in dataclasses.fields(value) if hasattr(value, field.name))
        return {name: getattr(value, name) for name in fields} | getattr(value, "__dict__", {})
    return None


def _construct(value: Any, contents: Iterable[Any]) -> Any:
    try:
        return type(value)(contents)
    except TypeError as error:
        raise Error(
            f"a {type(value).__name__} cannot be built from its items: {error}. "
            "Pass a plain container, or use registerCustomArgParser"
        ) from None
