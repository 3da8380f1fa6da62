"""Holds the outputs of `poptile run` to those of a file's own runtime."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray
from suites import files
from suites.case import INEXACT, Outcome, Verdict
from suites.compare import Mismatch
from suites.inference import Refusal, without_places

from corpus.runtimes import Arrays

_TOLERANCE = 1e-4
"""As a share of an output's largest value."""

_SPREADS = 2
"""How many times as far as the runtime's own reruns a result may be from the runtime's."""


class Recorded(NamedTuple):
    """What the runtime gave for one call."""

    outputs: Arrays
    unrelated: Arrays
    reruns: Sequence[Arrays]

    @staticmethod
    def read(call: Path) -> Recorded:
        reruns = [_arrays(path) for path in sorted(call.glob("rerun-*.npz"))]
        return Recorded(_arrays(call / "outputs.npz"), _arrays(call / "unrelated.npz"), reruns)


class _Distance(NamedTuple):
    greatest: float
    rms: float

    def is_within(self, other: _Distance) -> bool:
        return self.greatest <= other.greatest and self.rms <= other.rms


def check(model: Path, call: Path) -> Verdict:
    """Runs the file on the inputs in the folder `call`."""
    recorded = Recorded.read(call)
    if not all(numpy.isfinite(output).all() for output in recorded.outputs):
        return Verdict(Outcome.UNRUNNABLE, "its own runtime's results are not finite")
    with tempfile.TemporaryDirectory() as name:
        try:
            found = files.run([str(model), "--input", str(call / "inputs.npz")], Path(name) / "out")
        except Refusal as refusal:
            outcome = Outcome.WRONG if "internal error" in str(refusal) else Outcome.REFUSED
            # ONNX's refusals name each node, and one of each op is enough.
            message = re.sub(r"^ *(\w+) in \S+: ", r"\1: ", str(refusal), flags=re.MULTILINE)
            return Verdict(outcome, without_places(message.replace(f"{call}/", "")))
        except Mismatch as mismatch:
            return Verdict(Outcome.WRONG, str(mismatch))
    return judge(found, recorded)


def judge(found: Arrays, recorded: Recorded) -> Verdict:
    if len(found) != len(recorded.outputs):
        return Verdict(Outcome.WRONG, f"{len(found)} outputs, not {len(recorded.outputs)}")
    is_telling = False
    for at, (ours, theirs) in enumerate(zip(found, recorded.outputs, strict=True)):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            types = [f"{each.dtype}{list(each.shape)}" for each in (ours, theirs)]
            return Verdict(Outcome.WRONG, f"output {at} is {types[0]}, not {types[1]}")
        error = _distance(ours, theirs)
        allowed = _allowance(theirs, [])
        if not error.is_within(allowed):
            allowed = _allowance(theirs, [rerun[at] for rerun in recorded.reruns])
        if not error.is_within(allowed):
            return Verdict(
                Outcome.WRONG,
                f"output {at} is off by up to {error.greatest:.2g} (RMS {error.rms:.2g}), "
                f"but may be by {allowed.greatest:.2g} (RMS {allowed.rms:.2g})",
            )
        is_telling |= _distance(recorded.unrelated[at], theirs).rms > 2 * allowed.rms
    # If the result for another input would nearly pass too, the comparison proves nothing.
    return Verdict(Outcome.PASS, allowances=frozenset() if is_telling else frozenset([INEXACT]))


def _allowance(expected: NDArray[Any], reruns: Arrays) -> _Distance:
    if expected.dtype.kind != "f":
        return _Distance(0, 0)
    least = _TOLERANCE * float(numpy.abs(expected).max(initial=0))
    moves = [_distance(rerun, expected) for rerun in reruns if numpy.isfinite(rerun).all()]
    return _Distance(
        max([least, *(_SPREADS * move.greatest for move in moves)]),
        max([least, *(_SPREADS * move.rms for move in moves)]),
    )


def _distance(a: NDArray[Any], b: NDArray[Any]) -> _Distance:
    """NaN, which is within nothing, if an element of either is."""
    errors = numpy.abs(a.astype(numpy.float64) - b)
    rms = numpy.sqrt(numpy.square(errors).sum() / max(errors.size, 1))
    return _Distance(float(errors.max(initial=0)), float(rms))


def _arrays(path: Path) -> Arrays:
    with numpy.load(path) as archive:
        return list(archive.values())
