"""Help for testing programs that use Poptile."""

import os
from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from poptile._device import FaultKind
from poptile._errors import Error
from poptile._executor import PoplarExecutor
from poptile._option_group import checked_integer
from poptile._review import Review
from poptile._structure import parts_of

__all__ = ["allclose", "assertSnapshot", "injectFault"]

_NO_BUDGET = 2**64 - 1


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


def assertSnapshot(
    model: PoplarExecutor | Review,
    folder: str | os.PathLike[str],
    *,
    mode: Literal["compare", "accept", "check"] | None = None,
    stages: Sequence[str] = (),
    max_cycles: int | None = None,
    max_tile_bytes: int | None = None,
) -> None:
    """Holds a compiled model to its snapshots in `folder`, as `poptile snapshot` does.

    The mode comes from the variable POPTILE_SNAPSHOTS unless it is given, and is "compare" without
    either. A failure is an `AssertionError` with the diff and its cost.
    """
    __tracebackhide__ = True
    if isinstance(model, PoplarExecutor):
        model._compiled("assertSnapshot")
        model = model.review()
    if not isinstance(model, Review):
        raise Error(f"assertSnapshot takes an executor or a review, not a {type(model).__name__}")
    budgets = (
        _NO_BUDGET if value is None else checked_integer(name, value, 0, _NO_BUDGET)
        for name, value in [("max_cycles", max_cycles), ("max_tile_bytes", max_tile_bytes)]
    )
    chosen = mode or os.environ.get("POPTILE_SNAPSHOTS") or "compare"
    names = [stages] if isinstance(stages, str) else list(stages)
    has_passed, text = model._native.snapshot(os.fspath(folder), chosen, names, *budgets)
    if not has_passed:
        raise AssertionError(f"{text}To accept a change, run with POPTILE_SNAPSHOTS=accept")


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
