"""The variant `f16`: a module and its inputs in f16, against f32 PyTorch on the same values."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from suites import inference, random_draws
from suites.call import Observed, run_eagerly
from suites.case import Case, Key, Sample, Tolerance, Verdict
from suites.compare import Judge, Mismatch, _ensure_same_types, _is_close, _parts

BY_OWN_ERROR = "within twice the error of PyTorch's f16"
TOLERANCE = Tolerance(rtol=0.05, atol=1e-4)


def case(
    suite: str, name: str, samples: Callable[[], Iterable[Sample]], variant: str = "f16"
) -> Case:
    """The case whose samples are those in f32, rounded."""

    def rounded() -> Iterator[Sample]:
        return (_converted(sample, torch.float32, torch.float16) for sample in samples())

    return Case(Key(suite, variant, name), rounded, _check, TOLERANCE)


def _check(case: Case, sample: Sample) -> Verdict:
    if random_draws.is_random(sample):
        return random_draws.check(replace(case, tolerance=None), sample)
    return inference.check(case, sample, HalfJudge)


def _converted(sample: Sample, old: torch.dtype, new: torch.dtype) -> Sample:
    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(new) if tensor.dtype is old else tensor

    target = sample.target
    if isinstance(target, nn.Module):
        target = copy.deepcopy(target)._apply(convert)
    args, kwargs = pytree.tree_map_only(Tensor, convert, (sample.args, sample.kwargs))
    return replace(sample, target=target, args=args, kwargs=kwargs)


class HalfJudge(Judge):
    """Values are held to PyTorch's in f32, and types to its own in f16 if it can run that."""

    def check(self, observed: Observed) -> None:
        ours, wide = dict(_parts(observed, "")), dict(_parts(self.expected, ""))
        _ensure_same_types(ours, self._in_f16 or pytree.tree_map_only(Tensor, _narrowed, wide))
        for path, expected in wide.items():
            if isinstance(expected, Tensor):
                self._check_elements(path, ours[path].to(expected.dtype), expected)

    def _reference(self, in_f64: bool) -> Observed:
        return run_eagerly(_converted(self._sample, torch.float16, torch.float32), in_f64)

    @cached_property
    def _in_f16(self) -> dict[str, Any]:
        try:
            return dict(_parts(run_eagerly(self._sample), ""))
        except Exception:
            return {}

    def _check_elements(self, path: str, ours: Tensor, theirs: Tensor) -> None:
        try:
            super()._check_elements(path, ours, theirs)
        except Mismatch:
            if path not in self._in_f16 or not theirs.is_floating_point():
                raise
            # An error that is not finite excuses nothing.
            own_error = (self._in_f16[path] - theirs).abs().nan_to_num(0, 0).max()
            errors = (ours - theirs).abs()[~_is_close(ours, theirs, TOLERANCE)]
            if not (errors <= 2 * own_error).all():
                raise
            self.allowances.add(BY_OWN_ERROR)


def _narrowed(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.dtype is torch.float32 else tensor
