"""The suite `onnx`: the cases of `onnx.backend.test`, through `poptile.onnx_backend`.

The variants are `node`, `simple` and `model`, as the package has them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import poptile
from onnx.backend.test import BackendTest, runner
from poptile import onnx_backend

from suites import onnx_data
from suites.case import Case, Key, Outcome, Sample, Verdict
from suites.inference import first_line

TOLERANCE = {"rtol": 1e-3, "atol": 1e-5}

_VARIANTS = {
    "OnnxBackendNodeModelTest": "node",
    "OnnxBackendSimpleModelTest": "simple",
    "OnnxBackendRealModelTest": "model",
}


class _Backend:
    """`poptile.onnx_backend`, which remembers the model that it prepared last."""

    last: onnx_backend.PreparedModel | None = None
    supports_device = staticmethod(onnx_backend.supports_device)

    @classmethod
    def prepare(cls, *args: Any, **kwargs: Any) -> onnx_backend.PreparedModel:
        cls.last = onnx_backend.prepare(*args, **kwargs)
        return cls.last


def cases() -> Iterator[Case]:
    # The model cases write their inputs there.
    os.environ["ONNX_MODELS"] = str(onnx_data.cached("onnx-models"))
    with mock.patch.object(runner, "load_model_tests", onnx_data.load_cases):
        groups = BackendTest(_Backend, __name__).test_cases  # type: ignore[arg-type]
    for group, variant in _VARIANTS.items():
        for name, test in vars(groups[group]).items():
            if match := re.fullmatch(r"test_(.*)_cpu", name):
                yield _case(variant, match[1], partial(test, SimpleNamespace()))


def _case(variant: str, name: str, test: Callable[..., None]) -> Case:
    return Case(Key("onnx", variant, name), lambda: [Sample(test, ())], _both_ways)


def _both_ways(case: Case, sample: Sample) -> Verdict:
    """Runs a test as a user would, and then in strict mode with the finest split."""
    for is_finest in (False, True):
        way = "with the finest split: " if is_finest else ""
        _Backend.last = None
        try:
            sample.target(finest_split=is_finest, strict=is_finest, **TOLERANCE)
        except poptile.Error as error:
            # The cases are valid, so a failure while running is a fault.
            is_refusal = error.type.startswith("poptorch_") and "internal error" not in str(error)
            outcome = Outcome.REFUSED if is_refusal and not is_finest else Outcome.WRONG
            return Verdict(outcome, way + _one_line(error.message))
        except AssertionError as mismatch:
            text = " ".join(str(mismatch).split())[:400]
            return Verdict(Outcome.WRONG, f"{way}{text}{_program(case)}")
        except Exception as error:
            return Verdict(Outcome.WRONG, way + first_line(error))
    return Verdict(Outcome.PASS)


def _program(case: Case) -> str:
    """Writes the stages of the program that ran last to a file, and says where."""
    if _Backend.last is None:
        return ""
    path = onnx_data.cached("onnx-mismatches") / f"{case.key.name}.txt"
    path.write_text("\n".join(map(_Backend.last.stage, ("ir", "optimized", "tiles"))), "utf-8")
    return f"; the program is in {path}"


def _one_line(message: str) -> str:
    lines = [line.strip() for line in message.splitlines()]
    return "; ".join(dict.fromkeys(x for x in lines if not x.endswith("ops cannot be compiled:")))
