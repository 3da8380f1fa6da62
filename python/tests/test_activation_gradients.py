"""Each activation's output and gradients, alone and behind a `Linear`."""

from functools import partial

import pytest
import torch
from packed_gradients import compare
from torch import nn

ACTIVATIONS = {
    "ReLU": nn.ReLU,
    "Tanh": nn.Tanh,
    "Sigmoid": nn.Sigmoid,
    "SELU": nn.SELU,
    "SiLU": nn.SiLU,
    "ELU": nn.ELU,
    "CELU": partial(nn.CELU, 0.7),
    "Softmax": partial(nn.Softmax, dim=-1),
    "LogSoftmax": partial(nn.LogSoftmax, dim=-1),
    "Softsign": nn.Softsign,
    "LeakyReLU": nn.LeakyReLU,
    "Hardtanh": nn.Hardtanh,
    "Softplus": nn.Softplus,
    "Softplus(5, 4)": partial(nn.Softplus, beta=5, threshold=4),
    "Softshrink": nn.Softshrink,
    "Hardshrink": nn.Hardshrink,
    "Hardsigmoid": nn.Hardsigmoid,
    "Hardswish": nn.Hardswish,
    "PReLU": nn.PReLU,
    "PReLU(4)": partial(nn.PReLU, 4),
    "GELU": nn.GELU,
    "GELU(tanh)": partial(nn.GELU, approximate="tanh"),
    "RReLU": lambda: nn.RReLU().eval(),
    **{f"GLU({axis})": partial(nn.GLU, axis) for axis in range(5)},
}
SHAPE = (2, 4, 2, 2, 6)


def results_for(build, scale):
    torch.manual_seed(0)
    return compare(
        {name: (build(make()), scale * torch.randn(SHAPE)) for name, make in ACTIVATIONS.items()}
    )


@pytest.fixture(scope="module")
def alone():
    return results_for(lambda activation: activation, scale=1)


@pytest.fixture(scope="module")
def behind_linear():
    # Large enough to reach the outer pieces of Hardsigmoid and Hardswish.
    return results_for(lambda activation: nn.Sequential(nn.Linear(6, 6), activation), scale=3)


def check(results, atol):
    outputs, gradients = results
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=atol)
    for ours, theirs in gradients:
        largest = theirs.abs().max().item()
        assert largest > 0
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6 * largest)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_alone(alone, name):
    check(alone[name], atol=1e-7)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_behind_a_linear_layer(behind_linear, name):
    check(behind_linear[name], atol=1e-6)


def test_rrelu_in_eval_mode_is_exact(alone):
    outputs, gradients = alone["RReLU"]
    for pair in [outputs, *gradients]:
        assert torch.equal(*pair)
