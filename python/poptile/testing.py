"""Help for testing programs that use Poptile."""

from typing import get_args

import torch
from torch import Tensor

from poptile._device import FaultKind
from poptile._errors import Error
from poptile._executor import PoplarExecutor
from poptile._option_group import checked_integer
from poptile._structure import parts_of

__all__ = ["allclose", "injectFault"]


def allclose(ref: object, other: object) -> bool:
    """Whether two tensors, or nests of them, have one structure and pass `torch.allclose`."""
    if isinstance(ref, Tensor) and isinstance(other, Tensor):
        is_alike = (ref.dtype, ref.shape) == (other.dtype, other.shape)
        return is_alike and torch.allclose(other, ref)
    if isinstance(ref, Tensor) or isinstance(other, Tensor):
        return False
    ours, theirs = parts_of(ref), parts_of(other)
    if ours is None or theirs is None:
        return ours is None and theirs is None and bool(ref == other)
    expected, actual = dict(ours), dict(theirs)
    return expected.keys() == actual.keys() and all(
        allclose(part, actual[selector]) for selector, part in expected.items()
    )


def injectFault(model: PoplarExecutor, kind: FaultKind, step: int = 0, tile: int = 0) -> None:
    """Makes the next call of an attached model fail at a step of its tile program.

    "parity" and "link" raise a `RecoverableError`, and "dead_tile" an `UnrecoverableError`. Calls
    go on failing until `model.detachFromDevice()`.
    """
    if not isinstance(model, PoplarExecutor):
        raise Error(f"injectFault takes a PoplarExecutor, but got a {type(model).__name__}")
    if kind not in get_args(FaultKind):
        raise Error(f"the fault must be one of {', '.join(get_args(FaultKind))}, but is {kind!r}")
    step, tile = checked_integer("step", step, 0), checked_integer("tile", tile, 0)
    with model._lock:
        model._device.inject_fault(kind, step, tile)
