"""Checks a sample through `poptile.inferenceModel`."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable
from functools import partial

import poptile
from torch import Tensor

from suites.call import Observed, instantiate
from suites.case import Case, Outcome, Sample, Verdict
from suites.compare import Judge, Mismatch


class Refusal(Exception):
    """Poptile declined the sample, and said why."""


def check(case: Case, sample: Sample, judge_type: type[Judge] = Judge) -> Verdict:
    def run(judge: Judge, is_finest: bool) -> Observed:
        call, inputs = instantiate(sample)
        model = poptile.inferenceModel(call, options(is_finest))
        result = call_or_refuse(model, inputs)
        model.copyWeightsToHost()
        return call.observed(result, inputs)

    return both_ways(partial(judge_type, case, sample), run)


def options(is_finest: bool) -> poptile.Options:
    quiet = poptile.Options().showCompilationProgressBar(False)
    quiet.Precision.setOverflow("ieee")
    return quiet.finestSplit(is_finest).strictMode(is_finest)


def call_or_refuse(model: poptile.PoplarExecutor, inputs: list[Tensor]) -> object:
    try:
        return model(*inputs)
    except poptile.Error as error:
        # The samples are valid, so a failure while running is a fault.
        if not error.type.startswith("poptorch_"):
            raise
        op = re.match(r"aten\.\w+", error.location)
        raise Refusal(f"{op[0]}: {error.message}" if op else error.message) from None


def both_ways(make_judge: Callable[[], Judge], run: Callable[[Judge, bool], Observed]) -> Verdict:
    """Judges `run` as a user would call it, and then in strict mode with the finest split."""
    try:
        judge = make_judge()
    except Exception as error:
        return Verdict(Outcome.UNRUNNABLE, f"PyTorch fails: {first_line(error)}")
    for is_finest in (False, True):
        way = "with the finest split: " if is_finest else ""
        try:
            judge.check(run(judge, is_finest))
        except Refusal as refusal:
            is_fault = is_finest or "internal error" in str(refusal)
            outcome = Outcome.WRONG if is_fault else Outcome.REFUSED
            return Verdict(outcome, way + without_places(str(refusal)))
        except Mismatch as mismatch:
            return Verdict(Outcome.WRONG, f"{way}{mismatch}")
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
            return Verdict(Outcome.WRONG, f"{way}{first_line(error)} ({place})")
    return Verdict(Outcome.PASS, allowances=frozenset(judge.allowances))


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def without_places(message: str) -> str:
    """One line, which stays the same when a source file changes."""
    lines = message.splitlines()
    if len(lines) > 1 and lines[0].endswith("ops cannot be compiled:"):
        del lines[0]
    lines = [re.sub(r"^(aten\.\w+)( in \S+)?( \(\S+\))?: ", r"\1: ", x.strip()) for x in lines]
    return re.sub(r" \(\w+\.py:\d+\)", "", "; ".join(dict.fromkeys(lines)))
