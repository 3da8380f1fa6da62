"""What is known of a value without running the user's code, and how a message shows it."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

UNKNOWN: Any = object()

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type)
_PLAIN_OF_TORCH = (torch.dtype, torch.device)
_TYPE_PROPERTIES = ("shape", "dtype", "ndim", "device")
# Getting one of these from an object runs none of the user's code.
_HARMLESS = (
    types.FunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MemberDescriptorType,
    classmethod,
    staticmethod,
)


class Value(NamedTuple):
    known: Any = UNKNOWN
    text: str = "..."
    """The expression that gives it."""


@dataclass(frozen=True)
class Result:
    """What a call that is not followed returns. If `callee` is a class, it is an instance."""

    callee: Any
    arguments: Sequence[Value]


@dataclass(frozen=True)
class Tested:
    """The tensor that is being read, which code may test again."""

    truth: bool


@dataclass(frozen=True)
class Function:
    """A function's code, and the variables that it sees."""

    code: types.CodeType
    globals: Mapping[str, Any]
    variables: Mapping[str, Value]


def is_plain(known: object) -> bool:
    """Whether it is data, on which operators and formatting run none of the user's code."""
    if type(known) in (tuple, list, set, frozenset, torch.Size):
        return all(map(is_plain, known))  # type: ignore[call-overload]
    return type(known) in _PLAIN or type(known) in _PLAIN_OF_TORCH


def computed(function: Callable[..., object], operands: Sequence[Value], text: str) -> Value:
    """The result of a function that has no effects, which is known if its operands are plain."""
    if all(is_plain(each.known) for each in operands):
        try:
            return Value(function(*(each.known for each in operands)), text)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            pass
    return Value(text=text)


def truth(value: Value) -> Value:
    return (
        Value(value.known.truth) if type(value.known) is Tested else computed(bool, [value], "...")
    )


def is_object(known: object) -> bool:
    """Whether it is the program's own object, rather than a description of one."""
    return known is not UNKNOWN and type(known) not in (Result, Tested, Function)


def attribute(owner: Value, name: str) -> Value:
    known, text = owner.known, f"{owner.text}.{name}"
    if not is_object(known):
        return Value(text=text)
    found = next((vars(base)[name] for base in type(known).__mro__ if name in vars(base)), None)
    is_computed = hasattr(type(found), "__get__") and not isinstance(found, _HARMLESS)
    is_of_type = issubclass(type(known), Tensor) and name in _TYPE_PROPERTIES
    if is_computed and not is_of_type and name not in ("__name__", "__class__"):
        return Value(text=text)
    return Value(getattr(known, name, UNKNOWN), text)


def shown(value: Value, convert: Callable[[Any], str] = str) -> str:
    """Its text in a message. What only a call would know is its expression, in braces."""
    known = value.known
    if is_plain(known) or issubclass(type(known), enum.Enum) or _is_constraint(known):
        return convert(known)
    if issubclass(type(known), torch.distributions.Distribution):
        return type(known).__name__
    return f"{{{value.text}}}"


def _is_constraint(known: object) -> bool:
    """Whether it is a constraint of `torch.distributions` whose text reads no tensor."""
    return type(known).__module__ == torch.distributions.constraints.__name__ and all(
        is_plain(part) or _is_constraint(part) for part in vars(known).values()
    )
