"""What a suite is made of, and what comes of running it."""

from __future__ import annotations

import enum
import random
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

INEXACT = "inexact"
"""The allowance of a case that misses its tolerance by rounding alone. It is no pass."""


class Tolerance(NamedTuple):
    rtol: float
    atol: float


@dataclass(frozen=True)
class Sample:
    """One call of a module or a function."""

    target: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    fixed: Sequence[Tensor] = ()
    """The arguments whose values give a shape. Every other tensor is an input of the program."""

    canonical: Callable[[Any], Any] | None = None
    """Where several results are valid, it maps all of them, and no other, to one."""

    def __str__(self) -> str:
        args, kwargs = pytree.tree_map_only(Tensor, _Shown, (self.args, self.kwargs))
        shown = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        module = " ".join(repr(self.target).split()) if hasattr(self.target, "forward") else ""
        return f"{module[:200]}({', '.join(shown)})"


class _Shown:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __repr__(self) -> str:
        return f"{str(self._tensor.dtype).removeprefix('torch.')}{list(self._tensor.shape)}"


class Outcome(enum.IntEnum):
    """A case has the greatest outcome of its samples."""

    UNRUNNABLE = 0
    """PyTorch itself fails on it, so nothing is known."""

    PASS = 1
    REFUSED = 2
    WRONG = 3


@dataclass(frozen=True)
class Verdict:
    """What came of one sample."""

    outcome: Outcome
    reason: str = ""
    allowances: frozenset[str] = frozenset()
    """What it took to pass, beyond the default comparison."""


class Key(NamedTuple):
    suite: str
    variant: str
    name: str

    def __str__(self) -> str:
        return " ".join(self)


@dataclass(frozen=True)
class Case:
    """A module or an op, in one variant such as a dtype. It passes if all of its samples do."""

    key: Key
    samples: Callable[[], Iterable[Sample]]
    check: Callable[[Case, Sample], Verdict]

    tolerance: Tolerance | None = None
    """In place of the default of `torch.testing.assert_close`."""

    may_use_f64: bool = False
    """Whether an element may match PyTorch's f64 result rather than its f32 one."""

    declared_tolerance: Tolerance | None = None
    """The last resort: what PyTorch's own tests grant this op in f32 on the CPU."""

    is_optional: bool = False
    """Whether it is left out of the table if PyTorch can run none of its samples."""


@dataclass
class Result:
    """What came of a case."""

    key: Key
    outcome: Outcome = Outcome.UNRUNNABLE
    reasons: dict[tuple[Outcome, str], str] = field(default_factory=dict)
    """Each distinct reason for not passing, with the first sample that had it."""

    allowances: set[str] = field(default_factory=set)
    passed: int = 0
    unrunnable: int = 0
    is_partial: bool = False
    """Whether `--sample` left samples out."""

    seconds: float = 0.0

    @property
    def reason(self) -> str:
        """The first reason for the outcome."""
        return next((text for outcome, text in self.reasons if outcome is self.outcome), "")

    def add(self, verdict: Verdict, sample: object) -> None:
        self.outcome = max(self.outcome, verdict.outcome)
        self.allowances |= verdict.allowances
        self.passed += verdict.outcome is Outcome.PASS
        self.unrunnable += verdict.outcome is Outcome.UNRUNNABLE
        if verdict.reason and (verdict.outcome, verdict.reason) not in self.reasons:
            self.reasons[verdict.outcome, verdict.reason] = str(sample)


def seed(name: str) -> None:
    """Seeds every generator that PyTorch's samples draw from."""
    number = zlib.crc32(name.encode())
    torch.default_generator.manual_seed(number)
    random.seed(number)
    numpy.random.seed(number)
