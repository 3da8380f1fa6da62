"""The suites' runner finds the faults that it is there to find."""

import dataclasses
import functools
import os

import poptile
import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("suites", reason="it is in the checkout, not in the wheel")

from suites import gradients, inference, random_draws, refused, unspecified, workers
from suites.case import INEXACT, Case, Key, Outcome, Result, Sample, Verdict
from suites.compare import BY_F64

CASE = Case(Key("ops", "f32", "made_up"), list, inference.check)


def verdict(on_cpu, on_device, *args, case=CASE, **fields):
    def target(*args):
        return (on_device if poptile.isRunningOnIpu() else on_cpu)(*args)

    return inference.check(case, Sample(target, args, **fields))


@pytest.mark.parametrize(
    "on_device",
    [
        lambda x: x * 2.0001,
        lambda x: (x * 2).double(),
        lambda x: (x * 2)[None],
        lambda x: (x * 2,),
        lambda x: x.mul_(2),
        lambda x: x * float("nan"),
        lambda x: x.no_such_method(),
    ],
)
def test_a_difference_is_wrong(on_device):
    assert verdict(lambda x: x * 2, on_device, torch.ones(3)).outcome is Outcome.WRONG


def test_the_other_outcomes():
    x = torch.eye(2)
    assert verdict(torch.neg, torch.neg, x) == Verdict(Outcome.PASS)
    assert verdict(lambda x: x[5], torch.neg, x).outcome is Outcome.UNRUNNABLE
    reason = "aten.linalg_svdvals: the op needs singular values, which are not supported"
    assert verdict(torch.linalg.svdvals, torch.linalg.svdvals, x) == Verdict(
        Outcome.REFUSED, reason
    )


def test_a_buffer_is_compared():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            self.count += 1 + poptile.isRunningOnIpu()
            return x

    assert "count" in inference.check(CASE, Sample(Counter(), [torch.ones(1)])).reason


def test_f64_is_consulted_only_if_allowed_and_is_counted():
    sides = lambda x: x + 1e4 - 1e4, torch.clone, torch.full((2,), 1e-4)
    assert verdict(*sides).outcome is Outcome.WRONG
    allowed = verdict(*sides, case=dataclasses.replace(CASE, may_use_f64=True))
    assert (allowed.outcome, allowed.allowances) == (Outcome.PASS, {BY_F64})


@pytest.mark.parametrize(
    ("indices", "outcome"),
    [
        ([1, 2, 0], Outcome.PASS),
        ([1, 0, 2], Outcome.PASS),
        ([1, 0, 0], Outcome.WRONG),
        ([0, 1, 2], Outcome.WRONG),
        ([1, 0, 3], Outcome.WRONG),
    ],
)
def test_ties_may_come_in_any_order(indices, outcome):
    x = torch.tensor([5.0, 1.0, 5.0])
    canonical = unspecified.canonical_form("argsort", [x], {})
    found = verdict(torch.argsort, lambda x: torch.tensor(indices), x, canonical=canonical)
    assert found.outcome is outcome


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_costs_one_case():
    def case(check):
        return dataclasses.replace(CASE, samples=lambda: [Sample(abs, [])], check=check)

    cases = [case(lambda *_: os._exit(3)), case(lambda *_: Verdict(Outcome.PASS))]
    results = workers.run_all(cases, jobs=1, most=None, goes_on=False)
    assert [result.outcome for result in results] == [Outcome.WRONG, Outcome.PASS]


def test_a_stale_list(tmp_path, monkeypatch):
    def result(outcome, reason="", is_partial=False):
        made = Result(CASE.key, is_partial=is_partial)
        made.add(Verdict(outcome, reason), "")
        return made

    def is_stale(*results, known=(CASE.key,)):
        return bool(list(refused.differences(results, known)))

    monkeypatch.setattr(refused, "PATH", tmp_path / "refused.txt")
    refused.PATH.write_text("")
    assert is_stale(result(Outcome.REFUSED, "a: b", is_partial=True))
    refused.accept([result(Outcome.REFUSED, "a: b")], [CASE.key])
    assert not is_stale(result(Outcome.REFUSED, "a: b"))
    assert not is_stale(result(Outcome.PASS, is_partial=True))
    assert is_stale(result(Outcome.REFUSED, "c"))
    assert is_stale(result(Outcome.PASS))
    assert is_stale(known=[CASE.key._replace(name="other")])


@pytest.mark.parametrize(
    ("factor", "outcome"),
    [(2, Outcome.PASS), (2.001, Outcome.WRONG), (float("nan"), Outcome.WRONG)],
)
def test_gradients_are_compared(factor, outcome):
    def target(x):
        return 2 * x.detach() + (factor if poptile.isRunningOnIpu() else 2) * (x - x.detach())

    case = gradients.case("ops", "made_up", list)
    assert case.check(case, Sample(target, [torch.ones(3, requires_grad=True)])).outcome is outcome


@pytest.mark.parametrize("target", [torch.argmax, lambda x: x * torch.rand(3)])
def test_a_sample_without_a_fixed_gradient_is_left_out(target):
    case = gradients.case("ops", "made_up", list)
    sample = Sample(target, [torch.ones(3, requires_grad=True)])
    assert case.check(case, sample).outcome is Outcome.UNRUNNABLE


def gradient_verdict(on_cpu, on_device, *values):
    def target(*args):
        return (on_device if poptile.isRunningOnIpu() else on_cpu)(*args)

    case = gradients.case("ops", "made_up", list)
    return case.check(case, Sample(target, [x.clone().requires_grad_() for x in values]))


@pytest.mark.parametrize("factor", [0, -1, 1.01])
@pytest.mark.parametrize(
    "function",
    [
        # The small gradient is alone, beside another tensor's, or beside another element's.
        lambda x, y, factor: 1e-8 * factor * (x + y),
        lambda x, y, factor: 1e3 * x + 1e-4 * factor * y,
        lambda x, y, factor: (x + y) * torch.tensor([1e3, 1e-4 * factor, 1]),
    ],
)
def test_a_wrong_small_gradient_is_found(function, factor):
    right, wrong = (functools.partial(function, factor=each) for each in (1, factor))
    values = torch.randn(2, 3)
    assert gradient_verdict(right, right, *values) == Verdict(Outcome.PASS)
    assert gradient_verdict(right, wrong, *values).outcome is Outcome.WRONG


def test_a_gradient_where_pytorch_has_none_is_found():
    leaky = functools.partial(F.leaky_relu, negative_slope=1e-9)
    assert gradient_verdict(F.relu, leaky, torch.tensor([-1.0, 2])).outcome is Outcome.WRONG


@pytest.mark.parametrize(("leak", "outcome"), [(0, Outcome.PASS), (1e-4, Outcome.WRONG)])
def test_a_gradient_that_cancels_is_held_to_its_own_rounding(leak, outcome):
    def centred(x, bias):
        return (x + bias) - (x + bias).mean(0)

    def reordered(x, bias):
        return (x + bias) - ((x + bias) / 7).flip(0).sum(0) + leak * bias

    found = gradient_verdict(centred, reordered, torch.randn(7, 20), torch.randn(20))
    assert found.outcome is outcome
    assert outcome is Outcome.WRONG or gradients.BY_OWN_ROUNDING in found.allowances


@pytest.mark.parametrize(
    ("on_device", "outcome"),
    [
        (lambda x: F.dropout(x), Outcome.PASS),
        (lambda x: F.dropout(x) * 1.001, Outcome.WRONG),
        (lambda x: F.dropout(x, 0.25) * 1.5, Outcome.WRONG),
        (lambda x: F.dropout1d(x), Outcome.WRONG),
    ],
)
def test_rounding_is_told_from_other_draws(on_device, outcome):
    def target(x):
        # The sum rounds by up to 3e-5 on the host alone.
        return on_device(x) if poptile.isRunningOnIpu() else F.dropout(x) + 1000 - 1000

    found = random_draws.check(CASE, Sample(target, [torch.rand(8, 20) + 5]))
    assert found.outcome is outcome, found.reason
    assert outcome is Outcome.WRONG or INEXACT in found.allowances
