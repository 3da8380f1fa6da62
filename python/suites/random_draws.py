"""Judges the samples that draw random numbers, by their distribution.

PyTorch and the device each run the sample many times. Types must be equal. Then a two-sample
Kolmogorov-Smirnov test compares each element, and some summaries of a whole tensor, which show
smaller faults and how neighbours depend on each other. Runs are independent whatever the op, so the
test's bound holds for every op.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import poptile
import torch
from torch import Tensor
from torch.testing._comparison import default_tolerances
from torch.utils import _pytree as pytree

from suites import gradients, inference
from suites.call import Call, Observed, as_reference, instantiate
from suites.case import INEXACT, Case, Sample, Tolerance, Verdict
from suites.compare import Judge, Mismatch, _ensure_same_types, _parts

BY_DISTRIBUTION = "judged by distribution"

RUNS = 256
# The chance that one tensor of a faultless op fails.
_FALSE_ALARM = 1e-7
# The rounding of a sum that cancels, as a share of the tensor's largest value: 8 units in `f32`.
_CANCELLING = 1e-6


def is_random(sample: Sample) -> bool:
    """Whether PyTorch runs the sample, and draws in it."""
    try:
        return gradients.draws(sample)
    except Exception:
        return False


def check(case: Case, sample: Sample) -> Verdict:
    """`inference.check`, unless the sample draws."""
    if not is_random(sample):
        return inference.check(case, sample)

    def run(judge: Judge, is_finest: bool) -> Observed:
        assert isinstance(judge, _DistributionJudge)
        runs = _on_device(sample, is_finest, 1 if is_finest else RUNS)
        if not is_finest:
            judge.check_distribution(runs)
        return runs[0]

    return inference.both_ways(partial(_DistributionJudge, case, sample), run)


def _on_device(sample: Sample, is_finest: bool, count: int) -> list[Observed]:
    call, inputs = instantiate(sample)
    model = poptile.inferenceModel(call, inference.options(is_finest).randomSeed(0))

    def run(given: list[Tensor]) -> object:
        result = inference.call_or_refuse(model, given)
        model.copyWeightsToHost()
        return result

    return _runs(call, inputs, run, count)


def _runs(
    call: Call, inputs: list[Tensor], run: Callable[[list[Tensor]], object], count: int
) -> list[Observed]:
    copies = ([x.clone() for x in inputs] for _ in range(count))
    runs = (call.observed(run(given), given) for given in copies)
    return [pytree.tree_map_only(Tensor, Tensor.clone, each) for each in runs]


class _DistributionJudge(Judge):
    """Once the distribution has passed, the finest split must repeat the first of its draws."""

    def _reference(self, in_f64: bool) -> Observed:
        if in_f64:
            raise ValueError("the draws would be others")
        call, inputs = instantiate(self._sample)
        seeds = iter(range(RUNS))

        def on_host(given: list[Tensor]) -> object:
            torch.default_generator.manual_seed(next(seeds))
            return call(*given)

        # The entries of `op_db` set one seed before each call.
        with (
            mock.patch.object(torch, "manual_seed"),
            torch.random.fork_rng(devices=[]),
            as_reference(in_f64),
            torch.no_grad(),
        ):
            self._theirs = _runs(call, inputs, on_host, RUNS)
        return self._theirs[0]

    def _repeated(self) -> Observed:
        return _on_device(self._sample, False, 1)[0]

    def check_distribution(self, runs: list[Observed]) -> None:
        parts: list[dict[str, Any]] = [dict(_parts(run, "")) for run in runs + self._theirs]
        _ensure_same_types(parts[0], parts[-1])
        for path, part in parts[0].items():
            if isinstance(part, Tensor):
                both = torch.stack([run[path].detach() for run in parts])
                ours, theirs = both.split(RUNS)
                fault = difference(ours, theirs)
                if fault is not None and (last_resort := self._last_resort(part)) is not None:
                    self.allowances.add(last_resort[0])
                    fault = difference(ours, theirs, last_resort[1])
                if fault is not None and part.dtype is torch.float32 and theirs.isfinite().all():
                    self.allowances.add(INEXACT)
                    ties = Tolerance(0, _CANCELLING * float(theirs.abs().max()))
                    fault = difference(ours, theirs, ties)
                if fault is not None:
                    raise Mismatch(f"{path}: {fault}")
        self.expected = runs[0]
        self.allowances.add(BY_DISTRIBUTION)


def difference(ours: Tensor, theirs: Tensor, ties: Tolerance | None = None) -> str | None:
    """How two equally long stacks of independent runs differ in distribution, if they do."""
    both = torch.cat([ours, theirs])
    if (both == both[0]).all():
        return None
    if ours.isfinite().all() != theirs.isfinite().all():
        return "only one side has elements that are not finite"
    both = torch.view_as_real(both) if both.is_complex() else both
    ranks = _ranks(both.reshape(len(both), -1).T, *(ties or default_tolerances(both)))
    summaries = dict(_summaries(ranks.T.reshape(both.shape)))
    distances = _distances(torch.cat([ranks, torch.stack(list(summaries.values()))]))
    limit = math.sqrt(math.log(2 * len(distances) / _FALSE_ALARM) / len(ours))
    if distances.max() <= limit:
        return None
    at = int(distances.argmax())
    what = f"element {at}" if at < len(ranks) else list(summaries)[at - len(ranks)]
    return f"{what} is not distributed as in PyTorch: distance {distances[at]:.2f} > {limit:.2f}"


def _ranks(rows: Tensor, rtol: float, atol: float) -> Tensor:
    """Each value's rank in its row, centred on 0. Values that differ by rounding alone tie."""
    values, order = rows.double().nan_to_num(3e300, 2e300, -2e300).contiguous().sort()
    is_new = values.diff(prepend=values[:, :1]) > atol + rtol * values.abs()
    levels = is_new.cumsum(1)
    less, no_more = (torch.searchsorted(levels, levels, right=right) for right in (False, True))
    return torch.empty_like(order).scatter_(1, order, less + no_more - rows.shape[1])


def _summaries(ranks: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Numbers that describe each run as a whole. The runs are the first axis."""
    yield "the level", ranks.reshape(len(ranks), -1).sum(1)
    yield "the spread", ranks.reshape(len(ranks), -1).abs().sum(1)
    for axis in range(1, ranks.dim()):
        products = ranks * ranks.roll(1, axis)
        yield f"the likeness of neighbours on axis {axis - 1}", products.flatten(1).sum(1)


def _distances(rows: Tensor) -> Tensor:
    """For each row, the greatest gap between the distribution functions of its two halves."""
    points = rows.contiguous()
    one, other = (
        torch.searchsorted(half.sort().values.contiguous(), points, right=True)
        for half in rows.chunk(2, 1)
    )
    return (one - other).abs().amax(1) / (rows.shape[1] // 2)
