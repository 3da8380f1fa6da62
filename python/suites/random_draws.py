"""Judges the samples that draw random numbers, by their distribution.

PyTorch and the device each run the sample many times. Types must be equal. Then a two-sample
Kolmogorov-Smirnov test compares each element, and some summaries of a whole tensor, which show
smaller faults and how neighbours depend on each other. Runs are independent whatever the op, so the
test's bound holds for every op.

Two values that differ by rounding alone must count as one, or an element with few values would seem
to take others on the device. PyTorch repeats its draws on nudged operands to measure that rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from unittest import mock

import poptile
import torch
from torch import Tensor
from torch.testing._comparison import default_tolerances
from torch.utils import _pytree as pytree

from suites import gradients, inference, rounding
from suites.call import Call, Observed, as_reference, instantiate
from suites.case import INEXACT, Case, Sample, Tolerance, Verdict
from suites.compare import BY_DECLARED, Judge, Mismatch, _ensure_same_types, _parts

BY_DISTRIBUTION = "judged by distribution"

RUNS = 256
# The chance that one tensor of a faultless op fails.
_FALSE_ALARM = 1e-7
# Both sides round, and each in its own order.
_MARGIN = 4
# Rounding explains no difference beyond this share of the tensor's largest value.
_MOST_ROUNDING = 1e-4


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
        self._theirs = self._on_host(is_nudged=False)
        return self._theirs[0]

    def _on_host(self, is_nudged: bool) -> list[Observed]:
        """PyTorch's runs. The one at each position makes the same draws, nudged or not."""
        call, inputs = instantiate(self._sample)
        seeds, nudges = iter(range(RUNS)), torch.Generator().manual_seed(0)

        def run(given: list[Tensor]) -> object:
            torch.default_generator.manual_seed(next(seeds))
            if not is_nudged:
                return call(*given)
            for x in given:
                rounding.nudge(x, nudges)
            with rounding.NudgedResults(nudges):
                return call(*given)

        # The entries of `op_db` set one seed before each call.
        with (
            mock.patch.object(torch, "manual_seed"),
            torch.random.fork_rng(devices=[]),
            as_reference(False),
            torch.no_grad(),
        ):
            return _runs(call, inputs, run, RUNS)

    @cached_property
    def _nudged_runs(self) -> list[Observed]:
        try:
            return self._on_host(is_nudged=True)
        except RuntimeError:
            # A nudged operand is outside the op's domain, so nothing is excused.
            return self._theirs

    def _rounding(self, path: str) -> Tensor:
        """For each element, how far apart two results of the same draws may be."""
        theirs = _stacked(self._theirs, path)
        most = _MOST_ROUNDING * float(theirs.abs().nan_to_num(0, 0).max())
        return rounding.bound(_stacked(self._nudged_runs, path) - theirs, _MARGIN, most)

    def _is_rounding(self, path: str, ours: Tensor, exact: Tensor) -> Tensor:
        return (ours - exact).abs() <= self._rounding(path)

    def check_distribution(self, runs: list[Observed]) -> None:
        parts = dict(_parts(runs[0], ""))
        _ensure_same_types(parts, dict(_parts(self._theirs[0], "")))
        for path, part in parts.items():
            if isinstance(part, Tensor):
                ours, theirs = _stacked(runs, path), _stacked(self._theirs, path)
                fault = difference(ours, theirs)
                if fault is not None and (declared := self._declared_tolerance(part)) is not None:
                    self.allowances.add(BY_DECLARED)
                    fault = difference(ours, theirs, declared)
                if fault is not None and part.dtype is torch.float32:
                    self.allowances.add(INEXACT)
                    fault = difference(ours, theirs, slack=self._rounding(path))
                if fault is not None:
                    raise Mismatch(f"{path}: {fault}")
        self.expected = runs[0]
        self.allowances.add(BY_DISTRIBUTION)


def _stacked(runs: list[Observed], path: str) -> Tensor:
    return torch.stack([dict(_parts(run, ""))[path].detach() for run in runs])


def difference(
    ours: Tensor, theirs: Tensor, ties: Tolerance | None = None, slack: Tensor | None = None
) -> str | None:
    """How two equally long stacks of independent runs differ in distribution, if they do.

    Values count as equal within `ties`, plus the `slack` of their element.
    """
    both = torch.cat([ours, theirs])
    if (both == both[0]).all():
        return None
    if ours.isfinite().all() != theirs.isfinite().all():
        return "only one side has elements that are not finite"
    both = torch.view_as_real(both) if both.is_complex() else both
    rtol, atol = ties or default_tolerances(both)
    gaps = atol if slack is None else atol + slack.reshape(-1, 1)
    ranks = _ranks(both.reshape(len(both), -1).T, rtol, gaps)
    summaries = dict(_summaries(ranks.T.reshape(both.shape)))
    distances = _distances(torch.cat([ranks, torch.stack(list(summaries.values()))]))
    limit = math.sqrt(math.log(2 * len(distances) / _FALSE_ALARM) / len(ours))
    if distances.max() <= limit:
        return None
    at = int(distances.argmax())
    what = f"element {at}" if at < len(ranks) else list(summaries)[at - len(ranks)]
    return f"{what} is not distributed as in PyTorch: distance {distances[at]:.2f} > {limit:.2f}"


def _ranks(rows: Tensor, rtol: float, atol: float | Tensor) -> Tensor:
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
