"""Runs a program on simulated chips, and holds each result to PyTorch's."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import poptile
from poptile import _program
from poptile._capture import Capture, Request, capture
from poptile._errors import DoesNotFitError
from poptile._guards import Binding
from torch import Tensor

from suites.random_programs.expectation import Expected, observed, optimizer_for
from suites.random_programs.program import Program

_TILE_COUNTS = (1, 4, 7, 1472)

# The limits that docs/frontends.md and docs/python-capture.md state, by patterns of their errors.
# Any other error is a fault.
_LIMITS = {
    "strides that cannot be known": "a write would show whether an op aliased or copied",
    "whose elements share memory": "a write through expand or unfold",
    "detached alias has a gradient of its own": "a write beside a detached alias with a gradient",
    (
        r"cannot multiply bool|cannot index an axis of size 0"
        r"|not defined for (bool|[iu]\d+)\s+in aten\.(log_)?softmax"
    ): "a wrong call that PyTorch lets pass on empty or tiny shapes",
}


class Outcome(enum.StrEnum):
    MATCHED = enum.auto()
    REFUSED = enum.auto()
    WRONG = enum.auto()
    CRASHED = enum.auto()


@dataclass(frozen=True)
class Chip:
    tiles: int
    is_finest: bool
    """Whether it runs with the finest split, in strict mode."""

    def options(self) -> poptile.Options:
        options = poptile.Options().showCompilationProgressBar(False)
        return (
            options.target(_target(self.tiles))
            .finestSplit(self.is_finest)
            .strictMode(self.is_finest)
        )


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str = ""
    chip: Chip | None = None

    @property
    def is_fault(self) -> bool:
        return self.outcome in (Outcome.WRONG, Outcome.CRASHED)


def chips_of(seed: int) -> list[Chip]:
    """One as a user would run it, and one with the finest split."""
    return [Chip(_TILE_COUNTS[seed % 4], False), Chip(_TILE_COUNTS[1 + seed % 3], True)]


def judge(program: Program, expected: Mapping[str, Expected], chips: Sequence[Chip]) -> Verdict:
    with _capturing_once():
        verdicts = (_judge_on(chip, program, expected) for chip in chips)
        return next(filter(None, verdicts), Verdict(Outcome.MATCHED))


@contextmanager
def _capturing_once() -> Iterator[None]:
    """A capture takes most of the time, and does not depend on the chip."""
    captures: list[Capture] = []

    def first(request: Request) -> Capture:
        if not captures:
            captures.append(capture(request))
        held = request.module.state_dict(keep_vars=True)
        weights = {name: Binding(name, tensor, False) for name, tensor in held.items()}
        return replace(captures[0], weights={**captures[0].weights, **weights})

    with mock.patch.object(_program, "capture", first):
        yield


def _judge_on(chip: Chip, program: Program, expected: Mapping[str, Expected]) -> Verdict | None:
    """Nothing if all matches."""
    try:
        found = _run(program, chip)
    except Exception as error:
        for pattern, limit in _LIMITS.items():
            if isinstance(error, poptile.Error) and re.search(pattern, str(error)):
                return Verdict(Outcome.REFUSED, limit, chip)
        if isinstance(error, DoesNotFitError) and chip.tiles == 1:
            return Verdict(Outcome.REFUSED, "more than the memory of a single tile", chip)
        return Verdict(Outcome.CRASHED, f"{type(error).__name__}: {error}", chip)
    for name, each in expected.items():
        if not each.admits(found[name]):
            reason = f"{name} is\n{_shown(found[name])}\nbut should be\n{_shown(each.tensor)}"
            return Verdict(Outcome.WRONG, reason, chip)
    return None


def _run(program: Program, chip: Chip) -> dict[str, Tensor]:
    model, inputs = program.instantiate()
    options = chip.options()
    anchored = [leaf.name for leaf in program.inputs if leaf.requires_grad]
    for name in anchored:
        options.anchorTensor(name, f"Gradient___{name}")
    if program.loss_terms:
        executor = poptile.trainingModel(model, options, optimizer_for(model))
    else:
        executor = poptile.inferenceModel(model.eval(), options)
    outputs = executor(*inputs)
    gradients = {name: executor.getAnchoredTensor(name) for name in anchored}
    executor.destroy()
    return observed(program, model, inputs, outputs, gradients)


def _shown(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} {tensor.flatten()[:40].tolist()}"


def _target(tiles: int) -> Path:
    return Path(__file__).parent / "chips" / f"{tiles}_tiles.toml"
