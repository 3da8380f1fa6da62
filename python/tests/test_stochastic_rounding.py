"""Stochastic rounding of `float16` results."""

import poptile
import pytest
import torch
from half_runs import assert_same, compiled, half, options, run
from torch import nn
from torch.nn import functional


def test_small_additions_add_up_only_with_stochastic_rounding():
    def add_many(x):
        return poptile.for_loop(10_000, lambda x: x + 1e-4, [x])[0]

    ones = torch.ones(64).half()
    assert_same(run(add_many, ones), ones)
    sums = run(add_many, ones, stochastic=True).float()
    # Each sum has a deviation of 0.03.
    assert abs(sums.mean() - 2) < 0.02 and (sums - 2).abs().max() < 0.2 and sums.std() > 0.01


@pytest.mark.parametrize(
    ("low", "spacing"), [(1, 2**-10), (-2048, 1), (0, 2**-24), (-3 * 2**-24, 2**-24), (64992, 32)]
)
@pytest.mark.parametrize("share", [0, 0.125, 0.75])
def test_a_result_is_a_neighbour_with_the_right_odds(low, spacing, share):
    x = torch.full((200, 200), low + share * spacing, dtype=torch.float32)
    steps = (run(lambda x: x.half(), x, stochastic=True).double() - low) / spacing
    assert set(steps.unique().tolist()) == ({0, 1} if share else {0})
    assert abs(steps.mean() - share) < 0.01


def test_draws_follow_the_seed_and_the_step_but_not_the_tiling():
    def function(x, y):
        return functional.gelu(x * y) + y, functional.dropout(x, 0.5)

    inputs = torch.randn(5, 33, 7).half(), torch.randn(33, 1).half()
    model = compiled(function, stochastic=True)
    first = model(*inputs)
    assert_same(run(function, *inputs, stochastic=True, fine=True), first)
    assert not torch.equal(model(*inputs)[0], first[0])
    assert not torch.equal(run(function, *inputs, stochastic=True, seed=1)[0], first[0])
    assert_same(run(function, *inputs)[1], first[1])


def test_special_values_pass_through():
    x = torch.tensor([torch.inf, -torch.inf, torch.nan, 65504])
    assert_same(run(lambda x: x.half(), x, stochastic=True), x.half())


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(("stochastic", "expected"), [(False, 1.0), (True, 0.98)])
def test_weight_updates_below_half_a_step_survive(stochastic, expected, accumulation):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(500).half())

        def forward(self, x):
            return poptile.identity_loss(self.weight * x, "sum")

    module, chosen = Total(), options(stochastic=stochastic).deviceIterations(200)
    chosen.Training.gradientAccumulation(accumulation)
    model = poptile.trainingModel(module, chosen, torch.optim.SGD(module.parameters(), 1e-4))
    model(half(1).repeat(200 * accumulation))
    model.copyWeightsToHost()
    assert module.weight.float().mean().item() == pytest.approx(expected, abs=1e-3)
