"""The suite `onnx`: the cases of `onnx.backend.test`, through `poptile.onnx_backend`.

The variants `node`, `simple` and `model` are the installed package's. `opset6` has the models
converted from PyTorch that an older one shipped. `weighted` has the networks of `model` with random
weights, against ONNX Runtime.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import onnx
import poptile
from onnx.backend.test import BackendTest, runner
from onnx.backend.test.case.test_case import TestCase
from onnx.reference import ReferenceEvaluator
from poptile import onnx_backend

from suites import onnx_data, onnx_draws, onnx_networks, onnx_rounding
from suites.case import INEXACT, Case, Key, Outcome, Sample, Verdict
from suites.inference import first_line

_TOLERANCE = {"rtol": 1e-3, "atol": 1e-5}
_BY_STATISTICS = "random draws checked by their statistics"
_TOO_LARGE = "the model does not fit"
_CONTRADICTED = "onnx.reference gives the same bits as Poptile, and not the expected output"

_Test = Callable[..., None]


class _Witness:
    """`poptile.onnx_backend`, with a record of its last call."""

    supports_device = staticmethod(onnx_backend.supports_device)

    def prepare(self, model: onnx.ModelProto, device: str, **kwargs: Any) -> _Witness:
        self.model, self.prepared = model, onnx_backend.prepare(model, device, **kwargs)
        return self

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        self.inputs, self.outputs = inputs, self.prepared.run(inputs)
        return self.outputs

    def agrees_with_reference(self) -> bool:
        feeds = dict(zip((each.name for each in self.model.graph.input), self.inputs, strict=False))
        try:
            theirs: Any = ReferenceEvaluator(self.model).run(None, feeds)
        except Exception:
            return False
        bits = [[(x.dtype, x.shape, x.tobytes()) for x in xs] for xs in (self.outputs, theirs)]
        return bits[0] == bits[1]


_BACKEND: Any = _Witness()


def cases() -> Iterator[Case]:
    # The model cases write their inputs there.
    os.environ["ONNX_MODELS"] = str(onnx_data.cached("onnx-models"))
    networks = onnx_data.installed_cases("real")
    variants: dict[str, dict[str, _Test]] = {
        "node": _tests("node", onnx_data.node_cases()),
        "simple": _tests("simple", onnx_data.installed_cases("simple")),
        "opset6": _tests("simple", onnx_data.opset6_cases()),
        "model": _tests("real", networks),
        "weighted": {
            case.model_name: partial(onnx_networks.compare, _BACKEND, case) for case in networks
        },
    }
    for variant, tests in variants.items():
        for name, test in sorted(tests.items()):
            yield Case(Key("onnx", variant, name), partial(list, [Sample(test, ())]), _both_ways)


def _tests(kind: str, cases: list[TestCase]) -> dict[str, _Test]:
    """What `BackendTest` makes of these cases, by name."""
    by_kind = {kind: cases}
    with mock.patch.object(runner, "load_model_tests", lambda kind: by_kind.get(kind, [])):
        tests = BackendTest(_BACKEND, __name__).tests
    matches = (re.fullmatch(r"test_(.*)_cpu", name) for name in vars(tests))
    return {match[1]: partial(getattr(tests, match[0]), None) for match in matches if match}


def _both_ways(case: Case, sample: Sample) -> Verdict:
    """Runs a test as a user would, and then in strict mode with the finest split."""
    verdict = _one_way(case, sample.target, False)
    if verdict.outcome is not Outcome.PASS:
        return verdict
    finest = _one_way(case, sample.target, True)
    if finest.outcome is Outcome.PASS:
        return Verdict(Outcome.PASS, allowances=verdict.allowances | finest.allowances)
    # A whole network may fit one way alone.
    is_too_large = finest.reason == _TOO_LARGE and case.key.variant in ("model", "weighted")
    outcome = Outcome.REFUSED if is_too_large else Outcome.WRONG
    return Verdict(outcome, f"with the finest split: {finest.reason}")


def _one_way(case: Case, test: _Test, is_finest: bool) -> Verdict:
    way = {"finest_split": is_finest, "strict": is_finest}
    try:
        test(**way, **_TOLERANCE)
    except poptile.Error as error:
        # The cases are valid, so a failure while running is a fault.
        is_refusal = error.type.startswith("poptorch_") and "internal error" not in str(error)
        return Verdict(Outcome.REFUSED if is_refusal else Outcome.WRONG, _one_line(error))
    except AssertionError as mismatch:
        return _judge_mismatch(case, " ".join(str(mismatch).split())[:400], way)
    except Exception as error:
        return Verdict(Outcome.WRONG, first_line(error))
    return Verdict(Outcome.PASS)


def _judge_mismatch(case: Case, mismatch: str, way: dict[str, bool]) -> Verdict:
    if check := onnx_draws.checker(_BACKEND.model, _BACKEND.inputs):
        if (fault := check(way)) is None:
            return Verdict(Outcome.PASS, allowances=frozenset([_BY_STATISTICS]))
        mismatch = fault
    elif case.key.variant == "node" and _BACKEND.agrees_with_reference():
        return Verdict(Outcome.UNRUNNABLE, _CONTRADICTED)
    elif case.key.variant == "node" and onnx_rounding.is_as_exact(
        _BACKEND.model, _BACKEND.inputs, _BACKEND.outputs
    ):
        return Verdict(Outcome.PASS, allowances=frozenset([INEXACT]))
    path = onnx_data.cached("onnx-mismatches") / f"{case.key.name}.txt"
    path.write_text("\n".join(map(_BACKEND.prepared.stage, ("ir", "optimized", "tiles"))), "utf-8")
    return Verdict(Outcome.WRONG, f"{mismatch}; the program is in {path}")


def _one_line(error: poptile.Error) -> str:
    op = f"{error.location.split()[0]}: " if error.location else ""
    lines = [line.strip() for line in f"{op}{error.message}".splitlines()]
    if error.message.startswith(_TOO_LARGE):
        return _TOO_LARGE
    return "; ".join(dict.fromkeys(x for x in lines if not x.endswith("ops cannot be compiled:")))
