"""Automatic loss scaling, against a plain simulation of its rule."""

import copy

import poptile
import pytest
import torch
from torch import nn

PERIOD = 1000


class Model(nn.Module):
    """Its inner gradient is `scale * gain`, and is much smaller when it reaches the weight."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))

    def forward(self, gain):
        inner = self.weight.half() * torch.tensor(2.0**-10).half()
        return poptile.identity_loss(inner.float() * gain, "sum")


def adam(model):
    return poptile.optim.Adam(model.parameters(), lr=1e-3, loss_scaling=4096.0)


def on_device(model, optimizer, batches=1, iterations=1):
    options = poptile.Options().deviceIterations(iterations)
    options.Training.setAutomaticLossScaling(True).gradientAccumulation(batches)
    return poptile.trainingModel(model, options, optimizer)


def simulated(steps):
    """The weight, the optimizer's state, and the scale with its count, after each step."""
    weight, scale, run = nn.Parameter(torch.ones(2)), 4096.0, 0
    optimizer = torch.optim.Adam([weight], lr=1e-3)
    for gains in steps:
        if (scale * gains.abs() < 65504).all():
            weight.grad = gains.mean(0) * 2.0**-10
            optimizer.step()
            scale, run = (scale * 2, 0) if run + 1 == PERIOD else (scale, run + 1)
        else:
            scale, run = scale / 2, 0
        yield weight, optimizer.state[weight], [scale, run]


def assert_follows(model, optimizer, expected):
    weight, state, scale = expected
    found = optimizer.state[model.weight]
    assert found["loss_scale"] == scale
    torch.testing.assert_close(model.weight, weight)
    for key, value in state.items():
        torch.testing.assert_close(found[key], value, rtol=1e-4, atol=0)


@pytest.mark.parametrize("batches", [1, 2])
def test_bad_steps_are_skipped_and_halve_the_scale(batches):
    steps = torch.ones(8, batches, 2)
    steps[:, 0, 0] = torch.tensor([2, 32, 32, 32, torch.nan, 4, -torch.inf, -64])
    model = Model()
    optimizer = adam(model)
    training = on_device(model, optimizer, batches)
    for gains, expected in zip(steps, simulated(steps), strict=True):
        training(gains)
        assert_follows(model, optimizer, expected)


def test_the_scale_doubles_and_survives_checkpoints_and_optimizers():
    steps = torch.ones(1200, 1, 2)
    steps[5] = 64
    *_, expected = simulated(steps)
    calls, first = steps.view(3, 400, 2), Model()
    optimizer = adam(first)
    training = on_device(first, optimizer, iterations=400)
    training(calls[0])
    training.setOptimizer(optimizer := adam(first))
    training(calls[1])
    saved = copy.deepcopy([first.state_dict(), optimizer.state_dict()])

    second = Model()
    second.load_state_dict(saved[0])
    optimizer = adam(second)
    optimizer.load_state_dict(saved[1])
    on_device(second, optimizer, iterations=400)(calls[2])
    assert expected[2] == [4096.0, 194]
    assert_follows(second, optimizer, expected)


def test_half_gradients_within_a_loop_are_refused():
    class Looped(Model):
        def forward(self, x):
            (y,) = poptile.for_loop(2, lambda y: y * y, [(self.weight * x).half()])
            return poptile.identity_loss(y, "sum")

    model = Looped()
    with pytest.raises(poptile.Error, match="cannot watch"):
        on_device(model, adam(model))(torch.ones(2))


def test_a_partial_sum_that_would_saturate_and_shrink_spoils_no_gradient():
    class Product(nn.Linear):
        def forward(self, x):
            return poptile.identity_loss(super().forward(x).float(), "sum")

    model = Product(1, 1, bias=False).half()
    options = poptile.Options().anchorTensor("gradient", "Gradient___weight")
    options.Training.setAutomaticLossScaling(True)
    options.Precision.setPartialsType(torch.half)
    optimizer = poptile.optim.SGD(model.parameters(), lr=0.1, loss_scaling=1024.0)
    training = poptile.trainingModel(model, options, optimizer)
    # The scaled sum of the first half is 131,072.
    training(torch.tensor([8.0] * 16 + [-7.0] * 16).half()[:, None])
    assert training.getAnchoredTensor("gradient").item() == 16
