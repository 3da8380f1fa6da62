"""The variants `masked` and `masked-grad`: a sample whose tensors come out of a selection.

The first tensor is spread along one axis, with NaN or large numbers between its slices, and a mask
selects them again. So are the other tensors of that size on that axis. The op then gets the
sample's own values, with a size that depends on data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from suites import inference
from suites.case import Case, Outcome, Sample, Verdict

_SAMPLES = 6
# What the checks on counts say when a call has a size that its program was not compiled for.
_DECLINED = ("the data leaves", "depends on the data")


def case(plain: Case, variant: str) -> Case:
    return replace(
        plain,
        key=plain.key._replace(variant=variant),
        samples=partial(_samples, plain.samples),
        check=partial(_check, plain.check),
    )


def _samples(plain: Callable[[], Iterable[Sample]]) -> Iterator[Sample]:
    """A few, evenly spread, with the first and the last axis in turn."""
    usable = [each for each in plain() if (x := _first(each)) is not None and x.dim()]
    for turn, sample in enumerate(usable[:: math.ceil(len(usable) / _SAMPLES) or 1]):
        axis = -(turn % 2)
        size = _first(sample).shape[axis]
        target = partial(_on_selections, sample.target, axis, size)
        mask = torch.arange(2 * size) % 2 == 1
        yield replace(sample, target=target, args=[mask, *sample.args])


def _first(sample: Sample) -> Any:
    tensors = (x for x in pytree.tree_leaves(sample.args) if isinstance(x, Tensor))
    return next((x for x in tensors if x.layout is torch.strided), None)


def _on_selections(
    target: Callable[..., Any], axis: int, size: int, mask: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    def selected(x: Tensor) -> Tensor:
        if not x.dim() or x.shape[axis] != size or x.layout is not torch.strided:
            return x
        dim = axis % x.dim()
        junk = torch.full_like(x, math.nan if x.is_floating_point() or x.is_complex() else 99)
        spread = torch.stack([junk, x], dim + 1).flatten(dim, dim + 1)
        return spread[(slice(None),) * dim + (mask,)]

    args, kwargs = pytree.tree_map_only(Tensor, selected, (args, kwargs))
    return target(*args, **kwargs)


def _check(plain: Callable[[Case, Sample], Verdict], case: Case, sample: Sample) -> Verdict:
    verdict = plain(case, sample)
    if verdict.outcome is not Outcome.WRONG:
        return verdict
    # A result of another shape stops the gradient's loss before the call can fail its check.
    reasons = verdict.reason + inference.check(case, sample).reason
    if any(words in reasons for words in _DECLINED):
        return Verdict(Outcome.REFUSED, "the call fails a check on its counts")
    return verdict
