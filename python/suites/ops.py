"""The suite `ops`: each entry of `op_db` in f32, and in i64 and bool if it has them too."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from suites import gradients, masked, random_draws, unspecified
from suites.case import Case, Key, Sample, Tolerance

DTYPES = {"f32": torch.float32, "i64": torch.int64, "bool": torch.bool}


def cases() -> Iterator[Case]:
    plain = list(_plain_cases())
    yield from plain
    for variant, own in (("f32", "masked"), (gradients.VARIANT, "masked-grad")):
        yield from (masked.case(case, own) for case in plain if case.key.variant == variant)


def _plain_cases() -> Iterator[Case]:
    from torch.testing._internal.common_methods_invocations import op_db

    entries = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
    for variant, dtype in DTYPES.items():
        for op in entries:
            if dtype in op.supported_dtypes("cpu"):
                yield Case(
                    Key("ops", variant, op.full_name),
                    partial(_samples, op, dtype),
                    random_draws.check,
                    may_use_f64=True,
                    declared_tolerance=_declared_tolerance(op),
                )
    for op in entries:
        if op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu"):
            case = gradients.case("ops", op.full_name, partial(_samples, op, torch.float32, True))
            yield gradients.doubting_pytorch(case) if op.name == "as_strided_scatter" else case


def _samples(op: Any, dtype: torch.dtype, requires_grad: bool = False) -> Iterator[Sample]:
    # `sample_inputs` gives the same, but searches the stack for a unit test on each call.
    for each in op.sample_inputs_func(op, "cpu", dtype, requires_grad):
        args = [each.input, *each.args]
        fixed = [x for x in args[1:2] if isinstance(x, Tensor) and op.name == "tensor_split"]
        canonical = unspecified.canonical_form(op.name, args, each.kwargs)
        yield Sample(op.op, args, each.kwargs, fixed, canonical)


def _declared_tolerance(op: Any) -> Tolerance | None:
    """The widest that the entry declares for f32 in a test of PyTorch's eager CPU kernels."""
    found = []
    for info in op.decorators:
        decorators = [info]
        if hasattr(info, "decorators"):
            is_eager = info.cls_name in (None, "TestCommon", "TestUnaryUfuncs", "TestBinaryUfuncs")
            applies = info.is_active(info.cls_name, info.test_name, "cpu", torch.float32, {})
            decorators = info.decorators if is_eager and applies else []
        for decorator in decorators:
            if (given := getattr(decorator, "d", {}).get(torch.float32)) is not None:
                is_pair = isinstance(given, tuple)
                found.append(Tolerance(given.rtol, given.atol) if is_pair else Tolerance(0, given))
    return Tolerance(*map(max, zip(*found, strict=True))) if found else None
