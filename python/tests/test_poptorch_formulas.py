"""The optimizers' settings that PyTorch lacks, against the formulas of PopTorch and PopART."""

import copy

import poptile
import pytest
import torch
from poptile import optim
from torch.testing import assert_close
from trained_models import Regression, batch, step_on_cpu


def rms_prop(module):
    return optim.RMSprop(module.parameters(), eps=0.1, momentum=0.9, use_tf_variant=True)


def tensorflow_step(module, state, lr, data):
    """`state` has the mean square and the velocity of each parameter."""
    gradients = torch.autograd.grad(module(*data), list(module.parameters()))
    for weight, gradient, (square, velocity) in zip(
        module.parameters(), gradients, state, strict=True
    ):
        square.copy_(0.99 * square + 0.01 * gradient**2)
        velocity.copy_(0.9 * velocity + lr * gradient / (square + 0.1).sqrt())
        weight.data -= velocity


def follow(module, optimizer, state, rates, place):
    expected, training = copy.deepcopy(module), poptile.trainingModel(module, optimizer=optimizer)
    for lr in rates:
        data, optimizer.param_groups[0]["lr"] = batch(), lr
        tensorflow_step(expected, state, lr, data)
        if place == "cpu":
            step_on_cpu(module, optimizer, data)
        else:
            training.setOptimizer(optimizer)
            training(*data)
        assert_close(module.state_dict(), expected.state_dict())
    for parameter, (_, velocity) in zip(module.parameters(), state, strict=True):
        own = optimizer.state[parameter]
        assert_close(own["momentum_buffer"] * own["momentum_scale"], velocity)


@pytest.mark.parametrize("place", ["chip", "cpu"])
def test_tensorflows_rms_prop_keeps_the_rate_in_its_velocity(place):
    module = Regression()
    state = [(torch.ones_like(p), torch.zeros_like(p)) for p in module.parameters()]
    follow(module, rms_prop(module), state, [0, 0.01, 0.1, 0.1, 0, 1e-30, 0.02, 0.2], place)


@pytest.mark.parametrize("place", ["chip", "cpu"])
def test_a_velocity_that_was_saved_without_its_rate_takes_the_present_one(place):
    module = Regression()
    earlier = torch.optim.RMSprop(module.parameters(), eps=0.1, momentum=0.9)
    step_on_cpu(module, earlier, batch())
    optimizer = rms_prop(module)
    optimizer.load_state_dict(copy.deepcopy(earlier.state_dict()))
    state = [(own["square_avg"], 0.01 * own["momentum_buffer"]) for own in earlier.state.values()]
    follow(module, optimizer, state, [0.01, 0.001, 0.03], place)


def test_lamb_without_a_weight_norm_is_adamw():
    module = Regression()
    expected = copy.deepcopy(module)
    reference = torch.optim.AdamW(expected.parameters())
    training = poptile.trainingModel(
        module, optimizer=optim.LAMB(module.parameters(), max_weight_norm=0)
    )
    for data in (batch(), batch()):
        training(*data)
        step_on_cpu(expected, reference, data)
    assert_close(module.state_dict(), expected.state_dict())
