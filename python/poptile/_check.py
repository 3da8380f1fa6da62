"""Finding where a model loses accuracy."""

import json
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from poptile import _native
from poptile._arguments import Arguments
from poptile._capture.outputs import flatten
from poptile._errors import Error
from poptile._program import Program
from poptile._tensors import to_native

# JSON has null in place of infinity.
_ERRORS = ("error", "expected_error", "ulps", "worst_ulps", "tolerance", "loss")


class Check:
    """How far a call is from the same in f64. It prints as a table, and is true if it passed.

    The attributes are the keys of `poptile check --json`, but `first_jump` is the op itself, and
    `advice` has keyword arguments for `setComputeType`.
    """

    def __init__(self, text: str, table: str) -> None:
        found = json.loads(text, object_hook=_with_infinities)
        self.passed: bool = found["passed"]
        self.tolerance: float = found["tolerance"]
        self.outputs: list[dict[str, Any]] = found["outputs"]
        self.ops: list[dict[str, Any]] = found["ops"]
        self.first_jump = next((op for op in self.ops if op["jumps"]), None)
        self.unobserved: list[str] = found["unobserved"]
        self.gradients: list[dict[str, Any]] = found["gradients"]
        self.losses: list[dict[str, Any]] = found["losses"]
        self.advice: dict[str, list[str]] = {
            f"keep_float{bits}": found["advice"][f"keep_f{bits}"] for bits in (16, 32)
        }
        self._table = table

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self._table


def _with_infinities(entry: dict[str, Any]) -> dict[str, Any]:
    return entry | {key: math.inf for key in _ERRORS if entry.get(key, 0) is None}


def check(
    program: Program,
    weights: Mapping[str, Tensor],
    arguments: Arguments,
    expect: object,
    tolerance: float | None,
    is_strict: bool,
) -> Check:
    """Checks a call that fits `program`."""
    if program.interface.layout_needs is not None:
        program.interface.layout_needs.check(arguments.names, arguments.tensors)
    expected = flatten(expect)[0]
    if expect is not None and not expected:
        raise Error(f"`expect` must hold tensors, but is a {type(expect).__name__} without any")
    found = _native.check(
        program.executable,
        {name: to_native(value) for name, value in weights.items()},
        program.interface.host_functions,
        [to_native(tensor) for tensor in arguments.tensors],
        expected=[to_native(tensor) for tensor in expected],
        tolerance=tolerance,
        strict=is_strict,
    )
    return Check(*found)
