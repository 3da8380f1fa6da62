"""Judges what the device did against what PyTorch does."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.testing._comparison import default_tolerances
from torch.utils import _pytree as pytree

from suites.call import Observed, run_eagerly
from suites.case import INEXACT, Case, Sample, Tolerance
from suites.rounding import nudged

BY_F64 = "judged against f64"
BY_DECLARED = "PyTorch's declared tolerance"

_NUDGES = 8


class Mismatch(Exception):
    """The device's result is wrong."""


class Judge:
    """Holds PyTorch's result for one sample. Making one raises whatever PyTorch raises."""

    _BY_ROUNDING = INEXACT
    """The allowance of a sample that needs `_is_rounding`."""

    def __init__(self, case: Case, sample: Sample) -> None:
        self._case, self._sample = case, sample
        self.expected = self._reference(in_f64=False)
        self.allowances: set[str] = set()

    def check(self, observed: Observed) -> None:
        """Raises `Mismatch` unless results, inputs and weights are all as PyTorch leaves them."""
        _ensure_same_types(dict(_parts(observed, "")), dict(_parts(self.expected, "")))
        ours, theirs = self._canonical(observed), self._canonical(self.expected)
        for path, expected in theirs.items():
            if isinstance(expected, Tensor):
                self._check_elements(path, ours[path], expected)

    def _reference(self, in_f64: bool) -> Observed:
        return run_eagerly(self._sample, in_f64)

    def _repeated(self) -> Observed:
        """What `expected` would be for the sample as it now is."""
        return self._reference(in_f64=False)

    def _tolerance(self, theirs: Tensor) -> Tolerance:
        return self._case.tolerance or Tolerance(*default_tolerances(theirs))

    def _declared_tolerance(self, theirs: Tensor) -> Tolerance | None:
        return self._case.declared_tolerance if theirs.dtype is torch.float32 else None

    def _canonical(self, observed: Observed) -> dict[str, Any]:
        if self._sample.canonical is not None:
            observed = observed._replace(result=self._sample.canonical(observed.result))
        return dict(_parts(observed, ""))

    @cached_property
    def _in_f64(self) -> dict[str, Any]:
        try:
            return self._canonical(self._reference(in_f64=True))
        except Exception:
            return {}

    def _check_elements(self, path: str, ours: Tensor, theirs: Tensor) -> None:
        case, tolerance = self._case, self._tolerance(theirs)
        is_right = _is_close(ours, theirs, tolerance)
        if is_right.all():
            return
        exact = None
        if case.may_use_f64 and (theirs.is_floating_point() or theirs.is_complex()):
            exact = self._in_f64.get(path, theirs)
            if exact.shape == theirs.shape:
                is_right |= _is_close(ours, exact.to(theirs.dtype), tolerance)
            if is_right.all():
                self.allowances.add(BY_F64)
                return
        if (declared := self._declared_tolerance(theirs)) is not None:
            is_right |= _is_close(ours, theirs, declared)
            if is_right.all():
                self.allowances.add(BY_DECLARED)
                return
        if exact is not None and exact.shape == ours.shape:
            is_right |= self._is_rounding(path, ours, exact)
            if is_right.all():
                self.allowances.add(self._BY_ROUNDING)
                return
        wrong = (~is_right).nonzero()
        at = tuple(wrong[0].tolist())
        raise Mismatch(
            f"{path}: {len(wrong)} of {theirs.numel()} elements differ; at {list(at)} it is "
            f"{ours[at].item()!r}, but PyTorch has {theirs[at].item()!r}"
        )

    def _is_rounding(self, path: str, ours: Tensor, exact: Tensor) -> Tensor:
        """Which elements are as near the `f64` result as PyTorch's own `f32` results stay when
        each argument moves by one unit in its last place."""
        if not exact.isfinite().all():
            return torch.tensor(False)
        errors = []
        for seed in range(_NUDGES):
            nudge = partial(nudged, generator=torch.Generator().manual_seed(seed))
            other = copy.copy(self)
            args = pytree.tree_map_only(Tensor, nudge, self._sample.args)
            other._sample = replace(self._sample, args=args)
            errors.append((other._canonical(other._repeated())[path] - exact).abs().max())
        # A larger change is a step of the function, which excuses nothing.
        reach = max((e for e in errors if e <= 1e-5 * exact.abs().max()), default=0)
        return (ours - exact).abs() <= reach


def _is_close(ours: Tensor, theirs: Tensor, tolerance: Tolerance) -> Tensor:
    """The test that `torch.testing.assert_close` applies with `equal_nan`."""
    if theirs.dtype is torch.complex32:
        ours, theirs = ours.to(torch.complex64), theirs.to(torch.complex64)
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return ours == theirs
    return torch.isclose(ours, theirs, *tolerance, equal_nan=True)


def _parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each tensor and each other leaf, by its path."""
    if isinstance(value, Observed):
        for name, part in value._asdict().items():
            yield from _parts(part, name)
    elif isinstance(value, tuple | list | dict):
        yield path, f"a {type(value).__name__} of {len(value)}"
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(part, f"{path}[{key}]")
    else:
        yield path, value


def _ensure_same_types(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    def described(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"{value.dtype} {list(value.shape)} {value.layout}".removesuffix(
                " torch.strided"
            )
        return value if isinstance(value, str) else repr(value)

    for path in theirs | ours:
        given, wanted = described(ours.get(path, "absent")), described(theirs.get(path, "absent"))
        if given != wanted:
            raise Mismatch(f"{path} is {given}, but PyTorch's is {wanted}")
